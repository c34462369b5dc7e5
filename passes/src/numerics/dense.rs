//! Dense f32 matrices in memory, and their products.

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use onnxforge_ir::{Matrix, Tensor};
use rayon::prelude::*;

use super::tiles::Tile;

/// A row-major matrix.
#[derive(Clone)]
pub(crate) struct Dense {
    pub elements: Vec<f32>,
    pub columns: usize,
}

impl Dense {
    pub fn zeros(rows: usize, columns: usize) -> Self {
        Self { elements: vec![0.0; rows * columns], columns }
    }

    /// The rows of all `tensors`. `None` unless they are floats with a last axis of `columns`.
    pub fn from_tensors(tensors: &[&Tensor], columns: usize) -> Option<Self> {
        let mut elements = vec![0.0; tensors.iter().map(|tensor| tensor.len()).sum()];
        let mut remaining = &mut elements[..];
        for tensor in tensors.iter().filter(|tensor| !tensor.is_empty()) {
            let rows = tensor.len() / tensor.dims().last().filter(|&&size| size == columns)?;
            let matrix = tensor.reshaped(&[rows, columns])?.matrix()?;
            matrix.read(0..rows, 0..columns, remaining.split_off_mut(..tensor.len())?, columns);
        }
        Some(Self { elements, columns })
    }

    pub fn from_matrix(matrix: &Matrix) -> Self {
        let columns = matrix.columns();
        Self { elements: matrix.read_tile(&Tile::new(matrix.rows(), columns)), columns }
    }

    pub fn from_view(view: MatRef<f32>) -> Self {
        let mut copy = Self::zeros(view.nrows(), view.ncols());
        copy.view_mut().copy_from(view);
        copy
    }

    pub fn rows(&self) -> usize {
        self.elements.len() / self.columns
    }

    pub fn view(&self) -> MatRef<'_, f32> {
        MatRef::from_row_major_slice(&self.elements, self.rows(), self.columns)
    }

    pub fn view_mut(&mut self) -> MatMut<'_, f32> {
        let rows = self.rows();
        MatMut::from_row_major_slice_mut(&mut self.elements, rows, self.columns)
    }

    pub fn iter_rows(&self) -> std::slice::Chunks<'_, f32> {
        self.elements.chunks(self.columns)
    }

    pub fn iter_rows_mut(&mut self) -> std::slice::ChunksMut<'_, f32> {
        self.elements.chunks_mut(self.columns)
    }

    /// Calls `work` in parallel with the first row index and the view of each band of rows. The
    /// bands are fixed, so that a result does not depend on the thread count.
    pub fn for_each_band(&mut self, height: usize, work: impl Fn(usize, MatMut<f32>) + Sync) {
        let columns = self.columns;
        self.elements.par_chunks_mut(height * columns).enumerate().for_each(|(index, band)| {
            let rows = band.len() / columns;
            work(index * height, MatMut::from_row_major_slice_mut(band, rows, columns));
        });
    }

    /// `self · right`, on this thread.
    pub fn multiply(&self, right: &Self) -> Self {
        let mut product = Self::zeros(self.rows(), right.columns);
        add_product(product.view_mut(), self.view(), right.view());
        product
    }

    /// `self += left · right`, in parallel.
    pub fn add_product(&mut self, left: MatRef<f32>, right: MatRef<f32>) {
        const BAND_HEIGHT: usize = 288;
        self.for_each_band(BAND_HEIGHT, |top, band| {
            let left = left.subrows(top, band.nrows());
            add_product(band, left, right);
        });
    }
}

/// `sum += left · right`, on this thread.
pub(super) fn add_product(sum: MatMut<f32>, left: MatRef<f32>, right: MatRef<f32>) {
    matmul(sum, Accum::Add, left, right, 1.0, Par::Seq);
}

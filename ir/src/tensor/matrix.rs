//! Lazy matrix views of float weights: transposed, concatenated, sliced or scaled without a copy.

use std::ops::Range;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::simd::{prefetch_continuation, transpose};
use super::{Data, Emit, Stored, Tensor, TensorGenerator, Tile};
use crate::DType;

/// A lazy f32 view of f32, f16 or bf16 weights.
#[derive(Clone)]
pub struct Matrix {
    rows: usize,
    /// Column ranges from left to right, each with all rows.
    panels: Vec<Panel>,
    row_scales: Option<Arc<[f32]>>,
    /// A row vector and a column vector, whose outer product is added after scaling.
    outer_product: Option<[Arc<[f32]>; 2]>,
}

#[derive(Clone)]
struct Panel {
    stored: Stored,
    dtype: DType,
    columns: usize,
    /// The offset of the first element and the distance between stored lines, both in elements.
    start: usize,
    stride: usize,
    /// Whether the stored lines are columns.
    is_transposed: bool,
}

impl Tensor {
    /// A view with the first axis as rows and the other axes as columns. `None` unless the tensor
    /// is a nonempty f32, f16 or bf16 weight.
    pub fn matrix(&self) -> Option<Matrix> {
        let rows = *self.dims().first()?;
        self.view_as_matrix(rows).filter(|matrix| matrix.rows == rows)
    }

    /// A view with the last axis as columns, or with the rows that a lazy tensor already has.
    /// [`Matrix::read_flat`] gives the elements in row-major order either way.
    pub fn flat_matrix(&self) -> Option<Matrix> {
        self.view_as_matrix(self.len().checked_div(*self.dims().last()?)?)
    }

    fn view_as_matrix(&self, rows: usize) -> Option<Matrix> {
        if self.is_empty() || !matches!(self.dtype(), DType::F32 | DType::F16 | DType::BF16) {
            return None;
        }
        match self.data() {
            Data::Matrix(matrix) => {
                let is_exact = self.dtype() == DType::F32 || matrix.is_stored_in(self.dtype());
                is_exact.then(|| (**matrix).clone())
            }
            Data::Stored(stored) => {
                let (stored, dtype, columns) = (stored.clone(), self.dtype(), self.len() / rows);
                let panel = Panel {
                    stored,
                    dtype,
                    columns,
                    start: 0,
                    stride: columns,
                    is_transposed: false,
                };
                Some(Matrix { rows, panels: vec![panel], row_scales: None, outer_product: None })
            }
            Data::Strings(_) | Data::Part(..) => None,
        }
    }
}

impl Matrix {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn columns(&self) -> usize {
        self.panels.iter().map(|panel| panel.columns).sum()
    }

    /// Whether the storage is column-major, so that columns are cheaper to read than rows.
    pub fn is_stored_by_column(&self) -> bool {
        self.panels[0].is_transposed
    }

    fn is_stored_in(&self, dtype: DType) -> bool {
        self.row_scales.is_none()
            && self.outer_product.is_none()
            && self.panels.iter().all(|panel| panel.dtype == dtype)
    }

    /// A lazy tensor of the elements, rounded to the float type `dtype`.
    pub fn into_tensor(self, dtype: DType) -> Tensor {
        Tensor::new(dtype, &[self.rows, self.columns()], Data::Matrix(Arc::new(self)))
    }

    /// The transpose. `None` for a matrix that is concatenated or has row scales.
    pub fn transposed(&self) -> Option<Self> {
        let ([panel], None) = (&self.panels[..], &self.row_scales) else { return None };
        let transposed =
            Panel { columns: self.rows, is_transposed: !panel.is_transposed, ..panel.clone() };
        let outer_product = self.outer_product.clone().map(|[rows, columns]| [columns, rows]);
        Some(Self {
            rows: panel.columns,
            panels: vec![transposed],
            row_scales: None,
            outer_product,
        })
    }

    /// Concatenates `parts` horizontally. `None` if their row counts or row scales differ, or if
    /// one has an outer product.
    pub fn concat_columns(parts: &[Matrix]) -> Option<Self> {
        let first = parts.first()?;
        let is_compatible = |part: &Matrix| {
            part.rows == first.rows
                && part.row_scales == first.row_scales
                && part.outer_product.is_none()
        };
        let panels = parts.iter().flat_map(|part| part.panels.clone()).collect();
        parts.iter().all(is_compatible).then(|| Self { panels, ..first.clone() })
    }

    /// The submatrix of `columns`, which must not be empty.
    pub fn slice_columns(&self, columns: Range<usize>) -> Self {
        let outer_product =
            self.outer_product.clone().map(|[rows, range]| [rows, range[columns.clone()].into()]);
        let panels = self.find_overlapping_panels(columns).map(|(panel, panel_columns, _)| Panel {
            start: panel.index(0, panel_columns.start),
            columns: panel_columns.len(),
            ..panel.clone()
        });
        Self {
            rows: self.rows,
            panels: panels.collect(),
            row_scales: self.row_scales.clone(),
            outer_product,
        }
    }

    /// Multiplies each row by its entry in `scales`.
    pub fn with_rows_scaled(mut self, scales: &[f32]) -> Self {
        let current_scale = |row: usize| self.row_scales.as_ref().map_or(1.0, |scales| scales[row]);
        self.row_scales =
            Some((0..self.rows).map(|row| current_scale(row) * scales[row]).collect());
        if let Some([rows, _]) = &mut self.outer_product {
            *rows = rows.iter().zip(scales).map(|(factor, scale)| factor * scale).collect();
        }
        self
    }

    /// Adds `rows[i] · columns[j]` to element `(i, j)`. `None` if the lengths do not match, or if
    /// the matrix already has an outer product.
    pub fn add_outer_product(self, rows: &[f32], columns: &[f32]) -> Option<Self> {
        let fits = rows.len() == self.rows && columns.len() == self.columns();
        (fits && self.outer_product.is_none())
            .then(|| Self { outer_product: Some([rows.into(), columns.into()]), ..self })
    }

    /// Each panel that overlaps `columns`, with the overlap in the panel's own columns and its
    /// offset in `columns`.
    fn find_overlapping_panels(
        &self,
        columns: Range<usize>,
    ) -> impl Iterator<Item = (&Panel, Range<usize>, usize)> {
        let mut end = 0;
        self.panels.iter().filter_map(move |panel| {
            let start = end;
            end += panel.columns;
            let (from, to) = (columns.start.max(start), columns.end.min(end));
            (from < to).then(|| (panel, from - start..to - start, from - columns.start))
        })
    }

    /// Reads a block into `out`, whose rows are `stride` apart.
    pub fn read(&self, rows: Range<usize>, columns: Range<usize>, out: &mut [f32], stride: usize) {
        for (panel, panel_columns, offset) in self.find_overlapping_panels(columns.clone()) {
            panel.read(rows.clone(), panel_columns, &mut out[offset..], stride);
        }
        if let Some(scales) = &self.row_scales {
            for (line, scale) in out.chunks_mut(stride).zip(&scales[rows.clone()]) {
                line[..columns.len()].iter_mut().for_each(|weight| *weight *= scale);
            }
        }
        if let Some([row_factor, column_factor]) = &self.outer_product {
            for (line, row_factor) in out.chunks_mut(stride).zip(&row_factor[rows]) {
                let terms = line.iter_mut().zip(&column_factor[columns.clone()]);
                terms.for_each(|(weight, column_factor)| *weight += row_factor * column_factor);
            }
        }
    }

    /// Reads `tile` in row-major order, and releases its pages.
    pub fn read_tile(&self, Tile { rows, columns }: &Tile) -> Vec<f32> {
        let mut elements = vec![0.0; rows.len() * columns.len()];
        self.read(rows.clone(), columns.clone(), &mut elements, columns.len());
        self.release(rows.clone(), columns.clone());
        elements
    }

    /// Reads the `range` of the elements in row-major order, and releases their pages.
    pub fn read_flat(&self, range: Range<usize>) -> Vec<f32> {
        let width = self.columns();
        let rows = range.start / width..range.end.div_ceil(width);
        let mut elements = self.read_tile(&Tile { rows, columns: 0..width });
        elements.drain(..range.start % width);
        elements.truncate(range.len());
        elements
    }

    /// Releases the memory-mapped pages of a block from resident memory.
    pub fn release(&self, rows: Range<usize>, columns: Range<usize>) {
        for (panel, panel_columns, _) in
            self.find_overlapping_panels(columns).filter(|_| !rows.is_empty())
        {
            let (first, last) = (
                panel.index(rows.start, panel_columns.start),
                panel.index(rows.end - 1, panel_columns.end - 1),
            );
            panel.stored.release(first * panel.width()..(last + 1) * panel.width());
        }
    }

    /// Splits the matrix into blocks that are compact in storage, with rows long enough to write
    /// individually.
    fn split_into_blocks(&self) -> Vec<Tile> {
        const ELEMENTS: usize = 1 << 19;
        const LONG_ROW: usize = 1024;
        let width = match self.is_stored_by_column() && self.rows * self.columns() > 8 * ELEMENTS {
            true => LONG_ROW,
            false => self.columns().min(ELEMENTS),
        };
        Tile::new(self.rows, self.columns()).split(ELEMENTS / width, width).collect()
    }

    pub(super) fn make_generator(self: &Arc<Self>, dtype: DType) -> impl TensorGenerator + use<> {
        MatrixGenerator { blocks: self.split_into_blocks(), matrix: self.clone(), dtype }
    }
}

impl Panel {
    fn width(&self) -> usize {
        self.dtype.bits() / 8
    }

    fn index(&self, row: usize, column: usize) -> usize {
        let (line, offset) = if self.is_transposed { (column, row) } else { (row, column) };
        self.start + line * self.stride + offset
    }

    fn read(&self, rows: Range<usize>, columns: Range<usize>, out: &mut [f32], stride: usize) {
        if !self.is_transposed {
            for (row, line) in rows.zip(out.chunks_mut(stride)) {
                self.read_contiguous(self.index(row, columns.start), &mut line[..columns.len()]);
            }
            return;
        }
        const BLOCK_SIZE: usize = 64;
        let mut block = [0.0; BLOCK_SIZE * BLOCK_SIZE];
        for left in columns.clone().step_by(BLOCK_SIZE) {
            let width = BLOCK_SIZE.min(columns.end - left);
            for top in rows.clone().step_by(BLOCK_SIZE) {
                let height = BLOCK_SIZE.min(rows.end - top);
                for (column, line) in block.chunks_mut(BLOCK_SIZE).take(width).enumerate() {
                    self.read_contiguous(self.index(top, left + column), &mut line[..height]);
                }
                let corner = (top - rows.start) * stride + left - columns.start;
                transpose(&block, BLOCK_SIZE, &mut out[corner..], stride, (width, height));
            }
        }
    }

    /// Weights inside a model file may be unaligned, so they are copied rather than cast in place.
    #[inline]
    fn read_contiguous(&self, start: usize, out: &mut [f32]) {
        let bytes = &self.stored.bytes()[start * self.width()..][..out.len() * self.width()];
        prefetch_continuation(bytes);
        match self.dtype {
            DType::F32 => bytemuck::cast_slice_mut(out).copy_from_slice(bytes),
            DType::BF16 => {
                for (weight, &pair) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *weight = f32::from_bits(u32::from(u16::from_le_bytes(pair)) << 16);
                }
            }
            _ => {
                let mut bits16 = [f16::ZERO; 256];
                for (out, bytes) in out.chunks_mut(256).zip(bytes.chunks(512)) {
                    let bits16 = &mut bits16[..out.len()];
                    bytemuck::cast_slice_mut(bits16).copy_from_slice(bytes);
                    bits16.convert_to_f32_slice(out);
                }
            }
        }
    }
}

struct MatrixGenerator {
    matrix: Arc<Matrix>,
    dtype: DType,
    blocks: Vec<Tile>,
}

impl TensorGenerator for MatrixGenerator {
    fn tile_count(&self) -> usize {
        self.blocks.len()
    }

    fn fill(&self, tile: usize, emit: &mut Emit) {
        let block = self.matrix.read_tile(&self.blocks[tile]);
        let Tile { rows, columns } = self.blocks[tile].clone();
        let mut bits16 = vec![0u16; if self.dtype == DType::F32 { 0 } else { block.len() }];
        match self.dtype {
            DType::F16 => {
                bytemuck::cast_slice_mut::<_, f16>(&mut bits16).convert_from_f32_slice(&block)
            }
            DType::BF16 => {
                bytemuck::cast_slice_mut::<_, bf16>(&mut bits16).convert_from_f32_slice(&block)
            }
            _ => {}
        }
        let bytes: &[u8] = match self.dtype {
            DType::F32 => bytemuck::cast_slice(&block),
            _ => bytemuck::cast_slice(&bits16),
        };
        let (width, stride) = (self.dtype.bits() / 8, self.matrix.columns());
        let chunk_length =
            if columns.len() == stride { bytes.len() } else { columns.len() * width };
        for (row, bytes) in rows.zip(bytes.chunks(chunk_length)) {
            emit(0, (row * stride + columns.start) * width, bytes);
        }
    }
}

//! Comparison of weights that reads as few pages as possible.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;
use rustc_hash::FxHasher;

use super::{Data, Matrix, Tensor, TensorGenerator, split_range};

impl Tensor {
    /// A hash that is equal for identical tensors, and for a large float matrix and its transpose.
    pub fn fingerprint(&self) -> u64 {
        *self.0.fingerprint.get_or_init(|| self.hash_samples())
    }

    fn hash_samples(&self) -> u64 {
        let mut hasher = FxHasher::default();
        (self.dtype(), self.len()).hash(&mut hasher);
        match (self.data(), self.large_matrix()) {
            (_, Some(matrix)) => {
                // Diagonal elements and the last element are invariant under transposition.
                let (rows, columns) = (matrix.rows(), matrix.columns());
                let diagonal = (0..rows.min(columns).min(4)).map(|index| (index, index));
                for (row, column) in diagonal.chain([(rows - 1, columns - 1)]) {
                    let mut weight = [0.0];
                    matrix.read(row..row + 1, column..column + 1, &mut weight, 1);
                    weight[0].to_bits().hash(&mut hasher);
                }
                matrix.release(0..rows, 0..columns);
            }
            (Data::Stored(stored), _) => {
                let (bytes, length) = (stored.bytes(), stored.bytes().len());
                let sample = length.min(Self::MAX_INLINE_BYTES);
                (self.dims(), &bytes[..sample], &bytes[length - sample..]).hash(&mut hasher);
                self.release();
            }
            (Data::Strings(strings), _) => strings.hash(&mut hasher),
            (Data::Part(generator, _), _) => Arc::as_ptr(generator).cast::<()>().hash(&mut hasher),
            (Data::Matrix(_), _) => {}
        }
        hasher.finish()
    }

    fn large_matrix(&self) -> Option<Matrix> {
        (self.rank() == 2 && self.byte_len() > Self::MAX_INLINE_BYTES).then(|| self.matrix())?
    }

    /// True if the two are proven to hold the same bits.
    pub fn is_identical_to(&self, other: &Tensor) -> bool {
        if self.dtype() != other.dtype() || self.dims() != other.dims() {
            return false;
        }
        match (self.data(), other.data()) {
            _ if Arc::ptr_eq(&self.0, &other.0) => true,
            (Data::Stored(a), Data::Stored(b)) if a.tile_count() <= 1 && self.len() < 1 << 16 => {
                let is_same = a.bytes() == b.bytes();
                self.release();
                other.release();
                is_same
            }
            (Data::Stored(a), Data::Stored(b)) => (0..a.tile_count()).into_par_iter().all(|tile| {
                let is_same = a.bytes()[a.tile(tile)] == b.bytes()[a.tile(tile)];
                [a, b].iter().for_each(|stored| stored.release(a.tile(tile)));
                is_same
            }),
            (Data::Strings(a), Data::Strings(b)) => a == b,
            (Data::Part(a, i), Data::Part(b, j)) => Arc::ptr_eq(a, b) && i == j,
            _ => self.matrix().zip(other.matrix()).is_some_and(|(a, b)| a.has_same_bits(&b)),
        }
    }

    /// True if the tensor is stored, and all its elements have the same bits.
    pub fn is_uniform(&self) -> bool {
        let (Data::Stored(stored), Some(width)) = (self.data(), self.dtype().width()) else {
            return false;
        };
        let bytes = stored.bytes();
        let is_uniform = bytes.len() >= width && bytes[width..] == bytes[..bytes.len() - width];
        self.release();
        is_uniform
    }

    /// True if both are large float matrices, and one is the other transposed.
    pub fn is_transpose_of(&self, other: &Tensor) -> bool {
        let (tall, wide) = if self.dims() >= other.dims() { (self, other) } else { (other, self) };
        let pair = || Some((tall.large_matrix()?, wide.large_matrix()?.transposed()?));
        self.dtype() == other.dtype() && pair().is_some_and(|(a, b)| a.has_same_bits(&b))
    }
}

impl Matrix {
    /// Reading one element may map its entire stored row or column, so the comparison proceeds in
    /// bands and releases each one.
    fn has_same_bits(&self, other: &Matrix) -> bool {
        const BAND_ELEMENTS: usize = 14 << 20;
        const STRIP: usize = 64;
        let matrices = [self, other];
        let release = |by_column: bool, rows: &Range<usize>, columns: &Range<usize>| {
            let same_layout =
                matrices.iter().filter(|matrix| matrix.is_stored_by_column() == by_column);
            same_layout.for_each(|matrix| matrix.release(rows.clone(), columns.clone()));
        };
        let is_same_block = |rows: Range<usize>, columns: &Range<usize>| {
            let mut buffers = [(); 2].map(|()| vec![0.0f32; STRIP.min(rows.len()) * columns.len()]);
            let is_same = split_range(rows.clone(), STRIP).all(|strip| {
                for (matrix, buffer) in matrices.iter().zip(&mut buffers) {
                    matrix.read(strip.clone(), columns.clone(), buffer, columns.len());
                }
                let [a, b] = buffers.each_ref().map(|buffer| bytemuck::cast_slice::<_, u8>(buffer));
                a == b
            });
            release(false, &rows, columns);
            is_same
        };
        let (rows, width) = (0..self.rows(), (BAND_ELEMENTS / self.rows()).clamp(16, 4096));
        (self.rows(), self.columns()) == (other.rows(), other.columns())
            && split_range(0..self.columns(), width / 16 * 16).all(|columns| {
                let blocks: Vec<_> = split_range(rows.clone(), 32 * STRIP).collect();
                let is_same = blocks.into_par_iter().all(|block| is_same_block(block, &columns));
                release(true, &rows, &columns);
                is_same
            })
    }
}

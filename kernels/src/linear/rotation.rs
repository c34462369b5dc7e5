//! The blockwise rotation of a row: a diagonal matrix times a Hadamard matrix.

use crate::Tensor;
use crate::error::{Result, bail};
use crate::simd::{MAX_LANES, Simd};

const MAX_BLOCK_SIZE: usize = 64;

/// For each butterfly distance inside a vector, −1 in the lanes that take the difference.
const BUTTERFLY_SIGNS: [[f32; MAX_LANES]; 4] = {
    let mut signs = [[1.0; MAX_LANES]; 4];
    let mut index = 0;
    while index < 4 * MAX_LANES {
        let (stage, lane) = (index / MAX_LANES, index % MAX_LANES);
        if lane >> stage & 1 == 1 {
            signs[stage][lane] = -1.0;
        }
        index += 1;
    }
    signs
};

#[derive(Clone, Copy, Debug)]
pub(super) struct Rotation {
    block_size: usize,
    diagonal: [f32; MAX_BLOCK_SIZE],
}

impl Rotation {
    pub fn new(matrix: Tensor) -> Result<Self> {
        let [block_size @ (16 | 32 | 64), _] = matrix.get_dims("rotation")? else {
            bail!("rotation has shape {:?}, expected a block of 16, 32 or 64", matrix.shape);
        };
        matrix.check_shape("rotation", &[block_size; 2])?;
        let mut diagonal = [0.0; MAX_BLOCK_SIZE];
        let rows = matrix.data.chunks_exact(block_size);
        diagonal.iter_mut().zip(rows).for_each(|(factor, row)| *factor = row[0]);
        Ok(Self { block_size, diagonal })
    }

    /// `length` rounded up to whole blocks.
    pub fn pad(&self, length: usize) -> usize {
        length.next_multiple_of(self.block_size)
    }

    /// Rotates each block, from `source` into `row` or else in place. Returns the absmax of the result,
    /// which is NaN if any element is.
    #[inline(always)]
    pub fn apply<S: Simd>(&self, simd: S, source: Option<&[f32]>, row: &mut [f32]) -> f32 {
        match self.block_size {
            16 => self.rotate_blocks::<S, 16>(simd, source, row),
            32 => self.rotate_blocks::<S, 32>(simd, source, row),
            _ => self.rotate_blocks::<S, 64>(simd, source, row),
        }
    }

    /// Multiplies each block by the transposed matrix, in which the diagonal comes last.
    #[inline(always)]
    pub fn apply_transposed<S: Simd>(&self, simd: S, row: &mut [f32]) {
        Self { diagonal: [1.0; MAX_BLOCK_SIZE], ..*self }.apply(simd, None, row);
        for block in row.chunks_exact_mut(self.block_size) {
            block.iter_mut().zip(&self.diagonal).for_each(|(value, factor)| *value *= factor);
        }
    }

    /// A fast Hadamard transform, in registers.
    #[inline(always)]
    fn rotate_blocks<S: Simd, const BLOCK_SIZE: usize>(
        &self,
        simd: S,
        source: Option<&[f32]>,
        row: &mut [f32],
    ) -> f32 {
        let vector_count = BLOCK_SIZE / S::LANES;
        let mut absmax = simd.zero();
        for (block_index, block) in row.as_chunks_mut::<BLOCK_SIZE>().0.iter_mut().enumerate() {
            let values = source.map_or(&*block, |source| &source.as_chunks().0[block_index]);
            let mut vectors = [simd.zero(); MAX_BLOCK_SIZE / 8];
            for index in 0..vector_count {
                let start = index * S::LANES;
                let mut vector =
                    simd.mul(simd.load(&values[start..]), simd.load(&self.diagonal[start..]));
                for stage in 0..S::LANES.ilog2() as usize {
                    let signs = simd.load(&BUTTERFLY_SIGNS[stage]);
                    vector = simd.mul_add(vector, signs, simd.swap_lanes(vector, 1 << stage));
                }
                vectors[index] = vector;
            }
            for stage in 0..vector_count.ilog2() {
                for low in 0..vector_count {
                    let high = low | 1 << stage;
                    if low != high {
                        let (a, b) = (vectors[low], vectors[high]);
                        (vectors[low], vectors[high]) = (simd.add(a, b), simd.sub(a, b));
                    }
                }
            }
            for index in 0..vector_count {
                absmax = simd.max_int(absmax, simd.abs(vectors[index]));
                simd.store(&mut block[index * S::LANES..], vectors[index]);
            }
        }
        simd.reduce(absmax, S::max_int)
    }
}

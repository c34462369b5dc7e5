//! Lazy conversion of f32 weights to f16.

use std::sync::Arc;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Emit, Tensor, TensorGenerator};
use crate::DType;

impl Tensor {
    /// The tensor rounded to f16, or `None` unless it is f32.
    pub fn to_f16(&self) -> Option<Self> {
        let matrix = self.matrix().filter(|_| self.rank() > 1 && self.dtype() == DType::F32);
        if let Some(matrix) = matrix {
            return matrix.into_tensor(DType::F16).reshaped(self.dims());
        }
        let (source, part) = self.generator().filter(|_| self.dtype() == DType::F32)?;
        Some(Self::from_generator(
            DType::F16,
            self.dims(),
            Arc::new(F16Converter { source, part }),
            0,
        ))
    }
}

struct F16Converter {
    source: Arc<dyn TensorGenerator>,
    part: usize,
}

impl TensorGenerator for F16Converter {
    fn tile_count(&self) -> usize {
        self.source.tile_count()
    }

    fn fill(&self, tile: usize, emit: &mut Emit) {
        self.source.fill(tile, &mut |part, offset, bytes| {
            if part == self.part {
                let source: Vec<f32> = bytemuck::pod_collect_to_vec(bytes);
                let mut converted = vec![f16::ZERO; source.len()];
                converted.convert_from_f32_slice(&source);
                emit(0, offset / 2, bytemuck::cast_slice(&converted));
            }
        });
    }
}

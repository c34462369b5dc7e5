//! The backend that writes standard operators only.

mod attention;
mod fused;
mod int4;

use onnxforge_ir::{DType, Graph, Result, ValueId};

use super::backend::{Backend, MatMulOperands};
use super::empty_guard;
use super::quantized::{
    build_k_by_n_weight, build_quantizer_inputs, build_row_absmax, build_weight_zero_points,
    scale_rows,
};
use crate::config::{Capabilities, Config};
use crate::ops::AttentionForm;
use crate::rewrite::{Patch, Rule, Site};
use crate::workarounds::Runtime;

pub(super) struct StandardBackend;

impl Backend for StandardBackend {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities {
            has_contrib_operators: false,
            has_kernels: false,
            runtimes: &[Runtime::Ort, Runtime::OpenVino],
        }
    }

    fn convert_weights(&self, graph: &mut Graph, config: &Config) -> Result<()> {
        int4::convert_weights(graph, config)
    }

    fn lower_attention(&self, at: &Site, _: AttentionForm) -> Option<Patch> {
        attention::lower(at)
    }

    fn get_rules(&self) -> &'static [Rule<'static>] {
        fused::RULES
    }

    fn get_dispatch_rules(&self, _: AttentionForm) -> Vec<Rule<'static>> {
        vec![empty_guard::RULE]
    }

    /// Runtimes fuse the two DequantizeLinear nodes and the MatMul into an integer MatMul.
    fn build_int8_matmul(&self, patch: &mut Patch, operands: &MatMulOperands) -> Option<ValueId> {
        let MatMulOperands { rows, inputs, .. } = *operands;
        let absmax = build_row_absmax(patch, rows, operands.rank);
        let min_divisor = patch.scalar(DType::F32, f32::MIN_POSITIVE.into())?;
        let divisors = patch.op("Max", [absmax, min_divisor]);
        let quantizer_inputs @ [_, scale, zero_point] =
            build_quantizer_inputs(patch, rows, divisors)?;
        let quantized = patch.op("QuantizeLinear", quantizer_inputs);
        let weight = build_k_by_n_weight(patch, inputs.weight?, operands.is_transposed);
        let weight_zero_points = build_weight_zero_points(patch, operands.column_count);
        let factors = [
            patch.op("DequantizeLinear", [quantized, scale, zero_point]),
            patch.op("DequantizeLinear", [weight, inputs.weight_scale?, weight_zero_points]),
        ];
        let unscaled = patch.node("MatMul", factors).inherit_root_name().output();
        Some(scale_rows(patch, unscaled, absmax, operands.row_factor))
    }

    fn build_int4_matmul(
        &self,
        at: &Site,
        patch: &mut Patch,
        operands: &MatMulOperands,
        block_size: i64,
    ) -> Option<ValueId> {
        int4::build_matmul(at, patch, operands, block_size)
    }
}

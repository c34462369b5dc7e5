//! LSTM as ONNX Runtime's DynamicQuantizeLSTM, which multiplies in int8.

use onnxforge_ir::{DType, Model, Result, Tensor, ValueId, ValueRef};
use rustc_hash::FxHashSet;
use smol_str::format_smolstr;

use crate::context::Context;
use crate::diagnostics::{Category, RuleKind};
use crate::numerics::quantize_filters;
use crate::ops::contrib;
use crate::rewrite::{self, Patch, Rule, Site, ensure};

const KIND: RuleKind = Category::Quantization.kind("int8-lstm", "LSTM in int8");
/// Below this, rounding the activations gains too little speed.
const MIN_HIDDEN_SIZE: i64 = 256;
/// The inputs of LSTM, which DynamicQuantizeLSTM has before its scales and zero points.
const INPUT_COUNT: usize = 8;

/// Converts the LSTMs whose two weights are among `selected`.
pub(super) fn run(
    model: &mut Model,
    context: &mut Context,
    selected: &FxHashSet<ValueId>,
) -> Result<()> {
    let convert = |at: &Site| convert_lstm(at, selected);
    rewrite::apply(&[Rule::with_kind(KIND, "LSTM", &convert)], model, context)
}

fn convert_lstm(at: &Site, selected: &FxHashSet<ValueId>) -> Option<Patch> {
    ensure(at.int("hidden_size")? >= MIN_HIDDEN_SIZE && !at.flag("layout"))?;
    let mut patch = at.patch();
    let mut inputs: Vec<_> = (0..INPUT_COUNT).map(|index| at.input_id(index)).collect();
    for index in [1, 2] {
        let weight = at.input(index).filter(|own| {
            selected.contains(&own.id) && own.dtype() == DType::F32 && own.uses().len() == 1
        })?;
        let [values, scales, zero_points] = add_quantized_weight(&mut patch, weight)?;
        inputs[index] = Some(values);
        inputs.extend([Some(scales), Some(zero_points)]);
    }
    patch
        .node_like(at.node, inputs)
        .renamed(contrib::DYNAMIC_QUANTIZE_LSTM)
        .without("layout")
        .inherit_root_name()
        .replacing(at.node);
    Some(patch)
}

/// From `[directions, 4·hidden, K]`, the values as `[directions, K, 4·hidden]`, their scales and
/// their zero points.
fn add_quantized_weight(patch: &mut Patch, weight: ValueRef) -> Option<[ValueId; 3]> {
    let tensor = weight.constant()?;
    let &[direction_count, gate_count, channel_count] = tensor.dims() else { return None };
    let row_count = direction_count * gate_count;
    let matrix = tensor.materialized().flat_matrix()?;
    let filters = quantize_filters(matrix, &[row_count, channel_count], &vec![1e-20; row_count])?;
    let name = weight.name.as_ref().map(|name| format_smolstr!("{name}.int8"));
    let values = patch.named_constant(name, filters.values.reshaped(tensor.dims())?);
    let dims = [direction_count, gate_count];
    Some([
        patch.transpose(values, &[0, 2, 1]),
        patch.constant(Tensor::from_f32(&dims, &filters.scales)),
        patch.constant(Tensor::from_bytes(DType::I8, &dims, vec![0; row_count])),
    ])
}

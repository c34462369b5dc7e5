//! Converts ONNX Runtime's fused operators, from lowering or another tool, to the operators of
//! [`onnxforge_ir::ops::fused`].
//!
//! Each node that lowering writes is converted back to one node, so that optimization is
//! idempotent. Other nodes follow the semantics of the runtime's CPU kernel, or are skipped.

mod activations;
mod attention;
mod masks;
mod matmul;
mod norms;
mod rotary;
mod stacked_heads;
mod standard_attention;

use onnxforge_ir::{Model, Result, ValueId};

use crate::config::Level;
use crate::context::Context;
use crate::diagnostics::{Category, RuleKind};
use crate::rewrite::{self, Patch, Rule, Site, ensure};

const RAISE: RuleKind = Category::Routine.kind("raise", "fused operators raised");

const RULES: &[&[Rule]] =
    &[activations::RULES, attention::RULES, norms::RULES, matmul::RULES, rotary::RULES];

pub(super) fn raise(model: &mut Model, context: &mut Context) -> Result<()> {
    let mut rules = RULES.concat();
    if model.metadata(Model::MARK).is_some() {
        rules.push(stacked_heads::RULE);
    }
    rules.push(standard_attention::LOWERED_RULE);
    // The decomposed form is slower, unless fusion runs next and has a faster operator.
    if context.level() >= Level::Fuse && context.config.capabilities.has_contrib_operators {
        rules.push(standard_attention::DECOMPOSE_RULE);
    }
    rewrite::apply(&rules, model, context)
}

/// An empty patch for the node, unless the node is part of a quantized layer.
fn begin_patch(at: &Site) -> Option<Patch> {
    ensure(!at.role.is_quantization())?;
    Some(at.patch())
}

fn add_optional(patch: &mut Patch, x: ValueId, addend: Option<ValueId>) -> ValueId {
    addend.map_or(x, |addend| patch.op("Add", [x, addend]))
}

fn is_output_used(at: &Site, output: usize) -> bool {
    at.output(output).is_some_and(|output| output.is_used())
}

/// Replaces one of the node's further outputs, if it has that one.
fn replace_output(at: &Site, patch: &mut Patch, output: usize, new: ValueId) {
    if let Some(old) = at.output_id(output) {
        patch.replace(old, new);
    }
}

/// A size of an input, if it is fixed and not zero.
fn get_fixed_dim(at: &Site, input: usize, axis: i64) -> Option<i64> {
    at.input(input)?.dim(axis)?.fixed().filter(|&size| size > 0)
}

/// `dividend / divisor`, if there is no remainder.
fn divide_exactly(dividend: i64, divisor: i64) -> Option<i64> {
    (divisor > 0 && dividend % divisor == 0).then(|| dividend / divisor)
}

/// A Range from 0 to the only element of the vector `size`.
fn build_range(patch: &mut Patch, size: ValueId) -> Option<ValueId> {
    let limit = patch.squeeze(size, &[0]);
    let [zero, one] = [0.0, 1.0].map(|int| patch.scalar(onnxforge_ir::DType::I64, int));
    Some(patch.op("Range", [zero?, limit, one?]))
}

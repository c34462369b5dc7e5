//! What a target must say about how each internal operator is written.

use onnxforge_ir::{Graph, Result, ValueId};

use crate::config::{Capabilities, Config};
use crate::diagnostics::{Category, RuleKind};
use crate::ops::{AttentionForm, QuantizedInputs};
use crate::opset;
use crate::rewrite::{Patch, Rule, Site};

pub(super) const LOWERED: RuleKind = Category::Routine.kind("lower", "fused operators lowered");

pub(super) const KERNEL_CALL: RuleKind = Category::Routine.kind("kernel-call", "kernel calls");

pub(crate) trait Backend: Sync {
    fn get_capabilities(&self) -> Capabilities;

    /// May move the graph to a later opset that has faster operators. Returns the form in which to
    /// write attention.
    fn select_opset(&self, _: &mut Graph, _: &Config, source_form: AttentionForm) -> AttentionForm {
        source_form
    }

    /// Gives quantized weights the layout that the backend's operators take.
    fn convert_weights(&self, _: &mut Graph, _: &Config) -> Result<()> {
        Ok(())
    }

    /// Rules that turn internal operators of `graph` into calls to our kernels.
    fn get_kernel_call_rules(&self, _graph: &Graph) -> &'static [Rule<'static>] {
        &[]
    }

    /// Rewrites an internal attention node.
    fn lower_attention(&self, at: &Site, form: AttentionForm) -> Option<Patch>;

    /// Rules for the other fused operators.
    fn get_rules(&self) -> &'static [Rule<'static>];

    /// Rules that put lowered nodes into an If. Each runs by itself, after clean-up.
    fn get_dispatch_rules(&self, form: AttentionForm) -> Vec<Rule<'static>>;

    /// Quantizes each row of the activation, multiplies it by an int8 weight, and scales the result.
    fn build_int8_matmul(&self, patch: &mut Patch, operands: &MatMulOperands) -> Option<ValueId>;

    /// Multiplies the activation by an int4 weight.
    fn build_int4_matmul(
        &self,
        at: &Site,
        patch: &mut Patch,
        operands: &MatMulOperands,
        block_size: i64,
    ) -> Option<ValueId>;
}

/// Moves the model up to `opset`, unless the user chose its opset or a node would have to change.
pub(super) fn try_move_opset(graph: &mut Graph, config: &Config, opset: i64) {
    let is_unchanged = |node| opset::is_unchanged_at(node, opset);
    if config.opset.is_none() && graph.opset() < opset && graph.nodes().all(is_unchanged) {
        graph.opsets.insert(String::new(), opset);
    }
}

/// The operands of the integer MatMul inside a quantized linear layer.
pub(crate) struct MatMulOperands {
    /// The smoothed and rotated activation, `[..., padded_channels]`.
    pub rows: ValueId,
    /// The activation before that, which has the same leading axes.
    pub x: ValueId,
    /// Of both.
    pub rank: usize,
    /// A factor for each row of the result, which the activation was not multiplied by.
    pub row_factor: Option<ValueId>,
    pub inputs: QuantizedInputs<ValueId>,
    /// Whether an int8 weight is `[N, K]`.
    pub is_transposed: bool,
    pub padded_channels: i64,
    pub column_count: i64,
}

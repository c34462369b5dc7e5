//! The backend for ONNX Runtime 1.23 and later on a CPU.

mod attention;
mod attention_call;
mod broadcast_dispatch;
mod embedding_call;
mod fused;
mod linear_call;
mod matmul;

use onnxforge_ir::{Graph, NodeRef, Role, ValueId};

use super::backend::{Backend, MatMulOperands, try_move_opset};
use super::empty_guard;
use super::standard_attention::ATTENTION_OPSET;
use crate::config::{Capabilities, Config};
use crate::ops::{ATTENTION, AttentionForm, QUANTIZED_LINEAR, contrib};
use crate::rewrite::{Patch, Rule, Site};
use crate::workarounds::Runtime;

/// The lowest opset of a quantized model, as `docs/commands.md` states.
const QUANTIZED_OPSET: i64 = 21;

pub(super) struct OrtBackend;

impl Backend for OrtBackend {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities { has_contrib_operators: true, has_kernels: true, runtimes: &[Runtime::Ort] }
    }

    /// A quantized model gains from the standard Attention.
    fn select_opset(
        &self,
        graph: &mut Graph,
        config: &Config,
        mut form: AttentionForm,
    ) -> AttentionForm {
        if !has_quantized_layers(graph) {
            return form;
        }
        let gains = |node| attention::is_faster_as_standard(node, config);
        if form == AttentionForm::Default
            && graph.nodes().filter(|node| node.is(ATTENTION)).any(gains)
        {
            try_move_opset(graph, config, ATTENTION_OPSET);
            if graph.opset() >= ATTENTION_OPSET {
                form = AttentionForm::Guarded;
            }
        }
        try_move_opset(graph, config, QUANTIZED_OPSET);
        form
    }

    fn get_kernel_call_rules(&self, graph: &Graph) -> &'static [Rule<'static>] {
        if has_quantized_layers(graph) {
            &[linear_call::RULE, embedding_call::RULE, attention_call::RULE]
        } else {
            &[]
        }
    }

    fn lower_attention(&self, at: &Site, form: AttentionForm) -> Option<Patch> {
        attention::lower(at, form)
    }

    fn get_rules(&self) -> &'static [Rule<'static>] {
        fused::RULES
    }

    fn get_dispatch_rules(&self, form: AttentionForm) -> Vec<Rule<'static>> {
        // A model that came with the standard Attention refused empty inputs already.
        let guard = (form != AttentionForm::Standard).then_some(empty_guard::RULE);
        guard.into_iter().chain([broadcast_dispatch::RULE]).collect()
    }

    fn build_int8_matmul(&self, patch: &mut Patch, operands: &MatMulOperands) -> Option<ValueId> {
        matmul::build_int8(patch, operands)
    }

    fn build_int4_matmul(
        &self,
        at: &Site,
        patch: &mut Patch,
        operands: &MatMulOperands,
        block_size: i64,
    ) -> Option<ValueId> {
        matmul::build_int4(at, patch, operands, block_size)
    }
}

/// An earlier run has expanded its int4 layers, into a rotation and a MatMulNBits.
fn has_quantized_layers(graph: &Graph) -> bool {
    let has_node = |predicate: fn(NodeRef) -> bool| graph.nodes().any(predicate);
    has_node(|node| node.is(QUANTIZED_LINEAR))
        || has_node(|node| node.is(contrib::MATMUL_N_BITS))
            && has_node(|node| node.role == Role::Transform)
}

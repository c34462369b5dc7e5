//! Converts each node whose signature or semantics differ in a later opset.
//!
//! A conversion goes from the model's opset to the target opset in one step. Only the original
//! nodes are visited, so none is converted twice.

mod legacy;
mod operands;
mod pool;
mod resize;
mod semantics;

use std::ops::Deref;

use itertools::Itertools;
use onnxforge_ir::{DType, Error, Model, NodeRef, Result, Tensor, ValueId, ValueRef};
use rustc_hash::FxHashMap;

use crate::context::Context;
use crate::diagnostics::{Category, RuleKind};
use crate::ops::contrib::{is_plain_quantizer, is_row_quantizer};
use crate::rewrite::{NewNode, Patch, commit};
use crate::workarounds::missing_kernels;

const CONVERT_OPSET: RuleKind =
    Category::Change.kind("convert-opset", "nodes converted to the new opset");

/// `None` keeps the node. An error is the reason why the later opset has no equivalent.
type ConversionResult = Result<Option<Patch>, &'static str>;

/// The opset in which some operators last changed, their names, and their conversion.
type Change = (i64, &'static str, fn(VersionedNode) -> ConversionResult);

const MALFORMED: &str = "an input, output or attribute is missing";

const CHANGES: &[&[Change]] =
    &[operands::CHANGES, semantics::CHANGES, pool::CHANGES, resize::CHANGES, legacy::CHANGES];

/// Whether ONNX Runtime runs `node` unchanged, with the same results, at opset `to`.
pub(crate) fn is_unchanged_at(node: NodeRef, to: i64) -> bool {
    let old = VersionedNode { node, opset: node.graph.opset() };
    let mut changes = list_changes_between(old.opset, to)
        .filter(|(_, ops, _)| ops.split_whitespace().contains(&node.op()));
    changes.all(|(.., convert)| matches!(convert(old), Ok(None)))
        && missing_kernels::find_missing_kernel(node, old.opset, to).is_none()
}

fn list_changes_between(from: i64, to: i64) -> impl Iterator<Item = &'static Change> {
    CHANGES.iter().copied().flatten().filter(move |(version, ..)| from < *version && *version <= to)
}

pub(crate) fn convert(model: &mut Model, to: i64, context: &mut Context) -> Result<()> {
    let graph = &mut model.graph;
    let from = graph.opset();
    if from == to {
        return Ok(());
    }
    if from < 1
        && let Some(node) = graph.nodes().find(|node| node.op.domain().is_empty())
    {
        return Err(Error::invalid_model(format!("it has {node}, but imports no standard opset")));
    }
    for node in graph.nodes() {
        // Lowering writes the runtime's own quantizers where the standard ones have no kernel.
        let is_lowered = context.config.capabilities.has_contrib_operators
            && (node.is("QuantizeLinear") || node.is("DequantizeLinear"))
            && (is_plain_quantizer(node) || is_row_quantizer(node));
        if let Some(missing) =
            missing_kernels::find_missing_kernel(node, from, to).filter(|_| !is_lowered)
        {
            return Err(Error::unsupported_model(format!(
                "{node} cannot go from opset {from} to {to}: {missing}"
            )));
        }
    }
    let mut conversions = FxHashMap::<&str, Vec<_>>::default();
    for &(_, ops, convert) in list_changes_between(from, to) {
        ops.split_whitespace().for_each(|op| conversions.entry(op).or_default().push(convert));
    }
    // New nodes are inferred as they are added.
    graph.opsets.insert(String::new(), to);
    for id in graph.get_recursive_order() {
        if !graph.contains(id) {
            continue;
        }
        // Before opset 6, this was a hint for reusing memory.
        if graph.node(id).op.domain().is_empty() && graph.node(id).attr("consumed_inputs").is_some()
        {
            graph.node_mut(id).unset("consumed_inputs");
        }
        let Some(conversions) = conversions.get(graph.node(id).op()) else { continue };
        let old = VersionedNode { node: graph.node_ref(id), opset: from };
        // Any of an operator's changes may refuse, but only one rewrites.
        let patches: Result<Vec<_>, _> = conversions.iter().map(|convert| convert(old)).collect();
        let outcome = patches.and_then(|patches| {
            patches.into_iter().flatten().next().map(|patch| commit(graph, patch)).transpose()
        });
        let converted = outcome.map_err(|reason| {
            let node = graph.node_ref(id);
            Error::unsupported_model(format!(
                "{node} cannot go from opset {from} to {to}: {reason}"
            ))
        })?;
        context.record_changes(CONVERT_OPSET, converted.is_some().into());
    }
    Ok(())
}

/// A node, and the opset that it was written for.
#[derive(Clone, Copy)]
struct VersionedNode<'g> {
    node: NodeRef<'g>,
    opset: i64,
}

impl<'g> VersionedNode<'g> {
    fn patch(self) -> Patch {
        Patch::new(self.node)
    }

    fn require_input(self, index: usize) -> Result<ValueRef<'g>, &'static str> {
        self.input(index).ok_or(MALFORMED)
    }

    /// Replaces the node with a copy that has `inputs` and the changes of `edit`.
    fn replace_with(
        self,
        mut patch: Patch,
        inputs: impl IntoIterator<Item = Option<ValueId>>,
        edit: impl FnOnce(NewNode) -> NewNode,
    ) -> ConversionResult {
        edit(patch.node_like(self.node, inputs)).replacing(self.node);
        Ok(Some(patch))
    }

    /// Replaces the node with a copy that has the changes of `edit`.
    fn edit_attributes(self, edit: impl FnOnce(NewNode) -> NewNode) -> ConversionResult {
        self.replace_with(self.patch(), self.input_ids().to_vec(), edit)
    }

    /// A constant with the element type of the first input, even if that is not known.
    fn add_typed_floats(
        self,
        patch: &mut Patch,
        dims: &[usize],
        floats: &[f32],
    ) -> Result<ValueId, &'static str> {
        let (x, constant) =
            (self.require_input(0)?, patch.constant(Tensor::from_f32(dims, floats)));
        Ok(match x.dtype() {
            DType::F32 => constant,
            DType::Undefined => patch.op("CastLike", [constant, x.id]),
            dtype => patch.cast(constant, dtype),
        })
    }

    fn add_typed_float(self, patch: &mut Patch, float: f32) -> Result<ValueId, &'static str> {
        self.add_typed_floats(patch, &[], &[float])
    }
}

impl<'g> Deref for VersionedNode<'g> {
    type Target = NodeRef<'g>;

    fn deref(&self) -> &NodeRef<'g> {
        &self.node
    }
}

/// Replaces the old node's first output.
fn finish(patch: Patch, y: ValueId) -> ConversionResult {
    patch.finish(y).ok_or(MALFORMED).map(Some)
}

fn require(condition: bool, reason: &'static str) -> Result<(), &'static str> {
    if condition { Ok(()) } else { Err(reason) }
}

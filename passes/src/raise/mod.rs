//! Raising: from local functions, old opsets and runtime-specific fused operators to the one form
//! that passes see.

mod runtime;
mod tagged;

use onnxforge_ir::{Error, Model, Result, limits};

use crate::context::Context;
use crate::diagnostics::{Category, RuleKind};
use crate::ops::AttentionForm;
use crate::rewrite::{self, Rule};
use crate::{kernel_calls, opset};

const RAISE_CALL: RuleKind = Category::Routine.kind("raise-kernel-call", "kernel calls raised");

const INLINE_FUNCTION: RuleKind =
    Category::Change.kind("inline-function", "function calls inlined");
const REMOVE_DEAD_NODE: RuleKind = Category::Change.kind("remove-dead-node", "dead nodes");

/// The oldest opset that passes see.
const MIN_OPSET: i64 = 18;

/// Returns the form of attention that the model had.
pub(crate) fn run(model: &mut Model, context: &mut Context) -> Result<AttentionForm> {
    check_versions(model)?;
    if model.header.functions.iter().any(|function| function.domain() == kernel_calls::DOMAIN) {
        rewrite::apply(
            &[Rule::with_kind(RAISE_CALL, "", &kernel_calls::decompose)],
            model,
            context,
        )?;
    }
    context.record_changes(INLINE_FUNCTION, model.inline_functions()?);
    let (min_opset, max_opset) = (model.graph.opset().max(MIN_OPSET), limits::OPSET);
    let opset = context.config.opset.unwrap_or(min_opset);
    if !(min_opset..=max_opset).contains(&opset) {
        return Err(Error::Usage(format!(
            "this model's opset can be {min_opset} to {max_opset}, not {opset}"
        )));
    }
    // Inference must learn nothing from a dead node.
    let values: Vec<_> = model.graph.values().map(|value| value.id).collect();
    context.record_changes(REMOVE_DEAD_NODE, model.graph.remove_dead_values(values));
    let attention_form = tagged::invert_expansions(&mut model.graph);
    context.infer_from_scratch(model);
    opset::convert(model, opset, context)?;
    runtime::raise(model, context)?;
    Ok(attention_form)
}

fn check_versions(model: &Model) -> Result<()> {
    let versions = [
        ("IR version", model.header.ir_version(), limits::IR_VERSION),
        ("opset", model.graph.opset(), limits::OPSET),
    ];
    match versions.into_iter().find(|(_, version, newest)| version > newest) {
        Some((what, version, newest)) => Err(Error::unsupported_model(format!(
            "its {what} is {version}, and this onnxforge knows them up to {newest}"
        ))),
        None => Ok(()),
    }
}

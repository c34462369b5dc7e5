//! Folds the smoothing of quantized layers into the norm that computes their input.

use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::{DType, Model, NodeRef, Result, ValueRef};

use crate::context::Context;
use crate::diagnostics::Category;
use crate::ops::{NormInputs, QUANTIZED_LINEAR, QuantizedInputs};
use crate::rewrite::{self, Patch, Rule, Site, ensure};

const RULE: Rule = Rule::with_kind(
    Category::Routine.kind("fold-smoothing", "smoothing factors folded into norms"),
    "LayerNormalization RMSNormalization",
    &fold_smoothing,
);

pub(super) fn run(model: &mut Model, context: &mut Context) -> Result<()> {
    context.run_named("fold-smoothing", model, |model, context| {
        rewrite::apply(&[RULE], model, context)
    })
}

/// Whether `x` is the output of an f32 norm with constant parameters, and only the activation of
/// nodes for which `is_layer` holds.
pub(super) fn is_foldable_norm_output(x: ValueRef, is_layer: impl Fn(NodeRef) -> bool) -> bool {
    let is_vector = |parameter: ValueRef| {
        parameter.constant().is_some() && parameter.dims().map(|[size]| size) == x.dim(-1)
    };
    let is_foldable = |norm: NodeRef| {
        norm.has_trait(OpTrait::Normalization)
            && norm.outputs().count() == 1
            && norm.inputs().skip(1).all(is_vector)
    };
    let reads_as_activation = |layer: NodeRef| {
        is_layer(layer)
            && layer.scope() == x.scope
            && !layer.flag("transA")
            && layer.inputs().skip(1).all(|other| other != x)
    };
    x.dtype() == DType::F32
        && x.producer().is_some_and(is_foldable)
        && !x.is_graph_output()
        && x.consumers().all(reads_as_activation)
}

/// norm(x, γ, β) ⊙ s = norm(x, γ ⊙ s, β ⊙ s), if every consumer smooths by the same s.
fn fold_smoothing(at: &Site) -> Option<Patch> {
    let x = at.output(0)?;
    let get_smoothing = |layer| {
        QuantizedInputs::of(layer).smoothing?.constant().filter(|_| layer.is(QUANTIZED_LINEAR))
    };
    let smoothing = get_smoothing(x.consumers().next()?)?;
    ensure(
        x.consumers()
            .all(|layer| get_smoothing(layer).is_some_and(|own| own.is_identical_to(smoothing))),
    )?;
    ensure(is_foldable_norm_output(x, |_| true))?;

    let (mut patch, factors, norm) = (at.patch(), smoothing.floats()?, NormInputs::of(at.node));
    let [gamma, beta] = [norm.gamma, norm.beta].map(|parameter| {
        let values = parameter?.constant()?.floats()?.into_iter().zip(&factors);
        Some(patch.vector(
            &values.map(|(value, &factor)| value as f32 * factor as f32).collect::<Vec<_>>(),
        ))
    });
    let smoothed = patch
        .node_like(at.node, NormInputs { gamma, beta, ..norm.ids() })
        .named_after(at.node)
        .output();
    for layer in x.consumers() {
        let inputs = QuantizedInputs {
            x: Some(smoothed),
            smoothing: None,
            ..QuantizedInputs::of(layer).ids()
        };
        patch.node_like(layer, inputs).named_like(layer).replacing(layer);
    }
    Some(patch)
}

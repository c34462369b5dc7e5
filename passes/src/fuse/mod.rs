//! Fusion. Rules recognize what a graph computes, from shapes and formulas, and never read a name.

mod activation;
mod attention;
mod formula;
mod norm;
mod rotary;
mod support;

use onnxforge_ir::{Model, NodeRef, Result};

pub(crate) use attention::RULES as ATTENTION_RULES;

use crate::context::{BuiltinPass, Context};
use crate::rewrite;

pub(crate) const PASSES: &[BuiltinPass] = &[
    BuiltinPass {
        name: "fuse-norm",
        summary: "fuse LayerNorm and RMSNorm",
        run: |model, context| rewrite::apply(norm::RULES, model, context),
    },
    BuiltinPass {
        name: "fuse-activation",
        summary: "fuse GELU, QuickGELU and SiLU",
        run: |model, context| rewrite::apply(activation::RULES, model, context),
    },
    BuiltinPass {
        name: "fuse-rotary",
        summary: "fuse rotary embeddings",
        run: |model, context| rewrite::apply(rotary::RULES, model, context),
    },
];

pub(crate) fn align_caches(model: &mut Model, context: &mut Context) -> Result<()> {
    let first_new_value = model.graph.next_value();
    rewrite::apply(&[attention::align_cache::RULE], model, context)?;
    // The rule already requires new tokens or consistent batches. With the same precondition,
    // inference proves that `position_ids` does not enlarge the batch, as rotary fusion needs.
    let is_aligned =
        |node: &NodeRef| node.is("Concat") && node.input_id(0) >= Some(first_new_value);
    let new_tokens: Vec<_> =
        model.graph.nodes().filter(is_aligned).filter_map(|node| node.input_id(1)).collect();
    model.graph.assume_nonempty(&new_tokens);
    Ok(())
}

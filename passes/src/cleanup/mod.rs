//! Graph cleanup. Its passes enable one another, so they run to a fixpoint.

mod batch_norm;
mod causal_mask;
mod chains;
mod control;
mod duplicates;
mod einsum;
mod fold;
mod linear;
mod loop_constants;
mod no_ops;
mod pool_padding;
mod regroup;
mod select;
mod shape_arithmetic;
mod unit_axes;

use onnxforge_ir::{Model, Result};

use crate::context::{BuiltinPass, Context};
use crate::rewrite;

pub(crate) const PASSES: &[BuiltinPass] = &[
    BuiltinPass {
        name: "fold",
        summary: "compute what is constant, unless the file would grow",
        run: |model, context| rewrite::apply(fold::RULES, model, context),
    },
    BuiltinPass {
        name: "simplify",
        summary: "remove no-ops and decided Ifs; shorten chains of Transpose, Reshape, Slice and Cast",
        run: |model, context| {
            loop_constants::run(model, context);
            let rules = [
                &get_layout_rules(),
                einsum::RULES,
                linear::RULES,
                select::RULES,
                control::RULES,
                causal_mask::RULES,
                pool_padding::RULES,
            ];
            rewrite::apply(&rules.concat(), model, context)
        },
    },
    BuiltinPass {
        name: "batch-norm",
        summary: "fold BatchNormalization into the Conv or Gemm before it",
        run: |model, context| rewrite::apply(batch_norm::RULES, model, context),
    },
    BuiltinPass {
        name: "sizes",
        summary: "compute each size once, from the model's inputs where it can be",
        run: shape_arithmetic::run,
    },
    BuiltinPass {
        name: "share-weights",
        summary: "store equal weights once, also one that is the transpose of another",
        run: duplicates::share_weights,
    },
    BuiltinPass {
        name: "share-nodes",
        summary: "compute common subexpressions once",
        run: duplicates::share_nodes,
    },
];

/// The rules that cancel layout nodes against one another.
pub(crate) fn get_layout_rules() -> Vec<rewrite::Rule<'static>> {
    [no_ops::RULES, chains::RULES, regroup::RULES, unit_axes::RULES].concat()
}

/// Stopping earlier leaves a correct graph. Real models converge in three or four rounds.
const MAX_ROUNDS: usize = 16;

pub(crate) fn run(model: &mut Model, context: &mut Context) -> Result<()> {
    run_to_fixpoint(model, context, |model, context| {
        model.graph.sort();
        context.infer(model);
    })
}

/// Cleans up with only the constraints that the current graph proves, as a later run on the saved
/// file would. That run then changes nothing, and the recorded types hold for every accepted input.
pub(crate) fn run_from_scratch(model: &mut Model, context: &mut Context) -> Result<()> {
    run_to_fixpoint(model, context, |model, context| context.infer_from_scratch(model))
}

fn run_to_fixpoint(
    model: &mut Model,
    context: &mut Context,
    infer: fn(&mut Model, &mut Context),
) -> Result<()> {
    infer(model, context);
    for _ in 0..MAX_ROUNDS {
        let revision = model.graph.revision();
        PASSES.iter().try_for_each(|pass| context.run_optional(pass, model))?;
        if model.graph.revision() == revision {
            break;
        }
        infer(model, context);
    }
    Ok(())
}

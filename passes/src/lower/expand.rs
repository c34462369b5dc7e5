//! Writes the internal operators of one graph as a backend's stock operators.

use onnxforge_ir::{Model, Result};

use super::backend::{Backend, LOWERED};
use super::quantized;
use crate::context::Context;
use crate::ops::{ATTENTION, AttentionForm};
use crate::rewrite::{self, Rule, Site};

/// Simplifies the graph between the steps of lowering.
pub(crate) type CleanUp = fn(&mut Model, &mut Context) -> Result<()>;

/// What the main graph and the function bodies are lowered with.
#[derive(Clone, Copy)]
pub(super) struct Lowering<'a> {
    pub backend: &'a dyn Backend,
    pub attention_form: AttentionForm,
    pub clean_up: CleanUp,
}

impl Lowering<'_> {
    /// `merge` rewrites adjacent operators once they are lowered.
    pub fn expand_operators(
        self,
        model: &mut Model,
        context: &mut Context,
        merge: CleanUp,
    ) -> Result<()> {
        let Self { backend, attention_form, clean_up } = self;
        quantized::expand(model, context, backend)?;
        let lower_attention = |at: &Site| backend.lower_attention(at, attention_form);
        let rules = [&[Rule::with_kind(LOWERED, ATTENTION, &lower_attention)], backend.get_rules()];
        rewrite::apply(&rules.concat(), model, context)?;
        merge(model, context)?;
        clean_up(model, context)?;
        // Last, since what a branch proves about sizes does not hold outside it.
        for rule in backend.get_dispatch_rules(attention_form) {
            let revision = model.graph.revision();
            rewrite::apply(&[rule], model, context)?;
            if model.graph.revision() != revision {
                clean_up(model, context)?;
            }
        }
        Ok(())
    }
}

//! Lowering: from the internal operators that passes see to the operators of a backend.

mod backend;
mod body_inputs;
mod empty_guard;
mod expand;
mod functions;
mod header;
mod in_place_cache;
mod merge;
mod ort;
mod quantized;
mod standard;
mod standard_attention;
mod target;

use onnxforge_ir::{Model, Result};

pub use in_place_cache::{DecoderInterface, restore_growing_caches, share_cache_buffers};
pub(crate) use merge::MERGE_NEIGHBOURS;
pub use target::Target;

use crate::context::Context;
use crate::ops::AttentionForm;
use crate::rewrite;
use backend::Backend;
use expand::{CleanUp, Lowering};

/// `source_form` is the form of attention that the input had.
pub(crate) fn run(
    model: &mut Model,
    context: &mut Context,
    backend: &dyn Backend,
    source_form: AttentionForm,
    clean_up: CleanUp,
) -> Result<()> {
    let attention_form = backend.select_opset(&mut model.graph, context.config, source_form);
    backend.convert_weights(&mut model.graph, context.config)?;
    rewrite::apply(backend.get_kernel_call_rules(&model.graph), model, context)?;
    let lowering = Lowering { backend, attention_form, clean_up };
    lowering.expand_operators(model, context, |model, context| {
        context.run_optional(&MERGE_NEIGHBOURS, model)
    })?;
    header::check_operators(&model.graph, context.config)?;
    header::update(model);
    functions::outline_calls(model, context.config, lowering)
}

//! Calibration text that a masked language model samples from itself.

use itertools::Itertools;
use onnxforge_ir::{Error, Result};

use super::generated_text::draw_frequent_token;
use super::{RuntimeCalibrator, WINDOW_COUNT};
use crate::dataset::{DEFAULT_WINDOW, TextInputs, Tokenizer};
use crate::files::config::GenerationConfig;
use crate::generate::sampling::Sampler;
use crate::runtime::{GraphOptimizations, Implementation, Session, TensorMap};
use crate::verify::distributions::read_f32;

/// Each round fills an equal share of a window's masks. Later rounds see the earlier ones' tokens.
const ROUND_COUNT: usize = 3;
/// One in this many tokens is random, which leads each window to a topic of its own.
const SEED_INTERVAL: usize = 16;
/// One in this many tokens of the result is masked, as in training.
const MASK_INTERVAL: usize = 7;

/// `None` unless `output` predicts each token, and the model has a tokenizer with a mask token.
pub(super) fn generate_feeds(
    calibrator: &RuntimeCalibrator,
    output: &str,
) -> Result<Option<Vec<TensorMap>>> {
    let (mut inputs, tokenizer) =
        (TextInputs::new(&calibrator.original)?, Tokenizer::find(&calibrator.original)?);
    let Some(mask_token) = tokenizer.codec.find_mask_token() else { return Ok(None) };
    let mut session = Session::new(
        &calibrator.quantize_for_sampling()?,
        GraphOptimizations::Enabled,
        Implementation::Kernels,
    )?;
    let (vocabulary_size, Tokenizer { prefix, suffix, directory, .. }) =
        (inputs.get_vocabulary_size(), tokenizer);
    let context_length = GenerationConfig::read(&directory)?.get_context_length();
    let length =
        context_length.unwrap_or(usize::MAX).min(inputs.get_max_length()).min(DEFAULT_WINDOW);
    let mut positions = (prefix.len()..length.saturating_sub(suffix.len())).collect_vec();
    let (mut rng, mut sampler) = (fastrand::Rng::with_seed(0), Sampler::unfiltered(0));
    let mut feeds = Vec::new();
    for index in 0..WINDOW_COUNT {
        calibrator.report_generation(index, WINDOW_COUNT)?;
        let mut tokens = [&prefix[..], &vec![mask_token; positions.len()], &suffix].concat();
        rng.shuffle(&mut positions);
        let (seeded, masked) = positions.split_at(positions.len() / SEED_INTERVAL);
        for &position in seeded {
            tokens[position] = draw_frequent_token(&mut rng, vocabulary_size);
        }
        for round in masked.chunks(masked.len().div_ceil(ROUND_COUNT).max(1)) {
            let outputs = session.run(&inputs.build_feeds(&tokens)?)?;
            let logits = outputs.get(output).and_then(|value| value.as_tensor());
            let Some((logits, &[_, _, width])) = logits.map(|own| (own, own.dims())) else {
                return Ok(None);
            };
            if logits.dims()[1] != tokens.len() || !inputs.is_vocabulary_size(width) {
                return Ok(None);
            }
            let Some(mut rows) = read_f32(logits) else { return Ok(None) };
            for &position in round {
                let row = &mut rows[position * width..][..width.min(vocabulary_size)];
                let invalid = || Error::unsupported_model("its logits are not finite".into());
                tokens[position] = sampler.sample(row).ok_or_else(invalid)?;
            }
        }
        rng.shuffle(&mut positions);
        positions.iter().step_by(MASK_INTERVAL).for_each(|&position| tokens[position] = mask_token);
        feeds.push(inputs.build_feeds(&tokens)?);
    }
    Ok(Some(feeds))
}

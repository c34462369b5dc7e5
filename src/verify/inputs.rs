//! Generating valid inputs for a signature, and running a model step by step on its own cache.

use itertools::Itertools;
use onnxforge_ir::tensor::ScalarValues;
use onnxforge_ir::{DType, Error, Result, Tensor};

use super::padding::Padding;
use super::signature::{Axis, Input, MAX_TOKEN_TYPES, Role, Signature};
use crate::report::format::Count;
use crate::runtime::{OutputMap, TensorMap};

/// Runs a model once.
pub(crate) type RunModel<'a> = dyn FnMut(&TensorMap) -> Result<OutputMap> + 'a;

/// The sizes and value ranges of generated inputs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct InputSettings {
    pub batch_size: usize,
    pub rows_per_item: usize,
    /// The number of tokens in the first step.
    pub token_count: usize,
    /// The size of each [`Axis::Free`].
    pub free_size: usize,
    /// The cache length in the first step, for graphs that do not take an empty cache.
    pub past_length: usize,
    /// Whether a mask with its own length covers the tokens, or else an encoder's states.
    pub masks_tokens: bool,
    /// The value of an integer input with one element, such as a length limit.
    pub integer_parameter: usize,
    /// Whether each further such input is larger by one, so that exchanging two is detected.
    pub has_distinct_parameters: bool,
    /// The ids of the first and the last token of each sequence.
    pub special_tokens: [Option<usize>; 2],
    /// Whether float inputs are positive, as a power spectrum is.
    pub is_positive: bool,
}

/// A first step, and the cached steps that follow it.
#[derive(Clone, Debug)]
pub(crate) struct Scenario {
    pub settings: InputSettings,
    /// The number of tokens in each step after the first.
    pub later_token_counts: Vec<usize>,
    /// Rows cycle through left padding, right padding and gaps.
    pub is_padded: bool,
    pub seed: u64,
}

/// One run of a model.
#[derive(Clone)]
pub(crate) struct Step {
    pub description: String,
    pub feeds: TensorMap,
    pub outputs: OutputMap,
    pub padding: Option<Padding>,
}

impl Scenario {
    /// One step without padding.
    pub fn new(settings: InputSettings) -> Self {
        Self { settings, later_token_counts: Vec::new(), is_padded: false, seed: 0 }
    }

    fn is_unmasked(&self, row: usize, index: usize, length: usize) -> bool {
        let padding_length = length / 3;
        !self.is_padded
            || index >= length
            || match row % 3 {
                0 => index >= padding_length,
                1 => index < length - padding_length,
                _ => index % 3 != 1 || index + 1 == length,
            }
    }

    /// Runs the steps until one fails, feeding back the caches that `run` returned.
    pub fn run_steps(
        &self,
        signature: &Signature,
        run: &mut RunModel,
    ) -> (Vec<Step>, Option<Error>) {
        let (mut steps, mut past_length) = (Vec::<Step>::new(), self.settings.past_length);
        for &token_count in [self.settings.token_count].iter().chain(&self.later_token_counts) {
            let generator = StepGenerator { scenario: self, signature, past_length, token_count };
            let create_feed = |(index, input): (usize, &Input)| {
                let cached = match &input.role {
                    Role::Cache { output, grows } => {
                        (if *grows { steps.last() } else { steps.first() })
                            .and_then(|step| step.outputs.get(output)?.as_tensor())
                    }
                    _ => None,
                };
                let tensor =
                    cached.cloned().map_or_else(|| generator.generate_tensor(input, index), Ok)?;
                Ok((input.name.clone(), tensor))
            };
            let feeds: Result<TensorMap> =
                signature.inputs.iter().enumerate().map(create_feed).collect();
            match feeds.and_then(|feeds| Ok((run(&feeds)?, feeds))) {
                Ok((outputs, feeds)) => {
                    let (description, padding) = (generator.describe(), generator.get_padding());
                    steps.push(Step { description, feeds, outputs, padding });
                }
                Err(error) => return (steps, Some(error)),
            }
            past_length += token_count;
        }
        (steps, None)
    }
}

/// Generates the inputs of one step.
struct StepGenerator<'a> {
    scenario: &'a Scenario,
    signature: &'a Signature,
    past_length: usize,
    token_count: usize,
}

impl StepGenerator<'_> {
    fn is_real_token(&self, row: usize, index: usize) -> bool {
        let settings = &self.scenario.settings;
        self.scenario.is_unmasked(row, index, settings.past_length + settings.token_count)
    }

    /// Whether `input` is a mask over the tokens, and not over an encoder's states.
    fn is_token_mask(&self, input: &Input) -> bool {
        input.role == Role::Mask
            && input.axes.last() != Some(&Axis::Free)
            && self.scenario.settings.masks_tokens
    }

    fn get_padding(&self) -> Option<Padding> {
        let has_mask = self.signature.inputs.iter().any(|input| self.is_token_mask(input));
        let indices = 0..self.past_length + self.token_count;
        let build_row = |row| indices.clone().map(|index| self.is_real_token(row, index)).collect();
        (self.scenario.is_padded && has_mask).then(|| Padding {
            token_mask: (0..self.scenario.settings.batch_size).map(build_row).collect(),
            new_token_count: self.token_count,
        })
    }

    fn get_size(&self, input: &Input, axis: Axis) -> usize {
        let settings = self.scenario.settings;
        match axis {
            Axis::Fixed(size) => size,
            Axis::Batch => settings.batch_size,
            Axis::Rows => settings.batch_size * settings.rows_per_item,
            Axis::New => self.token_count,
            Axis::Past => self.past_length,
            Axis::Total if settings.masks_tokens => self.past_length + self.token_count,
            Axis::Free if matches!(input.role, Role::Cache { .. }) && self.past_length == 0 => 0,
            Axis::Total | Axis::Free => settings.free_size,
        }
    }

    fn generate_tensor(&self, input: &Input, input_index: usize) -> Result<Tensor> {
        const MAX_BYTES: usize = 1 << 30;
        let dims: Vec<usize> = input.axes.iter().map(|&axis| self.get_size(input, axis)).collect();
        let too_large =
            || Error::Usage(format!("input {:?} would take more than 1 GB", input.name));
        Tensor::size_of(input.dtype, &dims)
            .filter(|&bytes| bytes <= MAX_BYTES)
            .ok_or_else(too_large)?;
        let is_single_step = input.axes.last() == Some(&Axis::Fixed(1))
            && matches!(input.role, Role::Tokens(_) | Role::Positions(_));
        let first_seed = self.scenario.seed * 1009
            + input_index as u64
            + if is_single_step { 31 * self.past_length as u64 } else { 0 };
        let mut index = vec![0; dims.len()];
        let generate_next = |_| {
            // A token is the same whether it comes in a long step or a short one.
            let absolute = (index.iter().zip(&input.axes))
                .map(|(&i, &axis)| if axis == Axis::New { self.past_length + i } else { i })
                .take(dims.len() - usize::from(input.role == Role::Embeddings));
            let seed = absolute.fold(first_seed, |seed, i| {
                seed.wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(23) ^ i as u64
            });
            let value = self.generate_element(input, &dims, &index, fastrand::Rng::with_seed(seed));
            for (i, &size) in index.iter_mut().zip(&dims).rev() {
                *i = (*i + 1) % size;
                if *i > 0 {
                    break;
                }
            }
            value
        };
        let values = (0..dims.iter().product()).map(generate_next);
        let values = match input.dtype.is_float() {
            true => ScalarValues::Floats(values.collect()),
            false => ScalarValues::Ints(values.map(|x| x as i64).collect()),
        };
        Tensor::from_scalar_values(input.dtype, &dims, &values).ok_or_else(too_large)
    }

    fn generate_element(
        &self,
        input: &Input,
        dims: &[usize],
        index: &[usize],
        mut rng: fastrand::Rng,
    ) -> f64 {
        let (signature, settings) = (self.signature, &self.scenario.settings);
        let (row, column) =
            (index.first().copied().unwrap_or(0), index.last().copied().unwrap_or(0));
        let length = dims.last().copied().unwrap_or(1);
        match input.role {
            Role::Tokens(size) if settings.special_tokens != [None; 2] && length > 2 => {
                let row = if dims.len() < 2 { 0 } else { row };
                self.generate_framed_token(size, row, column, length, &mut rng) as f64
            }
            Role::Tokens(size) => sample_token(size, &mut rng) as f64,
            Role::Embeddings => {
                let mut value = [0.0];
                if let Some(vocabulary) = &signature.vocabulary {
                    let token = sample_token(vocabulary.rows(), &mut rng);
                    vocabulary.read(token..token + 1, column..column + 1, &mut value, 1);
                }
                value[0].into()
            }
            Role::Positions(limit) => {
                let earlier = 0..self.past_length + column;
                let position =
                    earlier.filter(|&i| dims.len() < 2 || self.is_real_token(row, i)).count();
                position.min(limit.saturating_sub(1)) as f64
            }
            Role::Mask if self.is_token_mask(input) => self.is_real_token(row, column).into(),
            Role::Mask => self.scenario.is_unmasked(row, column, length).into(),
            Role::Lengths if signature.has_axis(Axis::New) => self.token_count as f64,
            Role::Lengths => settings.free_size as f64,
            Role::Flag if signature.has_cache() => (self.past_length > 0).into(),
            Role::Flag => self.scenario.is_padded.into(),
            _ if input.dtype == DType::U8 => rng.u8(..).into(),
            _ if input.dtype == DType::Bool => rng.bool().into(),
            _ if !input.dtype.is_float() && dims.iter().all(|&size| size == 1) => {
                let earlier = signature.inputs.iter().take_while(|other| other.name != input.name);
                let offset = earlier
                    .filter(|other| {
                        settings.has_distinct_parameters && other.is_integer_parameter()
                    })
                    .count();
                (settings.integer_parameter + offset) as f64
            }
            _ if !input.dtype.is_float() => rng.u8(..2).into(),
            // A few values are more likely parameters, such as a temperature, than data.
            _ if dims.len() <= 1 && length <= 4 => 0.5 + rng.f64(),
            _ if settings.is_positive => 0.05 + 0.9 * rng.f64(),
            // The magnitude of pixels, or of embeddings and encoder states. Larger states would
            // saturate attention, which then amplifies any rounding.
            _ => {
                let is_state = signature.has_cache() || dims.len() <= 3 && signature.has_tokens();
                ((0..3).map(|_| rng.f64()).sum::<f64>() - 1.5) * if is_state { 0.3 } else { 2.0 }
            }
        }
    }

    /// A token of a sequence whose first and last unmasked tokens are the special ones.
    fn generate_framed_token(
        &self,
        vocabulary_size: usize,
        row: usize,
        column: usize,
        length: usize,
        rng: &mut fastrand::Rng,
    ) -> usize {
        if vocabulary_size <= MAX_TOKEN_TYPES {
            // Token types change once, between two segments.
            return usize::from(2 * column >= length && row % 2 == 1)
                .min(vocabulary_size.saturating_sub(1));
        }
        let special = self.scenario.settings.special_tokens;
        let unmasked = || (0..length).filter(|&i| self.scenario.is_unmasked(row, i, length));
        let mut bounds = [unmasked().next(), unmasked().next_back()].into_iter().zip(special);
        let token = bounds.find_map(|(bound, token)| token.filter(|_| bound == Some(column)));
        token.filter(|&token| token < vocabulary_size).unwrap_or_else(|| {
            let mut samples = std::iter::repeat_with(|| sample_token(vocabulary_size, rng));
            samples.find(|&token| !special.contains(&Some(token))).unwrap_or_default()
        })
    }

    fn describe(&self) -> String {
        let Self { scenario, signature, past_length, token_count } = *self;
        let has_mask = signature.inputs.iter().any(|input| input.role == Role::Mask);
        let parts = [
            signature
                .has_axis(Axis::Batch)
                .then(|| format!("batch {}", scenario.settings.batch_size)),
            signature.has_axis(Axis::New).then(|| Count(token_count, "token").to_string()),
            (past_length > 0).then(|| format!("on a cache of {past_length}")),
            signature
                .has_axis(Axis::Free)
                .then(|| format!("other sizes {}", scenario.settings.free_size)),
            (scenario.is_padded && has_mask).then(|| "padded".to_owned()),
        ];
        let text = parts.into_iter().flatten().join(", ");
        if text.is_empty() { "the declared shapes".into() } else { text }
    }
}

/// Avoids the last rows of the table, which are often untrained, and which an offset would overrun.
fn sample_token(vocabulary_size: usize, rng: &mut fastrand::Rng) -> usize {
    rng.usize(..(vocabulary_size - vocabulary_size / 8).max(1))
}

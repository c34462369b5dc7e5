//! Searching for inputs that a model runs on, since declared shapes are too weak a constraint.

use std::time::{Duration, Instant};

use itertools::{Itertools, iproduct};
use onnxforge_ir::{Error, Result};

use super::inputs::{InputSettings, RunModel, Scenario};
use super::signature::{Axis, Input, Signature};
use crate::runtime::{OutputMap, OutputValue, TensorMap};

const SEARCH_TIMEOUT: Duration = Duration::from_secs(120);
const IMAGE_SIZES: [usize; 10] = [224, 256, 32, 64, 384, 512, 448, 336, 518, 640];

/// The inputs to verify a model on.
pub(super) struct Plan {
    pub scenarios: Vec<Scenario>,
    /// A sentence for each dimension that is declared dynamic but works at one size only.
    pub frozen_dimensions: Vec<String>,
    pub note: Option<String>,
}

impl Signature {
    fn has_images(&self) -> bool {
        self.inputs
            .iter()
            .any(|input| input.axes.len() >= 4 && input.axes.ends_with(&[Axis::Free; 2]))
    }

    /// All `choices` if an input has `axis`, or else only the first.
    fn list_choices<T>(&self, axis: Axis, choices: impl IntoIterator<Item = T>) -> Vec<T> {
        choices.into_iter().take(if self.has_axis(axis) { usize::MAX } else { 1 }).collect()
    }

    /// The most likely sizes first, then those that a trace may have made constant.
    fn iter_candidates(&self, token_count: usize) -> impl Iterator<Item = InputSettings> {
        let lengths = [token_count + 2, token_count, 64, 128, 1024, 3000, 16000];
        let image_sizes = IMAGE_SIZES.into_iter().filter(|_| self.has_images());
        let free_sizes = self.list_choices(Axis::Free, image_sizes.chain(lengths));
        let row_counts = self.list_choices(Axis::Rows, [1, 4, 8, 2]);
        let mask_modes = self.list_choices(Axis::Total, [true, false]);
        let past_lengths = self.list_choices(Axis::Past, [0, 3]);
        let token_count =
            if self.has_axis(Axis::New) || !self.has_cache() { token_count } else { 1 };
        let likely = iproduct!(free_sizes, past_lengths.clone(), mask_modes, row_counts).map(
            move |(free_size, past_length, masks_tokens, rows_per_item)| InputSettings {
                batch_size: 1,
                rows_per_item,
                token_count,
                free_size,
                past_length,
                masks_tokens,
                integer_parameter: 1,
                ..InputSettings::default()
            },
        );
        let sizes =
            (1..=32).chain(self.constant_sizes.clone()).chain(33..=128).unique().collect_vec();
        let traced = iproduct!(self.list_choices(Axis::Batch, 1..=4), past_lengths, sizes)
            .flat_map(move |(batch_size, past_length, size)| {
                let settings = InputSettings {
                    batch_size,
                    rows_per_item: 1,
                    token_count: size,
                    free_size: size,
                    past_length,
                    masks_tokens: true,
                    integer_parameter: 32,
                    ..InputSettings::default()
                };
                [settings, InputSettings { token_count, ..settings }]
            });
        likely.chain(traced).unique_by(|settings| self.get_shape_key(settings))
    }

    /// Equal for settings that give the same shapes and parameters.
    fn get_shape_key(&self, settings: &InputSettings) -> ([usize; 6], usize) {
        let sizes = [
            (Axis::Batch, settings.batch_size),
            (Axis::Rows, settings.rows_per_item),
            (Axis::New, settings.token_count),
            (Axis::Free, settings.free_size),
            (Axis::Past, settings.past_length),
            (Axis::Total, settings.masks_tokens.into()),
        ];
        let parameter = if self.inputs.iter().any(Input::is_integer_parameter) {
            settings.integer_parameter
        } else {
            0
        };
        (sizes.map(|(axis, size)| if self.has_axis(axis) { size } else { 0 }), parameter)
    }

    fn try_settings(&self, settings: InputSettings, run: &mut RunModel) -> Result<OutputMap> {
        let (mut steps, error) = Scenario::new(settings).run_steps(self, run);
        error.map_or_else(|| Ok(steps.swap_remove(0).outputs), Err)
    }

    /// `settings` with each token id that the graph tests for at the end of the sequence.
    fn iter_end_token_variants(
        &self,
        settings: InputSettings,
    ) -> impl Iterator<Item = InputSettings> {
        let start_token = settings.special_tokens[0];
        (self.compared_tokens.iter()).map(move |&token| InputSettings {
            special_tokens: [start_token, Some(token)],
            ..settings
        })
    }

    /// Settings that the model runs on, with `token_count` tokens if possible, and its outputs.
    fn search(
        &self,
        token_count: usize,
        special_tokens: [Option<usize>; 2],
        run: &mut RunModel,
    ) -> Result<(InputSettings, OutputMap)> {
        self.check_generable()?;
        let (start, mut first_error) = (Instant::now(), None);
        let candidates = self.iter_candidates(token_count).flat_map(|settings| {
            let settings = InputSettings { special_tokens, ..settings };
            std::iter::once(settings).chain(self.iter_end_token_variants(settings))
        });
        for settings in candidates.take_while(|_| start.elapsed() < SEARCH_TIMEOUT) {
            match self.try_settings(settings, run) {
                Ok(outputs) => return Ok((settings, outputs)),
                Err(error @ (Error::Runtime(_) | Error::Usage(_))) => {
                    _ = first_error.get_or_insert(error)
                }
                Err(other) => return Err(other),
            }
        }
        let cause = first_error.map(|error| error.to_string()).unwrap_or_default();
        Err(Error::Usage(format!(
            "the model runs on none of the generated inputs; pass data with --inputs ({cause})"
        )))
    }

    /// Settings that the model runs on, preferably with finite and nonempty outputs.
    pub(crate) fn find_settings(
        &self,
        token_count: usize,
        run: &mut RunModel,
    ) -> Result<InputSettings> {
        let (base, outputs) = self.search(token_count, self.guess_special_tokens(), run)?;
        let mut best = (base, count_degenerate_outputs(&outputs));
        let has_floats = self.inputs.iter().any(|input| input.dtype.is_float());
        let positive = has_floats.then_some(InputSettings { is_positive: true, ..base });
        for settings in self.iter_end_token_variants(base).chain(positive) {
            if best.1 > 0
                && let Ok(outputs) = self.try_settings(settings, run)
                && count_degenerate_outputs(&outputs) < best.1
            {
                best = (settings, count_degenerate_outputs(&outputs));
            }
        }
        let distinct = InputSettings { has_distinct_parameters: true, ..best.0 };
        let has_several =
            self.inputs.iter().filter(|input| input.is_integer_parameter()).count() > 1;
        let is_valid = |outputs| count_degenerate_outputs(&outputs) <= best.1;
        Ok(if has_several && self.try_settings(distinct, run).is_ok_and(is_valid) {
            distinct
        } else {
            best.0
        })
    }

    /// Varies each dynamic dimension, adds padding, and continues on the cache.
    pub(super) fn plan_scenarios(&self, run: &mut RunModel) -> Result<Plan> {
        let base = self.find_settings(12, run)?;
        let (mut batched, mut frozen_dimensions) = (base, Vec::new());
        let is_tied = base.free_size == base.token_count && self.has_axis(Axis::Free);
        type Resize<'a> = &'a dyn Fn(usize) -> InputSettings;
        let dimensions: [(Axis, usize, Resize); 3] = [
            (Axis::Batch, base.batch_size, &|batch_size| InputSettings { batch_size, ..base }),
            (Axis::New, base.token_count, &|token_count| InputSettings {
                token_count,
                free_size: if is_tied { token_count } else { base.free_size },
                ..base
            }),
            (Axis::Free, base.free_size, &|free_size| InputSettings { free_size, ..base }),
        ];
        let mut scenarios = vec![Scenario::new(base)];
        for (axis, size, resize) in dimensions.into_iter().filter(|(axis, ..)| self.has_axis(*axis))
        {
            let others = match axis {
                Axis::Batch => vec![3, 2, 1, 2 * size],
                Axis::New => vec![size + 21, size + 1, size - 1, size * 2],
                _ if is_tied && self.has_axis(Axis::New) => continue,
                _ => vec![size + size / 7, size + 32, size * 2, size / 2, size + 1, size - 1],
            };
            let others = others.into_iter().filter(|&other| other != size && other > 0);
            match others.map(resize).find(|&settings| self.try_settings(settings, run).is_ok()) {
                Some(settings) if axis == Axis::Batch => batched = settings,
                Some(settings) => scenarios
                    .push(Scenario { seed: scenarios.len() as u64, ..Scenario::new(settings) }),
                None => frozen_dimensions.push(format!(
                    "{} is declared dynamic, but the model runs only when it is {size}",
                    self.describe_axis(axis)
                )),
            }
        }
        scenarios.push(Scenario { is_padded: true, seed: 7, ..Scenario::new(batched) });
        let later_token_counts = match (self.has_cache(), self.has_axis(Axis::New)) {
            (false, _) => vec![],
            (true, true) => vec![1, 3],
            (true, false) => vec![1, 1],
        };
        for scenario in
            scenarios.iter_mut().filter(|scenario| scenario.is_padded || scenario.seed == 0)
        {
            scenario.later_token_counts = later_token_counts.clone();
        }
        let note = "signed inputs were inconclusive, as they gave non-finite or empty outputs; positive inputs were used";
        Ok(Plan { scenarios, frozen_dimensions, note: base.is_positive.then(|| note.to_owned()) })
    }

    /// Inputs that the model runs on, with about `token_count` tokens each, and without end.
    pub(crate) fn generate_samples(
        &self,
        token_count: usize,
        run: &mut RunModel,
    ) -> Result<impl Iterator<Item = TensorMap> + use<'_>> {
        // If the model has too few positions, the search fails or falls back to a single token.
        let mut token_count = token_count;
        let settings = loop {
            let can_halve = self.has_axis(Axis::New) && token_count > 8;
            match self.find_settings(token_count, run) {
                Ok(InputSettings { token_count: 1, .. }) | Err(Error::Usage(_)) if can_halve => {
                    token_count /= 2
                }
                result => break result?,
            }
        };
        Ok((1..).map_while(move |seed| {
            let scenario = Scenario { seed, ..Scenario::new(settings) };
            Some(scenario.run_steps(self, &mut |_| Ok(OutputMap::new())).0.pop()?.feeds)
        }))
    }

    /// Calls `run` with a few hundred tokens, or a few images.
    pub(crate) fn generate_calibration_inputs(
        &self,
        run: &mut dyn FnMut(&TensorMap) -> Result<()>,
    ) -> Result<()> {
        let run = &mut |feeds: &TensorMap| run(feeds).map(|()| OutputMap::new());
        let (settings, _) = self.search(64, [None; 2], run)?;
        (1..4).try_for_each(|seed| {
            Scenario { seed, ..Scenario::new(settings) }.run_steps(self, run).1.map_or(Ok(()), Err)
        })
    }
}

/// The number of tensors that are empty, or that contain NaN.
fn count_degenerate_outputs(outputs: &OutputMap) -> usize {
    let tensors = outputs.values().filter_map(OutputValue::as_tensor);
    let has_nan = |values: Vec<f64>| values.iter().any(|value| value.is_nan());
    tensors.filter(|tensor| tensor.is_empty() || tensor.floats().is_some_and(has_nan)).count()
}

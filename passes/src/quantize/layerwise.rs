//! Runs the calibration samples through the model one layer at a time, and rounds each weight with
//! error feedback on the way. Only the moments of the current layer's input are held.

use std::ops::Range;

use itertools::{Itertools, izip};
use onnxforge_ir::{Error, Graph, Model, Result, Tensor, ValueId};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::calibrator::{Calibrator, Executor, Frame};
use super::encode::{EncodedWeight, Weight, WeightEncoder, encode_group};
use super::float_model::{LayerValues, build_float_model};
use crate::context::Context;
use crate::numerics::{CalibratedRounding, Dense, InputMoments, Observation, RoundingOptions};
use crate::ops::Encoding;

/// Frames are concatenated up to this many rows, for efficient matrix products.
const CHUNK_ROWS: usize = 512;

/// The layers that read one activation. Values are keys of frames.
pub(super) struct Step<'w> {
    activation: ValueId,
    pub group_index: usize,
    pub group: &'w [Weight],
    pub layers: Vec<Layer>,
    /// Whether the group's weights are multiplied by no other activation.
    is_only_step: bool,
}

pub(super) struct Layer {
    /// In the step's group.
    pub weight_index: usize,
    pub product: Option<ValueId>,
    residual: Option<ValueId>,
}

/// For each weight of a group that is finite, its encoding and the equivalent float weight.
pub(super) type EncodedGroup = Vec<Option<(EncodedWeight, Option<Dense>)>>;

pub(super) struct Sweep<'w> {
    pub executor: Box<dyn Executor>,
    /// In execution order.
    pub steps: Vec<Step<'w>>,
    /// One for each sample.
    pub frames: Vec<Frame>,
}

impl<'w> Sweep<'w> {
    /// `None` if the model has no layer to calibrate.
    pub fn start(
        model: &Model,
        groups: &'w [Vec<Weight>],
        calibrator: &dyn Calibrator,
    ) -> Result<Option<Self>> {
        let (float_model, layers) = build_float_model(model);
        if layers.is_empty() {
            return Ok(None);
        }
        let values =
            layers.iter().flat_map(|layer| [Some(layer.activation), layer.product, layer.residual]);
        let (executor, frames) =
            calibrator.create_executor(float_model, &values.flatten().collect_vec())?;
        let mut indices = FxHashMap::default();
        for (group_index, group) in groups.iter().enumerate() {
            for (weight_index, weight) in group.iter().enumerate() {
                indices
                    .extend(weight.nodes.iter().map(|&node| (node, (group_index, weight_index))));
            }
        }
        let mut steps = Vec::<Step>::new();
        for LayerValues { node, activation, product, residual } in layers {
            let Some((activation, &(group_index, weight_index))) =
                executor.get_key(activation).zip(indices.get(&node))
            else {
                continue;
            };
            let [product, residual] = [product, residual].map(|value| executor.get_key(value?));
            let layer = Layer { weight_index, product, residual };
            match steps
                .iter_mut()
                .find(|step| (step.activation, step.group_index) == (activation, group_index))
            {
                Some(step) => step.layers.push(layer),
                None => {
                    let group = &groups[group_index];
                    steps.push(Step {
                        activation,
                        group_index,
                        group,
                        layers: vec![layer],
                        is_only_step: true,
                    });
                }
            }
        }
        let step_counts = steps.iter().counts_by(|step| step.group_index);
        steps.iter_mut().for_each(|step| step.is_only_step = step_counts[&step.group_index] == 1);
        Ok(Some(Self { executor, steps, frames }))
    }
}

/// Returns the encodings of the groups that the samples reach, by the index of the group.
///
/// If the encoder corrects drift, each sample is run twice: in the float model, and with the weights that
/// have been rounded so far.
pub(super) fn encode_with_feedback(
    model: &Model,
    groups: &[Vec<Weight>],
    context: &Context,
    encoder: &dyn WeightEncoder,
    calibrator: &dyn Calibrator,
) -> Result<FxHashMap<usize, Vec<Option<EncodedWeight>>>> {
    let mut encoded_groups = FxHashMap::default();
    let Some(Sweep { mut executor, steps, mut frames }) = Sweep::start(model, groups, calibrator)?
    else {
        return Ok(encoded_groups);
    };
    let (sample_count, corrects_drift) = (frames.len(), encoder.corrects_drift());
    if corrects_drift {
        frames.extend_from_within(..);
    }
    for (index, step) in steps.iter().enumerate() {
        context.report_progress("calibrating", index as u64, steps.len() as u64)?;
        if encoded_groups.contains_key(&step.group_index) {
            continue;
        }
        step.advance(&mut *executor, &mut frames)?;
        let (actual, expected) = frames.split_at_mut(sample_count);
        let dequantizes = corrects_drift && index + 1 < steps.len();
        let encoded = step.encode(&model.graph, encoder, actual, expected, dequantizes);
        for (layer, product, dequantized) in step.iter_rounded_layers(&encoded) {
            step.multiply(actual, dequantized, product)?;
            step.multiply(
                expected,
                &Dense::from_matrix(&step.group[layer.weight_index].matrix),
                product,
            )?;
            executor.skip_producer(product);
        }
        encoded_groups
            .insert(step.group_index, encoded.into_iter().map(|own| Some(own?.0)).collect());
    }
    Ok(encoded_groups)
}

impl Step<'_> {
    pub fn advance(&self, executor: &mut dyn Executor, frames: &mut [Frame]) -> Result<()> {
        executor.advance(self.activation, frames)
    }

    fn get_channel_count(&self) -> usize {
        self.group[0].matrix.rows()
    }

    /// Ranges of frames whose activations have about [`CHUNK_ROWS`] rows in all.
    fn split_into_chunks(&self, frames: &[Frame]) -> Vec<Range<usize>> {
        let (mut bounds, mut length) = (vec![0], 0);
        for (index, frame) in frames.iter().enumerate() {
            length += frame.get(&self.activation).map_or(0, Tensor::len);
            if length >= CHUNK_ROWS * self.get_channel_count() || index + 1 == frames.len() {
                bounds.push(index + 1);
                length = 0;
            }
        }
        bounds.into_iter().tuple_windows().map(|(start, end)| start..end).collect()
    }

    /// `expected` has the same samples in the float model, or is empty.
    fn measure_moments(&self, actual: &[Frame], expected: &[Frame]) -> InputMoments {
        let (channels, columns) = (self.get_channel_count(), self.group[0].matrix.columns());
        let has_row_for_each_input = |key: &ValueId| {
            actual.iter().all(|frame| {
                let sizes = frame.get(&self.activation).zip(frame.get(key));
                sizes.is_some_and(|(x, residual)| {
                    residual.dims().last() == Some(&columns)
                        && x.len() / channels * columns == residual.len()
                })
            })
        };
        let is_single = self.layers.len() == 1 && self.group.len() == 1;
        let residual =
            self.layers[0].residual.filter(|key| is_single && has_row_for_each_input(key));
        let is_narrowing = is_single && !expected.is_empty() && 2 * columns <= channels;
        let weight = is_narrowing.then(|| Dense::from_matrix(&self.group[0].matrix));
        let mut moments = InputMoments::new(channels);
        for chunk in self.split_into_chunks(actual) {
            let observe = |key: ValueId, width: usize| {
                let actual = gather_rows(&actual[chunk.clone()], key, width)?;
                let expected =
                    expected.get(chunk.clone()).and_then(|frames| gather_rows(frames, key, width));
                Some(Observation {
                    expected: expected.filter(|own| own.rows() == actual.rows()),
                    actual,
                })
            };
            if let Some(input) = observe(self.activation, channels) {
                moments.add(input, residual.and_then(|key| observe(key, columns)), weight.as_ref());
            }
        }
        moments
    }

    /// Measures the activation in the frames, and rounds the group's weights for it.
    pub fn encode(
        &self,
        graph: &Graph,
        encoder: &dyn WeightEncoder,
        actual: &[Frame],
        expected: &[Frame],
        dequantizes: bool,
    ) -> EncodedGroup {
        let moments = self.measure_moments(actual, expected);
        let norms = moments.get_channel_norms();
        let encoded = encode_group(graph, self.group, encoder, norms.as_deref());
        let get_block_size = |own: &EncodedWeight| match own.encoding {
            Encoding::Int4 { block_size } => Some(block_size as usize),
            _ => None,
        };
        let block_size = encoded.iter().flatten().find_map(get_block_size).unwrap_or(32);
        // Feedback for one activation would add to the error for another.
        let rounding = (encoded.iter().flatten().next())
            .filter(|_| self.is_only_step && norms.is_some())
            .and_then(|first| {
                CalibratedRounding::new(&moments, &first.transformed.transform, block_size)
            });
        let round = |(weight, encoded): (&Weight, Option<EncodedWeight>)| {
            let encoded = encoded?;
            let Some(rounding) = &rounding else { return Some((encoded, None)) };
            let is_table = weight.is_gathered || weight.is_vocabulary_head();
            let options = RoundingOptions {
                corrects_drift: !weight.is_gathered,
                dequantizes: dequantizes && !is_table,
            };
            let rounded = rounding.round(&encoded.transformed, encoded.int8_layout, options);
            let (values, scales, block_scales) =
                (rounded.values, rounded.scales, rounded.block_scales);
            Some((EncodedWeight { values, scales, block_scales, ..encoded }, rounded.dequantized))
        };
        izip!(self.group, encoded).map(round).collect()
    }

    /// The layers whose product the caller computes, each with that value and its rounded weight.
    pub fn iter_rounded_layers<'a>(
        &'a self,
        encoded: &'a EncodedGroup,
    ) -> impl Iterator<Item = (&'a Layer, ValueId, &'a Dense)> {
        (self.layers.iter()).filter_map(|layer| {
            Some((layer, layer.product?, encoded[layer.weight_index].as_ref()?.1.as_ref()?))
        })
    }

    /// Puts the activation times `weight` into each frame, as the value `product`.
    pub fn multiply(
        &self,
        mut frames: &mut [Frame],
        weight: &Dense,
        product: ValueId,
    ) -> Result<()> {
        let lengths = self.split_into_chunks(frames).into_iter().map(|chunk| chunk.len());
        let chunks = lengths.filter_map(|length| frames.split_off_mut(..length)).collect_vec();
        let multiply_chunk = |frames: &mut [Frame]| {
            let results = gather_rows(frames, self.activation, weight.rows())?.multiply(weight);
            let mut remaining = &results.elements[..];
            for frame in frames {
                let mut dims = frame[&self.activation].dims().to_vec();
                *dims.last_mut()? = weight.columns;
                let elements = remaining.split_off(..dims.iter().product::<usize>())?;
                frame.insert(product, Tensor::from_f32(&dims, elements));
            }
            Some(())
        };
        let failure = || Error::Internal("calibration lacks the input of a layer".into());
        chunks.into_par_iter().try_for_each(multiply_chunk).ok_or_else(failure)
    }
}

/// The rows of one value in all `frames`.
fn gather_rows(frames: &[Frame], key: ValueId, columns: usize) -> Option<Dense> {
    let tensors: Vec<&Tensor> =
        frames.iter().map(|frame| frame.get(&key)).collect::<Option<_>>()?;
    Dense::from_tensors(&tensors, columns)
}

//! Chooses the weights of an int4 model that get 8 bits, within a budget of bytes.

use itertools::Itertools;
use onnxforge_ir::{Model, Result};

use super::calibrator::Calibrator;
use super::encode::{KEEPS_INT8, Weight, group_weights};
use super::int4::Int4Encoder;
use super::layerwise::Sweep;
use crate::context::Context;
use crate::numerics::Dense;

/// One in this many samples measures sensitivities, and half of them measure moments.
const PROBE_INTERVAL: usize = 32;
/// Without a budget, one in this many weights gets 8 bits.
const DEFAULT_INT8_INTERVAL: u64 = 10;
/// For the nodes of a layer that is no longer packed with others.
const OVERHEAD_BYTES: u64 = 512;

/// Weights that have one precision, so that they can be packed: those of one shape in a group.
struct Unit<'w> {
    group_index: usize,
    weights: Vec<&'w Weight>,
    /// What 8 bits add to the file.
    extra_bytes: u64,
    /// The output error when only these weights have 4 bits.
    divergence: f64,
}

/// Marks the nodes of the weights that lower the output error the most for their `extra_bytes`.
/// Without that budget, it marks a fixed share of the weights and measures nothing.
pub(super) fn assign_int8(
    model: &mut Model,
    context: &Context,
    encoder: &Int4Encoder,
    calibrator: Option<&dyn Calibrator>,
    extra_bytes: Option<u64>,
) -> Result<()> {
    let groups = group_weights(&model.graph);
    let mut units = Vec::new();
    for (group_index, group) in groups.iter().enumerate() {
        let eligible = group.iter().filter(|weight| !encoder.needs_int8(weight));
        for columns in eligible.clone().map(|weight| weight.matrix.columns()).unique() {
            let weights =
                eligible.clone().filter(|weight| weight.matrix.columns() == columns).collect_vec();
            let extra_bytes = weights
                .iter()
                .map(|weight| encoder.count_int8_extra_bytes(weight) + OVERHEAD_BYTES)
                .sum();
            units.push(Unit { group_index, weights, extra_bytes, divergence: 0.0 });
        }
    }
    // The first and the last layers are usually the most sensitive.
    let unit_count = units.len();
    let get_distance =
        |(index, _): &(usize, Unit)| (2 * index + 1).min(2 * (unit_count - 1 - index));
    let mut units = units
        .into_iter()
        .enumerate()
        .sorted_by_key(get_distance)
        .map(|(_, unit)| unit)
        .collect_vec();
    let costs = units.iter().map(|unit| unit.extra_bytes);
    let (min_cost, total_cost) = (costs.clone().min().unwrap_or(0), costs.sum::<u64>());
    let is_choice = extra_bytes.is_some_and(|bytes| (min_cost..total_cost).contains(&bytes));
    if let Some(calibrator) = calibrator.filter(|_| is_choice) {
        measure_divergences(model, &groups, context, encoder, calibrator, &mut units)?;
        let get_gain = |unit: &Unit| unit.divergence / unit.extra_bytes as f64;
        units.sort_by(|a, b| get_gain(b).total_cmp(&get_gain(a)));
    }
    let mut remaining_bytes = extra_bytes.unwrap_or(total_cost / DEFAULT_INT8_INTERVAL);
    for unit in units {
        match remaining_bytes.checked_sub(unit.extra_bytes) {
            Some(remainder) => remaining_bytes = remainder,
            None if extra_bytes.is_some() => continue,
            None => break,
        }
        for &node in unit.weights.iter().flat_map(|weight| &weight.nodes) {
            model.graph.node_mut(node).set(KEEPS_INT8, 1);
        }
    }
    Ok(())
}

/// At each unit, the runs of a few samples fork into a variant in which only that unit is rounded.
/// All variants share one pass over the later weights.
fn measure_divergences(
    model: &Model,
    groups: &[Vec<Weight>],
    context: &Context,
    encoder: &Int4Encoder,
    calibrator: &dyn Calibrator,
    units: &mut [Unit],
) -> Result<()> {
    let Some(Sweep { mut executor, steps, mut frames }) = Sweep::start(model, groups, calibrator)?
    else {
        return Ok(());
    };
    let probe_count = frames.len().div_ceil(PROBE_INTERVAL);
    frames.truncate(frames.len().div_ceil(2));
    let sample_count = frames.len();
    // Feedback understates the error on the samples that it was fitted to.
    let fitted = probe_count.min(sample_count.saturating_sub(1))..sample_count;
    let mut variant_units = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        // The work of a step grows with the number of variants.
        context.report_progress(
            "measuring sensitivity",
            index.pow(2) as u64,
            steps.len().pow(2) as u64,
        )?;
        step.advance(&mut *executor, &mut frames)?;
        let encoded = step.encode(&model.graph, encoder, &frames[fitted.clone()], &[], true);
        for (layer, product, _) in step.iter_rounded_layers(&encoded) {
            step.multiply(
                &mut frames,
                &Dense::from_matrix(&step.group[layer.weight_index].matrix),
                product,
            )?;
            executor.skip_producer(product);
        }
        for (unit_index, unit) in
            units.iter().enumerate().filter(|(_, unit)| unit.group_index == step.group_index)
        {
            let mut variant = frames[..probe_count].to_vec();
            let is_in_unit = |index: usize| {
                unit.weights.iter().any(|&own| std::ptr::eq(own, &step.group[index]))
            };
            let layers = step
                .iter_rounded_layers(&encoded)
                .filter(|(layer, ..)| is_in_unit(layer.weight_index))
                .collect_vec();
            for &(_, product, dequantized) in &layers {
                step.multiply(&mut variant, dequantized, product)?;
            }
            if !layers.is_empty() {
                frames.extend(variant);
                variant_units.push(unit_index);
            }
        }
    }
    if !variant_units.is_empty() {
        let divergences =
            executor.measure_divergences(&frames[..probe_count], &frames[sample_count..])?;
        variant_units
            .into_iter()
            .zip(divergences)
            .for_each(|(index, own)| units[index].divergence = own);
    }
    Ok(())
}

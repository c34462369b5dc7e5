//! Matches the path from the query-key MatMul through the Softmax to the value MatMul.

use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::{NodeRef, ValueRef, ops};

use super::operands::strip_scale;
use super::weight_mask;
use crate::analysis::constants::get_splat_value;
use crate::analysis::mask_range::get_upper_bound;
use crate::rewrite::{Site, ensure};

/// With a higher fill, real scores would seldom be far enough above it for the fused operator.
const MAX_FILL: f64 = -1e4;
/// A higher fill absorbs only scores that are smaller than real ones.
pub(super) const MAX_ABSORBING_FILL: f64 = -1e9;
const MAX_STEPS: usize = 12;

/// An operation that is applied to the scores before the Softmax.
#[derive(Clone, Copy)]
pub(super) enum ScoreStep<'g> {
    Scale(f64),
    /// A factor or divisor that is not a known number, but is the same for all keys.
    RowScale(ValueRef<'g>),
    Tanh,
    /// An Add, Sub, Where or Max, which has the scores as this input.
    Mask(usize),
    Reshape,
    /// Subtracting it changes no Softmax.
    RowMaximum,
    Cast,
}

pub(super) struct AttentionPattern<'g> {
    pub score_matmul: NodeRef<'g>,
    pub value_matmul: NodeRef<'g>,
    /// The factors that are not numbers, with their nodes.
    pub row_scales: Vec<(NodeRef<'g>, ValueRef<'g>)>,
    /// From the first mask on, in order.
    pub steps: Vec<(NodeRef<'g>, ScoreStep<'g>)>,
    pub scale: f64,
    pub softcap: Option<f64>,
    /// Whether fully masked rows get zeros instead of NaN.
    pub has_nan_guard: bool,
    /// The last step, if it is a Where whose mask also zeroes the weights.
    pub repeated_mask: Option<NodeRef<'g>>,
    pub nodes: Vec<NodeRef<'g>>,
}

impl<'g> AttentionPattern<'g> {
    pub fn match_softmax(at: &Site<'g>) -> Option<Self> {
        ensure(reaches_matmul(at.input(0)?, false) && reaches_matmul(at.output(0)?, true))?;
        let mut nodes = vec![at.node];
        let (score_matmul, steps) = match trace_scores(at.input(0)?, MAX_STEPS) {
            Ok(found) => found,
            Err(reason) => return at.refuse(reason),
        };
        let (value_matmul, has_nan_guard, zeroing) = match_value_matmul(at, &mut nodes)?;
        nodes.extend(steps.iter().map(|(node, _)| *node).chain([score_matmul, value_matmul]));
        let maxima = steps.iter().filter(|(_, step)| matches!(step, ScoreStep::RowMaximum));
        nodes.extend(maxima.filter_map(|(node, _)| node.input(1)?.producer()));
        for reshape in nodes.iter().filter(|node| node.has_trait(OpTrait::Reshape)) {
            let last_two = |value: ValueRef| value.dim(-2).zip(value.dim(-1));
            let keeps_rows = last_two(reshape.input(0)?)
                .is_some_and(|dims| Some(dims) == reshape.output(0).and_then(last_two));
            at.require(keeps_rows, "a Reshape in it may mix queries and keys")?;
        }
        let (row_scales, scale, softcap) = (Vec::new(), 1.0, None);
        let mut pattern = Self {
            score_matmul,
            value_matmul,
            row_scales,
            steps: Vec::new(),
            scale,
            softcap,
            has_nan_guard,
            repeated_mask: None,
            nodes,
        };
        steps.into_iter().try_for_each(|(node, step)| pattern.add_step(at, node, step))?;
        if let Some(zeroing) = zeroing {
            pattern.repeated_mask = Some(weight_mask::find_masking_step(at, &pattern, zeroing)?);
        }
        if let Some(cap) = pattern.softcap {
            pattern.scale *= cap;
        }
        let is_usable = |factor: f64| (factor as f32).is_normal() && factor > 0.0;
        at.require(
            is_usable(pattern.scale) && pattern.softcap.is_none_or(is_usable),
            "its scale is not a positive number",
        )?;
        Some(pattern)
    }

    /// Each masking node, with the index of the input that takes the scores.
    pub fn get_masks(&self) -> impl Iterator<Item = (NodeRef<'g>, usize)> {
        self.steps.iter().filter_map(|&(node, step)| match step {
            ScoreStep::Mask(scores) => Some((node, scores)),
            _ => None,
        })
    }

    /// Whether a mask might broadcast the scores of a single key over several values. The past keys
    /// and values of one cache are taken to be equally long.
    pub fn may_broadcast_key(&self) -> bool {
        let get_length = |node: NodeRef, axis| node.input(1).and_then(|operand| operand.dim(axis));
        let Some(key_count) = get_length(self.score_matmul, -1) else { return false };
        let exceeds_key_count = |operand: ValueRef| {
            operand
                .dim(-1)
                .is_some_and(|size| size != 1 && !operand.graph.sizes().at_least(&key_count, &size))
        };
        let mut mask_operands = self.get_masks().flat_map(|(node, scores)| {
            node.inputs().enumerate().filter(move |(index, _)| *index != scores)
        });
        get_length(self.value_matmul, -2) != Some(key_count.clone())
            && key_count.fixed().is_none_or(|count| count == 1)
            && !self.score_matmul.input(1).is_some_and(is_concatenated)
            && mask_operands.any(|(_, operand)| exceeds_key_count(operand))
    }

    /// Whether a mask might broadcast the scores to a larger batch or more heads.
    pub fn may_broadcast_scores(&self) -> bool {
        let leading = |value: Option<ValueRef>| {
            value?.shape().map(|shape| shape[..shape.len().saturating_sub(2)].to_vec())
        };
        self.steps.iter().any(|&(node, step)| match step {
            ScoreStep::Mask(scores) => {
                leading(node.input(scores)).is_none_or(|dims| Some(dims) != leading(node.output(0)))
            }
            _ => false,
        })
    }

    /// Whether the query, the key and the value are all projections of one value.
    pub fn is_self_attention(&self) -> bool {
        let operands =
            [self.score_matmul.input(0), self.score_matmul.input(1), self.value_matmul.input(1)];
        let [query, key, value] = operands.map(|operand| find_projection_input(operand?, &mut 64));
        query.is_some() && query == key && query == value
    }

    fn add_step(&mut self, at: &Site, node: NodeRef<'g>, step: ScoreStep<'g>) -> Option<()> {
        let is_shifted = self
            .steps
            .iter()
            .any(|(_, step)| matches!(step, ScoreStep::Mask(_) | ScoreStep::RowMaximum));
        match step {
            ScoreStep::Scale(factor) => {
                *self.softcap.as_mut().unwrap_or(&mut self.scale) *= factor;
                let keeps_fills = factor >= 1.0
                    || self.steps.iter().all(|(node, _)| !node.is("Where") && !node.is("Max"));
                at.require(keeps_fills, "its scores are scaled after they are masked")?;
            }
            ScoreStep::RowScale(factor) => {
                at.require(
                    self.steps.iter().all(|(_, step)| matches!(step, ScoreStep::Scale(_)))
                        && self.softcap.is_none(),
                    "its scores are multiplied by a tensor after other steps",
                )?;
                self.row_scales.push((node, factor));
                return Some(());
            }
            ScoreStep::Tanh => {
                at.require(
                    !is_shifted && self.softcap.is_none(),
                    "its scores go through a Tanh after they are shifted",
                )?;
                self.softcap = Some(1.0);
            }
            ScoreStep::Mask(_) | ScoreStep::Reshape | ScoreStep::RowMaximum | ScoreStep::Cast => {}
        }
        self.steps.push((node, step));
        Some(())
    }
}

/// Whether a Concat computes `key`, before any scaling and data movement.
pub(super) fn is_concatenated(key: ValueRef) -> bool {
    let mut producers = std::iter::successors(strip_scale(key).0.producer(), |node| {
        strip_scale(node.input(0).filter(|_| node.has_trait(ops::OpTrait::DataMovement))?)
            .0
            .producer()
    });
    producers.any(|node| {
        node.is("Concat") && node.int("axis").is_some_and(|axis| matches!(axis, 2 | -2))
    })
}

fn is_activation_matmul(node: NodeRef) -> bool {
    (node.is("MatMul") || node.is("Einsum"))
        && node.inputs().all(|input| input.constant().is_none())
}

/// The input of the nearest linear layer that `value` is computed from. `budget` is the number of
/// values that may still be visited.
fn find_projection_input<'g>(value: ValueRef<'g>, budget: &mut usize) -> Option<ValueRef<'g>> {
    *budget = budget.checked_sub(1)?;
    let node = value.producer()?;
    if (node.is("MatMul") || node.is("Gemm")) && node.input(1)?.constant().is_some() {
        return node.input(0);
    }
    let is_data = |input: &ValueRef| input.dtype().is_float() && input.constant().is_none();
    node.inputs().filter(is_data).find_map(|input| find_projection_input(input, budget))
}

/// An approximate search, which only decides whether a skipped Softmax is reported.
fn reaches_matmul(start: ValueRef, is_forward: bool) -> bool {
    let (mut pending, mut budget) = (std::collections::VecDeque::from([start]), 48);
    while let Some(value) = pending.pop_front().filter(|_| budget > 0) {
        budget -= 1;
        let next: Vec<NodeRef> = if is_forward {
            value.consumers().take(4).collect()
        } else {
            value.producer().into_iter().collect()
        };
        for node in next {
            match node.op() {
                "MatMul" | "Einsum"
                    if is_activation_matmul(node)
                        || node.input(1).and_then(ValueRef::rank) > Some(2) =>
                {
                    return true;
                }
                "MatMul" | "Einsum" | "Gemm" | "Conv" | "Shape" => {}
                _ if is_forward => pending.extend(node.outputs()),
                _ => {
                    pending.extend(node.inputs().filter(|input| input.constant().is_none()).take(3))
                }
            }
        }
    }
    false
}

type Path<'g> = (NodeRef<'g>, Vec<(NodeRef<'g>, ScoreStep<'g>)>);

/// The MatMul that `value` is computed from and the steps after it, or the reason for skipping.
fn trace_scores(value: ValueRef<'_>, depth: usize) -> Result<Path<'_>, String> {
    let node =
        value.producer().filter(|_| depth > 0).ok_or("its scores do not come from a MatMul")?;
    if node.is("MatMul") {
        return Ok((node, Vec::new()));
    }
    let mut first_reason = None;
    for (index, input) in
        node.inputs().enumerate().take(3).filter(|(_, input)| input.dtype().is_float())
    {
        let Some(step) = classify_step(node, index) else { continue };
        match trace_scores(input, depth - 1).and_then(|path| Ok((path, step?))) {
            Ok(((score_matmul, mut steps), step)) => {
                steps.push((node, step));
                return Ok((score_matmul, steps));
            }
            Err(reason) if reaches_matmul(input, false) => {
                first_reason = first_reason.or(Some(reason))
            }
            Err(_) => {}
        }
    }
    Err(first_reason
        .unwrap_or_else(|| format!("its scores go through {}", node.op().escape_debug())))
}

/// The step that `node` applies if input `index` is the scores. `None` for an unknown operation,
/// and an error for one that fusion would change.
fn classify_step(node: NodeRef<'_>, index: usize) -> Option<Result<ScoreStep<'_>, String>> {
    let (scores, other) = (
        node.input(index)?,
        node.inputs()
            .enumerate()
            .filter(|(other_index, _)| *other_index != index)
            .last()
            .map(|(_, other)| other),
    );
    let is_binary = node.input_ids().len() == 2;
    Some(Ok(match (node.op(), index) {
        ("Mul", _) | ("Div", 0) => match other?.scalar().filter(|_| other.and_then(ValueRef::rank) <= scores.rank()) {
            Some(scalar) => ScoreStep::Scale(if node.is("Mul") { scalar } else { scalar.recip() }),
            None if other?.dim(-1).is_none_or(|size| size == 1) && node.output(0)?.has_shape_of(scores) => ScoreStep::RowScale(other?),
            None => return Some(Err("its scores are multiplied by a tensor that varies with the key".into())),
        },
        ("Sub", 0) if is_row_maximum(other?, scores) => ScoreStep::RowMaximum,
        ("Add" | "Sum", _) | ("Sub", 0) if is_binary => ScoreStep::Mask(index),
        ("Where", 1 | 2) | ("Max", _) if node.is("Where") || is_binary => match get_upper_bound(other?) <= MAX_FILL {
            true => ScoreStep::Mask(index),
            false => return Some(Err("its mask overwrites scores with a value above -10000, which real scores may fall below".into())),
        },
        ("Tanh", _) => ScoreStep::Tanh,
        ("Cast", _) if is_float_cast(node) => ScoreStep::Cast,
        (_, 0) if node.has_trait(OpTrait::Reshape) => ScoreStep::Reshape,
        _ => return None,
    }))
}

fn is_row_maximum(value: ValueRef, scores: ValueRef) -> bool {
    let is_over_keys = |axes: Vec<bool>| {
        axes.split_last().is_some_and(|(last, rest)| *last && !rest.contains(&true))
    };
    value.get_producer_if("ReduceMax").is_some_and(|reduce| {
        reduce.input(0) == Some(scores)
            && reduce.int("keepdims") != Some(0)
            && ops::reduced_axes(reduce).is_some_and(is_over_keys)
    })
}

/// f16 models compute their Softmax in f32. `Operands` rejects a Cast that loses precision.
fn is_float_cast(cast: NodeRef) -> bool {
    let types = cast.input(0).zip(cast.output(0)).map(|(from, to)| (from.dtype(), to.dtype()));
    types.is_some_and(|(from, to)| from.is_float() && to.is_float())
}

/// The second MatMul, whether NaN weights are replaced by zeros on the way, and any Where that zeroes
/// masked weights, with the index of its input that takes them.
type ValuePath<'g> = (NodeRef<'g>, bool, Option<(NodeRef<'g>, usize)>);

fn match_value_matmul<'g>(at: &Site<'g>, nodes: &mut Vec<NodeRef<'g>>) -> Option<ValuePath<'g>> {
    let (mut weights, mut has_nan_guard, mut zeroing) = (at.output(0)?, false, None);
    for _ in 0..MAX_STEPS {
        let consumers =
            || weights.consumers().filter(|consumer| consumer.input(0) == Some(weights));
        if let Some(matmul) = consumers().find(|consumer| consumer.is("MatMul")) {
            return Some((matmul, has_nan_guard, zeroing));
        }
        if let Some((select, index)) =
            weight_mask::match_zeroing(weights).filter(|_| zeroing.is_none())
        {
            (weights, zeroing) = (select.output(0)?, Some((select, index)));
            nodes.push(select);
            continue;
        }
        let guard = weights.consumers().find_map(|select| {
            let test = select
                .input(0)?
                .get_producer_if("IsNaN")
                .filter(|test| test.input(0) == Some(weights))?;
            let is_guard = select.is("Where")
                && select.input(2) == Some(weights)
                && get_splat_value(select.input(1)?) == Some(0.0);
            (is_guard && select.output(0)?.has_shape_of(weights)).then_some([test, select])
        });
        has_nan_guard |= guard.is_some();
        let is_neutral = |&consumer: &NodeRef| {
            consumer.has_trait(OpTrait::Reshape) || consumer.is("Cast") && is_float_cast(consumer)
        };
        let Some(next) = guard.map(Vec::from).or_else(|| Some(vec![consumers().find(is_neutral)?]))
        else {
            return at.refuse(format!(
                "its weights go through {}",
                weights.consumers().next()?.op().escape_debug()
            ));
        };
        weights = next.last()?.output(0)?;
        nodes.extend(next);
    }
    None
}

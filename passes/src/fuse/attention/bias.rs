//! Builds the additive bias by replaying the model's masking steps on zero scores. Layers with the
//! same mask produce identical nodes, which cleanup deduplicates.

use onnxforge_ir::ops::SliceAxis;
use onnxforge_ir::{DType, Dim, NodeRef, ValueId, ValueRef};

use super::operands::Operands;
use super::pattern::{AttentionPattern, ScoreStep};
use super::weight_mask::{WeightMask, limit_fill};
use crate::analysis::mask_range::{build_finite_bias, get_lower_bound, get_lowest_finite};
use crate::rewrite::{Patch, Site, ensure};

#[derive(Clone)]
pub(super) struct Bias {
    /// Has rank 4, and broadcasts to `[B, N, S, T]` after the slice.
    pub source: ValueId,
    /// The end of the slice that fits a shared mask to this layer's cache, as a one-element vector.
    /// The slice is applied last, so that all other nodes are shared between layers.
    slice_end: Option<ValueId>,
    pub is_per_head: bool,
    pub may_be_infinite: bool,
    pub weight_mask: Option<WeightMask>,
    dtype: DType,
}

impl Bias {
    /// Replays the steps on `scores`, or else on zeros. The inner `None` is attention without a mask.
    pub fn build(
        at: &Site,
        pattern: &AttentionPattern,
        operands: &Operands,
        scores: Option<ValueId>,
        patch: &mut Patch,
    ) -> Option<Option<Self>> {
        let mut replay = MaskReplay {
            at,
            patch,
            operands,
            shape_proxy: None,
            is_per_head: false,
            slice_end: None,
            may_defer_slice: scores.is_none()
                && pattern.get_masks().count() == 1
                && pattern.repeated_mask.is_none(),
        };
        let (mut bias, mut lower_bound, mut weight_mask) = (scores, 0.0, None);
        for &(node, step) in &pattern.steps {
            match (step, bias) {
                (ScoreStep::Scale(factor), Some(previous)) => {
                    let scalar = replay.patch.scalar(operands.dtype, factor)?;
                    bias = Some(replay.patch.op("Mul", [previous, scalar]));
                    lower_bound =
                        if factor > 0.0 { lower_bound * factor } else { f64::NEG_INFINITY };
                }
                (ScoreStep::Tanh, Some(previous)) => {
                    bias = Some(replay.patch.op("Tanh", [previous]))
                }
                (ScoreStep::Mask(index), _) if pattern.repeated_mask == Some(node) => {
                    let fill = node.input(3 - index)?.scalar()?;
                    let fill =
                        if scores.is_some() { fill } else { limit_fill(fill, operands.dtype) };
                    let (mask, masked) = replay.replay_repeated_mask(node, index, bias, fill)?;
                    (bias, weight_mask, lower_bound) =
                        (Some(masked), Some(mask), f64::min(lower_bound, fill));
                }
                (ScoreStep::Mask(scores), _) => {
                    bias = Some(replay.replay_mask(node, scores, bias)?);
                    let other = get_lower_bound(
                        node.inputs().enumerate().filter(|(index, _)| *index != scores).last()?.1,
                    );
                    lower_bound = match node.op() {
                        "Where" => f64::min(lower_bound, other),
                        "Max" => f64::max(lower_bound, other),
                        "Sub" => f64::NEG_INFINITY,
                        _ => lower_bound + other,
                    };
                }
                (ScoreStep::Reshape, _) => replay.replay_reshape(node)?,
                _ => {}
            }
            // No later step undoes an overflow.
            if lower_bound < get_lowest_finite(operands.dtype) {
                lower_bound = f64::NEG_INFINITY;
            }
        }
        let MaskReplay { slice_end, is_per_head, .. } = replay;
        let may_be_infinite =
            lower_bound.is_nan() || lower_bound < get_lowest_finite(operands.dtype);
        let four_axes = patch.ints(&[1; 4]);
        let source = bias.map(|bias| patch.op("Expand", [bias, four_axes]));
        Some(source.map(|source| Self {
            source,
            slice_end,
            is_per_head,
            may_be_infinite,
            weight_mask,
            dtype: operands.dtype,
        }))
    }

    fn apply_slice(&self, patch: &mut Patch, x: ValueId) -> ValueId {
        let Some(end) = self.slice_end else { return x };
        let (start, axis) = (patch.ints(&[0]), patch.ints(&[3]));
        patch.op("Slice", [x, start, end, axis])
    }

    /// With all S rows and T columns, as fused operators need it.
    pub fn expand_to_scores(&self, patch: &mut Patch, queries: ValueId, keys: ValueId) -> ValueId {
        let one = patch.ints(&[1]);
        let rows = patch
            .expand(self.source, &[queries, if self.slice_end.is_some() { one } else { keys }]);
        let sliced = self.apply_slice(patch, rows);
        patch.expand(sliced, &[keys])
    }

    /// Replaces -∞ with finite values, so that a fully masked row gives no NaN.
    pub fn make_finite(&self, patch: &mut Patch) -> Option<Self> {
        let source = build_finite_bias(patch, self.source, self.dtype)?;
        Some(Self { source, may_be_infinite: false, ..self.clone() })
    }

    /// 1 for each row with an unmasked key and otherwise 0, in a shape that broadcasts to `[B, N,
    /// S, 1]`.
    pub fn build_unmasked_row_flags(&self, patch: &mut Patch) -> Option<ValueId> {
        let masked = patch.scalar(self.dtype, f64::NEG_INFINITY)?;
        let visible = patch.op("Greater", [self.source, masked]);
        let visible = patch.cast(visible, self.dtype);
        let inputs = [self.apply_slice(patch, visible), patch.ints(&[3])];
        Some(patch.op("ReduceMax", inputs))
    }
}

struct MaskReplay<'a, 'g> {
    at: &'a Site<'g>,
    patch: &'a mut Patch,
    operands: &'a Operands,
    /// After a Reshape of the scores: a tensor of their shape, of which only the dimensions are
    /// used.
    shape_proxy: Option<ValueId>,
    is_per_head: bool,
    may_defer_slice: bool,
    slice_end: Option<ValueId>,
}

impl MaskReplay<'_, '_> {
    fn get_shape_proxy(&mut self) -> Option<ValueId> {
        if self.shape_proxy.is_none() {
            let Operands { original_query, rank, values: [_, key, _], .. } = *self.operands;
            let parts =
                [self.patch.sizes(original_query, 0..rank as i64 - 1), self.patch.sizes(key, 2..3)];
            let placeholder = self.patch.scalar(DType::Bool, 0.0)?;
            self.shape_proxy = Some(self.patch.expand(placeholder, &parts));
        }
        self.shape_proxy
    }

    fn replay_reshape(&mut self, node: NodeRef) -> Option<()> {
        let inputs = [self.get_shape_proxy(), node.input_id(1)];
        self.shape_proxy = Some(self.patch.node_like(node, inputs).output());
        Some(())
    }

    fn replay_mask(
        &mut self,
        node: NodeRef,
        scores: usize,
        previous: Option<ValueId>,
    ) -> Option<ValueId> {
        let mut inputs = Vec::new();
        for (index, input) in node.inputs().enumerate() {
            inputs.push(match index == scores {
                true => previous.or_else(|| self.patch.scalar(self.operands.dtype, 0.0))?,
                false => self.align_operand(input, node, node.input(scores)?)?,
            });
        }
        match (node.op(), previous) {
            ("Add" | "Sum", None) => Some(inputs[1 - scores]),
            _ => Some(self.patch.op(node.op(), inputs)),
        }
    }

    /// The mask of the Where `node`, which has the scores as input `index`, and its result for `fill`.
    fn replay_repeated_mask(
        &mut self,
        node: NodeRef,
        index: usize,
        previous: Option<ValueId>,
        fill: f64,
    ) -> Option<(WeightMask, ValueId)> {
        let (condition, dtype) =
            (self.align_operand(node.input(0)?, node, node.input(index)?)?, self.operands.dtype);
        let patch = &mut *self.patch;
        let four_axes = patch.ints(&[1; 4]);
        let condition = patch.expand(condition, &[four_axes]);
        let mask = if index == 1 { condition } else { patch.op("Not", [condition]) };
        let inputs =
            [mask, previous.or_else(|| patch.scalar(dtype, 0.0))?, patch.scalar(dtype, fill)?];
        Some((WeightMask(mask), patch.op("Where", inputs)))
    }

    /// An operand of `node`, made to broadcast against `[B, N, S, T]` as it did against `scores`.
    fn align_operand(
        &mut self,
        operand: ValueRef,
        node: NodeRef,
        scores: ValueRef,
    ) -> Option<ValueId> {
        let (Some(shape), Some(scores_shape)) = (operand.shape(), scores.shape()) else {
            return self.at.refuse("the rank of its mask is not known");
        };
        self.at
            .require(shape.len() <= scores_shape.len(), "its mask has more axes than its scores")?;
        let others_are_scalars =
            node.inputs().filter(|input| input.scalar().is_none()).count() == 2;
        let unsliced = (self.may_defer_slice && others_are_scalars)
            .then(|| self.strip_slice(operand))
            .flatten();
        let mut id = unsliced.unwrap_or(operand.id);
        if operand.dtype().is_float() && operand.dtype() != self.operands.dtype {
            self.at.require(
                operand.dtype().fits_in(self.operands.dtype),
                "its mask has a wider type than its query",
            )?;
            id = self.patch.cast(id, self.operands.dtype);
        }
        let Operands { heads, ref batch, .. } = *self.operands;
        let leading = &shape[..shape.len().saturating_sub(2)];
        if leading.iter().all(|size| *size == 1) {
            return Some(
                self.patch
                    .squeeze(id, &(4..shape.len() as i64).map(|axis| axis - 4).collect::<Vec<_>>()),
            );
        }
        let is_reshaped = self.shape_proxy.is_some();
        match &scores_shape[..scores_shape.len() - 2] {
            [scores_batch, scores_heads]
                if !is_reshaped || *scores_heads == heads && scores_batch == batch =>
            {
                self.is_per_head |= *leading.last()? != 1;
                Some(id)
            }
            [_] if heads == 1 => Some(self.patch.unsqueeze(id, &[1])),
            scores_leading => {
                let result = node.output(0)?.shape()?;
                self.at.require(
                    result[..scores_shape.len() - 2] == *scores_leading,
                    "its mask may enlarge its scores",
                )?;
                let (shape_proxy, ones) = (self.get_shape_proxy()?, self.patch.ints(&[1, 1]));
                let leading_dims = self.patch.sizes(shape_proxy, 0..scores_shape.len() as i64 - 2);
                let broadcast = self.patch.expand(id, &[leading_dims, ones]);
                let last_two = self
                    .patch
                    .sizes(broadcast, scores_shape.len() as i64 - 2..scores_shape.len() as i64);
                let parts = [self.patch.sizes(self.operands.values[0], 0..2), last_two];
                self.is_per_head = true;
                Some(self.patch.reshape_to(broadcast, &parts))
            }
        }
    }

    /// `operand` without its slice `[..., :n]`, if it is a slice of a shared mask, possibly
    /// followed by a Where that converts it to scalars.
    fn strip_slice(&mut self, operand: ValueRef) -> Option<ValueId> {
        let select = operand.get_producer_if("Where").filter(|node| {
            node.inputs().skip(1).all(|fill| {
                fill.scalar().is_some() && fill.rank() <= node.input(0).and_then(ValueRef::rank)
            })
        });
        let slice =
            select.map_or(Some(operand), |select| select.input(0))?.get_producer_if("Slice")?;
        let (shared_mask, [window]) = (slice.input(0)?, &SliceAxis::from_node(slice)?[..]) else {
            return None;
        };
        ensure(
            Some(window.axis + 1) == shared_mask.rank()
                && window.start == Dim::ZERO
                && window.step == 1
                && shared_mask.uses().len() > 1,
        )?;
        self.slice_end = Some(self.patch.cast(slice.input_id(2)?, DType::I64));
        Some(select.map_or(shared_mask.id, |select| {
            self.patch
                .node_like(select, [Some(shared_mask.id), select.input_id(1), select.input_id(2)])
                .output()
        }))
    }
}

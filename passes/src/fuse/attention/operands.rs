//! The query, key and value as `[B, heads, length, size]`, whatever layout the MatMuls have.

use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::{DType, Dim, ValueId, ValueRef};

use super::pattern::{AttentionPattern, ScoreStep};
use crate::rewrite::{Patch, Site};

pub(super) struct Operands {
    pub values: [ValueId; 3],
    pub batches: [Dim; 3],
    /// Of the result, which the operands and the mask broadcast to.
    pub batch: Dim,
    pub rows: Dim,
    pub query_rows: Dim,
    pub heads: i64,
    pub kv_heads: i64,
    pub head_size: i64,
    pub value_size: i64,
    pub dtype: DType,
    /// The product of the scalars that the query and the key were multiplied by.
    pub scale: f64,
    /// The query as the first MatMul has it, and that MatMul's rank.
    pub original_query: ValueId,
    pub rank: usize,
}

/// `value` before any multiplications by positive scalars, and their product.
pub(super) fn strip_scale(mut value: ValueRef<'_>) -> (ValueRef<'_>, f64) {
    let mut scale = 1.0;
    while let Some(node) = value.producer().filter(|node| node.is("Mul") || node.is("Div")) {
        let is_scalar = |(x, factor): &(ValueRef, ValueRef)| {
            factor.rank() <= x.rank()
                && factor.scalar().is_some_and(|factor| (1e-6..1e6).contains(&(factor * scale)))
        };
        let Some((x, factor)) =
            node.operands().take(if node.is("Mul") { 2 } else { 1 }).find(is_scalar)
        else {
            break;
        };
        let factor = factor.scalar().unwrap_or(1.0);
        (value, scale) = (x, if node.is("Mul") { scale * factor } else { scale / factor });
    }
    (value, scale)
}

impl Operands {
    pub fn from_pattern(at: &Site, pattern: &AttentionPattern, patch: &mut Patch) -> Option<Self> {
        let ((query, query_scale), (key, key_scale)) = (
            strip_scale(pattern.score_matmul.input(0)?),
            strip_scale(pattern.score_matmul.input(1)?),
        );
        let (value, result) = (pattern.value_matmul.input(1)?, pattern.value_matmul.output(0)?);
        let shapes: Option<Vec<_>> =
            [query, key, value, result].iter().map(|operand| operand.shape()).collect();
        let Some(mut shapes) = shapes else {
            return at.refuse("the ranks of its operands are not known");
        };
        let rank = shapes[0].len();
        at.require(
            (2..=4).contains(&rank) && shapes.iter().all(|shape| shape.len() == rank),
            "its operands do not all have 2, 3 or 4 axes",
        )?;
        let dtype = query.dtype();
        let is_rounded = |node: &onnxforge_ir::NodeRef| {
            node.is("Cast") && node.output(0).is_some_and(|cast| !dtype.fits_in(cast.dtype()))
        };
        at.require(
            value.dtype() == dtype && !pattern.nodes.iter().any(is_rounded),
            "an intermediate value is cast to a narrower type",
        )?;
        let get_positive =
            |size: Option<Dim>| size?.fixed().filter(|size| (1..1 << 24).contains(size));
        let Some((head_size, value_size)) =
            get_positive(query.dim(-1)).zip(get_positive(value.dim(-1)))
        else {
            return at.refuse("its head size is not fixed");
        };
        let has_one_key = key.dim(-1)? == 1 && value.dim(-2)? != 1;
        at.require(!has_one_key, "a single key is broadcast over the values")?;
        if pattern.nodes.iter().any(|node| node.has_trait(OpTrait::Reshape)) {
            // Reshapes keep the number of rows, even where inference cannot tell that they do.
            let before = pattern.score_matmul.output(0)?.shape()?;
            let after = pattern.value_matmul.input(0)?.shape()?;
            let is_plain =
                rank > 2 && after.len() == rank && before[1..rank - 1] == after[1..rank - 1];
            let has_one_batch = shapes[..3].iter().all(|shape| shape[0] == before[0]);
            at.require(
                is_plain && has_one_batch && !pattern.may_broadcast_scores(),
                "its scores are reshaped and may be broadcast too",
            )?;
            shapes[3][0] = before[0].clone();
        }

        let mut scaled_query = query.id;
        for (node, factor) in &pattern.row_scales {
            scaled_query = patch.op(node.op(), [scaled_query, factor.id]);
        }
        let mut perm: Vec<i64> = (0..rank as i64).collect();
        perm.swap(rank - 2, rank - 1);
        let mut values = [scaled_query, patch.transpose(key.id, &perm), value.id];
        let leading = |index: usize| shapes[index][0].clone();
        let (heads, kv_heads, batches) = match rank {
            2 => {
                values = values.map(|operand| patch.unsqueeze(operand, &[0, 1]));
                (1, 1, [const { Dim::ONE }; 4])
            }
            3 => match find_merged_heads(pattern, query)
                .filter(|_| (1..4).all(|index| leading(index) == leading(0)))
            {
                Some((heads, batch)) => {
                    values = values.map(|operand| unmerge_heads(patch, operand, heads));
                    (heads, heads, std::array::from_fn(|_| batch.clone()))
                }
                None => {
                    values = values.map(|operand| patch.unsqueeze(operand, &[1]));
                    (1, 1, std::array::from_fn(leading))
                }
            },
            _ => {
                let Some(heads) = get_positive(Some(shapes[3][1].clone())) else {
                    return at.refuse("its number of heads is not fixed");
                };
                let kv_heads = if shapes[1][1] == 1 && shapes[2][1] == 1 { 1 } else { heads };
                for (index, expected) in [heads, kv_heads, kv_heads].into_iter().enumerate() {
                    if shapes[index][1] != expected {
                        let target = patch.ints(&[expected, 1, 1]);
                        values[index] = patch.expand(values[index], &[target]);
                    }
                }
                (heads, kv_heads, std::array::from_fn(leading))
            }
        };
        let [query_batch, key_batch, value_batch, batch] = batches;
        Some(Self {
            values,
            batches: [query_batch, key_batch, value_batch],
            batch,
            rows: result.dim(-2)?,
            query_rows: query.dim(-2)?,
            heads,
            kv_heads,
            head_size,
            value_size,
            dtype,
            scale: query_scale * key_scale,
            original_query: query.id,
            rank,
        })
    }

    /// From `[B, N, S, W]` to the shape of the second MatMul's result.
    pub fn restore_layout(&self, patch: &mut Patch, y: ValueId) -> ValueId {
        match self.rank {
            2 => patch.squeeze(y, &[0, 1]),
            3 if self.heads == 1 => patch.squeeze(y, &[1]),
            3 => {
                let parts = [patch.sizes(self.original_query, 0..1), patch.sizes(y, 2..4)];
                patch.reshape_to(y, &parts)
            }
            _ => y,
        }
    }
}

/// The number of heads that are merged into a 3-D batch, and what is left of the batch. Any factor
/// gives the same result; the one that the model has elsewhere lets the layout nodes cancel.
fn find_merged_heads(pattern: &AttentionPattern, query: ValueRef) -> Option<(i64, Dim)> {
    let views = pattern
        .steps
        .iter()
        .filter(|(_, step)| matches!(step, ScoreStep::Reshape))
        .filter_map(|(node, _)| node.output(0));
    let unmerged = query
        .producer()
        .filter(|node| node.has_trait(OpTrait::Reshape))
        .and_then(|node| node.input(0));
    views.chain(unmerged).find_map(|view| {
        let [batch, heads, ..] = view.dims::<4>()?;
        let heads = heads.fixed().filter(|heads| (2..1 << 24).contains(heads))?;
        (&batch * heads == query.dim(0)?).then_some((heads, batch))
    })
}

/// `[B·N, a, b]` as `[B, N, a, b]`.
fn unmerge_heads(patch: &mut Patch, x: ValueId, heads: i64) -> ValueId {
    let (merged, heads) = (patch.sizes(x, 0..1), patch.ints(&[heads]));
    let parts = [patch.op("Div", [merged, heads]), heads, patch.sizes(x, 1..3)];
    patch.reshape_to(x, &parts)
}

//! Rotary embeddings.

use onnxforge_ir::ValueId;

use super::{RAISE, begin_patch, build_range, divide_exactly, get_fixed_dim};
use crate::ops::{ContribRotaryInputs, RotaryInputs, contrib};
use crate::rewrite::{Patch, Rule, Site};

pub(super) const RULES: &[Rule] =
    &[Rule::with_kind(RAISE, contrib::ROTARY_EMBEDDING, &raise_rotary)];

/// RotaryEmbedding(x, positions, cos, sin) = the standard RotaryEmbedding(x, cos, sin, positions),
/// where the tables have a column for each rotated pair. The kernel ignores `scale`.
fn raise_rotary(at: &Site) -> Option<Patch> {
    let ContribRotaryInputs { x, positions, cos, sin } = ContribRotaryInputs::of(at.node);
    let (mut patch, x, positions) = (begin_patch(at)?, x?, positions?);
    at.require(!at.flag("is_packed_batching"), "its batch is packed")?;
    let Some((rank, table_width)) = x.rank().zip(get_fixed_dim(at, 2, 1)) else {
        return at.refuse("the shape of its input or tables is not known");
    };
    let (rotated, width) = (table_width.checked_mul(2)?, get_fixed_dim(at, 0, -1));
    let mut heads = at.int("num_heads");
    let tables_match_heads = match at.int("rotary_embedding_dim").filter(|&part| part != 0) {
        Some(part) => part == rotated,
        None if rank == 4 => width.is_none_or(|width| width == rotated),
        None => {
            // The standard operator does not work this out from the tables.
            let implied = width.map(|width| divide_exactly(width, rotated));
            heads = heads.filter(|&heads| heads != 0).or(implied.flatten());
            heads.is_some() && implied.is_none_or(|implied| implied == heads)
        }
    };
    at.require(tables_match_heads, "its tables are not known to fit its heads")?;
    let positions = match positions.rank() {
        Some(2) => positions.id,
        Some(0 | 1) => build_positions(&mut patch, positions.id, x.id)?,
        _ => return at.refuse("the rank of its positions is not known"),
    };
    let inputs = RotaryInputs {
        x: Some(x.id),
        cos: Some(cos?.id),
        sin: Some(sin?.id),
        positions: Some(positions),
    };
    let y = patch
        .node("RotaryEmbedding", inputs)
        .with_some("interleaved", at.int("interleaved"))
        .with_some("num_heads", heads)
        .with_some("rotary_embedding_dim", at.int("rotary_embedding_dim"))
        .output();
    patch.finish(y)
}

/// `[B, S]` positions that start at `first` in each row.
fn build_positions(patch: &mut Patch, first: ValueId, x: ValueId) -> Option<ValueId> {
    let (batch, length) = (patch.sizes(x, 0..1), patch.sizes(x, -2..-1));
    let steps = build_range(patch, length)?;
    let row = patch.op("Add", [steps, first]);
    Some(patch.expand(row, &[batch, length]))
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_raised, expect};

    #[test]
    fn rotary_embedding_takes_the_standard_input_order() {
        check_raised(
            None,
            "
            input x: f32[B,2,S,4]
            input p: i64[B,S]
            y = com.microsoft::RotaryEmbedding(x, p, f32[16,2], f32[16,2])
            output y",
            expect![[r#"
                y: f32[B,2,S,4] = RotaryEmbedding(x, f32[16,2], f32[16,2], p)
                output y
            "#]],
        );
    }

    #[test]
    fn input_of_unknown_rank_is_skipped() {
        check_raised(
            None,
            "
            input x: f32
            input p: i64
            y = com.microsoft::RotaryEmbedding(x, p, f32[16,2], f32[16,2])
            output y",
            expect![[r#"
                y: f32 = com.microsoft::RotaryEmbedding(x, p, f32[16,2], f32[16,2])
                output y
                skipped raise: the shape of its input or tables is not known
            "#]],
        );
    }
}

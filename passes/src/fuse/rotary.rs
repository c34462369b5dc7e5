//! Fuses rotary embeddings, which rotate each pair of channels by a position-dependent angle.

use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::ops::{self, SliceAxis};
use onnxforge_ir::{DType, Dim, NodeRef, ValueId, ValueRef};

use crate::diagnostics::{Category, RuleKind};
use crate::fuse::support::require_operator;
use crate::rewrite::{Patch, Rule, Site, ensure};

const FUSE_ROTARY: RuleKind = Category::Fusion.kind("fuse-rotary", "rotary embedding");

pub(super) const RULES: &[Rule] = &[
    Rule::with_kind(FUSE_ROTARY, "Add", &fuse_rotate_half),
    Rule::with_kind(FUSE_ROTARY, "Concat", &fuse_split_halves),
];

struct Rotation<'g> {
    x: ValueRef<'g>,
    /// Cosines and sines, with one entry for each pair, or the same one for both its channels.
    tables: [ValueRef<'g>; 2],
    is_interleaved: bool,
    /// The channels that are not rotated, if the root concatenates them.
    rest: Option<ValueRef<'g>>,
    nodes: Vec<NodeRef<'g>>,
}

/// x·cos + (−x₂, x₁)·sin, where x₁ and x₂ are the halves of x's last axis, or its even and odd
/// channels, and both channels of a pair have one angle.
fn fuse_rotate_half(at: &Site) -> Option<Patch> {
    let rotation = at.operands().find_map(|(cos_term, sin_term)| {
        let (cos_term, sin_term) =
            (cos_term.get_producer_if("Mul")?, sin_term.get_producer_if("Mul")?);
        sin_term.operands().find_map(|(rotated, sin)| {
            let mut rotation = match_rotate_half(rotated)?;
            let (_, cos) = cos_term.operands().find(|(x, _)| *x == rotation.x)?;
            rotation.tables = [cos, sin];
            rotation.nodes.extend([cos_term, sin_term]);
            Some(rotation)
        })
    })?;
    let is_paired = |&table: &ValueRef| {
        table.dim(-1) == rotation.x.dim(-1) && has_equal_pairs(table, rotation.is_interleaved)
    };
    at.require(
        rotation.tables.iter().all(is_paired),
        "the two channels of a pair may have different angles",
    )?;
    fuse_rotation(at, rotation)
}

/// Matches (−x₂, x₁).
fn match_rotate_half(rotated: ValueRef<'_>) -> Option<Rotation<'_>> {
    let flatten = rotated.producer().filter(|node| node.has_trait(OpTrait::Reshape));
    let concat =
        flatten.map_or(Some(rotated), |flatten| flatten.input(0))?.get_producer_if("Concat")?;
    let (mut negated, mut first) = match_last_axis_concat(concat)?;
    let mut nodes = vec![concat];
    if let Some(flatten) = flatten {
        for part in [&mut negated, &mut first] {
            let unsqueeze = part.producer().filter(|node| node.has_trait(OpTrait::Reshape))?;
            ensure(part.shape()? == [unsqueeze.input(0)?.shape()?, vec![Dim::ONE]].concat())?;
            *part = unsqueeze.input(0)?;
            nodes.push(unsqueeze);
        }
        nodes.push(flatten);
    }
    let negate = negated.get_producer_if("Neg")?;
    let x = match_halves(first, negate.input(0)?, flatten.is_some())
        .filter(|&x| rotated.has_shape_of(x))?;
    nodes.push(negate);
    Some(Rotation { x, tables: [x; 2], is_interleaved: flatten.is_some(), rest: None, nodes })
}

/// (x₁·cos − x₂·sin, x₂·cos + x₁·sin), where x₁ and x₂ are the halves of x's last axis.
fn fuse_split_halves(at: &Site) -> Option<Patch> {
    ensure(is_last_axis_concat(at.node) && at.input_ids().len() <= 3)?;
    let (low, high) = (at.input(0)?.get_producer_if("Sub")?, at.input(1)?.get_producer_if("Add")?);
    let multiplications: Vec<NodeRef> = low
        .inputs()
        .chain(high.inputs())
        .map(|term| term.get_producer_if("Mul"))
        .collect::<Option<_>>()?;
    let [a, b, c, d] = multiplications[..] else { return None };
    let rotation = itertools::iproduct!(a.operands(), b.operands().collect::<Vec<_>>()).find_map(
        |((x1, cos), (x2, sin))| {
            let has_operands =
                |node: NodeRef, pair| node.operands().any(|operands| operands == pair);
            ensure(
                [(c, d), (d, c)]
                    .into_iter()
                    .any(|(c, d)| has_operands(c, (x2, cos)) && has_operands(d, (x1, sin))),
            )?;
            ensure(cos.dim(-1) == x1.dim(-1) && sin.dim(-1) == x1.dim(-1))?;
            let nodes = vec![a, b, c, d, low, high];
            Some(Rotation {
                x: match_halves(x1, x2, false)?,
                tables: [cos, sin],
                is_interleaved: false,
                rest: at.input(2),
                nodes,
            })
        },
    )?;
    fuse_rotation(at, rotation)
}

fn is_last_axis_concat(concat: NodeRef) -> bool {
    let rank = concat.output(0).and_then(ValueRef::rank);
    rank.zip(concat.int("axis"))
        .is_some_and(|(rank, axis)| ops::axis(axis, rank).is_some_and(|axis| axis + 1 == rank))
}

fn match_last_axis_concat(concat: NodeRef<'_>) -> Option<(ValueRef<'_>, ValueRef<'_>)> {
    concat.operands().next().filter(|_| is_last_axis_concat(concat))
}

/// The tensor that `part` is a range of the last axis of, with the range's start, count and step.
fn match_channel_range(part: ValueRef<'_>) -> Option<(ValueRef<'_>, [i64; 3])> {
    let node = part.producer()?;
    let source = node.input(0)?;
    let (last, length) = (source.rank()?.checked_sub(1)?, source.dim(-1)?.fixed()?);
    if node.is("Split") && ops::axis(node.int("axis").unwrap_or(0), last + 1)? == last {
        let before = node
            .outputs()
            .take_while(|output| *output != part)
            .map(|output| output.dim(-1)?.fixed());
        return Some((source, [before.sum::<Option<i64>>()?, part.dim(-1)?.fixed()?, 1]));
    }
    let [window] = &SliceAxis::from_node(part.get_producer_if("Slice")?)?[..] else { return None };
    let (start, count) = window.compute_start_and_count(length).filter(|_| window.axis == last)?;
    Some((source, [start, count, window.step.fixed()?]))
}

fn match_halves<'g>(
    first: ValueRef<'g>,
    second: ValueRef<'g>,
    is_interleaved: bool,
) -> Option<ValueRef<'g>> {
    let ((x, a), (y, b)) = (match_channel_range(first)?, match_channel_range(second)?);
    let half = a[1];
    let expected =
        if is_interleaved { [[0, half, 2], [1, half, 2]] } else { [[0, half, 1], [half, half, 1]] };
    (x == y && half > 0 && x.dim(-1)? == half.checked_mul(2)? && [a, b] == expected).then_some(x)
}

/// True if the two channels of each pair are proven equal, by how the table is made.
fn has_equal_pairs(mut table: ValueRef, is_interleaved: bool) -> bool {
    let mut search = || {
        let width = table.dim(-1)?;
        for _ in 0..16 {
            if let Some(constant) = table.constant().filter(|constant| constant.len() <= 1 << 24) {
                let (bytes, width) =
                    (constant.bytes(), constant.dtype().width()? * width.fixed()? as usize);
                let span = if is_interleaved { 2 * constant.dtype().width()? } else { width };
                return Some(bytes.chunks(span).all(|pair| pair[..span / 2] == pair[span / 2..]));
            }
            let node = table.producer()?;
            let last = node.input(0)?.rank()?.checked_sub(1);
            table = match node.op() {
                "Concat" => {
                    return Some(
                        !is_interleaved
                            && match_last_axis_concat(node).is_some_and(|(a, b)| a == b),
                    );
                }
                "Mul" => node.operands().find(|(_, factor)| factor.scalar().is_some())?.0,
                "Gather" if Some(ops::axis(node.int("axis").unwrap_or(0), last? + 1)?) != last => {
                    node.input(0)?
                }
                "Slice"
                    if SliceAxis::from_node(node)?
                        .iter()
                        .all(|window| Some(window.axis) != last) =>
                {
                    node.input(0)?
                }
                _ if node.has_trait(OpTrait::Reshape)
                    && is_interleaved
                    && node.input(0)?.dim(-1)? == 2 =>
                {
                    let repeat = node
                        .input(0)?
                        .producer()
                        .filter(|node| node.is("Tile") || node.is("Expand"))?;
                    return Some(repeat.input(0)?.dim(-1)? == 1);
                }
                op if op == "Expand" || ops::is_unary(op) || node.has_trait(OpTrait::Reshape) => {
                    node.input(0)?
                }
                _ => return None,
            };
            ensure(table.dim(-1)? == width)?;
        }
        None
    };
    search().unwrap_or(false)
}

fn fuse_rotation(at: &Site, rotation: Rotation) -> Option<Patch> {
    let Rotation { mut x, tables, is_interleaved, rest, nodes } = rotation;
    let (mut result, rotary_dim) = (at.output(0)?, x.dim(-1)?.fixed()?);
    let Some(shape) = x.dims::<4>() else { return at.refuse("its input does not have 4 axes") };
    at.require(
        result.dims::<4>().is_some_and(|dims| dims[..3] == shape[..3]),
        "its tables may be larger than its input",
    )?;
    // The heads are on the axis that the angles do not vary along.
    let is_head_axis = |axis: &usize| {
        tables.iter().all(|table| table.dim(*axis as i64 - 4).is_none_or(|size| size == 1))
    };
    let head_axis =
        [1, 2].into_iter().filter(is_head_axis).find(|&axis| shape[axis].fixed().is_some());
    let Some(head_axis) = head_axis else { return at.refuse("its angles differ between heads") };
    require_operator(at, x.dtype(), 23)?;

    let mut patch = at.patch();
    patch.consume(nodes.into_iter().chain([at.node]));
    let partial = match rest {
        Some(rest) => Some((find_partial_rotary_input(x, rest)?, at.node)),
        None => result.get_single_consumer().filter(|node| node.is("Concat")).and_then(|concat| {
            let (_, rest) = match_last_axis_concat(concat).filter(|(first, _)| *first == result)?;
            Some((find_partial_rotary_input(x, rest)?, concat))
        }),
    };
    if let Some((source, concat)) = partial {
        (x, result) = (source, concat.output(0)?);
        patch.consume([concat]);
    }
    let (heads, size) = (shape[head_axis].fixed()?, x.dim(-1)?.fixed()?);
    ensure(heads.checked_mul(size)? > 0)?;
    let (batch, length) =
        (patch.sizes(x.id, 0..1), patch.sizes(x.id, 3 - head_axis as i64..4 - head_axis as i64));
    let one = patch.ints(&[1]);
    // One row for each token serves any positions, whatever the model derives them from.
    let tokens = if head_axis == 1 { [batch, one, length, one] } else { [batch, length, one, one] };
    let [cos, sin] = tables.map(|table| {
        let per_pair = match (table.dim(-1) == Some(rotary_dim.into()), is_interleaved) {
            (false, _) => table.id,
            (true, false) => patch.slice(table.id, -1, 0..rotary_dim / 2),
            (true, true) => {
                let operands = [0, rotary_dim, -1, 2].map(|operand| patch.ints(&[operand]));
                patch.op("Slice", [table.id].into_iter().chain(operands))
            }
        };
        let per_token = patch.expand(per_pair, &tokens);
        let rows = patch.reshape(per_token, &[-1, rotary_dim / 2]);
        // ONNX Runtime requires at least `length` rows, even for an empty batch.
        let amounts = [patch.ints(&[0, 0]), length, patch.ints(&[0])];
        let amounts = patch.concat(&amounts, 0);
        patch.op("Pad", [rows, amounts])
    });
    let positions = build_row_indices(&mut patch, batch, length)?;

    // With the heads last, attention can take the result as it is.
    let is_transposed = x
        .get_producer_if("Transpose")
        .and_then(ops::permutation)
        .is_some_and(|perm| perm == [0, 2, 1, 3]);
    let input = match head_axis {
        2 => patch.reshape(x.id, &[0, 0, heads * size]),
        _ if is_transposed => patch.merge_heads(x.id, heads * size),
        _ => x.id,
    };
    let y = (patch.node("RotaryEmbedding", [input, cos, sin, positions]))
        .with_some("interleaved", is_interleaved.then_some(1))
        .with("num_heads", heads)
        .with_some("rotary_embedding_dim", partial.map(|_| rotary_dim))
        .inherit_root_name()
        .output();
    let y = match head_axis {
        2 => patch.reshape(y, &[0, 0, heads, size]),
        _ if is_transposed => patch.split_heads(y, heads, size),
        _ => y,
    };
    patch.replace(result.id, y);
    Some(patch)
}

/// The tensor whose first channels are `x`, and whose others are `rest`.
fn find_partial_rotary_input<'g>(x: ValueRef<'g>, rest: ValueRef<'g>) -> Option<ValueRef<'g>> {
    let ((source, [start, rotary_dim, step]), (other, rest)) =
        (match_channel_range(x)?, match_channel_range(rest)?);
    let is_rest = other == source && rest == [rotary_dim, source.dim(-1)?.fixed()? - rotary_dim, 1];
    ((start, step) == (0, 1) && is_rest).then_some(source)
}

/// `[batch, length]`, counting from 0.
fn build_row_indices(patch: &mut Patch, batch: ValueId, length: ValueId) -> Option<ValueId> {
    let count = patch.op("Mul", [batch, length]);
    let bounds = [
        patch.scalar(DType::I64, 0.0)?,
        patch.squeeze(count, &[0]),
        patch.scalar(DType::I64, 1.0)?,
    ];
    let indices = patch.op("Range", bounds);
    Some(patch.reshape_to(indices, &[batch, length]))
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_passes, check_unchanged, expect};

    #[test]
    fn rotate_half_needs_one_angle_for_each_pair() {
        check_passes(
            "fuse-rotary simplify fold",
            "
            input x: f32[1,2,3,4]
            input cos: f32[1,1,3,2]
            input sin: f32[1,1,3,2]
            x1, x2 = Split<axis=-1>(x, i64[2]{2,2})
            c = Concat<axis=-1>(cos, cos)
            s = Concat<axis=-1>(sin, sin)
            n = Neg(x2)
            r = Concat<axis=-1>(n, x1)
            a = Mul(x, c)
            b = Mul(r, s)
            y = Add(a, b)
            output y",
            expect![[r#"
                c: f32[1,1,3,4] = Concat<axis=-1>(cos, cos)
                %0: f32[1,1,3,2] = Slice(c, i64[1]{0}, i64[1]{2}, i64[1]{-1})
                %1: f32[3,2] = Reshape(%0, i64[2]{3,2})
                %2: f32[6,2] = Pad(%1, i64[4]{0,0,3,0})
                s: f32[1,1,3,4] = Concat<axis=-1>(sin, sin)
                %3: f32[1,1,3,2] = Slice(s, i64[1]{0}, i64[1]{2}, i64[1]{-1})
                %4: f32[3,2] = Reshape(%3, i64[2]{3,2})
                %5: f32[6,2] = Pad(%4, i64[4]{0,0,3,0})
                y: f32[1,2,3,4] = RotaryEmbedding<num_heads=2>(x, %2, %5, i64[1,3]{0,1,2})
                output y
            "#]],
        );
        check_unchanged(
            "fuse-rotary",
            "
            input x: f32[1,2,3,4]
            input cos: f32[1,1,3,2]
            input sin: f32[1,1,3,2]
            x1, x2 = Split<axis=-1>(x, i64[2]{2,2})
            c = Concat<axis=-1>(cos, sin)
            s = Concat<axis=-1>(sin, sin)
            n = Neg(x2)
            r = Concat<axis=-1>(n, x1)
            a = Mul(x, c)
            b = Mul(r, s)
            y = Add(a, b)
            output y",
        );
    }

    #[test]
    fn split_halves_need_opposite_signs() {
        check_passes(
            "fuse-rotary simplify fold",
            "
            input x: f32[1,2,3,4]
            input cos: f32[1,1,3,2]
            input sin: f32[1,1,3,2]
            x1, x2 = Split<axis=-1>(x, i64[2]{2,2})
            a = Mul(x1, cos)
            b = Mul(x2, sin)
            c = Mul(x2, cos)
            d = Mul(x1, sin)
            y1 = Sub(a, b)
            y2 = Add(c, d)
            y = Concat<axis=-1>(y1, y2)
            output y",
            expect![[r#"
                %0: f32[3,2] = Reshape(cos, i64[2]{3,2})
                %1: f32[6,2] = Pad(%0, i64[4]{0,0,3,0})
                %2: f32[3,2] = Reshape(sin, i64[2]{3,2})
                %3: f32[6,2] = Pad(%2, i64[4]{0,0,3,0})
                y: f32[1,2,3,4] = RotaryEmbedding<num_heads=2>(x, %1, %3, i64[1,3]{0,1,2})
                output y
            "#]],
        );
        check_unchanged(
            "fuse-rotary",
            "
            input x: f32[1,2,3,4]
            input cos: f32[1,1,3,2]
            input sin: f32[1,1,3,2]
            x1, x2 = Split<axis=-1>(x, i64[2]{2,2})
            a = Mul(x1, cos)
            b = Mul(x2, sin)
            c = Mul(x2, cos)
            d = Mul(x1, sin)
            y1 = Add(a, b)
            y2 = Add(c, d)
            y = Concat<axis=-1>(y1, y2)
            output y",
        );
    }
}

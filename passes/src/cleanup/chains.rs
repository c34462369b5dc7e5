//! Merges two consecutive nodes into one.

use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::ops::{self, SliceAxis};
use onnxforge_ir::{DType, Dim, NodeRef, ValueId, ValueRef};

use super::no_ops::replace_inputs;
use crate::diagnostics::{Category, RuleKind, SHORTEN_CHAIN};
use crate::rewrite::{Patch, Rule, Site, ensure, get_constant_target};

const FIX_RESHAPE_TARGET: RuleKind =
    Category::Routine.kind("fix-reshape-target", "constant Reshape targets");

pub(super) const RULES: &[Rule] = &[
    Rule::with_kind(SHORTEN_CHAIN, "Transpose", &merge_transposes),
    Rule::with_kind(SHORTEN_CHAIN, "Reshape Flatten Squeeze Unsqueeze", &merge_reshapes),
    Rule::with_kind(FIX_RESHAPE_TARGET, "Reshape", &make_reshape_target_constant),
    Rule::with_kind(SHORTEN_CHAIN, "CastLike", &convert_cast_like),
    Rule::with_kind(SHORTEN_CHAIN, "Cast", &merge_casts),
    Rule::with_kind(SHORTEN_CHAIN, "Slice", &merge_slices),
    Rule::with_kind(SHORTEN_CHAIN, "Concat", &merge_concats),
    Rule::with_kind(SHORTEN_CHAIN, "Where", &swap_negated_where),
    Rule::with_kind(SHORTEN_CHAIN, "Expand", &merge_expands),
];

/// Transpose(Transpose(x, p), q) = Transpose(x, p∘q).
fn merge_transposes(at: &Site) -> Option<Patch> {
    let inner = at.input(0)?.get_producer_if("Transpose")?;
    let (first, second) = (ops::permutation(inner)?, ops::permutation(at.node)?);
    let perm: Option<Vec<i64>> =
        second.iter().map(|&axis| Some(*first.get(axis)? as i64)).collect();
    let mut patch = at.patch();
    let y = patch.transpose(inner.input_id(0)?, &perm?);
    patch.finish(y)
}

fn find_inferred_axis(reshape: NodeRef) -> Option<usize> {
    reshape
        .input(1)
        .filter(|_| reshape.is("Reshape"))?
        .contents()?
        .iter()
        .position(|size| *size == -1)
}

/// The axes of `longer` that are 1 and that `shorter` lacks, if it lacks no others.
fn find_extra_unit_axes(longer: &[Dim], shorter: &[Dim]) -> Option<Vec<i64>> {
    let mut rest = shorter.iter().peekable();
    let extra = longer.iter().enumerate().filter(|(_, dim)| rest.next_if_eq(dim).is_none());
    let axes = extra.map(|(axis, dim)| (*dim == 1).then_some(axis as i64)).collect();
    if rest.next().is_none() { axes } else { None }
}

/// Reshape(Reshape(x, a), b) = Reshape(x, b), if b can be expressed without the inner Reshape.
fn merge_reshapes(at: &Site) -> Option<Patch> {
    let inner = at.input(0)?.producer().filter(|inner| inner.has_trait(OpTrait::Reshape))?;
    let (x, shape) = (inner.input(0)?, at.output(0)?.shape()?);
    let (mut patch, before) = (at.patch(), x.shape());
    let y = if let Some(axes) =
        before.as_ref().and_then(|before| find_extra_unit_axes(&shape, before))
    {
        patch.unsqueeze(x.id, &axes)
    } else if let Some(axes) =
        before.as_ref().and_then(|before| find_extra_unit_axes(before, &shape))
    {
        patch.squeeze(x.id, &axes)
    } else if let Some(target) = get_constant_target(x, &shape, find_inferred_axis(at.node)) {
        patch.reshape(x.id, &target)
    } else {
        let target = at.input(1).filter(|_| at.is("Reshape"))?;
        let is_size = |size: &Dim| *size != 0 && at.graph.sizes().at_least(size, &Dim::ZERO);
        let sizes = target.contents()?;
        ensure(at.flag("allowzero") || sizes.iter().all(|size| is_size(size) || *size == -1))?;
        let allows_zero = at.flag("allowzero") || sizes.iter().all(is_size);
        patch
            .node("Reshape", [x.id, target.id])
            .with_some("allowzero", allows_zero.then_some(1))
            .output()
    };
    patch.finish(y)
}

/// Reshape(x, computed) = Reshape(x, constant), if 0 and -1 can replace the dynamic dimensions.
fn make_reshape_target_constant(at: &Site) -> Option<Patch> {
    let x = at.input(0)?;
    let target = get_constant_target(x, &at.output(0)?.shape()?, find_inferred_axis(at.node))?;
    let current = at.input(1)?.ints();
    let inferred_count = |target: &[i64]| target.iter().filter(|&&size| size == -1).count();
    ensure(current.is_none_or(|current| inferred_count(&target) < inferred_count(&current)))?;
    let mut patch = at.patch();
    let y = patch.reshape(x.id, &target);
    patch.finish(y)
}

/// CastLike(x, y) = Cast(x) to the type of y, which removes a use of y.
fn convert_cast_like(at: &Site) -> Option<Patch> {
    let (to, mut patch) = (at.input(1)?.dtype(), at.patch());
    ensure(to != DType::Undefined)?;
    let y = patch.node_like(at.node, [at.input_id(0)]).renamed("Cast").with("to", to).output();
    patch.finish(y)
}

/// Cast(Cast(x)) = Cast(x), if the inner Cast is lossless and no type is a string. An integer that
/// passes through a float is excluded: a narrowing Cast from a float saturates instead of wrapping.
fn merge_casts(at: &Site) -> Option<Patch> {
    let (intermediate, to) = (at.input(0)?, at.output(0)?.dtype());
    let x = intermediate.get_producer_if("Cast")?.input(0)?;
    let is_plain = |dtype: DType| dtype.is_float() || dtype.integer_range().is_some();
    ensure(x.dtype().fits_in(intermediate.dtype()) && is_plain(to) && is_plain(x.dtype()))?;
    ensure(x.dtype().is_float() == intermediate.dtype().is_float() || x.dtype().fits_in(to))?;
    replace_inputs(at.node, vec![x.id])
}

/// Slice(Slice(x, axes a), axes b) = Slice(x, axes a and b), for disjoint axes and constant bounds.
fn merge_slices(at: &Site) -> Option<Patch> {
    let inner = at.input(0)?.get_producer_if("Slice")?;
    inner.output(0)?.get_single_consumer()?;
    let windows = [SliceAxis::from_node(inner)?, SliceAxis::from_node(at.node)?].concat();
    ensure(itertools::Itertools::all_unique(&mut windows.iter().map(|window| window.axis)))?;
    let mut patch = at.patch();
    let fixed =
        |part: fn(&SliceAxis) -> Option<i64>| windows.iter().map(part).collect::<Option<Vec<_>>>();
    // Concatenating computed bounds would add as many nodes as the merge removes.
    let bounds = [fixed(|window| window.start.fixed())?, fixed(|window| window.end.fixed())?];
    let others = [fixed(|window| Some(window.axis as i64))?, fixed(|window| window.step.fixed())?];
    let operands: Vec<ValueId> =
        bounds.iter().chain(&others).map(|ints| patch.ints(ints)).collect();
    let y = patch.op("Slice", [inner.input_id(0)?].into_iter().chain(operands));
    patch.finish(y)
}

/// Concat(Concat(a, b), c) = Concat(a, b, c), along one axis.
fn merge_concats(at: &Site) -> Option<Patch> {
    // Without a limit, merging a long chain takes quadratic time.
    const MAX_PARTS: usize = 64;
    let get_axis = |concat: NodeRef| ops::axis(concat.int("axis")?, concat.output(0)?.rank()?);
    let axis = get_axis(at.node)?;
    let get_nested_inputs = |part: ValueRef<'_>| {
        let inner =
            part.get_producer_if("Concat").filter(|&inner| get_axis(inner) == Some(axis))?;
        part.get_single_consumer().map(|_| inner.inputs().map(|part| part.id).collect::<Vec<_>>())
    };
    let parts: Vec<ValueId> =
        at.inputs().flat_map(|part| get_nested_inputs(part).unwrap_or(vec![part.id])).collect();
    ensure((at.input_ids().len() + 1..=MAX_PARTS).contains(&parts.len()))?;
    replace_inputs(at.node, parts)
}

/// Where(Not(c), a, b) = Where(c, b, a).
fn swap_negated_where(at: &Site) -> Option<Patch> {
    let condition = at.input(0)?.get_producer_if("Not")?.input_id(0)?;
    replace_inputs(at.node, vec![condition, at.input_id(2)?, at.input_id(1)?])
}

/// Expand(Expand(x, a), b) = Expand(x, b), where b alone gives the result's shape.
fn merge_expands(at: &Site) -> Option<Patch> {
    let x = at.input(0)?.get_producer_if("Expand")?.input(0)?;
    let (from, target, shape) = (x.shape()?, at.input(1)?.contents()?, at.output(0)?.shape()?);
    let has_dim = |sizes: &[Dim], reverse_axis: usize, size: &Dim| {
        sizes.iter().rev().nth(reverse_axis).unwrap_or(&Dim::ONE) == size
    };
    ensure(from.len().max(target.len()) == shape.len())?;
    let mut sizes = shape.iter().rev().enumerate();
    ensure(sizes.all(|(reverse_axis, size)| {
        has_dim(&target, reverse_axis, size) || has_dim(&from, reverse_axis, size)
    }))?;
    replace_inputs(at.node, vec![x.id, at.input_id(1)?])
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_passes, check_unchanged, expect};

    #[test]
    fn transposes_are_merged() {
        check_passes(
            "simplify",
            "
            input x: f32[B,2,3]
            a = Transpose<perm=[1,0,2]>(x)
            y = Transpose<perm=[0,2,1]>(a)
            output y",
            expect![[r#"
                y: f32[2,3,B] = Transpose<perm=[1,2,0]>(x)
                output y
            "#]],
        );
    }

    #[test]
    fn reshapes_are_merged_unless_the_target_is_unknown() {
        check_passes(
            "simplify",
            "
            input x: f32[B,2,3]
            a = Reshape(x, i64[2]{0,6})
            y = Reshape(a, i64[3]{0,3,2})
            output y",
            expect![[r#"
                y: f32[B,3,2] = Reshape(x, i64[3]{0,3,2})
                output y
            "#]],
        );
        check_unchanged(
            "simplify",
            "
            input x: f32[B,2,3]
            input s: i64[2]
            a = Flatten(x)
            y = Reshape(a, s)
            output y",
        );
    }

    #[test]
    fn reshape_target_becomes_constant() {
        check_passes(
            "simplify",
            "
            input x: f32[B,2,3]
            b = Shape<end=1>(x)
            s = Concat<axis=0>(b, i64[1]{6})
            y = Reshape(x, s)
            output y",
            expect![[r#"
                y: f32[B,6] = Reshape(x, i64[2]{0,6})
                output y
            "#]],
        );
        check_unchanged(
            "simplify",
            "
            input x: f32[A,B,C]
            input z: f32[D,E]
            s = Shape(z)
            y = Reshape(x, s)
            output y",
        );
    }

    #[test]
    fn cast_like_becomes_cast() {
        check_passes(
            "simplify",
            "
            input x: f32[B,4]
            input z: f16[1]
            y = CastLike(x, z)
            output y",
            expect![[r#"
                y: f16[B,4] = Cast<to=10>(x)
                output y
            "#]],
        );
    }

    #[test]
    fn casts_are_merged_unless_the_first_is_lossy() {
        check_passes(
            "simplify",
            "
            input x: f32[B,4]
            a = Cast<to=11>(x)
            y = Cast<to=10>(a)
            output y",
            expect![[r#"
                y: f16[B,4] = Cast<to=10>(x)
                output y
            "#]],
        );
        check_unchanged(
            "simplify",
            "
            input x: f32[B,4]
            a = Cast<to=10>(x)
            y = Cast<to=11>(a)
            output y",
        );
    }

    #[test]
    fn slices_of_different_axes_are_merged() {
        check_passes(
            "simplify",
            "
            input x: f32[B,2,3]
            a = Slice(x, i64[1]{0}, i64[1]{1}, i64[1]{1})
            y = Slice(a, i64[1]{1}, i64[1]{3}, i64[1]{2})
            output y",
            expect![[r#"
                y: f32[B,1,2] = Slice(x, i64[2]{0,1}, i64[2]{1,3}, i64[2]{1,2}, i64[2]{1,1})
                output y
            "#]],
        );
        check_unchanged(
            "simplify",
            "
            input x: f32[B,2,3]
            a = Slice(x, i64[1]{0}, i64[1]{2}, i64[1]{2})
            y = Slice(a, i64[1]{1}, i64[1]{2}, i64[1]{2})
            output y",
        );
    }

    #[test]
    fn concats_along_one_axis_are_merged() {
        check_passes(
            "simplify",
            "
            input x: f32[B,4]
            a = Concat<axis=1>(x, x)
            y = Concat<axis=-1>(a, x)
            output y",
            expect![[r#"
                y: f32[B,12] = Concat<axis=-1>(x, x, x)
                output y
            "#]],
        );
        check_unchanged(
            "simplify",
            "
            input x: f32[B,4]
            input z: f32[2,8]
            a = Concat<axis=1>(x, x)
            y = Concat<axis=0>(a, z)
            output y",
        );
    }

    #[test]
    fn negated_where_swaps_its_inputs() {
        check_passes(
            "simplify",
            "
            input x: f32[B,4]
            input c: bool[B,4]
            n = Not(c)
            y = Where(n, x, f32[]{0})
            output y",
            expect![[r#"
                y: f32[dim_1,4] = Where(c, f32[]{0.0}, x)
                output y
            "#]],
        );
    }

    #[test]
    fn expands_are_merged_if_the_second_covers_the_first() {
        check_passes(
            "simplify",
            "
            input x: f32[1,1]
            a = Expand(x, i64[2]{2,1})
            y = Expand(a, i64[2]{2,3})
            output y",
            expect![[r#"
                y: f32[2,3] = Expand(x, i64[2]{2,3})
                output y
            "#]],
        );
        check_unchanged(
            "simplify",
            "
            input x: f32[1,1]
            a = Expand(x, i64[2]{2,1})
            y = Expand(a, i64[2]{1,3})
            output y",
        );
    }
}

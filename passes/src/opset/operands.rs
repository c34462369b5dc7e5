//! Attributes that became inputs.

use onnxforge_ir::{DType, Dim, Tensor};

use super::{Change, ConversionResult, MALFORMED, VersionedNode};

pub(super) const CHANGES: &[Change] = &[
    (10, "Slice", convert_slice),
    (10, "TopK", convert_top_k),
    (11, "Clip", convert_clip),
    (11, "Pad", convert_pad),
    (13, "ReduceSum Squeeze Unsqueeze", convert_axes),
    (
        18,
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd \
         ReduceSumSquare",
        convert_axes,
    ),
    (18, "Split", convert_split),
    (20, "DFT", convert_dft),
];

/// An empty list of axes means what no list does, except to Unsqueeze.
fn convert_axes(old: VersionedNode) -> ConversionResult {
    let Some(axes) = old.ints("axes") else { return Ok(None) };
    let mut patch = old.patch();
    let axes = (!axes.is_empty() || old.is("Unsqueeze")).then(|| patch.ints(axes));
    old.replace_with(patch, [old.input_id(0), axes], |new| new.without("axes"))
}

fn convert_slice(old: VersionedNode) -> ConversionResult {
    let mut patch = old.patch();
    let starts = patch.ints(old.ints("starts").ok_or(MALFORMED)?);
    let ends = patch.ints(old.ints("ends").ok_or(MALFORMED)?);
    let axes = old.ints("axes").filter(|axes| !axes.is_empty()).map(|axes| patch.ints(axes));
    let inputs = [old.input_id(0), Some(starts), Some(ends), axes];
    old.replace_with(patch, inputs, |new| new.without("starts").without("ends").without("axes"))
}

fn convert_top_k(old: VersionedNode) -> ConversionResult {
    let mut patch = old.patch();
    let k = patch.ints(&[old.int("k").ok_or(MALFORMED)?]);
    old.replace_with(patch, [old.input_id(0), Some(k)], |new| new.without("k"))
}

/// An absent bound was that of float32, and is now that of the input's type.
fn convert_clip(old: VersionedNode) -> ConversionResult {
    let mut patch = old.patch();
    let may_be_wider = matches!(old.require_input(0)?.dtype(), DType::F64 | DType::Undefined);
    let mut inputs = vec![old.input_id(0)];
    for (name, default) in [("min", f32::MIN), ("max", f32::MAX)] {
        let bound = old.float(name).or(may_be_wider.then_some(default));
        inputs.push(bound.map(|bound| old.add_typed_float(&mut patch, bound)).transpose()?);
    }
    old.replace_with(patch, inputs, |new| new.without("min").without("max"))
}

fn convert_pad(old: VersionedNode) -> ConversionResult {
    let mut patch = old.patch();
    // Opset 1 has the longer name.
    let pads = patch.ints(old.ints("pads").or(old.ints("paddings")).ok_or(MALFORMED)?);
    let fill = old.float("value").filter(|fill| fill.to_bits() != 0);
    let fill = fill.map(|fill| old.add_typed_float(&mut patch, fill)).transpose()?;
    let inputs = [old.input_id(0), Some(pads), fill];
    old.replace_with(patch, inputs, |new| new.without("pads").without("paddings").without("value"))
}

/// Lengths became an input in opset 13; without them, opset 18 needs `num_outputs`. ONNX Runtime 1.23
/// refuses that attribute on an empty axis, so an axis that may be empty gets computed lengths.
fn convert_split(old: VersionedNode) -> ConversionResult {
    let given = old.input(1).filter(|lengths| lengths.dim(0).is_none_or(|count| count != 0));
    if given.is_some() {
        return Ok(None);
    }
    let mut patch = old.patch();
    let lengths = old.ints("split").filter(|lengths| !lengths.is_empty());
    let mut lengths = lengths.map(|lengths| patch.ints(lengths));
    let (x, axis) = (old.require_input(0)?, old.int("axis").unwrap_or(0));
    let part_count = old.output_ids().len() as i64;
    let is_nonzero = |length| old.graph.sizes().at_least(&length, &Dim::ONE);
    if lengths.is_none() && !x.dim(axis).is_some_and(is_nonzero) {
        let end = if axis == -1 { i64::MAX } else { axis.saturating_add(1) };
        let (length, count) = (patch.sizes(x.id, axis..end), patch.ints(&[part_count]));
        let part_length = patch.op("Div", [length, count]);
        lengths = Some(patch.expand(part_length, &[count]));
    }
    let parts = lengths.is_none().then_some(part_count);
    old.replace_with(patch, [old.input_id(0), lengths], |new| {
        new.without("split").with_some("num_outputs", parts)
    })
}

/// The default axis changed too, from 1 to -2.
fn convert_dft(old: VersionedNode) -> ConversionResult {
    let mut patch = old.patch();
    let axis = patch.constant(Tensor::from_i64(&[], &[old.int("axis").unwrap_or(1)]));
    old.replace_with(patch, [old.input_id(0), old.input_id(1), Some(axis)], |new| {
        new.without("axis")
    })
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_raised, expect};

    #[test]
    fn attributes_become_inputs() {
        check_raised(
            None,
            "
            opset 9
            input x: f32[B,4]
            a = Slice<starts=[0], ends=[3], axes=[1]>(x)
            b, i = TopK<k=2>(a)
            c = Clip<min=0.0>(b)
            d = Pad<pads=[0,1,0,1], value=2.0>(c)
            e = ReduceMax<axes=[1]>(d)
            y = Squeeze<axes=[1]>(e)
            output y",
            expect![[r#"
                a: f32[B,3] = Slice(x, i64[1]{0}, i64[1]{3}, i64[1]{1})
                b: f32[B,2], i: i64[B,2] = TopK(a, i64[1]{2})
                c: f32[B,2] = Clip(b, f32[]{0.0})
                d: f32[B,4] = Pad(c, i64[4]{0,1,0,1}, f32[]{2.0})
                e: f32[B,1] = ReduceMax(d, i64[1]{1})
                y: f32[B] = Squeeze(e, i64[1]{1})
                output y
            "#]],
        );
    }

    #[test]
    fn absent_axes_stay_absent() {
        check_raised(
            None,
            "
            opset 11
            input x: f32[B,4]
            y = ReduceSum(x)
            output y",
            expect![[r#"
                y: f32[1,1] = ReduceSum(x)
                output y
            "#]],
        );
    }

    #[test]
    fn split_gets_lengths_only_if_its_axis_may_be_empty() {
        check_raised(
            None,
            "
            opset 13
            input x: f32[B,4]
            a, b = Split<axis=1>(x)
            c, d = Split(x)
            output a, b, c, d",
            expect![[r#"
                a: f32[B,2], b: f32[B,2] = Split<axis=1, num_outputs=2>(x)
                %0: i64[1] = Shape<start=0, end=1>(x)
                %1: i64[1] = Div(%0, i64[1]{2})
                %2: i64[2] = Expand(%1, i64[1]{2})
                c: f32[dim_1,4], d: f32[dim_1,4] = Split(x, %2)
                output a, b, c, d
            "#]],
        );
    }

    #[test]
    fn dft_keeps_its_default_axis() {
        check_raised(
            20,
            "
            input x: f32[1,4,4,1]
            y = DFT(x)
            output y",
            expect![[r#"
                y: f32[1,4,4,2] = DFT(x, _, i64[]{1})
                output y
            "#]],
        );
    }
}

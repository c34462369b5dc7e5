//! Operator versions before opset 7, and operators that were removed from the standard.

use super::{Change, ConversionResult, MALFORMED, VersionedNode, finish, require};

pub(super) const CHANGES: &[Change] = &[
    (2, "GlobalLpPool LpPool", reject_legacy_version),
    (3, "GRU", reject_legacy_version),
    (4, "Concat", |old| old.edit_attributes(|new| new.with("axis", old.int("axis").unwrap_or(1)))),
    (5, "Reshape", convert_reshape),
    (6, "Cast Selu Tile", reject_legacy_version),
    (7, "Add And Div Equal Greater Less Mul Or Pow Sub Xor", convert_broadcast),
    (7, "Gemm", |old| old.edit_attributes(|new| new.without("broadcast"))),
    (7, "GRU LSTM RNN", reject_legacy_version),
    (7, "PRelu", convert_prelu),
    (9, "MeanVarianceNormalization", reject_experimental),
    (10, "Affine", convert_affine),
    (10, "Crop GRUUnit GivenTensorFill ParametricSoftplus Scale ScaledTanh", reject_experimental),
    (10, "DynamicSlice", |old| old.edit_attributes(|new| new.renamed("Slice"))),
    (10, "ImageScaler", convert_image_scaler),
    (11, "Scatter", |old| old.edit_attributes(|new| new.renamed("ScatterElements"))),
];

fn reject_legacy_version(_: VersionedNode) -> ConversionResult {
    Err("this form of it is too old; export the model with opset 7 or later")
}

fn reject_experimental(_: VersionedNode) -> ConversionResult {
    Err("it is an experimental operator that later opsets lack")
}

fn convert_reshape(old: VersionedNode) -> ConversionResult {
    let mut patch = old.patch();
    let y = patch.reshape(old.require_input(0)?.id, old.ints("shape").ok_or(MALFORMED)?);
    finish(patch, y)
}

/// The second operand's axes started at `axis`, and now end where the first one's do.
fn align_second_operand(old: VersionedNode, axis: Option<i64>) -> ConversionResult {
    let (a, b, mut patch) = (old.require_input(0)?, old.require_input(1)?, old.patch());
    let mut added = Vec::new();
    if let Some(axis) = axis {
        let (rank, operand_rank) =
            a.rank().zip(b.rank()).ok_or("the ranks of its inputs are not known")?;
        require((0..=rank as i64).contains(&axis), "its axis is out of range")?;
        added.extend(operand_rank as i64..rank as i64 - axis);
    }
    let b = patch.unsqueeze(b.id, &added);
    old.replace_with(patch, [Some(a.id), Some(b)], |new| new.without("axis").without("broadcast"))
}

fn convert_broadcast(old: VersionedNode) -> ConversionResult {
    align_second_operand(old, old.int("axis").filter(|_| old.flag("broadcast")))
}

/// A vector of slopes had one for each channel.
fn convert_prelu(old: VersionedNode) -> ConversionResult {
    let rank = old.require_input(1)?.rank().ok_or("the rank of its slope is not known")?;
    align_second_operand(old, (rank == 1).then_some(1))
}

/// alpha · x + beta.
fn convert_affine(old: VersionedNode) -> ConversionResult {
    build_scale_and_shift(old, old.float("alpha"), &[], &[old.float("beta").unwrap_or(0.0)])
}

/// scale · x + bias, with a bias for each channel of an image.
fn convert_image_scaler(old: VersionedNode) -> ConversionResult {
    let bias = old.floats("bias").filter(|bias| !bias.is_empty()).unwrap_or(&[0.0]);
    build_scale_and_shift(old, old.float("scale"), &[bias.len(), 1, 1], bias)
}

fn build_scale_and_shift(
    old: VersionedNode,
    scale: Option<f32>,
    dims: &[usize],
    shift: &[f32],
) -> ConversionResult {
    let mut patch = old.patch();
    let scale = old.add_typed_float(&mut patch, scale.unwrap_or(1.0))?;
    let shift = old.add_typed_floats(&mut patch, dims, shift)?;
    let scaled = patch.op("Mul", [old.require_input(0)?.id, scale]);
    let y = patch.op("Add", [scaled, shift]);
    finish(patch, y)
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_raised, expect};

    #[test]
    fn reshape_attribute_becomes_an_input() {
        check_raised(
            None,
            "
            opset 4
            input x: f32[B,4]
            y = Reshape<shape=[0,2,2]>(x)
            output y",
            expect![[r#"
                y: f32[B,2,2] = Reshape(x, i64[3]{0,2,2})
                output y
            "#]],
        );
    }

    #[test]
    fn only_a_broadcast_with_an_axis_is_aligned() {
        check_raised(
            None,
            "
            opset 6
            input x: f32[B,2,3]
            a = Add<broadcast=1, axis=1>(x, f32[2]{1,2})
            b = Mul<broadcast=1>(a, f32[3]{1,2,3})
            y = PRelu(b, f32[2]{3,4})
            output y",
            expect![[r#"
                %0: f32[2,1] = Unsqueeze(f32[2]{1.0,2.0}, i64[1]{1})
                a: f32[B,2,3] = Add(x, %0)
                b: f32[B,2,3] = Mul(a, f32[3]{1.0,2.0,3.0})
                %1: f32[2,1] = Unsqueeze(f32[2]{3.0,4.0}, i64[1]{1})
                y: f32[B,2,3] = PRelu(b, %1)
                output y
            "#]],
        );
    }

    #[test]
    fn removed_operators_are_expanded() {
        check_raised(
            None,
            "
            opset 9
            input x: f32[1,2,3,3]
            a = Affine<alpha=2.0, beta=3.0>(x)
            y = ImageScaler<scale=4.0, bias=[5.0,6.0]>(a)
            output y",
            expect![[r#"
                %0: f32[1,2,3,3] = Mul(x, f32[]{2.0})
                a: f32[1,2,3,3] = Add(%0, f32[]{3.0})
                %1: f32[1,2,3,3] = Mul(a, f32[]{4.0})
                y: f32[1,2,3,3] = Add(%1, f32[2,1,1]{5.0,6.0})
                output y
            "#]],
        );
    }

    #[test]
    fn unconvertible_operators_are_rejected() {
        check_raised(
            None,
            "
            opset 5
            input x: f32[B,4]
            y = Selu(x)
            output y",
            expect![[r#"
                error: unsupported model: Selu node "y" cannot go from opset 5 to 18: this form of it is too old; export the model with opset 7 or later
            "#]],
        );
        check_raised(
            None,
            "
            opset 9
            input x: f32[B,4]
            y = ScaledTanh(x)
            output y",
            expect![[r#"
                error: unsupported model: ScaledTanh node "y" cannot go from opset 9 to 18: it is an experimental operator that later opsets lack
            "#]],
        );
    }
}

//! Upsample, and the early forms of Resize.

use onnxforge_ir::{Tensor, ValueId, ValueRef};

use super::{Change, ConversionResult, VersionedNode, finish};
use crate::rewrite::Patch;

pub(super) const CHANGES: &[Change] =
    &[(10, "Upsample", convert_upsample), (13, "Resize", convert_resize)];

const COORDINATES: &str = "coordinate_transformation_mode";

/// Output position `i` reads input position `i / scale`, rounded as told if `old` takes the nearest.
fn add_asymmetric_resize(
    patch: &mut Patch,
    old: VersionedNode,
    x: ValueId,
    scales: ValueId,
    rounding: &str,
) -> ValueId {
    let is_nearest = old.text("mode").is_none_or(|mode| mode == "nearest");
    patch
        .node("Resize", [Some(x), None, Some(scales)])
        .with("mode", if is_nearest { "nearest" } else { "linear" })
        .with(COORDINATES, "asymmetric")
        .with_some("nearest_mode", is_nearest.then_some(rounding))
        .output()
}

fn convert_upsample(old: VersionedNode) -> ConversionResult {
    let mut patch = old.patch();
    let get_image_scales =
        || Some(vec![1.0, 1.0, old.float("height_scale")?, old.float("width_scale")?]);
    let scales = match old.floats("scales").map(<[f32]>::to_vec).or_else(get_image_scales) {
        Some(scales) => patch.constant(Tensor::from_f32(&[scales.len()], &scales)),
        None => old.require_input(1)?.id,
    };
    let y = add_asymmetric_resize(&mut patch, old, old.require_input(0)?.id, scales, "floor");
    finish(patch, y)
}

fn convert_resize(old: VersionedNode) -> ConversionResult {
    if old.opset < 11 { convert_resize_10(old) } else { convert_resize_11(old) }
}

/// The nearest position is rounded down on axes that grow, and up on those that shrink. Where
/// there may be both, one Resize shrinks and another grows.
fn convert_resize_10(old: VersionedNode) -> ConversionResult {
    let (x, scales, mut patch) = (old.require_input(0)?.id, old.require_input(1)?, old.patch());
    let known = scales.constant().and_then(Tensor::floats);
    let all = |predicate: fn(&f64) -> bool| {
        known.as_ref().is_some_and(|known| known.iter().all(predicate))
    };
    let y = if old.text("mode").is_some_and(|mode| mode != "nearest") || all(|&scale| scale >= 1.0)
    {
        add_asymmetric_resize(&mut patch, old, x, scales.id, "floor")
    } else if all(|&scale| scale <= 1.0) {
        add_asymmetric_resize(&mut patch, old, x, scales.id, "ceil")
    } else {
        let one = patch.constant(Tensor::from_f32(&[], &[1.0]));
        let [down, up] = ["Min", "Max"].map(|op| patch.op(op, [scales.id, one]));
        let downsampled = add_asymmetric_resize(&mut patch, old, x, down, "ceil");
        add_asymmetric_resize(&mut patch, old, downsampled, up, "floor")
    };
    finish(patch, y)
}

/// Unused inputs were empty tensors, and are now left out. `tf_half_pixel_for_nn` is gone: it lies
/// half a pixel past `half_pixel`, which another rounding can make up for.
fn convert_resize_11(old: VersionedNode) -> ConversionResult {
    let is_given = |input: &ValueRef| input.dim(0).is_none_or(|count| count != 0);
    let sizes = old.input(3).filter(is_given);
    let scales = old.input(2).filter(|_| sizes.is_none());
    let region = old.input(1).filter(|_| old.text(COORDINATES) == Some("tf_crop_and_resize"));
    let inputs = [old.input(0), region, scales, sizes].map(|input| input.map(|input| input.id));
    if old.text(COORDINATES) != Some("tf_half_pixel_for_nn") {
        return old.replace_with(old.patch(), inputs, |new| new);
    }
    let rounding = match (old.text("mode").unwrap_or("nearest"), old.text("nearest_mode")) {
        ("nearest", Some("floor")) => "round_prefer_ceil",
        ("nearest", Some("round_prefer_floor") | None) => "ceil",
        _ => return Err("tf_half_pixel_for_nn was removed, and has no equivalent in this mode"),
    };
    old.replace_with(old.patch(), inputs, |new| {
        new.with(COORDINATES, "half_pixel").with("nearest_mode", rounding)
    })
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_raised, expect};

    #[test]
    fn upsample_becomes_resize() {
        check_raised(
            None,
            "
            opset 9
            input x: f32[1,1,4,4]
            y = Upsample(x, f32[4]{1,1,2,2})
            output y",
            expect![[r#"
                y: f32[1,1,8,8] = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, _, f32[4]{1.0,1.0,2.0,2.0})
                output y
            "#]],
        );
    }

    #[test]
    fn resize_10_rounds_by_the_direction_of_each_scale() {
        check_raised(
            None,
            "
            opset 10
            input x: f32[1,1,4,4]
            y = Resize(x, f32[4]{1,1,0.5,2})
            output y",
            expect![[r#"
                %0: f32[4] = Min(f32[4]{1.0,1.0,0.5,2.0}, f32[]{1.0})
                %1: f32[1,1,2,4] = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="ceil">(x, _, %0)
                %2: f32[4] = Max(f32[4]{1.0,1.0,0.5,2.0}, f32[]{1.0})
                y: f32[1,1,2,8] = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(%1, _, %2)
                output y
            "#]],
        );
    }

    #[test]
    fn resize_11_omits_empty_inputs() {
        check_raised(
            None,
            "
            opset 11
            input x: f32[1,1,4,4]
            y = Resize(x, f32[0]{}, f32[0]{}, i64[4]{1,1,8,8})
            output y",
            expect![[r#"
                y: f32[1,1,8,8] = Resize(x, _, _, i64[4]{1,1,8,8})
                output y
            "#]],
        );
    }
}

//! Operators whose defaults, mode names or semantics changed.

use onnxforge_ir::{DType, Dim, ops};

use super::{Change, ConversionResult, MALFORMED, VersionedNode, finish, require};

pub(super) const CHANGES: &[Change] = &[
    (9, "Scan", convert_scan),
    (12, "Dropout", convert_dropout),
    (13, "Softmax LogSoftmax Hardmax", convert_softmax),
    (13, "Erf", reject_integers),
    (14, "BatchNormalization", convert_batch_norm),
    (16, "RoiAlign", convert_roi_align),
    (20, "GridSample", convert_grid_sample),
    (21, "GroupNormalization", convert_group_norm),
    (24, "Attention", convert_attention),
    (28, "ReduceLogSum ReduceLogSumExp", reject_integers),
    (29, "HammingWindow", convert_hamming_window),
];

/// Opset 8 scans axis 1 of each row of a batch. A batch of one is a plain Scan.
fn convert_scan(old: VersionedNode) -> ConversionResult {
    require(old.input_id(0).is_none(), "later Scans take no sequence lengths")?;
    let is_single = old.inputs().any(|input| input.dim(0) == Some(Dim::ONE));
    require(is_single, "later Scans have no batch axis, and its batch is not fixed at 1")?;
    let mut patch = old.patch();
    let rows: Vec<_> = old.inputs().map(|input| patch.squeeze(input.id, &[0])).collect();
    let scan = patch.node_like(old.node, rows).without("directions").inherit_root_name();
    let results = scan
        .with_some("scan_input_directions", old.ints("directions"))
        .outputs(old.output_ids().len());
    for (output, row) in old.output_ids().iter().zip(results) {
        if let Some(output) = *output {
            let batch = patch.unsqueeze(row, &[0]);
            patch.replace(output, batch);
        }
    }
    Ok(Some(patch))
}

/// Before it had a training mode, Dropout passed its input on in inference.
fn convert_dropout(old: VersionedNode) -> ConversionResult {
    require(old.opset >= 7 || old.flag("is_test"), "it is in training mode")?;
    let is_mask_read = old.output(1).is_some_and(|mask| mask.is_used());
    require(!is_mask_read, "its mask is read, which was undefined outside training")?;
    let mut patch = old.patch();
    let y = patch.op("Identity", [old.require_input(0)?.id]);
    finish(patch, y)
}

/// These worked on all axes from `axis` on together, and now work on that axis alone.
fn convert_softmax(old: VersionedNode) -> ConversionResult {
    let (x, axis) = (old.require_input(0)?, old.int("axis").unwrap_or(1));
    let find_single_nonunit_axis = || {
        let shape = x.shape()?;
        let mut nonunit_axes =
            (ops::axis(axis, shape.len())?..shape.len()).filter(|&index| shape[index] != 1);
        let first = nonunit_axes.next().filter(|&first| first + 1 < shape.len());
        nonunit_axes.next().is_none().then_some(first.map_or(-1, |first| first as i64))
    };
    if axis == -1 {
        return Ok(None);
    }
    if let Some(axis) = find_single_nonunit_axis() {
        return old.edit_attributes(|new| new.with("axis", axis));
    }
    let mut patch = old.patch();
    let rows = patch.node("Flatten", [x.id]).with("axis", axis).output();
    let rows = patch.node_like(old.node, [rows]).with("axis", -1).inherit_root_name().output();
    let shape = patch.op("Shape", [x.id]);
    let y = patch.reshape_to(rows, &[shape]);
    finish(patch, y)
}

fn reject_integers(old: VersionedNode) -> ConversionResult {
    require(!old.require_input(0)?.dtype().is_integer(), "it no longer takes integers")?;
    Ok(None)
}

/// Further outputs meant training. With `spatial` = 0, each position has parameters of its own.
fn convert_batch_norm(old: VersionedNode) -> ConversionResult {
    let is_training = old.outputs().count() > 1 || old.opset < 7 && !old.flag("is_test");
    require(!is_training, "it is in training mode")?;
    let mut patch = old.patch();
    if old.int("spatial") != Some(0) {
        if old.attr("spatial").or(old.attr("is_test")).is_none() && old.output_ids().len() == 1 {
            return Ok(None);
        }
        let new = patch.node_like(old.node, old.input_ids().to_vec());
        let y = new.without("spatial").without("is_test").output();
        return finish(patch, y);
    }
    require(old.opset >= 7, "it is not spatial")?;
    let [x, scale, bias, mean, variance] = [0, 1, 2, 3, 4].map(|index| old.require_input(index));
    let epsilon = old.add_typed_float(&mut patch, old.float("epsilon").unwrap_or(1e-5))?;
    let variance = patch.op("Add", [variance?.id, epsilon]);
    let deviation = patch.op("Sqrt", [variance]);
    let factor = patch.op("Div", [scale?.id, deviation]);
    let centered = patch.op("Sub", [x?.id, mean?.id]);
    let scaled = patch.op("Mul", [centered, factor]);
    let y = patch.op("Add", [scaled, bias?.id]);
    finish(patch, y)
}

/// The new default shifts coordinates by half a pixel.
fn convert_roi_align(old: VersionedNode) -> ConversionResult {
    let mode = old.text("coordinate_transformation_mode").unwrap_or("output_half_pixel");
    old.edit_attributes(|new| new.with("coordinate_transformation_mode", mode))
}

fn convert_grid_sample(old: VersionedNode) -> ConversionResult {
    match old.text("mode") {
        Some("bilinear") => old.edit_attributes(|new| new.with("mode", "linear")),
        Some("bicubic") => old.edit_attributes(|new| new.with("mode", "cubic")),
        _ => Ok(None),
    }
}

/// Scale and bias had an element for each group, and now have one for each channel.
fn convert_group_norm(old: VersionedNode) -> ConversionResult {
    let (x, mut patch) = (old.require_input(0)?, old.patch());
    let groups = old.int("num_groups").filter(|&groups| groups > 0).ok_or(MALFORMED)?;
    let (channels, groups) = (patch.sizes(x.id, 1..2), patch.ints(&[groups]));
    let group_size = patch.op("Div", [channels, groups]);
    let mut inputs = vec![Some(x.id)];
    for parameter in [old.require_input(1)?, old.require_input(2)?] {
        let column = patch.reshape(parameter.id, &[-1, 1]);
        let repeated = patch.expand(column, &[groups, group_size]);
        inputs.push(Some(patch.reshape(repeated, &[-1])));
    }
    // Statistics are now gathered in float32 unless the node says otherwise.
    let stash_type = Some(x.dtype()).filter(|&dtype| dtype == DType::F64);
    old.replace_with(patch, inputs, |new| new.with_some("stash_type", stash_type))
}

/// A mask with one column was broadcast over the keys, and would now hide all but the first.
fn convert_attention(old: VersionedNode) -> ConversionResult {
    let Some(mask) = old.input(3).filter(|mask| mask.dim(-1) == Some(Dim::ONE)) else {
        return Ok(None);
    };
    let mut patch = old.patch();
    let mut keys = patch.sizes(old.require_input(1)?.id, -2..-1);
    if let Some(past) = old.input_id(4) {
        let cached = patch.sizes(past, -2..-1);
        keys = patch.op("Add", [keys, cached]);
    }
    let mut inputs = old.input_ids().to_vec();
    inputs[3] = Some(patch.expand(mask.id, &[keys]));
    old.replace_with(patch, inputs, |new| new)
}

/// The coefficients became attributes, with other values as their defaults.
fn convert_hamming_window(old: VersionedNode) -> ConversionResult {
    old.edit_attributes(|new| new.with("alpha", 25.0f32 / 46.0).with("beta", 21.0f32 / 46.0))
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_pipeline, check_raised, expect, select_passes};

    #[test]
    fn softmax_is_flattened_unless_its_axis_is_last() {
        check_raised(
            None,
            "
            opset 11
            input x: f32[B,2,3]
            a = Softmax<axis=1>(x)
            b = Softmax<axis=2>(x)
            output a, b",
            expect![[r#"
                %0: f32[B,6] = Flatten<axis=1>(x)
                %1: f32[B,6] = Softmax<axis=-1>(%0)
                %2: i64[3] = Shape(x)
                a: f32[B,2,3] = Reshape<allowzero=1>(%1, %2)
                b: f32[B,2,3] = Softmax<axis=-1>(x)
                output a, b
            "#]],
        );
    }

    #[test]
    fn dropout_loses_its_ratio() {
        check_raised(
            None,
            "
            opset 10
            input x: f32[B,4]
            a = Dropout<ratio=0.5>(x)
            y = Relu(a)
            output y",
            expect![[r#"
                a: f32[B,4] = Identity(x)
                y: f32[B,4] = Relu(a)
                output y
            "#]],
        );
    }

    #[test]
    fn only_integer_erf_is_rejected() {
        check_raised(
            None,
            "
            opset 9
            input x: i32[4]
            y = Erf(x)
            output y",
            expect![[r#"
                error: unsupported model: Erf node "y" cannot go from opset 9 to 18: it no longer takes integers
            "#]],
        );
        check_raised(
            None,
            "
            opset 9
            input x: f32[4]
            y = Erf(x)
            output y",
            expect![[r#"
                y: f32[4] = Erf(x)
                output y
            "#]],
        );
    }

    #[test]
    fn batch_norm_loses_its_spatial_attribute() {
        check_raised(
            None,
            "
            opset 7
            input p: f32[2]
            input x: f32[B,2,3]
            y = BatchNormalization<spatial=1>(x, p, p, p, p)
            output y",
            expect![[r#"
                y: f32[B,2,3] = BatchNormalization(x, p, p, p, p)
                output y
            "#]],
        );
    }

    #[test]
    fn scan_needs_a_batch_of_one() {
        check_raised(
            None,
            "
            opset 8
            input x: f32[1,3,4]
            y = Scan<num_scan_inputs=1>(_, x)
            {
              input e: f32[4]
              r = Relu(e)
              output r: f32[4]
            }
            output y",
            expect![[r#"
                %0: f32[3,4] = Squeeze(x, i64[1]{0})
                %1: f32[3,4] = Scan<num_scan_inputs=1>(%0)
                {
                  input e: f32[4]
                  r: f32[4] = Relu(e)
                  output r
                }
                y: f32[1,3,4] = Unsqueeze(%1, i64[1]{0})
                output y
            "#]],
        );
        check_raised(
            None,
            "
            opset 8
            input x: f32[B,3,4]
            y = Scan<num_scan_inputs=1>(_, x)
            {
              input e: f32[4]
              r = Relu(e)
              output r: f32[4]
            }
            output y",
            expect![[r#"
                error: unsupported model: Scan node "y" cannot go from opset 8 to 18: later Scans have no batch axis, and its batch is not fixed at 1
            "#]],
        );
    }

    #[test]
    fn single_column_attention_mask_is_expanded() {
        check_pipeline(
            select_passes("").level(crate::Level::Clean).opset(24),
            "
            opset 23
            input x: f32[1,2,3,4]
            input m: f32[3,1]
            y = Attention(x, x, x, m)
            output y",
            expect![[r#"
                %0: i64[1] = Shape<start=-2, end=-1>(x)
                %1: f32[3,3] = Expand(m, %0)
                y: f32[1,2,3,4] = Attention(x, x, x, %1)
                output y
            "#]],
        );
    }

    #[test]
    fn hamming_window_keeps_its_coefficients() {
        check_raised(
            29,
            "
            input n: i64[]
            y = HammingWindow(n)
            output y",
            expect![[r#"
                y: f32[dim_1] = HammingWindow<alpha=0.54347825, beta=0.45652175>(n)
                output y
            "#]],
        );
    }

    #[test]
    fn roi_align_keeps_its_coordinates() {
        check_raised(
            None,
            "
            opset 10
            input x: f32[1,1,4,4]
            input r: f32[1,4]
            y = RoiAlign(x, r, i64[1]{0})
            output y",
            expect![[r#"
                y: f32[1,1,1,1] = RoiAlign<coordinate_transformation_mode="output_half_pixel">(x, r, i64[1]{0})
                output y
            "#]],
        );
    }

    #[test]
    fn grid_sample_mode_is_renamed() {
        check_raised(
            20,
            r#"
            input x: f32[1,1,4,4]
            input g: f32[1,2,2,2]
            y = GridSample<mode="bicubic">(x, g)
            output y"#,
            expect![[r#"
                y: f32[1,1,2,2] = GridSample<mode="cubic">(x, g)
                output y
            "#]],
        );
    }

    #[test]
    fn group_norm_parameters_are_repeated() {
        check_raised(
            21,
            "
            input x: f32[1,4,3]
            y = GroupNormalization<num_groups=2>(x, f32[2]{1,2}, f32[2]{3,4})
            output y",
            expect![[r#"
                %0: f32[2,1] = Reshape(f32[2]{1.0,2.0}, i64[2]{-1,1})
                %1: i64[1] = Shape<start=1, end=2>(x)
                %2: i64[1] = Div(%1, i64[1]{2})
                %3: i64[2] = Concat<axis=0>(i64[1]{2}, %2)
                %4: f32[2,2] = Expand(%0, %3)
                %5: f32[4] = Reshape(%4, i64[1]{-1})
                %6: f32[2,1] = Reshape(f32[2]{3.0,4.0}, i64[2]{-1,1})
                %7: i64[2] = Concat<axis=0>(i64[1]{2}, %2)
                %8: f32[2,2] = Expand(%6, %7)
                %9: f32[4] = Reshape(%8, i64[1]{-1})
                y: f32[1,4,3] = GroupNormalization<num_groups=2>(x, %5, %9)
                output y
            "#]],
        );
    }
}

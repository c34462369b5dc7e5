//! AveragePool, whose kernel in ONNX Runtime changed with opset 19 although its definition did not.
//!
//! With `count_include_pad`, a window that extends past the padded input is divided by the kernel
//! size before opset 19, and from then on by the number of positions that it covers.
//!
//! | The window extends past the input because | Releases whose kernels differ |
//! |---|---|
//! | the input is shorter than the kernel | 1.23 to 1.32 |
//! | `ceil_mode` adds a last window | 1.23, but not 1.32 |

use onnxforge_ir::{DType, Dim};

use super::{Change, ConversionResult, MALFORMED, VersionedNode, finish, require};

pub(super) const CHANGES: &[Change] = &[(19, "AveragePool", convert_average_pool)];

/// AveragePool-11(x) = AveragePool-19(x) · ∏ min(1, padded length / kernel size), without `ceil_mode`.
fn convert_average_pool(old: VersionedNode) -> ConversionResult {
    if !old.flag("count_include_pad")
        || old.text("auto_pad").is_some_and(|pad| pad.starts_with("SAME"))
    {
        return Ok(None);
    }
    let (x, kernel) = (old.require_input(0)?, old.ints("kernel_shape").ok_or(MALFORMED)?);
    let get_entry = |name, index: usize| old.ints(name)?.get(index).copied();
    let get_pad =
        |index| get_entry("pads", index).filter(|_| old.text("auto_pad") != Some("VALID"));
    let padding: Vec<i64> = (0..kernel.len())
        .map(|axis| {
            get_pad(axis).unwrap_or(0).saturating_add(get_pad(axis + kernel.len()).unwrap_or(0))
        })
        .collect();
    let windows_fit = |axis: usize| {
        let stride = get_entry("strides", axis).unwrap_or(1);
        let length = x.dim(axis as i64 + 2).unwrap_or(Dim::Unknown);
        let last_start = length + padding[axis] - kernel[axis];
        // A pool refuses an empty axis, unless the batch is empty too.
        let covers_kernel = padding[axis].saturating_add(1) >= kernel[axis]
            || old.graph.sizes().at_least(&last_start, &Dim::ZERO);
        let ends_evenly = || last_start.divided_exactly(&stride.into()).is_some();
        stride == 1 || covers_kernel && (!old.flag("ceil_mode") || ends_evenly())
    };
    if (0..kernel.len()).all(windows_fit) {
        return Ok(None);
    }
    require(
        !old.flag("ceil_mode"),
        "with ceil_mode and count_include_pad, ONNX Runtime 1.23 averages the last window differently \
         from opset 19 on; use --opset 18",
    )?;
    let mut patch = old.patch();
    let lengths = patch.sizes(x.id, 2..i64::MAX);
    let (padding, kernel) = (patch.ints(&padding), patch.ints(kernel));
    let padded = patch.op("Add", [lengths, padding]);
    let [covered, window] = [patch.op("Min", [padded, kernel]), kernel].map(|sizes| {
        let count = patch.node("ReduceProd", [sizes]).with("keepdims", 0).output();
        patch.cast(count, DType::F32)
    });
    let fraction = patch.op("Div", [covered, window]);
    let fraction = patch.op("CastLike", [fraction, x.id]);
    let pooled = patch.node_like(old.node, [x.id]).inherit_root_name().output();
    let y = patch.op("Mul", [pooled, fraction]);
    finish(patch, y)
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_raised, expect};

    #[test]
    fn input_shorter_than_the_kernel_is_rescaled() {
        check_raised(
            19,
            "
            input x: f32[1,1,2]
            y = AveragePool<kernel_shape=[3], strides=[2], count_include_pad=1>(x)
            output y",
            expect![[r#"
                %0: f32[1,1,1] = AveragePool<kernel_shape=[3], strides=[2], count_include_pad=1>(x)
                %1: i64[1] = Shape<start=2, end=9223372036854775807>(x)
                %2: i64[1] = Add(%1, i64[1]{0})
                %3: i64[1] = Min(%2, i64[1]{3})
                %4: i64[] = ReduceProd<keepdims=0>(%3)
                %5: f32[] = Cast<to=1>(%4)
                %6: i64[] = ReduceProd<keepdims=0>(i64[1]{3})
                %7: f32[] = Cast<to=1>(%6)
                %8: f32[] = Div(%5, %7)
                %9: f32[] = CastLike(%8, x)
                y: f32[1,1,1] = Mul(%0, %9)
                output y
            "#]],
        );
    }

    #[test]
    fn pool_without_partial_windows_is_unchanged() {
        check_raised(
            19,
            "
            input x: f32[1,1,5]
            y = AveragePool<kernel_shape=[3], strides=[2], count_include_pad=1>(x)
            output y",
            expect![[r#"
                y: f32[1,1,2] = AveragePool<kernel_shape=[3], strides=[2], count_include_pad=1>(x)
                output y
            "#]],
        );
    }

    #[test]
    fn ceil_mode_with_counted_padding_is_rejected() {
        check_raised(
            19,
            "
            input x: f32[1,1,N]
            y = AveragePool<kernel_shape=[3], strides=[2], count_include_pad=1, ceil_mode=1>(x)
            output y",
            expect![[r#"
                error: unsupported model: AveragePool node "y" cannot go from opset 18 to 19: with ceil_mode and count_include_pad, ONNX Runtime 1.23 averages the last window differently from opset 19 on; use --opset 18
            "#]],
        );
    }
}

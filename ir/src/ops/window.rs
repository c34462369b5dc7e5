//! Convolutions and pools: operators that slide a window over the spatial axes.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily};
use crate::{DType, Dim, NodeRef};

pub(super) const OPERATORS: OperatorFamily = &[
    (
        "Conv DeformConv com.microsoft::FusedConv com.microsoft.nchwc::Conv",
        Operator::new(|cx| infer_conv(cx, 1)),
    ),
    ("ConvInteger", Operator::new(infer_conv_integer)),
    ("QLinearConv com.microsoft::QLinearConv", Operator::new(infer_qlinear_conv)),
    (
        "ConvTranspose com.microsoft::ConvTransposeWithDynamicPads",
        Operator::new(infer_conv_transpose),
    ),
    (
        "MaxPool AveragePool LpPool com.microsoft::QLinearAveragePool com.microsoft::NhwcMaxPool \
         com.microsoft::MaxpoolWithMask com.microsoft.nchwc::MaxPool \
         com.microsoft.nchwc::AveragePool",
        Operator::new(infer_pool),
    ),
    (
        "GlobalAveragePool GlobalMaxPool GlobalLpPool com.microsoft::QLinearGlobalAveragePool \
         com.microsoft.nchwc::GlobalAveragePool com.microsoft.nchwc::GlobalMaxPool",
        Operator::new(infer_global_pool),
    ),
    ("MaxUnpool", Operator::new(infer_max_unpool)),
    ("Col2Im", Operator::new(infer_col2im)),
    ("CausalConvWithState", Operator::new(infer_causal_conv)),
];

/// The geometry of a sliding window along one axis.
struct WindowAxis {
    /// The kernel size including dilation gaps.
    dilated_kernel: Dim,
    stride: i64,
    pad_begin: i64,
    pad_end: i64,
}

impl WindowAxis {
    fn from_node(node: NodeRef, axis: usize, kernel: &[Dim]) -> Option<Self> {
        let get_entry = |name, index: usize, default| match node.ints(name) {
            None | Some([]) => Some(default),
            Some(entries) => entries.get(index).copied(),
        };
        let is_padded = matches!(node.text("auto_pad"), None | Some("NOTSET" | ""));
        let pad = |index| if is_padded { get_entry("pads", index, 0) } else { Some(0) };
        Some(Self {
            dilated_kernel: (kernel.get(axis)? - 1) * get_entry("dilations", axis, 1)? + 1,
            stride: get_entry("strides", axis, 1).filter(|&stride| stride > 0)?,
            pad_begin: pad(axis)?,
            pad_end: pad(axis + kernel.len())?,
        })
    }

    /// The number of window positions on an axis of `length`.
    fn count_windows(&self, cx: &mut Inference, length: &Dim) -> Dim {
        let end_offset = Dim::from(self.pad_end) - &self.dilated_kernel;
        let last_start = if has_same_padding(cx.node()) {
            length - 1
        } else if cx.node().flag("ceil_mode") {
            // No window starts in the padding at the end.
            length + self.pad_begin + cx.sizes().min(&(end_offset + self.stride), &Dim::ZERO) - 1
        } else {
            length + self.pad_begin + end_offset
        };
        cx.sizes().floor_div(&last_start, &self.stride.into()) + 1
    }

    /// The output length of a pool. ONNX Runtime divides by the stride toward zero, so an input that
    /// is shorter than the window by less than a stride still gives one element.
    fn count_pool_windows(&self, cx: &mut Inference, length: &Dim) -> Option<Dim> {
        if self.stride == 1 || has_same_padding(cx.node()) || cx.node().flag("ceil_mode") {
            return Some(self.count_windows(cx, length));
        }
        let last_start = length + self.pad_begin + self.pad_end - &self.dilated_kernel;
        if let Some(last_start) = last_start.fixed() {
            return Some(Dim::Fixed(last_start / self.stride) + 1);
        }
        cx.at_least(&last_start, &Dim::Fixed(1 - self.stride)).then(|| {
            let last_start = cx.sizes().max(&last_start, &Dim::ZERO);
            cx.sizes().floor_div(&last_start, &self.stride.into()) + 1
        })
    }

    /// The input length that `window_count` windows cover.
    fn compute_input_length(&self, window_count: &Dim) -> Dim {
        (window_count - 1) * self.stride + &self.dilated_kernel - self.pad_begin - self.pad_end
    }
}

fn has_same_padding(node: NodeRef) -> bool {
    matches!(node.text("auto_pad"), Some("SAME_UPPER" | "SAME_LOWER"))
}

fn has_channels_last(node: NodeRef) -> bool {
    node.flag("channels_last") || node.is("com.microsoft::NhwcMaxPool")
}

/// The batch, channel and spatial dimensions of input 0. `rank` is used if its rank is unknown.
fn split_image_shape(cx: &Inference, rank: Option<usize>) -> Option<(Dim, Dim, Vec<Dim>)> {
    let mut shape = cx.shape(0).or_else(|| Some(vec![Dim::Unknown; rank?]))?;
    if has_channels_last(cx.node()) && shape.len() > 1 {
        shape[1..].rotate_right(1);
    }
    let [batch, channels, spatial @ ..] = &shape[..] else { return None };
    Some((batch.clone(), channels.clone(), spatial.to_vec()))
}

fn set_image_shape(cx: &mut Inference, batch: Dim, channels: Dim, spatial: Vec<Dim>) -> Option<()> {
    let mut shape = [vec![batch, channels], spatial].concat();
    if has_channels_last(cx.node()) {
        shape[1..].rotate_left(1);
    }
    // MaxPool's indices are its second output.
    cx.set_tensor(1, DType::I64, shape.clone());
    cx.set_shape(0, shape)
}

fn get_kernel_shape(cx: &Inference, weight: Option<usize>) -> Option<Vec<Dim>> {
    cx.dims_attribute("kernel_shape").or_else(|| Some(cx.shape(weight?)?.get(2..)?.to_vec()))
}

fn map_spatial_axes(
    cx: &mut Inference,
    spatial: &[Dim],
    kernel: Option<Vec<Dim>>,
    length: impl Fn(&mut Inference, usize, WindowAxis) -> Option<Dim>,
) -> Vec<Dim> {
    let kernel = kernel.filter(|kernel| kernel.len() == spatial.len()).unwrap_or_default();
    let mut infer_axis = |axis| {
        let window = WindowAxis::from_node(cx.node(), axis, &kernel)?;
        length(cx, axis, window)
    };
    (0..spatial.len()).map(|axis| infer_axis(axis).unwrap_or(Dim::Unknown)).collect()
}

fn infer_convolution_lengths(
    cx: &mut Inference,
    spatial: &[Dim],
    kernel: Option<Vec<Dim>>,
) -> Vec<Dim> {
    map_spatial_axes(cx, spatial, kernel, |cx, axis, window| {
        Some(window.count_windows(cx, &spatial[axis]))
    })
}

fn infer_conv(cx: &mut Inference, weight: usize) -> Option<()> {
    let (batch, channels, spatial) = split_image_shape(cx, cx.rank(weight))?;
    // The blocked layout pads the channels.
    if cx.node().op.domain() != "com.microsoft.nchwc" {
        cx.equate(&channels, &(cx.dim(weight, 1) * cx.node().int("group").unwrap_or(1)));
    }
    let spatial = infer_convolution_lengths(cx, &spatial, get_kernel_shape(cx, Some(weight)));
    set_image_shape(cx, batch, cx.dim(weight, 0), spatial)
}

fn infer_conv_integer(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, DType::I32);
    infer_conv(cx, 1)
}

fn infer_qlinear_conv(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, cx.dtype(7));
    infer_conv(cx, 3)
}

fn infer_conv_transpose(cx: &mut Inference) -> Option<()> {
    let (batch, channels, spatial) = split_image_shape(cx, cx.rank(1))?;
    cx.equate(&channels, &cx.dim(1, 0));
    let kernel = get_kernel_shape(cx, Some(1)).filter(|_| cx.node().is("ConvTranspose"));
    let lengths = map_spatial_axes(cx, &spatial, kernel, |cx, axis, window| {
        // Some exporters list the batch and channels too.
        if let Some(output_shape) =
            cx.node().ints("output_shape").filter(|output_shape| !output_shape.is_empty())
        {
            return Some(
                output_shape[output_shape.len().checked_sub(spatial.len())? + axis].into(),
            );
        }
        let extra =
            cx.node().get().ints("output_padding").map_or(Some(&0), |entries| entries.get(axis));
        let full = window.compute_input_length(&spatial[axis]) + *extra?;
        Some(match has_same_padding(cx.node()) {
            true => cx.sizes().min(&full, &(&spatial[axis] * window.stride)),
            false => full,
        })
    });
    set_image_shape(cx, batch, cx.dim(1, 1) * cx.node().int("group").unwrap_or(1), lengths)
}

fn infer_pool(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(1, DType::I64);
    let kernel = get_kernel_shape(cx, None)?;
    let (batch, channels, spatial) = split_image_shape(cx, Some(kernel.len() + 2))?;
    // ONNX Runtime's kernel pads a dilated SAME pool as if it were not dilated, while its shape
    // inference and the specification do not.
    let is_dilated = cx
        .node()
        .ints("dilations")
        .is_some_and(|entries| entries.iter().any(|&dilation| dilation != 1));
    let kernel = (!(is_dilated && has_same_padding(cx.node()))).then_some(kernel);
    let spatial = map_spatial_axes(cx, &spatial, kernel, |cx, axis, window| {
        window.count_pool_windows(cx, &spatial[axis])
    });
    set_image_shape(cx, batch, channels, spatial)
}

fn infer_global_pool(cx: &mut Inference) -> Option<()> {
    let (batch, channels, spatial) = split_image_shape(cx, None)?;
    set_image_shape(cx, batch, channels, vec![Dim::ONE; spatial.len()])
}

fn infer_max_unpool(cx: &mut Inference) -> Option<()> {
    if cx.has_input(2) {
        cx.set_rank(0, cx.rank(0)?);
        return cx.set_shape(0, cx.elements(2)?);
    }
    let (batch, channels, spatial) = split_image_shape(cx, cx.rank(1))?;
    let kernel = get_kernel_shape(cx, None);
    let lengths = map_spatial_axes(cx, &spatial, kernel, |_, axis, window| {
        Some(window.compute_input_length(&spatial[axis]))
    });
    set_image_shape(cx, batch, channels, lengths)
}

fn infer_col2im(cx: &mut Inference) -> Option<()> {
    let ([batch, stacked, _], spatial) = (cx.dims(0), cx.elements(1)?);
    let block = cx.contents(2).map_or(Dim::Unknown, |block| Dim::product(&block));
    let channels = cx.sizes().quotient(&stacked, &block);
    set_image_shape(cx, batch, channels, spatial)
}

fn infer_causal_conv(cx: &mut Inference) -> Option<()> {
    let [batch, channels, length] = cx.dims(0);
    let history = (cx.dim(1, 2) - 1) * cx.node().int("dilation").unwrap_or(1);
    cx.set_shape(1, [batch.clone(), channels.clone(), history]);
    cx.set_shape(0, [batch, channels, length])
}

//! Operators that resample an image, move its pixels between axes, or pick regions of it.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily};
use crate::axes::normalize_axes;
use crate::{DType, Dim};

pub(super) const OPERATORS: OperatorFamily = &[
    ("Resize Upsample", Operator::new(infer_resize)),
    ("CenterCropPad", Operator::new(infer_center_crop_pad)),
    ("DepthToSpace SpaceToDepth", Operator::new(infer_depth_space)),
    ("GridSample com.microsoft::GridSample", Operator::new(infer_grid_sample)),
    ("AffineGrid", Operator::new(infer_affine_grid)),
    ("RoiAlign MaxRoiPool com.microsoft::CropAndResize", Operator::new(infer_roi_pool)),
    ("NonMaxSuppression", Operator::new(infer_non_max_suppression)),
    ("ImageDecoder", Operator::new(infer_image_decoder)),
    (
        "com.microsoft.nchwc::ReorderInput com.microsoft.nchwc::ReorderOutput \
         com.microsoft.nchwc::Upsample",
        Operator::new(|cx| cx.set_rank(0, cx.rank(0)?)),
    ),
];

fn infer_resize(cx: &mut Inference) -> Option<()> {
    let mut shape = cx.shape(0)?;
    cx.set_rank(0, shape.len());
    let axes = normalize_axes(cx.node().ints("axes"), shape.len())?;
    let old: Vec<Dim> = axes.iter().map(|&axis| shape[axis].clone()).collect();
    // An empty tensor stands for an absent one.
    let new = match cx.has_input(3) && cx.dim(3, 0) != 0 {
        true => get_resized_lengths(cx, &old),
        false => get_scales(cx).filter(|scales| scales.len() == old.len()).map(|scales| {
            let lengths = old.iter().zip(scales).map(|(old, scale)| scale_length(cx, old, scale));
            lengths.map(|length| length.unwrap_or(Dim::Unknown)).collect()
        }),
    };
    for (index, axis) in axes.into_iter().enumerate() {
        shape[axis] = new.as_ref().map_or(Dim::Unknown, |new| new[index].clone());
    }
    cx.set_shape(0, shape)
}

fn get_scales(cx: &Inference) -> Option<Vec<f64>> {
    if let Some(scales) = cx.node().floats("scales") {
        return Some(scales.iter().map(|&scale| scale.into()).collect());
    }
    let input = if cx.input_count() == 2 { 1 } else { 2 };
    cx.constant(input).filter(|scales| scales.len() <= crate::limits::RANK)?.floats()
}

/// Runtimes multiply in different precisions, so the length is inferred only where they agree.
fn scale_length(cx: &mut Inference, length: &Dim, scale: f64) -> Option<Dim> {
    const STEPS: i64 = 64;
    if let Some(length) = length.fixed() {
        let (in_f32, in_f64) = (length as f32 * scale as f32, length as f64 * scale);
        return (in_f32 as i64 == in_f64 as i64).then_some(Dim::Fixed(in_f64 as i64));
    }
    let steps = Some(scale * STEPS as f64).filter(|steps| steps.fract() == 0.0)?;
    Some(cx.sizes().floor_div(&(length * steps as i64), &STEPS.into()))
}

/// The output lengths for the `sizes` input and `keep_aspect_ratio_policy`.
fn get_resized_lengths(cx: &Inference, old: &[Dim]) -> Option<Vec<Dim>> {
    let requested = cx.contents(3).filter(|requested| requested.len() == old.len())?;
    let select = match cx.node().text("keep_aspect_ratio_policy") {
        None | Some("stretch") => return Some(requested),
        Some("not_larger") => f32::min,
        Some(_) => f32::max,
    };
    let floats = |dims: &[Dim]| -> Option<Vec<f32>> {
        dims.iter().map(|dim| Some(dim.fixed().filter(|&size| size > 0)? as f32)).collect()
    };
    let (old, requested) = (floats(old)?, floats(&requested)?);
    let scale =
        requested.iter().zip(&old).map(|(requested, old)| requested / old).reduce(select)?;
    Some(old.iter().map(|old| Dim::Fixed((old * scale).round() as i64)).collect())
}

fn infer_center_crop_pad(cx: &mut Inference) -> Option<()> {
    let mut shape = cx.shape(0)?;
    let requested = cx.contents(1).unwrap_or_default();
    for (index, axis) in
        normalize_axes(cx.node().ints("axes"), shape.len())?.into_iter().enumerate()
    {
        shape[axis] = requested.get(index).cloned().unwrap_or(Dim::Unknown);
    }
    cx.set_shape(0, shape)
}

fn infer_depth_space(cx: &mut Inference) -> Option<()> {
    let [batch, depth, height, width] = cx.dims(0);
    let block_size = Dim::Fixed(cx.node().int("blocksize")?);
    let shape = if cx.node().is("DepthToSpace") {
        [
            batch,
            cx.sizes().quotient(&depth, &(&block_size * &block_size)),
            height * &block_size,
            width * &block_size,
        ]
    } else {
        let [height, width] =
            [height, width].map(|length| cx.sizes().quotient(&length, &block_size));
        [batch, depth * &block_size * &block_size, height, width]
    };
    cx.set_shape(0, shape)
}

fn infer_grid_sample(cx: &mut Inference) -> Option<()> {
    let grid = cx.shape(1).or_else(|| Some(vec![Dim::Unknown; cx.rank(0)?]))?;
    let [batch, spatial @ .., _] = &grid[..] else { return None };
    let batch = cx.equate(batch, &cx.dim(0, 0));
    cx.set_shape(0, [&[batch, cx.dim(0, 1)], spatial].concat())
}

fn infer_affine_grid(cx: &mut Inference) -> Option<()> {
    let [_, _, spatial @ ..] = &cx.elements(1)?[..] else { return None };
    let batch = cx.contents(1).map_or(Dim::Unknown, |size| size[0].clone());
    cx.set_shape(0, [&[batch], spatial, &[Dim::Fixed(spatial.len() as i64)]].concat())
}

fn infer_roi_pool(cx: &mut Inference) -> Option<()> {
    let node = cx.node();
    let sides = match node.is("RoiAlign") {
        true => {
            Some(["output_height", "output_width"].map(|name| node.int(name).unwrap_or(1).into()))
        }
        false => node.operand("pooled_shape", 3).and_then(|sides| sides.try_into().ok()),
    };
    let [height, width] = sides.unwrap_or([Dim::Unknown, Dim::Unknown]);
    cx.set_shape(0, [cx.dim(1, 0), cx.dim(0, 1), height, width])
}

fn infer_non_max_suppression(cx: &mut Inference) -> Option<()> {
    cx.set_tensor(0, DType::I64, [Dim::Unknown, 3.into()])
}

fn infer_image_decoder(cx: &mut Inference) -> Option<()> {
    let channels = if cx.node().text("pixel_format") == Some("Grayscale") { 1 } else { 3 };
    cx.set_tensor(0, DType::U8, [Dim::Unknown, Dim::Unknown, channels.into()])
}

//! Integer storage for a weight of any rank that is multiplied in float.

use std::ops::Range;
use std::sync::Arc;

use itertools::{Itertools, izip};
use onnxforge_ir::tensor::{Emit, TensorGenerator, split_range};
use onnxforge_ir::{DType, Matrix, Tensor};
use rayon::prelude::*;

use super::max_finite;

const TILE_ELEMENTS: usize = 1 << 18;
/// Anything smaller is stored as zero, since the inverse of its scale would overflow.
const MIN_ABSMAX: f32 = 1e-30;

/// weight = values · scales · input_scales, where the factors broadcast.
pub(crate) struct StoredInt8 {
    pub values: Tensor,
    pub scales: Tensor,
    /// At most 1, and smaller for an input channel whose weights are all small.
    pub input_scales: Option<Tensor>,
}

/// A weight as `[slices, channels, kernel_size, width]`, with a scale for each slice and column.
struct Slices {
    matrix: Matrix,
    channel_count: usize,
    kernel_size: usize,
    width: usize,
    /// Ranges of slices.
    tiles: Vec<Range<usize>>,
}

impl StoredInt8 {
    /// Elements that differ only along `summed_axes` share a scale. The first of those axes is the
    /// input channel. `None` unless `weight` is finite.
    pub fn new(weight: &Tensor, summed_axes: Range<usize>, may_scale_inputs: bool) -> Option<Self> {
        /// Input scales pay if they divide the mean squared error of a channel by this.
        const MIN_GAIN: f32 = 2.0;
        const MIN_INPUT_SCALE: f32 = 1e-3;
        const MIN_CHANNEL_ELEMENTS: usize = 64;
        let dims = weight.dims();
        let multiply = |axes: Range<usize>| dims[axes].iter().product::<usize>();
        let (slice_count, channel_count) =
            (multiply(0..summed_axes.start), dims[summed_axes.start]);
        let slices = Slices {
            matrix: weight.flat_matrix()?,
            channel_count,
            kernel_size: multiply(summed_axes.start + 1..summed_axes.end),
            width: multiply(summed_axes.end..dims.len()),
            tiles: split_range(0..slice_count, TILE_ELEMENTS.div_ceil(weight.len() / slice_count))
                .collect(),
        };
        let measured: Vec<_> =
            slices.tiles.par_iter().map(|tile| slices.measure(tile)).collect::<Option<_>>()?;
        let (mut scales, mut input_scales) = (Vec::new(), vec![MIN_INPUT_SCALE; channel_count]);
        for (absmax, ratios) in measured {
            scales.extend(absmax.into_iter().map(|absmax| absmax / 127.0));
            izip!(&mut input_scales, ratios)
                .for_each(|(own, ratio)| *own = max_finite(*own, ratio));
        }
        let gain =
            input_scales.iter().map(|scale| scale.powi(-2)).sum::<f32>() / channel_count as f32;
        let has_input_scales = may_scale_inputs
            && gain > MIN_GAIN
            && weight.len() >= MIN_CHANNEL_ELEMENTS * channel_count;
        if !has_input_scales {
            input_scales.fill(1.0);
        }
        let keep_axes = |is_kept: &dyn Fn(usize) -> bool| {
            (0..dims.len()).map(|axis| if is_kept(axis) { dims[axis] } else { 1 }).collect_vec()
        };
        Some(Self {
            scales: Tensor::from_f32(&keep_axes(&|axis| !summed_axes.contains(&axis)), &scales),
            input_scales: has_input_scales.then(|| {
                Tensor::from_f32(&keep_axes(&|axis| axis == summed_axes.start), &input_scales)
            }),
            values: Tensor::from_generator(
                DType::I8,
                dims,
                Arc::new(Int8Generator { slices, scales, input_scales }),
                0,
            ),
        })
    }
}

impl Slices {
    fn get_slice_length(&self) -> usize {
        self.channel_count * self.kernel_size * self.width
    }

    fn read(&self, tile: &Range<usize>) -> Vec<f32> {
        self.matrix
            .read_flat(tile.start * self.get_slice_length()..tile.end * self.get_slice_length())
    }

    /// The absmax of each slice and column, and each channel's largest ratio to it.
    fn measure(&self, tile: &Range<usize>) -> Option<(Vec<f32>, Vec<f32>)> {
        let weights = Some(self.read(tile)).filter(|all| all.iter().all(|own| own.is_finite()))?;
        let mut absmax = vec![MIN_ABSMAX; tile.len() * self.width];
        let mut ratios = vec![0.0; self.channel_count];
        for (slice, absmax) in
            izip!(weights.chunks(self.get_slice_length()), absmax.chunks_mut(self.width))
        {
            for row in slice.chunks(self.width) {
                izip!(&mut *absmax, row)
                    .for_each(|(own, weight)| *own = max_finite(*own, weight.abs()));
            }
            for (channel, ratio) in izip!(slice.chunks(self.kernel_size * self.width), &mut ratios)
            {
                let pairs = channel.iter().zip(absmax.iter().cycle());
                *ratio =
                    pairs.map(|(weight, absmax)| weight.abs() / absmax).fold(*ratio, max_finite);
            }
        }
        Some((absmax, ratios))
    }
}

struct Int8Generator {
    slices: Slices,
    scales: Vec<f32>,
    input_scales: Vec<f32>,
}

impl TensorGenerator for Int8Generator {
    fn tile_count(&self) -> usize {
        self.slices.tiles.len()
    }

    fn fill(&self, tile: usize, emit: &mut Emit) {
        let Slices { kernel_size, width, ref tiles, .. } = self.slices;
        let (tile, slice_length) = (&tiles[tile], self.slices.get_slice_length());
        let mut weights = self.slices.read(tile);
        for (slice, scales) in
            izip!(weights.chunks_mut(slice_length), self.scales[tile.start * width..].chunks(width))
        {
            for (channel, input_scale) in
                izip!(slice.chunks_mut(kernel_size * width), &self.input_scales)
            {
                izip!(channel, scales.iter().cycle())
                    .for_each(|(weight, scale)| *weight /= scale * input_scale);
            }
        }
        let mut values =
            weights.iter().map(|&weight| super::round_to_byte(weight) as i8).collect_vec();
        if width == 1 && kernel_size > 2 {
            izip!(weights.chunks(kernel_size), values.chunks_mut(kernel_size))
                .for_each(|(exact, rounded)| cancel_kernel_error(exact, rounded));
        }
        emit(0, tile.start * slice_length, bytemuck::cast_slice(&values));
    }
}

/// Rounds the elements that are nearest to a tie the other way, until the kernel's errors sum to at
/// most half a step (as in SQuant). Adjacent inputs are correlated, so that sum matters most.
fn cancel_kernel_error(exact: &[f32], rounded: &mut [i8]) {
    let mut sum: f32 =
        izip!(exact, &*rounded).map(|(exact, &rounded)| exact - f32::from(rounded)).sum();
    let step = sum.signum();
    while sum * step > 0.5 {
        let get_error = |index: &usize| (exact[*index] - f32::from(rounded[*index])) * step;
        let Some(index) = (0..exact.len()).max_by(|a, b| get_error(a).total_cmp(&get_error(b)))
        else {
            break;
        };
        rounded[index] = rounded[index].saturating_add(step as i8);
        sum -= step;
    }
}

/// weight = (values − 8) · scales, with a scale for each block along the last axis. A byte holds
/// two values, the earlier in its low bits.
pub(crate) struct StoredInt4 {
    pub values: Tensor,
    pub scales: Tensor,
}

impl StoredInt4 {
    /// `None` unless `weight` is finite, and its last axis is a multiple of the even `block_size`.
    pub fn new(weight: &Tensor, block_size: usize) -> Option<Self> {
        let (width, leading) =
            weight.dims().split_last().filter(|(width, _)| width.is_multiple_of(block_size))?;
        let matrix = weight.flat_matrix()?;
        super::RowStatistics::of(&matrix)?;
        let tiles =
            split_range(0..weight.len(), TILE_ELEMENTS.next_multiple_of(block_size)).collect();
        let generator = Arc::new(Int4Generator { matrix, block_size, tiles });
        let make_part = |dtype, width: usize, part| {
            Tensor::from_generator(dtype, &[leading, &[width]].concat(), generator.clone(), part)
        };
        Some(Self {
            values: make_part(DType::U8, width / 2, 0),
            scales: make_part(DType::F32, width / block_size, 1),
        })
    }
}

struct Int4Generator {
    matrix: Matrix,
    block_size: usize,
    tiles: Vec<Range<usize>>,
}

impl TensorGenerator for Int4Generator {
    fn tile_count(&self) -> usize {
        self.tiles.len()
    }

    fn fill(&self, tile: usize, emit: &mut Emit) {
        let (tile, mut values, mut scales) = (&self.tiles[tile], Vec::new(), Vec::new());
        for block in self.matrix.read_flat(tile.clone()).chunks(self.block_size) {
            // The element of the largest magnitude becomes −8, which has no positive counterpart.
            let extreme = block
                .iter()
                .fold(MIN_ABSMAX, |own, &other| if other.abs() > own.abs() { other } else { own });
            let scale = extreme / -8.0;
            let round = |weight: f32| super::round_to_byte(weight / scale + 8.0).min(15);
            values.extend(
                block.as_chunks().0.iter().map(|&[low, high]| round(low) | round(high) << 4),
            );
            scales.push(scale);
        }
        emit(0, tile.start / 2, &values);
        emit(1, tile.start / self.block_size * size_of::<f32>(), bytemuck::cast_slice(&scales));
    }
}

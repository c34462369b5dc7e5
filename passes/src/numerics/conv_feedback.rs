//! Rounding with error feedback for the filters of a Conv without groups.
//!
//! A Conv is a MatMul on windows of its input. Its Hessian is taken to be block-diagonal, with a
//! block for each range of channels, which bounds time and memory.

use std::ops::Range;

use itertools::{Itertools, iproduct};
use onnxforge_ir::tensor::split_range;
use rayon::prelude::*;

use super::dense::Dense;
use super::feedback::{COLUMN_ALIGNMENT, ErrorFeedback, Grid};
use super::moments::{InputMoments, Observation};

const MAX_BLOCK_ROWS: usize = 576;
const WINDOWS_PER_SAMPLE: usize = 256;
const MAX_WINDOWS: usize = 8192;
/// The rows that [`ErrorFeedback`] rounds together.
const GROUP_SIZE: usize = 32;

pub(crate) struct WindowMoments {
    kernel: Vec<usize>,
    dilations: Vec<usize>,
    /// The rows of a block are its kernel positions, with the channels innermost. That is the order
    /// in which ONNX Runtime pairs them.
    blocks: Vec<(Range<usize>, InputMoments)>,
    window_count: usize,
}

impl WindowMoments {
    /// `dims` is `[outputs, inputs, kernel…]`. `None` if the kernel is too large for a block.
    pub fn new(dims: &[usize], dilations: Vec<usize>) -> Option<Self> {
        let kernel_size: usize = dims[2..].iter().product();
        let channel_count = (MAX_BLOCK_ROWS / kernel_size)
            .checked_ilog2()
            .filter(|&bits| bits > 0)
            .map(|bits| 1 << bits)?;
        let create_block = |channels: Range<usize>| {
            (channels.clone(), InputMoments::new(channels.len() * kernel_size))
        };
        let blocks = split_range(0..dims[1], channel_count).map(create_block).collect();
        Some(Self { kernel: dims[2..].to_vec(), dilations, blocks, window_count: 0 })
    }

    /// Adds windows of an input of shape `dims`, evenly spread over those that need no padding.
    pub fn add(&mut self, dims: &[usize], values: &[f32]) {
        let plane: usize = dims[2..].iter().product();
        let mut starts = (0..dims[0]).map(|index| index * dims[1] * plane).collect_vec();
        let mut taps = vec![0];
        for (axis, (&length, &dilation)) in self.kernel.iter().zip(&self.dilations).enumerate() {
            let stride: usize = dims[axis + 3..].iter().product();
            let count = dims[axis + 2].saturating_sub((length - 1) * dilation);
            starts =
                iproduct!(starts, 0..count).map(|(start, index)| start + index * stride).collect();
            taps = iproduct!(taps, 0..length)
                .map(|(tap, index)| tap + index * dilation * stride)
                .collect();
        }
        let count = starts.len().min(WINDOWS_PER_SAMPLE).min(MAX_WINDOWS - self.window_count);
        // The golden ratio spreads the windows without aligning them with rows.
        let select = |index: usize| match count == starts.len() {
            true => starts[index],
            false => {
                starts[((index as f64 * std::f64::consts::GOLDEN_RATIO).fract()
                    * starts.len() as f64) as usize]
            }
        };
        let starts = (0..count).map(select).collect_vec();
        self.window_count += count;
        self.blocks.par_iter_mut().for_each(|(channels, moments)| {
            let mut elements = Vec::with_capacity(count * taps.len() * channels.len());
            for (start, tap) in iproduct!(&starts, &taps) {
                elements
                    .extend(channels.clone().map(|channel| values[start + tap + channel * plane]));
            }
            let actual = Dense { elements, columns: taps.len() * channels.len() };
            moments.add(Observation { actual, expected: None }, None, None);
        });
    }

    /// Rounds `weights`, which are `[outputs, inputs, kernel…]`, to multiples of each filter's scale.
    /// `None` if no window was seen, or a Hessian is singular.
    pub fn round(&self, weights: &[f32], scales: &[f32]) -> Option<Vec<i8>> {
        let kernel_size: usize = self.kernel.iter().product();
        let filter_size = weights.len() / scales.len();
        let round_block = |(channels, moments): &(Range<usize>, InputMoments)| {
            let offsets = iproduct!(0..kernel_size, channels.clone())
                .map(|(tap, channel)| channel * kernel_size + tap)
                .collect_vec();
            let size = offsets.len().next_multiple_of(GROUP_SIZE);
            moments.get_channel_norms()?;
            let feedback = ErrorFeedback::new(&moments.get_damped_hessian(size), GROUP_SIZE)?;
            let mut block = Dense::zeros(size, scales.len().next_multiple_of(COLUMN_ALIGNMENT));
            for (row, offset) in block.iter_rows_mut().zip(&offsets) {
                for (filter, scale) in scales.iter().enumerate() {
                    row[filter] = weights[filter * filter_size + offset] / scale;
                }
            }
            Some((
                offsets,
                feedback.round(&block, None, Grid::Int8 { has_bounded_pairs: true }).values,
            ))
        };
        let mut values = vec![0; weights.len()];
        for (offsets, block) in
            self.blocks.par_iter().map(round_block).collect::<Option<Vec<_>>>()?
        {
            for (row, offset) in block.iter_rows().zip(offsets) {
                for (filter, &value) in row[..scales.len()].iter().enumerate() {
                    values[filter * filter_size + offset] = value as i8;
                }
            }
        }
        Some(values)
    }
}

//! The microkernels on one tile of an int4 weight.
#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::dot::DotPass;
use super::{BLOCK_WORDS, ROW_VECTORS, Weight, get_word_offset, split_nibbles};
use crate::linear::tiling::{
    PANEL_VECTORS, PREFETCH_DISTANCE, STRIP_COUNT, STRIP_WIDTH, map_strips,
};
use crate::simd::{MAX_LANES, Simd, interleave_bytes, prefetch, unroll};

/// The scales of a strip are transposed this many at a time.
const SCALE_CHUNK: usize = 16;
/// In bytes, along each strip's scales.
const SCALE_PREFETCH_DISTANCE: usize = 256;

impl Weight<'_> {
    /// For one column of each strip: the nibbles as bytes, `[vector][strip][low or high]`.
    #[inline(always)]
    fn get_value_stride<S: Simd>(&self) -> usize {
        STRIP_COUNT * 2 * S::LANES * self.get_vector_count::<S>()
    }

    /// The length of each field of [`TileBuffers`], for strips of at most `width` columns.
    #[inline(always)]
    fn get_buffer_lengths<S: Simd>(&self, width: usize) -> [usize; 3] {
        [
            self.block_count.next_multiple_of(SCALE_CHUNK),
            self.get_vector_count::<S>() * S::LANES,
            STRIP_COUNT * (width * self.block_count * BLOCK_WORDS + MAX_LANES),
        ]
    }

    /// Of the working memory of [`WeightTile::multiply_rows`], for strips of at most `width` columns.
    pub fn get_dot_scratch_length<S: Simd>(&self, width: usize) -> usize {
        self.get_buffer_lengths::<S>(width).iter().sum()
    }

    /// Of the unpacked scales, `[column][block][strip]`, and values, `[column][value stride]`.
    #[inline(always)]
    fn get_unpacked_lengths<S: Simd>(&self) -> [usize; 2] {
        [STRIP_COUNT * self.block_count, self.get_value_stride::<S>()].map(|own| STRIP_WIDTH * own)
    }

    /// Of the working memory of all methods of a [`WeightTile`], whose end holds the unpacked tile.
    pub fn get_scratch_length<S: Simd>(&self) -> usize {
        let unpacked_length: usize = self.get_unpacked_lengths::<S>().iter().sum();
        self.get_dot_scratch_length::<S>(STRIP_WIDTH) + unpacked_length
    }
}

#[cold]
fn pad_slice(source: &[i8], start: usize) -> [i8; SCALE_CHUNK] {
    std::array::from_fn(|index| source.get(start + index).copied().unwrap_or(0))
}

/// The columns of a weight that one task multiplies by. Each strip is read as if it were as wide as
/// the widest, and each column in whole vectors. What follows a column meets a scale of zero.
pub(in crate::linear) struct WeightTile<'a> {
    weight: &'a Weight<'a>,
    /// From each strip's start on.
    strips: [&'a [u8]; STRIP_COUNT],
    strip_scales: [&'a [i8]; STRIP_COUNT],
    /// The length of the shortest of `strip_scales`.
    min_scale_count: usize,
    pub(super) width: usize,
}

struct TileBuffers<'a> {
    /// `[block][strip]`: the scales of one column, as bytes.
    scale_bytes: &'a mut [f32],
    /// `[block][strip]`: the partial sums of one row and column, in whole vectors.
    block_sums: &'a mut [f32],
    /// Copies of the strips at the weight's end.
    padded_strips: &'a mut [f32],
}

impl<'a> WeightTile<'a> {
    #[inline(always)]
    pub fn new(weight: &'a Weight<'a>, columns: [Range<usize>; STRIP_COUNT]) -> Self {
        let (mut strips, mut strip_scales) =
            ([weight.values; STRIP_COUNT], [weight.block_scales; STRIP_COUNT]);
        let mut width = 0;
        for (index, columns) in columns.into_iter().enumerate() {
            strips[index] = &weight.values[columns.start * weight.get_column_size()..];
            let first_scale = (columns.start * weight.block_count) >> weight.scale_shift;
            strip_scales[index] = &weight.block_scales[first_scale..];
            width = width.max(columns.len());
        }
        let min_scale_count =
            strip_scales.iter().fold(usize::MAX, |count, own| count.min(own.len()));
        Self { weight, strips, strip_scales, min_scale_count, width }
    }

    /// Requests the bytes that the microkernels' own prefetches skip, for a thread's first tile.
    pub fn prefetch_start(&self) {
        for offset in (0..PREFETCH_DISTANCE).step_by(64) {
            for strip in 0..STRIP_COUNT {
                if offset <= SCALE_PREFETCH_DISTANCE {
                    prefetch(self.strip_scales[strip].as_ptr().wrapping_add(offset));
                }
                prefetch(self.strips[strip].as_ptr().wrapping_add(offset));
            }
        }
    }

    #[inline(always)]
    fn split_scratch<'b, S: Simd>(&self, mut scratch: &'b mut [f32]) -> TileBuffers<'b> {
        let [scale_bytes, block_sums, padded_strips] =
            self.weight.get_buffer_lengths::<S>(self.width).map(|length| {
                scratch.split_off_mut(..length).expect("the memory was sized for these lengths")
            });
        TileBuffers { scale_bytes, block_sums, padded_strips }
    }

    /// The rest of `scratch`, and the unpacked scales and values.
    #[inline(always)]
    fn split_unpacked<'b, S: Simd>(&self, scratch: &'b mut [f32]) -> [&'b mut [f32]; 3] {
        let [scale_count, value_count] = self.weight.get_unpacked_lengths::<S>();
        let (rest, values) = scratch.split_at_mut(scratch.len() - value_count);
        let (rest, scales) = rest.split_at_mut(rest.len() - scale_count);
        [rest, scales, values]
    }

    /// Pointers to the strips, in which each of `width` columns has whole readable vectors.
    #[inline(always)]
    fn locate_strips<S: Simd>(&self, padded_strips: &mut [f32]) -> [*const u8; STRIP_COUNT] {
        let size = (self.width - 1) * self.weight.get_column_size()
            + self.weight.get_vector_count::<S>() * 4 * S::LANES;
        let copies = cast_slice_mut::<_, u8>(padded_strips).chunks_exact_mut(size);
        let mut pointers = [std::ptr::null(); STRIP_COUNT];
        assert!(copies.len() >= STRIP_COUNT);
        for ((pointer, strip), copy) in pointers.iter_mut().zip(self.strips).zip(copies) {
            *pointer = strip.as_ptr();
            if strip.len() < size {
                copy[..strip.len()].copy_from_slice(strip);
                *pointer = copy.as_ptr();
            }
        }
        pointers
    }

    /// Fills [`TileBuffers::scale_bytes`] for `column`, and prefetches later scales.
    #[inline(always)]
    pub(super) fn transpose_scales(&self, column: usize, target: &mut [f32]) {
        let (block_count, shift) = (self.weight.block_count, self.weight.scale_shift);
        let chunks = cast_slice_mut::<_, i8>(target).as_chunks_mut().0;
        let (count, strips) = (block_count >> shift, &self.strip_scales);
        for (index, chunk) in chunks[..count.div_ceil(SCALE_CHUNK)].iter_mut().enumerate() {
            let start = column * count + index * SCALE_CHUNK;
            if index % 4 == 0 {
                for strip in strips {
                    prefetch(strip.as_ptr().wrapping_add(start + SCALE_PREFETCH_DISTANCE));
                }
            }
            *chunk = interleave_bytes(match start + SCALE_CHUNK <= self.min_scale_count {
                // SAFETY: each strip has at least `min_scale_count` scales.
                true => map_strips!(|strip| unsafe {
                    strips[strip].as_ptr().add(start).cast::<[i8; SCALE_CHUNK]>().read()
                }),
                false => map_strips!(|strip| pad_slice(strips[strip], start)),
            });
        }
        if shift > 0 {
            (0..block_count).rev().for_each(|block| target[block] = target[block >> shift]);
        }
    }

    /// For a few rows: dot products along the depth. Writes `sums[row][strip][strip_stride]`.
    #[inline(never)]
    pub fn multiply_rows<S: Simd>(
        &self,
        simd: S,
        rows: &[f32],
        scratch: &mut [f32],
        sums: &mut [f32],
        strip_stride: usize,
    ) {
        let TileBuffers { scale_bytes, block_sums, padded_strips } =
            self.split_scratch::<S>(scratch);
        let strips = self.locate_strips::<S>(padded_strips);
        simd.vectorize(
            #[inline(always)]
            || {
                let rows = rows.chunks_exact(self.weight.get_row_stride::<S>());
                for (row, sums) in rows.zip(sums.chunks_mut(STRIP_COUNT * strip_stride)) {
                    let pass = DotPass { simd, row, strips, block_count: self.weight.block_count };
                    // SAFETY: the pointers are those of `locate_strips`.
                    unsafe { pass.run(self, [scale_bytes, block_sums], sums, strip_stride) };
                }
            },
        );
    }

    /// Prepares the tile for [`Self::multiply_interleaved`].
    #[inline(never)]
    pub fn unpack<S: Simd>(&self, simd: S, scratch: &mut [f32]) {
        let [scratch, scales, values] = self.split_unpacked::<S>(scratch);
        let TileBuffers { scale_bytes, padded_strips, .. } = self.split_scratch::<S>(scratch);
        let (strips, column_size) =
            (self.locate_strips::<S>(padded_strips), self.weight.get_column_size());
        simd.vectorize(
            #[inline(always)]
            || {
                let columns = (values.chunks_exact_mut(self.weight.get_value_stride::<S>()))
                    .zip(scales.chunks_exact_mut(STRIP_COUNT * self.weight.block_count));
                for (column, (targets, scales)) in columns.take(self.width).enumerate() {
                    self.transpose_scales(column, scale_bytes);
                    let targets = targets.chunks_exact_mut(STRIP_COUNT * 2 * S::LANES);
                    for (index, target) in targets.enumerate() {
                        let offset = column * column_size + index * 4 * S::LANES;
                        unroll!(strip in [0, 1, 2, 3] {
                            let source = strips[strip].wrapping_add(offset);
                            prefetch(source.wrapping_add(PREFETCH_DISTANCE));
                            // SAFETY: `locate_strips` guarantees this vector.
                            let packed = unsafe { simd.load_unchecked(source.cast()) };
                            let [low, high] = split_nibbles(simd, packed);
                            simd.store(&mut target[2 * strip * S::LANES..], low);
                            simd.store(&mut target[(2 * strip + 1) * S::LANES..], high);
                        });
                    }
                    let pairs = scales.iter_mut().zip(cast_slice::<_, i8>(scale_bytes));
                    pairs.for_each(|(scale, &byte)| *scale = byte.into());
                }
            },
        );
    }

    /// For one or two groups of `LANES` rows, each stored as `[row stride][LANES]` with a row in each
    /// lane: four weights at a time are broadcast. Writes `sums[strip][column][row]`.
    #[inline(never)]
    pub fn multiply_interleaved<S: Simd>(
        &self,
        simd: S,
        panel: &[f32],
        scratch: &mut [f32],
        sums: &mut [f32],
    ) {
        let (weight, [_, scales, values]) = (self.weight, self.split_unpacked::<S>(scratch));
        simd.vectorize(
            #[inline(always)]
            || {
                for column in 0..self.width {
                    let columns = [
                        &scales[column * weight.block_count * STRIP_COUNT..],
                        &values[column * weight.get_value_stride::<S>()..],
                    ];
                    let sums = &mut sums[column * PANEL_VECTORS * S::LANES..];
                    match panel.split_at(weight.get_row_stride::<S>() * S::LANES) {
                        (rows, []) => compute_broadcast_group(simd, weight, [rows], columns, sums),
                        (a, b) => compute_broadcast_group(simd, weight, [a, b], columns, sums),
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn compute_broadcast_group<S: Simd, const VECTORS: usize>(
    simd: S,
    weight: &Weight,
    row_groups: [&[f32]; VECTORS],
    [scales, values]: [&[f32]; 2],
    sums: &mut [f32],
) {
    assert!(row_groups.iter().all(|group| group.len() >= weight.get_row_stride::<S>() * S::LANES));
    assert!(values.len() >= weight.get_value_stride::<S>());
    let mut totals = [[simd.zero(); VECTORS]; STRIP_COUNT];
    let scales = &scales.as_chunks::<STRIP_COUNT>().0[..weight.block_count];
    for (block, scales) in scales.iter().enumerate() {
        // SAFETY: each offset is within the row stride or the value stride, as asserted.
        unsafe {
            let start = get_word_offset::<S>(block, ROW_VECTORS) * S::LANES;
            let rows = row_groups.map(|rows| rows.as_ptr().add(start));
            let words = values.as_ptr().add(get_word_offset::<S>(block, 2 * STRIP_COUNT));
            let mut partials = [[simd.zero(); VECTORS]; STRIP_COUNT];
            for group in 0..VECTORS {
                let zero_sums = simd.load_unchecked(rows[group].add((2 * S::LANES + 1) * S::LANES));
                for strip in 0..STRIP_COUNT {
                    partials[strip][group] = simd.sub_partial(simd.zero(), zero_sums);
                }
            }
            unroll!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
                let offset = step / BLOCK_WORDS * S::LANES + step % BLOCK_WORDS;
                let mut activations = [simd.zero(); VECTORS];
                for group in 0..VECTORS {
                    activations[group] = simd.load_unchecked(rows[group].add(offset * S::LANES));
                }
                for strip in 0..STRIP_COUNT {
                    let nibbles = simd.splat(*words.add(strip * 2 * S::LANES + offset));
                    for group in 0..VECTORS {
                        let partial = &mut partials[strip][group];
                        *partial = simd.dot_partial(*partial, nibbles, activations[group]);
                    }
                }
            });
            for strip in 0..STRIP_COUNT {
                for group in 0..VECTORS {
                    let row_scales = simd.load_unchecked(rows[group].add(2 * S::LANES * S::LANES));
                    let factors = simd.mul(simd.splat(scales[strip]), row_scales);
                    let sums = simd.convert_partial(partials[strip][group]);
                    totals[strip][group] = simd.mul_add(sums, factors, totals[strip][group]);
                }
            }
        }
    }
    for strip in 0..STRIP_COUNT {
        for group in 0..VECTORS {
            let start = (strip * STRIP_WIDTH * PANEL_VECTORS + group) * S::LANES;
            simd.store(&mut sums[start..][..S::LANES], totals[strip][group]);
        }
    }
}

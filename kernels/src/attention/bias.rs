//! The additive bias, which may be given as a mask, and may broadcast along any axis.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering};

use super::panel::TILE_LENGTH;
use super::{AttentionAttributes, AttentionInputs, Row};
use crate::error::{Result, bail, ensure};

/// A key with a lower bias has a probability of exactly zero beside any score above [`VISIBLE_SCORE`].
const MASKED_BIAS: f32 = -1e30;
pub(super) const VISIBLE_SCORE: f32 = -1e20;

#[derive(Clone, Copy, Debug)]
enum Terms<'a> {
    Floats(&'a [f32]),
    /// The term is 0 for a flag that is not 0, and otherwise `fill`.
    Flags {
        flags: &'a [u8],
        fill: f32,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Bias<'a> {
    terms: Terms<'a>,
    /// For batch, head, query and key; 0 on an axis that broadcasts.
    strides: [usize; 4],
}

/// What the bias holds for a tile of rows and keys.
#[derive(Clone, Copy)]
pub(super) struct TileBias {
    /// The keys from here on are below [`MASKED_BIAS`] in all rows. Even, or the tile's length.
    pub visible_length: usize,
    /// Whether the keys before those have a bias of zero.
    pub is_zero: bool,
}

impl<'a> Bias<'a> {
    /// `None` if `inputs` has neither a bias nor a mask.
    pub fn new(
        inputs: &AttentionInputs<'a>,
        attributes: &AttentionAttributes,
        score_dims: [usize; 4],
    ) -> Result<Option<Self>> {
        let (name, dims, terms): (_, [usize; 4], _) = match (inputs.bias, inputs.mask) {
            (None, None) => return Ok(None),
            (Some(bias), None) => ("bias", bias.get_dims("bias")?, Terms::Floats(bias.data)),
            (None, Some(mask)) => {
                let terms = Terms::Flags { flags: mask.data, fill: attributes.mask_fill };
                ("mask", mask.get_dims("mask")?, terms)
            }
            (Some(_), Some(_)) => bail!("bias and mask must not both be present"),
        };
        let is_valid = |axis: usize| {
            [1, score_dims[axis]].contains(&dims[axis])
                || attributes.slices_bias && axis == 3 && dims[3] > score_dims[3]
        };
        ensure!(
            (0..4).all(is_valid),
            "{name} has shape {dims:?}, which does not broadcast to {score_dims:?}"
        );
        let get_stride = |axis| if dims[axis] == 1 { 0 } else { dims[axis + 1..].iter().product() };
        Ok(Some(Self { terms, strides: std::array::from_fn(get_stride) }))
    }

    /// Whether all rows of a key head with `group_size` query heads have the same bias.
    pub fn is_shared_by_rows(&self, group_size: usize) -> bool {
        self.strides[2] == 0 && (self.strides[1] == 0 || group_size == 1)
    }

    /// Calls `apply` on each of the first elements of `target`, with the bias of one of `keys`.
    #[inline(always)]
    fn apply_row(
        &self,
        row: Row,
        keys: Range<usize>,
        target: &mut [f32],
        apply: impl Fn(&mut f32, f32),
    ) {
        let [batch_stride, head_stride, query_stride, key_stride] = self.strides;
        let start = row.head.batch * batch_stride
            + row.head.index * head_stride
            + row.query_index * query_stride;
        let (targets, range) =
            (target[..keys.len()].iter_mut(), start + keys.start..start + keys.end);
        let select_term = |flag: u8, fill: f32| if flag == 0 { fill } else { 0.0 };
        match self.terms {
            Terms::Floats(terms) if key_stride == 0 => {
                targets.for_each(|own| apply(own, terms[start]))
            }
            Terms::Floats(terms) => {
                targets.zip(&terms[range]).for_each(|(own, &term)| apply(own, term))
            }
            Terms::Flags { flags, fill } if key_stride == 0 => {
                targets.for_each(|own| apply(own, select_term(flags[start], fill)));
            }
            Terms::Flags { flags, fill } => {
                targets
                    .zip(&flags[range])
                    .for_each(|(own, &flag)| apply(own, select_term(flag, fill)));
            }
        }
    }

    /// Writes the bias of `keys` to the start of `target`.
    #[inline(always)]
    pub fn copy_row(&self, row: Row, keys: Range<usize>, target: &mut [f32]) {
        self.apply_row(row, keys, target, |element, term| *element = term);
    }

    /// Adds the bias of `keys` to the start of `scores`.
    #[inline(always)]
    pub fn add_row(&self, row: Row, keys: Range<usize>, scores: &mut [f32]) {
        self.apply_row(row, keys, scores, |score, term| *score += term);
    }

    /// Whether the bias of `row` is −∞ for all of `key_count` keys.
    pub fn masks_row(&self, row: Row, key_count: usize) -> bool {
        (0..key_count).step_by(TILE_LENGTH).all(|start| {
            let mut terms = [f32::NEG_INFINITY; TILE_LENGTH];
            self.copy_row(row, start..key_count.min(start + TILE_LENGTH), &mut terms);
            terms == [f32::NEG_INFINITY; TILE_LENGTH]
        })
    }

    /// For at most [`TILE_LENGTH`] keys.
    #[inline(always)]
    pub fn classify_tile(&self, rows: &[Row], keys: Range<usize>) -> TileBias {
        let (mut is_masked, mut bits, mut terms) =
            ([1u32; TILE_LENGTH], [0u32; TILE_LENGTH], [f32::MIN; TILE_LENGTH]);
        for &row in rows {
            self.copy_row(row, keys.clone(), &mut terms);
            for index in 0..TILE_LENGTH {
                is_masked[index] &= u32::from(terms[index] < MASKED_BIAS);
                // Without the sign, since a mask may be made by multiplying zero by a negative number.
                bits[index] |= terms[index].to_bits() << 1;
            }
        }
        let visible_length =
            is_masked.iter().rposition(|&flag| flag == 0).map_or(0, |index| index + 1);
        let visible_length = visible_length.next_multiple_of(2).min(keys.len());
        TileBias {
            visible_length,
            is_zero: bits[..visible_length].iter().fold(0, |all, bits| all | bits) == 0,
        }
    }

    /// An entry for each tile of each panel of each sequence, if the heads have the same bias and
    /// scanning it is worth sharing.
    pub fn create_cache(&self, batch_size: usize, tiles_per_head: usize) -> Option<TileCache> {
        let [batch_stride, 0, (1..), (1..)] = self.strides else { return None };
        let entry_count = tiles_per_head * if batch_stride == 0 { 1 } else { batch_size };
        let entries = (0..entry_count).map(|_| AtomicU8::new(TileCache::UNKNOWN)).collect();
        Some(TileCache {
            entries,
            batch_stride: if batch_stride == 0 { 0 } else { tiles_per_head },
        })
    }
}

/// Results of [`Bias::classify_tile`], which the first head to need one computes for the others.
pub(super) struct TileCache {
    entries: Vec<AtomicU8>,
    batch_stride: usize,
}

impl TileCache {
    const UNKNOWN: u8 = u8::MAX;

    #[inline(always)]
    pub fn get_or_classify(
        &self,
        batch: usize,
        index: usize,
        classify: impl FnOnce() -> TileBias,
    ) -> TileBias {
        let entry = &self.entries[batch * self.batch_stride + index];
        match entry.load(Ordering::Relaxed) {
            Self::UNKNOWN => {
                let tile = classify();
                entry.store(
                    (tile.visible_length as u8) << 1 | u8::from(tile.is_zero),
                    Ordering::Relaxed,
                );
                tile
            }
            encoded => {
                TileBias { visible_length: usize::from(encoded >> 1), is_zero: encoded & 1 == 1 }
            }
        }
    }
}

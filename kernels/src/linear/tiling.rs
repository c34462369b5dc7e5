//! Assigns a weight's columns to tiles.

use std::ops::Range;

/// A tile is several strips of consecutive columns, which lie far apart in the weight. A microkernel
/// takes one column of each. A core reads four long streams from memory much faster than one.
pub(super) const STRIP_COUNT: usize = 4;
/// The most columns in a strip: a cache line of results.
pub(super) const STRIP_WIDTH: usize = 16;
/// The distance between the rows of a tile's sums, which have the strips side by side.
pub(super) const TILE_WIDTH: usize = STRIP_COUNT * STRIP_WIDTH;
/// The most interleaved rows that a microkernel takes, in vectors.
pub(super) const PANEL_VECTORS: usize = 2;
/// In bytes, along each stream.
pub(super) const PREFETCH_DISTANCE: usize = 1024;

/// An array with an entry for each strip. Unlike `array::map`, it is always inlined.
macro_rules! map_strips {
    (|$index:ident| $entry:expr) => {
        map_strips!(@ $index $entry, 0 1 2 3)
    };
    (@ $index:ident $entry:expr, $($value:literal)*) => {
        [$({
            let $index: usize = $value;
            $entry
        }),*]
    };
}

pub(super) use map_strips;

/// Consecutive columns of one output.
#[derive(Clone)]
pub(super) struct Strip {
    pub output_index: usize,
    /// The first column, relative to that output.
    pub output_column: usize,
    /// Relative to the weight.
    pub columns: Range<usize>,
    /// False for a repetition that fills a tile, and whose results belong to another.
    pub is_owned: bool,
}

/// Tile t has strip t of each quarter of the columns, so consecutive tiles continue four streams.
pub(super) struct Tiling<'a> {
    output_widths: &'a [usize],
    strip_count: usize,
    pub tile_count: usize,
}

impl<'a> Tiling<'a> {
    /// There is at least one width, and all are positive.
    pub fn new(output_widths: &'a [usize]) -> Self {
        let strip_count: usize =
            output_widths.iter().map(|width| width.div_ceil(STRIP_WIDTH)).sum();
        Self { output_widths, strip_count, tile_count: strip_count.div_ceil(STRIP_COUNT) }
    }

    /// Each column is in one owned strip of one tile.
    #[inline(always)]
    pub fn locate_strips(&self, tile_index: usize) -> [Strip; STRIP_COUNT] {
        map_strips!(|quarter| self.locate_strip(quarter * self.tile_count + tile_index))
    }

    #[inline(always)]
    fn locate_strip(&self, index: usize) -> Strip {
        let is_owned = index < self.strip_count;
        let (mut index, mut output_start) = (index.min(self.strip_count - 1), 0);
        for (output_index, &width) in self.output_widths.iter().enumerate() {
            let output_column = index * STRIP_WIDTH;
            if output_column < width {
                let end = width.min(output_column + STRIP_WIDTH);
                let columns = output_start + output_column..output_start + end;
                return Strip { output_index, output_column, columns, is_owned };
            }
            index -= width.div_ceil(STRIP_WIDTH);
            output_start += width;
        }
        unreachable!("the index is below the strip count")
    }
}

/// `offset` is added to the strips' columns.
#[inline(always)]
pub(super) fn get_columns(
    strips: &[Strip; STRIP_COUNT],
    offset: usize,
) -> [Range<usize>; STRIP_COUNT] {
    map_strips!(|index| strips[index].columns.start + offset..strips[index].columns.end + offset)
}

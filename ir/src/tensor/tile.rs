//! Rectangular parts of a matrix, the unit of parallel work on weights.

use std::ops::Range;

/// A range of rows and a range of columns.
#[derive(Clone)]
pub struct Tile {
    /// The row indices.
    pub rows: Range<usize>,
    /// The column indices.
    pub columns: Range<usize>,
}

impl Tile {
    /// An entire matrix of `row_count` × `column_count`.
    pub fn new(row_count: usize, column_count: usize) -> Self {
        Self { rows: 0..row_count, columns: 0..column_count }
    }

    /// Splits into tiles of at most `height` × `width`, in column-major order.
    pub fn split(&self, height: usize, width: usize) -> impl Iterator<Item = Tile> + use<> {
        let rows = split_range(self.rows.clone(), height);
        itertools::iproduct!(split_range(self.columns.clone(), width), rows)
            .map(|(columns, rows)| Tile { rows, columns })
    }
}

/// Splits `range` into consecutive ranges of at most `size`.
pub fn split_range(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

//! Traverses a matrix in storage order: tiles for threads, and within each tile, blocks that fit in
//! the L1 cache.

use std::ops::Range;

use onnxforge_ir::Matrix;
pub(super) use onnxforge_ir::tensor::Tile;
use onnxforge_ir::tensor::split_range;

/// The number of columns in a block.
pub(super) const BLOCK_WIDTH: usize = 128;
/// The number of rows in a block, a multiple of every Hadamard block size.
pub(super) const BLOCK_HEIGHT: usize = 64;
const ELEMENTS_PER_TILE: usize = 1 << 20;

/// Aligned, so that no vector straddles two cache lines.
#[repr(align(64))]
pub(super) struct Block(pub [[f32; BLOCK_WIDTH]; BLOCK_HEIGHT]);

/// `rows` may exceed the row count of `matrix`; the additional rows are zero. A tile has rows that
/// are long enough to write individually, and holds at most a few megabytes.
pub(super) fn split_into_tiles(matrix: &Matrix, rows: usize) -> Vec<Tile> {
    let columns = matrix.columns();
    let (width, element_count) = match matrix.is_stored_by_column() {
        true => (4096, 8 * ELEMENTS_PER_TILE),
        false => (1 << 16, ELEMENTS_PER_TILE),
    };
    Tile::new(rows, columns)
        .split(get_tile_height(element_count, width.min(columns)), width)
        .collect()
}

/// Tiles with all `rows`, each of which is contiguous in a transposed output.
pub(super) fn split_into_column_strips(matrix: &Matrix, rows: usize) -> Vec<Tile> {
    let width = (4 * ELEMENTS_PER_TILE).div_ceil(rows).next_multiple_of(BLOCK_WIDTH);
    Tile::new(rows, matrix.columns()).split(rows, width).collect()
}

fn get_tile_height(element_count: usize, width: usize) -> usize {
    (element_count / width).next_multiple_of(BLOCK_HEIGHT)
}

/// Reads each block of `tile` in storage order, padded with zeros beyond `matrix`, and releases the
/// mapped pages as it proceeds.
pub(super) fn for_each_block(
    matrix: &Matrix,
    tile: &Tile,
    mut visit: impl FnMut(&Tile, &mut Block),
) {
    let mut lines = Block([[0.0; BLOCK_WIDTH]; BLOCK_HEIGHT]);
    let clamp = |rows: &Range<usize>| rows.start.min(matrix.rows())..rows.end.min(matrix.rows());
    let mut read = |block_range: Tile| {
        if clamp(&block_range.rows).len() < BLOCK_HEIGHT || block_range.columns.len() < BLOCK_WIDTH
        {
            lines.0.as_flattened_mut().fill(0.0);
        }
        matrix.read(
            clamp(&block_range.rows),
            block_range.columns.clone(),
            lines.0.as_flattened_mut(),
            BLOCK_WIDTH,
        );
        visit(&block_range, &mut lines);
    };
    // Splitting a band of one block's height gives row-major order.
    let (band_height, release_height) = match matrix.is_stored_by_column() {
        true => (tile.rows.len().max(1), tile.rows.len().max(1)),
        false => (BLOCK_HEIGHT, get_tile_height(ELEMENTS_PER_TILE, tile.columns.len())),
    };
    for released in split_range(tile.rows.clone(), release_height) {
        for rows in split_range(released.clone(), band_height) {
            let band = Tile { rows, columns: tile.columns.clone() };
            band.split(BLOCK_HEIGHT, BLOCK_WIDTH).for_each(&mut read);
        }
        matrix.release(clamp(&released), tile.columns.clone());
    }
}

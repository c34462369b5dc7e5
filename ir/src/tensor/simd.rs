//! Processor-specific primitives for loops over weights.

/// Runs `kernel`, which must be inlined, with the widest vectors that the processor has. Without the
/// `FnOnce` bound, a closure is called through a shim that lacks those instructions.
#[inline(always)]
pub fn dispatch_simd<T>(kernel: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(kernel)
}

/// Requests what follows `line`, which the next block reads. The short lines of a block are too many
/// streams for the hardware prefetcher.
#[inline]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused))]
pub(super) fn prefetch_continuation(line: &[u8]) {
    const CACHE_LINE_SIZE: usize = 64;
    const MAX_SIZE: usize = 512;
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = pulp::x86::V2::try_new() {
        for offset in (0..line.len().min(MAX_SIZE)).step_by(CACHE_LINE_SIZE) {
            let address = line.as_ptr_range().end.wrapping_add(offset).cast();
            simd.sse._mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address);
        }
    }
}

/// Transposes a `rows` × `columns` matrix from `from` into `to`, in blocks that fit in vector
/// registers.
pub fn transpose<T: Copy + Default>(
    from: &[T],
    from_stride: usize,
    to: &mut [T],
    to_stride: usize,
    (rows, columns): (usize, usize),
) {
    const BLOCK_SIZE: usize = 16;
    let (block_rows, block_columns) =
        (rows / BLOCK_SIZE * BLOCK_SIZE, columns / BLOCK_SIZE * BLOCK_SIZE);
    dispatch_simd(
        #[inline(always)]
        || {
            for left in (0..block_columns).step_by(BLOCK_SIZE) {
                for top in (0..block_rows).step_by(BLOCK_SIZE) {
                    let mut block = [[T::default(); BLOCK_SIZE]; BLOCK_SIZE];
                    for (row, line) in block.iter_mut().enumerate() {
                        line.copy_from_slice(
                            &from[(top + row) * from_stride + left..][..BLOCK_SIZE],
                        );
                    }
                    // Interleaving the halves rotates the bits of each index by one, and vectorizes.
                    for _ in 0..BLOCK_SIZE.ilog2() {
                        let previous = block;
                        let (low, high) = previous.as_flattened().split_at(BLOCK_SIZE.pow(2) / 2);
                        let pairs = block.as_flattened_mut().as_chunks_mut::<2>().0;
                        for ((pair, &low), &high) in pairs.iter_mut().zip(low).zip(high) {
                            *pair = [low, high];
                        }
                    }
                    for (column, line) in block.iter().enumerate() {
                        to[(left + column) * to_stride + top..][..BLOCK_SIZE].copy_from_slice(line);
                    }
                }
            }
        },
    );
    for row in 0..rows {
        for column in if row < block_rows { block_columns } else { 0 }..columns {
            to[column * to_stride + row] = from[row * from_stride + column];
        }
    }
}

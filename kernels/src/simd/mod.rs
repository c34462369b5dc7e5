//! The vector operations that the kernels are written in, once for all instruction sets.
//!
//! A value of a type that implements [`Simd`] proves that the CPU supports it. Code that calls its
//! methods must be inlined into [`Simd::vectorize`], or it is correct but slow.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(test)]
mod emulated;
pub(crate) mod math;
mod unrolled;

#[cfg(test)]
pub(crate) use emulated::Emulated;
pub(crate) use unrolled::Unrolled;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

/// The most lanes in a register.
pub(crate) const MAX_LANES: usize = 16;

/// Operations that treat each lane on its own.
pub(crate) trait Lanewise: Copy + Send + Sync {
    /// 32-bit lanes in a vector.
    const LANES: usize;
    /// Holds floats, or integers by their bits.
    type Vector: Copy;

    /// The first `LANES` elements, or all of a shorter slice followed by zeros.
    fn load(self, source: &[f32]) -> Self::Vector;
    /// Stores as many lanes as fit.
    fn store(self, target: &mut [f32], vector: Self::Vector);
    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sqrt(self, vector: Self::Vector) -> Self::Vector;
    /// `b` if either is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `b` if either is NaN.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// All bits set where `a < b`, and none elsewhere.
    fn compare_less(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a` where `mask` has all bits set, and `b` where it has none.
    fn select(self, mask: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn shift_left(self, vector: Self::Vector, bit_count: i32) -> Self::Vector;
    /// Rounds ties to even. NaN and overflow give `i32::MIN`.
    fn round_to_int(self, vector: Self::Vector) -> Self::Vector;
    fn convert_to_float(self, vector: Self::Vector) -> Self::Vector;

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Self::Vector {
        self.splat(f32::from_bits(value.cast_unsigned()))
    }

    #[inline(always)]
    fn abs(self, vector: Self::Vector) -> Self::Vector {
        self.and(vector, self.splat_int(i32::MAX))
    }
}

/// An instruction set, whose vectors are registers of 8 or 16 lanes.
pub(crate) trait Simd: Lanewise {
    /// Whether a lane's partial sum is two i16, which wrap around.
    const HAS_I16_PARTIALS: bool = false;

    /// Calls `body` in a function that is compiled for this instruction set.
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R;

    /// # Safety
    ///
    /// `4 * LANES` bytes at `source` must be readable. They need no alignment.
    unsafe fn load_unchecked(self, source: *const f32) -> Self::Vector;
    /// Loads each group of four lanes from the pointer with its index.
    ///
    /// # Safety
    ///
    /// 16 bytes at each of the first `LANES / 4` pointers must be readable. They need no alignment.
    #[inline(always)]
    unsafe fn load_quads(self, sources: [*const f32; MAX_LANES / 4]) -> Self::Vector {
        let mut quads = [[0.0; 4]; MAX_LANES / 4];
        for index in 0..Self::LANES / 4 {
            // SAFETY: the caller guarantees these bytes.
            quads[index] = unsafe { sources[index].cast::<[f32; 4]>().read_unaligned() };
        }
        self.load(quads.as_flattened())
    }
    /// Stores past the caches, which saves reading the target first.
    ///
    /// # Safety
    ///
    /// `4 * LANES` bytes at `target` must be writable, and aligned to that size. This thread must call
    /// [`fence_streaming_stores`] before anything else accesses them.
    unsafe fn store_streaming(self, target: *mut f32, vector: Self::Vector);
    /// Stores `LANES` integers in `0..=255` as bytes.
    fn store_bytes(self, target: &mut [u8], vector: Self::Vector);
    /// Sign-extends the first `LANES` bytes. Panics if there are fewer.
    fn load_signed_bytes(self, source: &[i8]) -> Self::Vector;
    /// `[a0, a0, a2, a2, …]` and `[a1, a1, a3, a3, …]`.
    fn duplicate_lanes(self, vector: Self::Vector) -> [Self::Vector; 2];
    /// Transposes a block of `LANES` by `LANES` elements. Panics if a slice is too short.
    fn transpose(self, source: &[f32], source_stride: usize, target: &mut [f32], stride: usize);
    /// Exchanges lanes `i` and `i ^ distance`, for a power of two below `LANES`.
    fn swap_lanes(self, vector: Self::Vector, distance: usize) -> Self::Vector;
    /// `[a0, b0, a1, b1]` and `[a2, b2, a3, b3]`, in each group of four lanes.
    fn interleave(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];

    fn shift_right(self, vector: Self::Vector, bit_count: i32) -> Self::Vector;
    fn xor(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn add_int(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub_int(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max_int(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Adds four u8 × i8 products to each lane. Adjacent pairs of products must sum within i16.
    fn dot_bytes(self, sum: Self::Vector, u8s: Self::Vector, i8s: Self::Vector) -> Self::Vector;
    /// As [`Self::dot_bytes`], into a *partial sum*: each lane is an i32, or two i16 where that is
    /// faster. The products of bytes 0 and 1 must total within i16, and so must those of 2 and 3.
    fn dot_partial(self, sum: Self::Vector, u8s: Self::Vector, i8s: Self::Vector) -> Self::Vector;
    /// As [`Self::dot_partial`], from zero.
    #[inline(always)]
    fn multiply_partial(self, u8s: Self::Vector, i8s: Self::Vector) -> Self::Vector {
        self.dot_partial(self.zero(), u8s, i8s)
    }
    fn add_partial(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub_partial(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The value of each lane's partial sum, as a float.
    fn convert_partial(self, sum: Self::Vector) -> Self::Vector;
    /// Adds two i16 × i16 products to each lane.
    fn dot_words(self, sum: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// Transposes the 4 × 4 block that the vectors have in each group of four lanes.
    #[inline(always)]
    fn transpose_quads(self, [a, b, c, d]: [Self::Vector; 4]) -> [Self::Vector; 4] {
        let (even, odd) = (self.interleave(a, c), self.interleave(b, d));
        let (low, high) = (self.interleave(even[0], odd[0]), self.interleave(even[1], odd[1]));
        [low[0], low[1], high[0], high[1]]
    }

    /// Combines all lanes with an associative `operation`.
    #[inline(always)]
    fn reduce(
        self,
        mut vector: Self::Vector,
        operation: impl Fn(Self, Self::Vector, Self::Vector) -> Self::Vector,
    ) -> f32 {
        for stage in 0..Self::LANES.ilog2() {
            vector = operation(self, vector, self.swap_lanes(vector, 1 << stage));
        }
        self.extract_lanes::<1>(vector)[0]
    }

    /// Reduces each group of four lanes of each vector. Vector `i` gives lane `i` of each group.
    #[inline(always)]
    fn reduce_quads(
        self,
        [a, b, c, d]: [Self::Vector; 4],
        operation: impl Fn(Self, Self::Vector, Self::Vector) -> Self::Vector,
    ) -> Self::Vector {
        let (ac, bd) = (self.interleave(a, c), self.interleave(b, d));
        let all = self.interleave(operation(self, ac[0], ac[1]), operation(self, bd[0], bd[1]));
        operation(self, all[0], all[1])
    }

    /// Reduces four vectors into the first four lanes, in fewer steps than four reductions take.
    #[inline(always)]
    fn reduce_four(
        self,
        vectors: [Self::Vector; 4],
        operation: impl Fn(Self, Self::Vector, Self::Vector) -> Self::Vector + Copy,
    ) -> Self::Vector {
        let mut result = self.reduce_quads(vectors, operation);
        for stage in 2..Self::LANES.ilog2() {
            result = operation(self, result, self.swap_lanes(result, 1 << stage));
        }
        result
    }

    /// The first `COUNT` lanes.
    #[inline(always)]
    fn extract_lanes<const COUNT: usize>(self, vector: Self::Vector) -> [f32; COUNT] {
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes, vector);
        std::array::from_fn(|lane| lanes[lane])
    }
}

/// A loop that the compiler would find too large to unroll.
macro_rules! unroll {
    ($index:ident in [$($value:literal),*] $body:block) => {$({
        let $index: usize = $value;
        $body
    })*};
}

pub(crate) use unroll;

/// Asks for the cache line at `address`, which may be invalid.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
}

/// Asks for all cache lines of `value`.
#[inline(always)]
pub(crate) fn prefetch_value<T: ?Sized>(value: &T) {
    let start = std::ptr::from_ref(value).cast::<u8>();
    let offsets = (0..size_of_val(value) + start.addr() % 64).step_by(64);
    offsets.for_each(|offset| prefetch(start.wrapping_add(offset)));
}

/// Transposes four rows of 16 bytes into 16 rows of four.
#[inline(always)]
pub(crate) fn interleave_bytes(rows: [[i8; 16]; 4]) -> [i8; 64] {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::*;
            let [a, b, c, d]: [__m128i; 4] = bytemuck::cast(rows);
            // SAFETY: SSE2 is part of x86-64.
            bytemuck::cast(unsafe {
                let low = [_mm_unpacklo_epi8(a, b), _mm_unpacklo_epi8(c, d)];
                let high = [_mm_unpackhi_epi8(a, b), _mm_unpackhi_epi8(c, d)];
                [low, high].map(|[ab, cd]| [_mm_unpacklo_epi16(ab, cd), _mm_unpackhi_epi16(ab, cd)])
            })
        }
        _ => std::array::from_fn(|index| rows[index % 4][index / 4]),
    }
}

/// As [`prefetch`], for a line that this thread will write.
#[inline(always)]
pub(crate) fn prefetch_for_write<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: x86-64 processors that lack the instruction ignore it, and a prefetch never faults.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}

/// Completes this thread's [`Simd::store_streaming`] calls.
#[inline(always)]
pub(crate) fn fence_streaming_stores() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// Defines methods that are one expression of register-only intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! define_register_methods {
    ($($name:ident($($argument:ident $(: $type:ty)?),*) => $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(
            self,
            $($argument: define_register_methods!(@type $($type)?)),*
        ) -> Self::Vector {
            // SAFETY: `self` proves that the CPU has these instructions, which touch no memory.
            unsafe { $body }
        }
    )*};
    (@type) => { Self::Vector };
    (@type $type:ty) => { $type };
}

#[cfg(target_arch = "x86_64")]
use define_register_methods;

//! 16 lanes in scalar code: the reference for [`Simd`], and AVX-512's stand-in in tests.

use std::array::from_fn;

use bytemuck::cast;

use super::{Lanewise, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Emulated;

impl Emulated {
    pub fn detect() -> Option<Self> {
        Some(Self)
    }
}

/// Defines methods lane by lane, with the arguments' lanes reinterpreted as the given types.
macro_rules! define_lane_methods {
    ($($name:ident($($argument:ident: $type:ty),*) => $body:expr;)*) => {$(
        #[inline(never)]
        fn $name(self, $($argument: [f32; 16]),*) -> [f32; 16] {
            from_fn(|lane| {
                $(let $argument: $type = cast($argument[lane]);)*
                cast($body)
            })
        }
    )*};
}

impl Lanewise for Emulated {
    const LANES: usize = 16;
    type Vector = [f32; 16];

    #[inline(never)]
    fn load(self, source: &[f32]) -> [f32; 16] {
        from_fn(|lane| source.get(lane).copied().unwrap_or(0.0))
    }

    #[inline(never)]
    fn store(self, target: &mut [f32], vector: [f32; 16]) {
        target.iter_mut().zip(vector).for_each(|(target, value)| *target = value);
    }

    fn splat(self, value: f32) -> [f32; 16] {
        [value; 16]
    }

    fn shift_left(self, vector: [f32; 16], bit_count: i32) -> [f32; 16] {
        vector.map(|value| f32::from_bits(value.to_bits() << bit_count))
    }

    define_lane_methods! {
        add(a: f32, b: f32) => a + b;
        sub(a: f32, b: f32) => a - b;
        mul(a: f32, b: f32) => a * b;
        div(a: f32, b: f32) => a / b;
        sqrt(a: f32) => a.sqrt();
        max(a: f32, b: f32) => if a > b { a } else { b };
        min(a: f32, b: f32) => if a < b { a } else { b };
        mul_add(a: f32, b: f32, c: f32) => a.mul_add(b, c);
        and(a: i32, b: i32) => a & b;
        or(a: i32, b: i32) => a | b;
        round_to_int(a: f32) =>
            if a.abs() < i32::MAX as f32 { a.round_ties_even() as i32 } else { i32::MIN };
        convert_to_float(a: i32) => a as f32;
        compare_less(a: f32, b: f32) => -i32::from(a < b);
        select(mask: i32, a: i32, b: i32) => mask & a | !mask & b;
    }
}

impl Simd for Emulated {
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    unsafe fn load_unchecked(self, source: *const f32) -> [f32; 16] {
        // SAFETY: the caller guarantees 64 readable bytes.
        unsafe { source.cast::<[f32; 16]>().read_unaligned() }
    }

    unsafe fn store_streaming(self, target: *mut f32, vector: [f32; 16]) {
        // SAFETY: the caller guarantees the memory, its alignment and the fence.
        unsafe { target.cast::<[f32; 16]>().write(vector) }
    }

    fn store_bytes(self, target: &mut [u8], vector: [f32; 16]) {
        target[..16].copy_from_slice(&vector.map(|value| value.to_bits() as u8));
    }

    #[inline(never)]
    fn transpose(self, source: &[f32], source_stride: usize, target: &mut [f32], stride: usize) {
        for (row, column) in (0..256).map(|index| (index / 16, index % 16)) {
            target[column * stride + row] = source[row * source_stride + column];
        }
    }

    fn swap_lanes(self, vector: [f32; 16], distance: usize) -> [f32; 16] {
        from_fn(|lane| vector[lane ^ distance])
    }

    fn interleave(self, a: [f32; 16], b: [f32; 16]) -> [[f32; 16]; 2] {
        [0, 2].map(|start| from_fn(|lane| [a, b][lane % 2][lane / 4 * 4 + start + lane % 4 / 2]))
    }

    fn load_signed_bytes(self, source: &[i8]) -> [f32; 16] {
        from_fn(|lane| cast(i32::from(source[lane])))
    }

    fn duplicate_lanes(self, vector: [f32; 16]) -> [[f32; 16]; 2] {
        [0, 1].map(|parity| from_fn(|lane| vector[lane & !1 | parity]))
    }

    fn shift_right(self, vector: [f32; 16], bit_count: i32) -> [f32; 16] {
        vector.map(|value| f32::from_bits(value.to_bits() >> bit_count))
    }

    fn dot_partial(self, sum: [f32; 16], u8s: [f32; 16], i8s: [f32; 16]) -> [f32; 16] {
        self.dot_bytes(sum, u8s, i8s)
    }

    define_lane_methods! {
        add_partial(a: i32, b: i32) => a.wrapping_add(b);
        sub_partial(a: i32, b: i32) => a.wrapping_sub(b);
        convert_partial(sum: i32) => sum as f32;
        xor(a: i32, b: i32) => a ^ b;
        add_int(a: i32, b: i32) => a.wrapping_add(b);
        sub_int(a: i32, b: i32) => a.wrapping_sub(b);
        max_int(a: i32, b: i32) => a.max(b);
        dot_bytes(sum: i32, a: [u8; 4], b: [i8; 4]) =>
            (0..4).fold(sum, |sum, i| sum.wrapping_add(i32::from(a[i]) * i32::from(b[i])));
        dot_words(sum: i32, a: [i16; 2], b: [i16; 2]) =>
            (0..2).fold(sum, |sum, i| sum.wrapping_add(i32::from(a[i]) * i32::from(b[i])));
    }
}

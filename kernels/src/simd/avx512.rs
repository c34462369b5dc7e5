//! 512-bit vectors: AVX-512 with VNNI.

use std::arch::x86_64::*;

use super::{Lanewise, Simd, define_register_methods};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let is_supported = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vnni");
        is_supported.then_some(Self(()))
    }
}

#[inline(always)]
fn as_int(vector: __m512) -> __m512i {
    // SAFETY: both types are 64 bytes of plain data.
    unsafe { std::mem::transmute(vector) }
}

#[inline(always)]
fn as_float(vector: __m512i) -> __m512 {
    // SAFETY: both types are 64 bytes of plain data.
    unsafe { std::mem::transmute(vector) }
}

#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
fn call_with_avx512<R>(body: impl FnOnce() -> R) -> R {
    body()
}

impl Lanewise for Avx512 {
    const LANES: usize = 16;
    type Vector = __m512;

    #[inline(always)]
    fn load(self, source: &[f32]) -> __m512 {
        // SAFETY: either all 16 lanes are in bounds, or the mask selects those that are.
        unsafe {
            match source.len() {
                16.. => _mm512_loadu_ps(source.as_ptr()),
                length => _mm512_maskz_loadu_ps((1 << length) - 1, source.as_ptr()),
            }
        }
    }

    #[inline(always)]
    fn store(self, target: &mut [f32], vector: __m512) {
        // SAFETY: either all 16 lanes are in bounds, or the mask selects those that are.
        unsafe {
            match target.len() {
                16.. => _mm512_storeu_ps(target.as_mut_ptr(), vector),
                length => _mm512_mask_storeu_ps(target.as_mut_ptr(), (1 << length) - 1, vector),
            }
        }
    }

    define_register_methods! {
        splat(value: f32) => _mm512_set1_ps(value);
        add(a, b) => _mm512_add_ps(a, b);
        sub(a, b) => _mm512_sub_ps(a, b);
        mul(a, b) => _mm512_mul_ps(a, b);
        div(a, b) => _mm512_div_ps(a, b);
        sqrt(vector) => _mm512_sqrt_ps(vector);
        max(a, b) => _mm512_max_ps(a, b);
        min(a, b) => _mm512_min_ps(a, b);
        mul_add(a, b, c) => _mm512_fmadd_ps(a, b, c);
        compare_less(a, b) =>
            as_float(_mm512_maskz_set1_epi32(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), -1));
        select(mask, a, b) =>
            _mm512_mask_blend_ps(_mm512_test_epi32_mask(as_int(mask), as_int(mask)), b, a);
        and(a, b) => as_float(_mm512_and_si512(as_int(a), as_int(b)));
        or(a, b) => as_float(_mm512_or_si512(as_int(a), as_int(b)));
        shift_left(vector, bit_count: i32) =>
            as_float(_mm512_sll_epi32(as_int(vector), _mm_cvtsi32_si128(bit_count)));
        round_to_int(vector) => as_float(_mm512_cvtps_epi32(vector));
        convert_to_float(vector) => _mm512_cvtepi32_ps(as_int(vector));
    }
}

impl Simd for Avx512 {
    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` has found these features.
        unsafe { call_with_avx512(body) }
    }

    #[inline(always)]
    unsafe fn load_unchecked(self, source: *const f32) -> __m512 {
        // SAFETY: the caller guarantees 64 readable bytes.
        unsafe { _mm512_loadu_ps(source) }
    }

    #[inline(always)]
    unsafe fn store_streaming(self, target: *mut f32, vector: __m512) {
        // SAFETY: the caller guarantees the memory, its alignment and the fence.
        unsafe { _mm512_stream_ps(target, vector) }
    }

    #[inline(always)]
    fn store_bytes(self, target: &mut [u8], vector: __m512) {
        let target = target[..16].as_mut_ptr();
        // SAFETY: `self` proves AVX-512, and the store writes the 16 bytes of `target`.
        unsafe { _mm_storeu_si128(target.cast(), _mm512_cvtepi32_epi8(as_int(vector))) }
    }

    #[inline(always)]
    fn load_signed_bytes(self, source: &[i8]) -> __m512 {
        let source = source[..16].as_ptr();
        // SAFETY: `self` proves AVX-512, and the load reads the 16 bytes of `source`.
        unsafe { as_float(_mm512_cvtepi8_epi32(_mm_loadu_si128(source.cast()))) }
    }

    #[inline(always)]
    fn duplicate_lanes(self, vector: __m512) -> [__m512; 2] {
        // SAFETY: `self` proves AVX-512.
        unsafe { [_mm512_moveldup_ps(vector), _mm512_movehdup_ps(vector)] }
    }

    #[inline(always)]
    fn transpose(self, source: &[f32], source_stride: usize, target: &mut [f32], stride: usize) {
        let mut rows = [self.zero(); 16];
        for row in 0..16 {
            rows[row] = self.load(&source[row * source_stride..][..16]);
        }
        // Zipping rows i and i + 8 rotates an element's 8-bit index by one bit. Four rounds exchange
        // its row and column.
        for _ in 0..4 {
            let previous = rows;
            for row in 0..8 {
                let (a, b) = (previous[row], previous[row + 8]);
                // SAFETY: `self` proves AVX-512.
                unsafe {
                    let low =
                        _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
                    let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
                    rows[2 * row] = _mm512_permutex2var_ps(a, low, b);
                    rows[2 * row + 1] = _mm512_permutex2var_ps(a, high, b);
                }
            }
        }
        for row in 0..16 {
            self.store(&mut target[row * stride..][..16], rows[row]);
        }
    }

    #[inline(always)]
    fn interleave(self, a: __m512, b: __m512) -> [__m512; 2] {
        // SAFETY: `self` proves AVX-512.
        unsafe { [_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b)] }
    }

    define_register_methods! {
        swap_lanes(vector, distance: usize) => match distance {
            1 => _mm512_permute_ps::<0b10_11_00_01>(vector),
            2 => _mm512_permute_ps::<0b01_00_11_10>(vector),
            4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(vector, vector),
            _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(vector, vector),
        };
        shift_right(vector, bit_count: i32) =>
            as_float(_mm512_srl_epi32(as_int(vector), _mm_cvtsi32_si128(bit_count)));
        dot_partial(sum, u8s, i8s) =>
            as_float(_mm512_dpbusd_epi32(as_int(sum), as_int(u8s), as_int(i8s)));
        add_partial(a, b) => as_float(_mm512_add_epi32(as_int(a), as_int(b)));
        sub_partial(a, b) => as_float(_mm512_sub_epi32(as_int(a), as_int(b)));
        convert_partial(sum) => _mm512_cvtepi32_ps(as_int(sum));
        xor(a, b) => as_float(_mm512_xor_si512(as_int(a), as_int(b)));
        add_int(a, b) => as_float(_mm512_add_epi32(as_int(a), as_int(b)));
        sub_int(a, b) => as_float(_mm512_sub_epi32(as_int(a), as_int(b)));
        max_int(a, b) => as_float(_mm512_max_epi32(as_int(a), as_int(b)));
        dot_bytes(sum, u8s, i8s) =>
            as_float(_mm512_dpbusd_epi32(as_int(sum), as_int(u8s), as_int(i8s)));
        dot_words(sum, a, b) => as_float(_mm512_dpwssd_epi32(as_int(sum), as_int(a), as_int(b)));
    }
}

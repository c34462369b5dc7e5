//! 256-bit vectors: AVX2 with FMA, with or without AVX-VNNI.

use std::arch::x86_64::*;

use super::{Lanewise, Simd, define_register_methods};

#[derive(Clone, Copy)]
pub(crate) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let has_base = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        (has_base && (!VNNI || is_x86_feature_detected!("avxvnni"))).then_some(Self(()))
    }

    /// Selects the first `length` lanes, for a `length` below 8.
    #[inline(always)]
    fn build_mask(self, length: usize) -> __m256i {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let indices = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            _mm256_cmpgt_epi32(_mm256_set1_epi32(length as i32), indices)
        }
    }
}

#[inline(always)]
fn as_int(vector: __m256) -> __m256i {
    // SAFETY: both types are 32 bytes of plain data.
    unsafe { std::mem::transmute(vector) }
}

#[inline(always)]
fn as_float(vector: __m256i) -> __m256 {
    // SAFETY: both types are 32 bytes of plain data.
    unsafe { std::mem::transmute(vector) }
}

/// In assembly, since the compiler regroups a long sum of these and then runs out of registers.
#[inline]
#[target_feature(enable = "avx2")]
fn add_byte_products(mut sum: __m256i, u8s: __m256i, i8s: __m256i) -> __m256i {
    // SAFETY: the instructions are AVX2, and change only the listed registers.
    unsafe {
        std::arch::asm!(
            "vpmaddubsw {products}, {u8s}, {i8s}",
            "vpaddw {sum}, {sum}, {products}",
            sum = inout(ymm_reg) sum,
            u8s = in(ymm_reg) u8s,
            i8s = in(ymm_reg) i8s,
            products = out(ymm_reg) _,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[target_feature(enable = "avx2,fma")]
fn call_with_avx2<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[target_feature(enable = "avx2,fma,avxvnni")]
fn call_with_vnni<R>(body: impl FnOnce() -> R) -> R {
    body()
}

impl<const VNNI: bool> Lanewise for Avx2<VNNI> {
    const LANES: usize = 8;
    type Vector = __m256;

    #[inline(always)]
    fn load(self, source: &[f32]) -> __m256 {
        // SAFETY: either all 8 lanes are in bounds, or the mask selects those that are.
        unsafe {
            if source.len() >= 8 {
                return _mm256_loadu_ps(source.as_ptr());
            }
            std::hint::cold_path();
            _mm256_maskload_ps(source.as_ptr(), self.build_mask(source.len()))
        }
    }

    #[inline(always)]
    fn store(self, target: &mut [f32], vector: __m256) {
        // SAFETY: either all 8 lanes are in bounds, or the mask selects those that are.
        unsafe {
            if target.len() >= 8 {
                return _mm256_storeu_ps(target.as_mut_ptr(), vector);
            }
            std::hint::cold_path();
            _mm256_maskstore_ps(target.as_mut_ptr(), self.build_mask(target.len()), vector);
        }
    }

    define_register_methods! {
        splat(value: f32) => _mm256_set1_ps(value);
        add(a, b) => _mm256_add_ps(a, b);
        sub(a, b) => _mm256_sub_ps(a, b);
        mul(a, b) => _mm256_mul_ps(a, b);
        div(a, b) => _mm256_div_ps(a, b);
        sqrt(vector) => _mm256_sqrt_ps(vector);
        max(a, b) => _mm256_max_ps(a, b);
        min(a, b) => _mm256_min_ps(a, b);
        mul_add(a, b, c) => _mm256_fmadd_ps(a, b, c);
        compare_less(a, b) => _mm256_cmp_ps::<_CMP_LT_OQ>(a, b);
        select(mask, a, b) => _mm256_blendv_ps(b, a, mask);
        and(a, b) => _mm256_and_ps(a, b);
        or(a, b) => _mm256_or_ps(a, b);
        shift_left(vector, bit_count: i32) =>
            as_float(_mm256_sll_epi32(as_int(vector), _mm_cvtsi32_si128(bit_count)));
        round_to_int(vector) => as_float(_mm256_cvtps_epi32(vector));
        convert_to_float(vector) => _mm256_cvtepi32_ps(as_int(vector));
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const HAS_I16_PARTIALS: bool = !VNNI;

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` has found these features.
        unsafe { if VNNI { call_with_vnni(body) } else { call_with_avx2(body) } }
    }

    #[inline(always)]
    unsafe fn load_unchecked(self, source: *const f32) -> __m256 {
        // SAFETY: the caller guarantees 32 readable bytes.
        unsafe { _mm256_loadu_ps(source) }
    }

    #[inline(always)]
    unsafe fn store_streaming(self, target: *mut f32, vector: __m256) {
        // SAFETY: the caller guarantees the memory, its alignment and the fence.
        unsafe { _mm256_stream_ps(target, vector) }
    }

    #[inline(always)]
    fn store_bytes(self, target: &mut [u8], vector: __m256) {
        let (target, vector) = (&mut target[..8], as_int(vector));
        // SAFETY: `self` proves AVX2, and the store writes the 8 bytes of `target`.
        unsafe {
            let high = _mm256_extracti128_si256::<1>(vector);
            let words = _mm_packs_epi32(_mm256_castsi256_si128(vector), high);
            _mm_storel_epi64(target.as_mut_ptr().cast(), _mm_packus_epi16(words, words));
        }
    }

    #[inline(always)]
    fn load_signed_bytes(self, source: &[i8]) -> __m256 {
        let source = source[..8].as_ptr();
        // SAFETY: `self` proves AVX2, and the load reads the 8 bytes of `source`.
        unsafe { as_float(_mm256_cvtepi8_epi32(_mm_loadl_epi64(source.cast()))) }
    }

    #[inline(always)]
    fn duplicate_lanes(self, vector: __m256) -> [__m256; 2] {
        // SAFETY: `self` proves AVX2.
        unsafe { [_mm256_moveldup_ps(vector), _mm256_movehdup_ps(vector)] }
    }

    #[inline(always)]
    fn transpose(self, source: &[f32], source_stride: usize, target: &mut [f32], stride: usize) {
        let get_extent = |stride: usize| stride.saturating_mul(7).saturating_add(8);
        assert!(source.len() >= get_extent(source_stride) && target.len() >= get_extent(stride));
        let (source, target) = (source.as_ptr(), target.as_mut_ptr());
        // Loading rows i and i + 4 as the halves of one vector leaves two 4 × 4 transposes.
        for column in [0, 4] {
            let mut rows = [self.zero(); 4];
            for row in 0..4 {
                // SAFETY: the assertion covers 8 rows of 8 elements.
                rows[row] = unsafe {
                    let low = source.add(row * source_stride + column);
                    _mm256_loadu2_m128(low.add(4 * source_stride), low)
                };
            }
            for (index, vector) in self.transpose_quads(rows).into_iter().enumerate() {
                // SAFETY: the assertion covers 8 rows of 8 elements.
                unsafe { _mm256_storeu_ps(target.add((column + index) * stride), vector) };
            }
        }
    }

    #[inline(always)]
    fn interleave(self, a: __m256, b: __m256) -> [__m256; 2] {
        // SAFETY: `self` proves AVX2.
        unsafe { [_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b)] }
    }

    define_register_methods! {
        swap_lanes(vector, distance: usize) => match distance {
            1 => _mm256_permute_ps::<0b10_11_00_01>(vector),
            2 => _mm256_permute_ps::<0b01_00_11_10>(vector),
            _ => _mm256_permute2f128_ps::<1>(vector, vector),
        };
        shift_right(vector, bit_count: i32) =>
            as_float(_mm256_srl_epi32(as_int(vector), _mm_cvtsi32_si128(bit_count)));
        dot_partial(sum, u8s, i8s) => as_float(if VNNI {
            _mm256_dpbusd_avx_epi32(as_int(sum), as_int(u8s), as_int(i8s))
        } else {
            add_byte_products(as_int(sum), as_int(u8s), as_int(i8s))
        });
        multiply_partial(u8s, i8s) => as_float(match VNNI {
            true => _mm256_dpbusd_avx_epi32(_mm256_setzero_si256(), as_int(u8s), as_int(i8s)),
            false => _mm256_maddubs_epi16(as_int(u8s), as_int(i8s)),
        });
        add_partial(a, b) => match VNNI {
            true => as_float(_mm256_add_epi32(as_int(a), as_int(b))),
            false => as_float(_mm256_add_epi16(as_int(a), as_int(b))),
        };
        sub_partial(a, b) => match VNNI {
            true => as_float(_mm256_sub_epi32(as_int(a), as_int(b))),
            false => as_float(_mm256_sub_epi16(as_int(a), as_int(b))),
        };
        convert_partial(sum) => _mm256_cvtepi32_ps(match VNNI {
            true => as_int(sum),
            false => _mm256_madd_epi16(as_int(sum), _mm256_set1_epi16(1)),
        });
        xor(a, b) => _mm256_xor_ps(a, b);
        add_int(a, b) => as_float(_mm256_add_epi32(as_int(a), as_int(b)));
        sub_int(a, b) => as_float(_mm256_sub_epi32(as_int(a), as_int(b)));
        max_int(a, b) => as_float(_mm256_max_epi32(as_int(a), as_int(b)));
        dot_bytes(sum, u8s, i8s) => as_float(if VNNI {
            _mm256_dpbusd_avx_epi32(as_int(sum), as_int(u8s), as_int(i8s))
        } else {
            let pairs = _mm256_maddubs_epi16(as_int(u8s), as_int(i8s));
            _mm256_add_epi32(as_int(sum), _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
        });
        dot_words(sum, a, b) => as_float(if VNNI {
            _mm256_dpwssd_avx_epi32(as_int(sum), as_int(a), as_int(b))
        } else {
            _mm256_add_epi32(as_int(sum), _mm256_madd_epi16(as_int(a), as_int(b)))
        });
    }
}

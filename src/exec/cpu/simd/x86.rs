//! AVX2 and AVX-512. The two differ mostly in the names of their instructions.

use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use super::traits::{Simd, Vector};

macro_rules! impl_operator {
    ($vector:ident, $trait:ident, $method:ident, $instruction:ident) => {
        impl $trait for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: a vector exists only where its instructions were detected.
                Self(unsafe { $instruction(self.0, other.0) })
            }
        }
    };
}

macro_rules! instruction_set {
    (
        name: $set:ident,
        features: [$($feature:tt),*],
        vector: $vector:ident($register:ty),
        lanes: $lanes:literal,
        mr: $mr:literal,
        add: $add:ident,
        sub: $sub:ident,
        mul: $mul:ident,
        div: $div:ident,
        fma: $fma:ident,
        max: $max:ident,
        splat: $splat:ident,
        load: $load:ident,
        store: $store:ident,
        as_int: $as_int:ident,
        shift_left: $shift:ident,
        as_float: $as_float:ident,
        sqrt: $sqrt:ident,
        convert: $convert:ident,
        splat_int: $splat_int:ident,
        add_int: $add_int:ident,
        shift_right: $shift_right:ident,
        and: $and:ident,
        or: $or:ident,
        store_halves: $store_halves:ident,
        store_bytes: $store_bytes:ident,
        sum: $sum:ident,
        largest: $largest:ident,
    ) => {
        #[derive(Clone, Copy, Debug)]
        pub(in crate::exec::cpu) struct $set(());

        impl $set {
            pub fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&*).then_some(Self(()))
            }
        }

        #[derive(Clone, Copy)]
        pub(in crate::exec::cpu) struct $vector(pub $register);

        impl_operator!($vector, Add, add, $add);
        impl_operator!($vector, Sub, sub, $sub);
        impl_operator!($vector, Mul, mul, $mul);
        impl_operator!($vector, Div, div, $div);

        impl Vector for $vector {
            #[inline(always)]
            fn mul_add(self, factor: Self, addend: Self) -> Self {
                // SAFETY: a vector exists only where its instructions were detected.
                Self(unsafe { $fma(self.0, factor.0, addend.0) })
            }

            #[inline(always)]
            fn max(self, other: Self) -> Self {
                // SAFETY: a vector exists only where its instructions were detected.
                Self(unsafe { $max(self.0, other.0) })
            }

            #[inline(always)]
            fn shift_to_exponent(self) -> Self {
                // SAFETY: a vector exists only where its instructions were detected.
                Self(unsafe { $as_float($shift::<23>($as_int(self.0))) })
            }

            #[inline(always)]
            fn sqrt(self) -> Self {
                // SAFETY: a vector exists only where its instructions were detected.
                Self(unsafe { $sqrt(self.0) })
            }

            #[inline(always)]
            fn int_to_float(self) -> Self {
                // SAFETY: a vector exists only where its instructions were detected.
                Self(unsafe { $convert($as_int(self.0)) })
            }

            #[inline(always)]
            fn round_to_bf16(self) -> Self {
                // SAFETY: a vector exists only where its instructions were detected.
                unsafe {
                    let rounded = $add_int($as_int(self.0), $splat_int(0x8000));
                    Self($as_float($shift_right::<16>(rounded)))
                }
            }

            #[inline(always)]
            fn pair_halves(self, second: Self) -> Self {
                // SAFETY: a vector exists only where its instructions were detected.
                unsafe {
                    let low = $and($as_int(self.0), $splat_int(0xFFFF));
                    Self($as_float($or(low, $shift::<16>($as_int(second.0)))))
                }
            }

            #[inline(always)]
            unsafe fn store_ptr(self, to: *mut f32) {
                // SAFETY: the instructions were detected, and the caller promises room.
                unsafe { $store(to, self.0) }
            }

            #[inline(always)]
            unsafe fn store_halves(self, to: *mut u16) {
                // SAFETY: the instructions were detected, and the caller promises room.
                unsafe { $store_halves(to, $as_int(self.0)) }
            }

            #[inline(always)]
            unsafe fn store_bytes(self, to: *mut u8) {
                // SAFETY: the instructions were detected, and the caller promises room.
                unsafe { $store_bytes(to, $as_int(self.0)) }
            }
        }

        impl Simd for $set {
            type Vector = $vector;
            const LANES: usize = $lanes;
            const MR: usize = $mr;

            #[inline(always)]
            fn with_target_features<R>(self, f: impl FnOnce() -> R) -> R {
                $(#[target_feature(enable = $feature)])*
                fn compiled<R>(f: impl FnOnce() -> R) -> R {
                    f()
                }
                // SAFETY: `self` proves that the instructions were detected.
                unsafe { compiled(f) }
            }

            #[inline(always)]
            fn splat(self, value: f32) -> $vector {
                // SAFETY: `self` proves that the instructions were detected.
                $vector(unsafe { $splat(value) })
            }

            #[inline(always)]
            unsafe fn load_ptr(self, from: *const f32) -> $vector {
                // SAFETY: the instructions were detected, and the caller promises a whole vector.
                $vector(unsafe { $load(from) })
            }

            #[inline(always)]
            unsafe fn transpose_8x8(
                self,
                from: *const f32,
                from_stride: usize,
                to: *mut f32,
                to_stride: usize,
            ) {
                // SAFETY: both sets include AVX, and the caller promises the blocks.
                unsafe { transpose_8x8(from, from_stride, to, to_stride) }
            }

            #[inline(always)]
            fn f16_to_f32(self, from: &[u8; 16]) -> [f32; 8] {
                // SAFETY: both sets include F16C, the load takes any alignment, and the sizes
                // match.
                unsafe {
                    let halves = _mm_loadu_si128(from.as_ptr().cast());
                    std::mem::transmute::<__m256, [f32; 8]>(_mm256_cvtph_ps(halves))
                }
            }

            #[inline(always)]
            fn sum(self, vector: $vector) -> f32 {
                // SAFETY: `self` proves that the instructions were detected.
                unsafe { $sum(vector.0) }
            }

            #[inline(always)]
            fn largest(self, vector: $vector) -> f32 {
                // SAFETY: `self` proves that the instructions were detected.
                unsafe { $largest(vector.0) }
            }

            #[inline(always)]
            fn prefetch<T>(self, address: *const T) {
                // SAFETY: a prefetch never faults.
                unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
            }
        }
    };
}

// 16 registers: 12 accumulators, two for the panel and one for the broadcast.
instruction_set! {
    name: Avx2,
    features: ["avx2", "fma", "f16c"],
    vector: F32x8(__m256),
    lanes: 8,
    mr: 6,
    add: _mm256_add_ps,
    sub: _mm256_sub_ps,
    mul: _mm256_mul_ps,
    div: _mm256_div_ps,
    fma: _mm256_fmadd_ps,
    max: _mm256_max_ps,
    splat: _mm256_set1_ps,
    load: _mm256_loadu_ps,
    store: _mm256_storeu_ps,
    as_int: _mm256_castps_si256,
    shift_left: _mm256_slli_epi32,
    as_float: _mm256_castsi256_ps,
    sqrt: _mm256_sqrt_ps,
    convert: _mm256_cvtepi32_ps,
    splat_int: _mm256_set1_epi32,
    add_int: _mm256_add_epi32,
    shift_right: _mm256_srli_epi32,
    and: _mm256_and_si256,
    or: _mm256_or_si256,
    store_halves: store_8_halves,
    store_bytes: store_8_bytes,
    sum: sum_of_8,
    largest: largest_of_8,
}

// 32 registers: 24 accumulators.
instruction_set! {
    name: Avx512,
    features: ["avx512f", "avx2", "fma", "f16c"],
    vector: F32x16(__m512),
    lanes: 16,
    mr: 12,
    add: _mm512_add_ps,
    sub: _mm512_sub_ps,
    mul: _mm512_mul_ps,
    div: _mm512_div_ps,
    fma: _mm512_fmadd_ps,
    max: _mm512_max_ps,
    splat: _mm512_set1_ps,
    load: _mm512_loadu_ps,
    store: _mm512_storeu_ps,
    as_int: _mm512_castps_si512,
    shift_left: _mm512_slli_epi32,
    as_float: _mm512_castsi512_ps,
    sqrt: _mm512_sqrt_ps,
    convert: _mm512_cvtepi32_ps,
    splat_int: _mm512_set1_epi32,
    add_int: _mm512_add_epi32,
    shift_right: _mm512_srli_epi32,
    and: _mm512_and_si512,
    or: _mm512_or_si512,
    store_halves: store_16_halves,
    store_bytes: store_16_bytes,
    sum: _mm512_reduce_add_ps,
    largest: _mm512_reduce_max_ps,
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn store_8_halves(to: *mut u16, lanes: __m256i) {
    let low_halves = _mm256_shuffle_epi8(lanes, _mm256_set1_epi64x(0x0D0C_0908_0504_0100));
    let joined = _mm256_castsi256_si128(_mm256_permute4x64_epi64::<0b1000>(low_halves));
    // SAFETY: the caller promises room.
    unsafe { _mm_storeu_si128(to.cast(), joined) }
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn store_8_bytes(to: *mut u8, lanes: __m256i) {
    let low_bytes = _mm256_shuffle_epi8(lanes, _mm256_set1_epi32(0x0C08_0400));
    let upper = _mm256_extracti128_si256::<1>(low_bytes);
    let joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(low_bytes), upper);
    // SAFETY: the caller promises room.
    unsafe { _mm_storel_epi64(to.cast(), joined) }
}

#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn store_16_halves(to: *mut u16, lanes: __m512i) {
    // SAFETY: the caller promises room.
    unsafe { _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(lanes)) }
}

#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn store_16_bytes(to: *mut u8, lanes: __m512i) {
    // SAFETY: the caller promises room.
    unsafe { _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(lanes)) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn sum_of_8(lanes: __m256) -> f32 {
    let four = _mm_add_ps(
        _mm256_castps256_ps128(lanes),
        _mm256_extractf128_ps::<1>(lanes),
    );
    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
}

#[inline]
#[target_feature(enable = "avx2")]
fn largest_of_8(lanes: __m256) -> f32 {
    let four = _mm_max_ps(
        _mm256_castps256_ps128(lanes),
        _mm256_extractf128_ps::<1>(lanes),
    );
    let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
}

/// Rows `i` and `i + 4` are loaded into the halves of one register, which leaves 4×4 transposes
/// within the halves and no shuffle across them.
///
/// # Safety
/// The CPU must have AVX, and the pointers must be as [`Simd::transpose_8x8`] requires.
#[inline(always)]
unsafe fn transpose_8x8(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
    for column in [0, 4] {
        // SAFETY: the caller has AVX, and promises eight rows of eight on both sides.
        unsafe {
            let mut rows = [_mm256_setzero_ps(); 4];
            for (i, row) in rows.iter_mut().enumerate() {
                *row = _mm256_loadu2_m128(
                    from.add((i + 4) * from_stride + column),
                    from.add(i * from_stride + column),
                );
            }
            let low_01 = _mm256_unpacklo_ps(rows[0], rows[1]);
            let low_23 = _mm256_unpacklo_ps(rows[2], rows[3]);
            let high_01 = _mm256_unpackhi_ps(rows[0], rows[1]);
            let high_23 = _mm256_unpackhi_ps(rows[2], rows[3]);
            let transposed = [
                _mm256_shuffle_ps::<0x44>(low_01, low_23),
                _mm256_shuffle_ps::<0xEE>(low_01, low_23),
                _mm256_shuffle_ps::<0x44>(high_01, high_23),
                _mm256_shuffle_ps::<0xEE>(high_01, high_23),
            ];
            for (i, row) in transposed.into_iter().enumerate() {
                _mm256_storeu_ps(to.add((column + i) * to_stride), row);
            }
        }
    }
}

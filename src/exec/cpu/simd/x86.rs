//! AVX2 and AVX-512. The two differ only in the names of their instructions.

use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use super::{Simd, Vector};

macro_rules! operator {
    ($vector:ident, $name:ident, $method:ident, $instruction:ident) => {
        impl $name for $vector {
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
        $set:ident, $vector:ident($register:ty), lanes $lanes:literal, rows $rows:literal, needs [$($feature:tt),*],
        $add:ident $sub:ident $mul:ident $div:ident $fma:ident $max:ident $splat:ident $load:ident $store:ident
        $as_int:ident $shift:ident $as_float:ident
    ) => {
        #[derive(Clone, Copy, Debug)]
        pub(in crate::exec::cpu) struct $set(());

        impl $set {
            pub fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&*).then_some(Self(()))
            }
        }

        #[derive(Clone, Copy)]
        pub(in crate::exec::cpu) struct $vector($register);

        operator!($vector, Add, add, $add);
        operator!($vector, Sub, sub, $sub);
        operator!($vector, Mul, mul, $mul);
        operator!($vector, Div, div, $div);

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
            unsafe fn write(self, to: *mut f32) {
                // SAFETY: the instructions were detected, and the caller promises room.
                unsafe { $store(to, self.0) }
            }
        }

        impl Simd for $set {
            type V = $vector;
            const LANES: usize = $lanes;
            const ROWS: usize = $rows;

            #[inline(always)]
            fn enter<R>(self, f: impl FnOnce() -> R) -> R {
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
            unsafe fn read(self, from: *const f32) -> $vector {
                // SAFETY: the instructions were detected, and the caller promises a whole vector.
                $vector(unsafe { $load(from) })
            }

            #[inline(always)]
            unsafe fn transpose(self, from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
                // SAFETY: both sets include AVX, and the caller promises the blocks.
                unsafe { transpose(from, from_stride, to, to_stride) }
            }

            #[inline(always)]
            fn widen_f16(self, from: &[u8; 16]) -> [f32; 8] {
                // SAFETY: both sets include F16C, the load takes any alignment, and the sizes match.
                unsafe { std::mem::transmute::<__m256, [f32; 8]>(_mm256_cvtph_ps(_mm_loadu_si128(from.as_ptr().cast()))) }
            }

            #[inline(always)]
            fn prefetch<T>(self, address: *const T) {
                // SAFETY: a prefetch never faults.
                unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
            }
        }
    };
}

// 16 registers: 12 sums, two of the panel and one broadcast.
instruction_set!(
    Avx2, F32x8(__m256), lanes 8, rows 6, needs ["avx2", "fma", "f16c"],
    _mm256_add_ps _mm256_sub_ps _mm256_mul_ps _mm256_div_ps _mm256_fmadd_ps _mm256_max_ps _mm256_set1_ps
    _mm256_loadu_ps _mm256_storeu_ps _mm256_castps_si256 _mm256_slli_epi32 _mm256_castsi256_ps
);

// 32 registers: 24 sums.
instruction_set!(
    Avx512, F32x16(__m512), lanes 16, rows 12, needs ["avx512f", "avx2", "fma", "f16c"],
    _mm512_add_ps _mm512_sub_ps _mm512_mul_ps _mm512_div_ps _mm512_fmadd_ps _mm512_max_ps _mm512_set1_ps
    _mm512_loadu_ps _mm512_storeu_ps _mm512_castps_si512 _mm512_slli_epi32 _mm512_castsi512_ps
);

/// Rows `i` and `i + 4` are loaded into the halves of one register, which leaves 4×4 transposes
/// within the halves and no shuffle across them.
#[inline(always)]
unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
    for column in [0, 4] {
        // SAFETY: the caller has AVX, and promises eight rows of eight on both sides.
        unsafe {
            let mut rows = [_mm256_setzero_ps(); 4];
            for (i, row) in rows.iter_mut().enumerate() {
                *row = _mm256_loadu2_m128(from.add((i + 4) * from_stride + column), from.add(i * from_stride + column));
            }
            let [a, b, c, d] = rows;
            let pairs = [
                (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)),
                (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)),
            ];
            for (i, (ab, cd)) in pairs.into_iter().enumerate() {
                _mm256_storeu_ps(to.add((column + 2 * i) * to_stride), _mm256_shuffle_ps::<0x44>(ab, cd));
                _mm256_storeu_ps(to.add((column + 2 * i + 1) * to_stride), _mm256_shuffle_ps::<0xEE>(ab, cd));
            }
        }
    }
}

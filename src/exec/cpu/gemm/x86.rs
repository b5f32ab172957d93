//! The dot products of AVX2, AVX-VNNI and AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::dot::Dot;
use super::layout::Format;
use crate::exec::cpu::simd::{Avx2, Avx512, F32x8, F32x16};

/// VNNI multiplies unsigned bytes by signed ones.
const VNNI_INT8: Format = Format::Int8 { offset: 128 };

/// `$body` gets the three vectors as whichever register types its intrinsics take.
macro_rules! dot {
    (
        $name:ident: $format:expr, $mr:literal rows of $vector:ident on $simd:ident with
        [$($feature:tt),*], |$sums:ident, $a:ident, $b:ident| $body:expr
    ) => {
        #[derive(Clone, Copy)]
        pub(super) struct $name($simd);

        impl $name {
            pub fn detect(simd: $simd) -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&*).then_some(Self(simd))
            }
        }

        impl Dot for $name {
            type Simd = $simd;
            const FORMAT: Format = $format;
            const MR: usize = $mr;

            #[inline(always)]
            fn simd(self) -> $simd {
                self.0
            }

            #[inline(always)]
            fn with_target_features<R>(self, f: impl FnOnce() -> R) -> R {
                #[target_feature(enable = "avx2,fma,f16c")]
                $(#[target_feature(enable = $feature)])*
                fn compiled<R>(f: impl FnOnce() -> R) -> R {
                    f()
                }
                // SAFETY: `self` proves that the instructions were detected.
                unsafe { compiled(f) }
            }

            #[inline(always)]
            #[allow(clippy::missing_transmute_annotations, clippy::useless_transmute)]
            fn dot(self, sums: $vector, a: $vector, b: $vector) -> $vector {
                // SAFETY: `self` proves that the instructions were detected, and any bits are a
                // valid register.
                unsafe {
                    let $sums = transmute(sums.0);
                    let $a = transmute(a.0);
                    let $b = transmute(b.0);
                    $vector(transmute($body))
                }
            }
        }
    };
}

// Without VNNI, int8 needs as many instructions for each product if no sum is to saturate.
dot! {
    Avx2Int16: Format::Int16, 6 rows of F32x8 on Avx2 with ["avx2"],
    |sums, a, b| _mm256_add_epi32(sums, _mm256_madd_epi16(a, b))
}

dot! {
    AvxVnniInt16: Format::Int16, 6 rows of F32x8 on Avx2 with ["avxvnni"],
    |sums, a, b| _mm256_dpwssd_avx_epi32(sums, a, b)
}

dot! {
    AvxVnniInt8: VNNI_INT8, 6 rows of F32x8 on Avx2 with ["avxvnni"],
    |sums, a, b| _mm256_dpbusd_avx_epi32(sums, b, a)
}

dot! {
    Avx512Int16: Format::Int16, 12 rows of F32x16 on Avx512 with ["avx512bw"],
    |sums, a, b| _mm512_add_epi32(sums, _mm512_madd_epi16(a, b))
}

dot! {
    Avx512VnniInt16: Format::Int16, 12 rows of F32x16 on Avx512 with ["avx512vnni"],
    |sums, a, b| _mm512_dpwssd_epi32(sums, a, b)
}

dot! {
    Avx512VnniInt8: VNNI_INT8, 12 rows of F32x16 on Avx512 with ["avx512vnni"],
    |sums, a, b| _mm512_dpbusd_epi32(sums, b, a)
}

dot! {
    Avx512Bf16: Format::Bf16, 12 rows of F32x16 on Avx512 with ["avx512bf16"],
    |sums, a, b| _mm512_dpbf16_ps(sums, a, b)
}

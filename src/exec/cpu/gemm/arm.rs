//! Arm's dot products and matrix products, in int8 and bf16. Stable Rust has no intrinsics for
//! them.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::dot::{Dot, Tile};
use super::layout::Format;
use crate::exec::cpu::simd::{F32x4, Neon, Simd};

/// A function for an instruction that adds products of two registers to a third.
macro_rules! instruction {
    ($name:ident, $feature:literal, $template:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(sums: F32x4, a: F32x4, b: F32x4) -> F32x4 {
            let mut sums = sums.0;
            // SAFETY: it only computes, and the function needs its feature.
            unsafe {
                asm!(
                    $template,
                    inout(vreg) sums,
                    in(vreg) a.0,
                    in(vreg) b.0,
                    options(pure, nomem, nostack),
                );
            }
            F32x4(sums)
        }
    };
}

instruction!(sdot, "dotprod", "sdot {:v}.4s, {:v}.16b, {:v}.16b");
instruction!(smmla, "i8mm", "smmla {:v}.4s, {:v}.16b, {:v}.16b");
instruction!(bfdot, "bf16", "bfdot {:v}.4s, {:v}.8h, {:v}.8h");
instruction!(bfmmla, "bf16", "bfmmla {:v}.4s, {:v}.8h, {:v}.8h");

/// The first halves of two vectors, and then their second halves.
#[inline(always)]
fn zip_halves(first: F32x4, second: F32x4) -> [F32x4; 2] {
    // SAFETY: every 64-bit Arm processor has NEON.
    unsafe {
        let first = vreinterpretq_f64_f32(first.0);
        let second = vreinterpretq_f64_f32(second.0);
        [
            F32x4(vreinterpretq_f32_f64(vzip1q_f64(first, second))),
            F32x4(vreinterpretq_f32_f64(vzip2q_f64(first, second))),
        ]
    }
}

/// A matrix product takes two words of each of two rows and two columns, and keeps its 2×2 sums in
/// one register. A last row without a partner takes the dot product, which sums in the same order.
macro_rules! matrix_steps {
    ($multiply:ident) => {
        const STEP_WORDS: usize = 2;

        #[inline(always)]
        unsafe fn step<const MR: usize>(
            self,
            tile: &mut Tile<Self, MR>,
            a: *const f32,
            a_stride: usize,
            b: *const f32,
        ) {
            // SAFETY: `self` proves the instruction, and the caller promises two words of each row
            // and column.
            unsafe {
                for half in 0..2 {
                    let first = Neon.load_ptr(b.add(4 * half));
                    let second = Neon.load_ptr(b.add(Neon::NR + 4 * half));
                    let columns = vzipq_f32(first.0, second.0);
                    for row in (0..MR - 1).step_by(2) {
                        let upper = vld1_f32(a.add(row * a_stride));
                        let lower = vld1_f32(a.add((row + 1) * a_stride));
                        let rows = F32x4(vcombine_f32(upper, lower));
                        tile[row][half] = $multiply(tile[row][half], rows, F32x4(columns.0));
                        tile[row + 1][half] =
                            $multiply(tile[row + 1][half], rows, F32x4(columns.1));
                    }
                    if MR % 2 == 1 {
                        let words = a.add((MR - 1) * a_stride);
                        let sums = &mut tile[MR - 1][half];
                        *sums = self.dot(*sums, Neon.splat(*words), first);
                        *sums = self.dot(*sums, Neon.splat(*words.add(1)), second);
                    }
                }
            }
        }

        #[inline(always)]
        fn in_rows<const MR: usize>(self, mut tile: Tile<Self, MR>) -> Tile<Self, MR> {
            for [upper, lower] in tile.as_chunks_mut().0 {
                for half in 0..2 {
                    [upper[half], lower[half]] = zip_halves(upper[half], lower[half]);
                }
            }
            tile
        }
    };
}

macro_rules! dot {
    (
        $name:ident: $format:expr, $mr:literal rows with [$($feature:tt),*], $dot:ident
        $(, $multiply:ident)?
    ) => {
        #[derive(Clone, Copy)]
        pub(super) struct $name(());

        impl $name {
            pub fn detect(_: Neon) -> Option<Self> {
                ($(is_aarch64_feature_detected!($feature))&&*).then_some(Self(()))
            }
        }

        impl Dot for $name {
            type Simd = Neon;
            const FORMAT: Format = $format;
            const MR: usize = $mr;

            #[inline(always)]
            fn simd(self) -> Neon {
                Neon
            }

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
            fn dot(self, sums: F32x4, a: F32x4, b: F32x4) -> F32x4 {
                // SAFETY: `self` proves that the instruction was detected.
                unsafe { $dot(sums, a, b) }
            }

            $(matrix_steps!($multiply);)?
        }
    };
}

dot!(DotInt8: Format::Int8 { offset: 0 }, 6 rows with ["dotprod"], sdot);
dot!(MatrixInt8: Format::Int8 { offset: 0 }, 6 rows with ["dotprod", "i8mm"], sdot, smmla);
dot!(MatrixBf16: Format::Bf16, 10 rows with ["bf16"], bfdot, bfmmla);

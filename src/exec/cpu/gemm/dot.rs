//! What the macrokernel needs of an instruction that multiplies words.

use super::layout::Format;
use crate::exec::cpu::simd::{Simd, Vector};

pub(super) type Lanes<D> = <<D as Dot>::Simd as Simd>::Vector;

/// A tile of `C` in registers: two vectors for each of `MR` rows. For an integer format their lanes
/// hold the bits of i32.
pub(super) type Tile<D, const MR: usize> = [[Lanes<D>; 2]; MR];

/// A value of it is proof that the CPU has the instruction.
pub(in crate::exec::cpu) trait Dot: Copy + Send + Sync + 'static {
    type Simd: Simd;
    const FORMAT: Format;
    /// The most rows in a tile.
    const MR: usize;
    /// The words along `k` that [`Dot::step`] takes.
    const STEP_WORDS: usize = 1;

    fn simd(self) -> Self::Simd;

    /// Runs `f`, which must be `#[inline(always)]`, compiled for this instruction.
    fn with_target_features<R>(self, f: impl FnOnce() -> R) -> R;

    /// Adds to each lane the dot product of its two words.
    fn dot(self, sums: Lanes<Self>, a: Lanes<Self>, b: Lanes<Self>) -> Lanes<Self>;

    /// # Safety
    /// `a` must point to [`Dot::STEP_WORDS`] of each of `MR` rows, and `b` to as many rows of a
    /// panel.
    #[inline(always)]
    unsafe fn step<const MR: usize>(
        self,
        tile: &mut Tile<Self, MR>,
        a: *const f32,
        a_stride: usize,
        b: *const f32,
    ) {
        let simd = self.simd();
        // SAFETY: the caller promises a word of each row, and a row of the panel.
        unsafe {
            let b_low = simd.load_ptr(b);
            let b_high = simd.load_ptr(b.add(Self::Simd::LANES));
            for (row, [low, high]) in tile.iter_mut().enumerate() {
                let word = simd.splat(*a.add(row * a_stride));
                *low = self.dot(*low, word, b_low);
                *high = self.dot(*high, word, b_high);
            }
        }
    }

    /// Puts the sums in rows, for an instruction whose steps keep them in another order.
    #[inline(always)]
    fn in_rows<const MR: usize>(self, tile: Tile<Self, MR>) -> Tile<Self, MR> {
        tile
    }
}

/// f32, by fused multiply-add.
#[derive(Clone, Copy)]
pub(in crate::exec::cpu) struct Fma<S>(pub S);

impl<S: Simd> Dot for Fma<S> {
    type Simd = S;
    const FORMAT: Format = Format::F32;
    const MR: usize = S::MR;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn with_target_features<R>(self, f: impl FnOnce() -> R) -> R {
        self.0.with_target_features(f)
    }

    #[inline(always)]
    fn dot(self, sums: S::Vector, a: S::Vector, b: S::Vector) -> S::Vector {
        a.mul_add(b, sums)
    }
}

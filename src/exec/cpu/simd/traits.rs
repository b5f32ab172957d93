//! The operations that an instruction set provides.
//!
//! A [`Simd`] value is proof that the CPU has the instructions: only a checked constructor makes
//! one, and only it makes vectors.

use std::ops::{Add, Div, Mul, Sub};

/// The most lanes that any vector has.
pub(in crate::exec::cpu) const MAX_LANES: usize = 16;

/// 1.5·2²³. Adding it rounds a small number to an integer, which is then in the low bits.
pub(in crate::exec::cpu) const ROUNDER: f32 = 12_582_912.0;

pub(in crate::exec::cpu) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// `self · factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// The larger lane; `other`'s if either is NaN.
    fn max(self, other: Self) -> Self;

    /// Each lane's bits, shifted left by 23.
    fn shift_to_exponent(self) -> Self;

    fn sqrt(self) -> Self;

    /// Takes each lane's bits for an i32, and converts that.
    fn int_to_float(self) -> Self;

    /// Rounds each lane to bf16, whose bits become the lane's low half.
    fn round_to_bf16(self) -> Self;

    /// Each lane has this one's low half, and then `second`'s.
    fn pair_halves(self, second: Self) -> Self;

    /// # Safety
    /// A whole vector must be writable at `to`.
    unsafe fn store_ptr(self, to: *mut f32);

    /// Stores each lane's low half.
    ///
    /// # Safety
    /// Half a vector must be writable at `to`.
    unsafe fn store_halves(self, to: *mut u16);

    /// Stores each lane's low byte.
    ///
    /// # Safety
    /// A quarter of a vector must be writable at `to`.
    unsafe fn store_bytes(self, to: *mut u8);
}

pub(in crate::exec::cpu) trait Simd: Copy + Send + Sync + 'static {
    type Vector: Vector;
    const LANES: usize;
    /// Rows in the f32 microkernel's tile: as many as keep its accumulators in registers.
    const MR: usize;
    /// Columns in that tile, and in a packed panel.
    const NR: usize = 2 * Self::LANES;

    /// Runs `f`, which must be `#[inline(always)]`, compiled for these instructions.
    fn with_target_features<R>(self, f: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;

    /// # Safety
    /// A whole vector must be readable at `from`, which need not be aligned.
    unsafe fn load_ptr(self, from: *const f32) -> Self::Vector;

    /// Copies an 8×8 block with rows and columns exchanged.
    ///
    /// # Safety
    /// Eight rows of eight must be readable at `from`, and writable at `to`, at the given strides.
    #[inline(always)]
    unsafe fn transpose_8x8(
        self,
        from: *const f32,
        from_stride: usize,
        to: *mut f32,
        to_stride: usize,
    ) {
        for row in 0..8 {
            for column in 0..8 {
                // SAFETY: both indices are under eight.
                unsafe {
                    *to.add(column * to_stride + row) = *from.add(row * from_stride + column)
                };
            }
        }
    }

    /// Casts eight little-endian f16 values.
    #[inline(always)]
    fn f16_to_f32(self, from: &[u8; 16]) -> [f32; 8] {
        std::array::from_fn(|i| half::f16::from_le_bytes([from[2 * i], from[2 * i + 1]]).to_f32())
    }

    /// Hints that `address`, which need not be valid, will be read soon.
    #[inline(always)]
    fn prefetch<T>(self, _address: *const T) {}

    /// The start of `from`, with zeros in the lanes that it does not reach.
    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::Vector {
        if from.len() >= Self::LANES {
            // SAFETY: the length was just checked.
            unsafe { self.load_ptr(from.as_ptr()) }
        } else {
            // SAFETY: the array holds the widest vector.
            unsafe { self.load_ptr(zero_padded(from).as_ptr()) }
        }
    }

    /// Writes as many lanes as `to` has room for.
    #[inline(always)]
    fn store(self, to: &mut [f32], vector: Self::Vector) {
        if to.len() >= Self::LANES {
            // SAFETY: the length was just checked.
            unsafe { vector.store_ptr(to.as_mut_ptr()) };
        } else {
            to.copy_from_slice(&self.to_array(vector)[..to.len()]);
        }
    }

    /// The lanes, followed by zeros.
    #[inline(always)]
    fn to_array(self, vector: Self::Vector) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the array holds the widest vector.
        unsafe { vector.store_ptr(lanes.as_mut_ptr()) };
        lanes
    }

    /// The sum of the lanes.
    #[inline(always)]
    fn sum(self, vector: Self::Vector) -> f32 {
        self.to_array(vector)[..Self::LANES].iter().sum()
    }

    /// The largest lane, if none is NaN.
    #[inline(always)]
    fn largest(self, vector: Self::Vector) -> f32 {
        let lanes = self.to_array(vector).into_iter().take(Self::LANES);
        lanes.fold(f32::MIN, f32::max)
    }

    /// 2ˣ for `x` up to 127, with a relative error under 2e-7. Results stop at 2⁻¹⁰⁰, clear of the
    /// slow denormals.
    ///
    /// Adding [`ROUNDER`] rounds `x` to an integer `n` in the low bits, from where it is shifted
    /// into the exponent. A least-squares polynomial gives 2^(x − n) on [−½, ½].
    #[inline(always)]
    fn exp2(self, x: Self::Vector) -> Self::Vector {
        let coefficients = [
            0.001_321_87,
            0.009_671_7,
            0.055_508_93,
            0.240_222_38,
            0.693_146_9,
            1.0,
        ];
        exp2_by(self, x, coefficients)
    }

    /// `factor` · 2ˣ with a relative error under 8e-5, for results that are rounded to 16 bits.
    #[inline(always)]
    fn rough_exp2(self, x: Self::Vector, factor: f32) -> Self::Vector {
        let coefficients = [0.055_171_67, 0.242_611_12, 0.693_261, 0.999_928_1];
        exp2_by(
            self,
            x,
            coefficients.map(|coefficient| factor * coefficient),
        )
    }
}

#[inline(always)]
fn exp2_by<S: Simd, const N: usize>(simd: S, x: S::Vector, coefficients: [f32; N]) -> S::Vector {
    let x = simd.splat(-100.0).max(x);
    let rounder = simd.splat(ROUNDER + 127.0);
    let rounded = x + rounder;
    let fraction = x - (rounded - rounder);
    let mut power = simd.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        power = power.mul_add(fraction, simd.splat(coefficient));
    }
    power * rounded.shift_to_exponent()
}

#[cold]
fn zero_padded(values: &[f32]) -> [f32; MAX_LANES] {
    let mut lanes = [0.0; MAX_LANES];
    lanes[..values.len()].copy_from_slice(values);
    lanes
}

/// Compiles `$body` with `$simd`'s target features. Any function that it calls with vectors must be
/// `#[inline(always)]`, or that function is compiled without them.
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $simd.with_target_features(
            #[inline(always)]
            move || $body,
        )
    };
}
pub(in crate::exec::cpu) use vectorized;

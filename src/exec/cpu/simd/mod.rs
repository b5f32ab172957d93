//! One small vector interface, so that each kernel is written once for every instruction set.

mod portable;
mod traits;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(super) use portable::Portable;
pub(super) use traits::{MAX_LANES, Simd, Vector, vectorized};
#[cfg(target_arch = "x86_64")]
pub(super) use x86::{Avx2, Avx512};

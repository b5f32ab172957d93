//! How a weight's numbers are stored.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// All are little-endian, and may start at any address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Encoding {
    F64,
    F32,
    F16,
    Bf16,
}

impl Encoding {
    /// The size of `count` values.
    #[inline(always)]
    pub fn bytes(self, count: usize) -> usize {
        match self {
            Self::F64 => 8 * count,
            Self::F32 => 4 * count,
            Self::F16 | Self::Bf16 => 2 * count,
        }
    }

    /// Inlined, so that it is compiled for the instructions of the kernel that calls it.
    #[inline(always)]
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        match self {
            Self::F64 => each(bytes, out, |value| f64::from_le_bytes(value) as f32),
            Self::F32 => each(bytes, out, f32::from_le_bytes),
            Self::F16 => decode_f16(bytes, out),
            Self::Bf16 => each(bytes, out, |value| f32::from_bits(u32::from(u16::from_le_bytes(value)) << 16)),
        }
    }

    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        match self {
            Self::F64 => values.iter().flat_map(|&value| f64::from(value).to_le_bytes()).collect(),
            Self::F32 => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
            Self::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
            Self::Bf16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
        }
    }

    /// Whether no value is NaN or infinite. The folds have no early exit, so that they are vectorised.
    pub fn is_finite(self, bytes: &[u8]) -> bool {
        fn all<const N: usize>(bytes: &[u8], finite: impl Fn([u8; N]) -> bool) -> bool {
            bytes.as_chunks().0.iter().fold(true, |so_far, &value| so_far & finite(value))
        }
        match self {
            Self::F64 => all(bytes, |value| (f64::from_le_bytes(value) as f32).is_finite()),
            Self::F32 => all(bytes, |value| f32::from_le_bytes(value).is_finite()),
            Self::F16 => all(bytes, |value| f16::from_le_bytes(value).is_finite()),
            Self::Bf16 => all(bytes, |value| bf16::from_le_bytes(value).is_finite()),
        }
    }
}

#[inline(always)]
fn each<const N: usize, T>(bytes: &[u8], out: &mut [T], decode: impl Fn([u8; N]) -> T) {
    for (to, &value) in out.iter_mut().zip(bytes.as_chunks().0) {
        *to = decode(value);
    }
}

/// `half` converts with vector instructions, but only from aligned values.
fn decode_f16(bytes: &[u8], out: &mut [f32]) {
    let mut aligned = [f16::ZERO; 256];
    for (from, to) in bytes.chunks(2 * aligned.len()).zip(out.chunks_mut(aligned.len())) {
        each(from, &mut aligned, f16::from_le_bytes);
        aligned[..to.len()].convert_to_f32_slice(to);
    }
}

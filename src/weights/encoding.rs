//! How a weight's numbers are stored.

use candle_core::quantized::GgmlDType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::blocks;

/// All are little-endian, and may start at any address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Encoding {
    F64,
    F32,
    F16,
    Bf16,
    F8E4M3,
    F8E5M2,
    /// One of ggml's quantized types, whose values share scales in blocks.
    Blocks(GgmlDType),
}

impl Encoding {
    /// What the cards' kernels call it.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn number(self) -> usize {
        use GgmlDType::*;
        let floats = [Self::F64, Self::F32, Self::F16, Self::Bf16, Self::F8E4M3, Self::F8E5M2];
        let blocks = [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K].map(Self::Blocks);
        floats.iter().chain(&blocks).take_while(|&&known| known != self).count()
    }

    /// How many values are decoded together. Any count or offset is a multiple of this.
    #[inline(always)]
    pub fn block(self) -> usize {
        if let Self::Blocks(kind) = self { kind.block_size() } else { 1 }
    }

    /// The size of `count` values.
    #[inline(always)]
    pub fn bytes(self, count: usize) -> usize {
        match self {
            Self::F64 => 8 * count,
            Self::F32 => 4 * count,
            Self::F16 | Self::Bf16 => 2 * count,
            Self::F8E4M3 | Self::F8E5M2 => count,
            Self::Blocks(kind) => count / kind.block_size() * kind.type_size(),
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
            Self::F8E4M3 => each(bytes, out, |[code]| E4M3[usize::from(code)]),
            Self::F8E5M2 => each(bytes, out, |[code]| E5M2[usize::from(code)]),
            Self::Blocks(kind) => blocks::decode(kind, bytes, out),
        }
    }

    /// `None` for fp8, which is only read.
    pub fn encode(self, values: &[f32]) -> Option<Vec<u8>> {
        Some(match self {
            Self::F64 => values.iter().flat_map(|&value| f64::from(value).to_le_bytes()).collect(),
            Self::F32 => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
            Self::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
            Self::Bf16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
            Self::F8E4M3 | Self::F8E5M2 => return None,
            Self::Blocks(kind) => blocks::encode(kind, values),
        })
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
            Self::F8E4M3 => all(bytes, |[code]| code & 0x7F != 0x7F),
            Self::F8E5M2 => all(bytes, |[code]| code & 0x7C != 0x7C),
            Self::Blocks(kind) => blocks::is_finite(kind, bytes),
        }
    }
}

impl std::fmt::Display for Encoding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Blocks(kind) => f.write_str(&format!("{kind:?}").replace('Q', "q").replace('K', "_K")),
            other => f.write_str(&format!("{other:?}").to_lowercase()),
        }
    }
}

/// The two 8-bit floats of Micikevicius et al. 2022. Each is an f16 with bits left off.
static E5M2: [f32; 256] = fp8_table(8, 1.0);
static E4M3: [f32; 256] = fp8_table(7, 256.0);

const fn fp8_table(shift: u32, rebias: f32) -> [f32; 256] {
    let (mut table, mut code) = ([0.0; 256], 0);
    while code < 256 {
        table[code as usize] = rebias * f16::from_bits((code & 0x80) << 8 | (code & 0x7F) << shift).to_f32_const();
        code += 1;
    }
    table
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

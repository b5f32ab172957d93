//! The dtypes in which weights are stored.

use candle_core::quantized::GgmlDType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::blocks;

/// A storage dtype. Data is little-endian and need not be aligned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Encoding {
    F64,
    F32,
    F16,
    Bf16,
    F8E4M3,
    F8E5M2,
    /// A ggml quantized type, in which each block of elements shares its scales.
    Blocks(GgmlDType),
}

impl Encoding {
    /// The number that identifies this dtype in the GPU kernels.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn kernel_id(self) -> usize {
        let floats = [
            Self::F64,
            Self::F32,
            Self::F16,
            Self::Bf16,
            Self::F8E4M3,
            Self::F8E5M2,
        ];
        let quantized = blocks::QUANTIZED_DTYPES.map(|(dtype, _)| Self::Blocks(dtype));
        let all = floats.iter().chain(&quantized);
        all.take_while(|&&encoding| encoding != self).count()
    }

    /// Whether it takes fewer than 16 bits for an element.
    pub fn is_quantized(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2 | Self::Blocks(_))
    }

    /// The number of elements in a block. Every count and offset is a multiple of it.
    #[inline(always)]
    pub fn block_size(self) -> usize {
        match self {
            Self::Blocks(dtype) => dtype.block_size(),
            _ => 1,
        }
    }

    /// The size in bytes of `count` elements.
    #[inline(always)]
    pub fn byte_len(self, count: usize) -> usize {
        match self {
            Self::F64 => 8 * count,
            Self::F32 => 4 * count,
            Self::F16 | Self::Bf16 => 2 * count,
            Self::F8E4M3 | Self::F8E5M2 => count,
            Self::Blocks(dtype) => count / dtype.block_size() * dtype.type_size(),
        }
    }

    /// Casts or dequantizes to f32. Inlined, so that it is compiled with the target features of the
    /// calling kernel.
    #[inline(always)]
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        match self {
            Self::F64 => decode_elements(bytes, out, |value| f64::from_le_bytes(value) as f32),
            Self::F32 => decode_elements(bytes, out, f32::from_le_bytes),
            Self::F16 => decode_f16(bytes, out),
            Self::Bf16 => decode_elements(bytes, out, |value| {
                f32::from_bits(u32::from(u16::from_le_bytes(value)) << 16)
            }),
            Self::F8E4M3 => decode_elements(bytes, out, |[code]| E4M3[usize::from(code)]),
            Self::F8E5M2 => decode_elements(bytes, out, |[code]| E5M2[usize::from(code)]),
            Self::Blocks(dtype) => blocks::decode(dtype, bytes, out),
        }
    }

    /// Casts or quantizes from f32. Returns `None` for fp8, which is read-only.
    pub fn encode(self, values: &[f32]) -> Option<Vec<u8>> {
        Some(match self {
            Self::F64 => values
                .iter()
                .flat_map(|&value| f64::from(value).to_le_bytes())
                .collect(),
            Self::F32 => values
                .iter()
                .flat_map(|value| value.to_le_bytes())
                .collect(),
            Self::F16 => values
                .iter()
                .flat_map(|&value| f16::from_f32(value).to_le_bytes())
                .collect(),
            Self::Bf16 => values
                .iter()
                .flat_map(|&value| bf16::from_f32(value).to_le_bytes())
                .collect(),
            Self::F8E4M3 | Self::F8E5M2 => return None,
            Self::Blocks(dtype) => blocks::encode(dtype, values),
        })
    }

    /// Whether no element is NaN or infinite.
    pub fn is_finite(self, bytes: &[u8]) -> bool {
        match self {
            Self::F64 => all_elements(bytes, |value| {
                (f64::from_le_bytes(value) as f32).is_finite()
            }),
            Self::F32 => all_elements(bytes, |value| f32::from_le_bytes(value).is_finite()),
            Self::F16 => f16::from_bits(largest_magnitude(bytes)).is_finite(),
            Self::Bf16 => bf16::from_bits(largest_magnitude(bytes)).is_finite(),
            Self::F8E4M3 => all_elements(bytes, |[code]| code & 0x7F != 0x7F),
            Self::F8E5M2 => all_elements(bytes, |[code]| code & 0x7C != 0x7C),
            Self::Blocks(dtype) => blocks::is_finite(dtype, bytes),
        }
    }
}

impl std::fmt::Display for Encoding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Blocks(dtype) => {
                let name = format!("{dtype:?}");
                f.write_str(&name.replace('Q', "q").replace('K', "_K"))
            }
            other => f.write_str(&format!("{other:?}").to_lowercase()),
        }
    }
}

/// Lookup tables for the fp8 formats of Micikevicius et al. 2022.
static E5M2: [f32; 256] = fp8_table(8, 1.0);
static E4M3: [f32; 256] = fp8_table(7, 256.0);

/// Shifts each code's exponent and mantissa into an f16, and corrects for the exponent bias.
const fn fp8_table(shift: u32, bias_correction: f32) -> [f32; 256] {
    let mut table = [0.0; 256];
    let mut code = 0;
    while code < 256 {
        let sign = (code & 0x80) << 8;
        let magnitude = (code & 0x7F) << shift;
        table[code as usize] = bias_correction * f16::from_bits(sign | magnitude).to_f32_const();
        code += 1;
    }
    table
}

/// Has no early exit, so that the compiler vectorizes it.
fn all_elements<const N: usize>(bytes: &[u8], predicate: impl Fn([u8; N]) -> bool) -> bool {
    let (elements, _) = bytes.as_chunks();
    let mut all = true;
    for &element in elements {
        all &= predicate(element);
    }
    all
}

#[inline(always)]
fn decode_elements<const N: usize, T>(bytes: &[u8], out: &mut [T], decode: impl Fn([u8; N]) -> T) {
    let (elements, _) = bytes.as_chunks();
    for (value, &element) in out.iter_mut().zip(elements) {
        *value = decode(element);
    }
}

/// `half` converts with SIMD, but needs aligned input, so the data passes through a buffer.
fn decode_f16(bytes: &[u8], out: &mut [f32]) {
    let mut aligned = [f16::ZERO; 256];
    let inputs = bytes.chunks(2 * aligned.len());
    for (input, output) in inputs.zip(out.chunks_mut(aligned.len())) {
        decode_elements(input, &mut aligned, f16::from_le_bytes);
        aligned[..output.len()].convert_to_f32_slice(output);
    }
}

/// The bits of the largest of some 16-bit floats, without its sign. NaN counts as the largest.
fn largest_magnitude(bytes: &[u8]) -> u16 {
    let (elements, _) = bytes.as_chunks();
    let magnitudes = elements
        .iter()
        .map(|&bits| i16::from_le_bytes(bits) & i16::MAX);
    magnitudes.fold(0, i16::max) as u16
}

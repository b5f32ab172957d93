//! Part of a weight's row in f32. The common encodings are inlined, and so vectorized.

use candle_core::quantized::GgmlDType;

use super::memory::CACHE_LINE_BYTES;
use super::simd::Simd;
use crate::weights::{Encoding, StoredMatrix};

/// The values in a block of `q8_0` or `q4_0`.
const BLOCK: usize = 32;

/// Decodes and scales part of a row, and prefetches the same part eight rows on.
#[inline(always)]
pub(super) fn decode_row<S: Simd>(
    simd: S,
    weight: &StoredMatrix,
    row: usize,
    first_column: usize,
    out: &mut [f32],
) {
    let bytes = weight.bytes(row, first_column..first_column + out.len());
    for offset in (0..bytes.len()).step_by(CACHE_LINE_BYTES) {
        simd.prefetch(bytes.as_ptr().wrapping_add(8 * weight.row_bytes() + offset));
    }
    match (weight.encoding, out.as_chunks_mut::<8>()) {
        (Encoding::F16, (chunks, [])) => {
            let (halves, _) = bytes.as_chunks();
            for (to, from) in chunks.iter_mut().zip(halves) {
                *to = simd.f16_to_f32(from);
            }
        }
        (Encoding::Blocks(GgmlDType::Q8_0), _) => {
            for (to, block) in out.as_chunks_mut().0.iter_mut().zip(bytes.as_chunks().0) {
                *to = decode_q8_0(simd, block);
            }
        }
        (Encoding::Blocks(GgmlDType::Q4_0), _) => {
            for (to, block) in out.as_chunks_mut().0.iter_mut().zip(bytes.as_chunks().0) {
                *to = decode_q4_0(simd, block);
            }
        }
        _ => weight.encoding.decode(bytes, out),
    }
    weight.scale(row, out);
}

/// Both types start with their scale in f16.
#[inline(always)]
fn scale_of<S: Simd>(simd: S, block: &[u8]) -> f32 {
    match block.first_chunk() {
        Some(start) => simd.f16_to_f32(start)[0],
        None => 0.0,
    }
}

#[inline(always)]
fn decode_q8_0<S: Simd>(simd: S, block: &[u8; 2 + BLOCK]) -> [f32; BLOCK] {
    let scale = scale_of(simd, block);
    let mut values = [0.0; BLOCK];
    for (value, &byte) in values.iter_mut().zip(&block[2..]) {
        *value = scale * f32::from(byte as i8);
    }
    values
}

/// Its low nibbles are the first half of the values.
#[inline(always)]
fn decode_q4_0<S: Simd>(simd: S, block: &[u8; 2 + BLOCK / 2]) -> [f32; BLOCK] {
    let scale = scale_of(simd, block);
    let mut values = [0.0; BLOCK];
    for (index, &byte) in block[2..].iter().enumerate() {
        let byte = i32::from(byte);
        values[index] = scale * ((byte & 15) - 8) as f32;
        values[BLOCK / 2 + index] = scale * ((byte >> 4) - 8) as f32;
    }
    values
}

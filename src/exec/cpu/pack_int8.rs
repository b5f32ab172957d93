//! Packing a quantized weight into int8 panels, without widening it.
//!
//! `q8_0` and `q4_0` blocks keep their integers and their scales. Those of the other types have
//! offsets or finer scales, and are quantized again to eight bits, which adds at most a sixteenth
//! to the power of their own error.

use std::ops::Range;

use candle_core::quantized::GgmlDType;

use super::gemm::{BLOCK, BLOCK_WORDS, quantize_block};
use super::memory::CACHE_LINE_BYTES;
use super::simd::{Simd, vectorized};
use crate::weights::{Encoding, StoredMatrix};

/// The columns that are converted at a time: the largest block of any type.
const STAGING_COLUMNS: usize = 256;
const STAGING_BLOCKS: usize = STAGING_COLUMNS / BLOCK;

/// Part of one row.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Staged {
    words: [[f32; BLOCK_WORDS]; STAGING_BLOCKS],
    scales: [f32; STAGING_BLOCKS],
}

/// Packs one panel. `columns` must be whole blocks of the encoding.
pub(super) fn pack_int8<S: Simd>(
    simd: S,
    offset: u8,
    weight: StoredMatrix,
    rows: Range<usize>,
    columns: Range<usize>,
    panel: &mut [f32],
) {
    let block_len = (BLOCK_WORDS + 1) * S::NR;
    assert!(panel.len() >= columns.len() / BLOCK * block_len);
    let mut staging = [Staged::default(); 8];
    vectorized!(simd, {
        for lane in (0..S::NR).step_by(8) {
            for start in columns.clone().step_by(STAGING_COLUMNS) {
                let part = start..columns.end.min(start + STAGING_COLUMNS);
                for (row, staged) in (rows.start + lane..).zip(&mut staging) {
                    if row < rows.end {
                        stage(simd, offset, &weight, row, part.clone(), staged);
                    } else {
                        *staged = Staged::default();
                    }
                }
                let blocks = panel[(start - columns.start) / BLOCK * block_len..]
                    .chunks_exact_mut(block_len);
                for (index, block) in blocks.take(part.len() / BLOCK).enumerate() {
                    // SAFETY: each of the eight rows has this block's eight words, and the panel's
                    // block has eight rows with eight lanes from `lane` on.
                    unsafe {
                        let from = staging.as_ptr().cast::<f32>().add(index * BLOCK_WORDS);
                        let to = block.as_mut_ptr().add(lane);
                        simd.transpose_8x8(from, size_of::<Staged>() / 4, to, S::NR);
                    }
                    for (to, staged) in block[BLOCK_WORDS * S::NR + lane..].iter_mut().zip(&staging)
                    {
                        *to = staged.scales[index];
                    }
                }
            }
        }
    });
}

#[inline(always)]
fn stage<S: Simd>(
    simd: S,
    offset: u8,
    weight: &StoredMatrix,
    row: usize,
    columns: Range<usize>,
    staged: &mut Staged,
) {
    let bytes = weight.bytes(row, columns.clone());
    for line in bytes.chunks(CACHE_LINE_BYTES) {
        simd.prefetch(line.as_ptr().wrapping_add(8 * weight.row_bytes()));
    }
    let blocks = staged.words.iter_mut().zip(&mut staged.scales);
    match weight.encoding {
        Encoding::Blocks(GgmlDType::Q8_0) => {
            for ((words, scale), block) in blocks.zip(bytes.as_chunks().0) {
                (*scale, *words) = with_offset(q8_0_block(simd, block), offset);
            }
        }
        Encoding::Blocks(GgmlDType::Q4_0) => {
            for ((words, scale), block) in blocks.zip(bytes.as_chunks().0) {
                (*scale, *words) = with_offset(q4_0_block(simd, block), offset);
            }
        }
        encoding => {
            let values = &mut [0.0; STAGING_COLUMNS][..columns.len()];
            encoding.decode(bytes, values);
            for ((words, scale), values) in blocks.zip(values.as_chunks().0) {
                *scale = quantize_block(simd, values, offset, words).0;
            }
        }
    }
    weight.scale(row, &mut staged.scales);
}

#[inline(always)]
fn with_offset((scale, mut values): (f32, [i8; BLOCK]), offset: u8) -> (f32, [f32; BLOCK_WORDS]) {
    for value in &mut values {
        *value = value.wrapping_add_unsigned(offset);
    }
    (scale, bytemuck::cast(values))
}

/// Both types start with their scale in f16.
#[inline(always)]
fn scale_of<S: Simd>(simd: S, block: &[u8]) -> f32 {
    block
        .first_chunk()
        .map_or(0.0, |start| simd.f16_to_f32(start)[0])
}

#[inline(always)]
pub(super) fn q8_0_block<S: Simd>(simd: S, block: &[u8; 2 + BLOCK]) -> (f32, [i8; BLOCK]) {
    let [_, _, values @ ..] = *block;
    (scale_of(simd, block), bytemuck::cast(values))
}

/// Its low nibbles are the first half of the values.
#[inline(always)]
fn q4_0_block<S: Simd>(simd: S, block: &[u8; 2 + BLOCK / 2]) -> (f32, [i8; BLOCK]) {
    let mut values = [0; BLOCK];
    for (index, byte) in block[2..].iter().enumerate() {
        values[index] = (byte & 15) as i8 - 8;
        values[BLOCK / 2 + index] = (byte >> 4) as i8 - 8;
    }
    (scale_of(simd, block), values)
}

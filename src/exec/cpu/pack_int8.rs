//! Packing a quantized weight into an int8 panel.
//!
//! A file's blocks of 16 or 32 values are requantized to share one scale in 128, since scaling sums
//! that often would take a quarter of the GEMM's time. That adds about as much error as `q8_0`
//! itself has, and next to nothing to a coarser type's.

use std::ops::Range;

use super::decode::decode_row;
use super::gemm::{BLOCK, BLOCK_WORDS, Layout, quantize_block};
use super::simd::{Simd, vectorized};
use crate::weights::StoredMatrix;

/// The columns that are decoded at a time: the largest block of any type.
const STAGING_COLUMNS: usize = 256;
const STAGING_BLOCKS: usize = STAGING_COLUMNS / BLOCK;

/// One block of eight rows.
#[derive(Clone, Copy, Default)]
struct Staged {
    words: [[f32; BLOCK_WORDS]; 8],
    scales: [f32; 8],
}

/// `columns` must be whole blocks of the encoding.
pub(super) fn pack_int8<S: Simd>(
    simd: S,
    layout: Layout,
    weight: StoredMatrix,
    rows: Range<usize>,
    columns: Range<usize>,
    panel: &mut [f32],
) {
    let mut values = [0.0; STAGING_COLUMNS];
    let mut staging = [Staged::default(); STAGING_BLOCKS];
    vectorized!(simd, {
        for lane in (0..S::NR).step_by(8) {
            for start in (0..columns.len()).step_by(STAGING_COLUMNS) {
                let values = &mut values[..STAGING_COLUMNS.min(columns.len() - start)];
                for (index, row) in (rows.start + lane..).take(8).enumerate() {
                    if row < rows.end {
                        decode_row(simd, &weight, row, columns.start + start, values);
                    } else {
                        values.fill(0.0);
                    }
                    for (values, staged) in values.chunks(BLOCK).zip(&mut staging) {
                        let words = &mut staged.words[index][..layout.words(values.len())];
                        staged.scales[index] =
                            quantize_block(simd, values, layout.offset(), words).0;
                    }
                }
                for (index, (values, staged)) in values.chunks(BLOCK).zip(&staging).enumerate() {
                    let block = &mut panel[layout.column_len(start + index * BLOCK) * S::NR..];
                    transpose(simd, staged, layout.words(values.len()), &mut block[lane..]);
                }
            }
        }
    });
}

/// Writes eight lanes of a panel's block. `words` is a multiple of eight.
#[inline(always)]
fn transpose<S: Simd>(simd: S, staged: &Staged, words: usize, lanes: &mut [f32]) {
    lanes[words * S::NR..][..8].copy_from_slice(&staged.scales);
    for word in (0..words.min(BLOCK_WORDS) / 8).map(|group| 8 * group) {
        // SAFETY: each staged row has these eight words, and their rows in the panel come before
        // that of the scales.
        unsafe {
            let from = staged.words.as_ptr().cast::<f32>().add(word);
            simd.transpose_8x8(
                from,
                BLOCK_WORDS,
                lanes.as_mut_ptr().add(word * S::NR),
                S::NR,
            );
        }
    }
}

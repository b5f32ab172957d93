//! Packing a weight into the GEMM's operand `B`: `panels = (scale · weight + Σ LoRA deltas)ᵀ`.
//!
//! The weight is `[n, k]`, in any encoding. Each `NR` of its rows become one f32 panel, stored
//! `[k][NR]`, and the last panel is padded with zeros. Eight rows at a time are cast or dequantized
//! into a staging buffer on the stack, and transposed from there in blocks of 8×8.
//!
//! Packed weights are never kept, so weights take no more memory than their file. Packing costs
//! about as much as four rows of the GEMM.
//!
//! The range of `k` must be whole blocks of the encoding. Reference: `Weight::merged`.

use std::ops::Range;

use super::decode::decode_row;
use super::gemm::{Fma, Format, Gemm, Layout, Lhs, MAX_NR, Update, convert_panel};
use super::matrix::MatrixMut;
use super::pack_int8::pack_int8;
use super::simd::{Simd, vectorized};
use crate::error::Result;
use crate::weights::{LoraDelta, StoredMatrix, Weight};

/// The columns of a weight that are decoded at a time.
const STAGING_COLUMNS: usize = 256;
/// The units of a LoRA's rank that are packed at a time.
const LORA_KC: usize = 32;

/// The operand `B`, before it is packed.
#[derive(Clone, Copy)]
pub(super) struct GemmWeight<'a> {
    pub stored: StoredMatrix<'a>,
    adapter_strengths: &'a [f32],
}

impl<'a> GemmWeight<'a> {
    pub fn new(weight: &'a Weight, adapter_strengths: &'a [f32]) -> Result<Self> {
        Ok(Self {
            stored: weight.stored()?,
            adapter_strengths,
        })
    }
}

/// Packs one panel in any layout. `staging` has room for it in f32.
pub(super) fn pack_as<S: Simd>(
    simd: S,
    layout: Layout,
    weight: GemmWeight,
    rows: Range<usize>,
    columns: Range<usize>,
    staging: &mut [f32],
    panel: &mut [f32],
) {
    match layout.format {
        Format::F32 => pack(simd, weight, rows, columns, panel),
        Format::Int8 { .. } => pack_int8(simd, layout, weight.stored, rows, columns, panel),
        Format::Bf16 | Format::Int16 => {
            let staging = &mut staging[..columns.len() * S::NR];
            pack(simd, weight, rows, columns, staging);
            vectorized!(simd, convert_panel(simd, layout, staging, panel));
        }
    }
}

/// Packs `rows` × `columns` of a weight in f32. Its rows become the panels' columns.
pub(super) fn pack<S: Simd>(
    simd: S,
    weight: GemmWeight,
    rows: Range<usize>,
    columns: Range<usize>,
    panels: &mut [f32],
) {
    pack_stored(simd, weight.stored, rows.clone(), columns.clone(), panels);
    let panel_len = columns.len() * S::NR;
    for delta in weight.stored.deltas {
        let first_rows = rows.clone().step_by(S::NR);
        for (first_row, panel) in first_rows.zip(panels.chunks_mut(panel_len)) {
            let panel_rows = first_row..rows.end.min(first_row + S::NR);
            add_lora_delta(simd, weight, delta, panel_rows, columns.start, panel);
        }
    }
}

/// Adds `strength · downᵀ · upᵀ` to one panel, which costs as much as `rank` more rows of the GEMM.
fn add_lora_delta<S: Simd>(
    simd: S,
    weight: GemmWeight,
    delta: &LoraDelta,
    rows: Range<usize>,
    first_column: usize,
    panel: &mut [f32],
) {
    let strength = weight.adapter_strengths[delta.adapter];
    let down_stride = weight.stored.columns;
    let mut up_panel = [0.0; LORA_KC * MAX_NR];
    for k in (0..delta.rank).step_by(LORA_KC) {
        let kc = LORA_KC.min(delta.rank - k);
        for (lane, row) in rows.clone().enumerate() {
            let up_row = &delta.up[row * delta.rank + k..][..kc];
            for (to, value) in up_panel[lane..].iter_mut().step_by(S::NR).zip(up_row) {
                *to = value * strength;
            }
        }
        let down = Lhs::column_major(&delta.down[k * down_stride + first_column..], down_stride);
        let c = MatrixMut::new(panel, S::NR);
        Fma(simd).multiply(down, &up_panel, kc, c, Update::Accumulate);
    }
}

/// Packs a weight without its LoRAs.
fn pack_stored<S: Simd>(
    simd: S,
    weight: StoredMatrix,
    rows: Range<usize>,
    columns: Range<usize>,
    panels: &mut [f32],
) {
    let kc = columns.len();
    let padded_rows = rows.len().next_multiple_of(S::NR);
    assert!(panels.len() >= padded_rows * kc);
    let mut staging = [[0.0; STAGING_COLUMNS]; 8];
    vectorized!(simd, {
        for group in (0..padded_rows).step_by(8) {
            let group_offset = group / S::NR * kc * S::NR + group % S::NR;
            for start in (0..kc).step_by(STAGING_COLUMNS) {
                let len = STAGING_COLUMNS.min(kc - start);
                let first_column = columns.start + start;
                for (row, to) in (rows.start + group..).zip(&mut staging) {
                    if row < rows.end {
                        decode_row(simd, &weight, row, first_column, &mut to[..len]);
                    } else {
                        to.fill(0.0);
                    }
                }
                let to = &mut panels[group_offset + start * S::NR..];
                for block in 0..len / 8 {
                    let k = 8 * block;
                    // SAFETY: the staging buffer has eight rows of at least `k + 8`, and the
                    // assertion covers the panels.
                    unsafe {
                        let from = staging.as_ptr().cast::<f32>().add(k);
                        let to = to.as_mut_ptr().add(k * S::NR);
                        simd.transpose_8x8(from, STAGING_COLUMNS, to, S::NR);
                    }
                }
                for k in len / 8 * 8..len {
                    for (to, row) in to[k * S::NR..].iter_mut().zip(&staging) {
                        *to = row[k];
                    }
                }
            }
        }
    });
}

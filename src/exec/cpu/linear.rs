//! `out = epilogue(x · weightᵀ + bias)`.
//!
//! `x` is `[m, k]` and `weight` is `[n, k]`, in any encoding. A task owns a block of `out` of up to
//! `MC` × `NC`. For each `KC` of the depth it packs its share of the weight into L2, and runs the
//! macrokernel on all its rows of `x`. Any sizes. Reference: `linear` in `ops::reference`.

use super::epilogue::FusedEpilogue;
use super::gemm::{Lhs, Update, macrokernel};
use super::memory::{Matrix, MatrixMut};
use super::pack::{GemmWeight, pack};
use super::simd::Simd;
use super::split::{Grid, Split};
use super::workers::Workers;
use crate::error::Result;
use crate::ops::{Epilogue, Linear};

/// `KC` × `NC` of packed weights take 240 KiB, half of a small L2.
const KC: usize = 384;
const NC: usize = 160;
/// Rows over which a task spreads the cost of packing.
const MC: usize = 1536;

pub(super) fn linear<S: Simd>(
    simd: S,
    workers: &mut Workers,
    x: Matrix,
    layer: &Linear,
    adapter_strengths: &[f32],
    epilogue: &Epilogue<Matrix>,
    mut out: MatrixMut,
) -> Result<()> {
    let epilogue = FusedEpilogue::new(layer.bias.as_ref(), epilogue, &out)?;
    // The parts of a fused weight lie apart, in their files.
    let mut first_column = 0;
    for segment in layer.weight.segments() {
        let weight = GemmWeight::new(segment, adapter_strengths)?;
        let end = first_column + segment.dims()[0];
        let out = out.view(0..out.rows(), first_column..end);
        gemm(simd, workers, x, weight, &epilogue, first_column, out)?;
        first_column = end;
    }
    Ok(())
}

/// `out` holds the result's columns from `first_column` on.
fn gemm<S: Simd>(
    simd: S,
    workers: &mut Workers,
    x: Matrix,
    weight: GemmWeight,
    epilogue: &FusedEpilogue,
    first_column: usize,
    out: MatrixMut,
) -> Result<()> {
    let depths = Split::new(x.width(), weight.stored.encoding.block_size().max(32), KC);
    let grid = workers.balance(
        Grid {
            rows: Split::new(out.rows(), S::MR, MC),
            columns: Split::new(out.columns(), S::NR, NC),
        },
        2 * x.width(),
    );
    let scratch_len = depths.max_len() * grid.columns.max_len();
    workers.run_grid(out, grid, scratch_len, |rows, columns, mut out, panels| {
        let column = first_column + columns.start;
        for depth in depths.iter() {
            pack(simd, weight, columns.clone(), depth.clone(), panels);
            let is_last = depth.end == x.width();
            for strip in Split::new(rows.len(), 1, 2 * S::MR).iter() {
                let first_row = rows.start + strip.start;
                if is_last {
                    for row in first_row..first_row + strip.len() {
                        epilogue.prefetch(simd, row, column, columns.len());
                    }
                }
                let a = Lhs::row_major(&x.data[first_row * x.stride + depth.start..], x.stride);
                let c = out.view(strip.clone(), 0..columns.len());
                let update = Update::for_block_at(depth.start);
                macrokernel(simd, a, panels, depth.len(), c, update);
                if is_last {
                    epilogue.apply(simd, first_row, column, out.view(strip, 0..columns.len()));
                }
            }
        }
    })
}

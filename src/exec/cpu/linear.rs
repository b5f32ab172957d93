//! `out = finish(x · weightᵀ + bias)`.
//!
//! A task owns a block of `out`. For each slice of the depth it widens its share of the weight
//! into L2, and runs all its rows of `x` past it.

use super::finish::Finisher;
use super::memory::{Block, View};
use super::product::{Left, multiply, pack};
use super::simd::Simd;
use super::workers::{Cuts, Workers};
use crate::error::Result;
use crate::ops::{Finish, Linear};

/// `DEPTH` × `COLUMNS` of widened weights take 240 KiB, half of a small L2.
const DEPTH: usize = 384;
const COLUMNS: usize = 160;
/// Rows over which a task spreads the cost of widening.
const ROWS: usize = 1536;

pub(super) fn linear<S: Simd>(
    s: S,
    workers: &mut Workers,
    x: View,
    layer: &Linear,
    finish: &Finish<View>,
    out: Block,
) -> Result<()> {
    let weight = layer.weight.stored()?;
    let finisher = Finisher::new(layer.bias.as_ref(), finish, &out)?;
    let depths = Cuts::new(x.width(), weight.encoding.block().max(32), DEPTH);
    let grid = workers.balance(
        Cuts::new(out.rows(), S::ROWS, ROWS),
        Cuts::new(out.columns(), S::PANEL, COLUMNS),
        2 * x.width(),
        16,
    );
    workers.run_grid(out, grid, depths.longest() * grid.1.longest(), |rows, columns, mut out, panels| {
        for depth in depths.iter() {
            pack(s, weight, columns.clone(), depth.clone(), panels);
            let last = depth.end == x.width();
            for strip in Cuts::new(rows.len(), 1, 2 * S::ROWS).iter() {
                let row = rows.start + strip.start;
                if last {
                    (row..row + strip.len()).for_each(|row| finisher.prefetch(s, row, columns.start, columns.len()));
                }
                let a = Left::rows(&x.data[row * x.width() + depth.start..], x.width());
                multiply(s, a, panels, depth.len(), out.part(strip.clone(), 0..columns.len()), depth.start > 0);
                if last {
                    finisher.block(s, row, columns.start, out.part(strip, 0..columns.len()));
                }
            }
        }
    })
}

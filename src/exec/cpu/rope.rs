//! RoPE (Su et al. 2021): `(a, b) → (a·cos θ − b·sin θ, a·sin θ + b·cos θ)` for each pair.
//!
//! `x` is `[batch, tokens, heads · head_dim]`. `table` has a row for each token, with each pair's
//! cosine and then each pair's sine. The loops are scalar, and the compiler vectorizes them.
//!
//! Any even head dim. Reference: `rope` in `ops::reference`.

use super::matrix::MatrixMut;
use super::memory::Matrix;
use super::simd::{Simd, vectorized};
use super::workers::Workers;
use crate::error::Result;
use crate::ops::RopeLayout;

pub(super) fn rope<S: Simd>(
    simd: S,
    workers: &mut Workers,
    x: Matrix,
    table: Matrix,
    layout: RopeLayout,
    out: MatrixMut,
) -> Result<()> {
    let head_dim = table.width();
    workers.run_rows(out, |rows, mut out| {
        vectorized!(simd, {
            for (index, row) in rows.enumerate() {
                let (cosines, sines) = table.row(row % table.rows()).split_at(head_dim / 2);
                let heads = x.row(row).chunks(head_dim);
                for (from, to) in heads.zip(out.row(index).chunks_mut(head_dim)) {
                    if layout == RopeLayout::Interleaved {
                        rotate_interleaved(from, cosines, sines, to);
                    } else {
                        rotate_halves(from, cosines, sines, to);
                    }
                }
            }
        });
    })
}

/// Pairs element `2i` with `2i + 1`.
#[inline(always)]
fn rotate_interleaved(from: &[f32], cosines: &[f32], sines: &[f32], to: &mut [f32]) {
    let (from, _) = from.as_chunks();
    let (to, _) = to.as_chunks_mut();
    let angles = cosines.iter().zip(sines);
    for ((to, &pair), (&cos, &sin)) in to.iter_mut().zip(from).zip(angles) {
        *to = rotate(pair, cos, sin);
    }
}

/// Pairs element `i` with `i + head_dim / 2`.
#[inline(always)]
fn rotate_halves(from: &[f32], cosines: &[f32], sines: &[f32], to: &mut [f32]) {
    let half = cosines.len();
    let (low, high) = to.split_at_mut(half);
    let sines = &sines[..half];
    let high = &mut high[..half];
    for i in 0..half {
        let [a, b] = rotate([from[i], from[half + i]], cosines[i], sines[i]);
        low[i] = a;
        high[i] = b;
    }
}

#[inline(always)]
fn rotate([a, b]: [f32; 2], cos: f32, sin: f32) -> [f32; 2] {
    [a * cos - b * sin, a * sin + b * cos]
}

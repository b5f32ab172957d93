//! `softmax(q · kᵀ / √size) · v`, a block of keys at a time (Dao et al. 2022), so that memory does
//! not grow with the square of the length.
//!
//! Both products are computed transposed, with queries along the vector lanes: `sᵀ = k · qᵀ` and
//! `oᵀ += vᵀ · pᵀ`. The softmax then needs no sum across lanes, its result is already a panel for
//! the second product, and a head size such as 40 wastes no lanes.

use std::f32::consts::LOG2_E;

use super::memory::{Block, View, carve};
use super::product::{Left, multiply};
use super::simd::{Simd, Vector, vectorised};
use super::workers::{Cuts, Workers};
use crate::error::Result;
use crate::ops::Heads;

/// Keys per block: a panel's scores and the block's keys and values then stay in L1 or L2.
const KEYS: usize = 96;
/// Elements in a task's queries, which with their sums take 256 KiB.
const QUERY_ELEMENTS: usize = 1 << 15;

pub(super) fn attention<S: Simd>(
    s: S,
    workers: &mut Workers,
    [queries, keys, values]: [View; 3],
    bias: Option<View>,
    heads: Heads,
    out: Block,
) -> Result<()> {
    let (batch, size) = (queries.dims[0], queries.width() / heads.count);
    let (query_count, key_count) = (queries.rows() / batch, keys.rows() / batch);
    // A causal block's end decides where its keys are cut, and so how their sums are rounded.
    let paced = if heads.causal { usize::MAX } else { (workers.grain() / (4 * key_count * size) as f64) as usize };
    let blocks =
        Cuts::new(query_count, S::PANEL, (QUERY_ELEMENTS / size).min(if heads.causal { 128 } else { 512 }).min(paced));
    // Scores are kept in units of log₂, for `exp2`.
    let scale = LOG2_E * heads.scale(size);
    let sharing = queries.width() / keys.width();
    // An odd number of cache lines between rows, so that a column of them spreads over the cache's sets.
    let stride = (size.div_ceil(16) | 1) * 16;
    let scratch_len = blocks.longest() * (2 * size + 2) + KEYS * (2 * stride + S::PANEL);
    workers.run(batch * heads.count * blocks.count, scratch_len, |task, mut scratch| {
        let (picture, head) = (task / (heads.count * blocks.count), task / blocks.count % heads.count);
        let (block, columns) = (blocks.get(task % blocks.count), head * size..(head + 1) * size);
        let rows = picture * query_count + block.start..picture * query_count + block.end;
        let padded = block.len().next_multiple_of(S::PANEL);
        let [q, sums, peaks, totals, k, v, scores] =
            [padded * size, padded * size, padded, padded, KEYS * stride, KEYS * stride, KEYS * S::PANEL]
                .map(|len| carve(&mut scratch, len));
        // Where query `i`'s column starts within the panels.
        let lane = |i: usize| i / S::PANEL * size * S::PANEL + i % S::PANEL;
        q[(padded - S::PANEL) * size..].fill(0.0);
        for (i, row) in rows.clone().enumerate() {
            for (d, value) in queries.row(row)[columns.clone()].iter().enumerate() {
                q[lane(i) + d * S::PANEL] = value * scale;
            }
        }
        sums.fill(0.0);
        totals.fill(0.0);
        peaks.fill(f32::MIN);

        let visible = if heads.causal { block.end.min(key_count) } else { key_count };
        for span in Cuts::new(visible, S::ROWS, KEYS).iter() {
            for (i, key) in span.clone().enumerate() {
                let row = picture * key_count + key;
                k[i * stride..][..size].copy_from_slice(&keys.row(row)[head / sharing * size..][..size]);
                v[i * stride..][..size].copy_from_slice(&values.row(row)[head / sharing * size..][..size]);
            }
            let scores = &mut scores[..span.len() * S::PANEL];
            for first in (0..padded).step_by(S::PANEL) {
                multiply(s, Left::rows(k, stride), &q[first * size..], size, Block::new(scores, S::PANEL), false);
                if let Some(bias) = bias {
                    for (lane, query) in (block.start + first..block.end).take(S::PANEL).enumerate() {
                        let terms = &bias.row(head * query_count + query)[span.clone()];
                        scores[lane..]
                            .iter_mut()
                            .step_by(S::PANEL)
                            .zip(terms)
                            .for_each(|(score, term)| *score += term * LOG2_E);
                    }
                }
                if heads.causal {
                    for (key, scores) in span.clone().zip(scores.chunks_mut(S::PANEL)) {
                        scores[..key.saturating_sub(block.start + first).min(S::PANEL)].fill(f32::NEG_INFINITY);
                    }
                }
                let sums = &mut sums[first * size..][..size * S::PANEL];
                soften(s, scores, &mut peaks[first..], &mut totals[first..], sums);
                multiply(s, Left::columns(v, stride), scores, span.len(), Block::new(sums, S::PANEL), true);
            }
        }

        // SAFETY: no other task has both these queries and this head.
        let mut out = unsafe { out.share(rows, columns) };
        for (i, total) in totals.iter().enumerate().take(block.len()) {
            let factor = total.recip();
            out.row(i).iter_mut().enumerate().for_each(|(d, to)| *to = sums[lane(i) + d * S::PANEL] * factor);
        }
    })
}

/// Turns a panel of scores into weights relative to each query's highest score so far, and rescales
/// what earlier blocks have summed to match (Milakov and Gimelshein 2018).
fn soften<S: Simd>(s: S, scores: &mut [f32], peaks: &mut [f32], totals: &mut [f32], sums: &mut [f32]) {
    vectorised!(s, {
        let old = [s.load(peaks), s.load(&peaks[S::LANES..])];
        let mut peak = old;
        for row in scores.chunks_exact(S::PANEL) {
            peak = [peak[0].max(s.load(row)), peak[1].max(s.load(&row[S::LANES..]))];
        }
        let fade = [s.exp2(old[0] - peak[0]), s.exp2(old[1] - peak[1])];
        let mut total = [s.load(totals) * fade[0], s.load(&totals[S::LANES..]) * fade[1]];
        for row in scores.chunks_exact_mut(S::PANEL) {
            for half in 0..2 {
                let weight = s.exp2(s.load(&row[half * S::LANES..]) - peak[half]);
                s.store(&mut row[half * S::LANES..], weight);
                total[half] = total[half] + weight;
            }
        }
        for row in sums.chunks_exact_mut(S::PANEL) {
            for (lanes, fade) in row.chunks_exact_mut(S::LANES).zip(fade) {
                s.store(lanes, s.load(lanes) * fade);
            }
        }
        for half in 0..2 {
            s.store(&mut peaks[half * S::LANES..], peak[half]);
            s.store(&mut totals[half * S::LANES..], total[half]);
        }
    });
}

//! Group, layer and RMS normalisation.

use std::ops::Range;

use super::finish::{Spread, activate};
use super::memory::{Block, View};
use super::simd::{Simd, Vector, vectorised};
use super::workers::{Cuts, Workers};
use crate::error::Result;
use crate::ops::{Activation, GroupNorm, Modulation, Norm};
use crate::weights::Weight;

/// Rows whose statistics are summed in f32 before they are merged in f64.
const RUN: usize = 512;

/// Two passes over `x`: one for the statistics, and one for `activation(x · scale + shift)`.
pub(super) fn group_norm<S: Simd>(
    s: S,
    workers: &mut Workers,
    x: View,
    layer: &GroupNorm,
    activation: Option<Activation>,
    out: Block,
) -> Result<()> {
    let (batch, channels) = (x.dims[0], x.width());
    let pixels = x.rows() / batch;
    let runs = Cuts::new(pixels, 1, RUN);
    let rows_of = |task: usize| {
        let (first, run) = (task / runs.count * pixels, runs.get(task % runs.count));
        first + run.start..first + run.end
    };
    let mut moments = vec![0.0; batch * runs.count * 2 * channels];
    let grid = (Cuts::new(batch * runs.count, 1, 1), Cuts::whole(2 * channels));
    workers.run_grid(Block::new(&mut moments, 2 * channels), grid, 0, |task, _, mut part, _| {
        sum_moments(s, x, rows_of(task.start), part.row(0));
    })?;

    let (weight, bias) = (layer.weight.to_vec()?, layer.bias.to_vec()?);
    let size = channels / layer.groups;
    let (mut scales, mut shifts) = (Vec::new(), Vec::new());
    for (picture, group) in (0..batch * layer.groups).map(|i| (i / layer.groups, i % layer.groups)) {
        let members = group * size..(group + 1) * size;
        let (mut sum, mut squares) = (0.0, 0.0);
        for task in picture * runs.count..(picture + 1) * runs.count {
            let (rows, moments) = (rows_of(task), &moments[task * 2 * channels..]);
            for channel in members.clone() {
                let [pivot, first, second] =
                    [x.row(rows.start)[channel], moments[channel], moments[channels + channel]].map(f64::from);
                sum += first + rows.len() as f64 * pivot;
                squares += second + pivot * (2.0 * first + rows.len() as f64 * pivot);
            }
        }
        let count = (pixels * size) as f64;
        let mean = sum / count;
        let deviation = ((squares / count - mean * mean).max(0.0) + f64::from(layer.eps)).sqrt();
        for channel in members {
            let scale = f64::from(weight[channel]) / deviation;
            scales.push(scale as f32);
            shifts.push((f64::from(bias[channel]) - mean * scale) as f32);
        }
    }

    let (scales, shifts) = (&scales, &shifts);
    workers.run_rows(out, |rows, mut part| {
        vectorised!(s, {
            for (index, row) in rows.enumerate() {
                let of_picture = row / pixels * channels..(row / pixels + 1) * channels;
                let (scales, shifts) = (&scales[of_picture.clone()], &shifts[of_picture]);
                let (from, to) = (x.row(row), &mut part.row(index)[..channels]);
                for i in (0..channels).step_by(S::LANES) {
                    let y = s.load(&from[i..]).mul_add(s.load(&scales[i..]), s.load(&shifts[i..]));
                    s.store(&mut to[i..], activate(s, activation, y));
                }
            }
        });
    })
}

/// Adds each channel's sum, then its sum of squares, to `moments`. Both are taken about the first
/// row's value, so that a mean far from zero costs no precision.
fn sum_moments<S: Simd>(s: S, x: View, rows: Range<usize>, moments: &mut [f32]) {
    let (pivots, (sums, squares)) = (x.row(rows.start), moments.split_at_mut(x.width()));
    vectorised!(s, {
        for row in x.data[rows.start * x.width()..rows.end * x.width()].chunks_exact(x.width()) {
            for i in (0..row.len()).step_by(S::LANES) {
                let offset = s.load(&row[i..]) - s.load(&pivots[i..]);
                let (sum, square) = (s.load(&sums[i..]) + offset, offset.mul_add(offset, s.load(&squares[i..])));
                s.store(&mut sums[i..], sum);
                s.store(&mut squares[i..], square);
            }
        }
    });
}

pub(super) fn norm<S: Simd>(
    s: S,
    workers: &mut Workers,
    x: View,
    layer: &Norm,
    modulation: Option<Modulation<View>>,
    out: Block,
) -> Result<()> {
    let or_all =
        |weight: &Option<Weight>, value| weight.as_ref().map_or_else(|| Ok(vec![value; layer.width]), Weight::to_vec);
    let (weight, bias) = (&or_all(&layer.weight, 1.0)?, &or_all(&layer.bias, 0.0)?);
    let modulation = modulation.map(|by| [by.scale, by.shift].map(|view| Spread::new(view, x.rows())));
    workers.run_rows(out, |rows, mut part| {
        vectorised!(s, {
            for (index, row) in rows.enumerate() {
                let by = modulation.map(|[scale, shift]| (scale.row(row), shift.row(row)));
                for (from, to) in x.row(row).chunks(layer.width).zip(part.row(index).chunks_mut(layer.width)) {
                    let factor = s.splat((centre(s, from, layer.centred, to) + layer.eps).sqrt().recip());
                    for i in (0..to.len()).step_by(S::LANES) {
                        let mut y = (s.load(&to[i..]) * factor).mul_add(s.load(&weight[i..]), s.load(&bias[i..]));
                        if let Some((scale, shift)) = by {
                            y = y.mul_add(s.load(&scale[i..]), y + s.load(&shift[i..]));
                        }
                        s.store(&mut to[i..], y);
                    }
                }
            }
        });
    })
}

/// Copies `from`, less its mean if `centred`, and gives the copy's mean square.
#[inline(always)]
fn centre<S: Simd>(s: S, from: &[f32], centred: bool, to: &mut [f32]) -> f32 {
    let mut sum = s.splat(0.0);
    for lanes in from.chunks(S::LANES).filter(|_| centred) {
        sum = sum + s.load(lanes);
    }
    let mean = s.splat(s.lanes(sum).iter().sum::<f32>() / from.len() as f32);
    let mut squares = s.splat(0.0);
    for (to, from) in to.chunks_mut(S::LANES).zip(from.chunks(S::LANES)) {
        s.store(to, s.load(from) - mean);
        // Read back, so that the lanes past the end are zero.
        squares = s.load(to).mul_add(s.load(to), squares);
    }
    s.lanes(squares).iter().sum::<f32>() / from.len() as f32
}

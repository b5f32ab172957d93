//! Group, layer and RMS normalization: `y = (x − mean) / √(variance + eps) · weight + bias`, where
//! RMS normalization takes the mean to be zero.
//!
//! `x` is channels-last. Group normalization makes two passes over it: one for the statistics, and
//! one for `activation(x · scale + shift)`. Layer and RMS normalization work on a row at a time, in
//! cache, and fuse the modulation `y · (1 + scale) + shift` and the activation.
//!
//! Any sizes. The order of the sums does not depend on the number of threads.
//! Reference: `group_norm` and `norm` in `ops::reference`.

use std::ops::Range;

use super::epilogue::{BroadcastRows, activate};
use super::matrix::MatrixMut;
use super::memory::Matrix;
use super::simd::{Simd, Vector, vectorized};
use super::split::{Grid, Split};
use super::workers::Workers;
use crate::error::Result;
use crate::ops::{Activation, GroupNorm, Modulation, Norm, NormKind};
use crate::weights::Weight;

/// The rows whose moments are summed in f32, before the chunks are merged in f64.
const CHUNK_ROWS: usize = 512;

pub(super) fn group_norm<S: Simd>(
    simd: S,
    workers: &mut Workers,
    x: Matrix,
    layer: &GroupNorm,
    activation: Option<Activation>,
    out: MatrixMut,
) -> Result<()> {
    let batch = x.dims[0];
    let channels = x.width();
    let pixels = x.rows() / batch;
    let moments = Moments::compute(simd, workers, x)?;

    let weight = layer.weight.to_vec()?;
    let bias = layer.bias.to_vec()?;
    let group_size = channels / layer.groups;
    // Both are `[batch, channels]`.
    let mut scales = Vec::new();
    let mut shifts = Vec::new();
    for image in 0..batch {
        for group in 0..layer.groups {
            let group_channels = group * group_size..(group + 1) * group_size;
            let Statistics { mean, variance } = moments.merge(image, group_channels.clone());
            let deviation = (variance + f64::from(layer.eps)).sqrt();
            for channel in group_channels {
                let scale = f64::from(weight[channel]) / deviation;
                scales.push(scale as f32);
                shifts.push((f64::from(bias[channel]) - mean * scale) as f32);
            }
        }
    }

    let scales = &scales;
    let shifts = &shifts;
    workers.run_rows(out, |rows, mut out| {
        vectorized!(simd, {
            for (index, row) in rows.enumerate() {
                let image = row / pixels;
                let scales = &scales[image * channels..][..channels];
                let shifts = &shifts[image * channels..][..channels];
                let from = x.row(row);
                let to = &mut out.row(index)[..channels];
                for i in (0..channels).step_by(S::LANES) {
                    let input = simd.load(&from[i..]);
                    let y = input.mul_add(simd.load(&scales[i..]), simd.load(&shifts[i..]));
                    simd.store(&mut to[i..], activate(simd, activation, y));
                }
            }
        });
    })
}

struct Statistics {
    mean: f64,
    variance: f64,
}

/// Each channel's sum and sum of squares, for each chunk of each image's pixels. Both are taken
/// about a pivot, the chunk's first pixel, so that a mean far from zero costs no precision.
struct Moments<'a> {
    x: Matrix<'a>,
    pixels: usize,
    /// The chunks of one image.
    chunks: Split,
    /// `[batch · chunks, 2, channels]`.
    sums: Vec<f32>,
}

impl<'a> Moments<'a> {
    fn compute<S: Simd>(simd: S, workers: &mut Workers, x: Matrix<'a>) -> Result<Self> {
        let batch = x.dims[0];
        let pixels = x.rows() / batch;
        let chunks = Split::new(pixels, 1, CHUNK_ROWS);
        let width = 2 * x.width();
        let mut sums = vec![0.0; batch * chunks.count * width];
        let grid = Grid {
            rows: Split::new(batch * chunks.count, 1, 1),
            columns: Split::whole(width),
        };
        let out = MatrixMut::new(&mut sums, width);
        workers.run_grid(out, grid, 0, |mut block, _, _| {
            let rows = chunk_rows(chunks, pixels, block.rows.start);
            sum_moments(simd, x, rows, block.out.row(0));
            Ok(())
        })?;
        Ok(Self {
            x,
            pixels,
            chunks,
            sums,
        })
    }

    /// The statistics of a group of channels of one image.
    fn merge(&self, image: usize, group: Range<usize>) -> Statistics {
        let channels = self.x.width();
        let mut sum = 0.0;
        let mut squares = 0.0;
        for chunk in image * self.chunks.count..(image + 1) * self.chunks.count {
            let rows = chunk_rows(self.chunks, self.pixels, chunk);
            let row_count = rows.len() as f64;
            let pivots = self.x.row(rows.start);
            let sums = &self.sums[chunk * 2 * channels..];
            for channel in group.clone() {
                let pivot = f64::from(pivots[channel]);
                let first_moment = f64::from(sums[channel]);
                let second_moment = f64::from(sums[channels + channel]);
                sum += first_moment + row_count * pivot;
                squares += second_moment + pivot * (2.0 * first_moment + row_count * pivot);
            }
        }
        let count = (self.pixels * group.len()) as f64;
        let mean = sum / count;
        let variance = (squares / count - mean * mean).max(0.0);
        Statistics { mean, variance }
    }
}

/// The rows of `x` in a chunk. Chunks are numbered through the batch.
fn chunk_rows(chunks: Split, pixels: usize, chunk: usize) -> Range<usize> {
    let first_row = chunk / chunks.count * pixels;
    let within_image = chunks.get(chunk % chunks.count);
    first_row + within_image.start..first_row + within_image.end
}

/// Adds each channel's sum, then its sum of squares, to `moments`, about the first row's value.
fn sum_moments<S: Simd>(simd: S, x: Matrix, rows: Range<usize>, moments: &mut [f32]) {
    let pivots = x.row(rows.start);
    let (sums, squares) = moments.split_at_mut(x.width());
    vectorized!(simd, {
        for row in rows {
            let row = x.row(row);
            for i in (0..row.len()).step_by(S::LANES) {
                let offset = simd.load(&row[i..]) - simd.load(&pivots[i..]);
                let sum = simd.load(&sums[i..]) + offset;
                let square = offset.mul_add(offset, simd.load(&squares[i..]));
                simd.store(&mut sums[i..], sum);
                simd.store(&mut squares[i..], square);
            }
        }
    });
}

/// Layer or RMS normalization of each `layer.size` consecutive channels.
pub(super) fn norm<S: Simd>(
    simd: S,
    workers: &mut Workers,
    x: Matrix,
    layer: &Norm,
    modulation: Option<Modulation<Matrix>>,
    activation: Option<Activation>,
    out: MatrixMut,
) -> Result<()> {
    let weight = &read_or_fill(layer.weight.as_ref(), 1.0, layer.size)?;
    let bias = &read_or_fill(layer.bias.as_ref(), 0.0, layer.size)?;
    let modulation = modulation.map(|modulation| Modulation {
        scale: BroadcastRows::new(modulation.scale, x.rows()),
        shift: BroadcastRows::new(modulation.shift, x.rows()),
    });
    let modulation = modulation.as_ref();
    workers.run_rows(out, |rows, mut out| {
        vectorized!(simd, {
            for (index, row) in rows.enumerate() {
                let modulation = modulation.map(|modulation| Modulation {
                    scale: modulation.scale.row(row),
                    shift: modulation.shift.row(row),
                });
                let inputs = x.row(row).chunks(layer.size);
                for (from, to) in inputs.zip(out.row(index).chunks_mut(layer.size)) {
                    let variance = center(simd, from, layer.kind, to);
                    let normalizer = simd.splat((variance + layer.eps).sqrt().recip());
                    for i in (0..to.len()).step_by(S::LANES) {
                        let normalized = simd.load(&to[i..]) * normalizer;
                        let mut y =
                            normalized.mul_add(simd.load(&weight[i..]), simd.load(&bias[i..]));
                        if let Some(Modulation { scale, shift }) = modulation {
                            y = y.mul_add(simd.load(&scale[i..]), y + simd.load(&shift[i..]));
                        }
                        simd.store(&mut to[i..], activate(simd, activation, y));
                    }
                }
            }
        });
    })
}

fn read_or_fill(weight: Option<&Weight>, default: f32, len: usize) -> Result<Vec<f32>> {
    match weight {
        Some(weight) => weight.to_vec(),
        None => Ok(vec![default; len]),
    }
}

/// Copies `from`, less its mean for layer normalization, and returns the copy's mean square.
#[inline(always)]
fn center<S: Simd>(simd: S, from: &[f32], kind: NormKind, to: &mut [f32]) -> f32 {
    let mut sum = simd.splat(0.0);
    if kind == NormKind::Layer {
        for lanes in from.chunks(S::LANES) {
            sum = sum + simd.load(lanes);
        }
    }
    let mean = simd.splat(simd.to_array(sum).iter().sum::<f32>() / from.len() as f32);
    let mut squares = simd.splat(0.0);
    for (to, from) in to.chunks_mut(S::LANES).zip(from.chunks(S::LANES)) {
        simd.store(to, simd.load(from) - mean);
        // Read back, so that the lanes past the end are zero.
        squares = simd.load(to).mul_add(simd.load(to), squares);
    }
    simd.to_array(squares).iter().sum::<f32>() / from.len() as f32
}

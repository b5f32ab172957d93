//! 3×3 convolution by Winograd's F(4×4, 3×3) (Lavin and Gray 2016): `Y = Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A`.
//!
//! A 4×4 tile of the output costs 36 products per pair of channels in place of 144, as 36
//! independent matrix products, one for each *position* of the transformed 6×6 tile. The result
//! is within about 1e-5 of the direct sum.
//!
//! Upsampling is folded in. A line of a doubled picture reads `a b b c c d`, on which the third row
//! of Bᵀ is zero, so 11 of the positions vanish and the doubled picture is never stored.
//!
//! Tiles go in *waves*. The threads first transform a wave's input into shared memory; then each
//! task takes some tiles and output channels, and transforms its weights as it goes, since keeping
//! them transformed would take eight times the memory of an f16 file.

use std::ops::Range;

use super::conv::Padded;
use super::finish::Finisher;
use super::memory::{Block, Buffer, View, carve};
use super::product::{Left, multiply, pack};
use super::simd::{MAX_LANES, Simd, Vector, vectorised};
use super::workers::{Cuts, Workers};
use crate::error::Result;
use crate::ops::Finish;
use crate::weights::Stored;

/// Tiles over which a task spreads the cost of transforming its weights.
const TILES: usize = 264;
/// Added to the distance between positions, so that the 36 do not compete for one cache set.
const SKEW: usize = 16;
/// Input channels whose weights are widened at a time, in L1.
const WIDENED: usize = 32;

pub(super) fn suits(input: Padded) -> bool {
    input.layer.stride == 1 && input.layer.lead == 1 && input.x.width().is_multiple_of(MAX_LANES)
}

/// About the shared memory that a convolution of these shapes takes, in elements.
pub(super) fn shared_len(x: &[usize], out: &[usize], threads: usize) -> usize {
    let tiles = out[0] * out[1].div_ceil(4) * out[2].div_ceil(4);
    36 * x[3] * Cuts::new(tiles, 1, TILES * threads.div_ceil(out[3].div_ceil(64))).longest()
}

pub(super) fn conv<S: Simd>(
    s: S,
    workers: &mut Workers,
    shared: &mut Buffer,
    input: Padded,
    finish: &Finish<View>,
    out: Block,
) -> Result<()> {
    let weight = input.layer.weight.stored()?;
    let finisher = Finisher::new(input.layer.bias.as_ref(), finish, &out)?;
    let tiling = Tiling::new(input);
    let (channels, depth) = (input.x.width(), tiling.depth);
    let widest = if tiling.count <= 32 { S::PANEL } else { 64 };
    let outputs = Cuts::new(out.columns(), S::PANEL, widest);
    let zeros = vec![0.0; channels];
    for wave in Cuts::new(tiling.count, 1, TILES * workers.threads().div_ceil(outputs.count)).iter() {
        // One row for each slice of the depth and position, holding `[tile][depth]`.
        let stride = wave.len() * depth + SKEW;
        let inputs = shared.get(channels / depth * 36 * stride)?;
        let all = Block::new(inputs, stride);
        let grid = (Cuts::whole(all.rows()), Cuts::new(wave.len() * depth, depth, depth * (4096 / channels)));
        workers.run_grid(all, grid, 0, |_, columns, part, _| {
            tiling.transform_inputs(s, wave.start + columns.start / depth, &zeros, part);
        })?;

        let (tiles, outputs) = workers.balance(Cuts::new(wave.len(), 1, TILES), outputs, 72 * channels, 16);
        let (weights_stride, sums_stride) =
            (depth * outputs.longest() + SKEW, tiles.longest() * outputs.longest() + SKEW);
        let scratch_len = 36 * (weights_stride + sums_stride) + 9 * WIDENED * S::PANEL;
        workers.run(tiles.count * outputs.count, scratch_len, |task, mut scratch| {
            let (tiles, outputs) = (tiles.get(task / outputs.count), outputs.get(task % outputs.count));
            let (weights, sums) = (carve(&mut scratch, 36 * weights_stride), carve(&mut scratch, 36 * sums_stride));
            let width = outputs.len().next_multiple_of(S::PANEL);
            for slice in 0..channels / depth {
                let channels = slice * depth..(slice + 1) * depth;
                transform_weights(s, weight, outputs.clone(), channels, scratch, Block::new(weights, weights_stride));
                for position in (0..36).filter(|&position| tiling.has(position)) {
                    let a = Left::rows(&inputs[(slice * 36 + position) * stride + tiles.start * depth..], depth);
                    let c = Block::new(&mut sums[position * sums_stride..][..tiles.len() * width], width);
                    multiply(s, a, &weights[position * weights_stride..], depth, c, slice > 0);
                }
            }
            let tiles = wave.start + tiles.start..wave.start + tiles.end;
            // SAFETY: no other task has both these tiles and these output channels.
            unsafe { tiling.transform_outputs(s, Block::new(sums, sums_stride), tiles, outputs, &finisher, &out) };
        })?;
    }
    Ok(())
}

/// The output's 4×4 tiles, numbered along rows and through the batch.
struct Tiling<'a> {
    input: Padded<'a>,
    height: usize,
    width: usize,
    count: usize,
    /// Input channels in one slice of the products' depth. It divides the channels.
    depth: usize,
}

impl<'a> Tiling<'a> {
    fn new(input: Padded<'a>) -> Self {
        let (height, width) = input.output_size();
        let count = input.x.dims[0] * height.div_ceil(4) * width.div_ceil(4);
        // With few tiles each transformed weight is used briefly, so a slice of them has to stay in L2.
        let deepest = if count <= 64 { 64 } else { 160 };
        let depths = (MAX_LANES..=deepest).step_by(MAX_LANES);
        let depth = depths.filter(|&depth| input.x.width().is_multiple_of(depth)).max().unwrap_or(MAX_LANES);
        Self { input, height, width, count, depth }
    }

    /// A tile's picture, and its first pixel's row and column.
    #[inline(always)]
    fn corner(&self, tile: usize) -> (usize, usize, usize) {
        let (down, across) = (self.height.div_ceil(4), self.width.div_ceil(4));
        (tile / (down * across), tile / across % down * 4, tile % across * 4)
    }

    /// Whether a position can be other than zero.
    #[inline(always)]
    fn has(&self, position: usize) -> bool {
        !self.input.layer.upsample || (position / 6 != 2 && position % 6 != 2)
    }

    /// `Bᵀ d B` for the tiles from `first` on, which fill `out`'s columns.
    fn transform_inputs<S: Simd>(&self, s: S, first: usize, zeros: &[f32], mut out: Block) {
        let (depth, stride, slices) = (self.depth, out.stride(), out.rows() / 36);
        assert!(zeros.len() == self.input.x.width() && slices * depth == zeros.len());
        vectorised!(s, {
            for tile in 0..out.columns() / depth {
                let (picture, y, x) = self.corner(first + tile);
                let mut pixels = [[zeros.as_ptr(); 6]; 6];
                for i in 0..36 {
                    if let Some(pixel) = self.input.pixel(picture, y + i / 6, x + i % 6) {
                        pixels[i % 6][i / 6] = pixel.as_ptr();
                    }
                }
                for slice in 0..slices {
                    let to = out.as_mut_ptr().wrapping_add(slice * 36 * stride + tile * depth);
                    for k in (0..depth).step_by(S::LANES) {
                        let mut half = [[s.splat(0.0); 6]; 6];
                        for (column, pixels) in half.iter_mut().zip(&pixels) {
                            for (value, pixel) in column.iter_mut().zip(pixels) {
                                // SAFETY: each pixel has `slices · depth` channels, and `depth` is whole vectors.
                                *value = unsafe { s.read(pixel.add(slice * depth + k)) };
                            }
                            *column = input_line(s, *column);
                        }
                        for row in 0..6 {
                            for (column, value) in input_line(s, across(&half, row)).into_iter().enumerate() {
                                // SAFETY: the row is one of this slice's 36, and the columns are this tile's.
                                unsafe { value.write(to.add((6 * row + column) * stride + k)) };
                            }
                        }
                    }
                }
            }
        });
    }

    /// `Aᵀ m A`, finished and stored. `sums` has a row for each position, holding `[tile][padded outputs]`.
    ///
    /// # Safety
    /// Nothing else may use these tiles' `outputs` in `out` meanwhile.
    unsafe fn transform_outputs<S: Simd>(
        &self,
        s: S,
        mut sums: Block,
        tiles: Range<usize>,
        outputs: Range<usize>,
        finisher: &Finisher,
        out: &Block,
    ) {
        let (width, stride) = (outputs.len().next_multiple_of(S::PANEL), sums.stride());
        assert!(sums.rows() == 36 && sums.columns() >= tiles.len() * width && width <= 64);
        let mut pixels = [[0.0; 64]; 16];
        vectorised!(s, {
            for (index, tile) in tiles.enumerate() {
                let (picture, y, x) = self.corner(tile);
                let corner = (picture * self.height + y) * self.width + x;
                let inside = || (0..16).filter(|i| y + i / 4 < self.height && x + i % 4 < self.width);
                for row in inside().map(|i| corner + i / 4 * self.width + i % 4) {
                    finisher.prefetch(s, row, outputs.start, outputs.len());
                }
                for channel in (0..outputs.len()).step_by(S::LANES) {
                    let from = sums.as_mut_ptr().wrapping_add(index * width + channel);
                    let mut half = [[s.splat(0.0); 4]; 6];
                    for (column, half) in half.iter_mut().enumerate() {
                        let mut line = [s.splat(0.0); 6];
                        for (row, value) in line.iter_mut().enumerate() {
                            if self.has(6 * row + column) {
                                // SAFETY: the assertion covers every position and tile.
                                *value = unsafe { s.read(from.add((6 * row + column) * stride)) };
                            }
                        }
                        *half = output_line(s, line);
                    }
                    for row in 0..4 {
                        for (column, value) in output_line(s, across(&half, row)).into_iter().enumerate() {
                            s.store(&mut pixels[4 * row + column][channel..], value);
                        }
                    }
                }
                for i in inside() {
                    let row = corner + i / 4 * self.width + i % 4;
                    // SAFETY: the pixel is in one of the caller's tiles.
                    let mut pixel = unsafe { out.share(row..row + 1, outputs.clone()) };
                    let values = &mut pixels[i][..outputs.len()];
                    finisher.row(s, row, outputs.start, values);
                    for (to, from) in pixel.row(0).chunks_mut(S::LANES).zip(values.chunks(S::LANES)) {
                        s.store(to, s.load(from));
                    }
                }
            }
        });
    }
}

/// `G g Gᵀ`. `out` has a row for each position, which gets panels of depth `channels`.
fn transform_weights<S: Simd>(
    s: S,
    weight: Stored,
    outputs: Range<usize>,
    channels: Range<usize>,
    widened: &mut [f32],
    mut out: Block,
) {
    let (depth, stride) = (channels.len(), out.stride());
    assert!(out.rows() == 36 && out.columns() >= outputs.len().next_multiple_of(S::PANEL) * depth);
    for (panel, first) in outputs.clone().step_by(S::PANEL).enumerate() {
        for start in (0..depth).step_by(WIDENED) {
            let (channel, len) = (channels.start + start, WIDENED.min(depth - start));
            pack(s, weight, first..outputs.end.min(first + S::PANEL), 9 * channel..9 * (channel + len), widened);
            let (widened, to) = (&*widened, out.as_mut_ptr().wrapping_add((panel * depth + start) * S::PANEL));
            vectorised!(s, {
                for (k, taps) in widened.chunks_exact(9 * S::PANEL).take(len).enumerate() {
                    for lane in [0, S::LANES] {
                        let mut half = [[s.splat(0.0); 6]; 3];
                        for (column, half) in half.iter_mut().enumerate() {
                            let taps = &taps[column * S::PANEL + lane..];
                            let line = [s.load(taps), s.load(&taps[3 * S::PANEL..]), s.load(&taps[6 * S::PANEL..])];
                            *half = weight_line(s, line);
                        }
                        for row in 0..6 {
                            for (column, value) in weight_line(s, across(&half, row)).into_iter().enumerate() {
                                // SAFETY: the assertion covers every position, panel and channel.
                                unsafe { value.write(to.add((6 * row + column) * stride + k * S::PANEL + lane)) };
                            }
                        }
                    }
                }
            });
        }
    }
}

/// Element `row` of each column.
#[inline(always)]
fn across<V: Copy, const ROWS: usize, const COLUMNS: usize>(
    columns: &[[V; ROWS]; COLUMNS],
    row: usize,
) -> [V; COLUMNS] {
    let mut line = [columns[0][row]; COLUMNS];
    for (value, column) in line.iter_mut().zip(columns) {
        *value = column[row];
    }
    line
}

/// Bᵀ, for the interpolation points 0, 1, −1, 2, −2 and ∞.
#[inline(always)]
fn input_line<S: Simd>(s: S, [d0, d1, d2, d3, d4, d5]: [S::V; 6]) -> [S::V; 6] {
    let (even, odd) = (d2.mul_add(s.splat(-4.0), d4), d1.mul_add(s.splat(-4.0), d3));
    let (wide, narrow) = (d4 - d2, d3 - d1);
    [
        (d0 - d2).mul_add(s.splat(4.0), wide),
        even + odd,
        even - odd,
        narrow.mul_add(s.splat(2.0), wide),
        wide - (narrow + narrow),
        narrow.mul_add(s.splat(-4.0), d5 - d3),
    ]
}

/// G.
#[inline(always)]
fn weight_line<S: Simd>(s: S, [g0, g1, g2]: [S::V; 3]) -> [S::V; 6] {
    let (even, odd) = ((g0 + g2) * s.splat(-1.0 / 6.0), g1 * s.splat(-1.0 / 6.0));
    let quarter = g0 * s.splat(0.25);
    let far = (quarter + g2) * s.splat(1.0 / 6.0);
    [quarter, even + odd, even - odd, odd.mul_add(s.splat(-0.5), far), odd.mul_add(s.splat(0.5), far), g2]
}

/// Aᵀ.
#[inline(always)]
fn output_line<S: Simd>(s: S, [m0, m1, m2, m3, m4, m5]: [S::V; 6]) -> [S::V; 4] {
    let (near_sum, near_gap, far_sum, far_gap) = (m1 + m2, m1 - m2, m3 + m4, m3 - m4);
    [
        m0 + near_sum + far_sum,
        far_gap.mul_add(s.splat(2.0), near_gap),
        far_sum.mul_add(s.splat(4.0), near_sum),
        far_gap.mul_add(s.splat(8.0), near_gap) + m5,
    ]
}

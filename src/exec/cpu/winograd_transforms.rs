//! The three transforms of [`super::winograd`]: `Bᵀ d B` for inputs, `G g Gᵀ` for weights, and
//! `Aᵀ m A` for outputs.
//!
//! Channels lie along the vector lanes. Each is a 1-D transform of a tile's columns and then of its
//! rows, for the interpolation points 0, 1, −1, 2, −2 and ∞.

use std::ops::Range;

use super::conv::ConvInput;
use super::epilogue::FusedEpilogue;
use super::memory::MatrixMut;
use super::pack::{GemmWeight, pack};
use super::simd::{MAX_LANES, Simd, Vector, vectorized};
use crate::ops::Size;

/// The elements of a transformed tile, numbered in row-major order.
pub(super) const POSITIONS: usize = 6 * 6;
/// The most output channels in a task.
pub(super) const NC: usize = 64;
const TAPS: usize = 3 * 3;
/// The input channels whose weights are packed at a time, in L1.
const STAGING_CHANNELS: usize = 32;

/// The output's 4×4 tiles, numbered along rows and through the batch.
pub(super) struct Tiling<'a> {
    pub input: ConvInput<'a>,
    height: usize,
    width: usize,
    pub count: usize,
    /// The input channels in one block of the GEMMs' depth. It divides the channels.
    pub kc: usize,
}

/// A tile's first pixel.
#[derive(Clone, Copy)]
struct TileOrigin {
    image: usize,
    y: usize,
    x: usize,
}

impl<'a> Tiling<'a> {
    pub fn new(input: ConvInput<'a>) -> Self {
        let Size { height, width, .. } = input.output_size();
        let count = input.x.dims[0] * height.div_ceil(4) * width.div_ceil(4);
        // With few tiles each transformed weight is used briefly, so a block of them has to stay in
        // L2.
        let max_kc = if count <= 64 { 64 } else { 160 };
        let kc = (MAX_LANES..=max_kc)
            .step_by(MAX_LANES)
            .filter(|&kc| input.x.width().is_multiple_of(kc))
            .max()
            .unwrap_or(MAX_LANES);
        Self {
            input,
            height,
            width,
            count,
            kc,
        }
    }

    /// Whether upsampling makes a position vanish.
    #[inline(always)]
    pub fn is_always_zero(&self, position: usize) -> bool {
        self.input.layer.x.upsample && (position / 6 == 2 || position % 6 == 2)
    }

    #[inline(always)]
    fn origin(&self, tile: usize) -> TileOrigin {
        let tiles_y = self.height.div_ceil(4);
        let tiles_x = self.width.div_ceil(4);
        TileOrigin {
            image: tile / (tiles_y * tiles_x),
            y: tile / tiles_x % tiles_y * 4,
            x: tile % tiles_x * 4,
        }
    }

    /// The output's row for one of a tile's 16 pixels, or `None` past the edge of the image.
    #[inline(always)]
    fn output_row(&self, origin: TileOrigin, pixel: usize) -> Option<usize> {
        let y = origin.y + pixel / 4;
        let x = origin.x + pixel % 4;
        let is_inside = y < self.height && x < self.width;
        is_inside.then_some((origin.image * self.height + y) * self.width + x)
    }

    /// `Bᵀ d B` for the tiles from `first_tile` on. `out` has a row for each block of `kc` channels
    /// and each position, holding `[tile][kc]`. `zeros` is one pixel of padding.
    pub fn transform_inputs<S: Simd>(
        &self,
        simd: S,
        first_tile: usize,
        zeros: &[f32],
        mut out: MatrixMut,
    ) {
        let kc = self.kc;
        let stride = out.stride();
        let blocks = out.rows() / POSITIONS;
        assert!(zeros.len() == self.input.x.width() && blocks * kc == zeros.len());
        vectorized!(simd, {
            for tile in 0..out.columns() / kc {
                let TileOrigin { image, y, x } = self.origin(first_tile + tile);
                // Indexed by column, then row.
                let mut pixels = [[zeros.as_ptr(); 6]; 6];
                for i in 0..POSITIONS {
                    if let Some(pixel) = self.input.pixel(image, y + i / 6, x + i % 6) {
                        pixels[i % 6][i / 6] = pixel.as_ptr();
                    }
                }
                for block in 0..blocks {
                    let offset = block * POSITIONS * stride + tile * kc;
                    let to = out.as_mut_ptr().wrapping_add(offset);
                    for k in (0..kc).step_by(S::LANES) {
                        // SAFETY: each pixel has `blocks · kc` channels, and `kc` is whole vectors.
                        // The rows are this block's 36, and the columns are this tile's.
                        unsafe {
                            transform_input_tile(simd, &pixels, block * kc + k, to.add(k), stride);
                        }
                    }
                }
            }
        });
    }

    /// `Aᵀ m A`, then the epilogue, stored in `out`. `sums` has a row for each position, holding
    /// `[tile][padded outputs]`.
    ///
    /// # Safety
    /// Nothing else may use these tiles' `outputs` in `out` meanwhile.
    pub unsafe fn transform_outputs<S: Simd>(
        &self,
        simd: S,
        mut sums: MatrixMut,
        tiles: Range<usize>,
        outputs: Range<usize>,
        epilogue: &FusedEpilogue,
        out: &MatrixMut,
    ) {
        let width = outputs.len().next_multiple_of(S::NR);
        let stride = sums.stride();
        assert!(sums.rows() == POSITIONS && sums.columns() >= tiles.len() * width && width <= NC);
        let mut pixels = [[0.0; NC]; 16];
        vectorized!(simd, {
            for (index, tile) in tiles.enumerate() {
                let origin = self.origin(tile);
                for pixel in 0..16 {
                    if let Some(row) = self.output_row(origin, pixel) {
                        epilogue.prefetch(simd, row, outputs.start, outputs.len());
                    }
                }
                for channel in (0..outputs.len()).step_by(S::LANES) {
                    let from = sums.as_mut_ptr().wrapping_add(index * width + channel);
                    // SAFETY: the assertion covers every position and tile.
                    unsafe { self.transform_output_tile(simd, from, stride, &mut pixels, channel) };
                }
                for (pixel, channels) in pixels.iter_mut().enumerate() {
                    let Some(row) = self.output_row(origin, pixel) else {
                        continue;
                    };
                    // SAFETY: the pixel is in one of the caller's tiles.
                    let mut target = unsafe { out.view_unchecked(row..row + 1, outputs.clone()) };
                    let channels = &mut channels[..outputs.len()];
                    epilogue.apply_to_row(simd, row, outputs.start, channels);
                    let targets = target.row(0).chunks_mut(S::LANES);
                    for (to, from) in targets.zip(channels.chunks(S::LANES)) {
                        simd.store(to, simd.load(from));
                    }
                }
            }
        });
    }

    /// `Aᵀ m A` for one vector of channels of one tile.
    ///
    /// # Safety
    /// A vector must be readable at `from` for each position, `stride` apart.
    #[inline(always)]
    unsafe fn transform_output_tile<S: Simd>(
        &self,
        simd: S,
        from: *const f32,
        stride: usize,
        pixels: &mut [[f32; NC]; 16],
        channel: usize,
    ) {
        let mut columns = [[simd.splat(0.0); 4]; 6];
        for (x, column) in columns.iter_mut().enumerate() {
            let mut sums = [simd.splat(0.0); 6];
            for (y, sum) in sums.iter_mut().enumerate() {
                let position = 6 * y + x;
                if !self.is_always_zero(position) {
                    // SAFETY: the caller promises every position.
                    *sum = unsafe { simd.load_ptr(from.add(position * stride)) };
                }
            }
            *column = output_transform_1d(simd, sums);
        }
        for y in 0..4 {
            let row = output_transform_1d(simd, row_of(&columns, y));
            for (x, vector) in row.into_iter().enumerate() {
                simd.store(&mut pixels[4 * y + x][channel..], vector);
            }
        }
    }
}

/// `Bᵀ d B` for one vector of channels of one tile. `pixels` is indexed by column, then row.
///
/// # Safety
/// A vector must be readable at `channel` of each pixel, and writable at `to` for each position,
/// `stride` apart.
#[inline(always)]
unsafe fn transform_input_tile<S: Simd>(
    simd: S,
    pixels: &[[*const f32; 6]; 6],
    channel: usize,
    to: *mut f32,
    stride: usize,
) {
    let mut columns = [[simd.splat(0.0); 6]; 6];
    for (column, pixels) in columns.iter_mut().zip(pixels) {
        for (vector, pixel) in column.iter_mut().zip(pixels) {
            // SAFETY: the caller promises every pixel.
            *vector = unsafe { simd.load_ptr(pixel.add(channel)) };
        }
        *column = input_transform_1d(simd, *column);
    }
    for y in 0..6 {
        let row = input_transform_1d(simd, row_of(&columns, y));
        for (x, vector) in row.into_iter().enumerate() {
            // SAFETY: the caller promises every position.
            unsafe { vector.store_ptr(to.add((6 * y + x) * stride)) };
        }
    }
}

/// The length of the staging buffer for [`transform_weights`].
pub(super) fn weight_staging_len<S: Simd>() -> usize {
    TAPS * STAGING_CHANNELS * S::NR
}

/// `G g Gᵀ`. `out` has a row for each position, which gets panels whose depth is `channels`.
pub(super) fn transform_weights<S: Simd>(
    simd: S,
    weight: GemmWeight,
    outputs: Range<usize>,
    channels: Range<usize>,
    staging: &mut [f32],
    mut out: MatrixMut,
) {
    let kc = channels.len();
    let stride = out.stride();
    assert!(out.rows() == POSITIONS && out.columns() >= outputs.len().next_multiple_of(S::NR) * kc);
    for (panel, first_output) in outputs.clone().step_by(S::NR).enumerate() {
        for start in (0..kc).step_by(STAGING_CHANNELS) {
            let len = STAGING_CHANNELS.min(kc - start);
            let first_channel = channels.start + start;
            let rows = first_output..outputs.end.min(first_output + S::NR);
            let columns = TAPS * first_channel..TAPS * (first_channel + len);
            pack(simd, weight, rows, columns, staging);

            let packed = &*staging;
            let to = out.as_mut_ptr().wrapping_add((panel * kc + start) * S::NR);
            vectorized!(simd, {
                for (k, taps) in packed.chunks_exact(TAPS * S::NR).take(len).enumerate() {
                    for lane in [0, S::LANES] {
                        // SAFETY: the assertion covers every position, panel and channel.
                        unsafe {
                            transform_filter(simd, &taps[lane..], to.add(k * S::NR + lane), stride);
                        }
                    }
                }
            });
        }
    }
}

/// `G g Gᵀ` for one input channel and one vector of output channels. The nine `taps` are `NR`
/// apart.
///
/// # Safety
/// A vector must be writable at `to` for each position, `stride` apart.
#[inline(always)]
unsafe fn transform_filter<S: Simd>(simd: S, taps: &[f32], to: *mut f32, stride: usize) {
    let mut columns = [[simd.splat(0.0); 6]; 3];
    for (x, column) in columns.iter_mut().enumerate() {
        let top = simd.load(&taps[x * S::NR..]);
        let middle = simd.load(&taps[(3 + x) * S::NR..]);
        let bottom = simd.load(&taps[(6 + x) * S::NR..]);
        *column = weight_transform_1d(simd, [top, middle, bottom]);
    }
    for y in 0..6 {
        let row = weight_transform_1d(simd, row_of(&columns, y));
        for (x, vector) in row.into_iter().enumerate() {
            // SAFETY: the caller promises every position.
            unsafe { vector.store_ptr(to.add((6 * y + x) * stride)) };
        }
    }
}

/// Row `y` of a matrix that is stored as its columns.
#[inline(always)]
fn row_of<V: Copy, const ROWS: usize, const COLUMNS: usize>(
    columns: &[[V; ROWS]; COLUMNS],
    y: usize,
) -> [V; COLUMNS] {
    let mut row = [columns[0][y]; COLUMNS];
    for (element, column) in row.iter_mut().zip(columns) {
        *element = column[y];
    }
    row
}

/// `Bᵀ d`.
#[inline(always)]
fn input_transform_1d<S: Simd>(simd: S, d: [S::Vector; 6]) -> [S::Vector; 6] {
    let even = d[2].mul_add(simd.splat(-4.0), d[4]);
    let odd = d[1].mul_add(simd.splat(-4.0), d[3]);
    let even_difference = d[4] - d[2];
    let odd_difference = d[3] - d[1];
    [
        (d[0] - d[2]).mul_add(simd.splat(4.0), even_difference),
        even + odd,
        even - odd,
        odd_difference.mul_add(simd.splat(2.0), even_difference),
        even_difference - (odd_difference + odd_difference),
        odd_difference.mul_add(simd.splat(-4.0), d[5] - d[3]),
    ]
}

/// `G g`.
#[inline(always)]
fn weight_transform_1d<S: Simd>(simd: S, g: [S::Vector; 3]) -> [S::Vector; 6] {
    let even = (g[0] + g[2]) * simd.splat(-1.0 / 6.0);
    let odd = g[1] * simd.splat(-1.0 / 6.0);
    let quarter = g[0] * simd.splat(0.25);
    let even_at_2 = (quarter + g[2]) * simd.splat(1.0 / 6.0);
    [
        quarter,
        even + odd,
        even - odd,
        odd.mul_add(simd.splat(-0.5), even_at_2),
        odd.mul_add(simd.splat(0.5), even_at_2),
        g[2],
    ]
}

/// `Aᵀ m`.
#[inline(always)]
fn output_transform_1d<S: Simd>(simd: S, m: [S::Vector; 6]) -> [S::Vector; 4] {
    let sum_12 = m[1] + m[2];
    let difference_12 = m[1] - m[2];
    let sum_34 = m[3] + m[4];
    let difference_34 = m[3] - m[4];
    [
        m[0] + sum_12 + sum_34,
        difference_34.mul_add(simd.splat(2.0), difference_12),
        sum_34.mul_add(simd.splat(4.0), sum_12),
        difference_34.mul_add(simd.splat(8.0), difference_12) + m[5],
    ]
}

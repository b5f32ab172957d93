//! [`super::winograd`]'s transforms of activations: `Bᵀ d B` for inputs and `Aᵀ m A` for outputs.
//!
//! Channels lie along the vector lanes. Each is a 1-D transform of a tile's columns and then of its
//! rows, for the interpolation points 0, 1, −1, 2, −2 and ∞.

use std::ops::Range;

use super::conv::ConvInput;
use super::epilogue::FusedEpilogue;
use super::gemm::{Format, Layout, convert_row};
use super::matrix::MatrixMut;
use super::memory::CACHE_LINE_FLOATS;
use super::simd::{MAX_LANES, Simd, Vector, vectorized};
use crate::ops::{Conv, Dims, Size};

/// The elements of a transformed tile, numbered in row-major order.
pub(super) const POSITIONS: usize = 6 * 6;
/// Up to here a convolution spends more on its weights than on its tiles.
const FEW_TILES: usize = 64;
/// The most output channels in a task.
pub(super) const NC: usize = 64;
pub(super) const MAX_KERNEL_FRAMES: usize = 3;

/// The output's 4×4 tiles, numbered along rows and through the frames and the batch.
pub(super) struct Tiling<'a> {
    pub input: ConvInput<'a>,
    height: usize,
    width: usize,
    pub count: usize,
    pub depth: Depth,
    /// [`Depth::kc`].
    pub kc: usize,
    pub layout: Layout,
}

/// A tile's first pixel.
#[derive(Clone, Copy)]
struct TileOrigin {
    image: usize,
    y: usize,
    x: usize,
}

pub(super) fn tile_count(x: &[usize], layer: &Conv) -> usize {
    let output = layer.output_size(Size::of(x));
    x[0] * output.map_sides(|side| side.div_ceil(4)).positions()
}

/// The GEMMs' depth, in blocks. A block has some input channels under each of the kernel's frames.
pub(super) struct Depth {
    pub blocks: usize,
    pub block_channels: usize,
    pub kernel_frames: usize,
    /// Those of the kernel's frames that see more than padding.
    pub frames: Range<usize>,
}

impl Depth {
    pub fn new(layout: Layout, x: &[usize], layer: &Conv) -> Self {
        // With few tiles each transformed weight is used briefly, so a block has to stay in L2.
        let max_kc = match (layout.format, tile_count(x, layer)) {
            (Format::F32, ..=FEW_TILES) => 64,
            (Format::F32, _) => 160,
            (_, ..=FEW_TILES) => 128,
            _ => 256,
        };
        let frames = layer.time.used_taps(Size::of(x).frames.unwrap_or(1));
        let sizes = (MAX_LANES..=max_kc / frames.len()).step_by(MAX_LANES);
        let dividing = sizes.filter(|&channels| x.width().is_multiple_of(channels));
        let block_channels = dividing.max().unwrap_or(MAX_LANES);
        Self {
            blocks: x.width() / block_channels,
            block_channels,
            kernel_frames: layer.time.kernel,
            frames,
        }
    }

    /// That of one block.
    pub fn kc(&self) -> usize {
        self.block_channels * self.frames.len()
    }

    pub fn len(&self) -> usize {
        self.blocks * self.kc()
    }
}

impl<'a> Tiling<'a> {
    pub fn new(input: ConvInput<'a>, layout: Layout) -> Self {
        let Size { height, width, .. } = input.output_size();
        let depth = Depth::new(layout, input.x.dims, input.layer);
        Self {
            input,
            height,
            width,
            count: tile_count(input.x.dims, input.layer),
            kc: depth.kc(),
            depth,
            layout,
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
    /// and each position, holding a row of `A` for each tile. `zeros` is one pixel of padding, and
    /// `staging` has room for a block's positions.
    pub fn transform_inputs<S: Simd>(
        &self,
        simd: S,
        first_tile: usize,
        zeros: &[f32],
        staging: &mut [f32],
        mut out: MatrixMut,
    ) {
        let kc = self.kc;
        let row_len = self.layout.row_len(kc);
        let is_staged = self.layout.format != Format::F32;
        let blocks = out.rows() / POSITIONS;
        assert!(zeros.len() == self.input.x.width() && blocks == self.depth.blocks);
        let channels = self.depth.block_channels;
        assert!(staging.len() == POSITIONS * kc);
        let next_tile = self.input.x.stride * if self.input.layer.x.upsample { 2 } else { 4 };
        let mut frames = [[[zeros.as_ptr(); 6]; 6]; MAX_KERNEL_FRAMES];
        let frames = &mut frames[..self.depth.frames.len()];
        vectorized!(simd, {
            for tile in 0..out.columns() / row_len {
                for (pixels, frame) in frames.iter_mut().zip(self.depth.frames.clone()) {
                    *pixels = self.pixels(first_tile + tile, frame, zeros);
                }
                for block in 0..blocks {
                    let (to, stride) = if is_staged {
                        (staging.as_mut_ptr(), kc)
                    } else {
                        let offset = block * POSITIONS * out.stride() + tile * kc;
                        (out.as_mut_ptr().wrapping_add(offset), out.stride())
                    };
                    for (index, pixels) in frames.iter().enumerate() {
                        for k in (0..channels).step_by(S::LANES) {
                            let channel = block * channels + k;
                            for pixel in pixels[2..].as_flattened() {
                                simd.prefetch(pixel.wrapping_add(next_tile + channel));
                            }
                            // SAFETY: each pixel has `blocks · channels` channels, in whole
                            // vectors. The rows are this block's 36, and the columns this tile's.
                            unsafe {
                                let to = to.add(index * channels + k);
                                transform_input_tile(simd, pixels, channel, to, stride);
                            }
                        }
                    }
                    for (position, values) in staging.chunks_exact(kc).enumerate() {
                        if is_staged && !self.is_always_zero(position) {
                            let to = &mut out.row(block * POSITIONS + position)[tile * row_len..];
                            for line in (row_len..2 * row_len).step_by(CACHE_LINE_FLOATS) {
                                simd.prefetch(to.as_ptr().wrapping_add(line));
                            }
                            convert_row(simd, self.layout, values, to);
                        }
                    }
                }
            }
        });
    }

    /// The pixels that a tile sees under one of the kernel's frames, by column and then by row.
    #[inline(always)]
    fn pixels(&self, tile: usize, kernel_frame: usize, zeros: &[f32]) -> [[*const f32; 6]; 6] {
        let TileOrigin { image, y, x } = self.origin(tile);
        let mut pixels = [[zeros.as_ptr(); 6]; 6];
        let Some(image) = self.input.source_frame(image, kernel_frame) else {
            return pixels;
        };
        for i in 0..POSITIONS {
            if let Some(pixel) = self.input.pixel(image, y + i / 6, x + i % 6) {
                pixels[i % 6][i / 6] = pixel.as_ptr();
            }
        }
        pixels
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
                let next = self.origin((tile + 1).min(self.count - 1));
                for pixel in 0..16 {
                    if let Some(row) = self.output_row(next, pixel) {
                        epilogue.prefetch(simd, row, outputs.start, outputs.len());
                        for column in outputs.clone().step_by(CACHE_LINE_FLOATS) {
                            simd.prefetch(out.address(row, column));
                        }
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

/// Row `y` of a matrix that is stored as its columns.
#[inline(always)]
pub(super) fn row_of<V: Copy, const ROWS: usize, const COLUMNS: usize>(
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

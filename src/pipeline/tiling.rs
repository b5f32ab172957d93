//! Running the autoencoder on overlapping tiles, laid out and blended as stable-diffusion.cpp does.

use std::f32::consts::FRAC_PI_2;

use super::limits::in_range;
use crate::error::Result;
use crate::ops::{Array, Circular, Size};
use crate::options::Options;

const DEFAULT_TILE_SIZE: u32 = 32;

/// How the VAE is run in tiles, which bounds its memory and changes the picture slightly.
///
/// The default is tiles of 32×32 latent pixels that overlap by half.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tiling {
    x: TileLength,
    y: TileLength,
    overlap: f32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct TileLength {
    pub absolute: u32,
    pub relative: f32,
}

impl Default for Tiling {
    fn default() -> Self {
        let length = TileLength {
            absolute: DEFAULT_TILE_SIZE,
            relative: 0.0,
        };
        Self {
            x: length,
            y: length,
            overlap: 0.5,
        }
    }
}

impl Tiling {
    /// A tile's size in latent pixels. A side under 4 stands for 32.
    pub fn size(mut self, width: u32, height: u32) -> Self {
        self.x.absolute = width;
        self.y.absolute = height;
        self
    }

    /// A size that replaces [`Tiling::size`] where it is above 0: up to 1 a fraction of the
    /// picture's side, and above 1 about the number of tiles along it.
    pub fn relative_size(mut self, width: f32, height: f32) -> Self {
        self.x.relative = width;
        self.y.relative = height;
        self
    }

    /// The fraction by which tiles overlap, from 0 to 1. More than 0.5 counts as 0.5.
    pub fn overlap(self, overlap: f32) -> Self {
        Self { overlap, ..self }
    }

    pub(crate) fn add_to(&self, options: &mut Options) {
        let Self { x, y, overlap } = self;
        options.set(
            "vae-tile-size",
            format!("{}x{}", x.absolute.max(1), y.absolute.max(1)),
        );
        if x.relative > 0.0 || y.relative > 0.0 {
            options.set(
                "vae-relative-tile-size",
                format!("{}x{}", x.relative, y.relative),
            );
        }
        options.set("vae-tile-overlap", overlap);
    }

    pub(crate) fn validate(&self) -> Result<()> {
        for length in [self.y, self.x] {
            in_range("vae_tile_size", length.absolute, 0..=16384)?;
            in_range("vae_relative_tile_size", length.relative, 0.0..=1024.0)?;
        }
        in_range("vae_tile_overlap", self.overlap, 0.0..=1.0)?;
        Ok(())
    }

    /// Tiles that are `factor` times as large as asked for.
    pub(super) fn grid(&self, latent_size: Size, factor: f32) -> TileGrid {
        TileGrid {
            y: TileAxis::new(latent_size.height, self.y, self.overlap, factor),
            x: TileAxis::new(latent_size.width, self.x, self.overlap, factor),
        }
    }
}

/// The tiles along one side, in latent pixels. They are all one size, so one graph serves them all.
#[derive(Debug)]
pub(super) struct TileAxis {
    len: usize,
    pub tile_len: usize,
    pub starts: Vec<usize>,
    /// Negative if there are gaps.
    overlap: isize,
    /// The last tiles run past the end, and around to the start.
    wraps: bool,
}

impl TileAxis {
    fn whole(len: usize) -> Self {
        Self {
            len,
            tile_len: len,
            starts: vec![0],
            overlap: 0,
            wraps: false,
        }
    }

    pub fn new(len: usize, length: TileLength, overlap: f32, factor: f32) -> Self {
        let overlap = overlap.min(0.5);
        let relative = length.relative;
        let requested = match relative {
            0.0 if length.absolute >= 4 => length.absolute as f32,
            0.0 => DEFAULT_TILE_SIZE as f32,
            ..=1.0 => (len as f32 * relative).round(),
            _ => (len as f32 * (1.0 / (relative - relative * overlap + overlap))).round(),
        };
        let tile_len = ((requested * factor) as usize).min(len).max(4);
        if len <= tile_len {
            return Self::whole(len);
        }
        let count = tile_count(len, tile_len, (tile_len as f32 * overlap) as usize);
        let fraction = ((tile_len * count) as f32 - len as f32) / (tile_len * (count - 1)) as f32;
        let overlap = (tile_len as f32 * fraction) as isize;
        let stride = (tile_len as isize - overlap) as usize;
        let last_start = len - tile_len;
        let starts = (0..last_start)
            .step_by(stride)
            .chain([last_start])
            .collect();
        Self {
            len,
            tile_len,
            starts,
            overlap,
            wraps: false,
        }
    }

    /// Spaces the tiles evenly around a circle, if there are several.
    fn wrap(&mut self) {
        if self.starts.len() == 1 {
            return;
        }
        let overlap = (self.overlap.max(0) as usize).clamp(self.tile_len / 4, self.tile_len / 2);
        let count = self.len.div_ceil(self.tile_len - overlap);
        self.starts = (0..count).map(|tile| tile * self.len / count).collect();
        self.wraps = true;
    }

    /// Makes a single tile longer than the axis, so that it overlaps its own start.
    fn overhang(&mut self, extra: usize) {
        if !self.wraps {
            self.tile_len = self.len + extra;
            self.wraps = true;
        }
    }

    /// A tile's weight at each of its outputs, of which there are `scale` to a latent pixel.
    pub fn weights(&self, tile: usize, scale: usize) -> Vec<f32> {
        if self.wraps {
            return self.wrapped_weights(tile, scale);
        }
        let is_first = tile == 0;
        let is_last = tile + 1 == self.starts.len();
        // The last tile was moved back to fit, and gives nothing where it was not meant to be.
        let stride = (self.tile_len as isize - self.overlap) as usize;
        let moved = ((tile * stride - self.starts[tile]) * scale) as f32;
        let tile_len = (self.tile_len * scale) as f32;
        let overlap = self.overlap as f32 * scale as f32;
        let ramp = |distance: f32, is_edge: bool| {
            if is_edge || overlap <= 0.0 {
                1.0
            } else {
                (distance / overlap).min(1.0)
            }
        };
        let weight = |i: f32| {
            if i < moved {
                return 0.0;
            }
            smootherstep(ramp(i - moved, is_first).min(ramp(tile_len - i, is_last)))
        };
        (0..self.tile_len * scale)
            .map(|i| weight(i as f32))
            .collect()
    }

    /// Each tile has a window with sin² ramps. Its weight is its share of all the windows there.
    fn wrapped_weights(&self, tile: usize, scale: usize) -> Vec<f32> {
        let len = self.len * scale;
        let tile_len = self.tile_len * scale;
        let ramp = if tile_len > len {
            tile_len - len
        } else {
            tile_len / 2
        };
        let window = |i: usize| {
            let from_edge = i.min(tile_len - 1 - i) as f32 + 0.5;
            (FRAC_PI_2 * (from_edge / ramp as f32).min(1.0))
                .sin()
                .powi(2)
        };
        let total = |position: usize| -> f32 {
            let offsets = self
                .starts
                .iter()
                .map(|start| (position + len - start * scale) % len);
            offsets
                .flat_map(|offset| (offset..tile_len).step_by(len))
                .map(window)
                .sum()
        };
        let start = self.starts[tile] * scale;
        (0..tile_len)
            .map(|i| window(i) / total(start + i))
            .collect()
    }
}

/// The number of tiles whose overlap comes closest to `overlap`.
fn tile_count(len: usize, tile_len: usize, overlap: usize) -> usize {
    let stride = tile_len - overlap;
    let count = (len - overlap) / stride;
    let excess = ((count + 1) * stride + overlap) % len;
    let adds_one = excess != stride && excess <= count * (tile_len / 2 - overlap);
    (count + usize::from(adds_one)).max(2)
}

fn smootherstep(t: f32) -> f32 {
    t * t * t * (t * (6.0 * t - 15.0) + 10.0)
}

/// Where a tile is, and the blend weight of each of its rows and columns.
pub(super) struct Tile {
    pub top: usize,
    pub left: usize,
    pub row_weights: Vec<f32>,
    pub column_weights: Vec<f32>,
}

/// Tiles in row-major order. A `scale` is the number of pixels to a latent pixel.
#[derive(Debug)]
pub(super) struct TileGrid {
    y: TileAxis,
    x: TileAxis,
}

impl TileGrid {
    pub fn whole(latent_size: Size) -> Self {
        Self {
            y: TileAxis::whole(latent_size.height),
            x: TileAxis::whole(latent_size.width),
        }
    }

    pub fn count(&self) -> usize {
        self.y.starts.len() * self.x.starts.len()
    }

    /// That of the whole latent.
    pub fn size(&self) -> Size {
        Size::image(self.y.len, self.x.len)
    }

    pub fn tile_size(&self, scale: usize) -> Size {
        Size::image(self.y.tile_len * scale, self.x.tile_len * scale)
    }

    /// Lets the tiles run around the edges.
    pub fn wrapping(mut self, circular: Circular) -> Self {
        if circular.y {
            self.y.wrap();
        }
        if circular.x {
            self.x.wrap();
        }
        self
    }

    /// Where one tile spans a circular axis, makes it `extra` latent pixels longer than that.
    pub fn overhanging(mut self, circular: Circular, extra: usize) -> Self {
        if circular.y {
            self.y.overhang(extra);
        }
        if circular.x {
            self.x.overhang(extra);
        }
        self
    }

    /// The circular axes that one tile spans, so that it has to wrap around by itself.
    pub fn uncut(&self, circular: Circular) -> Circular {
        Circular {
            x: circular.x && !self.x.wraps,
            y: circular.y && !self.y.wraps,
        }
    }

    fn row_and_column(&self, index: usize) -> (usize, usize) {
        let columns = self.x.starts.len();
        (index / columns, index % columns)
    }

    pub fn tile(&self, index: usize, scale: usize) -> Tile {
        let (row, column) = self.row_and_column(index);
        Tile {
            top: self.y.starts[row] * scale,
            left: self.x.starts[column] * scale,
            row_weights: self.y.weights(row, scale),
            column_weights: self.x.weights(column, scale),
        }
    }

    /// A tile of an image or a latent.
    pub fn crop(&self, whole: &Array, index: usize) -> Array {
        let scale = whole.size().height / self.y.len;
        let (row, column) = self.row_and_column(index);
        let top = self.y.starts[row] * scale;
        let left = self.x.starts[column] * scale;
        whole.crop(top, left, self.tile_size(scale))
    }

    /// Blends what `process` gives for each tile.
    pub fn blend(&self, mut process: impl FnMut(usize) -> Result<Array>) -> Result<Array> {
        let first = process(0)?;
        if self.tile_size(1) == self.size() {
            return Ok(first);
        }
        let scale = first.size().height / self.y.tile_len;
        let size = self
            .size()
            .map_sides(|len| len * scale)
            .with_frames(first.size().frames);
        let mut blended = Array::zeros(&size.dims(1, first.width()))?;
        self.tile(0, scale).add_to(&mut blended, first);
        for index in 1..self.count() {
            self.tile(index, scale)
                .add_to(&mut blended, process(index)?);
        }
        Ok(blended)
    }
}

impl Tile {
    fn add_to(&self, blended: &mut Array, output: Array) {
        let Size { height, width, .. } = blended.size();
        let channels = output.width();
        let tile_width = self.column_weights.len();
        let tile_height = self.row_weights.len();
        for (index, pixel) in output.data.chunks(channels).enumerate() {
            let frame = index / tile_width / tile_height;
            let y = index / tile_width % tile_height;
            let x = index % tile_width;
            let row = frame * height + (self.top + y) % height;
            let position = row * width + (self.left + x) % width;
            for (sum, value) in blended.data[position * channels..].iter_mut().zip(pixel) {
                *sum += value * self.row_weights[y] * self.column_weights[x];
            }
        }
    }
}

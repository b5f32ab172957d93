//! Running the autoencoder on overlapping tiles, laid out and blended as stable-diffusion.cpp does.

use super::in_range;
use crate::error::Result;
use crate::ops::Array;

/// How the VAE is run in tiles, which bounds its memory and changes the picture slightly.
///
/// The default is tiles of 32×32 latent cells that overlap by half.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tiling {
    /// These two are height, then width.
    size: [u32; 2],
    relative: [f32; 2],
    overlap: f32,
}

impl Default for Tiling {
    fn default() -> Self {
        Self { size: [32; 2], relative: [0.0; 2], overlap: 0.5 }
    }
}

impl Tiling {
    /// A tile's size in latent cells. A side under 4 stands for 32.
    pub fn size(self, width: u32, height: u32) -> Self {
        Self { size: [height, width], ..self }
    }

    /// A size that replaces [`Tiling::size`] where it is above 0: up to 1 a fraction of the picture's
    /// side, and above 1 about the number of tiles along it.
    pub fn relative_size(self, width: f32, height: f32) -> Self {
        Self { relative: [height, width], ..self }
    }

    /// The fraction by which tiles overlap, from 0 to 1. More than 0.5 counts as 0.5.
    pub fn overlap(self, overlap: f32) -> Self {
        Self { overlap, ..self }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        for axis in 0..2 {
            in_range("vae_tile_size", self.size[axis], 0..=16384)?;
            in_range("vae_relative_tile_size", self.relative[axis], 0.0..=1024.0)?;
        }
        in_range("vae_tile_overlap", self.overlap, 0.0..=1.0).map(drop)
    }

    /// Tiles for a latent of this height and width, `factor` times as large as asked for.
    pub(super) fn grid(&self, latent: [usize; 2], factor: f32) -> Grid {
        Grid([0, 1].map(|axis| Axis::new(latent[axis], self.size[axis], self.relative[axis], self.overlap, factor)))
    }
}

/// The tiles along one side, in latent cells. They are all one size, so that one plan serves them all.
#[derive(Debug)]
pub(super) struct Axis {
    len: usize,
    pub size: usize,
    pub starts: Vec<usize>,
    overlap: isize,
    /// The last tiles run past the end, and around to the start.
    wraps: bool,
}

impl Axis {
    fn whole(len: usize) -> Self {
        Self { len, size: len, starts: vec![0], overlap: 0, wraps: false }
    }

    pub fn new(len: usize, size: u32, relative: f32, overlap: f32, factor: f32) -> Self {
        let overlap = overlap.min(0.5);
        let asked = match relative {
            0.0 => (if size >= 4 { size } else { 32 }) as f32,
            ..=1.0 => (len as f32 * relative).round(),
            _ => (len as f32 * (1.0 / (relative - relative * overlap + overlap))).round(),
        };
        let size = ((asked * factor) as usize).min(len).max(4);
        if len <= size {
            return Self::whole(len);
        }
        let wanted = (size as f32 * overlap) as usize;
        let (stride, mut count) = (size - wanted, (len - wanted) / (size - wanted));
        let excess = ((count + 1) * stride + wanted) % len;
        count = (count + usize::from(excess != stride && excess <= count * (size / 2 - wanted))).max(2);
        let fraction = ((size * count) as f32 - len as f32) / (size * (count - 1)) as f32;
        let overlap = (size as f32 * fraction) as isize;
        let stride = (size as isize - overlap) as usize;
        let starts = (0..len - size).step_by(stride).chain([len - size]).collect();
        Self { len, size, starts, overlap, wraps: false }
    }

    /// A tile's weight at each of its outputs, of which there are `scale` to a cell.
    pub fn weights(&self, tile: usize, scale: usize) -> Vec<f32> {
        if self.wraps {
            // Each tile's bump, as a share of all the bumps at that place.
            let (len, size) = (self.len * scale, self.size * scale);
            let ramp = if size > len { size - len } else { size / 2 } as f32;
            let bump = |j: usize| {
                (std::f32::consts::FRAC_PI_2 * ((j.min(size - 1 - j) as f32 + 0.5) / ramp).min(1.0)).sin().powi(2)
            };
            let over = |at: usize, start: usize| ((at + len - start * scale) % len..size).step_by(len).map(bump);
            let all = |at: usize| self.starts.iter().flat_map(|&start| over(at, start)).sum::<f32>();
            return (0..size).map(|j| bump(j) / all(self.starts[tile] * scale + j)).collect();
        }
        let (first, last) = (tile == 0, tile + 1 == self.starts.len());
        // The last tile was moved back to fit, and gives nothing where it was not meant to be.
        let moved = ((tile * (self.size as isize - self.overlap) as usize - self.starts[tile]) * scale) as f32;
        let (size, overlap) = ((self.size * scale) as f32, self.overlap as f32 * scale as f32);
        let ramp = |distance: f32, flat: bool| if flat || overlap <= 0.0 { 1.0 } else { (distance / overlap).min(1.0) };
        let weight = |j: f32| {
            let w = if j < moved { 0.0 } else { ramp(j - moved, first).min(ramp(size - j, last)) };
            w * w * w * (w * (6.0 * w - 15.0) + 10.0)
        };
        (0..self.size * scale).map(|j| weight(j as f32)).collect()
    }
}

/// The tiles down and across.
#[derive(Debug)]
pub(super) struct Grid([Axis; 2]);

impl Grid {
    pub fn whole(latent: [usize; 2]) -> Self {
        Self(latent.map(Axis::whole))
    }

    pub fn count(&self) -> usize {
        self.0[0].starts.len() * self.0[1].starts.len()
    }

    /// A tile's height and width, at `scale` values to a cell.
    pub fn tile_size(&self, scale: usize) -> [usize; 2] {
        [self.0[0].size * scale, self.0[1].size * scale]
    }

    /// Lets the tiles run around the edges, down or across.
    pub fn wrapping(mut self, wraps: [bool; 2]) -> Self {
        for (axis, _) in self.0.iter_mut().zip(wraps).filter(|(axis, wraps)| *wraps && axis.starts.len() > 1) {
            let count =
                axis.len.div_ceil(axis.size - (axis.overlap.max(0) as usize).clamp(axis.size / 4, axis.size / 2));
            (axis.starts, axis.wraps) = ((0..count).map(|tile| tile * axis.len / count).collect(), true);
        }
        self
    }

    /// Where one tile has to wrap by itself, makes it `extra` cells longer than the picture, so that it overlaps its own start.
    pub fn overhanging(mut self, wraps: [bool; 2], extra: usize) -> Self {
        let uncut = self.uncut(wraps);
        for (axis, _) in self.0.iter_mut().zip(uncut).filter(|pair| pair.1) {
            (axis.size, axis.wraps) = (axis.len + extra, true);
        }
        self
    }

    /// Those of `wraps` along which there is one tile, which has to wrap by itself.
    pub fn uncut(&self, wraps: [bool; 2]) -> [bool; 2] {
        [0, 1].map(|axis| wraps[axis] && !self.0[axis].wraps)
    }

    /// The whole height and width, in cells.
    pub fn size(&self) -> [usize; 2] {
        self.0.each_ref().map(|axis| axis.len)
    }

    fn places(&self, tile: usize) -> [usize; 2] {
        [tile / self.0[1].starts.len(), tile % self.0[1].starts.len()]
    }

    pub fn corner(&self, tile: usize) -> [usize; 2] {
        [0, 1].map(|axis| self.0[axis].starts[self.places(tile)[axis]])
    }

    /// What each line and each column of a tile counts for.
    pub fn weights(&self, tile: usize, scale: usize) -> [Vec<f32>; 2] {
        [0, 1].map(|axis| self.0[axis].weights(self.places(tile)[axis], scale))
    }

    /// A tile of a picture or a latent.
    pub fn cut(&self, whole: &Array, tile: usize) -> Array {
        let scale = whole.dims[1] / self.0[0].len;
        whole.crop(self.corner(tile).map(|at| at * scale), self.tile_size(scale))
    }

    /// Blends what `process` gives for each tile.
    pub fn blend(&self, mut process: impl FnMut(usize) -> Result<Array>) -> Result<Array> {
        if self.tile_size(1) == self.size() {
            return process(0);
        }
        let mut blended = Array::new(&[0], Vec::new());
        for index in 0..self.count() {
            let tile = process(index)?;
            let (scale, channels) = (tile.dims[1] / self.0[0].size, tile.width());
            let ([height, width], [top, left]) =
                (self.size().map(|len| len * scale), self.corner(index).map(|at| at * scale));
            if blended.data.is_empty() {
                blended = Array::zeros(&[1, height, width, channels])?;
            }
            let [down, across] = self.weights(index, scale);
            for (i, pixel) in tile.data.chunks(channels).enumerate() {
                let (y, x) = (i / across.len(), i % across.len());
                let sums = &mut blended.data[((top + y) % height * width + (left + x) % width) * channels..];
                sums.iter_mut().zip(pixel).for_each(|(sum, value)| *sum += value * down[y] * across[x]);
            }
        }
        Ok(blended)
    }
}

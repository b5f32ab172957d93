//! Cutting a picture into an upscaler's tiles.
//!
//! Each tile is run with a margin of its surroundings, which is then cut off, so that nothing has to be
//! blended. A picture that tiles gets its margins from the far side.

use std::ops::Range;

use image::{DynamicImage, GenericImageView};

use crate::error::Result;
use crate::ops::Array;
use crate::progress::Monitor;

pub(super) const MARGIN: usize = 32;

/// The tiles along one side. They are all one length, so one graph serves them all.
pub(super) struct UpscaleAxis {
    len: usize,
    /// With its margins.
    pub tile_len: usize,
    /// Where each starts, and the part of the picture that it gives.
    pub tiles: Vec<(isize, Range<usize>)>,
    is_circular: bool,
}

impl UpscaleAxis {
    /// Tiles start at multiples of `multiple`, and are as long as one.
    pub fn new(len: usize, max_tile_len: usize, multiple: usize, is_circular: bool) -> Self {
        let padded_len = len.next_multiple_of(multiple);
        let mut axis = Self {
            len,
            tile_len: padded_len,
            tiles: vec![(0, 0..len)],
            is_circular,
        };
        if padded_len <= max_tile_len && (padded_len == len || !is_circular) {
            return axis;
        }
        // A true edge needs no margin.
        let edge = if is_circular { 0 } else { MARGIN };
        let inner_len = padded_len - 2 * edge;
        let count = inner_len.div_ceil((max_tile_len - 2 * MARGIN) / multiple * multiple);
        let stride = inner_len.div_ceil(count).next_multiple_of(multiple);
        axis.tile_len = stride + 2 * MARGIN;
        let tile = |index: usize| {
            let start = if index == 0 { 0 } else { edge + index * stride };
            let end = if index + 1 == count {
                len
            } else {
                edge + (index + 1) * stride
            };
            let origin = if is_circular {
                start as isize - MARGIN as isize
            } else {
                (index * stride).min(padded_len - axis.tile_len) as isize
            };
            (origin, start..end)
        };
        axis.tiles = (0..count).map(tile).collect();
        axis
    }

    /// Whether its one tile wraps around by circular padding.
    pub fn wraps_by_padding(&self) -> bool {
        self.is_circular && self.tile_len == self.len && self.tiles[0].0 == 0
    }

    /// The picture's index for a position, which may be past an edge.
    fn source(&self, position: isize) -> u32 {
        let len = self.len as isize;
        let index = match position {
            _ if self.is_circular => position.rem_euclid(len),
            _ if position < len => position,
            _ => (2 * (len - 1) - position).max(0),
        };
        index as u32
    }
}

pub(super) struct Tiles {
    pub y: UpscaleAxis,
    pub x: UpscaleAxis,
}

impl Tiles {
    pub fn count(&self) -> usize {
        self.y.tiles.len() * self.x.tiles.len()
    }

    /// `[1, height, width, 3]` in [0, 1].
    pub fn crop(
        &self,
        monitor: &Monitor,
        image: &DynamicImage,
        top: isize,
        left: isize,
    ) -> Result<Array> {
        let mut tile = Array::zeros(&[1, self.y.tile_len, self.x.tile_len, 3])?;
        for (y, row) in (top..).zip(tile.data.chunks_mut(3 * self.x.tile_len)) {
            monitor.pace()?;
            for (x, color) in (left..).zip(row.as_chunks_mut::<3>().0) {
                let [levels @ .., _] = image.get_pixel(self.x.source(x), self.y.source(y)).0;
                *color = levels.map(|level| f32::from(level) / 255.0);
            }
        }
        Ok(tile)
    }
}

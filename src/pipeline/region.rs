//! A rectangle of a picture, and the one that a mask marks.

use std::ops::Range;

use image::GrayImage;

use crate::error::Result;
use crate::picture::raster::{Dimensions, Raster};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Region {
    pub left: u32,
    pub top: u32,
    pub width: u32,
    pub height: u32,
}

impl Region {
    pub fn all((width, height): Dimensions) -> Self {
        Self::spanning(0..width, 0..height)
    }

    fn spanning(columns: Range<u32>, rows: Range<u32>) -> Self {
        Self {
            left: columns.start,
            top: rows.start,
            width: columns.end - columns.start,
            height: rows.end - rows.start,
        }
    }

    /// All that `levels` mark and `padding` around it, widened towards an aspect ratio as far as the
    /// picture allows. If nothing is marked, it is the whole picture.
    pub fn around(raster: Raster, levels: &GrayImage, padding: u32, aspect: f64) -> Result<Self> {
        let (width, height) = levels.dimensions();
        let mut low = (width, height);
        let mut high = (0, 0);
        raster.for_each((width, height), |x, y| {
            if levels[(x, y)][0] > 0 {
                low = (low.0.min(x), low.1.min(y));
                high = (high.0.max(x + 1), high.1.max(y + 1));
            }
        })?;
        if high == (0, 0) {
            return Ok(Self::all((width, height)));
        }
        let padded =
            |low: u32, high: u32, len| low.saturating_sub(padding)..(high + padding).min(len);
        let columns = padded(low.0, high.0, width);
        let rows = padded(low.1, high.1, height);
        let wanted_width = rows.len() as f64 * aspect;
        let wanted_height = columns.len() as f64 / aspect;
        Ok(Self::spanning(
            widened(columns, wanted_width, width),
            widened(rows, wanted_height, height),
        ))
    }

    pub fn size(self) -> Dimensions {
        (self.width, self.height)
    }

    /// Where a pixel of the picture is within it, if it is.
    pub fn locate(self, x: u32, y: u32) -> Option<(u32, u32)> {
        let within = (x.checked_sub(self.left)?, y.checked_sub(self.top)?);
        (within.0 < self.width && within.1 < self.height).then_some(within)
    }
}

/// `span`, grown about its middle to the `wanted` length, and moved to lie within `len`.
fn widened(span: Range<u32>, wanted: f64, len: u32) -> Range<u32> {
    let own = span.end - span.start;
    let wanted = (wanted.round() as u32).clamp(own, len);
    let start = span
        .start
        .saturating_sub((wanted - own) / 2)
        .min(len - wanted);
    start..start + wanted
}

#[cfg(test)]
mod tests {
    use image::Luma;

    use super::*;

    #[test]
    fn a_region_holds_the_mask_and_its_padding_and_has_the_aspect_if_it_can() -> Result<()> {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..300 {
            let (width, height) = (rng.u32(1..60), rng.u32(1..60));
            let marked = [(); 2].map(|()| (rng.u32(..width), rng.u32(..height)));
            let level = |x, y| Luma([u8::from(marked.contains(&(x, y)))]);
            let levels = GrayImage::from_fn(width, height, level);
            let padding = rng.u32(..8);
            let region = Region::around(Raster::unpaced(false, false), &levels, padding, 1.0)?;

            assert!(region.left + region.width <= width && region.top + region.height <= height);
            for (x, y, _) in levels.enumerate_pixels() {
                let is_near = |&(a, b): &(u32, u32)| a.abs_diff(x).max(b.abs_diff(y)) <= padding;
                assert!(region.locate(x, y).is_some() || !marked.iter().any(is_near));
            }
            let is_cut = region.width == width || region.height == height;
            assert!(region.width == region.height || is_cut, "{region:?}");
        }
        Ok(())
    }
}

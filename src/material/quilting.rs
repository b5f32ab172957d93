//! Making a photograph tile, as image quilting joins its patches (Efros and Freeman 2001).
//!
//! Along each axis the far end is laid over the near end, at the distance at which they are most
//! alike. That lines up bricks and planks. The two are then joined along the path where they differ
//! least, so nothing shows twice.

use std::ops::RangeInclusive;

use image::{Rgb, RgbImage};

use crate::error::Result;
use crate::ops::Circular;
use crate::picture::raster::Raster;

/// The width of the overlap, as a share of the axis.
const OVERLAP: f32 = 0.125;
/// The least share of an axis that is kept.
const MIN_KEPT: f32 = 0.6;
/// Half the width of the fade along the join, as a share of the axis.
const FEATHER: f32 = 0.006;
/// About how many pixels along each side of an overlap are compared.
const SAMPLES: u32 = 192;

/// An image as `lines` lines of `len` pixels along one axis.
#[derive(Clone, Copy)]
struct Lines<'a> {
    image: &'a RgbImage,
    is_vertical: bool,
    len: u32,
    lines: u32,
}

impl<'a> Lines<'a> {
    fn new(image: &'a RgbImage, is_vertical: bool) -> Self {
        let (width, height) = image.dimensions();
        Self {
            image,
            is_vertical,
            len: if is_vertical { height } else { width },
            lines: if is_vertical { width } else { height },
        }
    }

    /// From a position and a line to x and y, or back.
    fn oriented(self, a: u32, b: u32) -> (u32, u32) {
        if self.is_vertical { (b, a) } else { (a, b) }
    }

    fn color(self, position: u32, line: u32) -> [f32; 3] {
        self.image[self.oriented(position, line)].0.map(f32::from)
    }

    /// The squared difference between two pixels of a line.
    fn difference(self, a: u32, b: u32, line: u32) -> f32 {
        let pairs = self.color(a, line).into_iter().zip(self.color(b, line));
        pairs.map(|(a, b)| (a - b).powi(2)).sum()
    }

    /// Whether the step from the last pixels to the first stands out from the steps beside it.
    fn has_seam(self) -> bool {
        let step = |position: u32| -> f32 {
            let [a, b] = [position, position + 1].map(|at| at % self.len);
            let differences = (0..self.lines).map(|line| self.difference(a, b, line).sqrt());
            differences.sum()
        };
        let last = self.len - 1;
        let beside = [0, 1, last - 2, last - 1].map(step);
        step(last) > 1.25 * beside.into_iter().fold(0.0, f32::max) + self.lines as f32
    }

    fn overlap(self) -> u32 {
        (OVERLAP * self.len as f32) as u32
    }

    /// The one of `periods`, in steps of `stride`, after which the start comes again most nearly. Of
    /// equally good ones it takes the one that keeps closest to the share `preferred`.
    fn best_period(
        self,
        raster: Raster,
        periods: RangeInclusive<u32>,
        stride: u32,
        preferred: f32,
    ) -> Result<u32> {
        let sampled = |len: u32| (0..len).step_by(len.div_ceil(SAMPLES) as usize);
        let mut best = (f32::INFINITY, *periods.end());
        for period in periods.step_by(stride as usize) {
            raster.pace()?;
            let mut mismatch = 1.0;
            for line in sampled(self.lines) {
                for position in sampled(self.overlap()) {
                    mismatch += self.difference(position, position + period, line);
                }
            }
            let departure = (period as f32 / self.len as f32 - preferred).abs();
            let cost = mismatch * (1.0 + 3.0 * departure);
            if cost < best.0 {
                best = (cost, period);
            }
        }
        Ok(best.1)
    }

    fn period(self, raster: Raster, preferred: f32) -> Result<u32> {
        let shortest = (MIN_KEPT * self.len as f32) as u32;
        let longest = self.len - self.overlap();
        let stride = self.len.div_ceil(512);
        let rough = self.best_period(raster, shortest..=longest, stride, preferred)?;
        let near = rough - stride..=longest.min(rough + stride);
        self.best_period(raster, near, 1, preferred)
    }

    /// For each line, the position among `span` at which the far end gives way to the near end. With
    /// `closing`, the path starts and ends there.
    fn cheapest_path(
        self,
        raster: Raster,
        period: u32,
        span: RangeInclusive<u32>,
        closing: Option<u32>,
    ) -> Result<Vec<u32>> {
        let positions = Vec::from_iter(span);
        let is_open = |position| closing.is_none_or(|closing| closing == position);
        let start_cost = |&position: &u32| {
            if is_open(position) {
                0.0
            } else {
                f32::INFINITY
            }
        };
        let mut costs: Vec<f32> = positions.iter().map(start_cost).collect();
        let cheapest = |costs: &[f32], among: RangeInclusive<usize>| {
            among.min_by(|&a, &b| costs[a].total_cmp(&costs[b]))
        };
        let last = positions.len() - 1;
        let mut origins: Vec<Vec<usize>> = Vec::new();
        for line in 0..self.lines {
            raster.pace()?;
            let origin = |index: usize| {
                let reachable = index.saturating_sub(1)..=last.min(index + 1);
                cheapest(&costs, reachable).unwrap_or(index)
            };
            let row: Vec<usize> = (0..=last).map(origin).collect();
            let cost = |(&origin, &position): (&usize, &u32)| {
                costs[origin] + self.difference(position, position + period, line)
            };
            costs = row.iter().zip(&positions).map(cost).collect();
            origins.push(row);
        }
        let mut index = match closing {
            Some(position) => (position - positions[0]) as usize,
            None => cheapest(&costs, 0..=last).unwrap_or(0),
        };
        let mut path = vec![0; origins.len()];
        for (position, row) in path.iter_mut().zip(&origins).rev() {
            *position = positions[index];
            index = row[index];
        }
        Ok(path)
    }

    /// One period, with the join along its edges.
    fn join(self, raster: Raster, period: u32) -> Result<RgbImage> {
        let overlap = self.overlap();
        let feather = (FEATHER * self.len as f32).ceil() as u32;
        let span = feather..=overlap - 1 - feather;
        // The path has to meet itself, so that the other axis can tile too.
        let open = self.cheapest_path(raster, period, span.clone(), None)?;
        let path = self.cheapest_path(raster, period, span, open.last().copied())?;
        raster.image(self.oriented(period, self.lines), |x, y| {
            let (position, line) = self.oriented(x, y);
            let position = (position + overlap / 2) % period;
            let near = self.color(position, line);
            let far = self.color(position.min(overlap - 1) + period, line);
            let past = (position as f32 - path[line as usize] as f32) / feather as f32;
            let weight = (0.5 + 0.5 * past).clamp(0.0, 1.0);
            Rgb([0, 1, 2].map(|i| (far[i] + weight * (near[i] - far[i]) + 0.5) as u8))
        })
    }
}

/// An axis of fewer pixels has no room for a join.
const MIN_LEN: u32 = 32;

/// The axes along which a picture would show a seam if it were tiled.
pub(crate) fn seams_of(picture: &RgbImage) -> Circular {
    let has_seam = |is_vertical| {
        let lines = Lines::new(picture, is_vertical);
        lines.len >= MIN_LEN && lines.has_seam()
    };
    Circular {
        x: has_seam(false),
        y: has_seam(true),
    }
}

/// A part of `picture` that tiles along the axes of its `seams`, as nearly of the same aspect ratio
/// as its pattern allows.
pub(crate) fn make_tileable(
    raster: Raster,
    mut picture: RgbImage,
    seams: Circular,
) -> Result<RgbImage> {
    let mut kept = 1.0;
    for (has_seam, is_vertical) in [(seams.x, false), (seams.y, true)] {
        if has_seam {
            let lines = Lines::new(&picture, is_vertical);
            let period = lines.period(raster, kept)?;
            kept = period as f32 / lines.len as f32;
            picture = lines.join(raster, period)?;
        }
    }
    Ok(picture)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeating_pattern_of_any_size_is_cut_to_whole_periods() -> Result<()> {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..30 {
            let (width, height) = (rng.u32(MIN_LEN..200), rng.u32(MIN_LEN..200));
            let [across, down] = [width, height].map(|len| rng.u32(3..=len / 4));
            let cell = RgbImage::from_fn(across, down, |_, _| Rgb([(); 3].map(|()| rng.u8(..))));
            let picture = RgbImage::from_fn(width, height, |x, y| cell[(x % across, y % down)]);
            let both = Circular { x: true, y: true };
            let tile = make_tileable(Raster::unpaced(true, true), picture, both)?;
            assert_eq!((tile.width() % across, tile.height() % down), (0, 0));
            for (x, y, pixel) in tile.enumerate_pixels() {
                assert_eq!(*pixel, tile[(x % across, y % down)]);
            }
        }
        Ok(())
    }
}

//! A material's relief. Its height map, its normals and its occlusion all come from one height
//! field, so they agree.

use std::f32::consts::TAU;

use image::{GrayImage, ImageBuffer, Luma, Rgb, RgbImage};

use super::guided::Guide;
use super::lighting::broad_shape;
use super::normal::encode_normal;
use super::poisson::integrate;
use crate::error::Result;
use crate::picture::raster::{Dimensions, Field, Kernel, Raster, limited, to_byte, wrap};

type Gray16Image = ImageBuffer<Luma<u16>, Vec<u16>>;

/// The least that a height map spans, so that a flat surface stays flat. As every height here, it
/// is a fraction of the longer side.
const MIN_RANGE: f32 = 0.004;
/// A depth model's result has no scale. This is the RMS height that it is given.
const DEPTH_RMS: f32 = 0.004;
/// A normal that lies flatter than this is taken to be at it, which bounds the slope near 4.
const MIN_NORMAL_Z: f32 = 0.25;
/// The picture adds detail up to this multiple of an estimate's resolution. Beyond it, the steps of
/// its 8 bits would show in the normals.
const MAX_DETAIL: u32 = 4;

const OCCLUSION_SIDE: u32 = 512;
const OCCLUSION_DIRECTIONS: usize = 12;
/// Where the horizon is looked for.
const OCCLUSION_DISTANCES: [f32; 6] = [0.004, 0.008, 0.014, 0.022, 0.034, 0.05];

pub(super) struct HeightField<'a> {
    raster: Raster<'a>,
    heights: Field<1>,
}

fn mean(values: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = values.len() as f64;
    (values.map(f64::from).sum::<f64>() / count) as f32
}

impl<'a> HeightField<'a> {
    /// From heights in pixels of a picture of this size.
    pub fn from_pixels(
        raster: Raster<'a>,
        size: Dimensions,
        height: impl Fn(u32, u32) -> f32,
    ) -> Result<Self> {
        let side = size.0.max(size.1) as f32;
        let heights = raster.field(size, |x, y| [height(x, y) / side])?;
        Ok(Self { raster, heights })
    }

    /// From directions with X right and Y up, and channels from 0 to 1. A tilt of the whole surface
    /// is left out.
    pub fn from_normals(raster: Raster<'a>, normals: &Field<3>) -> Result<Self> {
        let size = normals.dimensions();
        let slopes = raster.field(size, |x, y| {
            let [right, up, out] = normals[(x, y)].map(|channel| 2.0 * channel - 1.0);
            let length = (right * right + up * up + out * out).sqrt();
            let out = out.max(MIN_NORMAL_Z * length).max(f32::EPSILON);
            [-right / out, up / out]
        })?;
        let tilt = [0, 1].map(|axis| mean(slopes.data.iter().map(|slope| slope[axis])));
        let level = raster.field(size, |x, y| {
            [0, 1].map(|axis| slopes[(x, y)][axis] - tilt[axis])
        })?;
        let heights = integrate(raster, &level)?;
        Self::from_pixels(raster, size, |x, y| heights[(x, y)][0])
    }

    /// From a grey image in which farther is lighter. Its broad shape is left out, since that is the
    /// camera's perspective.
    pub fn from_depth(raster: Raster<'a>, depth: &Field<3>) -> Result<Self> {
        let size = depth.dimensions();
        let nearness = |x, y| [-depth[(x, y)].iter().sum::<f32>() / 3.0];
        let broad = broad_shape(raster, size, nearness)?;
        let broad = raster.resize(&broad, size)?;
        let relief = raster.field(size, |x, y| [nearness(x, y)[0] - broad[(x, y)][0]])?;
        let rms = mean(relief.data.iter().map(|[value]| value * value)).sqrt();
        // The floor keeps the noise on a flat surface from becoming relief.
        let scale = DEPTH_RMS / rms.max(0.02);
        let heights = raster.field(size, |x, y| [scale * relief[(x, y)][0]])?;
        Ok(Self { raster, heights })
    }

    /// At the size of `picture`, and with its edges.
    pub fn upsampled(self, picture: &RgbImage) -> Result<Self> {
        let raster = self.raster;
        let size = self.heights.dimensions();
        if size == picture.dimensions() {
            return Ok(self);
        }
        let detail_size = limited(picture.dimensions(), MAX_DETAIL * size.0.max(size.1));
        let detail = raster.resize_picture(picture, detail_size)?;
        let heights = Guide::new(raster, &detail, size)?.upsample(|x, y| self.at(x, y))?;
        let heights = raster.resize(&heights, picture.dimensions())?;
        Ok(Self { raster, heights })
    }

    fn at(&self, x: u32, y: u32) -> f32 {
        self.heights[(x, y)][0]
    }

    /// The map, and the height that its whole range stands for.
    pub fn height_map(&self) -> Result<(Gray16Image, f32)> {
        let size = self.heights.dimensions();
        let mut low = f32::INFINITY;
        let mut high = f32::NEG_INFINITY;
        self.raster.for_each(size, |x, y| {
            low = low.min(self.at(x, y));
            high = high.max(self.at(x, y));
        })?;
        let range = (high - low).max(MIN_RANGE);
        let middle = (low + high) / 2.0;
        let map = self.raster.image(size, |x, y| {
            let level = 0.5 + (self.at(x, y) - middle) / range;
            Luma([(65535.0 * level + 0.5) as u16])
        })?;
        Ok((map, range))
    }

    /// From central differences, with X right and Y up.
    pub fn normal_map(&self) -> Result<RgbImage> {
        let (width, height) = self.heights.dimensions();
        let circular = self.raster.circular;
        let scale = self.heights.longer_side() / 2.0;
        let neighbors = |index: u32, len, is_circular| {
            [-1, 1].map(|step| wrap(i64::from(index) + step, len, is_circular))
        };
        self.raster.image((width, height), |x, y| {
            let [left, right] = neighbors(x, width, circular.x);
            let [above, below] = neighbors(y, height, circular.y);
            let normal_x = scale * (self.at(left, y) - self.at(right, y));
            let normal_y = scale * (self.at(x, below) - self.at(x, above));
            Rgb(encode_normal([normal_x, normal_y, 1.0]))
        })
    }

    /// Horizon-based ambient occlusion (Bavoil et al. 2008): the share of the sky that each point
    /// sees.
    pub fn occlusion_map(&self) -> Result<GrayImage> {
        let raster = self.raster;
        let size = self.heights.dimensions();
        let coarse = raster.resize(&self.heights, limited(size, OCCLUSION_SIDE))?;
        let side = coarse.longer_side();
        // Each sample's offset in whole pixels, and the reciprocal of its distance.
        let ray = |direction: usize| {
            let (sin, cos) = (TAU * direction as f32 / OCCLUSION_DIRECTIONS as f32).sin_cos();
            OCCLUSION_DISTANCES.map(|distance| {
                let [x, y] = [cos, sin].map(|unit| (unit * (distance * side).max(1.0)).round());
                (x as i64, y as i64, side / x.hypot(y))
            })
        };
        let rays: [_; OCCLUSION_DIRECTIONS] = std::array::from_fn(ray);
        let visibility = raster.field(coarse.dimensions(), |x, y| {
            let hidden = rays.iter().map(|ray| {
                let slopes = ray.iter().map(|&(right, down, nearness)| {
                    let other_x = wrap(i64::from(x) + right, coarse.width, raster.circular.x);
                    let other_y = wrap(i64::from(y) + down, coarse.height, raster.circular.y);
                    (coarse[(other_x, other_y)][0] - coarse[(x, y)][0]) * nearness
                });
                let horizon = slopes.fold(0.0, f32::max);
                horizon / (1.0 + horizon * horizon).sqrt()
            });
            [1.0 - hidden.sum::<f32>() / OCCLUSION_DIRECTIONS as f32]
        })?;
        let mut map = GrayImage::new(size.0, size.1);
        raster.filter(
            Kernel::CatmullRom,
            visibility.dimensions(),
            |x, y| visibility[(x, y)],
            size,
            |x, y, [value]| map[(x, y)] = Luma([to_byte(value)]),
        )?;
        Ok(map)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A Gaussian bump, 4 pixels high, that lies across the corners of a tile of 64. It gives the
    /// height, and the normal with X right and Y up.
    fn bump(x: u32, y: u32) -> (f32, [f32; 3]) {
        let [right, down] = [x, y].map(|at| ((at + 32) % 64) as f32 - 32.0);
        let height = 4.0 * (-(right * right + down * down) / 72.0).exp();
        (height, [height * right / 36.0, -height * down / 36.0, 1.0])
    }

    #[test]
    fn normals_integrate_to_their_height_which_gives_them_back() -> Result<()> {
        let normals = Raster::unpaced(true, true).field((64, 64), |x, y| {
            bump(x, y).1.map(|channel| (channel + 1.0) / 2.0)
        })?;
        let field = HeightField::from_normals(Raster::unpaced(true, true), &normals)?;
        let (heights, range) = field.height_map()?;
        assert!((64.0 * range - 4.0).abs() < 0.05, "{range}");
        for (x, y, Rgb(actual)) in field.normal_map()?.enumerate_pixels() {
            let (height, normal) = bump(x, y);
            assert!((f32::from(heights[(x, y)][0]) / 65535.0 - height / 4.0).abs() < 0.01);
            for (actual, expected) in actual.iter().zip(encode_normal(normal)) {
                assert!(actual.abs_diff(expected) <= 1);
            }
        }
        Ok(())
    }

    #[test]
    fn what_is_nearer_is_higher_and_the_cameras_tilt_is_not_relief() -> Result<()> {
        let depth = Raster::unpaced(false, false).field((64, 64), |x, y| {
            [0.3 + x as f32 / 128.0 - 0.05 * bump(x + 32, y + 32).0; 3]
        })?;
        let field = HeightField::from_depth(Raster::unpaced(false, false), &depth)?;
        let rise = field.at(32, 32) - field.at(2, 32);
        assert!(rise > 0.0);
        assert!((field.at(61, 32) - field.at(2, 32)).abs() < 0.05 * rise);
        Ok(())
    }

    #[test]
    fn the_bottom_of_a_cone_sees_the_sky_that_its_slope_leaves() -> Result<()> {
        let height = |x: u32, y: u32| (x as f32 - 64.0).hypot(y as f32 - 64.0).min(30.0);
        let field = HeightField::from_pixels(Raster::unpaced(true, true), (128, 128), height)?;
        let occlusion = field.occlusion_map()?;
        // The horizon is at 45 degrees: 1 - sin 45° is 0.293.
        assert!(occlusion[(64, 64)][0].abs_diff(75) <= 1);
        assert_eq!(occlusion[(0, 0)][0], 255);
        Ok(())
    }
}

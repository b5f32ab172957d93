//! Taking the broad lighting out of a photograph: a gradient, a vignette, a soft shadow.

use image::{Rgb, RgbImage};

use crate::error::Result;
use crate::picture::raster::{Dimensions, Field, Kernel, Raster};
use crate::picture::{to_linear, to_srgb};

/// The side at which broad shapes are worked on, and the blur that keeps only them.
const COARSE_SIDE: u32 = 48;
const BLUR: Kernel = Kernel::Gaussian(6.0);
/// No part is made more than this many times as bright, or as dark.
const MAX_GAIN: f32 = 4.0;

/// The low frequencies of `source`, in a small field. A plane is fitted first, since a blur alone
/// falls short of a gradient at the edges.
pub(super) fn broad_shape(
    raster: Raster,
    size: Dimensions,
    source: impl Fn(u32, u32) -> [f32; 1],
) -> Result<Field<1>> {
    let coarse_size = (COARSE_SIDE, COARSE_SIDE);
    let coarse = raster.filtered(Kernel::Triangle, size, source, coarse_size)?;
    let centered = |at: u32| at as f32 - (COARSE_SIDE - 1) as f32 / 2.0;
    let mut moments = [0.0; 2];
    let mut norm = 0.0;
    raster.for_each(coarse_size, |x, y| {
        moments[0] += centered(x) * coarse[(x, y)][0];
        moments[1] += centered(y) * coarse[(x, y)][0];
        norm += centered(x).powi(2);
    })?;
    // What tiles along an axis has no gradient along it.
    let slope_x = f32::from(!raster.circular.x) * moments[0] / norm;
    let slope_y = f32::from(!raster.circular.y) * moments[1] / norm;
    let plane = |x, y| slope_x * centered(x) + slope_y * centered(y);
    let level = |x, y| [coarse[(x, y)][0] - plane(x, y)];
    let blurred = raster.filtered(BLUR, coarse_size, level, coarse_size)?;
    raster.field(coarse_size, |x, y| [blurred[(x, y)][0] + plane(x, y)])
}

/// Evens out the luminance, and keeps its geometric mean.
pub(crate) fn flatten_lighting(raster: Raster, photograph: &RgbImage) -> Result<RgbImage> {
    let size = photograph.dimensions();
    let log_luminance = |x, y| {
        let [red, green, blue] = photograph[(x, y)].0.map(to_linear);
        // Rec. 709's weights, and a floor for black.
        [(0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.002).ln()]
    };
    let lighting = broad_shape(raster, size, log_luminance)?;
    let mean = lighting.data.as_flattened().iter().sum::<f32>() / lighting.data.len() as f32;
    let gain =
        |x, y| lighting[(x, y)].map(|log| (mean - log).exp().clamp(1.0 / MAX_GAIN, MAX_GAIN));
    let mut flat = RgbImage::new(size.0, size.1);
    let relight = |x, y, [gain]: [f32; 1]| {
        let Rgb(color) = photograph[(x, y)];
        flat[(x, y)] = Rgb(color.map(|level| to_srgb(gain * to_linear(level))));
    };
    let from = lighting.dimensions();
    raster.filter(Kernel::Triangle, from, gain, size, relight)?;
    Ok(flat)
}

//! Guided upsampling (He and Sun 2015): a map that was estimated at a low resolution gets the
//! edges of its picture.
//!
//! Around each pixel the map is regressed on the picture's colour. That regression then turns the
//! picture's detail into the map's, so the estimate decides whether light means high or low there.

use image::RgbImage;

use crate::error::Result;
use crate::picture::raster::{Dimensions, Field, Kernel, Raster, to_unit};

/// In pixels of the estimate.
const WINDOW: Kernel = Kernel::Gaussian(1.5);
/// Added to the colours' variance, so that noise in a plain area explains nothing.
const REGULARIZATION: f32 = 0.004;

/// A picture, as the guide for maps of one smaller size.
pub(super) struct Guide<'a> {
    raster: Raster<'a>,
    picture: &'a RgbImage,
    /// The picture at the maps' size.
    coarse: Field<3>,
}

impl<'a> Guide<'a> {
    pub fn new(raster: Raster<'a>, picture: &'a RgbImage, maps_size: Dimensions) -> Result<Self> {
        Ok(Self {
            raster,
            picture,
            coarse: raster.colors(picture, maps_size)?,
        })
    }

    /// `map` at the picture's size.
    pub fn upsample(&self, map: impl Fn(u32, u32) -> f32) -> Result<Field<1>> {
        let from = self.coarse.dimensions();
        let (width, height) = self.picture.dimensions();
        if width <= from.0 && height <= from.1 {
            let source = |x, y| [map(x, y)];
            return self
                .raster
                .filtered(Kernel::CatmullRom, from, source, (width, height));
        }
        let slopes = self.regress(&map)?;
        let source = |x, y| {
            let [a, b, c] = slopes[(x, y)];
            let [red, green, blue] = self.coarse[(x, y)];
            [map(x, y), a, b, c, red, green, blue]
        };
        let mut data = Vec::with_capacity(width as usize * height as usize);
        let sink = |x, y, [value, a, b, c, red, green, blue]: [f32; 7]| {
            let fine = self.picture[(x, y)].0.map(to_unit);
            let detail = [fine[0] - red, fine[1] - green, fine[2] - blue];
            data.push([value + dot([a, b, c], detail)]);
        };
        self.raster
            .filter(Kernel::CatmullRom, from, source, (width, height), sink)?;
        Ok(Field {
            width,
            height,
            data,
        })
    }

    /// The map's slope by each colour.
    fn regress(&self, map: impl Fn(u32, u32) -> f32) -> Result<Field<3>> {
        let size = self.coarse.dimensions();
        // The products of (red, green, blue, map) with (red, green, blue, 1).
        let products = |x, y| -> [f32; 16] {
            let [red, green, blue] = self.coarse[(x, y)];
            let left = [red, green, blue, map(x, y)];
            let right = [red, green, blue, 1.0];
            std::array::from_fn(|index| left[index / 4] * right[index % 4])
        };
        let mut slopes = Field {
            width: size.0,
            height: size.1,
            data: Vec::new(),
        };
        self.raster
            .filter(WINDOW, size, products, size, |_, _, moments| {
                let mean = |index: usize| moments[4 * index + 3];
                let covariances = |row: usize| -> [f32; 3] {
                    std::array::from_fn(|column| {
                        let ridge = if row == column { REGULARIZATION } else { 0.0 };
                        moments[4 * row + column] - mean(row) * mean(column) + ridge
                    })
                };
                slopes
                    .data
                    .push(solve([0, 1, 2].map(covariances), covariances(3)));
            })?;
        Ok(slopes)
    }
}

pub(super) fn dot(a: [f32; 3], b: [f32; 3]) -> f32 {
    a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
}

fn cross(a: [f32; 3], b: [f32; 3]) -> [f32; 3] {
    [
        a[1] * b[2] - a[2] * b[1],
        a[2] * b[0] - a[0] * b[2],
        a[0] * b[1] - a[1] * b[0],
    ]
}

/// Cramer's rule, for a symmetric matrix.
fn solve([a, b, c]: [[f32; 3]; 3], right: [f32; 3]) -> [f32; 3] {
    let determinant = dot(a, cross(b, c));
    [cross(b, c), cross(c, a), cross(a, b)].map(|row| dot(row, right) / determinant)
}

#[cfg(test)]
mod tests {
    use image::Rgb;

    use super::*;

    #[test]
    fn an_edge_is_restored_whichever_of_its_sides_is_lighter() -> Result<()> {
        let is_stripe = |x: u32| (21..45).contains(&x);
        let raster = Raster::unpaced(true, true);
        let truth = raster.field((64, 8), |x, _| [f32::from(is_stripe(x))])?;
        let coarse = raster.resize(&truth, (16, 2))?;
        let worst_error = |map: Field<1>| {
            let errors = map.data.iter().zip(&truth.data);
            errors.fold(0.0, |worst, ([a], [b])| (a - b).abs().max(worst))
        };
        assert!(worst_error(raster.resize(&coarse, (64, 8))?) > 0.35);
        for [inside, outside] in [[[220, 210, 200], [150, 60, 40]], [[20; 3], [150, 60, 40]]] {
            let color = |x, _| Rgb(if is_stripe(x) { inside } else { outside });
            let picture = RgbImage::from_fn(64, 8, color);
            let guide = Guide::new(raster, &picture, (16, 2))?;
            assert!(worst_error(guide.upsample(|x, y| coarse[(x, y)][0])?) < 0.1);
        }
        Ok(())
    }
}

//! The picture and the mask that inpainting works on, and blending what is drawn back into them.

use std::sync::Arc;

use image::{DynamicImage, GenericImageView, GrayImage, Luma, RgbImage, Rgba};

use super::pixels::{draw, nearest};
use super::region::Region;
use crate::error::Result;
use crate::ops::Circular;
use crate::picture::raster::{Dimensions, Raster};

/// What a request's mask and its options come to.
#[derive(Debug)]
pub(super) struct Canvas {
    /// How much of each pixel of the request's image is redrawn, stretched over it.
    pub levels: GrayImage,
    /// The mask reaches where the picture is wholly transparent, so what is drawn has to become opaque.
    pub outpaints: bool,
    /// Whether the picture had alpha before it got any margins.
    pub has_alpha: bool,
    /// The picture that the request's image is cut from, if only the masked area is drawn.
    pub whole: Option<Whole>,
}

#[derive(Debug)]
pub(super) struct Whole {
    pub picture: Arc<DynamicImage>,
    /// At the picture's size.
    pub levels: GrayImage,
    pub region: Region,
    pub circular: Circular,
}

impl Canvas {
    /// That of one pixel, with the request's image stretched to `size`.
    pub fn level(&self, size: Dimensions, x: u32, y: u32) -> u8 {
        nearest(&self.levels, size, x, y)[0]
    }

    /// `original`, which has the result's size, with `decoded` over it by the mask.
    pub fn blend(
        &self,
        raster: Raster,
        original: &DynamicImage,
        decoded: &RgbImage,
    ) -> Result<DynamicImage> {
        let size = original.dimensions();
        let (levels, region) = match &self.whole {
            Some(whole) => (&whole.levels, whole.region),
            None => (&self.levels, Region::all(size)),
        };
        let drawn = raster.resize_picture(decoded, region.size())?;
        draw(raster, size, self.has_alpha, |x, y| {
            let Rgba(mut pixel) = original.get_pixel(x, y);
            let Luma([level]) = nearest(levels, size, x, y);
            let Some(within) = region.locate(x, y).filter(|_| level > 0) else {
                return Rgba(pixel);
            };
            let mut weight = f32::from(level) / 255.0;
            if self.outpaints {
                // What is drawn is opaque, and goes over the picture.
                let alpha = weight + (1.0 - weight) * f32::from(pixel[3]) / 255.0;
                pixel[3] = (255.0 * alpha).round() as u8;
                weight /= alpha;
            }
            for (old, new) in pixel.iter_mut().zip(drawn[within].0) {
                let blended = f32::from(*old) + weight * (f32::from(new) - f32::from(*old));
                *old = blended.round() as u8;
            }
            Rgba(pixel)
        })
    }
}

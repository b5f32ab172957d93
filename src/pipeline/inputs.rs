//! A request's pictures at the sizes that the networks see, and what they leave in the result.

use image::imageops::{self, FilterType};
use image::{DynamicImage, GenericImageView, GrayImage, Luma, RgbImage};

use super::pixels::{self, scale_nearest};
use super::{Request, Settings};
use crate::error::Result;
use crate::models::{Defaults, Task};
use crate::ops::Array;

/// References are scaled to the output's area, but to no more than this.
const LARGEST_REFERENCE: f64 = 1024.0 * 1024.0;

pub(super) struct Inputs<'a> {
    /// What sampling starts from, at the output's size.
    pub start: Option<DynamicImage>,
    pub references: Vec<DynamicImage>,
    pub control: Option<DynamicImage>,
    /// At the output's size: 1 where the picture is redrawn, and 0 where it is kept.
    mask: Option<GrayImage>,
    request: &'a Request,
    /// Of the finished picture.
    size: (u32, u32),
}

/// A mask at a size. White is redrawn, and what is transparent counts as black.
fn binary(mask: &DynamicImage, (width, height): (u32, u32)) -> GrayImage {
    let levels = scale_nearest(mask, width, height).into_luma_alpha8();
    GrayImage::from_fn(width, height, |x, y| Luma([u8::from(levels[(x, y)].0.iter().all(|&level| level >= 128))]))
}

impl<'a> Inputs<'a> {
    pub fn new(request: &'a Request, settings: &Settings, model: &Defaults) -> Self {
        let (aligned, image) = ((settings.width, settings.height), request.image.as_deref());
        let at_size = |image: &DynamicImage| scale_nearest(image, aligned.0, aligned.1);
        let area = LARGEST_REFERENCE.min(f64::from(aligned.0) * f64::from(aligned.1));
        let reference = |image: &DynamicImage| {
            let (factor, unit) =
                ((area / (f64::from(image.width()) * f64::from(image.height()))).sqrt(), f64::from(model.multiple));
            let side = |length: u32| ((f64::from(length) * factor / unit).round().max(1.0) * unit) as u32;
            scale_nearest(image, side(image.width()), side(image.height()))
        };
        let edited = image.filter(|_| model.task == Task::Editing);
        // What a mask keeps can be exact only at the picture's own size.
        let own_size = image.filter(|_| request.mask.is_some() && request.width.or(request.height).is_none());
        Self {
            start: image.filter(|_| edited.is_none() || request.mask.is_some()).map(at_size),
            references: edited
                .into_iter()
                .chain(request.references.iter().map(|image| &**image))
                .map(reference)
                .collect(),
            control: request.control_image.as_deref().map(at_size),
            mask: request.mask.as_deref().map(|mask| binary(mask, aligned)),
            request,
            size: own_size.map_or(aligned, GenericImageView::dimensions),
        }
    }

    pub fn has_mask(&self) -> bool {
        self.mask.is_some()
    }

    /// `[1, height, width, 1]`: 1 for each latent cell of which any pixel is redrawn.
    pub fn latent_mask(&self, scale: usize, [height, width]: [usize; 2]) -> Array {
        let mut cells = Array::filled(&[1, height, width, 1], if self.has_mask() { 0.0 } else { 1.0 });
        for (x, y, _) in self.mask.iter().flat_map(GrayImage::enumerate_pixels).filter(|pixel| pixel.2[0] == 1) {
            cells.data[y as usize / scale * width + x as usize / scale] = 1.0;
        }
        cells
    }

    /// The starting picture with middle grey where it is redrawn.
    pub fn masked(&self) -> Result<Option<Array>> {
        let Some(mut picture) = self.start.as_ref().map(pixels::to_array).transpose()? else { return Ok(None) };
        for (index, pixel) in picture.data.chunks_mut(3).enumerate() {
            if self.mask.as_ref().is_none_or(|mask| mask.as_raw()[index] == 1) {
                pixel.fill(0.0);
            }
        }
        Ok(Some(picture))
    }

    /// The request's picture, at the result's size.
    pub fn unchanged(&self) -> Option<DynamicImage> {
        self.request.image.as_deref().map(|image| scale_nearest(image, self.size.0, self.size.1))
    }

    /// The result: `drawn`, with the alpha of the request's picture, and its pixels outside the mask.
    pub fn finish(&self, mut drawn: RgbImage) -> DynamicImage {
        let Some(original) = self.unchanged() else { return drawn.into() };
        if drawn.dimensions() != self.size {
            drawn = imageops::resize(&drawn, self.size.0, self.size.1, FilterType::CatmullRom);
        }
        let mask = self.request.mask.as_deref().map(|mask| binary(mask, self.size));
        for (x, y, _) in mask.iter().flat_map(GrayImage::enumerate_pixels).filter(|pixel| pixel.2[0] == 0) {
            drawn[(x, y)] = image::Pixel::to_rgb(&original.get_pixel(x, y));
        }
        pixels::with_alpha_of(drawn, &original)
    }
}

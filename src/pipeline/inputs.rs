//! A request's pictures at the sizes that the networks see, and what they leave in the result.

use image::imageops::FilterType;
use image::{DynamicImage, GenericImageView, GrayImage, Luma, RgbImage};

use super::autoencode::{Pixels, Source};
use super::pixels::{self, scale_nearest};
use super::{Request, Settings};
use crate::error::Result;
use crate::models::{Defaults, Task};
use crate::ops::Array;
use crate::picture::resize_wrapping;
use crate::plan::Surface;

/// References are scaled to the output's area, but to no more than this.
const LARGEST_REFERENCE: f64 = 1024.0 * 1024.0;

pub(super) struct Inputs<'a> {
    /// What sampling starts from, at the output's size.
    start: Option<DynamicImage>,
    /// Each with the height and width that it is stretched to.
    references: Vec<(&'a DynamicImage, [usize; 2])>,
    /// The same for a texture, with whether it is the first reference and not the start.
    surface: Option<(&'a Surface, [usize; 2], bool)>,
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
        let reference = |width: u32, height: u32| {
            let (factor, unit) = ((area / (f64::from(width) * f64::from(height))).sqrt(), f64::from(model.multiple));
            [height, width].map(|length| ((f64::from(length) * factor / unit).round().max(1.0) * unit) as usize)
        };
        let edits = model.task == Task::Editing && !request.redraws;
        let edited = image.filter(|_| edits);
        let stretched = |surface: &'a Surface| match edits {
            true => (surface, reference(surface.size[1] as u32, surface.size[0] as u32), true),
            false => (surface, [aligned.1 as usize, aligned.0 as usize], false),
        };
        // What a mask keeps can be exact only at the picture's own size.
        let own_size = image.filter(|_| request.mask.is_some() && request.width.or(request.height).is_none());
        Self {
            start: image.filter(|_| edited.is_none() || request.mask.is_some()).map(at_size),
            references: edited
                .into_iter()
                .chain(request.references.iter().map(|image| &**image))
                .map(|image| (image, reference(image.width(), image.height())))
                .collect(),
            surface: request.surface.as_ref().map(stretched),
            control: request.control_image.as_deref().map(at_size),
            mask: request.mask.as_deref().map(|mask| binary(mask, aligned)),
            request,
            size: own_size.map_or(aligned, GenericImageView::dimensions),
        }
    }

    pub fn reference_count(&self) -> usize {
        self.references.len() + usize::from(self.surface.is_some_and(|surface| surface.2))
    }

    /// What has to be encoded: the references, the start, and for a model that inpaints, the masked start.
    pub fn sources<'s>(&'s self, model: &Defaults) -> Vec<Source<'s>> {
        let host = |size, make: Box<dyn Fn() -> Result<Array> + 's>| Source { size, pixels: Pixels::Host(make) };
        let reference = |&(image, size): &(&'s DynamicImage, [usize; 2])| {
            host(size, Box::new(move || pixels::to_array(&scale_nearest(image, size[1] as u32, size[0] as u32))))
        };
        let surface = self.surface.map(|(surface, size, _)| Source { size, pixels: Pixels::Surface(surface) });
        let mut sources: Vec<Source> = surface.into_iter().chain(self.references.iter().map(reference)).collect();
        if let Some(start) = &self.start {
            let size = [start.height() as usize, start.width() as usize];
            sources.push(host(size, Box::new(move || pixels::to_array(start))));
            sources.extend(model.inpaints.then(|| host(size, Box::new(move || self.masked(start)))));
        }
        sources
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
    fn masked(&self, start: &DynamicImage) -> Result<Array> {
        let mut picture = pixels::to_array(start)?;
        for (index, pixel) in picture.data.chunks_mut(3).enumerate() {
            if self.mask.as_ref().is_none_or(|mask| mask.as_raw()[index] == 1) {
                pixel.fill(0.0);
            }
        }
        Ok(picture)
    }

    /// The request's picture, at the result's size.
    pub fn unchanged(&self) -> Option<DynamicImage> {
        self.request.image.as_deref().map(|image| scale_nearest(image, self.size.0, self.size.1))
    }

    /// The result: `drawn`, with the alpha of the request's picture, and its pixels outside the mask.
    pub fn finish(&self, mut drawn: RgbImage) -> DynamicImage {
        let Some(original) = self.unchanged() else { return drawn.into() };
        drawn = resize_wrapping(&drawn, self.size, self.request.wraps, FilterType::CatmullRom);
        let mask = self.request.mask.as_deref().map(|mask| binary(mask, self.size));
        for (x, y, _) in mask.iter().flat_map(GrayImage::enumerate_pixels).filter(|pixel| pixel.2[0] == 0) {
            drawn[(x, y)] = image::Pixel::to_rgb(&original.get_pixel(x, y));
        }
        pixels::with_alpha_of(drawn, &original)
    }
}

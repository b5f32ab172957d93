//! A request's images at the sizes that the networks see, and what they leave in the result.

use image::imageops::FilterType;
use image::{DynamicImage, GenericImageView, GrayImage, Luma, LumaA, Pixel, RgbImage};

use super::pixels::{dimensions, resize_nearest, size_of_image, to_array, with_alpha_of};
use super::request::Request;
use super::settings::Settings;
use super::tiled_vae::{Pixels, Source};
use crate::error::Result;
use crate::models::{Defaults, Task};
use crate::ops::{Array, Size};
use crate::picture::resize_circular;

/// References are scaled to the output's area, but to no more than this.
const MAX_REFERENCE_AREA: usize = 1024 * 1024;

/// Nothing is resized until it is asked for.
pub(super) struct Inputs<'a> {
    request: &'a Request,
    model: &'a Defaults,
    /// The size that the networks generate.
    size: Size,
    /// Whether the request's image, or its texture, is the first reference.
    edits: bool,
}

/// A mask at a size: 1 where it is white, and 0 where it is black or transparent.
fn binary_mask(mask: &DynamicImage, size: Size) -> GrayImage {
    let levels = resize_nearest(mask, size).into_luma_alpha8();
    GrayImage::from_fn(levels.width(), levels.height(), |x, y| {
        let LumaA([luma, alpha]) = levels[(x, y)];
        Luma([u8::from(luma >= 128 && alpha >= 128)])
    })
}

impl<'a> Inputs<'a> {
    pub fn new(request: &'a Request, settings: &Settings, model: &'a Defaults) -> Self {
        Self {
            request,
            model,
            size: settings.size(),
            edits: model.task == Task::Editing && !request.force_img2img,
        }
    }

    fn reference_size(&self, original: Size) -> Size {
        let area = self.size.positions().min(MAX_REFERENCE_AREA);
        let factor = (area as f64 / original.positions() as f64).sqrt();
        let multiple = f64::from(self.model.size_multiple);
        original.map_sides(|side| {
            ((side as f64 * factor / multiple).round().max(1.0) * multiple) as usize
        })
    }

    /// The images that an editing model works from.
    pub fn references(&self) -> Vec<Source<'a>> {
        let request = self.request;
        let mut sources = Vec::new();
        if let Some(surface) = request.source.as_ref().filter(|_| self.edits) {
            sources.push(Source {
                size: self.reference_size(surface.size),
                pixels: Pixels::Surface(surface),
            });
        }
        let edited = request.image.iter().filter(|_| self.edits);
        for image in edited.chain(&request.references) {
            let size = self.reference_size(size_of_image(&**image));
            sources.push(Source::on_host(size, move || {
                to_array(&resize_nearest(image, size))
            }));
        }
        sources
    }

    /// What img2img starts from, and for an inpainting model also its masked copy.
    pub fn init_images(&self) -> Vec<Source<'_>> {
        let request = self.request;
        let size = self.size;
        let mut sources = Vec::new();
        if let Some(surface) = request.source.as_ref().filter(|_| !self.edits) {
            sources.push(Source {
                size,
                pixels: Pixels::Surface(surface),
            });
        }
        if let Some(image) = request
            .image
            .as_deref()
            .filter(|_| !self.edits || self.has_mask())
        {
            let pixels = move || to_array(&resize_nearest(image, size));
            sources.push(Source::on_host(size, pixels));
            if self.model.is_inpainting {
                sources.push(Source::on_host(size, move || Ok(self.masked(pixels()?))));
            }
        }
        sources
    }

    pub fn has_mask(&self) -> bool {
        self.request.mask.is_some()
    }

    fn mask(&self, size: Size) -> Option<GrayImage> {
        Some(binary_mask(self.request.mask.as_ref()?, size))
    }

    /// `[1, height, width, 1]`: 1 for each latent pixel of which any pixel is inpainted.
    pub fn latent_mask(&self) -> Array {
        let scale = self.model.vae_scale_factor;
        let size = self.size.map_sides(|side| side / scale);
        let Some(mask) = self.mask(self.size) else {
            return Array::filled(&size.dims(1, 1), 1.0);
        };
        let mut latent_mask = Array::filled(&size.dims(1, 1), 0.0);
        for (x, y, &Luma([level])) in mask.enumerate_pixels() {
            if level == 1 {
                latent_mask.data[y as usize / scale * size.width + x as usize / scale] = 1.0;
            }
        }
        latent_mask
    }

    /// Puts middle grey where the image is inpainted.
    fn masked(&self, mut pixels: Array) -> Array {
        let mask = self.mask(self.size);
        for (index, pixel) in pixels.data.chunks_mut(3).enumerate() {
            if mask.as_ref().is_none_or(|mask| mask.as_raw()[index] == 1) {
                pixel.fill(0.0);
            }
        }
        pixels
    }

    /// A ControlNet's input, in [0, 1].
    pub fn control_pixels(&self, image: &DynamicImage) -> Result<Array> {
        let pixels = to_array(&resize_nearest(image, self.size))?;
        Ok(pixels.map(|value| (value + 1.0) / 2.0))
    }

    /// The request's image, at the result's size.
    pub fn unchanged(&self) -> Option<DynamicImage> {
        let request = self.request;
        let image = request.image.as_deref()?;
        // What a mask keeps can be exact only at the image's own size.
        let keeps_size = self.has_mask() && request.width.is_none() && request.height.is_none();
        let size = if keeps_size {
            size_of_image(image)
        } else {
            self.size
        };
        Some(resize_nearest(image, size))
    }

    /// The result: `decoded`, with the alpha of the request's image, and its pixels outside the
    /// mask.
    pub fn composite(&self, decoded: RgbImage) -> DynamicImage {
        let Some(original) = self.unchanged() else {
            return decoded.into();
        };
        let size = size_of_image(&original);
        let circular = self.request.circular;
        let mut result =
            resize_circular(&decoded, dimensions(size), circular, FilterType::CatmullRom);
        if let Some(mask) = self.mask(size) {
            for (x, y, &Luma([level])) in mask.enumerate_pixels() {
                if level == 0 {
                    result[(x, y)] = original.get_pixel(x, y).to_rgb();
                }
            }
        }
        with_alpha_of(result, &original)
    }
}

//! A request's images at the sizes that the networks see, and what they leave in the result.

use std::sync::Arc;

use image::imageops::{self, FilterType};
use image::{DynamicImage, GenericImageView, Luma, RgbImage};

use super::mask::Mask;
use super::pixels::{dimensions, resize_nearest, size_of_image, to_array, with_alpha_of};
use super::request::Request;
use super::settings::Settings;
use super::tiled_vae::{Pixels, Source};
use crate::error::Result;
use crate::models::{Concat, Defaults, TOKEN_PIXELS, Task};
use crate::ops::{Array, Size};
use crate::picture::resize_circular;

/// References are scaled to the output's area, but to no more than this.
const MAX_REFERENCE_AREA: usize = 1024 * 1024;

/// Nothing is resized until it is asked for.
pub(super) struct Inputs<'a> {
    request: &'a Request,
    model: &'a Defaults,
    mask: Option<Mask<'a>>,
    /// The size that the networks generate.
    size: Size,
    /// Whether the request's image, or its texture, is the first reference.
    edits: bool,
    /// Whether sampling starts from that image.
    is_img2img: bool,
}

impl<'a> Inputs<'a> {
    pub fn new(request: &'a Request, settings: &Settings, model: &'a Defaults) -> Result<Self> {
        Ok(Self {
            request,
            model,
            mask: Mask::of(request)?,
            size: settings.size(),
            edits: model.task == Task::Editing && !request.force_img2img,
            is_img2img: (settings.strength.is_some() || request.mask.is_some())
                && request.init_latent.is_none(),
        })
    }

    fn reference_size(&self, original: Size) -> Size {
        let area = self.size.positions().min(MAX_REFERENCE_AREA);
        let factor = (area as f64 / original.positions() as f64).sqrt();
        let multiple = f64::from(self.model.size_multiple);
        original.map_sides(|side| {
            ((side as f64 * factor / multiple).round().max(1.0) * multiple) as usize
        })
    }

    /// The images that an editing model attends to.
    pub fn references(&self) -> Vec<Source<'a>> {
        let request = self.request;
        let mut sources = Vec::new();
        if self.model.concat == Some(Concat::Edit) {
            return sources;
        }
        if let Some(surface) = request.source.as_ref().filter(|_| self.edits) {
            sources.push(Source {
                size: self.reference_size(surface.size),
                pixels: Pixels::Surface(surface),
            });
        }
        for image in self.reference_images() {
            sources.push(stretched(
                image,
                self.reference_size(size_of_image(&**image)),
            ));
        }
        sources
    }

    fn reference_images(&self) -> impl Iterator<Item = &'a Arc<DynamicImage>> {
        let edited = self.request.image.iter().filter(|_| self.edits);
        edited.chain(&self.request.references)
    }

    /// The references as a text encoder sees them, if it does. Each is brought to the model's area in
    /// multiples of 32, and from there to whole tokens. On a dry run they are black.
    pub fn prompt_images(&self, is_dry_run: bool) -> Vec<Arc<RgbImage>> {
        let Some(side) = self.model.prompt_image_side else {
            return Vec::new();
        };
        let rounded = |len: f64, multiple: f64| {
            ((len / multiple).round_ties_even().max(1.0) * multiple) as u32
        };
        let resize = |image: &Arc<DynamicImage>| {
            let aspect = (f64::from(image.width()) / f64::from(image.height())).sqrt();
            let scaled =
                [aspect, aspect.recip()].map(|factor| rounded(f64::from(side) * factor, 32.0));
            let [width, height] = scaled.map(|len| rounded(len.into(), TOKEN_PIXELS as f64));
            if is_dry_run {
                return RgbImage::new(width, height);
            }
            let scaled =
                imageops::resize(&image.to_rgb8(), scaled[0], scaled[1], FilterType::Lanczos3);
            imageops::resize(&scaled, width, height, FilterType::CatmullRom)
        };
        self.reference_images().map(resize).map(Arc::new).collect()
    }

    /// What img2img starts from.
    pub fn init_image(&self) -> Option<Source<'_>> {
        self.own_image().filter(|_| self.is_img2img)
    }

    /// The request's texture or image, at the size that the networks generate.
    fn own_image(&self) -> Option<Source<'_>> {
        if let Some(surface) = &self.request.source {
            return Some(Source {
                size: self.size,
                pixels: Pixels::Surface(surface),
            });
        }
        let image = self.request.image.as_deref()?;
        Some(Source::on_host(self.size, move || self.init_pixels(image)))
    }

    /// A transparent canvas gets the picture's mean colour, and not whatever is hidden there.
    fn init_pixels(&self, image: &DynamicImage) -> Result<Array> {
        let image = resize_nearest(image, self.size);
        let mut pixels = to_array(&image)?;
        if self.mask.is_some_and(|mask| mask.outpaints) {
            let is_visible: Vec<bool> = image.pixels().map(|(_, _, pixel)| pixel[3] > 0).collect();
            let (colors, _) = pixels.data.as_chunks_mut::<3>();
            let visible = || {
                colors
                    .iter()
                    .zip(&is_visible)
                    .filter(|(_, is_visible)| **is_visible)
            };
            let count = visible().count().max(1) as f64;
            let mean = [0, 1, 2].map(|channel| {
                let sum: f64 = visible().map(|(color, _)| f64::from(color[channel])).sum();
                (sum / count) as f32
            });
            for (color, is_visible) in colors.iter_mut().zip(is_visible) {
                if !is_visible {
                    *color = mean;
                }
            }
        }
        Ok(pixels)
    }

    /// The image whose latent the denoiser takes in further channels. Without one, it takes zeros.
    pub fn concat_image(&self) -> Option<Source<'_>> {
        let request = self.request;
        let at_output_size = |image| stretched(image, self.size);
        match self.model.concat? {
            Concat::Inpaint | Concat::Fill => {
                let image = request.image.as_deref()?;
                let masked = move || Ok(self.masked(self.init_pixels(image)?));
                Some(Source::on_host(self.size, masked))
            }
            Concat::Edit => match request.references.first() {
                Some(reference) => Some(at_output_size(reference)),
                None => self.own_image(),
            },
            Concat::Control => request.control_image.as_deref().map(at_output_size),
        }
    }

    pub fn has_mask(&self) -> bool {
        self.mask.is_some()
    }

    /// `[1, height, width, pixels]`: for each latent pixel, 1 for each of its pixels that is
    /// redrawn at all.
    pub fn pixel_mask(&self) -> Array {
        let scale = self.model.vae_scale_factor;
        let size = self.size.map_sides(|side| side / scale);
        let mut pixel_mask = Array::filled(&size.dims(1, scale * scale), 1.0);
        if let Some(mask) = &self.mask {
            for (x, y, &Luma([level])) in mask.levels(self.size).enumerate_pixels() {
                let (x, y) = (x as usize, y as usize);
                let cell = y / scale * size.width + x / scale;
                let index = (cell * scale + y % scale) * scale + x % scale;
                pixel_mask.data[index] = f32::from(level > 0);
            }
        }
        pixel_mask
    }

    /// `[1, height, width, 1]`: 1 for each latent pixel of which any pixel is redrawn at all.
    pub fn latent_mask(&self) -> Array {
        let pixel_mask = self.pixel_mask();
        let cells = pixel_mask.data.chunks(pixel_mask.width());
        let values = cells.map(|cell| f32::from(cell.contains(&1.0)));
        Array::new(&pixel_mask.size().dims(1, 1), values.collect())
    }

    /// Puts middle grey where the image is redrawn.
    fn masked(&self, mut pixels: Array) -> Array {
        let levels = self.mask.map(|mask| mask.levels(self.size));
        for (index, pixel) in pixels.data.chunks_mut(3).enumerate() {
            if levels
                .as_ref()
                .is_none_or(|levels| levels.as_raw()[index] > 0)
            {
                pixel.fill(0.0);
            }
        }
        pixels
    }

    /// A ControlNet's input, in [0, 1].
    pub fn control_pixels(&self, image: &DynamicImage) -> Result<Array> {
        unit_pixels(&resize_nearest(image, self.size))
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

    /// The result: `decoded`, with the alpha of the request's image, and blended into that image by
    /// the mask.
    pub fn composite(&self, decoded: RgbImage) -> DynamicImage {
        let Some(original) = self.unchanged() else {
            return decoded.into();
        };
        let size = size_of_image(&original);
        let circular = self.request.circular;
        let drawn = resize_circular(&decoded, dimensions(size), circular, FilterType::CatmullRom);
        let Some(mask) = &self.mask else {
            return with_alpha_of(drawn, &original);
        };
        let mut result = original.to_rgba8();
        let levels = mask.levels(size);
        for ((pixel, drawn), &Luma([level])) in
            result.pixels_mut().zip(drawn.pixels()).zip(levels.pixels())
        {
            let mut weight = f32::from(level) / 255.0;
            if mask.outpaints && level > 0 {
                // What is drawn is opaque, and goes over the picture.
                let alpha = weight + (1.0 - weight) * f32::from(pixel[3]) / 255.0;
                pixel[3] = (255.0 * alpha).round() as u8;
                weight /= alpha;
            }
            for (old, &new) in pixel.0.iter_mut().zip(&drawn.0) {
                *old =
                    (f32::from(*old) + weight * (f32::from(new) - f32::from(*old))).round() as u8;
            }
        }
        match original {
            DynamicImage::ImageRgb8(_) => DynamicImage::from(result).into_rgb8().into(),
            _ => result.into(),
        }
    }
}

pub(super) fn stretched(image: &DynamicImage, size: Size) -> Source<'_> {
    Source::on_host(size, move || to_array(&resize_nearest(image, size)))
}

/// The colours, in [0, 1].
pub(super) fn unit_pixels(image: &DynamicImage) -> Result<Array> {
    Ok(to_array(image)?.map(|value| (value + 1.0) / 2.0))
}

/// The square in the middle of an image, as CLIP's image encoder takes it.
pub(super) fn clip_pixels(image: &DynamicImage, side: u32) -> Result<Array> {
    let shorter = image.width().min(image.height());
    // A long image is cut first, so that enlarging it takes little memory.
    let [width, height] = [image.width(), image.height()].map(|len| len.min(8 * shorter));
    let middle = image.crop_imm(
        (image.width() - width) / 2,
        (image.height() - height) / 2,
        width,
        height,
    );
    let [width, height] =
        [width, height].map(|len| (u64::from(len) * u64::from(side) / u64::from(shorter)) as u32);
    let resized = imageops::resize(&middle.into_rgb8(), width, height, FilterType::CatmullRom);
    let square = imageops::crop_imm(
        &resized,
        (width - side) / 2,
        (height - side) / 2,
        side,
        side,
    );
    unit_pixels(&square.to_image().into())
}

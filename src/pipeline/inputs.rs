//! A request's images at the sizes that the networks see, and what they leave in the result.

use std::sync::Arc;

use image::{DynamicImage, GenericImageView, RgbImage};

use super::canvas::Canvas;
use super::pixels::{dimensions, resize_nearest, size_of_image, to_array, with_alpha_of};
use super::request::Request;
use super::settings::Settings;
use super::tiled_vae::{Pixels, Source};
use crate::error::Result;
use crate::models::{Concat, Defaults, TOKEN_PIXELS, Task};
use crate::ops::{Array, Size};
use crate::picture::raster::{Kernel, Raster};
use crate::progress::Monitor;

/// References are scaled to the output's area, but to no more than this.
const MAX_REFERENCE_AREA: usize = 1024 * 1024;

/// Nothing is resized until it is asked for.
pub(super) struct Inputs<'a> {
    request: &'a Request,
    model: &'a Defaults,
    canvas: Option<&'a Canvas>,
    raster: Raster<'a>,
    /// The size that the networks generate.
    size: Size,
    result_size: Size,
    /// Whether the request's image, or its texture, is the first reference.
    edits: bool,
    /// Whether sampling starts from that image.
    is_img2img: bool,
}

impl<'a> Inputs<'a> {
    pub fn new(
        request: &'a Request,
        settings: &Settings,
        model: &'a Defaults,
        monitor: &'a Monitor,
    ) -> Self {
        Self {
            request,
            model,
            canvas: request.canvas.as_deref(),
            raster: Raster {
                circular: request.circular,
                monitor,
            },
            size: settings.size(),
            result_size: settings.result_size,
            edits: model.task == Task::Editing && !request.force_img2img,
            is_img2img: (settings.strength.is_some() || request.has_mask())
                && request.init_latent.is_none(),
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
                self.raster,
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
    pub fn prompt_images(&self, is_dry_run: bool) -> Result<Vec<Arc<RgbImage>>> {
        let Some(side) = self.model.prompt_image_side else {
            return Ok(Vec::new());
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
                return Ok(RgbImage::new(width, height).into());
            }
            let raster = self.raster.plain();
            let scaled = raster.resample(Kernel::Lanczos3, &**image, scaled.into())?;
            Ok(raster.resize_picture(&scaled, (width, height))?.into())
        };
        self.reference_images().map(resize).collect()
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
        let raster = self.raster;
        let image = resize_nearest(raster, image, self.size)?;
        let mut pixels = to_array(raster, &image)?;
        if !self.canvas.is_some_and(|canvas| canvas.outpaints) {
            return Ok(pixels);
        }
        let (colors, _) = pixels.data.as_chunks_mut::<3>();
        let index = |x: u32, y: u32| y as usize * self.size.width + x as usize;
        let is_visible = |x, y| image.get_pixel(x, y)[3] > 0;
        let mut sums = [0.0; 3];
        let mut count = 0;
        raster.for_each(image.dimensions(), |x, y| {
            if is_visible(x, y) {
                count += 1;
                for (sum, value) in sums.iter_mut().zip(colors[index(x, y)]) {
                    *sum += f64::from(value);
                }
            }
        })?;
        let mean = sums.map(|sum| (sum / f64::from(count.max(1))) as f32);
        raster.for_each(image.dimensions(), |x, y| {
            if !is_visible(x, y) {
                colors[index(x, y)] = mean;
            }
        })?;
        Ok(pixels)
    }

    /// The image whose latent the denoiser takes in further channels. Without one, it takes zeros.
    pub fn concat_image(&self) -> Option<Source<'_>> {
        let request = self.request;
        let at_output_size = |image| stretched(self.raster, image, self.size);
        match self.model.concat? {
            Concat::Inpaint | Concat::Fill => {
                let image = request.image.as_deref()?;
                let masked = move || self.masked(self.init_pixels(image)?);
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
        self.canvas.is_some()
    }

    /// Whether a pixel, at the size that the networks generate, is redrawn at all.
    fn is_redrawn(&self, x: u32, y: u32) -> bool {
        self.canvas
            .is_none_or(|canvas| canvas.level(dimensions(self.size), x, y) > 0)
    }

    /// `[1, height, width, pixels]`: for each latent pixel, 1 for each of its pixels that is
    /// redrawn at all.
    pub fn pixel_mask(&self) -> Result<Array> {
        let scale = self.model.vae_scale_factor;
        let size = self.size.map_sides(|side| side / scale);
        let mut pixel_mask = Array::zeros(&size.dims(1, scale * scale))?;
        self.raster.for_each(dimensions(self.size), |x, y| {
            let is_redrawn = self.is_redrawn(x, y);
            let (x, y) = (x as usize, y as usize);
            let cell = y / scale * size.width + x / scale;
            let index = (cell * scale + y % scale) * scale + x % scale;
            pixel_mask.data[index] = f32::from(is_redrawn);
        })?;
        Ok(pixel_mask)
    }

    /// `[1, height, width, 1]`: 1 for each latent pixel of which any pixel is redrawn at all.
    pub fn latent_mask(&self) -> Result<Array> {
        let pixel_mask = self.pixel_mask()?;
        let cells = pixel_mask.data.chunks(pixel_mask.width());
        let values = cells.map(|cell| f32::from(cell.contains(&1.0)));
        Ok(Array::new(&pixel_mask.size().dims(1, 1), values.collect()))
    }

    /// Puts middle grey where the image is redrawn.
    fn masked(&self, mut pixels: Array) -> Result<Array> {
        let (colors, _) = pixels.data.as_chunks_mut::<3>();
        self.raster.for_each(dimensions(self.size), |x, y| {
            if self.is_redrawn(x, y) {
                colors[y as usize * self.size.width + x as usize] = [0.0; 3];
            }
        })?;
        Ok(pixels)
    }

    /// A ControlNet's input, in [0, 1].
    pub fn control_pixels(&self, image: &DynamicImage) -> Result<Array> {
        unit_pixels(self.raster, &resize_nearest(self.raster, image, self.size)?)
    }

    /// The request's image, at the result's size.
    pub fn unchanged(&self) -> Result<Option<DynamicImage>> {
        let whole = self.canvas.and_then(|canvas| canvas.whole.as_ref());
        let image = whole
            .map(|whole| &whole.picture)
            .or(self.request.image.as_ref());
        image
            .map(|image| resize_nearest(self.raster, image, self.result_size))
            .transpose()
    }

    /// The result: `decoded`, with the alpha of the request's image, and blended into that image by
    /// the mask.
    pub fn composite(&self, decoded: RgbImage) -> Result<DynamicImage> {
        match (self.unchanged()?, self.canvas) {
            (None, _) => Ok(decoded.into()),
            (Some(original), None) => with_alpha_of(self.raster, decoded, &original),
            (Some(original), Some(canvas)) => canvas.blend(self.raster, &original, &decoded),
        }
    }
}

pub(super) fn stretched<'a>(raster: Raster<'a>, image: &'a DynamicImage, size: Size) -> Source<'a> {
    Source::on_host(size, move || {
        to_array(raster, &resize_nearest(raster, image, size)?)
    })
}

/// The colours, in [0, 1].
pub(super) fn unit_pixels(raster: Raster, image: &DynamicImage) -> Result<Array> {
    Ok(to_array(raster, image)?.map(|value| (value + 1.0) / 2.0))
}

/// The square in the middle of an image, as CLIP's image encoder takes it.
pub(super) fn clip_pixels(raster: Raster, image: &DynamicImage, side: u32) -> Result<Array> {
    let shorter = image.width().min(image.height());
    // A long image is cut first, so that enlarging it takes little memory.
    let [width, height] = [image.width(), image.height()].map(|len| len.min(8 * shorter));
    let left = (image.width() - width) / 2;
    let top = (image.height() - height) / 2;
    let middle = image.view(left, top, width, height);
    let [width, height] =
        [width, height].map(|len| (u64::from(len) * u64::from(side) / u64::from(shorter)) as u32);
    let resized = raster.resample(Kernel::CatmullRom, &*middle, (width, height))?;
    let square = resized.view((width - side) / 2, (height - side) / 2, side, side);
    unit_pixels(raster, &square.to_image().into())
}

//! Applying a request's mask options: inversion, margins, blur, and cutting out the masked area.

use std::sync::Arc;

use image::{DynamicImage, GenericImageView, GrayImage, Luma, Rgba};

use super::canvas::{Canvas, Whole};
use super::limits::in_range;
use super::mask::read_levels;
use super::pixels::{draw, nearest, resample, resize_nearest};
use super::region::Region;
use super::request::Request;
use super::request_mask::Margins;
use crate::error::Result;
use crate::models::Defaults;
use crate::ops::{Circular, Size};
use crate::picture::MAX_SIDE;
use crate::picture::raster::{Dimensions, Kernel, Raster};
use crate::progress::Monitor;

impl Request {
    /// The request with its mask read, and with the image and the size that the model is to see.
    /// Doing this again changes nothing.
    pub(crate) fn on_canvas(&self, model: &Defaults, monitor: &Monitor) -> Result<Self> {
        let mut request = self.clone();
        let Some(mut picture) = self.image.clone().filter(|_| self.has_mask()) else {
            return Ok(request);
        };
        if self.canvas.is_some() {
            return Ok(request);
        }
        self.validate()?;
        let options = self.mask_options;
        let circular = self.circular;
        let raster = Raster { circular, monitor };
        let has_alpha = picture.color().has_alpha();
        let mut levels = match &self.mask {
            Some(mask) => read_levels(raster, mask, &picture)?,
            None => GrayImage::new(1, 1),
        };
        if options.is_inverted {
            levels = raster.image(levels.dimensions(), |x, y| Luma([255 - levels[(x, y)][0]]))?;
        }
        if let Some(margins) = options.margins {
            let mut size = picture.dimensions();
            if options.only_masked.is_none() {
                size.0 = request.width.take().unwrap_or(size.0);
                size.1 = request.height.take().unwrap_or(size.1);
            }
            (picture, levels) = with_margins(raster, &picture, &levels, size, margins)?;
            request.image = Some(picture.clone());
        }
        let outpaints = reaches_transparency(raster, &picture, &levels)?;
        if options.blur > 0.0 {
            levels = blurred(raster, &picture, &levels, options.blur, outpaints)?;
        }
        let mut whole = None;
        if let Some(padding) = options.only_masked {
            let size = picture.dimensions();
            let all_levels = raster.image(size, |x, y| nearest(&levels, size, x, y))?;
            let region = request.cut_to_mask(raster, &picture, &all_levels, padding, model)?;
            levels = raster.image(region.size(), |x, y| {
                all_levels[(region.left + x, region.top + y)]
            })?;
            whole = Some(Whole {
                picture,
                levels: all_levels,
                region,
                circular,
            });
        }
        request.canvas = Some(Arc::new(Canvas {
            levels,
            outpaints,
            has_alpha,
            whole,
        }));
        Ok(request)
    }

    /// Replaces its image and its control picture by the area that `levels` mark, and returns that.
    fn cut_to_mask(
        &mut self,
        raster: Raster,
        picture: &DynamicImage,
        levels: &GrayImage,
        padding: u32,
        model: &Defaults,
    ) -> Result<Region> {
        let asked = self.width.or(self.height).zip(self.height.or(self.width));
        let aspect = asked.map_or(1.0, |(width, height)| f64::from(width) / f64::from(height));
        let region = Region::around(raster, levels, padding, aspect)?;
        let (width, height) = asked.unwrap_or_else(|| with_area_of(model, region.size()));
        let [width, height] =
            [width, height].map(|side| side.next_multiple_of(model.size_multiple));
        let size = Size::image(height as usize, width as usize);

        let whole_size = picture.dimensions();
        self.circular = Circular {
            x: self.circular.x && region.width == whole_size.0,
            y: self.circular.y && region.height == whole_size.1,
        };
        let raster = Raster {
            circular: self.circular,
            ..raster
        };
        let cut = |image: &DynamicImage| {
            let pixel = |x, y| nearest(image, whole_size, region.left + x, region.top + y);
            draw(raster, region.size(), image.color().has_alpha(), pixel)
        };
        self.image = Some(resample(raster, &cut(picture)?, size)?.into());
        if let Some(control) = &self.control_image {
            self.control_image = Some(resize_nearest(raster, &cut(control)?, size)?.into());
        }
        self.width = Some(width);
        self.height = Some(height);
        Ok(region)
    }
}

/// A size of the same aspect ratio, with the area that the model was trained at.
fn with_area_of(model: &Defaults, (width, height): Dimensions) -> Dimensions {
    let scale = f64::from(model.size) / (f64::from(width) * f64::from(height)).sqrt();
    let scaled = |side: u32| ((f64::from(side) * scale).round() as u32).clamp(1, MAX_SIDE);
    (scaled(width), scaled(height))
}

/// The picture and its mask at `size`, within margins that are transparent and marked.
fn with_margins(
    raster: Raster,
    picture: &DynamicImage,
    levels: &GrayImage,
    (width, height): Dimensions,
    margins: Margins,
) -> Result<(Arc<DynamicImage>, GrayImage)> {
    let padded = (
        margins.left + width + margins.right,
        margins.top + height + margins.bottom,
    );
    in_range(
        "outpaint: the longest side",
        padded.0.max(padded.1),
        1..=MAX_SIDE,
    )?;
    let inner = Region {
        left: margins.left,
        top: margins.top,
        width,
        height,
    };
    let picture = draw(raster, padded, true, |x, y| match inner.locate(x, y) {
        Some((x, y)) => nearest(picture, inner.size(), x, y),
        None => Rgba([0; 4]),
    })?;
    let levels = raster.image(padded, |x, y| match inner.locate(x, y) {
        Some((x, y)) => nearest(levels, inner.size(), x, y),
        None => Luma([255]),
    })?;
    Ok((picture.into(), levels))
}

fn reaches_transparency(
    raster: Raster,
    picture: &DynamicImage,
    levels: &GrayImage,
) -> Result<bool> {
    let size = picture.dimensions();
    let mut reaches = false;
    if picture.color().has_alpha() {
        raster.for_each(size, |x, y| {
            reaches |= picture.get_pixel(x, y)[3] == 0 && nearest(levels, size, x, y)[0] > 0;
        })?;
    }
    Ok(reaches)
}

/// At the picture's size. Where the picture is transparent there is nothing to blend with, so in
/// outpainting the whole fade lies within the picture.
fn blurred(
    raster: Raster,
    picture: &DynamicImage,
    levels: &GrayImage,
    sigma: f32,
    outpaints: bool,
) -> Result<GrayImage> {
    let size = picture.dimensions();
    let sharp = raster.image(size, |x, y| nearest(levels, size, x, y))?;
    let soft = raster.filter_gray(Kernel::Gaussian(sigma), size, |x, y| sharp[(x, y)][0], size)?;
    if !outpaints {
        return Ok(soft);
    }
    raster.image(size, |x, y| match picture.get_pixel(x, y)[3] {
        0 => sharp[(x, y)],
        _ => Luma([soft[(x, y)][0].saturating_mul(2)]),
    })
}

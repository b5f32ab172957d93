//! Between 8-bit images and the autoencoder's tensors.

use image::{DynamicImage, GenericImageView, Pixel, Rgb, RgbImage, Rgba};

use crate::error::Result;
use crate::ops::{Array, Size};
use crate::picture::raster::{Dimensions, Kernel, Raster};

pub(super) fn size_of_image(image: &impl GenericImageView) -> Size {
    Size::image(image.height() as usize, image.width() as usize)
}

/// Width and height, as the `image` crate takes them.
pub(super) fn dimensions(size: Size) -> (u32, u32) {
    (size.width as u32, size.height as u32)
}

/// A pixel of `image`, stretched to a size as stable-diffusion.cpp does.
pub(super) fn nearest<I: GenericImageView>(image: &I, to: Dimensions, x: u32, y: u32) -> I::Pixel {
    let source = |index, from, to| (u64::from(index) * u64::from(from) / u64::from(to)) as u32;
    image.get_pixel(
        source(x, image.width(), to.0),
        source(y, image.height(), to.1),
    )
}

/// An 8-bit RGBA image, or an RGB one without these pixels' alpha.
pub(super) fn draw(
    raster: Raster,
    size: Dimensions,
    has_alpha: bool,
    pixel: impl Fn(u32, u32) -> Rgba<u8>,
) -> Result<DynamicImage> {
    Ok(if has_alpha {
        raster.image(size, pixel)?.into()
    } else {
        raster.image(size, |x, y| pixel(x, y).to_rgb())?.into()
    })
}

/// The image as 8-bit RGB, or RGBA if it has alpha. See [`nearest`].
pub(super) fn resize_nearest(
    raster: Raster,
    image: &DynamicImage,
    size: Size,
) -> Result<DynamicImage> {
    let size = dimensions(size);
    let pixel = |x, y| nearest(image, size, x, y);
    draw(raster, size, image.color().has_alpha(), pixel)
}

/// The same, with its colours resampled by a Lanczos filter.
pub(super) fn resample(raster: Raster, image: &DynamicImage, size: Size) -> Result<DynamicImage> {
    let colors = raster.resample(Kernel::Lanczos3, image, dimensions(size))?;
    with_alpha_of(raster, colors, image)
}

/// The colours, as `[1, height, width, 3]` in [−1, 1].
pub(super) fn to_array(raster: Raster, image: &DynamicImage) -> Result<Array> {
    let size = size_of_image(image);
    let mut array = Array::zeros(&size.dims(1, 3))?;
    let (colors, _) = array.data.as_chunks_mut();
    raster.for_each(image.dimensions(), |x, y| {
        let Rgb(levels) = image.get_pixel(x, y).to_rgb();
        let color = levels.map(|level| 2.0 * f32::from(level) / 255.0 - 1.0);
        colors[y as usize * size.width + x as usize] = color;
    })?;
    Ok(array)
}

/// The inverse of [`to_array`].
pub(super) fn to_image(raster: Raster, array: &Array) -> Result<RgbImage> {
    let (width, height) = dimensions(array.size());
    let (colors, _) = array.data.as_chunks::<3>();
    raster.image((width, height), |x, y| {
        let color = colors[(y * width + x) as usize];
        Rgb(color.map(|value| (127.5 * (value + 1.0)).round() as u8))
    })
}

/// `colors`, with the alpha of `other` stretched over them if that has any.
pub(super) fn with_alpha_of(
    raster: Raster,
    colors: RgbImage,
    other: &DynamicImage,
) -> Result<DynamicImage> {
    if !other.color().has_alpha() {
        return Ok(colors.into());
    }
    let size = colors.dimensions();
    draw(raster, size, true, |x, y| {
        let Rgb([red, green, blue]) = colors[(x, y)];
        Rgba([red, green, blue, nearest(other, size, x, y)[3]])
    })
}

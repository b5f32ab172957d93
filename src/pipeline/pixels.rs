//! Between 8-bit images and the autoencoder's tensors.

use image::{DynamicImage, GenericImageView, ImageBuffer, Pixel, Rgb, RgbImage, Rgba, RgbaImage};

use crate::error::Result;
use crate::ops::{Array, Size};

pub(super) fn size_of_image(image: &impl GenericImageView) -> Size {
    Size::image(image.height() as usize, image.width() as usize)
}

/// Width and height, as the `image` crate takes them.
pub(super) fn dimensions(size: Size) -> (u32, u32) {
    (size.width as u32, size.height as u32)
}

/// The source index for `index`, when `from` pixels are stretched to `to`.
pub(super) fn nearest(index: u32, from: u32, to: u32) -> u32 {
    (u64::from(index) * u64::from(from) / u64::from(to)) as u32
}

/// The image as 8-bit RGB, or RGBA if it has alpha, stretched as stable-diffusion.cpp does.
pub(super) fn resize_nearest(image: &DynamicImage, size: Size) -> DynamicImage {
    let (width, height) = dimensions(size);
    let pixel = |x, y| {
        let x = nearest(x, image.width(), width);
        let y = nearest(y, image.height(), height);
        image.get_pixel(x, y)
    };
    if image.color().has_alpha() {
        ImageBuffer::from_fn(width, height, pixel).into()
    } else {
        ImageBuffer::from_fn(width, height, |x, y| pixel(x, y).to_rgb()).into()
    }
}

/// The colours, as `[1, height, width, 3]` in [−1, 1].
pub(super) fn to_array(image: &DynamicImage) -> Result<Array> {
    let mut array = Array::zeros(&size_of_image(image).dims(1, 3))?;
    let (colors, _) = array.data.as_chunks_mut();
    for (color, (_, _, pixel)) in colors.iter_mut().zip(image.pixels()) {
        let Rgb(levels) = pixel.to_rgb();
        *color = levels.map(|level| 2.0 * f32::from(level) / 255.0 - 1.0);
    }
    Ok(array)
}

/// The inverse of [`to_array`].
pub(super) fn to_image(array: &Array) -> RgbImage {
    let (width, height) = dimensions(array.size());
    let (colors, _) = array.data.as_chunks::<3>();
    RgbImage::from_fn(width, height, |x, y| {
        let color = colors[(y * width + x) as usize];
        Rgb(color.map(|value| (127.5 * (value + 1.0)).round() as u8))
    })
}

/// `colors`, with the alpha of `other` if that has any. They are one size.
pub(super) fn with_alpha_of(colors: RgbImage, other: &DynamicImage) -> DynamicImage {
    if !other.color().has_alpha() {
        return colors.into();
    }
    let pixel = |x, y| {
        let Rgb([red, green, blue]) = colors[(x, y)];
        Rgba([red, green, blue, other.get_pixel(x, y)[3]])
    };
    RgbaImage::from_fn(other.width(), other.height(), pixel).into()
}

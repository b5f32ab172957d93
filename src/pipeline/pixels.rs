//! Between 8-bit pictures and the autoencoder's values.

use image::{DynamicImage, GenericImageView, ImageBuffer, Pixel, Rgb, RgbImage, Rgba, RgbaImage};

use crate::error::Result;
use crate::ops::Array;

/// The source index for `index`, when `from` pixels are stretched to `to`.
pub(super) fn nearest(index: u32, from: u32, to: u32) -> u32 {
    (u64::from(index) * u64::from(from) / u64::from(to)) as u32
}

/// The picture as 8-bit RGB, or RGBA if it has alpha, stretched as stable-diffusion.cpp does.
pub(super) fn scale_nearest(image: &DynamicImage, width: u32, height: u32) -> DynamicImage {
    let at = |x, y| image.get_pixel(nearest(x, image.width(), width), nearest(y, image.height(), height));
    if image.color().has_alpha() {
        ImageBuffer::from_fn(width, height, at).into()
    } else {
        ImageBuffer::from_fn(width, height, |x, y| at(x, y).to_rgb()).into()
    }
}

/// The colours, as `[1, height, width, 3]` in [−1, 1].
pub(super) fn to_array(image: &DynamicImage) -> Result<Array> {
    let mut array = Array::zeros(&[1, image.height() as usize, image.width() as usize, 3])?;
    for (to, (_, _, pixel)) in array.data.as_chunks_mut().0.iter_mut().zip(image.pixels()) {
        *to = pixel.to_rgb().0.map(|level| 2.0 * f32::from(level) / 255.0 - 1.0);
    }
    Ok(array)
}

/// The inverse of [`to_array`].
pub(super) fn to_image(array: &Array) -> RgbImage {
    let (width, height) = (array.dims[2] as u32, array.dims[1] as u32);
    RgbImage::from_fn(width, height, |x, y| {
        let values: [f32; 3] = array.data.as_chunks().0[(y * width + x) as usize];
        Rgb(values.map(|value| (127.5 * (value + 1.0)).round() as u8))
    })
}

/// `colours`, with the alpha of `other` if that has any. They are one size.
pub(super) fn with_alpha_of(colours: RgbImage, other: &DynamicImage) -> DynamicImage {
    if !other.color().has_alpha() {
        return colours.into();
    }
    let pixel = |x, y| {
        let [red, green, blue] = colours[(x, y)].0;
        Rgba([red, green, blue, other.get_pixel(x, y)[3]])
    };
    RgbaImage::from_fn(other.width(), other.height(), pixel).into()
}

//! Mipmap generation.

use image::imageops::FilterType;
use image::{DynamicImage, Pixel, Rgba, Rgba32FImage, RgbaImage};

use super::export_map::MapKind;
use super::normal::renormalize;
use crate::ops::Circular;
use crate::picture::{resize_circular, to_linear, to_srgb};

/// Every level, from `image` itself down to 1×1. Colours are averaged in linear light, and normals
/// are renormalized.
pub(super) fn mipmaps(image: &DynamicImage, kind: MapKind, circular: Circular) -> Vec<RgbaImage> {
    let base = image.to_rgba8();
    // Each level is filtered from the previous one before rounding.
    let mut linear = Rgba32FImage::from_fn(base.width(), base.height(), |x, y| {
        decode_pixel(base[(x, y)], kind)
    });
    let mut levels = vec![base];
    while linear.dimensions() != (1, 1) {
        let width = (linear.width() / 2).max(1);
        let height = (linear.height() / 2).max(1);
        linear = resize_circular(&linear, (width, height), circular, FilterType::Triangle);
        let level = RgbaImage::from_fn(width, height, |x, y| encode_pixel(linear[(x, y)], kind));
        levels.push(level);
    }
    levels
}

fn decode_pixel(Rgba(bytes): Rgba<u8>, kind: MapKind) -> Rgba<f32> {
    match kind {
        MapKind::Color => Rgba(bytes.map(to_linear)),
        _ => Rgba(bytes.map(|byte| f32::from(byte) / 255.0)),
    }
}

fn encode_pixel(pixel: Rgba<f32>, kind: MapKind) -> Rgba<u8> {
    let Rgba(channels) = pixel;
    match kind {
        MapKind::Color => Rgba(channels.map(to_srgb)),
        MapKind::Normal => renormalize(pixel.to_rgb()).to_rgba(),
        _ => Rgba(channels.map(|channel| (255.0 * channel).round() as u8)),
    }
}

#[cfg(test)]
mod tests {
    use image::{Rgb, RgbImage};

    use super::*;

    #[test]
    fn color_is_averaged_in_linear_light_and_data_as_numbers() {
        let checkerboard = RgbImage::from_fn(8, 8, |x, y| Rgb([255 * ((x + y) % 2) as u8; 3]));
        let checkerboard = checkerboard.into();
        // Half the light is 0.735 in sRGB.
        for (kind, expected) in [(MapKind::Color, 188), (MapKind::Data, 128)] {
            let levels = mipmaps(&checkerboard, kind, Circular { x: true, y: true });
            assert_eq!(levels.len(), 4);
            for pixel in levels[1].pixels() {
                assert!(pixel[0].abs_diff(expected) <= 1);
            }
        }
    }
}

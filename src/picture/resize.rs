//! Fitting a picture to a size.

use image::imageops::{self, FilterType};
use image::{DynamicImage, GenericImageView, ImageBuffer, Pixel, Rgba, RgbaImage};

type Buffer<P> = ImageBuffer<P, Vec<<P as Pixel>::Subpixel>>;

/// A picture within margins, across and down, that repeat it as tiling would.
pub(crate) fn wrapped<P: Pixel>(picture: &Buffer<P>, [across, down]: [u32; 2]) -> Buffer<P> {
    let (width, height) = picture.dimensions();
    let at = |x: u32, y: u32| picture[((x + width - across % width) % width, (y + height - down % height) % height)];
    ImageBuffer::from_fn(width + 2 * across, height + 2 * down, at)
}

/// Resizes a picture so that it still tiles the ways that it `wraps`, down and across.
pub(crate) fn resize_wrapping<P: Pixel + 'static>(
    picture: &Buffer<P>,
    (width, height): (u32, u32),
    wraps: [bool; 2],
    filter: FilterType,
) -> Buffer<P> {
    // A margin that covers the filter, and is a whole number of pixels both before and after.
    let margin = |from: u32, to: u32, wraps: bool| {
        let least = (3 * from.div_ceil(to)).min(from);
        let margin = (least..=from)
            .find(|&margin| u64::from(margin) * u64::from(to) % u64::from(from) == 0)
            .filter(|_| wraps && from != to)
            .unwrap_or(0);
        (margin, (u64::from(margin) * u64::from(to) / u64::from(from)) as u32)
    };
    let (across, down) = (margin(picture.width(), width, wraps[1]), margin(picture.height(), height, wraps[0]));
    let resized =
        imageops::resize(&wrapped(picture, [across.0, down.0]), width + 2 * across.1, height + 2 * down.1, filter);
    imageops::crop_imm(&resized, across.1, down.1, width, height).to_image()
}

/// Crops the centre of a picture to the aspect of `width` by `height`, and resizes it by averaging
/// areas in linear light, as stable-diffusion.cpp's command line does. The result is 8-bit RGB, or RGBA if the picture has alpha.
pub fn crop_and_resize(image: &DynamicImage, width: u32, height: u32) -> DynamicImage {
    let (aspect, (from_width, from_height)) = (width as f32 / height as f32, image.dimensions());
    let crop = |length: u32, wanted: f32| match (wanted as u32).min(length) {
        kept if kept > 0 && length - kept >= 2 => ((length - kept) / 2, kept),
        _ => (0, length),
    };
    let across = footprints(crop(from_width, from_height as f32 * aspect), width);
    let down = footprints(crop(from_height, from_width as f32 / aspect), height);
    let light: Vec<f32> = (0..=255).map(to_linear).collect();
    let resized = RgbaImage::from_fn(width, height, |x, y| {
        let mut sums = [0.0; 4];
        for &(y, y_share) in &down[y as usize] {
            for &(x, x_share) in &across[x as usize] {
                let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(usize::from);
                let values = [light[red], light[green], light[blue], alpha as f32];
                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * x_share * y_share);
            }
        }
        Rgba([to_srgb(sums[0]), to_srgb(sums[1]), to_srgb(sums[2]), sums[3].round() as u8])
    });
    if image.color().has_alpha() { resized.into() } else { DynamicImage::from(resized).into_rgb8().into() }
}

/// For each of `count` new pixels, the old ones that it covers, with their shares of it.
fn footprints((first, length): (u32, u32), count: u32) -> Vec<Vec<(u32, f32)>> {
    let span = f64::from(length) / f64::from(count);
    let footprint = |index: u32| {
        let (start, end) = (f64::from(index) * span, f64::from(index + 1) * span);
        let share = |old: u32| ((end.min(f64::from(old + 1)) - start.max(f64::from(old))) / span) as f32;
        (start as u32..length.min(end.ceil() as u32)).map(|old| (first + old, share(old))).collect()
    };
    (0..count).map(footprint).collect()
}

pub(crate) fn to_linear(level: u8) -> f32 {
    let level = f32::from(level) / 255.0;
    if level <= 0.04045 { level / 12.92 } else { ((level + 0.055) / 1.055).powf(2.4) }
}

pub(crate) fn to_srgb(light: f32) -> u8 {
    (255.0 * if light <= 0.003_130_8 { 12.92 * light } else { 1.055 * light.powf(1.0 / 2.4) - 0.055 }).round() as u8
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::golden::{self, list, size};

    #[test]
    fn pictures_are_fitted_as_by_the_reference() {
        for case in list(&golden::load("img2img")["cli_resize"]) {
            let [from, to] = ["src", "dst"].map(|key| [0, 1].map(|axis| size(&case[key][axis]) as u32));
            let [rgb, expected] =
                ["rgb", "out"].map(|key| list(&case[key]).iter().map(|v| size(v) as u8).collect::<Vec<_>>());
            let found =
                crop_and_resize(&image::RgbImage::from_raw(from[0], from[1], rgb).unwrap().into(), to[0], to[1]);
            assert_eq!(found.as_bytes().len(), expected.len());
            assert!(found.as_bytes().iter().zip(expected).all(|(a, b)| a.abs_diff(b) <= 1), "{found:?} in {case}");
        }
    }
}

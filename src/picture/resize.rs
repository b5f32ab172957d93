//! Fitting an image to a size.

use std::ops::Range;

use image::{DynamicImage, GenericImageView, Rgba, RgbaImage};

use super::srgb::{to_linear, to_srgb};

/// Crops the centre of an image to the aspect ratio of `width` by `height`, and resizes it by area
/// averaging in linear light, as stable-diffusion.cpp's command line does. The result is 8-bit RGB,
/// or RGBA if the image has alpha.
pub fn crop_and_resize(image: &DynamicImage, width: u32, height: u32) -> DynamicImage {
    let aspect = width as f32 / height as f32;
    let columns = center_crop(image.width(), image.height() as f32 * aspect);
    let rows = center_crop(image.height(), image.width() as f32 / aspect);
    let x_taps = area_taps(columns, width);
    let y_taps = area_taps(rows, height);
    let resized = RgbaImage::from_fn(width, height, |x, y| {
        let mut sums = [0.0; 4];
        for y_tap in &y_taps[y as usize] {
            for x_tap in &x_taps[x as usize] {
                let Rgba([red, green, blue, alpha]) = image.get_pixel(x_tap.index, y_tap.index);
                let values = [
                    to_linear(red),
                    to_linear(green),
                    to_linear(blue),
                    alpha.into(),
                ];
                for (sum, value) in sums.iter_mut().zip(values) {
                    *sum += value * x_tap.weight * y_tap.weight;
                }
            }
        }
        let [red, green, blue, alpha] = sums;
        let alpha = alpha.round() as u8;
        Rgba([to_srgb(red), to_srgb(green), to_srgb(blue), alpha])
    });
    if image.color().has_alpha() {
        resized.into()
    } else {
        DynamicImage::from(resized).into_rgb8().into()
    }
}

/// The middle `target_len` of `len` pixels. Nothing is cropped if the offset would round to zero.
fn center_crop(len: u32, target_len: f32) -> Range<u32> {
    let kept = (target_len as u32).min(len);
    let offset = (len - kept) / 2;
    if kept == 0 || offset == 0 {
        return 0..len;
    }
    offset..offset + kept
}

/// A source pixel's contribution to a resized pixel, along one axis.
struct Tap {
    index: u32,
    weight: f32,
}

/// For each of `target_len` resized pixels, the pixels of `source` that it covers.
fn area_taps(source: Range<u32>, target_len: u32) -> Vec<Vec<Tap>> {
    let source_len = source.end - source.start;
    let scale = f64::from(source_len) / f64::from(target_len);
    let mut all_taps = Vec::new();
    for target in 0..target_len {
        let start = f64::from(target) * scale;
        let end = f64::from(target + 1) * scale;
        let mut taps = Vec::new();
        for offset in start as u32..source_len.min(end.ceil() as u32) {
            let overlap = end.min(f64::from(offset + 1)) - start.max(f64::from(offset));
            taps.push(Tap {
                index: source.start + offset,
                weight: (overlap / scale) as f32,
            });
        }
        all_taps.push(taps);
    }
    all_taps
}

#[cfg(test)]
mod tests {
    use image::RgbImage;
    use serde_json::Value;

    use super::crop_and_resize;
    use crate::golden::{self, integer, list};

    fn dimensions(value: &Value) -> (u32, u32) {
        (integer(&value[0]) as u32, integer(&value[1]) as u32)
    }

    fn bytes(value: &Value) -> Vec<u8> {
        list(value).iter().map(|byte| integer(byte) as u8).collect()
    }

    #[test]
    fn images_are_cropped_and_resized_as_in_the_reference() {
        for case in list(&golden::load("img2img")["cli_resize"]) {
            let (width, height) = dimensions(&case["src"]);
            let source = RgbImage::from_raw(width, height, bytes(&case["rgb"])).unwrap();
            let (width, height) = dimensions(&case["dst"]);
            let resized = crop_and_resize(&source.into(), width, height);
            let expected = bytes(&case["out"]);
            assert_eq!(resized.as_bytes().len(), expected.len());
            for (actual, expected) in resized.as_bytes().iter().zip(expected) {
                assert!(actual.abs_diff(expected) <= 1, "{resized:?} in {case}");
            }
        }
    }
}

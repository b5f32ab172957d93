//! Reading which pixels a mask marks, however it was painted.

use image::{DynamicImage, GenericImageView, GrayImage, Luma, Rgba};

use super::pixels::nearest;
use crate::error::{Error, Result};
use crate::picture::raster::Raster;

/// The mean difference in levels up to which a mask is a copy of its picture: saved without loss,
/// and after a lossy format or a colour profile.
const EXACT_COPY: u32 = 2;
const ROUGH_COPY: u32 = 16;
/// The levels by which one colour of paint may vary.
const PAINT_TOLERANCE: u8 = 16;
/// About how many pixels tell what kind of mask it is.
const SAMPLES: usize = 1 << 14;

/// How much of each pixel a mask for `picture` marks, from 0 to 255, at the mask's own size.
pub(super) fn read_levels(
    raster: Raster,
    mask: &DynamicImage,
    picture: &DynamicImage,
) -> Result<GrayImage> {
    let marks_hole = mask.color().has_alpha() && marks_hole(raster, mask, picture)?;
    raster.image(mask.dimensions(), |x, y| {
        let pixel = mask.get_pixel(x, y);
        if marks_hole {
            return Luma([255 - pixel[3]]);
        }
        Luma([(u16::from(brightness(pixel)) * u16::from(pixel[3]) / 255) as u8])
    })
}

fn brightness(Rgba([red, green, blue, _]): Rgba<u8>) -> u8 {
    red.max(green).max(blue)
}

/// Whether a mask is a copy of `picture`, or a black sheet, with a hole erased in it. Otherwise it
/// is paint, on black or on nothing.
fn marks_hole(raster: Raster, mask: &DynamicImage, picture: &DynamicImage) -> Result<bool> {
    let size = mask.dimensions();
    let mut counts_by_alpha = [0; 256];
    raster.for_each(size, |x, y| {
        counts_by_alpha[usize::from(mask.get_pixel(x, y)[3])] += 1;
    })?;
    let count: usize = counts_by_alpha.iter().sum();
    if counts_by_alpha[255] == count {
        return Ok(false);
    }
    let stride = (counts_by_alpha[128..].iter().sum::<usize>() / SAMPLES) | 1;
    let mut visible = 0_usize;
    let mut colors = Vec::new();
    let mut difference = 0;
    raster.for_each(size, |x, y| {
        let pixel = mask.get_pixel(x, y);
        if pixel[3] < 128 {
            return;
        }
        if visible.is_multiple_of(stride) {
            colors.push(pixel);
            difference += u32::from(distance(pixel, nearest(picture, size, x, y)));
        }
        visible += 1;
    })?;
    let Some(&first) = colors.first() else {
        // It is faint paint, or else erased all over.
        return Ok(counts_by_alpha[0] == count);
    };
    let difference = difference / colors.len() as u32;
    let all_near = |color| {
        colors
            .iter()
            .all(|&other| distance(color, other) <= PAINT_TOLERANCE)
    };
    let is_gray = |&color: &Rgba<u8>| distance(color, Rgba([color[0]; 4])) <= PAINT_TOLERANCE;
    if all_near(Rgba([255; 4])) {
        Ok(false)
    } else if difference <= EXACT_COPY || all_near(Rgba([0; 4])) {
        Ok(true)
    } else if all_near(first) {
        Ok(false)
    } else if difference <= ROUGH_COPY {
        Ok(true)
    } else if colors.iter().all(is_gray) {
        Ok(false)
    } else {
        let problem = "it has transparent pixels, but is neither paint of one colour nor a copy of \
                       the picture with a hole in its alpha: save it as white on black";
        Err(Error::setting("mask", problem))
    }
}

/// The largest difference in any colour.
fn distance(a: Rgba<u8>, b: Rgba<u8>) -> u8 {
    (0..3)
        .map(|channel| a[channel].abs_diff(b[channel]))
        .fold(0, u8::max)
}

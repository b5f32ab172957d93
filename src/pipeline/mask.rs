//! Reading which pixels a mask marks, however it was painted.

use image::{DynamicImage, GenericImageView, GrayImage, Luma, Rgba};

use super::pixels::{dimensions, nearest};
use super::request::Request;
use crate::error::{Error, Result};
use crate::ops::Size;

/// The mean difference in levels up to which a mask is a copy of its picture: saved without loss,
/// and after a lossy format or a colour profile.
const EXACT_COPY: u32 = 2;
const ROUGH_COPY: u32 = 16;
/// The levels by which one colour of paint may vary.
const PAINT_TOLERANCE: u8 = 16;
/// About how many pixels tell what kind of mask it is.
const SAMPLES: usize = 1 << 14;

#[derive(Clone, Copy)]
pub(super) struct Mask<'a> {
    image: &'a DynamicImage,
    /// It marks where it is transparent, and not where it is bright.
    marks_hole: bool,
    /// It reaches where the picture is wholly transparent, so what is drawn has to become opaque.
    pub outpaints: bool,
}

impl<'a> Mask<'a> {
    pub fn of(request: &'a Request) -> Result<Option<Self>> {
        let (Some(image), Some(picture)) = (request.mask.as_deref(), request.image.as_deref())
        else {
            return Ok(None);
        };
        let mut mask = Self {
            image,
            marks_hole: marks_hole(image, picture)?,
            outpaints: false,
        };
        mask.outpaints = picture.color().has_alpha()
            && picture.pixels().any(|(x, y, pixel)| {
                pixel[3] == 0 && mask.level(stretched(image, picture.dimensions(), x, y)) > 0
            });
        Ok(Some(mask))
    }

    fn level(&self, pixel: Rgba<u8>) -> u8 {
        if self.marks_hole {
            return 255 - pixel[3];
        }
        (u16::from(brightness(pixel)) * u16::from(pixel[3]) / 255) as u8
    }

    /// How much of each pixel is redrawn, from 0 to 255, with the mask stretched to `size`.
    pub fn levels(&self, size: Size) -> GrayImage {
        let (width, height) = dimensions(size);
        GrayImage::from_fn(width, height, |x, y| {
            Luma([self.level(stretched(self.image, (width, height), x, y))])
        })
    }
}

/// A pixel of `image`, stretched to a width and a height.
fn stretched(image: &DynamicImage, (width, height): (u32, u32), x: u32, y: u32) -> Rgba<u8> {
    image.get_pixel(
        nearest(x, image.width(), width),
        nearest(y, image.height(), height),
    )
}

fn brightness(Rgba([red, green, blue, _]): Rgba<u8>) -> u8 {
    red.max(green).max(blue)
}

/// Whether a mask is a copy of `picture`, or a black sheet, with a hole erased in it. Otherwise it
/// is paint, on black or on nothing.
fn marks_hole(mask: &DynamicImage, picture: &DynamicImage) -> Result<bool> {
    if !mask.color().has_alpha() || mask.pixels().all(|(_, _, pixel)| pixel[3] == 255) {
        return Ok(false);
    }
    let visible = || mask.pixels().filter(|(_, _, pixel)| pixel[3] >= 128);
    let stride = (visible().count() / SAMPLES) | 1;
    let mut colors = Vec::new();
    let mut difference = 0;
    for (x, y, pixel) in visible().step_by(stride) {
        colors.push(pixel);
        difference += u32::from(distance(pixel, stretched(picture, mask.dimensions(), x, y)));
    }
    let Some(&first) = colors.first() else {
        // It is faint paint, or else erased all over.
        return Ok(mask.pixels().all(|(_, _, pixel)| pixel[3] == 0));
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

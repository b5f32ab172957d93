//! A picture file's contents, before its colours are interpreted.

use std::error::Error;

use image::metadata::Orientation;
use image::{DynamicImage, RgbaImage};

/// The maximum width and height of an image, whether read or generated.
pub const MAX_SIDE: u32 = 16_384;

pub(super) type DecodeResult<T> = Result<T, Box<dyn Error>>;

/// Cyan, magenta, yellow and black, where 255 is full cover.
pub(super) type Inks = RgbaImage;

pub(super) enum Samples {
    Light(DynamicImage),
    Inks(Inks),
}

pub(super) struct Decoded {
    pub samples: Samples,
    pub icc_profile: Option<Vec<u8>>,
    pub orientation: Orientation,
}

/// Call this before any memory is taken for the pixels.
pub(super) fn check_size(width: u32, height: u32) -> DecodeResult<()> {
    if width.min(height) == 0 || width.max(height) > MAX_SIDE {
        let problem = format!("it is {width}x{height}, and the limit is {MAX_SIDE} pixels a side");
        return Err(problem.into());
    }
    Ok(())
}

//! What a request says of inpainting and outpainting.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use image::DynamicImage;

use super::limits::{check_range, in_range};
use super::request::Request;
use crate::error::{Error, Result};
use crate::picture::MAX_SIDE;

const MAX_BLUR: f32 = 256.0;

/// Pixels to add around a picture, for [`Request::outpaint`].
///
/// It parses from `LEFT,TOP,RIGHT,BOTTOM`, from `SIDES,ENDS`, or from one number for all four.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Margins {
    /// Columns before the picture.
    pub left: u32,
    /// Rows above it.
    pub top: u32,
    /// Columns after it.
    pub right: u32,
    /// Rows below it.
    pub bottom: u32,
}

impl Margins {
    /// The same on every side.
    pub fn all(pixels: u32) -> Self {
        [pixels; 4].into()
    }
}

/// Left, top, right and bottom.
impl From<[u32; 4]> for Margins {
    fn from([left, top, right, bottom]: [u32; 4]) -> Self {
        Self {
            left,
            top,
            right,
            bottom,
        }
    }
}

impl FromStr for Margins {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers = text.split(',').map(|number| number.trim().parse().ok());
        match numbers.collect::<Option<Vec<u32>>>().as_deref() {
            Some(&[all]) => Ok(Self::all(all)),
            Some(&[sides, ends]) => Ok([sides, ends, sides, ends].into()),
            Some(&[left, top, right, bottom]) => Ok([left, top, right, bottom].into()),
            _ => Err(Error::setting(
                "outpaint",
                "give whole pixels as ALL, SIDES,ENDS or LEFT,TOP,RIGHT,BOTTOM",
            )),
        }
    }
}

/// As it parses.
impl fmt::Display for Margins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{},{},{},{}",
            self.left, self.top, self.right, self.bottom
        )
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct MaskOptions {
    pub blur: f32,
    pub is_inverted: bool,
    /// The padding around the masked area, if only that is shown to the model.
    pub only_masked: Option<u32>,
    pub margins: Option<Margins>,
}

impl Request {
    /// Inpaints the [starting picture](Request::image) where `mask`, stretched over it, is white,
    /// and blends the two where it is grey. A copy of the picture with a hole erased in it marks
    /// the hole.
    ///
    /// The other pixels come back exact, and unless a size is set the result has the picture's own.
    /// If the mask reaches a wholly transparent part of the picture, what is drawn is opaque.
    pub fn mask(self, mask: impl Into<DynamicImage>) -> Self {
        Self {
            mask: Some(Arc::new(mask.into())),
            ..self
        }
    }

    /// Softens the mask's edge by a Gaussian blur with this standard deviation, from 0 to 256 pixels
    /// of the picture. In outpainting it fades what is drawn into the picture.
    pub fn mask_blur(mut self, sigma: f32) -> Self {
        self.mask_options.blur = sigma;
        self
    }

    /// Redraws what the mask does not mark.
    pub fn invert_mask(mut self, is_inverted: bool) -> Self {
        self.mask_options.is_inverted = is_inverted;
        self
    }

    /// Shows the model only the masked area and `padding` pixels around it, at the model's full
    /// resolution, and puts what it draws back into the picture.
    ///
    /// The result has the picture's own size, and the request's [size](Request::size) is that at
    /// which the area is drawn.
    pub fn only_masked(mut self, padding: u32) -> Self {
        self.mask_options.only_masked = Some(padding);
        self
    }

    /// Extends the [starting picture](Request::image) by drawing margins around it. Its own pixels
    /// come back exact, and any [size](Request::size) is the picture's before the margins.
    pub fn outpaint(mut self, margins: impl Into<Margins>) -> Self {
        self.mask_options.margins = Some(margins.into());
        self
    }

    /// Whether only a part of the picture is redrawn.
    pub(super) fn has_mask(&self) -> bool {
        self.mask.is_some() || self.mask_options.margins.is_some()
    }

    pub(super) fn validate_mask(&self) -> Result<()> {
        let options = self.mask_options;
        in_range("mask_blur", options.blur, 0.0..=MAX_BLUR)?;
        check_range("mask_padding", options.only_masked, 0..=MAX_SIDE)?;
        if let Some(margins) = options.margins {
            let widest = margins
                .left
                .max(margins.top)
                .max(margins.right)
                .max(margins.bottom);
            in_range("outpaint", widest, 1..=MAX_SIDE)?;
        }
        let lacks_picture = self.image.is_none();
        let refusals = [
            (
                "mask",
                self.mask.is_some() && lacks_picture,
                "a mask needs a starting picture",
            ),
            (
                "outpaint",
                self.has_mask() && lacks_picture,
                "it needs a starting picture",
            ),
            (
                "invert_mask",
                options.is_inverted && self.mask.is_none(),
                "it needs a mask",
            ),
            (
                "mask_blur",
                options.blur > 0.0 && !self.has_mask(),
                "it needs a mask, or outpainting",
            ),
            (
                "only_masked",
                options.only_masked.is_some() && !self.has_mask(),
                "it needs a mask, or outpainting",
            ),
        ];
        match refusals.into_iter().find(|(_, applies, _)| *applies) {
            Some((name, _, problem)) => Err(Error::setting(name, problem)),
            None => Ok(()),
        }
    }
}

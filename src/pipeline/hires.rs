//! The settings of a second pass, which upscales a finished image and refines it with img2img.

use super::limits::{MAX_STEPS, check_range, in_range};
use crate::error::Result;
use crate::ops::Size;
use crate::picture::MAX_SIDE;

/// The settings of a second pass, for [`Request::hires`](crate::Request::hires). The default
/// doubles each side, at a strength of 0.4.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Hires {
    scale: Option<f32>,
    width: Option<u32>,
    height: Option<u32>,
    pub(super) steps: Option<u32>,
    pub(super) strength: f32,
}

impl Default for Hires {
    fn default() -> Self {
        Self {
            scale: None,
            width: None,
            height: None,
            steps: None,
            strength: 0.4,
        }
    }
}

impl Hires {
    /// What each side is multiplied by, from 1 to 16.
    pub fn scale(mut self, scale: f32) -> Self {
        self.scale = Some(scale);
        self
    }

    /// The final width, in place of the scale. Alone, it keeps the aspect ratio.
    pub fn width(mut self, width: u32) -> Self {
        self.width = Some(width);
        self
    }

    /// The final height, likewise.
    pub fn height(mut self, height: u32) -> Self {
        self.height = Some(height);
        self
    }

    /// Its steps before the strength skips any. The default is the first pass's.
    pub fn steps(mut self, steps: u32) -> Self {
        self.steps = Some(steps);
        self
    }

    /// Its denoising strength, from 0 to 1.
    pub fn strength(mut self, strength: f32) -> Self {
        self.strength = strength;
        self
    }

    pub(super) fn has_size(&self) -> bool {
        self.scale.is_some() || self.width.is_some() || self.height.is_some()
    }

    pub(super) fn validate(&self) -> Result<()> {
        check_range("hires_scale", self.scale, 1.0..=16.0)?;
        in_range("hires_denoising_strength", self.strength, 0.0..=1.0)?;
        check_range("hires_width", self.width, 1..=MAX_SIDE)?;
        check_range("hires_height", self.height, 1..=MAX_SIDE)?;
        check_range("hires_steps", self.steps, 1..=MAX_STEPS)
    }

    /// The size of the second pass.
    pub(super) fn size_after(&self, first: Size, multiple: u32) -> Result<Size> {
        let scale = match (self.width, self.height) {
            (Some(width), _) => width as f32 / first.width as f32,
            (None, Some(height)) => height as f32 / first.height as f32,
            (None, None) => self.scale.unwrap_or(2.0),
        };
        let side = |requested: Option<u32>, first: usize| -> Result<usize> {
            let side = requested.unwrap_or((first as f32 * scale).round() as u32);
            Ok(in_range("hires_scale", side, 1..=MAX_SIDE)?.next_multiple_of(multiple) as usize)
        };
        let width = side(self.width, first.width)?;
        let height = side(self.height, first.height)?;
        Ok(Size::image(height, width))
    }
}

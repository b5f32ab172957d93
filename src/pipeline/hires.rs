//! The settings of a second pass, which upscales a finished image and refines it with img2img.

use super::limits::{MAX_STEPS, check_range, in_range};
use crate::error::Result;
use crate::models::Defaults;
use crate::ops::{Array, Circular, Size};
use crate::options::Options;
use crate::picture::MAX_SIDE;

const DEFAULT_SCALE: f32 = 2.0;

/// What enlarges the first pass for the second.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum HiresUpscaler {
    /// The latent, bilinearly.
    Latent,
    /// The latent, by repeating its pixels.
    LatentNearest,
    /// The picture, by a Lanczos filter.
    Lanczos,
    /// The picture, by the engine's [upscaler](crate::EngineBuilder::upscale_model).
    Model,
}

impl HiresUpscaler {
    pub(super) fn enlarges_latent(self) -> bool {
        matches!(self, Self::Latent | Self::LatentNearest)
    }
}

/// The settings of a second pass, for [`Request::hires`](crate::Request::hires). The default
/// doubles each side, with the engine's upscaler if it has one, and otherwise in the latent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Hires {
    scale: Option<f32>,
    width: Option<u32>,
    height: Option<u32>,
    pub(super) steps: Option<u32>,
    strength: Option<f32>,
    upscaler: Option<HiresUpscaler>,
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

    /// Its denoising strength, from 0 to 1. The default is 0.4 for an enlarged picture, and 0.7 for an
    /// enlarged latent, which is blurred.
    pub fn strength(mut self, strength: f32) -> Self {
        self.strength = Some(strength);
        self
    }

    /// What enlarges the first pass.
    pub fn upscaler(mut self, upscaler: HiresUpscaler) -> Self {
        self.upscaler = Some(upscaler);
        self
    }

    pub(super) fn upscaler_for(&self, model: &Defaults) -> HiresUpscaler {
        let loaded = model.upscale_factor.map(|_| HiresUpscaler::Model);
        self.upscaler.or(loaded).unwrap_or(HiresUpscaler::Latent)
    }

    pub(super) fn strength_for(&self, model: &Defaults) -> f32 {
        let is_blurred = self.upscaler_for(model).enlarges_latent();
        self.strength.unwrap_or(if is_blurred { 0.7 } else { 0.4 })
    }

    /// Starts from the picture by default, since a pass over the latent redraws a pattern.
    pub(super) fn keeping_pattern(mut self, model: &Defaults) -> Self {
        if model.upscale_factor.is_none() {
            self.upscaler.get_or_insert(HiresUpscaler::Lanczos);
        }
        self
    }

    pub(super) fn add_to(&self, options: &mut Options) {
        options.switch("hires", true);
        options.set_some("hires-scale", self.scale);
        options.set_some("hires-width", self.width);
        options.set_some("hires-height", self.height);
        options.set_some("hires-steps", self.steps);
        options.set_some("hires-denoising-strength", self.strength);
        options.set_some("hires-upscaler", self.upscaler);
    }

    /// `None` if a width or a height takes its place.
    pub(super) fn scale_in_use(&self) -> Option<f32> {
        let is_sized = self.width.is_some() || self.height.is_some();
        (!is_sized).then_some(self.scale.unwrap_or(DEFAULT_SCALE))
    }

    pub(super) fn has_size(&self) -> bool {
        self.scale.is_some() || self.width.is_some() || self.height.is_some()
    }

    pub(super) fn validate(&self) -> Result<()> {
        check_range("hires_scale", self.scale, 1.0..=16.0)?;
        check_range("hires_denoising_strength", self.strength, 0.0..=1.0)?;
        check_range("hires_width", self.width, 1..=MAX_SIDE)?;
        check_range("hires_height", self.height, 1..=MAX_SIDE)?;
        check_range("hires_steps", self.steps, 1..=MAX_STEPS)
    }

    /// The size of the second pass.
    pub(super) fn size_after(&self, first: Size, multiple: u32) -> Result<Size> {
        let scale = match (self.width, self.height) {
            (Some(width), _) => width as f32 / first.width as f32,
            (None, Some(height)) => height as f32 / first.height as f32,
            (None, None) => self.scale.unwrap_or(DEFAULT_SCALE),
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

/// The two pixels that `index` lies between when `from` are stretched to `to`, and their weights.
fn taps(
    index: usize,
    from: usize,
    to: usize,
    is_nearest: bool,
    is_circular: bool,
) -> [(usize, f32); 2] {
    if is_nearest {
        return [(index * from / to, 1.0), (0, 0.0)];
    }
    let position = (index as f32 + 0.5) * from as f32 / to as f32 - 0.5;
    let before = position.floor();
    let pixel = |at: f32| {
        let len = from as f32;
        (if is_circular {
            at.rem_euclid(len)
        } else {
            at.clamp(0.0, len - 1.0)
        }) as usize
    };
    let weight = position - before;
    [(pixel(before), 1.0 - weight), (pixel(before + 1.0), weight)]
}

/// Resamples a latent whose each pixel holds a square of `patch_size` of its VAE's pixels.
pub(super) fn enlarge_latent(
    latent: &Array,
    size: Size,
    patch_size: usize,
    upscaler: HiresUpscaler,
    circular: Circular,
) -> Result<Array> {
    let is_nearest = upscaler == HiresUpscaler::LatentNearest;
    let channels = latent.width();
    // The index of the first channel of one of the VAE's pixels. Its others follow a patch apart.
    let index = |width: usize, y: usize, x: usize| {
        let cell = y / patch_size * width + x / patch_size;
        cell * channels + y % patch_size * patch_size + x % patch_size
    };
    let from = latent.size().map_sides(|side| side * patch_size);
    let to = size.map_sides(|side| side * patch_size);
    let mut enlarged = Array::zeros(&size.dims(1, channels))?;
    for position in 0..to.positions() {
        let y = position / to.width;
        let x = position % to.width;
        let target = index(size.width, y, x);
        for (row, row_weight) in taps(y, from.height, to.height, is_nearest, circular.y) {
            for (column, column_weight) in taps(x, from.width, to.width, is_nearest, circular.x) {
                let source = index(latent.size().width, row, column);
                for channel in (0..channels).step_by(patch_size * patch_size) {
                    enlarged.data[target + channel] +=
                        row_weight * column_weight * latent.data[source + channel];
                }
            }
        }
    }
    Ok(enlarged)
}

//! The limits of a request that hold for every model.

use std::fmt::Display;
use std::ops::RangeInclusive;

use super::{Hires, Request};
use crate::error::{Error, Result};
use crate::picture::MAX_SIDE;
use crate::sampling::Extra;
use crate::text::take_loras;

const MAX_STEPS: u32 = 1000;

pub(crate) fn in_range<T: PartialOrd + Display>(name: &'static str, value: T, range: RangeInclusive<T>) -> Result<T> {
    if range.contains(&value) {
        return Ok(value);
    }
    Err(Error::setting(name, format!("it must be from {} to {}, not {value}", range.start(), range.end())))
}

impl Request {
    /// Checks every limit that does not depend on the model, so that a mistake can be reported before one is loaded.
    pub fn validate(&self) -> Result<()> {
        for (name, text) in [("prompt", &self.prompt), ("negative_prompt", &self.negative_prompt)] {
            if text.len() > Self::MAX_PROMPT_BYTES {
                return Err(Error::setting(name, "the prompt is longer than the limit of 64 KiB"));
            }
        }
        for image in self.image.iter().chain(&self.references).chain(&self.mask).chain(&self.control_image) {
            in_range("image width", image.width(), 1..=MAX_SIDE)?;
            in_range("image height", image.height(), 1..=MAX_SIDE)?;
        }
        in_range("references", self.references.len(), 0..=16)?;
        if self.mask.is_some() && self.image.is_none() {
            return Err(Error::setting("mask", "a mask needs a starting picture"));
        }
        if !self.literal && !take_loras(&self.negative_prompt)?.1.is_empty() {
            return Err(Error::setting(
                "negative_prompt",
                "a LoRA belongs in the prompt, where its strength may be negative",
            ));
        }
        self.loras()?;
        self.hires.iter().try_for_each(Hires::validate)?;
        if self.hires.is_some() && self.mask.is_some() {
            return Err(Error::setting("hires", "a second pass would change what the mask keeps"));
        }
        let crowded = self.batch.is_some_and(|count| count > 1) || self.mask.is_some() || self.hires.is_some();
        if self.target.is_some() && (crowded || (self.surface.is_some() && self.image.is_some())) {
            return Err(Error::setting(
                "texture",
                "it takes one picture, from one source, with no mask and no second pass",
            ));
        }
        let counts = [
            ("width", self.width, MAX_SIDE),
            ("height", self.height, MAX_SIDE),
            ("steps", self.steps, MAX_STEPS),
            ("batch", self.batch, 1000),
            ("clip_skip", self.clip_skip, 100),
        ];
        for (name, count, most) in counts {
            count.map(|count| in_range(name, count, 1..=most)).transpose()?;
        }
        let amounts = [
            ("guidance", self.guidance, 0.0..=100.0),
            ("distilled_guidance", self.distilled_guidance, 0.0..=100.0),
            ("strength", self.strength, 0.0..=1.0),
            ("control_strength", self.control_strength, 0.0..=10.0),
            ("flow_shift", self.flow_shift, 0.01..=100.0),
            ("eta", self.eta, 0.0..=10.0),
        ];
        for (name, amount, range) in amounts {
            amount.map(|amount| in_range(name, amount, range)).transpose()?;
        }
        let falls = |pair: &[f64]| pair[0] > 0.0 && pair[0] <= 1e5 && (0.0..=pair[0]).contains(&pair[1]);
        let sound =
            |sigmas: &Vec<f64>| (2..=MAX_STEPS as usize + 1).contains(&sigmas.len()) && sigmas.windows(2).all(falls);
        if !self.sigmas.as_ref().is_none_or(sound) {
            return Err(Error::setting(
                "sigmas",
                "give 2 to 1001 falling levels up to 100000, of which only the last may be 0",
            ));
        }
        Extra::parse(&self.extra_sample_args).map(drop)
    }
}

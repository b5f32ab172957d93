//! The limits of a request that hold for every model.

use super::limits::{MAX_STEPS, check_range, in_range};
use super::request::Request;
use super::step_cache::validate_span;
use super::upscale::MAX_REPEATS;
use crate::error::{Error, Result};
use crate::picture::MAX_SIDE;
use crate::sampling::ExtraSampleArgs;
use crate::text::take_loras;

impl Request {
    /// Checks every limit that does not depend on the model, so that a mistake can be reported
    /// before one is loaded.
    pub fn validate(&self) -> Result<()> {
        self.validate_prompts()?;
        self.validate_images()?;
        check_range("width", self.width, 1..=MAX_SIDE)?;
        check_range("height", self.height, 1..=MAX_SIDE)?;
        check_range("steps", self.steps, 1..=MAX_STEPS)?;
        check_range("batch", self.batch, 1..=1000)?;
        check_range("variation_strength", self.variation_strength, 0.0..=1.0)?;
        check_range("clip_skip", self.clip_skip, 1..=100)?;
        check_range("guidance", self.guidance, 0.0..=100.0)?;
        check_range("distilled_guidance", self.distilled_guidance, 0.0..=100.0)?;
        check_range("strength", self.strength, 0.0..=1.0)?;
        check_range("control_strength", self.control_strength, 0.0..=10.0)?;
        check_range("image_guidance", self.image_guidance, 0.0..=100.0)?;
        check_range("ip_adapter_strength", self.ip_adapter_strength, 0.0..=10.0)?;
        check_range("flow_shift", self.flow_shift, 0.01..=100.0)?;
        check_range("eta", self.eta, 0.0..=10.0)?;
        check_range("video_frames", self.frames, 1..=Self::MAX_FRAMES)?;
        check_range("fps", self.fps, 1..=Self::MAX_FPS)?;
        in_range("upscale_repeats", self.upscale_repeats, 0..=MAX_REPEATS)?;
        self.high_noise.validate()?;
        if self.looping && self.end_image.is_some() {
            return Err(Error::setting(
                "loop",
                "a loop ends on its own start, so it takes no end picture",
            ));
        }
        if let Some(sigmas) = &self.sigmas {
            validate_sigmas(sigmas)?;
        }
        if let Some(cache) = &self.step_cache {
            cache.validate()?;
        }
        if let Some(span) = &self.guidance_interval {
            validate_span("guidance_interval", span)?;
        }
        ExtraSampleArgs::parse(&self.extra_sample_args)?;
        Ok(())
    }

    fn validate_prompts(&self) -> Result<()> {
        for (name, text) in [
            ("prompt", &self.prompt),
            ("negative_prompt", &self.negative_prompt),
        ] {
            if text.len() > Self::MAX_PROMPT_BYTES {
                return Err(Error::setting(
                    name,
                    "the prompt is longer than the limit of 64 KiB",
                ));
            }
        }
        if !self.literal {
            let (_, tags) = take_loras(&self.negative_prompt)?;
            if !tags.is_empty() {
                let problem = "a LoRA belongs in the prompt, where its strength may be negative";
                return Err(Error::setting("negative_prompt", problem));
            }
        }
        self.lora_tags()?;
        Ok(())
    }

    fn validate_images(&self) -> Result<()> {
        let single_images = [
            &self.image,
            &self.end_image,
            &self.mask,
            &self.control_image,
            &self.ip_adapter_image,
        ];
        for image in single_images.into_iter().flatten().chain(&self.references) {
            in_range("image width", image.width(), 1..=MAX_SIDE)?;
            in_range("image height", image.height(), 1..=MAX_SIDE)?;
        }
        in_range("references", self.references.len(), 0..=16)?;
        self.validate_mask()?;
        if self.ip_adapter_strength.is_some() && self.ip_adapter_image.is_none() {
            return Err(Error::setting(
                "ip_adapter_strength",
                "it needs a picture for the IP-Adapter",
            ));
        }
        if let Some(hires) = &self.hires {
            hires.validate()?;
            if self.has_mask() {
                return Err(Error::setting(
                    "hires",
                    "a second pass would change what the mask keeps",
                ));
            }
        }
        let is_plain = self.batch.unwrap_or(1) <= 1
            && !self.has_mask()
            && self.hires.is_none()
            && self.upscale_repeats == 0;
        let has_two_sources = self.source.is_some() && self.image.is_some();
        if self.target.is_some() && (!is_plain || has_two_sources) {
            let problem =
                "it takes one picture, from one source, with no mask, second pass or upscaling";
            return Err(Error::setting("texture", problem));
        }
        Ok(())
    }
}

fn validate_sigmas(sigmas: &[f64]) -> Result<()> {
    let decreases =
        |pair: &[f64]| pair[0] > 0.0 && pair[0] <= 1e5 && (0.0..=pair[0]).contains(&pair[1]);
    if (2..=MAX_STEPS as usize + 1).contains(&sigmas.len()) && sigmas.windows(2).all(decreases) {
        return Ok(());
    }
    let problem = "give 2 to 1001 decreasing sigmas up to 100000, of which only the last may be 0";
    Err(Error::setting("sigmas", problem))
}

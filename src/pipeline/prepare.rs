//! Encoding a request's prompts and images into what sampling starts from.

use std::sync::{Arc, OnceLock};

use super::denoise::{posterior_mean, sample_posterior};
use super::inputs::{Inputs, clip_pixels};
use super::prompts::{PromptSchedule, StepPrompts};
use super::request::Request;
use super::settings::Settings;
use super::stages::Pipeline;
use crate::error::Result;
use crate::models::{Branch, Concat, Conditioning, Control, DenoiserInputs, ImagePrompt};
use crate::ops::{Array, Size};
use crate::progress::Stage;

pub(super) struct Prepared {
    prompts: Vec<Arc<Conditioning>>,
    pub steps: Vec<StepPrompts>,
    /// Whether CFG has a third branch, without the image to edit.
    guides_image: bool,
    pub denoiser_inputs: DenoiserInputs,
    pub init_latent: Option<Array>,
}

impl Prepared {
    /// The predictions that a step needs, in the order in which CFG takes them.
    pub fn branches(&self, step: StepPrompts) -> Vec<Branch<'_>> {
        let mut branches = vec![Branch::positive(&self.prompts[step.positive])];
        if let Some(negative) = step.negative {
            let negative = |drops_image| Branch {
                prompt: &self.prompts[negative],
                is_negative: true,
                drops_image,
            };
            branches.push(negative(false));
            branches.extend(self.guides_image.then(|| negative(true)));
        }
        branches
    }
}

impl Pipeline<'_> {
    pub(super) fn prepare(
        &mut self,
        request: &Request,
        settings: &mut Settings,
        inputs: &Inputs,
    ) -> Result<Prepared> {
        let steps = settings.steps_run();
        let mut schedule =
            PromptSchedule::new(settings, self.inversions, steps, request.first_pass_steps)?;
        self.check_prompts(&schedule.prompts, settings)?;
        let guided = settings.guided_steps(steps);
        for (index, step) in schedule.steps.iter_mut().enumerate() {
            step.negative = step
                .negative
                .filter(|_| guided.contains(&index) && settings.uses_cfg_at(index));
        }
        let images = inputs.prompt_images(self.runtime.is_dry_run())?;
        for prompt in &mut schedule.prompts {
            prompt.images.clone_from(&images);
        }
        let prompts = self.encode_text(&schedule.prompts)?;
        let size = settings.latent_size(self.defaults);
        let mut denoiser_inputs = DenoiserInputs::new(size);
        denoiser_inputs.image_prompt = self.encode_image_prompt(request, settings)?;

        let mut sources = inputs.references();
        let reference_count = sources.len();
        sources.extend(inputs.init_image());
        let concat_index = sources.len();
        sources.extend(inputs.concat_image());
        let takes_mean = self.defaults.concat == Some(Concat::Edit);
        let sample = |index, moments: &[f32]| {
            if takes_mean && index == concat_index {
                posterior_mean(moments)
            } else {
                sample_posterior(moments, settings)
            }
        };
        let shared = request.shared_latents.as_deref();
        let encoded = match shared.and_then(OnceLock::get) {
            Some(encoded) if !self.runtime.is_dry_run() => encoded.clone(),
            known => self.standing_for(usize::from(known.is_none()), |this| {
                this.encode_images(&sources, request.circular, sample)
            })?,
        };
        if let Some(shared) = shared.filter(|_| !self.runtime.is_dry_run()) {
            shared.get_or_init(|| encoded.clone());
        }
        settings.vae_tiled = encoded.is_tiled;

        let mut latents = encoded.latents;
        let concat_latent = latents.split_off(concat_index).pop();
        let mut init_latent = latents
            .split_off(reference_count)
            .pop()
            .or(request.init_latent.as_deref().cloned());
        denoiser_inputs.references = latents;
        denoiser_inputs.caches_steps = settings.step_cache.is_some();
        denoiser_inputs.distilled_guidance = settings.distilled_guidance.unwrap_or(0.0);
        denoiser_inputs.concat = self.concat(inputs, concat_latent, size)?;
        if let Some(video) = &settings.video {
            denoiser_inputs.fps = video.fps;
            init_latent = self.encode_end_frames(request, settings, &mut denoiser_inputs)?;
        }
        if let (Some(image), Some(strength)) = (&request.control_image, settings.control_strength) {
            let image = if self.runtime.is_dry_run() {
                Array::placeholder(&settings.size().dims(1, 3))
            } else {
                inputs.control_pixels(image)?
            };
            denoiser_inputs.control = Some(Control {
                image,
                strength,
                kind: settings.control_type,
            });
        }
        Ok(Prepared {
            prompts,
            steps: schedule.steps,
            guides_image: settings.image_guidance.is_some_and(|scale| scale != 1.0),
            denoiser_inputs,
            init_latent,
        })
    }

    /// The denoiser's further input channels. `latent` is that of [`Inputs::concat_image`].
    fn concat(&self, inputs: &Inputs, latent: Option<Array>, size: Size) -> Result<Option<Array>> {
        let Some(concat) = self.defaults.concat else {
            return Ok(None);
        };
        let channels = self.defaults.latent_channels;
        if self.runtime.is_dry_run() {
            let mask_channels = match concat {
                Concat::Inpaint => 1,
                Concat::Fill => self.defaults.vae_scale_factor.pow(2),
                Concat::Edit | Concat::Control => 0,
            };
            return Ok(Some(Array::placeholder(
                &size.dims(1, channels + mask_channels),
            )));
        }
        let latent = latent.map_or_else(|| Array::zeros(&size.dims(1, channels)), Ok)?;
        Ok(Some(match concat {
            Concat::Inpaint => Array::concat([&inputs.latent_mask()?, &latent], 3),
            Concat::Fill => Array::concat([&latent, &inputs.pixel_mask()?], 3),
            Concat::Edit | Concat::Control => latent,
        }))
    }

    fn encode_image_prompt(
        &mut self,
        request: &Request,
        settings: &Settings,
    ) -> Result<Option<ImagePrompt>> {
        let image = request
            .ip_adapter_image
            .as_deref()
            .zip(settings.ip_adapter_strength);
        let (Some(encoder), Some((image, strength))) = (&self.model.image_prompt_encoder, image)
        else {
            return Ok(None);
        };
        self.stage(Stage::EncodingImage, 1, |this| {
            let side = encoder.image_size();
            let pixels = if this.runtime.is_dry_run() {
                Array::placeholder(&[1, side, side, 3])
            } else {
                clip_pixels(this.plain_raster(), image, side as u32)?
            };
            let image_prompt = encoder.encode(this.runtime, &pixels, strength)?;
            this.monitor.advance(1);
            Ok(Some(image_prompt))
        })
    }
}

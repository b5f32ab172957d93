//! A request, checked and with its gaps filled from the model.

use std::ops::Range;

use super::compatibility::check_model;
use super::hires::HiresUpscaler;
use super::limits::in_range;
use super::pixels::{dimensions, size_of_image};
use super::request::Request;
use super::request_seeds::{random_seed, seeds_of};
use super::step_cache::{StepCache, steps_in};
use super::video_settings::{StepSettings, VideoSettings};
use crate::error::{Error, Result};
use crate::models::{ControlType, Defaults, Task};
use crate::ops::Size;
use crate::plan::Strategy;
use crate::sampling::{
    ExtraSampleArgs, NoiseModel, Prediction, Rng, Sampler, Schedule, Scheduler, first_step,
};
use crate::weights::{LoraStrength, ModelSource};

/// Fewer steps than this differ too much for any to be cheapened.
pub(super) const MIN_FAST_STEPS: usize = 8;
const FAST_GUIDANCE_INTERVAL: Range<f32> = 0.0..0.7;

/// The settings that a request ran with. The fields mean what [`Request`]'s methods of the same
/// names do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The prompt.
    pub prompt: String,
    /// The negative prompt.
    pub negative_prompt: String,
    /// Whether the prompts were taken as plain text.
    pub literal: bool,
    /// The width, after rounding up.
    pub width: u32,
    /// The height, after rounding up.
    pub height: u32,
    /// The steps asked for. A starting picture skips the first of them.
    pub steps: u32,
    /// The CFG scale.
    pub guidance: f32,
    /// The first picture's seed.
    pub seed: u64,
    /// The first picture's variation seed, if it is a variation.
    pub variation_seed: Option<u64>,
    /// How far it is varied, or 0.
    pub variation_strength: f32,
    /// The seed with which the latents of the request's pictures were drawn.
    pub vae_seed: u64,
    /// The number of pictures.
    pub batch: u32,
    /// The strength, if there was a starting picture.
    pub strength: Option<f32>,
    /// The sampler.
    pub sampler: Sampler,
    /// The scheduler, unless the request gave its own sigmas.
    pub scheduler: Option<Scheduler>,
    /// The whole schedule's sigmas.
    pub sigmas: Vec<f64>,
    /// The sampler's fresh noise.
    pub eta: f32,
    /// The sampler's and scheduler's own settings.
    pub extra_sample_args: String,
    /// The generator of the starting noise.
    pub rng: Rng,
    /// The generator of the sampler's noise.
    pub sampler_rng: Rng,
    /// The CLIP layer used, counted from the end, if the model has such a choice.
    pub clip_skip: Option<u32>,
    /// The guidance given to a model that takes it as an input.
    pub distilled_guidance: Option<f32>,
    /// A flow model's shift.
    pub flow_shift: Option<f32>,
    /// The ControlNet's strength, if there was a control picture.
    pub control_strength: Option<f32>,
    /// What a union ControlNet was told that picture shows.
    pub control_type: Option<ControlType>,
    /// InstructPix2Pix's CFG scale for its picture.
    pub image_guidance: Option<f32>,
    /// The IP-Adapter's strength, if it had a picture.
    pub ip_adapter_strength: Option<f32>,
    /// The names and strengths of the LoRAs that were added outside the prompt.
    pub loras: Vec<(String, f32)>,
    /// What the denoiser was taken to predict.
    pub prediction: Prediction,
    /// Whether the VAE ran in tiles, which changes the picture slightly.
    pub vae_tiled: bool,
    /// Whether the picture tiles along x, and along y.
    pub circular: (bool, bool),
    /// The step cache, if there was one.
    pub step_cache: Option<StepCache>,
    /// The span of the run that had CFG, if not all of it did.
    pub guidance_interval: Option<Range<f32>>,
    /// The second pass's own settings, if there was one.
    pub hires: Option<Box<Settings>>,
    /// What enlarged the first pass for it.
    pub hires_upscaler: Option<HiresUpscaler>,
    /// How often the result went through the upscaler.
    pub upscale_repeats: u32,
    /// What a video model adds.
    pub video: Option<VideoSettings>,
    /// That of one pass's result. With a mask it may not be the one that the networks generate.
    pub(super) result_size: Size,
    /// What the fit planner chose, and the engine's own settings did not.
    pub(super) strategy: Strategy,
    /// Whether brackets in the prompts are syntax.
    pub(super) has_prompt_syntax: bool,
    pub(super) extra: ExtraSampleArgs,
    pub(super) noise_model: NoiseModel,
}

/// The size of the texture or the image that a request starts from.
fn input_size(request: &Request) -> Option<Size> {
    if let Some(surface) = &request.source {
        return Some(surface.size);
    }
    let image = request
        .image
        .as_ref()
        .or(request.references.first())
        .or(request.end_image.as_ref())?;
    Some(size_of_image(&**image))
}

impl Settings {
    pub(crate) fn checked(request: &Request, model: &Defaults) -> Result<Self> {
        request.validate()?;
        check_model(request, model)?;
        let settings = Self::fill(request, model)?;
        settings.check_combination()?;
        if let Some(target) = &request.target
            && target.size != settings.size()
        {
            let Self { width, height, .. } = settings;
            let problem = format!("it must have the picture's size, {width}x{height}");
            return Err(Error::setting("texture", problem));
        }
        Ok(settings)
    }

    /// The settings for a request that is known to be valid.
    pub(crate) fn fill(request: &Request, model: &Defaults) -> Result<Self> {
        let input_size = input_size(request);
        let target_size = request.target.as_ref().map(|surface| surface.size);
        let (default_width, default_height) = match (target_size, input_size, &model.video) {
            (None, Some(size), Some(video)) => dimensions(video.size_for(size)),
            (Some(size), ..) | (_, Some(size), _) => dimensions(size),
            (.., Some(video)) => video.size,
            _ => (model.size, model.size),
        };
        let is_img2img =
            (request.image.is_some() || request.source.is_some() || request.init_latent.is_some())
                && (model.task == Task::Pictures
                    || request.force_img2img
                    || request.strength.is_some());
        let canvas = request.canvas.as_deref();
        let outpaints = canvas.is_some_and(|canvas| canvas.outpaints);
        let seed = request.seed.unwrap_or_else(random_seed);
        let variation_strength = request.variation_strength_or_default();
        let default_strength = if outpaints { 1.0 } else { model.strength };
        let guidance = request.guidance.unwrap_or(model.guidance);
        let has_control = model.has_control_net && request.control_image.is_some();
        let prediction = model.noise_model.prediction;
        let shift = request
            .flow_shift
            .map_or(model.noise_model.shift, f64::from);
        let sampler = request.sampler.unwrap_or(model.sampler);
        let scheduler = match request.scheduler {
            Some(scheduler) => scheduler,
            None if prediction == Prediction::EdmV && model.scheduler != Scheduler::Karras => {
                Scheduler::Exponential
            }
            None => sampler.scheduler().unwrap_or(model.scheduler),
        };
        let named_lora = |(source, strength): &(ModelSource, LoraStrength)| {
            let expert = if strength.is_high_noise {
                "|high_noise|"
            } else {
                ""
            };
            (format!("{expert}{}", source.name()), strength.denoiser)
        };
        let whole = canvas.and_then(|canvas| canvas.whole.as_ref());
        let circular = whole.map_or(request.circular, |whole| whole.circular);
        let mut settings = Self {
            prompt: request.prompt.clone(),
            negative_prompt: request.negative_prompt.clone(),
            literal: request.literal,
            width: request
                .width
                .unwrap_or(default_width)
                .next_multiple_of(model.size_multiple),
            height: request
                .height
                .unwrap_or(default_height)
                .next_multiple_of(model.size_multiple),
            steps: match &request.sigmas {
                Some(sigmas) => sigmas.len() as u32 - 1,
                None => request.steps.unwrap_or(model.steps),
            },
            guidance,
            seed,
            variation_seed: (variation_strength > 0.0)
                .then(|| request.variation_seed.unwrap_or_else(random_seed)),
            variation_strength,
            vae_seed: request.vae_seed.unwrap_or(seed),
            batch: request.batch.unwrap_or(1),
            strength: is_img2img.then_some(request.strength.unwrap_or(default_strength)),
            sampler,
            scheduler: request.sigmas.is_none().then_some(scheduler),
            sigmas: Vec::new(),
            eta: match sampler.default_eta() {
                Some(default) => request.eta.unwrap_or(default as f32),
                None => 0.0,
            },
            extra_sample_args: request.extra_sample_args.clone(),
            rng: request.rng,
            sampler_rng: request.sampler_rng.unwrap_or(request.rng),
            clip_skip: model
                .clip_skip
                .map(|default| request.clip_skip.unwrap_or(default)),
            distilled_guidance: model
                .distilled_guidance
                .map(|default| request.distilled_guidance.unwrap_or(default)),
            flow_shift: prediction.is_flow().then_some(shift as f32),
            control_strength: has_control.then_some(request.control_strength.unwrap_or(0.9)),
            control_type: request.control_type.filter(|_| has_control),
            image_guidance: model.image_guidance.map(|default| {
                let needs_cfg = guidance != 1.0 && input_size.is_some();
                request
                    .image_guidance
                    .unwrap_or(if needs_cfg { default } else { 1.0 })
            }),
            ip_adapter_strength: request
                .ip_adapter_image
                .is_some()
                .then_some(request.ip_adapter_strength.unwrap_or(1.0)),
            has_prompt_syntax: model.has_prompt_syntax() && !request.literal,
            loras: request.loras.iter().map(named_lora).collect(),
            noise_model: model.noise_model.clone().with_flow_shift_unchecked(shift),
            prediction,
            vae_tiled: false,
            circular: (circular.x, circular.y),
            result_size: Size::image(0, 0),
            strategy: Strategy::default(),
            step_cache: request.step_cache.clone(),
            guidance_interval: request.guidance_interval.clone(),
            hires: None,
            hires_upscaler: None,
            upscale_repeats: request.upscale_repeats,
            video: model
                .video
                .as_ref()
                .map(|video| VideoSettings::fill(request, video)),
            extra: ExtraSampleArgs::parse(&request.extra_sample_args)?,
        };
        // What a mask keeps can be exact only at the picture's own size.
        let keeps_size = request.has_mask() && request.width.or(request.height).is_none();
        settings.result_size = match (whole, input_size) {
            (Some(whole), _) => size_of_image(&*whole.picture),
            (None, Some(size)) if keeps_size => size,
            _ => settings.size(),
        };
        let schedule = Schedule {
            model: &settings.noise_model,
            ays: model.ays_sigmas,
            steps: (settings.steps + request.high_noise.steps.unwrap_or(0)) as usize,
            latent_pixels: settings.latent_size(model).positions(),
            extra: &settings.extra,
        };
        settings.sigmas = match &request.sigmas {
            Some(sigmas) => sigmas.clone(),
            None => schedule.sigmas(scheduler)?,
        };
        let mut samplers = [sampler].into_iter().chain(request.high_noise.sampler);
        if samplers.any(Sampler::needs_distinct_sigmas) {
            settings.sigmas.dedup();
        }
        let boundary = model.video.and_then(|video| video.moe_boundary);
        let high_noise =
            boundary.map(|boundary| StepSettings::high_noise(request, &settings, boundary));
        if let Some(video) = &mut settings.video {
            video.high_noise = high_noise;
        }
        if request.fast && settings.sigmas.len() > 1 && settings.steps_run() >= MIN_FAST_STEPS {
            settings.step_cache.get_or_insert_default();
            settings
                .guidance_interval
                .get_or_insert(FAST_GUIDANCE_INTERVAL);
        }
        if !settings.uses_cfg() {
            settings.guidance_interval = None;
        }
        Ok(settings)
    }

    fn check_combination(&self) -> Result<()> {
        if self.sigmas.len() < 2 {
            return Err(Error::setting("sigmas", "the sigmas are all equal"));
        }
        if self.prediction.is_flow() && self.sigmas[0] > 1.0 + 1e-6 {
            return Err(Error::setting(
                "sigmas",
                "a flow model's sigmas are at most 1",
            ));
        }
        if self.sampler == Sampler::Tcd {
            in_range("eta", self.eta, 0.0..=1.0)?;
        }
        if let Some(part) = self
            .high_noise()
            .filter(|part| part.sampler == Sampler::Tcd)
        {
            in_range("high_noise_eta", part.eta, 0.0..=1.0)?;
        }
        if let Some(video) = &self.video {
            video.check_size(self.width, self.height)?;
        }
        Ok(())
    }

    /// The seed and the variation seed of picture `index` of the batch.
    pub(crate) fn seeds_of(&self, index: usize) -> (u64, Option<u64>) {
        seeds_of(self.seed, self.variation_seed, index)
    }

    pub(super) fn size(&self) -> Size {
        Size::image(self.height as usize, self.width as usize)
    }

    pub(super) fn latent_size(&self, model: &Defaults) -> Size {
        let frames = self.video.as_ref().map(|video| video.latent_frames);
        self.size()
            .map_sides(|side| side / model.vae_scale_factor)
            .with_frames(frames)
    }

    /// The sigmas without those that img2img skips.
    pub(super) fn sigmas_run(&self) -> &[f64] {
        match self.strength {
            Some(strength) => &self.sigmas[first_step(self.sigmas.len() - 1, strength)..],
            None => &self.sigmas,
        }
    }

    pub(super) fn steps_run(&self) -> usize {
        self.sigmas_run().len() - 1
    }

    pub(super) fn high_noise(&self) -> Option<StepSettings> {
        self.video.as_ref()?.high_noise
    }

    /// Those of the steps that follow any high-noise ones.
    pub(super) fn last_steps(&self) -> StepSettings {
        StepSettings {
            steps: self.steps_run() as u32 - self.high_noise().map_or(0, |part| part.steps),
            guidance: self.guidance,
            sampler: self.sampler,
            eta: self.eta,
        }
    }

    /// Whether the negative prompt is run at all.
    pub(super) fn uses_cfg(&self) -> bool {
        self.uses_cfg_at(0) || self.uses_cfg_at(usize::MAX)
    }

    /// Whether the CFG scales call for it in this step.
    pub(super) fn uses_cfg_at(&self, step: usize) -> bool {
        let high_noise = self.high_noise().filter(|part| step < part.steps as usize);
        let guidance = high_noise.map_or(self.guidance, |part| part.guidance);
        guidance != 1.0 || self.image_guidance.is_some_and(|scale| scale != 1.0)
    }

    /// Those of `count` steps that may have CFG.
    pub(super) fn guided_steps(&self, count: usize) -> Range<usize> {
        let span = self.guidance_interval.as_ref();
        span.map_or(0..count, |span| steps_in(span, count))
    }

    /// Says which of these came from the model because `request` left them out, and why the model
    /// has them.
    pub(crate) fn describe_defaults(&self, request: &Request, model: &Defaults) -> String {
        let is_sized = request.width.and(request.height).is_some()
            || request.target.is_some()
            || input_size(request).is_some();
        let has_sigmas = request.sigmas.is_some();
        let named = |name: &str, value: Option<f32>| value.map(|value| format!("{name} {value}"));
        let settings = [
            (is_sized, Some(format!("{}x{}", self.width, self.height))),
            (
                request.frames.is_some(),
                self.video
                    .as_ref()
                    .map(|video| format!("{} frames", video.frames)),
            ),
            (
                request.fps.is_some(),
                self.video
                    .as_ref()
                    .map(|video| format!("{} fps", video.fps)),
            ),
            (
                has_sigmas || request.steps.is_some(),
                Some(format!("{} steps", self.steps)),
            ),
            (
                request.guidance.is_some(),
                named("CFG", Some(self.guidance)),
            ),
            (
                request.image_guidance.is_some(),
                named("image CFG", self.image_guidance),
            ),
            (
                request.distilled_guidance.is_some(),
                named("guidance", self.distilled_guidance),
            ),
            (request.strength.is_some(), named("strength", self.strength)),
            (
                request.sampler.is_some(),
                Some(format!("sampler {}", self.sampler)),
            ),
            (
                request.scheduler.is_some(),
                self.scheduler.map(|name| format!("scheduler {name}")),
            ),
        ];
        let taken = settings
            .into_iter()
            .filter_map(|(is_given, text)| text.filter(|_| !is_given));
        let mut text = model.family.to_owned();
        if !model.reasons.is_empty() {
            text += &format!(" ({})", model.reasons.join("; "));
        }
        match Vec::from_iter(taken).join(", ").as_str() {
            "" => format!("{text}: no defaults taken"),
            taken => format!("{text} defaults to {taken}"),
        }
    }
}

//! A request, checked and with its gaps filled from the model.

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::Arc;

use tracing::warn;

use super::limits::in_range;
use super::pixels::{dimensions, size_of_image};
use super::request::Request;
use crate::error::{Error, Result};
use crate::models::{Defaults, Task};
use crate::ops::Size;
use crate::sampling::{
    ExtraSampleArgs, NoiseModel, Prediction, Rng, Sampler, Schedule, Scheduler, first_step,
};
use crate::text::{Prompt, find_word, take_loras};
use crate::weights::{AdapterFolder, ModelSource, TextualInversion};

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
    /// The names and strengths of the LoRAs that were added outside the prompt.
    pub loras: Vec<(String, f32)>,
    /// What the denoiser was taken to predict.
    pub prediction: Prediction,
    /// Whether the VAE ran in tiles, which changes the picture slightly.
    pub vae_tiled: bool,
    /// Whether the picture tiles along x, and along y.
    pub circular: (bool, bool),
    /// The second pass's own settings, if there was one.
    pub hires: Option<Box<Settings>>,
    pub(super) extra: ExtraSampleArgs,
    pub(super) noise_model: NoiseModel,
}

/// 31 bits, so that every other program accepts it.
pub(super) fn random_seed() -> u64 {
    RandomState::new().hash_one(()) >> 33
}

/// Fails if the request asks for something that the model does not do.
fn check_model(request: &Request, model: &Defaults) -> Result<()> {
    let error = |name, problem| Err(Error::setting(name, format!("{} {problem}", model.family)));
    if matches!(model.task, Task::Materials | Task::Normals) {
        return error("model", "estimates material maps, and makes no pictures");
    }
    if model.task != Task::Editing && !request.references.is_empty() {
        return error(
            "references",
            "takes no reference pictures; FLUX.2 Klein does",
        );
    }
    if !model.has_control_net && request.control_image.is_some() {
        return error("control_image", "has no ControlNet loaded to follow it");
    }
    if !model.has_taesd && request.previews {
        return error("previews", "has no TAESD loaded to make them");
    }
    Ok(())
}

/// The size of the texture or the image that a request starts from.
fn input_size(request: &Request) -> Option<Size> {
    if let Some(surface) = &request.source {
        return Some(surface.size);
    }
    let image = request.image.as_ref().or(request.references.first())?;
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
        let (default_width, default_height) = match target_size.or(input_size) {
            Some(size) => dimensions(size),
            None => (model.size, model.size),
        };
        let is_img2img =
            input_size.is_some() && (model.task == Task::Pictures || request.force_img2img);
        let prediction = model.noise_model.prediction;
        let shift = request
            .flow_shift
            .map_or(model.noise_model.shift, f64::from);
        let sampler = request.sampler.unwrap_or(model.sampler);
        let scheduler = match request.scheduler {
            Some(scheduler) => scheduler,
            None if prediction == Prediction::EdmV => Scheduler::Exponential,
            None => sampler.scheduler().unwrap_or(model.scheduler),
        };
        let named_lora = |(source, strength): &(ModelSource, f32)| (source.name(), *strength);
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
            guidance: request.guidance.unwrap_or(model.guidance),
            seed: request.seed.unwrap_or_else(random_seed),
            batch: request.batch.unwrap_or(1),
            strength: is_img2img.then_some(request.strength.unwrap_or(0.75)),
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
            control_strength: request
                .control_image
                .is_some()
                .then_some(request.control_strength.unwrap_or(0.9)),
            loras: request.loras.iter().map(named_lora).collect(),
            noise_model: model.noise_model.clone().with_flow_shift_unchecked(shift),
            prediction,
            vae_tiled: false,
            circular: (request.circular.x, request.circular.y),
            hires: None,
            extra: ExtraSampleArgs::parse(&request.extra_sample_args)?,
        };
        let schedule = Schedule {
            model: &settings.noise_model,
            ays: model.ays_sigmas,
            steps: settings.steps as usize,
            latent_pixels: settings.latent_size(model).positions(),
            extra: &settings.extra,
        };
        settings.sigmas = match &request.sigmas {
            Some(sigmas) => sigmas.clone(),
            None => schedule.sigmas(scheduler)?,
        };
        if sampler.needs_distinct_sigmas() {
            settings.sigmas.dedup();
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
        Ok(())
    }

    /// Says which of the request's settings its others leave without effect.
    pub(super) fn warn_of_unused(&self, request: &Request) {
        let is_flow = self.prediction.is_flow();
        if self.guidance == 1.0 && !self.negative_prompt.is_empty() {
            warn!("the negative prompt has no effect at a CFG scale of 1");
        }
        if self.guidance == 0.0 {
            warn!("a CFG scale of 0 ignores the prompt; it is 1 that turns CFG off");
        }
        if request.strength.is_some() {
            if request.image.is_none() && request.source.is_none() {
                warn!("strength has no effect without a picture");
            } else if self.strength.is_none() {
                warn!("strength is ignored: this model takes the picture as a reference");
            }
        }
        if request.clip_skip.is_some() && self.clip_skip.is_none() {
            warn!("clip skip has no effect on this model");
        }
        if request.distilled_guidance.is_some() && self.distilled_guidance.is_none() {
            warn!("distilled guidance has no effect on this model");
        }
        let uses_shift = is_flow && self.scheduler.is_some_and(Scheduler::uses_noise_model);
        if request.flow_shift.is_some() && !uses_shift {
            warn!("the flow shift has no effect on this model and scheduler");
        }
        if request.control_strength.is_some() && self.control_strength.is_none() {
            warn!("control strength has no effect without a control picture");
        }
        if request.eta.is_some_and(|eta| eta != self.eta) {
            warn!("eta has no effect on this sampler");
        }
        if request.sigmas.is_some() && request.scheduler.is_some() {
            warn!("the sigmas replace the scheduler");
        }
        if request.steps.is_some_and(|steps| steps != self.steps) {
            warn!("the sigmas replace the number of steps");
        }
        if is_flow && !self.sampler.supports_flow() {
            warn!("this sampler is not made for flow models");
        }
        let sampler = self.sampler.to_string();
        let scheduler = self.scheduler.map(|scheduler| scheduler.to_string());
        for key in self
            .extra
            .unused_keys(&[&sampler, &scheduler.unwrap_or_default()])
        {
            warn!("{key} has no effect with this sampler and scheduler");
        }
    }

    pub(super) fn size(&self) -> Size {
        Size::image(self.height as usize, self.width as usize)
    }

    pub(super) fn latent_size(&self, model: &Defaults) -> Size {
        self.size().map_sides(|side| side / model.vae_scale_factor)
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

    /// The prompt, and the negative prompt if CFG needs it.
    pub(crate) fn prompts(&self, inversions: Option<&AdapterFolder>) -> Result<Vec<Prompt>> {
        let files = match inversions {
            Some(folder) if !self.literal => folder.entries()?,
            _ => Vec::new(),
        };
        let mut prompts = vec![self.parse_prompt(&self.prompt, &files)?];
        if self.guidance != 1.0 {
            prompts.push(Prompt {
                negative: true,
                ..self.parse_prompt(&self.negative_prompt, &files)?
            });
        }
        Ok(prompts)
    }

    /// `files` are the textual inversions that it may name.
    fn parse_prompt(&self, text: &str, files: &[(String, PathBuf)]) -> Result<Prompt> {
        let mut text = text.to_owned();
        if !self.literal {
            (text, _) = take_loras(&text)?;
        }
        let mut inversions = Vec::new();
        for (name, path) in files {
            let word = name.rsplit('/').next().unwrap_or(name);
            if find_word(&text, word).is_some() {
                inversions.push((word.to_owned(), Arc::new(TextualInversion::read(path)?)));
            }
        }
        Ok(Prompt {
            text,
            literal: self.literal,
            clip_skip: self.clip_skip.unwrap_or(1) as usize,
            negative: false,
            inversions,
        })
    }
}

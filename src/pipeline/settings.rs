//! A request, checked and with its gaps filled from the model.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use super::{Request, in_range};
use crate::error::{Error, Result};
use crate::models::{Defaults, Task};
use crate::plan::Surface;
use crate::sampling::{Extra, NoiseModel, Prediction, Rng, Sampler, Schedule, Scheduler, first_step};
use crate::text::{Prompt, find_word, take_loras};
use crate::weights::{Inversion, Library};

/// The settings that a request ran with. The fields mean what [`Request`]'s methods of the same names do.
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
    /// The guidance scale.
    pub guidance: f32,
    /// The first picture's seed.
    pub seed: u64,
    /// The number of pictures.
    pub batch: u32,
    /// The strength, if there was a starting picture.
    pub strength: Option<f32>,
    /// The sampler.
    pub sampler: Sampler,
    /// The scheduler, unless the request gave its own levels.
    pub scheduler: Option<Scheduler>,
    /// The whole schedule's noise levels.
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
    /// Whether the picture tiles across, and down.
    pub circular: (bool, bool),
    /// The second pass's own settings, if there was one.
    pub hires: Option<Box<Settings>>,
    pub(super) extra: Extra,
    pub(super) noise: NoiseModel,
}

/// 31 bits, so that every other program accepts it.
pub(super) fn random_seed() -> u64 {
    RandomState::new().hash_one(()) >> 33
}

impl Settings {
    pub(super) fn resolve(request: &Request, model: &Defaults) -> Result<Self> {
        Self::checked(request, model).inspect(|settings| settings.warn_of_idle_settings(request))
    }

    pub(crate) fn checked(request: &Request, model: &Defaults) -> Result<Self> {
        request.validate()?;
        let refusals = [
            (
                matches!(model.task, Task::Materials | Task::Normals),
                "model",
                "estimates material maps, and makes no pictures",
            ),
            (
                model.task != Task::Editing && !request.references.is_empty(),
                "references",
                "takes no reference pictures; FLUX.2 Klein does",
            ),
            (
                !model.controlled && request.control_image.is_some(),
                "control_image",
                "has no ControlNet loaded to follow it",
            ),
            (!model.previews && request.previews, "previews", "has no TAESD loaded to make them"),
        ];
        if let Some((_, name, problem)) = refusals.into_iter().find(|refusal| refusal.0) {
            return Err(Error::setting(name, format!("{} {problem}", model.family)));
        }
        let settings = Self::fill(request, model)?;
        settings.check_combination()?;
        if request
            .target
            .as_ref()
            .is_some_and(|target| target.size != [settings.height, settings.width].map(|side| side as usize))
        {
            return Err(Error::setting(
                "texture",
                format!("it must have the picture's size, {}x{}", settings.width, settings.height),
            ));
        }
        Ok(settings)
    }

    /// The settings for a request that is known to be valid.
    pub(crate) fn fill(request: &Request, model: &Defaults) -> Result<Self> {
        let sides = |surface: &Surface| [surface.size[1], surface.size[0]].map(|side| side as u32);
        let image = request.image.as_ref().or(request.references.first()).map(|image| [image.width(), image.height()]);
        let image = request.surface.as_ref().map(sides).or(image);
        let own = request.target.as_ref().map(sides).or(image);
        let shift = request.flow_shift.map_or(model.noise.shift, f64::from);
        let side = |asked: Option<u32>, input: Option<u32>| {
            asked.or(input).unwrap_or(model.size).next_multiple_of(model.multiple)
        };
        let sampler = request.sampler.unwrap_or(model.sampler);
        let edm = (model.noise.prediction == Prediction::EdmV).then_some(Scheduler::Exponential);
        let scheduler = request.scheduler.or(edm).or(sampler.scheduler()).unwrap_or(model.scheduler);
        let mut settings = Self {
            prompt: request.prompt.clone(),
            negative_prompt: request.negative_prompt.clone(),
            literal: request.literal,
            width: side(request.width, own.map(|own| own[0])),
            height: side(request.height, own.map(|own| own[1])),
            steps: request
                .sigmas
                .as_ref()
                .map(|sigmas| sigmas.len() as u32 - 1)
                .or(request.steps)
                .unwrap_or(model.steps),
            guidance: request.guidance.unwrap_or(model.guidance),
            seed: request.seed.unwrap_or_else(random_seed),
            batch: request.batch.unwrap_or(1),
            strength: image
                .filter(|_| model.task == Task::Pictures || request.redraws)
                .map(|_| request.strength.unwrap_or(0.75)),
            sampler,
            scheduler: request.sigmas.is_none().then_some(scheduler),
            sigmas: Vec::new(),
            eta: sampler.default_eta().map_or(0.0, |eta| request.eta.unwrap_or(eta as f32)),
            extra_sample_args: request.extra_sample_args.clone(),
            rng: request.rng,
            sampler_rng: request.sampler_rng.unwrap_or(request.rng),
            clip_skip: model.clip_skip.map(|usual| request.clip_skip.unwrap_or(usual)),
            distilled_guidance: model.distilled_guidance.map(|usual| request.distilled_guidance.unwrap_or(usual)),
            flow_shift: model.noise.prediction.is_flow().then_some(shift as f32),
            control_strength: request.control_image.as_ref().map(|_| request.control_strength.unwrap_or(0.9)),
            loras: request.loras.iter().map(|(source, strength)| (source.name(), *strength)).collect(),
            noise: model.noise.clone().shifted_by(shift),
            prediction: model.noise.prediction,
            vae_tiled: false,
            circular: (request.wraps[1], request.wraps[0]),
            hires: None,
            extra: Extra::parse(&request.extra_sample_args)?,
        };
        let (steps, cells) = (settings.steps as usize, settings.latent_size(model).iter().product());
        let schedule = Schedule { model: &settings.noise, ays: model.ays, steps, cells, extra: &settings.extra };
        settings.sigmas = request.sigmas.clone().map_or_else(|| schedule.sigmas(scheduler), Ok)?;
        if sampler.needs_distinct_levels() {
            settings.sigmas.dedup();
        }
        Ok(settings)
    }

    fn check_combination(&self) -> Result<()> {
        if self.sigmas.len() < 2 {
            return Err(Error::setting("sigmas", "the levels are all equal"));
        }
        if self.prediction.is_flow() && self.sigmas[0] > 1.0 + 1e-6 {
            return Err(Error::setting("sigmas", "a flow model's levels are at most 1"));
        }
        if self.sampler == Sampler::Tcd {
            in_range("eta", self.eta, 0.0..=1.0)?;
        }
        Ok(())
    }

    /// Says which of the request's settings its others leave without effect.
    fn warn_of_idle_settings(&self, request: &Request) {
        let (sampler, scheduler) =
            (self.sampler.to_string(), self.scheduler.map(|s| s.to_string()).unwrap_or_default());
        let shifts = self.prediction.is_flow() && self.scheduler.is_some_and(Scheduler::follows_the_model);
        let warnings = [
            (
                self.guidance == 1.0 && !self.negative_prompt.is_empty(),
                "the negative prompt has no effect at guidance 1",
            ),
            (self.guidance == 0.0, "guidance 0 ignores the prompt; it is guidance 1 that turns guidance off"),
            (
                request.strength.is_some() && request.image.is_none() && request.surface.is_none(),
                "strength has no effect without a picture",
            ),
            (
                request.strength.and(request.image.as_ref()).is_some() && self.strength.is_none(),
                "strength is ignored: this model takes the picture as a reference",
            ),
            (request.clip_skip.is_some() && self.clip_skip.is_none(), "clip skip has no effect on this model"),
            (
                request.distilled_guidance.is_some() && self.distilled_guidance.is_none(),
                "distilled guidance has no effect on this model",
            ),
            (request.flow_shift.is_some() && !shifts, "the flow shift has no effect on this model and scheduler"),
            (
                request.control_strength.is_some() && self.control_strength.is_none(),
                "control strength has no effect without a control picture",
            ),
            (request.eta.is_some_and(|eta| eta != self.eta), "eta has no effect on this sampler"),
            (request.sigmas.is_some() && request.scheduler.is_some(), "the sigmas replace the scheduler"),
            (request.steps.is_some_and(|steps| steps != self.steps), "the sigmas replace the number of steps"),
            (self.prediction.is_flow() && !self.sampler.suits_flow(), "this sampler is not made for flow models"),
        ];
        warnings.iter().filter(|warning| warning.0).for_each(|warning| tracing::warn!("{}", warning.1));
        for key in self.extra.unread(&[&sampler, &scheduler]) {
            tracing::warn!("{key} has no effect with this sampler and scheduler");
        }
    }

    /// Height and width in latent cells.
    pub(super) fn latent_size(&self, model: &Defaults) -> [usize; 2] {
        [self.height, self.width].map(|side| side as usize / model.scale)
    }

    /// The levels that are run.
    pub(super) fn sigmas_run(&self) -> &[f64] {
        &self.sigmas[self.strength.map_or(0, |strength| first_step(self.sigmas.len() - 1, strength))..]
    }

    pub(super) fn steps_run(&self) -> usize {
        self.sigmas_run().len() - 1
    }

    /// The prompt, and the negative prompt if guidance needs it, each with the textual inversions that it names.
    pub(crate) fn prompts(&self, inversions: Option<&Library>) -> Result<Vec<Prompt>> {
        let (literal, clip_skip) = (self.literal, self.clip_skip.unwrap_or(1) as usize);
        let files = inversions.filter(|_| !literal).map(Library::entries).transpose()?.unwrap_or_default();
        let prompt = |(negative, text): (bool, &String)| {
            let text = if literal { text.clone() } else { take_loras(text)?.0 };
            let words = files.iter().map(|(name, path)| (name.rsplit('/').next().unwrap_or(name), path));
            let named = words.filter(|(word, _)| find_word(&text, word).is_some());
            let inversions = named
                .map(|(word, path)| Ok((word.to_owned(), Arc::new(Inversion::read(path)?))))
                .collect::<Result<_>>()?;
            Ok(Prompt { text, literal, clip_skip, negative, inversions })
        };
        let negative = (self.guidance != 1.0).then_some((true, &self.negative_prompt));
        std::iter::once((false, &self.prompt)).chain(negative).map(prompt).collect()
    }
}

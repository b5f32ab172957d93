//! A request, checked and with its gaps filled from the model.

use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;

use super::Request;
use crate::error::{Error, Result};
use crate::models::Defaults;
use crate::picture::MAX_SIDE;
use crate::sampling::{Extra, Prediction, Rng, Sampler, Schedule, Scheduler, first_step};
use crate::text::Prompt;

const MAX_STEPS: u32 = 1000;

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
    /// The CLIP layer used, counted from the end.
    pub clip_skip: u32,
    /// What the denoiser was taken to predict.
    pub prediction: Prediction,
    /// Whether the VAE ran in tiles, which changes the picture slightly.
    pub vae_tiled: bool,
    pub(super) extra: Extra,
}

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
        let image = self.image.as_ref();
        let counts = [
            ("width", self.width, MAX_SIDE),
            ("height", self.height, MAX_SIDE),
            ("image width", image.map(|image| image.width()), MAX_SIDE),
            ("image height", image.map(|image| image.height()), MAX_SIDE),
            ("steps", self.steps, MAX_STEPS),
            ("batch", self.batch, 1000),
            ("clip_skip", self.clip_skip, 100),
        ];
        for (name, count, most) in counts {
            count.map(|count| in_range(name, count, 1..=most)).transpose()?;
        }
        for (name, amount, most) in
            [("guidance", self.guidance, 100.0), ("strength", self.strength, 1.0), ("eta", self.eta, 10.0)]
        {
            amount.map(|amount| in_range(name, amount, 0.0..=most)).transpose()?;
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

impl Settings {
    pub(crate) fn resolve(request: &Request, model: &Defaults) -> Result<Self> {
        request.validate()?;
        let image = request.image.as_ref();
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
            width: side(request.width, image.map(|image| image.width())),
            height: side(request.height, image.map(|image| image.height())),
            steps: request
                .sigmas
                .as_ref()
                .map(|sigmas| sigmas.len() as u32 - 1)
                .or(request.steps)
                .unwrap_or(model.steps),
            guidance: request.guidance.unwrap_or(model.guidance),
            // 31 bits, so that every other program accepts it.
            seed: request.seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 33),
            batch: request.batch.unwrap_or(1),
            strength: image.map(|_| request.strength.unwrap_or(0.75)),
            sampler,
            scheduler: request.sigmas.is_none().then_some(scheduler),
            sigmas: Vec::new(),
            eta: sampler.default_eta().map_or(0.0, |eta| request.eta.unwrap_or(eta as f32)),
            extra_sample_args: request.extra_sample_args.clone(),
            rng: request.rng,
            sampler_rng: request.sampler_rng.unwrap_or(request.rng),
            clip_skip: request.clip_skip.unwrap_or(model.clip_skip),
            prediction: model.noise.prediction,
            vae_tiled: false,
            extra: Extra::parse(&request.extra_sample_args)?,
        };
        let (steps, cells) = (settings.steps as usize, settings.latent_size(model).iter().product());
        let schedule = Schedule { model: &model.noise, ays: model.ays, steps, cells, extra: &settings.extra };
        settings.sigmas = request.sigmas.clone().map_or_else(|| schedule.sigmas(scheduler), Ok)?;
        if sampler.needs_distinct_levels() {
            settings.sigmas.dedup();
        }
        settings.check_combination()?;
        settings.warn_of_idle_settings(request);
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
        let warnings = [
            (
                self.guidance == 1.0 && !self.negative_prompt.is_empty(),
                "the negative prompt has no effect at guidance 1",
            ),
            (self.guidance == 0.0, "guidance 0 ignores the prompt; it is guidance 1 that turns guidance off"),
            (request.strength.is_some() && self.strength.is_none(), "strength has no effect without a picture"),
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

    /// The prompt, and the negative prompt if guidance needs it.
    pub(super) fn prompts(&self) -> Vec<Prompt> {
        let (literal, clip_skip) = (self.literal, self.clip_skip as usize);
        let prompt = |negative, text: &String| Prompt { text: text.clone(), literal, clip_skip, negative };
        let negative = (self.guidance != 1.0).then(|| prompt(true, &self.negative_prompt));
        std::iter::once(prompt(false, &self.prompt)).chain(negative).collect()
    }
}

//! What a request gives back.

use std::path::Path;
use std::time::Duration;

use image::DynamicImage;

use crate::error::{Error, Result};
use crate::exec::OpTime;
use crate::picture;
use crate::pipeline::Settings;
use crate::placement::Fit;
use crate::progress::Stage;

/// Where a request ran, and the time and memory that it took.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The time of each stage, in order.
    pub stages: Vec<(Stage, Duration)>,
    /// The time of each operation, the slowest first.
    pub ops: Vec<OpTime>,
    /// The length of each slice, if it had a frame budget.
    pub slices: Vec<Duration>,
    /// The placement that it ended with, and that placement's promise.
    pub fit: Fit,
    /// The most bytes that the engine held on each card, by the card's name.
    pub card_peaks: Vec<(String, u64)>,
}

/// The pictures of one request, and how they were made.
#[derive(Clone, Debug)]
pub struct Output {
    pub(super) images: Vec<DynamicImage>,
    pub(super) settings: Settings,
    pub(super) model: String,
    pub(super) report: Report,
}

impl Output {
    /// The first picture: 8-bit RGB, or RGBA if the starting picture had alpha.
    pub fn image(&self) -> &DynamicImage {
        &self.images[0]
    }

    /// Every picture of the batch.
    pub fn images(&self) -> &[DynamicImage] {
        &self.images
    }

    /// Takes the pictures.
    pub fn into_images(self) -> Vec<DynamicImage> {
        self.images
    }

    /// The settings that were used, seed included.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Where it ran, and what that took.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Saves picture `index` as [`picture::save`] does, with its [`parameters`](Output::parameters).
    pub fn save(&self, index: usize, path: impl AsRef<Path>) -> Result<()> {
        let missing = || Error::setting("index", format!("the batch has only {} pictures", self.images.len()));
        picture::save(self.images.get(index).ok_or_else(missing)?, path, Some(&self.parameters(index)))
    }

    /// The settings of picture `index`, as the `parameters` text that AUTOMATIC1111 and its kin put in a PNG.
    pub fn parameters(&self, index: usize) -> String {
        let s = &self.settings;
        // Their readers split at commas and colons, except within a JSON string.
        let quoted = |text: &str| {
            if text.contains([',', ':', '"', '\n']) { serde_json::json!(text).to_string() } else { text.into() }
        };
        let sigmas = || s.sigmas.iter().map(f64::to_string).collect::<Vec<_>>().join(",");
        let loras =
            || s.loras.iter().map(|(name, strength)| format!("{name}:{strength}")).collect::<Vec<_>>().join(",");
        let fields = [
            ("Steps", Some(s.steps.to_string())),
            ("Sampler", Some(s.sampler.to_string())),
            ("Schedule type", s.scheduler.map(|scheduler| scheduler.to_string())),
            ("CFG scale", Some(s.guidance.to_string())),
            ("Seed", Some(s.seed.wrapping_add(index as u64).to_string())),
            ("Size", Some(format!("{}x{}", s.width, s.height))),
            ("Model", Some(self.model.clone())),
            ("Denoising strength", s.strength.map(|strength| strength.to_string())),
            ("Clip skip", s.clip_skip.map(|layer| layer.to_string())),
            ("Guidance", s.distilled_guidance.map(|guidance| guidance.to_string())),
            ("Flow shift", s.flow_shift.map(|shift| shift.to_string())),
            ("Control strength", s.control_strength.map(|strength| strength.to_string())),
            ("LoRAs", (!s.loras.is_empty()).then(loras)),
            ("Eta", Some(s.eta.to_string())),
            ("RNG", Some(s.rng.to_string())),
            ("Sampler RNG", (s.sampler_rng != s.rng).then(|| s.sampler_rng.to_string())),
            ("Custom Sigmas", s.scheduler.is_none().then(sigmas)),
            ("Extra sample args", Some(s.extra_sample_args.clone()).filter(|pairs| !pairs.is_empty())),
            ("Prediction", Some(s.prediction.to_string())),
            ("Literal prompt", s.literal.then(|| "true".into())),
            (
                "Tiling",
                [None, Some("x"), Some("y"), Some("True")][usize::from(s.circular.0) + 2 * usize::from(s.circular.1)]
                    .map(String::from),
            ),
            ("Hires resize", s.hires.as_ref().map(|pass| format!("{}x{}", pass.width, pass.height))),
            ("Hires steps", s.hires.as_ref().map(|pass| pass.steps.to_string())),
            ("Hires strength", s.hires.as_ref().and_then(|pass| Some(pass.strength?.to_string()))),
            ("VAE tiling", s.vae_tiled.then(|| "true".into())),
            ("Version", Some(concat!("rushlight ", env!("CARGO_PKG_VERSION")).into())),
        ];
        let fields: Vec<_> =
            fields.into_iter().filter_map(|(key, value)| Some(format!("{key}: {}", quoted(&value?)))).collect();
        let negative = if s.negative_prompt.is_empty() {
            String::new()
        } else {
            format!("\nNegative prompt: {}", s.negative_prompt)
        };
        format!("{}{negative}\n{}", s.prompt, fields.join(", "))
    }
}

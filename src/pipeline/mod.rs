//! The stages of a request: encode the text and any pictures, denoise, decode.

mod autoencode;
mod denoise;
mod estimate;
mod hires;
mod inputs;
mod limits;
mod materials;
mod pictures;
mod pixels;
mod prompts;
mod request;
mod settings;
mod survey;
#[cfg(test)]
mod tests;
mod texture;
mod tiling;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use self::estimate::Maps;
pub use self::hires::Hires;
pub(crate) use self::limits::in_range;
pub use self::materials::MaterialRequest;
pub(crate) use self::prompts::PromptCache;
pub use self::request::{Mode, Request};
pub use self::settings::Settings;
pub use self::texture::TextureRequest;
pub use self::tiling::Tiling;
use crate::error::Result;
use crate::models::{Coder, Condition, Defaults, Model};
use crate::plan::Device;
use crate::progress::{Monitor, Stage};
use crate::text::Prompt;
use crate::weights::Library;

/// A model on a device, for the length of one job.
pub(crate) struct Pipeline<'a> {
    pub model: &'a Model,
    /// The model's, with the engine's overrides.
    pub defaults: &'a Defaults,
    /// The autoencoder that makes the pictures.
    pub coder: &'a Coder,
    pub tiling: Option<&'a Tiling>,
    pub prompts: &'a PromptCache,
    pub inversions: Option<&'a Library>,
    pub device: &'a dyn Device,
    pub monitor: &'a Monitor,
    /// The time of each stage that has run.
    pub times: Vec<(Stage, Duration)>,
}

impl Pipeline<'_> {
    fn stage<T>(&mut self, stage: Stage, units: usize, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        self.monitor.check()?;
        self.monitor.begin(stage, units);
        let started = Instant::now();
        let result = work(self)?;
        tracing::debug!("{stage} took {:.2} s", started.elapsed().as_secs_f64());
        match self.times.iter_mut().find(|earlier| earlier.0 == stage) {
            Some(earlier) => earlier.1 += started.elapsed(),
            None => self.times.push((stage, started.elapsed())),
        }
        Ok(result)
    }

    fn encode_text(&mut self, prompts: &[Prompt]) -> Result<Vec<Arc<Condition>>> {
        self.stage(Stage::EncodingText, prompts.len(), |this| {
            let encode = |prompt| {
                this.prompts
                    .get_or(prompt, || (this.model.text)(this.device, prompt))
                    .inspect(|_| this.monitor.advance(1))
            };
            prompts.iter().map(encode).collect()
        })
    }
}

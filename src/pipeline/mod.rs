//! The stages of a request: encode the text and any picture, denoise, decode.

mod autoencode;
mod denoise;
mod pixels;
mod prompts;
mod request;
mod settings;
#[cfg(test)]
mod tests;
mod tiling;

use std::time::{Duration, Instant};

use image::DynamicImage;

use self::autoencode::Autoencoder;
pub(crate) use self::prompts::PromptCache;
pub use self::request::Request;
pub use self::settings::Settings;
pub(crate) use self::settings::in_range;
pub use self::tiling::Tiling;
use crate::error::Result;
use crate::models::{Condition, Defaults, Denoiser, Model};
use crate::ops::Array;
use crate::plan::Device;
use crate::progress::{Monitor, Stage};
use crate::sampling::Latent;

/// A model on a device, for the length of one job.
pub(crate) struct Pipeline<'a> {
    pub model: &'a dyn Model,
    pub defaults: &'a Defaults,
    pub tiling: Option<&'a Tiling>,
    pub prompts: &'a PromptCache,
    pub device: &'a dyn Device,
    pub monitor: &'a Monitor,
    /// The time of each stage that has run.
    pub times: Vec<(Stage, Duration)>,
}

impl<'a> Pipeline<'a> {
    pub fn generate(&mut self, request: &Request) -> Result<(Vec<DynamicImage>, Settings)> {
        let mut settings = Settings::resolve(request, self.defaults)?;
        let input = request.image.as_deref().map(|image| pixels::scale_nearest(image, settings.width, settings.height));
        if let Some(input) = input.as_ref().filter(|_| settings.strength == Some(0.0)) {
            return Ok((vec![input.clone(); settings.batch as usize], settings));
        }
        // Settled now, so that a request never runs out of memory after its last step.
        let size = settings.latent_size(self.defaults);
        let autoencoder = Autoencoder::fit(self, size, input.is_some())?;
        settings.vae_tiled = autoencoder.is_tiled();

        let prompts = settings.prompts();
        let conditions = self.stage(Stage::EncodingText, prompts.len(), |this| {
            let encode = |prompt| {
                let condition = this.prompts.get_or(prompt, || this.model.encode_prompt(this.device, prompt));
                condition.inspect(|_| this.monitor.advance(1))
            };
            prompts.iter().map(encode).collect::<Result<Vec<_>>>()
        })?;
        let start = match &input {
            Some(input) => self.stage(Stage::EncodingImage, autoencoder.encoder_tiles(), |_| {
                let moments = autoencoder.encode(&pixels::to_array(input)?)?.to_planes().swap_remove(0);
                Ok(denoise::sample_posterior(&moments, &settings))
            })?,
            None => vec![0.0; size[0] * size[1] * self.defaults.channels],
        };
        let start: Latent = start.into_iter().map(|value| value * f64::from(self.defaults.latent_scale)).collect();
        let latents = self.stage(Stage::Sampling, settings.steps_run() * settings.batch as usize, |this| {
            let mut denoisers = this.denoisers(&conditions.iter().map(|c| &**c).collect::<Vec<_>>(), size)?;
            let network = &mut |latent: &[f32], timestep| {
                let (latent, mut predictions) = (Array::from_planes(latent, size[0], size[1]), Vec::new());
                for denoiser in &mut denoisers {
                    predictions.extend(denoiser(&latent, timestep)?.finite("denoiser")?.to_planes());
                }
                Ok(predictions)
            };
            denoise::batch(&settings, &this.defaults.noise, &start, network, &|| this.monitor.advance(1))
        })?;
        let images = self.stage(Stage::Decoding, autoencoder.decoder_tiles() * latents.len(), |this| {
            let mut decode = autoencoder.decoder()?;
            let picture = |latent: &Vec<f32>| {
                let latent = Array::from_planes(latent, size[0], size[1]).map(|z| z / this.defaults.latent_scale);
                Ok(pixels::to_image(&decode(&latent)?, input.as_ref()))
            };
            latents.iter().map(picture).collect()
        })?;
        Ok((images, settings))
    }

    fn stage<T>(&mut self, stage: Stage, units: usize, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        self.monitor.check()?;
        self.monitor.begin(stage, units);
        let started = Instant::now();
        let result = work(self)?;
        tracing::debug!("{stage} took {:.2} s", started.elapsed().as_secs_f64());
        self.times.push((stage, started.elapsed()));
        Ok(result)
    }

    /// Prompts of one length go through the denoiser as a batch, which reads its weights once.
    fn denoisers(&self, conditions: &[&Condition], size: [usize; 2]) -> Result<Vec<Denoiser<'a>>> {
        let batches = conditions.chunk_by(|a, b| a.context.dims == b.context.dims);
        batches.map(|batch| self.model.denoiser(self.device, batch, size)).collect()
    }
}

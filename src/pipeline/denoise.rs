//! Sampling a batch: seeds, CFG, inpainting, and the scaling around the network.

use super::settings::Settings;
use crate::error::Result;
use crate::sampling::{
    Denoised, Latent, NoiseGenerator, SamplingLoop, linear_combination, to_f32, to_f64,
};

/// Takes a scaled latent and a timestep. Gives the prompt's prediction, then the negative prompt's
/// if CFG needs it, and then that without the image to edit. All are channels-first.
pub(super) type Network<'a> = &'a mut dyn FnMut(&[f32], f64) -> Result<Vec<Vec<f32>>>;

/// Draws a latent from the encoder's means and log-variances. The noise equals the first image's
/// initial noise.
pub(super) fn sample_posterior(moments: &[f32], settings: &Settings) -> Vec<f32> {
    let (means, log_variances) = moments.split_at(moments.len() / 2);
    let noise = NoiseGenerator::new(settings.rng, settings.seed).draw(means.len());
    let mut latent = Vec::with_capacity(means.len());
    for ((&mean, &log_variance), noise) in means.iter().zip(log_variances).zip(noise) {
        let std = (0.5 * f64::from(log_variance).clamp(-30.0, 20.0)).exp();
        latent.push((f64::from(mean) + std * noise) as f32);
    }
    latent
}

pub(super) fn posterior_mean(moments: &[f32]) -> Vec<f32> {
    moments[..moments.len() / 2].to_vec()
}

/// Classifier-free guidance (Ho and Salimans 2022), given the denoised latent for each prompt.
fn cfg(cond: Latent, uncond: Option<Latent>, scale: f64) -> Denoised {
    let denoised = match &uncond {
        Some(uncond) => linear_combination(&[(scale, &cond), (1.0 - scale, uncond)]),
        None => cond,
    };
    Denoised {
        denoised,
        uncond_denoised: uncond,
    }
}

pub(super) struct BatchSampler<'a> {
    pub settings: &'a Settings,
    /// The encoded starting image, or zeros.
    pub init_latent: Latent,
    /// For each latent pixel, 1 if it is inpainted and 0 if it keeps the starting image.
    pub mask: Option<Vec<f64>>,
    pub network: Network<'a>,
    /// Sees each estimate of the clean latent.
    pub on_denoised: &'a mut dyn FnMut(&[f64]) -> Result<()>,
    pub on_step: &'a dyn Fn(),
}

impl BatchSampler<'_> {
    /// The finished latent of image `index`.
    pub fn sample(&mut self, index: u64) -> Result<Vec<f32>> {
        let settings = self.settings;
        let model = &settings.noise_model;
        let sigmas = settings.sigmas_run();
        let seed = settings.seed.wrapping_add(index);
        let mut noise = NoiseGenerator::new(settings.rng, seed);
        let x = model.add_noise(
            &self.init_latent,
            &noise.draw(self.init_latent.len()),
            sigmas[0],
        );
        if settings.sampler_rng != settings.rng {
            noise = NoiseGenerator::new(settings.sampler_rng, seed);
        }
        let mut sampling_loop = SamplingLoop {
            on_step: self.on_step,
            denoise: &mut |x, sigma| self.denoise(x, sigma),
            sigmas,
            noise: &mut noise,
            eta: f64::from(settings.eta),
            flow: model.prediction.is_flow(),
            extra: &settings.extra,
        };
        let x = settings.sampler.run(&mut sampling_loop, x)?;
        Ok(to_f32(&x, model.alpha(sigmas[sigmas.len() - 1]).recip()))
    }

    fn denoise(&mut self, x: &[f64], sigma: f64) -> Result<Denoised> {
        let model = &self.settings.noise_model;
        let scalings = model.scalings(sigma);
        let predictions = (self.network)(&to_f32(x, scalings.c_in), model.timestep(sigma))?;
        let denoised = |prediction: &Vec<f32>| {
            linear_combination(&[(scalings.c_skip, x), (scalings.c_out, &to_f64(prediction))])
        };
        let cond = denoised(&predictions[0]);
        let uncond = predictions.get(1).map(denoised);
        let mut output = cfg(cond, uncond, f64::from(self.settings.guidance));
        if let (Some(scale), Some(with_image), Some(without_image)) = (
            self.settings.image_guidance,
            &output.uncond_denoised,
            predictions.get(2).map(denoised),
        ) {
            let weight = f64::from(scale) - 1.0;
            output.denoised = linear_combination(&[
                (1.0, &output.denoised),
                (weight, with_image),
                (-weight, &without_image),
            ]);
        }
        if let Some(mask) = &self.mask {
            let pairs = output.denoised.iter_mut().zip(&self.init_latent);
            for ((value, init), mask) in pairs.zip(mask.iter().cycle()) {
                *value = init + mask * (*value - init);
            }
        }
        (self.on_denoised)(&output.denoised)?;
        Ok(output)
    }
}

//! Sampling a batch: seeds, CFG, inpainting, and the scaling around the network.

use super::settings::Settings;
use super::variation::slerp;
use super::video_settings::StepSettings;
use crate::error::Result;
use crate::ops::{Array, Size};
use crate::sampling::{
    Denoised, Latent, NoiseGenerator, SamplingLoop, linear_combination, to_f32, to_f64,
};

/// Takes a scaled latent and a timestep. Gives the prompt's prediction, then the negative prompt's
/// if CFG needs it, and then that without the image to edit. All are channels-first.
pub(super) type Network<'a> = &'a mut dyn FnMut(&[f32], f64) -> Result<Vec<Vec<f32>>>;

/// Draws a latent from the encoder's means and log-variances. By default the noise equals the
/// first image's initial noise.
pub(super) fn sample_posterior(moments: &[f32], settings: &Settings) -> Vec<f32> {
    let (means, log_variances) = moments.split_at(moments.len() / 2);
    let noise = NoiseGenerator::new(settings.rng, settings.vae_seed).draw(means.len());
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

/// Qwen-Image's CFG: each 2×2 patch of the result keeps the norm of the prompt's prediction. CFG is
/// linear, so this scales both `predictions`, `[branches, height, width, channels]`.
pub(super) fn rescale_cfg(predictions: &mut Array, scale: f32) {
    let &[2, height, width, channels] = &predictions.dims[..] else {
        return;
    };
    let (cond, uncond) = predictions.data.split_at_mut(height * width * channels);
    for patch in 0..height / 2 * (width / 2) {
        let corner = patch / (width / 2) * 2 * width + patch % (width / 2) * 2;
        let row = |pixel: usize| pixel * channels..(pixel + 2) * channels;
        let indices = row(corner).chain(row(corner + width));
        let norm = |value: &dyn Fn(usize) -> f32| {
            indices
                .clone()
                .map(|i| value(i).powi(2))
                .sum::<f32>()
                .sqrt()
        };
        let guided_norm = norm(&|i| uncond[i] + scale * (cond[i] - uncond[i]));
        let factor = norm(&|i| cond[i]) / guided_norm.max(f32::EPSILON);
        for i in indices {
            cond[i] *= factor;
            uncond[i] *= factor;
        }
    }
}

/// One item of a batch on its way through the sigmas.
pub(super) struct Trajectory {
    x: Latent,
    noise: NoiseGenerator,
}

impl Trajectory {
    /// That of item `index`, at the first sigma. The latent has this `size`.
    pub fn start(settings: &Settings, init_latent: &[f64], size: Size, index: usize) -> Self {
        let (seed, variation_seed) = settings.seeds_of(index);
        let mut noise = NoiseGenerator::new(settings.rng, seed);
        let mut first_noise = noise.draw(init_latent.len());
        if let Some(seed) = variation_seed {
            let other = NoiseGenerator::new(settings.rng, seed).draw(init_latent.len());
            slerp(
                &mut first_noise,
                &other,
                size,
                settings.variation_strength.into(),
            );
        }
        let first_sigma = settings.sigmas_run()[0];
        let x = settings
            .noise_model
            .add_noise(init_latent, &first_noise, first_sigma);
        if settings.sampler_rng != settings.rng {
            noise = NoiseGenerator::new(settings.sampler_rng, seed);
        }
        Self { x, noise }
    }

    /// The latent, once it is at the last sigma.
    pub fn finish(self, settings: &Settings) -> Vec<f32> {
        let last_sigma = settings.sigmas[settings.sigmas.len() - 1];
        to_f32(&self.x, settings.noise_model.alpha(last_sigma).recip())
    }
}

pub(super) struct BatchSampler<'a> {
    pub settings: &'a Settings,
    pub part: StepSettings,
    /// The encoded starting image, or zeros.
    pub init_latent: &'a [f64],
    /// For each latent pixel, 1 if it is sampled and 0 if it keeps the starting image.
    pub mask: Option<&'a [f64]>,
    pub network: Network<'a>,
    /// Sees each estimate of the clean latent.
    pub on_denoised: &'a mut dyn FnMut(&[f64]) -> Result<()>,
    pub on_step: &'a dyn Fn(),
}

impl BatchSampler<'_> {
    /// Takes `trajectory` from the first of `sigmas` to the last.
    pub fn advance(&mut self, trajectory: &mut Trajectory, sigmas: &[f64]) -> Result<()> {
        let settings = self.settings;
        let part = self.part;
        let mut sampling_loop = SamplingLoop {
            on_step: self.on_step,
            denoise: &mut |x, sigma| self.denoise(x, sigma),
            sigmas,
            noise: &mut trajectory.noise,
            eta: f64::from(part.eta),
            flow: settings.noise_model.prediction.is_flow(),
            extra: &settings.extra,
        };
        trajectory.x = part
            .sampler
            .run(&mut sampling_loop, std::mem::take(&mut trajectory.x))?;
        Ok(())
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
        let mut output = cfg(cond, uncond, f64::from(self.part.guidance));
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
        if let Some(mask) = self.mask {
            let pairs = output.denoised.iter_mut().zip(self.init_latent);
            for ((value, init), mask) in pairs.zip(mask.iter().cycle()) {
                *value = init + mask * (*value - init);
            }
        }
        (self.on_denoised)(&output.denoised)?;
        Ok(output)
    }
}

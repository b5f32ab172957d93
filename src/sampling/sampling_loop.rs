//! The loop that all samplers share.

use super::extra_args::ExtraSampleArgs;
use super::latent::{Latent, linear_combination};
use super::random::NoiseGenerator;
use super::step::{AncestralStep, Step};
use crate::error::Result;

/// A denoiser's estimate of the clean latent.
pub(crate) struct Denoised {
    /// The estimate after CFG.
    pub denoised: Latent,
    /// The unconditional estimate, if CFG computed one.
    pub uncond_denoised: Option<Latent>,
}

/// One run of a sampler over a list of sigmas.
pub(crate) struct SamplingLoop<'a> {
    /// Takes a noisy latent and its sigma. It cancels the run by returning an error.
    pub denoise: &'a mut dyn FnMut(&[f64], f64) -> Result<Denoised>,
    /// Called after each step.
    pub on_step: &'a dyn Fn(),
    /// At least two.
    pub sigmas: &'a [f64],
    pub noise: &'a mut NoiseGenerator,
    pub eta: f64,
    /// Whether the model is a rectified flow. Otherwise it is variance exploding.
    pub flow: bool,
    pub extra: &'a ExtraSampleArgs,
}

impl SamplingLoop<'_> {
    /// Calls the denoiser at each sigma but the last, then `update` to compute the next latent.
    pub(super) fn run(
        &mut self,
        mut x: Latent,
        mut update: impl FnMut(&mut Self, Step) -> Result<Latent>,
    ) -> Result<Latent> {
        for index in 0..self.sigmas.len() - 1 {
            let sigma = self.sigmas[index];
            let output = (self.denoise)(&x, sigma)?;
            let step = Step {
                index,
                sigma,
                sigma_next: self.sigmas[index + 1],
                x,
                denoised: output.denoised,
                uncond_denoised: output.uncond_denoised,
            };
            x = update(self, step)?;
            (self.on_step)();
        }
        Ok(x)
    }

    /// A further call of the denoiser within a step.
    pub(super) fn denoised(&mut self, x: &[f64], sigma: f64) -> Result<Latent> {
        Ok((self.denoise)(x, sigma)?.denoised)
    }

    pub(super) fn ancestral_step(&self, step: &Step) -> AncestralStep {
        if self.flow {
            step.ancestral_flow(self.eta)
        } else {
            step.ancestral_ve(self.eta)
        }
    }

    /// Adds fresh noise with the standard deviation `sigma`. Always advances the generator.
    pub(super) fn add_noise(&mut self, x: &[f64], sigma: f64) -> Latent {
        linear_combination(&[(1.0, x), (sigma, &self.noise.draw(x.len()))])
    }

    /// The second half of an ancestral step. Advances the generator only if there is noise to add.
    pub(super) fn add_ancestral_noise(&mut self, x: Latent, ancestral: AncestralStep) -> Latent {
        if ancestral.sigma_up == 0.0 {
            return x;
        }
        let x = linear_combination(&[(ancestral.alpha_ratio, &x)]);
        self.add_noise(&x, ancestral.sigma_up)
    }
}

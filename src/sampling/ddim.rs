//! Deterministic DDIM (Song et al. 2020) on trailing timesteps, as in diffusers' `DDIMScheduler`.
//!
//! It works with ᾱ and not with σ, because a model with zero terminal SNR has an infinite first σ.

use super::latent::{Latent, linear_combination};
use super::noise_model::{Prediction, TRAIN_TIMESTEPS, rescale_to_zero_snr};
use crate::error::Result;

#[derive(Clone, Debug)]
pub(crate) struct Ddim {
    alphas_cumprod: Vec<f64>,
    /// The ᾱ that the last step ends at.
    final_alpha_cumprod: f64,
}

/// The options of diffusers' `DDIMScheduler` that Marigold's models set.
#[derive(Clone, Copy)]
pub(crate) struct DdimOptions {
    pub rescale_zero_snr: bool,
    /// Makes the last step end at ᾱ = 1, and not at the ᾱ of timestep 0.
    pub set_alpha_to_one: bool,
}

impl Ddim {
    pub fn new(alphas_cumprod: &[f64], options: DdimOptions) -> Self {
        let alphas_cumprod = if options.rescale_zero_snr {
            rescale_to_zero_snr(alphas_cumprod)
        } else {
            alphas_cumprod.to_vec()
        };
        let final_alpha_cumprod = if options.set_alpha_to_one {
            1.0
        } else {
            alphas_cumprod[0]
        };
        Self {
            alphas_cumprod,
            final_alpha_cumprod,
        }
    }

    /// Takes unit noise to a clean latent. `network` receives the latent and its timestep.
    pub fn run(
        &self,
        mut x: Latent,
        steps: usize,
        prediction: Prediction,
        mut network: impl FnMut(&[f64], f64) -> Result<Latent>,
    ) -> Result<Latent> {
        for step in 0..steps {
            let remaining = 1.0 - step as f64 / steps as f64;
            let timestep = (TRAIN_TIMESTEPS as f64 * remaining).round_ties_even() as usize - 1;
            let alpha_cumprod_next = match timestep.checked_sub(TRAIN_TIMESTEPS / steps) {
                Some(timestep_next) => self.alphas_cumprod[timestep_next],
                None => self.final_alpha_cumprod,
            };
            let signal_scale = self.alphas_cumprod[timestep].sqrt();
            let noise_scale = (1.0 - self.alphas_cumprod[timestep]).sqrt();
            let output = network(&x, timestep as f64)?;
            let denoised;
            let eps;
            if prediction == Prediction::Eps {
                denoised = linear_combination(&[
                    (1.0 / signal_scale, &x),
                    (-noise_scale / signal_scale, &output),
                ]);
                eps = output;
            } else {
                denoised = linear_combination(&[(signal_scale, &x), (-noise_scale, &output)]);
                eps = linear_combination(&[(noise_scale, &x), (signal_scale, &output)]);
            }
            x = linear_combination(&[
                (alpha_cumprod_next.sqrt(), &denoised),
                ((1.0 - alpha_cumprod_next).sqrt(), &eps),
            ]);
        }
        Ok(x)
    }
}

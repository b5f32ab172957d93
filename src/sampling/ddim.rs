//! Deterministic DDIM (Song et al. 2020) on trailing timesteps, as diffusers steps it.
//!
//! It works with ᾱ and not with σ, because a model trained down to zero signal has an infinite first σ.

use super::{Latent, Prediction, TRAINED_STEPS, mix};
use crate::error::Result;

#[derive(Clone, Debug)]
pub(crate) struct Ddim {
    alphas: Vec<f64>,
    /// The ᾱ that the last step goes to.
    last: f64,
}

impl Ddim {
    /// `zero_signal` stretches √ᾱ so that it ends at zero (Lin et al. 2024).
    pub fn new(alphas: &[f64], zero_signal: bool, ends_clean: bool) -> Self {
        let (first, last) = (alphas[0].sqrt(), if zero_signal { alphas[alphas.len() - 1].sqrt() } else { 0.0 });
        let alphas: Vec<_> =
            alphas.iter().map(|alpha| ((alpha.sqrt() - last) * first / (first - last)).powi(2)).collect();
        Self { last: if ends_clean { 1.0 } else { alphas[0] }, alphas }
    }

    /// Takes unit noise to a clean latent. `network` gets the latent and its timestep.
    pub fn run(
        &self,
        mut x: Latent,
        steps: usize,
        prediction: Prediction,
        mut network: impl FnMut(&[f64], f64) -> Result<Latent>,
    ) -> Result<Latent> {
        for step in 0..steps {
            let t = (TRAINED_STEPS as f64 * (1.0 - step as f64 / steps as f64)).round_ties_even() as usize - 1;
            let next = t.checked_sub(TRAINED_STEPS / steps).map_or(self.last, |t| self.alphas[t]);
            let (signal, spread, output) =
                (self.alphas[t].sqrt(), (1.0 - self.alphas[t]).sqrt(), network(&x, t as f64)?);
            let (clean, noise) = match prediction {
                Prediction::Eps => (mix(&[(1.0 / signal, &x), (-spread / signal, &output)]), output),
                _ => (mix(&[(signal, &x), (-spread, &output)]), mix(&[(spread, &x), (signal, &output)])),
            };
            x = mix(&[(next.sqrt(), &clean), ((1.0 - next).sqrt(), &noise)]);
        }
        Ok(x)
    }
}

//! How a network's output relates to the clean latent, and its timesteps to noise levels.

use super::{Latent, lerp, mix};

/// The number of noise levels that networks are trained on.
pub(crate) const TRAINED_STEPS: usize = 1000;
pub(super) const LAST: f64 = TRAINED_STEPS as f64 - 1.0;

/// What a denoiser was trained to predict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Prediction {
    /// The noise (Ho et al. 2020).
    Eps,
    /// The velocity (Salimans and Ho 2022).
    V,
    /// The velocity, on the continuous noise levels of Karras et al. 2022, as in CosXL.
    EdmV,
    /// A rectified flow with SD3's shift.
    #[strum(to_string = "sd3_flow", serialize = "flow")]
    Flow,
    /// A rectified flow with FLUX's shift.
    FluxFlow,
}

impl Prediction {
    /// Whether the latent fades as noise is added, so that σ ends at 1. Otherwise its variance explodes.
    pub(crate) fn is_flow(self) -> bool {
        matches!(self, Self::Flow | Self::FluxFlow)
    }
}

/// ᾱ for Stable Diffusion's betas, whose square roots are evenly spaced.
pub(crate) fn alphas_cumprod(first_beta: f64, last_beta: f64) -> Vec<f64> {
    let mut product = 1.0;
    let next = |t| {
        product *= 1.0 - lerp(first_beta.sqrt(), last_beta.sqrt(), t as f64 / LAST).powi(2);
        product
    };
    (0..TRAINED_STEPS).map(next).collect()
}

#[derive(Clone, Debug)]
pub(crate) struct NoiseModel {
    pub prediction: Prediction,
    /// How far a flow's levels are pushed towards noise.
    pub shift: f64,
    /// ln σ at each trained step, for `Eps` and `V`.
    log_sigmas: Vec<f64>,
}

/// FLUX's time shift, M(μ, u).
pub(super) fn shifted(mu: f64, u: f64) -> f64 {
    mu.exp() / (mu.exp() + 1.0 / u - 1.0)
}

impl NoiseModel {
    pub fn new(prediction: Prediction) -> Self {
        let shift = if prediction == Prediction::Flow { 3.0 } else { 1.0 };
        Self { prediction, shift, log_sigmas: Vec::new() }.with_alphas(&alphas_cumprod(0.00085, 0.012))
    }

    /// Takes [`TRAINED_STEPS`] values of ᾱ in (0, 1].
    pub fn with_alphas(self, alphas: &[f64]) -> Self {
        let log_sigma = |alpha: &f64| 0.5 * ((1.0 - alpha) / alpha).max(1e-20).ln();
        Self { log_sigmas: alphas.iter().map(log_sigma).collect(), ..self }
    }

    pub fn shifted_by(self, shift: f64) -> Self {
        Self { shift, ..self }
    }

    /// The noise level at `t` in [0, 999].
    pub fn sigma(&self, t: f64) -> f64 {
        let u = (t + 1.0) / TRAINED_STEPS as f64;
        match self.prediction {
            Prediction::Eps | Prediction::V => {
                let t = t.clamp(0.0, LAST);
                lerp(self.log_sigmas[t.floor() as usize], self.log_sigmas[t.ceil() as usize], t.fract()).exp()
            }
            Prediction::EdmV => (t / 250.0).exp(),
            Prediction::Flow => shifted(self.shift.ln(), u),
            Prediction::FluxFlow => shifted(self.shift, u),
        }
    }

    /// The lowest and the highest noise level.
    pub fn range(&self) -> (f64, f64) {
        if self.prediction == Prediction::EdmV { (0.002, 120.0) } else { (self.sigma(0.0), self.sigma(LAST)) }
    }

    /// What the network is told about the noise level.
    pub fn timestep(&self, sigma: f64) -> f64 {
        match self.prediction {
            Prediction::Eps | Prediction::V => {
                let above = self.log_sigmas.partition_point(|&level| level <= sigma.ln()).clamp(1, TRAINED_STEPS - 1);
                let (low, high) = (self.log_sigmas[above - 1], self.log_sigmas[above]);
                (above - 1) as f64 + ((sigma.ln() - low) / (high - low).max(1e-30)).clamp(0.0, 1.0)
            }
            Prediction::EdmV => 0.25 * sigma.ln(),
            Prediction::Flow => 1000.0 * sigma,
            Prediction::FluxFlow => sigma,
        }
    }

    /// `[skip, out, in]`, such that the clean latent is `skip·x + out·network(in·x)`.
    pub fn scalings(&self, sigma: f64) -> [f64; 3] {
        let shrink = sigma.hypot(1.0).recip();
        match self.prediction {
            Prediction::Eps => [1.0, -sigma, shrink],
            Prediction::V | Prediction::EdmV => [shrink * shrink, -sigma * shrink, shrink],
            Prediction::Flow | Prediction::FluxFlow => [1.0, -sigma, 1.0],
        }
    }

    /// How much of the clean latent is left at a noise level.
    pub fn signal(&self, sigma: f64) -> f64 {
        if self.prediction.is_flow() { 1.0 - sigma } else { 1.0 }
    }

    pub fn add_noise(&self, latent: &[f64], noise: &[f64], sigma: f64) -> Latent {
        mix(&[(self.signal(sigma), latent), (sigma, noise)])
    }
}

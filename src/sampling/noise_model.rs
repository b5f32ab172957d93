//! How a network's output relates to the clean latent, and its timesteps to sigmas.

use candle_core::Tensor;

use super::latent::{Latent, lerp, linear_combination};
use super::tensor::{check_dtype, compute_dtype};
use crate::error::{Error, Result};

/// The number of training timesteps.
pub(crate) const TRAIN_TIMESTEPS: usize = 1000;
pub(super) const MAX_TIMESTEP: f64 = TRAIN_TIMESTEPS as f64 - 1.0;

/// What a network was trained to predict.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Prediction {
    /// The noise (Ho et al. 2020).
    Eps,
    /// The velocity (Salimans and Ho 2022).
    V,
    /// The velocity, on the continuous sigmas of Karras et al. 2022, as in CosXL. Use it with a
    /// scheduler that needs only the range of sigmas, such as `Exponential` or `Karras`.
    EdmV,
    /// The preconditioned output of Karras et al. 2022, as in Playground v2.5.
    Edm,
    /// A rectified flow with SD3's shift.
    #[strum(to_string = "sd3_flow", serialize = "flow")]
    Flow,
    /// A rectified flow with FLUX's shift.
    FluxFlow,
}

impl Prediction {
    /// Whether the model is a rectified flow, where x = (1 − σ)·latent + σ·noise and σ is at most
    /// 1. Otherwise it is variance exploding: x = latent + σ·noise.
    pub(crate) fn is_flow(self) -> bool {
        matches!(self, Self::Flow | Self::FluxFlow)
    }
}

/// ᾱ for the "scaled linear" beta schedule, whose square roots are evenly spaced.
pub(super) fn alphas_cumprod(beta_start: f64, beta_end: f64) -> Vec<f64> {
    let mut alphas_cumprod = Vec::with_capacity(TRAIN_TIMESTEPS);
    let mut cumprod = 1.0;
    for timestep in 0..TRAIN_TIMESTEPS {
        let progress = timestep as f64 / MAX_TIMESTEP;
        let beta = lerp(beta_start.sqrt(), beta_end.sqrt(), progress).powi(2);
        cumprod *= 1.0 - beta;
        alphas_cumprod.push(cumprod);
    }
    alphas_cumprod
}

/// Rescales √ᾱ so that it ends at zero (Lin et al. 2024).
pub(crate) fn rescale_to_zero_snr(alphas_cumprod: &[f64]) -> Vec<f64> {
    let first = alphas_cumprod[0].sqrt();
    let last = alphas_cumprod[alphas_cumprod.len() - 1].sqrt();
    let rescale = |alpha: &f64| ((alpha.sqrt() - last) * first / (first - last)).powi(2);
    alphas_cumprod.iter().map(rescale).collect()
}

/// FLUX's time shift of `t` in (0, 1].
pub(super) fn time_shift(mu: f64, t: f64) -> f64 {
    mu.exp() / (mu.exp() + 1.0 / t - 1.0)
}

fn to_log_sigmas(alphas_cumprod: &[f64]) -> Vec<f64> {
    alphas_cumprod
        .iter()
        .map(|alpha| 0.5 * ((1.0 - alpha) / alpha).max(1e-20).ln())
        .collect()
}

/// `name` is the argument that `sigma` came from.
pub(super) fn check_sigma(name: &'static str, sigma: f64, flow: bool) -> Result<()> {
    if !sigma.is_finite() || sigma < 0.0 {
        let problem = format!("a sigma must be finite and not negative, but one is {sigma}");
        return Err(Error::setting(name, problem));
    }
    // A scheduler's rounding errors can put a flow's first sigma just above 1.
    if flow && sigma > 1.0 + 1e-6 {
        let problem = format!("a flow model's sigmas are at most 1, but one is {sigma}");
        return Err(Error::setting(name, problem));
    }
    Ok(())
}

/// How a network was trained: what it predicts, and which sigma each timestep stands for.
#[derive(Clone, Debug)]
pub struct NoiseModel {
    pub(crate) prediction: Prediction,
    /// How far a flow's sigmas are shifted towards noise.
    pub(crate) shift: f64,
    /// μ at 256 and at 4,096 tokens, for [`Scheduler::Flux1`](super::Scheduler::Flux1).
    pub(crate) dynamic_shifts: (f64, f64),
    /// The sigma that its last step is stretched to.
    pub(crate) terminal_sigma: Option<f64>,
    /// The range of sigmas, and the deviation of clean latents, where a model's files state them.
    pub(crate) stated_sigma_min: Option<f64>,
    pub(crate) stated_sigma_max: Option<f64>,
    pub(crate) stated_sigma_data: Option<f64>,
    /// ln σ at each training timestep, for `Eps` and `V`.
    log_sigmas: Vec<f64>,
}

impl NoiseModel {
    /// A model with Stable Diffusion's beta schedule (scaled linear, from 0.00085 to 0.012) and a
    /// flow shift of 3 for [`Prediction::Flow`] or 1 for [`Prediction::FluxFlow`].
    pub fn new(prediction: Prediction) -> Self {
        let shift = if prediction == Prediction::Flow {
            3.0
        } else {
            1.0
        };
        Self {
            prediction,
            shift,
            dynamic_shifts: (0.5, 1.15),
            terminal_sigma: None,
            stated_sigma_min: None,
            stated_sigma_max: None,
            stated_sigma_data: None,
            log_sigmas: to_log_sigmas(&alphas_cumprod(0.00085, 0.012)),
        }
    }

    /// Replaces the beta schedule of an `Eps` or `V` model with ᾱ at each of its 1,000 training
    /// timesteps. The values must be in (0, 1] and must not rise.
    pub fn with_alphas_cumprod(self, alphas_cumprod: &[f64]) -> Result<Self> {
        let problem = if !matches!(self.prediction, Prediction::Eps | Prediction::V) {
            format!("{} has no beta schedule", self.prediction)
        } else if alphas_cumprod.len() != TRAIN_TIMESTEPS {
            let len = alphas_cumprod.len();
            format!("it must have {TRAIN_TIMESTEPS} values, not {len}")
        } else if !alphas_cumprod.iter().all(|&a| a > 0.0 && a <= 1.0) {
            "each value must be above 0 and at most 1".into()
        } else if !alphas_cumprod.is_sorted_by(|a, b| a >= b) {
            "the values must not rise".into()
        } else {
            return Ok(self.with_alphas_cumprod_unchecked(alphas_cumprod));
        };
        Err(Error::setting("alphas_cumprod", problem))
    }

    /// Sets a flow model's shift, from 0.01 to 100. A larger one spends more steps at high noise.
    /// For [`Prediction::FluxFlow`] it is μ, the logarithm of [`Prediction::Flow`]'s shift.
    pub fn with_flow_shift(self, shift: f64) -> Result<Self> {
        let problem = if !self.prediction.is_flow() {
            format!("{} is not a flow model", self.prediction)
        } else if !(0.01..=100.0).contains(&shift) {
            format!("it must be from 0.01 to 100, not {shift}")
        } else {
            return Ok(self.with_flow_shift_unchecked(shift));
        };
        Err(Error::setting("flow_shift", problem))
    }

    /// Takes [`TRAIN_TIMESTEPS`] values of ᾱ in (0, 1], unchecked.
    pub(crate) fn with_alphas_cumprod_unchecked(self, alphas_cumprod: &[f64]) -> Self {
        Self {
            log_sigmas: to_log_sigmas(alphas_cumprod),
            ..self
        }
    }

    /// Sets the flow shift, unchecked.
    pub(crate) fn with_flow_shift_unchecked(self, shift: f64) -> Self {
        Self { shift, ..self }
    }

    /// The sigma at position `t` of the training schedule, from 0 to 999.
    pub fn sigma(&self, t: f64) -> f64 {
        let flow_time = (t + 1.0) / TRAIN_TIMESTEPS as f64;
        match self.prediction {
            Prediction::Eps | Prediction::V => {
                let t = t.clamp(0.0, MAX_TIMESTEP);
                let low = self.log_sigmas[t.floor() as usize];
                let high = self.log_sigmas[t.ceil() as usize];
                lerp(low, high, t.fract()).exp()
            }
            Prediction::EdmV => (t / 250.0).exp(),
            Prediction::Edm => lerp(
                self.sigma_min().ln(),
                self.sigma_max().ln(),
                t / MAX_TIMESTEP,
            )
            .exp(),
            Prediction::Flow => time_shift(self.shift.ln(), flow_time),
            Prediction::FluxFlow => time_shift(self.shift, flow_time),
        }
    }

    /// The lowest sigma that the network was trained on.
    pub fn sigma_min(&self) -> f64 {
        self.stated_sigma_min
            .unwrap_or_else(|| match self.prediction {
                Prediction::Edm | Prediction::EdmV => 0.002,
                _ => self.sigma(0.0),
            })
    }

    /// The highest sigma that the network was trained on.
    pub fn sigma_max(&self) -> f64 {
        self.stated_sigma_max
            .unwrap_or_else(|| match self.prediction {
                Prediction::Edm => 80.0,
                Prediction::EdmV => 120.0,
                _ => self.sigma(MAX_TIMESTEP),
            })
    }

    /// The timestep that the network receives at `sigma`: fractional and from 0 to 999 for `Eps`
    /// and `V`, ln(σ)/4 for `Edm` and `EdmV`, 1000σ for `Flow`, and σ for `FluxFlow`.
    pub fn timestep(&self, sigma: f64) -> f64 {
        match self.prediction {
            Prediction::Eps | Prediction::V => {
                let log_sigma = sigma.ln();
                let high_index = self
                    .log_sigmas
                    .partition_point(|&entry| entry <= log_sigma)
                    .clamp(1, TRAIN_TIMESTEPS - 1);
                let low = self.log_sigmas[high_index - 1];
                let high = self.log_sigmas[high_index];
                let weight = (log_sigma - low) / (high - low).max(1e-30);
                (high_index - 1) as f64 + weight.clamp(0.0, 1.0)
            }
            Prediction::Edm | Prediction::EdmV => 0.25 * sigma.ln(),
            Prediction::Flow => 1000.0 * sigma,
            Prediction::FluxFlow => sigma,
        }
    }

    /// A clean `latent` with unit `noise` added at `sigma`, which is where img2img starts:
    /// `latent + sigma * noise`, or `(1 - sigma) * latent + sigma * noise` for a flow. The result
    /// has the dtype of `latent`.
    pub fn noisy_latent(&self, latent: &Tensor, noise: &Tensor, sigma: f64) -> Result<Tensor> {
        check_sigma("sigma", sigma, self.prediction.is_flow())?;
        check_dtype("latent", latent.dtype())?;
        check_dtype("noise", noise.dtype())?;
        if latent.dims() != noise.dims() {
            return Err(Error::Shape(format!(
                "the latent is {:?} and the noise is {:?}",
                latent.dims(),
                noise.dims()
            )));
        }
        let dtype = compute_dtype(latent.dtype());
        let signal = (latent.to_dtype(dtype)? * self.alpha(sigma))?;
        let noise = (noise.to_dtype(dtype)? * sigma)?;
        Ok((signal + noise)?.to_dtype(latent.dtype())?)
    }

    pub(crate) fn scalings(&self, sigma: f64) -> Scalings {
        let sigma_data = match self.prediction {
            Prediction::Edm => self.stated_sigma_data.unwrap_or(0.5),
            Prediction::EdmV => self.stated_sigma_data.unwrap_or(1.0),
            _ => 1.0,
        };
        let c_in = sigma.hypot(sigma_data).recip();
        let c_skip = (sigma_data * c_in).powi(2);
        match self.prediction {
            Prediction::Eps => Scalings {
                c_skip: 1.0,
                c_out: -sigma,
                c_in,
            },
            Prediction::V | Prediction::EdmV => Scalings {
                c_skip,
                c_out: -sigma * sigma_data * c_in,
                c_in,
            },
            Prediction::Edm => Scalings {
                c_skip,
                c_out: sigma * sigma_data * c_in,
                c_in,
            },
            Prediction::Flow | Prediction::FluxFlow => Scalings {
                c_skip: 1.0,
                c_out: -sigma,
                c_in: 1.0,
            },
        }
    }

    /// α, the scale of the clean latent in a noisy latent at `sigma`.
    pub(crate) fn alpha(&self, sigma: f64) -> f64 {
        if self.prediction.is_flow() {
            1.0 - sigma
        } else {
            1.0
        }
    }

    pub(crate) fn add_noise(&self, latent: &[f64], noise: &[f64], sigma: f64) -> Latent {
        linear_combination(&[(self.alpha(sigma), latent), (sigma, noise)])
    }
}

/// `denoised = c_skip * x + c_out * network(c_in * x)`.
pub(crate) struct Scalings {
    pub c_skip: f64,
    pub c_out: f64,
    pub c_in: f64,
}

//! The public entry to the samplers: it validates the input, and runs them on candle's tensors.

use candle_core::Tensor;

use super::denoiser::Denoiser;
use super::extra_args::ExtraSampleArgs;
use super::latent::Latent;
use super::noise_model::check_sigma;
use super::random::NoiseGenerator;
use super::sampler::Sampler;
use super::sampling_loop::{Denoised, SamplingLoop};
use super::tensor::{check_dtype, check_output, to_latent, to_tensor};
use crate::error::{Error, Result};

/// The optional inputs of [`Sampler::sample_with`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SamplerOptions {
    eta: Option<f64>,
    extra_sample_args: String,
}

impl SamplerOptions {
    /// Scales the noise added at each step: from 0 to 10, or to 1 for [`Sampler::Tcd`]. A sampler
    /// without a [default](Sampler::default_eta) ignores it.
    pub fn eta(mut self, eta: f64) -> Self {
        self.eta = Some(eta);
        self
    }

    /// Settings of particular samplers, as `key=value,key=value`. The keys of schedulers and of
    /// other samplers are ignored, and an unknown key is an error.
    ///
    /// | Sampler | Keys and defaults |
    /// |---|---|
    /// | `Lcm` | `noise_scale_start=1`, `noise_scale_end` (the start), `noise_clip_std=0` (off) |
    /// | `EulerGe` | `gamma=2` |
    /// | `Lms` | `lms_max_order=4`, `lms_shift=1` (0 is k-diffusion's method) |
    pub fn extra_sample_args(mut self, args: impl Into<String>) -> Self {
        self.extra_sample_args = args.into();
        self
    }
}

impl Sampler {
    /// [`sample_with`](Self::sample_with) with the default options.
    pub fn sample(
        self,
        denoiser: &mut dyn Denoiser,
        x: &Tensor,
        sigmas: &[f64],
        noise: &mut NoiseGenerator,
    ) -> Result<Tensor> {
        self.sample_with(denoiser, x, sigmas, noise, &SamplerOptions::default())
    }

    /// Takes `x`, a noisy latent at the first of `sigmas`, to the last of them.
    ///
    /// The denoiser's inputs and the result have the shape, dtype and device of `x`. Stochastic
    /// samplers take their noise from `noise`. To reproduce stable-diffusion.cpp's image for a
    /// seed, pass the generator that made the initial noise, and sample one image at a time.
    ///
    /// # Errors
    ///
    /// - [`Error::Setting`] if there are fewer than two sigmas, if they rise or never fall, if one
    ///   is negative, not finite, zero before the end, or above 1 for a flow; if `x` is not a
    ///   finite float tensor; or if an option is invalid.
    /// - [`Error::Shape`] if the denoiser returns another shape.
    /// - [`Error::NotFinite`] if an estimate or the result has NaN or infinity.
    /// - Whatever the denoiser returns.
    pub fn sample_with(
        self,
        denoiser: &mut dyn Denoiser,
        x: &Tensor,
        sigmas: &[f64],
        noise: &mut NoiseGenerator,
        options: &SamplerOptions,
    ) -> Result<Tensor> {
        let flow = denoiser.is_flow();
        let eta = self.checked_eta(options.eta)?;
        let extra = ExtraSampleArgs::parse(&options.extra_sample_args)?;
        check_sigmas(sigmas, flow)?;
        check_dtype("x", x.dtype())?;
        let start = to_latent(x)?;
        if !is_finite(&start) {
            return Err(Error::setting("x", "it has NaN or infinity"));
        }
        if flow && !self.supports_flow() {
            tracing::warn!("the sampler {self} is not made for flow models");
        }
        let mut sigmas = sigmas.to_vec();
        if self.needs_distinct_sigmas() {
            sigmas.dedup();
        }
        let mut sampling = SamplingLoop {
            denoise: &mut |latent, sigma| {
                let input = to_tensor(latent, x.shape(), x.dtype(), x.device())?;
                call_denoiser(denoiser, &input, sigma)
            },
            on_step: &|| (),
            sigmas: &sigmas,
            noise,
            eta,
            flow,
            extra: &extra,
        };
        let end = self.run(&mut sampling, start)?;
        let result = to_tensor(&end, x.shape(), x.dtype(), x.device())?;
        // Checked after the cast, which can overflow.
        if !is_finite(&to_latent(&result)?) {
            return Err(Error::NotFinite { stage: "sampler" });
        }
        Ok(result)
    }

    fn checked_eta(self, eta: Option<f64>) -> Result<f64> {
        let Some(eta) = eta else {
            return Ok(self.default_eta().unwrap_or(0.0));
        };
        let max = if self == Self::Tcd { 1.0 } else { 10.0 };
        if !(0.0..=max).contains(&eta) {
            let problem = format!("it must be from 0 to {max} for {self}, not {eta}");
            return Err(Error::setting("eta", problem));
        }
        Ok(eta)
    }
}

fn check_sigmas(sigmas: &[f64], flow: bool) -> Result<()> {
    let invalid = |problem: String| Err(Error::setting("sigmas", problem));
    if sigmas.len() < 2 {
        return invalid(format!("a step needs two, and there are {}", sigmas.len()));
    }
    for &sigma in sigmas {
        check_sigma("sigmas", sigma, flow)?;
    }
    for (&sigma, &sigma_next) in sigmas.iter().zip(&sigmas[1..]) {
        if sigma_next > sigma {
            return invalid(format!("they must fall, but {sigma_next} follows {sigma}"));
        }
        if sigma == 0.0 {
            return invalid("only the last may be 0".into());
        }
    }
    if sigmas.first() == sigmas.last() {
        return invalid("they are all equal".into());
    }
    Ok(())
}

fn call_denoiser(denoiser: &mut dyn Denoiser, x: &Tensor, sigma: f64) -> Result<Denoised> {
    let output = denoiser.denoise(x, sigma)?;
    let denoised = read_estimate(&output.denoised, x)?;
    let uncond_denoised = match &output.uncond_denoised {
        Some(estimate) => Some(read_estimate(estimate, x)?),
        None => None,
    };
    Ok(Denoised {
        denoised,
        uncond_denoised,
    })
}

fn read_estimate(estimate: &Tensor, x: &Tensor) -> Result<Latent> {
    check_output("denoiser", estimate, x)?;
    let latent = to_latent(estimate)?;
    if !is_finite(&latent) {
        return Err(Error::NotFinite { stage: "denoiser" });
    }
    Ok(latent)
}

fn is_finite(latent: &[f64]) -> bool {
    latent.iter().all(|value| value.is_finite())
}

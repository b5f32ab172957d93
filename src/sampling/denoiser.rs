//! Denoisers over candle's tensors: the trait, the wrapper around a raw network, and CFG.

use candle_core::Tensor;

use super::noise_model::{NoiseModel, Scalings, check_sigma};
use super::tensor::{check_dtype, check_output, compute_dtype};
use crate::error::{Error, Result};

/// D(x, σ): estimates the clean latent from a noisy one.
///
/// A closure `|x: &Tensor, sigma: f64| -> rushlight::Result<Tensor>` is a variance-exploding
/// denoiser. [`NetworkDenoiser`] makes one from a raw network, and [`Cfg`] adds guidance. Implement
/// the trait to run both halves of CFG as one batch, to apply an inpainting mask, or to see each
/// estimate.
pub trait Denoiser {
    /// Denoises `x`, whose noise has the standard deviation `sigma`.
    ///
    /// An error stops the sampler, which returns it unchanged. Return [`Error::Cancelled`] to
    /// cancel.
    fn denoise(&mut self, x: &Tensor, sigma: f64) -> Result<DenoiserOutput>;

    /// Whether the model is a rectified flow, where x = (1 − σ)·latent + σ·noise. The default is a
    /// variance-exploding model, where x = latent + σ·noise. A denoiser that wraps another must
    /// forward this, because samplers add noise differently to a flow.
    fn is_flow(&self) -> bool {
        false
    }
}

impl<F: FnMut(&Tensor, f64) -> Result<Tensor>> Denoiser for F {
    fn denoise(&mut self, x: &Tensor, sigma: f64) -> Result<DenoiserOutput> {
        self(x, sigma).map(DenoiserOutput::from)
    }
}

/// A [`Denoiser`]'s estimates. They have the shape of its input, and any float dtype.
#[derive(Clone, Debug)]
pub struct DenoiserOutput {
    /// The estimate of the clean latent, after any guidance.
    pub denoised: Tensor,
    /// The unconditional estimate. Only the CFG++ samplers use it; without it they use `denoised`,
    /// which reduces them to Euler's method.
    pub uncond_denoised: Option<Tensor>,
}

impl From<Tensor> for DenoiserOutput {
    fn from(denoised: Tensor) -> Self {
        Self {
            denoised,
            uncond_denoised: None,
        }
    }
}

/// A [`Denoiser`] made from a network that predicts eps, v or a flow, as in k-diffusion's
/// `external.py`: `denoised = c_skip * x + c_out * network(c_in * x, timestep)`.
///
/// The network's input has the dtype of `x`. The estimate is f32, or f64 if `x` is.
#[derive(Clone)]
pub struct NetworkDenoiser<F> {
    model: NoiseModel,
    network: F,
}

impl<F: FnMut(&Tensor, f64) -> Result<Tensor>> NetworkDenoiser<F> {
    /// `network` receives the scaled latent and the [timestep](NoiseModel::timestep).
    pub fn new(model: &NoiseModel, network: F) -> Self {
        Self {
            model: model.clone(),
            network,
        }
    }
}

impl<F: FnMut(&Tensor, f64) -> Result<Tensor>> Denoiser for NetworkDenoiser<F> {
    fn denoise(&mut self, x: &Tensor, sigma: f64) -> Result<DenoiserOutput> {
        check_dtype("x", x.dtype())?;
        check_sigma("sigma", sigma, self.is_flow())?;
        let Scalings {
            c_skip,
            c_out,
            c_in,
        } = self.model.scalings(sigma);
        let network_dtype = x.dtype();
        let x = x.to_dtype(compute_dtype(network_dtype))?;
        let input = (&x * c_in)?.to_dtype(network_dtype)?;
        let output = (self.network)(&input, self.model.timestep(sigma))?;
        check_output("network", &output, &input)?;
        let output = output.to_dtype(x.dtype())?;
        let denoised = ((x * c_skip)? + (output * c_out)?)?;
        Ok(denoised.into())
    }

    fn is_flow(&self) -> bool {
        self.model.prediction.is_flow()
    }
}

/// Classifier-free guidance (Ho and Salimans 2022): `uncond + scale * (cond - uncond)`.
///
/// It reports the unconditional estimate too, for the CFG++ samplers. At a scale of 1 the
/// unconditional denoiser is never run, as in stable-diffusion.cpp.
#[derive(Clone, Debug)]
pub struct Cfg<C, U> {
    cond: C,
    uncond: U,
    scale: f64,
}

impl<C: Denoiser, U: Denoiser> Cfg<C, U> {
    /// Guides from the denoiser `uncond` towards `cond`. Fails if `scale` is not finite, or if only
    /// one of the two is a flow.
    pub fn new(cond: C, uncond: U, scale: f64) -> Result<Self> {
        if !scale.is_finite() {
            let problem = format!("it must be finite, not {scale}");
            return Err(Error::setting("scale", problem));
        }
        if cond.is_flow() != uncond.is_flow() {
            let problem = "either both denoisers or neither must be a flow";
            return Err(Error::setting("uncond", problem));
        }
        Ok(Self {
            cond,
            uncond,
            scale,
        })
    }
}

impl<C: Denoiser, U: Denoiser> Denoiser for Cfg<C, U> {
    fn denoise(&mut self, x: &Tensor, sigma: f64) -> Result<DenoiserOutput> {
        let cond = self.cond.denoise(x, sigma)?.denoised;
        check_output("conditional denoiser", &cond, x)?;
        if self.scale == 1.0 {
            return Ok(cond.into());
        }
        let uncond = self.uncond.denoise(x, sigma)?.denoised;
        check_output("unconditional denoiser", &uncond, x)?;
        let dtype = compute_dtype(x.dtype());
        let uncond = uncond.to_dtype(dtype)?;
        let guidance = ((cond.to_dtype(dtype)? - &uncond)? * self.scale)?;
        Ok(DenoiserOutput {
            denoised: (&uncond + guidance)?,
            uncond_denoised: Some(uncond),
        })
    }

    fn is_flow(&self) -> bool {
        self.cond.is_flow()
    }
}

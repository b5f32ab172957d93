//! Samplers, schedulers and seeded noise for any diffusion model written in candle.
//!
//! These are the engine's own samplers, and work without an [`Engine`](crate::Engine). The design
//! is k-diffusion's. The mathematics is stable-diffusion.cpp's, quirks included, so that a seed
//! gives the same image.
//!
//! 1. A [`NoiseModel`] says how the network was trained, and a [`Scheduler`] chooses sigmas for it.
//! 2. [`NetworkDenoiser`] turns the network into a [`Denoiser`], and [`Cfg`] adds guidance.
//! 3. A [`NoiseGenerator`] makes the initial noise, and a [`Sampler`] takes it to a clean latent.
//!
//! ```
//! use rushlight::candle_core::{DType, Device, Tensor};
//! use rushlight::sampling::{
//!     Cfg, NetworkDenoiser, NoiseGenerator, NoiseModel, Prediction, Rng, Sampler, Scheduler,
//! };
//!
//! // In place of a UNet: the ideal flow for data whose every element is `target`.
//! fn network(x: &Tensor, timestep: f64, target: f64) -> rushlight::Result<Tensor> {
//!     let sigma = timestep / 1000.0;
//!     Ok(((x - target)? / sigma)?)
//! }
//!
//! let model = NoiseModel::new(Prediction::Flow);
//! let sigmas = Scheduler::Simple.sigmas(&model, 20)?;
//!
//! let cond = NetworkDenoiser::new(&model, |x, timestep| network(x, timestep, 0.5));
//! let uncond = NetworkDenoiser::new(&model, |x, timestep| network(x, timestep, 0.0));
//! let mut denoiser = Cfg::new(cond, uncond, 3.0)?;
//!
//! let mut noise = NoiseGenerator::new(Rng::Cuda, 42);
//! let x = (noise.randn((1, 4, 8, 8), DType::F32, &Device::Cpu)? * sigmas[0])?;
//! let latent = Sampler::EulerA.sample(&mut denoiser, &x, &sigmas, &mut noise)?;
//!
//! let mean = latent.mean_all()?.to_scalar::<f32>()?;
//! assert!((mean - 3.0 * 0.5).abs() < 1e-4);
//! # Ok::<(), rushlight::Error>(())
//! ```
//!
//! For img2img, drop the first sigmas and start from [`NoiseModel::noisy_latent`].
//!
//! # Devices and precision
//!
//! The denoiser runs on the device of the initial latent, and in its dtype: f16, bf16, f32 or f64.
//! The sampler keeps its own state in f64 on the host, so rounding errors do not build up in half
//! precision. Each call of the denoiser therefore copies the latent to the device and back, and
//! gradients do not flow through a sampler.

mod brownian;
mod ddim;
mod denoiser;
mod extra_args;
mod latent;
mod multistep;
mod names;
mod noise_model;
mod random;
mod sample;
mod sampler;
mod sampling_loop;
mod schedule;
mod sigmas;
mod single_step;
mod step;
mod tables;
mod tensor;
#[cfg(test)]
mod tests;

pub use denoiser::{Cfg, Denoiser, DenoiserOutput, NetworkDenoiser};
pub use noise_model::{NoiseModel, Prediction};
pub use random::{NoiseGenerator, Rng};
pub use sample::SamplerOptions;
pub use sampler::Sampler;
pub use schedule::Scheduler;
pub use sigmas::SchedulerOptions;
pub use tables::{AYS_SD1, AYS_SDXL};

pub(crate) use ddim::{Ddim, DdimOptions};
pub(crate) use extra_args::ExtraSampleArgs;
pub(crate) use latent::{Latent, linear_combination, to_f32, to_f64};
pub(crate) use noise_model::{TRAIN_TIMESTEPS, rescale_to_zero_snr};
pub(crate) use sampling_loop::{Denoised, SamplingLoop};
pub(crate) use schedule::{Schedule, first_step};

//! From noise to a clean latent: noise models, schedules, samplers and random numbers.
//!
//! The mathematics is stable-diffusion.cpp's, oddities included, so that a seed gives its picture.
//! Latents are flat, in channel, row, column order, and a network is a closure.

mod brownian;
mod ddim;
mod extra;
mod multistep;
mod noise_model;
mod random;
mod sampler;
mod schedule;
mod single_step;
mod tables;
#[cfg(test)]
mod tests;
mod walk;

pub(crate) use ddim::Ddim;
pub(crate) use extra::Extra;
pub use noise_model::Prediction;
pub(crate) use noise_model::{NoiseModel, TRAINED_STEPS, alphas_cumprod};
pub(crate) use random::Noise;
pub use random::Rng;
pub use sampler::Sampler;
pub use schedule::Scheduler;
pub(crate) use schedule::{Schedule, first_step};
pub(crate) use tables::{AYS_SD1, AYS_SDXL};
pub(crate) use walk::{Estimate, Walk};

pub(crate) type Latent = Vec<f64>;

/// The sum of the latents, each times its factor.
pub(crate) fn mix(terms: &[(f64, &[f64])]) -> Latent {
    let mut sum = vec![0.0; terms[0].1.len()];
    for (factor, latent) in terms {
        sum.iter_mut().zip(*latent).for_each(|(sum, value)| *sum += factor * value);
    }
    sum
}

pub(crate) fn widened(values: &[f32]) -> Latent {
    values.iter().copied().map(f64::from).collect()
}

/// The values times `factor`, for a network.
pub(crate) fn narrowed(values: &[f64], factor: f64) -> Vec<f32> {
    values.iter().map(|value| (value * factor) as f32).collect()
}

fn lerp(from: f64, to: f64, fraction: f64) -> f64 {
    from + (to - from) * fraction
}

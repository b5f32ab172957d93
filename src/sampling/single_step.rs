//! Samplers that keep no history between steps.

use super::latent::{Latent, lerp, linear_combination};
use super::noise_model::{NoiseModel, Prediction, TRAIN_TIMESTEPS};
use super::sampling_loop::SamplingLoop;
use super::step::{Step, clamped_sqrt, phi1, phi2, to_derivative};
use crate::error::Result;

/// Euler's method (Karras et al. 2022).
pub(super) fn euler(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    sampling.run(x, |_, step| Ok(step.euler(step.sigma_next)))
}

/// DDIM (Song et al. 2020) in the variables of Karras et al. 2022.
pub(super) fn euler_ancestral(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    sampling.run(x, |sampling, step| {
        let ancestral = sampling.ancestral_step(&step);
        let x = step.euler(ancestral.sigma_down);
        Ok(sampling.add_ancestral_noise(x, ancestral))
    })
}

/// Heun's method (Karras et al. 2022, algorithm 1).
pub(super) fn heun(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    sampling.run(x, |sampling, step| {
        if step.is_last() {
            return Ok(step.denoised); // There is no derivative at zero noise to correct with.
        }
        let x_2 = step.euler(step.sigma_next);
        let denoised_2 = sampling.denoised(&x_2, step.sigma_next)?;
        let derivative_2 = to_derivative(&x_2, step.sigma_next, &denoised_2);
        let mean = linear_combination(&[(0.5, &step.derivative()), (0.5, &derivative_2)]);
        Ok(step.euler_with_derivative(step.sigma_next, &mean))
    })
}

/// DPM-Solver-2, a midpoint method (Lu et al. 2022, arXiv 2206.00927).
pub(super) fn dpm2(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    sampling.run(x, |sampling, step| {
        if step.is_last() {
            return Ok(step.denoised);
        }
        let sigma_mid = (step.sigma * step.sigma_next).sqrt();
        let x_2 = step.euler(sigma_mid);
        let denoised_2 = sampling.denoised(&x_2, sigma_mid)?;
        let derivative_2 = to_derivative(&x_2, sigma_mid, &denoised_2);
        Ok(step.euler_with_derivative(step.sigma_next, &derivative_2))
    })
}

/// DPM-Solver++(2S) with ancestral noise (Lu et al. 2022, arXiv 2211.01095, algorithm 1).
pub(super) fn dpmpp_2s_ancestral(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    sampling.run(x, |sampling, step| {
        let ancestral = sampling.ancestral_step(&step);
        let sigma = step.sigma;
        let sigma_down = ancestral.sigma_down;
        // The midpoint is taken in log SNR, which is not finite for pure noise.
        let is_pure_noise = sampling.flow && sigma > 1.0 - 1e-6;
        let x = if sigma_down == 0.0 || is_pure_noise {
            step.euler(sigma_down)
        } else {
            let sigma_mid = if sampling.flow {
                let snr_mid = (1.0 - sigma) * (1.0 - sigma_down) / (sigma * sigma_down);
                1.0 / (1.0 + snr_mid.sqrt())
            } else {
                (sigma * sigma_down).sqrt()
            };
            let denoised_2 = sampling.denoised(&step.euler(sigma_mid), sigma_mid)?;
            step.euler_with_denoised(sigma_down, &denoised_2)
        };
        if sampling.flow || step.is_last() {
            return Ok(sampling.add_ancestral_noise(x, ancestral));
        }
        // stable-diffusion.cpp advances the generator here even when `sigma_up` is zero.
        Ok(sampling.add_noise(&x, ancestral.sigma_up))
    })
}

/// Latent consistency sampling (Luo et al. 2023): denoise fully, then add the next sigma's noise.
pub(super) fn lcm(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    let scale_start = sampling.extra.get("noise_scale_start", 1.0);
    let scale_end = sampling.extra.get("noise_scale_end", scale_start);
    let clip_std = sampling.extra.get("noise_clip_std", 0.0);
    let last_index = (sampling.sigmas.len() - 2).max(1);
    sampling.run(x, |sampling, step| {
        if step.is_last() {
            return Ok(step.denoised);
        }
        let mut noise = sampling.noise.draw(step.x.len());
        if clip_std > 0.0 {
            clip_noise(&mut noise, clip_std);
        }
        let progress = step.index as f64 / last_index as f64;
        let noise_scale = lerp(scale_start, scale_end, progress);
        let alpha_next = if sampling.flow {
            1.0 - step.sigma_next
        } else {
            1.0
        };
        Ok(linear_combination(&[
            (alpha_next, &step.denoised),
            (noise_scale * step.sigma_next, &noise),
        ]))
    })
}

/// Clamps `noise` to `clip_std` of its own population standard deviations.
fn clip_noise(noise: &mut [f64], clip_std: f64) {
    let count = noise.len() as f64;
    let mean = noise.iter().sum::<f64>() / count;
    let mean_square = noise.iter().map(|value| value.powi(2)).sum::<f64>() / count;
    let limit = clip_std * clamped_sqrt(mean_square - mean.powi(2));
    for value in noise {
        *value = value.clamp(-limit, limit);
    }
}

/// Trajectory consistency sampling (Zheng et al. 2024). It steps on Stable Diffusion's training
/// sigmas, whatever the model.
pub(super) fn tcd(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    let model = NoiseModel::new(Prediction::Eps);
    let train_sigmas: Vec<f64> = (0..TRAIN_TIMESTEPS)
        .map(|t| model.sigma(t as f64))
        .collect();
    sampling.run(x, |sampling, step| {
        let timestep_next = nearest_index(&train_sigmas, step.sigma_next);
        let timestep_down = ((1.0 - sampling.eta as f32) * timestep_next as f32) as usize;
        let sigma_down = train_sigmas[timestep_down];
        let x = step.euler(sigma_down);
        if sampling.eta > 0.0 && !step.is_last() {
            let sigma_up = clamped_sqrt(step.sigma_next.powi(2) - sigma_down.powi(2));
            return Ok(sampling.add_noise(&x, sigma_up));
        }
        let scale = step.sigma_next.hypot(1.0) / sigma_down.hypot(1.0);
        Ok(linear_combination(&[(scale, &x)]))
    })
}

fn nearest_index(values: &[f64], target: f64) -> usize {
    values
        .iter()
        .map(|value| (value - target).abs())
        .enumerate()
        .min_by(|(_, a), (_, b)| a.total_cmp(b))
        .map_or(0, |(index, _)| index)
}

/// The refined exponential solver (Zhang et al. 2023), with its second stage at the midpoint.
pub(super) fn res_2s(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    sampling.run(x, |sampling, step| {
        let ancestral = sampling.ancestral_step(&step);
        if ancestral.sigma_down == 0.0 {
            return Ok(sampling.add_ancestral_noise(step.denoised, ancestral));
        }
        let sigma_mid = (step.sigma * ancestral.sigma_down).sqrt();
        let denoised_2 = sampling.denoised(&step.euler(sigma_mid), sigma_mid)?;
        let h = (step.sigma / ancestral.sigma_down).ln();
        let x = linear_combination(&[
            (1.0 - h * phi1(h), &step.x),
            (h * (phi1(h) - 2.0 * phi2(h)), &step.denoised),
            (2.0 * h * phi2(h), &denoised_2),
        ]);
        Ok(sampling.add_ancestral_noise(x, ancestral))
    })
}

/// Euler's method with CFG++ (Chung et al. 2024).
pub(super) fn euler_cfg_pp(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    sampling.run(x, |_, step| Ok(cfg_pp_step(&step, step.sigma_next)))
}

/// [`euler_cfg_pp`] with ancestral noise. It uses the variance-exploding formulas on flows too.
pub(super) fn euler_ancestral_cfg_pp(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    sampling.run(x, |sampling, step| {
        let ancestral = step.ancestral_ve(sampling.eta);
        let x = cfg_pp_step(&step, ancestral.sigma_down);
        if step.is_last() {
            return Ok(x);
        }
        Ok(sampling.add_noise(&x, ancestral.sigma_up))
    })
}

/// The guided estimate, plus `sigma_to` times the unconditional derivative.
fn cfg_pp_step(step: &Step, sigma_to: f64) -> Latent {
    let uncond_denoised = step.uncond_denoised.as_ref().unwrap_or(&step.denoised);
    let derivative = to_derivative(&step.x, step.sigma, uncond_denoised);
    linear_combination(&[(1.0, &step.denoised), (sigma_to, &derivative)])
}

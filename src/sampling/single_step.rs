//! Samplers that remember nothing from one step to the next.

use super::noise_model::{NoiseModel, Prediction, TRAINED_STEPS};
use super::walk::{Step, phi, slope};
use super::{Latent, Walk, lerp, mix};
use crate::error::Result;

pub(super) fn euler(walk: &mut Walk, x: Latent) -> Result<Latent> {
    walk.run(x, |_, step| Ok(step.euler(step.next)))
}

/// DDIM (Song et al. 2020) in the variables of Karras et al. 2022.
pub(super) fn euler_ancestral(walk: &mut Walk, x: Latent) -> Result<Latent> {
    walk.run(x, |walk, step| {
        let split = walk.split(&step);
        Ok(walk.renoise(step.euler(split.down), split))
    })
}

/// Karras et al. 2022, algorithm 1.
pub(super) fn heun(walk: &mut Walk, x: Latent) -> Result<Latent> {
    walk.run(x, |walk, step| {
        if step.is_last() {
            return Ok(step.denoised); // There is no slope at zero noise to correct with.
        }
        let trial = step.euler(step.next);
        let there = slope(&trial, &walk.estimate(&trial, step.next)?, step.next);
        Ok(step.along(step.next, &mix(&[(0.5, &step.slope()), (0.5, &there)])))
    })
}

/// The midpoint method of Lu et al. 2022 (arXiv 2206.00927).
pub(super) fn dpm2(walk: &mut Walk, x: Latent) -> Result<Latent> {
    walk.run(x, |walk, step| {
        if step.is_last() {
            return Ok(step.denoised);
        }
        let level = (step.sigma * step.next).sqrt();
        let middle = step.euler(level);
        Ok(step.along(step.next, &slope(&middle, &walk.estimate(&middle, level)?, level)))
    })
}

/// Lu et al. 2022 (arXiv 2211.01095), algorithm 1, with ancestral noise.
pub(super) fn dpmpp_2s_ancestral(walk: &mut Walk, x: Latent) -> Result<Latent> {
    walk.run(x, |walk, step| {
        let (split, sigma) = (walk.split(&step), step.sigma);
        // Pure noise has no signal-to-noise ratio to take a midpoint of.
        let x = if split.down == 0.0 || (walk.flow && sigma > 1.0 - 1e-6) {
            step.euler(split.down)
        } else {
            let odds = (1.0 - sigma) * (1.0 - split.down) / (sigma * split.down);
            let level = if walk.flow { 1.0 / (1.0 + odds.sqrt()) } else { (sigma * split.down).sqrt() };
            step.towards(split.down, &walk.estimate(&step.euler(level), level)?)
        };
        Ok(if walk.flow || step.is_last() { walk.renoise(x, split) } else { walk.add_noise(&x, split.up) })
    })
}

/// Luo et al. 2023: jump to the clean latent, and add the next level's noise afresh.
pub(super) fn lcm(walk: &mut Walk, x: Latent) -> Result<Latent> {
    let first = walk.extra.get("noise_scale_start", 1.0);
    let (last, clip) = (walk.extra.get("noise_scale_end", first), walk.extra.get("noise_clip_std", 0.0));
    walk.run(x, |walk, step| {
        if step.is_last() {
            return Ok(step.denoised);
        }
        let mut noise = walk.noise.draw(step.x.len());
        if clip > 0.0 {
            let mean = |power| noise.iter().map(|z| z.powi(power)).sum::<f64>() / noise.len() as f64;
            let limit = clip * (mean(2) - mean(1).powi(2)).max(0.0).sqrt();
            noise.iter_mut().for_each(|z| *z = z.clamp(-limit, limit));
        }
        let scale = lerp(first, last, step.index as f64 / (walk.sigmas.len() - 2).max(1) as f64);
        Ok(mix(&[(if walk.flow { 1.0 - step.next } else { 1.0 }, &step.denoised), (scale * step.next, &noise)]))
    })
}

/// Zheng et al. 2024. It steps on Stable Diffusion's trained levels, whatever the model.
pub(super) fn tcd(walk: &mut Walk, x: Latent) -> Result<Latent> {
    let model = NoiseModel::new(Prediction::Eps);
    let levels: Vec<f64> = (0..TRAINED_STEPS).map(|t| model.sigma(t as f64)).collect();
    walk.run(x, |walk, step| {
        let distance = |t: &usize| (levels[*t] - step.next).abs();
        let nearest = (0..levels.len()).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(0);
        let level = levels[((1.0 - walk.eta as f32) * nearest as f32) as usize];
        let x = step.euler(level);
        Ok(if walk.eta > 0.0 && !step.is_last() {
            walk.add_noise(&x, (step.next.powi(2) - level.powi(2)).max(0.0).sqrt())
        } else {
            mix(&[(step.next.hypot(1.0) / level.hypot(1.0), &x)])
        })
    })
}

/// Zhang et al. 2023, with the second stage at the midpoint.
pub(super) fn res_2s(walk: &mut Walk, x: Latent) -> Result<Latent> {
    walk.run(x, |walk, step| {
        let split = walk.split(&step);
        if split.down == 0.0 {
            return Ok(walk.renoise(step.denoised, split));
        }
        let (level, k) = ((step.sigma * split.down).sqrt(), (step.sigma / split.down).ln());
        let (middle, (phi1, phi2)) = (walk.estimate(&step.euler(level), level)?, phi(k));
        let x = mix(&[(1.0 - k * phi1, &step.x), (k * (phi1 - 2.0 * phi2), &step.denoised), (2.0 * k * phi2, &middle)]);
        Ok(walk.renoise(x, split))
    })
}

/// Chung et al. 2024: the guided estimate, with the noise that the unguided one implies.
fn cfg_pp(step: &Step, level: f64) -> Latent {
    let noise = slope(&step.x, step.unguided.as_ref().unwrap_or(&step.denoised), step.sigma);
    mix(&[(1.0, &step.denoised), (level, &noise)])
}

pub(super) fn euler_cfg_pp(walk: &mut Walk, x: Latent) -> Result<Latent> {
    walk.run(x, |_, step| Ok(cfg_pp(&step, step.next)))
}

pub(super) fn euler_ancestral_cfg_pp(walk: &mut Walk, x: Latent) -> Result<Latent> {
    walk.run(x, |walk, step| {
        let split = step.split(walk.eta, false);
        let x = cfg_pp(&step, split.down);
        Ok(if step.is_last() { x } else { walk.add_noise(&x, split.up) })
    })
}

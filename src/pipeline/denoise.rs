//! Sampling a batch: seeds, guidance, and the scaling around the network.

use super::Settings;
use crate::error::Result;
use crate::sampling::{Estimate, Latent, Noise, Walk, mix, narrowed, widened};

/// Takes a scaled latent and a timestep. Gives the prompt's prediction, then the negative prompt's if it has one.
pub(super) type Network<'a> = &'a mut dyn FnMut(&[f32], f64) -> Result<Vec<Vec<f32>>>;

/// Where sampling begins.
pub(super) struct Start {
    /// The encoded starting picture, or zeros.
    pub latent: Latent,
    /// For each cell, 1 if it is redrawn and 0 if it keeps the starting picture.
    pub redrawn: Option<Vec<f64>>,
}

/// Draws a latent from the encoder's means and log-variances. The noise equals the first picture's starting noise.
pub(super) fn sample_posterior(moments: &[f32], settings: &Settings) -> Vec<f32> {
    let moments = widened(moments);
    let (means, log_variances) = moments.split_at(moments.len() / 2);
    let noise = Noise::new(settings.rng, settings.seed).draw(means.len());
    let spread = log_variances.iter().zip(noise).map(|(log, z)| (0.5 * log.clamp(-30.0, 20.0)).exp() * z);
    means.iter().zip(spread).map(|(mean, spread)| (mean + spread) as f32).collect()
}

/// The finished latent of each picture. `observe` sees each estimate of the clean latent.
pub(super) fn batch(
    settings: &Settings,
    start: &Start,
    network: Network,
    observe: &mut dyn FnMut(&[f64]) -> Result<()>,
    stepped: &dyn Fn(),
) -> Result<Vec<Vec<f32>>> {
    let (model, sigmas, guidance) = (&settings.noise, settings.sigmas_run(), f64::from(settings.guidance));
    let denoise = &mut |x: &[f64], sigma| {
        let [skip, out, scale] = model.scalings(sigma);
        let predictions = network(&narrowed(x, scale), model.timestep(sigma))?;
        let mut clean = predictions.iter().map(|prediction| mix(&[(skip, x), (out, &widened(prediction))]));
        let (positive, unguided) = (clean.next().unwrap_or_default(), clean.next());
        let guided = unguided.as_ref().map(|negative| mix(&[(guidance, &positive), (1.0 - guidance, negative)]));
        let mut guided = guided.unwrap_or(positive);
        for ((value, kept), redrawn) in guided.iter_mut().zip(&start.latent).zip(start.redrawn.iter().flatten().cycle())
        {
            *value = kept + redrawn * (*value - kept);
        }
        observe(&guided)?;
        Ok(Estimate { guided, unguided })
    };
    let picture = |index| {
        let seed = settings.seed.wrapping_add(index);
        let mut noise = Noise::new(settings.rng, seed);
        let x = model.add_noise(&start.latent, &noise.draw(start.latent.len()), sigmas[0]);
        if settings.sampler_rng != settings.rng {
            noise = Noise::new(settings.sampler_rng, seed);
        }
        let (eta, flow, extra) = (f64::from(settings.eta), model.prediction.is_flow(), &settings.extra);
        let x = settings.sampler.run(&mut Walk { denoise, stepped, sigmas, noise: &mut noise, eta, flow, extra }, x)?;
        Ok(narrowed(&x, model.signal(sigmas[sigmas.len() - 1]).recip()))
    };
    (0..u64::from(settings.batch)).map(picture).collect()
}

//! Sampling a batch: seeds, guidance, and the scaling around the network.

use super::Settings;
use crate::error::Result;
use crate::sampling::{Estimate, Latent, Noise, NoiseModel, Walk, mix};

/// Takes a scaled latent and a timestep. Gives the prompt's prediction, then the negative prompt's if it has one.
pub(super) type Network<'a> = &'a mut dyn FnMut(&[f32], f64) -> Result<Vec<Vec<f32>>>;

fn widened(values: &[f32]) -> Latent {
    values.iter().copied().map(f64::from).collect()
}

fn narrowed(values: &[f64], factor: f64) -> Vec<f32> {
    values.iter().map(|value| (value * factor) as f32).collect()
}

/// Draws a latent from the encoder's means and log-variances. The noise equals the first picture's starting noise.
pub(super) fn sample_posterior(moments: &[f32], settings: &Settings) -> Latent {
    let moments = widened(moments);
    let (means, log_variances) = moments.split_at(moments.len() / 2);
    let noise = Noise::new(settings.rng, settings.seed).draw(means.len());
    let spread = log_variances.iter().zip(noise).map(|(log, z)| (0.5 * log.clamp(-30.0, 20.0)).exp() * z);
    means.iter().zip(spread).map(|(mean, spread)| mean + spread).collect()
}

/// The finished latent of each picture. `start` is the encoded starting picture, or zeros.
pub(super) fn batch(
    settings: &Settings,
    model: &NoiseModel,
    start: &[f64],
    network: Network,
    stepped: &dyn Fn(),
) -> Result<Vec<Vec<f32>>> {
    let (sigmas, guidance) = (settings.sigmas_run(), f64::from(settings.guidance));
    let denoise = &mut |x: &[f64], sigma| {
        let [skip, out, scale] = model.scalings(sigma);
        let predictions = network(&narrowed(x, scale), model.timestep(sigma))?;
        let mut clean = predictions.iter().map(|prediction| mix(&[(skip, x), (out, &widened(prediction))]));
        let (positive, unguided) = (clean.next().unwrap_or_default(), clean.next());
        let guided = unguided.as_ref().map(|negative| mix(&[(guidance, &positive), (1.0 - guidance, negative)]));
        Ok(Estimate { guided: guided.unwrap_or(positive), unguided })
    };
    let picture = |index| {
        let seed = settings.seed.wrapping_add(index);
        let mut noise = Noise::new(settings.rng, seed);
        let x = model.add_noise(start, &noise.draw(start.len()), sigmas[0]);
        if settings.sampler_rng != settings.rng {
            noise = Noise::new(settings.sampler_rng, seed);
        }
        let (eta, flow, extra) = (f64::from(settings.eta), model.prediction.is_flow(), &settings.extra);
        let x = settings.sampler.run(&mut Walk { denoise, stepped, sigmas, noise: &mut noise, eta, flow, extra }, x)?;
        Ok(narrowed(&x, model.signal(sigmas[sigmas.len() - 1]).recip()))
    };
    (0..u64::from(settings.batch)).map(picture).collect()
}

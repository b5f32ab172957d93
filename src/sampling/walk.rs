//! The loop that all samplers share, and the moves that they are made of.

use super::{Extra, Latent, Noise, mix};
use crate::error::Result;

/// A denoiser's estimate of the clean latent.
pub(crate) struct Estimate {
    pub guided: Latent,
    /// From the negative prompt alone, if that was run.
    pub unguided: Option<Latent>,
}

/// One descent through a list of noise levels.
pub(crate) struct Walk<'a> {
    /// Takes a noisy latent and its level. Cancelling arrives as its error.
    pub denoise: &'a mut dyn FnMut(&[f64], f64) -> Result<Estimate>,
    /// Called after each step.
    pub stepped: &'a dyn Fn(),
    pub sigmas: &'a [f64],
    pub noise: &'a mut Noise,
    pub eta: f64,
    pub flow: bool,
    pub extra: &'a Extra,
}

/// Where a step begins: `x` at the level `sigma`, on its way to `next`.
pub(super) struct Step {
    pub index: usize,
    pub sigma: f64,
    pub next: f64,
    pub x: Latent,
    pub denoised: Latent,
    pub unguided: Option<Latent>,
}

impl Step {
    pub fn is_last(&self) -> bool {
        self.next == 0.0
    }

    /// The step's length in the logarithm of the level.
    pub fn h(&self) -> f64 {
        (self.sigma / self.next).ln()
    }

    /// dx/dσ.
    pub fn slope(&self) -> Latent {
        slope(&self.x, &self.denoised, self.sigma)
    }

    /// An Euler step to `level`, on the line from `x` to `clean`.
    pub fn towards(&self, level: f64, clean: &[f64]) -> Latent {
        mix(&[(level / self.sigma, &self.x), (1.0 - level / self.sigma, clean)])
    }

    pub fn euler(&self, level: f64) -> Latent {
        self.towards(level, &self.denoised)
    }

    /// A move to `level` along `slope`.
    pub fn along(&self, level: f64, slope: &[f64]) -> Latent {
        mix(&[(1.0, &self.x), (level - self.sigma, slope)])
    }

    /// Divides the step into a move `down` and fresh noise.
    pub fn split(&self, eta: f64, flow: bool) -> Split {
        let Self { sigma, next, .. } = *self;
        let root = |square: f64| square.max(0.0).sqrt();
        if eta <= 0.0 || self.is_last() {
            Split { down: next, up: 0.0, scale: 1.0 }
        } else if flow {
            let down = next * (1.0 + eta.min(1.0) * (next / sigma - 1.0));
            let scale = if down < 1.0 { (1.0 - next) / (1.0 - down) } else { 1.0 };
            Split { down, up: root(next * next - (scale * down).powi(2)), scale }
        } else {
            let up = next.min(eta * next * root(1.0 - (next / sigma).powi(2)));
            Split { down: root(next * next - up * up), up, scale: 1.0 }
        }
    }
}

pub(super) fn slope(x: &[f64], clean: &[f64], sigma: f64) -> Latent {
    mix(&[(1.0 / sigma, x), (-1.0 / sigma, clean)])
}

/// An ancestral step: go to the level `down`, multiply by `scale`, and add `up` of noise.
#[derive(Clone, Copy)]
pub(super) struct Split {
    pub down: f64,
    pub up: f64,
    pub scale: f64,
}

/// The first two φ functions of exponential integrators, at −`k`.
pub(super) fn phi(k: f64) -> (f64, f64) {
    if k.abs() < 1e-9 {
        return (1.0, 0.5);
    }
    let first = -(-k).exp_m1() / k;
    (first, (1.0 - first) / k)
}

impl Walk<'_> {
    /// Denoises at each level but the last, and lets `advance` make the next latent.
    pub(super) fn run(
        &mut self,
        mut x: Latent,
        mut advance: impl FnMut(&mut Self, Step) -> Result<Latent>,
    ) -> Result<Latent> {
        for index in 0..self.sigmas.len() - 1 {
            let (sigma, next) = (self.sigmas[index], self.sigmas[index + 1]);
            let Estimate { guided: denoised, unguided } = (self.denoise)(&x, sigma)?;
            x = advance(self, Step { index, sigma, next, x, denoised, unguided })?;
            (self.stepped)();
        }
        Ok(x)
    }

    pub(super) fn estimate(&mut self, x: &[f64], sigma: f64) -> Result<Latent> {
        Ok((self.denoise)(x, sigma)?.guided)
    }

    pub(super) fn split(&self, step: &Step) -> Split {
        step.split(self.eta, self.flow)
    }

    /// `x` plus `amount` of a fresh draw.
    pub(super) fn add_noise(&mut self, x: &[f64], amount: f64) -> Latent {
        mix(&[(1.0, x), (amount, &self.noise.draw(x.len()))])
    }

    /// The second half of an ancestral step. It draws nothing if there is no noise to add.
    pub(super) fn renoise(&mut self, x: Latent, split: Split) -> Latent {
        if split.up == 0.0 { x } else { self.add_noise(&mix(&[(split.scale, &x)]), split.up) }
    }
}

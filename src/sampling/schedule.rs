//! The noise levels that a run passes through.

use statrs::distribution::{Beta, ContinuousCDF, Normal};

use super::noise_model::{LAST, shifted};
use super::tables::{GITS, GITS_LEVELS};
use super::{Extra, NoiseModel, lerp};
use crate::error::{Error, Result};

/// How the noise levels are spaced. Names parse and print as stable-diffusion.cpp spells them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Scheduler {
    /// Evenly over the trained timesteps, from the last to the first.
    Discrete,
    /// Karras et al. 2022.
    Karras,
    /// Evenly in the logarithm of the level.
    Exponential,
    /// Align Your Steps (Sabour et al. 2024). Not for flow models.
    Ays,
    /// GITS (Chen et al. 2024). Not for flow models.
    Gits,
    /// Evenly over the trained timesteps, stopping one step short of the first.
    SgmUniform,
    /// Whole timesteps, evenly from the last: the "trailing" spacing of diffusers.
    Simple,
    /// Denser at both ends, along a smoothstep curve.
    Smoothstep,
    /// Evenly in the arctangent of the level (Sabour et al. 2024).
    KlOptimal,
    /// The 50 timesteps that latent consistency models are distilled on (Luo et al. 2023).
    Lcm,
    /// Two arctangent arcs.
    BongTangent,
    /// LTX-2's.
    Ltx2,
    /// Quantiles of a logit-normal distribution.
    LogitNormal,
    /// FLUX.2's, which depends on the size and the number of steps.
    Flux2,
    /// FLUX.1's as stable-diffusion.cpp computes it, which depends on the size.
    Flux,
    /// Quantiles of a beta distribution (Lee et al. 2024). It may give fewer steps than were asked for.
    Beta,
    /// FLUX.1 dev's as its authors compute it, which depends on the size.
    Flux1,
    /// Evenly from 1 down: FLUX.1 schnell's. For flow models only.
    Linear,
}

impl Scheduler {
    /// Whether its levels come from the model's own, and so move with a flow's shift.
    pub(crate) fn follows_the_model(self) -> bool {
        !matches!(self, Self::Flux | Self::Flux1 | Self::Flux2 | Self::Linear | Self::Ltx2 | Self::LogitNormal)
    }
}

/// What a scheduler may depend on.
pub(crate) struct Schedule<'a> {
    pub model: &'a NoiseModel,
    /// The model's Align Your Steps table.
    pub ays: &'a [f32],
    pub steps: usize,
    /// The latent's height times its width.
    pub cells: usize,
    pub extra: &'a Extra,
}

impl Schedule<'_> {
    /// One level for each step, then zero.
    pub fn sigmas(&self, scheduler: Scheduler) -> Result<Vec<f64>> {
        let Self { model, extra, steps, .. } = *self;
        let (n, cells, (low, high)) = (steps as f64, self.cells as f64, model.range());
        let each = |level: &dyn Fn(f64) -> f64| (0..steps).map(|i| level(i as f64)).collect::<Vec<_>>();
        // From 0 to 1 inclusive, and from 1 down to a step short of 0.
        let rising = |level: &dyn Fn(f64) -> f64| each(&|i| level(i / (n - 1.0).max(1.0)));
        let falling = |level: &dyn Fn(f64) -> f64| each(&|i| level(1.0 - i / n));
        let sized_shift = |least_cells: f64, base: f64, max: f64| {
            lerp(
                extra.get("base_shift", base),
                extra.get("max_shift", max),
                (cells - least_cells) / (4096.0 - least_cells),
            )
        };
        let mut sigmas = match scheduler {
            Scheduler::Ays | Scheduler::Gits if model.prediction.is_flow() => {
                return Err(Error::setting("scheduler", format!("{scheduler} has no levels for a flow model")));
            }
            Scheduler::Flux1 | Scheduler::Linear if !model.prediction.is_flow() => {
                return Err(Error::setting("scheduler", format!("{scheduler} is only for flow models")));
            }
            Scheduler::Discrete => rising(&|r| model.sigma(LAST * (1.0 - r))),
            Scheduler::Karras => rising(&|r| lerp(high.powf(1.0 / 7.0), low.powf(1.0 / 7.0), r).powi(7)),
            Scheduler::Exponential => rising(&|r| lerp(high.ln(), low.ln(), r).exp()),
            Scheduler::KlOptimal => rising(&|r| lerp(high.atan(), low.atan(), r).tan()),
            Scheduler::Ays => each(&|i| resample(self.ays, i / n)),
            Scheduler::Gits => {
                let row: Vec<f32> = GITS[steps.clamp(2, 20) - 2].iter().map(|&i| GITS_LEVELS[usize::from(i)]).collect();
                each(&|i| resample(&row, i / n))
            }
            Scheduler::SgmUniform => falling(&|u| model.sigma(LAST * u)),
            Scheduler::Simple => each(&|i| model.sigma(LAST - f64::from((i as f32 * (1000.0 / n as f32)).floor()))),
            Scheduler::Smoothstep => falling(&|u| model.sigma((LAST * u * u * (3.0 - 2.0 * u)).round())),
            Scheduler::Lcm => each(&|i| model.sigma(LAST - 20.0 * (50.0 * i / n).floor())),
            Scheduler::Beta => {
                let beta = Beta::new(extra.get("alpha", 0.6), extra.get("beta", 0.6));
                let beta = beta.map_err(|error| Error::setting("extra_sample_args", error))?;
                // The timestep that a quantile rounds to is the number of midpoints that lie below it.
                let midpoints: Vec<f64> = (0..LAST as u32).map(|t| beta.cdf((f64::from(t) + 0.5) / LAST)).collect();
                let mut levels =
                    falling(&|u| model.sigma(midpoints.partition_point(|&below| below <= u + 1e-12) as f64));
                levels.dedup();
                levels
            }
            Scheduler::Flux => falling(&|u| shifted(sized_shift(256.0, 0.5, 1.15), u)),
            // The authors count 2×2 patches.
            Scheduler::Flux1 => falling(&|u| shifted(lerp(0.5, 1.15, (cells / 4.0 - 256.0) / (4096.0 - 256.0)), u)),
            Scheduler::Linear => falling(&|u| u),
            Scheduler::Flux2 => {
                let (at_200, at_10) = (0.000_169_27 * cells + 0.456_666_66, 8.738_095_24e-5 * cells + 1.898_333_33);
                let mu = if cells > 4300.0 { at_200 } else { lerp(at_10, at_200, (n - 10.0) / 190.0) };
                falling(&|u| shifted(mu, u))
            }
            Scheduler::Ltx2 => {
                let gap = |u| 1.0 - shifted(sized_shift(1024.0, 0.95, 2.05), u);
                let stretched = steps > 1 && extra.get("stretch", 1.0) != 0.0;
                let stretch = if stretched { (1.0 - extra.get("terminal", 0.1)) / gap(1.0 / n) } else { 1.0 };
                falling(&|u| 1.0 - gap(u) * stretch)
            }
            Scheduler::LogitNormal => {
                let mean =
                    extra.get("mu", 0.0) + extra.get("resolution_aware", 1.0).ceil() * 0.5 * (cells / 1024.0).ln();
                let (least, most) = (extra.get("logsnr_min", -15.0) / 2.0, extra.get("logsnr_max", 18.0) / 2.0);
                let logit = |u| mean + extra.get("std", 1.75) * Normal::standard().inverse_cdf(u);
                falling(&|u| 1.0 / (1.0 + (-logit(u).max(least).min(most)).exp()))
            }
            Scheduler::BongTangent => bong_tangent(steps, low, high),
        };
        sigmas.push(0.0);
        Ok(sigmas)
    }
}

/// Reads a table at `fraction` of its length, between entries in the logarithm.
fn resample(table: &[f32], fraction: f64) -> f64 {
    let place = fraction * (table.len() - 1) as f64;
    let log = |index: f64| f64::from(table[index as usize]).ln();
    lerp(log(place.floor()), log(place.ceil()), place.fract()).exp()
}

fn bong_tangent(steps: usize, low: f64, high: f64) -> Vec<f64> {
    let (total, middle) = (steps + 2, (low + high) / 2.0);
    let split = total * 3 / 5;
    let arc = |count: usize, pivot: usize, from: f64, to: f64| {
        let angle = move |j: usize| (8.0 * (pivot as f64 - j as f64) / total as f64).atan();
        (0..count).map(move |j| lerp(from, to, (angle(j) - angle(0)) / (angle(count - 1) - angle(0))))
    };
    arc(split, split, high, middle).take(split - 1).chain(arc(total - split, 0, middle, low)).take(steps).collect()
}

/// Where in a schedule of `steps` a picture is joined at `strength`. At least one step is left.
pub(crate) fn first_step(steps: usize, strength: f32) -> usize {
    steps - 1 - ((steps as f32 * strength) as usize).min(steps - 1)
}

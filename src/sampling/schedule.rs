//! The schedulers, which choose the sigmas that a sampler steps through.

use statrs::distribution::{Beta, ContinuousCDF, Normal};

use super::extra_args::ExtraSampleArgs;
use super::latent::lerp;
use super::noise_model::{MAX_TIMESTEP, NoiseModel, time_shift};
use super::tables::{GITS, GITS_SIGMAS};
use crate::error::{Error, Result};

/// How the sigmas are spaced.
///
/// Names print as stable-diffusion.cpp spells them, and also parse as AUTOMATIC1111 and ComfyUI do.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumIter, strum::VariantNames,
)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Scheduler {
    /// Evenly over the training timesteps, from the last to the first.
    Discrete,
    /// Karras et al. 2022.
    Karras,
    /// Evenly in log sigma.
    Exponential,
    /// Align Your Steps (Sabour et al. 2024). Not for flow models.
    Ays,
    /// GITS (Chen et al. 2024). Not for flow models.
    Gits,
    /// Evenly over the training timesteps, stopping one step short of the first.
    SgmUniform,
    /// Whole timesteps, evenly from the last: the "trailing" spacing of diffusers.
    Simple,
    /// Denser at both ends, along a smoothstep curve.
    Smoothstep,
    /// Evenly in the arctangent of sigma (Sabour et al. 2024).
    KlOptimal,
    /// The 50 timesteps that latent consistency models are distilled on (Luo et al. 2023).
    Lcm,
    /// Two arctangent arcs.
    BongTangent,
    /// LTX-2's, which depends on the size.
    Ltx2,
    /// Quantiles of a logit-normal distribution, which by default depends on the size.
    LogitNormal,
    /// FLUX.2's, which depends on the size and the number of steps.
    Flux2,
    /// FLUX.1's as stable-diffusion.cpp computes it, which depends on the size.
    Flux,
    /// Quantiles of a beta distribution (Lee et al. 2024). It may give fewer steps than requested.
    Beta,
    /// FLUX.1 dev's as its authors compute it, which depends on the size.
    Flux1,
    /// Evenly from 1 down: FLUX.1 schnell's. For flow models only.
    Linear,
}

impl Scheduler {
    /// Whether its sigmas come from the noise model, and so depend on the flow shift.
    pub(crate) fn uses_noise_model(self) -> bool {
        !matches!(
            self,
            Self::Flux | Self::Flux1 | Self::Flux2 | Self::Linear | Self::Ltx2 | Self::LogitNormal
        )
    }
}

/// The inputs of a scheduler.
pub(crate) struct Schedule<'a> {
    pub model: &'a NoiseModel,
    /// The model's Align Your Steps table.
    pub ays: &'a [f32],
    /// At least one.
    pub steps: usize,
    /// The latent's height times its width, times any frames.
    pub latent_pixels: usize,
    pub extra: &'a ExtraSampleArgs,
}

impl Schedule<'_> {
    /// One sigma for each step, then zero.
    pub fn sigmas(&self, scheduler: Scheduler) -> Result<Vec<f64>> {
        self.check_model(scheduler)?;
        let model = self.model;
        let sigma_min = model.sigma_min();
        let sigma_max = model.sigma_max();
        let steps = self.steps as f64;
        let mut sigmas = match scheduler {
            Scheduler::Discrete => self.map_ramp(|ramp| model.sigma(MAX_TIMESTEP * (1.0 - ramp))),
            Scheduler::Karras => self.karras(),
            Scheduler::Exponential => {
                self.map_ramp(|ramp| lerp(sigma_max.ln(), sigma_min.ln(), ramp).exp())
            }
            Scheduler::KlOptimal => {
                self.map_ramp(|ramp| lerp(sigma_max.atan(), sigma_min.atan(), ramp).tan())
            }
            Scheduler::Ays => self.map_steps(|step| log_linear_interp(self.ays, step / steps)),
            Scheduler::Gits => self.gits(),
            Scheduler::SgmUniform => self.map_time(|t| model.sigma(MAX_TIMESTEP * t)),
            Scheduler::Simple => self.simple(),
            Scheduler::Smoothstep => {
                self.map_time(|t| model.sigma((MAX_TIMESTEP * t * t * (3.0 - 2.0 * t)).round()))
            }
            Scheduler::Lcm => self.lcm(),
            Scheduler::Beta => self.beta()?,
            Scheduler::Flux => self.flux(),
            Scheduler::Flux1 => self.flux1(),
            Scheduler::Flux2 => self.flux2(),
            Scheduler::Linear => self.map_time(|t| t),
            Scheduler::Ltx2 => self.ltx2(),
            Scheduler::LogitNormal => self.logit_normal(),
            Scheduler::BongTangent => self.bong_tangent(),
        };
        sigmas.push(0.0);
        Ok(sigmas)
    }

    fn check_model(&self, scheduler: Scheduler) -> Result<()> {
        let is_flow = self.model.prediction.is_flow();
        let problem = match scheduler {
            Scheduler::Ays | Scheduler::Gits if is_flow => "has no sigmas for a flow model",
            Scheduler::Flux1 | Scheduler::Linear if !is_flow => "is only for flow models",
            _ => return Ok(()),
        };
        Err(Error::setting(
            "scheduler",
            format!("{scheduler} {problem}"),
        ))
    }

    /// Evaluates `sigma` at each step's index.
    fn map_steps(&self, sigma: impl Fn(f64) -> f64) -> Vec<f64> {
        (0..self.steps).map(|step| sigma(step as f64)).collect()
    }

    /// Evaluates `sigma` on a ramp from 0 to 1 inclusive.
    fn map_ramp(&self, sigma: impl Fn(f64) -> f64) -> Vec<f64> {
        let last_step = (self.steps as f64 - 1.0).max(1.0);
        self.map_steps(|step| sigma(step / last_step))
    }

    /// Evaluates `sigma` at times from 1 down to one step short of 0.
    fn map_time(&self, sigma: impl Fn(f64) -> f64) -> Vec<f64> {
        self.map_steps(|step| sigma(1.0 - step / self.steps as f64))
    }

    fn karras(&self) -> Vec<f64> {
        const RHO: i32 = 7;
        let min_inv_rho = self.model.sigma_min().powf(1.0 / f64::from(RHO));
        let max_inv_rho = self.model.sigma_max().powf(1.0 / f64::from(RHO));
        self.map_ramp(|ramp| lerp(max_inv_rho, min_inv_rho, ramp).powi(RHO))
    }

    fn gits(&self) -> Vec<f64> {
        let table: Vec<f32> = GITS[self.steps.clamp(2, 20) - 2]
            .iter()
            .map(|&index| GITS_SIGMAS[usize::from(index)])
            .collect();
        self.map_steps(|step| log_linear_interp(&table, step / self.steps as f64))
    }

    fn simple(&self) -> Vec<f64> {
        // In f32, as in stable-diffusion.cpp, because the rounding selects the timestep.
        let stride = 1000.0 / self.steps as f32;
        self.map_steps(|step| {
            let offset = (step as f32 * stride).floor();
            self.model.sigma(MAX_TIMESTEP - f64::from(offset))
        })
    }

    fn lcm(&self) -> Vec<f64> {
        self.map_steps(|step| {
            let distilled_step = (50.0 * step / self.steps as f64).floor();
            self.model.sigma(MAX_TIMESTEP - 20.0 * distilled_step)
        })
    }

    fn beta(&self) -> Result<Vec<f64>> {
        let distribution = Beta::new(self.extra.get("alpha", 0.6), self.extra.get("beta", 0.6))
            .map_err(|error| Error::setting("extra_sample_args", error))?;
        // A quantile rounds to the timestep that is the number of midpoints below it.
        let midpoint_cdfs: Vec<f64> = (0..MAX_TIMESTEP as u32)
            .map(|timestep| distribution.cdf((f64::from(timestep) + 0.5) / MAX_TIMESTEP))
            .collect();
        let mut sigmas = self.map_time(|t| {
            let timestep = midpoint_cdfs.partition_point(|&cdf| cdf <= t + 1e-12);
            self.model.sigma(timestep as f64)
        });
        sigmas.dedup();
        Ok(sigmas)
    }

    fn flux(&self) -> Vec<f64> {
        let base_shift = self.extra.get("base_shift", 0.5);
        let max_shift = self.extra.get("max_shift", 1.15);
        let mu = calculate_shift(self.latent_pixels as f64, 256.0, base_shift, max_shift);
        self.map_time(|t| time_shift(mu, t))
    }

    fn flux1(&self) -> Vec<f64> {
        // The authors count 2×2 patches.
        let tokens = self.latent_pixels as f64 / 4.0;
        let (base_shift, max_shift) = self.model.dynamic_shifts;
        let mu = calculate_shift(tokens, 256.0, base_shift, max_shift);
        self.shifted(mu, self.model.terminal_sigma)
    }

    fn flux2(&self) -> Vec<f64> {
        let seq_len = self.latent_pixels as f64;
        let mu_200_steps = 0.000_169_27 * seq_len + 0.456_666_66;
        let mu_10_steps = 8.738_095_24e-5 * seq_len + 1.898_333_33;
        let mu = if seq_len > 4300.0 {
            mu_200_steps
        } else {
            let weight = (self.steps as f64 - 10.0) / 190.0;
            lerp(mu_10_steps, mu_200_steps, weight)
        };
        self.map_time(|t| time_shift(mu, t))
    }

    fn ltx2(&self) -> Vec<f64> {
        let base_shift = self.extra.get("base_shift", 0.95);
        let max_shift = self.extra.get("max_shift", 2.05);
        let mu = calculate_shift(self.latent_pixels as f64, 1024.0, base_shift, max_shift);
        let stretches = self.extra.get("stretch", 1.0) != 0.0;
        self.shifted(mu, stretches.then(|| self.extra.get("terminal", 0.1)))
    }

    /// Even times, shifted by `mu`, and stretched so that the last step's sigma is `terminal`.
    fn shifted(&self, mu: f64, terminal: Option<f64>) -> Vec<f64> {
        let Some(terminal) = terminal.filter(|_| self.steps > 1) else {
            return self.map_time(|t| time_shift(mu, t));
        };
        let stretch = (1.0 - terminal) / (1.0 - time_shift(mu, 1.0 / self.steps as f64));
        self.map_time(|t| 1.0 - (1.0 - time_shift(mu, t)) * stretch)
    }

    fn logit_normal(&self) -> Vec<f64> {
        let mut mean = self.extra.get("mu", 0.0);
        if self.extra.get("resolution_aware", 1.0) != 0.0 {
            mean += 0.5 * (self.latent_pixels as f64 / 1024.0).ln();
        }
        let std = self.extra.get("std", 1.75);
        let logit_min = self.extra.get("logsnr_min", -15.0) / 2.0;
        let logit_max = self.extra.get("logsnr_max", 18.0) / 2.0;
        self.map_time(|t| {
            let logit = mean + std * Normal::standard().inverse_cdf(t);
            // Not `clamp`, which panics if the user's bounds are in the wrong order.
            let logit = logit.max(logit_min).min(logit_max);
            1.0 / (1.0 + (-logit).exp())
        })
    }

    fn bong_tangent(&self) -> Vec<f64> {
        let sigma_min = self.model.sigma_min();
        let sigma_max = self.model.sigma_max();
        let sigma_mid = (sigma_min + sigma_max) / 2.0;
        let points = self.steps + 2;
        let split = points * 3 / 5;
        let mut sigmas = Vec::new();
        // The first arc's last point is left out, because the second arc starts there.
        for weight in arctan_ramp(split, split, points).take(split - 1) {
            sigmas.push(lerp(sigma_max, sigma_mid, weight));
        }
        for weight in arctan_ramp(points - split, 0, points) {
            sigmas.push(lerp(sigma_mid, sigma_min, weight));
        }
        sigmas.truncate(self.steps);
        sigmas
    }
}

/// The μ of the time shift: linear from `base_shift` at `base_seq_len` to `max_shift` at 4096.
fn calculate_shift(seq_len: f64, base_seq_len: f64, base_shift: f64, max_shift: f64) -> f64 {
    let weight = (seq_len - base_seq_len) / (4096.0 - base_seq_len);
    lerp(base_shift, max_shift, weight)
}

/// Reads a table at `fraction` of its length, interpolating the logarithms of its entries.
fn log_linear_interp(table: &[f32], fraction: f64) -> f64 {
    let position = fraction * (table.len() - 1) as f64;
    let before = f64::from(table[position.floor() as usize]).ln();
    let after = f64::from(table[position.ceil() as usize]).ln();
    lerp(before, after, position.fract()).exp()
}

/// `count` weights from 0 to 1 along an arctangent that is steepest at the index `pivot`. `points`
/// is the length of the whole schedule, and sets the slope.
fn arctan_ramp(count: usize, pivot: usize, points: usize) -> impl Iterator<Item = f64> {
    let angle = move |index: usize| (8.0 * (pivot as f64 - index as f64) / points as f64).atan();
    (0..count).map(move |index| (angle(index) - angle(0)) / (angle(count - 1) - angle(0)))
}

/// The step at which img2img starts for `strength`. At least one step is left to run.
pub(crate) fn first_step(steps: usize, strength: f32) -> usize {
    let last_step = steps - 1;
    last_step - ((steps as f32 * strength) as usize).min(last_step)
}

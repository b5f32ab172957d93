//! The public entry to the schedulers, which validates its input.

use super::extra_args::ExtraSampleArgs;
use super::noise_model::NoiseModel;
use super::schedule::{Schedule, Scheduler};
use super::tables::AYS_SD1;
use crate::error::{Error, Result};

/// Far more than any use, and few enough that a mistake does not exhaust the memory.
const MAX_STEPS: usize = 100_000;

/// The optional inputs of [`Scheduler::sigmas_with`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SchedulerOptions {
    latent_pixels: Option<usize>,
    ays_table: Option<Vec<f32>>,
    extra_sample_args: String,
}

impl SchedulerOptions {
    /// The latent's width and height, which is the image's divided by the VAE's scale. The
    /// schedulers that depend on the size need it: `Flux`, `Flux1`, `Flux2`, `Ltx2` and
    /// `LogitNormal`.
    pub fn latent_size(mut self, width: usize, height: usize) -> Self {
        self.latent_pixels = Some(width.saturating_mul(height));
        self
    }

    /// The falling sigmas that [`Scheduler::Ays`] interpolates. The default is [`AYS_SD1`].
    pub fn ays_table(mut self, table: impl Into<Vec<f32>>) -> Self {
        self.ays_table = Some(table.into());
        self
    }

    /// Settings of particular schedulers, as `key=value,key=value`. The keys of samplers and of
    /// other schedulers are ignored, and an unknown key is an error.
    ///
    /// | Scheduler | Keys and defaults |
    /// |---|---|
    /// | `Beta` | `alpha=0.6`, `beta=0.6` |
    /// | `Flux` | `base_shift=0.5`, `max_shift=1.15` |
    /// | `Ltx2` | `base_shift=0.95`, `max_shift=2.05`, `stretch=true`, `terminal=0.1` |
    /// | `LogitNormal` | `mu=0`, `std=1.75`, `resolution_aware=true` |
    /// | `LogitNormal` | `logsnr_min=-15`, `logsnr_max=18` |
    pub fn extra_sample_args(mut self, args: impl Into<String>) -> Self {
        self.extra_sample_args = args.into();
        self
    }
}

impl Scheduler {
    /// [`sigmas_with`](Self::sigmas_with) with the default options.
    pub fn sigmas(self, model: &NoiseModel, steps: usize) -> Result<Vec<f64>> {
        self.sigmas_with(model, steps, &SchedulerOptions::default())
    }

    /// One falling sigma for each step, then zero.
    ///
    /// # Errors
    ///
    /// [`Error::Setting`] if `steps` is not from 1 to 100,000, an option is invalid, the scheduler
    /// does not support the model, or it depends on a latent size that was not given.
    pub fn sigmas_with(
        self,
        model: &NoiseModel,
        steps: usize,
        options: &SchedulerOptions,
    ) -> Result<Vec<f64>> {
        if !(1..=MAX_STEPS).contains(&steps) {
            let problem = format!("it must be from 1 to {MAX_STEPS}, not {steps}");
            return Err(Error::setting("steps", problem));
        }
        let extra = ExtraSampleArgs::parse(&options.extra_sample_args)?;
        let latent_pixels = options.latent_pixels.unwrap_or(0);
        if latent_pixels == 0 && self.needs_latent_size(&extra) {
            let problem = format!(
                "{self} depends on the latent's size: set a positive one in `SchedulerOptions`"
            );
            return Err(Error::setting("latent_size", problem));
        }
        let ays = options.ays_table.as_deref().unwrap_or(AYS_SD1);
        check_ays_table(ays)?;
        let schedule = Schedule {
            model,
            ays,
            steps,
            latent_pixels,
            extra: &extra,
        };
        let sigmas = schedule.sigmas(self)?;
        // An extreme size or shift overflows the time shift.
        if sigmas.iter().any(|sigma| !sigma.is_finite()) {
            let problem = format!("{self} has no finite sigmas for this size and these arguments");
            return Err(Error::setting("scheduler", problem));
        }
        Ok(sigmas)
    }

    fn needs_latent_size(self, extra: &ExtraSampleArgs) -> bool {
        match self {
            Self::Flux | Self::Flux1 | Self::Flux2 | Self::Ltx2 => true,
            Self::LogitNormal => extra.get("resolution_aware", 1.0) != 0.0,
            _ => false,
        }
    }
}

fn check_ays_table(table: &[f32]) -> Result<()> {
    let is_positive = table.iter().all(|&sigma| sigma.is_finite() && sigma > 0.0);
    if table.len() >= 2 && is_positive && table.is_sorted_by(|a, b| a > b) {
        return Ok(());
    }
    let problem = "it must have at least two finite, positive, falling sigmas";
    Err(Error::setting("ays_table", problem))
}

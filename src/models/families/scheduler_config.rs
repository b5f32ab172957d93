//! The `scheduler_config.json` of a diffusers folder: how the denoiser was trained, and how its
//! authors sample it.

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::models::defaults::Defaults;
use crate::sampling::{Prediction, Sampler, Scheduler};
use crate::weights::{Checkpoint, Schema};

const SCHEMA: Schema = Schema {
    fixed: &[
        ("invert_sigmas", "false"),
        ("num_train_timesteps", "1000"),
        ("original_inference_steps", "50"),
        ("rho", "7"),
        ("thresholding", "false"),
        ("time_shift_type", "\"exponential\""),
    ],
    // These tune diffusers' own solvers, in whose place a sampler runs. Its Stable Diffusion
    // pipelines turn `clip_sample` off whatever the file says.
    ignored: "clip_sample clip_sample_range corrector_order disable_corrector \
              dynamic_thresholding_ratio euler_at_final final_sigmas_type \
              interpolation_type lambda_min_clipped lower_order_final noise_sampler_seed \
              predict_x0 predictor_order sample_max_value skip_prk_steps solver_order \
              solver_type steps_offset tensor_format timestep_scaling variance_type",
    ..Schema::EMPTY
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct SchedulerConfig {
    /// Empty if there is no such file.
    #[serde(rename = "_class_name")]
    pub class: String,
    /// The CFG scale, which the demo model states here.
    #[serde(rename = "_guidance")]
    guidance: Option<f32>,
    pub prediction_type: Option<String>,
    pub beta_schedule: Option<String>,
    pub beta_start: Option<f64>,
    pub beta_end: Option<f64>,
    pub trained_betas: Option<Vec<f64>>,
    pub rescale_betas_zero_snr: bool,
    pub set_alpha_to_one: bool,
    pub timestep_spacing: Option<Spacing>,
    pub timestep_type: Option<TimestepType>,
    algorithm_type: String,
    use_karras_sigmas: bool,
    use_exponential_sigmas: bool,
    use_beta_sigmas: bool,
    use_lu_lambdas: bool,
    sigma_schedule: Option<SigmaSchedule>,
    pub sigma_min: Option<f64>,
    pub sigma_max: Option<f64>,
    pub sigma_data: Option<f64>,
    pub shift: Option<f64>,
    pub use_dynamic_shifting: Option<bool>,
    pub base_shift: Option<f64>,
    pub max_shift: Option<f64>,
    base_image_seq_len: Option<f64>,
    max_image_seq_len: Option<f64>,
    shift_terminal: Option<f64>,
    /// These two make a multistep solver one for flows.
    use_flow_sigmas: bool,
    flow_shift: Option<f64>,
    stochastic_sampling: bool,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum Spacing {
    Leading,
    Linspace,
    Trailing,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum TimestepType {
    Discrete,
    Continuous,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum SigmaSchedule {
    Karras,
    Exponential,
}

fn label(checkpoint: &Checkpoint) -> String {
    format!("the scheduler of {}", checkpoint.label)
}

/// The error for the value of `key` in a checkpoint's scheduler.
pub(super) fn unsupported(checkpoint: &Checkpoint, key: &str) -> Error {
    let value = &checkpoint.scheduler[key];
    Error::model(
        label(checkpoint),
        format!("{key} = {value} is not supported"),
    )
}

impl SchedulerConfig {
    /// `is_flow` says whether the checkpoint's family is a rectified flow.
    pub fn of(checkpoint: &Checkpoint, is_flow: bool) -> Result<Self> {
        let config = Self::read(checkpoint, is_flow)?;
        for (key, is_unusual) in [
            (
                "base_image_seq_len",
                config.base_image_seq_len.is_some_and(|len| len != 256.0),
            ),
            (
                "max_image_seq_len",
                config.max_image_seq_len.is_some_and(|len| len != 4096.0),
            ),
            ("shift_terminal", config.shift_terminal.is_some()),
            ("use_flow_sigmas", config.use_flow_sigmas),
        ] {
            if is_unusual {
                return Err(unsupported(checkpoint, key));
            }
        }
        Ok(config)
    }

    /// For a flow whose family [applies its shifts](Self::apply_shifts).
    pub fn of_any_flow(checkpoint: &Checkpoint) -> Result<Self> {
        let config = Self::read(checkpoint, true)?;
        if config
            .shift_terminal
            .is_some_and(|sigma| !(0.0..1.0).contains(&sigma))
        {
            return Err(unsupported(checkpoint, "shift_terminal"));
        }
        if config.max_image_seq_len.unwrap_or(4096.0) == config.base_image_seq_len.unwrap_or(256.0)
        {
            return Err(unsupported(checkpoint, "max_image_seq_len"));
        }
        Ok(config)
    }

    fn read(checkpoint: &Checkpoint, is_flow: bool) -> Result<Self> {
        if checkpoint.scheduler.is_null() {
            return Ok(Self::default());
        }
        let config: Self = SCHEMA.read(&label(checkpoint), &checkpoint.scheduler)?;
        let is_for_flows =
            config.class.starts_with("FlowMatch") || (is_flow && config.use_flow_sigmas);
        if !config.class.is_empty() && is_for_flows != is_flow {
            return Err(unsupported(checkpoint, "_class_name"));
        }
        for (key, value) in [
            ("sigma_min", config.sigma_min),
            ("sigma_max", config.sigma_max),
            ("sigma_data", config.sigma_data),
            ("shift", config.shift),
            ("flow_shift", config.flow_shift),
        ] {
            if value.is_some_and(|value| value <= 0.0) {
                return Err(unsupported(checkpoint, key));
            }
        }
        Ok(config)
    }

    pub fn is_trailing(&self) -> bool {
        self.timestep_spacing == Some(Spacing::Trailing)
    }

    /// `None` for a solver that there is no sampler for, and for those that diffusers' conversion
    /// scripts write whatever the model, so that such a folder samples as its single file does.
    fn sampler(&self) -> Option<Sampler> {
        let is_sde = self.algorithm_type.starts_with("sde");
        Some(match self.class.strip_suffix("Scheduler")? {
            "FlowMatchEulerDiscrete" if self.stochastic_sampling => Sampler::Lcm,
            "EulerDiscrete" if self.scheduler().is_some() => Sampler::Euler,
            "DDIM" if self.is_trailing() => Sampler::DdimTrailing,
            "EDMEuler" => Sampler::Euler,
            "EulerAncestralDiscrete" => Sampler::EulerA,
            "HeunDiscrete" | "FlowMatchHeunDiscrete" => Sampler::Heun,
            "KDPM2Discrete" => Sampler::Dpm2,
            "LMSDiscrete" => Sampler::Lms,
            "DPMSolverMultistep" | "EDMDPMSolverMultistep" if is_sde => Sampler::Dpmpp2mSde,
            "DPMSolverMultistep" | "EDMDPMSolverMultistep" => Sampler::Dpmpp2m,
            "LCM" | "FlowMatchLCM" => Sampler::Lcm,
            "TCD" => Sampler::Tcd,
            _ => return None,
        })
    }

    fn scheduler(&self) -> Option<Scheduler> {
        if self.use_karras_sigmas || self.sigma_schedule == Some(SigmaSchedule::Karras) {
            Some(Scheduler::Karras)
        } else if self.use_exponential_sigmas
            || self.use_lu_lambdas
            || self.sigma_schedule.is_some()
        {
            Some(Scheduler::Exponential)
        } else if self.use_beta_sigmas {
            Some(Scheduler::Beta)
        } else {
            self.is_trailing().then_some(Scheduler::Simple)
        }
    }

    /// Takes over how its sigmas are shifted: by a constant, or by an amount that grows with the
    /// tokens. A token is `token_area` latent pixels.
    pub fn apply_shifts(&self, defaults: &mut Defaults, token_area: usize) {
        let model = &mut defaults.noise_model;
        let has_shift = model.prediction == Prediction::Flow;
        let shift = match self.use_dynamic_shifting {
            _ if self.use_flow_sigmas => self.flow_shift.unwrap_or(1.0),
            None => return,
            Some(false) => self.shift.unwrap_or(1.0),
            Some(true) => {
                let base_shift = self.base_shift.unwrap_or(0.5);
                let base_len = self.base_image_seq_len.unwrap_or(256.0);
                let slope = (self.max_shift.unwrap_or(1.15) - base_shift)
                    / (self.max_image_seq_len.unwrap_or(4096.0) - base_len);
                // The scheduler counts patches of four latent pixels.
                let mu = |patches: f64| {
                    base_shift + slope * (4.0 * patches / token_area as f64 - base_len)
                };
                model.dynamic_shifts = (mu(256.0), mu(4096.0));
                model.terminal_sigma = self.shift_terminal;
                defaults.scheduler = Scheduler::Flux1;
                return;
            }
        };
        model.terminal_sigma = self.shift_terminal;
        model.dynamic_shifts = (shift.ln(), shift.ln());
        if has_shift && self.shift_terminal.is_none() {
            model.shift = shift;
            defaults.scheduler = Scheduler::Simple;
        } else if shift == 1.0 && self.shift_terminal.is_none() {
            defaults.scheduler = Scheduler::Linear;
        } else {
            defaults.scheduler = Scheduler::Flux1;
        }
    }

    /// Takes over the way of sampling that it states.
    pub fn apply(&self, defaults: &mut Defaults) {
        let sampler = self.sampler();
        let scheduler = self.scheduler();
        if matches!(self.class.as_str(), "LCMScheduler" | "TCDScheduler") {
            defaults.steps = 4;
            defaults.guidance = 1.0;
        }
        defaults.guidance = self.guidance.unwrap_or(defaults.guidance);
        defaults.sampler = sampler.unwrap_or(defaults.sampler);
        defaults.scheduler = scheduler.unwrap_or(defaults.scheduler);
        if sampler.is_some() || scheduler.is_some() {
            defaults
                .reasons
                .push(format!("sampled after its {}", self.class));
        }
    }
}

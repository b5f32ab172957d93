//! What a UNet predicts and at which sigmas, from its file's marks or its folder's scheduler.

use std::f64::consts::FRAC_PI_2;

use super::scheduler_config::{SchedulerConfig, TimestepType, unsupported};
use crate::error::{Error, Result};
use crate::models::defaults::Defaults;
use crate::sampling::{NoiseModel, Prediction, Scheduler, TRAIN_TIMESTEPS, rescale_to_zero_snr};
use crate::weights::Checkpoint;

/// The last ᾱ of a schedule with zero terminal SNR, since samplers need a finite sigma. This is
/// AUTOMATIC1111's and ComfyUI's.
const LAST_ALPHA: f64 = 4.897_345_189_085_343_5e-8;

/// ᾱ as a single file holds it, or as a folder's scheduler states it.
pub(super) fn alphas_cumprod(
    checkpoint: &Checkpoint,
    config: &SchedulerConfig,
) -> Result<Vec<f64>> {
    // Some merges hold a table that is all zeros, or is no schedule at all.
    if let Some(stored) = checkpoint.marks.values("alphas_cumprod")
        && stored.len() == TRAIN_TIMESTEPS
        && stored[..TRAIN_TIMESTEPS - 1]
            .iter()
            .all(|&alpha| alpha > 0.0)
        && stored.iter().all(|alpha| (0.0..=1.0).contains(alpha))
    {
        return Ok(stored.into_iter().map(f64::from).collect());
    }
    let start = config.beta_start.unwrap_or(0.00085);
    let end = config.beta_end.unwrap_or(0.012);
    let ramp = |step: usize, from: f64, to: f64| {
        from + (to - from) * step as f64 / (TRAIN_TIMESTEPS - 1) as f64
    };
    // Nichol and Dhariwal 2021.
    let cosine = |step: usize| {
        let time = step as f64 / TRAIN_TIMESTEPS as f64;
        ((time + 0.008) / 1.008 * FRAC_PI_2).cos().powi(2)
    };
    let steps = 0..TRAIN_TIMESTEPS;
    let betas: Vec<f64> = match (&config.trained_betas, config.beta_schedule.as_deref()) {
        (Some(betas), _) => betas.clone(),
        (None, None | Some("scaled_linear")) => steps
            .map(|step| ramp(step, start.sqrt(), end.sqrt()).powi(2))
            .collect(),
        (None, Some("linear")) => steps.map(|step| ramp(step, start, end)).collect(),
        (None, Some("squaredcos_cap_v2")) => steps
            .map(|step| (1.0 - cosine(step + 1) / cosine(step)).min(0.999))
            .collect(),
        _ => return Err(unsupported(checkpoint, "beta_schedule")),
    };
    if betas.len() != TRAIN_TIMESTEPS || !betas.iter().all(|beta| (0.0..=1.0).contains(beta)) {
        let problem = "its scheduler's betas are not 1000 numbers from 0 to 1";
        return Err(Error::model(&checkpoint.label, problem));
    }
    let products = betas.iter().scan(1.0, |product, beta| {
        *product *= 1.0 - beta;
        Some(*product)
    });
    Ok(products.collect())
}

/// What the UNet predicts and what says so, if anything does.
fn stated_prediction(
    checkpoint: &Checkpoint,
    config: &SchedulerConfig,
) -> Result<Option<(Prediction, &'static str)>> {
    let marks = &checkpoint.marks;
    let is_edm = config.class.starts_with("EDM");
    let is_continuous = config.timestep_type == Some(TimestepType::Continuous);
    let configured = match config.prediction_type.as_deref() {
        Some("v_prediction") if is_edm || is_continuous => Some(Prediction::EdmV),
        Some("v_prediction") => Some(Prediction::V),
        Some("epsilon") | None if is_edm => Some(Prediction::Edm),
        Some("epsilon") => Some(Prediction::Eps),
        None => None,
        Some(_) => return Err(unsupported(checkpoint, "prediction_type")),
    };
    Ok(
        if marks.contains("edm_vpred.sigma_max") || marks.contains("edm_vpred.sigma_min") {
            Some((Prediction::EdmV, "its edm_vpred tensors"))
        } else if marks.contains("edm_mean") || marks.contains("edm_std") {
            Some((Prediction::Edm, "its edm_mean and edm_std tensors"))
        } else if marks.contains("v_pred") {
            Some((Prediction::V, "its v_pred tensor"))
        } else if let Some(prediction) = configured {
            Some((prediction, "its scheduler"))
        } else if marks.header_says_v_prediction() {
            Some((Prediction::V, "its header"))
        } else {
            None
        },
    )
}

/// Sets the noise model of a UNet's `defaults`.
pub(super) fn apply(
    checkpoint: &Checkpoint,
    config: &SchedulerConfig,
    defaults: &mut Defaults,
) -> Result<()> {
    let stated = stated_prediction(checkpoint, config)?;
    let prediction = stated.map_or(Prediction::Eps, |(prediction, _)| prediction);
    if let Some((_, source)) = stated.filter(|_| prediction != Prediction::Eps) {
        defaults
            .reasons
            .push(format!("predicts {prediction} by {source}"));
    }
    if prediction == Prediction::Edm {
        defaults.scheduler = Scheduler::Karras;
    }

    let mut alphas = alphas_cumprod(checkpoint, config)?;
    let last = TRAIN_TIMESTEPS - 1;
    let is_marked = checkpoint.marks.contains("ztsnr") || config.rescale_betas_zero_snr;
    if is_marked && alphas[last] > 2.0 * LAST_ALPHA {
        alphas = rescale_to_zero_snr(&alphas);
    }
    if alphas[last] == 0.0 {
        alphas[last] = LAST_ALPHA;
        defaults.reasons.push("has zero terminal SNR".into());
    }

    let marked_sigma = |name: &str| match checkpoint.marks.values(name).as_deref() {
        None => Ok(None),
        Some(&[sigma]) if sigma > 0.0 && sigma.is_finite() => Ok(Some(f64::from(sigma))),
        _ => Err(Error::model(
            &checkpoint.label,
            format!("the tensor {name} is not a sigma"),
        )),
    };
    let mut model = NoiseModel::new(prediction).with_alphas_cumprod_unchecked(&alphas);
    model.stated_sigma_min = marked_sigma("edm_vpred.sigma_min")?.or(config.sigma_min);
    model.stated_sigma_max = marked_sigma("edm_vpred.sigma_max")?.or(config.sigma_max);
    model.stated_sigma_data = config.sigma_data;
    defaults.noise_model = model;
    Ok(())
}

//! What the families with a UNet have in common.

use crate::error::{Error, Result};
use crate::models::blocks::sinusoids;
use crate::models::codec::Space;
use crate::models::config::Config;
use crate::models::control_net::ControlNet;
use crate::models::unet::Inputs;
use crate::models::{Codec, Condition, Defaults, Denoiser, Guides, Model, Predictor, TextEncoder, UNet, UNetConfig};
use crate::ops::{Array, Ops};
use crate::plan::{Device, Module, Tracer};
use crate::sampling::{NoiseModel, Prediction, Sampler, Scheduler, TRAINED_STEPS, alphas_cumprod};
use crate::weights::{Checkpoint, Part};

/// Of every latent here. A UNet's further inputs and outputs are more latents, or a mask.
pub(super) const CHANNELS: usize = 4;

/// A model that lacks only its text encoder.
pub(super) struct Base {
    pub config: UNetConfig,
    pub defaults: Defaults,
    denoiser: SteeredUNet,
    pub codec: Codec,
}

impl Base {
    pub fn load(family: &'static str, checkpoint: &Checkpoint, latent_scale: f32) -> Result<Self> {
        let weights = &checkpoint.parts[&Part::Denoiser];
        let config = UNetConfig::of(weights)?;
        let unet = UNet::load(&config, &weights.params())?;
        let control = checkpoint.parts.get(&Part::ControlNet).map(|weights| {
            let control = ControlNet::load(weights)?;
            if control.descent.matches(&unet.descent) {
                Ok(control)
            } else {
                Err(weights.error(format!("this ControlNet is not for {family}")))
            }
        });
        let codec = Codec::load(checkpoint, Space::Scaled { channels: CHANNELS, shift: 0.0, scale: latent_scale })?;
        let (scale, scheduler) = (codec.geometry()?.0, &checkpoint.scheduler);
        let trailing = scheduler["timestep_spacing"] == "trailing";
        let mut defaults = Defaults {
            size: (config.sample_size.at(0) * scale).clamp(64, 4096) as u32,
            guidance: scheduler["_guidance"].as_f64().unwrap_or(7.0) as f32,
            noise: noise_model(checkpoint)?,
            multiple: (scale << (config.block_out_channels.len() - 1).clamp(3, 8)) as u32,
            inpaints: config.in_channels == 2 * CHANNELS + 1,
            controlled: control.is_some(),
            ..Defaults::new(family, scale, CHANNELS)
        };
        if trailing {
            defaults.scheduler = Scheduler::Simple;
            defaults.sampler =
                if scheduler["_class_name"] == "EulerDiscreteScheduler" { Sampler::Euler } else { Sampler::EulerA };
        }
        Ok(Self { denoiser: SteeredUNet { unet, control: control.transpose()?, scale }, config, defaults, codec })
    }

    /// [`Base::load`] for a model that makes pictures.
    pub fn for_pictures(family: &'static str, checkpoint: &Checkpoint, latent_scale: f32) -> Result<Self> {
        let base = Self::load(family, checkpoint, latent_scale)?;
        let (inputs, outputs) = (base.config.in_channels, base.config.out_channels);
        if outputs != CHANNELS || !(inputs == CHANNELS || base.defaults.inpaints) {
            let problem = format!(
                "its UNet takes {inputs} channels and gives {outputs}, as for pix2pix or depth, which rushlight does not run"
            );
            return Err(checkpoint.parts[&Part::Denoiser].error(problem));
        }
        Ok(base)
    }

    /// The defaults of a model from adversarial diffusion distillation (Sauer et al. 2023).
    pub fn turbo(&mut self, family: &'static str) {
        self.defaults = Defaults {
            family,
            size: 512,
            steps: 4,
            guidance: 1.0,
            scheduler: Scheduler::Simple,
            ..self.defaults.clone()
        };
    }

    pub fn with_text(self, text: TextEncoder) -> Model {
        Model { defaults: self.defaults, probe: None, text, denoiser: Box::new(self.denoiser), codec: self.codec }
    }
}

/// ᾱ as a folder's scheduler states it, or as a single file holds it.
pub(super) fn alphas(checkpoint: &Checkpoint) -> Vec<f64> {
    let stored = checkpoint.extras.get("alphas_cumprod").filter(|alphas| alphas.dims() == [TRAINED_STEPS]);
    let stored =
        stored.and_then(|alphas| alphas.to_vec().ok()).filter(|alphas| alphas.iter().all(|&a| a > 0.0 && a <= 1.0));
    let beta = |key, default| checkpoint.scheduler[key].as_f64().unwrap_or(default);
    match stored {
        Some(alphas) => alphas.into_iter().map(f64::from).collect(),
        None => alphas_cumprod(beta("beta_start", 0.00085), beta("beta_end", 0.012)),
    }
}

/// A folder states its prediction type. A single file may hold a tensor that marks it.
fn noise_model(checkpoint: &Checkpoint) -> Result<NoiseModel> {
    let (scheduler, marked) = (&checkpoint.scheduler, |name| checkpoint.extras.contains_key(name));
    let unsupported =
        |key| Error::model(&checkpoint.label, format!("its scheduler's {key} = {} is not supported", scheduler[key]));
    let prediction = match scheduler["prediction_type"].as_str() {
        Some("v_prediction") => Prediction::V,
        None if marked("v_pred") => Prediction::V,
        None if marked("edm_vpred.sigma_max") => Prediction::EdmV,
        Some("epsilon") | None => Prediction::Eps,
        Some(_) => return Err(unsupported("prediction_type")),
    };
    if scheduler["beta_schedule"].as_str().is_some_and(|schedule| schedule != "scaled_linear") {
        return Err(unsupported("beta_schedule"));
    }
    if scheduler["_class_name"].as_str().is_some_and(|name| name.starts_with("EDM")) {
        return Err(unsupported("_class_name"));
    }
    Ok(NoiseModel::new(prediction).with_alphas(&alphas(checkpoint)))
}

struct SteeredUNet {
    unet: UNet,
    control: Option<ControlNet>,
    /// Pixels to a latent cell.
    scale: usize,
}

impl SteeredUNet {
    /// SDXL's vector: the pooled text, then the original size, the crop's corner and the target size (Podell et al. 2023).
    fn vector(&self, pooled: Array, size: [usize; 2]) -> Option<Array> {
        let width = self.unet.descent.vector_width()?.checked_sub(pooled.width())? / 6;
        let [height, breadth] = size.map(|side| (side * self.scale) as f64);
        let sizes =
            [height, breadth, 0.0, 0.0, height, breadth].map(|value| sinusoids(value, width).repeated(pooled.dims[0]));
        Some(Array::concat(std::iter::once(&pooled).chain(&sizes), 1))
    }
}

impl Predictor for SteeredUNet {
    fn start<'a>(&'a self, device: &'a dyn Device, conditions: &[&Condition], guides: &Guides) -> Result<Denoiser<'a>> {
        let (tracer, batch, Condition { context, pooled }) =
            (Tracer::new(Module::Denoiser).wrapping(guides.wraps), conditions.len(), Condition::batch(conditions));
        let (descent, constant) = (&self.unet.descent, |array: &Array| tracer.constant(array.repeated(batch)));
        let mut inputs = Inputs {
            latent: tracer.input(&[batch, guides.size[0], guides.size[1], self.unet.out_channels()]),
            time: tracer.input(&[batch, descent.embed_time(0.0).width()]),
            context: tracer.constant(context),
            vector: pooled.and_then(|pooled| self.vector(pooled, guides.size)).map(|vector| tracer.constant(vector)),
        };
        let plain = inputs.clone();
        inputs.latent =
            guides.references.iter().try_fold(inputs.latent, |latent, picture| constant(picture).concat(&latent, 3))?;
        inputs.latent =
            guides.inpaint.iter().try_fold(inputs.latent, |latent, masked| latent.concat(&constant(masked), 3))?;
        let prediction =
            self.unet.predict(&inputs, |skips| match self.control.as_ref().zip(guides.control.as_ref()) {
                Some((control, (picture, strength))) => tracer.within(Module::ControlNet, || {
                    control.steer(
                        &plain,
                        &constant(picture),
                        |width| tracer.constant(Array::filled(&[1, width], *strength)),
                        &skips,
                    )
                }),
                None => Ok(skips),
            })?;
        let mut session = device.start(tracer.finish(&[&prediction]))?;
        Ok(Box::new(move |latent, timestep| {
            session.run_one(&[&latent.repeated(batch), &descent.embed_time(timestep).repeated(batch)])
        }))
    }
}

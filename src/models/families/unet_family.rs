//! What the families with a UNet have in common.

use crate::error::{Error, Result};
use crate::models::autoencoder::{Autoencoders, LatentFormat};
use crate::models::conditioning::{Conditions, DenoiserInputs};
use crate::models::config::Config;
use crate::models::control_net::ControlNet;
use crate::models::defaults::Defaults;
use crate::models::denoiser::{Denoiser, DenoiserNetwork};
use crate::models::embeddings::timestep_embedding;
use crate::models::model::{Model, TextEncoder};
use crate::models::unet::{UNet, UNetInputs};
use crate::models::unet_config::UNetConfig;
use crate::ops::{Array, Ops, Size};
use crate::plan::{Module, Runtime, Traced, Tracer};
use crate::sampling::{
    NoiseModel, Prediction, Sampler, Scheduler, TRAIN_TIMESTEPS, alphas_cumprod,
};
use crate::weights::{Checkpoint, Part};

/// A UNet's further inputs and outputs are more latents, or a mask.
pub(super) const LATENT_CHANNELS: usize = 4;

/// A model that lacks only its text encoder.
pub(super) struct UNetModel {
    pub config: UNetConfig,
    pub defaults: Defaults,
    denoiser: ControlledUNet,
    autoencoders: Autoencoders,
}

impl UNetModel {
    pub fn load(
        family: &'static str,
        checkpoint: &Checkpoint,
        scaling_factor: f32,
    ) -> Result<Self> {
        let weights = &checkpoint.parts[&Part::Denoiser];
        let config = UNetConfig::of(weights)?;
        let unet = UNet::load(&config, &weights.params())?;
        let mut control_net = None;
        if let Some(weights) = checkpoint.parts.get(&Part::ControlNet) {
            let network = ControlNet::load(&UNetConfig::of(weights)?, &weights.params())?;
            if !network.encoder.matches(&unet.encoder) {
                return Err(weights.error(format!("this ControlNet is not for {family}")));
            }
            control_net = Some(network);
        }
        let format = LatentFormat::Scaled {
            shift: 0.0,
            scale: scaling_factor,
        };
        let autoencoders = Autoencoders::load(checkpoint, LATENT_CHANNELS, format)?;
        let vae_scale_factor = autoencoders.best()?.scale_factor();
        let downsamplers = config.block_out_channels.len() - 1;
        let scheduler = &checkpoint.scheduler;
        let mut defaults = Defaults {
            size: (config.sample_size.at(0) * vae_scale_factor).clamp(64, 4096) as u32,
            guidance: scheduler["_guidance"].as_f64().unwrap_or(7.0) as f32,
            noise_model: noise_model(checkpoint)?,
            size_multiple: (vae_scale_factor << downsamplers.clamp(3, 8)) as u32,
            is_inpainting: config.in_channels == 2 * LATENT_CHANNELS + 1,
            has_control_net: control_net.is_some(),
            ..Defaults::new(family, vae_scale_factor, LATENT_CHANNELS)
        };
        if scheduler["timestep_spacing"] == "trailing" {
            defaults.scheduler = Scheduler::Simple;
            if scheduler["_class_name"] == "EulerDiscreteScheduler" {
                defaults.sampler = Sampler::Euler;
            }
        }
        Ok(Self {
            config,
            defaults,
            denoiser: ControlledUNet {
                unet,
                control_net,
                vae_scale_factor,
            },
            autoencoders,
        })
    }

    /// [`UNetModel::load`] for a model that generates images.
    pub fn load_generator(
        family: &'static str,
        checkpoint: &Checkpoint,
        scaling_factor: f32,
    ) -> Result<Self> {
        let model = Self::load(family, checkpoint, scaling_factor)?;
        let inputs = model.config.in_channels;
        let outputs = model.config.out_channels;
        if outputs == LATENT_CHANNELS && (inputs == outputs || model.defaults.is_inpainting) {
            return Ok(model);
        }
        Err(checkpoint.parts[&Part::Denoiser].error(format!(
            "its UNet takes {inputs} channels and gives {outputs}, as for pix2pix or depth, \
             which rushlight does not run"
        )))
    }

    /// The defaults of a model from adversarial diffusion distillation (Sauer et al. 2023).
    pub fn use_turbo_defaults(&mut self, family: &'static str) {
        self.defaults.family = family;
        self.defaults.size = 512;
        self.defaults.steps = 4;
        self.defaults.guidance = 1.0;
        self.defaults.scheduler = Scheduler::Simple;
    }

    pub fn with_text_encoder(self, text_encoder: TextEncoder) -> Model {
        Model {
            defaults: self.defaults,
            probe: None,
            text_encoder,
            denoiser: Denoiser::new(self.denoiser),
            autoencoders: self.autoencoders,
        }
    }
}

/// ᾱ as a single file holds it, or as a folder's scheduler states it.
pub(super) fn checkpoint_alphas(checkpoint: &Checkpoint) -> Vec<f64> {
    if let Some(stored) = checkpoint.extras.get("alphas_cumprod")
        && stored.dims() == [TRAIN_TIMESTEPS]
        && let Ok(alphas) = stored.to_vec()
        && alphas.iter().all(|&alpha| alpha > 0.0 && alpha <= 1.0)
    {
        return alphas.into_iter().map(f64::from).collect();
    }
    let beta = |key, default| checkpoint.scheduler[key].as_f64().unwrap_or(default);
    alphas_cumprod(beta("beta_start", 0.00085), beta("beta_end", 0.012))
}

/// A folder states its prediction type. A single file may hold a tensor that marks it.
fn noise_model(checkpoint: &Checkpoint) -> Result<NoiseModel> {
    let option = |key: &str| checkpoint.scheduler[key].as_str();
    let unsupported = |key: &str| {
        let value = &checkpoint.scheduler[key];
        let problem = format!("its scheduler's {key} = {value} is not supported");
        Error::model(&checkpoint.label, problem)
    };
    let prediction = match option("prediction_type") {
        Some("v_prediction") => Prediction::V,
        None if checkpoint.extras.contains_key("v_pred") => Prediction::V,
        None if checkpoint.extras.contains_key("edm_vpred.sigma_max") => Prediction::EdmV,
        Some("epsilon") | None => Prediction::Eps,
        Some(_) => return Err(unsupported("prediction_type")),
    };
    if option("beta_schedule").is_some_and(|schedule| schedule != "scaled_linear") {
        return Err(unsupported("beta_schedule"));
    }
    if option("_class_name").is_some_and(|name| name.starts_with("EDM")) {
        return Err(unsupported("_class_name"));
    }
    Ok(NoiseModel::new(prediction).with_alphas_cumprod_unchecked(&checkpoint_alphas(checkpoint)))
}

/// A UNet, and any ControlNet that runs within its graph.
struct ControlledUNet {
    unet: UNet,
    control_net: Option<ControlNet>,
    vae_scale_factor: usize,
}

impl ControlledUNet {
    /// SDXL's micro-conditioning: the pooled text, then the original size, the crop's corner and
    /// the target size (Podell et al. 2023).
    fn add_time_ids(&self, pooled: Array, latent_size: Size) -> Option<Array> {
        let dim = self
            .unet
            .encoder
            .vector_dim()?
            .checked_sub(pooled.width())?
            / 6;
        let batch = pooled.dims[0];
        let Size { height, width, .. } = latent_size.map_sides(|side| side * self.vae_scale_factor);
        let mut parts = vec![pooled];
        for value in [height, width, 0, 0, height, width] {
            parts.push(timestep_embedding(value as f64, dim).repeated(batch));
        }
        Some(Array::concat(&parts, 1))
    }
}

impl DenoiserNetwork for ControlledUNet {
    fn latent_channels(&self) -> usize {
        self.unet.out_channels()
    }

    fn embed_timestep(&self, timestep: f64) -> Array {
        self.unet.encoder.embed_timestep(timestep)
    }

    fn add_conditions(
        &self,
        _: &dyn Runtime,
        inputs: &DenoiserInputs,
        conditions: &mut Conditions<Array>,
    ) -> Result<()> {
        if let Some(pooled) = conditions.pooled.take() {
            conditions.pooled = self.add_time_ids(pooled, inputs.latent_size);
        }
        conditions.references.clone_from(&inputs.references);
        conditions.inpaint.clone_from(&inputs.inpaint);
        if let (Some(control_net), Some(control)) = (&self.control_net, &inputs.control) {
            conditions.control_image = Some(control.image.clone());
            conditions.control_strength = Some(control_net.strength_row(control.strength));
        }
        Ok(())
    }

    fn trace(
        &self,
        tracer: &Tracer,
        latent: &Traced,
        timestep: &Traced,
        conditions: &Conditions<Traced>,
    ) -> Result<Traced> {
        tracer.set_circular(conditions.circular);
        let control_inputs = UNetInputs {
            latent: latent.clone(),
            timestep: timestep.clone(),
            context: conditions.context.clone(),
            vector: conditions.pooled.clone(),
        };
        let mut inputs = control_inputs.clone();
        let batch = latent.dims()[0];
        for reference in &conditions.references {
            inputs.latent = Traced::concat(&[&reference.repeat_batch(batch)?, &inputs.latent], 3)?;
        }
        if let Some(inpaint) = &conditions.inpaint {
            inputs.latent = Traced::concat(&[&inputs.latent, &inpaint.repeat_batch(batch)?], 3)?;
        }
        let control = conditions
            .control_image
            .as_ref()
            .zip(conditions.control_strength.clone());
        let (Some(control_net), Some((image, strength))) = (&self.control_net, control) else {
            return self.unet.predict(&inputs, Ok);
        };
        let strength = strength.keep_f32();
        self.unet.predict(&inputs, |skips| {
            let add_residuals = || control_net.residuals(&control_inputs, image, &strength, &skips);
            tracer.in_module(Module::CONTROL_NET, add_residuals)
        })
    }
}

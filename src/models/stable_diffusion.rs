//! Stable Diffusion 1: CLIP, a UNet and a VAE.

use serde_json::Value;

use super::config::Config;
use super::{Clip, ClipConfig, Condition, Defaults, Denoiser, Model, UNet, UNetConfig, Vae, VaeConfig};
use crate::error::{Error, Result};
use crate::ops::Array;
use crate::plan::{Device, Tracer};
use crate::sampling::{AYS_SD1, AYS_SDXL, NoiseModel, Prediction, Sampler, Scheduler, TRAINED_STEPS, alphas_cumprod};
use crate::text::{Chunk, ClipTokenizer, Prompt, apply_weights, chunks};
use crate::weights::{Checkpoint, Component, Part};

struct StableDiffusion {
    defaults: Defaults,
    tokenizer: ClipTokenizer,
    clip: Clip,
    unet: UNet,
    vae: Vae,
}

pub(super) fn recognises(denoiser: &Component) -> bool {
    denoiser.has("down_blocks.0.resnets.0")
}

pub(super) fn load(checkpoint: &Checkpoint) -> Result<Box<dyn Model>> {
    let [denoiser, text, autoencoder] = [Part::Denoiser, Part::Clip, Part::Vae].map(|part| &checkpoint.parts[&part]);
    let (unet_config, clip_config, vae_config) =
        (UNetConfig::of(denoiser)?, ClipConfig::of(text)?, VaeConfig::of(autoencoder)?);
    let unet = UNet::load(&unet_config, &denoiser.params())?;
    let (clip, vae) = (Clip::load(&clip_config, &text.params())?, Vae::load(&vae_config, &autoencoder.params())?);
    let channels = unet_config.out_channels;
    if unet_config.in_channels != channels {
        let problem = format!(
            "its UNet takes {} channels: it is for inpainting or editing, which rushlight does not run",
            unet_config.in_channels
        );
        return Err(Error::model(&denoiser.label, problem));
    }
    autoencoder.expect("the VAE's number of channels", vae_config.latent_channels, channels)?;
    text.expect("the text encoder's width", clip_config.hidden_size, unet_config.cross_attention_dim)?;
    let tokenizer = match &text.vocabulary {
        Some((tokens, merges)) => ClipTokenizer::from_files(&text.label, tokens, merges)?,
        None => ClipTokenizer::standard()?,
    };
    let scheduler = checkpoint.scheduler.as_ref().unwrap_or(&Value::Null);
    let trailing = scheduler["timestep_spacing"] == "trailing";
    let defaults = Defaults {
        family: "Stable Diffusion 1",
        size: (unet_config.sample_size.at(0) * vae.scale()).clamp(64, 4096) as u32,
        steps: 20,
        guidance: scheduler["_guidance"].as_f64().unwrap_or(7.0) as f32,
        sampler: if trailing && scheduler["_class_name"] == "EulerDiscreteScheduler" {
            Sampler::Euler
        } else {
            Sampler::EulerA
        },
        scheduler: if trailing { Scheduler::Simple } else { Scheduler::Discrete },
        clip_skip: 1,
        noise: noise_model(checkpoint, scheduler)?,
        ays: if unet_config.cross_attention_dim == 2048 { AYS_SDXL } else { AYS_SD1 },
        multiple: (vae.scale() << (unet_config.block_out_channels.len() - 1).clamp(3, 8)) as u32,
        scale: vae.scale(),
        channels,
        latent_scale: vae_config.scaling_factor.unwrap_or(0.18215),
    };
    Ok(Box::new(StableDiffusion { defaults, tokenizer, clip, unet, vae }))
}

/// A folder states its noise model. A single file may hold its ᾱ, and an empty `v_pred` tensor as a flag.
fn noise_model(checkpoint: &Checkpoint, scheduler: &Value) -> Result<NoiseModel> {
    let unsupported =
        |key| Error::model(&checkpoint.label, format!("its scheduler's {key} = {} is not supported", scheduler[key]));
    let prediction = match scheduler["prediction_type"].as_str() {
        Some("v_prediction") => Prediction::V,
        None if checkpoint.extras.contains_key("v_pred") => Prediction::V,
        Some("epsilon") | None => Prediction::Eps,
        Some(_) => return Err(unsupported("prediction_type")),
    };
    if scheduler["beta_schedule"].as_str().is_some_and(|schedule| schedule != "scaled_linear") {
        return Err(unsupported("beta_schedule"));
    }
    let stored = checkpoint.extras.get("alphas_cumprod").filter(|alphas| alphas.dims() == [TRAINED_STEPS]);
    let stored =
        stored.and_then(|alphas| alphas.to_vec().ok()).filter(|alphas| alphas.iter().all(|&a| a > 0.0 && a <= 1.0));
    let beta = |key, default| scheduler[key].as_f64().unwrap_or(default);
    let alphas = match stored {
        Some(alphas) => alphas.into_iter().map(f64::from).collect(),
        None => alphas_cumprod(beta("beta_start", 0.00085), beta("beta_end", 0.012)),
    };
    Ok(NoiseModel::new(prediction).with_alphas(&alphas))
}

impl Model for StableDiffusion {
    fn defaults(&self) -> &Defaults {
        &self.defaults
    }

    fn vae(&self) -> &Vae {
        &self.vae
    }

    fn encode_prompt(&self, device: &dyn Device, prompt: &Prompt) -> Result<Condition> {
        let tracer = Tracer::default();
        let (ids, positions) = (tracer.input(&[1, Chunk::LEN]), tracer.constant(Array::indices(0..Chunk::LEN as u32)));
        let hidden = self.clip.normalise(&self.clip.hidden(&ids, &positions, prompt.clip_skip)?)?;
        let mut session = device.start(tracer.finish(&[&hidden]))?;
        let encode = |chunk: Chunk| Ok(apply_weights(session.run_one(&[&Array::indices(chunk.ids)])?, &chunk.weights));
        let encoded =
            chunks(&self.tokenizer, prompt, self.tokenizer.end)?.into_iter().map(encode).collect::<Result<Vec<_>>>()?;
        Ok(Condition { context: Array::concat(&encoded, 1) })
    }

    fn denoiser<'a>(
        &'a self,
        device: &'a dyn Device,
        conditions: &[&Condition],
        [height, width]: [usize; 2],
    ) -> Result<Denoiser<'a>> {
        let (tracer, batch) = (Tracer::default(), conditions.len());
        let latent = tracer.input(&[batch, height, width, self.defaults.channels]);
        let time = tracer.input(&self.unet.embed_time(0.0).dims);
        let context = tracer.constant(Array::concat(conditions.iter().map(|condition| &condition.context), 0));
        let prediction = self.unet.predict(&latent, &time, &context)?;
        let mut session = device.start(tracer.finish(&[&prediction]))?;
        Ok(Box::new(move |latent, timestep| {
            session.run_one(&[&Array::concat(vec![latent; batch], 0), &self.unet.embed_time(timestep)])
        }))
    }
}

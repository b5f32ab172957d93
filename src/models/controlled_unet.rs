//! A UNet as the engine's denoiser, with its further inputs and any ControlNet in its graph.

use super::conditioning::{Branch, Conditions, DenoiserInputs};
use super::control_net::{ControlInputs, ControlNet};
use super::control_union::ControlType;
use super::denoiser::DenoiserNetwork;
use super::embeddings::timestep_embedding;
use super::step_cache::CacheTracer;
use super::unet::{UNet, UNetInputs};
use super::unet_blocks::Context;
use crate::error::Result;
use crate::ops::{Array, Ops, Size};
use crate::plan::{Module, Runtime, Traced};

/// What SDXL's refiner is asked for, and steered away from, on LAION's scale of 0 to 10.
const AESTHETIC_SCORE: f64 = 6.0;
const NEGATIVE_AESTHETIC_SCORE: f64 = 2.5;

pub(super) struct ControlledUNet {
    pub unet: UNet,
    pub control_net: Option<ControlNet>,
    pub vae_scale_factor: usize,
    /// It takes an aesthetic score in place of the target size.
    pub is_refiner: bool,
    /// What the channels that are concatenated to its input are multiplied by.
    pub concat_scale: f32,
}

impl ControlledUNet {
    /// SDXL's micro-conditioning: the pooled text, then the original size, the crop's corner and
    /// the target size (Podell et al. 2023).
    fn add_time_ids(
        &self,
        pooled: &Array,
        branches: &[Branch],
        latent_size: Size,
    ) -> Option<Array> {
        let width = self
            .unet
            .encoder
            .vector_dim()?
            .checked_sub(pooled.width())?;
        let size = latent_size.map_sides(|side| side * self.vae_scale_factor);
        let sides = [size.height as f64, size.width as f64];
        let embed = |branch: &Branch| {
            let mut ids = [sides, [0.0, 0.0]].concat();
            match (self.is_refiner, branch.is_negative) {
                (false, _) => ids.extend(sides),
                (true, false) => ids.push(AESTHETIC_SCORE),
                (true, true) => ids.push(NEGATIVE_AESTHETIC_SCORE),
            }
            let embedded = ids
                .iter()
                .map(|&id| timestep_embedding(id, width / ids.len()));
            Array::concat(&Vec::from_iter(embedded), 1)
        };
        let time_ids = Array::concat(&Vec::from_iter(branches.iter().map(embed)), 0);
        Some(Array::concat([pooled, &time_ids], 1))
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
        runtime: &dyn Runtime,
        inputs: &DenoiserInputs,
        branches: &[Branch],
        conditions: &mut Conditions<Array>,
    ) -> Result<()> {
        if let Some(pooled) = conditions.pooled.take() {
            conditions.pooled = self.add_time_ids(&pooled, branches, inputs.latent_size);
        }
        conditions.guidance = self.unet.encoder.embed_guidance(inputs.distilled_guidance);
        conditions.references.clone_from(&inputs.references);
        if let Some(concat) = conditions.concat.take() {
            conditions.concat = Some(concat.map(|value| value * self.concat_scale));
        }
        if let (Some(control_net), Some(control)) = (&self.control_net, &inputs.control) {
            conditions.control_image = Some(control.image.clone());
            conditions.control_strength = Some(control_net.strength_row(control.strength));
            if let Some(union) = &control_net.union {
                // Only a plan leaves it out, and every type takes the same memory.
                let kind = control.kind.unwrap_or(ControlType::Pose);
                conditions.control_type = Some(union.embed_type(runtime, kind)?);
            }
        }
        Ok(())
    }

    fn trace(
        &self,
        cache: &mut CacheTracer,
        latent: &Traced,
        timestep: &Traced,
        conditions: &Conditions<Traced>,
    ) -> Result<Traced> {
        let tracer = cache.tracer;
        let deep_features = |features| cache.deep_features(features);
        tracer.set_circular(conditions.circular);
        let batch = latent.dims()[0];
        let control_inputs = UNetInputs {
            latent: latent.clone(),
            timestep: timestep.clone(),
            context: Context {
                text: conditions.context.clone(),
                image: conditions
                    .image_keys
                    .clone()
                    .zip(conditions.image_values.clone()),
            },
            vector: conditions.pooled.clone(),
            guidance: conditions
                .guidance
                .as_ref()
                .map(|row| row.repeat_batch(batch))
                .transpose()?,
        };
        let mut inputs = control_inputs.clone();
        for reference in &conditions.references {
            inputs.latent = Traced::concat(&[&reference.repeat_batch(batch)?, &inputs.latent], 3)?;
        }
        if let Some(concat) = &conditions.concat {
            inputs.latent = Traced::concat(&[&inputs.latent, concat], 3)?;
        }
        let control = conditions
            .control_image
            .as_ref()
            .zip(conditions.control_strength.clone());
        let (Some(control_net), Some((image, strength))) = (&self.control_net, control) else {
            return self.unet.predict(&inputs, Ok, deep_features);
        };
        let control = ControlInputs {
            image,
            strength: &strength.keep_f32(),
            kind: conditions.control_type.as_ref(),
        };
        let control = |skips: Vec<Traced>| {
            let add_residuals = || control_net.residuals(&control_inputs, control, &skips);
            tracer.in_module(Module::CONTROL_NET, add_residuals)
        };
        self.unet.predict(&inputs, control, deep_features)
    }
}

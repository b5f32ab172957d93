//! What the pipeline needs of a model, and the table of families that provide it.

use super::{Vae, stable_diffusion};
use crate::error::{Error, Result};
use crate::ops::Array;
use crate::plan::Device;
use crate::sampling::{NoiseModel, Sampler, Scheduler};
use crate::text::Prompt;
use crate::weights::{Checkpoint, Component, Part};

/// A family of models.
struct Family {
    /// Whether a denoiser's weights are this family's.
    recognises: fn(&Component) -> bool,
    /// The networks that it needs beside the denoiser.
    needs: &'static [Part],
    load: fn(&Checkpoint) -> Result<Box<dyn Model>>,
}

const FAMILIES: &[Family] = &[Family {
    recognises: stable_diffusion::recognises,
    needs: &[Part::Clip, Part::Vae],
    load: stable_diffusion::load,
}];

/// Builds the model that a checkpoint holds. This checks every name and shape, and reads no weight.
pub(crate) fn load(checkpoint: &Checkpoint) -> Result<Box<dyn Model>> {
    let refuse = |problem: String| Error::model(&checkpoint.label, problem);
    let denoiser = checkpoint.parts.get(&Part::Denoiser);
    let denoiser = denoiser
        .ok_or_else(|| refuse(format!("this is not a whole model: it holds only {}", checkpoint.contents())))?;
    let family = FAMILIES.iter().find(|family| (family.recognises)(denoiser));
    let family = family.ok_or_else(|| refuse("its denoiser is of no family that rushlight runs".into()))?;
    let missing = family.needs.iter().filter(|part| !checkpoint.parts.contains_key(part));
    let missing: Vec<String> = missing.map(|part| format!("a {part} (pass one with {})", part.option())).collect();
    if !missing.is_empty() {
        return Err(refuse(format!("it holds {}, and lacks {}", checkpoint.contents(), missing.join(" and "))));
    }
    (family.load)(checkpoint)
}

/// What a model expects, and what a request gets where it says nothing.
#[derive(Clone, Debug)]
pub(crate) struct Defaults {
    pub family: &'static str,
    /// The side of the pictures that it was trained on.
    pub size: u32,
    pub steps: u32,
    pub guidance: f32,
    pub sampler: Sampler,
    pub scheduler: Scheduler,
    pub clip_skip: u32,
    pub noise: NoiseModel,
    pub ays: &'static [f32],
    /// Width and height are rounded up to this.
    pub multiple: u32,
    /// Pixels to a latent cell, along each side.
    pub scale: usize,
    pub channels: usize,
    /// What the autoencoder's latents are multiplied by for the denoiser.
    pub latent_scale: f32,
}

/// An encoded prompt.
#[derive(Debug)]
pub(crate) struct Condition {
    /// `[1, tokens, width]`.
    pub context: Array,
}

/// Takes one noisy latent and a timestep. Gives a prediction for each condition, as a batch.
pub(crate) type Denoiser<'a> = Box<dyn FnMut(&Array, f64) -> Result<Array> + 'a>;

/// A loaded model. Latents are `[1, height, width, channels]`.
pub(crate) trait Model: Send + Sync {
    fn defaults(&self) -> &Defaults;

    fn vae(&self) -> &Vae;

    fn encode_prompt(&self, device: &dyn Device, prompt: &Prompt) -> Result<Condition>;

    /// Readies the denoiser for latents of one size, and for conditions of one length.
    fn denoiser<'a>(
        &'a self,
        device: &'a dyn Device,
        conditions: &[&Condition],
        size: [usize; 2],
    ) -> Result<Denoiser<'a>>;
}

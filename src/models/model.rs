//! What the pipeline needs of a model, whatever its family.

use super::Codec;
use crate::error::{Error, Result};
use crate::ops::Array;
use crate::plan::Device;
use crate::sampling::{AYS_SD1, Ddim, NoiseModel, Prediction, Sampler, Scheduler};
use crate::text::Prompt;
use crate::weights::Checkpoint;

/// What a model is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Task {
    /// Pictures from a prompt, and from a starting picture.
    Pictures,
    /// The same, but a starting picture is a reference that the prompt says how to change.
    Editing,
    /// Material maps from a picture.
    Materials,
    /// A normal map from a picture, as part of a [texture](crate::Engine::texture).
    Normals,
}

/// What a model expects, and what a request gets where it says nothing.
#[derive(Clone, Debug)]
pub(crate) struct Defaults {
    pub family: &'static str,
    pub task: Task,
    /// The side of the pictures that it was trained on.
    pub size: u32,
    pub steps: u32,
    pub guidance: f32,
    /// The guidance that it takes as an input, if it was distilled to.
    pub distilled_guidance: Option<f32>,
    pub sampler: Sampler,
    pub scheduler: Scheduler,
    /// `None` if no layer of CLIP's makes its context.
    pub clip_skip: Option<u32>,
    pub noise: NoiseModel,
    pub ays: &'static [f32],
    /// A materials model's fixed way of sampling.
    pub ddim: Option<Ddim>,
    /// Whether a materials model's albedo is linear light, and not sRGB.
    pub linear_albedo: bool,
    /// Width and height are rounded up to this.
    pub multiple: u32,
    /// Pixels to a latent cell, along each side.
    pub scale: usize,
    pub channels: usize,
    /// Whether the denoiser takes a mask and the masked picture as inputs.
    pub inpaints: bool,
    /// Whether it has a ControlNet.
    pub controlled: bool,
    /// Whether it has a TAESD.
    pub previews: bool,
}

impl Defaults {
    /// Stable Diffusion 1's, which the families depart from.
    pub fn new(family: &'static str, scale: usize, channels: usize) -> Self {
        Self {
            family,
            task: Task::Pictures,
            size: 512,
            steps: 20,
            guidance: 7.0,
            distilled_guidance: None,
            sampler: Sampler::EulerA,
            scheduler: Scheduler::Discrete,
            clip_skip: Some(1),
            noise: NoiseModel::new(Prediction::Eps),
            ays: AYS_SD1,
            ddim: None,
            linear_albedo: false,
            multiple: scale as u32,
            scale,
            channels,
            inpaints: false,
            controlled: false,
            previews: false,
        }
    }
}

/// An encoded prompt.
#[derive(Debug)]
pub(crate) struct Condition {
    /// `[1, tokens, width]`.
    pub context: Array,
    /// `[1, width]`, for the families that also take the prompt as a whole.
    pub pooled: Option<Array>,
}

impl Condition {
    /// Conditions of one length as a batch.
    pub(super) fn batch(conditions: &[&Self]) -> Self {
        let pooled: Option<Vec<_>> = conditions.iter().map(|condition| condition.pooled.as_ref()).collect();
        let context = Array::concat(conditions.iter().map(|condition| &condition.context), 0);
        Self { context, pooled: pooled.map(|pooled| Array::concat(pooled, 0)) }
    }
}

/// What steers a denoiser beside the prompts. Latents are `[1, height, width, channels]`.
#[derive(Default)]
pub(crate) struct Guides {
    /// The latent's height and width.
    pub size: [usize; 2],
    /// The latents of the pictures to edit, or to analyse.
    pub references: Vec<Array>,
    /// For a denoiser that inpaints: the mask, and in further channels the masked picture's latent.
    pub inpaint: Option<Array>,
    /// A ControlNet's picture, in [0, 1], and its strength.
    pub control: Option<(Array, f32)>,
    pub distilled_guidance: f32,
    /// Whether the picture is to tile, down and across.
    pub wraps: [bool; 2],
}

/// Takes one noisy latent and a timestep. Gives a prediction for each condition, as a batch.
pub(crate) type Denoiser<'a> = Box<dyn FnMut(&Array, f64) -> Result<Array> + 'a>;

/// A denoising network.
pub(crate) trait Predictor: Send + Sync {
    /// Readies it for conditions of one length.
    fn start<'a>(&'a self, device: &'a dyn Device, conditions: &[&Condition], guides: &Guides) -> Result<Denoiser<'a>>;
}

pub(crate) type TextEncoder = Box<dyn Fn(&dyn Device, &Prompt) -> Result<Condition> + Send + Sync>;

/// What `load` gives, unless the model's prompts come baked and it has no text encoders.
pub(super) fn text_encoder(checkpoint: &Checkpoint, load: impl FnOnce() -> Result<TextEncoder>) -> Result<TextEncoder> {
    let Some(baked) = checkpoint.baked.clone() else { return load() };
    Ok(Box::new(move |_, prompt| {
        let (key, kind) = (prompt.baked(), ["prompt", "negative prompt"][usize::from(prompt.negative)]);
        let unknown = || {
            Error::model(
                &baked.label,
                format!("the {kind} {:?} was not baked, or not with this clip skip and literal mode", prompt.text),
            )
        };
        let index = baked.contents.prompts.iter().position(|known| *known == key).ok_or_else(unknown)?;
        let [context, pooled] = baked.tensors_of(index).map(|weight| {
            weight
                .map(|weight| weight.to_vec().map(|data| Array::new(weight.dims(), data)).inspect(|_| weight.release()))
                .transpose()
        });
        Ok(Condition { context: context?.ok_or_else(unknown)?, pooled: pooled? })
    }))
}

/// Finds defaults that the files do not state by running the model.
pub(crate) type Probe = fn(&Model, &dyn Device) -> Result<Defaults>;

/// A loaded model.
pub(crate) struct Model {
    pub(super) defaults: Defaults,
    pub(super) probe: Option<Probe>,
    pub text: TextEncoder,
    pub denoiser: Box<dyn Predictor>,
    pub codec: Codec,
}

impl Model {
    /// Whether [`Model::defaults`] runs it.
    pub fn is_probed(&self) -> bool {
        self.probe.is_some()
    }

    pub fn defaults(&self, device: &dyn Device) -> Result<Defaults> {
        let defaults = self.probe.map_or_else(|| Ok(self.defaults.clone()), |probe| probe(self, device))?;
        Ok(Defaults { previews: self.codec.taesd.is_some(), ..defaults })
    }
}

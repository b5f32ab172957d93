//! What a denoiser is conditioned on.

use crate::ops::{Array, Circular, Size};

/// An encoded prompt, or a batch of them.
#[derive(Debug)]
pub(crate) struct Conditioning {
    /// `[batch, tokens, width]`.
    pub context: Array,
    /// `[batch, width]`, for the families that also take the prompt as a whole.
    pub pooled: Option<Array>,
}

impl Conditioning {
    pub(super) fn without_pooled(context: Array) -> Self {
        Self {
            context,
            pooled: None,
        }
    }

    /// Prompts of one length as a batch.
    pub(super) fn batch(prompts: &[&Self]) -> Self {
        let pooled: Option<Vec<_>> = prompts
            .iter()
            .map(|prompt| prompt.pooled.as_ref())
            .collect();
        Self {
            context: Array::concat(prompts.iter().map(|prompt| &prompt.context), 0),
            pooled: pooled.map(|pooled| Array::concat(pooled, 0)),
        }
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        std::iter::once(&self.context).chain(&self.pooled)
    }
}

pub(crate) struct Control {
    /// `[1, height, width, 3]` in [0, 1].
    pub image: Array,
    pub strength: f32,
}

/// What a denoiser takes beside the prompts. Latents are `[1, height, width, channels]`.
pub(crate) struct DenoiserInputs {
    pub latent_size: Size,
    /// The latents of the images to edit, or to analyse.
    pub references: Vec<Array>,
    /// For an inpainting denoiser: the mask, and in further channels the masked image's latent.
    pub inpaint: Option<Array>,
    pub control: Option<Control>,
    pub distilled_guidance: f32,
}

impl DenoiserInputs {
    pub fn new(latent_size: Size) -> Self {
        Self {
            latent_size,
            references: Vec::new(),
            inpaint: None,
            control: None,
            distilled_guidance: 0.0,
        }
    }
}

/// All that one batch's forward passes have in common: as arrays, shapes or tensors. A network sets
/// and reads the fields that concern it.
#[derive(Clone, PartialEq)]
pub(super) struct Conditions<T> {
    pub context: T,
    /// The pooled prompt, which SDXL follows with its embedded sizes.
    pub pooled: Option<T>,
    /// The embedded distilled guidance.
    pub guidance: Option<T>,
    /// A RoPE table, or learned position embeddings.
    pub positions: Option<T>,
    pub references: Vec<T>,
    pub inpaint: Option<T>,
    pub control_image: Option<T>,
    /// One row, as long as the ControlNet's widest output.
    pub control_strength: Option<T>,
    pub circular: Circular,
}

impl<T> Conditions<T> {
    pub fn new(context: T) -> Self {
        Self {
            context,
            pooled: None,
            guidance: None,
            positions: None,
            references: Vec::new(),
            inpaint: None,
            control_image: None,
            control_strength: None,
            circular: Circular::default(),
        }
    }

    /// `f` sees the fields in the same order every time.
    pub fn map<'a, U>(&'a self, mut f: impl FnMut(&'a T) -> U) -> Conditions<U> {
        Conditions {
            context: f(&self.context),
            pooled: self.pooled.as_ref().map(&mut f),
            guidance: self.guidance.as_ref().map(&mut f),
            positions: self.positions.as_ref().map(&mut f),
            references: self.references.iter().map(&mut f).collect(),
            inpaint: self.inpaint.as_ref().map(&mut f),
            control_image: self.control_image.as_ref().map(&mut f),
            control_strength: self.control_strength.as_ref().map(&mut f),
            circular: self.circular,
        }
    }
}

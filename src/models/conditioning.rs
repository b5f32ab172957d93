//! What a denoiser is conditioned on.

use super::control_union::{ControlType, EmbeddedType};
use crate::error::{Error, Result};
use crate::ops::{Array, Circular, Ops, Size};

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

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        std::iter::once(&self.context).chain(&self.pooled)
    }
}

/// One of the predictions that CFG combines.
#[derive(Clone, Copy)]
pub(crate) struct Branch<'a> {
    pub prompt: &'a Conditioning,
    pub is_negative: bool,
    /// It has zeros for the image to edit.
    pub drops_image: bool,
}

impl<'a> Branch<'a> {
    pub fn positive(prompt: &'a Conditioning) -> Self {
        Self {
            prompt,
            is_negative: false,
            drops_image: false,
        }
    }
}

/// An IP-Adapter's picture. Tokens are `[1, tokens, width]`.
pub(crate) struct ImagePrompt {
    pub tokens: Array,
    /// Those that stand for no picture.
    pub negative_tokens: Array,
    pub strength: f32,
}

pub(crate) struct Control {
    /// `[1, height, width, 3]` in [0, 1].
    pub image: Array,
    pub strength: f32,
    pub kind: Option<ControlType>,
}

/// What a denoiser takes beside the prompts. Latents are channels-last, in a batch of one.
pub(crate) struct DenoiserInputs {
    pub latent_size: Size,
    /// The latents of the images to edit, or to analyse.
    pub references: Vec<Array>,
    /// See [`Concat`](super::Concat).
    pub concat: Option<Array>,
    pub image_prompt: Option<ImagePrompt>,
    pub control: Option<Control>,
    /// CLIP's features of the picture that a video starts from, `[1, tokens, width]`.
    pub image_features: Option<Array>,
    /// Whether a video's first latent frame is a given picture's, and so has the timestep 0.
    pub has_clean_first_frame: bool,
    pub fps: u32,
    pub distilled_guidance: f32,
    /// Whether steps keep features for later ones to reuse.
    pub caches_steps: bool,
}

impl DenoiserInputs {
    pub fn new(latent_size: Size) -> Self {
        Self {
            latent_size,
            references: Vec::new(),
            concat: None,
            image_prompt: None,
            control: None,
            image_features: None,
            has_clean_first_frame: false,
            fps: 1,
            distilled_guidance: 0.0,
            caches_steps: false,
        }
    }
}

/// All that one batch's forward passes have in common: as arrays, shapes or tensors. A network sets
/// and reads the fields that concern it.
#[derive(Clone, PartialEq)]
pub(super) struct Conditions<T> {
    pub context: T,
    /// What is added to the scores of its keys.
    pub context_mask: Option<T>,
    /// The pooled prompt, which SDXL follows with its embedded sizes.
    pub pooled: Option<T>,
    /// The embedded distilled guidance.
    pub guidance: Option<T>,
    /// A RoPE table, or learned position embeddings.
    pub positions: Option<T>,
    pub references: Vec<T>,
    pub concat: Option<T>,
    /// An IP-Adapter's tokens, and the same times its strength.
    pub image_keys: Option<T>,
    pub image_values: Option<T>,
    pub control_image: Option<T>,
    /// One row, as long as the ControlNet's widest output.
    pub control_strength: Option<T>,
    pub control_type: Option<EmbeddedType<T>>,
    pub circular: Circular,
}

impl Conditions<Array> {
    /// Those that differ between `branches`, as a batch. Their prompts have one length.
    pub fn batch(branches: &[Branch], inputs: &DenoiserInputs) -> Self {
        let prompts = || branches.iter().map(|branch| branch.prompt);
        let mut conditions = Self::new(Array::concat(prompts().map(|prompt| &prompt.context), 0));
        let pooled: Option<Vec<_>> = prompts().map(|prompt| prompt.pooled.as_ref()).collect();
        conditions.pooled = pooled.map(|pooled| Array::concat(pooled, 0));
        if let Some(concat) = &inputs.concat {
            let of_branch = |branch: &Branch| {
                let kept = f32::from(!branch.drops_image);
                concat.clone().map(|value| kept * value)
            };
            let items = Vec::from_iter(branches.iter().map(of_branch));
            conditions.concat = Some(Array::concat(&items, 0));
        }
        if let Some(image) = &inputs.image_prompt {
            let tokens = branches.iter().map(|branch| {
                if branch.is_negative {
                    &image.negative_tokens
                } else {
                    &image.tokens
                }
            });
            let keys = Array::concat(tokens, 0);
            conditions.image_values = Some(keys.clone().map(|value| value * image.strength));
            conditions.image_keys = Some(keys);
        }
        conditions
    }
}

impl<T: Ops> Conditions<T> {
    /// The positions of a network that has RoPE.
    pub fn rope(&self) -> Result<T> {
        let missing = || Error::Shape("there is no RoPE table".into());
        Ok(self.positions.clone().ok_or_else(missing)?.keep_f32())
    }
}

impl<T> Conditions<T> {
    pub fn new(context: T) -> Self {
        Self {
            context,
            context_mask: None,
            pooled: None,
            guidance: None,
            positions: None,
            references: Vec::new(),
            concat: None,
            image_keys: None,
            image_values: None,
            control_image: None,
            control_strength: None,
            control_type: None,
            circular: Circular::default(),
        }
    }

    /// `f` sees the fields in the same order every time.
    pub fn map<'a, U>(&'a self, mut f: impl FnMut(&'a T) -> U) -> Conditions<U> {
        Conditions {
            context: f(&self.context),
            context_mask: self.context_mask.as_ref().map(&mut f),
            pooled: self.pooled.as_ref().map(&mut f),
            guidance: self.guidance.as_ref().map(&mut f),
            positions: self.positions.as_ref().map(&mut f),
            references: self.references.iter().map(&mut f).collect(),
            concat: self.concat.as_ref().map(&mut f),
            image_keys: self.image_keys.as_ref().map(&mut f),
            image_values: self.image_values.as_ref().map(&mut f),
            control_image: self.control_image.as_ref().map(&mut f),
            control_strength: self.control_strength.as_ref().map(&mut f),
            control_type: self.control_type.as_ref().map(|kind| EmbeddedType {
                task: f(&kind.task),
                one_hot: f(&kind.one_hot),
            }),
            circular: self.circular,
        }
    }
}

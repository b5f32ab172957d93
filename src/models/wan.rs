//! The video transformer of Wan 2.1 and 2.2 (Wan Team 2025).

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::conditioning::{Branch, Conditions, DenoiserInputs};
use super::denoiser::DenoiserNetwork;
use super::dit::patch_grid;
use super::eager::{batch_tensor, f32_tensor};
use super::embeddings::{MlpEmbedder, RopeAxis, grid_positions, rope_table, timestep_embedding};
use super::step_cache::{BlockOutputs, CacheTracer};
use super::video_blocks::{BlockInputs, Head, TextProjection, VideoBlock, VideoBlockConfig};
use crate::error::{Error, Result};
use crate::ops::reference::{channels_first, video_channels_last};
use crate::ops::{Activation, Array, AttentionConfig, Circular, Epilogue, Linear, Norm, Ops, Size};
use crate::plan::{Runtime, Traced};
use crate::weights::{Params, Weight};

const EPS: f32 = 1e-6;
/// It was trained on prompts that are padded with rows of zeros to this many, and attends to them.
pub(super) const TEXT_TOKENS: usize = 512;

/// The denoiser of Wan 2.1 and 2.2.
#[derive(Debug)]
pub struct Wan {
    head_dim: usize,
    patch_embedding: Linear,
    time_embedder: MlpEmbedder,
    time_proj: Linear,
    pub(super) text_embedder: TextProjection,
    pub(super) image_embedder: Option<ImageEmbedder>,
    blocks: Vec<VideoBlock>,
    head: Head,
}

impl Wan {
    /// Loads the weights of diffusers' `WanTransformer3DModel`, or of Wan's own files. Its sizes are
    /// taken from their shapes.
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        Self::load(&Params::new(weights))
    }

    /// Sets diffusers' `attention_head_dim`, which no shape shows. The default is 128.
    pub fn with_head_dim(self, head_dim: usize) -> Result<Self> {
        let dim = self.patch_embedding.outputs();
        if head_dim < 6 || !head_dim.is_multiple_of(2) || !dim.is_multiple_of(head_dim) {
            return Err(Error::Shape(format!(
                "{dim} features in heads of {head_dim}"
            )));
        }
        Ok(Self { head_dim, ..self })
    }

    pub(super) fn load(params: &Params) -> Result<Self> {
        let dim = params.dim("patch_embedding.bias", 0)?;
        let in_channels = params.elements("patch_embedding.weight")? / (4 * dim);
        let kernel = params.get("patch_embedding.weight", &[dim, in_channels, 1, 2, 2])?;
        let config = VideoBlockConfig {
            norm: Norm::layer_no_affine(dim, EPS),
            qk_norm_eps: EPS,
            mlp_name: "ffn",
        };
        let embedder = params.at("condition_embedder");
        let image_embedder = || ImageEmbedder::load(&embedder.at("image_embedder"), dim);
        let has_image = embedder.has_module("image_embedder.norm1", &["weight"]);
        Ok(Self {
            head_dim: 128,
            patch_embedding: Linear {
                weight: kernel.reshaped(&[dim, 4 * in_channels]),
                bias: Some(params.get("patch_embedding.bias", &[dim])?),
            },
            time_embedder: MlpEmbedder::load(&embedder.at("time_embedder"), dim, true)?,
            time_proj: Linear::load(&embedder.at("time_proj"), dim, 6 * dim)?,
            text_embedder: TextProjection::load(&embedder.at("text_embedder"), dim)?,
            image_embedder: has_image.then(image_embedder).transpose()?,
            blocks: VideoBlock::load_all(&config, params, "blocks")?,
            head: Head::load(params, dim)?,
        })
    }

    pub(super) fn in_channels(&self) -> usize {
        self.patch_embedding.inputs() / 4
    }

    /// The flow at `latent`, `[batch, channels, frames, height, width]`, and a `timestep` from 1,000
    /// down to 0. Its height and width are even.
    ///
    /// `context` is UMT5's, padded with zeros to `[batch, 512, width]`. A picture-to-video model's
    /// latent has its mask and condition as further channels. Wan 2.1's also takes CLIP's
    /// penultimate `image_features`, `[batch, tokens, width]`.
    pub fn forward(
        &self,
        latent: &Tensor,
        timestep: f64,
        context: &Tensor,
        image_features: Option<&Tensor>,
    ) -> Result<Tensor> {
        let x = video_channels_last(latent)?;
        let rope = self.rope_table(Size::of(&x.video_dims()?), Circular::default());
        let conditions = Conditions {
            positions: Some(f32_tensor(rope, latent)?),
            image_keys: image_features.cloned(),
            ..Conditions::new(context.clone())
        };
        let timestep = batch_tensor(&self.embed_timestep(timestep), latent)?;
        channels_first(&self.run(&x, &timestep, &conditions, |blocks| Ok(blocks.last))?)
    }

    /// A third of a head each for y and x, and the rest for time.
    fn rope_table(&self, latent_size: Size, circular: Circular) -> Array {
        let grid = patch_grid(latent_size);
        let side_dim = 2 * (self.head_dim / 6);
        let axis = |dim, period| RopeAxis { dim, period };
        let axes = [
            axis(self.head_dim - 2 * side_dim, None),
            axis(side_dim, circular.y.then_some(grid.height)),
            axis(side_dim, circular.x.then_some(grid.width)),
        ];
        rope_table(&grid_positions(grid), &axes, 10_000.0)
    }

    /// `cache` gives what the head takes.
    fn run<T: Ops>(
        &self,
        x: &T,
        timestep_emb: &T,
        conditions: &Conditions<T>,
        cache: impl FnOnce(BlockOutputs<T>) -> Result<T>,
    ) -> Result<T> {
        let [batch, frames, height, width, channels] = x.video_dims()?;
        let tokens = frames * (height / 2) * (width / 2);
        let images = x.reshape(&[batch * frames, height, width, channels])?;
        let patches = images.pixel_unshuffle(2)?;
        let patches = patches.reshape(&[batch, tokens, 4 * channels])?;
        let x = patches.linear(&self.patch_embedding)?.keep_f32();

        let temb = self.time_embedder.forward(timestep_emb, None)?;
        let timestep_proj = temb.activate(Activation::Silu)?.linear(&self.time_proj)?;
        let image_context = match (&self.image_embedder, &conditions.image_keys) {
            (Some(embedder), Some(features)) => Some(embedder.forward(features)?),
            (None, None) => None,
            _ => {
                let problem = "only Wan 2.1's picture-to-video models take them, and need them";
                return Err(Error::setting("image_features", problem));
            }
        };
        let context_mask = conditions.context_mask.clone().map(T::keep_f32);
        let inputs = BlockInputs {
            timestep_proj: &timestep_proj.keep_f32(),
            rope: &conditions.rope()?,
            context: &self.text_embedder.forward(&conditions.context)?,
            context_mask: context_mask.as_ref(),
            image_context: image_context.as_ref(),
            attention: AttentionConfig::new(self.patch_embedding.outputs() / self.head_dim),
        };
        let x = cache(VideoBlock::forward_all(&self.blocks, x, &inputs)?)?;

        let channels = self.latent_channels();
        let patches = self.head.forward(&x, &temb)?;
        patches
            .reshape(&[batch * frames * height / 2, width / 2, 2, 2 * channels])?
            .permute(&[0, 2, 1, 3])?
            .reshape(&[batch, frames, height, width, channels])
    }
}

/// Turns CLIP's features of the starting picture into tokens.
#[derive(Debug)]
pub(super) struct ImageEmbedder {
    /// A model that also takes the last frame has this, for both pictures' tokens.
    pos_embed: Option<Weight>,
    norm1: Norm,
    ff_in: Linear,
    ff_out: Linear,
    norm2: Norm,
}

impl ImageEmbedder {
    fn load(params: &Params, dim: usize) -> Result<Self> {
        let inputs = params.dim("norm1.weight", 0)?;
        let pos_embed = || params.get("pos_embed", &[params.dim("pos_embed", 1)?, inputs]);
        Ok(Self {
            pos_embed: params.contains("pos_embed").then(pos_embed).transpose()?,
            norm1: Norm::layer(&params.at("norm1"), inputs, 1e-5)?,
            ff_in: Linear::load(&params.at("ff.net.0.proj"), inputs, inputs)?,
            ff_out: Linear::load(&params.at("ff.net.2"), inputs, dim)?,
            norm2: Norm::layer(&params.at("norm2"), dim, 1e-5)?,
        })
    }

    pub fn inputs(&self) -> usize {
        self.ff_in.inputs()
    }

    pub fn takes_last_frame(&self) -> bool {
        self.pos_embed.is_some()
    }

    fn forward<T: Ops>(&self, features: &T) -> Result<T> {
        let mut x = features.clone();
        if let Some(pos_embed) = &self.pos_embed {
            x = x.add_broadcast(&x.parameter(pos_embed)?.repeat_batch(x.dims()[0])?)?;
        }
        x.norm(&self.norm1)?
            .linear_with(&self.ff_in, Epilogue::activation(Activation::Gelu))?
            .linear(&self.ff_out)?
            .norm(&self.norm2)
    }
}

impl DenoiserNetwork for Wan {
    fn latent_channels(&self) -> usize {
        self.head.proj_out.outputs() / 4
    }

    fn embed_timestep(&self, timestep: f64) -> Array {
        timestep_embedding(timestep, self.time_embedder.in_dim())
    }

    /// The context ends in a row of zeros, which stands for all the padding that is left out: a key
    /// whose score is raised by `ln n` counts as `n` equal keys.
    fn add_conditions(
        &self,
        runtime: &dyn Runtime,
        inputs: &DenoiserInputs,
        branches: &[Branch],
        conditions: &mut Conditions<Array>,
    ) -> Result<()> {
        let keys = conditions.context.dims[1];
        if keys < TEXT_TOKENS {
            let mut mask = Array::filled(&[1, 1, 1, keys], 0.0);
            mask.data[keys - 1] = ((TEXT_TOKENS - keys + 1) as f32).ln();
            conditions.context_mask = Some(mask);
        }
        conditions.positions = Some(if runtime.is_dry_run() {
            Array::placeholder(&[patch_grid(inputs.latent_size).positions(), self.head_dim])
        } else {
            self.rope_table(inputs.latent_size, conditions.circular)
        });
        let features = inputs.image_features.as_ref();
        conditions.image_keys = features.map(|features| features.repeated(branches.len()));
        Ok(())
    }

    fn trace(
        &self,
        cache: &mut CacheTracer,
        latent: &Traced,
        timestep: &Traced,
        conditions: &Conditions<Traced>,
    ) -> Result<Traced> {
        let parts = Vec::from_iter([latent].into_iter().chain(&conditions.concat));
        let x = Traced::concat(&parts, 4)?;
        self.run(&x, timestep, conditions, |blocks| {
            cache.later_blocks(blocks)
        })
    }
}

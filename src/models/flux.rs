//! The transformer of FLUX.1. Its blocks are FLUX.2's, with biases, GELU MLPs and each its own
//! modulation.

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::conditioning::{Branch, Conditions, DenoiserInputs};
use super::denoiser::DenoiserNetwork;
use super::dit::{LastLayer, Modulation, Streams, patch_grid, patchify, unpatchify};
use super::eager::{batch_tensor, f32_tensor};
use super::embeddings::{MlpEmbedder, timestep_embedding};
use super::flux2::{DoubleStreamBlock, EmbedNd, FluxConfig, SingleStreamBlock, embed_guidance};
use super::step_cache::{BlockOutputs, CacheTracer};
use crate::error::Result;
use crate::ops::reference::{channels_first, channels_last};
use crate::ops::{Activation, Array, Circular, Linear, Ops, Size};
use crate::plan::{DType, Runtime, Traced};
use crate::weights::Params;

/// The denoiser of FLUX.1 dev and schnell. Its activations overflow f16.
#[derive(Debug)]
pub struct Flux {
    pub(super) config: FluxConfig,
    pe_embedder: EmbedNd,
    img_in: Linear,
    time_in: MlpEmbedder,
    pub(super) vector_in: MlpEmbedder,
    guidance_in: Option<MlpEmbedder>,
    txt_in: Linear,
    double_blocks: Vec<DoubleStreamBlock>,
    /// Each double block's `img_mod` and `txt_mod`.
    double_block_mods: Vec<Streams<Modulation>>,
    single_blocks: Vec<SingleStreamBlock>,
    single_block_mods: Vec<Modulation>,
    final_layer: LastLayer,
}

impl Flux {
    /// Loads the weights of diffusers' `FluxTransformer2DModel`, or of Black Forest Labs' own
    /// files. Its sizes are taken from their shapes.
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        Self::load(&Params::new(weights))
    }

    /// Sets diffusers' `axes_dims_rope`. The default is 16, 56 and 56 for a head of 128, and in the
    /// same proportions for any other.
    pub fn with_axes_dim(mut self, axes_dim: &[usize]) -> Result<Self> {
        self.pe_embedder.set_axes_dim(axes_dim)?;
        Ok(self)
    }

    pub(super) fn load(params: &Params) -> Result<Self> {
        let config = FluxConfig::from_shapes(params)?.for_flux1();
        let block = &config.block;
        let double_block_mod = |params: &Params, _| {
            Ok(Streams {
                img: Modulation::load(block, &params.at("norm1"), 2)?,
                txt: Modulation::load(block, &params.at("norm1_context"), 2)?,
            })
        };
        let single_block_mod = |params: &Params, _| Modulation::load(block, &params.at("norm"), 1);
        Ok(Self {
            pe_embedder: EmbedNd::flux1(block.head_dim),
            img_in: block.linear_in(&params.at("x_embedder"), config.in_channels)?,
            time_in: config.embedder(params, "timestep_embedder")?,
            vector_in: config.embedder(params, "text_embedder")?,
            guidance_in: config.guidance_in(params)?,
            txt_in: block.linear_in(&params.at("context_embedder"), config.context_in_dim)?,
            double_blocks: DoubleStreamBlock::load_all(&config, params)?,
            double_block_mods: params.list("transformer_blocks", config.depth, double_block_mod)?,
            single_blocks: SingleStreamBlock::load_all(&config, params)?,
            single_block_mods: params.list(
                "single_transformer_blocks",
                config.depth_single_blocks,
                single_block_mod,
            )?,
            final_layer: LastLayer::load(block, params, config.out_channels)?,
            config,
        })
    }

    /// The flow at `latent`, `[batch, channels, height, width]`, and a `timestep` from 1 down to 0.
    ///
    /// The latent is the VAE's, not yet in patches. `context` is T5's, `[batch, tokens, width]`,
    /// and `pooled` is CLIP's, `[batch, width]`. FLUX.1 dev takes `guidance`, and schnell does not.
    pub fn forward(
        &self,
        latent: &Tensor,
        timestep: f64,
        context: &Tensor,
        pooled: &Tensor,
        guidance: Option<f64>,
    ) -> Result<Tensor> {
        let x = channels_last(latent)?;
        let grid = patch_grid(Size::of(x.dims()));
        let pe = self
            .pe_embedder
            .forward(context.dim(1)?, &[grid], Circular::default())?;
        let guidance = guidance.map(|value| batch_tensor(&self.embed_timestep(value), latent));
        let conditions = Conditions {
            pooled: Some(pooled.clone()),
            guidance: guidance.transpose()?,
            positions: Some(f32_tensor(pe, latent)?),
            ..Conditions::new(context.clone())
        };
        let timestep = batch_tensor(&self.embed_timestep(timestep), latent)?;
        channels_first(&self.run(&x, &timestep, &conditions, |blocks| Ok(blocks.last))?)
    }

    /// `cache` gives what the final layer takes.
    fn run<T: Ops>(
        &self,
        x: &T,
        timestep_emb: &T,
        conditions: &Conditions<T>,
        cache: impl FnOnce(BlockOutputs<T>) -> Result<T>,
    ) -> Result<T> {
        let num_txt_tokens = conditions.context.dims()[1];
        let mut vec = embed_guidance(self.guidance_in.as_ref(), conditions)?;
        if let Some(y) = &conditions.pooled {
            vec = Some(self.vector_in.forward(y, vec.as_ref())?);
        }
        let vec = self.time_in.forward(timestep_emb, vec.as_ref())?;
        let vec = vec.activate(Activation::Silu)?;

        let mut streams = Streams {
            img: patchify(x)?.linear(&self.img_in)?.keep_f32(),
            txt: conditions.context.linear(&self.txt_in)?.keep_f32(),
        };
        let pe = conditions.positions.clone().map(T::keep_f32);
        let input = streams.img.clone();
        let mut first = None;
        for (block, modulation) in self.double_blocks.iter().zip(&self.double_block_mods) {
            let mod_img = modulation.img.forward(&vec)?;
            let mod_txt = modulation.txt.forward(&vec)?;
            streams = block.forward(streams, pe.as_ref(), &mod_img, &mod_txt)?;
            first.get_or_insert(streams.img.clone());
        }
        let mut img = T::concat(&[&streams.txt, &streams.img], 1)?;
        for (block, modulation) in self.single_blocks.iter().zip(&self.single_block_mods) {
            img = block.forward(&img, pe.as_ref(), &modulation.forward(&vec)?[0])?;
        }

        let last = img.narrow(1, num_txt_tokens..img.dims()[1])?;
        let img = cache(BlockOutputs {
            first: first.unwrap_or(input.clone()),
            input,
            last,
        })?;
        unpatchify(&self.final_layer.forward(&img, &vec)?, Size::of(x.dims()))
    }
}

impl DenoiserNetwork for Flux {
    fn min_dtype(&self) -> DType {
        DType::Bf16
    }

    fn latent_channels(&self) -> usize {
        self.config.out_channels / 4
    }

    fn embed_timestep(&self, timestep: f64) -> Array {
        timestep_embedding(1000.0 * timestep, self.time_in.in_dim())
    }

    fn add_conditions(
        &self,
        _: &dyn Runtime,
        inputs: &DenoiserInputs,
        _: &[Branch],
        conditions: &mut Conditions<Array>,
    ) -> Result<()> {
        let grids = [patch_grid(inputs.latent_size)];
        let num_txt_tokens = conditions.context.dims[1];
        let pe = self
            .pe_embedder
            .forward(num_txt_tokens, &grids, conditions.circular)?;
        conditions.positions = Some(pe);
        if self.guidance_in.is_some() {
            conditions.guidance = Some(self.embed_timestep(inputs.distilled_guidance.into()));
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
        let parts = Vec::from_iter([latent].into_iter().chain(&conditions.concat));
        self.run(
            &Traced::concat(&parts, 3)?,
            timestep,
            conditions,
            |blocks| cache.later_blocks(blocks),
        )
    }
}

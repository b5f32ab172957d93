//! The transformer of Qwen-Image and Qwen-Image-Edit (Wu et al. 2025). Its blocks are FLUX.1's double
//! ones.

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::conditioning::{Branch, Conditions, DenoiserInputs};
use super::denoiser::DenoiserNetwork;
use super::dit::{BlockConfig, LastLayer, Modulation, Streams, patch_grid, patchify, unpatchify};
use super::eager::{batch_tensor, f32_tensor};
use super::embeddings::{MlpEmbedder, grid_positions, timestep_embedding};
use super::flux2::{DoubleStreamBlock, EmbedNd, Stream};
use super::step_cache::{BlockOutputs, CacheTracer};
use crate::error::Result;
use crate::ops::reference::{channels_first, channels_last};
use crate::ops::{Activation, Array, Circular, Linear, Norm, Ops, Size};
use crate::plan::{DType, Runtime, Traced};
use crate::weights::Params;

/// The denoiser of Qwen-Image. Its activations overflow f16.
#[derive(Debug)]
pub struct QwenImage {
    pos_embed: EmbedNd,
    zero_cond_t: bool,
    timestep_embedder: MlpEmbedder,
    img_in: Linear,
    pub(super) txt_norm: Norm,
    txt_in: Linear,
    blocks: Vec<(DoubleStreamBlock, Streams<Modulation>)>,
    final_layer: LastLayer,
}

impl QwenImage {
    /// Loads the weights of diffusers' `QwenImageTransformer2DModel`. Its sizes are taken from their
    /// shapes.
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        Self::load(&Params::new(weights))
    }

    /// Sets diffusers' `axes_dims_rope`, as [`Flux::with_axes_dim`](super::Flux::with_axes_dim) does.
    pub fn with_axes_dim(mut self, axes_dim: &[usize]) -> Result<Self> {
        self.pos_embed.set_axes_dim(axes_dim)?;
        Ok(self)
    }

    /// Gives the references the timestep 0, as Qwen-Image-Edit-2511 does.
    #[must_use]
    pub fn with_zero_cond_t(self, zero_cond_t: bool) -> Self {
        Self {
            zero_cond_t,
            ..self
        }
    }

    pub(super) fn load(params: &Params) -> Result<Self> {
        let config = BlockConfig {
            hidden_size: params.dim("img_in.weight", 0)?,
            head_dim: params.dim("transformer_blocks.0.attn.norm_q.weight", 0)?,
            mlp_hidden_dim: params.dim("transformer_blocks.0.img_mlp.net.2.weight", 1)?,
            bias: true,
            swiglu: false,
            qk_norm: true,
        };
        let channels = params.dim("img_in.weight", 1)?;
        let context_dim = params.dim("txt_in.weight", 1)?;
        let depth = params.count(
            "transformer_blocks",
            &["attn.norm_q.weight", "attn.norm_k.weight"],
        );
        let block = |params: &Params, _| {
            let modulation = |name| Modulation::load_layer(&config, &params.at(name), 2);
            let modulations = Streams {
                img: modulation("img_mod.1")?,
                txt: modulation("txt_mod.1")?,
            };
            Ok((
                DoubleStreamBlock::load(&config, params, ["img_mlp", "txt_mlp"])?,
                modulations,
            ))
        };
        let timestep_embedder = params.at("time_text_embed.timestep_embedder");
        Ok(Self {
            pos_embed: EmbedNd::flux1(config.head_dim),
            zero_cond_t: false,
            timestep_embedder: MlpEmbedder::load(&timestep_embedder, config.hidden_size, true)?,
            img_in: config.linear_in(&params.at("img_in"), channels)?,
            txt_norm: Norm::rms(&params.at("txt_norm"), context_dim, 1e-6)?,
            txt_in: config.linear_in(&params.at("txt_in"), context_dim)?,
            blocks: params.list("transformer_blocks", depth, block)?,
            final_layer: LastLayer::load(&config, params, channels)?,
        })
    }

    /// The flow at `latent`, `[batch, channels, height, width]`, and a `timestep` from 1 down to 0.
    ///
    /// `context` is Qwen2.5-VL's without padding, `[batch, tokens, width]`. `references` are the
    /// latents of the images to edit, each of any size and with a batch of one.
    pub fn forward(
        &self,
        latent: &Tensor,
        timestep: f64,
        context: &Tensor,
        references: &[Tensor],
    ) -> Result<Tensor> {
        let x = channels_last(latent)?;
        let mut conditions = Conditions::new(context.clone());
        conditions.references = references
            .iter()
            .map(channels_last)
            .collect::<Result<_>>()?;
        let latents = [&x].into_iter().chain(&conditions.references);
        let sizes = Vec::from_iter(latents.map(|latent| Size::of(latent.dims())));
        let pe = self.rope_table(context.dim(1)?, &sizes, Circular::default())?;
        conditions.positions = Some(f32_tensor(pe, latent)?);
        let timestep = batch_tensor(&self.embed_timestep(1000.0 * timestep), latent)?;
        channels_first(&self.run(&x, &timestep, &conditions, |blocks| Ok(blocks.last))?)
    }

    /// Image `k` is at (k, y, x), centred on zero. The text continues along the diagonal from their
    /// farthest edge.
    fn rope_table(&self, tokens: usize, sizes: &[Size], circular: Circular) -> Result<Array> {
        let grids = Vec::from_iter(sizes.iter().copied().map(patch_grid));
        let start = grids
            .iter()
            .map(|grid| grid.longest_side() / 2)
            .fold(0, usize::max);
        let mut ids = Vec::from_iter((start..start + tokens).map(|at| [at as isize; 3]));
        for (k, &grid) in (0..).zip(&grids) {
            let top = grid.height.div_ceil(2) as isize;
            let left = grid.width.div_ceil(2) as isize;
            ids.extend(
                grid_positions(grid)
                    .iter()
                    .map(|[_, y, x]| [k, y - top, x - left]),
            );
        }
        self.pos_embed.table(&ids, grids[0], circular)
    }

    /// `cache` gives what the final layer takes.
    fn run<T: Ops>(
        &self,
        x: &T,
        timestep_emb: &T,
        conditions: &Conditions<T>,
        cache: impl FnOnce(BlockOutputs<T>) -> Result<T>,
    ) -> Result<T> {
        let embed = |emb: &T| {
            self.timestep_embedder
                .forward(emb, None)?
                .activate(Activation::Silu)
        };
        let vec = embed(timestep_emb)?;
        let zero_vec = embed(&self.timestep_embedder.zero_timestep(x)?)?;

        // The references are a stream of their own only if they have their own timestep.
        let mut images = vec![patchify(x)?];
        let num_img_tokens = images[0].dims()[1];
        for reference in &conditions.references {
            images.push(patchify(reference)?.repeat_batch(x.dims()[0])?);
        }
        let apart = images.split_off(if self.zero_cond_t { 1 } else { images.len() });
        let context = conditions.context.norm(&self.txt_norm)?;
        let mut streams = vec![context.linear(&self.txt_in)?.keep_f32()];
        for images in [images, apart].iter().filter(|images| !images.is_empty()) {
            let tokens = T::concat(&Vec::from_iter(images), 1)?;
            streams.push(tokens.linear(&self.img_in)?.keep_f32());
        }

        let pe = conditions.rope()?;
        let output_tokens = |streams: &[T]| streams[1].narrow(1, 0..num_img_tokens);
        let input = output_tokens(&streams)?;
        let mut first = None;
        for (block, modulation) in &self.blocks {
            let modulations = [
                modulation.txt.forward(&vec)?,
                modulation.img.forward(&vec)?,
                modulation.img.forward(&zero_vec)?,
            ];
            let pairs = streams.iter().zip(&modulations);
            let modulated = pairs.map(|(x, modulation)| Stream { x, modulation });
            streams = block.forward_all(&Vec::from_iter(modulated), Some(&pe))?;
            first.get_or_insert(output_tokens(&streams)?);
        }
        let img = cache(BlockOutputs {
            first: first.unwrap_or(input.clone()),
            input,
            last: output_tokens(&streams)?,
        })?;
        unpatchify(&self.final_layer.forward(&img, &vec)?, Size::of(x.dims()))
    }
}

impl DenoiserNetwork for QwenImage {
    fn min_dtype(&self) -> DType {
        DType::Bf16
    }

    fn latent_channels(&self) -> usize {
        self.img_in.inputs() / 4
    }

    fn embed_timestep(&self, timestep: f64) -> Array {
        timestep_embedding(timestep, self.timestep_embedder.in_dim())
    }

    fn add_conditions(
        &self,
        _: &dyn Runtime,
        inputs: &DenoiserInputs,
        _: &[Branch],
        conditions: &mut Conditions<Array>,
    ) -> Result<()> {
        let mut sizes = vec![inputs.latent_size];
        sizes.extend(inputs.references.iter().map(Array::size));
        let tokens = conditions.context.dims[1];
        conditions.positions = Some(self.rope_table(tokens, &sizes, conditions.circular)?);
        conditions.references.clone_from(&inputs.references);
        Ok(())
    }

    fn trace(
        &self,
        cache: &mut CacheTracer,
        latent: &Traced,
        timestep: &Traced,
        conditions: &Conditions<Traced>,
    ) -> Result<Traced> {
        self.run(latent, timestep, conditions, |blocks| {
            cache.later_blocks(blocks)
        })
    }
}

//! Chroma: FLUX.1's blocks, with one small MLP that gives all their modulations.

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::conditioning::{Branch, Conditions, DenoiserInputs};
use super::denoiser::DenoiserNetwork;
use super::dit::{ModulationOut, Streams, modulate, patch_grid, patchify, unpatchify};
use super::eager::f32_tensor;
use super::embeddings::{MlpEmbedder, timestep_embedding};
use super::flux2::{DoubleStreamBlock, EmbedNd, FluxConfig, SingleStreamBlock};
use super::step_cache::{BlockOutputs, CacheTracer};
use crate::error::Result;
use crate::ops::reference::{channels_first, channels_last};
use crate::ops::{Array, Circular, Linear, Norm, Ops, Size};
use crate::plan::{DType, Runtime, Traced};
use crate::weights::Params;

/// The denoiser of Chroma. Its activations overflow f16.
#[derive(Debug)]
pub struct Chroma {
    pub(super) config: FluxConfig,
    pe_embedder: EmbedNd,
    img_in: Linear,
    txt_in: Linear,
    distilled_guidance_layer: Approximator,
    double_blocks: Vec<DoubleStreamBlock>,
    single_blocks: Vec<SingleStreamBlock>,
    final_linear: Linear,
}

impl Chroma {
    /// Loads the weights of diffusers' `ChromaTransformer2DModel`, or of its author's own files. Its
    /// sizes are taken from their shapes.
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        Self::load(&Params::new(weights))
    }

    /// Sets diffusers' `axes_dims_rope`, as [`Flux::with_axes_dim`](super::Flux::with_axes_dim) does.
    pub fn with_axes_dim(mut self, axes_dim: &[usize]) -> Result<Self> {
        self.pe_embedder.set_axes_dim(axes_dim)?;
        Ok(self)
    }

    pub(super) fn load(params: &Params) -> Result<Self> {
        let config = FluxConfig::from_shapes(params)?.for_flux1();
        let block = &config.block;
        let approximator = params.at("distilled_guidance_layer");
        Ok(Self {
            pe_embedder: EmbedNd::flux1(block.head_dim),
            img_in: block.linear_in(&params.at("x_embedder"), config.out_channels)?,
            txt_in: block.linear_in(&params.at("context_embedder"), config.context_in_dim)?,
            distilled_guidance_layer: Approximator::load(&approximator, block.hidden_size)?,
            double_blocks: DoubleStreamBlock::load_all(&config, params)?,
            single_blocks: SingleStreamBlock::load_all(&config, params)?,
            final_linear: block.linear_out(&params.at("proj_out"), config.out_channels)?,
            config,
        })
    }

    /// The flow at `latent`, `[batch, channels, height, width]`, and a `timestep` from 1 down to 0.
    /// `context` is T5's with one token of its padding, `[batch, tokens, width]`.
    pub fn forward(&self, latent: &Tensor, timestep: f64, context: &Tensor) -> Result<Tensor> {
        let x = channels_last(latent)?;
        let pe = self.rope_table(context.dim(1)?, Size::of(x.dims()), Circular::default())?;
        let conditions = Conditions {
            positions: Some(f32_tensor(pe, latent)?),
            ..Conditions::new(context.clone())
        };
        let timestep = f32_tensor(self.embed_timestep(timestep), latent)?.to_dtype(x.dtype())?;
        channels_first(&self.run(&x, &timestep, &conditions, |blocks| Ok(blocks.last))?)
    }

    fn rope_table(&self, tokens: usize, latent_size: Size, circular: Circular) -> Result<Array> {
        self.pe_embedder
            .forward(tokens, &[patch_grid(latent_size)], circular)
    }

    /// Three for each single block, six for each stream of each double block, and two for the end.
    fn vector_count(&self) -> usize {
        3 * self.single_blocks.len() + 12 * self.double_blocks.len() + 2
    }

    /// `cache` gives what the final layer takes.
    fn run<T: Ops>(
        &self,
        x: &T,
        timestep_emb: &T,
        conditions: &Conditions<T>,
        cache: impl FnOnce(BlockOutputs<T>) -> Result<T>,
    ) -> Result<T> {
        let dim = self.config.block.hidden_size;
        let count = self.vector_count();
        // The whole batch has one timestep.
        let vectors = self
            .distilled_guidance_layer
            .forward(&timestep_emb.narrow(0, 0..count)?)?;
        let all_blocks = vectors
            .narrow(0, 0..count - 2)?
            .reshape(&[1, (count - 2) * dim])?;
        let modulations = ModulationOut::split(&all_blocks, dim)?;
        let (single_mods, double_mods) = modulations.split_at(self.single_blocks.len());
        let (img_mods, txt_mods) = double_mods.split_at(double_mods.len() / 2);

        let mut streams = Streams {
            img: patchify(x)?.linear(&self.img_in)?.keep_f32(),
            txt: conditions.context.linear(&self.txt_in)?.keep_f32(),
        };
        let pe = conditions.rope()?;
        let input = streams.img.clone();
        let mut first = None;
        let double_mods = img_mods.chunks(2).zip(txt_mods.chunks(2));
        for (block, (mod_img, mod_txt)) in self.double_blocks.iter().zip(double_mods) {
            streams = block.forward(streams, Some(&pe), mod_img, mod_txt)?;
            first.get_or_insert(streams.img.clone());
        }
        let mut img = T::concat(&[&streams.txt, &streams.img], 1)?;
        for (block, modulation) in self.single_blocks.iter().zip(single_mods) {
            img = block.forward(&img, Some(&pe), modulation)?;
        }

        let img = cache(BlockOutputs {
            first: first.unwrap_or(input.clone()),
            input,
            last: img.narrow(1, conditions.context.dims()[1]..img.dims()[1])?,
        })?;
        let shift = vectors.narrow(0, count - 2..count - 1)?;
        let scale = vectors.narrow(0, count - 1..count)?;
        let patches = modulate(&img, &shift, &scale)?.linear(&self.final_linear)?;
        unpatchify(&patches.keep_f32(), Size::of(x.dims()))
    }
}

/// From a timestep and a vector's index to that vector.
#[derive(Debug)]
struct Approximator {
    in_proj: Linear,
    layers: Vec<MlpEmbedder>,
    norms: Vec<Norm>,
    out_proj: Linear,
}

impl Approximator {
    fn load(params: &Params, outputs: usize) -> Result<Self> {
        let dim = params.dim("in_proj.weight", 0)?;
        let depth = params.count("norms", &["weight"]);
        Ok(Self {
            in_proj: Linear::load(&params.at("in_proj"), params.dim("in_proj.weight", 1)?, dim)?,
            layers: params.list("layers", depth, |params, _| {
                MlpEmbedder::load(params, dim, true)
            })?,
            norms: params.list("norms", depth, |params, _| Norm::rms(params, dim, 1e-6))?,
            out_proj: Linear::load(&params.at("out_proj"), dim, outputs)?,
        })
    }

    fn forward<T: Ops>(&self, x: &T) -> Result<T> {
        let mut x = x.linear(&self.in_proj)?.keep_f32();
        for (layer, norm) in self.layers.iter().zip(&self.norms) {
            x = layer.forward(&x.norm(norm)?, Some(&x))?;
        }
        Ok(x.linear(&self.out_proj)?.keep_f32())
    }
}

/// The timestep embedding of 1000 times `index`. Its angles reach 343,000, so they are rounded to
/// f32 at each step, as they were in training.
fn embed_index(index: usize, half: usize) -> Array {
    let frequency = |i: usize| (-(10_000f32.ln()) * i as f32 / half as f32).exp();
    let angles = (0..half).map(|i| 1000.0 * index as f32 * frequency(i));
    let values = angles.clone().map(f32::cos).chain(angles.map(f32::sin));
    Array::new(&[1, 2 * half], values.collect())
}

impl DenoiserNetwork for Chroma {
    fn min_dtype(&self) -> DType {
        DType::Bf16
    }

    fn latent_channels(&self) -> usize {
        self.config.out_channels / 4
    }

    /// A row for each vector: the embeddings of the timestep, of a guidance of 0, and of its index.
    fn embed_timestep(&self, timestep: f64) -> Array {
        let quarter = self.distilled_guidance_layer.in_proj.inputs() / 4;
        let timestep = timestep_embedding(1000.0 * timestep, quarter);
        let guidance = timestep_embedding(0.0, quarter);
        let row =
            |index: usize| Array::concat([&timestep, &guidance, &embed_index(index, quarter)], 1);
        Array::concat(&Vec::from_iter((0..self.vector_count()).map(row)), 0)
    }

    fn add_conditions(
        &self,
        _: &dyn Runtime,
        inputs: &DenoiserInputs,
        _: &[Branch],
        conditions: &mut Conditions<Array>,
    ) -> Result<()> {
        let tokens = conditions.context.dims[1];
        conditions.positions =
            Some(self.rope_table(tokens, inputs.latent_size, conditions.circular)?);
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

//! The single-stream transformer of Z-Image (Z-Image Team 2025).

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::blocks::Mlp;
use super::conditioning::{Branch, Conditions, DenoiserInputs};
use super::denoiser::DenoiserNetwork;
use super::dit::{modulate, patch_grid};
use super::eager::{batch_tensor, f32_tensor};
use super::embeddings::{grid_positions, timestep_embedding};
use super::flux2::EmbedNd;
use super::step_cache::{BlockOutputs, CacheTracer};
use crate::error::Result;
use crate::ops::reference::{channels_first, channels_last};
use crate::ops::{
    Activation, Array, AttentionConfig, Circular, Epilogue, Linear, Norm, Op, Ops, RopeLayout, Size,
};
use crate::plan::{DType, Runtime, Traced};
use crate::weights::{Params, Weight};

const EPS: f32 = 1e-5;
/// The image and the caption are each padded to a multiple of this with a learned token.
const TOKEN_MULTIPLE: usize = 32;

/// The denoiser of Z-Image. Its activations overflow f16.
#[derive(Debug)]
pub struct ZImage {
    rope_embedder: EmbedNd,
    t_embedder: [Linear; 2],
    x_embedder: Linear,
    x_pad_token: Weight,
    pub(super) cap_norm: Norm,
    cap_embedder: Linear,
    cap_pad_token: Weight,
    noise_refiner: Vec<Block>,
    context_refiner: Vec<Block>,
    layers: Vec<Block>,
    final_modulation: Linear,
    final_linear: Linear,
}

/// A layer whose sizes are its weight's.
fn load_as_stored(params: &Params) -> Result<Linear> {
    Linear::load(params, params.dim("weight", 1)?, params.dim("weight", 0)?)
}

impl ZImage {
    /// Loads the weights of diffusers' `ZImageTransformer2DModel`. Its sizes are taken from their
    /// shapes.
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        Self::load(&Params::new(weights))
    }

    /// Sets diffusers' `axes_dims`. The default is 32, 48 and 48 for a head of 128, and in the same
    /// proportions for any other.
    pub fn with_axes_dim(mut self, axes_dim: &[usize]) -> Result<Self> {
        self.rope_embedder.set_axes_dim(axes_dim)?;
        Ok(self)
    }

    pub(super) fn load(params: &Params) -> Result<Self> {
        let x_embedder = load_as_stored(&params.at("all_x_embedder.2-1"))?;
        let dim = x_embedder.outputs();
        let head_dim = params.dim("layers.0.attention.norm_q.weight", 0)?;
        let cap_dim = params.dim("cap_embedder.0.weight", 0)?;
        let blocks = |name, is_modulated| {
            let depth = params.count(name, &["ffn_norm1.weight", "ffn_norm2.weight"]);
            params.list(name, depth, |params, _| {
                Block::load(params, dim, head_dim, is_modulated)
            })
        };
        let t_embedder = params.at("t_embedder.mlp");
        let final_layer = params.at("all_final_layer.2-1");
        Ok(Self {
            rope_embedder: EmbedNd {
                dim: head_dim,
                theta: 256.0,
                axes_dim: [2, 3, 3].map(|eighths| eighths * head_dim / 8).to_vec(),
            },
            t_embedder: [
                load_as_stored(&t_embedder.at(0))?,
                load_as_stored(&t_embedder.at(2))?,
            ],
            x_pad_token: params.get("x_pad_token", &[1, 1, dim])?,
            cap_norm: Norm::rms(&params.at("cap_embedder.0"), cap_dim, EPS)?,
            cap_embedder: Linear::load(&params.at("cap_embedder.1"), cap_dim, dim)?,
            cap_pad_token: params.get("cap_pad_token", &[1, 1, dim])?,
            noise_refiner: blocks("noise_refiner", true)?,
            context_refiner: blocks("context_refiner", false)?,
            layers: blocks("layers", true)?,
            final_modulation: load_as_stored(&final_layer.at("adaLN_modulation.1"))?,
            final_linear: Linear::load(&final_layer.at("linear"), dim, x_embedder.inputs())?,
            x_embedder,
        })
    }

    /// The flow at `latent`, `[batch, channels, height, width]`, and a `timestep` from 1 down to 0.
    /// Its height and width are even. Both the time and the flow run the other way in diffusers.
    ///
    /// `context` is Qwen3's penultimate layer without padding, `[batch, tokens, width]`.
    pub fn forward(&self, latent: &Tensor, timestep: f64, context: &Tensor) -> Result<Tensor> {
        let x = channels_last(latent)?;
        let rope = self.rope_table(context.dim(1)?, Size::of(x.dims()), Circular::default())?;
        let conditions = Conditions {
            positions: Some(f32_tensor(rope, latent)?),
            ..Conditions::new(context.clone())
        };
        let timestep = batch_tensor(&self.embed_timestep(1000.0 * timestep), latent)?;
        channels_first(&self.run(&x, &timestep, &conditions, |blocks| Ok(blocks.last))?)
    }

    /// The image and then the caption. The caption counts from 1 along the first axis, and the image
    /// is one further.
    fn rope_table(&self, tokens: usize, latent_size: Size, circular: Circular) -> Result<Array> {
        let grid = patch_grid(latent_size);
        let cap_len = tokens.next_multiple_of(TOKEN_MULTIPLE) as isize;
        let mut ids = grid_positions(grid);
        for [first_axis, ..] in &mut ids {
            *first_axis = cap_len + 1;
        }
        ids.resize(ids.len().next_multiple_of(TOKEN_MULTIPLE), [0; 3]);
        ids.extend((1..=cap_len).map(|at| [at, 0, 0]));
        self.rope_embedder.table(&ids, grid, circular)
    }

    /// `cache` gives what the final layer takes.
    fn run<T: Ops>(
        &self,
        latent: &T,
        timestep_emb: &T,
        conditions: &Conditions<T>,
        cache: impl FnOnce(BlockOutputs<T>) -> Result<T>,
    ) -> Result<T> {
        let [batch, height, width, channels] = latent.image_dims()?;
        let tokens = (height / 2) * (width / 2);
        let temb = timestep_emb
            .linear_with(&self.t_embedder[0], Epilogue::activation(Activation::Silu))?
            .linear(&self.t_embedder[1])?;
        let patches = latent
            .reshape(&[batch * height / 2, 2, width / 2, 2 * channels])?
            .permute(&[0, 2, 1, 3])?
            .reshape(&[batch, tokens, 4 * channels])?;
        let mut x = pad_with(patches.linear(&self.x_embedder)?, &self.x_pad_token)?;
        let cap = conditions
            .context
            .norm(&self.cap_norm)?
            .linear(&self.cap_embedder)?;
        let mut cap = pad_with(cap, &self.cap_pad_token)?;

        let rope = conditions.rope()?;
        let x_rope = rope.narrow(0, 0..x.dims()[1])?;
        let cap_rope = rope.narrow(0, x.dims()[1]..rope.dims()[0])?;
        let input = x.narrow(1, 0..tokens)?;
        let mut first = None;
        for block in &self.noise_refiner {
            x = block.forward(&x, &x_rope, &temb)?;
            first.get_or_insert(x.narrow(1, 0..tokens)?);
        }
        for block in &self.context_refiner {
            cap = block.forward(&cap, &cap_rope, &temb)?;
        }
        let mut unified = T::concat(&[&x, &cap], 1)?;
        for block in &self.layers {
            unified = block.forward(&unified, &rope, &temb)?;
        }

        let x = cache(BlockOutputs {
            first: first.unwrap_or(input.clone()),
            input,
            last: unified.narrow(1, 0..tokens)?,
        })?;
        let scale = temb
            .activate(Activation::Silu)?
            .linear(&self.final_modulation)?
            .keep_f32();
        let x = modulate(&x, &x.filled(scale.dims(), 0.0)?, &scale)?;
        let minus_one = x.filled(&[1, 4 * channels], -1.0)?;
        x.linear_with(&self.final_linear, Epilogue::none().with_gate(&minus_one))?
            .keep_f32()
            .reshape(&[batch * height / 2, width / 2, 2, 2 * channels])?
            .permute(&[0, 2, 1, 3])?
            .reshape(latent.dims())
    }
}

/// The start of a residual stream.
fn pad_with<T: Ops>(tokens: T, pad_token: &Weight) -> Result<T> {
    let tokens = tokens.keep_f32();
    let count = tokens.dims()[1];
    let pad_token = tokens
        .parameter(pad_token)?
        .repeat_batch(tokens.dims()[0])?;
    let mut parts = vec![&tokens];
    parts.resize(
        1 + count.next_multiple_of(TOKEN_MULTIPLE) - count,
        &pad_token,
    );
    T::concat(&parts, 1)
}

/// The norms before and after a sublayer.
#[derive(Debug)]
struct Sandwich {
    norm1: Norm,
    norm2: Norm,
}

impl Sandwich {
    fn load(params: &Params, name: &str, dim: usize) -> Result<Self> {
        Ok(Self {
            norm1: Norm::rms(&params.at(format!("{name}_norm1")), dim, EPS)?,
            norm2: Norm::rms(&params.at(format!("{name}_norm2")), dim, EPS)?,
        })
    }

    /// `x + tanh(gate) · norm2(sublayer((1 + scale) · norm1(x)))`. `modulation` has the scale and then
    /// the gate.
    fn forward<T: Ops>(
        &self,
        x: &T,
        modulation: Option<T>,
        sublayer: impl FnOnce(&T) -> Result<T>,
    ) -> Result<T> {
        let Some(vectors) = modulation else {
            return sublayer(&x.norm(&self.norm1)?)?
                .norm(&self.norm2)?
                .add_broadcast(x);
        };
        let dim = self.norm1.size;
        let scale = vectors.narrow(1, 0..dim)?;
        let gate = vectors
            .narrow(1, dim..2 * dim)?
            .activate(Activation::Tanh)?
            .keep_f32();
        let h = x.norm_modulated(&self.norm1, &scale, &x.filled(&[1, dim], 0.0)?)?;
        T::compute(Op::Elementwise {
            x: &sublayer(&h)?.norm(&self.norm2)?,
            epilogue: Epilogue::none().with_gate(&gate).with_residual(x),
        })
    }
}

#[derive(Debug)]
struct Block {
    ada_ln_modulation: Option<Linear>,
    attention_norms: Sandwich,
    to_q: Linear,
    to_k: Linear,
    to_v: Linear,
    norm_q: Norm,
    norm_k: Norm,
    to_out: Linear,
    ffn_norms: Sandwich,
    feed_forward: Mlp,
}

impl Block {
    fn load(params: &Params, dim: usize, head_dim: usize, is_modulated: bool) -> Result<Self> {
        let attention = params.at("attention");
        let projection = |name| Linear::load_no_bias(&attention.at(name), dim, dim);
        let modulation = || load_as_stored(&params.at("adaLN_modulation.0"));
        let [w1, w2, w3] = ["w1", "w2", "w3"].map(|name| params.at("feed_forward").at(name));
        Ok(Self {
            ada_ln_modulation: is_modulated.then(modulation).transpose()?,
            attention_norms: Sandwich::load(params, "attention", dim)?,
            to_q: projection("to_q")?,
            to_k: projection("to_k")?,
            to_v: projection("to_v")?,
            norm_q: Norm::rms(&attention.at("norm_q"), head_dim, EPS)?,
            norm_k: Norm::rms(&attention.at("norm_k"), head_dim, EPS)?,
            to_out: projection("to_out.0")?,
            ffn_norms: Sandwich::load(params, "ffn", dim)?,
            feed_forward: Mlp::load_gated(&w1, &w3, &w2, dim, Activation::Silu)?,
        })
    }

    fn forward<T: Ops>(&self, x: &T, rope: &T, temb: &T) -> Result<T> {
        let dim = self.to_q.inputs();
        let vectors = self
            .ada_ln_modulation
            .as_ref()
            .map(|layer| temb.linear(layer));
        let vectors = vectors.transpose()?.map(T::keep_f32);
        let half = |index: usize| {
            let range = 2 * index * dim..2 * (index + 1) * dim;
            vectors
                .as_ref()
                .map(|vectors| vectors.narrow(1, range))
                .transpose()
        };
        let x = self.attention_norms.forward(x, half(0)?, |h| {
            let rotated = |x: T| x.rope(rope, RopeLayout::Interleaved);
            let q = rotated(h.linear(&self.to_q)?.norm(&self.norm_q)?)?;
            let k = rotated(h.linear(&self.to_k)?.norm(&self.norm_k)?)?;
            let config = AttentionConfig::new(dim / self.norm_q.size);
            q.attention(&k, &h.linear(&self.to_v)?, None, config)?
                .linear(&self.to_out)
        })?;
        let mlp = &self.feed_forward;
        self.ffn_norms.forward(&x, half(1)?, |h| {
            mlp.mlp_in.forward(h)?.linear(&mlp.down_proj)
        })
    }
}

impl DenoiserNetwork for ZImage {
    fn min_dtype(&self) -> DType {
        DType::Bf16
    }

    fn latent_channels(&self) -> usize {
        self.x_embedder.inputs() / 4
    }

    fn embed_timestep(&self, timestep: f64) -> Array {
        timestep_embedding(1000.0 - timestep, self.t_embedder[0].inputs())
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

//! The video transformer of LTX-Video (HaCohen et al. 2024). Each latent pixel is a token.

use std::f64::consts::FRAC_PI_2;

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::conditioning::{Branch, Conditions, DenoiserInputs};
use super::denoiser::DenoiserNetwork;
use super::eager::{batch_tensor, f32_tensor};
use super::embeddings::{MlpEmbedder, grid_positions, timestep_embedding};
use super::step_cache::{BlockOutputs, CacheTracer};
use super::video_blocks::{BlockInputs, Head, TextProjection, VideoBlock, VideoBlockConfig};
use crate::error::{Error, Result};
use crate::ops::reference::{channels_first, video_channels_last};
use crate::ops::{Activation, Array, AttentionConfig, Linear, Norm, Ops, Size};
use crate::plan::{DType, Runtime, Traced};
use crate::weights::Params;

/// RoPE's positions are fractions of these.
const ROPE_SECONDS: f64 = 20.0;
const ROPE_PIXELS: f64 = 2048.0;
const ROPE_THETA: f64 = 10_000.0;
/// The frames, and the pixels along each side, that RoPE takes a token to cover.
const TOKEN_FRAMES: usize = 8;
const TOKEN_PIXELS: usize = 32;

/// The denoiser of LTX-Video. Its activations overflow f16.
#[derive(Debug)]
pub struct Ltx {
    heads: usize,
    has_causal_positions: bool,
    proj_in: Linear,
    timestep_embedder: MlpEmbedder,
    time_proj: Linear,
    pub(super) caption_projection: TextProjection,
    blocks: Vec<VideoBlock>,
    head: Head,
}

impl Ltx {
    /// Loads the weights of diffusers' `LTXVideoTransformer3DModel`, or of Lightricks' own files. Its
    /// sizes are taken from their shapes.
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        Self::load(&Params::new(weights))
    }

    /// Sets diffusers' `num_attention_heads`, which no shape shows. The default is 32.
    pub fn with_heads(self, heads: usize) -> Result<Self> {
        let dim = self.proj_in.outputs();
        if !dim.is_multiple_of(heads) {
            return Err(Error::Shape(format!("{dim} features in {heads} heads")));
        }
        Ok(Self { heads, ..self })
    }

    /// Has RoPE count the first latent frame as one frame and not eight, as from version 0.9.5 on.
    #[must_use]
    pub fn with_causal_positions(self, has_causal_positions: bool) -> Self {
        Self {
            has_causal_positions,
            ..self
        }
    }

    pub(super) fn load(params: &Params) -> Result<Self> {
        let dim = params.dim("proj_in.weight", 0)?;
        let config = VideoBlockConfig {
            norm: Norm::rms_no_affine(dim, 1e-6),
            qk_norm_eps: 1e-5,
            mlp_name: "ff",
        };
        let time_embed = params.at("time_embed");
        let channels = params.dim("proj_out.weight", 0)?;
        Ok(Self {
            heads: 32,
            has_causal_positions: false,
            proj_in: Linear::load(&params.at("proj_in"), channels, dim)?,
            timestep_embedder: MlpEmbedder::load(
                &time_embed.at("emb.timestep_embedder"),
                dim,
                true,
            )?,
            time_proj: Linear::load(&time_embed.at("linear"), dim, 6 * dim)?,
            caption_projection: TextProjection::load(&params.at("caption_projection"), dim)?,
            blocks: VideoBlock::load_all(&config, params, "transformer_blocks")?,
            head: Head::load(params, dim)?,
        })
    }

    /// The flow at `latent`, `[batch, channels, frames, height, width]`, and a `timestep` from 1,000
    /// down to 0. `context` is T5's without its padding, `[batch, tokens, width]`.
    pub fn forward(
        &self,
        latent: &Tensor,
        timestep: f64,
        context: &Tensor,
        fps: u32,
    ) -> Result<Tensor> {
        let x = video_channels_last(latent)?;
        let rope = self.rope_table(Size::of(&x.video_dims()?), fps);
        let conditions = Conditions {
            positions: Some(f32_tensor(rope, latent)?),
            ..Conditions::new(context.clone())
        };
        let timestep = batch_tensor(&self.embed_timestep(timestep), latent)?;
        channels_first(&self.run(&x, &timestep, &conditions, |blocks| Ok(blocks.last))?)
    }

    /// One rotation spans all heads. Its frequencies rise from π/2, each for time, y and x in turn,
    /// after the pairs that are left over.
    fn rope_table(&self, size: Size, fps: u32) -> Array {
        let dim = self.proj_in.outputs();
        let count = dim / 6;
        let rotations = |fraction: f64| -> Vec<(f64, f64)> {
            let exponent = |index: usize| index as f64 / (count.max(2) - 1) as f64;
            let frequencies = (0..count).map(|index| FRAC_PI_2 * ROPE_THETA.powf(exponent(index)));
            let angles = frequencies.map(|frequency| frequency * (2.0 * fraction - 1.0));
            angles.map(f64::sin_cos).collect()
        };
        let skipped = usize::from(self.has_causal_positions) * (TOKEN_FRAMES - 1);
        let seconds = |t: usize| (t * TOKEN_FRAMES).saturating_sub(skipped) as f64 / f64::from(fps);
        let times = (0..size.frames.unwrap_or(1)).map(|t| rotations(seconds(t) / ROPE_SECONDS));
        let times: Vec<_> = times.collect();
        let places = (0..size.longest_side()).map(|at| (at * TOKEN_PIXELS) as f64 / ROPE_PIXELS);
        let places: Vec<_> = places.map(rotations).collect();

        let mut table = Array::filled(&[size.positions(), dim], 0.0);
        let unrotated = dim / 2 - 3 * count;
        for (row, [t, y, x]) in table.data.chunks_mut(dim).zip(grid_positions(size)) {
            let (cosines, sines) = row.split_at_mut(dim / 2);
            cosines[..unrotated].fill(1.0);
            let axes = [&times[t as usize], &places[y as usize], &places[x as usize]];
            for pair in 0..3 * count {
                let (sin, cos) = axes[pair % 3][pair / 3];
                cosines[unrotated + pair] = cos as f32;
                sines[unrotated + pair] = sin as f32;
            }
        }
        table
    }

    /// `cache` gives what the head takes.
    fn run<T: Ops>(
        &self,
        latent: &T,
        timestep_emb: &T,
        conditions: &Conditions<T>,
        cache: impl FnOnce(BlockOutputs<T>) -> Result<T>,
    ) -> Result<T> {
        let [batch, frames, height, width, channels] = latent.video_dims()?;
        let tokens = latent.reshape(&[batch, frames * height * width, channels])?;
        let x = tokens.linear(&self.proj_in)?.keep_f32();
        let temb = self.timestep_embedder.forward(timestep_emb, None)?;
        let timestep_proj = temb.activate(Activation::Silu)?.linear(&self.time_proj)?;
        let inputs = BlockInputs {
            timestep_proj: &timestep_proj.keep_f32(),
            rope: &conditions.rope()?,
            context: &self.caption_projection.forward(&conditions.context)?,
            context_mask: None,
            image_context: None,
            attention: AttentionConfig::new(self.heads),
        };
        let x = cache(VideoBlock::forward_all(&self.blocks, x, &inputs)?)?;
        self.head.forward(&x, &temb)?.reshape(latent.dims())
    }
}

impl DenoiserNetwork for Ltx {
    fn min_dtype(&self) -> DType {
        DType::Bf16
    }

    fn has_fixed_positions(&self) -> bool {
        true
    }

    fn latent_channels(&self) -> usize {
        self.proj_in.inputs()
    }

    fn embed_timestep(&self, timestep: f64) -> Array {
        timestep_embedding(timestep, self.timestep_embedder.in_dim())
    }

    fn add_conditions(
        &self,
        runtime: &dyn Runtime,
        inputs: &DenoiserInputs,
        _: &[Branch],
        conditions: &mut Conditions<Array>,
    ) -> Result<()> {
        let size = inputs.latent_size;
        conditions.positions = Some(if runtime.is_dry_run() {
            Array::placeholder(&[size.positions(), self.proj_in.outputs()])
        } else {
            self.rope_table(size, inputs.fps)
        });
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

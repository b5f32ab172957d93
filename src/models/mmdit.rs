//! MMDiT, the transformer of Stable Diffusion 3 and 3.5 (Esser et al. 2024).

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::blocks::Mlp;
use super::conditioning::{Branch, Conditions, DenoiserInputs};
use super::denoiser::DenoiserNetwork;
use super::dit::{
    AdaLayerNorm, BlockConfig, LastLayer, Modulation, QkvProjection, SelfAttention, Streams, crop,
    joint_attention, patch_grid, patchify,
};
use super::eager::{batch_tensor, embed_tokens};
use super::embeddings::{MlpEmbedder, timestep_embedding};
use super::step_cache::{BlockOutputs, CacheTracer};
use crate::error::{Error, Result};
use crate::ops::reference::{channels_first, channels_last};
use crate::ops::{Activation, Array, AttentionConfig, Epilogue, Linear, Ops, Size};
use crate::plan::{Runtime, Traced};
use crate::weights::{Params, Weight};

/// The denoiser of Stable Diffusion 3 and 3.5.
#[derive(Debug)]
pub struct Mmdit {
    pub(super) head_dim: usize,
    x_embedder: Linear,
    /// A row for each patch of a square, whose middle is used.
    pos_embed: Weight,
    pub(super) context_embedder: Linear,
    t_embedder: MlpEmbedder,
    pub(super) y_embedder: MlpEmbedder,
    joint_blocks: Vec<JointBlock>,
    final_layer: LastLayer,
}

impl Mmdit {
    /// Loads the weights of diffusers' `SD3Transformer2DModel`, or of Stability AI's own files
    /// below `model.diffusion_model`. Its sizes are taken from their shapes.
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        Self::load(&Params::new(weights))
    }

    /// The flow at `latent`, `[batch, channels, height, width]`, and a `timestep` from 1000 down to
    /// 0. `context` is `[batch, tokens, width]`, and `pooled` is `[batch, width]`.
    pub fn forward(
        &self,
        latent: &Tensor,
        timestep: f64,
        context: &Tensor,
        pooled: &Tensor,
    ) -> Result<Tensor> {
        let x = channels_last(latent)?;
        let rows = self.cropped_positions(Size::of(x.dims()))?;
        let rows = Tensor::from_iter(rows.iter().map(|&row| row as u32), latent.device())?;
        let conditions = Conditions {
            pooled: Some(pooled.clone()),
            positions: Some(embed_tokens(&self.pos_embed, &rows.unsqueeze(0)?)?),
            ..Conditions::new(context.clone())
        };
        let timestep = batch_tensor(&self.embed_timestep(timestep), latent)?;
        channels_first(&self.run(&x, &timestep, &conditions, |blocks| Ok(blocks.last))?)
    }

    pub(super) fn load(params: &Params) -> Result<Self> {
        let patch_weight = "pos_embed.proj.weight";
        let hidden_size = params.dim(patch_weight, 0)?;
        let channels = params.dim(patch_weight, 1)?;
        let attention = params.at("transformer_blocks.0.attn");
        let qk_norm = attention.contains("norm_q.weight") || attention.contains("norm_k.weight");
        let config = BlockConfig {
            hidden_size,
            head_dim: if qk_norm {
                attention.dim("norm_q.weight", 0)?
            } else {
                64
            },
            mlp_hidden_dim: params.dim("transformer_blocks.0.ff.net.2.weight", 1)?,
            bias: true,
            swiglu: false,
            qk_norm,
        };
        let depth = params.count("transformer_blocks", &["ff.net.2.weight", "ff.net.2.bias"]);
        let block = |params: &Params, index| JointBlock::load(&config, params, index + 1 == depth);
        // GGUF files may lack its first axis, of length one.
        let table = "pos_embed.pos_embed";
        let patches = match params.dim(table, 0)? {
            1 => params.dim(table, 1)?,
            patches => patches,
        };
        let patch_conv = params.get(patch_weight, &[hidden_size, channels, 2, 2])?;
        let context_dim = params.dim("context_embedder.weight", 1)?;
        let embedder =
            |name| MlpEmbedder::load(&params.at("time_text_embed").at(name), hidden_size, true);
        Ok(Self {
            head_dim: config.head_dim,
            x_embedder: Linear {
                weight: patch_conv.reshaped(&[hidden_size, 4 * channels]),
                bias: Some(params.get("pos_embed.proj.bias", &[hidden_size])?),
            },
            pos_embed: params.get(table, &[patches, hidden_size])?,
            context_embedder: config.linear_in(&params.at("context_embedder"), context_dim)?,
            t_embedder: embedder("timestep_embedder")?,
            y_embedder: embedder("text_embedder")?,
            joint_blocks: params.list("transformer_blocks", depth, block)?,
            final_layer: LastLayer::load(&config, params, 4 * channels)?,
        })
    }

    /// The rows of `pos_embed` that a latent takes.
    fn cropped_positions(&self, latent_size: Size) -> Result<Vec<usize>> {
        let Size { height, width, .. } = patch_grid(latent_size);
        let side = self.pos_embed.dims()[0].isqrt();
        if height.max(width) > side {
            let setting = if width > side { "width" } else { "height" };
            let problem = format!("this model generates at most {} pixels a side", 16 * side);
            return Err(Error::setting(setting, problem));
        }
        let first = (side - height) / 2 * side + (side - width) / 2;
        let row = |patch: usize| first + patch / width * side + patch % width;
        Ok((0..height * width).map(row).collect())
    }

    /// `cache` gives what the final layer takes.
    fn run<T: Ops>(
        &self,
        x: &T,
        timestep_emb: &T,
        conditions: &Conditions<T>,
        cache: impl FnOnce(BlockOutputs<T>) -> Result<T>,
    ) -> Result<T> {
        let batch = x.dims()[0];
        let y = conditions
            .pooled
            .as_ref()
            .map(|y| self.y_embedder.forward(y, None));
        let c = self
            .t_embedder
            .forward(timestep_emb, y.transpose()?.as_ref())?;
        let c = c.activate(Activation::Silu)?;

        let positions = conditions
            .positions
            .as_ref()
            .map(|rows| rows.repeat_batch(batch));
        let positions = positions.transpose()?;
        let add_positions = Epilogue::none().with_residual(positions.as_ref());
        let mut streams = Streams {
            img: patchify(x)?
                .linear_with(&self.x_embedder, add_positions)?
                .keep_f32(),
            txt: conditions
                .context
                .linear(&self.context_embedder)?
                .keep_f32(),
        };
        let input = streams.img.clone();
        let mut first = None;
        for block in &self.joint_blocks {
            streams = block.forward(streams, &c)?;
            first.get_or_insert(streams.img.clone());
        }
        let img = cache(BlockOutputs {
            first: first.unwrap_or(input.clone()),
            input,
            last: streams.img,
        })?;

        // Unlike the input, each patch of the output has its channels last.
        let size = Size::of(x.dims());
        let Size { height, width, .. } = patch_grid(size);
        let channels = self.latent_channels();
        let image = self
            .final_layer
            .forward(&img, &c)?
            .reshape(&[batch, height, width, 2, 2, channels])?
            .permute(&[0, 1, 3, 2, 4, 5])?
            .reshape(&[batch, 2 * height, 2 * width, channels])?;
        crop(&image, size)
    }
}

/// One stream of a block.
#[derive(Debug)]
struct StreamBlock {
    ada_ln_modulation: Modulation,
    attn: SelfAttention,
    mlp: Mlp,
}

#[derive(Debug)]
enum ContextBlock {
    Full(Box<StreamBlock>),
    /// That of the last block, after which nothing reads the text.
    PreOnly {
        norm: Box<AdaLayerNorm>,
        qkv: Box<QkvProjection>,
    },
}

#[derive(Debug)]
struct JointBlock {
    context_block: ContextBlock,
    x_block: StreamBlock,
    /// In SD3.5 Medium's early blocks, the image also attends to itself alone.
    attn2: Option<SelfAttention>,
    attention: AttentionConfig,
}

impl JointBlock {
    fn load(config: &BlockConfig, params: &Params, pre_only: bool) -> Result<Self> {
        let attn = params.at("attn");
        let context_block = if pre_only {
            ContextBlock::PreOnly {
                norm: Box::new(AdaLayerNorm::load(config, &params.at("norm1_context"))?),
                qkv: Box::new(QkvProjection::load_txt(config, &attn)?),
            }
        } else {
            ContextBlock::Full(Box::new(StreamBlock {
                ada_ln_modulation: Modulation::load(config, &params.at("norm1_context"), 2)?,
                attn: SelfAttention::load_txt(config, &attn)?,
                mlp: config.mlp(&params.at("ff_context"))?,
            }))
        };
        let has_attn2 = params.has_module("attn2", &["to_out.0.weight", "to_out.0.bias"]);
        let sublayers = if has_attn2 { 3 } else { 2 };
        let attn2 = || SelfAttention::load_img(config, &params.at("attn2"));
        Ok(Self {
            context_block,
            x_block: StreamBlock {
                ada_ln_modulation: Modulation::load(config, &params.at("norm1"), sublayers)?,
                attn: SelfAttention::load_img(config, &attn)?,
                mlp: config.mlp(&params.at("ff"))?,
            },
            attn2: has_attn2.then(attn2).transpose()?,
            attention: config.attention(),
        })
    }

    fn forward<T: Ops>(&self, Streams { img, txt }: Streams<T>, c: &T) -> Result<Streams<T>> {
        let mut mod_txt = Vec::new();
        let txt_qkv = match &self.context_block {
            ContextBlock::PreOnly { norm, qkv } => qkv.forward(&norm.forward(&txt, c)?)?,
            ContextBlock::Full(block) => {
                mod_txt = block.ada_ln_modulation.forward(c)?;
                block.attn.qkv.forward(&mod_txt[0].norm(&txt)?)?
            }
        };
        let mod_img = self.x_block.ada_ln_modulation.forward(c)?;
        let img_qkv = self.x_block.attn.qkv.forward(&mod_img[0].norm(&img)?)?;
        let attn = joint_attention(txt_qkv, img_qkv, None, self.attention)?;

        let mut x = mod_img[0].add_gated(&img, &self.x_block.attn.proj, &attn.img)?;
        if let Some(attn2) = &self.attn2 {
            let qkv = attn2.qkv.forward(&mod_img[2].norm(&img)?)?;
            x = mod_img[2].add_gated(&x, &attn2.proj, &qkv.attention(None, self.attention)?)?;
        }
        let img = mod_img[1].add_mlp(&x, &self.x_block.mlp)?;

        let ContextBlock::Full(block) = &self.context_block else {
            return Ok(Streams { img, txt });
        };
        let txt = mod_txt[0].add_gated(&txt, &block.attn.proj, &attn.txt)?;
        let txt = mod_txt[1].add_mlp(&txt, &block.mlp)?;
        Ok(Streams { img, txt })
    }
}

impl DenoiserNetwork for Mmdit {
    fn has_fixed_positions(&self) -> bool {
        true
    }

    fn latent_channels(&self) -> usize {
        self.x_embedder.inputs() / 4
    }

    fn embed_timestep(&self, timestep: f64) -> Array {
        timestep_embedding(timestep, self.t_embedder.in_dim())
    }

    fn add_conditions(
        &self,
        runtime: &dyn Runtime,
        inputs: &DenoiserInputs,
        _: &[Branch],
        conditions: &mut Conditions<Array>,
    ) -> Result<()> {
        let rows = self.cropped_positions(inputs.latent_size)?;
        conditions.positions = Some(runtime.gather_rows(&self.pos_embed, &rows)?);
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

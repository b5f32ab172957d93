//! The blocks of the UNet.

use super::blocks::{Attention, Mlp, MlpIn, ResnetBlock};
use super::ip_adapter::ImageAttention;
use super::unet_config::UNetConfig;
use crate::error::Result;
use crate::ops::{Activation, AttentionConfig, GroupNorm, Linear, Norm, Ops};
use crate::weights::Params;

/// Where a [`Layer`] is.
pub(super) struct LayerSpec {
    /// Its place in its block's lists of `resnets` and `attentions`.
    pub index: usize,
    pub level: usize,
    /// The blocks of its transformer. With none, it has no transformer.
    pub depth: usize,
    pub only_cross_attention: bool,
}

/// What cross-attention attends to.
#[derive(Clone)]
pub(super) struct Context<T> {
    pub text: T,
    /// The tokens for an IP-Adapter's keys, and those for its values.
    pub image: Option<(T, T)>,
}

/// A residual block that takes the timestep, and at most levels a transformer.
#[derive(Debug)]
pub(super) struct Layer {
    time_emb_proj: Linear,
    resnet: ResnetBlock,
    attention: Option<Transformer2D>,
}

impl Layer {
    pub fn load(
        config: &UNetConfig,
        block: &Params,
        spec: &LayerSpec,
        in_channels: usize,
    ) -> Result<Self> {
        let resnet = block.at("resnets").at(spec.index);
        let attention = block.at("attentions").at(spec.index);
        let channels = config.block_out_channels[spec.level];
        let transformer = || Transformer2D::load(config, &attention, spec);
        Ok(Self {
            resnet: ResnetBlock::load(&resnet, in_channels, channels, config.group_norm())?,
            time_emb_proj: Linear::load(
                &resnet.at("time_emb_proj"),
                config.time_embed_dim(),
                channels,
            )?,
            attention: (spec.depth > 0).then(transformer).transpose()?,
        })
    }

    pub fn transformer_blocks(&mut self) -> &mut [BasicTransformerBlock] {
        match &mut self.attention {
            Some(attention) => &mut attention.transformer_blocks,
            None => &mut [],
        }
    }

    /// `temb` has been through its SiLU.
    pub fn forward<T: Ops>(&self, x: &T, temb: &T, context: &Context<T>) -> Result<T> {
        let temb = temb.linear(&self.time_emb_proj)?.keep_f32();
        let x = self.resnet.forward(x, Some(&temb))?;
        match &self.attention {
            Some(attention) => attention.forward(&x, context),
            None => Ok(x),
        }
    }
}

/// A transformer over the pixels.
#[derive(Debug)]
struct Transformer2D {
    norm: GroupNorm,
    proj_in: Linear,
    transformer_blocks: Vec<BasicTransformerBlock>,
    proj_out: Linear,
}

impl Transformer2D {
    fn load(config: &UNetConfig, params: &Params, spec: &LayerSpec) -> Result<Self> {
        let dim = config.block_out_channels[spec.level];
        let block = |params: &Params, _| BasicTransformerBlock::load(config, params, spec);
        Ok(Self {
            norm: GroupNorm::load(&params.at("norm"), dim, config.norm_num_groups, 1e-6)?,
            proj_in: Linear::load(&params.at("proj_in"), dim, dim)?,
            transformer_blocks: params.list("transformer_blocks", spec.depth, block)?,
            proj_out: Linear::load(&params.at("proj_out"), dim, dim)?,
        })
    }

    fn forward<T: Ops>(&self, x: &T, context: &Context<T>) -> Result<T> {
        let mut h = x.group_norm(&self.norm)?.linear(&self.proj_in)?;
        for block in &self.transformer_blocks {
            h = block.forward(&h, context)?;
        }
        h.linear_add(&self.proj_out, x)
    }
}

/// Self-attention, cross-attention to the text, and a GEGLU feed-forward layer.
#[derive(Debug)]
pub(super) struct BasicTransformerBlock {
    norm1: Norm,
    attn1: Attention,
    only_cross_attention: bool,
    norm2: Norm,
    attn2: Attention,
    image_attention: Option<ImageAttention>,
    norm3: Norm,
    ff: Mlp,
}

impl BasicTransformerBlock {
    fn load(config: &UNetConfig, params: &Params, spec: &LayerSpec) -> Result<Self> {
        let dim = config.block_out_channels[spec.level];
        let attn1_context_dim = if spec.only_cross_attention {
            config.cross_attention_dim
        } else {
            dim
        };
        let norm = |name| Norm::layer(&params.at(name), dim, 1e-5);
        let attention = |params: Params, context_dim| -> Result<Attention> {
            Ok(Attention {
                to_q: Linear::load_no_bias(&params.at("to_q"), dim, dim)?,
                to_k: Linear::load_no_bias(&params.at("to_k"), context_dim, dim)?,
                to_v: Linear::load_no_bias(&params.at("to_v"), context_dim, dim)?,
                to_out: Linear::load(&params.at("to_out.0"), dim, dim)?,
                config: AttentionConfig::new(config.attention_head_dim.at(spec.level)),
            })
        };
        let inner_dim = params.dim("ff.net.2.weight", 1)?;
        let geglu = Linear::load(&params.at("ff.net.0.proj"), dim, 2 * inner_dim)?;
        Ok(Self {
            norm1: norm("norm1")?,
            attn1: attention(params.at("attn1"), attn1_context_dim)?,
            only_cross_attention: spec.only_cross_attention,
            norm2: norm("norm2")?,
            attn2: attention(params.at("attn2"), config.cross_attention_dim)?,
            image_attention: None,
            norm3: norm("norm3")?,
            ff: Mlp {
                mlp_in: MlpIn {
                    up_proj: Some(geglu.chunk(0, 2)?),
                    gate_proj: geglu.chunk(1, 2)?,
                    activation: Activation::Gelu,
                },
                down_proj: Linear::load(&params.at("ff.net.2"), inner_dim, dim)?,
            },
        })
    }

    /// Returns whether `attention` has the shape of its own cross-attention.
    pub fn add_image_attention(&mut self, attention: ImageAttention) -> bool {
        let fits = attention.to_k.weight.dims() == self.attn2.to_k.weight.dims();
        self.image_attention = Some(attention);
        fits
    }

    fn forward<T: Ops>(&self, x: &T, context: &Context<T>) -> Result<T> {
        let h = x.norm(&self.norm1)?;
        let attended = if self.only_cross_attention {
            &context.text
        } else {
            &h
        };
        let x = self.attn1.forward(&h, attended, None, x)?;
        let x = self.cross_attention(&x, context)?;
        self.ff.forward(&x.norm(&self.norm3)?, &x)
    }

    fn cross_attention<T: Ops>(&self, x: &T, context: &Context<T>) -> Result<T> {
        let attn = &self.attn2;
        let query = x.norm(&self.norm2)?.linear(&attn.to_q)?;
        let attend = |key: T, value: T| query.attention(&key, &value, None, attn.config);
        let mut h = attend(
            context.text.linear(&attn.to_k)?,
            context.text.linear(&attn.to_v)?,
        )?;
        if let (Some(image), Some((keys, values))) = (&self.image_attention, &context.image) {
            h = h.add_broadcast(&attend(
                keys.linear(&image.to_k)?,
                values.linear(&image.to_v)?,
            )?)?;
        }
        h.linear_add(&attn.to_out, x)
    }
}

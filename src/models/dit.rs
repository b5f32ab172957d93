//! The layers of a diffusion transformer (Peebles and Xie 2023) that the families share.
//!
//! Fields have the names of Black Forest Labs' code. Weights are asked for by diffusers' names.

use super::blocks::{Mlp, MlpIn, load_linear};
use crate::error::Result;
use crate::ops::{
    Activation, AttentionConfig, Dims, Epilogue, Linear, Norm, Ops, RopeLayout, Size,
};
use crate::weights::Params;

const EPS: f32 = 1e-6;

/// What all of a transformer's blocks have in common.
#[derive(Clone, Copy, Debug)]
pub(super) struct BlockConfig {
    pub hidden_size: usize,
    pub head_dim: usize,
    pub mlp_hidden_dim: usize,
    pub bias: bool,
    /// MLPs are SwiGLU, and not GELU.
    pub swiglu: bool,
    pub qk_norm: bool,
}

impl BlockConfig {
    pub fn attention(&self) -> AttentionConfig {
        AttentionConfig::new(self.hidden_size / self.head_dim)
    }

    /// A layer from `inputs` features to the hidden size.
    pub fn linear_in(&self, params: &Params, inputs: usize) -> Result<Linear> {
        load_linear(params, inputs, self.hidden_size, self.bias)
    }

    /// A layer from the hidden size to `outputs` features.
    pub fn linear_out(&self, params: &Params, outputs: usize) -> Result<Linear> {
        load_linear(params, self.hidden_size, outputs, self.bias)
    }

    pub fn mlp_in(&self, params: &Params) -> Result<MlpIn> {
        if !self.swiglu {
            return Ok(MlpIn {
                gate_proj: self.linear_out(params, self.mlp_hidden_dim)?,
                up_proj: None,
                activation: Activation::GeluTanh,
            });
        }
        let both = self.linear_out(params, 2 * self.mlp_hidden_dim)?;
        Ok(MlpIn {
            gate_proj: both.chunk(0, 2)?,
            up_proj: Some(both.chunk(1, 2)?),
            activation: Activation::Silu,
        })
    }

    pub fn mlp(&self, params: &Params) -> Result<Mlp> {
        Ok(Mlp {
            mlp_in: self.mlp_in(&params.at("net.0.proj"))?,
            down_proj: self.linear_in(&params.at("net.2"), self.mlp_hidden_dim)?,
        })
    }
}

/// `(1 + scale) · LayerNorm(x) + shift`.
pub(super) fn modulate<T: Ops>(x: &T, shift: &T, scale: &T) -> Result<T> {
    x.norm_modulated(&Norm::layer_no_affine(x.dims().width(), EPS), scale, shift)
}

/// adaLN-Zero's vectors for one sublayer.
pub(super) struct ModulationOut<T> {
    shift: T,
    scale: T,
    gate: T,
}

impl<T: Ops> ModulationOut<T> {
    /// Each row of `vectors` has a shift, a scale and a gate of `dim` for each sublayer.
    pub fn split(vectors: &T, dim: usize) -> Result<Vec<Self>> {
        let chunk = |index: usize| vectors.narrow(1, index * dim..(index + 1) * dim);
        let mut sublayers = Vec::new();
        for first in (0..vectors.dims().width() / dim).step_by(3) {
            sublayers.push(Self {
                shift: chunk(first)?,
                scale: chunk(first + 1)?,
                gate: chunk(first + 2)?,
            });
        }
        Ok(sublayers)
    }

    /// `(1 + scale) · norm(x) + shift`.
    pub fn norm_with(&self, x: &T, norm: &Norm) -> Result<T> {
        x.norm_modulated(norm, &self.scale, &self.shift)
    }

    /// `(1 + scale) · LayerNorm(x) + shift`.
    pub fn norm(&self, x: &T) -> Result<T> {
        modulate(x, &self.shift, &self.scale)
    }

    /// `x + gate · layer(h)`.
    pub fn add_gated(&self, x: &T, layer: &Linear, h: &T) -> Result<T> {
        h.linear_with(
            layer,
            Epilogue::none().with_gate(&self.gate).with_residual(x),
        )
    }

    /// `x + gate · mlp((1 + scale) · LayerNorm(x) + shift)`.
    pub fn add_mlp(&self, x: &T, mlp: &Mlp) -> Result<T> {
        self.add_gated(x, &mlp.down_proj, &mlp.mlp_in.forward(&self.norm(x)?)?)
    }
}

#[derive(Debug)]
pub(super) struct Modulation {
    lin: Linear,
}

impl Modulation {
    pub fn load(config: &BlockConfig, params: &Params, sublayers: usize) -> Result<Self> {
        Self::load_layer(config, &params.at("linear"), sublayers)
    }

    pub fn load_layer(config: &BlockConfig, params: &Params, sublayers: usize) -> Result<Self> {
        let lin = config.linear_out(params, 3 * sublayers * config.hidden_size)?;
        Ok(Self { lin })
    }

    /// The vectors of each sublayer. `vec` has been through its SiLU.
    pub fn forward<T: Ops>(&self, vec: &T) -> Result<Vec<ModulationOut<T>>> {
        ModulationOut::split(&vec.linear(&self.lin)?.keep_f32(), self.lin.inputs())
    }
}

/// adaLN without a gate.
#[derive(Debug)]
pub(super) struct AdaLayerNorm {
    shift: Linear,
    scale: Linear,
}

impl AdaLayerNorm {
    /// Files hold both as one layer, in an order that depends on their naming.
    pub fn load(config: &BlockConfig, params: &Params) -> Result<Self> {
        Ok(Self {
            shift: config.linear_out(&params.at("shift"), config.hidden_size)?,
            scale: config.linear_out(&params.at("scale"), config.hidden_size)?,
        })
    }

    /// `vec` has been through its SiLU.
    pub fn forward<T: Ops>(&self, x: &T, vec: &T) -> Result<T> {
        let shift = vec.linear(&self.shift)?.keep_f32();
        let scale = vec.linear(&self.scale)?.keep_f32();
        modulate(x, &shift, &scale)
    }
}

#[derive(Debug)]
pub(super) struct LastLayer {
    ada_ln_modulation: AdaLayerNorm,
    pub linear: Linear,
}

impl LastLayer {
    pub fn load(config: &BlockConfig, params: &Params, out_channels: usize) -> Result<Self> {
        Ok(Self {
            ada_ln_modulation: AdaLayerNorm::load(config, &params.at("norm_out"))?,
            linear: config.linear_out(&params.at("proj_out"), out_channels)?,
        })
    }

    pub fn forward<T: Ops>(&self, x: &T, vec: &T) -> Result<T> {
        let x = self.ada_ln_modulation.forward(x, vec)?;
        Ok(x.linear(&self.linear)?.keep_f32())
    }
}

#[derive(Debug)]
struct QkNorm {
    query_norm: Norm,
    key_norm: Norm,
}

/// The projections to queries, keys and values, which a graph fuses into one GEMM, and their norm.
#[derive(Debug)]
pub(super) struct QkvProjection {
    q: Linear,
    k: Linear,
    v: Linear,
    norm: Option<QkNorm>,
}

impl QkvProjection {
    pub fn load_img(config: &BlockConfig, attn: &Params) -> Result<Self> {
        Self::load(
            config,
            |x| attn.at(format!("to_{x}")),
            |x| attn.at(format!("norm_{x}")),
        )
    }

    pub fn load_txt(config: &BlockConfig, attn: &Params) -> Result<Self> {
        Self::load(
            config,
            |x| attn.at(format!("add_{x}_proj")),
            |x| attn.at(format!("norm_added_{x}")),
        )
    }

    fn load<'a>(
        config: &BlockConfig,
        linear: impl Fn(char) -> Params<'a>,
        norm: impl Fn(char) -> Params<'a>,
    ) -> Result<Self> {
        let qk_norm = || -> Result<QkNorm> {
            Ok(QkNorm {
                query_norm: Norm::rms(&norm('q'), config.head_dim, EPS)?,
                key_norm: Norm::rms(&norm('k'), config.head_dim, EPS)?,
            })
        };
        Ok(Self {
            q: config.linear_out(&linear('q'), config.hidden_size)?,
            k: config.linear_out(&linear('k'), config.hidden_size)?,
            v: config.linear_out(&linear('v'), config.hidden_size)?,
            norm: config.qk_norm.then(qk_norm).transpose()?,
        })
    }

    pub fn forward<T: Ops>(&self, x: &T) -> Result<Qkv<T>> {
        let mut q = x.linear(&self.q)?;
        let mut k = x.linear(&self.k)?;
        let v = x.linear(&self.v)?;
        if let Some(norm) = &self.norm {
            q = q.norm(&norm.query_norm)?;
            k = k.norm(&norm.key_norm)?;
        }
        Ok(Qkv { q, k, v })
    }
}

pub(super) struct Qkv<T> {
    q: T,
    k: T,
    v: T,
}

impl<T: Ops> Qkv<T> {
    /// Attention over the tokens of all `streams` together. Gives each stream's result.
    pub fn joint_attention(
        streams: &[Self],
        pe: Option<&T>,
        config: AttentionConfig,
    ) -> Result<Vec<T>> {
        let join = |part: fn(&Self) -> &T| T::concat(&Vec::from_iter(streams.iter().map(part)), 1);
        let joint = Self {
            q: join(|stream| &stream.q)?,
            k: join(|stream| &stream.k)?,
            v: join(|stream| &stream.v)?,
        };
        let attn = joint.attention(pe, config)?;
        let mut end = 0;
        let result = |stream: &Self| {
            let start = end;
            end += stream.q.dims()[1];
            attn.narrow(1, start..end)
        };
        streams.iter().map(result).collect()
    }

    /// `pe` is a RoPE table.
    pub fn attention(mut self, pe: Option<&T>, config: AttentionConfig) -> Result<T> {
        if let Some(pe) = pe {
            self.q = self.q.rope(pe, RopeLayout::Interleaved)?;
            self.k = self.k.rope(pe, RopeLayout::Interleaved)?;
        }
        self.q.attention(&self.k, &self.v, None, config)
    }
}

/// The two streams of a multimodal transformer.
#[derive(Debug)]
pub(super) struct Streams<T> {
    pub img: T,
    pub txt: T,
}

impl<T> Streams<T> {
    /// From the text's stream and then the image's.
    pub fn of(mut streams: Vec<T>) -> Self {
        let img = streams.swap_remove(1);
        let txt = streams.swap_remove(0);
        Self { img, txt }
    }
}

/// Attention over the text's tokens and the image's together.
pub(super) fn joint_attention<T: Ops>(
    txt: Qkv<T>,
    img: Qkv<T>,
    pe: Option<&T>,
    config: AttentionConfig,
) -> Result<Streams<T>> {
    Ok(Streams::of(Qkv::joint_attention(&[txt, img], pe, config)?))
}

#[derive(Debug)]
pub(super) struct SelfAttention {
    pub qkv: QkvProjection,
    pub proj: Linear,
}

impl SelfAttention {
    pub fn load_img(config: &BlockConfig, attn: &Params) -> Result<Self> {
        Ok(Self {
            qkv: QkvProjection::load_img(config, attn)?,
            proj: config.linear_out(&attn.at("to_out.0"), config.hidden_size)?,
        })
    }

    pub fn load_txt(config: &BlockConfig, attn: &Params) -> Result<Self> {
        Ok(Self {
            qkv: QkvProjection::load_txt(config, attn)?,
            proj: config.linear_out(&attn.at("to_add_out"), config.hidden_size)?,
        })
    }
}

/// The size of a latent in 2×2 patches.
pub(super) fn patch_grid(latent_size: Size) -> Size {
    latent_size.map_sides(|side| side.div_ceil(2))
}

/// An image as a sequence, `[batch, height · width, channels]`.
pub(super) fn to_tokens<T: Ops>(image: &T) -> Result<T> {
    let [batch, height, width, channels] = image.image_dims()?;
    image.reshape(&[batch, height * width, channels])
}

/// A token for each 2×2 patch. An odd side is padded with zeros.
pub(super) fn patchify<T: Ops>(latent: &T) -> Result<T> {
    let [_, height, width, _] = latent.image_dims()?;
    let padded = latent.pad(1, 0, height % 2)?.pad(2, 0, width % 2)?;
    to_tokens(&padded.pixel_unshuffle(2)?)
}

/// The inverse of [`patchify`], for a latent of `size`.
pub(super) fn unpatchify<T: Ops>(tokens: &T, size: Size) -> Result<T> {
    let dims = tokens.dims();
    let patches = tokens.reshape(&patch_grid(size).dims(dims[0], dims.width()))?;
    crop(&patches.pixel_shuffle(2)?, size)
}

/// Removes what [`patchify`] has padded.
pub(super) fn crop<T: Ops>(image: &T, size: Size) -> Result<T> {
    image.narrow(1, 0..size.height)?.narrow(2, 0..size.width)
}

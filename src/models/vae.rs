//! The KL-regularised autoencoder between pictures and latents (Rombach et al. 2022).

use candle_core::Tensor;
use candle_nn::VarBuilder;
use serde::Deserialize;

use super::blocks::{Attention, ResBlock};
use super::config::Config;
use crate::error::Result;
use crate::ops::reference::{channels_first, channels_last};
use crate::ops::{Conv, GroupNorm, Heads, Linear, Ops};
use crate::weights::{Component, Params, Weight};

const EPS: f32 = 1e-6;

/// The sizes of a [`Vae`]. The default is Stable Diffusion 1.5's.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct VaeConfig {
    block_out_channels: Vec<usize>,
    layers_per_block: usize,
    pub(super) latent_channels: usize,
    norm_num_groups: usize,
    use_quant_conv: bool,
    use_post_quant_conv: bool,
    /// How latents are scaled and shifted for the denoiser, if the file says.
    pub(super) scaling_factor: Option<f32>,
    pub(super) shift_factor: Option<f32>,
}

impl Default for VaeConfig {
    fn default() -> Self {
        Self {
            block_out_channels: vec![128, 256, 512, 512],
            layers_per_block: 2,
            latent_channels: 4,
            norm_num_groups: 32,
            use_quant_conv: true,
            use_post_quant_conv: true,
            scaling_factor: None,
            shift_factor: None,
        }
    }
}

impl VaeConfig {
    /// Reads the text of a diffusers `config.json`. Options that are not implemented are refused.
    pub fn from_json(json: &str) -> Result<Self> {
        Self::from_text(json)
    }
}

impl Config for VaeConfig {
    const FIXED: &[(&str, &str)] = &[
        ("act_fn", "\"silu\""),
        ("down_block_types", "\"DownEncoderBlock2D\""),
        ("up_block_types", "\"UpDecoderBlock2D\""),
        ("latents_mean", "null"),
        ("mid_block_add_attention", "true"),
    ];

    fn from_shapes(weights: &Component) -> Result<Self> {
        let levels = 0..weights.count(|level| format!("decoder.up_blocks.{level}"));
        let widths =
            levels.map(|level| weights.length(&format!("encoder.down_blocks.{level}.resnets.0.conv1.bias"), 0));
        let latent_channels = weights.length("decoder.conv_in.weight", 1)?;
        // Only the autoencoders of 16 channels go without them.
        let projected = latent_channels != 16 || weights.has("quant_conv");
        Ok(Self {
            block_out_channels: widths.collect::<Result<_>>()?,
            layers_per_block: weights.count(|index| format!("encoder.down_blocks.0.resnets.{index}")),
            latent_channels,
            use_quant_conv: projected,
            use_post_quant_conv: projected,
            ..Self::default()
        })
    }
}

/// The autoencoder of Stable Diffusion. Its latents are as it was trained, without the denoiser's scaling.
#[derive(Debug)]
pub struct Vae {
    encoder: Half,
    to_moments: Option<Linear>,
    from_latent: Option<Linear>,
    decoder: Half,
    /// FLUX.2's: the mean and the variance of each channel of a 2×2 patch.
    pub(super) statistics: Option<[Weight; 2]>,
}

impl Vae {
    /// Loads the weights of diffusers' `AutoencoderKL`.
    pub fn new(config: &VaeConfig, weights: &VarBuilder) -> Result<Self> {
        Self::load(config, &Params::new(weights))
    }

    /// Takes `[batch, 3, height, width]` in [−1, 1]. Gives the latent's mean, and in as many more
    /// channels the logarithm of its variance.
    pub fn encode(&self, pixels: &Tensor) -> Result<Tensor> {
        channels_first(&self.moments(&channels_last(pixels)?)?)
    }

    /// Takes `[batch, channels, height, width]`. Gives pixels in about [−1, 1].
    pub fn decode(&self, latent: &Tensor) -> Result<Tensor> {
        channels_first(&self.pixels(&channels_last(latent)?)?)
    }

    /// Pixels to a latent cell, along each side.
    pub(super) fn scale(&self) -> usize {
        1 << (self.decoder.levels.len() - 1)
    }

    pub(super) fn moments<T: Ops>(&self, pixels: &T) -> Result<T> {
        let encoder = &self.encoder;
        let x = encoder.finish(&encoder.middle(&encoder.resample(pixels.conv(&encoder.conv_in)?)?)?)?;
        self.to_moments.iter().try_fold(x, |x, layer| x.linear(layer))
    }

    pub(super) fn pixels<T: Ops>(&self, latent: &T) -> Result<T> {
        let (decoder, x) =
            (&self.decoder, self.from_latent.iter().try_fold(latent.clone(), |x, layer| x.linear(layer))?);
        decoder.finish(&decoder.resample(decoder.middle(&x.conv(&decoder.conv_in)?)?)?)
    }

    pub(super) fn load(config: &VaeConfig, params: &Params) -> Result<Self> {
        let channels = config.latent_channels;
        let statistic = |name| params.get(name, &[4 * channels]);
        let statistics = || -> Result<_> { Ok([statistic("bn.running_mean")?, statistic("bn.running_var")?]) };
        let square = |name, width| Linear::load(&params.at(name), width, width);
        Ok(Self {
            encoder: Half::load(config, &params.at("encoder"), Direction::Down)?,
            to_moments: config.use_quant_conv.then(|| square("quant_conv", 2 * channels)).transpose()?,
            from_latent: config.use_post_quant_conv.then(|| square("post_quant_conv", channels)).transpose()?,
            decoder: Half::load(config, &params.at("decoder"), Direction::Up)?,
            statistics: params.contains("bn.running_mean").then(statistics).transpose()?,
        })
    }
}

#[derive(Clone, Copy)]
enum Direction {
    Down,
    Up,
}

/// The encoder or the decoder. They have the same parts, in opposite order.
#[derive(Debug)]
struct Half {
    conv_in: Conv,
    levels: Vec<(Vec<ResBlock>, Option<Conv>)>,
    middle: Vec<ResBlock>,
    attention_norm: GroupNorm,
    attention: Attention,
    norm_out: GroupNorm,
    conv_out: Conv,
}

impl Half {
    fn load(config: &VaeConfig, params: &Params, direction: Direction) -> Result<Self> {
        let (mut widths, groups) = (config.block_out_channels.clone(), config.norm_num_groups);
        let deepest =
            *widths.last().filter(|_| widths.len() <= 8).ok_or_else(|| params.error("the VAE has no levels"))?;
        let (list, layers, inputs, outputs) = match direction {
            Direction::Down => ("down_blocks", config.layers_per_block, 3, 2 * config.latent_channels),
            Direction::Up => {
                widths.reverse();
                ("up_blocks", config.layers_per_block + 1, config.latent_channels, 3)
            }
        };
        let blocks = |params: &Params, count, from, to| {
            params.list("resnets", count, |block, index| {
                ResBlock::load(block, if index == 0 { from } else { to }, to, groups, EPS)
            })
        };
        let level = |params: &Params, level: usize| {
            let width = widths[level];
            let resample = || match direction {
                Direction::Down => {
                    Conv::load(&params.at("downsamplers.0.conv"), width, width).map(|conv| conv.halving(0))
                }
                Direction::Up => Conv::load(&params.at("upsamplers.0.conv"), width, width).map(Conv::doubling),
            };
            Ok((
                blocks(params, layers, widths[level.saturating_sub(1)], width)?,
                (level + 1 < widths.len()).then(resample).transpose()?,
            ))
        };
        let (attention, last) = (params.at("mid_block.attentions.0"), widths[widths.len() - 1]);
        Ok(Self {
            conv_in: Conv::load(&params.at("conv_in"), inputs, widths[0])?,
            levels: params.list(list, widths.len(), level)?,
            middle: blocks(&params.at("mid_block"), 2, deepest, deepest)?,
            attention_norm: GroupNorm::load(&attention.at("group_norm"), deepest, groups, EPS)?,
            attention: Attention::load(&attention, ["to_q", "to_k", "to_v", "to_out.0"], deepest, Heads::new(1))?,
            norm_out: GroupNorm::load(&params.at("conv_norm_out"), last, groups, EPS)?,
            conv_out: Conv::load(&params.at("conv_out"), last, outputs)?,
        })
    }

    fn resample<T: Ops>(&self, x: T) -> Result<T> {
        self.levels.iter().try_fold(x, |x, (blocks, resample)| {
            let x = blocks.iter().try_fold(x, |x, block| block.forward(&x, None))?;
            resample.iter().try_fold(x, |x, conv| x.conv(conv))
        })
    }

    fn middle<T: Ops>(&self, x: &T) -> Result<T> {
        let x = self.middle[0].forward(x, None)?;
        let h = x.group_norm(&self.attention_norm)?;
        self.middle[1].forward(&self.attention.forward(&h, &h, &x)?, None)
    }

    fn finish<T: Ops>(&self, x: &T) -> Result<T> {
        x.group_norm_silu(&self.norm_out)?.conv(&self.conv_out)
    }
}

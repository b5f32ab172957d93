//! The KL-regularised autoencoder between images and latents (Rombach et al. 2022).

use candle_core::Tensor;
use candle_nn::VarBuilder;
use serde::Deserialize;

use super::blocks::{Attention, GroupNormConfig, ResnetBlock};
use super::config::Config;
use crate::error::Result;
use crate::ops::reference::{channels_first, channels_last};
use crate::ops::{AttentionConfig, Conv, GroupNorm, Linear, Ops};
use crate::weights::{Component, Params, Schema, Weight};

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
    /// The statistics of each channel, by which latents are standardised before that.
    pub(super) latents_mean: Option<Vec<f32>>,
    pub(super) latents_std: Option<Vec<f32>>,
    /// False in a VAE that was fine-tuned to run in f16.
    pub(super) force_upcast: bool,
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
            latents_mean: None,
            latents_std: None,
            force_upcast: true,
        }
    }
}

impl VaeConfig {
    /// Reads the text of a diffusers `config.json`. Options that are not implemented are refused.
    pub fn from_json(json: &str) -> Result<Self> {
        Self::from_text(json)
    }

    fn group_norm(&self) -> GroupNormConfig {
        GroupNormConfig {
            groups: self.norm_num_groups,
            eps: 1e-6,
        }
    }
}

impl Config for VaeConfig {
    const SCHEMA: Schema = Schema {
        fixed: &[
            ("act_fn", "\"silu\""),
            ("down_block_types", "\"DownEncoderBlock2D\""),
            ("up_block_types", "\"UpDecoderBlock2D\""),
            ("batch_norm_eps", "1e-4"),
            ("mid_block_add_attention", "true"),
            ("patch_size", "2"),
        ],
        ignored: "batch_norm_momentum in_channels out_channels sample_size",
        ..Schema::EMPTY
    };

    fn from_shapes(weights: &Component) -> Result<Self> {
        let levels = 0..weights.count(|level| format!("decoder.up_blocks.{level}"));
        let width = |level| {
            weights.dim(
                &format!("encoder.down_blocks.{level}.resnets.0.conv1.bias"),
                0,
            )
        };
        let latent_channels = weights.dim("decoder.conv_in.weight", 1)?;
        // Only the autoencoders of 16 channels go without them.
        let has_quant_convs = latent_channels != 16 || weights.has("quant_conv");
        Ok(Self {
            block_out_channels: levels.map(width).collect::<Result<_>>()?,
            layers_per_block: weights.count(|i| format!("encoder.down_blocks.0.resnets.{i}")),
            latent_channels,
            use_quant_conv: has_quant_convs,
            use_post_quant_conv: has_quant_convs,
            ..Self::default()
        })
    }
}

/// The autoencoder of Stable Diffusion and FLUX. Its latents are as it was trained, without the
/// denoiser's scaling.
#[derive(Debug)]
pub struct Vae {
    encoder: Encoder,
    quant_conv: Option<Linear>,
    post_quant_conv: Option<Linear>,
    decoder: Decoder,
    pub(super) bn: Option<BatchNorm>,
}

/// FLUX.2's statistics of each channel of a 2×2 patch.
#[derive(Debug)]
pub(super) struct BatchNorm {
    pub running_mean: Weight,
    pub running_var: Weight,
}

impl Vae {
    /// Loads the weights of diffusers' `AutoencoderKL`.
    pub fn new(config: &VaeConfig, weights: &VarBuilder) -> Result<Self> {
        Self::load(config, &Params::new(weights))
    }

    /// Takes `[batch, 3, height, width]` in [−1, 1]. Gives the latent's mean, and in as many more
    /// channels the logarithm of its variance.
    pub fn encode(&self, pixels: &Tensor) -> Result<Tensor> {
        channels_first(&self.run_encoder(&channels_last(pixels)?)?)
    }

    /// Takes `[batch, channels, height, width]`. Gives pixels in about [−1, 1].
    pub fn decode(&self, latent: &Tensor) -> Result<Tensor> {
        channels_first(&self.run_decoder(&channels_last(latent)?)?)
    }

    pub(super) fn scale_factor(&self) -> usize {
        1 << (self.decoder.up_blocks.len() - 1)
    }

    pub(super) fn run_encoder<T: Ops>(&self, pixels: &T) -> Result<T> {
        let moments = self.encoder.forward(pixels)?;
        match &self.quant_conv {
            Some(quant_conv) => moments.linear(quant_conv),
            None => Ok(moments),
        }
    }

    pub(super) fn run_decoder<T: Ops>(&self, latent: &T) -> Result<T> {
        match &self.post_quant_conv {
            Some(post_quant_conv) => self.decoder.forward(&latent.linear(post_quant_conv)?),
            None => self.decoder.forward(latent),
        }
    }

    pub(super) fn load(config: &VaeConfig, params: &Params) -> Result<Self> {
        if !(1..=8).contains(&config.block_out_channels.len()) {
            return Err(params.error("the VAE has no levels, or more than 8"));
        }
        let channels = config.latent_channels;
        let conv_1x1 = |name, channels| Linear::load(&params.at(name), channels, channels);
        let quant_conv = || conv_1x1("quant_conv", 2 * channels);
        let post_quant_conv = || conv_1x1("post_quant_conv", channels);
        let bn = || -> Result<BatchNorm> {
            Ok(BatchNorm {
                running_mean: params.get("bn.running_mean", &[4 * channels])?,
                running_var: params.get("bn.running_var", &[4 * channels])?,
            })
        };
        Ok(Self {
            encoder: Encoder::load(config, &params.at("encoder"))?,
            quant_conv: config.use_quant_conv.then(quant_conv).transpose()?,
            post_quant_conv: config
                .use_post_quant_conv
                .then(post_quant_conv)
                .transpose()?,
            decoder: Decoder::load(config, &params.at("decoder"))?,
            bn: params.contains("bn.running_mean").then(bn).transpose()?,
        })
    }
}

#[derive(Debug)]
struct Encoder {
    conv_in: Conv,
    down_blocks: Vec<Block>,
    mid_block: MidBlock,
    conv_norm_out: GroupNorm,
    conv_out: Conv,
}

impl Encoder {
    fn load(config: &VaeConfig, params: &Params) -> Result<Self> {
        let widths = &config.block_out_channels;
        let deepest = widths[widths.len() - 1];
        let down_block = |block: &Params, level: usize| {
            let resnets = load_resnets(config, block, config.layers_per_block, widths, level)?;
            let mut resampler = None;
            if level + 1 < widths.len() {
                let conv = Conv::load(
                    &block.at("downsamplers.0.conv"),
                    widths[level],
                    widths[level],
                )?;
                resampler = Some(conv.with_stride(2).without_padding_before());
            }
            Ok(Block { resnets, resampler })
        };
        Ok(Self {
            conv_in: Conv::load(&params.at("conv_in"), 3, widths[0])?,
            down_blocks: params.list("down_blocks", widths.len(), down_block)?,
            mid_block: MidBlock::load(config, &params.at("mid_block"), deepest)?,
            conv_norm_out: config
                .group_norm()
                .load(&params.at("conv_norm_out"), deepest)?,
            conv_out: Conv::load(&params.at("conv_out"), deepest, 2 * config.latent_channels)?,
        })
    }

    fn forward<T: Ops>(&self, pixels: &T) -> Result<T> {
        let mut x = pixels.conv(&self.conv_in)?;
        for block in &self.down_blocks {
            x = block.forward(x)?;
        }
        let x = self.mid_block.forward(&x)?;
        x.group_norm_silu(&self.conv_norm_out)?.conv(&self.conv_out)
    }
}

#[derive(Debug)]
struct Decoder {
    conv_in: Conv,
    mid_block: MidBlock,
    up_blocks: Vec<Block>,
    conv_norm_out: GroupNorm,
    conv_out: Conv,
}

impl Decoder {
    fn load(config: &VaeConfig, params: &Params) -> Result<Self> {
        let widths: Vec<usize> = config.block_out_channels.iter().rev().copied().collect();
        let last = widths[widths.len() - 1];
        let up_block = |block: &Params, level: usize| {
            let resnets = load_resnets(config, block, config.layers_per_block + 1, &widths, level)?;
            let mut resampler = None;
            if level + 1 < widths.len() {
                let conv =
                    Conv::load(&block.at("upsamplers.0.conv"), widths[level], widths[level])?;
                resampler = Some(conv.with_upsampling());
            }
            Ok(Block { resnets, resampler })
        };
        Ok(Self {
            conv_in: Conv::load(&params.at("conv_in"), config.latent_channels, widths[0])?,
            up_blocks: params.list("up_blocks", widths.len(), up_block)?,
            mid_block: MidBlock::load(config, &params.at("mid_block"), widths[0])?,
            conv_norm_out: config
                .group_norm()
                .load(&params.at("conv_norm_out"), last)?,
            conv_out: Conv::load(&params.at("conv_out"), last, 3)?,
        })
    }

    fn forward<T: Ops>(&self, latent: &T) -> Result<T> {
        let mut x = self.mid_block.forward(&latent.conv(&self.conv_in)?)?;
        for block in &self.up_blocks {
            x = block.forward(x)?;
        }
        x.group_norm_silu(&self.conv_norm_out)?.conv(&self.conv_out)
    }
}

/// The first takes the channels of the level before.
fn load_resnets(
    config: &VaeConfig,
    block: &Params,
    count: usize,
    widths: &[usize],
    level: usize,
) -> Result<Vec<ResnetBlock>> {
    block.list("resnets", count, |resnet, index| {
        let from_level = if index == 0 {
            level.saturating_sub(1)
        } else {
            level
        };
        ResnetBlock::load(
            resnet,
            widths[from_level],
            widths[level],
            config.group_norm(),
        )
    })
}

/// The layers at one resolution, and the downsampler or upsampler to the next.
#[derive(Debug)]
struct Block {
    resnets: Vec<ResnetBlock>,
    resampler: Option<Conv>,
}

impl Block {
    fn forward<T: Ops>(&self, mut x: T) -> Result<T> {
        for resnet in &self.resnets {
            x = resnet.forward(&x, None)?;
        }
        match &self.resampler {
            Some(resampler) => x.conv(resampler),
            None => Ok(x),
        }
    }
}

#[derive(Debug)]
struct MidBlock {
    resnets: Vec<ResnetBlock>,
    group_norm: GroupNorm,
    attention: Attention,
}

impl MidBlock {
    fn load(config: &VaeConfig, params: &Params, channels: usize) -> Result<Self> {
        let attention = params.at("attentions.0");
        let projection = |name| Linear::load(&attention.at(name), channels, channels);
        Ok(Self {
            resnets: load_resnets(config, params, 2, &[channels], 0)?,
            group_norm: config
                .group_norm()
                .load(&attention.at("group_norm"), channels)?,
            attention: Attention {
                to_q: projection("to_q")?,
                to_k: projection("to_k")?,
                to_v: projection("to_v")?,
                to_out: projection("to_out.0")?,
                config: AttentionConfig::new(1),
            },
        })
    }

    fn forward<T: Ops>(&self, x: &T) -> Result<T> {
        let x = self.resnets[0].forward(x, None)?;
        let h = x.group_norm(&self.group_norm)?;
        let x = self.attention.forward(&h, &h, None, &x)?;
        self.resnets[1].forward(&x, None)
    }
}

//! The UNet's sizes.

use serde::Deserialize;

use super::blocks::GroupNormConfig;
use super::config::{Config, PerLevel};
use crate::error::Result;
use crate::weights::{Component, Part};

/// The sizes of a [`UNet`](super::UNet) or a [`ControlNet`](super::ControlNet). The default is
/// Stable Diffusion 1.5's.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct UNetConfig {
    pub(super) in_channels: usize,
    pub(super) out_channels: usize,
    pub(super) block_out_channels: Vec<usize>,
    pub(super) down_block_types: Vec<DownBlock>,
    pub(super) up_block_types: Vec<UpBlock>,
    pub(super) layers_per_block: usize,
    pub(super) transformer_layers_per_block: PerLevel,
    /// Despite its name, the number of heads.
    pub(super) attention_head_dim: PerLevel,
    pub(super) cross_attention_dim: usize,
    pub(super) norm_num_groups: usize,
    pub(super) norm_eps: f32,
    /// Present in SDXL, whose timestep features also take in a vector.
    pub(super) addition_embed_type: Option<String>,
    /// The latent's side in training.
    pub(super) sample_size: PerLevel,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
pub(super) enum DownBlock {
    #[serde(rename = "DownBlock2D")]
    Plain,
    #[serde(rename = "CrossAttnDownBlock2D")]
    CrossAttn,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
pub(super) enum UpBlock {
    #[serde(rename = "UpBlock2D")]
    Plain,
    #[serde(rename = "CrossAttnUpBlock2D")]
    CrossAttn,
}

impl Default for UNetConfig {
    fn default() -> Self {
        Self {
            in_channels: 4,
            out_channels: 4,
            block_out_channels: vec![320, 640, 1280, 1280],
            down_block_types: vec![
                DownBlock::CrossAttn,
                DownBlock::CrossAttn,
                DownBlock::CrossAttn,
                DownBlock::Plain,
            ],
            up_block_types: vec![
                UpBlock::Plain,
                UpBlock::CrossAttn,
                UpBlock::CrossAttn,
                UpBlock::CrossAttn,
            ],
            layers_per_block: 2,
            transformer_layers_per_block: PerLevel::All(1),
            attention_head_dim: PerLevel::All(8),
            cross_attention_dim: 768,
            norm_num_groups: 32,
            norm_eps: 1e-5,
            addition_embed_type: None,
            sample_size: PerLevel::All(64),
        }
    }
}

impl UNetConfig {
    /// Reads the text of a diffusers `config.json`. Options that are not implemented are refused.
    pub fn from_json(json: &str) -> Result<Self> {
        Self::from_text(json)
    }

    pub(super) fn group_norm(&self) -> GroupNormConfig {
        GroupNormConfig {
            groups: self.norm_num_groups,
            eps: self.norm_eps,
        }
    }

    pub(super) fn time_embed_dim(&self) -> usize {
        4 * self.block_out_channels[0]
    }
}

impl Config for UNetConfig {
    const FIXED_OPTIONS: &[(&str, &str)] = &[
        ("act_fn", "\"silu\""),
        ("addition_embed_type", "\"text_time\""),
        ("controlnet_conditioning_channel_order", "\"rgb\""),
        ("global_pool_conditions", "false"),
        ("attention_type", "\"default\""),
        ("center_input_sample", "false"),
        ("class_embed_type", "null"),
        ("cross_attention_norm", "null"),
        ("downsample_padding", "1"),
        ("dual_cross_attention", "false"),
        ("encoder_hid_dim", "null"),
        ("flip_sin_to_cos", "true"),
        ("freq_shift", "0"),
        ("mid_block_scale_factor", "1"),
        ("mid_block_type", "\"UNetMidBlock2DCrossAttn\""),
        ("num_class_embeds", "null"),
        ("only_cross_attention", "false"),
        ("resnet_out_scale_factor", "1"),
        ("resnet_skip_time_act", "false"),
        ("resnet_time_scale_shift", "\"default\""),
        ("time_cond_proj_dim", "null"),
        ("time_embedding_act_fn", "null"),
        ("time_embedding_type", "\"positional\""),
        ("timestep_post_act", "null"),
    ];

    fn from_shapes(weights: &Component) -> Result<Self> {
        let params = weights.params();
        let depth = |block: &str| {
            let list = format!("{block}.attentions.0.transformer_blocks");
            params.count(&list, &["norm1.weight"])
        };
        let mut widths = Vec::new();
        let mut depths = Vec::new();
        let mut down_block_types = Vec::new();
        let mut up_block_types = Vec::new();
        for level in 0..weights.count(|level| format!("down_blocks.{level}.resnets.0.conv1")) {
            let block = format!("down_blocks.{level}");
            widths.push(params.at(&block).dim("resnets.0.conv1.bias", 0)?);
            depths.push(depth(&block));
            if depths[level] > 0 {
                down_block_types.push(DownBlock::CrossAttn);
                up_block_types.insert(0, UpBlock::CrossAttn);
            } else {
                down_block_types.push(DownBlock::Plain);
                up_block_types.insert(0, UpBlock::Plain);
            }
        }
        if let Some(last) = depths.last_mut() {
            *last = depth("mid_block");
        }
        let to_k = "mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight";
        let context_dim = params.dim(to_k, 1)?;
        // No shape shows the heads. Stable Diffusion 1 has eight, and its successors, with wider
        // contexts, have heads of 64.
        let heads = |width: &usize| if context_dim < 1024 { 8 } else { width / 64 };
        let is_xl = weights.has("add_embedding.linear_1");
        Ok(Self {
            in_channels: params.dim("conv_in.weight", 1)?,
            out_channels: match weights.part {
                Part::ControlNet => 0,
                _ => params.dim("conv_out.weight", 0)?,
            },
            down_block_types,
            up_block_types,
            layers_per_block: weights.count(|i| format!("down_blocks.0.resnets.{i}.conv1")),
            transformer_layers_per_block: PerLevel::Each(depths),
            attention_head_dim: PerLevel::Each(widths.iter().map(heads).collect()),
            block_out_channels: widths,
            cross_attention_dim: context_dim,
            addition_embed_type: is_xl.then(|| "text_time".into()),
            sample_size: PerLevel::All(if is_xl { 128 } else { 64 }),
            ..Self::default()
        })
    }
}

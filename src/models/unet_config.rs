//! The UNet's sizes.

use serde::Deserialize;

use super::blocks::GroupNormConfig;
use super::config::{Config, PerLevel};
use super::unet_blocks::LayerSpec;
use crate::error::Result;
use crate::weights::{Component, Part, Schema};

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
    mid_block_type: Option<MidBlock>,
    pub(super) layers_per_block: PerLevel,
    /// The depth of each layer's transformer, by level.
    transformer_layers_per_block: PerLevel<PerLevel>,
    /// The same for the up blocks, in their own order, if they differ.
    reverse_transformer_layers_per_block: Option<PerLevel<PerLevel>>,
    /// The same for the mid block, if it differs from the last level's first.
    #[serde(skip)]
    mid_block_depth: Option<usize>,
    /// Self-attention is replaced by a second cross-attention.
    only_cross_attention: PerLevel<bool>,
    /// Despite its name, the number of heads.
    pub(super) attention_head_dim: PerLevel,
    pub(super) cross_attention_dim: usize,
    pub(super) norm_num_groups: usize,
    pub(super) norm_eps: f32,
    /// Present in SDXL, whose timestep features also take in a vector.
    pub(super) addition_embed_type: Option<String>,
    pub(super) addition_time_embed_dim: usize,
    time_embedding_dim: Option<usize>,
    /// Present in a latent consistency model, which takes its guidance as an input.
    pub(super) time_cond_proj_dim: Option<usize>,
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

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
enum MidBlock {
    /// One residual block.
    #[serde(rename = "UNetMidBlock2D")]
    Plain,
    /// Two, with a transformer between them.
    #[serde(rename = "UNetMidBlock2DCrossAttn")]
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
            mid_block_type: Some(MidBlock::CrossAttn),
            layers_per_block: PerLevel::All(2),
            transformer_layers_per_block: PerLevel::All(PerLevel::All(1)),
            reverse_transformer_layers_per_block: None,
            mid_block_depth: None,
            only_cross_attention: PerLevel::All(false),
            attention_head_dim: PerLevel::All(8),
            cross_attention_dim: 768,
            norm_num_groups: 32,
            norm_eps: 1e-5,
            addition_embed_type: None,
            addition_time_embed_dim: 256,
            time_embedding_dim: None,
            time_cond_proj_dim: None,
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
        self.time_embedding_dim
            .unwrap_or(4 * self.block_out_channels[0])
    }

    /// Layer `index` of the down block at `level`.
    pub(super) fn down_layer(&self, level: usize, index: usize) -> LayerSpec {
        let depth = match self.down_block_types[level] {
            DownBlock::Plain => 0,
            DownBlock::CrossAttn => self.transformer_layers_per_block.at(level).at(index),
        };
        self.layer(level, index, depth)
    }

    /// The same of the up block.
    pub(super) fn up_layer(&self, level: usize, index: usize) -> LayerSpec {
        let position = self.block_out_channels.len() - 1 - level;
        let depths = match &self.reverse_transformer_layers_per_block {
            Some(reversed) => reversed.at(position),
            None => self.transformer_layers_per_block.at(level),
        };
        let depth = match self.up_block_types[position] {
            UpBlock::Plain => 0,
            UpBlock::CrossAttn => depths.at(index),
        };
        self.layer(level, index, depth)
    }

    pub(super) fn mid_layers(&self) -> Vec<LayerSpec> {
        let level = self.block_out_channels.len() - 1;
        let layer = |index, depth| LayerSpec {
            only_cross_attention: false,
            ..self.layer(level, index, depth)
        };
        let depth = self.transformer_layers_per_block.at(level).at(0);
        match self.mid_block_type {
            None => Vec::new(),
            Some(MidBlock::Plain) => vec![layer(0, 0)],
            Some(MidBlock::CrossAttn) => {
                vec![layer(0, self.mid_block_depth.unwrap_or(depth)), layer(1, 0)]
            }
        }
    }

    fn layer(&self, level: usize, index: usize, depth: usize) -> LayerSpec {
        LayerSpec {
            index,
            level,
            depth,
            only_cross_attention: self.only_cross_attention.at(level),
        }
    }
}

impl Config for UNetConfig {
    const SCHEMA: Schema = Schema {
        fixed: &[
            ("act_fn", "\"silu\""),
            ("addition_embed_type", "\"text_time\""),
            ("attention_type", "\"default\""),
            ("center_input_sample", "false"),
            ("class_embeddings_concat", "false"),
            ("controlnet_conditioning_channel_order", "\"rgb\""),
            ("downsample_padding", "1"),
            ("dual_cross_attention", "false"),
            ("flip_sin_to_cos", "true"),
            ("freq_shift", "0"),
            ("global_pool_conditions", "false"),
            ("mid_block_scale_factor", "1"),
            ("resnet_out_scale_factor", "1"),
            ("resnet_skip_time_act", "false"),
            ("resnet_time_scale_shift", "\"default\""),
            ("time_embedding_type", "\"positional\""),
        ],
        ignored: "addition_embed_type_num_heads conditioning_channels \
                  conditioning_embedding_out_channels conv_in_kernel conv_out_kernel dropout \
                  mid_block_only_cross_attention num_control_type num_proj_channel \
                  num_trans_channel num_trans_head num_trans_layer \
                  projection_class_embeddings_input_dim upcast_attention use_linear_projection",
        nullable: &["mid_block_type"],
        ..Schema::EMPTY
    };

    fn from_shapes(weights: &Component) -> Result<Self> {
        let params = weights.params();
        let transformer =
            |block: &str, index| format!("{block}.attentions.{index}.transformer_blocks");
        let depths = |block: &str, layers: usize| {
            let depth = |index| params.count(&transformer(block, index), &["norm1.weight"]);
            PerLevel::Each((0..layers).map(depth).collect())
        };
        let levels = weights.count(|level| format!("down_blocks.{level}.resnets.0.conv1"));
        let mut widths = Vec::new();
        let mut layer_counts = Vec::new();
        let mut down_depths = Vec::new();
        let mut up_depths = Vec::new();
        let mut only_cross_attention = Vec::new();
        let mut to_k = format!("{}.0.attn2.to_k.weight", transformer("mid_block", 0));
        for level in 0..levels {
            let block = format!("down_blocks.{level}");
            let width = params.at(&block).dim("resnets.0.conv1.bias", 0)?;
            let layers = weights.count(|index| format!("{block}.resnets.{index}.conv1"));
            widths.push(width);
            layer_counts.push(layers);
            down_depths.push(depths(&block, layers));
            up_depths.insert(
                0,
                depths(&format!("up_blocks.{}", levels - 1 - level), layers + 1),
            );
            let first = format!("{}.0", transformer(&block, 0));
            let self_attention_dim = params.at(&first).dim("attn1.to_k.weight", 1);
            only_cross_attention.push(self_attention_dim.is_ok_and(|dim| dim != width));
            if weights.has(&first) {
                to_k = format!("{first}.attn2.to_k.weight");
            }
        }
        let mid_block_type = if weights.has("mid_block.resnets.1") {
            Some(MidBlock::CrossAttn)
        } else {
            weights
                .has("mid_block.resnets.0")
                .then_some(MidBlock::Plain)
        };
        let context_dim = params.dim(&to_k, 1)?;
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
            down_block_types: vec![DownBlock::CrossAttn; levels],
            up_block_types: vec![UpBlock::CrossAttn; levels],
            mid_block_type,
            layers_per_block: PerLevel::Each(layer_counts),
            transformer_layers_per_block: PerLevel::Each(down_depths),
            reverse_transformer_layers_per_block: Some(PerLevel::Each(up_depths)),
            mid_block_depth: Some(depths("mid_block", 1).at(0)),
            only_cross_attention: PerLevel::Each(only_cross_attention),
            attention_head_dim: PerLevel::Each(widths.iter().map(heads).collect()),
            block_out_channels: widths,
            cross_attention_dim: context_dim,
            addition_embed_type: is_xl.then(|| "text_time".into()),
            time_cond_proj_dim: params.dim("time_embedding.cond_proj.weight", 1).ok(),
            sample_size: PerLevel::All(if is_xl { 128 } else { 64 }),
            ..Self::default()
        })
    }
}

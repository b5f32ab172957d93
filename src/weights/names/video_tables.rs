//! Tables of the video models' weight names, in the form of [`super::tables`].

use super::tables::{PrefixRule, Replacements, rename};

/// Wan's transformer, outside its blocks.
pub(super) const WAN: &[PrefixRule] = &[
    rename("patch_embedding", "patch_embedding"),
    rename(
        "condition_embedder.time_embedder.linear_1",
        "time_embedding.0",
    ),
    rename(
        "condition_embedder.time_embedder.linear_2",
        "time_embedding.2",
    ),
    rename("condition_embedder.time_proj", "time_projection.1"),
    rename(
        "condition_embedder.text_embedder.linear_1",
        "text_embedding.0",
    ),
    rename(
        "condition_embedder.text_embedder.linear_2",
        "text_embedding.2",
    ),
    rename(
        "condition_embedder.image_embedder.pos_embed",
        "img_emb.emb_pos",
    ),
    rename("condition_embedder.image_embedder.norm1", "img_emb.proj.0"),
    rename(
        "condition_embedder.image_embedder.ff.net.0.proj",
        "img_emb.proj.1",
    ),
    rename(
        "condition_embedder.image_embedder.ff.net.2",
        "img_emb.proj.3",
    ),
    rename("condition_embedder.image_embedder.norm2", "img_emb.proj.4"),
    rename("scale_shift_table", "head.modulation"),
    rename("proj_out", "head.head"),
];

pub(super) const WAN_BLOCK: Replacements = &[
    ("scale_shift_table", "modulation"),
    ("attn1", "self_attn"),
    ("attn2", "cross_attn"),
    ("to_q", "q"),
    ("to_k", "k"),
    ("to_v", "v"),
    ("to_out.0", "o"),
    ("add_k_proj", "k_img"),
    ("add_v_proj", "v_img"),
    ("norm_added_k", "norm_k_img"),
    ("norm2", "norm3"),
    ("ffn.net.0.proj", "ffn.0"),
    ("ffn.net.2", "ffn.2"),
];

/// Wan's VAE, apart from the numbers of its levels' layers.
pub(super) const WAN_VAE: Replacements = &[
    ("conv1", "residual.2"),
    ("conv2", "residual.6"),
    ("norm1", "residual.0"),
    ("norm2", "residual.3"),
    ("conv_shortcut", "shortcut"),
    ("mid_block.resnets.0", "middle.0"),
    ("mid_block.attentions.0", "middle.1"),
    ("mid_block.resnets.1", "middle.2"),
    ("down_blocks", "downsamples"),
    ("conv_in", "conv1"),
    ("norm_out", "head.0"),
    ("conv_out", "head.2"),
    ("quant_conv", "conv1"),
    ("post_quant_conv", "conv2"),
];

/// UMT5 as Wan ships it.
pub(super) const WAN_T5: Replacements = &[
    ("shared", "token_embedding"),
    ("encoder.final_layer_norm", "norm"),
    ("encoder.block", "blocks"),
    (
        "layer.0.SelfAttention.relative_attention_bias",
        "pos_embedding.embedding",
    ),
    ("layer.0.SelfAttention", "attn"),
    ("layer.0.layer_norm", "norm1"),
    ("layer.1.layer_norm", "norm2"),
    ("layer.1.DenseReluDense.wi_0", "ffn.gate.0"),
    ("layer.1.DenseReluDense.wi_1", "ffn.fc1"),
    ("layer.1.DenseReluDense.wo", "ffn.fc2"),
];

/// LTX-Video's transformer.
pub(super) const LTX: Replacements = &[
    ("proj_in", "patchify_proj"),
    ("time_embed", "adaln_single"),
    ("norm_q", "q_norm"),
    ("norm_k", "k_norm"),
];

/// LTX-Video's VAE, apart from the numbers of its blocks.
pub(super) const LTX_VAE: Replacements = &[
    ("resnets", "res_blocks"),
    ("conv_shortcut.conv", "conv_shortcut"),
    ("norm3", "norm3.norm"),
    ("decoder.time_embedder", "decoder.last_time_embedder"),
    (
        "decoder.scale_shift_table",
        "decoder.last_scale_shift_table",
    ),
    ("latents_mean", "per_channel_statistics.mean-of-means"),
    ("latents_std", "per_channel_statistics.std-of-means"),
];

/// Its files number each half's modules through. These are diffusers' names for them, in order.
pub(super) const LTX_ENCODER_0_9: &[&str] = &[
    "down_blocks.0",
    "down_blocks.0.downsamplers.0",
    "down_blocks.0.conv_out",
    "down_blocks.1",
    "down_blocks.1.downsamplers.0",
    "down_blocks.1.conv_out",
    "down_blocks.2",
    "down_blocks.2.downsamplers.0",
    "down_blocks.3",
    "mid_block",
];

pub(super) const LTX_ENCODER_0_9_5: &[&str] = &[
    "down_blocks.0",
    "down_blocks.0.downsamplers.0",
    "down_blocks.1",
    "down_blocks.1.downsamplers.0",
    "down_blocks.2",
    "down_blocks.2.downsamplers.0",
    "down_blocks.3",
    "down_blocks.3.downsamplers.0",
    "mid_block",
];

pub(super) const LTX_DECODER_0_9: &[&str] = &[
    "mid_block",
    "up_blocks.0",
    "up_blocks.1.upsamplers.0",
    "up_blocks.1",
    "up_blocks.2.conv_in",
    "up_blocks.2.upsamplers.0",
    "up_blocks.2",
    "up_blocks.3.conv_in",
    "up_blocks.3.upsamplers.0",
    "up_blocks.3",
];

pub(super) const LTX_DECODER_0_9_1: &[&str] = &[
    "mid_block",
    "up_blocks.0.upsamplers.0",
    "up_blocks.0",
    "up_blocks.1.upsamplers.0",
    "up_blocks.1",
    "up_blocks.2.upsamplers.0",
    "up_blocks.2",
];

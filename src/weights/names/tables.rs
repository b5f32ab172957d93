//! Tables of weight names. Each row has the diffusers name first, then the name in the file.

use super::slice::Slice::{self, FusedMlp, FusedQkv, Half, Third, Transposed, Whole};

/// Runs of dot-separated segments that are replaced wherever they occur in a name.
pub(super) type Replacements = &'static [(&'static str, &'static str)];

/// Translates the start of a name. `#` stands for a block index.
pub(super) struct PrefixRule {
    pub diffusers: &'static str,
    pub stored: &'static str,
    /// Where the weight is within the stored tensor.
    pub slice: Slice,
}

pub(super) const fn rename(diffusers: &'static str, stored: &'static str) -> PrefixRule {
    extract(diffusers, stored, Whole)
}

const fn extract(diffusers: &'static str, stored: &'static str, slice: Slice) -> PrefixRule {
    PrefixRule {
        diffusers,
        stored,
        slice,
    }
}

/// The names that older versions of diffusers and newer versions of transformers use.
pub(super) const VARIANTS: Replacements = &[
    ("to_q", "query"),
    ("to_k", "key"),
    ("to_v", "value"),
    ("to_out.0", "proj_attn"),
    ("text_model", ""),
    ("vision_model", ""),
];

/// CompVis's UNet, outside its down and up blocks.
pub(super) const UNET: Replacements = &[
    ("conv_in", "input_blocks.0.0"),
    ("time_embedding.linear_1", "time_embed.0"),
    ("time_embedding.linear_2", "time_embed.2"),
    ("mid_block.resnets.0", "middle_block.0"),
    ("mid_block.attentions.0", "middle_block.1"),
    ("mid_block.resnets.1", "middle_block.2"),
    ("conv_norm_out", "out.0"),
    ("conv_out", "out.2"),
    ("add_embedding.linear_1", "label_emb.0.0"),
    ("add_embedding.linear_2", "label_emb.0.2"),
    ("controlnet_mid_block", "middle_block_out.0"),
];

/// The layers of a residual block in CompVis's UNet.
pub(super) const UNET_RES_BLOCK: Replacements = &[
    ("norm1", "in_layers.0"),
    ("conv1", "in_layers.2"),
    ("time_emb_proj", "emb_layers.1"),
    ("norm2", "out_layers.0"),
    ("conv2", "out_layers.3"),
    ("conv_shortcut", "skip_connection"),
];

/// CompVis's autoencoder.
pub(super) const VAE: Replacements = &[
    ("mid_block.resnets.0", "mid.block_1"),
    ("mid_block.resnets.1", "mid.block_2"),
    ("mid_block.attentions.0", "mid.attn_1"),
    ("down_blocks", "down"),
    ("up_blocks", "up"),
    ("resnets", "block"),
    ("downsamplers.0", "downsample"),
    ("upsamplers.0", "upsample"),
    ("conv_shortcut", "nin_shortcut"),
    ("conv_norm_out", "norm_out"),
    ("group_norm", "norm"),
    ("to_q", "q"),
    ("to_k", "k"),
    ("to_v", "v"),
    ("to_out.0", "proj_out"),
];

/// FLUX.2's autoencoder keeps these two projections inside its encoder and decoder.
pub(super) const FLUX2_VAE: Replacements = &[
    ("quant_conv", "encoder.quant_conv"),
    ("post_quant_conv", "decoder.post_quant_conv"),
];

/// Layers that diffusers fuses and rushlight keeps separate, and names in which diffusers' FLUX.2
/// differs from its FLUX.1.
pub(super) const DIFFUSERS: &[PrefixRule] = &[
    extract("norm_out.scale", "norm_out.linear", Half(0)),
    extract("norm_out.shift", "norm_out.linear", Half(1)),
    extract(
        "transformer_blocks.#.norm1_context.scale",
        "transformer_blocks.#.norm1_context.linear",
        Half(0),
    ),
    extract(
        "transformer_blocks.#.norm1_context.shift",
        "transformer_blocks.#.norm1_context.linear",
        Half(1),
    ),
    rename("time_text_embed", "time_guidance_embed"),
    rename(
        "transformer_blocks.#.ff.net.0.proj",
        "transformer_blocks.#.ff.linear_in",
    ),
    rename(
        "transformer_blocks.#.ff.net.2",
        "transformer_blocks.#.ff.linear_out",
    ),
    rename(
        "transformer_blocks.#.ff_context.net.0.proj",
        "transformer_blocks.#.ff_context.linear_in",
    ),
    rename(
        "transformer_blocks.#.ff_context.net.2",
        "transformer_blocks.#.ff_context.linear_out",
    ),
    extract(
        "single_transformer_blocks.#.attn.to_q",
        "single_transformer_blocks.#.attn.to_qkv_mlp_proj",
        FusedQkv(0),
    ),
    extract(
        "single_transformer_blocks.#.attn.to_k",
        "single_transformer_blocks.#.attn.to_qkv_mlp_proj",
        FusedQkv(1),
    ),
    extract(
        "single_transformer_blocks.#.attn.to_v",
        "single_transformer_blocks.#.attn.to_qkv_mlp_proj",
        FusedQkv(2),
    ),
    extract(
        "single_transformer_blocks.#.proj_mlp",
        "single_transformer_blocks.#.attn.to_qkv_mlp_proj",
        FusedMlp,
    ),
    rename(
        "single_transformer_blocks.#.proj_out",
        "single_transformer_blocks.#.attn.to_out",
    ),
    rename("shared", "encoder.embed_tokens"),
    rename("model.layers", "layers"),
    rename("model.embed_tokens", "embed_tokens"),
    rename("model.norm", "norm"),
    rename("model", "model.language_model"),
    rename("model", "language_model"),
    extract("blocks.#.attn.q", "blocks.#.attn.qkv", Third(0)),
    extract("blocks.#.attn.k", "blocks.#.attn.qkv", Third(1)),
    extract("blocks.#.attn.v", "blocks.#.attn.qkv", Third(2)),
];

/// Z-Image as ComfyUI has it.
pub(super) const Z_IMAGE: Replacements = &[
    ("all_x_embedder.2-1", "x_embedder"),
    ("all_final_layer.2-1", "final_layer"),
    ("attention.to_out.0", "attention.out"),
    ("attention.norm_q", "attention.q_norm"),
    ("attention.norm_k", "attention.k_norm"),
    ("attention.to_q", "attention.qkv"),
    ("attention.to_k", "attention.qkv"),
    ("attention.to_v", "attention.qkv"),
];

/// OpenCLIP's text encoder.
pub(super) const OPEN_CLIP: &[PrefixRule] = &[
    rename("text_model.embeddings.token_embedding", "token_embedding"),
    rename(
        "text_model.embeddings.position_embedding.weight",
        "positional_embedding",
    ),
    rename("text_model.final_layer_norm", "ln_final"),
    extract("text_projection.weight", "text_projection", Transposed),
    extract(
        "text_model.encoder.layers.#.self_attn.q_proj.weight",
        "transformer.resblocks.#.attn.in_proj_weight",
        Third(0),
    ),
    extract(
        "text_model.encoder.layers.#.self_attn.k_proj.weight",
        "transformer.resblocks.#.attn.in_proj_weight",
        Third(1),
    ),
    extract(
        "text_model.encoder.layers.#.self_attn.v_proj.weight",
        "transformer.resblocks.#.attn.in_proj_weight",
        Third(2),
    ),
    extract(
        "text_model.encoder.layers.#.self_attn.q_proj.bias",
        "transformer.resblocks.#.attn.in_proj_bias",
        Third(0),
    ),
    extract(
        "text_model.encoder.layers.#.self_attn.k_proj.bias",
        "transformer.resblocks.#.attn.in_proj_bias",
        Third(1),
    ),
    extract(
        "text_model.encoder.layers.#.self_attn.v_proj.bias",
        "transformer.resblocks.#.attn.in_proj_bias",
        Third(2),
    ),
    rename(
        "text_model.encoder.layers.#.self_attn",
        "transformer.resblocks.#.attn",
    ),
    rename(
        "text_model.encoder.layers.#.layer_norm1",
        "transformer.resblocks.#.ln_1",
    ),
    rename(
        "text_model.encoder.layers.#.layer_norm2",
        "transformer.resblocks.#.ln_2",
    ),
    rename(
        "text_model.encoder.layers.#.mlp.fc1",
        "transformer.resblocks.#.mlp.c_fc",
    ),
    rename(
        "text_model.encoder.layers.#.mlp.fc2",
        "transformer.resblocks.#.mlp.c_proj",
    ),
    rename("text_model.encoder.layers.#", "transformer.resblocks.#"),
];

/// Black Forest Labs' FLUX.1 and FLUX.2.
pub(super) const FLUX: &[PrefixRule] = &[
    rename("distilled_guidance_layer", "distilled_guidance_layer"),
    rename(
        "distilled_guidance_layer.layers.#.linear_1",
        "distilled_guidance_layer.layers.#.in_layer",
    ),
    rename(
        "distilled_guidance_layer.layers.#.linear_2",
        "distilled_guidance_layer.layers.#.out_layer",
    ),
    rename(
        "distilled_guidance_layer.norms.#.weight",
        "distilled_guidance_layer.norms.#.scale",
    ),
    rename("x_embedder", "img_in"),
    rename("context_embedder", "txt_in"),
    rename(
        "time_text_embed.timestep_embedder.linear_1",
        "time_in.in_layer",
    ),
    rename(
        "time_text_embed.timestep_embedder.linear_2",
        "time_in.out_layer",
    ),
    rename(
        "time_text_embed.guidance_embedder.linear_1",
        "guidance_in.in_layer",
    ),
    rename(
        "time_text_embed.guidance_embedder.linear_2",
        "guidance_in.out_layer",
    ),
    rename(
        "time_text_embed.text_embedder.linear_1",
        "vector_in.in_layer",
    ),
    rename(
        "time_text_embed.text_embedder.linear_2",
        "vector_in.out_layer",
    ),
    rename(
        "double_stream_modulation_img.linear",
        "double_stream_modulation_img.lin",
    ),
    rename(
        "double_stream_modulation_txt.linear",
        "double_stream_modulation_txt.lin",
    ),
    rename(
        "single_stream_modulation.linear",
        "single_stream_modulation.lin",
    ),
    extract("norm_out.shift", "final_layer.adaLN_modulation.1", Half(0)),
    extract("norm_out.scale", "final_layer.adaLN_modulation.1", Half(1)),
    rename("proj_out", "final_layer.linear"),
    rename(
        "transformer_blocks.#.norm1.linear",
        "double_blocks.#.img_mod.lin",
    ),
    extract(
        "transformer_blocks.#.attn.to_q",
        "double_blocks.#.img_attn.qkv",
        Third(0),
    ),
    extract(
        "transformer_blocks.#.attn.to_k",
        "double_blocks.#.img_attn.qkv",
        Third(1),
    ),
    extract(
        "transformer_blocks.#.attn.to_v",
        "double_blocks.#.img_attn.qkv",
        Third(2),
    ),
    rename(
        "transformer_blocks.#.attn.norm_q",
        "double_blocks.#.img_attn.norm.query_norm",
    ),
    rename(
        "transformer_blocks.#.attn.norm_k",
        "double_blocks.#.img_attn.norm.key_norm",
    ),
    rename(
        "transformer_blocks.#.attn.to_out.0",
        "double_blocks.#.img_attn.proj",
    ),
    rename(
        "transformer_blocks.#.ff.net.0.proj",
        "double_blocks.#.img_mlp.0",
    ),
    rename("transformer_blocks.#.ff.net.2", "double_blocks.#.img_mlp.2"),
    rename(
        "transformer_blocks.#.norm1_context.linear",
        "double_blocks.#.txt_mod.lin",
    ),
    extract(
        "transformer_blocks.#.attn.add_q_proj",
        "double_blocks.#.txt_attn.qkv",
        Third(0),
    ),
    extract(
        "transformer_blocks.#.attn.add_k_proj",
        "double_blocks.#.txt_attn.qkv",
        Third(1),
    ),
    extract(
        "transformer_blocks.#.attn.add_v_proj",
        "double_blocks.#.txt_attn.qkv",
        Third(2),
    ),
    rename(
        "transformer_blocks.#.attn.norm_added_q",
        "double_blocks.#.txt_attn.norm.query_norm",
    ),
    rename(
        "transformer_blocks.#.attn.norm_added_k",
        "double_blocks.#.txt_attn.norm.key_norm",
    ),
    rename(
        "transformer_blocks.#.attn.to_add_out",
        "double_blocks.#.txt_attn.proj",
    ),
    rename(
        "transformer_blocks.#.ff_context.net.0.proj",
        "double_blocks.#.txt_mlp.0",
    ),
    rename(
        "transformer_blocks.#.ff_context.net.2",
        "double_blocks.#.txt_mlp.2",
    ),
    rename("transformer_blocks.#", "double_blocks.#"),
    rename(
        "single_transformer_blocks.#.norm.linear",
        "single_blocks.#.modulation.lin",
    ),
    extract(
        "single_transformer_blocks.#.attn.to_q",
        "single_blocks.#.linear1",
        FusedQkv(0),
    ),
    extract(
        "single_transformer_blocks.#.attn.to_k",
        "single_blocks.#.linear1",
        FusedQkv(1),
    ),
    extract(
        "single_transformer_blocks.#.attn.to_v",
        "single_blocks.#.linear1",
        FusedQkv(2),
    ),
    extract(
        "single_transformer_blocks.#.proj_mlp",
        "single_blocks.#.linear1",
        FusedMlp,
    ),
    rename(
        "single_transformer_blocks.#.attn.norm_q",
        "single_blocks.#.norm.query_norm",
    ),
    rename(
        "single_transformer_blocks.#.attn.norm_k",
        "single_blocks.#.norm.key_norm",
    ),
    rename(
        "single_transformer_blocks.#.proj_out",
        "single_blocks.#.linear2",
    ),
    rename("single_transformer_blocks.#", "single_blocks.#"),
];

/// Stability's SD3.
pub(super) const MMDIT: &[PrefixRule] = &[
    rename("pos_embed.pos_embed", "pos_embed"),
    rename("pos_embed.proj", "x_embedder.proj"),
    rename(
        "time_text_embed.timestep_embedder.linear_1",
        "t_embedder.mlp.0",
    ),
    rename(
        "time_text_embed.timestep_embedder.linear_2",
        "t_embedder.mlp.2",
    ),
    rename("time_text_embed.text_embedder.linear_1", "y_embedder.mlp.0"),
    rename("time_text_embed.text_embedder.linear_2", "y_embedder.mlp.2"),
    extract("norm_out.shift", "final_layer.adaLN_modulation.1", Half(0)),
    extract("norm_out.scale", "final_layer.adaLN_modulation.1", Half(1)),
    rename("proj_out", "final_layer.linear"),
    rename(
        "transformer_blocks.#.norm1.linear",
        "joint_blocks.#.x_block.adaLN_modulation.1",
    ),
    extract(
        "transformer_blocks.#.attn.to_q",
        "joint_blocks.#.x_block.attn.qkv",
        Third(0),
    ),
    extract(
        "transformer_blocks.#.attn.to_k",
        "joint_blocks.#.x_block.attn.qkv",
        Third(1),
    ),
    extract(
        "transformer_blocks.#.attn.to_v",
        "joint_blocks.#.x_block.attn.qkv",
        Third(2),
    ),
    rename(
        "transformer_blocks.#.attn.norm_q",
        "joint_blocks.#.x_block.attn.ln_q",
    ),
    rename(
        "transformer_blocks.#.attn.norm_k",
        "joint_blocks.#.x_block.attn.ln_k",
    ),
    rename(
        "transformer_blocks.#.attn.to_out.0",
        "joint_blocks.#.x_block.attn.proj",
    ),
    rename(
        "transformer_blocks.#.ff.net.0.proj",
        "joint_blocks.#.x_block.mlp.fc1",
    ),
    rename(
        "transformer_blocks.#.ff.net.2",
        "joint_blocks.#.x_block.mlp.fc2",
    ),
    rename(
        "transformer_blocks.#.norm1_context.linear",
        "joint_blocks.#.context_block.adaLN_modulation.1",
    ),
    extract(
        "transformer_blocks.#.attn.add_q_proj",
        "joint_blocks.#.context_block.attn.qkv",
        Third(0),
    ),
    extract(
        "transformer_blocks.#.attn.add_k_proj",
        "joint_blocks.#.context_block.attn.qkv",
        Third(1),
    ),
    extract(
        "transformer_blocks.#.attn.add_v_proj",
        "joint_blocks.#.context_block.attn.qkv",
        Third(2),
    ),
    rename(
        "transformer_blocks.#.attn.norm_added_q",
        "joint_blocks.#.context_block.attn.ln_q",
    ),
    rename(
        "transformer_blocks.#.attn.norm_added_k",
        "joint_blocks.#.context_block.attn.ln_k",
    ),
    rename(
        "transformer_blocks.#.attn.to_add_out",
        "joint_blocks.#.context_block.attn.proj",
    ),
    rename(
        "transformer_blocks.#.ff_context.net.0.proj",
        "joint_blocks.#.context_block.mlp.fc1",
    ),
    rename(
        "transformer_blocks.#.ff_context.net.2",
        "joint_blocks.#.context_block.mlp.fc2",
    ),
    extract(
        "transformer_blocks.#.norm1_context.shift",
        "joint_blocks.#.context_block.adaLN_modulation.1",
        Half(0),
    ),
    extract(
        "transformer_blocks.#.norm1_context.scale",
        "joint_blocks.#.context_block.adaLN_modulation.1",
        Half(1),
    ),
    extract(
        "transformer_blocks.#.attn2.to_q",
        "joint_blocks.#.x_block.attn2.qkv",
        Third(0),
    ),
    extract(
        "transformer_blocks.#.attn2.to_k",
        "joint_blocks.#.x_block.attn2.qkv",
        Third(1),
    ),
    extract(
        "transformer_blocks.#.attn2.to_v",
        "joint_blocks.#.x_block.attn2.qkv",
        Third(2),
    ),
    rename(
        "transformer_blocks.#.attn2.norm_q",
        "joint_blocks.#.x_block.attn2.ln_q",
    ),
    rename(
        "transformer_blocks.#.attn2.norm_k",
        "joint_blocks.#.x_block.attn2.ln_k",
    ),
    rename(
        "transformer_blocks.#.attn2.to_out.0",
        "joint_blocks.#.x_block.attn2.proj",
    ),
    rename("transformer_blocks.#.attn2", "joint_blocks.#.x_block.attn2"),
    rename("transformer_blocks.#", "joint_blocks.#"),
];

/// llama.cpp's T5 encoder and Qwen3.
pub(super) const LLAMA_CPP: &[PrefixRule] = &[
    rename("shared", "token_embd"),
    rename("encoder.final_layer_norm", "enc.output_norm"),
    rename(
        "encoder.block.#.layer.0.SelfAttention.q",
        "enc.blk.#.attn_q",
    ),
    rename(
        "encoder.block.#.layer.0.SelfAttention.k",
        "enc.blk.#.attn_k",
    ),
    rename(
        "encoder.block.#.layer.0.SelfAttention.v",
        "enc.blk.#.attn_v",
    ),
    rename(
        "encoder.block.#.layer.0.SelfAttention.o",
        "enc.blk.#.attn_o",
    ),
    rename(
        "encoder.block.#.layer.0.SelfAttention.relative_attention_bias",
        "enc.blk.#.attn_rel_b",
    ),
    rename("encoder.block.#.layer.0.layer_norm", "enc.blk.#.attn_norm"),
    rename(
        "encoder.block.#.layer.1.DenseReluDense.wi_0",
        "enc.blk.#.ffn_gate",
    ),
    rename(
        "encoder.block.#.layer.1.DenseReluDense.wi_1",
        "enc.blk.#.ffn_up",
    ),
    rename(
        "encoder.block.#.layer.1.DenseReluDense.wo",
        "enc.blk.#.ffn_down",
    ),
    rename("encoder.block.#.layer.1.layer_norm", "enc.blk.#.ffn_norm"),
    rename("encoder.block.#", "enc.blk.#"),
    rename("patch_embed.proj", "v.patch_embd"),
    rename("merger.ln_q", "v.post_ln"),
    rename("merger.mlp", "mm"),
    rename("blocks.#.norm1", "v.blk.#.ln1"),
    rename("blocks.#.norm2", "v.blk.#.ln2"),
    rename("blocks.#.attn.q", "v.blk.#.attn_q"),
    rename("blocks.#.attn.k", "v.blk.#.attn_k"),
    rename("blocks.#.attn.v", "v.blk.#.attn_v"),
    rename("blocks.#.attn.proj", "v.blk.#.attn_out"),
    rename("blocks.#.mlp.gate_proj", "v.blk.#.ffn_gate"),
    rename("blocks.#.mlp.up_proj", "v.blk.#.ffn_up"),
    rename("blocks.#.mlp.down_proj", "v.blk.#.ffn_down"),
    rename("blocks.#", "v.blk.#"),
    rename("model.embed_tokens", "token_embd"),
    rename("model.norm", "output_norm"),
    rename("lm_head", "output"),
    rename("model.layers.#.input_layernorm", "blk.#.attn_norm"),
    rename("model.layers.#.self_attn.q_proj", "blk.#.attn_q"),
    rename("model.layers.#.self_attn.k_proj", "blk.#.attn_k"),
    rename("model.layers.#.self_attn.v_proj", "blk.#.attn_v"),
    rename("model.layers.#.self_attn.o_proj", "blk.#.attn_output"),
    rename("model.layers.#.self_attn.q_norm", "blk.#.attn_q_norm"),
    rename("model.layers.#.self_attn.k_norm", "blk.#.attn_k_norm"),
    rename("model.layers.#.post_attention_layernorm", "blk.#.ffn_norm"),
    rename("model.layers.#.mlp.gate_proj", "blk.#.ffn_gate"),
    rename("model.layers.#.mlp.up_proj", "blk.#.ffn_up"),
    rename("model.layers.#.mlp.down_proj", "blk.#.ffn_down"),
    rename("model.layers.#", "blk.#"),
];

/// The layers that the original ControlNet has in addition to a UNet's.
pub(super) const CONTROL_NET: &[PrefixRule] = &[
    rename("controlnet_cond_embedding.conv_in", "input_hint_block.0"),
    rename("controlnet_cond_embedding.blocks.0", "input_hint_block.2"),
    rename("controlnet_cond_embedding.blocks.1", "input_hint_block.4"),
    rename("controlnet_cond_embedding.blocks.2", "input_hint_block.6"),
    rename("controlnet_cond_embedding.blocks.3", "input_hint_block.8"),
    rename("controlnet_cond_embedding.blocks.4", "input_hint_block.10"),
    rename("controlnet_cond_embedding.blocks.5", "input_hint_block.12"),
    rename("controlnet_cond_embedding.conv_out", "input_hint_block.14"),
    rename("controlnet_down_blocks.#", "zero_convs.#.0"),
];

//! The tables of names. Each row is ours, which is diffusers', and then the file's.

use super::Cut::{self, Leading, Share, Trailing, Transposed, Whole};

/// Words that are replaced wherever they stand.
pub(super) type Words = &'static [(&'static str, &'static str)];

/// Beginnings of names, where `#` is a block's number, and the part of the file's tensor that is ours.
pub(super) type Modules = &'static [(&'static str, &'static str, Cut)];

/// What older diffusers and newer transformers write.
pub(super) const VARIANTS: Words =
    &[("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn"), ("text_model", "")];

pub(super) const UNET: Words = &[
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

pub(super) const UNET_RES_BLOCK: Words = &[
    ("norm1", "in_layers.0"),
    ("conv1", "in_layers.2"),
    ("time_emb_proj", "emb_layers.1"),
    ("norm2", "out_layers.0"),
    ("conv2", "out_layers.3"),
    ("conv_shortcut", "skip_connection"),
];

pub(super) const VAE: Words = &[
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

/// Where diffusers fuses what we keep apart, and where its FLUX.2 departs from its FLUX.1.
pub(super) const DIFFUSERS: Modules = &[
    ("norm_out.scale", "norm_out.linear", Share(0, 2)),
    ("norm_out.shift", "norm_out.linear", Share(1, 2)),
    ("transformer_blocks.#.norm1_context.scale", "transformer_blocks.#.norm1_context.linear", Share(0, 2)),
    ("transformer_blocks.#.norm1_context.shift", "transformer_blocks.#.norm1_context.linear", Share(1, 2)),
    ("time_text_embed", "time_guidance_embed", Whole),
    ("transformer_blocks.#.ff.net.0.proj", "transformer_blocks.#.ff.linear_in", Whole),
    ("transformer_blocks.#.ff.net.2", "transformer_blocks.#.ff.linear_out", Whole),
    ("transformer_blocks.#.ff_context.net.0.proj", "transformer_blocks.#.ff_context.linear_in", Whole),
    ("transformer_blocks.#.ff_context.net.2", "transformer_blocks.#.ff_context.linear_out", Whole),
    ("single_transformer_blocks.#.attn.to_q", "single_transformer_blocks.#.attn.to_qkv_mlp_proj", Leading(0)),
    ("single_transformer_blocks.#.attn.to_k", "single_transformer_blocks.#.attn.to_qkv_mlp_proj", Leading(1)),
    ("single_transformer_blocks.#.attn.to_v", "single_transformer_blocks.#.attn.to_qkv_mlp_proj", Leading(2)),
    ("single_transformer_blocks.#.proj_mlp", "single_transformer_blocks.#.attn.to_qkv_mlp_proj", Trailing),
    ("single_transformer_blocks.#.proj_out", "single_transformer_blocks.#.attn.to_out", Whole),
    ("shared", "encoder.embed_tokens", Whole),
    ("model.layers", "layers", Whole),
    ("model.embed_tokens", "embed_tokens", Whole),
    ("model.norm", "norm", Whole),
];

/// OpenCLIP's text encoder.
pub(super) const OPEN_CLIP: Modules = &[
    ("text_model.embeddings.token_embedding", "token_embedding", Whole),
    ("text_model.embeddings.position_embedding.weight", "positional_embedding", Whole),
    ("text_model.final_layer_norm", "ln_final", Whole),
    ("text_projection.weight", "text_projection", Transposed),
    ("text_model.encoder.layers.#.self_attn.q_proj.weight", "transformer.resblocks.#.attn.in_proj_weight", Share(0, 3)),
    ("text_model.encoder.layers.#.self_attn.k_proj.weight", "transformer.resblocks.#.attn.in_proj_weight", Share(1, 3)),
    ("text_model.encoder.layers.#.self_attn.v_proj.weight", "transformer.resblocks.#.attn.in_proj_weight", Share(2, 3)),
    ("text_model.encoder.layers.#.self_attn.q_proj.bias", "transformer.resblocks.#.attn.in_proj_bias", Share(0, 3)),
    ("text_model.encoder.layers.#.self_attn.k_proj.bias", "transformer.resblocks.#.attn.in_proj_bias", Share(1, 3)),
    ("text_model.encoder.layers.#.self_attn.v_proj.bias", "transformer.resblocks.#.attn.in_proj_bias", Share(2, 3)),
    ("text_model.encoder.layers.#.self_attn", "transformer.resblocks.#.attn", Whole),
    ("text_model.encoder.layers.#.layer_norm1", "transformer.resblocks.#.ln_1", Whole),
    ("text_model.encoder.layers.#.layer_norm2", "transformer.resblocks.#.ln_2", Whole),
    ("text_model.encoder.layers.#.mlp.fc1", "transformer.resblocks.#.mlp.c_fc", Whole),
    ("text_model.encoder.layers.#.mlp.fc2", "transformer.resblocks.#.mlp.c_proj", Whole),
    ("text_model.encoder.layers.#", "transformer.resblocks.#", Whole),
];

/// Black Forest Labs' FLUX.1 and FLUX.2.
pub(super) const FLUX: Modules = &[
    ("x_embedder", "img_in", Whole),
    ("context_embedder", "txt_in", Whole),
    ("time_text_embed.timestep_embedder.linear_1", "time_in.in_layer", Whole),
    ("time_text_embed.timestep_embedder.linear_2", "time_in.out_layer", Whole),
    ("time_text_embed.guidance_embedder.linear_1", "guidance_in.in_layer", Whole),
    ("time_text_embed.guidance_embedder.linear_2", "guidance_in.out_layer", Whole),
    ("time_text_embed.text_embedder.linear_1", "vector_in.in_layer", Whole),
    ("time_text_embed.text_embedder.linear_2", "vector_in.out_layer", Whole),
    ("double_stream_modulation_img.linear", "double_stream_modulation_img.lin", Whole),
    ("double_stream_modulation_txt.linear", "double_stream_modulation_txt.lin", Whole),
    ("single_stream_modulation.linear", "single_stream_modulation.lin", Whole),
    ("norm_out.shift", "final_layer.adaLN_modulation.1", Share(0, 2)),
    ("norm_out.scale", "final_layer.adaLN_modulation.1", Share(1, 2)),
    ("proj_out", "final_layer.linear", Whole),
    ("transformer_blocks.#.norm1.linear", "double_blocks.#.img_mod.lin", Whole),
    ("transformer_blocks.#.attn.to_q", "double_blocks.#.img_attn.qkv", Share(0, 3)),
    ("transformer_blocks.#.attn.to_k", "double_blocks.#.img_attn.qkv", Share(1, 3)),
    ("transformer_blocks.#.attn.to_v", "double_blocks.#.img_attn.qkv", Share(2, 3)),
    ("transformer_blocks.#.attn.norm_q", "double_blocks.#.img_attn.norm.query_norm", Whole),
    ("transformer_blocks.#.attn.norm_k", "double_blocks.#.img_attn.norm.key_norm", Whole),
    ("transformer_blocks.#.attn.to_out.0", "double_blocks.#.img_attn.proj", Whole),
    ("transformer_blocks.#.ff.net.0.proj", "double_blocks.#.img_mlp.0", Whole),
    ("transformer_blocks.#.ff.net.2", "double_blocks.#.img_mlp.2", Whole),
    ("transformer_blocks.#.norm1_context.linear", "double_blocks.#.txt_mod.lin", Whole),
    ("transformer_blocks.#.attn.add_q_proj", "double_blocks.#.txt_attn.qkv", Share(0, 3)),
    ("transformer_blocks.#.attn.add_k_proj", "double_blocks.#.txt_attn.qkv", Share(1, 3)),
    ("transformer_blocks.#.attn.add_v_proj", "double_blocks.#.txt_attn.qkv", Share(2, 3)),
    ("transformer_blocks.#.attn.norm_added_q", "double_blocks.#.txt_attn.norm.query_norm", Whole),
    ("transformer_blocks.#.attn.norm_added_k", "double_blocks.#.txt_attn.norm.key_norm", Whole),
    ("transformer_blocks.#.attn.to_add_out", "double_blocks.#.txt_attn.proj", Whole),
    ("transformer_blocks.#.ff_context.net.0.proj", "double_blocks.#.txt_mlp.0", Whole),
    ("transformer_blocks.#.ff_context.net.2", "double_blocks.#.txt_mlp.2", Whole),
    ("transformer_blocks.#", "double_blocks.#", Whole),
    ("single_transformer_blocks.#.norm.linear", "single_blocks.#.modulation.lin", Whole),
    ("single_transformer_blocks.#.attn.to_q", "single_blocks.#.linear1", Leading(0)),
    ("single_transformer_blocks.#.attn.to_k", "single_blocks.#.linear1", Leading(1)),
    ("single_transformer_blocks.#.attn.to_v", "single_blocks.#.linear1", Leading(2)),
    ("single_transformer_blocks.#.proj_mlp", "single_blocks.#.linear1", Trailing),
    ("single_transformer_blocks.#.attn.norm_q", "single_blocks.#.norm.query_norm", Whole),
    ("single_transformer_blocks.#.attn.norm_k", "single_blocks.#.norm.key_norm", Whole),
    ("single_transformer_blocks.#.proj_out", "single_blocks.#.linear2", Whole),
    ("single_transformer_blocks.#", "single_blocks.#", Whole),
];

/// Stability's SD3.
pub(super) const MMDIT: Modules = &[
    ("pos_embed.pos_embed", "pos_embed", Whole),
    ("pos_embed.proj", "x_embedder.proj", Whole),
    ("time_text_embed.timestep_embedder.linear_1", "t_embedder.mlp.0", Whole),
    ("time_text_embed.timestep_embedder.linear_2", "t_embedder.mlp.2", Whole),
    ("time_text_embed.text_embedder.linear_1", "y_embedder.mlp.0", Whole),
    ("time_text_embed.text_embedder.linear_2", "y_embedder.mlp.2", Whole),
    ("norm_out.shift", "final_layer.adaLN_modulation.1", Share(0, 2)),
    ("norm_out.scale", "final_layer.adaLN_modulation.1", Share(1, 2)),
    ("proj_out", "final_layer.linear", Whole),
    ("transformer_blocks.#.norm1.linear", "joint_blocks.#.x_block.adaLN_modulation.1", Whole),
    ("transformer_blocks.#.attn.to_q", "joint_blocks.#.x_block.attn.qkv", Share(0, 3)),
    ("transformer_blocks.#.attn.to_k", "joint_blocks.#.x_block.attn.qkv", Share(1, 3)),
    ("transformer_blocks.#.attn.to_v", "joint_blocks.#.x_block.attn.qkv", Share(2, 3)),
    ("transformer_blocks.#.attn.norm_q", "joint_blocks.#.x_block.attn.ln_q", Whole),
    ("transformer_blocks.#.attn.norm_k", "joint_blocks.#.x_block.attn.ln_k", Whole),
    ("transformer_blocks.#.attn.to_out.0", "joint_blocks.#.x_block.attn.proj", Whole),
    ("transformer_blocks.#.ff.net.0.proj", "joint_blocks.#.x_block.mlp.fc1", Whole),
    ("transformer_blocks.#.ff.net.2", "joint_blocks.#.x_block.mlp.fc2", Whole),
    ("transformer_blocks.#.norm1_context.linear", "joint_blocks.#.context_block.adaLN_modulation.1", Whole),
    ("transformer_blocks.#.attn.add_q_proj", "joint_blocks.#.context_block.attn.qkv", Share(0, 3)),
    ("transformer_blocks.#.attn.add_k_proj", "joint_blocks.#.context_block.attn.qkv", Share(1, 3)),
    ("transformer_blocks.#.attn.add_v_proj", "joint_blocks.#.context_block.attn.qkv", Share(2, 3)),
    ("transformer_blocks.#.attn.norm_added_q", "joint_blocks.#.context_block.attn.ln_q", Whole),
    ("transformer_blocks.#.attn.norm_added_k", "joint_blocks.#.context_block.attn.ln_k", Whole),
    ("transformer_blocks.#.attn.to_add_out", "joint_blocks.#.context_block.attn.proj", Whole),
    ("transformer_blocks.#.ff_context.net.0.proj", "joint_blocks.#.context_block.mlp.fc1", Whole),
    ("transformer_blocks.#.ff_context.net.2", "joint_blocks.#.context_block.mlp.fc2", Whole),
    ("transformer_blocks.#.norm1_context.shift", "joint_blocks.#.context_block.adaLN_modulation.1", Share(0, 2)),
    ("transformer_blocks.#.norm1_context.scale", "joint_blocks.#.context_block.adaLN_modulation.1", Share(1, 2)),
    ("transformer_blocks.#.attn2.to_q", "joint_blocks.#.x_block.attn2.qkv", Share(0, 3)),
    ("transformer_blocks.#.attn2.to_k", "joint_blocks.#.x_block.attn2.qkv", Share(1, 3)),
    ("transformer_blocks.#.attn2.to_v", "joint_blocks.#.x_block.attn2.qkv", Share(2, 3)),
    ("transformer_blocks.#.attn2.norm_q", "joint_blocks.#.x_block.attn2.ln_q", Whole),
    ("transformer_blocks.#.attn2.norm_k", "joint_blocks.#.x_block.attn2.ln_k", Whole),
    ("transformer_blocks.#.attn2.to_out.0", "joint_blocks.#.x_block.attn2.proj", Whole),
    ("transformer_blocks.#.attn2", "joint_blocks.#.x_block.attn2", Whole),
    ("transformer_blocks.#", "joint_blocks.#", Whole),
];

/// llama.cpp's T5 encoder and Qwen3.
pub(super) const LLAMA_CPP: Modules = &[
    ("shared", "token_embd", Whole),
    ("encoder.final_layer_norm", "enc.output_norm", Whole),
    ("encoder.block.#.layer.0.SelfAttention.q", "enc.blk.#.attn_q", Whole),
    ("encoder.block.#.layer.0.SelfAttention.k", "enc.blk.#.attn_k", Whole),
    ("encoder.block.#.layer.0.SelfAttention.v", "enc.blk.#.attn_v", Whole),
    ("encoder.block.#.layer.0.SelfAttention.o", "enc.blk.#.attn_o", Whole),
    ("encoder.block.#.layer.0.SelfAttention.relative_attention_bias", "enc.blk.#.attn_rel_b", Whole),
    ("encoder.block.#.layer.0.layer_norm", "enc.blk.#.attn_norm", Whole),
    ("encoder.block.#.layer.1.DenseReluDense.wi_0", "enc.blk.#.ffn_gate", Whole),
    ("encoder.block.#.layer.1.DenseReluDense.wi_1", "enc.blk.#.ffn_up", Whole),
    ("encoder.block.#.layer.1.DenseReluDense.wo", "enc.blk.#.ffn_down", Whole),
    ("encoder.block.#.layer.1.layer_norm", "enc.blk.#.ffn_norm", Whole),
    ("encoder.block.#", "enc.blk.#", Whole),
    ("model.embed_tokens", "token_embd", Whole),
    ("model.norm", "output_norm", Whole),
    ("lm_head", "output", Whole),
    ("model.layers.#.input_layernorm", "blk.#.attn_norm", Whole),
    ("model.layers.#.self_attn.q_proj", "blk.#.attn_q", Whole),
    ("model.layers.#.self_attn.k_proj", "blk.#.attn_k", Whole),
    ("model.layers.#.self_attn.v_proj", "blk.#.attn_v", Whole),
    ("model.layers.#.self_attn.o_proj", "blk.#.attn_output", Whole),
    ("model.layers.#.self_attn.q_norm", "blk.#.attn_q_norm", Whole),
    ("model.layers.#.self_attn.k_norm", "blk.#.attn_k_norm", Whole),
    ("model.layers.#.post_attention_layernorm", "blk.#.ffn_norm", Whole),
    ("model.layers.#.mlp.gate_proj", "blk.#.ffn_gate", Whole),
    ("model.layers.#.mlp.up_proj", "blk.#.ffn_up", Whole),
    ("model.layers.#.mlp.down_proj", "blk.#.ffn_down", Whole),
    ("model.layers.#", "blk.#", Whole),
];

/// What the original ControlNet has beside a UNet's blocks.
pub(super) const CONTROL_NET: Modules = &[
    ("controlnet_cond_embedding.conv_in", "input_hint_block.0", Whole),
    ("controlnet_cond_embedding.blocks.0", "input_hint_block.2", Whole),
    ("controlnet_cond_embedding.blocks.1", "input_hint_block.4", Whole),
    ("controlnet_cond_embedding.blocks.2", "input_hint_block.6", Whole),
    ("controlnet_cond_embedding.blocks.3", "input_hint_block.8", Whole),
    ("controlnet_cond_embedding.blocks.4", "input_hint_block.10", Whole),
    ("controlnet_cond_embedding.blocks.5", "input_hint_block.12", Whole),
    ("controlnet_cond_embedding.conv_out", "input_hint_block.14", Whole),
    ("controlnet_down_blocks.#", "zero_convs.#.0", Whole),
];

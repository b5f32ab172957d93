//! Identifying networks from their tensor names.

use super::names::{LtxVaeNaming, Naming, WanVaeNaming};
use super::part::Part;
use super::tensor_map::{Signature, TensorMap, contains_any, find_signature, has_prefix};
use crate::error::{Error, Result};

/// The hidden size of OpenCLIP ViT-bigG's text encoder.
const CLIP_G_HIDDEN_SIZE: usize = 1280;

/// Files that only modify another model.
const ADAPTERS: &[Signature] = &[
    Signature {
        patterns: &[
            "lora_down",
            "lora_A",
            "lora.down",
            "_lora1.down",
            "_lora.down",
            "hada_w1",
            "lokr_w",
        ],
        description: "a LoRA, which only adjusts a model: put it in --lora-model-dir, \
                      and <lora:name:1> in the prompt",
    },
    Signature {
        patterns: &["emb_params", "string_to_param"],
        description: "a textual inversion: put it in --embd-dir, and its name in the prompt",
    },
];

const UNSUPPORTED_MODELS: &[Signature] = &[
    Signature {
        patterns: &["vace_blocks."],
        description: "Wan VACE, which rushlight does not run",
    },
    Signature {
        patterns: &["nerf_blocks."],
        description: "Chroma Radiance, which rushlight does not run",
    },
    Signature {
        patterns: &[
            "individual_token_refiner.",
            "context_embedder.token_refiner.",
        ],
        description: "Hunyuan Video or Image, which rushlight does not run",
    },
    Signature {
        patterns: &["audio_attn1."],
        description: "LTX-2, a model of video with sound that rushlight does not run",
    },
    Signature {
        patterns: &["time_stack.", "temporal_transformer_blocks."],
        description: "Stable Video Diffusion, a video model that rushlight does not run",
    },
    Signature {
        patterns: &["controlnet_blocks."],
        description: "a kind of ControlNet that rushlight does not run",
    },
    Signature {
        patterns: &["image_proj.perceiver_resampler.", "ip_adapter.0.to_q_lora."],
        description: "a FaceID IP-Adapter, which needs a face recognizer that rushlight lacks",
    },
];

const LANGUAGE_MODEL_PATTERNS: &[&str] = &[
    "embed_tokens.",
    "lm_head.",
    "wte.weight",
    "token_embd.",
    "word_embeddings.",
];

/// Fails if these tensors of the file `label` are an adapter's.
pub(super) fn reject_adapter(label: &str, tensors: &TensorMap) -> Result<()> {
    if let Some(description) = find_signature(tensors, ADAPTERS) {
        return Err(Error::Incomplete {
            file: label.into(),
            description: format!("this is {description}"),
        });
    }
    Ok(())
}

/// Fails if the file `label` is a model that is known to be unsupported.
pub(super) fn reject_unsupported(label: &str, tensors: &TensorMap) -> Result<()> {
    if let Some(description) = find_signature(tensors, UNSUPPORTED_MODELS) {
        return Err(Error::model(label, format!("this is {description}")));
    }
    Ok(())
}

pub(super) fn is_language_model(tensors: &TensorMap) -> bool {
    tensors
        .keys()
        .any(|name| contains_any(name, LANGUAGE_MODEL_PATTERNS))
}

/// The role and naming convention of the network whose tensors were found under `prefix`.
pub(super) fn identify(prefix: &str, tensors: &TensorMap) -> Option<(Part, Naming)> {
    let has = |module: &str| has_prefix(tensors, module);
    if has("input_blocks.") {
        // The first level ends with the first downsampler.
        let blocks_per_level = (1..16)
            .find(|block| has(&format!("input_blocks.{block}.0.op.")))
            .unwrap_or(3);
        let naming = Naming::OriginalUnet { blocks_per_level };
        Some((denoiser_or_control_net(tensors), naming))
    } else if has("patchify_proj.") {
        Some((Part::Denoiser, Naming::Ltx))
    } else if has("blocks.0.cross_attn.") {
        Some((wan_expert(prefix), Naming::Wan))
    } else if has("condition_embedder.") {
        Some((wan_expert(prefix), Naming::Diffusers))
    } else if has("all_x_embedder.") {
        Some((Part::Denoiser, Naming::Diffusers))
    } else if has("cap_embedder.") {
        Some((Part::Denoiser, Naming::ZImage))
    } else if has("down_blocks.") || has("transformer_blocks.") {
        Some((denoiser_or_control_net(tensors), Naming::Diffusers))
    } else if has("double_blocks.") {
        Some((Part::Denoiser, Naming::Flux))
    } else if has("joint_blocks.") {
        Some((Part::Denoiser, Naming::Mmdit))
    } else if has("decoder.up.") {
        let levels = (0..)
            .take_while(|level| has(&format!("decoder.up.{level}.")))
            .count();
        Some((Part::Vae, Naming::OriginalVae { levels }))
    } else if has("decoder.upsamples.") {
        Some((Part::Vae, Naming::WanVae(WanVaeNaming::of(tensors))))
    } else if has("decoder.up_blocks.0.res_blocks.") {
        Some((Part::Vae, Naming::LtxVae(LtxVaeNaming::of(tensors))))
    } else if has("decoder.up_blocks.") {
        Some((Part::Vae, Naming::Diffusers))
    } else if has("decoder.layers.2.conv.") || has("encoder.layers.1.conv.") {
        Some((Part::Taesd, Naming::Diffusers))
    } else if has("concept_embeds") || has("vit.embeddings.") && has("classifier.") {
        Some((Part::Classifier, Naming::Diffusers))
    } else if has("embeddings.patch_embedding.") {
        Some((Part::ClipVision, Naming::Diffusers))
    } else if has("text_model.encoder.") || has("encoder.layers.0.self_attn.") {
        Some((clip_variant(prefix, tensors), Naming::Diffusers))
    } else if has("transformer.resblocks.") {
        Some((clip_variant(prefix, tensors), Naming::OpenClip))
    } else if has("encoder.block.") {
        Some((Part::T5, Naming::Diffusers))
    } else if has("enc.blk.") {
        Some((Part::T5, Naming::LlamaCpp))
    } else if has("blocks.0.pos_embedding.") {
        Some((Part::T5, Naming::WanT5))
    } else if is_qwen(tensors) {
        Some((Part::Llm, Naming::Diffusers))
    } else if has("blk.0.attn_q_norm.") || has("blk.0.attn_q.bias") {
        Some((Part::Llm, Naming::LlamaCpp))
    } else if has("merger.ln_q.") {
        Some((Part::LlmVision, Naming::Diffusers))
    } else if has("v.blk.0.ffn_gate.") {
        Some((Part::LlmVision, Naming::LlamaCpp))
    } else if has("body.0.rdb1.")
        || (has("body.0.bias") && has("body.1.weight") && !has("body.1.bias"))
    {
        Some((Part::Upscaler, Naming::Diffusers))
    } else if has("image_proj.") && has("ip_adapter.") {
        Some((Part::IpAdapter, Naming::Diffusers))
    } else if has("vision_model.encoder.") {
        Some((Part::ClipVision, Naming::Diffusers))
    } else {
        None
    }
}

/// Qwen3 has a norm on its queries, and Qwen2.5 a bias.
fn is_qwen(tensors: &TensorMap) -> bool {
    let starts = ["", "model.", "language_model.", "model.language_model."];
    starts.iter().any(|start| {
        let has = |name| has_prefix(tensors, &format!("{start}layers.0.self_attn.{name}"));
        has("q_norm.") || has("q_proj.bias")
    })
}

fn wan_expert(prefix: &str) -> Part {
    if prefix == Part::HighNoiseDenoiser.prefix() {
        Part::HighNoiseDenoiser
    } else {
        Part::Denoiser
    }
}

fn denoiser_or_control_net(tensors: &TensorMap) -> Part {
    if has_prefix(tensors, "input_hint_block.") || has_prefix(tensors, "controlnet_cond_embedding.")
    {
        Part::ControlNet
    } else {
        Part::Denoiser
    }
}

fn clip_variant(prefix: &str, tensors: &TensorMap) -> Part {
    let has_clip_g_size = tensors.iter().any(|(name, weight)| {
        name.ends_with("token_embedding.weight") && weight.columns() == CLIP_G_HIDDEN_SIZE
    });
    if has_clip_g_size || prefix.contains(".1.") || prefix.contains("clip_g") {
        Part::ClipG
    } else {
        Part::Clip
    }
}

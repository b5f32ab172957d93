//! The tensor names of adapters, as kohya, LyCORIS, PEFT, diffusers, ComfyUI, ai-toolkit and XLabs
//! write them. kohya has underscores for dots, so layers are compared in that form.

use crate::weights::names::{Naming, Slice};
use crate::weights::part::Part;

/// What a tensor is to its layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    Alpha,
    Down,
    Up,
    UpBias,
    /// The core of a LoCon's Tucker decomposition.
    Mid,
    /// A DoRA's magnitudes as PEFT has them, one for each output.
    Magnitude,
    /// The same as kohya and LyCORIS have them, where the shape tells their axis.
    DoraScale,
    WeightDifference,
    BiasDifference,
    /// That of a Wan block's table of modulations.
    ModulationDifference,
    NewWeight,
    NewBias,
    /// A piece of the first or second factor of a LoHa.
    Hadamard(u8, Piece),
    /// The same of a LoKr.
    Kronecker(u8, Piece),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Piece {
    Whole,
    Up,
    Down,
    TuckerCore,
}

/// The first match applies.
const SUFFIXES: &[(&str, Role)] = &[
    (".alpha", Role::Alpha),
    (".lora_down.weight", Role::Down),
    (".lora_up.weight", Role::Up),
    (".lora_mid.weight", Role::Mid),
    (".lora_A.weight", Role::Down),
    (".lora_B.weight", Role::Up),
    (".lora_B.bias", Role::UpBias),
    (".lora_A", Role::Down),
    (".lora_B", Role::Up),
    (".lora.down.weight", Role::Down),
    (".lora.up.weight", Role::Up),
    (".lora_linear_layer.down.weight", Role::Down),
    (".lora_linear_layer.up.weight", Role::Up),
    (".down.weight", Role::Down),
    (".up.weight", Role::Up),
    (".lora_magnitude_vector.weight", Role::Magnitude),
    (".lora_magnitude_vector", Role::Magnitude),
    (".magnitude", Role::Magnitude),
    (".dora_scale", Role::DoraScale),
    (".hada_w1_a", Role::Hadamard(1, Piece::Up)),
    (".hada_w1_b", Role::Hadamard(1, Piece::Down)),
    (".hada_t1", Role::Hadamard(1, Piece::TuckerCore)),
    (".hada_w2_a", Role::Hadamard(2, Piece::Up)),
    (".hada_w2_b", Role::Hadamard(2, Piece::Down)),
    (".hada_t2", Role::Hadamard(2, Piece::TuckerCore)),
    (".lokr_w1", Role::Kronecker(1, Piece::Whole)),
    (".lokr_w1_a", Role::Kronecker(1, Piece::Up)),
    (".lokr_w1_b", Role::Kronecker(1, Piece::Down)),
    (".lokr_w2", Role::Kronecker(2, Piece::Whole)),
    (".lokr_w2_a", Role::Kronecker(2, Piece::Up)),
    (".lokr_w2_b", Role::Kronecker(2, Piece::Down)),
    (".lokr_t2", Role::Kronecker(2, Piece::TuckerCore)),
    (".diff", Role::WeightDifference),
    (".diff_b", Role::BiasDifference),
    (".diff_m", Role::ModulationDifference),
    (".w_norm", Role::WeightDifference),
    (".b_norm", Role::BiasDifference),
    (".set_weight", Role::NewWeight),
    (".weight", Role::NewWeight),
    (".scale", Role::NewWeight),
    (".bias", Role::NewBias),
];

/// The first match applies. A layer that matches none is the denoiser's.
const PREFIXES: &[(&str, Part)] = &[
    ("lora_te3_", Part::T5),
    ("text_encoder_3_", Part::T5),
    ("text_encoders_t5xxl_transformer_", Part::T5),
    ("lora_te2_", Part::ClipG),
    ("text_encoder_2_", Part::ClipG),
    ("text_encoders_clip_g_transformer_", Part::ClipG),
    ("lora_te1_", Part::Clip),
    ("lora_te_", Part::Clip),
    ("text_encoder_", Part::Clip),
    ("text_encoders_clip_l_transformer_", Part::Clip),
    ("lora_unet_", Part::Denoiser),
    ("lora_transformer_", Part::Denoiser),
    ("lycoris_", Part::Denoiser),
    ("unet_", Part::Denoiser),
    ("model_diffusion_model_", Part::Denoiser),
    ("diffusion_model_", Part::Denoiser),
    ("transformer_", Part::Denoiser),
];

/// An attention processor's name for a projection, then the projection's own name.
const PROCESSOR_NAMES: &[(&str, &str)] = &[
    ("processor_qkv_lora1", "img_attn_qkv"),
    ("processor_proj_lora1", "img_attn_proj"),
    ("processor_qkv_lora2", "txt_attn_qkv"),
    ("processor_proj_lora2", "txt_attn_proj"),
    ("processor_to_q_lora", "to_q"),
    ("processor_to_k_lora", "to_k"),
    ("processor_to_v_lora", "to_v"),
    ("processor_to_out_lora", "to_out_0"),
];

/// A tensor's module, and its role there.
pub(super) fn split_tensor_name(name: &str) -> Option<(String, Role)> {
    // PEFT's name for an adapter that was given none.
    let name = name.replace(".default.", ".");
    let name = name.strip_suffix(".default").unwrap_or(&name);
    SUFFIXES
        .iter()
        .find_map(|&(suffix, role)| Some((name.strip_suffix(suffix)?.to_owned(), role)))
}

/// The network that a module is for, and the name of its layer there.
pub(super) fn layer_of(module: &str) -> (Part, String) {
    let mut name = module.replace("base_model.model.", "").replace('.', "_");
    for (processor, projection) in PROCESSOR_NAMES {
        name = name.replace(processor, projection);
    }
    let strip = |&(prefix, part): &(&str, Part)| {
        // The start of `transformer_blocks_0` is not a prefix.
        let is_prefix = |rest: &&str| prefix != "transformer_" || !rest.starts_with("blocks_");
        let layer = name.strip_prefix(prefix).filter(is_prefix)?;
        Some((part, layer))
    };
    let (part, layer) = PREFIXES
        .iter()
        .find_map(strip)
        .unwrap_or((Part::Denoiser, &name));
    // Prefixes number a pipeline's text encoders, and do not say what they are.
    let starts_with_any = |starts: &[&str]| starts.iter().any(|start| layer.starts_with(start));
    let part = match part {
        _ if starts_with_any(&["encoder_block_"]) => Part::T5,
        Part::Clip if starts_with_any(&["model_layers_", "layers_"]) => Part::Llm,
        Part::Denoiser if starts_with_any(&["text_model_"]) => Part::Clip,
        _ => part,
    };
    (part, layer.to_owned())
}

/// What an adapter may call the tensor or module `name`, whatever the naming of the model's file.
/// `blocks_per_level` is as in [`Naming::OriginalUnet`].
pub(super) fn spellings(name: &str, blocks_per_level: usize) -> Vec<(String, Slice)> {
    let namings = [
        Naming::Diffusers,
        Naming::OriginalUnet { blocks_per_level },
        Naming::Flux,
        Naming::Mmdit,
        Naming::ZImage,
        Naming::Wan,
        Naming::Ltx,
    ];
    let candidates = namings
        .into_iter()
        .flat_map(|naming| naming.candidates(name));
    // Wan's `blocks.0` keeps the prefix `transformer`, since that reads as `transformer_blocks.0`.
    let prefixed = (format!("transformer.{name}"), Slice::Whole);
    candidates
        .chain(name.starts_with("blocks.").then_some(prefixed))
        .map(|(stored, slice)| (stored.replace('.', "_"), slice))
        .collect()
}

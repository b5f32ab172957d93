//! The table of families, through which every checkpoint is recognised and loaded.

use super::unet_family::load_control_net;
use super::{flux1, klein, marigold, sd1, sd2, sd3, sdxl};
use crate::error::{Error, Result};
use crate::models::clip_encoder::{ClipEncoder, ClipOptions};
use crate::models::clip_vision::ClipVision;
use crate::models::config::Config;
use crate::models::flux::Flux;
use crate::models::flux2::Flux2;
use crate::models::ip_adapter::IpAdapter;
use crate::models::mmdit::Mmdit;
use crate::models::model::Model;
use crate::models::qwen3::Qwen3PromptEncoder;
use crate::models::t5::T5PromptEncoder;
use crate::models::taesd::Taesd;
use crate::models::unet::UNet;
use crate::models::unet_config::UNetConfig;
use crate::models::vae::{Vae, VaeConfig};
use crate::weights::{Checkpoint, Component, Part};

struct Family {
    name: &'static str,
    /// Whether a denoiser's weights are this family's, given that they are no earlier row's.
    recognizes: fn(&Checkpoint, &Component) -> bool,
    /// The networks beside the denoiser and an autoencoder.
    required: &'static [Part],
    optional: &'static [Part],
    load: fn(&'static str, &Checkpoint) -> Result<Model>,
    /// Loads the denoiser alone.
    load_denoiser: fn(&Component) -> Result<()>,
}

const UNET_ADAPTERS: &[Part] = &[Part::ControlNet, Part::IpAdapter, Part::ClipVision];

const FAMILIES: &[Family] = &[
    Family {
        name: "FLUX.2 Klein",
        recognizes: |_, denoiser| denoiser.has("double_stream_modulation_img.linear"),
        required: &[Part::Llm],
        optional: &[],
        load: klein::load,
        load_denoiser: |weights| Flux2::load(&weights.params()).map(drop),
    },
    Family {
        name: "FLUX.1",
        recognizes: |_, denoiser| denoiser.has("single_transformer_blocks.0"),
        required: &[Part::Clip, Part::T5],
        optional: &[],
        load: flux1::load,
        load_denoiser: |weights| Flux::load(&weights.params()).map(drop),
    },
    Family {
        name: "Stable Diffusion 3",
        recognizes: |_, denoiser| denoiser.has("transformer_blocks.0.norm1_context.linear"),
        required: &[],
        optional: &[Part::Clip, Part::ClipG, Part::T5],
        load: sd3::load,
        load_denoiser: |weights| Mmdit::load(&weights.params()).map(drop),
    },
    Family {
        name: "SDXL refiner",
        recognizes: |_, denoiser| sdxl::is_refiner(denoiser),
        required: &[Part::ClipG],
        optional: &[],
        load: sdxl::load_refiner,
        load_denoiser: load_unet,
    },
    Family {
        name: "SDXL",
        recognizes: |_, denoiser| denoiser.has("add_embedding.linear_1"),
        required: &[Part::Clip, Part::ClipG],
        optional: UNET_ADAPTERS,
        load: sdxl::load,
        load_denoiser: load_unet,
    },
    Family {
        name: "Marigold",
        recognizes: marigold::recognizes,
        required: &[Part::Clip],
        optional: &[],
        load: marigold::load,
        load_denoiser: load_unet,
    },
    Family {
        name: "Stable Diffusion 2",
        recognizes: |_, denoiser| sd2::recognizes(denoiser),
        required: &[Part::Clip],
        optional: UNET_ADAPTERS,
        load: sd2::load,
        load_denoiser: load_unet,
    },
    Family {
        name: "Stable Diffusion 1",
        recognizes: |_, denoiser| denoiser.has("down_blocks.0.resnets.0"),
        required: &[Part::Clip],
        optional: UNET_ADAPTERS,
        load: sd1::load,
        load_denoiser: load_unet,
    },
];

fn load_unet(weights: &Component) -> Result<()> {
    UNet::load(&UNetConfig::of(weights)?, &weights.params()).map(drop)
}

fn incomplete(checkpoint: &Checkpoint, description: String) -> Error {
    Error::Incomplete {
        file: checkpoint.label.clone(),
        description,
    }
}

impl Family {
    fn of(checkpoint: &Checkpoint) -> Result<&'static Self> {
        let Some(denoiser) = checkpoint.parts.get(&Part::Denoiser) else {
            let flags: Vec<_> = checkpoint.parts.keys().map(|part| part.flag()).collect();
            let description = format!(
                "this is not a whole model: it holds only {}, for {}",
                checkpoint.describe_parts(),
                flags.join(" or ")
            );
            return Err(incomplete(checkpoint, description));
        };
        let family = FAMILIES
            .iter()
            .find(|family| (family.recognizes)(checkpoint, denoiser));
        family.ok_or_else(|| denoiser.error("its denoiser is of no family that rushlight runs"))
    }

    fn missing_parts(&self, checkpoint: &Checkpoint) -> Vec<Part> {
        let has = |part: &Part| checkpoint.parts.contains_key(part);
        let has_text_encoder = checkpoint.parts.keys().any(|part| part.encodes_text());
        let mut needed = if checkpoint.baked.is_some() {
            Vec::new()
        } else if self.required.is_empty() && !has_text_encoder {
            // A family that can do without any one text encoder still needs one.
            self.optional.to_vec()
        } else {
            self.required.to_vec()
        };
        if !has(&Part::Taesd) {
            needed.push(Part::Vae);
        }
        needed.retain(|part| !has(part));
        needed
    }

    fn uses(&self, part: Part) -> bool {
        matches!(part, Part::Denoiser | Part::Vae | Part::Taesd)
            || self.required.contains(&part)
            || self.optional.contains(&part)
    }
}

/// The name of the family that a checkpoint's denoiser is of.
pub(crate) fn family_name(checkpoint: &Checkpoint) -> Result<&'static str> {
    Ok(Family::of(checkpoint)?.name)
}

/// Builds the model that a checkpoint holds. This checks every name and shape, fails if a tensor is
/// left over, and reads next to no weights.
pub(crate) fn load(checkpoint: &Checkpoint) -> Result<Model> {
    let family = Family::of(checkpoint)?;
    let name = family.name;
    let describe = |part: Part| format!("a {part} ({})", part.flag());
    let missing: Vec<_> = family
        .missing_parts(checkpoint)
        .into_iter()
        .map(describe)
        .collect();
    if !missing.is_empty() {
        let description = format!("this is {name}, and it lacks {}", missing.join(" and "));
        return Err(incomplete(checkpoint, description));
    }
    for (&part, weights) in &checkpoint.parts {
        if !family.uses(part) {
            return Err(weights.error(format!("this is a {part}, which {name} has no use for")));
        }
    }
    let model = (family.load)(name, checkpoint)?;
    checkpoint
        .parts
        .values()
        .try_for_each(Component::check_all_used)?;
    Ok(model)
}

/// Loads each network by itself, whether or not they make a whole model, so that its weights count
/// as used.
pub(crate) fn load_each_network(checkpoint: &Checkpoint) -> Result<()> {
    for weights in checkpoint.parts.values() {
        let params = &weights.params();
        match weights.part {
            Part::Denoiser => (Family::of(checkpoint)?.load_denoiser)(weights)?,
            Part::Clip | Part::ClipG => drop(ClipEncoder::load(weights, ClipOptions::SDXL_CLIP_G)?),
            Part::T5 => drop(T5PromptEncoder::load(weights)?),
            Part::Llm => drop(Qwen3PromptEncoder::load(weights)?),
            Part::Vae => drop(Vae::load(&VaeConfig::of(weights)?, params)?),
            Part::Taesd => drop(Taesd::load(params)?),
            Part::ControlNet => drop(load_control_net(checkpoint)?),
            Part::IpAdapter => drop(IpAdapter::load(weights)?),
            Part::ClipVision => drop(ClipVision::load(weights)?),
        }
        weights.check_all_used()?;
    }
    Ok(())
}

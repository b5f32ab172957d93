//! The families of models. Each ties networks, a noise model and defaults together, in one file and one row here.

mod flux1;
mod klein;
mod marigold;
mod sd1;
mod sd2;
mod sd3;
mod sdxl;
mod unet_based;

use super::clip_encoder::{ClipEncoder, Usage};
use super::config::Config;
use super::control_net::ControlNet;
use super::flux::Flux;
use super::mmdit::Mmdit;
use super::qwen3::Qwen3;
use super::t5::T5;
use super::taesd::Taesd;
use super::{Model, UNet, UNetConfig, Vae, VaeConfig};
use crate::error::{Error, Result};
use crate::weights::Part::{Clip, ClipG, Llm};
use crate::weights::{Checkpoint, Component, Part};

struct Family {
    name: &'static str,
    /// Whether a denoiser's weights are this family's, given that they are none of the earlier rows'.
    recognises: fn(&Checkpoint, &Component) -> bool,
    /// Beside the denoiser and an autoencoder: the networks that it needs, and those that it can use.
    needs: &'static [Part],
    accepts: &'static [Part],
    load: fn(&'static str, &Checkpoint) -> Result<Model>,
}

const CONTROL: &[Part] = &[Part::ControlNet];

const FAMILIES: &[Family] = &[
    Family {
        name: "FLUX.2 Klein",
        recognises: |_, denoiser| Flux::is_second_generation(denoiser),
        needs: &[Llm],
        accepts: &[],
        load: klein::load,
    },
    Family {
        name: "FLUX.1",
        recognises: |_, denoiser| is_flux(denoiser),
        needs: &[Clip, Part::T5],
        accepts: &[],
        load: flux1::load,
    },
    Family {
        name: "Stable Diffusion 3",
        recognises: |_, denoiser| is_mmdit(denoiser),
        needs: &[],
        accepts: &[Clip, ClipG, Part::T5],
        load: sd3::load,
    },
    Family {
        name: "SDXL",
        recognises: |_, denoiser| sdxl::recognises(denoiser),
        needs: &[Clip, ClipG],
        accepts: CONTROL,
        load: sdxl::load,
    },
    Family { name: "Marigold", recognises: marigold::recognises, needs: &[Clip], accepts: &[], load: marigold::load },
    Family {
        name: "Stable Diffusion 2",
        recognises: |_, denoiser| sd2::recognises(denoiser),
        needs: &[Clip],
        accepts: CONTROL,
        load: sd2::load,
    },
    Family {
        name: "Stable Diffusion 1",
        recognises: |_, denoiser| is_unet(denoiser),
        needs: &[Clip],
        accepts: CONTROL,
        load: sd1::load,
    },
];

fn is_flux(denoiser: &Component) -> bool {
    denoiser.has("single_transformer_blocks.0")
}

fn is_mmdit(denoiser: &Component) -> bool {
    denoiser.has("transformer_blocks.0.norm1_context.linear")
}

fn is_unet(denoiser: &Component) -> bool {
    denoiser.has("down_blocks.0.resnets.0")
}

fn recognise(checkpoint: &Checkpoint) -> Result<&'static Family> {
    let refuse = |description| Error::Incomplete { file: checkpoint.label.clone(), description };
    let Some(denoiser) = checkpoint.parts.get(&Part::Denoiser) else {
        let options = checkpoint.parts.keys().map(|part| part.option()).collect::<Vec<_>>().join(" or ");
        return Err(refuse(format!(
            "this is not a whole model: it holds only {}, for {options}",
            checkpoint.contents()
        )));
    };
    let family = FAMILIES.iter().find(|family| (family.recognises)(checkpoint, denoiser));
    family.ok_or_else(|| denoiser.error("its denoiser is of no family that rushlight runs"))
}

/// The name of the family that a checkpoint's denoiser is of.
pub(crate) fn family(checkpoint: &Checkpoint) -> Result<&'static str> {
    Ok(recognise(checkpoint)?.name)
}

/// Builds the model that a checkpoint holds. This checks every name and shape, and reads next to no weights.
pub(crate) fn load(checkpoint: &Checkpoint) -> Result<Model> {
    let (family, refuse) =
        (recognise(checkpoint)?, |description| Error::Incomplete { file: checkpoint.label.clone(), description });
    let has = |part: &Part| {
        checkpoint.parts.contains_key(part) || (*part == Part::Vae && checkpoint.parts.contains_key(&Part::Taesd))
    };
    // A family that can do without any one text encoder still needs one.
    let texts = if checkpoint.baked.is_some() {
        &[]
    } else if checkpoint.parts.keys().any(|part| part.encodes_text()) || !family.needs.is_empty() {
        family.needs
    } else {
        family.accepts
    };
    let missing = texts.iter().chain(&[Part::Vae]).filter(|part| !has(part));
    let missing: Vec<String> = missing.map(|part| format!("a {part} ({})", part.option())).collect();
    if !missing.is_empty() {
        return Err(refuse(format!("this is {}, and it lacks {}", family.name, missing.join(" and "))));
    }
    let usable = [family.needs, family.accepts, &[Part::Denoiser, Part::Vae, Part::Taesd]].concat();
    match checkpoint.parts.values().find(|component| !usable.contains(&component.part)) {
        Some(spare) => Err(spare.error(format!("this is a {}, which {} has no use for", spare.part, family.name))),
        None => (family.load)(family.name, checkpoint),
    }
}

/// Loads each network by itself, whether or not they make a whole model, so that its weights count as used.
pub(crate) fn visit(checkpoint: &Checkpoint) -> Result<()> {
    checkpoint.parts.values().try_for_each(|weights| match weights.part {
        Part::Denoiser if is_flux(weights) => Flux::load(weights).map(drop),
        Part::Denoiser if is_mmdit(weights) => Mmdit::load(weights).map(drop),
        Part::Denoiser => UNet::load(&UNetConfig::of(weights)?, &weights.params()).map(drop),
        Clip | ClipG => ClipEncoder::load(weights, Usage { projects: true, ..Usage::SD1 }).map(drop),
        Part::T5 => T5::load(weights).map(drop),
        Llm => Qwen3::load(weights).map(drop),
        Part::Vae => Vae::load(&VaeConfig::of(weights)?, &weights.params()).map(drop),
        Part::Taesd => Taesd::load(weights).map(drop),
        Part::ControlNet => ControlNet::load(weights).map(drop),
    })
}

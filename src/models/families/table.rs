//! The table of families, through which every checkpoint is recognised and loaded.

use super::unet_family::load_control_net;
use super::{chroma, flux1, klein, ltx, marigold, qwen_image, sd1, sd2, sd3, sdxl, wan, z_image};
use crate::error::{Error, Result};
use crate::models::chroma::Chroma;
use crate::models::classifier::Classifier;
use crate::models::clip_encoder::{ClipEncoder, ClipOptions};
use crate::models::config::Config;
use crate::models::defaults::{Defaults, Task};
use crate::models::flux::Flux;
use crate::models::flux2::Flux2;
use crate::models::ip_adapter::IpAdapter;
use crate::models::mmdit::Mmdit;
use crate::models::model::Model;
use crate::models::qwen_encoder::QwenEncoder;
use crate::models::qwen_image::QwenImage;
use crate::models::qwen_vision::QwenVision;
use crate::models::t5::T5PromptEncoder;
use crate::models::taesd::Taesd;
use crate::models::unet::UNet;
use crate::models::unet_config::UNetConfig;
use crate::models::upscaler::{Upscaler, UpscalerGraphs};
use crate::models::vae::{Vae, VaeConfig};
use crate::models::video_vae::{VideoVae, VideoVaeKind};
use crate::models::vit::Vit;
use crate::models::z_image::ZImage;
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

const KLEIN: &str = "FLUX.2 Klein";
const UNET_ADAPTERS: &[Part] = &[Part::ControlNet, Part::IpAdapter, Part::ClipVision];

const FAMILIES: &[Family] = &[
    Family {
        name: "Wan",
        recognizes: |_, denoiser| denoiser.has("condition_embedder.time_proj"),
        required: &[Part::T5],
        optional: &[Part::HighNoiseDenoiser, Part::ClipVision],
        load: wan::load,
        load_denoiser: |weights| wan::load_denoiser(weights).map(drop),
    },
    Family {
        name: "LTX-Video",
        recognizes: |_, denoiser| denoiser.has("transformer_blocks.0.attn1.norm_q"),
        required: &[Part::T5],
        optional: &[],
        load: ltx::load,
        load_denoiser: |weights| ltx::load_denoiser(weights).map(drop),
    },
    Family {
        name: "Z-Image Turbo",
        recognizes: |_, denoiser| denoiser.params().contains("cap_pad_token"),
        required: &[Part::Llm],
        optional: &[],
        load: z_image::load,
        load_denoiser: |weights| ZImage::load(&weights.params()).map(drop),
    },
    Family {
        name: "Qwen-Image",
        recognizes: |_, denoiser| denoiser.has("txt_norm"),
        required: &[Part::Llm],
        optional: &[Part::LlmVision],
        load: qwen_image::load,
        load_denoiser: |weights| QwenImage::load(&weights.params()).map(drop),
    },
    Family {
        name: "Chroma",
        recognizes: |_, denoiser| denoiser.has("distilled_guidance_layer"),
        required: &[Part::T5],
        optional: &[],
        load: chroma::load,
        load_denoiser: |weights| Chroma::load(&weights.params()).map(drop),
    },
    Family {
        name: KLEIN,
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

impl Family {
    fn of(checkpoint: &Checkpoint) -> Result<&'static Self> {
        let Some(denoiser) = checkpoint.parts.get(&Part::Denoiser) else {
            let flags: Vec<_> = checkpoint.parts.keys().map(|part| part.flag()).collect();
            let description = format!(
                "this is not a whole model: it holds only {}, for {}",
                checkpoint.describe_parts(),
                flags.join(" or ")
            );
            let file = checkpoint.label.clone();
            return Err(Error::Incomplete { file, description });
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
        matches!(
            part,
            Part::Denoiser | Part::Vae | Part::Taesd | Part::Upscaler
        ) || self.required.contains(&part)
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
    let upscaler = checkpoint.parts.get(&Part::Upscaler);
    let upscaler = upscaler
        .map(|weights| Upscaler::load(&weights.params()))
        .transpose()?;
    let mut model = match &upscaler {
        Some(upscaler) if checkpoint.parts.len() == 1 => Model::without_networks(Defaults {
            task: Task::Upscaling,
            ..Defaults::new(upscaler.name(), 1, 3)
        }),
        _ if checkpoint.parts.keys().eq([&Part::Classifier]) => load_classifier(checkpoint)?,
        _ => load_family(checkpoint)?,
    };
    model.upscaler = upscaler.map(UpscalerGraphs::new);
    checkpoint
        .parts
        .values()
        .try_for_each(Component::check_all_used)?;
    Ok(model)
}

fn load_classifier(checkpoint: &Checkpoint) -> Result<Model> {
    let classifier = Classifier::load(&checkpoint.parts[&Part::Classifier])?;
    let mut model = Model::without_networks(Defaults {
        task: Task::Classifying,
        ..Defaults::new(classifier.name(), 1, 3)
    });
    model.classifier = Some(classifier);
    Ok(model)
}

fn load_family(checkpoint: &Checkpoint) -> Result<Model> {
    let family = Family::of(checkpoint)?;
    let name = family.name;
    let missing = family.missing_parts(checkpoint);
    if !missing.is_empty() {
        return Err(checkpoint.lacks(name, &missing));
    }
    for (&part, weights) in &checkpoint.parts {
        if !family.uses(part) {
            return Err(weights.error(format!("this is a {part}, which {name} has no use for")));
        }
    }
    (family.load)(name, checkpoint)
}

/// Loads each network by itself, whether or not they make a whole model, so that its weights count
/// as used.
pub(crate) fn load_each_network(checkpoint: &Checkpoint) -> Result<()> {
    let is_klein = family_name(checkpoint).is_ok_and(|name| name == KLEIN);
    for weights in checkpoint.parts.values() {
        let params = &weights.params();
        match weights.part {
            Part::HighNoiseDenoiser => drop(wan::load_denoiser(weights)?),
            Part::Denoiser => (Family::of(checkpoint)?.load_denoiser)(weights)?,
            Part::Clip | Part::ClipG => drop(ClipEncoder::load(weights, ClipOptions::SDXL_CLIP_G)?),
            Part::T5 => drop(T5PromptEncoder::load_any(weights)?),
            Part::Llm if is_klein => drop(QwenEncoder::load_for_klein(weights)?),
            Part::Llm => drop(QwenEncoder::load_as_far_as_stored(weights)?),
            Part::LlmVision => drop(QwenVision::load(weights)?),
            Part::Vae => match VideoVaeKind::of(weights) {
                Some(kind) => drop(VideoVae::load(weights, kind)?),
                None => drop(Vae::load(&VaeConfig::of(weights)?, params)?),
            },
            Part::Upscaler => drop(Upscaler::load(params)?),
            Part::Classifier => drop(Classifier::load(weights)?),
            Part::Taesd => drop(Taesd::load(params)?),
            Part::ControlNet => drop(load_control_net(checkpoint)?),
            Part::IpAdapter => drop(IpAdapter::load(weights)?),
            Part::ClipVision => drop(Vit::load_clip(weights)?),
        }
        weights.check_all_used()?;
    }
    Ok(())
}

//! Whether a model can do what a request asks, and which of the request's settings have no effect.

use tracing::warn;

use super::hires::HiresUpscaler;
use super::request::Request;
use super::request_video::HighNoise;
use super::settings::{MIN_FAST_STEPS, Settings};
use crate::error::{Error, Result};
use crate::models::{Concat, Defaults, StartFrame, Task};
use crate::sampling::Scheduler;
use crate::text::has_explicit_weight;

/// Fails if the request asks for something that the model does not do.
pub(super) fn check_model(request: &Request, model: &Defaults) -> Result<()> {
    let error = |name, problem| Err(Error::setting(name, format!("{} {problem}", model.family)));
    let has_image = request.image.is_some() || request.source.is_some();
    let has_references = !request.references.is_empty();
    if model.task.estimates_maps() {
        return error("model", "estimates material maps, and makes no pictures");
    }
    if model.task == Task::Upscaling {
        return error("model", "only upscales the pictures that it is given");
    }
    if model.task == Task::Classifying {
        return error("model", "only classifies pictures: name it as the filter");
    }
    check_video(request, model)?;
    if model.task != Task::Editing && model.prompt_image_side.is_none() && has_references {
        return error(
            "references",
            "takes no reference pictures; FLUX.2 Klein and Qwen-Image-Edit do",
        );
    }
    if model.task == Task::Editing && model.prompt_image_side.is_some() && request.source.is_some()
    {
        return error(
            "texture",
            "needs the picture to edit in memory, for its text encoder",
        );
    }
    let wants_upscaler = request
        .hires
        .is_some_and(|hires| hires.upscaler_for(model) == HiresUpscaler::Model);
    if model.upscale_factor.is_none() && (request.upscale_repeats > 0 || wants_upscaler) {
        return error("upscale_model", "has no upscaler loaded");
    }
    let edited = request.references.len() + usize::from(has_image && !request.force_img2img);
    if model.concat == Some(Concat::Edit) && edited > 1 {
        return error("references", "edits one picture, and takes no others");
    }
    if request.strength.is_some() && has_references && !has_image && request.init_latent.is_none() {
        return error(
            "strength",
            "needs a starting picture for it, beside any references",
        );
    }
    let follows_control = model.has_control_net || model.concat == Some(Concat::Control);
    if !follows_control && request.control_image.is_some() {
        return error("control_image", "has no ControlNet loaded to follow it");
    }
    if !model.needs_control_type && request.control_type.is_some() {
        return error("control_type", "has no union ControlNet loaded to take it");
    }
    if model.concat == Some(Concat::Control) && request.control_strength.is_some() {
        return error(
            "control_strength",
            "takes its control picture at one strength only",
        );
    }
    if model.image_guidance.is_none() && request.image_guidance.is_some() {
        return error("image_guidance", "has no use for it; InstructPix2Pix has");
    }
    if !model.has_ip_adapter && request.ip_adapter_image.is_some() {
        return error("ip_adapter_image", "has no IP-Adapter loaded to take it");
    }
    if !model.can_preview && request.previews {
        return error("previews", "has no TAESD loaded to make them");
    }
    Ok(())
}

fn check_video(request: &Request, model: &Defaults) -> Result<()> {
    let video = model.video.as_ref();
    let is_video = video.is_some();
    let no_video = "makes no video; Wan and LTX-Video do";
    let takes_picture = video.is_some_and(|video| video.start_frame.is_some());
    let has_two_denoisers = video.is_some_and(|video| video.moe_boundary.is_some());
    let refusals = [
        (
            "video_frames",
            !is_video && request.frames.is_some_and(|frames| frames > 1),
            no_video,
        ),
        ("fps", !is_video && request.fps.is_some(), no_video),
        ("loop", !is_video && request.looping, no_video),
        (
            "end_img",
            request.end_image.is_some() && !video.is_some_and(|video| video.takes_end_frame),
            "takes no picture to end on",
        ),
        (
            "high_noise_diffusion_model",
            request.high_noise != HighNoise::default() && !has_two_denoisers,
            "has no high-noise denoiser loaded",
        ),
        (
            "init_img",
            is_video && !takes_picture && request.image.is_some(),
            "takes no picture to start from",
        ),
        (
            "texture",
            is_video && request.source.is_some(),
            "takes no texture to start from",
        ),
        (
            "strength",
            is_video && request.strength.is_some(),
            "takes its first frame as it is",
        ),
        ("mask", is_video && request.has_mask(), "does not inpaint"),
        (
            "hires",
            is_video && request.hires.is_some(),
            "has no second pass",
        ),
    ];
    match refusals.into_iter().find(|(_, applies, _)| *applies) {
        Some((name, _, problem)) => {
            Err(Error::setting(name, format!("{} {problem}", model.family)))
        }
        None => Ok(()),
    }
}

/// Fails if the request lacks something that the model needs. A plan can do without these.
pub(super) fn check_complete(request: &Request, model: &Defaults) -> Result<()> {
    if model.concat == Some(Concat::Control) && request.control_image.is_none() {
        let problem = "FLUX.1 Canny and Depth, and their LoRAs, need a control picture";
        return Err(Error::setting("control_image", problem));
    }
    let needs_picture = model
        .video
        .is_some_and(|video| video.start_frame == Some(StartFrame::Concat));
    if needs_picture && request.image.is_none() && request.end_image.is_none() {
        return Err(Error::setting(
            "init_img",
            format!("{} needs a picture to start from", model.family),
        ));
    }
    if model.needs_control_type && request.control_image.is_some() && request.control_type.is_none()
    {
        let names = <crate::ControlType as strum::VariantNames>::VARIANTS.join(", ");
        let problem = format!("a union ControlNet needs to know what its picture shows: {names}");
        return Err(Error::setting("control_type", problem));
    }
    Ok(())
}

impl Settings {
    /// Says which of the request's settings its others leave without effect.
    pub(super) fn warn_of_unused(&self, request: &Request) {
        let is_flow = self.prediction.is_flow();
        if !self.uses_cfg() && !self.negative_prompt.is_empty() {
            warn!("the negative prompt has no effect at a CFG scale of 1");
        }
        if request.guidance_interval.is_some() && !self.uses_cfg() {
            warn!("the guidance interval has no effect at a CFG scale of 1");
        }
        if request.fast && self.steps_run() < MIN_FAST_STEPS {
            warn!("fast has no effect on fewer than {MIN_FAST_STEPS} steps");
        }
        if self.guidance == 0.0 {
            warn!("a CFG scale of 0 ignores the prompt; it is 1 that turns CFG off");
        }
        if request.strength.is_some() && self.strength.is_none() {
            warn!("strength has no effect without a picture");
        }
        if request.variation_seed.is_some() && self.variation_seed.is_none() {
            warn!("the variation seed has no effect at a variation strength of 0");
        }
        if request.vae_seed.is_some() && !request.has_encoded_pictures() {
            warn!("the VAE's seed has no effect without a picture");
        }
        if !self.literal && !self.has_prompt_syntax && has_explicit_weight(&self.prompt) {
            warn!("this model reads brackets as prose, so the numbers in them weight nothing");
        }
        if request.clip_skip.is_some() && self.clip_skip.is_none() {
            warn!("clip skip has no effect on this model");
        }
        if request.distilled_guidance.is_some() && self.distilled_guidance.is_none() {
            warn!("distilled guidance has no effect on this model");
        }
        let uses_shift = is_flow && self.scheduler.is_some_and(Scheduler::uses_noise_model);
        if request.flow_shift.is_some() && !uses_shift {
            warn!("the flow shift has no effect on this model and scheduler");
        }
        if request.control_strength.is_some() && self.control_strength.is_none() {
            warn!("control strength has no effect without a control picture");
        }
        if request.eta.is_some_and(|eta| eta != self.eta) {
            warn!("eta has no effect on this sampler");
        }
        if request.high_noise.steps.is_some() && request.high_noise.boundary.is_some() {
            warn!("the high-noise steps replace the boundary");
        }
        if request.sigmas.is_some() && request.scheduler.is_some() {
            warn!("the sigmas replace the scheduler");
        }
        if request.steps.is_some_and(|steps| steps != self.steps) {
            warn!("the sigmas replace the number of steps");
        }
        if is_flow && !self.sampler.supports_flow() {
            warn!("this sampler is not made for flow models");
        }
        let sampler = self.sampler.to_string();
        let scheduler = self.scheduler.map(|scheduler| scheduler.to_string());
        for key in self
            .extra
            .unused_keys(&[&sampler, &scheduler.unwrap_or_default()])
        {
            warn!("{key} has no effect with this sampler and scheduler");
        }
    }
}

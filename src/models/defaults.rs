//! What a model is for, and the settings that it expects.

use crate::sampling::{AYS_SD1, Ddim, NoiseModel, Prediction, Sampler, Scheduler};

/// What a model is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Task {
    /// Pictures from a prompt, and from a starting picture.
    Pictures,
    /// The same, but a starting picture is a reference that the prompt says how to change.
    Editing,
    /// Material maps from a picture.
    Materials,
    /// A normal map from a picture, as part of a [texture](crate::Engine::texture).
    Normals,
    /// [Video](crate::Engine::video), of which a picture is one frame.
    Video,
    /// Nothing but [upscaling](crate::Engine::upscale).
    Upscaling,
    /// A depth map from a picture, as part of a [texture](crate::Engine::texture).
    Depth,
    /// Classifying pictures, for a [filter](crate::Filter).
    Classifying,
}

impl Task {
    /// Whether it is a Marigold model's.
    pub(crate) fn estimates_maps(self) -> bool {
        matches!(self, Self::Materials | Self::Normals | Self::Depth)
    }
}

/// What a denoiser takes in further channels of its input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Concat {
    /// The mask at the latent's size, and the masked image's latent.
    Inpaint,
    /// The masked image's latent, and each pixel of the mask, as in FLUX.1 Fill.
    Fill,
    /// The latent of the image to edit.
    Edit,
    /// The latent of the control image.
    Control,
}

impl Concat {
    /// Whether the denoiser keeps what is outside a mask by itself.
    pub fn inpaints(self) -> bool {
        matches!(self, Self::Inpaint | Self::Fill)
    }
}

/// How a video model takes the picture that it starts from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum StartFrame {
    /// As its first latent frame, at the timestep 0.
    Latent,
    /// In further channels: a mask of the given frames, and the latent of a video that is grey
    /// elsewhere. It needs a picture.
    Concat,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct VideoDefaults {
    /// Width and height.
    pub size: (u32, u32),
    pub frames: u32,
    pub fps: u32,
    /// Frames to each latent frame after the first.
    pub frame_factor: usize,
    pub start_frame: Option<StartFrame>,
    pub takes_end_frame: bool,
    /// The sigma down to which the high-noise denoiser runs, if it has one.
    pub moe_boundary: Option<f32>,
}

/// What a model expects, and what a request gets where it says nothing.
#[derive(Clone, Debug)]
pub(crate) struct Defaults {
    pub family: &'static str,
    /// Why it was taken for that, and what else its files say of its defaults.
    pub reasons: Vec<String>,
    pub task: Task,
    /// The side of the images that it was trained on.
    pub size: u32,
    pub video: Option<VideoDefaults>,
    pub steps: u32,
    /// The CFG scale.
    pub guidance: f32,
    /// The guidance that it takes as an input, if it was distilled to.
    pub distilled_guidance: Option<f32>,
    /// The CFG scale of the image to edit, if it has one.
    pub image_guidance: Option<f32>,
    /// Whether each token of CFG's result is scaled back to the norm of the prompt's prediction.
    pub rescales_cfg: bool,
    /// That of img2img.
    pub strength: f32,
    pub sampler: Sampler,
    pub scheduler: Scheduler,
    /// `None` if no layer of CLIP's makes its context.
    pub clip_skip: Option<u32>,
    pub noise_model: NoiseModel,
    pub ays_sigmas: &'static [f32],
    /// A Marigold model's fixed way of sampling.
    pub ddim: Option<Ddim>,
    /// Whether a materials model's albedo is linear light, and not sRGB.
    pub linear_albedo: bool,
    /// Width and height are rounded up to this.
    pub size_multiple: u32,
    /// Pixels to a latent pixel, along each side.
    pub vae_scale_factor: usize,
    pub latent_channels: usize,
    /// Whether it was trained on pictures so small that it knows its patterns at one size only, and
    /// lays them out by the zero padding at the edges.
    pub is_small: bool,
    pub concat: Option<Concat>,
    pub has_control_net: bool,
    /// Whether that is a union ControlNet.
    pub needs_control_type: bool,
    pub has_ip_adapter: bool,
    pub can_preview: bool,
    /// If its text encoder sees the references, they have the area of a square of this side.
    pub prompt_image_side: Option<u32>,
    /// The scale of its upscaler, if it has one.
    pub upscale_factor: Option<u32>,
}

impl Defaults {
    /// What a side is multiplied by when its upscaler runs `repeats` times.
    pub fn upscale_scale(&self, repeats: u32) -> u32 {
        self.upscale_factor.unwrap_or(1).saturating_pow(repeats)
    }

    /// Stable Diffusion 1's, which the families depart from.
    pub fn new(family: &'static str, vae_scale_factor: usize, latent_channels: usize) -> Self {
        Self {
            family,
            reasons: Vec::new(),
            task: Task::Pictures,
            size: 512,
            video: None,
            steps: 20,
            guidance: 7.0,
            distilled_guidance: None,
            image_guidance: None,
            rescales_cfg: false,
            strength: 0.75,
            sampler: Sampler::EulerA,
            scheduler: Scheduler::Discrete,
            clip_skip: Some(1),
            noise_model: NoiseModel::new(Prediction::Eps),
            ays_sigmas: AYS_SD1,
            ddim: None,
            linear_albedo: false,
            size_multiple: vae_scale_factor as u32,
            vae_scale_factor,
            latent_channels,
            is_small: false,
            concat: None,
            has_control_net: false,
            needs_control_type: false,
            has_ip_adapter: false,
            can_preview: false,
            prompt_image_side: None,
            upscale_factor: None,
        }
    }

    /// Whether brackets in its prompts are syntax. To T5 and Qwen they are prose.
    pub fn has_prompt_syntax(&self) -> bool {
        self.clip_skip.is_some()
    }
}

//! The roles that a network can have in a model.

/// A network's role in a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub(crate) enum Part {
    #[strum(to_string = "denoiser")]
    Denoiser,
    #[strum(to_string = "high-noise denoiser")]
    HighNoiseDenoiser,
    #[strum(to_string = "CLIP text encoder")]
    Clip,
    #[strum(to_string = "CLIP-G text encoder")]
    ClipG,
    #[strum(to_string = "T5 text encoder")]
    T5,
    #[strum(to_string = "Qwen language model")]
    Llm,
    #[strum(to_string = "Qwen image encoder")]
    LlmVision,
    #[strum(to_string = "VAE")]
    Vae,
    #[strum(to_string = "TAESD")]
    Taesd,
    #[strum(to_string = "ControlNet")]
    ControlNet,
    #[strum(to_string = "IP-Adapter")]
    IpAdapter,
    #[strum(to_string = "CLIP image encoder")]
    ClipVision,
    #[strum(to_string = "super-resolution network")]
    Upscaler,
    #[strum(to_string = "picture classifier")]
    Classifier,
}

impl Part {
    /// The command-line flag that names a separate file for this part.
    pub fn flag(self) -> &'static str {
        match self {
            Self::Denoiser => "--diffusion-model",
            Self::HighNoiseDenoiser => "--high-noise-diffusion-model",
            Self::Clip => "--clip_l",
            Self::ClipG => "--clip_g",
            Self::T5 => "--t5xxl",
            Self::Llm => "--llm",
            Self::LlmVision => "--llm_vision",
            Self::Vae => "--vae",
            Self::Taesd => "--taesd",
            Self::ControlNet => "--control-net",
            Self::IpAdapter => "--ip-adapter",
            Self::ClipVision => "--clip_vision",
            Self::Upscaler => "--upscale-model",
            Self::Classifier => "--filter",
        }
    }

    /// The prefix of this part's tensor names in a converted file that holds several networks.
    pub(super) fn prefix(self) -> &'static str {
        match self {
            Self::Denoiser => "model.diffusion_model.",
            Self::HighNoiseDenoiser => "model.high_noise_diffusion_model.",
            Self::Clip => "text_encoders.clip_l.transformer.",
            Self::ClipG => "text_encoders.clip_g.transformer.",
            Self::T5 => "text_encoders.t5xxl.transformer.",
            Self::Llm => "text_encoders.llm.",
            Self::LlmVision => "text_encoders.llm.visual.",
            Self::Vae => "first_stage_model.",
            Self::Taesd => "tae.",
            Self::ControlNet => "control_model.",
            Self::IpAdapter => "image_prompt.",
            Self::ClipVision => "clip_vision.",
            Self::Upscaler => "upscaler.",
            Self::Classifier => "",
        }
    }

    pub fn encodes_text(self) -> bool {
        matches!(
            self,
            Self::Clip | Self::ClipG | Self::T5 | Self::Llm | Self::LlmVision
        )
    }
}

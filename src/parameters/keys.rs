//! The keys of the fields, and the options of the command line that they stand for.

/// The start of the field `Version` in our own pictures.
pub(crate) const VERSION_PREFIX: &str = "rushlight ";

/// What a request takes a picture as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::VariantArray)]
#[non_exhaustive]
pub enum PictureRole {
    /// See [`Request::image`](crate::Request::image).
    Init,
    /// See [`Request::mask`](crate::Request::mask).
    Mask,
    /// See [`Request::reference`](crate::Request::reference).
    Reference,
    /// See [`Request::control_image`](crate::Request::control_image).
    Control,
    /// See [`Request::ip_adapter_image`](crate::Request::ip_adapter_image).
    IpAdapter,
    /// See [`Request::end_image`](crate::Request::end_image).
    End,
}

impl PictureRole {
    /// The start of its keys, and its option.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Init => ("Init image", "init-img"),
            Self::Mask => ("Mask", "mask"),
            Self::Reference => ("Reference image", "ref-image"),
            Self::Control => ("Control image", "control-image"),
            Self::IpAdapter => ("IP-Adapter image", "ip-adapter-image"),
            Self::End => ("End image", "end-img"),
        }
    }

    pub(super) fn option(self) -> &'static str {
        self.names().1
    }

    pub(crate) fn hash_key(self) -> String {
        format!("{} hash", self.names().0)
    }

    pub(crate) fn path_key(self) -> String {
        format!("{} path", self.names().0)
    }
}

/// An engine's settings, each with the option that takes its value as it is.
pub(crate) const ENGINE_KEYS: &[(&str, &str)] = &[
    ("Model path", "model"),
    ("Denoiser path", "diffusion-model"),
    ("High noise denoiser path", "high-noise-diffusion-model"),
    ("VAE path", "vae"),
    ("TAESD path", "taesd"),
    ("CLIP-L path", "clip_l"),
    ("CLIP-G path", "clip_g"),
    ("T5 path", "t5xxl"),
    ("LLM path", "llm"),
    ("LLM vision path", "llm_vision"),
    ("Tokenizer path", "tokenizer"),
    ("Baked prompts path", "baked"),
    ("ControlNet path", "control-net"),
    ("IP-Adapter path", "ip-adapter"),
    ("CLIP vision path", "clip_vision"),
    ("Upscaler path", "upscale-model"),
    ("LoRA folder", "lora-model-dir"),
    ("Embeddings folder", "embd-dir"),
    ("Weight type", "type"),
    ("VAE tile size", "vae-tile-size"),
    ("VAE relative tile size", "vae-relative-tile-size"),
    ("VAE tile overlap", "vae-tile-overlap"),
    ("Upscale tile size", "upscale-tile-size"),
    ("Temporal tiling", "temporal-tiling"),
    ("Temporal tiles", "extra-tiling-args"),
    ("Sequential CFG", "sequential-cfg"),
];

/// The same for a request's.
pub(super) const REQUEST_KEYS: &[(&str, &str)] = &[
    ("Sampler", "sampling-method"),
    ("Schedule type", "scheduler"),
    ("CFG scale", "cfg-scale"),
    ("Seed", "seed"),
    ("Variation seed", "variation-seed"),
    ("Variation seed strength", "variation-strength"),
    ("VAE seed", "vae-seed"),
    ("Clip skip", "clip-skip"),
    ("Guidance", "guidance"),
    ("Distilled CFG Scale", "guidance"),
    ("Flow shift", "flow-shift"),
    ("Control strength", "control-strength"),
    ("Control type", "control-type"),
    ("Image CFG scale", "img-cfg-scale"),
    ("IP-Adapter strength", "ip-adapter-strength"),
    ("LoRA path", "lora"),
    ("LoRA strength", "lora-strength"),
    ("Sampler RNG", "sampler-rng"),
    ("Custom Sigmas", "sigmas"),
    ("Extra sample args", "extra-sample-args"),
    ("Prediction", "prediction"),
    ("Literal prompt", "literal"),
    ("Mask blur", "mask-blur"),
    ("Outpaint", "outpaint"),
    ("Hires strength", "hires-denoising-strength"),
    ("Upscale repeats", "upscale-repeats"),
    ("Frames", "video-frames"),
    ("FPS", "fps"),
    ("Loop", "loop"),
    ("MoE boundary", "moe-boundary"),
    ("High noise sampler", "high-noise-sampling-method"),
    ("High noise CFG scale", "high-noise-cfg-scale"),
    ("Fast", "fast"),
    ("Step cache", "cache-option"),
    ("Guidance interval", "guidance-interval"),
];

/// The options among those that take no value.
pub(super) const SWITCHES: &[&str] = &[
    "temporal-tiling",
    "sequential-cfg",
    "literal",
    "loop",
    "fast",
];

/// The keys that are translated one by one, and those that only describe a picture.
pub(super) const OTHER_KEYS: &[&str] = &[
    "Steps",
    "Size",
    "Requested size",
    "Denoising strength",
    "Eta",
    "Eta DDIM",
    "RNG",
    "Tiling",
    "Mask mode",
    "Inpaint area",
    "Masked area padding",
    "Hires resize",
    "Hires upscale",
    "Hires steps",
    "Hires upscaler",
    "High noise steps",
    "High noise steps added",
    "High noise eta",
    "VAE tiling",
    "LoRAs",
    "Model",
    "Model hash",
    "VAE hash",
    "Lora hashes",
    "TI hashes",
    "Hashes",
    "Device",
    "User",
    "Version",
];

//! The flags that name a model's files.

use std::path::{Path, PathBuf};

use clap::Args;
use rushlight::{Engine, EngineBuilder, ModelSource};

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// A checkpoint, a diffusers folder, or owner/name[/file] on the Hugging Face hub [default: the
    /// demo model]
    #[arg(short, long)]
    model: Option<PathBuf>,
    /// A separate denoiser
    #[arg(long, value_name = "MODEL")]
    diffusion_model: Option<PathBuf>,
    /// The first of Wan 2.2's two denoisers
    #[arg(long, value_name = "MODEL")]
    high_noise_diffusion_model: Option<PathBuf>,
    /// A separate VAE
    #[arg(long, value_name = "MODEL")]
    vae: Option<PathBuf>,
    /// A separate CLIP text encoder
    #[arg(long = "clip_l", value_name = "MODEL")]
    clip_l: Option<PathBuf>,
    /// The CLIP-G text encoder of SDXL or SD3
    #[arg(long = "clip_g", value_name = "MODEL")]
    clip_g: Option<PathBuf>,
    /// A T5 text encoder, or Wan's UMT5
    #[arg(long, value_name = "MODEL")]
    t5xxl: Option<PathBuf>,
    /// The T5's or Qwen's tokenizer.json or spiece.model [default: its own; for a UMT5 with none, the hub's]
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// The Qwen text encoder of FLUX.2 Klein, Z-Image or Qwen-Image
    #[arg(long, alias = "qwen2vl", value_name = "MODEL")]
    llm: Option<PathBuf>,
    /// Qwen2.5-VL's image encoder, where it has a file of its own
    #[arg(long = "llm_vision", alias = "qwen2vl_vision", value_name = "MODEL")]
    llm_vision: Option<PathBuf>,
    /// A tiny autoencoder, to stand in for the VAE
    #[arg(long, alias = "tae", value_name = "MODEL")]
    taesd: Option<PathBuf>,
    /// A ControlNet, for --control-image
    #[arg(long, value_name = "MODEL")]
    control_net: Option<PathBuf>,
    /// An IP-Adapter, for --ip-adapter-image
    #[arg(long, value_name = "MODEL")]
    ip_adapter: Option<PathBuf>,
    /// The CLIP image encoder of the IP-Adapter, or of Wan 2.1 for pictures
    #[arg(long = "clip_vision", value_name = "MODEL")]
    clip_vision: Option<PathBuf>,
    /// An ESRGAN or Real-ESRGAN upscaler
    #[arg(long, value_name = "MODEL")]
    pub upscale_model: Option<PathBuf>,
}

type PartSetter = fn(EngineBuilder, PathBuf) -> EngineBuilder;

/// A part of the model that a flag of its own names.
pub struct Part<'a> {
    /// Its key in a model card.
    pub key: &'static str,
    pub path: &'a Path,
    set: PartSetter,
}

impl<'a> Part<'a> {
    fn new(key: &'static str, flag: &'a Option<PathBuf>, set: PartSetter) -> Option<Self> {
        let path = flag.as_deref()?;
        Some(Self { key, path, set })
    }
}

impl ModelArgs {
    /// The main file, if a flag names one: `--model`, or else `--diffusion-model`.
    pub fn main_path(&self) -> Option<&Path> {
        self.model.as_deref().or(self.diffusion_model.as_deref())
    }

    pub fn has_control_net(&self) -> bool {
        self.control_net.is_some()
    }

    pub fn has_ip_adapter(&self) -> bool {
        self.ip_adapter.is_some()
    }

    /// The parts that were named beside the main file.
    pub fn parts(&self) -> Vec<Part<'_>> {
        // Without `--model`, the denoiser is the main file.
        let denoiser = match self.model {
            Some(_) => &self.diffusion_model,
            None => &None,
        };
        let parts = [
            Part::new("denoiser", denoiser, EngineBuilder::diffusion_model),
            Part::new(
                "high_noise_denoiser",
                &self.high_noise_diffusion_model,
                EngineBuilder::high_noise_diffusion_model,
            ),
            Part::new("vae", &self.vae, EngineBuilder::vae),
            Part::new("clip_l", &self.clip_l, EngineBuilder::clip_l),
            Part::new("clip_g", &self.clip_g, EngineBuilder::clip_g),
            Part::new("t5xxl", &self.t5xxl, EngineBuilder::t5xxl),
            Part::new("tokenizer", &self.tokenizer, EngineBuilder::tokenizer),
            Part::new("llm_vision", &self.llm_vision, EngineBuilder::llm_vision),
            Part::new("llm", &self.llm, EngineBuilder::llm),
            Part::new("taesd", &self.taesd, EngineBuilder::taesd),
            Part::new("control_net", &self.control_net, EngineBuilder::control_net),
            Part::new("ip_adapter", &self.ip_adapter, EngineBuilder::ip_adapter),
            Part::new("clip_vision", &self.clip_vision, EngineBuilder::clip_vision),
            Part::new(
                "upscaler",
                &self.upscale_model,
                EngineBuilder::upscale_model,
            ),
        ];
        parts.into_iter().flatten().collect()
    }

    /// A builder for `main` and the separate parts.
    pub fn builder(&self, main: ModelSource) -> EngineBuilder {
        with_parts(main, self.parts())
    }

    /// The same with `baked` prompts in place of the text encoders, and so with no tokenizer.
    pub fn baked_builder(&self, main: ModelSource, baked: &Path) -> EngineBuilder {
        let mut parts = self.parts();
        parts.retain(|part| part.key != "tokenizer");
        with_parts(main, parts).baked(baked)
    }
}

fn with_parts(main: ModelSource, parts: Vec<Part>) -> EngineBuilder {
    let mut builder = Engine::builder(main);
    for part in parts {
        builder = (part.set)(builder, part.path.to_owned());
    }
    builder
}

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
    /// A separate VAE
    #[arg(long, value_name = "MODEL")]
    vae: Option<PathBuf>,
    /// A separate CLIP text encoder
    #[arg(long = "clip_l", value_name = "MODEL")]
    clip_l: Option<PathBuf>,
    /// The CLIP-G text encoder of SDXL or SD3
    #[arg(long = "clip_g", value_name = "MODEL")]
    clip_g: Option<PathBuf>,
    /// The T5 text encoder of FLUX.1 or SD3
    #[arg(long, value_name = "MODEL")]
    t5xxl: Option<PathBuf>,
    /// The Qwen3 text encoder of FLUX.2 Klein
    #[arg(long, value_name = "MODEL")]
    llm: Option<PathBuf>,
    /// A tiny autoencoder, to stand in for the VAE
    #[arg(long, alias = "tae", value_name = "MODEL")]
    taesd: Option<PathBuf>,
    /// A ControlNet, for --control-image
    #[arg(long, value_name = "MODEL")]
    control_net: Option<PathBuf>,
    /// An IP-Adapter, for --ip-adapter-image
    #[arg(long, value_name = "MODEL")]
    ip_adapter: Option<PathBuf>,
    /// The IP-Adapter's CLIP image encoder
    #[arg(long = "clip_vision", value_name = "MODEL")]
    clip_vision: Option<PathBuf>,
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
            Part::new("vae", &self.vae, EngineBuilder::vae),
            Part::new("clip_l", &self.clip_l, EngineBuilder::clip_l),
            Part::new("clip_g", &self.clip_g, EngineBuilder::clip_g),
            Part::new("t5xxl", &self.t5xxl, EngineBuilder::t5xxl),
            Part::new("llm", &self.llm, EngineBuilder::llm),
            Part::new("taesd", &self.taesd, EngineBuilder::taesd),
            Part::new("control_net", &self.control_net, EngineBuilder::control_net),
            Part::new("ip_adapter", &self.ip_adapter, EngineBuilder::ip_adapter),
            Part::new("clip_vision", &self.clip_vision, EngineBuilder::clip_vision),
        ];
        parts.into_iter().flatten().collect()
    }

    /// A builder for `main` and the separate parts.
    pub fn builder(&self, main: ModelSource) -> EngineBuilder {
        let mut builder = Engine::builder(main);
        for part in self.parts() {
            builder = (part.set)(builder, part.path.to_owned());
        }
        builder
    }
}

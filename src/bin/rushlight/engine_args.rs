//! The flags that choose a model and a machine.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, ensure};
use clap::Args;
use rushlight::{DeviceInfo, Engine, EngineBuilder, ModelSource, Prediction, Tiling, WeightType};

use crate::args::{RequestArgs, named, with};
use crate::console::Console;
use crate::placement_args::PlacementArgs;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// A checkpoint, a diffusers folder, or owner/name[/file] on the Hugging Face hub [default: the demo model]
    #[arg(short, long)]
    pub model: Option<PathBuf>,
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
}

#[derive(Args)]
pub struct EngineArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// The folder of the LoRAs that a prompt names as <lora:name:0.8>
    #[arg(long, value_name = "DIR")]
    lora_model_dir: Option<PathBuf>,
    /// The folder of the textual inversions that a prompt names
    #[arg(long, value_name = "DIR")]
    embd_dir: Option<PathBuf>,
    /// Prompts from `rushlight bake`, in place of the text encoders
    #[arg(long, value_name = "FILE")]
    baked: Option<PathBuf>,
    /// What the denoiser predicts [default: what the file says]
    #[arg(long, value_name = "NAME", value_parser = named::<Prediction>())]
    prediction: Option<Prediction>,
    /// f32 for exact arithmetic; a narrower type converts wider weights as they load
    #[arg(long = "type", value_name = "TYPE", value_parser = named::<WeightType>(), ignore_case = true)]
    weight_type: Option<WeightType>,
    /// Threads to compute with; 0 or -1 for one on each core
    #[arg(short, long, default_value_t = -1, value_parser = clap::value_parser!(i32).range(-1..), help_heading = "Machine")]
    threads: i32,
    /// Run the VAE in tiles, to save memory. The next three flags imply it
    #[arg(long, help_heading = "Machine")]
    vae_tiling: bool,
    /// A tile's size in latent cells [default: 32x32]
    #[arg(long, value_name = "WxH", value_parser = pair::<u32>, help_heading = "Machine")]
    vae_tile_size: Option<(u32, u32)>,
    /// A tile's size as a fraction of the picture, or above 1 as the number of tiles
    #[arg(long, value_name = "WxH", value_parser = pair::<f32>, help_heading = "Machine")]
    vae_relative_tile_size: Option<(f32, f32)>,
    /// The fraction by which tiles overlap, up to 0.5 [default: 0.5]
    #[arg(long, value_name = "FRACTION", help_heading = "Machine")]
    vae_tile_overlap: Option<f32>,
    /// Accepted for stable-diffusion.cpp's sake, as are --diffusion-fa, --mmap, --vae-conv-direct and
    /// --diffusion-conv-direct: what they ask for is always on
    #[arg(long = "fa", aliases = ["diffusion-fa", "mmap", "vae-conv-direct", "diffusion-conv-direct"], help_heading = "Machine")]
    _always_on: bool,
    #[command(flatten)]
    placement: PlacementArgs,
}

/// `WxH`, or one number for both.
fn pair<T: FromStr + PartialOrd + Default>(text: &str) -> Result<(T, T), &'static str> {
    let (width, height) = text.split_once('x').unwrap_or((text, text));
    let side = |text: &str| text.parse().ok().filter(|side| *side > T::default());
    side(width).zip(side(height)).ok_or("give two numbers above zero, such as 16x16")
}

type SetPart = fn(EngineBuilder, PathBuf) -> EngineBuilder;

impl ModelArgs {
    /// The file that holds the denoiser, if a flag names one.
    pub fn named(&self) -> Option<&Path> {
        self.model.as_deref().or(self.diffusion_model.as_deref())
    }

    /// Each separate part's key in a model card, its file, and how the builder is told of it.
    pub fn parts(&self) -> [(&'static str, Option<&Path>, SetPart); 8] {
        [
            ("denoiser", self.model.as_ref().and(self.diffusion_model.as_deref()), EngineBuilder::diffusion_model),
            ("vae", self.vae.as_deref(), EngineBuilder::vae),
            ("clip_l", self.clip_l.as_deref(), EngineBuilder::clip_l),
            ("clip_g", self.clip_g.as_deref(), EngineBuilder::clip_g),
            ("t5xxl", self.t5xxl.as_deref(), EngineBuilder::t5xxl),
            ("llm", self.llm.as_deref(), EngineBuilder::llm),
            ("taesd", self.taesd.as_deref(), EngineBuilder::taesd),
            ("control_net", self.control_net.as_deref(), EngineBuilder::control_net),
        ]
    }

    pub fn builder(&self, main: ModelSource) -> EngineBuilder {
        self.parts()
            .into_iter()
            .fold(Engine::builder(main), |builder, (_, path, set)| with(builder, path.map(PathBuf::from), set))
    }
}

/// The built-in model that a command uses when none is named.
#[derive(Clone, Copy)]
pub enum Demo {
    Textures,
    Materials,
}

impl Demo {
    pub fn source(self) -> Result<ModelSource> {
        #[cfg(feature = "demo")]
        return Ok(match self {
            Self::Textures => ModelSource::demo(),
            Self::Materials => ModelSource::demo_materials(),
        });
        #[cfg(not(feature = "demo"))]
        anyhow::bail!("this build has no demo model: name a model with -m")
    }

    fn notice(self) -> &'static str {
        match self {
            Self::Textures => {
                "Using the built-in demo model, which draws only game textures. Name a real one with -m FILE or -m owner/name."
            }
            Self::Materials => {
                "Using the built-in demo materials model, which knows only the demo's textures. \
                 Name a real one with -m prs-eth/marigold-iid-appearance-v1-1."
            }
        }
    }
}

impl EngineArgs {
    pub fn is_named(&self) -> bool {
        self.model.named().is_some()
    }

    pub fn check_control(&self, request: &RequestArgs) -> Result<()> {
        ensure!(request.has_control_image() || !self.has_control_net(), "--control-net needs a --control-image");
        Ok(())
    }

    pub fn has_control_net(&self) -> bool {
        self.model.control_net.is_some()
    }

    pub fn threads(&self) -> usize {
        self.threads.try_into().ok().filter(|&threads| threads > 0).unwrap_or_else(|| DeviceInfo::cpu().cores)
    }

    /// Without a model it takes the demo's, and says so.
    pub fn builder(&self, demo: Demo, console: &Console) -> Result<EngineBuilder> {
        let main = self
            .model
            .named()
            .map_or_else(|| demo.source().inspect(|_| console.note(demo.notice())), |path| Ok(path.into()))?;
        let mut builder =
            with(self.model.builder(main).threads(self.threads()), self.prediction, EngineBuilder::prediction);
        builder = with(builder, self.lora_model_dir.as_ref(), EngineBuilder::lora_model_dir);
        builder = with(builder, self.embd_dir.as_ref(), EngineBuilder::embd_dir);
        builder = with(builder, self.weight_type, EngineBuilder::weight_type);
        builder = with(self.placement.apply(builder), self.baked.as_ref(), EngineBuilder::baked);
        let mut tiling = with(Tiling::default(), self.vae_tile_overlap, Tiling::overlap);
        tiling = with(tiling, self.vae_tile_size, |tiling, (width, height)| tiling.size(width, height));
        tiling =
            with(tiling, self.vae_relative_tile_size, |tiling, (width, height)| tiling.relative_size(width, height));
        let shaped =
            self.vae_tile_overlap.is_some() || self.vae_tile_size.is_some() || self.vae_relative_tile_size.is_some();
        Ok(with(builder, (self.vae_tiling || shaped).then_some(tiling), EngineBuilder::vae_tiling))
    }
}

//! The flags that configure an engine.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, ensure};
use clap::Args;
use rushlight::{DeviceInfo, EngineBuilder, Prediction, Request, Tiling, WeightType};

use crate::companion_args::PromptArgs;
use crate::console::Console;
use crate::demo::DemoModel;
use crate::model_args::ModelArgs;
use crate::parsers::enum_parser;
use crate::placement_args::PlacementArgs;
use crate::request_args::RequestArgs;

#[derive(Args)]
pub struct EngineArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// The folder of the LoRAs that a prompt names as <lora:name:0.8>
    #[arg(long, value_name = "DIR")]
    lora_model_dir: Option<PathBuf>,
    /// The folder of the textual inversions that a prompt names
    #[arg(long, value_name = "DIR")]
    embd_dir: Option<PathBuf>,
    #[command(flatten)]
    pub prompts: PromptArgs,
    /// What the denoiser predicts [default: what the file says]
    #[arg(long, value_name = "NAME", value_parser = enum_parser::<Prediction>())]
    prediction: Option<Prediction>,
    /// f32 for exact arithmetic; a smaller type casts or quantizes the weights as they load
    #[arg(
        long = "type",
        value_name = "TYPE",
        value_parser = enum_parser::<WeightType>(),
        ignore_case = true
    )]
    weight_type: Option<WeightType>,
    /// Threads to compute with; 0 or -1 for one on each core
    #[arg(
        short,
        long,
        default_value_t = -1,
        value_parser = clap::value_parser!(i32).range(-1..),
        help_heading = "Machine"
    )]
    threads: i32,
    /// Run the VAE in tiles, to save memory. The next three flags imply it
    #[arg(long, help_heading = "Machine")]
    vae_tiling: bool,
    /// A tile's size in latent pixels [default: 32x32]
    #[arg(long, value_name = "WxH", value_parser = parse_size::<u32>, help_heading = "Machine")]
    vae_tile_size: Option<(u32, u32)>,
    /// A tile's size as a fraction of the picture, or above 1 as the number of tiles
    #[arg(long, value_name = "WxH", value_parser = parse_size::<f32>, help_heading = "Machine")]
    vae_relative_tile_size: Option<(f32, f32)>,
    /// The fraction by which tiles overlap, up to 0.5 [default: 0.5]
    #[arg(long, value_name = "FRACTION", help_heading = "Machine")]
    vae_tile_overlap: Option<f32>,
    /// Decode video in tiles of time, so that its length takes no memory
    #[arg(long, help_heading = "Machine")]
    temporal_tiling: bool,
    /// Their latent frames, which imply it [default: temporal_tile_frames=4,temporal_tile_overlap=1]
    #[arg(long, value_name = "PAIRS", help_heading = "Machine")]
    extra_tiling_args: Option<String>,
    /// The side of the upscaler's tiles in pixels [default: 512, or less if memory is short]
    #[arg(
        long,
        value_name = "SIDE",
        alias = "hires-upscale-tile-size",
        help_heading = "Machine"
    )]
    upscale_tile_size: Option<u32>,
    /// Accepted for stable-diffusion.cpp's sake, as are --diffusion-fa, --mmap, --vae-conv-direct
    /// and --diffusion-conv-direct: what they ask for is always on
    #[arg(
        long = "fa",
        aliases = ["diffusion-fa", "mmap", "vae-conv-direct", "diffusion-conv-direct"],
        help_heading = "Machine"
    )]
    _always_on: bool,
    #[command(flatten)]
    placement: PlacementArgs,
}

/// `WxH`, or one number for both.
fn parse_size<T: FromStr + PartialOrd + Default>(text: &str) -> Result<(T, T), &'static str> {
    let (width, height) = text.split_once('x').unwrap_or((text, text));
    Ok((parse_side(width)?, parse_side(height)?))
}

fn parse_side<T: FromStr + PartialOrd + Default>(text: &str) -> Result<T, &'static str> {
    match text.parse() {
        Ok(side) if side > T::default() => Ok(side),
        _ => Err("give two numbers above zero, such as 16x16"),
    }
}

impl EngineArgs {
    /// Fails if a network that follows a picture is given none.
    pub fn check_pictures(&self, request: &RequestArgs) -> Result<()> {
        ensure!(
            request.has_control_image() || !self.model.has_control_net(),
            "--control-net needs a --control-image"
        );
        ensure!(
            request.has_ip_adapter_image() || !self.model.has_ip_adapter(),
            "--ip-adapter needs an --ip-adapter-image"
        );
        Ok(())
    }

    /// The request of `args`. An upscaler that no second pass takes is run on its results.
    pub fn request(&self, args: &RequestArgs, default_prompt: Option<&str>) -> Result<Request> {
        let request = args.request(default_prompt)?;
        let is_idle = args.upscale_repeats.is_none() && !args.hires.takes_upscaler();
        Ok(if is_idle && self.model.upscale_model.is_some() {
            request.upscale(1)
        } else {
            request
        })
    }

    /// The upscaler, under either flag. Fails if anything else is named.
    pub fn only_upscaler(&self) -> Result<Option<&Path>> {
        let model = &self.model;
        let others = [
            &self.lora_model_dir,
            &self.embd_dir,
            &self.prompts.baked,
            &self.prompts.filter,
        ];
        let named = model.parts().len() + usize::from(model.main_path().is_some());
        let upscaler = model.upscale_model.as_deref().or(model.main_path());
        ensure!(
            named <= 1
                && others.iter().all(|path| path.is_none())
                && self.prediction.is_none()
                && self.tiling().is_none()
                && !self.temporal_tiling
                && self.extra_tiling_args.is_none(),
            "upscale takes one model, and none of the flags for a denoiser or a VAE"
        );
        Ok(upscaler)
    }

    pub fn threads(&self) -> usize {
        if self.threads > 0 {
            self.threads as usize
        } else {
            DeviceInfo::cpu().cores
        }
    }

    /// If no model is named, this uses `demo` and tells the user.
    pub fn builder(&self, demo: DemoModel, console: &Console) -> Result<EngineBuilder> {
        let builder = self.quiet_builder(demo)?;
        if self.model.main_path().is_none() {
            console.note(demo.notice());
        }
        Ok(builder)
    }

    pub fn quiet_builder(&self, demo: DemoModel) -> Result<EngineBuilder> {
        let main = demo.unless_named(self.model.main_path())?;
        self.apply(self.model.builder(main))
    }

    /// All but the model's files.
    pub fn apply(&self, builder: EngineBuilder) -> Result<EngineBuilder> {
        let mut builder = self.prompts.apply(builder).threads(self.threads());
        if let Some(prediction) = self.prediction {
            builder = builder.prediction(prediction);
        }
        if let Some(folder) = &self.lora_model_dir {
            builder = builder.lora_model_dir(folder);
        }
        if let Some(folder) = &self.embd_dir {
            builder = builder.embd_dir(folder);
        }
        if let Some(weight_type) = self.weight_type {
            builder = builder.weight_type(weight_type);
        }
        if let Some(tiling) = self.tiling() {
            builder = builder.vae_tiling(tiling);
        }
        if self.temporal_tiling || self.extra_tiling_args.is_some() {
            builder = builder.temporal_tiling(
                self.extra_tiling_args
                    .as_deref()
                    .unwrap_or_default()
                    .parse()?,
            );
        }
        if let Some(side) = self.upscale_tile_size {
            builder = builder.upscale_tile_size(side);
        }
        Ok(self.placement.apply(builder))
    }

    /// `None` if none of the tiling flags was given.
    fn tiling(&self) -> Option<Tiling> {
        let mut tiling = self.vae_tiling.then(Tiling::default);
        if let Some(overlap) = self.vae_tile_overlap {
            tiling = Some(tiling.unwrap_or_default().overlap(overlap));
        }
        if let Some((width, height)) = self.vae_tile_size {
            tiling = Some(tiling.unwrap_or_default().size(width, height));
        }
        if let Some((width, height)) = self.vae_relative_tile_size {
            tiling = Some(tiling.unwrap_or_default().relative_size(width, height));
        }
        tiling
    }
}

//! The top-level flags and the subcommands.

use std::io::{Write, stdout};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::bake::{self, BakeArgs};
use crate::bench::{self, BenchArgs};
use crate::card::{self, CardArgs};
use crate::context::CommandContext;
use crate::convert::{self, ConvertArgs};
use crate::doctor::{self, DoctorArgs};
use crate::fit::{self, FitArgs};
use crate::generate::{self, GenerateArgs};
use crate::info::{self, InfoArgs};
use crate::invocation::Invocation;
use crate::jobs::{self, RunArgs};
use crate::materials::{self, MaterialsArgs};
use crate::reporter::Format;
use crate::ship::{self, ShipArgs};
use crate::texture::{self, TextureArgs};
use crate::upscale::{self, UpscaleArgs};
use crate::video::{self, VideoCommandArgs};

/// The hidden subcommand that is inserted into a command line without one.
pub const SD_CLI_COMMAND: &str = "sd-cli";
/// The commands that take `--json`, and that a job of `run` may be.
pub const GENERATING_COMMANDS: [&str; 6] = [
    "txt2img",
    "img2img",
    "texture",
    "materials",
    "video",
    "upscale",
];

/// A fast diffusion engine. With no command, it reads a stable-diffusion.cpp (sd-cli) command line.
#[derive(Parser)]
#[command(version, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Say what is being done, and how long each stage takes
    #[arg(short, long, global = true)]
    pub verbose: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Generate a picture from a prompt
    Txt2img(GenerateArgs),
    /// Generate a picture from a prompt and an initial picture (-i)
    Img2img(GenerateArgs),
    /// Estimate a picture's albedo, roughness and metallic maps
    Materials(MaterialsArgs),
    /// Make a seamless game material from a prompt or a photograph (-i)
    Texture(TextureArgs),
    /// Generate a video from a prompt, and perhaps a picture (-i), with Wan or LTX-Video
    Video(VideoCommandArgs),
    /// Enlarge a picture (-i) with an ESRGAN model
    Upscale(UpscaleArgs),
    /// Run many jobs with one load of their model: a line of JSON in, and a line of JSON out
    Run(RunArgs),
    /// Say where a request would run and the memory that it would take, without running it
    Fit(FitArgs),
    /// Encode prompts ahead of time, so that a game needs no text encoder
    Bake(BakeArgs),
    /// Write a model as a GGUF or safetensors file of a chosen type
    Convert(ConvertArgs),
    /// Add a model to an NVIGI model repository
    Card(CardArgs),
    /// Add a model to an NVIGI model repository, quantized and with baked prompts for its text encoders
    Ship(ShipArgs),
    /// Time whole requests
    Bench(BenchArgs),
    /// Say what a model file is and its defaults, or print a material's or a PNG's settings
    Info(InfoArgs),
    /// List the devices that models can run on
    Devices,
    /// Check every device's kernels, and time the benchmarks on synthetic weights
    Doctor(DoctorArgs),
    /// Print a shell's completions
    Completions { shell: Shell },
    /// What a command line with no subcommand stands for.
    #[command(name = SD_CLI_COMMAND, hide = true)]
    SdCli(GenerateArgs),
}

impl Command {
    /// How it tells of what it generates.
    pub fn format(&self) -> Format {
        let args = match self {
            Self::Txt2img(args) | Self::Img2img(args) | Self::SdCli(args) => &args.json,
            Self::Materials(args) => &args.json,
            Self::Texture(args) => &args.json,
            Self::Video(args) => &args.json,
            Self::Upscale(args) => &args.json,
            Self::Run(_) => return Format::Jobs,
            _ => return Format::Words,
        };
        if args.json {
            Format::Json
        } else {
            Format::Words
        }
    }

    pub fn run(&self, invocation: &Invocation, context: &mut CommandContext) -> Result<()> {
        let console = &context.console;
        match self {
            Self::Txt2img(args) => generate::txt2img(args, invocation, context),
            Self::Img2img(args) => generate::img2img(args, invocation, context),
            Self::Materials(args) => materials::run(args, invocation, context),
            Self::Texture(args) => texture::run(args, invocation, context),
            Self::Video(args) => video::run(args, invocation, context),
            Self::Upscale(args) => upscale::run(args, invocation, context),
            Self::Run(args) => jobs::run(args, invocation, context),
            Self::Fit(args) => fit::run(args, console),
            Self::Bake(args) => bake::run(args, invocation, console),
            Self::Convert(args) => convert::run(args, invocation, console),
            Self::Card(args) => card::run(args, console),
            Self::Ship(args) => ship::run(args, console),
            Self::Bench(args) => bench::run(args, invocation, console),
            Self::Info(args) => info::run(args, console),
            Self::Doctor(args) => doctor::run(args, console),
            Self::Devices => info::print_devices(),
            Self::Completions { shell } => print_completions(*shell),
            Self::SdCli(args) => generate::run(args, invocation, context),
        }
    }
}

fn print_completions(shell: Shell) -> Result<()> {
    // Through a buffer, since the generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "rushlight", &mut script);
    stdout().write_all(&script)?;
    Ok(())
}

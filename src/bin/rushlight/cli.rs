//! The top-level flags and the subcommands.

use clap::{Parser, Subcommand};

use crate::bake::BakeArgs;
use crate::bench::BenchArgs;
use crate::card::CardArgs;
use crate::convert::ConvertArgs;
use crate::doctor::DoctorArgs;
use crate::fit::FitArgs;
use crate::generate::GenerateArgs;
use crate::info::InfoArgs;
use crate::materials::MaterialsArgs;
use crate::texture::TextureArgs;
use crate::upscale::UpscaleArgs;
use crate::video::VideoCommandArgs;

/// The hidden subcommand that is inserted into a command line without one.
pub const SD_CLI_COMMAND: &str = "sd-cli";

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
    /// Say where a request would run and the memory that it would take, without running it
    Fit(FitArgs),
    /// Encode prompts ahead of time, so that a game needs no text encoder
    Bake(BakeArgs),
    /// Write a model as a GGUF or safetensors file of a chosen type
    Convert(ConvertArgs),
    /// Add a model to an NVIGI model repository
    Card(CardArgs),
    /// Time whole requests
    Bench(BenchArgs),
    /// Say what a model file is and its defaults, or print a material's or a PNG's settings
    Info(InfoArgs),
    /// List the devices that models can run on
    Devices,
    /// Check every device's kernels, and time the benchmarks on synthetic weights
    Doctor(DoctorArgs),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// What a command line with no subcommand stands for.
    #[command(name = SD_CLI_COMMAND, hide = true)]
    SdCli(GenerateArgs),
}

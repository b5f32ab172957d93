//! The `rushlight` command. It uses nothing but the library's public API.

mod args;
mod bake;
mod bench;
mod card;
mod console;
mod convert;
mod engine_args;
mod fit;
mod generate;
mod info;
mod list;
mod materials;
mod placement_args;
mod sd_cli;
mod texture;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{CommandFactory, Parser, Subcommand};

use crate::args::PictureArgs;
use crate::console::Console;

/// A fast diffusion engine. With no command, it reads a stable-diffusion.cpp (sd-cli) command line.
#[derive(Parser)]
#[command(version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Say what is being done, and how long each stage takes
    #[arg(short, long, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Make a picture from a prompt
    Txt2img(PictureArgs),
    /// Redraw a picture (-i) to follow a prompt
    Img2img(PictureArgs),
    /// Estimate a picture's albedo, roughness and metallic maps
    Materials(materials::Args),
    /// Make a seamless game material from a prompt or a photograph (-i)
    Texture(texture::Args),
    /// Say where a request would run and the memory that it would take, without running it
    Fit(fit::Args),
    /// Encode prompts ahead of time, so that a game needs no text encoder
    Bake(bake::Args),
    /// Write a model as a GGUF or safetensors file of a chosen type
    Convert(convert::Args),
    /// Add a model to an NVIGI model repository
    Card(card::Args),
    /// Time whole requests
    Bench(bench::Args),
    /// Say what a model file is and its defaults, or print a PNG's settings
    Info(info::Args),
    /// List the devices that models can run on
    Devices,
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// What a line with no command stands for.
    #[command(name = sd_cli::COMMAND, hide = true)]
    SdCli(PictureArgs),
}

fn run(command: Command, console: &Console) -> Result<()> {
    match command {
        Command::Materials(args) => materials::run(&args, console),
        Command::Convert(args) => convert::run(&args, console),
        Command::Texture(args) => texture::run(&args, console),
        Command::Fit(args) => fit::run(&args, console),
        Command::Bake(args) => bake::run(&args, console),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rushlight", &mut script);
            Ok(std::io::Write::write_all(&mut std::io::stdout(), &script)?)
        }
        Command::Card(args) => card::run(&args, console),
        Command::Txt2img(args) => {
            ensure!(
                args.request.init_img.is_none(),
                "-i is for `rushlight img2img`: txt2img takes no starting picture"
            );
            generate::run(&args, console)
        }
        Command::Img2img(args) => {
            ensure!(args.request.init_img.is_some(), "img2img needs a starting picture: name one with -i");
            generate::run(&args, console)
        }
        Command::SdCli(args) => generate::run(&args, console),
        Command::Bench(args) => bench::run(&args, console),
        Command::Info(args) => info::describe(&args, console),
        Command::Devices => info::devices(),
    }
}

fn describe(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(rushlight::Error::Setting { name, problem, .. }) => format!("error: {}: {problem}", args::flag_of(name)),
        _ => format!("error: {error:#}"),
    }
}

#[allow(unsafe_code, reason = "setting a variable of the environment")]
fn main() -> Result<ExitCode> {
    // Without a desktop, Mesa's layer for ordering adapters prints errors of its own.
    if cfg!(target_os = "linux") && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: no other thread has been started.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
    let cli = sd_cli::parse(std::env::args_os().collect());
    let console = Console::start(cli.verbose)?;
    let failure = run(cli.command, &console).err();
    console.finish(failure.as_ref().map(describe));
    let status =
        |error: anyhow::Error| if matches!(error.downcast_ref(), Some(rushlight::Error::Cancelled)) { 130 } else { 1 };
    Ok(failure.map_or(0, status).into())
}

//! The `rushlight` command. It uses nothing but the library's public API.

mod bake;
mod bench;
mod card;
mod circular_args;
mod cli;
mod companion_args;
mod console;
mod contact_sheet;
mod convert;
mod demo;
mod doctor;
mod engine_args;
mod errors;
mod fit;
mod generate;
mod hires_args;
mod info;
mod invocation;
mod list;
mod mask_args;
mod material_args;
mod materials;
mod model_args;
mod op_table;
mod output;
mod parsers;
mod placement_args;
mod remake;
mod request_args;
mod sd_cli;
mod seed_args;
mod shortcut_args;
mod signals;
mod texture;
mod upscale;
mod video;
mod video_args;

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::{Cli, Command};
use crate::console::Console;
use crate::invocation::Invocation;

#[allow(unsafe_code, reason = "setting an environment variable")]
fn main() -> Result<ExitCode> {
    // Without a desktop, Mesa's device selection layer prints errors of its own.
    if cfg!(target_os = "linux") && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: no other thread has been started.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
    let (cli, invocation) = sd_cli::parse(std::env::args_os().collect());
    let console = Console::start(cli.verbose)?;
    match run(cli.command, &invocation, &console) {
        Ok(()) => {
            console.finish(None);
            Ok(ExitCode::SUCCESS)
        }
        Err(error) => {
            let status = console
                .signals
                .received()
                .filter(|_| errors::is_cancelled(&error))
                .or(errors::is_blocked(&error).then_some(errors::BLOCKED_STATUS));
            console.finish(Some(errors::describe(&error)));
            Ok(status.map_or(ExitCode::FAILURE, ExitCode::from))
        }
    }
}

fn run(command: Command, invocation: &Invocation, console: &Console) -> Result<()> {
    match command {
        Command::Txt2img(args) => generate::txt2img(&args, invocation, console),
        Command::Img2img(args) => generate::img2img(&args, invocation, console),
        Command::Materials(args) => materials::run(&args, invocation, console),
        Command::Texture(args) => texture::run(&args, invocation, console),
        Command::Video(args) => video::run(&args, invocation, console),
        Command::Upscale(args) => upscale::run(&args, invocation, console),
        Command::Fit(args) => fit::run(&args, console),
        Command::Bake(args) => bake::run(&args, invocation, console),
        Command::Convert(args) => convert::run(&args, invocation, console),
        Command::Card(args) => card::run(&args, console),
        Command::Bench(args) => bench::run(&args, invocation, console),
        Command::Info(args) => info::run(&args, console),
        Command::Doctor(args) => doctor::run(&args, console),
        Command::Devices => info::print_devices(),
        Command::Completions { shell } => print_completions(shell),
        Command::SdCli(args) => generate::run(&args, invocation, console),
    }
}

fn print_completions(shell: Shell) -> Result<()> {
    // Through a buffer, since the generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "rushlight", &mut script);
    stdout().write_all(&script)?;
    Ok(())
}

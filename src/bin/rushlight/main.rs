//! The `rushlight` command. It uses nothing but the library's public API.

mod bake;
mod bench;
mod card;
mod circular_args;
mod cli;
mod companion_args;
mod console;
mod contact_sheet;
mod context;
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
mod job_args;
mod job_reader;
mod jobs;
mod list;
mod mask_args;
mod material_args;
mod materials;
mod model_args;
mod op_table;
mod original;
mod output;
mod overrides;
mod parsers;
mod placement_args;
mod progress_bar;
mod remake;
mod reporter;
mod repository;
mod request_args;
mod sd_cli;
mod seed_args;
mod ship;
mod shortcut_args;
mod signals;
mod streams;
mod texture;
mod texture_args;
mod upscale;
mod video;
mod video_args;

use std::process::ExitCode;

use anyhow::Result;

use crate::console::Console;
use crate::context::CommandContext;

#[allow(unsafe_code, reason = "setting an environment variable")]
fn main() -> Result<ExitCode> {
    // Without a desktop, Mesa's device selection layer prints errors of its own.
    if cfg!(target_os = "linux") && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: no other thread has been started.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
    let (cli, invocation) = sd_cli::parse(std::env::args_os().collect());
    let console = Console::start(cli.verbose)?;
    let mut context = CommandContext::new(cli.command.format(), &console);
    match cli.command.run(&invocation, &mut context) {
        Ok(()) => {
            console.finish(None);
            Ok(ExitCode::SUCCESS)
        }
        Err(error) => {
            context.reporter.failed_quietly(&error);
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

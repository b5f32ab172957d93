//! Reading a command line that was written for stable-diffusion.cpp's `sd-cli`.

use std::ffi::OsString;

use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, FromArgMatches, Subcommand};

use crate::{Cli, Command};

/// The hidden command that a line without one is given.
pub const COMMAND: &str = "sd-cli";

/// Parses the line, or prints why not and exits.
pub fn parse(mut words: Vec<OsString>) -> Cli {
    let first =
        words.iter().skip(1).map(|word| word.to_string_lossy()).find(|word| word != "-v" && word != "--verbose");
    if first.is_some_and(|word| word.starts_with('-') && !["-h", "--help", "-V", "--version"].contains(&&*word)) {
        words.insert(1, COMMAND.into());
    }
    let mode = clap::arg!(-M --mode <MODE>).value_parser(["img_gen", "txt2img", "img2img"]).hide(true);
    debug_assert!(Command::has_subcommand(COMMAND));
    let command = Cli::command().mut_subcommand(COMMAND, |line| line.arg(mode).override_usage("rushlight [OPTIONS]"));
    command.try_get_matches_from(words).and_then(|matches| Cli::from_arg_matches(&matches)).unwrap_or_else(
        |mut error| {
            if error.kind() == ErrorKind::UnknownArgument {
                let tip = "docs/stable-diffusion-cpp.md lists the flags of sd-cli that rushlight supports";
                error.insert(ContextKind::Suggested, clap::error::ContextValue::StyledStrs(vec![tip.into()]));
            }
            error.exit()
        },
    )
}

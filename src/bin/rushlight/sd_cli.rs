//! Parsing the command line, including one that was written for stable-diffusion.cpp's `sd-cli`.

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, FromArgMatches};

use crate::cli::{Cli, SD_CLI_COMMAND};

/// Parses the arguments, or prints the error and exits.
pub fn parse(mut args: Vec<OsString>) -> Cli {
    if lacks_subcommand(&args) {
        args.insert(1, SD_CLI_COMMAND.into());
    }
    match try_parse(args) {
        Ok(cli) => cli,
        Err(mut error) => {
            if error.kind() == ErrorKind::UnknownArgument {
                let tip = "docs/stable-diffusion-cpp.md lists the flags of sd-cli that rushlight \
                           supports";
                let tips = ContextValue::StyledStrs(vec![tip.into()]);
                error.insert(ContextKind::Suggested, tips);
            }
            error.exit()
        }
    }
}

/// Whether the arguments start with a flag that only a subcommand has.
fn lacks_subcommand(args: &[OsString]) -> bool {
    for arg in args.iter().skip(1) {
        match &*arg.to_string_lossy() {
            "-v" | "--verbose" => {}
            "-h" | "--help" | "-V" | "--version" => return false,
            other => return other.starts_with('-'),
        }
    }
    false
}

fn try_parse(args: Vec<OsString>) -> Result<Cli, clap::Error> {
    // The mode is only checked, since `-i` already tells txt2img from img2img.
    let mode = clap::arg!(-M --mode <MODE>)
        .value_parser(["img_gen", "txt2img", "img2img"])
        .hide(true);
    let command = Cli::command().mut_subcommand(SD_CLI_COMMAND, |subcommand| {
        subcommand.arg(mode).override_usage("rushlight [OPTIONS]")
    });
    Cli::from_arg_matches(&command.try_get_matches_from(args)?)
}

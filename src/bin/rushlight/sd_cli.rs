//! Parsing the command line, including one that was written for stable-diffusion.cpp's `sd-cli`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, FromArgMatches};

use crate::cli::{Cli, SD_CLI_COMMAND};
use crate::invocation::Invocation;
use crate::output::printable;
use crate::{errors, remake};

/// Parses the arguments, or prints the error and exits.
pub fn parse(mut args: Vec<OsString>) -> (Cli, Invocation) {
    if lacks_subcommand(&args) {
        let subcommand = take_mode(&mut args).unwrap_or(SD_CLI_COMMAND);
        args.insert(1, subcommand.into());
    }
    match try_parse(args) {
        Ok(parsed) => parsed,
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

/// Removes a mode that has a subcommand of its own, and returns that.
fn take_mode(args: &mut Vec<OsString>) -> Option<&'static str> {
    for (mode, subcommand) in [("vid_gen", "video"), ("upscale", "upscale")] {
        let is_mode =
            |pair: &[OsString]| (pair[0] == "-M" || pair[0] == "--mode") && pair[1] == mode;
        if let Some(index) = args.windows(2).position(is_mode) {
            args.drain(index..index + 2);
            return Some(subcommand);
        }
    }
    None
}

fn try_parse(mut args: Vec<OsString>) -> Result<(Cli, Invocation), clap::Error> {
    // The mode is only checked, since `-i` already tells txt2img from img2img.
    let mode = clap::arg!(-M --mode <MODE>)
        .value_parser(["img_gen", "txt2img", "img2img"])
        .hide(true);
    let mut command = Cli::command().mut_subcommand(SD_CLI_COMMAND, |subcommand| {
        subcommand.arg(mode).override_usage("rushlight [OPTIONS]")
    });
    let mut matches = command.try_get_matches_from_mut(&args)?;
    if let Some((name, typed)) = matches.subcommand()
        && let Ok(Some(from)) = typed.try_get_one::<PathBuf>("from")
        && let Some(subcommand) = command.find_subcommand(name)
    {
        let stored = remake::stored_args(from, subcommand, typed).unwrap_or_else(|error| {
            eprintln!("{}", printable(&errors::describe(&error)));
            std::process::exit(1)
        });
        let start = args.iter().skip(1).take_while(|arg| *arg != name).count() + 2;
        args.splice(start..start, stored);
        matches = command.try_get_matches_from_mut(args)?;
    }
    let (name, sub_matches) = matches.subcommand().unwrap_or(("", &matches));
    let invocation = Invocation::new(
        command.find_subcommand(name).unwrap_or(&command),
        sub_matches,
    );
    Ok((Cli::from_arg_matches(&matches)?, invocation))
}

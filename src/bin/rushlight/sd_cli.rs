//! Parsing the command line, including one that was written for stable-diffusion.cpp's `sd-cli`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Command, CommandFactory, FromArgMatches};

use crate::cli::{Cli, GENERATING_COMMANDS, SD_CLI_COMMAND};
use crate::invocation::Invocation;
use crate::output::printable;
use crate::reporter::Answer;
use crate::{errors, remake};

/// Parses the arguments, or prints the error and exits.
pub fn parse(mut args: Vec<OsString>) -> (Cli, Invocation) {
    if lacks_subcommand(&args) {
        let subcommand = take_mode(&mut args).unwrap_or(SD_CLI_COMMAND);
        args.insert(1, subcommand.into());
    }
    let is_generating = |arg: &OsString| {
        arg == SD_CLI_COMMAND || GENERATING_COMMANDS.iter().any(|name| arg == name)
    };
    let wants_json = args.iter().any(is_generating) && args.iter().any(|arg| arg == "--json");
    try_parse(&mut program(), args).unwrap_or_else(|error| {
        let is_help = error
            .downcast_ref()
            .is_some_and(|error: &clap::Error| !error.use_stderr());
        if wants_json && !is_help {
            // The error also goes to standard error.
            let _ = Answer::failure(&error).print();
        }
        exit_with(error)
    })
}

fn exit_with(error: anyhow::Error) -> ! {
    let mut error = error.downcast::<clap::Error>().unwrap_or_else(|error| {
        eprintln!("{}", printable(&errors::describe(&error)));
        std::process::exit(1)
    });
    if error.kind() == ErrorKind::UnknownArgument {
        let tip = "docs/stable-diffusion-cpp.md lists the flags of sd-cli that rushlight supports";
        let tips = ContextValue::StyledStrs(vec![tip.into()]);
        error.insert(ContextKind::Suggested, tips);
    }
    error.exit()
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

/// The parser of all the subcommands.
pub fn program() -> Command {
    // The mode is only checked, since `-i` already tells txt2img from img2img.
    let mode = clap::arg!(-M --mode <MODE>)
        .value_parser(["img_gen", "txt2img", "img2img"])
        .hide(true);
    Cli::command().mut_subcommand(SD_CLI_COMMAND, |subcommand| {
        subcommand.arg(mode).override_usage("rushlight [OPTIONS]")
    })
}

/// `command` is the [`program`].
pub fn try_parse(command: &mut Command, mut args: Vec<OsString>) -> Result<(Cli, Invocation)> {
    let mut matches = command.try_get_matches_from_mut(&args)?;
    // `run` hands its `--from` on to each job.
    if let Some((name, typed)) = matches.subcommand()
        && name != "run"
        && let Ok(Some(from)) = typed.try_get_one::<PathBuf>("from")
        && let Some(subcommand) = command.find_subcommand(name)
    {
        let stored = remake::stored_args(from, subcommand, typed)?;
        let start = args.iter().skip(1).take_while(|arg| *arg != name).count() + 2;
        args.splice(start..start, stored);
        matches = command.try_get_matches_from_mut(args)?;
    }
    let (name, sub_matches) = matches.subcommand().unwrap_or(("", &matches));
    let invocation = Invocation::new(
        command.find_subcommand(name).unwrap_or(command),
        sub_matches,
    );
    Ok((Cli::from_arg_matches(&matches)?, invocation))
}

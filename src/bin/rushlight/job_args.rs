//! A job of `run`, and its translation to a command line.

use std::ffi::{OsStr, OsString};

use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, ArgAction, Command, value_parser};
use serde_json::{Map, Value};

use crate::cli::{GENERATING_COMMANDS, SD_CLI_COMMAND};
use crate::console::Console;
use crate::invocation::TypedFlag;
use crate::overrides::overrides;

/// The options that are for a whole process.
const NOT_FOR_A_JOB: &[&str] = &["list", "shard", "json", "mode", "verbose", "help"];

pub struct JobArgs {
    /// The caller's own name for the job.
    pub id: Option<Value>,
    options: Map<String, Value>,
}

/// What `run`'s own command line gives every job.
pub struct Defaults<'a> {
    pub command: Option<&'a str>,
    pub flags: Vec<&'a TypedFlag>,
}

impl JobArgs {
    pub fn parse(line: &[u8]) -> Result<Self> {
        let mut options: Map<String, Value> =
            serde_json::from_slice(line).context("a job is one JSON object on one line")?;
        Ok(Self {
            id: options.remove("id"),
            options,
        })
    }

    pub fn names_output(&self) -> bool {
        self.options.get("output").is_some_and(Value::is_string)
    }

    /// With the program's name, and the defaults that the job leaves as they are.
    pub fn command_line(
        &self,
        program: &Command,
        defaults: &Defaults,
        console: &Console,
    ) -> Result<Vec<OsString>> {
        let name = self.command_name(defaults)?;
        let command = program.find_subcommand(name.unwrap_or(SD_CLI_COMMAND));
        let command = command.context("there is no such command")?;
        let name = name.unwrap_or("txt2img");

        let mut args = vec![program.get_name().into(), command.get_name().into()];
        let mut given = Vec::new();
        let mut left_out = Vec::new();
        for (key, value) in self.options.iter().filter(|(key, _)| *key != "command") {
            let Some(arg) = find_option(command, key) else {
                bail!("{key:?} is not an option of a {name} job");
            };
            let is_repeated = given.contains(&arg) || left_out.contains(&arg);
            ensure!(!is_repeated, "{key:?} is given twice, under two names");
            let flags = flags_for(arg, value).with_context(|| format!("{key:?}"))?;
            match flags.is_empty() {
                true => left_out.push(arg),
                false => given.push(arg),
            }
            args.extend(flags);
        }
        for flag in &defaults.flags {
            let Some(arg) = find_option(command, &flag.long) else {
                console.warn(&format!("--{} has no effect on a {name} job", flag.long));
                continue;
            };
            let is_overridden = given.iter().any(|given| overrides(command, given, arg));
            if is_overridden || left_out.contains(&arg) {
                continue;
            }
            match arg.get_action().takes_values() {
                true => args.extend(flag.values.iter().map(|value| with_value(arg, value))),
                false => args.push(switch(arg)),
            }
        }
        Ok(args)
    }

    /// `None` for a picture, with or without one to start from.
    fn command_name<'a>(&'a self, defaults: &Defaults<'a>) -> Result<Option<&'a str>> {
        match self.options.get("command") {
            None | Some(Value::Null) => Ok(defaults.command),
            Some(Value::String(name)) if GENERATING_COMMANDS.contains(&name.as_str()) => {
                Ok(Some(name))
            }
            Some(other) => bail!(
                "the command {other} is not one of {}",
                GENERATING_COMMANDS.join(", ")
            ),
        }
    }
}

/// By its long name or an alias, in which `_` and `-` are the same.
fn find_option<'a>(command: &'a Command, key: &str) -> Option<&'a Arg> {
    let key = key.replace('_', "-");
    let has_name = |arg: &&Arg| {
        let aliases = arg.get_all_aliases().unwrap_or_default();
        let mut names = arg.get_long().into_iter().chain(aliases);
        names.any(|name| name.replace('_', "-") == key)
    };
    let arg = command.get_arguments().find(has_name);
    arg.filter(|arg| !NOT_FOR_A_JOB.contains(&arg.get_id().as_str()))
}

/// None if the value leaves the option out.
fn flags_for(arg: &Arg, value: &Value) -> Result<Vec<OsString>> {
    let is_switch = !arg.get_action().takes_values();
    let is_bool = arg.get_value_parser().type_id() == value_parser!(bool).type_id();
    let is_repeatable = matches!(arg.get_action(), ArgAction::Append);
    let values = match value {
        Value::Bool(true) if is_switch => return Ok(vec![switch(arg)]),
        Value::Bool(is_on) if is_bool && !is_switch => vec![is_on.to_string()],
        Value::Null | Value::Bool(false) => Vec::new(),
        _ if is_switch => bail!("give true or false"),
        Value::Array(items) if is_repeatable => items.iter().map(text_of).collect::<Result<_>>()?,
        // Such as the sigmas, or margins.
        Value::Array(items) if items.iter().all(Value::is_number) => {
            vec![Vec::from_iter(items.iter().map(Value::to_string)).join(",")]
        }
        _ => vec![text_of(value)?],
    };
    Ok(Vec::from_iter(
        values.iter().map(|value| with_value(arg, value)),
    ))
}

fn text_of(value: &Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) => Ok(number.to_string()),
        _ => bail!("give a string or a number"),
    }
}

fn switch(arg: &Arg) -> OsString {
    format!("--{}", arg.get_long().unwrap_or_default()).into()
}

/// As one argument, so that no value is taken for a flag.
fn with_value(arg: &Arg, value: impl AsRef<OsStr>) -> OsString {
    let mut flag = switch(arg);
    flag.push("=");
    flag.push(value);
    flag
}

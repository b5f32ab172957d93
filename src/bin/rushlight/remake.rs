//! `--from`: the settings that a result has stored, as arguments that the typed ones override.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::error::ContextKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, value_parser};
use rushlight::{Request, Sampler, Scheduler};
use tracing::warn;

use crate::original::Original;
use crate::overrides::overrides;

/// A stored file is not trusted to say where to write, what else to read, or how to use the machine.
const NEVER_STORED: &[&str] = &[
    "output",
    "from",
    "without",
    "list",
    "shard",
    "batch_count",
    "filter",
    "json",
];

/// `--without` an option on the left also leaves out those on the right, which mean nothing alone.
const DEPENDENTS: &[(&str, &[&str])] = &[
    ("init-img", &["strength", "vae-seed", "mask", "outpaint"]),
    ("mask", &["invert-mask", "mask-blur", "only-masked"]),
    ("outpaint", &["mask-blur", "only-masked"]),
    ("only-masked", &["mask-padding"]),
    ("variation-seed", &["variation-strength"]),
    ("lora", &["lora-strength"]),
    ("upscale-model", &["upscale-repeats", "upscale-tile-size"]),
    (
        "control-image",
        &["control-net", "control-strength", "control-type"],
    ),
    (
        "ip-adapter-image",
        &["ip-adapter", "clip_vision", "ip-adapter-strength"],
    ),
    (
        "hires",
        &[
            "hires-scale",
            "hires-width",
            "hires-height",
            "hires-steps",
            "hires-denoising-strength",
            "hires-upscaler",
        ],
    ),
];

#[derive(Args, Clone, Default, PartialEq)]
pub struct RemakeArgs {
    /// Take the settings from a PNG of ours or of AUTOMATIC1111's, or for `texture` from a
    /// material's folder or glb. Other flags override them
    #[arg(long, value_name = "RESULT", help_heading = None)]
    pub from: Option<PathBuf>,
    /// Leave out one of those settings, by its long name, such as `hires` or `mask`
    #[arg(long, value_name = "OPTION", requires = "from", help_heading = None)]
    without: Vec<String>,
}

impl RemakeArgs {
    /// Has the job compare what it is made with to what the original was.
    pub fn apply(&self, request: Request) -> Request {
        let from = self.from.as_deref();
        let Some(Ok(parameters)) = from.map(Original::picture_parameters) else {
            return request;
        };
        let unsupported = parameters.unsupported_fields().join(", ");
        if !unsupported.is_empty() {
            warn!("the picture may not be the same, since these are not supported: {unsupported}");
        }
        request.remake_of(parameters)
    }
}

/// What was typed beside `--from`.
struct Typed<'a> {
    command: &'a Command,
    matches: &'a ArgMatches,
    args: Vec<&'a Arg>,
    /// The long names of the options to leave out.
    without: Vec<&'a str>,
}

impl<'a> Typed<'a> {
    fn new(command: &'a Command, matches: &'a ArgMatches) -> Self {
        let is_typed = |arg: &&Arg| {
            let id = arg.get_id().as_str();
            matches.try_contains_id(id).is_ok()
                && matches.value_source(id) == Some(ValueSource::CommandLine)
        };
        let without = matches.get_many::<String>("without").into_iter().flatten();
        Self {
            command,
            matches,
            args: command.get_arguments().filter(is_typed).collect(),
            without: without.map(|name| name.trim_start_matches('-')).collect(),
        }
    }

    fn has(&self, option: &str) -> bool {
        self.args.iter().any(|arg| arg.get_long() == Some(option))
    }

    fn leaves_out(&self, option: &str) -> bool {
        let is_dependent = |(main, dependents): &(&str, &[&str])| {
            dependents.contains(&option) && self.leaves_out(main)
        };
        self.without.contains(&option) || DEPENDENTS.iter().any(is_dependent)
    }

    fn model(&self) -> Option<&'a PathBuf> {
        let path = |id| self.matches.get_one::<PathBuf>(id);
        path("model").or(path("diffusion_model"))
    }

    fn overrides(&self, stored: &Arg, original: &Original) -> bool {
        let id = stored.get_id().as_str();
        let sampler = self
            .matches
            .get_one::<(Sampler, Option<Scheduler>)>("sampling_method");
        let is_implied = match id {
            "scheduler" => sampler.is_some_and(|(_, scheduler)| scheduler.is_some()),
            "prediction" | "baked" => self.model().is_some_and(|path| !original.has_model(path)),
            _ => false,
        };
        is_implied
            || self
                .args
                .iter()
                .any(|typed| overrides(self.command, typed, stored))
    }

    /// Fails unless each `--without` has an effect, and each file that is not recorded is seen to.
    fn check(&self, original: &Original) -> Result<()> {
        let name = original.path.display();
        for &option in &self.without {
            let mut stored = original.settings.iter().map(|(stored, _)| stored.as_str());
            ensure!(
                stored.any(|stored| stored == option) || original.missing.contains(&option),
                "--without {option}: {name} has no such setting"
            );
        }
        for option in &original.missing {
            ensure!(
                self.has(option) || self.leaves_out(option),
                "{name} does not say which file its --{option} was: name it, or add --without {option}"
            );
        }
        Ok(())
    }
}

/// The stored settings that `typed` leaves as they are.
pub fn stored_args(from: &Path, command: &Command, typed: &ArgMatches) -> Result<Vec<OsString>> {
    let typed = Typed::new(command, typed);
    let mut original = Original::read(from, command.get_name() == "texture")?;
    ensure!(
        !(original.is_material() && typed.has("list")),
        "--from a material makes that one again, so it takes no --list"
    );
    if typed.model().is_none() {
        original.find_model()?;
    }
    typed.check(&original)?;
    let mut args = Vec::new();
    for (name, value) in &original.settings {
        if typed.leaves_out(name) {
            continue;
        }
        let mut known = command.get_arguments();
        let arg = known.find(|arg| arg.get_long() == Some(name) && may_be_stored(arg));
        let arg = arg.with_context(|| {
            format!(
                "{} has a setting {name:?} that cannot be used",
                from.display()
            )
        })?;
        if typed.overrides(arg, &original) {
            continue;
        }
        let mut text = OsString::from(format!("--{name}"));
        if let Some(value) = value {
            text.push("=");
            if arg.get_value_parser().type_id() == value_parser!(PathBuf).type_id() {
                text.push(original.locate(value)?);
            } else {
                text.push(value);
            }
        }
        args.push(text);
    }
    check_values(from, command, &args)?;
    Ok(args)
}

/// So that the error for a stored value says where that is from.
fn check_values(from: &Path, command: &Command, args: &[OsString]) -> Result<()> {
    if let Err(error) = command
        .clone()
        .no_binary_name(true)
        .try_get_matches_from(args)
        && let Some(option) = error.get(ContextKind::InvalidArg)
        && let Some(value) = error.get(ContextKind::InvalidValue)
    {
        bail!(
            "{} has \"{value}\" for {option}, which is not supported: give another",
            from.display()
        );
    }
    Ok(())
}

/// Of the placement, only what changes the pixels.
fn may_be_stored(arg: &Arg) -> bool {
    let id = arg.get_id().as_str();
    let is_placement = arg.get_help_heading() == Some("Placement") && id != "sequential_cfg";
    !NEVER_STORED.contains(&id) && !is_placement
}

//! `--from`: the settings that a result has stored, as arguments that the typed ones override.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, value_parser};
use rushlight::MaterialInfo;

/// A stored file is not trusted to say where to write, what else to read, or how to use the machine.
const NEVER_STORED: &[&str] = &["output", "from", "list", "shard", "batch_count", "filter"];

/// A typed flag on the left also takes the place of the stored ones on the right.
const REPLACES: &[(&[&str], &[&str])] = &[
    (CIRCULAR, CIRCULAR),
    (&["size"], HIRES_SIZE),
    (HIRES_SIZE, &["size"]),
    (&["sigmas"], &["steps", "scheduler"]),
    (&["steps", "scheduler"], &["sigmas"]),
    (&["lora"], &["lora_strength"]),
];
const CIRCULAR: &[&str] = &["circular", "circularx", "circulary", "no_circular"];
const HIRES_SIZE: &[&str] = &["hires_scale", "hires_width", "hires_height"];

/// The one material that `path` names.
pub fn material_at(path: &Path) -> Result<MaterialInfo> {
    let mut materials = MaterialInfo::find(path)?;
    let name = path.display();
    if materials.len() > 1 {
        let glbs = materials.iter().map(|info| info.path.display().to_string());
        let glbs = Vec::from_iter(glbs).join(", ");
        bail!("{name} holds several materials, so name one of: {glbs}");
    }
    let material = materials.pop();
    let material = material.with_context(|| format!("{name} is not a material of rushlight's"))?;
    ensure!(
        !material.settings.is_empty(),
        "{name} was made before materials kept their settings"
    );
    Ok(material)
}

/// The stored settings that `typed` leaves as they are.
pub fn stored_args(from: &Path, command: &Command, typed: &ArgMatches) -> Result<Vec<OsString>> {
    let material = material_at(from)?;
    let is_typed = |arg: &&Arg| {
        let id = arg.get_id().as_str();
        typed.try_contains_id(id).is_ok()
            && typed.value_source(id) == Some(ValueSource::CommandLine)
    };
    let typed = Vec::from_iter(command.get_arguments().filter(is_typed));
    let mut args = Vec::new();
    for (name, value) in &material.settings {
        let mut known = command.get_arguments();
        let arg = known.find(|arg| arg.get_long() == Some(name) && may_be_stored(arg));
        let unknown = || {
            format!(
                "{} has a setting {name:?} that cannot be used",
                from.display()
            )
        };
        let arg = arg.with_context(unknown)?;
        if typed.iter().any(|typed| overrides(command, typed, arg)) {
            continue;
        }
        let mut text = OsString::from(format!("--{name}"));
        if let Some(value) = value {
            text.push("=");
            if arg.get_value_parser().type_id() == value_parser!(PathBuf).type_id() {
                text.push(locate(value, &material.path)?);
            } else {
                text.push(value);
            }
        }
        args.push(text);
    }
    Ok(args)
}

fn may_be_stored(arg: &Arg) -> bool {
    !NEVER_STORED.contains(&arg.get_id().as_str()) && arg.get_help_heading() != Some("Placement")
}

fn overrides(command: &Command, typed: &Arg, stored: &Arg) -> bool {
    let conflicts = |a, b| command.get_arg_conflicts_with(a).contains(&b);
    let replaces = |(left, right): &(&[&str], &[&str])| {
        left.contains(&typed.get_id().as_str()) && right.contains(&stored.get_id().as_str())
    };
    typed == stored
        || conflicts(typed, stored)
        || conflicts(stored, typed)
        || REPLACES.iter().any(replaces)
}

/// A relative path is looked for beside the `result` that stored it, then here, and then above the
/// result. Otherwise it may be a hub name.
fn locate(stored: &str, result: &Path) -> Result<PathBuf> {
    let path = Path::new(stored);
    if let (Ok(rest), Some(home)) = (path.strip_prefix("~"), std::env::home_dir()) {
        return Ok(home.join(rest));
    }
    let absolute = std::path::absolute(result)?;
    let above = absolute.ancestors().skip(2).map(|folder| folder.join(path));
    let nearest = [result.with_file_name("").join(path), path.into()];
    let mut candidates = nearest.into_iter().chain(above);
    Ok(candidates.find(|path| path.exists()).unwrap_or(path.into()))
}

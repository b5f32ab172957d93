//! Which flags take the place of which defaults.

use clap::{Arg, Command};

/// A flag on the left also takes the place of the defaults on the right.
const REPLACES: &[(&[&str], &[&str])] = &[
    (CIRCULAR, CIRCULAR),
    (&["size"], HIRES_SIZE),
    (HIRES_SIZE, &["size"]),
    (HIRES_SIZE, HIRES_SIZE),
    (&["sigmas"], &["steps", "scheduler"]),
    (&["steps", "scheduler"], &["sigmas"]),
    (&["lora"], &["lora_strength"]),
    (&["seed"], &["vae_seed"]),
];
const CIRCULAR: &[&str] = &["circular", "circularx", "circulary", "no_circular"];
const HIRES_SIZE: &[&str] = &["hires_scale", "hires_width", "hires_height"];

pub fn overrides(command: &Command, given: &Arg, default: &Arg) -> bool {
    let conflicts = |a, b| command.get_arg_conflicts_with(a).contains(&b);
    let replaces = |(left, right): &(&[&str], &[&str])| {
        left.contains(&given.get_id().as_str()) && right.contains(&default.get_id().as_str())
    };
    given == default
        || conflicts(given, default)
        || conflicts(default, given)
        || REPLACES.iter().any(replaces)
}

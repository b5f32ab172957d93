//! The rarely used settings of particular samplers and schedulers, as `key=value` pairs.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::error::{Error, Result};

struct Key {
    name: &'static str,
    /// The samplers or schedulers that read it.
    readers: &'static [&'static str],
    range: RangeInclusive<f64>,
}

const fn key(
    name: &'static str,
    readers: &'static [&'static str],
    range: RangeInclusive<f64>,
) -> Key {
    Key {
        name,
        readers,
        range,
    }
}

const KEYS: &[Key] = &[
    key("noise_scale_start", &["lcm"], 0.0..=100.0),
    key("noise_scale_end", &["lcm"], 0.0..=100.0),
    key("noise_clip_std", &["lcm"], 0.0..=100.0),
    key("gamma", &["euler_ge"], -100.0..=100.0),
    key("lms_max_order", &["lms"], 1.0..=16.0),
    key("lms_shift", &["lms"], 0.0..=16.0),
    key("alpha", &["beta"], 0.01..=100.0),
    key("beta", &["beta"], 0.01..=100.0),
    key("base_shift", &["flux", "ltx2"], -20.0..=20.0),
    key("max_shift", &["flux", "ltx2"], -20.0..=20.0),
    key("stretch", &["ltx2"], 0.0..=1.0),
    key("terminal", &["ltx2"], 0.001..=0.999),
    key("mu", &["logit_normal"], -20.0..=20.0),
    key("std", &["logit_normal"], 0.01..=100.0),
    key("logsnr_min", &["logit_normal"], -100.0..=100.0),
    key("logsnr_max", &["logit_normal"], -100.0..=100.0),
    key("resolution_aware", &["logit_normal"], 0.0..=1.0),
];

#[derive(Clone, Debug, Default)]
pub(crate) struct ExtraSampleArgs(BTreeMap<&'static str, f64>);

impl ExtraSampleArgs {
    /// Parses `key=value,key=value`. A value is a number, `true` or `false`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut args = BTreeMap::new();
        for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
            let Some((name, value)) = pair.split_once('=') else {
                return Err(invalid(format!("{pair:?} is not key=value")));
            };
            let key = find_key(name)?;
            args.insert(key.name, parse_value(key, value)?);
        }
        Ok(Self(args))
    }

    pub(super) fn get(&self, name: &str, default: f64) -> f64 {
        debug_assert!(find_key(name).is_ok());
        self.0.get(name).copied().unwrap_or(default)
    }

    /// The given keys that none of `readers`, the names of a sampler and a scheduler, reads.
    pub fn unused_keys(&self, readers: &[&str]) -> Vec<&'static str> {
        KEYS.iter()
            .filter(|key| self.0.contains_key(key.name))
            .filter(|key| !key.readers.iter().any(|reader| readers.contains(reader)))
            .map(|key| key.name)
            .collect()
    }
}

fn find_key(name: &str) -> Result<&'static Key> {
    if let Some(key) = KEYS.iter().find(|key| key.name == name.trim()) {
        return Ok(key);
    }
    let names: Vec<_> = KEYS.iter().map(|key| key.name).collect();
    let names = names.join(", ");
    Err(invalid(format!("the key {name:?} is not one of {names}")))
}

fn parse_value(key: &Key, text: &str) -> Result<f64> {
    let value = match text.trim() {
        "true" => Some(1.0),
        "false" => Some(0.0),
        number => number.parse().ok(),
    };
    match value {
        Some(value) if key.range.contains(&value) => Ok(value),
        _ => Err(invalid(format!(
            "{} must be from {} to {}, not {text:?}",
            key.name,
            key.range.start(),
            key.range.end()
        ))),
    }
}

fn invalid(problem: String) -> Error {
    Error::setting("extra_sample_args", problem)
}

//! The rarely used settings of particular samplers and schedulers, as `key=value` pairs.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::error::{Error, Result};

/// Each key, the samplers or schedulers that read it, and the values that it may have.
const KEYS: &[(&str, &[&str], RangeInclusive<f64>)] = &[
    ("noise_scale_start", &["lcm"], 0.0..=100.0),
    ("noise_scale_end", &["lcm"], 0.0..=100.0),
    ("noise_clip_std", &["lcm"], 0.0..=100.0),
    ("gamma", &["euler_ge"], -100.0..=100.0),
    ("lms_max_order", &["lms"], 1.0..=16.0),
    ("lms_shift", &["lms"], 0.0..=16.0),
    ("alpha", &["beta"], 0.01..=100.0),
    ("beta", &["beta"], 0.01..=100.0),
    ("base_shift", &["flux", "ltx2"], -20.0..=20.0),
    ("max_shift", &["flux", "ltx2"], -20.0..=20.0),
    ("stretch", &["ltx2"], 0.0..=1.0),
    ("terminal", &["ltx2"], 0.001..=0.999),
    ("mu", &["logit_normal"], -20.0..=20.0),
    ("std", &["logit_normal"], 0.01..=100.0),
    ("logsnr_min", &["logit_normal"], -100.0..=100.0),
    ("logsnr_max", &["logit_normal"], -100.0..=100.0),
    ("resolution_aware", &["logit_normal"], 0.0..=1.0),
];

#[derive(Clone, Debug, Default)]
pub(crate) struct Extra(BTreeMap<&'static str, f64>);

impl Extra {
    /// Reads `key=value,key=value`. A value is a number, `true` or `false`.
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |problem: String| Error::setting("extra_sample_args", problem);
        let pair = |pair: &str| {
            let (name, value) = pair.split_once('=').ok_or_else(|| invalid(format!("{pair:?} is not key=value")))?;
            let known = || KEYS.iter().map(|key| key.0).collect::<Vec<_>>().join(", ");
            let key = KEYS.iter().find(|key| key.0 == name.trim());
            let (key, _, range) = key.ok_or_else(|| invalid(format!("the key {name:?} is not one of {}", known())))?;
            let number = value.trim().parse().ok().or_else(|| Some(f64::from(value.trim().parse::<bool>().ok()?)));
            let problem = || format!("{key} must be from {} to {}, not {value:?}", range.start(), range.end());
            Ok((*key, number.filter(|number| range.contains(number)).ok_or_else(|| invalid(problem()))?))
        };
        text.split(',').filter(|pair| !pair.trim().is_empty()).map(pair).collect::<Result<_>>().map(Self)
    }

    pub(super) fn get(&self, key: &str, default: f64) -> f64 {
        debug_assert!(KEYS.iter().any(|known| known.0 == key));
        self.0.get(key).copied().unwrap_or(default)
    }

    /// The keys given that none of `readers`, a sampler's and a scheduler's names, takes.
    pub fn unread(&self, readers: &[&str]) -> Vec<&'static str> {
        let unread = KEYS.iter().filter(|key| !key.1.iter().any(|reader| readers.contains(reader)));
        unread.map(|key| key.0).filter(|key| self.0.contains_key(key)).collect()
    }
}

//! The names of samplers and schedulers, as other programs and model pages spell them.

use std::fmt::Display;
use std::str::FromStr;

use strum::{IntoEnumIterator, ParseError};

use super::sampler::Sampler;
use super::schedule::Scheduler;

/// In the form that [`normalize`] gives.
const SAMPLER_ALIASES: &[(&str, Sampler)] = &[
    ("ddim", Sampler::DdimTrailing),
    ("dpmpp2msdegpu", Sampler::Dpmpp2mSde),
    ("gradientestimation", Sampler::EulerGe),
];
const SCHEDULER_ALIASES: &[(&str, Scheduler)] = &[
    ("alignyoursteps", Scheduler::Ays),
    ("normal", Scheduler::Discrete),
    ("uniform", Scheduler::Discrete),
    ("trailing", Scheduler::Simple),
];

/// Without case, punctuation, or the prefix of k-diffusion's samplers.
fn normalize(name: &str) -> String {
    let name = name.to_lowercase();
    let name = name.strip_prefix("k_").unwrap_or(&name);
    let mut name = name.replace("++", "pp").replace("ancestral", "a");
    name.retain(char::is_alphanumeric);
    name
}

fn parse<T: IntoEnumIterator + Display + Copy>(
    name: &str,
    aliases: &[(&str, T)],
) -> Result<T, ParseError> {
    let name = normalize(name);
    let alias = aliases.iter().find(|(alias, _)| *alias == name);
    T::iter()
        .find(|variant| normalize(&variant.to_string()) == name)
        .or(alias.map(|&(_, variant)| variant))
        .ok_or(ParseError::VariantNotFound)
}

impl FromStr for Sampler {
    type Err = ParseError;

    fn from_str(name: &str) -> Result<Self, ParseError> {
        parse(name, SAMPLER_ALIASES)
    }
}

impl FromStr for Scheduler {
    type Err = ParseError;

    fn from_str(name: &str) -> Result<Self, ParseError> {
        parse(name, SCHEDULER_ALIASES)
    }
}

impl Sampler {
    /// Parses a name that may end in a scheduler's, as on a model's page.
    ///
    /// ```
    /// use rushlight::{Sampler, Scheduler};
    ///
    /// let parsed = Sampler::parse_with_scheduler("DPM++ 2M Karras");
    /// assert_eq!(parsed, Some((Sampler::Dpmpp2m, Some(Scheduler::Karras))));
    /// assert_eq!(Sampler::parse_with_scheduler("euler_ancestral"), Some((Sampler::EulerA, None)));
    /// ```
    pub fn parse_with_scheduler(name: &str) -> Option<(Self, Option<Scheduler>)> {
        if let Ok(sampler) = name.parse() {
            return Some((sampler, None));
        }
        name.match_indices([' ', '_']).find_map(|(position, _)| {
            let (sampler, scheduler) = name.split_at(position);
            Some((sampler.parse().ok()?, Some(scheduler.parse().ok()?)))
        })
    }
}

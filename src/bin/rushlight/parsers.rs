//! Value parsers that several commands share.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::str::FromStr;

use clap::builder::{PathBufValueParser, PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, Command};
use rushlight::{Sampler, Scheduler};
use strum::VariantNames;

use crate::streams::is_stream;

/// For an output that cannot be a stream. `kind` is "folder" or "file".
pub fn named_output(kind: &'static str) -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(move |path| match is_stream(&path) {
        true => Err(format!(
            "this command writes a {kind}, and not to standard output"
        )),
        false => Ok(path),
    })
}

/// A parser for one of the library's enums, whose help and errors list the variants.
pub fn enum_parser<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse())
}

pub fn sampler_parser() -> impl TypedValueParser<Value = (Sampler, Option<Scheduler>)> {
    AnySpelling {
        names: Sampler::VARIANTS,
        parse: Sampler::parse_with_scheduler,
    }
}

/// It gives `None` for "Automatic".
pub fn scheduler_parser() -> impl TypedValueParser<Value = Option<Scheduler>> {
    AnySpelling {
        names: Scheduler::VARIANTS,
        parse: |name| match name.parse() {
            Ok(scheduler) => Some(Some(scheduler)),
            Err(_) => name.eq_ignore_ascii_case("automatic").then_some(None),
        },
    }
}

/// Takes whatever `parse` does, and lists only `names` in its help and errors.
#[derive(Clone)]
struct AnySpelling<T> {
    names: &'static [&'static str],
    parse: fn(&str) -> Option<T>,
}

impl<T: Clone + Send + Sync + 'static> TypedValueParser for AnySpelling<T> {
    type Value = T;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        value: &OsStr,
    ) -> Result<T, clap::Error> {
        value.to_str().and_then(self.parse).ok_or_else(|| {
            let strict = PossibleValuesParser::new(self.names).parse_ref(command, arg, value);
            strict
                .err()
                .unwrap_or_else(|| clap::Error::new(ErrorKind::InvalidValue))
        })
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(self.names.iter().map(PossibleValue::new)))
    }
}

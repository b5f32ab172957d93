//! Value parsers that several commands share.

use std::str::FromStr;

use clap::builder::{PossibleValuesParser, TypedValueParser};

/// A parser for one of the library's enums, whose help and errors list the variants.
pub fn enum_parser<T>() -> impl TypedValueParser<Value = T>
where
    T: strum::VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse())
}

//! Checking a setting against its range.

use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::error::{Error, Result};

pub(crate) const MAX_STEPS: u32 = 1000;

pub(crate) fn in_range<T: PartialOrd + Display>(
    name: &'static str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<T> {
    if range.contains(&value) {
        return Ok(value);
    }
    let problem = format!(
        "it must be from {} to {}, not {value}",
        range.start(),
        range.end()
    );
    Err(Error::setting(name, problem))
}

/// [`in_range`] for a setting that may be left out.
pub(super) fn check_range<T: PartialOrd + Display>(
    name: &'static str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<()> {
    if let Some(value) = value {
        in_range(name, value, range)?;
    }
    Ok(())
}

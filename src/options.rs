//! Settings under the long names of the command line's options, as a result stores them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// Values are text, as they would be typed, so that no number is rounded.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(untagged)]
enum Value {
    Switch(bool),
    One(String),
    Many(Vec<String>),
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Options(BTreeMap<String, Value>);

impl Options {
    pub fn set(&mut self, name: &str, value: impl Display) {
        self.0.insert(name.into(), Value::One(value.to_string()));
    }

    pub fn set_some(&mut self, name: &str, value: Option<impl Display>) {
        if let Some(value) = value {
            self.set(name, value);
        }
    }

    /// Leaves an empty text out.
    pub fn set_text(&mut self, name: &str, text: &str) {
        self.set_some(name, Some(text).filter(|text| !text.is_empty()));
    }

    pub fn switch(&mut self, name: &str, is_on: bool) {
        if is_on {
            self.0.insert(name.into(), Value::Switch(true));
        }
    }

    /// For an option that may be given several times.
    pub fn add(&mut self, name: &str, value: impl Display) {
        let value = match self.0.remove(name) {
            Some(Value::One(first)) => Value::Many(vec![first, value.to_string()]),
            Some(Value::Many(earlier)) => Value::Many([earlier, vec![value.to_string()]].concat()),
            _ => Value::One(value.to_string()),
        };
        self.0.insert(name.into(), value);
    }

    /// The value of an option that has one.
    pub fn get(&self, name: &str) -> Option<&str> {
        match self.0.get(name)? {
            Value::One(value) => Some(value),
            _ => None,
        }
    }

    pub fn extend(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    /// Each name, once for each of its values. A switch has none.
    pub fn pairs(self) -> Vec<(String, Option<String>)> {
        let mut pairs = Vec::new();
        for (name, value) in self.0 {
            let values = match value {
                Value::Switch(is_on) => Vec::from_iter(is_on.then_some(None)),
                Value::One(value) => vec![Some(value)],
                Value::Many(values) => values.into_iter().map(Some).collect(),
            };
            pairs.extend(values.into_iter().map(|value| (name.clone(), value)));
        }
        pairs
    }
}

/// A path as it was given, but with `~` for the home folder, whose name a shipped file should not tell.
pub(crate) fn stored_path(path: &Path) -> String {
    let home = std::env::home_dir().filter(|home| home.parent().is_some());
    match home.and_then(|home| path.strip_prefix(home).ok()) {
        Some(rest) => Path::new("~").join(rest).display().to_string(),
        None => path.display().to_string(),
    }
}

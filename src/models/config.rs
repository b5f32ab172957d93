//! Reading a network's sizes from its `config.json`.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::weights::Component;

/// No network has a width, depth or count near this, and two such sizes multiply without overflow.
const MAX_SIZE: u64 = 1 << 24;

/// A network's sizes. Fields are named as in diffusers' JSON, and default to Stable Diffusion
/// 1.5's.
pub(super) trait Config: DeserializeOwned {
    /// The options that are implemented for one value only, and that value as JSON. `null` is
    /// always accepted.
    const FIXED_OPTIONS: &[(&str, &str)];

    /// Infers the sizes from the tensors of a file that has no JSON.
    fn from_shapes(weights: &Component) -> Result<Self>;

    fn of(weights: &Component) -> Result<Self> {
        match &weights.config {
            Some(json) => Self::from_value(&format!("the config.json of {}", weights.label), json),
            None => Self::from_shapes(weights),
        }
    }

    fn from_text(json: &str) -> Result<Self> {
        let label = "the network's config";
        let value = serde_json::from_str(json).map_err(|error| Error::model(label, error))?;
        Self::from_value(label, &value)
    }

    fn from_value(label: &str, json: &Value) -> Result<Self> {
        let Some(mut fields) = json.as_object().cloned() else {
            return Err(Error::model(label, "this is not a JSON object"));
        };
        fields.retain(|_, value| !value.is_null());
        for (key, value) in &fields {
            let fixed = Self::FIXED_OPTIONS.iter().find(|(name, _)| name == key);
            let required = fixed.and_then(|(_, json)| json.parse().ok());
            if !is_supported(value, required.as_ref()) {
                return Err(Error::model(
                    label,
                    format!("{key} = {value} is not supported"),
                ));
            }
        }
        serde_json::from_value(fields.into()).map_err(|error| Error::model(label, error))
    }
}

fn is_supported(value: &Value, required: Option<&Value>) -> bool {
    if let Some(items) = value.as_array() {
        return items.iter().all(|item| is_supported(item, required));
    }
    let Some(required) = required else {
        return value.as_u64() <= Some(MAX_SIZE);
    };
    value == required || (value.is_number() && value.as_f64() == required.as_f64())
}

/// A setting that is given once for all levels, or for each.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
pub(super) enum PerLevel {
    All(usize),
    Each(Vec<usize>),
}

impl PerLevel {
    /// Zero if the list is too short.
    pub fn at(&self, level: usize) -> usize {
        match self {
            Self::All(value) => *value,
            Self::Each(values) => values.get(level).copied().unwrap_or(0),
        }
    }
}

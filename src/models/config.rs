//! Reading a network's sizes from its `config.json`.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::weights::Component;

/// No network has a width, depth or count near this, and products of two such sizes cannot overflow.
const LARGEST: u64 = 1 << 24;

/// A network's sizes. Fields are named as in diffusers' JSON, and default to Stable Diffusion 1.5's.
pub(super) trait Config: DeserializeOwned {
    /// Options that are implemented for one value only, as JSON. `null` is always accepted.
    const FIXED: &[(&str, &str)];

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
        Self::from_value(label, &serde_json::from_str(json).map_err(|error| Error::model(label, error))?)
    }

    fn from_value(label: &str, json: &Value) -> Result<Self> {
        let mut fields = json.as_object().cloned().ok_or_else(|| Error::model(label, "this is not a JSON object"))?;
        fields.retain(|_, value| !value.is_null());
        for (key, value) in &fields {
            let mut each = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter();
            let wanted =
                Self::FIXED.iter().find(|fixed| fixed.0 == key).and_then(|fixed| fixed.1.parse::<Value>().ok());
            let differs = |value: &Value, wanted: &Value| {
                value != wanted && value.as_f64().is_none_or(|n| Some(n) != wanted.as_f64())
            };
            if each.any(|value| value.as_u64() > Some(LARGEST) || wanted.as_ref().is_some_and(|w| differs(value, w))) {
                return Err(Error::model(label, format!("{key} = {value} is not supported")));
            }
        }
        serde_json::from_value(fields.into()).map_err(|error| Error::model(label, error))
    }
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

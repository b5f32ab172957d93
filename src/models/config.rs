//! Reading a network's sizes from its `config.json`.

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::weights::{Component, Schema};

/// A network's sizes. Fields are named as in diffusers' JSON, and default to Stable Diffusion
/// 1.5's.
pub(super) trait Config: DeserializeOwned {
    const SCHEMA: Schema;

    /// Infers the sizes from the tensors of a file that has no JSON.
    fn from_shapes(weights: &Component) -> Result<Self>;

    fn of(weights: &Component) -> Result<Self> {
        match Self::SCHEMA.read_config(weights)? {
            Some(config) => Ok(config),
            None => Self::from_shapes(weights),
        }
    }

    fn from_text(json: &str) -> Result<Self> {
        let label = "the network's config";
        let value = serde_json::from_str(json).map_err(|error| Error::model(label, error))?;
        Self::SCHEMA.read(label, &value)
    }
}

/// A setting that is given for each level or layer, or once for all.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
pub(super) enum PerLevel<T = usize> {
    Each(Vec<T>),
    All(T),
}

impl<T: Default> Default for PerLevel<T> {
    fn default() -> Self {
        Self::All(T::default())
    }
}

impl<T: Clone + Default> PerLevel<T> {
    /// Zero if the list is too short.
    pub fn at(&self, level: usize) -> T {
        match self {
            Self::All(value) => value.clone(),
            Self::Each(values) => values.get(level).cloned().unwrap_or_default(),
        }
    }
}

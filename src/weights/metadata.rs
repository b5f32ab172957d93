//! The metadata entry of a converted model, which holds what the JSON and tokenizer files of its
//! diffusers folder did.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::vocabulary::Vocabulary;
use crate::error::{Error, Result};

pub(super) const FORMAT_VERSION: u32 = 1;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct ModelMetadata {
    pub format: u32,
    pub name: String,
    pub scheduler: Value,
    pub index: Value,
    /// The entries that describe the model in the header of the file that it came from.
    pub header: BTreeMap<String, String>,
    /// Each network's config and vocabulary, stored as a JSON pair under its `Part::prefix`.
    pub parts: BTreeMap<String, (Option<Value>, Option<Vocabulary>)>,
    /// The fingerprint that each text encoder had before it was converted, by its command-line flag.
    pub encoders: BTreeMap<String, u32>,
}

impl ModelMetadata {
    /// Parses the metadata of the file `label`.
    pub fn parse(label: &str, json: &str) -> Result<Self> {
        let metadata: Self = serde_json::from_str(json)
            .map_err(|error| Error::model(label, format!("its metadata is corrupt: {error}")))?;
        if metadata.format > FORMAT_VERSION {
            let format = metadata.format;
            let problem = format!("a newer rushlight wrote it, in format {format}: upgrade");
            return Err(Error::model(label, problem));
        }
        Ok(metadata)
    }
}

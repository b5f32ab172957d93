//! A file's tensors by name, and helpers to query them.

use std::collections::BTreeMap;

use super::weight::Weight;
use crate::error::{Error, Result};

pub(super) type TensorMap = BTreeMap<String, Weight>;

/// Whether any tensor's name starts with `prefix`.
pub(super) fn has_prefix(tensors: &TensorMap, prefix: &str) -> bool {
    let first_match = tensors.range(prefix.to_owned()..).next();
    first_match.is_some_and(|(name, _)| name.starts_with(prefix))
}

/// Whether `name` contains any of `patterns`.
pub(super) fn contains_any(name: &str, patterns: &[&str]) -> bool {
    patterns.iter().any(|pattern| name.contains(pattern))
}

/// Identifies a kind of file by its tensor names.
pub(super) struct Signature {
    /// The file matches if any tensor's name contains any of these.
    pub patterns: &'static [&'static str],
    /// Completes the sentence "this is ...".
    pub description: &'static str,
}

/// The description of the first signature that `tensors` match.
pub(super) fn find_signature(
    tensors: &TensorMap,
    signatures: &[Signature],
) -> Option<&'static str> {
    for signature in signatures {
        if tensors
            .keys()
            .any(|name| contains_any(name, signature.patterns))
        {
            return Some(signature.description);
        }
    }
    None
}

/// Reads a tensor of the file `label` as f32. Fails unless every element is finite.
pub(super) fn read_finite(label: &str, weight: &Weight) -> Result<Vec<f32>> {
    match weight.to_vec() {
        Ok(values) if values.iter().all(|value| value.is_finite()) => Ok(values),
        _ => {
            let name = weight.name();
            let problem = format!("the tensor {name} contains NaN or has an unsupported dtype");
            Err(Error::model(label, problem))
        }
    }
}

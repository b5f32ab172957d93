//! What a model file says of its denoiser's training, in tensors outside the networks and in its
//! header.

use std::collections::BTreeMap;

use super::tensor_map::TensorMap;
use super::weight::Weight;
use crate::error::{Error, Result};

const MARK_NAMES: &[&str] = &[
    "alphas_cumprod",
    "v_pred",
    "ztsnr",
    "edm_mean",
    "edm_std",
    "edm_vpred.sigma_min",
    "edm_vpred.sigma_max",
    "__index_timestep_zero__",
];
/// No mark is longer than the table of ᾱ.
const MAX_VALUES: usize = 1000;

/// The header entries that describe a model, in Stability's ModelSpec and in GGUF.
const DESCRIPTION_KEYS: &[&str] = &["modelspec.architecture", "modelspec.title", "general.name"];
const PREDICTION_KEYS: &[&str] = &["modelspec.prediction_type", "modelspec.predict_key"];

#[derive(Clone, Default)]
pub(crate) struct Marks {
    /// Copies in f32, which keep no file mapped.
    pub(super) tensors: BTreeMap<&'static str, Weight>,
    pub(super) header: BTreeMap<String, String>,
}

impl Marks {
    /// Removes the marks from the tensors of the file `label`, whatever their prefix.
    pub(super) fn take(
        label: &str,
        tensors: &mut TensorMap,
        mut header: BTreeMap<String, String>,
    ) -> Result<Self> {
        header.retain(|key, _| {
            DESCRIPTION_KEYS.contains(&&**key) || PREDICTION_KEYS.contains(&&**key)
        });
        let mut marks = Self {
            tensors: BTreeMap::new(),
            header,
        };
        for &mark in MARK_NAMES {
            let suffix = format!(".{mark}");
            let found = tensors.extract_if(.., |name, _| name == mark || name.ends_with(&suffix));
            if let Some((_, weight)) = found.min_by_key(|(name, _)| name.len()) {
                marks.tensors.insert(mark, small_copy(&weight));
            }
        }
        let is_edm_mark = |name: &&String| name.starts_with("edm_") || name.contains(".edm_");
        if let Some(name) = tensors.keys().find(is_edm_mark) {
            let problem = format!("the tensor {name} marks a kind of EDM that is not supported");
            return Err(Error::model(label, problem));
        }
        Ok(marks)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn values(&self, name: &str) -> Option<Vec<f32>> {
        self.tensors.get(name)?.to_vec().ok()
    }

    /// What the header calls the model.
    pub fn description(&self) -> String {
        let entries = DESCRIPTION_KEYS
            .iter()
            .filter_map(|&key| self.header.get(key));
        Vec::from_iter(entries.map(String::as_str)).join(" ")
    }

    pub fn header_says_v_prediction(&self) -> bool {
        let mut entries = PREDICTION_KEYS
            .iter()
            .filter_map(|&key| self.header.get(key));
        entries.any(|value| value == "v" || value == "v_prediction")
    }
}

/// A mark whose values cannot be read is left empty.
fn small_copy(weight: &Weight) -> Weight {
    if weight.count() <= MAX_VALUES
        && let Ok(values) = weight.to_vec()
    {
        return Weight::from_f32(weight.name(), weight.dims(), &values);
    }
    Weight::from_f32(weight.name(), &[0], &[])
}

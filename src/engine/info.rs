//! Describing a model.

use std::collections::BTreeSet;

use crate::error::Result;
use crate::models::{Defaults, Task};
use crate::pipeline::{Request, Settings};
use crate::weights::{Checkpoint, Component, Part};

/// What a model is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The name of its file or folder.
    pub name: String,
    /// Eight hexadecimal digits that tell its weights from others. Only a loaded engine has read them.
    pub hash: Option<String>,
    /// Its family, for people to read: "Stable Diffusion 1".
    pub family: String,
    /// What its family and defaults were told from, for people to read.
    pub reasons: Vec<String>,
    /// What it is for.
    pub task: Task,
    /// Its networks.
    pub parts: Vec<PartInfo>,
    /// Widths and heights are rounded up to a multiple of this.
    pub size_multiple: u32,
    /// What its upscaler multiplies a side by, if it has one.
    pub upscale_factor: Option<u32>,
    /// What a request gets where it sets nothing. The seed is not a default: without one a
    /// request's is random.
    pub defaults: Settings,
}

/// One network of a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PartInfo {
    /// What it does, for people to read: "denoiser", "VAE".
    pub role: String,
    /// The number of its weights.
    pub parameters: u64,
    /// Their size in memory.
    pub bytes: u64,
    /// The types that they are held in, such as "f16".
    pub types: Vec<String>,
}

impl ModelInfo {
    /// `checkpoint` must have been loaded, so that it knows which weights are used.
    pub(super) fn new(name: String, checkpoint: &Checkpoint, defaults: &Defaults) -> Result<Self> {
        Ok(Self {
            name,
            hash: None,
            family: defaults.family.into(),
            reasons: defaults.reasons.clone(),
            task: defaults.task,
            parts: checkpoint
                .parts
                .iter()
                .map(|(&part, weights)| PartInfo::new(part, weights))
                .collect(),
            size_multiple: defaults.size_multiple,
            upscale_factor: defaults.upscale_factor,
            defaults: Settings::fill(&Request::new("").seed(0), defaults)?,
        })
    }
}

impl PartInfo {
    fn new(part: Part, component: &Component) -> Self {
        let weights: Vec<_> = component
            .used()
            .into_iter()
            .map(|(_, weight)| weight)
            .collect();
        let types: BTreeSet<_> = weights
            .iter()
            .filter_map(|weight| Some(weight.encoding().ok()?.to_string()))
            .collect();
        Self {
            role: part.to_string(),
            parameters: weights.iter().map(|weight| weight.count() as u64).sum(),
            bytes: weights.iter().map(|weight| weight.byte_len() as u64).sum(),
            types: types.into_iter().collect(),
        }
    }
}

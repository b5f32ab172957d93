//! Textual inversions (Gal et al. 2022): learned token embeddings.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::weights::bytes::Bytes;
use crate::weights::formats;
use crate::weights::tensor_map::{TensorMap, read_finite};

/// A file has one embedding for each CLIP, and no model has more than two.
const MAX_EMBEDDINGS: usize = 2;

#[derive(Debug, PartialEq)]
pub(crate) struct TextualInversion {
    /// The file, for error messages.
    pub label: String,
    /// One for each text encoder that it was trained for.
    pub embeddings: Vec<TokenEmbeddings>,
}

/// The learned tokens for one text encoder.
#[derive(Debug, PartialEq)]
pub(crate) struct TokenEmbeddings {
    pub hidden_size: usize,
    /// `[tokens, hidden_size]`.
    pub data: Vec<f32>,
}

impl TextualInversion {
    pub fn read(path: &Path) -> Result<Self> {
        let label = path.display().to_string();
        let file = formats::read(&label, &Bytes::map(path)?)?;
        file.files
            .while_unchanged(|| Self::from_tensors(label, &file.tensors))
    }

    /// Removes the inversions that the LoRA `label` holds as `bundle_emb.<word>.<tensor>`.
    pub(super) fn take_bundled(
        label: &str,
        tensors: &mut TensorMap,
    ) -> Result<Vec<(String, Arc<Self>)>> {
        let mut by_word: BTreeMap<String, TensorMap> = BTreeMap::new();
        for (name, weight) in tensors.extract_if(.., |name, _| name.starts_with("bundle_emb.")) {
            let word = name.split('.').nth(1).unwrap_or_default().to_owned();
            by_word.entry(word).or_default().insert(name, weight);
        }
        let read = |(word, tensors)| {
            let inversion = Self::from_tensors(format!("{word} in {label}"), &tensors)?;
            Ok((word, Arc::new(inversion)))
        };
        by_word.into_iter().map(read).collect()
    }

    fn from_tensors(label: String, tensors: &TensorMap) -> Result<Self> {
        if let Some(name) = tensors.keys().find(|name| name.starts_with("t5")) {
            let problem = format!("the tensor {name} is for T5, which takes no textual inversions");
            return Err(Error::model(label, problem));
        }
        let tensors: Vec<_> = tensors
            .values()
            .filter(|tensor| tensor.unsupported_dtype().is_none() && tensor.count() > 1)
            .collect();
        let is_valid = (1..=MAX_EMBEDDINGS).contains(&tensors.len())
            && tensors.iter().all(|tensor| tensor.dims().len() <= 2);
        if !is_valid {
            return Err(Error::model(label, "this is not a textual inversion"));
        }
        let mut embeddings: Vec<TokenEmbeddings> = Vec::new();
        for tensor in tensors {
            let hidden_size = tensor.dims()[tensor.dims().len() - 1];
            if embeddings
                .iter()
                .any(|other| other.hidden_size == hidden_size)
            {
                let problem = format!("the tensor {} is a second embedding", tensor.name());
                return Err(Error::model(label, problem));
            }
            embeddings.push(TokenEmbeddings {
                hidden_size,
                data: read_finite(&label, tensor)?,
            });
        }
        Ok(Self { label, embeddings })
    }
}

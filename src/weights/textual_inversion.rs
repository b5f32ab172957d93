//! Textual inversions (Gal et al. 2022): learned token embeddings.

use std::path::Path;

use super::bytes::Bytes;
use super::formats;
use super::tensor_map::read_finite;
use crate::error::{Error, Result};

/// A file has one embedding for each text encoder, and no model has more than three.
const MAX_EMBEDDINGS: usize = 3;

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
        let tensors: Vec<_> = file
            .tensors
            .values()
            .filter(|tensor| tensor.unsupported_dtype().is_none() && tensor.count() > 1)
            .collect();
        let is_valid = (1..=MAX_EMBEDDINGS).contains(&tensors.len())
            && tensors.iter().all(|tensor| tensor.dims().len() <= 2);
        if !is_valid {
            return Err(Error::model(label, "this is not a textual inversion"));
        }
        let mut embeddings = Vec::new();
        for tensor in tensors {
            let dims = tensor.dims();
            embeddings.push(TokenEmbeddings {
                hidden_size: dims[dims.len() - 1],
                data: read_finite(&label, tensor)?,
            });
        }
        Ok(Self { label, embeddings })
    }
}

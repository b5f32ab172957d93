//! Tokenizer data that is stored with a model.

use serde::{Deserialize, Serialize};

/// The vocabulary that came with a text encoder.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Vocabulary {
    /// The contents of `vocab.json` and `merges.txt`.
    Files { tokens: String, merges: String },
    /// The contents of `tokenizer.json`.
    Json(String),
    /// The arrays in a GGUF file: `merges` for a BPE tokenizer, `scores` for a unigram one.
    #[serde(rename = "listed")]
    Gguf {
        tokens: Vec<String>,
        merges: Vec<String>,
        scores: Vec<f64>,
    },
}

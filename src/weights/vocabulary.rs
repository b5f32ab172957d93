//! Tokenizer data that is stored with a model.

use prost::Message;
use serde::{Deserialize, Serialize};

/// The vocabulary that came with a text encoder.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Vocabulary {
    /// The contents of `vocab.json` and `merges.txt`.
    Files { tokens: String, merges: String },
    /// The contents of `tokenizer.json`.
    Json(String),
    /// The lists in a GGUF file or a SentencePiece model: `merges` for a BPE tokenizer, and `scores`
    /// for a unigram one.
    #[serde(rename = "listed")]
    Gguf {
        tokens: Vec<String>,
        merges: Vec<String>,
        scores: Vec<f64>,
    },
}

/// What is needed of SentencePiece's `ModelProto`.
#[derive(Message)]
struct SentencePieceModel {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
}

impl Vocabulary {
    /// Reads a `tokenizer.json` or a SentencePiece model.
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let pieces = match SentencePieceModel::decode(bytes) {
            Ok(model) if !model.pieces.is_empty() => model.pieces,
            _ => {
                return crate::text_file::decode(bytes)
                    .map(Self::Json)
                    .map_err(|problem| problem.to_string());
            }
        };
        let listed = pieces
            .into_iter()
            .map(|piece| (piece.text, f64::from(piece.score)));
        let (tokens, scores) = listed.unzip();
        Ok(Self::Gguf {
            tokens,
            merges: Vec::new(),
            scores,
        })
    }
}

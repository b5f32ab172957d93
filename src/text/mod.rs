//! From a prompt to token ids and their weights.

mod chunks;
mod clip_tokenizer;
mod prompt;
#[cfg(test)]
mod tests;

pub(crate) use chunks::{Chunk, apply_weights, chunks};
pub(crate) use clip_tokenizer::ClipTokenizer;
pub(crate) use prompt::Prompt;

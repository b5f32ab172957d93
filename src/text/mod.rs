//! From a prompt to token ids and their weights.

mod chunks;
mod prompt;
mod tags;
#[cfg(test)]
mod tests;
mod tokenizer;
mod vocabularies;

pub(crate) use chunks::{Chunk, ClipChunks, LEARNT, apply_weights, chat, t5_chunks};
pub(crate) use prompt::Prompt;
pub(crate) use tags::{Tags, find_word, take_loras};
pub(crate) use tokenizer::Tokenizer;

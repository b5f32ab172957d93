//! From a prompt to token ids and their weights.

mod chunks;
mod prompt;
mod tags;
#[cfg(test)]
mod tests;
mod tokenizer;
mod vocabularies;

pub(crate) use chunks::{
    ClipChunker, FIRST_INVERSION_TOKEN, apply_weights, qwen_chat_chunk, t5_chunks,
};
pub(crate) use prompt::Prompt;
pub(crate) use tags::{LoraTag, find_word, take_loras};
pub(crate) use tokenizer::Tokenizer;

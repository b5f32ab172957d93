//! From a prompt to token ids and their weights.

mod chunks;
mod prompt;
mod schedule;
mod tags;
#[cfg(test)]
mod tests;
mod tokenizer;
mod vocabularies;

pub(crate) use chunks::{
    ClipChunker, FIRST_INVERSION_TOKEN, apply_weights, qwen_chat_chunk, qwen_message, t5_chunks,
    t5_tokens,
};
pub(crate) use prompt::{Prompt, Syntax, has_explicit_weight};
pub(crate) use schedule::{ScheduledText, Step};
pub(crate) use tags::{EmbeddingReferences, LoraTag, check_syntax, find_word, take_loras};
pub(crate) use tokenizer::Tokenizer;

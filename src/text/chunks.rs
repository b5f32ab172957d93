//! Splitting a weighted prompt into the chunks of tokens that each text encoder takes.

use super::prompt::{Prompt, Segment, Syntax};
use super::tags::find_word;
use super::tokenizer::Tokenizer;
use crate::error::{Error, Result};
use crate::ops::Array;

/// Ids from here on index the embeddings of textual inversions. No vocabulary comes near it.
pub(crate) const FIRST_INVERSION_TOKEN: u32 = 1 << 24;

/// The most chunks of one prompt. Each takes a run of the encoder, and lengthens every attention.
const MAX_CHUNKS: usize = 64;
/// Qwen3 reads a prompt as one chunk, of at most this many tokens.
const MAX_CHAT_TOKENS: usize = 16_384;

fn check_length(tokens: usize, limit: usize, in_chunks: bool) -> Result<()> {
    if tokens <= limit {
        return Ok(());
    }
    let chunks = if in_chunks {
        format!(", in {MAX_CHUNKS} chunks")
    } else {
        String::new()
    };
    let problem = format!("it is longer than the limit of {limit} tokens{chunks}");
    Err(Error::setting("prompt", problem))
}

/// The input of one run of a text encoder.
#[derive(Debug, Default)]
pub(crate) struct Chunk {
    pub ids: Vec<u32>,
    pub weights: Vec<f32>,
}

#[derive(Clone, Copy)]
struct Token {
    id: u32,
    weight: f32,
}

fn with_weight(ids: &[u32], weight: f32) -> impl Iterator<Item = Token> {
    ids.iter().map(move |&id| Token { id, weight })
}

/// The special tokens around the text of each chunk. They all have the weight 1.
struct Template<'a> {
    prefix: &'a [u32],
    suffix: &'a [u32],
    pad: u32,
    /// The length that a chunk is padded to.
    len: usize,
}

impl Template<'_> {
    /// One chunk, which is longer than `len` if the tokens need it.
    fn apply(&self, tokens: &[Token]) -> Chunk {
        let mut chunk = Chunk::default();
        let tokens = with_weight(self.prefix, 1.0)
            .chain(tokens.iter().copied())
            .chain(with_weight(self.suffix, 1.0));
        for token in tokens {
            chunk.ids.push(token.id);
            chunk.weights.push(token.weight);
        }
        let len = self.len.max(chunk.ids.len());
        chunk.ids.resize(len, self.pad);
        chunk.weights.resize(len, 1.0);
        chunk
    }

    /// As many chunks of `len` as the tokens need, and at least one.
    fn split(&self, tokens: &[Token]) -> Result<Vec<Chunk>> {
        if tokens.is_empty() {
            return Ok(vec![self.apply(&[])]);
        }
        let capacity = self.len - self.prefix.len() - self.suffix.len();
        check_length(tokens.len(), MAX_CHUNKS * capacity, true)?;
        Ok(tokens
            .chunks(capacity)
            .map(|tokens| self.apply(tokens))
            .collect())
    }
}

/// Splits prompts into chunks for CLIP.
pub(crate) struct ClipChunker<'a> {
    pub tokenizer: &'a Tokenizer,
    pub pad: u32,
    pub syntax: Syntax,
    /// The trigger word of each textual inversion, and the ids that replace it.
    pub inversions: &'a [(&'a str, Vec<u32>)],
}

impl ClipChunker<'_> {
    /// The length of a chunk, with its start and end tokens.
    pub const LEN: usize = 77;

    pub fn split(&self, prompt: &Prompt) -> Result<Vec<Chunk>> {
        let mut tokens = Vec::new();
        for segment in prompt.segments(self.syntax) {
            match segment {
                Segment::Text { text, weight } => {
                    let ids = self.encode(&text, prompt.literal)?;
                    tokens.extend(with_weight(&ids, weight));
                }
                Segment::Break => {
                    let end = Token {
                        id: self.tokenizer.end,
                        weight: 1.0,
                    };
                    tokens.resize(tokens.len().next_multiple_of(Self::LEN - 2), end);
                }
            }
        }
        let template = Template {
            prefix: &[self.tokenizer.start],
            suffix: &[self.tokenizer.end],
            pad: self.pad,
            len: Self::LEN,
        };
        template.split(&tokens)
    }

    /// Tokenizes `text`, and replaces the trigger words of textual inversions with their ids.
    fn encode(&self, mut text: &str, literal: bool) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        loop {
            let first_trigger = self
                .inversions
                .iter()
                .filter_map(|(word, ids)| Some((find_word(text, word)?, ids)))
                .min_by_key(|(range, _)| range.start);
            let Some((range, inversion_ids)) = first_trigger else {
                break;
            };
            ids.extend(self.tokenizer.encode(&text[..range.start], literal)?);
            ids.extend(inversion_ids);
            text = &text[range.end..];
        }
        ids.extend(self.tokenizer.encode(text, literal)?);
        Ok(ids)
    }
}

/// The tokens of `prefix` followed by the prompt, in which brackets and `BREAK` are plain text.
fn prose_tokens(tokenizer: &Tokenizer, prefix: &str, prompt: &Prompt) -> Result<Vec<Token>> {
    let ids = tokenizer.encode(&format!("{prefix}{}", prompt.text), prompt.literal)?;
    Ok(with_weight(&ids, 1.0).collect())
}

/// Chunks of `len` for T5. Each has an end token, and is then padded with zeros.
pub(crate) fn t5_chunks(tokenizer: &Tokenizer, prompt: &Prompt, len: usize) -> Result<Vec<Chunk>> {
    let template = Template {
        prefix: &[],
        suffix: &[tokenizer.end],
        pad: 0,
        len,
    };
    template.split(&prose_tokens(tokenizer, "", prompt)?)
}

/// The prompt and an end token, of which there may be `limit`.
pub(crate) fn t5_tokens(tokenizer: &Tokenizer, prompt: &Prompt, limit: usize) -> Result<Vec<u32>> {
    let mut ids = tokenizer.encode(&prompt.text, prompt.literal)?;
    check_length(ids.len(), limit - 1, false)?;
    ids.push(tokenizer.end);
    Ok(ids)
}

/// `prefix` and the prompt, as the end of a user's message to Qwen, and the start of the answer.
pub(crate) fn qwen_message(
    tokenizer: &Tokenizer,
    prefix: &str,
    prompt: &Prompt,
) -> Result<Vec<u32>> {
    let mut ids = tokenizer.encode(&format!("{prefix}{}", prompt.text), prompt.literal)?;
    check_length(ids.len(), MAX_CHAT_TOKENS, false)?;
    ids.extend(tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n", false)?);
    Ok(ids)
}

/// The prompt as the user's message in Qwen3's chat template, padded to at least `len`, and the
/// number of tokens before the padding.
pub(crate) fn qwen_chat_chunk(
    tokenizer: &Tokenizer,
    prompt: &Prompt,
    len: usize,
) -> Result<(Chunk, usize)> {
    const GENERATION_PROMPT: &str = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
    let template = Template {
        prefix: &[tokenizer.start],
        suffix: &tokenizer.encode(GENERATION_PROMPT, false)?,
        pad: tokenizer.encode("<|endoftext|>", false)?[0],
        len,
    };
    let tokens = prose_tokens(tokenizer, "user\n", prompt)?;
    check_length(tokens.len(), MAX_CHAT_TOKENS, false)?;
    let unpadded_len = template.prefix.len() + tokens.len() + template.suffix.len();
    Ok((template.apply(&tokens), unpadded_len))
}

/// Scales each token's hidden state by its weight, then rescales all of them to restore the mean.
pub(crate) fn apply_weights(mut hidden: Array, weights: &[f32]) -> Array {
    let original_sum = sum(&hidden.data);
    let hidden_size = hidden.width();
    for (row, weight) in hidden.data.chunks_mut(hidden_size).zip(weights) {
        for value in row {
            *value *= weight;
        }
    }
    let weighted_sum = sum(&hidden.data);
    if weighted_sum == 0.0 {
        return hidden;
    }
    let scale = (original_sum / weighted_sum) as f32;
    hidden.map(|value| value * scale)
}

fn sum(values: &[f32]) -> f64 {
    values.iter().copied().map(f64::from).sum()
}

//! Laying a weighted prompt out in the pieces that each text encoder reads.

use super::prompt::{Segment, joined};
use super::{Prompt, Tokenizer, find_word};
use crate::error::Result;
use crate::ops::Array;

/// Ids from here on count the rows of textual inversions, and no vocabulary comes near it.
pub(crate) const LEARNT: u32 = 1 << 24;

/// One run of a text encoder.
#[derive(Debug)]
pub(crate) struct Chunk {
    pub ids: Vec<u32>,
    pub weights: Vec<f32>,
}

type Tokens = Vec<(u32, f32)>;

impl Chunk {
    /// `tokens` between `before` and `after`, filled up to at least `len` with `pad`.
    fn framed(before: &[u32], tokens: &[(u32, f32)], after: &[u32], len: usize, pad: u32) -> Self {
        let plain = |ids: &[u32]| ids.iter().map(|&id| (id, 1.0)).collect::<Tokens>();
        let mut framed = [&plain(before), tokens, &plain(after)].concat();
        framed.resize(len.max(framed.len()), (pad, 1.0));
        let (ids, weights) = framed.into_iter().unzip();
        Self { ids, weights }
    }

    /// As many chunks of `len` as the tokens need, and at least one.
    fn cut(before: &[u32], tokens: &[(u32, f32)], after: &[u32], len: usize, pad: u32) -> Vec<Self> {
        let pieces = tokens.chunks(len - before.len() - after.len()).chain(tokens.is_empty().then_some(tokens));
        pieces.map(|piece| Self::framed(before, piece, after, len, pad)).collect()
    }
}

/// How a prompt is cut for CLIP.
pub(crate) struct ClipChunks<'a> {
    pub tokenizer: &'a Tokenizer,
    pub pad: u32,
    /// Whether `BREAK` ends a chunk, or is a word like any other.
    pub breaks: bool,
    /// Words that stand for learnt tokens, with their ids.
    pub learnt: &'a [(&'a str, Vec<u32>)],
}

impl ClipChunks<'_> {
    pub const LEN: usize = 77;

    pub fn cut(&self, prompt: &Prompt) -> Result<Vec<Chunk>> {
        let (mut tokens, start, end) = (Tokens::new(), self.tokenizer.start, self.tokenizer.end);
        for segment in prompt.segments(self.breaks) {
            match segment {
                Segment::Text(text, weight) => {
                    tokens.extend(self.ids(&text, prompt.literal)?.into_iter().map(|id| (id, weight)))
                }
                Segment::Break => tokens.resize(tokens.len().next_multiple_of(Self::LEN - 2), (end, 1.0)),
            }
        }
        Ok(Chunk::cut(&[start], &tokens, &[end], Self::LEN, self.pad))
    }

    fn ids(&self, mut text: &str, literal: bool) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        loop {
            let found = self.learnt.iter().filter_map(|(word, ids)| Some((find_word(text, word)?, ids)));
            let Some((place, learnt)) = found.min_by_key(|(place, _)| place.start) else {
                return Ok([ids, self.tokenizer.encode(text, literal)?].concat());
            };
            ids.extend(self.tokenizer.encode(&text[..place.start], literal)?.iter().chain(learnt));
            text = &text[place.end..];
        }
    }
}

/// The tokens of `lead` and then of the prompt, in which `BREAK` is plain text.
fn weighted(tokenizer: &Tokenizer, lead: &str, prompt: &Prompt) -> Result<Tokens> {
    let mut tokens = Tokens::new();
    for segment in joined([vec![Segment::Text(lead.into(), 1.0)], prompt.segments(false)].concat()) {
        if let Segment::Text(text, weight) = segment {
            tokens.extend(tokenizer.encode(&text, prompt.literal)?.into_iter().map(|id| (id, weight)));
        }
    }
    Ok(tokens)
}

/// Chunks of `len` for T5, each ended and then padded with zeros.
pub(crate) fn t5_chunks(tokenizer: &Tokenizer, prompt: &Prompt, len: usize) -> Result<Vec<Chunk>> {
    Ok(Chunk::cut(&[], &weighted(tokenizer, "", prompt)?, &[tokenizer.end], len, 0))
}

/// The prompt as a user's turn in Qwen3's chat, padded to at least `len`, and the number of tokens before the padding.
pub(crate) fn chat(tokenizer: &Tokenizer, prompt: &Prompt, len: usize) -> Result<(Chunk, usize)> {
    let reply = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n", false)?;
    let (tokens, pad) = (weighted(tokenizer, "user\n", prompt)?, tokenizer.encode("<|endoftext|>", false)?[0]);
    Ok((Chunk::framed(&[tokenizer.start], &tokens, &reply, len, pad), 1 + tokens.len() + reply.len()))
}

/// Scales each token's row by its weight, and then the whole so that its mean is as before.
pub(crate) fn apply_weights(mut hidden: Array, weights: &[f32]) -> Array {
    let sum = |hidden: &Array| hidden.data.iter().copied().map(f64::from).sum::<f64>();
    let (before, width) = (sum(&hidden), hidden.width());
    for (row, weight) in hidden.data.chunks_mut(width).zip(weights) {
        row.iter_mut().for_each(|value| *value *= weight);
    }
    let after = sum(&hidden);
    if after == 0.0 { hidden } else { hidden.map(|value| value * (before / after) as f32) }
}

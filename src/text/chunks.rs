//! Long and weighted prompts for CLIP, which reads 77 tokens at a time.

use super::prompt::Segment;
use super::{ClipTokenizer, Prompt};
use crate::error::Result;
use crate::ops::Array;

/// One run of the text encoder.
#[derive(Debug)]
pub(crate) struct Chunk {
    pub ids: Vec<u32>,
    pub weights: Vec<f32>,
}

impl Chunk {
    pub const LEN: usize = 77;
    /// What is left beside the start and end tokens.
    const ROOM: usize = Self::LEN - 2;
}

/// Cuts a prompt into at least one chunk, filling each up with `pad`.
pub(crate) fn chunks(tokenizer: &ClipTokenizer, prompt: &Prompt, pad: u32) -> Result<Vec<Chunk>> {
    let mut tokens: Vec<(u32, f32)> = Vec::new();
    for segment in prompt.segments() {
        match segment {
            Segment::Text(text, weight) => {
                tokens.extend(tokenizer.encode(&text, prompt.literal)?.into_iter().map(|id| (id, weight)));
            }
            Segment::Break => tokens.resize(tokens.len().next_multiple_of(Chunk::ROOM), (tokenizer.end, 1.0)),
        }
    }
    let frame = |tokens: &[(u32, f32)]| {
        let mut framed = [&[(tokenizer.start, 1.0)], tokens, &[(tokenizer.end, 1.0)]].concat();
        framed.resize(Chunk::LEN, (pad, 1.0));
        let (ids, weights) = framed.into_iter().unzip();
        Chunk { ids, weights }
    };
    Ok(if tokens.is_empty() { vec![frame(&[])] } else { tokens.chunks(Chunk::ROOM).map(frame).collect() })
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

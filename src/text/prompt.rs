//! AUTOMATIC1111's prompt syntax: `(more)`, `[less]`, `(exactly:1.3)`, `\(escaped\)` and `BREAK`.

use std::sync::Arc;

use image::RgbImage;

use crate::weights::{BakedPrompt, TextualInversion};

/// Round brackets multiply a weight by this, and square ones divide it.
const EMPHASIS: f32 = 1.1;
const BREAK: &str = "BREAK";

/// How much of the syntax a text encoder reads.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Syntax {
    Prose,
    /// `BREAK` is an ordinary word.
    Weights,
    WeightsAndBreak,
}

/// Everything that a prompt's encoding depends on, given the model.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Prompt {
    pub text: String,
    /// The text has no syntax and no special tokens.
    pub literal: bool,
    /// The text encoder's layer to use, counted from the end. The last is 1.
    pub clip_skip: usize,
    pub negative: bool,
    /// The textual inversions whose trigger words are in the text.
    pub inversions: Vec<(String, Arc<TextualInversion>)>,
    /// The pictures to edit, for a text encoder that sees them.
    pub images: Vec<Arc<RgbImage>>,
}

impl Prompt {
    /// Its key in a file of baked prompts.
    pub fn baked(&self) -> BakedPrompt {
        BakedPrompt {
            text: self.text.clone(),
            literal: self.literal,
            clip_skip: self.clip_skip,
            negative: self.negative,
        }
    }

    /// The words that a text encoder reads, if it takes brackets and weights for syntax.
    pub fn strip_syntax(text: &str) -> String {
        let text_of = |segment| match segment {
            Segment::Text { text, .. } => text,
            Segment::Break => " ".into(),
        };
        parse(text, true).into_iter().map(text_of).collect()
    }

    pub(super) fn segments(&self, syntax: Syntax) -> Vec<Segment> {
        if self.literal || syntax == Syntax::Prose {
            vec![Segment::unweighted(self.text.clone())]
        } else {
            parse(&self.text, syntax == Syntax::WeightsAndBreak)
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Segment {
    Text {
        text: String,
        weight: f32,
    },
    /// Ends the current chunk.
    Break,
}

impl Segment {
    fn unweighted(text: String) -> Self {
        Self::Text { text, weight: 1.0 }
    }
}

/// Any text parses: what is not valid syntax stays text.
pub(super) fn parse(text: &str, allow_break: bool) -> Vec<Segment> {
    let mut builder = SegmentBuilder::default();
    // For each open bracket, the index of its first segment.
    let mut open_round = Vec::new();
    let mut open_square = Vec::new();
    let mut position = 0;
    while let Some(c) = text[position..].chars().next() {
        let (before, rest) = text.split_at(position);
        let mut consumed = c.len_utf8();
        if let Some(escaped) = parse_escape(rest) {
            builder.push(escaped);
            consumed += escaped.len_utf8();
        } else if c == '(' {
            open_round.push(builder.end_segment());
        } else if c == '[' {
            open_square.push(builder.end_segment());
        } else if c == ')'
            && let Some(start) = open_round.pop()
        {
            builder.scale_from(start, EMPHASIS);
        } else if c == ']'
            && let Some(start) = open_square.pop()
        {
            builder.scale_from(start, 1.0 / EMPHASIS);
        } else if let Some((weight, len)) = parse_weight(rest)
            && let Some(start) = open_round.pop()
        {
            builder.scale_from(start, weight);
            consumed = len;
        } else if allow_break && is_break(before, rest) {
            builder.push_break();
            consumed = BREAK.len();
        } else {
            builder.push(c);
        }
        position += consumed;
    }
    // Brackets that are never closed apply to the rest of the text.
    for start in open_round {
        builder.scale_from(start, EMPHASIS);
    }
    for start in open_square {
        builder.scale_from(start, 1.0 / EMPHASIS);
    }
    builder.end_segment();
    merge_equal_weights(builder.segments)
}

/// The bracket or backslash that a leading backslash escapes.
fn parse_escape(text: &str) -> Option<char> {
    let escaped = text.strip_prefix('\\')?.chars().next()?;
    "()[]\\".contains(escaped).then_some(escaped)
}

/// Parses a leading `:1.3)` into its weight and its length in bytes. `1.2.3` is read as 1.2.
/// There may be spaces around the number.
fn parse_weight(text: &str) -> Option<(f32, usize)> {
    let signed = text.strip_prefix(':')?.trim_start();
    let unsigned = signed.strip_prefix(['+', '-']).unwrap_or(signed);
    let after_number = unsigned.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let rest = after_number.trim_start().strip_prefix(')')?;
    let mut number = &signed[..signed.len() - after_number.len()];
    if let Some((second_dot, _)) = number.match_indices('.').nth(1) {
        number = &number[..second_dot];
    }
    Some((number.parse().ok()?, text.len() - rest.len()))
}

/// Whether a text has something like `:1.3)`.
pub(crate) fn has_explicit_weight(text: &str) -> bool {
    let mut weights = text
        .match_indices(':')
        .filter_map(|(at, _)| parse_weight(&text[at..]));
    weights.any(|(weight, _)| weight.fract() != 0.0)
}

/// Whether `rest` starts with `BREAK` as a whole word.
fn is_break(before: &str, rest: &str) -> bool {
    rest.strip_prefix(BREAK)
        .is_some_and(|after| !before.ends_with(is_word_char) && !after.starts_with(is_word_char))
}

fn is_word_char(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

#[derive(Default)]
struct SegmentBuilder {
    segments: Vec<Segment>,
    current_text: String,
}

impl SegmentBuilder {
    fn push(&mut self, c: char) {
        self.current_text.push(c);
    }

    fn push_break(&mut self) {
        self.end_segment();
        self.segments.push(Segment::Break);
    }

    /// Ends the current segment, and returns the next one's index.
    fn end_segment(&mut self) -> usize {
        if !self.current_text.is_empty() {
            let text = std::mem::take(&mut self.current_text);
            self.segments.push(Segment::unweighted(text));
        }
        self.segments.len()
    }

    /// Multiplies the weights of the segments from index `start` on.
    fn scale_from(&mut self, start: usize, factor: f32) {
        self.end_segment();
        for segment in &mut self.segments[start..] {
            if let Segment::Text { weight, .. } = segment {
                *weight *= factor;
            }
        }
    }
}

/// Joins neighbouring segments of equal weight.
fn merge_equal_weights(segments: Vec<Segment>) -> Vec<Segment> {
    let mut merged = Vec::new();
    for segment in segments {
        if let Segment::Text { text, weight } = &segment
            && let Some(Segment::Text {
                text: last_text,
                weight: last_weight,
            }) = merged.last_mut()
            && weight == last_weight
        {
            last_text.push_str(text);
        } else {
            merged.push(segment);
        }
    }
    merged
}

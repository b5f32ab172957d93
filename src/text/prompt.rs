//! AUTOMATIC1111's prompt syntax: `(more)`, `[less]`, `(exactly:1.3)`, `\(escaped\)` and `BREAK`.

use std::sync::Arc;

use crate::weights::{BakedPrompt, Inversion};

const EMPHASIS: f32 = 1.1;

/// Everything that a prompt's encoding depends on, given the model.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Prompt {
    pub text: String,
    /// The text has no syntax, and no special tokens.
    pub literal: bool,
    /// Counts the text encoder's layers from its end, the last being 1.
    pub clip_skip: usize,
    pub negative: bool,
    /// The textual inversions whose words it has.
    pub inversions: Vec<(String, Arc<Inversion>)>,
}

impl Prompt {
    /// What a file of baked prompts knows it by.
    pub fn baked(&self) -> BakedPrompt {
        BakedPrompt {
            text: self.text.clone(),
            literal: self.literal,
            clip_skip: self.clip_skip,
            negative: self.negative,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Segment {
    Text(String, f32),
    /// Ends the current chunk.
    Break,
}

impl Prompt {
    /// Without `breaks`, `BREAK` is a word like any other.
    pub(super) fn segments(&self, breaks: bool) -> Vec<Segment> {
        if self.literal { vec![Segment::Text(self.text.clone(), 1.0)] } else { parse(&self.text, breaks) }
    }
}

/// Any text parses: what is not valid syntax stays text.
pub(super) fn parse(text: &str, breaks: bool) -> Vec<Segment> {
    let mut spans = Spans::default();
    let (mut round, mut square) = (Vec::new(), Vec::new());
    let mut at = 0;
    while let Some(c) = text[at..].chars().next() {
        let (before, from) = text.split_at(at);
        at += c.len_utf8();
        if let Some(escaped) = text[at..].chars().next().filter(|&next| c == '\\' && "()[]\\".contains(next)) {
            spans.push(escaped);
            at += 1;
        } else if c == '(' {
            round.push(spans.cut());
        } else if c == '[' {
            square.push(spans.cut());
        } else if let Some(start) = round.pop_if(|_| c == ')') {
            spans.scale(start, EMPHASIS);
        } else if let Some(start) = square.pop_if(|_| c == ']') {
            spans.scale(start, 1.0 / EMPHASIS);
        } else if let Some(((weight, len), start)) = explicit_weight(from).and_then(|found| Some((found, round.pop()?)))
        {
            spans.scale(start, weight);
            at = before.len() + len;
        } else if breaks && is_break(before, from) {
            spans.cut();
            spans.done.push(Segment::Break);
            at = before.len() + "BREAK".len();
        } else {
            spans.push(c);
        }
    }
    round.into_iter().for_each(|start| spans.scale(start, EMPHASIS));
    square.into_iter().for_each(|start| spans.scale(start, 1.0 / EMPHASIS));
    spans.cut();
    joined(spans.done)
}

/// Reads `:1.3)` as its weight and its length. Of `1.2.3`, the number is `1.2`.
fn explicit_weight(text: &str) -> Option<(f32, usize)> {
    let signed = text.strip_prefix(':')?;
    let after =
        signed.strip_prefix(['+', '-']).unwrap_or(signed).trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let written = &signed[..signed.len() - after.len()];
    let number = written.match_indices('.').nth(1).map_or(written, |(second_dot, _)| &written[..second_dot]);
    after.starts_with(')').then_some((number.parse().ok()?, written.len() + 2))
}

fn is_break(before: &str, from: &str) -> bool {
    let in_word = |c: char| c.is_alphanumeric() || c == '_';
    from.strip_prefix("BREAK").is_some_and(|after| !before.ends_with(in_word) && !after.starts_with(in_word))
}

#[derive(Default)]
struct Spans {
    done: Vec<Segment>,
    current: String,
}

impl Spans {
    fn push(&mut self, c: char) {
        self.current.push(c);
    }

    /// Ends the current segment, and gives the next one's index.
    fn cut(&mut self) -> usize {
        if !self.current.is_empty() {
            self.done.push(Segment::Text(std::mem::take(&mut self.current), 1.0));
        }
        self.done.len()
    }

    fn scale(&mut self, start: usize, factor: f32) {
        self.cut();
        for segment in &mut self.done[start..] {
            if let Segment::Text(_, weight) = segment {
                *weight *= factor;
            }
        }
    }
}

/// The segments, with neighbours of equal weight as one.
pub(super) fn joined(mut segments: Vec<Segment>) -> Vec<Segment> {
    segments.dedup_by(|later, earlier| match (later, earlier) {
        (Segment::Text(more, weight), Segment::Text(text, same)) if weight == same => {
            text.push_str(more);
            true
        }
        _ => false,
    });
    segments
}

//! References to files in a prompt: `<lora:name:0.8>`, and the trigger words of textual inversions.

use std::ops::Range;

use crate::error::{Error, Result};

/// `<lora:name:strength>`.
#[derive(Debug, PartialEq)]
pub(crate) struct LoraTag {
    pub name: String,
    pub strength: f32,
}

/// The text without its LoRA tags, and the tags.
pub(crate) fn take_loras(text: &str) -> Result<(String, Vec<LoraTag>)> {
    let mut pieces = text.split("<lora:");
    let mut stripped = pieces.next().unwrap_or_default().to_owned();
    let mut loras = Vec::new();
    for piece in pieces {
        let (tag, rest) = piece.split_once('>').ok_or_else(malformed_tag)?;
        let (name, strength) = tag.split_once(':').unwrap_or((tag, "1"));
        let strength = strength.trim().parse().map_err(|_| malformed_tag())?;
        let name = name.to_owned();
        loras.push(LoraTag { name, strength });
        stripped.push_str(rest);
    }
    Ok((stripped, loras))
}

fn malformed_tag() -> Error {
    Error::setting(
        "prompt",
        "a LoRA is named as <lora:name> or <lora:name:0.8>",
    )
}

/// The first occurrence of `word` as a whole word, ignoring ASCII case.
pub(crate) fn find_word(text: &str, word: &str) -> Option<Range<usize>> {
    if word.is_empty() {
        return None;
    }
    let lowercase_text = text.to_ascii_lowercase();
    for (start, _) in lowercase_text.match_indices(&word.to_ascii_lowercase()) {
        let end = start + word.len();
        if !text[..start].ends_with(is_word_char) && !text[end..].starts_with(is_word_char) {
            return Some(start..end);
        }
    }
    None
}

fn is_word_char(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '-'
}

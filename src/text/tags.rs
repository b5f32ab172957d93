//! The files that a prompt may name: `<lora:name:0.8>`, and the words of textual inversions.

use std::ops::Range;

use crate::error::{Error, Result};

/// LoRAs' names and strengths.
pub(crate) type Tags = Vec<(String, f32)>;

/// The text without its LoRA tags, and the tags.
pub(crate) fn take_loras(text: &str) -> Result<(String, Tags)> {
    let mut pieces = text.split("<lora:");
    let (mut plain, mut loras) = (pieces.next().unwrap_or_default().to_owned(), Vec::new());
    for piece in pieces {
        let malformed = || Error::setting("prompt", "a LoRA is named as <lora:name> or <lora:name:0.8>");
        let (tag, rest) = piece.split_once('>').ok_or_else(malformed)?;
        let (name, strength) = tag.split_once(':').unwrap_or((tag, "1"));
        loras.push((name.to_owned(), strength.trim().parse().map_err(|_| malformed())?));
        plain.push_str(rest);
    }
    Ok((plain, loras))
}

/// Where `word` first stands in `text` by itself, in either ASCII case.
pub(crate) fn find_word(text: &str, word: &str) -> Option<Range<usize>> {
    let in_word = |c: char| c.is_alphanumeric() || "_-".contains(c);
    let alone = |at: &Range<usize>| {
        !at.is_empty() && !text[..at.start].ends_with(in_word) && !text[at.end..].starts_with(in_word)
    };
    text.to_ascii_lowercase().match_indices(&word.to_ascii_lowercase()).map(|(at, _)| at..at + word.len()).find(alone)
}

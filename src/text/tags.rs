//! References to files in a prompt, `<lora:name:0.8>` and textual inversions, and the syntax of
//! other programs that is not carried out.

use std::ops::Range;

use crate::error::{Error, Result};
use crate::weights::LoraStrength;

/// ComfyUI's way of naming a textual inversion.
const EMBEDDING_PREFIX: &str = "embedding:";

/// `<lora:name:strength>`.
#[derive(Debug, PartialEq)]
pub(crate) struct LoraTag {
    pub name: String,
    pub strength: LoraStrength,
}

impl LoraTag {
    /// Parses `name`, `name:both` or `name:text:denoiser`. The last two may be given as `te=` and
    /// `unet=`. A name may follow `|high_noise|`.
    fn parse(fields: &str) -> Option<Self> {
        // A colon before a separator is a drive letter's.
        let ends_name = |&(at, _): &(usize, &str)| !fields[at + 1..].starts_with(['\\', '/']);
        let end = fields.match_indices(':').find(ends_name);
        let (name, strengths) = fields.split_at(end.map_or(fields.len(), |(at, _)| at));
        let expert_name = name.strip_prefix("|high_noise|");
        let mut text = None;
        let mut denoiser = None;
        for (index, field) in strengths.split(':').skip(1).enumerate() {
            let (slot, number) = match (index, field.trim().split_once('=')) {
                (_, Some(("te", number))) => (&mut text, number),
                (_, Some(("unet", number))) => (&mut denoiser, number),
                (0, None) => (&mut text, field),
                (1, None) => (&mut denoiser, field),
                _ => return None,
            };
            *slot = Some(number.trim().parse().ok()?);
        }
        let text = text.unwrap_or(1.0);
        let strength = LoraStrength {
            text,
            denoiser: denoiser.unwrap_or(text),
            is_high_noise: expert_name.is_some(),
        };
        let name = expert_name.unwrap_or(name).to_owned();
        Some(Self { name, strength })
    }
}

/// The text without its LoRA tags, and the tags. Fails for a tag of any other kind.
pub(crate) fn take_loras(text: &str) -> Result<(String, Vec<LoraTag>)> {
    let mut pieces = text.split('<');
    let mut stripped = pieces.next().unwrap_or_default().to_owned();
    let mut loras = Vec::new();
    for piece in pieces {
        let (kind, fields) = piece.split_once(':').unwrap_or_default();
        let tag = fields.split_once('>');
        if ["lora", "lyco"]
            .iter()
            .any(|known| kind.trim().eq_ignore_ascii_case(known))
        {
            let (fields, rest) = tag.unwrap_or((fields, ""));
            let Some(lora) = LoraTag::parse(fields).filter(|_| tag.is_some()) else {
                let problem = format!(
                    "a LoRA is named as <lora:name>, <lora:name:0.8> or <lora:name:1:0.8>, and not \
                     as <{piece}"
                );
                return Err(Error::setting("prompt", problem));
            };
            loras.push(lora);
            stripped.push_str(rest);
        } else if tag.is_some()
            && !kind.is_empty()
            && kind.chars().all(|c| c.is_ascii_alphabetic())
            && fields.starts_with(char::is_alphanumeric)
        {
            return Err(unsupported(&format!("the tag <{kind}:…>")));
        } else {
            stripped.push('<');
            stripped.push_str(piece);
        }
    }
    Ok((stripped, loras))
}

/// A text's `embedding:name` references.
pub(crate) struct EmbeddingReferences<'a> {
    pub names: Vec<&'a str>,
    /// The text, with each reference cut down to its name.
    pub text: String,
    /// The text without them.
    pub rest: String,
}

impl<'a> EmbeddingReferences<'a> {
    pub fn of(text: &'a str) -> Self {
        let mut references = Self {
            names: Vec::new(),
            text: String::new(),
            rest: String::new(),
        };
        let mut position = 0;
        for (start, _) in text.to_ascii_lowercase().match_indices(EMBEDDING_PREFIX) {
            let after = &text[start + EMBEDDING_PREFIX.len()..];
            let ends_name = |c: char| c.is_whitespace() || ",:|()[]".contains(c);
            let name = after
                .split(ends_name)
                .next()
                .unwrap_or_default()
                .trim_end_matches('.');
            if start < position || name.is_empty() || text[..start].ends_with(is_word_char) {
                continue;
            }
            references.names.push(name);
            references.text.extend([&text[position..start], name]);
            references.rest.extend([&text[position..start], " "]);
            position = start + EMBEDDING_PREFIX.len() + name.len();
        }
        references.text.push_str(&text[position..]);
        references.rest.push_str(&text[position..]);
        references
    }
}

/// Fails for the syntax of AUTOMATIC1111, ComfyUI and their extensions that is not carried out.
pub(crate) fn check_syntax(text: &str) -> Result<()> {
    let words = || text.split(|c: char| !is_word_char(c) && c != '/');
    let is_wildcard = |word: &str| {
        let name = word
            .strip_prefix("__")
            .and_then(|rest| rest.strip_suffix("__"));
        name.is_some_and(|name| name.starts_with(char::is_alphanumeric))
    };
    let is_choice = |after: &str| {
        after
            .split_once('}')
            .is_some_and(|(within, _)| within.contains('|'))
    };
    if words().any(|word| word == "AND") {
        Err(unsupported("composing prompts with AND in capitals"))
    } else if let Some(wildcard) = words().find(|word| is_wildcard(word)) {
        Err(unsupported(&format!("the wildcard {wildcard}")))
    } else if text.split('{').skip(1).any(is_choice) {
        Err(unsupported("the random choice {a|b}"))
    } else {
        Ok(())
    }
}

fn unsupported(syntax: &str) -> Error {
    let problem = format!("{syntax} is not supported: if it is meant as text, use literal mode");
    Error::setting("prompt", problem)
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

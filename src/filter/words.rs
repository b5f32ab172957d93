//! Finding listed words in a prompt.
//!
//! Both become words between single spaces, so that a search for a substring finds whole words.

use unicode_normalization::UnicodeNormalization;

use super::blocked::Blocked;
use crate::error::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Letter,
    Digit,
    /// A word by itself: an emoji, or a character of a script that has no spaces.
    Single,
    Space,
    /// Or anything else that is not seen.
    Punctuation,
}

fn class_of(c: char) -> Class {
    match u32::from(c) {
        _ if c.is_whitespace() => Class::Space,
        // Thai and Lao; symbols; kana and Han; emoji and rare Han.
        0xE00..=0xEFF | 0x2600..=0x27BF | 0x3040..=0x9FFF | 0x1F300..=0x3FFFF => Class::Single,
        _ if c.is_numeric() => Class::Digit,
        _ if c.is_alphabetic() => Class::Letter,
        _ => Class::Punctuation,
    }
}

/// In lower case, without accents, and with a space before and after each word. Punctuation ends a
/// word, or else is left out.
fn normalize(text: &str, punctuation_splits: bool) -> String {
    let is_accent = |c: &char| ('\u{300}'..='\u{36F}').contains(c);
    let lower = text.nfkd().flat_map(char::to_lowercase);
    let mut words = String::from(" ");
    let mut previous = Class::Space;
    for c in lower.filter(|c| !is_accent(c)) {
        let class = class_of(c);
        if class == Class::Punctuation && !punctuation_splits {
            continue;
        }
        if (class != previous || class == Class::Single) && !words.ends_with(' ') {
            words.push(' ');
        }
        if !matches!(class, Class::Space | Class::Punctuation) {
            // Upper case has one sigma.
            words.push(if c == 'ς' { 'σ' } else { c });
        }
        previous = class;
    }
    if !words.ends_with(' ') {
        words.push(' ');
    }
    words
}

#[derive(Clone, Debug, Default)]
pub(crate) struct WordList {
    /// Each entry, and what to search for.
    patterns: Vec<(String, String)>,
}

impl WordList {
    pub fn new(entries: &[String]) -> Result<Self> {
        let mut patterns = Vec::new();
        for entry in entries {
            let words = normalize(entry, true);
            if words.trim().is_empty() {
                let problem = format!("the word {entry:?} has no letter or digit to look for");
                return Err(Error::setting("filter", problem));
            }
            let start = usize::from(entry.starts_with('*'));
            let end = words.len() - usize::from(entry.ends_with('*'));
            patterns.push((entry.clone(), words[start..end].to_owned()));
        }
        Ok(Self { patterns })
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Fails if `text` has one of the words.
    pub fn check(&self, text: &str) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let readings = [true, false].map(|splits| normalize(text, splits));
        for (word, pattern) in &self.patterns {
            if readings.iter().any(|reading| reading.contains(pattern)) {
                return Err(Error::Blocked(Blocked::Prompt { word: word.clone() }));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(entries: &[&str]) -> WordList {
        WordList::new(&Vec::from_iter(entries.iter().map(|&entry| entry.into()))).unwrap()
    }

    #[test]
    fn words_match_whole_however_they_are_written() {
        let list = list(&["ash", "red lava", "flam*", "溶岩", "Straße", "🔥", "λάβας"]);
        for text in [
            "ASH",
            "grey,ash.",
            "ash2",
            "a.s.h",
            "a\u{200B}sh",
            "ａｓｈ",
            "ásh",
            "𝐚𝐬𝐡",
            "石ash",
            "red\n  lava",
            "red_lava",
            "flaming",
            "赤い溶岩の壁",
            "straße",
            "hot🔥",
            "ΛΑΒΑΣ",
        ] {
            assert!(list.check(text).is_err(), "{text}");
        }
        for text in [
            "washed ashlar",
            "a shed",
            "red wall, lava",
            "inflamed",
            "岩",
            "",
        ] {
            assert!(list.check(text).is_ok(), "{text}");
        }
        assert!(WordList::new(&["**".into()]).is_err());
    }

    #[test]
    fn an_entry_is_found_in_any_text_that_has_it_between_spaces() {
        let mut rng = fastrand::Rng::with_seed(6);
        let mut text = |max_len| {
            let len = rng.usize(0..max_len);
            let any = |_| {
                let last = *rng.choice(&['\u{7F}', '\u{500}', char::MAX]).unwrap();
                rng.char('\0'..=last)
            };
            String::from_iter((0..len).map(any))
        };
        for _ in 0..3000 {
            let entry = text(6);
            if let Ok(list) = WordList::new(std::slice::from_ref(&entry)) {
                let prompt = format!("{} {entry} {}", text(20), text(20));
                assert!(list.check(&prompt).is_err(), "{entry:?} in {prompt:?}");
            }
        }
    }
}

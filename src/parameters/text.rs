//! Writing and parsing the text: the prompt, any negative prompt, and a line of fields.

use std::fmt::{self, Display};
use std::str::FromStr;

use strum::VariantArray;

use super::keys::{PictureRole, VERSION_PREFIX};
use crate::error::{Error, Result};

const NEGATIVE_MARK: &str = "Negative prompt:";
/// The keys under which prompts are repeated if their lines would not be read back as they are.
const EXACT_KEYS: [&str; 2] = ["Exact prompt", "Exact negative prompt"];

/// The settings in a [PNG](crate::picture::parameters) of ours, of AUTOMATIC1111's or of their kin's.
///
/// ```
/// let text = "a cat\nSteps: 20, Sampler: Euler a, CFG scale: 7, Seed: 5, Size: 512x768";
/// let parameters: rushlight::Parameters = text.parse()?;
/// assert_eq!(parameters.get("Seed"), Some("5"));
/// assert!(parameters.options().contains(&("height".into(), Some("768".into()))));
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parameters {
    /// The prompt.
    pub prompt: String,
    /// The negative prompt.
    pub negative_prompt: String,
    pub(super) fields: Vec<(String, String)>,
}

impl Parameters {
    /// The value of a field, such as `Seed`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.all(key).first().copied()
    }

    /// Whether this program wrote them.
    pub fn is_ours(&self) -> bool {
        let version = self.get("Version");
        version.is_some_and(|version| version.starts_with(VERSION_PREFIX))
    }

    pub(super) fn all(&self, key: &str) -> Vec<&str> {
        let matching = self.fields.iter().filter(|(own, _)| own == key);
        matching.map(|(_, value)| value.as_str()).collect()
    }

    pub(crate) fn add(&mut self, key: &str, value: impl Display) {
        self.fields.push((key.into(), value.to_string()));
    }

    pub(crate) fn add_some(&mut self, key: &str, value: Option<impl Display>) {
        if let Some(value) = value {
            self.add(key, value);
        }
    }

    /// Leaves an empty text out.
    pub(crate) fn add_text(&mut self, key: &str, text: &str) {
        self.add_some(key, Some(text).filter(|text| !text.is_empty()));
    }

    pub(crate) fn add_switch(&mut self, key: &str, is_on: bool) {
        self.add_some(key, is_on.then_some(true));
    }

    /// Warns of what `remade` was made with that is not what these were, though the options are.
    pub(crate) fn warn_of_differences(&self, remade: &Self) {
        let hashes = PictureRole::VARIANTS.iter().map(|role| role.hash_key());
        for key in hashes.chain(["Model hash".into(), "Device".into()]) {
            let [was, is] = [self, remade].map(|parameters| parameters.all(&key).join(" "));
            if self.is_ours() && !was.is_empty() && was != is {
                tracing::warn!("the picture may not be the same: {key} was {was:?}, and is {is:?}");
            }
        }
    }
}

/// Readers split at commas and colons, except within a JSON string.
fn quoted(value: &str) -> String {
    let is_special = |c: char| c.is_control() || [',', ':', '"'].contains(&c);
    if value.contains(is_special) || value.trim() != value {
        serde_json::json!(value).to_string()
    } else {
        value.into()
    }
}

impl Display for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.prompt)?;
        if !self.negative_prompt.is_empty() {
            writeln!(f, "{NEGATIVE_MARK} {}", self.negative_prompt)?;
        }
        let field = |key: &str, value: &str| format!("{key}: {}", quoted(value));
        let mut fields = Vec::from_iter(self.fields.iter().map(|(key, value)| field(key, value)));
        let prompts = [&self.prompt, &self.negative_prompt];
        if self.prompt.contains(NEGATIVE_MARK) || prompts.iter().any(|text| text.contains('\0')) {
            fields.extend(
                EXACT_KEYS
                    .iter()
                    .zip(prompts)
                    .map(|(key, text)| field(key, text)),
            );
        }
        f.write_str(&fields.join(", "))
    }
}

/// A field's value, and what follows it.
fn split_value(text: &str) -> (String, &str) {
    let mut strings = serde_json::Deserializer::from_str(text).into_iter::<String>();
    if text.starts_with('"')
        && let Some(Ok(value)) = strings.next()
    {
        return (value, &text[strings.byte_offset()..]);
    }
    let (value, rest) = text.split_once(',').unwrap_or((text, ""));
    (value.trim().into(), rest)
}

fn parse_fields(mut line: &str) -> Vec<(String, String)> {
    let mut fields = Vec::new();
    while let Some((before, after)) = line.split_once(':') {
        let key = before.rsplit(',').next().unwrap_or(before).trim();
        let (value, rest) = split_value(after.trim_start());
        fields.push((key.into(), value));
        line = rest;
    }
    fields
}

/// The prompt and the negative prompt.
fn split_prompts(lines: &str) -> [&str; 2] {
    let (prompt, negative) = match lines.strip_prefix(NEGATIVE_MARK) {
        Some(negative) => ("", negative),
        None => lines
            .split_once(&format!("\n{NEGATIVE_MARK}"))
            .unwrap_or((lines, "")),
    };
    [prompt, negative.strip_prefix(' ').unwrap_or(negative)]
}

impl FromStr for Parameters {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // Some programs add lines after the fields.
        let ends = text.match_indices('\n').map(|(end, _)| end + 1);
        let mut starts = [0].into_iter().chain(ends);
        let Some(start) = starts.rfind(|&start| text[start..].starts_with("Steps: ")) else {
            let problem = "the text has no line of settings that starts with \"Steps:\"";
            return Err(Error::setting("parameters", problem));
        };
        let mut parameters = Self {
            fields: parse_fields(text[start..].lines().next().unwrap_or_default()),
            ..Self::default()
        };
        let mut prompts = split_prompts(&text[..start.saturating_sub(1)]).map(String::from);
        for (prompt, key) in prompts.iter_mut().zip(EXACT_KEYS) {
            match parameters.get(key) {
                Some(exact) => *prompt = exact.into(),
                None if parameters.is_ours() => {}
                None => *prompt = prompt.trim().replace("\r\n", "\n"),
            }
        }
        parameters
            .fields
            .retain(|(key, _)| !EXACT_KEYS.contains(&key.as_str()));
        [parameters.prompt, parameters.negative_prompt] = prompts;
        Ok(parameters)
    }
}

//! A tokenizer whose special tokens can be switched off for a player's text.

use crate::error::{Error, Result};

pub(crate) struct Tokenizer {
    /// Knows no special tokens.
    pub(super) inner: tokenizers::Tokenizer,
    pub(super) specials: Vec<(String, u32)>,
    /// The tokens that begin and end a text, or a turn of a chat.
    pub start: u32,
    pub end: u32,
}

impl Tokenizer {
    /// Ids for `text`, with nothing added. Unless `literal`, it may spell out special tokens.
    pub fn encode(&self, text: &str, literal: bool) -> Result<Vec<u32>> {
        self.encode_around(text, if literal { &[] } else { &self.specials })
    }

    fn encode_around(&self, text: &str, specials: &[(String, u32)]) -> Result<Vec<u32>> {
        let Some(at) = specials.iter().position(|(name, _)| text.contains(name)) else {
            let encoding = self.inner.encode_fast(text, false).map_err(|error| Error::setting("prompt", error))?;
            return Ok(encoding.get_ids().to_vec());
        };
        let pieces = text.split(&specials[at].0).map(|piece| self.encode_around(piece, &specials[at + 1..]));
        Ok(pieces.collect::<Result<Vec<_>>>()?.join(&specials[at].1))
    }
}

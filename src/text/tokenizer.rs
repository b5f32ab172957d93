//! A tokenizer whose special tokens can be switched off for untrusted text.

use crate::error::{Error, Result};

pub(super) type Encode =
    Box<dyn Fn(&str) -> tokenizers::Result<tokenizers::Encoding> + Send + Sync>;

pub(super) struct SpecialToken {
    text: &'static str,
    pub id: u32,
}

impl SpecialToken {
    pub fn new(text: &'static str, id: u32) -> Self {
        Self { text, id }
    }
}

pub(crate) struct Tokenizer {
    /// It knows no special tokens.
    pub(super) encode: Encode,
    pub(super) special_tokens: Vec<SpecialToken>,
    /// The token that starts a text or a chat message.
    pub start: u32,
    /// The token that ends a text or a chat message.
    pub end: u32,
}

impl Tokenizer {
    /// The ids of `text`, with no tokens added. Unless `literal`, special tokens are recognised.
    pub fn encode(&self, text: &str, literal: bool) -> Result<Vec<u32>> {
        if literal {
            self.encode_plain(text)
        } else {
            self.encode_with_special_tokens(text, &self.special_tokens)
        }
    }

    fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = (self.encode)(text).map_err(|error| Error::setting("prompt", error))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Splits `text` at the first of `tokens`, and each piece at the others.
    fn encode_with_special_tokens(&self, text: &str, tokens: &[SpecialToken]) -> Result<Vec<u32>> {
        let Some((token, others)) = tokens.split_first() else {
            return self.encode_plain(text);
        };
        let mut pieces = Vec::new();
        for piece in text.split(token.text) {
            pieces.push(self.encode_with_special_tokens(piece, others)?);
        }
        Ok(pieces.join(&token.id))
    }
}

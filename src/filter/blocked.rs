//! What a filter withheld.

use std::fmt;

/// Why a [filter](crate::Filter) withheld a result.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Blocked {
    /// The prompt has a listed word. Nothing was generated.
    #[non_exhaustive]
    Prompt {
        /// The entry of the word list.
        word: String,
    },
    /// The classifier flagged a picture.
    #[non_exhaustive]
    Picture {
        /// The picture's seed.
        seed: u64,
        /// The likeliest of the blocked labels. The safety checker's is "nsfw".
        label: String,
        /// The blocked labels' probability, or by how much the safety checker's threshold is passed.
        score: f32,
    },
}

impl fmt::Display for Blocked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Prompt { word } => write!(f, "the filter blocked the prompt, for {word:?}"),
            Self::Picture { seed, label, score } => write!(
                f,
                "the filter blocked the picture of seed {seed}, as {label:?} with a score of {score:.3}"
            ),
        }
    }
}

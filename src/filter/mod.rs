//! The filter for players' prompts: a word list, and a picture classifier.

mod blocked;
mod labels;
mod settings;
mod words;

pub use blocked::Blocked;
pub use settings::Filter;

pub(crate) use labels::LabelRule;
pub(crate) use words::WordList;

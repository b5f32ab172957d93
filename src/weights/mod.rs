//! From files to named weights.
//!
//! Nothing here reads a weight's values until asked: opening a model parses its headers and maps
//! its files. Networks ask for weights by their diffusers names, whatever the file calls them.

mod baked;
mod blocks;
mod bytes;
mod checkpoint;
mod component;
mod convert;
#[cfg(feature = "demo")]
mod demo;
mod encoding;
mod file;
mod folder;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod library;
mod lora;
mod names;
mod params;
mod pickle;
mod precision;
mod safetensors;
mod source;
#[cfg(test)]
mod tests;
mod torch;
mod weight;

pub(crate) use baked::{Baked, BakedPrompt, Contents as BakedContents, fingerprints};
pub(crate) use bytes::Bytes;
pub(crate) use checkpoint::{Checkpoint, Part};
pub(crate) use component::{Component, Preparing, Vocabulary};
pub(crate) use convert::Conversion;
pub(crate) use encoding::Encoding;
pub(crate) use library::{Inversion, Library};
pub(crate) use lora::Lora;
pub(crate) use params::Params;
pub use source::ModelSource;
pub(crate) use weight::{Delta, Stored, Weight, WeightId};

/// A file's tensors by name.
type Tensors = std::collections::BTreeMap<String, Weight>;

/// What a parser finds wrong with a file. The caller adds which file.
type Parsed<T> = Result<T, String>;

/// A shape's number of values, unless it is absurd. A length of zero does not excuse the others, so that no
/// partial product of a shape that passes can overflow.
fn checked_count(dims: &[usize]) -> Option<usize> {
    dims.iter().try_fold(8usize, |bytes, &length| bytes.checked_mul(length.max(1))).map(|_| dims.iter().product())
}

const CUT_SHORT: &str = "the file is cut short, or declares sizes beyond its end: download it again";

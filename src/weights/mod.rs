//! Loading weights from files, folders and the Hugging Face hub.
//!
//! Opening a model only parses headers and memory-maps files. No tensor data is read until it is
//! needed. Networks request weights by their diffusers names, whatever the file calls them.

mod adapters;
mod architecture;
mod baked;
mod blocks;
mod bytes;
mod checkpoint;
mod component;
mod convert;
#[cfg(feature = "demo")]
mod demo;
mod diffusers;
mod embedded;
mod encoding;
mod fingerprint;
mod folder;
mod formats;
#[cfg(feature = "hub")]
mod hub;
mod mapping;
mod marks;
mod metadata;
mod names;
mod params;
mod part;
mod precision;
mod schema;
#[cfg(unix)]
mod sigbus;
mod source;
mod synthetic;
mod tensor_map;
#[cfg(test)]
mod tests;
mod vocabulary;
mod weight;
#[cfg(windows)]
mod working_set;

pub(crate) use adapters::{
    AdapterFiles, AdapterFolder, ControlLora, LoraSet, LoraStrength, TextualInversion,
};
pub(crate) use baked::{BakedHeader, BakedPrompt, BakedPrompts, BakedTensors};
pub(crate) use bytes::Bytes;
pub(crate) use checkpoint::Checkpoint;
pub(crate) use component::{Component, LoadOptions};
pub(crate) use convert::Conversion;
pub(crate) use embedded::SurfaceWeights;
pub(crate) use encoding::Encoding;
pub(crate) use fingerprint::fingerprints;
#[cfg(fuzzing)]
pub(crate) use formats::read as read_file;
pub(crate) use mapping::SourceFiles;
pub(crate) use marks::Marks;
pub(crate) use params::Params;
pub(crate) use part::Part;
pub(crate) use schema::Schema;
pub use source::ModelSource;
pub(crate) use synthetic::{Shapes, SyntheticWeights};
pub(crate) use vocabulary::Vocabulary;
pub(crate) use weight::{LoraDelta, StoredMatrix, Weight, WeightId};

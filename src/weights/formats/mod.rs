//! Parsers and header writers for the weight file formats: safetensors, GGUF and PyTorch.

mod common;
pub(super) mod gguf;
mod pickle;
mod reader;
pub(super) mod safetensors;
mod scales;
mod torch;

pub(super) use common::{METADATA_KEY, TensorSpec, WeightFile};
pub(crate) use reader::read;

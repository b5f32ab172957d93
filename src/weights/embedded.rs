//! The weights of the surface network, which every build embeds.

use super::bytes::Bytes;
use super::formats;
use super::names::Slice;
use super::params::Store;
use super::tensor_map::TensorMap;
use super::weight::Weight;
use crate::error::{Error, Result};

const LABEL: &str = "the surface network";
static FILE: &[u8] = include_bytes!("../../assets/surface/model.safetensors");

pub(crate) struct SurfaceWeights(TensorMap);

impl SurfaceWeights {
    pub fn open() -> Result<Self> {
        let file = formats::read(LABEL, &Bytes::from_buffer(FILE))?;
        Ok(Self(file.tensors))
    }
}

impl Store for SurfaceWeights {
    fn label(&self) -> &str {
        LABEL
    }

    fn find(&self, name: &str) -> Result<(Weight, Slice)> {
        let missing = || Error::model(LABEL, format!("the tensor {name} is missing"));
        Ok((self.0.get(name).ok_or_else(missing)?.clone(), Slice::Whole))
    }
}

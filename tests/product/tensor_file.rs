//! Changing the tensors and the header of a safetensors file.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use rushlight::candle_core::{Device, Tensor, safetensors};

use crate::support::{Sandbox, demo_folder};

#[derive(Clone, Default)]
pub struct TensorFile {
    pub tensors: BTreeMap<String, Tensor>,
    header: HashMap<String, String>,
}

impl TensorFile {
    pub fn read(path: impl AsRef<Path>) -> Self {
        Self {
            tensors: safetensors::load(path, &Device::Cpu)
                .unwrap()
                .into_iter()
                .collect(),
            header: HashMap::new(),
        }
    }

    /// The demo model's UNet, as a single file with no JSON has it.
    pub fn demo_unet() -> Self {
        let path = demo_folder().join("unet/diffusion_pytorch_model.safetensors");
        Self::read(path).renamed(|name| Some(format!("model.diffusion_model.{name}")))
    }

    /// `rename` gives `None` to leave a tensor out.
    pub fn renamed(mut self, rename: impl Fn(&str) -> Option<String>) -> Self {
        let tensors = self.tensors.into_iter();
        self.tensors = tensors
            .filter_map(|(name, tensor)| Some((rename(&name)?, tensor)))
            .collect();
        self
    }

    pub fn with(mut self, name: &str, dims: &[usize], values: &[f32]) -> Self {
        let tensor = Tensor::from_slice(values, dims, &Device::Cpu).unwrap();
        self.tensors.insert(name.into(), tensor);
        self
    }

    pub fn with_header(mut self, key: &str, value: &str) -> Self {
        self.header.insert(key.into(), value.into());
        self
    }

    pub fn write(&self, sandbox: &Sandbox, name: &str) {
        let bytes = ::safetensors::serialize(&self.tensors, Some(self.header.clone()));
        sandbox.write(name, bytes.unwrap());
    }
}

//! The demo model's folder, inside the binary.

use super::Bytes;
use super::folder::Files;
use crate::error::{Error, Result};

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_bytes!(concat!("../../assets/demo/textures/", $name)))),*]
    };
}

static TEXTURES: &[(&str, &[u8])] = embed![
    "scheduler/scheduler_config.json",
    "text_encoder/config.json",
    "text_encoder/model.safetensors",
    "tokenizer/merges.txt",
    "tokenizer/vocab.json",
    "unet/config.json",
    "unet/diffusion_pytorch_model.safetensors",
    "vae/config.json",
    "vae/diffusion_pytorch_model.safetensors",
];

pub(super) struct Embedded(Vec<String>);

impl Embedded {
    pub fn textures() -> Self {
        Self(TEXTURES.iter().map(|file| file.0.to_owned()).collect())
    }
}

impl Files for Embedded {
    fn label(&self, name: &str) -> String {
        format!("the demo model {name}").trim_end().to_owned()
    }

    fn names(&self) -> &[String] {
        &self.0
    }

    fn open(&self, name: &str) -> Result<Bytes> {
        let file = TEXTURES.iter().find(|file| file.0 == name);
        file.map(|file| Bytes::held(file.1)).ok_or_else(|| Error::model(self.label(name), "no such file"))
    }
}

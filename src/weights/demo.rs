//! The demo models' folders, inside the binary.

use super::Bytes;
use super::folder::Files;
use crate::error::{Error, Result};

type Embedded = &'static [(&'static str, &'static [u8])];

macro_rules! embed {
    ($folder:literal: $($name:literal),*) => {
        &[$(($name, include_bytes!(concat!("../../assets/demo/", $folder, "/", $name)))),*]
    };
}

static COMMON: Embedded = embed!["textures":
    "text_encoder/config.json", "text_encoder/model.safetensors", "tokenizer/merges.txt", "tokenizer/vocab.json",
    "vae/config.json", "vae/diffusion_pytorch_model.safetensors"
];
static TEXTURES: Embedded = embed!["textures":
    "scheduler/scheduler_config.json", "unet/config.json", "unet/diffusion_pytorch_model.safetensors"
];
static MATERIALS: Embedded = embed!["materials":
    "model_index.json", "scheduler/scheduler_config.json", "unet/config.json", "unet/diffusion_pytorch_model.safetensors"
];

#[derive(Clone, Copy, Debug)]
pub(super) enum Demo {
    Textures,
    Materials,
}

impl Demo {
    pub fn files(self) -> impl Files {
        let own = match self {
            Self::Textures => TEXTURES,
            Self::Materials => MATERIALS,
        };
        let (names, contents) = COMMON.iter().chain(own).map(|&(name, bytes)| (name.to_owned(), bytes)).unzip();
        Folder { names, contents }
    }
}

struct Folder {
    names: Vec<String>,
    contents: Vec<&'static [u8]>,
}

impl Files for Folder {
    fn label(&self, name: &str) -> String {
        format!("the demo model {name}").trim_end().to_owned()
    }

    fn names(&self) -> &[String] {
        &self.names
    }

    fn open(&self, name: &str) -> Result<Bytes> {
        let index = self.names.iter().position(|known| known == name);
        index
            .map(|index| Bytes::held(self.contents[index]))
            .ok_or_else(|| Error::model(self.label(name), "no such file"))
    }
}

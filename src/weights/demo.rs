//! The folders of the demo models, embedded in the binary.

use super::bytes::Bytes;
use super::folder::Folder;
use crate::error::{Error, Result};

/// The name and contents of each file.
type EmbeddedFiles = &'static [(&'static str, &'static [u8])];

macro_rules! embed {
    ($folder:literal: $($name:literal,)*) => {
        &[$(($name, include_bytes!(concat!("../../assets/demo/", $folder, "/", $name)))),*]
    };
}

static SHARED_FILES: EmbeddedFiles = embed!["textures":
    "text_encoder/config.json",
    "text_encoder/model.safetensors",
    "tokenizer/merges.txt",
    "tokenizer/vocab.json",
    "vae/config.json",
    "vae/diffusion_pytorch_model.safetensors",
];
static TEXTURES_FILES: EmbeddedFiles = embed!["textures":
    "scheduler/scheduler_config.json",
    "unet/config.json",
    "unet/diffusion_pytorch_model.safetensors",
];
static MATERIALS_FILES: EmbeddedFiles = embed!["materials":
    "model_index.json",
    "scheduler/scheduler_config.json",
    "unet/config.json",
    "unet/diffusion_pytorch_model.safetensors",
];

#[derive(Clone, Copy, Debug)]
pub(super) enum DemoModel {
    Textures,
    Materials,
}

impl DemoModel {
    pub fn folder(self) -> impl Folder {
        let model_files = match self {
            Self::Textures => TEXTURES_FILES,
            Self::Materials => MATERIALS_FILES,
        };
        let mut folder = EmbeddedFolder::default();
        for &(name, contents) in SHARED_FILES.iter().chain(model_files) {
            folder.file_names.push(name.to_owned());
            folder.contents.push(contents);
        }
        folder
    }
}

#[derive(Default)]
struct EmbeddedFolder {
    file_names: Vec<String>,
    /// In the order of `file_names`.
    contents: Vec<&'static [u8]>,
}

impl Folder for EmbeddedFolder {
    fn label(&self, name: &str) -> String {
        format!("the demo model {name}").trim_end().to_owned()
    }

    fn file_names(&self) -> &[String] {
        &self.file_names
    }

    fn open(&self, name: &str) -> Result<Bytes> {
        match self.file_names.iter().position(|file| file == name) {
            Some(index) => Ok(Bytes::from_buffer(self.contents[index])),
            None => Err(Error::model(self.label(name), "no such file")),
        }
    }
}

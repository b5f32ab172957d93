//! A model card: the JSON that names a model's files and capabilities.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::abi;
use super::error::{Result, invalid_parameter};
use crate::{ControlType, Engine, EngineBuilder};

const MARIGOLD_MODE: &str = "marigold_intrinsics";

const MAX_CARD_BYTES: u64 = 1 << 20;

/// The keys under `model` that NVIGI's cards have for people to read.
const NOTE_KEYS: &[&str] = &["ext", "notes", "file"];

type PartSetter = fn(EngineBuilder, PathBuf) -> EngineBuilder;

/// The keys under `model` that name a separate part.
const PARTS: &[(&str, PartSetter)] = &[
    ("denoiser", EngineBuilder::diffusion_model),
    (
        "high_noise_denoiser",
        EngineBuilder::high_noise_diffusion_model,
    ),
    ("vae", EngineBuilder::vae),
    ("llm", EngineBuilder::llm),
    ("llm_vision", EngineBuilder::llm_vision),
    ("clip_l", EngineBuilder::clip_l),
    ("clip_g", EngineBuilder::clip_g),
    ("t5xxl", EngineBuilder::t5xxl),
    ("tokenizer", EngineBuilder::tokenizer),
    ("clip_vision", EngineBuilder::clip_vision),
    ("upscaler", EngineBuilder::upscale_model),
    ("taesd", EngineBuilder::taesd),
    ("control_net", EngineBuilder::control_net),
    ("baked", EngineBuilder::baked),
    ("materials_model", EngineBuilder::materials_model),
    ("normals_model", EngineBuilder::normals_model),
    ("depth_model", EngineBuilder::depth_model),
    ("filter", EngineBuilder::filter),
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct CardJson {
    name: Option<String>,
    vram: usize,
    mode: Option<String>,
    capabilities: Capabilities,
    model: Model,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Capabilities {
    reference_image_editing: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    local_files: Vec<String>,
    taesd_preview_only: bool,
    control_type: Option<String>,
    #[serde(flatten)]
    files: Map<String, Value>,
}

pub struct ModelCard {
    json: CardJson,
    /// The folders that are searched for its files, in order. They are absolute, so that no path is
    /// taken for a hub name.
    folders: Vec<PathBuf>,
}

impl ModelCard {
    pub fn parse(text: &str, folders: Vec<PathBuf>) -> std::result::Result<Self, String> {
        // Through a map, since serde would accept an array for a struct.
        let fields: Map<String, Value> =
            serde_json::from_str(text).map_err(|error| error.to_string())?;
        let json = CardJson::deserialize(fields).map_err(|error| error.to_string())?;
        let card = Self { json, folders };

        for (key, value) in &card.json.model.files {
            let names_file = key == card.main_key() || PARTS.iter().any(|(part, _)| part == key);
            if names_file && !value.is_string() && !value.is_null() {
                return Err(format!("model.{key} is not a string"));
            }
            if !names_file && !NOTE_KEYS.contains(&key.as_str()) && !value.is_null() && value != ""
            {
                return Err(format!(
                    "model.{key} is not a key that this kind of card has"
                ));
            }
        }
        if card.json.model.control_type.is_some() && card.control_type().is_none() {
            return Err("model.control_type is not a kind of control picture".into());
        }
        Ok(card)
    }

    pub fn read(file: &Path, folders: Vec<PathBuf>) -> Result<Self> {
        let broken = |reason: String| {
            invalid_parameter(format!("the card {} is broken: {reason}", file.display()))
        };
        let text = crate::read_text(file, MAX_CARD_BYTES);
        let text = text.map_err(|error| broken(error.to_string()))?;
        Self::parse(&text, folders).map_err(broken)
    }

    pub fn name(&self) -> &str {
        self.json.name.as_deref().unwrap_or("unknown")
    }

    pub fn vram_mb(&self) -> usize {
        self.json.vram
    }

    pub fn is_marigold(&self) -> bool {
        self.json.mode.as_deref() == Some(MARIGOLD_MODE)
    }

    pub fn supports_editing(&self) -> bool {
        self.json.capabilities.reference_image_editing
    }

    pub fn has_materials_model(&self) -> bool {
        self.file_name("materials_model").is_some()
    }

    /// What the control pictures of its union ControlNet show.
    pub fn control_type(&self) -> Option<ControlType> {
        self.json.model.control_type.as_ref()?.parse().ok()
    }

    /// The key under `model` that names the main file.
    fn main_key(&self) -> &'static str {
        if self.is_marigold() {
            MARIGOLD_MODE
        } else {
            "diffusion"
        }
    }

    fn file_name(&self, key: &str) -> Option<&str> {
        let name = self.json.model.files.get(key)?.as_str()?;
        (!name.is_empty()).then_some(name)
    }

    /// Finds a file that the card, or a request, names.
    pub fn locate(&self, name: &str) -> Result<PathBuf> {
        for folder in &self.folders {
            let path = folder.join(name);
            if path.exists() {
                return Ok(path);
            }
        }
        let expected = self.folders[0].join(name);
        Err(invalid_parameter(format!(
            "{} is not there: download it",
            expected.display()
        )))
    }

    /// A builder with all of the card's files. Fails if one is missing.
    pub fn builder(&self) -> Result<EngineBuilder> {
        for name in &self.json.model.local_files {
            self.locate(name)?;
        }
        let main_key = self.main_key();
        let Some(main_file) = self.file_name(main_key) else {
            return Err(invalid_parameter(format!(
                "the card has no model.{main_key}"
            )));
        };
        let mut builder = Engine::builder(self.locate(main_file)?)
            .taesd_preview_only(self.json.model.taesd_preview_only);
        for (key, set_part) in PARTS {
            if let Some(name) = self.file_name(key) {
                builder = set_part(builder, self.locate(name)?);
            }
        }
        Ok(builder)
    }

    /// Its `ModelFlags`.
    pub fn flags(&self) -> u32 {
        let mut flags = 0;
        if self.is_marigold() {
            flags |= abi::FLAG_MATERIAL_MAPS;
        } else {
            flags |= abi::FLAG_TEXT_TO_IMAGE | abi::FLAG_IMAGE_TO_IMAGE;
            if self.supports_editing() {
                flags |= abi::FLAG_REFERENCE_EDITING;
            }
        }
        if self.builder().is_err() {
            flags |= abi::FLAG_REQUIRES_DOWNLOAD;
        }
        flags
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_key_under_model_is_refused_by_name() {
        let card = r#"{"model":{"diffusion":"a","controlnet":"b"}}"#;
        let error = ModelCard::parse(card, vec!["/".into()]).err().unwrap();
        assert!(error.contains("model.controlnet"), "{error}");
    }

    #[test]
    fn a_corrupted_card_is_rejected_or_read_and_never_panics() {
        let valid = concat!(
            r#"{"name":"é","vram":6000,"mode":"x","#,
            r#""capabilities":{"reference_image_editing":true},"#,
            r#""model":{"diffusion":"a","vae":"b","local_files":["c"],"file":{"command":"d"}}}"#,
        );
        let card = ModelCard::parse(valid, vec!["/".into()]).unwrap();
        assert!(card.supports_editing());

        let replacements: Vec<char> = "{}[]\",:-9e\0\\".chars().collect();
        let mut rng = fastrand::Rng::with_seed(5);
        let mut rejected = 0;
        for _ in 0..2000 {
            let mut text: Vec<char> = valid.chars().collect();
            let index = rng.usize(..text.len());
            text[index] = *rng.choice(&replacements).unwrap();
            match ModelCard::parse(&String::from_iter(text), vec!["/no/such/folder".into()]) {
                Ok(card) => assert_eq!(card.flags() & abi::FLAG_REQUIRES_DOWNLOAD, 1),
                Err(_) => rejected += 1,
            }
        }
        assert!((200..1900).contains(&rejected), "{rejected}");
    }
}

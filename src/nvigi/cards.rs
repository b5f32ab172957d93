//! The model repository: finding cards, reading them, and listing them for a host.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};
use uuid::Uuid;

use super::abi::{self, CommonCapabilitiesAndRequirements, CommonCreationParameters, Text};
use super::{Outcome, chain, invalid};
use crate::{DeviceKind, Engine, EngineBuilder};

const FOLDER: &str = "nvigi.plugin.sd.ggml";
const FILE: &str = "nvigi.model.config.json";
const MARIGOLD: &str = "marigold_intrinsics";

type SetPart = fn(EngineBuilder, PathBuf) -> EngineBuilder;

/// The keys under `model` that name a part, beside the model's own.
const PARTS: &[(&str, SetPart)] = &[
    ("denoiser", EngineBuilder::diffusion_model),
    ("vae", EngineBuilder::vae),
    ("llm", EngineBuilder::llm),
    ("clip_l", EngineBuilder::clip_l),
    ("clip_g", EngineBuilder::clip_g),
    ("t5xxl", EngineBuilder::t5xxl),
    ("taesd", EngineBuilder::taesd),
    ("control_net", EngineBuilder::control_net),
    ("baked", EngineBuilder::baked),
    ("materials_model", EngineBuilder::materials_model),
    ("normals_model", EngineBuilder::normals_model),
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Json {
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
    #[serde(flatten)]
    files: Map<String, Value>,
}

pub struct Card {
    json: Json,
    /// Where its files may be, in the order of the search. They are absolute, so that none is taken for a hub name.
    folders: Vec<PathBuf>,
}

impl Card {
    fn parse(text: &str, folders: Vec<PathBuf>) -> Result<Self, String> {
        // Through a map, since serde would take an array for a struct.
        let fields: Map<String, Value> = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let card = Self { json: Json::deserialize(fields).map_err(|error| error.to_string())?, folders };
        let is_text =
            |key: &&str| card.json.model.files.get(*key).is_none_or(|name| name.is_string() || name.is_null());
        let wrong = card.keys().find(|key| !is_text(key));
        wrong.map_or(Ok(card), |key| Err(format!("model.{key} is not a string")))
    }

    fn read(file: &Path, folders: Vec<PathBuf>) -> Outcome<Self> {
        let bytes = std::fs::read(file).map_err(|error| error.to_string());
        let card = bytes.and_then(|bytes| Self::parse(&encoding_rs::UTF_8.decode(&bytes).0, folders));
        card.map_err(|why| invalid(format!("the card {} is broken: {why}", file.display())))
    }

    /// The card that a host names.
    pub unsafe fn named(kind: DeviceKind, common: &CommonCreationParameters) -> Outcome<Self> {
        // SAFETY: the texts are the host's.
        let ((root, guid), json) = unsafe { (wanted(common)?, chain::text("modelCardJSON", common.model_card_json)?) };
        match (root, guid, json) {
            (Some(root), Some(guid), _) => {
                let found = search(&root, kind, Some(guid)).into_values().next();
                found.ok_or_else(|| invalid(format!("{} has no card for {guid}", root.join(FOLDER).display())))?.1
            }
            (None, Some(_), _) => Err(invalid("utf8PathToModels is null")),
            (root, None, Some(json)) => Self::parse(json, vec![root.map_or_else(|| absolute("."), Ok)?])
                .map_err(|why| invalid(format!("modelCardJSON is broken: {why}"))),
            (_, None, None) => Err(invalid("no model is named: set modelGUID or modelCardJSON")),
        }
    }

    pub fn is_marigold(&self) -> bool {
        self.json.mode.as_deref() == Some(MARIGOLD)
    }

    pub fn edits(&self) -> bool {
        self.json.capabilities.reference_image_editing
    }

    pub fn makes_textures(&self) -> bool {
        self.name_under("materials_model").is_some()
    }

    fn main_key(&self) -> &'static str {
        if self.is_marigold() { MARIGOLD } else { "diffusion" }
    }

    fn keys(&self) -> impl Iterator<Item = &'static str> + use<> {
        std::iter::once(self.main_key()).chain(PARTS.iter().map(|part| part.0))
    }

    fn name_under(&self, key: &str) -> Option<&str> {
        self.json.model.files.get(key)?.as_str().filter(|name| !name.is_empty())
    }

    /// Where a file that the card, or a request, names is.
    pub fn locate(&self, name: &str) -> Outcome<PathBuf> {
        let found = self.folders.iter().map(|folder| folder.join(name)).find(|path| path.exists());
        found.ok_or_else(|| invalid(format!("{} is not there: download it", self.folders[0].join(name).display())))
    }

    pub fn builder(&self) -> Outcome<EngineBuilder> {
        self.json.model.local_files.iter().try_for_each(|name| self.locate(name).map(drop))?;
        let key = self.main_key();
        let main = self.name_under(key).ok_or_else(|| invalid(format!("the card has no model.{key}")))?;
        let builder = Engine::builder(self.locate(main)?).taesd_preview_only(self.json.model.taesd_preview_only);
        let mut named = PARTS.iter().filter_map(|(key, set)| Some((self.name_under(key)?, set)));
        named.try_fold(builder, |builder, (name, set)| Ok(set(builder, self.locate(name)?)))
    }

    fn flags(&self) -> u32 {
        let work = match (self.is_marigold(), self.edits()) {
            (true, _) => abi::MATERIAL_MAPS,
            (_, true) => abi::TEXT_TO_IMAGE | abi::IMAGE_TO_IMAGE | abi::REFERENCE_EDITING,
            _ => abi::TEXT_TO_IMAGE | abi::IMAGE_TO_IMAGE,
        };
        work | if self.builder().is_ok() { 0 } else { abi::REQUIRES_DOWNLOAD }
    }
}

fn absolute(path: &str) -> Outcome<PathBuf> {
    std::path::absolute(path).map_err(|error| invalid(format!("{path}: {error}")))
}

/// The repository's root, and the GUID.
unsafe fn wanted<'a>(common: &CommonCreationParameters) -> Outcome<(Option<PathBuf>, Option<&'a str>)> {
    // SAFETY: the texts are the host's.
    unsafe {
        let root = chain::text("utf8PathToModels", common.utf8_path_to_models)?;
        Ok((root.map(absolute).transpose()?, chain::text("modelGUID", common.model_guid)?))
    }
}

/// The cards of all the models, or of one, each with its folder's name.
fn search(root: &Path, kind: DeviceKind, only: Option<&str>) -> BTreeMap<Uuid, (String, Outcome<Card>)> {
    let mut names = vec![FOLDER.to_owned(), format!("{FOLDER}.{kind}"), format!("{FOLDER}.cuda")];
    names.dedup();
    // For each model, its folders outside `configs/`, and those within.
    let mut models: BTreeMap<Uuid, [Vec<PathBuf>; 2]> = BTreeMap::new();
    for (place, parent) in [root.into(), root.join("configs")].into_iter().enumerate() {
        let entries = names.iter().filter_map(|name| std::fs::read_dir(parent.join(name)).ok()).flatten().flatten();
        for entry in entries.filter(|entry| entry.path().is_dir()) {
            match entry.file_name().to_string_lossy().parse::<uuid::fmt::Braced>().map(|guid| guid.into_uuid()) {
                Ok(guid) if only.is_some_and(|only| only.parse() != Ok(guid)) => {}
                Ok(guid) => models.entry(guid).or_default()[place].push(entry.path()),
                Err(_) => tracing::warn!("{} is skipped: its name is not a {{GUID}}", entry.path().display()),
            }
        }
    }
    let read = |(guid, [plain, configs]): (Uuid, [Vec<PathBuf>; 2])| {
        let folder = configs.iter().chain(&plain).find(|folder| folder.join(FILE).is_file())?;
        let name = folder.file_name()?.to_string_lossy().into_owned();
        Some((guid, (name, Card::read(&folder.join(FILE), [&plain[..], &configs].concat()))))
    };
    models.into_iter().filter_map(read).collect()
}

/// The answer to a query, and all that it points to.
pub struct Listing {
    pub abi: Box<CommonCapabilitiesAndRequirements>,
    _arrays: ([Vec<Text>; 2], Vec<usize>, Vec<u32>),
    _texts: Vec<[CString; 2]>,
}

// SAFETY: its pointers point into its own allocations.
unsafe impl Send for Listing {}

impl Listing {
    pub unsafe fn query(kind: DeviceKind, common: &CommonCreationParameters) -> Outcome<Self> {
        // SAFETY: the texts are the host's.
        let (root, guid) = unsafe { wanted(common) }?;
        let (mut texts, mut memory, mut flags) = (Vec::new(), Vec::new(), Vec::new());
        for (guid, card) in root.iter().flat_map(|root| search(root, kind, guid).into_values()) {
            match card {
                Ok(card) if card.json.vram > common.vram_budget_mb => {}
                Ok(card) => {
                    let name = card.json.name.as_deref().unwrap_or("unknown");
                    texts.push([&guid, name].map(|text| CString::new(text.replace('\0', " ")).unwrap_or_default()));
                    memory.push(card.json.vram);
                    flags.push(card.flags());
                }
                Err(broken) => tracing::warn!("{}, so it is skipped", broken.1),
            }
        }
        let pointers = [0, 1].map(|column| texts.iter().map(|row| row[column].as_ptr()).collect::<Vec<_>>());
        let abi = Box::new(CommonCapabilitiesAndRequirements {
            num_supported_models: texts.len(),
            supported_model_guids: pointers[0].as_ptr(),
            supported_model_names: pointers[1].as_ptr(),
            model_memory_budget_mb: memory.as_ptr(),
            supported_backends: if kind == DeviceKind::Cpu { 1 } else { 2 },
            model_flags: flags.as_ptr(),
            ..Default::default()
        });
        Ok(Self { abi, _arrays: (pointers, memory, flags), _texts: texts })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_card_is_refused_or_read_and_never_panics() {
        let whole = r#"{"name":"é","vram":6000,"mode":"x","capabilities":{"reference_image_editing":true},
            "model":{"diffusion":"a","vae":"b","local_files":["c"],"file":{"command":"d"}}}"#;
        let (mut rng, mut refused) = (fastrand::Rng::with_seed(5), 0);
        assert!(Card::parse(whole, vec!["/".into()]).is_ok_and(|card| card.edits()));
        for _ in 0..2000 {
            let mut text: Vec<char> = whole.chars().collect();
            text[rng.usize(..whole.chars().count())] =
                rng.choice("{}[]\",:-9e\0\\".chars().collect::<Vec<_>>()).unwrap();
            match Card::parse(&String::from_iter(text), vec!["/no/such/folder".into()]) {
                Ok(card) => assert_eq!(card.flags() & abi::REQUIRES_DOWNLOAD, 1),
                Err(_) => refused += 1,
            }
        }
        assert!((200..1900).contains(&refused), "{refused}");
    }
}

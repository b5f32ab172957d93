//! The model repository: finding model cards, and listing them for a host.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::path::{Path, PathBuf};

use uuid::Uuid;
use uuid::fmt::Braced;

use super::abi::{
    self, CStrPtr, CommonCapabilitiesAndRequirements, CommonCreationParameters, c_string,
};
use super::chain;
use super::error::{Result, invalid_parameter};
use super::model_card::ModelCard;
use crate::DeviceKind;

const PLUGIN_FOLDER: &str = "nvigi.plugin.sd.ggml";
const CARD_FILE: &str = "nvigi.model.config.json";

/// The repository and the model that a host asks for.
struct Query<'a> {
    root: Option<PathBuf>,
    guid: Option<&'a str>,
}

impl<'a> Query<'a> {
    unsafe fn read(common: &'a CommonCreationParameters) -> Result<Self> {
        // SAFETY: the string is the host's.
        let root = unsafe { chain::string("utf8PathToModels", common.utf8_path_to_models) }?;
        let root = root.map(absolute).transpose()?;
        // SAFETY: as above.
        let guid = unsafe { chain::string("modelGUID", common.model_guid) }?;
        Ok(Self { root, guid })
    }
}

fn absolute(path: &str) -> Result<PathBuf> {
    std::path::absolute(path).map_err(|error| invalid_parameter(format!("{path}: {error}")))
}

/// The card that a host names by GUID, or passes as text.
pub unsafe fn find_card(kind: DeviceKind, common: &CommonCreationParameters) -> Result<ModelCard> {
    // SAFETY: the strings are the host's.
    let query = unsafe { Query::read(common) }?;
    // SAFETY: as above.
    let json = unsafe { chain::string("modelCardJSON", common.model_card_json) }?;

    if let Some(guid) = query.guid {
        let Some(root) = query.root else {
            return Err(invalid_parameter("utf8PathToModels is null"));
        };
        let Some(entry) = search(&root, kind, Some(guid)).into_iter().next() else {
            let folder = root.join(PLUGIN_FOLDER);
            return Err(invalid_parameter(format!(
                "{} has no card for {guid}",
                folder.display()
            )));
        };
        return entry.card;
    }

    let Some(json) = json else {
        return Err(invalid_parameter(
            "no model is named: set modelGUID or modelCardJSON",
        ));
    };
    let folder = match query.root {
        Some(root) => root,
        None => absolute(".")?,
    };
    ModelCard::parse(json, vec![folder])
        .map_err(|reason| invalid_parameter(format!("modelCardJSON is broken: {reason}")))
}

/// A model that has a card in the repository.
struct Entry {
    /// Its GUID, as its folder spells it.
    guid: String,
    card: Result<ModelCard>,
}

/// The folders that are named after one model's GUID.
#[derive(Default)]
struct ModelFolders {
    main: Vec<PathBuf>,
    /// Those under `configs/`, whose cards take precedence.
    configs: Vec<PathBuf>,
}

impl ModelFolders {
    /// `None` if no folder has a card.
    fn read_card(self) -> Option<Entry> {
        let mut by_precedence = self.configs.iter().chain(&self.main);
        let folder = by_precedence.find(|folder| folder.join(CARD_FILE).is_file())?;
        let guid = folder.file_name()?.to_string_lossy().into_owned();
        let file = folder.join(CARD_FILE);
        let card = ModelCard::read(&file, [self.main, self.configs].concat());
        Some(Entry { guid, card })
    }
}

/// All the models in GUID order, or only the one with `only_guid`.
fn search(root: &Path, kind: DeviceKind, only_guid: Option<&str>) -> Vec<Entry> {
    let mut models: BTreeMap<Uuid, ModelFolders> = BTreeMap::new();
    for (guid, folder) in guid_folders(root, kind) {
        models.entry(guid).or_default().main.push(folder);
    }
    for (guid, folder) in guid_folders(&root.join("configs"), kind) {
        models.entry(guid).or_default().configs.push(folder);
    }
    if let Some(only_guid) = only_guid {
        models.retain(|guid, _| only_guid.parse() == Ok(*guid));
    }
    models
        .into_values()
        .filter_map(ModelFolders::read_card)
        .collect()
}

/// The `{GUID}` folders inside the plugin folders of `parent`.
fn guid_folders(parent: &Path, kind: DeviceKind) -> Vec<(Uuid, PathBuf)> {
    let mut plugin_folders = vec![
        PLUGIN_FOLDER.to_owned(),
        format!("{PLUGIN_FOLDER}.{kind}"),
        format!("{PLUGIN_FOLDER}.cuda"),
    ];
    plugin_folders.dedup();

    let mut folders = Vec::new();
    for name in plugin_folders {
        let Ok(entries) = std::fs::read_dir(parent.join(name)) else {
            continue;
        };
        for entry in entries.flatten() {
            let path = entry.path();
            if !path.is_dir() {
                continue;
            }
            match entry.file_name().to_string_lossy().parse::<Braced>() {
                Ok(guid) => folders.push((guid.into_uuid(), path)),
                Err(_) => {
                    tracing::warn!("{} is skipped: its name is not a {{GUID}}", path.display())
                }
            }
        }
    }
    folders
}

/// The answer to `getCapsAndRequirements`, with the storage that it points to.
pub struct ModelList {
    pub abi: Box<CommonCapabilitiesAndRequirements>,
    _arrays: ModelArrays,
}

// SAFETY: its pointers point into its own allocations.
unsafe impl Send for ModelList {}

/// Parallel arrays with one item for each model.
#[derive(Default)]
struct ModelArrays {
    guids: Vec<CStrPtr>,
    names: Vec<CStrPtr>,
    vram_mb: Vec<usize>,
    flags: Vec<u32>,
    /// Owns what `guids` and `names` point to.
    strings: Vec<CString>,
}

impl ModelArrays {
    fn push(&mut self, guid: &str, card: &ModelCard) {
        let guid = c_string(guid);
        let name = c_string(card.name());
        self.guids.push(guid.as_ptr());
        self.names.push(name.as_ptr());
        self.vram_mb.push(card.vram_mb());
        self.flags.push(card.flags());
        self.strings.extend([guid, name]);
    }
}

impl ModelList {
    pub unsafe fn query(kind: DeviceKind, common: &CommonCreationParameters) -> Result<Self> {
        // SAFETY: the strings are the host's.
        let query = unsafe { Query::read(common) }?;
        let mut arrays = ModelArrays::default();
        if let Some(root) = &query.root {
            for entry in search(root, kind, query.guid) {
                match entry.card {
                    Ok(card) if card.vram_mb() > common.vram_budget_mb => {}
                    Ok(card) => arrays.push(&entry.guid, &card),
                    Err(error) => tracing::warn!("{}, so it is skipped", error.message),
                }
            }
        }
        let location = match kind {
            DeviceKind::Cpu => abi::LOCATION_CPU,
            _ => abi::LOCATION_GPU,
        };
        let abi = Box::new(CommonCapabilitiesAndRequirements {
            num_supported_models: arrays.guids.len(),
            supported_model_guids: arrays.guids.as_ptr(),
            supported_model_names: arrays.names.as_ptr(),
            model_memory_budget_mb: arrays.vram_mb.as_ptr(),
            supported_backends: location,
            model_flags: arrays.flags.as_ptr(),
            ..Default::default()
        });
        Ok(Self {
            abi,
            _arrays: arrays,
        })
    }
}

//! What a material's glb records of it: its other files, and all that it takes to make it again.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use image::DynamicImage;
use serde::{Deserialize, Serialize};

use super::gltf::read_extras;
use super::name::Name;
use crate::error::{Error, Result};
use crate::options::Options;
use crate::progress::Monitor;

/// That of the record's format. A glb from before there were settings has none.
pub(super) const VERSION: u32 = 1;

/// How a material was made.
#[derive(Clone, Debug)]
pub(crate) struct MaterialSettings {
    pub name: Name,
    pub options: Options,
    /// The pictures that it was made from, which are saved with it: each one's option, and the end
    /// of its file's name.
    pub inputs: Vec<(&'static str, String, Arc<DynamicImage>)>,
    pub model_hash: Option<String>,
}

/// The glb's `extras.rushlight`.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Record {
    pub version: u32,
    pub name: String,
    pub width: u32,
    pub height: u32,
    pub height_scale: f32,
    pub settings: Options,
    pub model_hash: Option<String>,
    /// The CRC-32 of each of the material's other files, by name.
    pub files: BTreeMap<String, u32>,
}

impl Record {
    /// `None` for any other file.
    fn read(path: &Path) -> io::Result<Option<Self>> {
        Ok(read_extras(path)?.and_then(|extras| serde_json::from_value(extras).ok()))
    }

    /// Those of the materials in `folder`, with their glbs' paths, in order.
    pub fn read_all(folder: &Path, monitor: &Monitor) -> io::Result<Vec<(PathBuf, Self)>> {
        let mut records = Vec::new();
        for entry in folder.read_dir()? {
            monitor.pace().map_err(io::Error::other)?;
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "glb")
                && path.is_file()
                && let Ok(Some(record)) = Self::read(&path)
            {
                records.push((path, record));
            }
        }
        records.sort_by(|(a, _), (b, _)| a.cmp(b));
        Ok(records)
    }
}

/// What a [saved material](crate::Material::save) records of itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MaterialInfo {
    /// Its glb.
    pub path: PathBuf,
    /// What its files are named after.
    pub name: String,
    /// That of its maps.
    pub width: u32,
    /// Likewise.
    pub height: u32,
    /// See [`Material::height_scale`](crate::Material::height_scale).
    pub height_scale: f32,
    /// The options of `rushlight texture` that make it: each one's long name, and its value unless
    /// it is a switch. A material from a release that kept none has none.
    pub settings: Vec<(String, Option<String>)>,
    /// See [`ModelInfo::hash`](crate::ModelInfo::hash). A material from a release that kept none has none.
    pub model_hash: Option<String>,
}

impl MaterialInfo {
    /// The materials in a folder, or the one whose glb or map `path` is. There are none for any other
    /// folder or file.
    pub fn find(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        let path = path.as_ref();
        let monitor = Monitor::default();
        let read = || -> io::Result<_> {
            if path.metadata()?.is_dir() {
                return Record::read_all(path, &monitor);
            }
            let folder = std::path::absolute(path)?.with_file_name("");
            let name = path.file_name().unwrap_or_default();
            let mut records = Record::read_all(&folder, &monitor)?;
            records.retain(|(glb, record)| {
                glb.ends_with(name) || record.files.contains_key(&*name.to_string_lossy())
            });
            Ok(records)
        };
        let records = read().map_err(Error::read(path))?;
        records.into_iter().map(Self::new).collect()
    }

    fn new((path, record): (PathBuf, Record)) -> Result<Self> {
        if record.version > VERSION {
            let problem = "this material is from a later release of rushlight: update it";
            return Err(Error::model(path.display(), problem));
        }
        Ok(Self {
            path,
            name: record.name,
            width: record.width,
            height: record.height,
            height_scale: record.height_scale,
            settings: record.settings.pairs(),
            model_hash: record.model_hash,
        })
    }
}

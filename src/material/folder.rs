//! Telling an earlier material's files from the user's own, in a folder that is to be written to.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use flate2::CrcReader;
use strum::IntoEnumIterator;

use super::info::{MaterialSettings, Record};
use super::name::Name;
use super::presets::Preset;
use crate::picture;
use crate::progress::{Monitor, PIECE_BYTES};

/// That of a material whose files are not named after it.
const PLAIN_GLB_NAME: &str = "material.glb";

/// The maps that are saved without a whole material, and the end of each one's PNG settings.
pub(crate) const MAP_NAMES: [&str; 3] = ["albedo.png", "roughness.png", "metallic.png"];
pub(crate) const MAPS_MARK: &str = "Maps: rushlight";

fn file_checksum(path: &Path, monitor: &Monitor) -> io::Result<u32> {
    let mut file = CrcReader::new(File::open(path)?);
    while io::copy(&mut (&mut file).take(PIECE_BYTES as u64), &mut io::sink())? > 0 {
        monitor.pace().map_err(io::Error::other)?;
    }
    Ok(file.crc().sum())
}

/// The names of the files in `folder` that maps with plain names replace: earlier ones, or an
/// earlier material with plain names.
pub(crate) fn earlier_files(folder: &Path) -> io::Result<Vec<String>> {
    replaced_files(folder, PLAIN_GLB_NAME, None, &Monitor::default())
}

/// The same for a material, which also replaces one of its own name. Other materials stay.
pub(super) fn replaced_files(
    folder: &Path,
    glb_name: &str,
    settings: Option<&MaterialSettings>,
    monitor: &Monitor,
) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    if !folder.is_dir() {
        return Ok(names);
    }
    for (glb, record) in Record::read_all(folder, monitor)? {
        let file_name = glb.file_name().unwrap_or_default().display().to_string();
        let is_replaced = match settings {
            _ if file_name == PLAIN_GLB_NAME && glb_name == PLAIN_GLB_NAME => true,
            Some(settings) => is_earlier_version(&file_name, &record, settings)?,
            None => false,
        };
        if is_replaced {
            names.push(file_name);
            names.extend(unedited_files(folder, &record, monitor)?);
        }
    }
    let is_earlier_map = |name: &&str| {
        let path = folder.join(name);
        path.is_file()
            && picture::parameters(path)
                .ok()
                .flatten()
                .is_some_and(|text| text.ends_with(MAPS_MARK))
    };
    if glb_name == PLAIN_GLB_NAME {
        let maps = MAP_NAMES.into_iter().filter(is_earlier_map);
        names.extend(maps.map(String::from));
    }
    names.sort();
    names.dedup();
    Ok(names)
}

/// Whether the glb `file_name` is that of a material with this one's name, and not the user's copy
/// of one. Fails if two different prompts only happen to start alike.
fn is_earlier_version(
    file_name: &str,
    record: &Record,
    settings: &MaterialSettings,
) -> io::Result<bool> {
    let Some(earlier) = Name::given(&record.name).filter(|name| name.is_like(&settings.name))
    else {
        return Ok(false);
    };
    let is_its_own = |preset: Preset| preset.glb_name(&earlier) == file_name;
    let is_plain = file_name == PLAIN_GLB_NAME;
    if !is_plain && !Preset::iter().any(is_its_own) {
        return Ok(false);
    }
    if settings.name.is_given || record.settings.get("prompt") == settings.options.get("prompt") {
        return Ok(true);
    }
    if is_plain {
        return Ok(false);
    }
    Err(io::Error::other(format!(
        "{file_name} is the material of another prompt: give this one a name, or give that name to \
         replace it"
    )))
}

/// Fails if one of a material's files has been edited.
fn unedited_files(folder: &Path, record: &Record, monitor: &Monitor) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    // The names come from the folder, since the record could hold any path.
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if let Some(&expected) = record.files.get(&*name).filter(|_| path.is_file()) {
            if file_checksum(&path, monitor)? != expected {
                return Err(io::Error::other(format!(
                    "{name} was edited after its material was made: move it, or name another folder"
                )));
            }
            names.push(name.into_owned());
        }
    }
    Ok(names)
}

//! Telling an earlier material's files from the user's own, in a folder that is to be written to.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use super::info::Record;
use super::name::Name;
use crate::destination::NamedFile;
use crate::picture;

/// That of a material whose files are not named after it.
const PLAIN_GLB_NAME: &str = "material.glb";

/// The maps that are saved without a whole material, and the end of each one's PNG settings.
pub(crate) const MAP_NAMES: [&str; 3] = ["albedo.png", "roughness.png", "metallic.png"];
pub(crate) const MAPS_MARK: &str = "Maps: rushlight";

fn checksum(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}

pub(super) fn checksums_of(files: &[NamedFile]) -> BTreeMap<String, u32> {
    let entry = |file: &NamedFile| (file.name.clone(), checksum(&file.bytes));
    files.iter().map(entry).collect()
}

/// The names of the files in `folder` that maps with plain names replace: earlier ones, or an
/// earlier material with plain names.
pub(crate) fn earlier_files(folder: &Path) -> io::Result<Vec<String>> {
    replaced_files(folder, PLAIN_GLB_NAME, None)
}

/// The same for a material, which also replaces one of its own name. Other materials stay.
pub(super) fn replaced_files(
    folder: &Path,
    glb_name: &str,
    name: Option<&Name>,
) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    if !folder.is_dir() {
        return Ok(names);
    }
    for (glb, record) in Record::read_all(folder)? {
        let names_match = Name::given(&record.name)
            .zip(name)
            .is_some_and(|(earlier, name)| earlier.is_like(name));
        if names_match || glb.ends_with(glb_name) {
            names.push(glb.file_name().unwrap_or_default().display().to_string());
            names.extend(unedited_files(folder, &record)?);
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
    // A copy of a glb lists the same files.
    names.sort();
    names.dedup();
    Ok(names)
}

/// Fails if one of a material's files has been edited.
fn unedited_files(folder: &Path, record: &Record) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    // The names come from the folder, since the record could hold any path.
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if let Some(&expected) = record.files.get(&*name).filter(|_| path.is_file()) {
            if checksum(&std::fs::read(&path)?) != expected {
                return Err(io::Error::other(format!(
                    "{name} was edited after its material was made: move it, or name another folder"
                )));
            }
            names.push(name.into_owned());
        }
    }
    Ok(names)
}

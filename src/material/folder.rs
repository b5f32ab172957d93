//! Telling an earlier material's files from the user's own, in a folder that is to be written to.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use super::gltf;
use crate::destination::NamedFile;
use crate::picture;

pub(super) const GLB_NAME: &str = "material.glb";

/// The maps that are saved without a whole material, and the end of each one's PNG settings.
pub(crate) const MAP_NAMES: [&str; 3] = ["albedo.png", "roughness.png", "metallic.png"];
pub(crate) const MAPS_MARK: &str = "Maps: rushlight";

/// The CRC-32 of each of a material's files, by name. Its glb holds this.
pub(super) type Manifest = BTreeMap<String, u32>;

fn checksum(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}

pub(super) fn manifest_of(files: &[NamedFile]) -> Manifest {
    let entry = |file: &NamedFile| (file.name.clone(), checksum(&file.bytes));
    files.iter().map(entry).collect()
}

/// The names of the files in `folder` that are an earlier material's, or earlier maps.
pub(crate) fn earlier_files(folder: &Path) -> io::Result<Vec<String>> {
    let is_earlier_map = |name: &&str| {
        let path = folder.join(name);
        path.is_file()
            && picture::parameters(path)
                .ok()
                .flatten()
                .is_some_and(|text| text.ends_with(MAPS_MARK))
    };
    let mut names = earlier_material(folder)?;
    names.extend(
        MAP_NAMES
            .into_iter()
            .filter(is_earlier_map)
            .map(String::from),
    );
    Ok(names)
}

fn earlier_material(folder: &Path) -> io::Result<Vec<String>> {
    let glb = folder.join(GLB_NAME);
    if !glb.is_file() {
        return Ok(Vec::new());
    }
    let Some(manifest) = gltf::read_manifest(&std::fs::read(glb)?) else {
        return Ok(Vec::new());
    };
    let mut names = vec![GLB_NAME.to_owned()];
    // The names come from the folder, since the manifest could hold any path.
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if let Some(&expected) = manifest.get(&*name).filter(|_| path.is_file()) {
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

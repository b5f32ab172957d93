//! Writing a material's folder.

use std::error::Error as StdError;
use std::path::{Path, PathBuf};

use super::format::{MapFormat, encode_png};
use super::gltf::encode_glb;
use super::maps::Material;
use super::presets::Preset;
use crate::destination::{NamedFile, write_folder};
use crate::error::{Error, Result};

impl Material {
    /// Writes the preset's maps, `material.glb` and `preview.png` into `folder`, and returns their
    /// paths. A new folder appears complete or not at all. In an existing one, no file is replaced
    /// until all are written.
    pub fn save(
        &self,
        folder: impl AsRef<Path>,
        preset: Preset,
        format: MapFormat,
    ) -> Result<Vec<PathBuf>> {
        let folder = folder.as_ref();
        let sizes = [
            self.roughness.dimensions(),
            self.metallic.dimensions(),
            self.occlusion.dimensions(),
            self.normal.dimensions(),
            self.height.dimensions(),
        ];
        if sizes.iter().any(|&size| size != self.albedo.dimensions()) {
            return Err(Error::write(folder)("the material's maps differ in size"));
        }
        let files = self.encode(preset, format).map_err(Error::write(folder))?;
        write_folder(folder, &files).map_err(Error::write(folder))?;
        Ok(files.iter().map(|file| folder.join(&file.name)).collect())
    }

    fn encode(
        &self,
        preset: Preset,
        format: MapFormat,
    ) -> Result<Vec<NamedFile>, Box<dyn StdError>> {
        let mut files = Vec::new();
        for map in preset.maps(self) {
            files.push(format.encode(map, self.circular)?);
        }
        files.push(NamedFile {
            name: "material.glb".into(),
            bytes: encode_glb(self)?,
        });
        files.push(NamedFile {
            name: "preview.png".into(),
            bytes: encode_png(self.preview())?,
        });
        Ok(files)
    }
}

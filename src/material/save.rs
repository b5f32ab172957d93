//! Writing a material's folder.

use std::error::Error as StdError;
use std::path::{Path, PathBuf};

use super::folder::{GLB_NAME, earlier_files, manifest_of};
use super::format::{MapFormat, encode_png};
use super::gltf::encode_glb;
use super::maps::Material;
use super::presets::Preset;
use crate::destination::{NamedFile, check_folder, write_folder};
use crate::error::{Error, Result};

const PREVIEW_NAME: &str = "preview.png";

impl Material {
    /// Fails if [`Material::save`] could not write to `folder`. Otherwise it returns the files that
    /// saving would replace or remove. Changes nothing.
    pub fn check_writable(
        folder: impl AsRef<Path>,
        preset: Preset,
        format: MapFormat,
    ) -> Result<Vec<PathBuf>> {
        let folder = folder.as_ref();
        let mut names = preset.file_names(format);
        names.extend([GLB_NAME, PREVIEW_NAME].map(String::from));
        let earlier = earlier_files(folder).map_err(Error::write(folder))?;
        check_folder(folder, &names, &earlier).map_err(Error::write(folder))?;
        Ok(earlier.iter().map(|name| folder.join(name)).collect())
    }

    /// Writes the preset's maps, `material.glb` and `preview.png` into `folder`, and returns their
    /// paths.
    ///
    /// An earlier material there is replaced whole or not at all. No other file is ever replaced,
    /// nor a map that was edited since: it is an error if one is in the way.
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
        let earlier = earlier_files(folder).map_err(Error::write(folder))?;
        write_folder(folder, &files, &earlier).map_err(Error::write(folder))?;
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
            name: PREVIEW_NAME.into(),
            bytes: encode_png(self.preview())?,
        });
        let glb = NamedFile {
            name: GLB_NAME.into(),
            bytes: encode_glb(self, &manifest_of(&files))?,
        };
        files.insert(files.len() - 1, glb);
        Ok(files)
    }
}

//! What a request for material maps gives back.

use std::path::{Path, PathBuf};

use image::{DynamicImage, GrayImage};

use super::output::Report;
use crate::destination::{NamedFile, check_folder, write_folder};
use crate::error::{Error, Result};
use crate::material::{MAP_NAMES, MAPS_MARK, earlier_files};
use crate::picture;
use crate::pipeline::Maps;
use crate::progress::Monitor;

/// A picture's material maps, at its own size.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MaterialMaps {
    /// The colour without lighting, in sRGB: 8-bit RGB, or RGBA with the picture's alpha.
    pub albedo: DynamicImage,
    /// Linear data, from 0 for smooth to 255 for rough.
    pub roughness: GrayImage,
    /// Linear data, from 0 for no metal to 255 for metal.
    pub metallic: GrayImage,
    /// The width and height at which the model saw the picture.
    pub processing_size: (u32, u32),
    /// The number of steps.
    pub steps: u32,
    /// The seed.
    pub seed: u64,
    /// Where it ran, and what that took.
    pub report: Report,
}

impl MaterialMaps {
    pub(super) fn new(maps: Maps, report: Report) -> Self {
        Self {
            albedo: maps.albedo,
            roughness: maps.roughness,
            metallic: maps.metallic,
            processing_size: maps.processing_size,
            steps: maps.steps,
            seed: maps.seed,
            report,
        }
    }

    /// Where [`MaterialMaps::save`] puts the albedo, the roughness and the metallic.
    pub fn paths(folder: impl AsRef<Path>) -> [PathBuf; 3] {
        MAP_NAMES.map(|name| folder.as_ref().join(name))
    }

    /// Fails if [`MaterialMaps::save`] could not write to `folder`. Otherwise it returns the files
    /// that saving would replace or remove. Changes nothing.
    pub fn check_writable(folder: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let folder = folder.as_ref();
        let earlier = earlier_files(folder).map_err(Error::write(folder))?;
        check_folder(folder, &MAP_NAMES.map(String::from), &earlier)
            .map_err(Error::write(folder))?;
        Ok(earlier.iter().map(|name| folder.join(name)).collect())
    }

    /// Writes the three maps into `folder`, which is made if need be.
    ///
    /// Earlier maps or an earlier material there are replaced whole or not at all. No other file is
    /// ever replaced: it is an error if one is in the way.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        let maps = [
            self.albedo.clone(),
            self.roughness.clone().into(),
            self.metallic.clone().into(),
        ];
        let settings = format!("Steps: {}, Seed: {}, {MAPS_MARK}", self.steps, self.seed);
        let mut files = Vec::new();
        for (map, name) in maps.iter().zip(MAP_NAMES) {
            let mut bytes = Vec::new();
            picture::encode_png(map, Some(&settings), &mut bytes).map_err(Error::write(folder))?;
            files.push(NamedFile {
                name: name.into(),
                bytes,
            });
        }
        let earlier = earlier_files(folder).map_err(Error::write(folder))?;
        write_folder(folder, &files, &earlier, &Monitor::default(), None)
            .map_err(Error::write(folder))
    }
}

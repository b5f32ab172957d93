//! What a request for material maps gives back.

use std::path::{Path, PathBuf};

use image::{DynamicImage, GrayImage};

use super::output::Report;
use crate::error::{Error, Result};
use crate::picture;
use crate::pipeline::Maps;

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
        ["albedo.png", "roughness.png", "metallic.png"].map(|name| folder.as_ref().join(name))
    }

    /// Writes the three maps into `folder`, which is made if need be.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        std::fs::create_dir_all(folder).map_err(Error::write(folder))?;
        let maps = [
            self.albedo.clone(),
            self.roughness.clone().into(),
            self.metallic.clone().into(),
        ];
        for (map, path) in maps.iter().zip(Self::paths(folder)) {
            picture::save(map, path, None)?;
        }
        Ok(())
    }
}

//! Writing a material's files.

use std::collections::BTreeMap;
use std::error::Error as StdError;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use image::GenericImageView;
use rayon::ThreadPool;

use super::folder::replaced_files;
use super::format::{MapFormat, encode_png};
use super::gltf::encode_glb;
use super::info::{MaterialSettings, Record, VERSION};
use super::maps::Material;
use super::presets::Preset;
use crate::destination::{NamedFile, check_folder, write_folder};
use crate::error::{Error, Result};
use crate::picture::raster::Raster;
use crate::progress::Monitor;

/// The names of a material's files.
struct FileNames {
    /// In the preset's order.
    maps: Vec<String>,
    /// In the settings' order.
    inputs: Vec<String>,
    glb: String,
    preview: String,
}

impl FileNames {
    fn new(settings: &MaterialSettings, preset: Preset, format: MapFormat) -> Self {
        let name = |suffix: &str, format: MapFormat| {
            format!("{}.{format}", preset.file_stem(&settings.name, suffix))
        };
        let maps = preset.maps().iter();
        let inputs = settings.inputs.iter();
        Self {
            maps: Vec::from_iter(maps.map(|&(kind, suffix)| name(suffix, format.of_map(kind)))),
            inputs: Vec::from_iter(inputs.map(|(_, suffix, _)| name(suffix, MapFormat::Png))),
            glb: preset.glb_name(&settings.name),
            preview: name("preview", MapFormat::Png),
        }
    }
}

/// A cancel stays one, whatever it interrupted.
fn write_error<P: Display>(folder: &Path, monitor: &Monitor) -> impl FnOnce(P) -> Error {
    move |problem| {
        monitor
            .check()
            .err()
            .unwrap_or_else(|| Error::write(folder)(problem))
    }
}

/// See [`TextureRequest::check_writable`](crate::TextureRequest::check_writable).
pub(crate) fn check_writable(
    folder: &Path,
    settings: &MaterialSettings,
    preset: Preset,
    format: MapFormat,
    monitor: &Monitor,
) -> Result<Vec<PathBuf>> {
    let names = FileNames::new(settings, preset, format);
    let replaced = replaced_files(folder, &names.glb, Some(settings), monitor)
        .map_err(write_error(folder, monitor))?;
    let all = [names.maps, names.inputs, vec![names.glb, names.preview]].concat();
    check_folder(folder, &all, &replaced).map_err(Error::write(folder))?;
    Ok(replaced.iter().map(|name| folder.join(name)).collect())
}

impl Material {
    /// Writes the preset's maps, a glb, a preview and any picture that it was made from into
    /// `folder`, and returns their paths. The glb [records](crate::MaterialInfo) how it was made.
    ///
    /// An earlier material of the same name is replaced whole or not at all. No other file is ever
    /// replaced, nor a map that was edited since: it is an error if one is in the way.
    pub fn save(
        &self,
        folder: impl AsRef<Path>,
        preset: Preset,
        format: MapFormat,
    ) -> Result<Vec<PathBuf>> {
        self.save_within(folder.as_ref(), preset, format, &Monitor::default(), None)
    }

    /// The same as a part of a job, whose threads are `pool`.
    pub(crate) fn save_within(
        &self,
        folder: &Path,
        preset: Preset,
        format: MapFormat,
        monitor: &Monitor,
        pool: Option<&ThreadPool>,
    ) -> Result<Vec<PathBuf>> {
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
        if self.albedo.is_empty() {
            return Err(Error::write(folder)("the material's maps are empty"));
        }
        let names = FileNames::new(&self.settings, preset, format);
        let encode = || {
            self.encode(self.raster(monitor), &names, preset, format)
                .map_err(write_error(folder, monitor))
        };
        let files = pool.map_or_else(encode, |pool| pool.install(encode))?;
        let replaced = replaced_files(folder, &names.glb, Some(&self.settings), monitor)
            .map_err(write_error(folder, monitor))?;
        write_folder(folder, &files, &replaced, monitor, pool)
            .map_err(write_error(folder, monitor))?;
        Ok(files.iter().map(|file| folder.join(&file.name)).collect())
    }

    fn encode(
        &self,
        raster: Raster,
        names: &FileNames,
        preset: Preset,
        format: MapFormat,
    ) -> Result<Vec<NamedFile>, Box<dyn StdError>> {
        let file = |name: &String, bytes| NamedFile {
            name: name.clone(),
            bytes,
        };
        let mut files = Vec::new();
        for (name, &(kind, _)) in names.maps.iter().zip(preset.maps()) {
            files.push(file(name, self.encode_map(raster, kind, format)?));
        }
        let mut settings = self.settings.options.clone();
        settings.set("preset", preset);
        settings.set("format", format);
        for (name, (option, _, image)) in names.inputs.iter().zip(&self.settings.inputs) {
            let channels = 3 + usize::from(image.color().has_alpha());
            let texel = |x, y| image.get_pixel(x, y).0;
            let bytes = encode_png(raster, image.dimensions(), channels, texel)?;
            files.push(file(name, bytes));
            settings.add(option, name);
        }
        let preview = self.render(raster)?;
        let bytes = encode_png(raster, preview.dimensions(), 3, |x, y| preview[(x, y)].0)?;
        files.push(file(&names.preview, bytes));

        let mut checksums = BTreeMap::new();
        for file in &files {
            checksums.insert(file.name.clone(), raster.monitor.checksum(&file.bytes)?);
        }
        let record = Record {
            version: VERSION,
            name: self.name(),
            width: self.albedo.width(),
            height: self.albedo.height(),
            height_scale: self.height_scale,
            settings,
            model_hash: self.settings.model_hash.clone(),
            files: checksums,
        };
        let glb = encode_glb(raster, self, serde_json::to_value(record)?)?;
        files.insert(files.len() - 1, file(&names.glb, glb));
        Ok(files)
    }
}

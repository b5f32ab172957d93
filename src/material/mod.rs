//! A finished game material: the maps that follow from a picture, and their files.

mod compress;
mod gltf;
mod presets;
mod preview;
mod relief;

use std::io::Cursor;
use std::path::{Path, PathBuf};

use image::{DynamicImage, GrayImage, ImageBuffer, ImageFormat, Luma, Rgb, Rgb32FImage, RgbImage};

pub use self::compress::MapFormat;
pub use self::presets::Preset;
use crate::destination::write_folder;
use crate::error::{Error, Result};

/// The maps of a material, all of one size. Only the picture and the albedo are sRGB; the rest are linear data.
///
/// ```
/// # #[cfg(feature = "demo")] {
/// use rushlight::{Engine, MapFormat, ModelSource, Preset, Request, TextureRequest};
///
/// let engine = Engine::builder(ModelSource::demo()).materials_model(ModelSource::demo_materials()).build()?;
/// let material = engine.texture(&TextureRequest::new(Request::new("grey cobblestone").steps(2)).size(64))?;
/// # let folder = tempfile::tempdir().unwrap();
/// material.save(folder.path().join("cobblestone"), Preset::Unity, MapFormat::Png)?;
/// # }
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Material {
    /// The lit picture that the maps come from.
    pub picture: RgbImage,
    /// The colour without lighting, from the materials model.
    pub albedo: RgbImage,
    /// From the materials model: 0 is smooth.
    pub roughness: GrayImage,
    /// From the materials model: 255 is metal.
    pub metallic: GrayImage,
    /// Unit vectors with X right and Y up: a normals model's if there is one, and otherwise the height's slopes.
    pub normal: RgbImage,
    /// An estimate from the picture's shading, which takes dark for deep.
    pub height: ImageBuffer<Luma<u16>, Vec<u16>>,
    /// Ambient occlusion, estimated from the height: 255 is open.
    pub occlusion: GrayImage,
    /// The picture's seed.
    pub seed: u64,
    /// Down and across.
    wraps: [bool; 2],
}

fn png(image: impl Into<DynamicImage>) -> image::ImageResult<Vec<u8>> {
    let mut bytes = Vec::new();
    image.into().write_to(Cursor::new(&mut bytes), ImageFormat::Png).map(|()| bytes)
}

impl Material {
    pub(crate) fn new(
        picture: RgbImage,
        (albedo, roughness, metallic): (RgbImage, GrayImage, GrayImage),
        normals: Option<Rgb32FImage>,
        wraps: [bool; 2],
        seed: u64,
    ) -> Self {
        let relief = relief::Relief::of(&picture, wraps);
        let predicted = |normals: Rgb32FImage| {
            RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
                relief::encoded(normals[(x, y)].0.map(|level| 2.0 * level - 1.0))
            })
        };
        let normal = normals.map_or_else(|| relief.normals(), predicted);
        Self {
            normal,
            height: relief.heights(),
            occlusion: relief.occlusion(),
            picture,
            albedo,
            roughness,
            metallic,
            seed,
            wraps,
        }
    }

    /// Occlusion, roughness and metallic in red, green and blue, as glTF packs them.
    pub fn orm(&self) -> RgbImage {
        RgbImage::from_fn(self.albedo.width(), self.albedo.height(), |x, y| {
            Rgb([&self.occlusion, &self.roughness, &self.metallic].map(|map| map[(x, y)][0]))
        })
    }

    /// Two by two tiles of it under one light, at most 1,024 pixels a side.
    pub fn preview(&self) -> RgbImage {
        preview::lit(self)
    }

    /// Writes the preset's maps, `material.glb` and `preview.png` into `folder`, and gives their paths. A new folder
    /// appears whole or not at all. In one that exists, no file is replaced until all are written.
    pub fn save(&self, folder: impl AsRef<Path>, preset: Preset, format: MapFormat) -> Result<Vec<PathBuf>> {
        let folder = folder.as_ref();
        let sizes = [&self.roughness, &self.metallic, &self.occlusion].map(GrayImage::dimensions);
        if sizes
            .into_iter()
            .chain([self.normal.dimensions(), self.height.dimensions()])
            .any(|size| size != self.albedo.dimensions())
        {
            return Err(Error::write(folder)("the material's maps differ in size"));
        }
        let encode = || {
            let maps =
                preset.maps(self).into_iter().map(|(name, map, content)| format.encode(name, map, content, self.wraps));
            let mut files = maps.collect::<Result<Vec<_>, Box<dyn std::error::Error>>>()?;
            files.extend([("material.glb".into(), gltf::binary(self)?), ("preview.png".into(), png(self.preview())?)]);
            Ok::<_, Box<dyn std::error::Error>>(files)
        };
        let files = encode().map_err(Error::write(folder))?;
        write_folder(folder, &files).map_err(Error::write(folder))?;
        Ok(files.iter().map(|file| folder.join(&file.0)).collect())
    }
}

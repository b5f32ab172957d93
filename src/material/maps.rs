//! The maps of a material.

use image::{GrayImage, ImageBuffer, Luma, Rgb, Rgb32FImage, RgbImage};

use super::height::HeightField;
use super::normal::renormalize;
use crate::ops::Circular;

/// The maps of a material, all of one size.
///
/// Only the picture and the albedo are sRGB; the rest are linear data.
///
/// ```
/// # #[cfg(feature = "demo")] {
/// use rushlight::{Engine, MapFormat, ModelSource, Preset, Request, TextureRequest};
///
/// let engine = Engine::builder(ModelSource::demo())
///     .materials_model(ModelSource::demo_materials())
///     .build()?;
/// let request = Request::new("grey cobblestone").steps(2);
/// let material = engine.texture(&TextureRequest::new(request).size(64))?;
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
    /// Unit vectors with X right and Y up: from the normals model if there is one, and otherwise
    /// from the height's gradient.
    pub normal: RgbImage,
    /// An estimate from the picture's shading, in which darker is deeper.
    pub height: ImageBuffer<Luma<u16>, Vec<u16>>,
    /// Ambient occlusion, estimated from the height: 255 is unoccluded.
    pub occlusion: GrayImage,
    /// The picture's seed.
    pub seed: u64,
    pub(super) circular: Circular,
}

/// What the models give for a picture.
pub(crate) struct PredictedMaps {
    pub albedo: RgbImage,
    pub roughness: GrayImage,
    pub metallic: GrayImage,
    /// A normals model's, with channels from 0 to 1.
    pub normals: Option<Rgb32FImage>,
}

impl Material {
    pub(crate) fn new(
        picture: RgbImage,
        maps: PredictedMaps,
        circular: Circular,
        seed: u64,
    ) -> Self {
        let height_field = HeightField::from_shading(&picture, circular);
        let normal = match maps.normals {
            Some(normals) => RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
                renormalize(normals[(x, y)])
            }),
            None => height_field.normal_map(),
        };
        Self {
            picture,
            albedo: maps.albedo,
            roughness: maps.roughness,
            metallic: maps.metallic,
            normal,
            height: height_field.height_map(),
            occlusion: height_field.occlusion_map(),
            seed,
            circular,
        }
    }

    /// Occlusion, roughness and metallic in red, green and blue, as glTF packs them.
    pub fn orm(&self) -> RgbImage {
        RgbImage::from_fn(self.albedo.width(), self.albedo.height(), |x, y| {
            let Luma([occlusion]) = self.occlusion[(x, y)];
            let Luma([roughness]) = self.roughness[(x, y)];
            let Luma([metallic]) = self.metallic[(x, y)];
            Rgb([occlusion, roughness, metallic])
        })
    }
}

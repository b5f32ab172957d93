//! The maps of a material, from what the models estimate.

use std::path::PathBuf;

use image::{GrayImage, ImageBuffer, Luma, Rgb, RgbImage};

use super::export::MapKind;
use super::guided::Guide;
use super::height::HeightField;
use super::info::MaterialSettings;
use super::textures::MaterialTextures;
use crate::error::Result;
use crate::models::SurfaceOutput;
use crate::ops::Circular;
use crate::picture::raster::{Field, Raster, to_byte, to_unit};
use crate::progress::Monitor;

/// The maps of a material, all of one size.
///
/// Only the picture and the albedo are sRGB; the rest are linear data.
///
/// ```
/// # #[cfg(feature = "demo")] {
/// use rushlight::{Engine, MapFormat, ModelSource, Preset, Request, TextureRequest};
///
/// let engine = Engine::builder(ModelSource::demo()).build()?;
/// let request = Request::new("grey cobblestone").steps(2);
/// let material = engine.texture(&TextureRequest::new(request).size(64))?;
/// # let folder = tempfile::tempdir().unwrap();
/// material.save(&folder, Preset::Unity, MapFormat::Png)?;
/// assert!(folder.path().join("GreyCobblestone_BaseMap.png").exists());
/// # }
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Material {
    /// The lit picture that the maps come from.
    pub picture: RgbImage,
    /// The colour without lighting.
    pub albedo: RgbImage,
    /// 0 is smooth.
    pub roughness: GrayImage,
    /// 255 is metal.
    pub metallic: GrayImage,
    /// The height's unit normals, with X right and Y up.
    pub normal: RgbImage,
    /// Lighter is higher.
    pub height: ImageBuffer<Luma<u16>, Vec<u16>>,
    /// The height from black to white, as a fraction of the longer side. A displacement of this much
    /// agrees with the normals.
    pub height_scale: f32,
    /// Ambient occlusion, from the height: 255 is unoccluded.
    pub occlusion: GrayImage,
    /// The picture's seed.
    pub seed: u64,
    /// The maps for a GPU, if the request asked to [pack](crate::TextureRequest::pack) them.
    pub textures: Option<MaterialTextures>,
    /// The picture's variation seed, if it is a variation.
    pub variation_seed: Option<u64>,
    /// The files that its job wrote, if the request asked to [save](crate::TextureRequest::save_to) it.
    pub files: Vec<PathBuf>,
    pub(super) circular: Circular,
    pub(super) settings: MaterialSettings,
}

/// What the models give for a picture, each at a size of its own.
pub(crate) struct Estimates {
    /// See [`SurfaceOutput`].
    pub surface: Field<{ SurfaceOutput::COUNT }>,
    /// These two take the place of the surface network's.
    pub appearance: Option<Appearance>,
    pub geometry: Option<Geometry>,
}

pub(crate) struct Appearance {
    pub albedo: RgbImage,
    pub roughness: GrayImage,
    pub metallic: GrayImage,
}

/// With channels from 0 to 1.
pub(crate) enum Geometry {
    Normals(Field<3>),
    Depth(Field<3>),
}

fn to_gray(raster: Raster, field: Field<1>) -> Result<GrayImage> {
    raster.image(field.dimensions(), |x, y| Luma(field[(x, y)].map(to_byte)))
}

impl Appearance {
    fn from_surface(
        raster: Raster,
        picture: &RgbImage,
        surface: &Field<{ SurfaceOutput::COUNT }>,
    ) -> Result<Self> {
        let guide = Guide::new(raster, picture, surface.dimensions())?;
        let upsample =
            |output: SurfaceOutput| guide.upsample(|x, y| surface[(x, y)][output as usize]);
        let roughness = to_gray(raster, upsample(SurfaceOutput::Roughness)?)?;
        let metallic = to_gray(raster, upsample(SurfaceOutput::Metallic)?)?;
        let gain = upsample(SurfaceOutput::Gain)?;
        let highlight = upsample(SurfaceOutput::Highlight)?;
        let albedo = raster.image(picture.dimensions(), |x, y| {
            let unlit = |level| (to_unit(level) - highlight[(x, y)][0]) * gain[(x, y)][0];
            Rgb(picture[(x, y)].0.map(unlit).map(to_byte))
        })?;
        Ok(Self {
            albedo,
            roughness,
            metallic,
        })
    }

    fn upsampled(self, raster: Raster, picture: &RgbImage) -> Result<Self> {
        let size = picture.dimensions();
        if self.albedo.dimensions() == size {
            return Ok(self);
        }
        let guide = Guide::new(raster, picture, self.albedo.dimensions())?;
        let upsample = |level: &dyn Fn((u32, u32)) -> u8| {
            to_gray(raster, guide.upsample(|x, y| to_unit(level((x, y))))?)
        };
        let color = |channel: usize| upsample(&|at| self.albedo[at][channel]);
        let colors = [color(0)?, color(1)?, color(2)?];
        let pixel = |x, y| Rgb(colors.each_ref().map(|color| color[(x, y)][0]));
        Ok(Self {
            albedo: raster.image(size, pixel)?,
            roughness: upsample(&|at| self.roughness[at][0])?,
            metallic: upsample(&|at| self.metallic[at][0])?,
        })
    }
}

impl Material {
    /// About the most RAM that making a material and saving it take, for each of its pixels.
    pub(crate) const BYTES_PER_PIXEL: usize = 40;

    pub(crate) fn new(
        raster: Raster,
        picture: RgbImage,
        estimates: Estimates,
        seed: u64,
        settings: MaterialSettings,
    ) -> Result<Self> {
        let surface = &estimates.surface;
        let appearance = match estimates.appearance {
            Some(appearance) => appearance.upsampled(raster, &picture)?,
            None => Appearance::from_surface(raster, &picture, surface)?,
        };
        let relief = match estimates.geometry {
            Some(Geometry::Normals(normals)) => HeightField::from_normals(raster, &normals)?,
            Some(Geometry::Depth(depth)) => HeightField::from_depth(raster, &depth)?,
            None => HeightField::from_pixels(raster, surface.dimensions(), |x, y| {
                surface[(x, y)][SurfaceOutput::Height as usize]
            })?,
        };
        let relief = relief.upsampled(&picture)?;
        let (height, height_scale) = relief.height_map()?;
        Ok(Self {
            picture,
            albedo: appearance.albedo,
            roughness: appearance.roughness,
            metallic: appearance.metallic,
            normal: relief.normal_map()?,
            height,
            height_scale,
            occlusion: relief.occlusion_map()?,
            seed,
            textures: None,
            variation_seed: None,
            files: Vec::new(),
            circular: raster.circular,
            settings,
        })
    }

    /// What its files are named after. See [`TextureRequest::name`](crate::TextureRequest::name).
    pub fn name(&self) -> String {
        self.settings.name.text()
    }

    /// Occlusion, roughness and metallic in red, green and blue, as glTF packs them.
    pub fn orm(&self) -> RgbImage {
        RgbImage::from_fn(self.albedo.width(), self.albedo.height(), |x, y| {
            let [channels @ .., _] = self.texel(MapKind::Orm, x, y);
            Rgb(channels)
        })
    }

    pub(super) fn raster<'a>(&self, monitor: &'a Monitor) -> Raster<'a> {
        Raster {
            circular: self.circular,
            monitor,
        }
    }
}

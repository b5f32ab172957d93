//! Each game engine's file names, channel packing and normal convention.

use image::{DynamicImage, Rgb, RgbImage, Rgba, RgbaImage};

use super::export_map::{Map, MapKind};
use super::format::MapFormat;
use super::maps::Material;

/// The conventions that a material's files follow.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Preset {
    /// `albedo`, `roughness`, `metallic`, `normal` with Y up, `height`, `ao` and `orm`.
    #[default]
    Gltf,
    /// `T_BaseColor`, `T_Normal` with Y down, `T_ORM` and `T_Height`.
    Unreal,
    /// `BaseMap`, `Normal` with Y up, `Height`, and `MaskMap`: metallic in red, occlusion in green,
    /// smoothness in alpha.
    Unity,
    /// `albedo`, `normal` with Y up, `orm` and `height`, for an `ORMMaterial3D`.
    Godot,
}

impl Preset {
    pub(super) fn maps(self, material: &Material) -> Vec<Map> {
        let mut normal = material.normal.clone();
        if self == Self::Unreal {
            for Rgb([_, y, _]) in normal.pixels_mut() {
                *y = 255 - *y;
            }
        }
        let packed: DynamicImage = if self == Self::Unity {
            unity_mask_map(&material.orm()).into()
        } else {
            material.orm().into()
        };
        let images = [
            material.albedo.clone().into(),
            normal.into(),
            packed,
            material.height.clone().into(),
            material.roughness.clone().into(),
            material.metallic.clone().into(),
            material.occlusion.clone().into(),
        ];
        let maps = self.names().zip(images);
        maps.map(|((name, kind), image)| Map::new(name, image, kind))
            .collect()
    }

    pub(super) fn file_names(self, format: MapFormat) -> Vec<String> {
        self.names()
            .map(|(name, kind)| format.file_name(name, kind))
            .collect()
    }

    /// Those of the albedo, the normals, the packed map and the height, and then of any others.
    fn names(self) -> impl Iterator<Item = (&'static str, MapKind)> {
        let names: &[&str] = match self {
            Self::Gltf => &[
                "albedo",
                "normal",
                "orm",
                "height",
                "roughness",
                "metallic",
                "ao",
            ],
            Self::Godot => &["albedo", "normal", "orm", "height"],
            Self::Unreal => &["T_BaseColor", "T_Normal", "T_ORM", "T_Height"],
            Self::Unity => &["BaseMap", "Normal", "MaskMap", "Height"],
        };
        let kinds = [
            MapKind::Color,
            MapKind::Normal,
            MapKind::Data,
            MapKind::Height,
        ];
        names
            .iter()
            .copied()
            .zip(kinds.into_iter().chain(std::iter::repeat(MapKind::Data)))
    }
}

fn unity_mask_map(orm: &RgbImage) -> RgbaImage {
    RgbaImage::from_fn(orm.width(), orm.height(), |x, y| {
        let Rgb([occlusion, roughness, metallic]) = orm[(x, y)];
        Rgba([metallic, occlusion, 0, 255 - roughness])
    })
}

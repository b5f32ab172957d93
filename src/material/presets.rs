//! Each game engine's file names, channel packing and normal convention.

use image::{DynamicImage, Rgb, RgbImage, Rgba, RgbaImage};

use super::export_map::{Map, MapKind};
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

/// The file names of the maps that every preset has.
struct MapNames {
    albedo: &'static str,
    normal: &'static str,
    packed: &'static str,
    height: &'static str,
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
        let names = self.names();
        let mut maps = vec![
            Map::new(names.albedo, material.albedo.clone(), MapKind::Color),
            Map::new(names.normal, normal, MapKind::Normal),
            Map::new(names.packed, packed, MapKind::Data),
            Map::new(names.height, material.height.clone(), MapKind::Height),
        ];
        if self == Self::Gltf {
            maps.extend([
                Map::new("roughness", material.roughness.clone(), MapKind::Data),
                Map::new("metallic", material.metallic.clone(), MapKind::Data),
                Map::new("ao", material.occlusion.clone(), MapKind::Data),
            ]);
        }
        maps
    }

    fn names(self) -> MapNames {
        match self {
            Self::Gltf | Self::Godot => MapNames {
                albedo: "albedo",
                normal: "normal",
                packed: "orm",
                height: "height",
            },
            Self::Unreal => MapNames {
                albedo: "T_BaseColor",
                normal: "T_Normal",
                packed: "T_ORM",
                height: "T_Height",
            },
            Self::Unity => MapNames {
                albedo: "BaseMap",
                normal: "Normal",
                packed: "MaskMap",
                height: "Height",
            },
        }
    }
}

fn unity_mask_map(orm: &RgbImage) -> RgbaImage {
    RgbaImage::from_fn(orm.width(), orm.height(), |x, y| {
        let Rgb([occlusion, roughness, metallic]) = orm[(x, y)];
        Rgba([metallic, occlusion, 0, 255 - roughness])
    })
}

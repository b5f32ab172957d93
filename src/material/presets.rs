//! Each game engine's names, packing and direction of normals.

use image::{DynamicImage, Rgba, RgbaImage};

use super::Material;
use super::compress::Content::{self, Colour, Data, Height, Normals};

/// Whose conventions a material's files follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Preset {
    /// `albedo`, `roughness`, `metallic`, `normal` with Y up, `height`, `ao` and `orm`.
    #[default]
    Gltf,
    /// `T_BaseColor`, `T_Normal` with Y down, `T_ORM` and `T_Height`.
    Unreal,
    /// `BaseMap`, `Normal` with Y up, `Height`, and `MaskMap`: metallic in red, occlusion in green, smoothness in alpha.
    Unity,
    /// `albedo`, `normal` with Y up, `orm` and `height`, for an `ORMMaterial3D`.
    Godot,
}

impl Preset {
    pub(super) fn maps(self, material: &Material) -> Vec<(&'static str, DynamicImage, Content)> {
        let (mut normal, orm) = (material.normal.clone(), material.orm());
        normal.pixels_mut().filter(|_| self == Self::Unreal).for_each(|pixel| pixel[1] = 255 - pixel[1]);
        let mask = |x, y| {
            let [occlusion, roughness, metallic] = orm[(x, y)].0;
            Rgba([metallic, occlusion, 0, 255 - roughness])
        };
        let packed =
            if self == Self::Unity { RgbaImage::from_fn(orm.width(), orm.height(), mask).into() } else { orm.into() };
        let [albedo_name, normal_name, packed_name, height_name] = match self {
            Self::Gltf | Self::Godot => ["albedo", "normal", "orm", "height"],
            Self::Unreal => ["T_BaseColor", "T_Normal", "T_ORM", "T_Height"],
            Self::Unity => ["BaseMap", "Normal", "MaskMap", "Height"],
        };
        let mut maps = vec![
            (albedo_name, material.albedo.clone().into(), Colour),
            (normal_name, normal.into(), Normals),
            (packed_name, packed, Data),
            (height_name, material.height.clone().into(), Height),
        ];
        let apart = [("roughness", &material.roughness), ("metallic", &material.metallic), ("ao", &material.occlusion)];
        maps.extend(
            apart.into_iter().filter(|_| self == Self::Gltf).map(|(name, map)| (name, map.clone().into(), Data)),
        );
        maps
    }
}

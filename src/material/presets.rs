//! Each game engine's file names and set of maps.

use super::export::MapKind;
use super::name::Name;

/// The conventions that a material's files follow. The examples are for "red brick".
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    strum::Display,
    strum::EnumIter,
    strum::EnumString,
    strum::VariantNames,
)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Preset {
    /// `albedo`, `roughness`, `metallic`, `normal` with Y up, `height`, `ao` and `orm`. A material
    /// that was [given a name](crate::TextureRequest::name) has `red_brick_albedo`, and so on.
    #[default]
    Gltf,
    /// `T_RedBrick_BC`, `T_RedBrick_N` with Y down, `T_RedBrick_ORM` and `T_RedBrick_H`.
    Unreal,
    /// `RedBrick_BaseMap`, `RedBrick_Normal` with Y up, `RedBrick_Height`, and `RedBrick_MaskMap`:
    /// metallic in red, occlusion in green, smoothness in alpha.
    Unity,
    /// `red_brick_albedo`, `red_brick_normal` with Y up, `red_brick_orm` and `red_brick_height`.
    Godot,
}

impl Preset {
    /// The colour, the normals, the packed map and the height, and then any others. Each has the
    /// end of its file's name.
    pub(super) fn maps(self) -> &'static [(MapKind, &'static str)] {
        const GLTF: &[(MapKind, &str)] = &[
            (MapKind::Albedo, "albedo"),
            (MapKind::Normal, "normal"),
            (MapKind::Orm, "orm"),
            (MapKind::Height, "height"),
            (MapKind::Roughness, "roughness"),
            (MapKind::Metallic, "metallic"),
            (MapKind::Occlusion, "ao"),
        ];
        match self {
            Self::Gltf => GLTF,
            Self::Godot => &GLTF[..4],
            Self::Unreal => &[
                (MapKind::Albedo, "BC"),
                (MapKind::NormalYDown, "N"),
                (MapKind::Orm, "ORM"),
                (MapKind::Height, "H"),
            ],
            Self::Unity => &[
                (MapKind::Albedo, "BaseMap"),
                (MapKind::Normal, "Normal"),
                (MapKind::MaskMap, "MaskMap"),
                (MapKind::Height, "Height"),
            ],
        }
    }

    /// That of a texture, without its extension.
    pub(super) fn file_stem(self, name: &Name, suffix: &str) -> String {
        let capitalized = Name::derived([suffix]).pascal_case();
        match self {
            Self::Gltf if !name.is_given => suffix.into(),
            Self::Gltf | Self::Godot => format!("{}_{suffix}", name.snake_case()),
            Self::Unreal => format!("T_{}_{capitalized}", name.pascal_case()),
            Self::Unity => format!("{}_{capitalized}", name.pascal_case()),
        }
    }

    pub(super) fn glb_name(self, name: &Name) -> String {
        match self {
            Self::Unreal => format!("M_{}.glb", name.pascal_case()),
            _ => self.file_stem(name, "material") + ".glb",
        }
    }
}

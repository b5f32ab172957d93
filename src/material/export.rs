//! The maps of a material as engines take them: channel packing and the normal convention.

use super::maps::Material;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum MapKind {
    /// The only one in sRGB.
    Albedo,
    Normal,
    NormalYDown,
    /// Occlusion, roughness and metallic.
    Orm,
    /// Unity's: metallic, occlusion, nothing, and smoothness.
    MaskMap,
    Height,
    Roughness,
    Metallic,
    Occlusion,
}

impl MapKind {
    pub fn is_normal(self) -> bool {
        matches!(self, Self::Normal | Self::NormalYDown)
    }

    pub fn channels(self) -> usize {
        match self {
            Self::MaskMap => 4,
            Self::Albedo | Self::Normal | Self::NormalYDown | Self::Orm => 3,
            Self::Height | Self::Roughness | Self::Metallic | Self::Occlusion => 1,
        }
    }
}

impl Material {
    /// One RGBA pixel of a map. A map of one channel is grey.
    pub(super) fn texel(&self, kind: MapKind, x: u32, y: u32) -> [u8; 4] {
        let opaque = |[red, green, blue]: [u8; 3]| [red, green, blue, 255];
        let roughness = || self.roughness[(x, y)][0];
        let metallic = || self.metallic[(x, y)][0];
        let occlusion = || self.occlusion[(x, y)][0];
        match kind {
            MapKind::Albedo => opaque(self.albedo[(x, y)].0),
            MapKind::Normal => opaque(self.normal[(x, y)].0),
            MapKind::NormalYDown => {
                let [right, up, out] = self.normal[(x, y)].0;
                opaque([right, 255 - up, out])
            }
            MapKind::Orm => opaque([occlusion(), roughness(), metallic()]),
            MapKind::MaskMap => [metallic(), occlusion(), 0, 255 - roughness()],
            MapKind::Height => opaque([(self.height[(x, y)][0] >> 8) as u8; 3]),
            MapKind::Roughness => opaque([roughness(); 3]),
            MapKind::Metallic => opaque([metallic(); 3]),
            MapKind::Occlusion => opaque([occlusion(); 3]),
        }
    }
}

//! Giving a material's textures to Godot, one in each frame.

use godot::classes::base_material_3d::{Feature, TextureChannel, TextureFilter, TextureParam};
use godot::classes::image::Format;
use godot::classes::{Image, ImageTexture, StandardMaterial3D};
use godot::prelude::*;
use rushlight::{MapTexture, MaterialTextures, TextureFormat};

/// Godot's `heightmap_scale` is in hundredths of the texture's side.
const HEIGHT_UNITS: f32 = 100.0;

pub struct Upload {
    pub material: Gd<StandardMaterial3D>,
    remaining: Vec<(MapTexture, &'static [TextureParam])>,
}

impl Upload {
    pub fn new(textures: MaterialTextures, height_scale: f32, parallax: bool) -> Self {
        let mut material = StandardMaterial3D::new_gd();
        material.set_feature(Feature::NORMAL_MAPPING, true);
        material.set_feature(Feature::AMBIENT_OCCLUSION, true);
        material.set_feature(Feature::HEIGHT_MAPPING, parallax);
        material.set_heightmap_scale(HEIGHT_UNITS * height_scale);
        material.set_ao_texture_channel(TextureChannel::RED);
        material.set_roughness_texture_channel(TextureChannel::GREEN);
        material.set_metallic_texture_channel(TextureChannel::BLUE);
        material.set_metallic(1.0);
        material.set_texture_filter(TextureFilter::LINEAR_WITH_MIPMAPS_ANISOTROPIC);
        let packed_slots = &[
            TextureParam::AMBIENT_OCCLUSION,
            TextureParam::ROUGHNESS,
            TextureParam::METALLIC,
        ];
        let remaining: Vec<(_, &[_])> = vec![
            (textures.albedo, &[TextureParam::ALBEDO]),
            (textures.normal, &[TextureParam::NORMAL]),
            (textures.packed, packed_slots),
            (textures.height, &[TextureParam::HEIGHTMAP]),
        ];
        Self {
            material,
            remaining,
        }
    }

    /// Uploads the next texture, and says whether the material is whole.
    pub fn step(&mut self) -> Result<bool, String> {
        if let Some((texture, slots)) = self.remaining.pop() {
            let texture = to_texture(&texture).ok_or("Godot did not take a texture")?;
            for &slot in slots {
                self.material.set_texture(slot, &texture);
            }
        }
        Ok(self.remaining.is_empty())
    }
}

fn to_texture(texture: &MapTexture) -> Option<Gd<ImageTexture>> {
    let format = match texture.format {
        TextureFormat::Rgba8 => Format::RGBA8,
        TextureFormat::R8 => Format::R8,
        TextureFormat::Bc7 => Format::BPTC_RGBA,
        TextureFormat::Bc5 => Format::RGTC_RG,
        TextureFormat::Bc4 => Format::RGTC_R,
        _ => return None,
    };
    let bytes = PackedByteArray::from(texture.data.as_slice());
    let (width, height) = (texture.width as i32, texture.height as i32);
    let image = Image::create_from_data(width, height, true, format, &bytes)?;
    ImageTexture::create_from_image(&image)
}

//! A material's textures as Bevy's assets. Bevy is on another release of wgpu, so it is given
//! texels and not textures.

use bevy::asset::RenderAssetUsages;
use bevy::image::{ImageAddressMode, ImageSampler, ImageSamplerDescriptor};
use bevy::prelude::*;
use bevy::render::render_resource::{Extent3d, TextureDimension, TextureFormat};
use rushlight::{MapTexture, MaterialTextures};

/// The maps of a finished material. They have mipmaps, and repeat.
#[derive(Clone, Debug)]
pub struct MaterialImages {
    /// The base colour.
    pub albedo: Handle<Image>,
    /// With Y up.
    pub normal: Handle<Image>,
    /// Occlusion, roughness and metallic.
    pub orm: Handle<Image>,
}

impl MaterialImages {
    pub(crate) fn new(textures: MaterialTextures, images: &mut Assets<Image>) -> Self {
        Self {
            albedo: images.add(to_image(textures.albedo)),
            normal: images.add(to_image(textures.normal)),
            orm: images.add(to_image(textures.packed)),
        }
    }

    /// Puts them on a material, and leaves the rest of it as it is.
    pub fn apply(&self, material: &mut StandardMaterial) {
        material.base_color_texture = Some(self.albedo.clone());
        material.normal_map_texture = Some(self.normal.clone());
        material.metallic_roughness_texture = Some(self.orm.clone());
        material.occlusion_texture = Some(self.orm.clone());
        material.metallic = 1.0;
        material.perceptual_roughness = 1.0;
    }
}

/// The texels are moved, not copied.
fn to_image(texture: MapTexture) -> Image {
    let mut format = match texture.format {
        rushlight::TextureFormat::Bc7 => TextureFormat::Bc7RgbaUnorm,
        rushlight::TextureFormat::Bc5 => TextureFormat::Bc5RgUnorm,
        _ => TextureFormat::Rgba8Unorm,
    };
    if texture.is_srgb {
        format = format.add_srgb_suffix();
    }
    let size = Extent3d {
        width: texture.width,
        height: texture.height,
        depth_or_array_layers: 1,
    };
    let usage = RenderAssetUsages::RENDER_WORLD;
    let mut image = Image::new_uninit(size, TextureDimension::D2, format, usage);
    image.texture_descriptor.mip_level_count = texture.mip_levels;
    image.data = Some(texture.data);
    let mut sampler = ImageSamplerDescriptor::linear();
    sampler.set_address_mode(ImageAddressMode::Repeat);
    sampler.set_anisotropic_filter(8);
    image.sampler = ImageSampler::Descriptor(sampler);
    image
}

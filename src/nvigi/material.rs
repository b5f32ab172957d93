//! A whole material for a host: its parameters, and its maps in memory.

use std::ffi::CString;
use std::path::PathBuf;

use super::abi::{self, CStrPtr, RushlightMaterial, RushlightTextureParameters};
use super::chain;
use super::error::Result;
use super::request::enum_value;
use crate::{
    Compression, MapFormat, MapTexture, Material, Preset, Request, TextureFormat, TextureRequest,
};

/// Indexed by `RushlightPreset`.
const PRESETS: [Preset; 4] = [Preset::Gltf, Preset::Unreal, Preset::Unity, Preset::Godot];
/// Indexed by `RushlightFormat`.
const FORMATS: [MapFormat; 3] = [MapFormat::Png, MapFormat::Ktx2, MapFormat::Dds];
/// Indexed by `RushlightPacking`.
const PACKINGS: [Option<Compression>; 3] =
    [None, Some(Compression::None), Some(Compression::Block)];
/// Indexed by `RushlightTextureFormat`.
const TEXTURE_FORMATS: [TextureFormat; 5] = [
    TextureFormat::Rgba8,
    TextureFormat::R8,
    TextureFormat::Bc7,
    TextureFormat::Bc5,
    TextureFormat::Bc4,
];

pub struct TextureOptions {
    /// 0 for the request's own size.
    size: u32,
    circular_x: bool,
    circular_y: bool,
    name: Option<String>,
    packing: Option<Compression>,
    /// Where the material's files are written, if anywhere.
    folder: Option<PathBuf>,
    preset: Preset,
    format: MapFormat,
}

impl TextureOptions {
    pub unsafe fn read(texture: &RushlightTextureParameters) -> Result<Self> {
        let preset = enum_value("RushlightPreset", &PRESETS, texture.preset as i32)?;
        let format = enum_value("RushlightFormat", &FORMATS, texture.format as i32)?;
        let packing = enum_value("RushlightPacking", &PACKINGS, texture.packing as i32)?;
        // SAFETY: the string is the host's.
        let folder = unsafe { chain::string("utf8OutputFolder", texture.utf8_output_folder) }?;
        // SAFETY: as above.
        let name = unsafe { chain::string("utf8Name", texture.utf8_name) }?;
        Ok(Self {
            size: texture.size,
            circular_x: texture.circular_x != 0,
            circular_y: texture.circular_y != 0,
            name: name.map(String::from),
            packing: packing.flatten(),
            folder: folder.map(PathBuf::from),
            preset: preset.unwrap_or_default(),
            format: format.unwrap_or_default(),
        })
    }

    pub fn request(&self, image: Request) -> TextureRequest {
        let mut request = TextureRequest::new(image).circular(self.circular_x, self.circular_y);
        if self.size > 0 {
            request = request.size(self.size);
        }
        if let Some(name) = &self.name {
            request = request.name(name);
        }
        if let Some(compression) = self.packing {
            request = request.pack(self.preset, compression);
        }
        if let Some(folder) = &self.folder {
            request = request.save_to(folder, self.preset, self.format);
        }
        request
    }
}

/// A `RushlightMaterial` that owns its maps.
pub struct OwnedMaterial {
    pub abi: RushlightMaterial,
    _files: Vec<CString>,
    _file_pointers: Vec<CStrPtr>,
    _material: Material,
}

impl OwnedMaterial {
    pub fn new(material: Material) -> Self {
        let paths = material.files.iter();
        let files: Vec<_> = paths
            .map(|path| abi::c_string(&path.to_string_lossy()))
            .collect();
        let file_pointers: Vec<_> = files.iter().map(|file| file.as_ptr()).collect();
        let mut abi = RushlightMaterial {
            width: material.albedo.width(),
            height: material.albedo.height(),
            height_scale: material.height_scale,
            picture: material.picture.as_ptr(),
            albedo: material.albedo.as_ptr(),
            normal: material.normal.as_ptr(),
            roughness: material.roughness.as_ptr(),
            metallic: material.metallic.as_ptr(),
            occlusion: material.occlusion.as_ptr(),
            height_map: material.height.as_ptr(),
            seed: material.seed as i64,
            variation_seed: abi::optional_seed(material.variation_seed),
            utf8_files: file_pointers.as_ptr(),
            num_files: file_pointers.len(),
            ..Default::default()
        };
        if let Some(textures) = &material.textures {
            abi.albedo_texture = texture(&textures.albedo);
            abi.normal_texture = texture(&textures.normal);
            abi.packed_texture = texture(&textures.packed);
            abi.height_texture = texture(&textures.height);
        }
        Self {
            abi,
            _files: files,
            _file_pointers: file_pointers,
            _material: material,
        }
    }
}

fn texture(texture: &MapTexture) -> abi::Texture {
    let mut formats = TEXTURE_FORMATS.iter();
    abi::Texture {
        data: texture.data.as_ptr(),
        size_in_bytes: texture.data.len(),
        mip_levels: texture.mip_levels,
        format: formats
            .position(|format| *format == texture.format)
            .unwrap_or(0) as u32,
        is_srgb: texture.is_srgb.into(),
    }
}

//! The DDS and KTX2 containers for block-compressed textures.

use dds::header::{AlphaMode, Dx10Header, DxgiFormat};
use ktx2::{Header, Index, LevelIndex, dfd};

use super::format::Encoded;
use super::textures::{MapTexture, TextureFormat};
use crate::progress::Monitor;

/// KTX2 aligns levels to the block size, which is the same for BC5 and BC7.
const BLOCK_BYTES: usize = 16;

/// `texture` is BC7 or BC5.
pub(super) fn to_dds(texture: &MapTexture, monitor: &Monitor) -> Encoded {
    let format = match texture.format {
        TextureFormat::Bc5 => DxgiFormat::BC5_UNORM,
        _ if texture.is_srgb => DxgiFormat::BC7_UNORM_SRGB,
        _ => DxgiFormat::BC7_UNORM,
    };
    let header = Dx10Header::new_image(texture.width, texture.height, format);
    let header = dds::header::Header::from(header.with_alpha_mode(AlphaMode::Unknown));
    let mut bytes = Vec::new();
    header
        .with_mipmap_count(texture.mip_levels)
        .write(&mut bytes)?;
    monitor.append(&mut bytes, &texture.data)?;
    Ok(bytes)
}

/// The file is the header, the level index, the data format descriptor (DFD), and then the
/// levels, the smallest first.
pub(super) fn to_ktx2(texture: &MapTexture, monitor: &Monitor) -> Encoded {
    let levels = texture.levels();
    let format = match texture.format {
        TextureFormat::Bc5 => ktx2::Format::BC5_UNORM_BLOCK,
        _ if texture.is_srgb => ktx2::Format::BC7_SRGB_BLOCK,
        _ => ktx2::Format::BC7_UNORM_BLOCK,
    };
    let (basic_dfd, type_size) = dfd::Basic::from_format(format)?;
    let dfd_block = dfd::Block::Basic(basic_dfd).to_vec();
    let dfd_offset = Header::LENGTH + levels.len() * LevelIndex::LENGTH;
    // The DFD starts with its own length.
    let dfd_len = size_of::<u32>() + dfd_block.len();
    let data_offset = (dfd_offset + dfd_len).next_multiple_of(BLOCK_BYTES);
    let header = Header {
        format: Some(format),
        type_size,
        pixel_width: texture.width,
        pixel_height: texture.height,
        pixel_depth: 0,
        layer_count: 0,
        face_count: 1,
        level_count: texture.mip_levels,
        supercompression_scheme: None,
        index: Index {
            dfd_byte_offset: dfd_offset as u32,
            dfd_byte_length: dfd_len as u32,
            kvd_byte_offset: 0,
            kvd_byte_length: 0,
            sgd_byte_offset: 0,
            sgd_byte_length: 0,
        },
    };
    let mut bytes = header.as_bytes().to_vec();
    for level in &levels {
        let smaller_levels_len = texture.data.len() - level.end;
        let entry = LevelIndex {
            byte_offset: (data_offset + smaller_levels_len) as u64,
            byte_length: level.len() as u64,
            uncompressed_byte_length: level.len() as u64,
        };
        bytes.extend(entry.as_bytes());
    }
    bytes.extend((dfd_len as u32).to_le_bytes());
    bytes.extend(dfd_block);
    bytes.resize(data_offset, 0);
    for level in levels.into_iter().rev() {
        monitor.append(&mut bytes, &texture.data[level])?;
    }
    Ok(bytes)
}

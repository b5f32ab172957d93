//! The DDS and KTX2 containers for block-compressed textures.

use std::error::Error;

use dds::header::{AlphaMode, Dx10Header, DxgiFormat};
use ktx2::{Header, Index, LevelIndex, dfd};

/// KTX2 aligns levels to the block size, which is the same for BC5 and BC7.
const BLOCK_BYTES: usize = 16;

#[derive(Clone, Copy)]
pub(super) enum BlockFormat {
    Bc7Srgb,
    Bc7,
    Bc5,
}

pub(super) struct CompressedTexture {
    pub format: BlockFormat,
    pub width: u32,
    pub height: u32,
    /// The blocks of each mipmap level, the largest first.
    pub levels: Vec<Vec<u8>>,
}

impl CompressedTexture {
    pub fn to_dds(&self) -> Result<Vec<u8>, Box<dyn Error>> {
        let format = match self.format {
            BlockFormat::Bc7Srgb => DxgiFormat::BC7_UNORM_SRGB,
            BlockFormat::Bc7 => DxgiFormat::BC7_UNORM,
            BlockFormat::Bc5 => DxgiFormat::BC5_UNORM,
        };
        let header = Dx10Header::new_image(self.width, self.height, format);
        let header = dds::header::Header::from(header.with_alpha_mode(AlphaMode::Unknown));
        let mut bytes = Vec::new();
        header
            .with_mipmap_count(self.levels.len() as u32)
            .write(&mut bytes)?;
        bytes.extend(self.levels.iter().flatten());
        Ok(bytes)
    }

    /// The file is the header, the level index, the data format descriptor (DFD), and then the
    /// levels, the smallest first.
    pub fn to_ktx2(&self) -> Result<Vec<u8>, Box<dyn Error>> {
        let format = match self.format {
            BlockFormat::Bc7Srgb => ktx2::Format::BC7_SRGB_BLOCK,
            BlockFormat::Bc7 => ktx2::Format::BC7_UNORM_BLOCK,
            BlockFormat::Bc5 => ktx2::Format::BC5_UNORM_BLOCK,
        };
        let (basic_dfd, type_size) = dfd::Basic::from_format(format)?;
        let dfd_block = dfd::Block::Basic(basic_dfd).to_vec();
        let dfd_offset = Header::LENGTH + self.levels.len() * LevelIndex::LENGTH;
        // The DFD starts with its own length.
        let dfd_len = size_of::<u32>() + dfd_block.len();
        let data_offset = (dfd_offset + dfd_len).next_multiple_of(BLOCK_BYTES);
        let header = Header {
            format: Some(format),
            type_size,
            pixel_width: self.width,
            pixel_height: self.height,
            pixel_depth: 0,
            layer_count: 0,
            face_count: 1,
            level_count: self.levels.len() as u32,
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
        for (index, level) in self.levels.iter().enumerate() {
            let smaller_levels_len: usize = self.levels[index + 1..].iter().map(Vec::len).sum();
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
        for level in self.levels.iter().rev() {
            bytes.extend(level);
        }
        Ok(bytes)
    }
}

//! GGUF files, versions 2 and 3, with llama.cpp's and ComfyUI's conventions.
//!
//! candle's reader rejects tensors of rank 5 and trusts the sizes in the header, so the header is
//! parsed here.

use std::collections::HashMap;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::common::{ParseResult, TRUNCATED, TensorSpec, WeightFile, checked_element_count};
use crate::weights::blocks::QUANTIZED_DTYPES;
use crate::weights::bytes::Bytes;
use crate::weights::encoding::Encoding;
use crate::weights::vocabulary::Vocabulary;
use crate::weights::weight::Weight;

pub(super) const MAGIC: &[u8] = b"GGUF";
/// The alignment of each tensor's data, unless the file specifies another.
pub(crate) const DEFAULT_ALIGNMENT: usize = 32;
const WRITTEN_VERSION: u32 = 3;

/// The limit on all counts in a header together. A vocabulary's arrays total about a million.
const MAX_ITEMS: usize = 1 << 23;
const MAX_STRING_BYTES: usize = 1 << 27;
const MAX_ALIGNMENT: u64 = 1 << 30;
const MAX_ARRAY_DEPTH: u32 = 4;
const MAX_RANK: u32 = 8;

/// Each floating-point dtype, and its type id.
const FLOAT_DTYPES: [(Encoding, u32); 4] = [
    (Encoding::F32, 0),
    (Encoding::F16, 1),
    (Encoding::F64, 28),
    (Encoding::Bf16, 30),
];

/// The types of metadata values.
mod value_type {
    pub const UINT8: u32 = 0;
    pub const INT8: u32 = 1;
    pub const UINT16: u32 = 2;
    pub const INT16: u32 = 3;
    pub const UINT32: u32 = 4;
    pub const INT32: u32 = 5;
    pub const FLOAT32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const UINT64: u32 = 10;
    pub const INT64: u32 = 11;
    pub const FLOAT64: u32 = 12;
}

type Metadata = HashMap<String, Value>;

/// Every supported dtype, and its type id.
fn dtypes() -> impl Iterator<Item = (Encoding, u32)> {
    let quantized = QUANTIZED_DTYPES.map(|(dtype, id)| (Encoding::Blocks(dtype), id));
    FLOAT_DTYPES.into_iter().chain(quantized)
}

fn corrupt(what: &str) -> String {
    format!("the GGUF header is corrupt: it has {what}")
}

/// A tensor's entry in the header.
struct TensorInfo {
    name: String,
    /// Outermost first, which is the reverse of the order in the file.
    dims: Vec<usize>,
    type_id: u32,
    /// Relative to the start of the data section.
    offset: usize,
}

struct HeaderParser<'a> {
    input: &'a [u8],
    /// The sum of the counts read so far.
    item_count: usize,
}

impl HeaderParser<'_> {
    fn read_bytes<const N: usize>(&mut self) -> ParseResult<[u8; N]> {
        let (bytes, rest) = self.input.split_first_chunk().ok_or(TRUNCATED)?;
        self.input = rest;
        Ok(*bytes)
    }

    fn read_u32(&mut self) -> ParseResult<u32> {
        Ok(u32::from_le_bytes(self.read_bytes()?))
    }

    fn read_size(&mut self) -> ParseResult<usize> {
        let size = u64::from_le_bytes(self.read_bytes()?);
        usize::try_from(size).map_err(|_| TRUNCATED.into())
    }

    fn read_count(&mut self) -> ParseResult<usize> {
        let count = self.read_size()?;
        self.item_count = self.item_count.saturating_add(count);
        if self.item_count > MAX_ITEMS {
            return Err(corrupt("an implausible count"));
        }
        Ok(count)
    }

    fn read_string(&mut self) -> ParseResult<String> {
        let len = self.read_size()?;
        if len >= MAX_STRING_BYTES {
            return Err(corrupt("an implausible string length"));
        }
        let bytes = self.input.split_off(..len).ok_or(TRUNCATED)?;
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }

    /// Signed integers and booleans are read as unsigned integers of the same width.
    fn read_value(&mut self, type_id: u32, depth: u32) -> ParseResult<Value> {
        use value_type::*;
        Ok(match type_id {
            UINT8 | INT8 | BOOL => u8::from_le_bytes(self.read_bytes()?).into(),
            UINT16 | INT16 => u16::from_le_bytes(self.read_bytes()?).into(),
            UINT32 | INT32 => self.read_u32()?.into(),
            UINT64 | INT64 => u64::from_le_bytes(self.read_bytes()?).into(),
            FLOAT32 => f32::from_le_bytes(self.read_bytes()?).into(),
            FLOAT64 => f64::from_le_bytes(self.read_bytes()?).into(),
            STRING => self.read_string()?.into(),
            ARRAY if depth < MAX_ARRAY_DEPTH => {
                let item_type = self.read_u32()?;
                let mut items = Vec::new();
                for _ in 0..self.read_count()? {
                    items.push(self.read_value(item_type, depth + 1)?);
                }
                items.into()
            }
            _ => return Err(corrupt("a value of an unknown type")),
        })
    }

    fn read_metadata(&mut self) -> ParseResult<Metadata> {
        let mut metadata = Metadata::new();
        for _ in 0..self.read_count()? {
            let key = self.read_string()?;
            let type_id = self.read_u32()?;
            metadata.insert(key, self.read_value(type_id, 0)?);
        }
        Ok(metadata)
    }

    fn read_tensor_info(&mut self) -> ParseResult<TensorInfo> {
        let name = self.read_string()?;
        let rank = self.read_u32()?;
        if rank > MAX_RANK {
            return Err(corrupt("an implausible rank"));
        }
        let mut dims = Vec::new();
        for _ in 0..rank {
            dims.push(self.read_size()?);
        }
        dims.reverse();
        let type_id = self.read_u32()?;
        let offset = self.read_size()?;
        Ok(TensorInfo {
            name,
            dims,
            type_id,
            offset,
        })
    }
}

/// `bytes` must start with [`MAGIC`].
pub(super) fn read(bytes: &Bytes) -> ParseResult<WeightFile> {
    let mut parser = HeaderParser {
        input: &bytes[MAGIC.len()..],
        item_count: 0,
    };
    let version = parser.read_u32()?;
    if !matches!(version, 2 | 3) {
        return Err(format!("GGUF version {version} is not supported"));
    }
    let tensor_count = parser.read_count()?;
    let mut metadata = parser.read_metadata()?;
    let mut infos = Vec::new();
    for _ in 0..tensor_count {
        infos.push(parser.read_tensor_info()?);
    }
    let header_len = bytes.len() - parser.input.len();
    let data_start = header_len.next_multiple_of(alignment(&metadata)?);

    let mut file = WeightFile::default();
    for info in infos {
        // ComfyUI reshapes tensors so that they can be quantized, and records the original shapes.
        let shape_key = format!("comfy.gguf.orig_shape.{}", info.name);
        let dims = take(&mut metadata, &shape_key).unwrap_or_else(|| info.dims.clone());
        let weight = read_tensor(bytes, data_start, &info, &dims)?;
        file.tensors.insert(info.name, weight);
    }
    for (key, value) in &metadata {
        if let Some(text) = value.as_str() {
            file.header.insert(key.clone(), text.to_owned());
        }
    }
    if let Some(tokens) = take(&mut metadata, "tokenizer.ggml.tokens") {
        file.vocabulary = Some(Vocabulary::Gguf {
            tokens,
            merges: take(&mut metadata, "tokenizer.ggml.merges").unwrap_or_default(),
            scores: take(&mut metadata, "tokenizer.ggml.scores").unwrap_or_default(),
        });
    }
    Ok(file)
}

fn alignment(metadata: &Metadata) -> ParseResult<usize> {
    let Some(value) = metadata.get("general.alignment") else {
        return Ok(DEFAULT_ALIGNMENT);
    };
    match value.as_u64() {
        Some(bytes) if bytes.is_power_of_two() && bytes <= MAX_ALIGNMENT => Ok(bytes as usize),
        _ => Err(corrupt("an invalid alignment")),
    }
}

/// The tensor that `info` describes, reshaped to `dims`.
fn read_tensor(
    bytes: &Bytes,
    data_start: usize,
    info: &TensorInfo,
    dims: &[usize],
) -> ParseResult<Weight> {
    let name = &info.name;
    let count = match checked_element_count(&info.dims) {
        Some(count) if checked_element_count(dims) == Some(count) => count,
        _ => return Err(corrupt(&format!("an implausible shape for {name}"))),
    };
    let Some((encoding, _)) = dtypes().find(|&(_, id)| id == info.type_id) else {
        let type_name = format!("GGML type {}", info.type_id);
        return Ok(Weight::unsupported(name, dims, type_name));
    };
    if !count.is_multiple_of(encoding.block_size()) {
        return Err(corrupt(&format!("a partial block in {name}")));
    }
    let start = data_start.saturating_add(info.offset);
    let data = bytes
        .slice(start, encoding.byte_len(count))
        .ok_or(TRUNCATED)?;
    Ok(Weight::new(name, dims, encoding, data))
}

/// Removes a metadata value. Returns `None` if it is absent or has another type.
fn take<T: DeserializeOwned>(metadata: &mut Metadata, key: &str) -> Option<T> {
    serde_json::from_value(metadata.remove(key)?).ok()
}

/// Serializes a header with string metadata. The tensors' data must follow it in the same order,
/// each padded to [`DEFAULT_ALIGNMENT`].
pub(crate) fn header(tensors: &[TensorSpec], metadata: &[(&str, &str)]) -> Vec<u8> {
    let mut header = MAGIC.to_vec();
    header.extend(WRITTEN_VERSION.to_le_bytes());
    write_size(&mut header, tensors.len());
    write_size(&mut header, metadata.len());
    for (key, value) in metadata {
        write_string(&mut header, key);
        header.extend(value_type::STRING.to_le_bytes());
        write_string(&mut header, value);
    }
    let mut offset = 0;
    for tensor in tensors {
        write_string(&mut header, &tensor.name);
        header.extend((tensor.dims.len() as u32).to_le_bytes());
        for &dim in tensor.dims.iter().rev() {
            write_size(&mut header, dim);
        }
        // Only fp8 has no type id, and it is never written.
        if let Some((_, id)) = dtypes().find(|&(encoding, _)| encoding == tensor.encoding) {
            header.extend(id.to_le_bytes());
        }
        write_size(&mut header, offset);
        offset += tensor.byte_len().next_multiple_of(DEFAULT_ALIGNMENT);
    }
    header.resize(header.len().next_multiple_of(DEFAULT_ALIGNMENT), 0);
    header
}

fn write_size(out: &mut Vec<u8>, size: usize) {
    out.extend((size as u64).to_le_bytes());
}

fn write_string(out: &mut Vec<u8>, text: &str) {
    write_size(out, text.len());
    out.extend(text.as_bytes());
}

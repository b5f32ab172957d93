//! safetensors files.
//!
//! Only the header goes through the `safetensors` crate. Its reader rejects the trailing bytes that
//! real files have, and its writer needs all the data at once.

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::json;

use super::common::{
    METADATA_KEY, ParseResult, TRUNCATED, TensorSpec, WeightFile, checked_element_count,
};
use crate::weights::bytes::Bytes;
use crate::weights::encoding::Encoding;
use crate::weights::vocabulary::Vocabulary;
use crate::weights::weight::Weight;

/// The size of the little-endian header length that a file starts with.
const LENGTH_BYTES: usize = 8;
/// The limit that the format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

const DTYPES: [(Dtype, Encoding); 6] = [
    (Dtype::F64, Encoding::F64),
    (Dtype::F32, Encoding::F32),
    (Dtype::F16, Encoding::F16),
    (Dtype::BF16, Encoding::Bf16),
    (Dtype::F8_E4M3, Encoding::F8E4M3),
    (Dtype::F8_E5M2, Encoding::F8E5M2),
];

fn encoding_of(dtype: Dtype) -> Option<Encoding> {
    let (_, encoding) = DTYPES.into_iter().find(|&(known, _)| known == dtype)?;
    Some(encoding)
}

fn dtype_of(encoding: Encoding) -> Option<Dtype> {
    let (dtype, _) = DTYPES.into_iter().find(|&(_, known)| known == encoding)?;
    Some(dtype)
}

pub(super) fn read(bytes: &Bytes) -> ParseResult<WeightFile> {
    let header_len = u64::from_le_bytes(*bytes.first_chunk().ok_or(TRUNCATED)?);
    if header_len > MAX_HEADER_BYTES {
        return Err(format!(
            "the safetensors header declares an implausible size of {header_len} bytes"
        ));
    }
    let json = bytes
        .slice(LENGTH_BYTES, header_len as usize)
        .ok_or(TRUNCATED)?;
    let header: Metadata = serde_json::from_slice(&json)
        .map_err(|error| format!("the safetensors header is corrupt: {error}"))?;
    let data_start = LENGTH_BYTES + json.len();

    let mut file = WeightFile::default();
    for (name, info) in header.tensors() {
        if checked_element_count(&info.shape).is_none() {
            return Err(format!("the tensor {name} has an implausible shape"));
        }
        let (start, end) = info.data_offsets;
        let data = bytes
            .slice(data_start.saturating_add(start), end - start)
            .ok_or(TRUNCATED)?;
        // ComfyUI's files carry their text encoder's SentencePiece model as a tensor of bytes.
        if name.ends_with("spiece_model") && info.dtype == Dtype::U8 {
            file.vocabulary = Vocabulary::parse(&data).ok();
        }
        let weight = match encoding_of(info.dtype) {
            Some(encoding) => Weight::new(&name, &info.shape, encoding, data),
            None => Weight::unsupported(&name, &info.shape, info.dtype.to_string()),
        };
        file.tensors.insert(name, weight);
    }
    file.header
        .extend(header.metadata().clone().unwrap_or_default());
    Ok(file)
}

/// Serializes a header. The tensors' data must follow it in the same order, without padding.
pub(crate) fn header(tensors: &[TensorSpec], metadata: &str) -> Vec<u8> {
    let mut entries = json!({"__metadata__": {"format": "pt", METADATA_KEY: metadata}});
    let mut start = 0;
    for tensor in tensors {
        let end = start + tensor.byte_len();
        entries[&tensor.name] = json!({
            "dtype": dtype_of(tensor.encoding),
            "shape": tensor.dims,
            "data_offsets": [start, end],
        });
        start = end;
    }
    let mut json = entries.to_string().into_bytes();
    json.resize(json.len().next_multiple_of(8), b' ');
    let mut header = (json.len() as u64).to_le_bytes().to_vec();
    header.extend(json);
    header
}

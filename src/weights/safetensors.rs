//! safetensors files. The header is read apart from the data, since real files have spare bytes at their end.

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::json;

use super::convert::NOTES;
use super::file::Contents;
use super::{Bytes, CUT_SHORT, Encoding, Parsed, Tensors, Weight, checked_count};

/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;

const TYPES: [(Dtype, Encoding); 6] = [
    (Dtype::F64, Encoding::F64),
    (Dtype::F32, Encoding::F32),
    (Dtype::F16, Encoding::F16),
    (Dtype::BF16, Encoding::Bf16),
    (Dtype::F8_E4M3, Encoding::F8E4M3),
    (Dtype::F8_E5M2, Encoding::F8E5M2),
];

pub(super) fn read(bytes: &Bytes) -> Parsed<Contents> {
    let length = u64::from_le_bytes(*bytes.first_chunk().ok_or(CUT_SHORT)?);
    if length > LARGEST_HEADER {
        return Err(format!("the safetensors header declares an absurd size of {length} bytes"));
    }
    let header = bytes.slice(8, length as usize).ok_or(CUT_SHORT)?;
    let metadata: Metadata =
        serde_json::from_slice(&header).map_err(|error| format!("the safetensors header is damaged: {error}"))?;
    let mut tensors = Tensors::new();
    for (name, info) in metadata.tensors() {
        checked_count(&info.shape).ok_or_else(|| format!("the tensor {name} has an absurd shape"))?;
        let (start, end) = info.data_offsets;
        let data = bytes.slice(start.saturating_add(8 + header.len()), end - start).ok_or(CUT_SHORT)?;
        let weight = match TYPES.iter().find(|known| known.0 == info.dtype) {
            Some(&(_, encoding)) => Weight::new(&name, &info.shape, encoding, data),
            None => Weight::of_other_type(&name, &info.shape, info.dtype.to_string()),
        };
        tensors.insert(name, weight);
    }
    let notes = metadata.metadata().as_ref().and_then(|entries| entries.get(NOTES)).cloned();
    Ok(Contents { tensors, vocabulary: None, notes })
}

/// The start of a file, after which each tensor's data follows in turn. The crate's own writer wants all
/// the data at once.
pub(super) fn header(tensors: &[(&str, &[usize], Encoding)], notes: &str) -> Vec<u8> {
    let (mut entries, mut end) = (json!({"__metadata__": {"format": "pt", NOTES: notes}}), 0);
    for &(name, dims, encoding) in tensors {
        let (dtype, start) = (TYPES.iter().find(|known| known.1 == encoding).map(|known| known.0), end);
        end += encoding.bytes(dims.iter().product());
        entries[name] = json!({"dtype": dtype, "shape": dims, "data_offsets": [start, end]});
    }
    let mut text = entries.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}

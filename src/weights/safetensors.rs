//! safetensors files. The header is read apart from the data, since real files have spare bytes at their end.

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::{Bytes, CUT_SHORT, Encoding, Parsed, Tensors, Weight};

/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;

pub(super) fn read(bytes: &Bytes) -> Parsed<Tensors> {
    let length = u64::from_le_bytes(*bytes.first_chunk().ok_or(CUT_SHORT)?);
    if length > LARGEST_HEADER {
        return Err(format!("the safetensors header declares an absurd size of {length} bytes"));
    }
    let header = bytes.slice(8, length as usize).ok_or(CUT_SHORT)?;
    let metadata: Metadata =
        serde_json::from_slice(&header).map_err(|error| format!("the safetensors header is damaged: {error}"))?;
    let mut tensors = Tensors::new();
    for (name, info) in metadata.tensors() {
        let (start, end) = info.data_offsets;
        let data = bytes.slice(start.saturating_add(8 + header.len()), end - start).ok_or(CUT_SHORT)?;
        let stored = |encoding| Weight::new(&name, &info.shape, encoding, data);
        let weight = match info.dtype {
            Dtype::F64 => stored(Encoding::F64),
            Dtype::F32 => stored(Encoding::F32),
            Dtype::F16 => stored(Encoding::F16),
            Dtype::BF16 => stored(Encoding::Bf16),
            other => Weight::of_other_type(&name, &info.shape, other.to_string()),
        };
        tensors.insert(name, weight);
    }
    Ok(tensors)
}

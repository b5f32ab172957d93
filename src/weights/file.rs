//! Telling a weight file's format from its first bytes.

use super::{Bytes, Parsed, Tensors, Vocabulary, gguf, safetensors, torch};
use crate::error::{Error, Result};

/// What a weight file holds.
#[derive(Default)]
pub(super) struct Contents {
    pub tensors: Tensors,
    pub vocabulary: Option<Vocabulary>,
    /// The text that [`super::convert`] left in it.
    pub notes: Option<String>,
}

/// What scales a module's `weight`, in ComfyUI's two conventions for fp8.
const SCALES: [&str; 2] = [".weight_scale", ".scale_weight"];
/// What only matters where activations are quantized too, and the marks of those conventions.
const NEEDLESS: [&str; 4] = [".input_scale", ".scale_input", ".comfy_quant", "scaled_fp8"];
/// Parts of the names that other schemes of quantization use.
const UNKNOWN_SCALES: [&str; 6] =
    [".weight_scale_", ".quant_state", ".qweight", ".wscales", ".SCB", ".pre_quant_scale"];

pub(super) fn read(label: &str, bytes: &Bytes) -> Result<Contents> {
    let text = bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes);
    let text = text[..text.len().min(512)].trim_ascii_start();
    let plain = |tensors| Contents { tensors, ..Contents::default() };
    let parsed = if bytes.is_empty() {
        Err("the file is empty: download it again".into())
    } else if bytes.starts_with(b"PK\x03\x04") {
        torch::read_zip(bytes).map(plain)
    } else if bytes.starts_with(torch::LEGACY_MAGIC) {
        torch::read_legacy(bytes).map(plain)
    } else if bytes.starts_with(gguf::MAGIC) {
        gguf::read(bytes)
    } else if text.starts_with(b"version https://git-lfs") {
        Err("this is a git-lfs pointer, not the model: run `git lfs pull`, or download the file itself".into())
    } else if bytes.get(8) == Some(&b'{') {
        safetensors::read(bytes)
    } else if text.starts_with(b"<") {
        Err("this is a web page (HTML), not a model: use the site's download link, which may need a login".into())
    } else {
        Err("this is not a model: it is not a safetensors, GGUF or .ckpt file".into())
    };
    parsed.and_then(attach_scales).map_err(|problem: String| Error::model(label, problem))
}

/// Moves each scale into its weight. One that is not understood is an error, since ignoring it gives noise.
fn attach_scales(mut contents: Contents) -> Parsed<Contents> {
    let tensors = &mut contents.tensors;
    let unknown = |name: &str| format!("the tensor {name} belongs to a kind of quantization that is not supported");
    if let Some(name) = tensors.keys().find(|name| UNKNOWN_SCALES.iter().any(|mark| name.contains(mark))) {
        return Err(unknown(name));
    }
    tensors.retain(|name, _| !NEEDLESS.iter().any(|end| name.ends_with(end)));
    let scales: Vec<_> = tensors.extract_if(.., |name, _| SCALES.iter().any(|end| name.ends_with(end))).collect();
    for (name, scale) in scales {
        let weight = name.rsplit_once('.').and_then(|(module, _)| tensors.get_mut(&format!("{module}.weight")));
        let by_row = |rows: &[usize]| scale.dims().first() == rows.first() && scale.columns() == 1;
        let weight =
            weight.filter(|weight| scale.count() == 1 || by_row(weight.dims())).ok_or_else(|| unknown(&name))?;
        *weight = weight.clone().scaled(scale.to_vec().map_err(|_| unknown(&name))?);
    }
    Ok(contents)
}

//! Detecting a weight file's format from its first bytes, and parsing it.

use super::common::{ParseResult, WeightFile};
use super::{gguf, safetensors, scales, torch};
use crate::error::{Error, Result};
use crate::weights::bytes::Bytes;

const UTF8_BOM: &[u8] = b"\xEF\xBB\xBF";

/// Parses a weight file of any supported format. `label` names the file in errors.
pub(crate) fn read(label: &str, bytes: &Bytes) -> Result<WeightFile> {
    let mut file = parse(bytes).map_err(|problem| Error::model(label, problem))?;
    scales::attach(&mut file.tensors).map_err(|problem| Error::model(label, problem))?;
    file.files = bytes.files();
    Ok(file)
}

fn parse(bytes: &Bytes) -> ParseResult<WeightFile> {
    let text = bytes.strip_prefix(UTF8_BOM).unwrap_or(bytes);
    let text = text[..text.len().min(512)].trim_ascii_start();
    if bytes.is_empty() {
        Err("the file is empty: download it again".into())
    } else if bytes.starts_with(torch::ZIP_MAGIC) {
        torch::read_zip(bytes)
    } else if bytes.starts_with(torch::LEGACY_MAGIC) {
        torch::read_legacy(bytes)
    } else if bytes.starts_with(gguf::MAGIC) {
        gguf::read(bytes)
    } else if text.starts_with(b"version https://git-lfs") {
        Err(
            "this is a git-lfs pointer, not the model: run `git lfs pull`, \
             or download the file itself"
                .into(),
        )
    } else if bytes.get(8) == Some(&b'{') {
        safetensors::read(bytes)
    } else if text.starts_with(b"<") {
        Err(
            "this is a web page (HTML), not a model: use the site's download link, \
             which may need a login"
                .into(),
        )
    } else {
        Err("this is not a model: it is not a safetensors, GGUF or .ckpt file".into())
    }
}

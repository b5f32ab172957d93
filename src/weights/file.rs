//! Telling a weight file's format from its first bytes.

use super::{Bytes, Tensors, safetensors, torch};
use crate::error::{Error, Result};

pub(super) fn read(label: &str, bytes: &Bytes) -> Result<Tensors> {
    let text = bytes[..bytes.len().min(512)].strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes).trim_ascii_start();
    let parsed = if bytes.is_empty() {
        Err("the file is empty: download it again".into())
    } else if bytes.starts_with(b"PK\x03\x04") {
        torch::read_zip(bytes)
    } else if bytes.starts_with(torch::LEGACY_MAGIC) {
        torch::read_legacy(bytes)
    } else if bytes.starts_with(b"GGUF") {
        Err("this is a GGUF file, which rushlight does not read".into())
    } else if text.starts_with(b"version https://git-lfs") {
        Err("this is a git-lfs pointer, not the model: run `git lfs pull`, or download the file itself".into())
    } else if bytes.get(8) == Some(&b'{') {
        safetensors::read(bytes)
    } else if text.starts_with(b"<") {
        Err("this is a web page (HTML), not a model: use the site's download link, which may need a login".into())
    } else {
        Err("this is not a model: it is neither a safetensors nor a .ckpt file".into())
    };
    parsed.map_err(|problem: String| Error::model(label, problem))
}

//! Reading the text files that users write: lists, prompts and model cards.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::{Error, Result};

const BYTE_ORDER_MARK: char = '\u{FEFF}';

/// Reads a file of at most `max_bytes` in UTF-8, or in UTF-16 with a byte-order mark.
///
/// Every line end becomes `\n`. The marks that joining files leaves at the starts of lines are
/// removed.
pub fn read_text(path: impl AsRef<Path>, max_bytes: u64) -> Result<String> {
    let path = path.as_ref();
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?
            .take(max_bytes.saturating_add(1))
            .read_to_end(&mut bytes)?;
        if bytes.len() as u64 > max_bytes {
            let limit = max_bytes >> 10;
            return Err(io::Error::other(format!(
                "it is larger than the limit of {limit} KiB"
            )));
        }
        decode(&bytes)
            .and_then(|text| tidy(&text))
            .map_err(io::Error::other)
    };
    read().map_err(Error::read(path))
}

pub(crate) fn decode(bytes: &[u8]) -> Result<String, String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed || text.contains('\0') {
        return Err("it is not UTF-8, nor UTF-16 with a byte-order mark: save it as UTF-8".into());
    }
    Ok(text.into_owned())
}

fn tidy(text: &str) -> Result<String, String> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let lines: Vec<_> = text
        .split('\n')
        .map(|line| line.trim_start_matches(BYTE_ORDER_MARK))
        .collect();
    match lines.iter().position(|line| line.contains(BYTE_ORDER_MARK)) {
        Some(index) => Err(format!(
            "line {} has a byte-order mark within it, as when files are joined without a line end",
            index + 1
        )),
        None => Ok(lines.join("\n")),
    }
}

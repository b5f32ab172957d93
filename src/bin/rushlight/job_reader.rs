//! Reading the lines of `run` as they come.

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read, stdin};
use std::path::Path;
use std::sync::mpsc::{Receiver, sync_channel};

use anyhow::{Context, Result, ensure};
use rushlight::read_text;

use crate::streams::is_stream;

const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_LINE_BYTES: u64 = 1 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{FEFF}".as_bytes();

/// A line that is not blank.
pub struct JobLine {
    /// Counted from 1, blank lines included.
    pub number: usize,
    pub bytes: Vec<u8>,
}

/// Reads on a thread of its own, so that waiting for a line does not hold up Ctrl-C. An error is the
/// last item.
pub fn read_lines(path: &Path) -> Result<Receiver<Result<JobLine>>> {
    let mut reader = BufReader::new(open(path)?);
    let (sender, receiver) = sync_channel(1);
    std::thread::Builder::new().spawn(move || {
        for number in 1.. {
            let Some(line) = read_line(&mut reader, number).transpose() else {
                return;
            };
            let is_last = line.is_err();
            let is_blank = line.as_ref().is_ok_and(|line| line.bytes.is_empty());
            if !is_blank && sender.send(line).is_err() || is_last {
                return;
            }
        }
    })?;
    Ok(receiver)
}

fn open(path: &Path) -> Result<Box<dyn Read + Send>> {
    if is_stream(path) {
        return Ok(Box::new(stdin()));
    }
    if path.is_file() || path.is_dir() {
        return Ok(Box::new(Cursor::new(read_text(path, MAX_FILE_BYTES)?)));
    }
    let pipe = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Box::new(pipe))
}

/// `None` at the end.
fn read_line(reader: &mut impl BufRead, number: usize) -> Result<Option<JobLine>> {
    let mut bytes = Vec::new();
    let read = reader
        .take(MAX_LINE_BYTES + 1)
        .read_until(b'\n', &mut bytes);
    let length = read.with_context(|| format!("cannot read line {number}"))?;
    ensure!(
        length as u64 <= MAX_LINE_BYTES,
        "line {number} is longer than the limit of 1 MiB"
    );
    let text = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes);
    let bytes = text.trim_ascii().to_vec();
    Ok((length > 0).then_some(JobLine { number, bytes }))
}

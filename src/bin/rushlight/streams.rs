//! `-` as a file's name: standard input and standard output.

use std::io::{IsTerminal, stdin, stdout};
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Result, bail, ensure};
use rushlight::picture::PictureFile;

/// The flag or the command, if any, that rules out a picture on each stream.
static INPUT_RESERVED_BY: OnceLock<&str> = OnceLock::new();
static OUTPUT_RESERVED_BY: OnceLock<&str> = OnceLock::new();

pub fn is_stream(path: &Path) -> bool {
    path.as_os_str() == "-"
}

pub fn reserve_input(owner: &'static str) {
    INPUT_RESERVED_BY.get_or_init(|| owner);
}

pub fn reserve_output(owner: &'static str) {
    OUTPUT_RESERVED_BY.get_or_init(|| owner);
}

/// Standard input is read once, so every `-` stands for the same picture.
pub fn open_picture(path: &Path) -> Result<PictureFile> {
    static PIPED: OnceLock<PictureFile> = OnceLock::new();

    if !is_stream(path) {
        return Ok(PictureFile::open(path)?);
    }
    if let Some(owner) = INPUT_RESERVED_BY.get() {
        bail!("{owner} takes no picture from standard input: name a file");
    }
    if let Some(picture) = PIPED.get() {
        return Ok(picture.clone());
    }
    ensure!(
        !stdin().is_terminal(),
        "- reads a picture from standard input, which is a terminal: pipe one in"
    );
    let picture = PictureFile::read("on standard input", stdin().lock())?;
    Ok(PIPED.get_or_init(|| picture).clone())
}

/// Fails if a file of this `format` cannot go to standard output.
pub fn check_output(format: &str) -> Result<()> {
    if let Some(owner) = OUTPUT_RESERVED_BY.get() {
        bail!("-o - cannot be used with {owner}, which writes to standard output: name a file");
    }
    ensure!(
        !stdout().is_terminal(),
        "-o - writes {format} to standard output, which is a terminal: pipe it to a program"
    );
    Ok(())
}

//! Checking and announcing what a command writes.

use std::io::{Write, stdout};
use std::path::Path;

use anyhow::{Context, Result};
use rushlight::{MaterialMaps, picture};

/// Prints a line about a file. The file is already safe on disk, so a closed pipe is not an error.
pub fn print_status(line: &str) {
    let _ = writeln!(stdout(), "{line}");
}

/// Fails if images could not be written in `folder`, without creating it.
pub fn check_folder_writable(folder: &Path) -> Result<()> {
    let folder = std::path::absolute(folder)?;
    let existing = folder.ancestors().find(|path| path.exists());
    for path in MaterialMaps::paths(existing.unwrap_or(&folder)) {
        picture::check_writable(path).with_context(|| format!("-o {}", folder.display()))?;
    }
    Ok(())
}

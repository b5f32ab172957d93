//! Naming, checking and announcing what a command writes.

use std::io::{self, Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rushlight::image::DynamicImage;
use rushlight::picture;
use tempfile::{TempDir, TempPath};

use crate::invocation::Invocation;
use crate::streams;

const STAGING_PREFIX: &str = ".rushlight";

/// Prints a line about a file. The file is already safe on disk, so a closed pipe is not an error.
pub fn print_status(line: &str) {
    let _ = writeln!(stdout(), "{}", printable(line));
}

/// `text` with its control characters escaped, since it may come from a file and go to a terminal.
pub fn printable(text: &str) -> String {
    let mut printable = String::new();
    for c in text.replace("\r\n", "\n").chars() {
        if c.is_control() && c != '\n' && c != '\t' {
            printable.extend(c.escape_default());
        } else {
            printable.push(c);
        }
    }
    printable
}

/// Fails if nothing could be written in `folder`, without creating it.
pub fn check_folder_writable(folder: &Path) -> Result<()> {
    staging_for(folder).map(drop)
}

/// A hidden temporary folder from which things can be moved into `folder`, which need not exist yet.
pub fn staging_for(folder: &Path) -> Result<TempDir> {
    let absolute = std::path::absolute(folder)?;
    let existing = absolute.ancestors().find(|path| path.exists());
    tempfile::Builder::new()
        .prefix(STAGING_PREFIX)
        .tempdir_in(existing.unwrap_or(&absolute))
        .with_context(|| format!("cannot write in {}", folder.display()))
}

/// A file or folder to write.
#[derive(Clone)]
pub enum Target {
    /// The user gave its name, so it replaces what is there.
    Named(PathBuf),
    /// The user did not, so it takes the first of `name`, `name-2`, ... that is free.
    New(PathBuf),
}

impl Target {
    pub fn named_or(path: Option<&Path>, default: &str) -> Self {
        path.map_or_else(
            || Self::New(default.into()),
            |path| Self::Named(path.into()),
        )
    }

    /// Where it would be written now.
    pub fn path(&self) -> PathBuf {
        match self {
            Self::Named(path) => path.clone(),
            Self::New(path) => {
                let mut number = 1;
                while is_taken(&numbered(path, number)) {
                    number += 1;
                }
                numbered(path, number)
            }
        }
    }

    /// Fails if a picture could not be written here.
    pub fn check_picture(&self, invocation: &Invocation) -> Result<()> {
        let path = self.path();
        if streams::is_stream(&path) {
            return streams::check_output("a PNG");
        }
        invocation.check_not_input(&path)?;
        Ok(picture::check_writable(path)?)
    }

    /// Returns where it is.
    pub fn write_picture(&self, image: &DynamicImage, parameters: Option<&str>) -> Result<PathBuf> {
        let (path, ()) = self.write(|path| {
            if !streams::is_stream(path) {
                return Ok(picture::save(image, path, parameters)?);
            }
            let mut out = stdout().lock();
            out.write_all(&picture::png_bytes(image, parameters)?)
                .and_then(|()| out.flush())
                .context("cannot write to standard output")
        })?;
        Ok(path)
    }

    /// Has `write` make the file or folder at the path that it is given, and returns where it is
    /// and what `write` returned.
    pub fn write<T, E>(&self, write: impl FnOnce(&Path) -> Result<T, E>) -> Result<(PathBuf, T)>
    where
        anyhow::Error: From<E>,
    {
        let path = match self {
            Self::Named(path) => return Ok((path.clone(), write(path)?)),
            Self::New(path) => path,
        };
        let cannot_write = || format!("cannot write {}", path.display());
        let folder = std::path::absolute(path)?.with_file_name("");
        let staging = tempfile::Builder::new()
            .prefix(STAGING_PREFIX)
            .tempdir_in(folder);
        let staging = staging.with_context(cannot_write)?;
        let staged = staging.path().join(path.file_name().unwrap_or_default());
        let made = write(&staged)?;
        loop {
            let free = self.path();
            match rename_without_replacing(&staged, &free) {
                // Another process was quicker.
                Err(_) if is_taken(&free) => {}
                result => return result.map(|()| (free, made)).with_context(cannot_write),
            }
        }
    }
}

fn is_taken(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn numbered(path: &Path, number: usize) -> PathBuf {
    match number {
        1 => path.into(),
        _ => with_stem_suffix(path, &format!("-{number}")),
    }
}

pub fn with_stem_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(suffix);
    let extension = path.extension().unwrap_or_default();
    path.with_file_name(name).with_added_extension(extension)
}

fn rename_without_replacing(from: &Path, to: &Path) -> io::Result<()> {
    // A folder can only replace an empty one.
    if from.is_dir() {
        return std::fs::rename(from, to);
    }
    let mut from = TempPath::try_from_path(from)?;
    from.disable_cleanup(true);
    from.persist_noclobber(to).map_err(|failure| failure.error)
}

/// `path` with `index` in place of the placeholder in its file's name, if it has one.
pub fn numbered_path(path: &Path, index: usize) -> Option<PathBuf> {
    Some(path.with_file_name(fill_placeholder(path.file_name()?.to_str()?, index)?))
}

/// `name` with `index` in place of its first `%d` or `%03d`, if it has one. In `100%dirt` and
/// `old%20door` the `d` starts a word.
fn fill_placeholder(name: &str, index: usize) -> Option<String> {
    name.match_indices('%').find_map(|(position, _)| {
        let (digits, suffix) = name[position + 1..].split_once('d')?;
        if suffix.starts_with(char::is_alphabetic) && !digits.starts_with('0') {
            return None;
        }
        let width = if digits.is_empty() {
            0
        } else {
            usize::from(digits.parse::<u8>().ok()?)
        };
        Some(format!("{}{index:0width$}{suffix}", &name[..position]))
    })
}

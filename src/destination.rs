//! Atomic writes: a file appears complete, or an earlier one stays unchanged.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

const TEMPORARY_PREFIX: &str = ".rushlight";

/// A file that is being written. Dropping it before [`finish`](Self::finish) leaves nothing behind.
pub(crate) enum Destination {
    /// A temporary file beside the target, which is renamed over it once complete.
    Replace {
        temporary: NamedTempFile,
        target: PathBuf,
    },
    /// A device or pipe, which must not be replaced.
    Stream(PathBuf),
}

impl Destination {
    pub fn open(path: &Path) -> io::Result<Self> {
        let existing = match path.metadata() {
            Ok(metadata) => Some(metadata),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        if path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator) {
            return Err(io::Error::other("it is a folder: name a file"));
        }
        let mut builder = tempfile::Builder::new();
        let target = match existing {
            Some(metadata) if !metadata.is_file() => return Ok(Self::Stream(path.into())),
            Some(metadata) => {
                // Renaming would replace a read-only file, so check that it is writable.
                OpenOptions::new().write(true).open(path)?;
                builder.permissions(metadata.permissions());
                path.canonicalize()?
            }
            None => {
                #[cfg(unix)]
                builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
                std::path::absolute(path)?
            }
        };
        let Some(folder) = target.parent().filter(|folder| folder.is_dir()) else {
            return Err(io::Error::other("its folder does not exist"));
        };
        let temporary = builder.prefix(TEMPORARY_PREFIX).tempfile_in(folder)?;
        Ok(Self::Replace { temporary, target })
    }

    pub fn file(&mut self) -> io::Result<File> {
        match self {
            Self::Replace { temporary, .. } => temporary.as_file().try_clone(),
            Self::Stream(path) => File::create(path),
        }
    }

    /// Flushes the file to disk and moves it into place.
    pub fn finish(self) -> io::Result<()> {
        if let Self::Replace { temporary, target } = self {
            temporary.as_file().sync_all()?;
            temporary.persist(target)?;
        }
        Ok(())
    }
}

/// A file for [`write_folder`].
pub(crate) struct NamedFile {
    pub name: String,
    pub bytes: Vec<u8>,
}

/// Writes several files into a folder. A new folder appears atomically. In an existing one, nothing
/// changes until all the files are written.
pub(crate) fn write_folder(folder: &Path, files: &[NamedFile]) -> io::Result<()> {
    let folder = std::path::absolute(folder)?;
    let parent = if folder.exists() {
        &folder
    } else {
        folder.parent().unwrap_or(&folder)
    };
    std::fs::create_dir_all(parent)?;
    // The temporary folder has private permissions, so the folder to keep is created inside it.
    let temporary = tempfile::Builder::new()
        .prefix(TEMPORARY_PREFIX)
        .tempdir_in(parent)?;
    let staging = temporary.path().join("new");
    std::fs::create_dir(&staging)?;
    for NamedFile { name, bytes } in files {
        let mut file = File::create(staging.join(name))?;
        file.write_all(bytes)?;
        file.sync_all()?;
    }
    if !folder.exists() {
        return std::fs::rename(staging, folder);
    }
    for NamedFile { name, .. } in files {
        std::fs::rename(staging.join(name), folder.join(name))?;
    }
    Ok(())
}

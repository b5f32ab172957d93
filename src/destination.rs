//! Writing a file so that it appears whole, or an earlier one stays as it was.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// Dropping it unfinished leaves nothing behind.
pub(crate) enum Destination {
    /// A temporary file beside the target, which is renamed over it once complete.
    Replace(NamedTempFile, PathBuf),
    /// A device or pipe, which must not be replaced.
    Stream(PathBuf),
}

impl Destination {
    pub fn open(path: &Path) -> io::Result<Self> {
        let existing = match path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            other => Some(other?),
        };
        if path.is_dir() || path.as_os_str().to_string_lossy().ends_with(std::path::is_separator) {
            return Err(io::Error::other("it is a folder: name a file"));
        }
        let mut builder = tempfile::Builder::new();
        let target = match existing {
            Some(metadata) if !metadata.is_file() => return Ok(Self::Stream(path.into())),
            Some(metadata) => {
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
        let folder = target.parent().filter(|folder| folder.is_dir());
        let folder = folder.ok_or_else(|| io::Error::other("its folder does not exist"))?;
        Ok(Self::Replace(builder.prefix(".rushlight").tempfile_in(folder)?, target))
    }

    pub fn file(&mut self) -> io::Result<File> {
        match self {
            Self::Replace(file, _) => file.as_file().try_clone(),
            Self::Stream(path) => File::create(path),
        }
    }

    pub fn finish(self) -> io::Result<()> {
        if let Self::Replace(file, target) = self {
            file.as_file().sync_all()?;
            file.persist(target)?;
        }
        Ok(())
    }
}

/// Writes several files into a folder. A new one appears whole; in an old one, nothing changes until all are written.
pub(crate) fn write_folder(folder: &Path, files: &[(String, Vec<u8>)]) -> io::Result<()> {
    let folder = std::path::absolute(folder)?;
    let parent = if folder.exists() { &folder } else { folder.parent().unwrap_or(&folder) };
    std::fs::create_dir_all(parent)?;
    // The temporary folder is private, so the one that is to be kept lies within it.
    let temporary = tempfile::Builder::new().prefix(".rushlight").tempdir_in(parent)?;
    let staging = temporary.path().join("new");
    std::fs::create_dir(&staging)?;
    for (name, bytes) in files {
        let mut file = File::create(staging.join(name))?;
        io::Write::write_all(&mut file, bytes).and_then(|()| file.sync_all())?;
    }
    match folder.exists() {
        true => files.iter().try_for_each(|(name, _)| std::fs::rename(staging.join(name), folder.join(name))),
        false => std::fs::rename(staging, folder),
    }
}

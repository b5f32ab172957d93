//! Atomic writes: a file appears complete, or an earlier one stays unchanged.

mod folder;

pub(crate) use folder::{NamedFile, check_folder, write_folder};

use std::fs::{File, Metadata, OpenOptions};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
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
        let mut options = OpenOptions::new();
        options.read(true).write(true).create_new(true);
        let is_link = match existing {
            Some(metadata) if !metadata.is_file() => return Ok(Self::Stream(path.into())),
            Some(metadata) => {
                check_replaceable(path, &metadata)?;
                #[cfg(unix)]
                options.mode(metadata.permissions().mode());
                path.is_symlink()
            }
            None => false,
        };
        let target = if is_link {
            path.canonicalize()?
        } else {
            std::path::absolute(path)?
        };
        let Some(folder) = target.parent().filter(|folder| folder.is_dir()) else {
            return Err(io::Error::other("its folder does not exist"));
        };
        let temporary = tempfile::Builder::new()
            .prefix(TEMPORARY_PREFIX)
            .make_in(folder, |path| options.open(path))?;
        Ok(Self::Replace { temporary, target })
    }

    pub fn file(&mut self) -> io::Result<File> {
        match self {
            Self::Replace { temporary, .. } => temporary.as_file().try_clone(),
            Self::Stream(path) => File::create(path),
        }
    }

    /// Flushes the file to disk.
    pub fn sync(&self) -> io::Result<()> {
        match self {
            Self::Replace { temporary, .. } => temporary.as_file().sync_all(),
            Self::Stream(_) => Ok(()),
        }
    }

    /// Flushes the file to disk and moves it into place.
    pub fn finish(self) -> io::Result<()> {
        self.sync()?;
        if let Self::Replace { temporary, target } = self {
            // tempfile's own `persist` cannot take a long path on Windows.
            let mut temporary = temporary.into_temp_path();
            replace(&temporary, &target)?;
            temporary.disable_cleanup(true);
        }
        Ok(())
    }
}

/// Renaming would replace a read-only file, so this checks that it is writable.
#[cfg(not(windows))]
fn check_replaceable(path: &Path, _: &Metadata) -> io::Result<()> {
    OpenOptions::new().write(true).open(path).map(drop)
}

/// A program that has the file open must also have allowed its deletion.
#[cfg(windows)]
fn check_replaceable(path: &Path, metadata: &Metadata) -> io::Result<()> {
    use std::os::windows::fs::OpenOptionsExt;
    const DELETE: u32 = 1 << 16;
    const ERROR_SHARING_VIOLATION: i32 = 32;

    if metadata.permissions().readonly() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    match OpenOptions::new().access_mode(DELETE).open(path) {
        Err(error) if error.raw_os_error() == Some(ERROR_SHARING_VIOLATION) => {
            Err(io::Error::other("another program has it open"))
        }
        opened => opened.map(drop),
    }
}

#[cfg(not(windows))]
fn replace(from: &Path, to: &Path) -> io::Result<()> {
    std::fs::rename(from, to)
}

/// An open file cannot be replaced on every file system, but can be moved aside. One that a viewer
/// or a virus scanner has opened meanwhile may allow neither, and the new file is then kept.
#[cfg(windows)]
fn replace(from: &Path, to: &Path) -> io::Result<()> {
    use std::time::Duration;

    let aside = from.with_added_extension("old");
    for wait in [0, 10, 30, 100, 300, 1000] {
        std::thread::sleep(Duration::from_millis(wait));
        if std::fs::rename(from, to).is_ok() {
            return Ok(());
        }
        if rename_all(&[(to.into(), aside.clone()), (from.into(), to.into())]).is_ok() {
            let _ = std::fs::remove_file(aside);
            return Ok(());
        }
    }
    let name = to.file_name().unwrap_or_default().display();
    let kept = to.with_file_name(format!("{:08x}-{name}", fastrand::u32(..)));
    std::fs::rename(from, &kept)?;
    Err(io::Error::other(format!(
        "another program has it open, so the result is {}",
        kept.display()
    )))
}

/// Renames each first path to its second. If one fails, those before it are undone.
fn rename_all(moves: &[(PathBuf, PathBuf)]) -> io::Result<()> {
    for (done, (from, to)) in moves.iter().enumerate() {
        if let Err(error) = std::fs::rename(from, to) {
            for (from, to) in moves[..done].iter().rev() {
                std::fs::rename(to, from)?;
            }
            return Err(error);
        }
    }
    Ok(())
}

//! One repository's files in the cache, in `huggingface_hub`'s layout:
//!
//! ```text
//! .locks/models--owner--name/<etag>.lock         locked while that blob is downloaded and linked
//! models--owner--name/blobs/<etag>               a file's contents
//! models--owner--name/blobs/<etag>.incomplete    a download that has not finished
//! models--owner--name/snapshots/<commit>/<path>  a relative symlink to a blob, or a hard link
//! models--owner--name/refs/<revision>            the commit of a branch or tag
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::name::{is_commit_hash, is_plain_name};
use crate::destination::Destination;
use crate::error::{Error, Result};

const INCOMPLETE_SUFFIX: &str = ".incomplete";

pub(super) struct RepoCache {
    root: PathBuf,
    locks_dir: PathBuf,
}

impl RepoCache {
    pub fn new(cache_dir: &Path, repository: &str) -> Self {
        let folder = format!("models--{}", repository.replace('/', "--"));
        Self {
            root: cache_dir.join(&folder),
            locks_dir: cache_dir.join(".locks").join(&folder),
        }
    }

    pub fn blob_path(&self, etag: &str) -> PathBuf {
        self.root.join("blobs").join(etag)
    }

    pub fn incomplete_path(&self, etag: &str) -> PathBuf {
        self.blob_path(&format!("{etag}{INCOMPLETE_SUFFIX}"))
    }

    pub fn lock_path(&self, etag: &str) -> PathBuf {
        self.locks_dir.join(format!("{etag}.lock"))
    }

    pub fn snapshot_path(&self, commit: &str, path: &str) -> PathBuf {
        self.snapshot_dir(commit).join(path)
    }

    fn snapshot_dir(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    fn ref_path(&self, revision: &str) -> PathBuf {
        self.root.join("refs").join(revision)
    }

    /// The commit that `revision` last resolved to, if that commit has a snapshot.
    pub fn cached_commit(&self, revision: &str) -> Option<String> {
        let commit = if is_commit_hash(revision) {
            revision.to_owned()
        } else {
            fs::read_to_string(self.ref_path(revision))
                .ok()?
                .trim()
                .to_owned()
        };
        if is_plain_name(&commit) && self.snapshot_dir(&commit).is_dir() {
            Some(commit)
        } else {
            None
        }
    }

    /// Atomically points `revision` at `commit`. Writes nothing if it already points there.
    pub fn write_ref(&self, revision: &str, commit: &str) -> io::Result<()> {
        if is_commit_hash(revision) || self.cached_commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.ref_path(revision);
        create_parent(&path)?;
        let mut destination = Destination::open(&path)?;
        destination.file()?.write_all(commit.as_bytes())?;
        destination.finish()
    }

    /// The paths of the files of `commit` that are in the cache, sorted.
    pub fn snapshot_files(&self, commit: &str) -> Result<Vec<String>> {
        let snapshot_dir = self.snapshot_dir(commit);
        let mut files = Vec::new();
        list_files(&snapshot_dir, "", &mut files).map_err(Error::read(snapshot_dir))?;
        files.sort();
        Ok(files)
    }

    /// Locks a blob until the returned file is closed, or returns `None` if it is already locked.
    /// This is the `flock` that Python's `filelock` takes, and it ends with its process.
    pub fn try_lock(&self, etag: &str) -> Result<Option<File>> {
        let path = self.lock_path(etag);
        let file = open_or_create(&path).map_err(Error::write(&path))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(Error::write(path)(error)),
        }
    }

    /// How much of a blob any client has downloaded so far. The Python client writes to
    /// `<etag>.<random>.incomplete`.
    pub fn incomplete_len(&self, etag: &str) -> u64 {
        let Ok(entries) = self.root.join("blobs").read_dir() else {
            return 0;
        };
        let mut len = 0;
        for entry in entries.flatten() {
            let name = entry.file_name();
            let name = name.to_string_lossy();
            if name.starts_with(etag)
                && name.ends_with(INCOMPLETE_SUFFIX)
                && let Ok(metadata) = fs::metadata(entry.path())
            {
                len += metadata.len();
            }
        }
        len
    }

    /// Adds a complete blob to a snapshot as `path`. The caller holds the blob's lock.
    pub fn link(&self, etag: &str, commit: &str, path: &str) -> Result<()> {
        let link = self.snapshot_path(commit, path);
        // A process that a mirror gave another ETag holds another lock, and may have been faster.
        if link.is_file() {
            return Ok(());
        }
        create_parent(&link).map_err(Error::write(&link))?;
        // A dangling link may be in the way.
        let _ = fs::remove_file(&link);

        let mut relative_blob = PathBuf::from("..");
        for _ in path.split('/') {
            relative_blob.push("..");
        }
        relative_blob.push("blobs");
        relative_blob.push(etag);
        // Some file systems have no links at all.
        let blob = self.blob_path(etag);
        symlink(&relative_blob, &link)
            .or_else(|_| fs::hard_link(&blob, &link))
            .or_else(|_| fs::rename(&blob, &link))
            .map_err(Error::write(&link))
    }
}

#[cfg(unix)]
fn symlink(original: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(original, link)
}

/// On Windows it needs a privilege, and Wine reports one that it has not made.
#[cfg(not(unix))]
fn symlink(_: &Path, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Opens a file for reading and writing, and keeps its contents.
pub(super) fn open_or_create(path: &Path) -> io::Result<File> {
    create_parent(path)?;
    File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)
}

fn create_parent(path: &Path) -> io::Result<()> {
    match path.parent() {
        Some(parent) => fs::create_dir_all(parent),
        None => Ok(()),
    }
}

/// Lists files recursively, leaving out dangling links.
fn list_files(folder: &Path, prefix: &str, files: &mut Vec<String>) -> io::Result<()> {
    for entry in folder.read_dir()? {
        let entry = entry?;
        let name = format!("{prefix}{}", entry.file_name().display());
        if entry.file_type()?.is_dir() {
            list_files(&entry.path(), &format!("{name}/"), files)?;
        } else if entry.path().is_file() {
            files.push(name);
        }
    }
    Ok(())
}

//! Writing several files into a folder, all or none, within a job's frame budget.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc::{RecvTimeoutError, channel};

use rayon::ThreadPool;

use super::{TEMPORARY_PREFIX, rename_all};
use crate::pace::CANCEL_POLL_INTERVAL;
use crate::progress::{Monitor, PIECE_BYTES};

/// A file for [`write_folder`].
pub(crate) struct NamedFile {
    pub name: String,
    pub bytes: Vec<u8>,
}

/// Fails if [`write_folder`] could not write files of these `names`. Changes nothing.
pub(crate) fn check_folder(folder: &Path, names: &[String], replaced: &[String]) -> io::Result<()> {
    // Some file systems do not tell `Normal.png` from `normal.png`.
    let is_replaced = |name: &String| {
        let is_same = |old: &String| {
            old.eq_ignore_ascii_case(name)
                && same_file::is_same_file(folder.join(old), folder.join(name)).unwrap_or(false)
        };
        replaced.iter().any(is_same)
    };
    for name in names {
        if folder.join(name).symlink_metadata().is_ok() && !is_replaced(name) {
            return Err(io::Error::other(format!(
                "it already has a {name}, which no earlier result accounts for: move that, or name \
                 another folder"
            )));
        }
    }
    tempfile::tempfile_in(nearest_existing(&std::path::absolute(folder)?)).map(drop)
}

fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|path| path.exists()).unwrap_or(path)
}

/// Writes several files into a folder, in place of those named `replaced` and of no others. A new
/// folder appears atomically. A failure or a cancel leaves what was there, and nothing else.
pub(crate) fn write_folder(
    folder: &Path,
    files: &[NamedFile],
    replaced: &[String],
    monitor: &Monitor,
    pool: Option<&ThreadPool>,
) -> io::Result<()> {
    let names: Vec<String> = files.iter().map(|file| file.name.clone()).collect();
    check_folder(folder, &names, replaced)?;
    let folder = std::path::absolute(folder)?;
    // The temporary folder has private permissions, so the folder to keep is created inside it.
    let temporary = tempfile::Builder::new()
        .prefix(TEMPORARY_PREFIX)
        .tempdir_in(nearest_existing(&folder))?;
    let staging = temporary.path().join("new");
    std::fs::create_dir(&staging)?;
    for NamedFile { name, bytes } in files {
        let mut file = File::create(staging.join(name))?;
        for piece in bytes.chunks(PIECE_BYTES) {
            monitor.pace().map_err(io::Error::other)?;
            file.write_all(piece)?;
        }
        sync(file, monitor, pool)?;
    }
    monitor.check().map_err(io::Error::other)?;

    if !folder.exists() {
        std::fs::create_dir_all(folder.parent().unwrap_or(&folder))?;
        return std::fs::rename(staging, folder);
    }
    let old = replaced
        .iter()
        .map(|name| (folder.join(name), temporary.path().join(name)));
    let new = names
        .iter()
        .map(|name| (staging.join(name), folder.join(name)));
    rename_all(&Vec::from_iter(old.chain(new)))
}

/// Flushes a file to disk. With a pool to do that on, a cancelled job does not wait for it.
fn sync(file: File, monitor: &Monitor, pool: Option<&ThreadPool>) -> io::Result<()> {
    let Some(pool) = pool else {
        return file.sync_all();
    };
    let (sender, receiver) = channel();
    pool.spawn(move || {
        let synced = file.sync_all();
        // Windows does not rename a folder with an open file.
        drop(file);
        let _ = sender.send(synced);
    });
    monitor.uncounted(|| {
        loop {
            match receiver.recv_timeout(CANCEL_POLL_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => monitor.check().map_err(io::Error::other)?,
                synced => return synced.map_err(io::Error::other)?,
            }
        }
    })
}

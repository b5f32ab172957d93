//! Memory-mapped files, and noticing when another program writes over one.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use memmap2::Mmap;

#[cfg(unix)]
use super::sigbus::SigbusGuard;
use crate::error::{Error, Result};

/// A whole file in memory. Deleting it, or renaming another over it, leaves the mapping intact.
pub(super) struct Mapping {
    /// Declared before the map, which has to outlive it.
    #[cfg(unix)]
    guard: SigbusGuard,
    pub map: Mmap,
    file: File,
    path: PathBuf,
    stamp: Stamp,
}

/// A file's length, and the time of its last write.
type Stamp = (u64, Option<SystemTime>);

fn stamp_of(file: &File) -> io::Result<Stamp> {
    let metadata = file.metadata()?;
    Ok((metadata.len(), metadata.modified().ok()))
}

impl Mapping {
    #[allow(unsafe_code, reason = "mapping a file")]
    pub fn new(path: &Path) -> io::Result<Self> {
        // Opening a pipe would block until it has a writer.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        let mut options = OpenOptions::new();
        #[cfg(windows)]
        {
            const FILE_SHARE_READ_AND_DELETE: u32 = 1 | 4;
            std::os::windows::fs::OpenOptionsExt::share_mode(
                &mut options,
                FILE_SHARE_READ_AND_DELETE,
            );
        }
        let file = options.read(true).open(path)?;
        let stamp = stamp_of(&file)?;
        // SAFETY: Windows keeps writers out. Elsewhere the guard keeps every page readable, and
        // whatever was computed from a file that changed is discarded.
        let map = unsafe { Mmap::map(&file) }?;
        Ok(Self {
            #[cfg(unix)]
            guard: SigbusGuard::new(&map)?,
            map,
            file,
            path: std::path::absolute(path)?,
            stamp,
        })
    }

    #[cfg(windows)]
    fn unavailable_bytes(&self) -> u64 {
        super::working_set::resident_bytes(&self.map) as u64
    }

    #[cfg(not(windows))]
    fn unavailable_bytes(&self) -> u64 {
        0
    }

    fn has_changed(&self) -> bool {
        #[cfg(unix)]
        if self.guard.has_faulted() {
            return true;
        }
        stamp_of(&self.file).is_ok_and(|stamp| stamp != self.stamp)
    }
}

/// The files that something was read from. This does not keep them mapped.
#[derive(Clone, Default)]
pub(crate) struct SourceFiles(Vec<(PathBuf, Weak<Mapping>)>);

impl SourceFiles {
    pub(super) fn of(mapping: &Arc<Mapping>) -> Self {
        Self(vec![(mapping.path.clone(), Arc::downgrade(mapping))])
    }

    pub fn extend(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
    }

    /// Their pages that the system leaves out of its available memory. Windows does so with those
    /// in the working set, although it can drop them as any other system can.
    pub fn unavailable_bytes(&self) -> u64 {
        let mut mappings =
            Vec::from_iter(self.0.iter().filter_map(|(_, mapping)| mapping.upgrade()));
        mappings.sort_by_key(Arc::as_ptr);
        mappings.dedup_by_key(|mapping| Arc::as_ptr(mapping));
        mappings
            .iter()
            .map(|mapping| mapping.unavailable_bytes())
            .sum()
    }

    /// Runs `work`, unless a file that is still mapped was written to. Fails too if one is written
    /// to meanwhile.
    pub fn while_unchanged<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mappings = self.0.iter().filter_map(|(_, mapping)| mapping.upgrade());
        let _held_until_checked: Vec<_> = mappings.collect();
        self.check_unchanged()?;
        let result = work();
        self.check_unchanged()?;
        result
    }

    pub fn check_unchanged(&self) -> Result<()> {
        for (path, mapping) in &self.0 {
            if mapping
                .upgrade()
                .is_some_and(|mapping| mapping.has_changed())
            {
                let problem = "the file was overwritten, or became unreadable, while it was in \
                               use: load it again";
                return Err(Error::model(path.display(), problem));
            }
        }
        Ok(())
    }

    /// Fails if `output` is one of the files, however its path is spelled or linked.
    pub fn check_not_replaced_by(&self, output: &Path) -> Result<()> {
        for (path, _) in &self.0 {
            if output.is_file() && same_file::is_same_file(path, output).unwrap_or(false) {
                let problem = format!("that would replace the input {}", path.display());
                return Err(Error::write(output)(problem));
            }
        }
        Ok(())
    }
}

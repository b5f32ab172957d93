//! Shared, immutable bytes: a mapped file, or memory that the host or the binary holds.

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use crate::error::{Error, Result};

#[cfg(unix)]
const NEIGHBOURS: usize = 64 << 10;

#[derive(Clone)]
enum Owner {
    Mapped(Arc<Mmap>),
    Held(Arc<dyn AsRef<[u8]> + Send + Sync>),
}

/// Cloning and slicing copy nothing.
#[derive(Clone)]
pub(crate) struct Bytes {
    owner: Owner,
    range: Range<usize>,
}

impl Bytes {
    pub fn held(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self { range: 0..bytes.as_ref().len(), owner: Owner::Held(Arc::new(bytes)) }
    }

    #[allow(unsafe_code, reason = "mapping a file")]
    pub fn map(path: &Path) -> Result<Self> {
        let open = || {
            // Opening a pipe would wait for a writer.
            if !path.metadata()?.is_file() {
                return Err(io::Error::other("not a regular file"));
            }
            // SAFETY: the file must not be changed in place while it is mapped, as `ModelSource` documents.
            unsafe { Mmap::map(&File::open(path)?) }
        };
        let map = open().map_err(Error::read(path))?;
        Ok(Self { range: 0..map.len(), owner: Owner::Mapped(Arc::new(map)) })
    }

    /// `len` bytes from `start`, if there are that many.
    pub fn slice(&self, start: usize, len: usize) -> Option<Self> {
        let end = start.checked_add(len).filter(|&end| end <= self.range.len())?;
        Some(Self { owner: self.owner.clone(), range: self.range.start + start..self.range.start + end })
    }

    pub fn is_mapped(&self) -> bool {
        matches!(self.owner, Owner::Mapped(_))
    }

    /// Brings in mapped pages: `now`, or else in the background.
    pub fn fetch(&self, now: bool) {
        #[cfg(unix)]
        if let Owner::Mapped(map) = &self.owner {
            let _ = map.advise_range(memmap2::Advice::WillNeed, self.range.start, self.range.len());
        }
        std::hint::black_box(
            self.iter().step_by(4096).take(if now { usize::MAX } else { 0 }).fold(0, |all, byte| all | byte),
        );
    }

    /// Stops counting mapped pages against this process. They return from the system's cache when next read.
    #[allow(unsafe_code, reason = "advice on a mapping")]
    pub fn release(&self) {
        #[cfg(unix)]
        if let Owner::Mapped(map) = &self.owner {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // A fault maps the neighbouring pages too.
            let (start, end) =
                (self.range.start.saturating_sub(NEIGHBOURS), map.len().min(self.range.end + NEIGHBOURS));
            // SAFETY: the mapping is a read-only view of a file, so its pages come back unchanged.
            let _ = unsafe { map.unchecked_advise_range(advice, start, end - start) };
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let all: &[u8] = match &self.owner {
            Owner::Mapped(map) => map,
            Owner::Held(held) => (**held).as_ref(),
        };
        &all[self.range.clone()]
    }
}

impl std::fmt::Debug for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.range.len())
    }
}

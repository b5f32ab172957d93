//! Shared, immutable bytes: a memory-mapped file, or a buffer from the host or the binary.

use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use super::mapping::{Mapping, SourceFiles};
use crate::error::{Error, Result};
use crate::progress::Monitor;

/// The smallest page size of any supported system.
const PAGE_BYTES: usize = 4096;
/// A page fault also maps the neighbouring pages, up to this distance.
#[cfg(unix)]
const FAULT_AROUND_BYTES: usize = 64 << 10;

#[derive(Clone)]
enum Storage {
    Mapped(Arc<Mapping>),
    Buffer(Arc<dyn AsRef<[u8]> + Send + Sync>),
}

/// A reference-counted byte slice. Cloning and slicing do not copy.
#[derive(Clone)]
pub(crate) struct Bytes {
    storage: Storage,
    range: Range<usize>,
}

impl Bytes {
    /// Takes ownership of a buffer in memory.
    pub fn from_buffer(buffer: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self {
            range: 0..buffer.as_ref().len(),
            storage: Storage::Buffer(Arc::new(buffer)),
        }
    }

    /// Memory-maps a file.
    pub fn map(path: &Path) -> Result<Self> {
        let mapping = Mapping::new(path).map_err(Error::read(path))?;
        Ok(Self {
            range: 0..mapping.map.len(),
            storage: Storage::Mapped(Arc::new(mapping)),
        })
    }

    /// The `len` bytes from `start`, or `None` if they are out of bounds.
    pub fn slice(&self, start: usize, len: usize) -> Option<Self> {
        let end = start.checked_add(len)?;
        if end > self.range.len() {
            return None;
        }
        Some(Self {
            storage: self.storage.clone(),
            range: self.range.start + start..self.range.start + end,
        })
    }

    /// The file that they are in, if any.
    pub fn files(&self) -> SourceFiles {
        match &self.storage {
            Storage::Mapped(mapping) => SourceFiles::of(mapping),
            Storage::Buffer(_) => SourceFiles::default(),
        }
    }

    pub fn is_mapped(&self) -> bool {
        matches!(self.storage, Storage::Mapped(_))
    }

    /// Asks the system to read mapped pages in the background.
    pub fn prefetch(&self) {
        #[cfg(unix)]
        if let Storage::Mapped(mapping) = &self.storage {
            let map = &mapping.map;
            let advice = memmap2::Advice::WillNeed;
            let _ = map.advise_range(advice, self.range.start, self.range.len());
        }
        #[cfg(windows)]
        if self.is_mapped() {
            super::working_set::prefetch(self);
        }
    }

    /// Touches every page, so that all are resident when it returns.
    pub fn prefault(&self, monitor: &Monitor) -> Result<()> {
        self.prefetch();
        monitor.for_each_piece(self, |piece| {
            for &byte in piece.iter().step_by(PAGE_BYTES) {
                std::hint::black_box(byte);
            }
        })
    }

    /// Drops mapped pages from this process's resident set. The next read faults them back in from
    /// the page cache.
    #[allow(unsafe_code, reason = "madvise on a file mapping")]
    pub fn release(&self) {
        #[cfg(unix)]
        if let Storage::Mapped(mapping) = &self.storage {
            let map = &mapping.map;
            let advice = memmap2::UncheckedAdvice::DontNeed;
            let start = self.range.start.saturating_sub(FAULT_AROUND_BYTES);
            let end = map.len().min(self.range.end + FAULT_AROUND_BYTES);
            // SAFETY: the mapping is a read-only view of a file, so its pages come back unchanged.
            let _ = unsafe { map.unchecked_advise_range(advice, start, end - start) };
        }
        #[cfg(windows)]
        if self.is_mapped() {
            super::working_set::release(self);
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let all: &[u8] = match &self.storage {
            Storage::Mapped(mapping) => &mapping.map,
            Storage::Buffer(buffer) => (**buffer).as_ref(),
        };
        &all[self.range.clone()]
    }
}

impl std::fmt::Debug for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.range.len())
    }
}

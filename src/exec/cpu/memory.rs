//! Working memory, and the tensors that are read from it.

use memmap2::MmapMut;

use crate::error::{Error, Result};
use crate::exec::tracker::Tracker;
use crate::ops::Dims;

pub(super) const CACHE_LINE_BYTES: usize = 64;
pub(super) const CACHE_LINE_FLOATS: usize = CACHE_LINE_BYTES / size_of::<f32>();
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Page-aligned f32 memory straight from the system, mapped when it is first needed.
pub(super) struct Buffer {
    map: Option<MmapMut>,
    tracker: Tracker,
}

impl Buffer {
    pub fn new(tracker: &Tracker) -> Self {
        Self {
            map: None,
            tracker: tracker.clone(),
        }
    }

    /// Gives its pages back to the system, and discards the contents.
    pub fn release(&mut self) {
        #[cfg(target_os = "linux")]
        if let Some(map) = &self.map {
            // SAFETY: nothing borrows the contents, and the pages read as zeros afterwards.
            if unsafe { map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) }.is_ok() {
                return;
            }
        }
        self.map = None;
    }

    /// The first `len` elements. Growing discards the contents.
    pub fn get(&mut self, len: usize) -> Result<&mut [f32]> {
        if len == 0 {
            return Ok(&mut []);
        }
        let bytes = len.saturating_mul(4);
        let map = match self.map.take().filter(|map| map.len() >= bytes) {
            Some(map) => map,
            None => self.allocate(bytes)?,
        };
        let start = self.map.insert(map).as_mut_ptr().cast();
        // SAFETY: the mapping is aligned, initialized, long enough, and borrowed for as long as the
        // slice.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, len) })
    }

    fn allocate(&self, bytes: usize) -> Result<MmapMut> {
        // A whole number of huge pages is what makes Linux align the mapping to one.
        let Ok(map) = MmapMut::map_anon(bytes.next_multiple_of(HUGE_PAGE_BYTES)) else {
            return Err(Error::OutOfMemory {
                bytes: bytes as u64,
            });
        };
        self.tracker.count(|created| created.buffers += 1);
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage); // Only a hint.
        Ok(map)
    }
}

/// A read-only tensor, seen as a row-major matrix whose columns are its last axis.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    pub data: &'a [f32],
    pub dims: &'a [usize],
    /// The distance between rows.
    pub stride: usize,
}

impl<'a> Matrix<'a> {
    pub fn width(&self) -> usize {
        self.dims[self.dims.len() - 1]
    }

    pub fn rows(&self) -> usize {
        self.dims.rows()
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.data[row * self.stride..][..self.width()]
    }
}

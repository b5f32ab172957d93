//! Working memory, and the tensors that are read from it.

use super::pages::Pages;
use crate::error::{Error, Result};
use crate::exec::tracker::Tracker;
use crate::ops::Dims;

pub(super) const CACHE_LINE_BYTES: usize = 64;
pub(super) const CACHE_LINE_FLOATS: usize = CACHE_LINE_BYTES / size_of::<f32>();
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Page-aligned f32 memory straight from the system, mapped when it is first needed.
pub(super) struct Buffer {
    pages: Option<Pages>,
    tracker: Tracker,
}

impl Buffer {
    pub fn new(tracker: &Tracker) -> Self {
        Self {
            pages: None,
            tracker: tracker.clone(),
        }
    }

    /// Gives its pages back to the system, and discards the contents.
    pub fn release(&mut self) {
        self.pages.take_if(|pages| !pages.release());
    }

    /// The first `len` elements. Growing discards the contents.
    pub fn get(&mut self, len: usize) -> Result<&mut [f32]> {
        if len == 0 {
            return Ok(&mut []);
        }
        let bytes = len.saturating_mul(4);
        let out_of_memory = || Error::OutOfMemory {
            bytes: bytes as u64,
        };
        self.pages.take_if(|pages| pages.len() < bytes);
        if self.pages.is_none() {
            // A whole number of huge pages is what makes Linux align the mapping to one.
            let rounded = bytes.next_multiple_of(HUGE_PAGE_BYTES);
            self.pages = Some(Pages::new(rounded).ok_or_else(out_of_memory)?);
            self.tracker.count(|created| created.buffers += 1);
        }
        let start = self.pages.as_mut().and_then(Pages::start);
        let start = start.ok_or_else(out_of_memory)?.cast();
        // SAFETY: the pages are aligned, initialized, long enough, and borrowed for as long as the
        // slice.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, len) })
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

//! Working memory, and matrix views of it.

use std::marker::PhantomData;
use std::ops::Range;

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

/// Takes `len` elements off the front of `scratch`.
pub(super) fn take_front<'a>(scratch: &mut &'a mut [f32], len: usize) -> &'a mut [f32] {
    let (front, rest) = std::mem::take(scratch).split_at_mut(len);
    *scratch = rest;
    front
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

/// A writable rectangle within a row-major matrix.
pub(super) struct MatrixMut<'a> {
    start: *mut f32,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: a shared `MatrixMut` gives no access to its elements, except through the unsafe
// `view_unchecked`.
unsafe impl Sync for MatrixMut<'_> {}

impl<'a> MatrixMut<'a> {
    /// All of `data`, in rows of `columns`.
    pub fn new(data: &'a mut [f32], columns: usize) -> Self {
        Self {
            start: data.as_mut_ptr(),
            rows: data.len() / columns,
            columns,
            stride: columns,
            borrow: PhantomData,
        }
    }

    /// `rows` of `columns` that are `stride` apart, from the start of `data`.
    pub fn strided(data: &'a mut [f32], rows: usize, columns: usize, stride: usize) -> Self {
        assert!(columns <= stride && (rows - 1) * stride + columns <= data.len());
        Self {
            start: data.as_mut_ptr(),
            rows,
            columns,
            stride,
            borrow: PhantomData,
        }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    pub fn as_mut_ptr(&mut self) -> *mut f32 {
        self.start
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        // SAFETY: the row lies inside the matrix, which is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.columns) }
    }

    #[inline(always)]
    pub fn view(&mut self, rows: Range<usize>, columns: Range<usize>) -> MatrixMut<'_> {
        // SAFETY: the mutable borrow rules out any other view.
        unsafe { self.view_unchecked(rows, columns) }
    }

    /// A view for one of several tasks that share this matrix.
    ///
    /// # Safety
    /// Views that are in use at the same time must not overlap.
    #[inline(always)]
    pub unsafe fn view_unchecked(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> MatrixMut<'_> {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let start = self
            .start
            .wrapping_add(rows.start * self.stride + columns.start);
        MatrixMut {
            start,
            rows: rows.len(),
            columns: columns.len(),
            stride: self.stride,
            borrow: PhantomData,
        }
    }
}

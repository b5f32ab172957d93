//! Working memory, and views of it.

use std::marker::PhantomData;
use std::ops::Range;

use memmap2::MmapMut;

use crate::error::{Error, Result};

/// Page-aligned f32 memory straight from the system, which gets it back the moment this is dropped.
#[derive(Default)]
pub(super) struct Buffer(Option<MmapMut>);

impl Buffer {
    /// The first `len` elements. Growing discards the contents.
    pub fn get(&mut self, len: usize) -> Result<&mut [f32]> {
        let bytes = len.saturating_mul(4).max(4);
        let map = match self.0.take().filter(|map| map.len() >= bytes) {
            Some(map) => map,
            None => {
                // A whole number of huge pages is what makes Linux align the mapping to one.
                let map = MmapMut::map_anon(bytes.next_multiple_of(2 << 20));
                let map = map.map_err(|_| Error::OutOfMemory { bytes: bytes as u64 })?;
                #[cfg(target_os = "linux")]
                let _ = map.advise(memmap2::Advice::HugePage); // Only a hint.
                map
            }
        };
        // SAFETY: the mapping is aligned, initialised, long enough, and borrowed for as long as the slice.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.0.insert(map).as_mut_ptr().cast(), len) })
    }
}

/// Takes `len` elements off the front of `scratch`.
pub(super) fn carve<'a>(scratch: &mut &'a mut [f32], len: usize) -> &'a mut [f32] {
    let (front, rest) = std::mem::take(scratch).split_at_mut(len);
    *scratch = rest;
    front
}

/// An operand.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub data: &'a [f32],
    pub dims: &'a [usize],
}

impl<'a> View<'a> {
    pub fn width(&self) -> usize {
        self.dims[self.dims.len() - 1]
    }

    pub fn rows(&self) -> usize {
        self.data.len() / self.width()
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.data[row * self.width()..][..self.width()]
    }
}

/// A writable rectangle within a row-major matrix.
pub(super) struct Block<'a> {
    start: *mut f32,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: a shared `Block` gives no access to its elements, except through the unsafe `share`.
unsafe impl Sync for Block<'_> {}

impl<'a> Block<'a> {
    /// All of `data`, in rows of `columns`.
    pub fn new(data: &'a mut [f32], columns: usize) -> Self {
        Self { start: data.as_mut_ptr(), rows: data.len() / columns, columns, stride: columns, borrow: PhantomData }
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
        // SAFETY: the row lies inside the block, which is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.columns) }
    }

    #[inline(always)]
    pub fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> Block<'_> {
        // SAFETY: the mutable borrow rules out any other part.
        unsafe { self.share(rows, columns) }
    }

    /// A part for one of several tasks.
    ///
    /// # Safety
    /// Parts that are in use at the same time must not overlap.
    #[inline(always)]
    pub unsafe fn share(&self, rows: Range<usize>, columns: Range<usize>) -> Block<'_> {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let start = self.start.wrapping_add(rows.start * self.stride + columns.start);
        Block { start, rows: rows.len(), columns: columns.len(), stride: self.stride, borrow: PhantomData }
    }
}

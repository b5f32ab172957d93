//! Writable views of working memory.

use std::marker::PhantomData;
use std::ops::Range;

/// Takes `len` elements off the front of `scratch`.
pub(super) fn take_front<'a>(scratch: &mut &'a mut [f32], len: usize) -> &'a mut [f32] {
    let (front, rest) = std::mem::take(scratch).split_at_mut(len);
    *scratch = rest;
    front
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

    /// For prefetching.
    #[inline(always)]
    pub fn address(&self, row: usize, column: usize) -> *const f32 {
        self.start.wrapping_add(row * self.stride + column)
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

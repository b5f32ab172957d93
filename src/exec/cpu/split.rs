//! Splitting a range, or a matrix, into pieces for tasks.

use std::ops::Range;

/// A length split into nearly equal pieces, each but the last a whole number of units.
#[derive(Clone, Copy, Debug)]
pub(super) struct Split {
    len: usize,
    unit: usize,
    pub count: usize,
}

impl Split {
    /// The fewest pieces that are no longer than `max_len`, or than one unit.
    #[inline(always)]
    pub fn new(len: usize, unit: usize, max_len: usize) -> Self {
        let max_units = (max_len / unit).max(1);
        Self {
            len,
            unit,
            count: len.div_ceil(unit).div_ceil(max_units),
        }
    }

    pub fn whole(len: usize) -> Self {
        Self {
            len,
            unit: len,
            count: 1,
        }
    }

    /// The length of the longest piece, rounded up to whole units.
    pub fn max_len(&self) -> usize {
        self.units().div_ceil(self.count) * self.unit
    }

    pub fn get(&self, piece: usize) -> Range<usize> {
        self.start_of(piece)..self.start_of(piece + 1)
    }

    pub fn iter(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(move |piece| self.get(piece))
    }

    /// The split into one more piece, unless each is already a single unit.
    pub fn refined(self) -> Option<Self> {
        (self.count < self.units()).then_some(Self {
            count: self.count + 1,
            ..self
        })
    }

    fn units(&self) -> usize {
        self.len.div_ceil(self.unit)
    }

    fn start_of(&self, piece: usize) -> usize {
        (self.units() * piece / self.count * self.unit).min(self.len)
    }
}

/// A matrix split into blocks, which are numbered in row-major order.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grid {
    pub rows: Split,
    pub columns: Split,
}

impl Grid {
    pub fn count(&self) -> usize {
        self.rows.count * self.columns.count
    }

    pub fn rows_of(&self, block: usize) -> Range<usize> {
        self.rows.get(block / self.columns.count)
    }

    pub fn columns_of(&self, block: usize) -> Range<usize> {
        self.columns.get(block % self.columns.count)
    }

    pub fn refine_rows(self) -> Option<Self> {
        let rows = self.rows.refined()?;
        Some(Self { rows, ..self })
    }

    pub fn refine_columns(self) -> Option<Self> {
        let columns = self.columns.refined()?;
        Some(Self { columns, ..self })
    }
}

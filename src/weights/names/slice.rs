//! Extracting a weight from a fused or transposed tensor.

use std::ops::Range;

use crate::error::Result;
use crate::weights::weight::Weight;

/// Where a weight is within a stored tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Slice {
    Whole,
    Transposed,
    /// One of two equal chunks of rows.
    Half(usize),
    /// One of three equal chunks of rows.
    Third(usize),
    /// The query, key or value projection in a single-stream block's fused `[q, k, v, mlp]` layer.
    FusedQkv(usize),
    /// The MLP input projection in that layer.
    FusedMlp,
}

impl Slice {
    /// Extracts a weight of `rows` rows. Returns `None` if `stored` has the wrong shape for that.
    pub fn apply(self, stored: &Weight, rows: usize) -> Result<Option<Weight>> {
        let total = stored.dims().first().copied().unwrap_or(0);
        match self {
            Self::Whole => Ok(Some(stored.clone())),
            Self::Transposed if stored.dims().len() == 2 => stored.transposed().map(Some),
            _ => self
                .rows(total, rows)
                .map(|rows| stored.rows(rows))
                .transpose(),
        }
    }

    /// Which of a tensor's `total` rows are those of a weight of `rows` rows.
    pub fn rows(self, total: usize, rows: usize) -> Option<Range<usize>> {
        let start = match self {
            Self::Whole if total == rows => 0,
            Self::Half(index) if total == 2 * rows => index * rows,
            Self::Third(index) if total == 3 * rows => index * rows,
            Self::FusedQkv(index) if total > 3 * rows => index * rows,
            Self::FusedMlp if total >= rows && (total - rows).is_multiple_of(3) => total - rows,
            _ => return None,
        };
        Some(start..start + rows)
    }
}

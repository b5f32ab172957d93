//! Made-up weights, for timing a network at full size without its files.

use std::cell::Cell;

use super::bytes::Bytes;
use super::encoding::Encoding;
use super::names::Slice;
use super::params::Store;
use super::weight::Weight;
use crate::error::{Error, Result};
use crate::ops::Dims;

/// Larger than any one weight, and than any CPU's cache.
const POOL_BYTES: usize = 256 << 20;
const PATTERN_VALUES: usize = 1 << 16;
/// Small enough for the deepest layer not to amplify.
const MAX_MATRIX_VALUE: f32 = 0.01;

/// The shape of a tensor that a network reads its sizes from, or `None` if there is no such tensor.
pub(crate) type Shapes = fn(&str) -> Option<Vec<usize>>;

/// Its matrices are overlapping slices of one buffer, so they take little RAM, and their full size
/// on a GPU.
pub(crate) struct SyntheticWeights {
    encoding: Encoding,
    shapes: Shapes,
    pool: Bytes,
    next_start: Cell<usize>,
}

impl SyntheticWeights {
    /// Without `has_values` they are zeros, which take no memory until they are read.
    pub fn new(encoding: Encoding, shapes: Shapes, has_values: bool) -> Self {
        let pool = if has_values {
            let mut rng = fastrand::Rng::with_seed(0);
            let value = |_| MAX_MATRIX_VALUE * (2.0 * rng.f32() - 1.0);
            let values = Vec::from_iter((0..PATTERN_VALUES).map(value));
            let pattern = encoding.encode(&values).unwrap_or_default();
            pattern.repeat(POOL_BYTES / encoding.byte_len(PATTERN_VALUES))
        } else {
            vec![0; POOL_BYTES]
        };
        Self {
            encoding,
            shapes,
            pool: Bytes::from_buffer(pool),
            next_start: Cell::new(0),
        }
    }
}

impl Store for SyntheticWeights {
    fn label(&self) -> &str {
        "the synthetic weights"
    }

    fn find(&self, name: &str) -> Result<(Weight, Slice)> {
        match (self.shapes)(name) {
            Some(dims) => Ok((
                Weight::unsupported(name, &dims, "none".into()),
                Slice::Whole,
            )),
            None => Err(Error::model(self.label(), format!("there is no {name}"))),
        }
    }

    fn synthesize(&self, name: &str, dims: &[usize]) -> Option<Weight> {
        if let [len] = *dims {
            let value = if name.ends_with("weight") { 1.0 } else { 0.0 };
            return Some(Weight::from_f32(name, dims, &vec![value; len]));
        }
        let len = self.encoding.byte_len(dims.count());
        let start = self.next_start.get() % POOL_BYTES.checked_sub(len)? / 64 * 64;
        // A weight is known by its address, so no two may have the same.
        self.next_start.set(self.next_start.get() + len + 64);
        Some(Weight::new(
            name,
            dims,
            self.encoding,
            self.pool.slice(start, len)?,
        ))
    }
}

//! The ops that only rearrange a tensor. A plan makes views of them where the strides allow.

use std::ops::Range;

use super::dims::Dims;
use crate::error::{Error, Result};

/// The most axes that a tensor has. A 3-D pixel shuffle needs eight.
const MAX_RANK: usize = 8;

#[derive(Clone, Debug)]
pub(crate) enum Movement<T> {
    Reshape {
        x: T,
        dims: Vec<usize>,
    },
    /// Axis `i` of the result is axis `axes[i]` of `x`.
    Permute {
        x: T,
        axes: Vec<usize>,
    },
    Narrow {
        x: T,
        axis: usize,
        range: Range<usize>,
    },
    Concat {
        parts: Vec<T>,
        axis: usize,
    },
    /// Pads with zeros.
    Pad {
        x: T,
        axis: usize,
        before: usize,
        after: usize,
    },
}

impl<T> Movement<T> {
    /// The same op on other operands.
    pub fn map<'a, U>(&'a self, mut f: impl FnMut(&'a T) -> U) -> Movement<U> {
        match self {
            Self::Reshape { x, dims } => Movement::Reshape {
                x: f(x),
                dims: dims.clone(),
            },
            Self::Permute { x, axes } => Movement::Permute {
                x: f(x),
                axes: axes.clone(),
            },
            Self::Narrow { x, axis, range } => Movement::Narrow {
                x: f(x),
                axis: *axis,
                range: range.clone(),
            },
            Self::Concat { parts, axis } => Movement::Concat {
                parts: parts.iter().map(f).collect(),
                axis: *axis,
            },
            Self::Pad {
                x,
                axis,
                before,
                after,
            } => Movement::Pad {
                x: f(x),
                axis: *axis,
                before: *before,
                after: *after,
            },
        }
    }

    pub fn operands(&self) -> Vec<&T> {
        let mut operands = Vec::new();
        self.map(|operand| operands.push(operand));
        operands
    }
}

impl Movement<&[usize]> {
    /// The result's shape.
    pub fn output_dims(&self) -> Result<Vec<usize>> {
        match self.checked_dims() {
            Some(dims) if (1..=MAX_RANK).contains(&dims.len()) && dims.count() > 0 => Ok(dims),
            _ => Err(Error::Shape(format!("{self:?}"))),
        }
    }

    fn checked_dims(&self) -> Option<Vec<usize>> {
        match self {
            Self::Reshape { x, dims } => (x.count() == dims.count()).then(|| dims.clone()),
            Self::Permute { x, axes } => {
                let valid = axes.len() == x.len() && (0..x.len()).all(|axis| axes.contains(&axis));
                valid.then(|| axes.iter().map(|&axis| x[axis]).collect())
            }
            Self::Narrow { x, axis, range } => {
                (range.end <= *x.get(*axis)?).then(|| with_len(x, *axis, range.len()))
            }
            Self::Concat { parts, axis } => {
                let first = parts.first()?;
                let mut total = 0;
                for part in parts {
                    if part.len() != first.len() {
                        return None;
                    }
                    let len = *part.get(*axis)?;
                    if with_len(first, *axis, len) != *part {
                        return None;
                    }
                    total += len;
                }
                Some(with_len(first, *axis, total))
            }
            Self::Pad {
                x,
                axis,
                before,
                after,
            } => Some(with_len(x, *axis, before + x.get(*axis)? + after)),
        }
    }
}

fn with_len(dims: &[usize], axis: usize, len: usize) -> Vec<usize> {
    let mut dims = dims.to_vec();
    dims[axis] = len;
    dims
}

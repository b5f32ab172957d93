//! A tensor in a plan: part of a buffer, with strides and a dtype.

use std::ops::Range;

use crate::ops::Dims;
use crate::weights::Encoding;

/// The type in which activations are stored. GEMMs accumulate in f32 whatever it is.
///
/// They are ordered as an overflow moves through them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum DType {
    F16,
    Bf16,
    F32,
}

impl DType {
    pub fn bytes(self) -> usize {
        self.encoding().byte_len(1)
    }

    /// The largest relative error of rounding to it from f32.
    pub fn rounding(self) -> f32 {
        match self {
            Self::F16 => 0.5f32.powi(11),
            Self::Bf16 => 0.5f32.powi(8),
            Self::F32 => 0.0,
        }
    }

    pub fn encoding(self) -> Encoding {
        match self {
            Self::F16 => Encoding::F16,
            Self::Bf16 => Encoding::Bf16,
            Self::F32 => Encoding::F32,
        }
    }
}

/// An index into [`Plan::buffers`](super::Plan::buffers).
pub(crate) type BufferId = usize;

/// The offset and the strides are in elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct View {
    pub buffer: BufferId,
    pub dtype: DType,
    pub offset: usize,
    pub dims: Vec<usize>,
    pub strides: Vec<usize>,
}

/// Row-major strides, for rows that are `row_stride` apart.
fn matrix_strides(dims: &[usize], row_stride: usize) -> Vec<usize> {
    let mut strides = vec![1; dims.len()];
    let mut stride = row_stride;
    for axis in (0..dims.len() - 1).rev() {
        strides[axis] = stride;
        stride *= dims[axis];
    }
    strides
}

impl View {
    /// The whole of a buffer.
    pub(super) fn whole(buffer: BufferId, dtype: DType, dims: &[usize]) -> Self {
        Self {
            buffer,
            dtype,
            offset: 0,
            dims: dims.to_vec(),
            strides: matrix_strides(dims, dims.width()),
        }
    }

    pub fn width(&self) -> usize {
        self.dims.width()
    }

    pub fn rows(&self) -> usize {
        self.dims.rows()
    }

    pub fn count(&self) -> usize {
        self.dims.count()
    }

    /// The distance between rows. It describes the view only if that
    /// [is a matrix](Self::is_matrix).
    pub fn row_stride(&self) -> usize {
        let innermost = (0..self.dims.len() - 1).rfind(|&axis| self.dims[axis] > 1);
        innermost.map_or(self.width(), |axis| self.strides[axis])
    }

    /// Whether its rows are contiguous and evenly spaced. Every operand of a kernel is a matrix.
    pub fn is_matrix(&self) -> bool {
        let expected = matrix_strides(&self.dims, self.row_stride());
        (0..self.dims.len())
            .all(|axis| self.dims[axis] == 1 || self.strides[axis] == expected[axis])
    }

    pub fn is_contiguous(&self) -> bool {
        self.is_matrix() && self.row_stride() == self.width()
    }

    /// Whether each row of a matrix is whole, aligned vectors of eight.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn is_aligned(&self) -> bool {
        let sizes = [self.offset, self.width(), self.row_stride()];
        sizes.iter().all(|size| size.is_multiple_of(8))
    }

    pub fn bytes(&self) -> usize {
        self.count() * self.dtype.bytes()
    }

    /// The elements of its buffer from its first to its last.
    pub fn span(&self) -> Range<usize> {
        let axes = self.dims.iter().zip(&self.strides);
        let last: usize = axes.map(|(len, stride)| (len - 1) * stride).sum();
        self.offset..self.offset + last + 1
    }

    pub(super) fn narrow(&self, axis: usize, range: Range<usize>) -> Self {
        let mut view = self.clone();
        view.offset += range.start * self.strides[axis];
        view.dims[axis] = range.len();
        view
    }

    pub(super) fn permute(&self, axes: &[usize]) -> Self {
        Self {
            dims: axes.iter().map(|&axis| self.dims[axis]).collect(),
            strides: axes.iter().map(|&axis| self.strides[axis]).collect(),
            ..*self
        }
    }

    /// `None` if that needs a copy.
    pub(super) fn reshape(&self, dims: &[usize]) -> Option<Self> {
        let row_stride = if self.is_contiguous() {
            dims.width()
        } else if self.is_matrix() && dims.width() == self.width() {
            self.row_stride()
        } else {
            return None;
        };
        Some(Self {
            dims: dims.to_vec(),
            strides: matrix_strides(dims, row_stride),
            ..*self
        })
    }
}

/// One loop of a strided copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CopyAxis {
    pub len: usize,
    pub from_stride: usize,
    pub to_stride: usize,
}

/// A copy between two views of one shape, as nested loops around a contiguous run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CopyLoops {
    /// The innermost first. Axes that are contiguous in both views are merged.
    pub axes: Vec<CopyAxis>,
    /// The length of a run.
    pub width: usize,
}

impl CopyLoops {
    pub fn new(from: &View, to: &View) -> Self {
        let mut axes = vec![CopyAxis {
            len: 1,
            from_stride: 1,
            to_stride: 1,
        }];
        for axis in (0..to.dims.len()).rev().filter(|&axis| to.dims[axis] > 1) {
            let outer = CopyAxis {
                len: to.dims[axis],
                from_stride: from.strides[axis],
                to_stride: to.strides[axis],
            };
            let last = axes.len() - 1;
            let inner = &mut axes[last];
            let merges = outer.from_stride == inner.len * inner.from_stride
                && outer.to_stride == inner.len * inner.to_stride;
            if merges {
                inner.len *= outer.len;
            } else {
                axes.push(outer);
            }
        }
        let width = axes.remove(0).len;
        Self { axes, width }
    }

    pub fn runs(&self) -> usize {
        self.axes.iter().map(|axis| axis.len).product()
    }

    /// Where a run starts, counted from its view's offset. `stride` picks the view.
    pub fn start(&self, mut run: usize, stride: impl Fn(&CopyAxis) -> usize) -> usize {
        let mut start = 0;
        for axis in &self.axes {
            start += run % axis.len * stride(axis);
            run /= axis.len;
        }
        start
    }
}

//! Convolutions in two and three dimensions, with any kernel size.

use std::ops::Range;

use super::dims::{Dims, Size};
use crate::error::Result;
use crate::weights::{Params, Weight};

/// The axes along which an image tiles seamlessly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Circular {
    pub x: bool,
    pub y: bool,
}

/// A convolution along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ConvAxis {
    pub kernel: usize,
    pub stride: usize,
    /// Both are less than the kernel size. A causal axis has all its padding before.
    pub padding_before: usize,
    pub padding_after: usize,
    /// Nearest-neighbour upsampling by 2, before the padding. Its result is never stored.
    pub upsample: bool,
    /// Pads with the far edge, and not with zeros.
    pub circular: bool,
}

impl ConvAxis {
    /// Stride 1, and the padding that keeps the length.
    pub fn same(kernel: usize) -> Self {
        Self {
            kernel,
            stride: 1,
            padding_before: (kernel - 1) / 2,
            padding_after: kernel / 2,
            upsample: false,
            circular: false,
        }
    }

    /// Zero if the kernel does not fit.
    pub fn output_len(&self, input_len: usize) -> usize {
        let upsampled = input_len << usize::from(self.upsample);
        let padded = self.padding_before + upsampled + self.padding_after;
        (padded + self.stride).saturating_sub(self.kernel) / self.stride
    }

    /// The input index under `position` of the padded axis. It is out of range in the padding.
    #[inline(always)]
    pub fn unpadded(&self, position: usize) -> isize {
        (position as isize - self.padding_before as isize) >> usize::from(self.upsample)
    }

    /// The input index that `position` of the padded axis reads, or `None` if it reads zero.
    #[inline(always)]
    pub fn source(&self, position: usize, input_len: usize) -> Option<usize> {
        let index = self.unpadded(position);
        if (0..input_len as isize).contains(&index) {
            Some(index as usize)
        } else if self.circular {
            Some(index.rem_euclid(input_len as isize) as usize)
        } else {
            None
        }
    }

    /// The kernel's taps, without the first ones if those only ever read padding.
    pub fn used_taps(&self, input_len: usize) -> Range<usize> {
        let last_start = (self.output_len(input_len) - 1) * self.stride;
        let unused = self.padding_before.saturating_sub(last_start);
        let first = if self.circular { 0 } else { unused };
        first..self.kernel
    }

    fn is_valid(&self) -> bool {
        self.stride > 0 && self.padding_before.max(self.padding_after) < self.kernel
    }
}

/// A convolution. `weight` is `[outputs, inputs, height, width]` or, in 3-D,
/// `[outputs, inputs, frames, height, width]`. A 2-D convolution treats each frame by itself.
#[derive(Clone, Debug)]
pub(crate) struct Conv {
    pub weight: Weight,
    pub bias: Option<Weight>,
    pub time: ConvAxis,
    pub y: ConvAxis,
    pub x: ConvAxis,
}

impl Conv {
    /// A convolution that keeps the size. `weight` has four or five axes.
    pub fn new(weight: Weight, bias: Option<Weight>) -> Self {
        let dims = weight.dims();
        let frames = if dims.len() == 5 { dims[2] } else { 1 };
        Self {
            time: ConvAxis::same(frames),
            y: ConvAxis::same(dims[dims.len() - 2]),
            x: ConvAxis::same(dims[dims.len() - 1]),
            weight,
            bias,
        }
    }

    /// A 3×3 convolution that keeps the size.
    pub fn load(params: &Params, inputs: usize, outputs: usize) -> Result<Self> {
        let mut layer = Self::load_no_bias(params, inputs, outputs)?;
        layer.bias = Some(params.get("bias", &[outputs])?);
        Ok(layer)
    }

    pub fn load_no_bias(params: &Params, inputs: usize, outputs: usize) -> Result<Self> {
        let weight = params.get("weight", &[outputs, inputs, 3, 3])?;
        Ok(Self::new(weight, None))
    }

    /// A 3-D one over three frames, which keeps the height and the width and has no padding in time.
    pub fn load_3d(params: &Params, inputs: usize, outputs: usize, side: usize) -> Result<Self> {
        let weight = params.get("weight", &[outputs, inputs, 3, side, side])?;
        let mut layer = Self::new(weight, Some(params.get("bias", &[outputs])?));
        layer.time.padding_before = 0;
        layer.time.padding_after = 0;
        Ok(layer)
    }

    /// Sets the stride along y and x.
    pub fn with_stride(mut self, stride: usize) -> Self {
        self.y.stride = stride;
        self.x.stride = stride;
        self
    }

    /// Pads only below and to the right, as the VAE's downsamplers do.
    pub fn without_padding_before(mut self) -> Self {
        self.y.padding_before = 0;
        self.x.padding_before = 0;
        self
    }

    /// Doubles the input's height and width first.
    pub fn with_upsampling(mut self) -> Self {
        self.y.upsample = true;
        self.x.upsample = true;
        self
    }

    pub fn inputs(&self) -> usize {
        self.weight.dims()[1]
    }

    pub fn outputs(&self) -> usize {
        self.weight.dims()[0]
    }

    /// The number of positions in its kernel.
    pub fn taps(&self) -> usize {
        self.time.kernel * self.y.kernel * self.x.kernel
    }

    pub fn output_size(&self, input: Size) -> Size {
        Size {
            frames: input.frames.map(|frames| self.time.output_len(frames)),
            height: self.y.output_len(input.height),
            width: self.x.output_len(input.width),
        }
    }

    /// The output's shape, if the layer can take an input of this shape.
    pub(super) fn output_dims(&self, input: &[usize]) -> Option<Vec<usize>> {
        let is_image = input.len() == 4 && self.time == ConvAxis::same(1);
        let valid = (is_image || input.len() == 5)
            && input.width() == self.inputs()
            && self.weight.columns() == self.inputs() * self.taps()
            && [self.time, self.y, self.x].iter().all(ConvAxis::is_valid);
        if !valid {
            return None;
        }
        let size = self.output_size(Size::of(input));
        Some(size.dims(input[0], self.outputs()))
    }
}

//! The kernels' parameters, which the CUDA and the WGSL sources declare alike.
//!
//! Every field is 32 bits. A struct within another is a multiple of 16 bytes, as WGSL demands.

use bytemuck::{Pod, Zeroable};

use crate::error::{Error, Result};

/// A size that is known to fit the kernels' 32-bit integers, signed or not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(in crate::exec) struct Int(u32);

impl Int {
    pub fn new(value: usize) -> Result<Self> {
        match i32::try_from(value) {
            Ok(value) => Ok(Self(value as u32)),
            Err(_) => Err(Error::Device(format!(
                "a tensor has a size of {value}, and the GPU kernels count to {}",
                i32::MAX
            ))),
        }
    }

    pub fn get(self) -> usize {
        self.0 as usize
    }
}

impl From<bool> for Int {
    fn from(flag: bool) -> Self {
        Self(flag.into())
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::exec) struct EpilogueParams {
    pub activation: Int,
    pub has_bias: Int,
    /// The result's rows for each row of the gate, or 0 if there is none.
    pub gate_repeat: Int,
    pub residual_repeat: Int,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::exec) struct ConvAxisParams {
    pub input: Int,
    pub output: Int,
    pub kernel: Int,
    pub stride: Int,
    pub padding: Int,
    pub upsample: Int,
    pub circular: Int,
    /// Whether the far edge's rows lie beside the near edge, so that no index needs wrapping.
    pub is_unrolled: Int,
}

/// A linear layer is a 1×1 convolution of images of one pixel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::exec) struct GemmParams {
    pub epilogue: EpilogueParams,
    pub rows: Int,
    /// The input's.
    pub channels: Int,
    pub taps: Int,
    pub split_k: Int,
    /// The columns of the result that one piece of the weight gives.
    pub first_column: Int,
    pub columns: Int,
    pub encoding: Int,
    /// 0, 1, or one for each column.
    pub scale_count: Int,
    pub time: ConvAxisParams,
    pub y: ConvAxisParams,
    pub x: ConvAxisParams,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::exec) struct AttentionParams {
    pub batch: Int,
    pub queries: Int,
    pub keys: Int,
    pub heads: Int,
    pub kv_heads: Int,
    pub head_dim: Int,
    pub causal: Int,
    pub scale: f32,
    pub has_mask: Int,
    /// In rows of the mask, and 0 along an axis that is broadcast.
    pub mask_batch_stride: Int,
    pub mask_head_stride: Int,
    pub mask_query_stride: Int,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::exec) struct GroupNormParams {
    pub batch: Int,
    pub pixels: Int,
    pub channels: Int,
    pub groups: Int,
    /// Each batch item's statistics are first taken over this many parts of it.
    pub parts: Int,
    pub pixels_per_part: Int,
    pub activation: Int,
    pub eps: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::exec) struct NormParams {
    pub rows: Int,
    /// A row is this many runs of `size` features, each normalised by itself.
    pub heads: Int,
    pub size: Int,
    pub subtract_mean: Int,
    pub has_weight: Int,
    pub has_bias: Int,
    /// As [`EpilogueParams::gate_repeat`].
    pub scale_repeat: Int,
    pub shift_repeat: Int,
    pub activation: Int,
    pub eps: f32,
    /// The threads that share a run, in a kernel that keeps it in registers.
    pub lanes: Int,
    /// CUDA's arguments are a multiple of eight bytes long.
    pub padding: u32,
}

impl NormParams {
    /// Each has up to three vectors of eight.
    pub fn lanes_for(size: usize) -> usize {
        size.div_ceil(24).next_power_of_two()
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::exec) struct RopeParams {
    pub rows: Int,
    pub positions: Int,
    pub heads: Int,
    pub head_dim: Int,
    pub half_split: Int,
    pub unused: Int,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::exec) struct ElementwiseParams {
    pub epilogue: EpilogueParams,
    pub rows: Int,
    pub width: Int,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::exec) struct CopyAxisParams {
    pub len: Int,
    pub from_stride: Int,
    pub to_stride: Int,
    pub unused: Int,
}

/// See [`CopyLoops`](crate::plan::CopyLoops).
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::exec) struct CopyParams {
    pub width: Int,
    pub runs: Int,
    pub rank: Int,
    /// Whether it writes zeros, and reads nothing.
    pub zero: Int,
    pub axes: [CopyAxisParams; 8],
}

/// See [`Repack`](super::Repack).
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::exec) struct RepackParams {
    pub rows: Int,
    pub channels: Int,
    pub taps: Int,
    pub from_encoding: Int,
    pub to_encoding: Int,
    pub scale_count: Int,
    pub rank: Int,
    pub unused: Int,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_past_32_bits_is_an_error_and_is_never_truncated() {
        assert_eq!(Int::new(0x7FFF_FFFF).unwrap().get(), 0x7FFF_FFFF);
        for size in [0x8000_0000, (1 << 32) + 5] {
            let message = Int::new(size).unwrap_err().to_string();
            assert!(message.contains(&size.to_string()), "{message}");
        }
    }
}

//! The tensor maps through which Hopper's TMA reads 16-bit tensors. Every box has rows of 64
//! values, which it stores with the 128-byte swizzle.

use std::ptr::without_provenance_mut;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{
    self, CUtensorMap, CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave,
    CUtensorMapL2promotion, CUtensorMapSwizzle,
};

use super::context::{Context, output};
use crate::error::Result;
use crate::exec::gpu::{ConvAxisParams, GemmParams};

const BOX_WIDTH: u32 = 64;
const VALUE_BYTES: usize = 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct TensorMap([u64; 16]);

/// A tensor whose first axis is contiguous.
pub(super) struct Strided<const RANK: usize> {
    pub address: u64,
    /// Innermost first.
    pub dims: [usize; RANK],
    /// In values.
    pub strides: [usize; RANK],
}

impl<const RANK: usize> Strided<RANK> {
    fn byte_strides(&self) -> [u64; RANK] {
        self.strides.map(|stride| (stride * VALUE_BYTES) as u64)
    }
}

/// Where a convolution's last window starts, counted from the input's last index.
fn upper_corner(axis: ConvAxisParams) -> isize {
    let last_window = (axis.output.get() - 1) * axis.stride.get();
    last_window as isize - (axis.padding.get() + axis.input.get() - 1) as isize
}

/// Whether the windows are within the limits of an im2col map with three spatial axes.
pub(super) fn fits_im2col(params: &GemmParams) -> bool {
    [params.x, params.y, params.time].into_iter().all(|axis| {
        axis.upsample.get() == 0
            && axis.circular.get() == 0
            && axis.stride.get() <= 8
            && axis.kernel.get() <= 32
            && axis.padding.get() <= 16
            && (-16..16).contains(&upper_corner(axis))
    })
}

impl TensorMap {
    /// Its boxes have `rows` along `axis`.
    pub fn tiled<const RANK: usize>(
        context: &Context,
        tensor: &Strided<RANK>,
        axis: usize,
        rows: usize,
    ) -> Result<Self> {
        let mut box_dims = [1; RANK];
        box_dims[0] = BOX_WIDTH;
        box_dims[axis] = rows as u32;
        // SAFETY: each array has a value for each axis that the driver reads.
        Self::encode(context, |map| unsafe {
            sys::cuTensorMapEncodeTiled(
                map,
                CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                RANK as u32,
                without_provenance_mut(tensor.address as usize),
                tensor.dims.map(|len| len as u64).as_ptr(),
                tensor.byte_strides()[1..].as_ptr(),
                box_dims.as_ptr(),
                [1; RANK].as_ptr(),
                CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        })
    }

    /// Its boxes have one tap of `rows` consecutive windows of the convolution's input.
    pub fn im2col(
        context: &Context,
        address: u64,
        row_stride: usize,
        params: &GemmParams,
        rows: usize,
    ) -> Result<Self> {
        let axes = [params.x, params.y, params.time];
        let [width, height, frames] = axes.map(|axis| axis.input.get());
        let windows: usize = axes.iter().map(|axis| axis.output.get()).product();
        let batch = params.rows.get() / windows;
        let line = width * row_stride;
        let tensor = Strided {
            address,
            dims: [params.channels.get(), width, height, frames, batch],
            strides: [1, row_stride, line, height * line, frames * height * line],
        };
        let [x_step, y_step, time_step] = axes.map(|axis| axis.stride.get() as u32);
        // SAFETY: each array has a value for each axis that the driver reads.
        Self::encode(context, |map| unsafe {
            sys::cuTensorMapEncodeIm2col(
                map,
                CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                5,
                without_provenance_mut(address as usize),
                tensor.dims.map(|len| len as u64).as_ptr(),
                tensor.byte_strides()[1..].as_ptr(),
                axes.map(|axis| -(axis.padding.get() as i32)).as_ptr(),
                axes.map(|axis| upper_corner(axis) as i32).as_ptr(),
                BOX_WIDTH,
                rows as u32,
                [1, x_step, y_step, time_step, 1].as_ptr(),
                CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        })
    }

    fn encode(
        context: &Context,
        call: impl FnOnce(*mut CUtensorMap) -> sys::CUresult,
    ) -> Result<Self> {
        Ok(Self(context.with_current(|| output(call))?.opaque))
    }
}

//! The CUDA kernels' variants.

use std::sync::Arc;

use crate::exec::footprint::Sizing;
use crate::exec::gpu::{AttentionVariant, GemmVariant, Target, WeightInfo};
use crate::exec::hardware::ExecutorOptions;
use crate::exec::weight_cache::WeightLayout;
use crate::plan::{DType, Packing};

const TENSOR_CORE: &[DType] = &[DType::F16, DType::Bf16];
const EXACT: &[DType] = &[DType::F32];

/// A quantized or fp8 matrix stays so, and the kernel dequantizes it.
fn quantized_layout(weight: WeightInfo, _: DType) -> Option<WeightLayout> {
    let readable = weight.encoding.is_quantized() && weight.is_aligned_matrix && !weight.has_lora;
    readable.then_some(WeightLayout::AsStored)
}

/// Any weight, in the compute dtype.
fn dense_layout(weight: WeightInfo, dtype: DType) -> Option<WeightLayout> {
    let readable = weight.encoding == dtype.encoding()
        && weight.is_aligned_matrix
        && !weight.has_scales
        && !weight.has_lora;
    if readable {
        Some(WeightLayout::AsStored)
    } else {
        Some(WeightLayout::ChannelsLast(dtype.encoding()))
    }
}

fn any_layout(weight: WeightInfo, dtype: DType) -> Option<WeightLayout> {
    quantized_layout(weight, dtype).or(dense_layout(weight, dtype))
}

/// A kernel's name is its variant's and then its dtype's. It has two threads for each tile row.
const GEMM_VARIANTS: &[GemmVariant] = &[
    GemmVariant {
        name: "gemm_dequantize_128",
        dtypes: TENSOR_CORE,
        tile: 128,
        shared_memory_bytes: 48 << 10,
        weight_layout: quantized_layout,
    },
    GemmVariant {
        name: "gemm_dequantize_64",
        dtypes: TENSOR_CORE,
        tile: 64,
        shared_memory_bytes: 32 << 10,
        weight_layout: quantized_layout,
    },
    GemmVariant {
        name: "gemm_128",
        dtypes: TENSOR_CORE,
        tile: 128,
        shared_memory_bytes: 48 << 10,
        weight_layout: dense_layout,
    },
    GemmVariant {
        name: "gemm_64",
        dtypes: TENSOR_CORE,
        tile: 64,
        shared_memory_bytes: 32 << 10,
        weight_layout: dense_layout,
    },
    GemmVariant {
        name: "gemm_64",
        dtypes: EXACT,
        tile: 64,
        shared_memory_bytes: 9 << 10,
        weight_layout: any_layout,
    },
];

const fn flash_attention(max_head_dim: usize) -> AttentionVariant {
    AttentionVariant {
        dtypes: TENSOR_CORE,
        max_head_dim,
        queries: 64,
    }
}

const ATTENTION_VARIANTS: &[AttentionVariant] = &[
    flash_attention(48),
    flash_attention(64),
    flash_attention(80),
    flash_attention(128),
    flash_attention(160),
    AttentionVariant {
        dtypes: EXACT,
        max_head_dim: usize::MAX,
        queries: 4,
    },
];

pub(super) fn target(
    multiprocessors: usize,
    shared_memory_bytes: usize,
    options: ExecutorOptions,
) -> Target {
    Target {
        dtypes: if options.exact {
            EXACT
        } else {
            &[DType::F16, DType::Bf16, DType::F32]
        },
        packing: Packing::Offsets,
        max_buffer_bytes: usize::MAX,
        max_binding_bytes: usize::MAX,
        shared_memory_bytes,
        busy_workgroups: 2 * multiprocessors,
        vector_width: 8,
        gemm_variants: GEMM_VARIANTS.to_vec(),
        attention_variants: ATTENTION_VARIANTS,
        host_bytes: 192 << 20,
    }
}

/// The sizes on a large desktop GPU, for planning without one.
pub(crate) fn typical_sizing(options: ExecutorOptions) -> Arc<dyn Sizing> {
    Arc::new(target(128, 48 << 10, options))
}

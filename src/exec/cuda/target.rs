//! The CUDA kernels' variants. A kernel's name is its variant's and then its dtype's.

use std::sync::Arc;

use candle_core::quantized::GgmlDType;

use super::ptx::Capability;
use crate::exec::footprint::Sizing;
use crate::exec::gpu::{
    AttentionVariant, GemmProblem, GemmVariant, NormParams, Target, Tile, Variant, Verdicts,
};
use crate::exec::hardware::ExecutorOptions;
use crate::exec::weight_cache::WeightLayout;
use crate::ops::{Op, RopeLayout};
use crate::plan::{DType, Packing, View};
use crate::weights::Encoding;

pub(super) const CUBLAS: &str = "cublaslt";
pub(super) const FP8: &str = "fp8";
pub(super) const WGMMA: &str = "wgmma";
pub(super) const VECTOR_GROUP_NORM: &str = "group_norm_vectors";
pub(super) const ONE_PASS_NORM: &str = "norm_one_pass";
pub(super) const ROPE_VECTORS: &str = "rope_vectors";
pub(super) const GROUP_NORM_THREADS: usize = 512;
/// The shared memory of `group_norm_moments`: 17 floats for each thread.
pub(super) const MOMENTS_BYTES: usize = 68 * GROUP_NORM_THREADS;
/// The keys in a tile of `attention_wgmma.cu`.
pub(super) const WGMMA_KEYS: usize = 128;
const BARRIER_BYTES: usize = 256;

const TENSOR_CORE: &[DType] = &[DType::F16, DType::Bf16];
const EXACT: &[DType] = &[DType::F32];

/// The driver gives out memory in pages of this size.
const PAGE_BYTES: usize = 2 << 20;

/// What the choice of kernels knows of a GPU.
#[derive(Clone, Copy, Default)]
pub(super) struct GpuModel {
    pub capability: Capability,
    pub multiprocessors: usize,
    /// The limit for one block.
    pub shared_memory_bytes: usize,
}

/// A quantized or fp8 matrix stays so, and the kernel dequantizes it.
fn stays_quantized(problem: &GemmProblem) -> bool {
    problem.encoding.is_quantized() && problem.is_aligned_matrix && !problem.has_lora
}

/// Any other weight is in the compute dtype.
fn any_layout(problem: &GemmProblem) -> Option<WeightLayout> {
    let dense = problem.dtype.encoding();
    let is_readable = problem.encoding == dense
        && problem.is_aligned_matrix
        && !problem.has_scales
        && !problem.has_lora;
    if is_readable || stays_quantized(problem) {
        Some(WeightLayout::AsStored)
    } else {
        Some(WeightLayout::ChannelsLast(dense))
    }
}

fn aligned_layout(problem: &GemmProblem) -> Option<WeightLayout> {
    any_layout(problem).filter(|_| problem.is_aligned)
}

fn dense_layout(problem: &GemmProblem) -> Option<WeightLayout> {
    aligned_layout(problem).filter(|_| !stays_quantized(problem))
}

fn layout_8_bit(problem: &GemmProblem, encodings: &[Encoding]) -> Option<WeightLayout> {
    let suits = stays_quantized(problem)
        && encodings.contains(&problem.encoding)
        && problem.depth.is_multiple_of(64)
        && problem.is_large();
    aligned_layout(problem).filter(|_| suits)
}

fn int8_layout(problem: &GemmProblem, blocks: &[GgmlDType]) -> Option<WeightLayout> {
    let encodings = Vec::from_iter(blocks.iter().copied().map(Encoding::Blocks));
    layout_8_bit(problem, &encodings)
}

/// A kernel of `gemm_mma.cu` or `gemm_wgmma.cu`, whose steps have `depth`.
fn tensor_core(
    kernel: &'static str,
    [rows, columns, depth]: [usize; 3],
    threads: usize,
    stages: usize,
) -> GemmVariant {
    GemmVariant {
        kernel,
        family: "async",
        dtypes: TENSOR_CORE,
        tile: Tile { rows, columns },
        stages,
        threads,
        shared_memory_bytes: stages * (rows + columns) * 2 * depth,
        has_split_k: true,
        is_8_bit: false,
        quantized_bytes: 0,
        weight_layout: dense_layout,
    }
}

fn async_variants() -> Vec<GemmVariant> {
    let mut variants = Vec::new();
    for (kernel, rows, columns, threads) in [
        ("gemm_128x128", 128, 128, 128),
        ("gemm_128x256", 128, 256, 256),
        ("gemm_128x160", 128, 160, 256),
        ("gemm_128x64", 128, 64, 128),
        ("gemm_64x64", 64, 64, 128),
    ] {
        let with = |stages| tensor_core(kernel, [rows, columns, 32], threads, stages);
        variants.extend([3, 4].map(with));
    }
    variants
}

fn wgmma_variants() -> Vec<GemmVariant> {
    /// The epilogue's staging, and the mbarriers.
    const OTHER_BYTES: usize = 8 * 2560 + BARRIER_BYTES;
    let mut variants = Vec::new();
    for (kernel, rows, columns, stages) in [
        ("gemm_wgmma_128x256", 128, 256, 4),
        ("gemm_wgmma_256x128", 256, 128, 4),
        ("gemm_wgmma_128x160", 128, 160, 5),
        ("gemm_wgmma_128x80", 128, 80, 7),
        ("gemm_ping_pong_128x128", 128, 128, 6),
        ("gemm_ping_pong_64x160", 64, 160, 7),
        ("gemm_ping_pong_64x80", 64, 80, 8),
    ] {
        let mut variant = tensor_core(kernel, [rows, columns, 64], 384, stages);
        variant.family = WGMMA;
        variant.shared_memory_bytes += OTHER_BYTES;
        variant.weight_layout = |problem| dense_layout(problem).filter(|_| problem.is_large());
        variants.push(variant);
    }
    variants
}

/// A kernel of `gemm_8bit.cu`. A stage has the input's planes, the weight, and their scales.
fn variant_8_bit(kernel: &'static str, planes: usize, stages: usize) -> GemmVariant {
    GemmVariant {
        family: kernel,
        dtypes: &[DType::Bf16],
        shared_memory_bytes: stages * ((planes + 1) * 128 * 64 + 4096),
        has_split_k: false,
        is_8_bit: true,
        quantized_bytes: planes,
        ..tensor_core(kernel, [128, 128, 32], 256, stages)
    }
}

fn int8_variants() -> [GemmVariant; 3] {
    use GgmlDType::*;
    [
        GemmVariant {
            weight_layout: |problem| int8_layout(problem, &[Q4_0, Q5_0, Q8_0]),
            ..variant_8_bit("gemm_int8_symmetric", 1, 2)
        },
        GemmVariant {
            weight_layout: |problem| int8_layout(problem, &[Q4_1, Q5_1, Q4K, Q5K]),
            ..variant_8_bit("gemm_int8_affine", 1, 2)
        },
        GemmVariant {
            weight_layout: |problem| int8_layout(problem, &[Q3K, Q6K]),
            ..variant_8_bit("gemm_int8_halved", 1, 2)
        },
    ]
}

fn fp8_variants() -> [GemmVariant; 2] {
    [3, 2].map(|stages| GemmVariant {
        family: FP8,
        weight_layout: |problem| layout_8_bit(problem, &[Encoding::F8E4M3]),
        ..variant_8_bit("gemm_fp8", 2, stages)
    })
}

/// Linear layers only, since it has no convolution.
fn cublas_variant() -> GemmVariant {
    GemmVariant {
        family: CUBLAS,
        shared_memory_bytes: 0,
        has_split_k: false,
        weight_layout: |problem| dense_layout(problem).filter(|_| problem.is_aligned_matrix),
        ..tensor_core(CUBLAS, [128, 128, 32], 0, 0)
    }
}

fn gemm_variants(capability: Capability, has_cublas: bool) -> Vec<GemmVariant> {
    let mut variants = Vec::from_iter(has_cublas.then(cublas_variant));
    // Hopper has fp8 only through wgmma.
    if capability == 89 || capability >= 120 {
        variants.extend(fp8_variants());
    }
    if capability == 90 {
        variants.extend(wgmma_variants());
    }
    if capability >= 80 {
        variants.extend(int8_variants());
        variants.extend(async_variants());
    }
    let staged = |kernel, side: usize| GemmVariant {
        family: "staged",
        weight_layout: aligned_layout,
        ..tensor_core(kernel, [side, side, 32], 2 * side, 2)
    };
    let unaligned = GemmVariant {
        family: "unaligned",
        weight_layout: any_layout,
        ..staged("gemm_unaligned_64x64", 64)
    };
    variants.extend([
        staged("gemm_staged_128x128", 128),
        staged("gemm_staged_64x64", 64),
        unaligned,
        GemmVariant {
            kernel: "gemm_64x64",
            dtypes: EXACT,
            ..unaligned
        },
    ]);
    variants
}

/// It has a tile of `keys` keys and one of values, with padded rows.
fn flash_attention(
    kernel: &'static str,
    head_dim: usize,
    queries: usize,
    keys: usize,
) -> AttentionVariant {
    AttentionVariant {
        kernel,
        dtypes: TENSOR_CORE,
        max_head_dim: head_dim,
        splits_heads: false,
        is_general: false,
        queries,
        checked_keys: 77,
        threads: 128,
        shared_memory_bytes: 2 * keys * (2 * head_dim.next_multiple_of(16) + 16),
    }
}

/// It has the queries, and two stages each of keys and values, in tiles of 64 features.
fn wgmma_attention(kernel: &'static str, head_dim: usize, warpgroups: usize) -> AttentionVariant {
    let queries = 64 * warpgroups;
    AttentionVariant {
        checked_keys: 2 * WGMMA_KEYS + 13,
        threads: 128 * (1 + warpgroups),
        shared_memory_bytes: 2 * head_dim.next_multiple_of(64) * (queries + 4 * WGMMA_KEYS)
            + BARRIER_BYTES,
        ..flash_attention(kernel, head_dim, queries, WGMMA_KEYS)
    }
}

fn attention_variants(capability: Capability) -> Vec<AttentionVariant> {
    let general = AttentionVariant {
        splits_heads: true,
        is_general: true,
        ..flash_attention("attention_general", 128, 64, 64)
    };
    let mut variants = Vec::new();
    if capability == 90 {
        variants.extend([
            wgmma_attention("attention_wgmma_40", 40, 2),
            wgmma_attention("attention_wgmma_64", 64, 3),
            wgmma_attention("attention_wgmma_80", 80, 2),
            wgmma_attention("attention_wgmma_128", 128, 2),
        ]);
    }
    variants.extend([
        flash_attention("attention_40", 40, 128, 64),
        flash_attention("attention_64", 64, 128, 64),
        flash_attention("attention_80", 80, 64, 64),
        AttentionVariant {
            threads: 256,
            ..flash_attention("attention_128", 128, 128, 64)
        },
        flash_attention("attention_160", 160, 64, 32),
        general,
        AttentionVariant {
            kernel: "attention",
            dtypes: EXACT,
            max_head_dim: usize::MAX,
            queries: 4,
            shared_memory_bytes: 512,
            ..general
        },
    ]);
    if capability >= 80 {
        let mut wide = flash_attention("attention_512", 512, 32, 32);
        wide.threads = 256;
        // Each thread's share of the scores.
        wide.shared_memory_bytes += 64 * wide.threads;
        variants.push(wide);
    }
    variants
}

/// The shared memory in which `group_norm_one_pass` keeps a group, after the warps' sums.
pub(super) fn group_bytes(x: &View, groups: usize) -> usize {
    128 + x.bytes() / x.dims[0] / groups
}

fn fits_one_pass_group_norm(op: &Op<View>, out: &View, shared_memory_bytes: usize) -> bool {
    let Op::GroupNorm { x, layer, .. } = op else {
        return false;
    };
    let size = x.width() / layer.groups;
    let has_aligned_pairs = |view: &View| {
        view.dtype != DType::F32
            && view.offset.is_multiple_of(2)
            && view.row_stride().is_multiple_of(2)
    };
    // A narrower group would leave most of each memory transaction unused.
    (8..=2 * GROUP_NORM_THREADS).contains(&size)
        && size.is_multiple_of(2)
        && has_aligned_pairs(x)
        && has_aligned_pairs(out)
        && group_bytes(x, layer.groups) <= shared_memory_bytes
}

fn fits_vector_group_norm(op: &Op<View>, out: &View, shared_memory_bytes: usize) -> bool {
    let Op::GroupNorm { x, layer, .. } = op else {
        return false;
    };
    op.is_aligned(out)
        && x.dtype != DType::F32
        && out.dtype != DType::F32
        && x.width() <= 8 * GROUP_NORM_THREADS
        && layer.groups <= GROUP_NORM_THREADS / 16
        && MOMENTS_BYTES <= shared_memory_bytes
}

const GROUP_NORM_VARIANTS: [Variant; 3] = [
    Variant {
        accepts: fits_one_pass_group_norm,
        ..Variant::general("group_norm_one_pass", 1)
    },
    Variant {
        launches: 2,
        accepts: fits_vector_group_norm,
        ..Variant::general(VECTOR_GROUP_NORM, 2)
    },
    Variant {
        launches: 3,
        ..Variant::general("group_norm", 2)
    },
];

const NORM_VARIANTS: [Variant; 2] = [
    Variant {
        accepts: |op, out, _| {
            let fits = |size: usize| size.is_multiple_of(8) && NormParams::lanes_for(size) <= 256;
            op.is_aligned(out) && matches!(op, Op::Norm { layer, .. } if fits(layer.size))
        },
        ..Variant::general(ONE_PASS_NORM, 1)
    },
    Variant::general("norm", 3),
];

const ROPE_VARIANTS: [Variant; 2] = [
    Variant {
        accepts: |op, _, _| match op {
            Op::Rope { table, layout, .. } => {
                *layout == RopeLayout::Interleaved && table.width().is_multiple_of(16)
            }
            _ => false,
        },
        ..Variant::general(ROPE_VECTORS, 1)
    },
    Variant::general("rope", 1),
];

pub(super) fn target(
    gpu: GpuModel,
    is_exact: bool,
    has_cublas: bool,
    verdicts: Arc<Verdicts>,
) -> Target {
    Target {
        dtypes: match gpu.capability {
            _ if is_exact => EXACT,
            80.. => &[DType::F16, DType::Bf16, DType::F32],
            _ => &[DType::F16, DType::F32],
        },
        packing: Packing::Offsets,
        max_buffer_bytes: usize::MAX,
        max_binding_bytes: usize::MAX,
        max_slab_bytes: 512 << 20,
        round_buffer: |bytes| bytes.next_multiple_of(PAGE_BYTES),
        flags_overflow: false,
        shared_memory_bytes: gpu.shared_memory_bytes,
        busy_workgroups: 2 * gpu.multiprocessors,
        vector_width: 8,
        gemm_variants: gemm_variants(gpu.capability, has_cublas),
        attention_variants: attention_variants(gpu.capability),
        group_norm_variants: GROUP_NORM_VARIANTS.into(),
        norm_variants: NORM_VARIANTS.into(),
        rope_variants: ROPE_VARIANTS.into(),
        forced_split_k: None,
        verdicts,
        host_bytes: 192 << 20,
    }
}

/// The sizes on a large desktop GPU, for planning without one.
pub(crate) fn typical_sizing(options: &ExecutorOptions) -> Arc<dyn Sizing> {
    let gpu = GpuModel {
        capability: 89,
        multiprocessors: 128,
        shared_memory_bytes: 99 << 10,
    };
    Arc::new(target(gpu, options.exact, false, Arc::default()))
}

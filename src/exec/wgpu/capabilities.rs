//! A device's limits and optional features, and the kernel variants that it can run.

use std::sync::Arc;

use wgpu::{Features, Limits};

use crate::error::{Error, Result};
use crate::exec::footprint::Sizing;
use crate::exec::gpu::{
    AttentionVariant, GemmProblem, GemmVariant, Target, Tile, Variant, Verdicts,
};
use crate::exec::hardware::ExecutorOptions;
use crate::exec::weight_cache::WeightLayout;
use crate::plan::{DType, Packing};
use crate::weights::Encoding;

/// Every binding starts at a multiple of this, which is the most that any device asks.
pub(super) const ALIGNMENT: usize = 256;

/// The blocks in which a device of our own has wgpu place small buffers. It is the least that wgpu
/// allows, and a larger buffer gets memory of its own.
pub(super) const BLOCK_BYTES: usize = 4 << 20;

pub(super) const COOPERATIVE: &str = "cooperative";
pub(super) const INT8: &str = "int8";
pub(super) const SUBGROUP_GROUP_NORM: &str = "group_norm_subgroups";
pub(super) const SUBGROUP_NORM: &str = "norm_subgroups";

const ANY_DTYPE: &[DType] = &[DType::F16, DType::F32];

/// The kernels read every encoding. A weight is repacked only to reorder or change it, and then in
/// `fallback` unless its own 16 bits hold it exactly.
fn weight_layout(problem: &GemmProblem, fallback: Encoding) -> Option<WeightLayout> {
    let is_unchanged = !problem.has_lora && !problem.has_scales;
    Some(match problem.encoding {
        _ if problem.is_aligned_matrix && !problem.has_lora => WeightLayout::AsStored,
        own @ (Encoding::F16 | Encoding::Bf16) if is_unchanged => WeightLayout::ChannelsLast(own),
        _ => WeightLayout::ChannelsLast(fallback),
    })
}

fn int8_layout(problem: &GemmProblem) -> Option<WeightLayout> {
    let suits = problem.encoding.block_size() > 1 && problem.is_large();
    weight_layout(problem, Encoding::F16)
        .filter(|&layout| suits && layout == WeightLayout::AsStored)
}

/// Powers of two fill a block without gaps.
fn round_buffer(bytes: usize) -> usize {
    if bytes <= BLOCK_BYTES {
        bytes.next_power_of_two()
    } else {
        bytes.next_multiple_of(64 << 10)
    }
}

/// Square matrices of f16 that accumulate in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::exec) struct CooperativeMatrices {
    /// 8 or 16.
    pub side: usize,
    /// The largest that the driver may choose, which is at most 64.
    pub subgroup_size: usize,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::exec) struct Capabilities {
    pub max_binding_bytes: usize,
    pub max_buffer_bytes: usize,
    /// In one dispatch.
    pub max_workgroups: usize,
    pub shared_memory_bytes: usize,
    /// Whether activations may be f16.
    pub f16: bool,
    pub subgroups: bool,
    pub cooperative_matrices: Option<CooperativeMatrices>,
    /// Whether packed int8 dot products are an instruction, and not emulated.
    pub int8_dot: bool,
    pub exact: bool,
    /// Whether it is a software rasterizer, which a few workgroups keep busy.
    pub software: bool,
}

impl Capabilities {
    pub(super) fn new(limits: &Limits, features: Features, options: &ExecutorOptions) -> Self {
        // Kernels count bytes in 32 bits.
        let usable = |bytes: u64| bytes.min(1 << 31) as usize / ALIGNMENT * ALIGNMENT;
        let max_buffer_bytes = usable(limits.max_buffer_size);
        Self {
            max_binding_bytes: usable(limits.max_storage_buffer_binding_size).min(max_buffer_bytes),
            max_buffer_bytes,
            max_workgroups: limits.max_compute_workgroups_per_dimension as usize,
            shared_memory_bytes: limits.max_compute_workgroup_storage_size as usize,
            f16: features.contains(Features::SHADER_F16) && !options.exact,
            subgroups: features.contains(Features::SUBGROUP),
            cooperative_matrices: None,
            int8_dot: false,
            exact: options.exact,
            software: false,
        }
    }

    /// The baseline kernels need what WebGPU guarantees, and no more.
    pub(super) fn check(limits: &Limits) -> Result<()> {
        let require = |what: &str, allowed: u32, needed: u32| {
            if allowed >= needed {
                return Ok(());
            }
            Err(Error::Device(format!(
                "it allows {allowed} {what}, and the kernels need {needed}"
            )))
        };
        let memory = limits.max_compute_workgroup_storage_size;
        let threads = limits
            .max_compute_invocations_per_workgroup
            .min(limits.max_compute_workgroup_size_x);
        let buffers = limits.max_storage_buffers_per_shader_stage;
        require("bytes of workgroup memory", memory, 16384)?;
        require("threads in a workgroup", threads, 256)?;
        require("storage buffers", buffers, 8)
    }

    pub fn target(&self, verdicts: Arc<Verdicts>) -> Target {
        let group_norm = |kernel| Variant {
            launches: 3,
            ..Variant::general(kernel, 2)
        };
        let norm = |kernel| Variant::general(kernel, 3);
        let first = usize::from(!self.subgroups);
        Target {
            dtypes: if self.f16 { ANY_DTYPE } else { &[DType::F32] },
            packing: Packing::WholeAllocations,
            max_buffer_bytes: self.max_buffer_bytes,
            max_binding_bytes: self.max_binding_bytes,
            // Past the largest block that a host's device may have, so that it gets no block.
            max_slab_bytes: 512 << 20,
            round_buffer,
            flags_overflow: true,
            shared_memory_bytes: self.shared_memory_bytes,
            busy_workgroups: if self.software { 4 } else { 192 },
            vector_width: 4,
            gemm_variants: self.gemm_variants(),
            attention_variants: self.attention_variants(),
            group_norm_variants: [SUBGROUP_GROUP_NORM, "group_norm"].map(group_norm)[first..]
                .into(),
            norm_variants: [SUBGROUP_NORM, "norm"].map(norm)[first..].into(),
            rope_variants: vec![Variant::general("rope", 1)],
            forced_split_k: None,
            verdicts,
            // A software driver also holds its compiler and its compiled kernels.
            host_bytes: if self.software { 256 << 20 } else { 192 << 20 },
        }
    }

    fn gemm_variants(&self) -> Vec<GemmVariant> {
        let tiled = GemmVariant {
            kernel: "gemm_128x128",
            family: "tiled",
            dtypes: ANY_DTYPE,
            tile: Tile::square(128),
            stages: 1,
            threads: 256,
            shared_memory_bytes: 16 << 10,
            has_split_k: true,
            is_8_bit: false,
            quantized_bytes: 0,
            weight_layout: if self.exact {
                |problem| weight_layout(problem, Encoding::F32)
            } else {
                |problem| weight_layout(problem, Encoding::F16)
            },
        };
        let mut variants = Vec::new();
        if self.cooperative_matrices.is_some() {
            for (kernel, side) in [
                ("gemm_cooperative_128x128", 128),
                ("gemm_cooperative_64x64", 64),
            ] {
                variants.push(GemmVariant {
                    kernel,
                    family: COOPERATIVE,
                    dtypes: &[DType::F16],
                    tile: Tile::square(side),
                    // Both operands in rows of 40, and a fragment for each of eight subgroups.
                    shared_memory_bytes: 2 * side * 80 + 8 * 1024,
                    ..tiled
                });
            }
        }
        // Only for the networks that overflow f16, which are trained in bf16 and so in eight bits.
        if self.int8_dot && !self.exact {
            variants.push(GemmVariant {
                kernel: "gemm_int8",
                family: INT8,
                dtypes: &[DType::F32],
                has_split_k: false,
                is_8_bit: true,
                weight_layout: int8_layout,
                ..tiled
            });
        }
        variants.push(tiled);
        variants.push(GemmVariant {
            kernel: "gemm_64x64",
            tile: Tile::square(64),
            ..tiled
        });
        variants
    }

    fn attention_variants(&self) -> Vec<AttentionVariant> {
        let plain = |(kernel, max_head_dim)| AttentionVariant {
            kernel,
            dtypes: ANY_DTYPE,
            max_head_dim,
            splits_heads: true,
            is_general: true,
            queries: 64,
            checked_keys: 77,
            threads: 128,
            shared_memory_bytes: 14 << 10,
        };
        let cooperative = |(kernel, head_dim)| AttentionVariant {
            dtypes: &[DType::F16],
            splits_heads: false,
            // The keys and values, then the scores, the weights and the rows' figures.
            shared_memory_bytes: 128 * (head_dim + 8) + (16 << 10),
            ..plain((kernel, head_dim))
        };
        let mut variants = Vec::new();
        if self.cooperative_matrices.is_some() {
            variants.extend(COOPERATIVE_ATTENTION.map(cooperative));
        }
        variants.extend(PLAIN_ATTENTION.map(plain));
        variants
    }
}

/// Each kernel's name and its largest head.
pub(super) const COOPERATIVE_ATTENTION: [(&str, usize); 5] = [
    ("attention_cooperative_48", 48),
    ("attention_cooperative_64", 64),
    ("attention_cooperative_80", 80),
    ("attention_cooperative_128", 128),
    ("attention_cooperative_160", 160),
];
pub(super) const PLAIN_ATTENTION: [(&str, usize); 5] = [
    ("attention_32", 32),
    ("attention_64", 64),
    ("attention_96", 96),
    ("attention_128", 128),
    ("attention_160", 160),
];

/// The sizes on a current desktop GPU, for planning without one.
pub(crate) fn typical_sizing(options: &ExecutorOptions) -> Arc<dyn Sizing> {
    let limits = Limits {
        max_storage_buffer_binding_size: 1 << 31,
        max_buffer_size: 1 << 31,
        ..Limits::default()
    };
    Arc::new(Capabilities::new(&limits, Features::SHADER_F16, options).target(Arc::default()))
}

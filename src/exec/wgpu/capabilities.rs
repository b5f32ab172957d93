//! A device's limits and optional features, and the kernel variants that it can run.

use std::sync::Arc;

use wgpu::{Features, Limits};

use crate::error::{Error, Result};
use crate::exec::footprint::Sizing;
use crate::exec::gpu::{AttentionVariant, GemmVariant, Target, WeightInfo};
use crate::exec::hardware::ExecutorOptions;
use crate::exec::weight_cache::WeightLayout;
use crate::plan::{DType, Packing};
use crate::weights::Encoding;

/// Every binding starts at a multiple of this, which is the most that any device asks.
pub(super) const ALIGNMENT: usize = 256;

pub(super) const COOPERATIVE_GEMM: &str = "cooperative";

const ANY_DTYPE: &[DType] = &[DType::F16, DType::F32];

const fn flash_attention(max_head_dim: usize) -> AttentionVariant {
    AttentionVariant {
        dtypes: ANY_DTYPE,
        max_head_dim,
        queries: 64,
    }
}

const ATTENTION_VARIANTS: &[AttentionVariant] = &[
    flash_attention(32),
    flash_attention(64),
    flash_attention(96),
    flash_attention(128),
    flash_attention(160),
];

/// The kernels read every encoding. A weight is repacked only to reorder or change it, and then in
/// `fallback` unless its own 16 bits hold it exactly.
fn weight_layout(weight: WeightInfo, fallback: Encoding) -> WeightLayout {
    if weight.is_aligned_matrix && !weight.has_lora {
        return WeightLayout::AsStored;
    }
    let is_unchanged = !weight.has_lora && !weight.has_scales;
    match weight.encoding {
        Encoding::F16 | Encoding::Bf16 if is_unchanged => {
            WeightLayout::ChannelsLast(weight.encoding)
        }
        _ => WeightLayout::ChannelsLast(fallback),
    }
}

#[derive(Clone, Copy, Debug)]
pub(in crate::exec) struct Capabilities {
    pub max_binding_bytes: usize,
    pub max_buffer_bytes: usize,
    /// In one dispatch.
    pub max_workgroups: usize,
    /// Whether activations may be f16.
    pub f16: bool,
    pub subgroups: bool,
    pub cooperative_matrices: bool,
    pub exact: bool,
    /// Whether it is a software rasterizer, which a few workgroups keep busy.
    pub software: bool,
}

impl Capabilities {
    pub(super) fn new(limits: &Limits, features: Features, options: ExecutorOptions) -> Self {
        // Kernels count bytes in 32 bits.
        let usable = |bytes: u64| bytes.min(1 << 31) as usize / ALIGNMENT * ALIGNMENT;
        let max_buffer_bytes = usable(limits.max_buffer_size);
        Self {
            max_binding_bytes: usable(limits.max_storage_buffer_binding_size).min(max_buffer_bytes),
            max_buffer_bytes,
            max_workgroups: limits.max_compute_workgroups_per_dimension as usize,
            f16: features.contains(Features::SHADER_F16) && !options.exact,
            subgroups: features.contains(Features::SUBGROUP),
            cooperative_matrices: options.cooperative_matrices
                && features.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX),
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

    pub fn target(&self) -> Target {
        Target {
            dtypes: if self.f16 { ANY_DTYPE } else { &[DType::F32] },
            packing: Packing::WholeAllocations,
            max_buffer_bytes: self.max_buffer_bytes,
            max_binding_bytes: self.max_binding_bytes,
            shared_memory_bytes: 16 << 10,
            busy_workgroups: if self.software { 4 } else { 192 },
            vector_width: 4,
            gemm_variants: self.gemm_variants(),
            attention_variants: ATTENTION_VARIANTS,
            // A software driver also holds its compiler and its compiled kernels.
            host_bytes: if self.software { 256 << 20 } else { 192 << 20 },
        }
    }

    fn gemm_variants(&self) -> Vec<GemmVariant> {
        let tiled = GemmVariant {
            name: "tiled",
            dtypes: ANY_DTYPE,
            tile: 128,
            shared_memory_bytes: 16 << 10,
            weight_layout: if self.exact {
                |weight, _| Some(weight_layout(weight, Encoding::F32))
            } else {
                |weight, _| Some(weight_layout(weight, Encoding::F16))
            },
        };
        let mut variants = Vec::new();
        if self.cooperative_matrices {
            variants.push(GemmVariant {
                name: COOPERATIVE_GEMM,
                dtypes: &[DType::F16],
                ..tiled
            });
        }
        variants.push(tiled);
        variants.push(GemmVariant { tile: 64, ..tiled });
        variants
    }
}

/// The sizes on a current desktop GPU, for planning without one.
pub(crate) fn typical_sizing(options: ExecutorOptions) -> Arc<dyn Sizing> {
    let limits = Limits {
        max_storage_buffer_binding_size: 1 << 31,
        max_buffer_size: 1 << 31,
        ..Limits::default()
    };
    Arc::new(Capabilities::new(&limits, Features::SHADER_F16, options).target())
}

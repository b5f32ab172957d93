//! What a GPU can do: its limits, and its kernel variants.

use crate::error::{Error, Result};
use crate::exec::weight_cache::WeightLayout;
use crate::plan::{DType, Packing};
use crate::weights::{Encoding, Weight};

/// What a GEMM variant needs to know of a weight.
#[derive(Clone, Copy)]
pub(in crate::exec) struct WeightInfo {
    pub encoding: Encoding,
    pub has_scales: bool,
    pub has_lora: bool,
    /// Whether it is stored as `[outputs][inputs]`, with a multiple of 8 inputs.
    pub is_aligned_matrix: bool,
}

#[derive(Clone, Copy)]
pub(in crate::exec) struct GemmVariant {
    pub name: &'static str,
    pub dtypes: &'static [DType],
    /// The side of the square tile that one workgroup computes.
    pub tile: usize,
    pub shared_memory_bytes: usize,
    /// The layout in which it reads a weight, or `None` if it does not take such weights.
    pub weight_layout: fn(WeightInfo, DType) -> Option<WeightLayout>,
}

#[derive(Clone, Copy)]
pub(in crate::exec) struct AttentionVariant {
    pub dtypes: &'static [DType],
    /// The most features of a head that one workgroup computes. A larger head takes several.
    pub max_head_dim: usize,
    /// The queries that one workgroup computes.
    pub queries: usize,
}

#[derive(Clone)]
pub(in crate::exec) struct Target {
    /// The compute dtypes, the narrowest first.
    pub dtypes: &'static [DType],
    pub packing: Packing,
    pub max_buffer_bytes: usize,
    /// The most of one buffer that a kernel can see.
    pub max_binding_bytes: usize,
    pub shared_memory_bytes: usize,
    /// About how many workgroups it takes to keep the GPU busy.
    pub busy_workgroups: usize,
    /// The elements that a thread of a memory-bound kernel handles.
    pub vector_width: usize,
    /// In order of preference.
    pub gemm_variants: Vec<GemmVariant>,
    /// The smallest first.
    pub attention_variants: &'static [AttentionVariant],
    /// See [`Sizing::host_bytes`](crate::exec::Sizing::host_bytes).
    pub host_bytes: u64,
}

impl Target {
    /// The most workspace that one kernel may take.
    pub fn max_workspace_bytes(&self) -> usize {
        self.max_binding_bytes.min(16 << 20)
    }

    /// The variant for an `m` × `n` result, and the layout in which it reads `weight`. The choice
    /// depends on the shapes alone, never on timing, so a seed gives the same bytes on every run.
    pub(super) fn gemm_variant(
        &self,
        m: usize,
        n: usize,
        weight: &Weight,
        dtype: DType,
    ) -> Result<(GemmVariant, WeightLayout)> {
        let info = WeightInfo {
            encoding: weight.encoding()?,
            has_scales: !weight.scales().is_empty(),
            has_lora: !weight.deltas().is_empty(),
            is_aligned_matrix: weight.dims().len() == 2 && weight.columns().is_multiple_of(8),
        };
        let mut supported = Vec::new();
        for variant in &self.gemm_variants {
            if variant.dtypes.contains(&dtype)
                && variant.shared_memory_bytes <= self.shared_memory_bytes
                && let Some(layout) = (variant.weight_layout)(info, dtype)
            {
                supported.push((*variant, layout));
            }
        }
        let smallest = supported.iter().map(|(variant, _)| variant.tile).min();
        let smallest = smallest.ok_or_else(|| no_variant("GEMM", dtype))?;
        let tiles = |tile: usize| m.div_ceil(tile) * n.div_ceil(tile);
        let area = |tile: usize| tiles(tile) * tile * tile;
        // A larger tile reads less, if there are enough of them and they are not mostly padding.
        let suits = |tile: usize| {
            let fills_gpu = 2 * tiles(tile) >= self.busy_workgroups;
            tile == smallest || (fills_gpu && 4 * area(tile) <= 5 * area(smallest))
        };
        let chosen = supported
            .into_iter()
            .find(|(variant, _)| suits(variant.tile));
        chosen.ok_or_else(|| no_variant("GEMM", dtype))
    }

    /// The variant for a head dimension, and the number of workgroups that share one head.
    pub(super) fn attention_variant(
        &self,
        head_dim: usize,
        dtype: DType,
    ) -> Result<(AttentionVariant, usize)> {
        let variants = self.attention_variants.iter();
        let mut supported = variants.filter(|variant| variant.dtypes.contains(&dtype));
        let largest = supported.clone().map(|variant| variant.max_head_dim).max();
        let splits = head_dim.div_ceil(largest.unwrap_or(1));
        let chosen = supported.find(|variant| variant.max_head_dim >= head_dim.div_ceil(splits));
        let variant = *chosen.ok_or_else(|| no_variant("attention", dtype))?;
        Ok((variant, head_dim.div_ceil(variant.max_head_dim)))
    }
}

fn no_variant(op: &str, dtype: DType) -> Error {
    Error::Device(format!("no {op} kernel in {dtype} suits this GPU"))
}

//! What a GPU can do: its limits, and the choice among its kernel variants.

use std::sync::Arc;

use super::variant::{AttentionVariant, GemmProblem, GemmVariant, Tile, Variant};
use super::verdicts::Verdicts;
use crate::error::{Error, Result};
use crate::exec::weight_cache::WeightLayout;
use crate::ops::Op;
use crate::plan::{DType, Packing, View};

/// The end of the workspace, which is kept for the overflow flag.
pub(super) const FLAG_BYTES: usize = 256;

/// Each list of variants is in order of preference, and ends with the simplest.
#[derive(Clone)]
pub(in crate::exec) struct Target {
    /// The compute dtypes, the narrowest first.
    pub dtypes: &'static [DType],
    pub packing: Packing,
    pub max_buffer_bytes: usize,
    /// The most of one buffer that a kernel can see.
    pub max_binding_bytes: usize,
    /// The most that a slab of several weights holds.
    pub max_slab_bytes: usize,
    /// The size that the driver's allocator would round a buffer up to.
    pub round_buffer: fn(usize) -> usize,
    /// Whether a value past f16's range may saturate, so that kernels flag it instead.
    pub flags_overflow: bool,
    pub shared_memory_bytes: usize,
    /// About how many workgroups it takes to keep the GPU busy.
    pub busy_workgroups: usize,
    /// The elements that a thread of a memory-bound kernel handles.
    pub vector_width: usize,
    pub gemm_variants: Vec<GemmVariant>,
    pub attention_variants: Vec<AttentionVariant>,
    pub group_norm_variants: Vec<Variant>,
    pub norm_variants: Vec<Variant>,
    pub rope_variants: Vec<Variant>,
    /// Set only by the self-check.
    pub forced_split_k: Option<usize>,
    pub verdicts: Arc<Verdicts>,
    /// See [`Sizing::host_bytes`](crate::exec::Sizing::host_bytes).
    pub host_bytes: u64,
}

impl Target {
    /// The size of a gather buffer, and of the largest workspace for sums.
    pub(super) fn scratch_bytes(&self) -> usize {
        self.max_binding_bytes.min(16 << 20)
    }

    /// What an allocation takes, in as many buffers as it needs.
    pub(super) fn allocated_bytes(&self, bytes: usize) -> usize {
        match bytes % self.max_buffer_bytes {
            0 => bytes,
            last => bytes - last + (self.round_buffer)(last).min(self.max_buffer_bytes),
        }
    }

    pub(super) fn check_working(&self, kernel: &str, dtype: DType) -> Result<()> {
        let failure = self.verdicts.failure(kernel, dtype);
        failure.map_or(Ok(()), |failure| Err(Error::Device(failure)))
    }

    /// The first of `candidates` whose kernel has not failed its self-check.
    fn first_working<V>(
        &self,
        op: &str,
        dtype: DType,
        candidates: impl IntoIterator<Item = V>,
        kernel: impl Fn(&V) -> &'static str,
    ) -> Result<V> {
        let mut problem = format!("no {op} kernel in {dtype} suits this GPU");
        for candidate in candidates {
            match self.verdicts.failure(kernel(&candidate), dtype) {
                Some(failure) => problem = failure,
                None => return Ok(candidate),
            }
        }
        Err(Error::Device(problem))
    }

    /// The best family that takes a problem, without its failed variants, and the layout in which
    /// it reads the weight.
    pub(super) fn gemm_family(
        &self,
        problem: &GemmProblem,
    ) -> Result<(Vec<GemmVariant>, WeightLayout)> {
        let dtype = problem.dtype;
        let supported = self.gemm_variants.iter().filter_map(|variant| {
            let fits = variant.dtypes.contains(&dtype)
                && variant.shared_memory_bytes <= self.shared_memory_bytes;
            Some((*variant, (variant.weight_layout)(problem).filter(|_| fits)?))
        });
        let kernel = |(variant, _): &(GemmVariant, _)| variant.kernel;
        let (first, layout) = self.first_working("GEMM", dtype, supported.clone(), kernel)?;
        let mut family: Vec<_> = supported.map(|(variant, _)| variant).collect();
        family.retain(|variant| {
            variant.family == first.family && self.verdicts.failure(variant.kernel, dtype).is_none()
        });
        Ok((family, layout))
    }

    pub(super) fn processors(&self) -> usize {
        self.busy_workgroups.div_ceil(2)
    }

    /// How long a tile should take on a problem, in no unit: the waves of workgroups, times each
    /// one's arithmetic and loads. It chooses until the autotuner has.
    pub(super) fn estimate(&self, tile: Tile, problem: &GemmProblem, split_k: usize) -> usize {
        let workgroups = tile.count(problem.rows, problem.columns) * split_k;
        let waves = workgroups.div_ceil(self.processors());
        waves * (tile.area() + 48 * (tile.rows + tile.columns))
    }

    /// The variant for a head dimension, and the number of workgroups that share one head.
    pub(super) fn attention_variant(
        &self,
        head_dim: usize,
        needs_general: bool,
        dtype: DType,
    ) -> Result<(AttentionVariant, usize)> {
        let splits = |variant: &AttentionVariant| head_dim.div_ceil(variant.max_head_dim);
        let mut supported = self.attention_variants.clone();
        supported.retain(|variant| {
            variant.dtypes.contains(&dtype)
                && variant.shared_memory_bytes <= self.shared_memory_bytes
                && (variant.is_general || !needs_general)
                && (variant.splits_heads || splits(variant) == 1)
        });
        supported.sort_by_key(splits);
        let variant =
            self.first_working("attention", dtype, supported, |variant| variant.kernel)?;
        Ok((variant, splits(&variant)))
    }

    /// One of the variants of a memory-bound op.
    pub(super) fn variant(
        &self,
        variants: &[Variant],
        op: &Op<View>,
        out: &View,
        dtype: DType,
    ) -> Result<Variant> {
        let accepts = |variant: &Variant| (variant.accepts)(op, out, self.shared_memory_bytes);
        let supported = variants.iter().copied().filter(accepts);
        self.first_working("memory-bound", dtype, supported, |variant| variant.kernel)
    }
}

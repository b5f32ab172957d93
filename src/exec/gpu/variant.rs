//! How a kernel variant describes itself.

use crate::exec::weight_cache::WeightLayout;
use crate::ops::Op;
use crate::plan::{DType, View};
use crate::weights::Encoding;

/// What a GEMM variant needs to know in order to take a problem.
#[derive(Clone, Copy)]
pub(in crate::exec) struct GemmProblem {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub dtype: DType,
    pub encoding: Encoding,
    pub has_scales: bool,
    pub has_lora: bool,
    /// Whether the weight is stored as `[outputs][inputs]`, with a multiple of 8 inputs.
    pub is_aligned_matrix: bool,
    /// Whether every tensor [is aligned](View::is_aligned).
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub is_aligned: bool,
}

impl GemmProblem {
    /// Whether it fills most of a 128×128 tile.
    pub fn is_large(&self) -> bool {
        self.rows > 64 && self.columns > 64
    }
}

/// The part of a result that one workgroup computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::exec) struct Tile {
    pub rows: usize,
    pub columns: usize,
}

impl Tile {
    pub const fn square(side: usize) -> Self {
        Self {
            rows: side,
            columns: side,
        }
    }

    /// How many it takes to cover a result.
    pub fn count(self, rows: usize, columns: usize) -> usize {
        rows.div_ceil(self.rows) * columns.div_ceil(self.columns)
    }

    pub fn area(self) -> usize {
        self.rows * self.columns
    }
}

#[derive(Clone, Copy)]
pub(in crate::exec) struct GemmVariant {
    pub kernel: &'static str,
    /// A family's variants take the same problems and sum in the same order, so they give the same
    /// bytes. The autotuner chooses only within one.
    pub family: &'static str,
    pub dtypes: &'static [DType],
    pub tile: Tile,
    /// The steps along K that its shared memory holds.
    pub stages: usize,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub threads: usize,
    pub shared_memory_bytes: usize,
    pub has_split_k: bool,
    /// Whether it quantizes its input to about eight bits.
    pub is_8_bit: bool,
    /// The bytes of each input value, if a launch of its own quantizes them into the workspace.
    pub quantized_bytes: usize,
    /// The layout in which it reads the weight, or `None` if it does not take the problem.
    pub weight_layout: fn(&GemmProblem) -> Option<WeightLayout>,
}

impl GemmVariant {
    /// What tells it from the rest of its family.
    pub fn name(&self) -> String {
        format!("{}/{}", self.kernel, self.stages)
    }
}

#[derive(Clone, Copy)]
pub(in crate::exec) struct AttentionVariant {
    pub kernel: &'static str,
    pub dtypes: &'static [DType],
    /// The most features of a head that one workgroup computes.
    pub max_head_dim: usize,
    /// Whether several workgroups can share a larger head. Each then computes all the scores.
    pub splits_heads: bool,
    /// Whether it takes masks, causal attention, a result in f32 and unaligned tensors.
    pub is_general: bool,
    /// The queries that one workgroup computes.
    pub queries: usize,
    /// The keys of its self-check: more than its shared memory holds at once.
    pub checked_keys: usize,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub threads: usize,
    pub shared_memory_bytes: usize,
}

/// A variant of a memory-bound kernel.
#[derive(Clone, Copy)]
pub(in crate::exec) struct Variant {
    pub kernel: &'static str,
    pub launches: usize,
    /// How often it reads its input.
    pub passes: usize,
    /// Whether it takes an op and its result, given the shared memory that a workgroup may have.
    pub accepts: fn(&Op<View>, &View, usize) -> bool,
}

impl Variant {
    /// One launch, which takes any problem.
    pub const fn general(kernel: &'static str, passes: usize) -> Self {
        Self {
            kernel,
            launches: 1,
            passes,
            accepts: |_, _, _| true,
        }
    }
}

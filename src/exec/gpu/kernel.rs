//! An instruction as a kernel: its variant, its parameters and its workspace.

use super::params::{
    AttentionParams, CopyParams, ElementwiseParams, GemmParams, GroupNormParams, NormParams,
    RopeParams,
};
use super::variant::{AttentionVariant, GemmProblem, GemmVariant, Variant};
use crate::exec::weight_cache::WeightLayout;
use crate::ops::{Conv, Epilogue, RopeLayout};
use crate::plan::View;
use crate::weights::Weight;

/// A linear layer, or a convolution as an implicit GEMM. With split-K a second launch reduces the
/// partial sums, in a fixed order, and applies the epilogue.
#[derive(Clone)]
pub(in crate::exec) struct Gemm<'a> {
    pub variant: GemmVariant,
    /// The variants that the autotuner may put in its place.
    pub(super) family: Vec<GemmVariant>,
    pub(super) problem: GemmProblem,
    pub weight: &'a Weight,
    pub weight_layout: WeightLayout,
    pub conv: Option<&'a Conv>,
    pub x: &'a View,
    pub epilogue: &'a Epilogue<View>,
    pub params: GemmParams,
    /// The workgroups of a persistent kernel, each of which takes tile after tile.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub persistent_workgroups: usize,
}

/// Flash attention.
pub(in crate::exec) struct Attention<'a> {
    pub variant: AttentionVariant,
    /// The workgroups that share one head. Each computes all the scores.
    pub head_splits: usize,
    pub query: &'a View,
    pub key: &'a View,
    pub value: &'a View,
    pub mask: Option<&'a View>,
    pub params: AttentionParams,
}

/// Up to three launches: each part's statistics, each channel's scale and shift, and the pass
/// itself.
pub(in crate::exec) struct GroupNorm<'a> {
    pub variant: Variant,
    pub x: &'a View,
    pub params: GroupNormParams,
}

pub(in crate::exec) struct Norm<'a> {
    pub variant: Variant,
    pub x: &'a View,
    pub scale: Option<&'a View>,
    pub shift: Option<&'a View>,
    pub params: NormParams,
}

pub(in crate::exec) struct Rope<'a> {
    pub variant: Variant,
    pub layout: RopeLayout,
    pub x: &'a View,
    pub table: &'a View,
    pub params: RopeParams,
}

pub(in crate::exec) struct Elementwise<'a> {
    pub x: &'a View,
    pub epilogue: &'a Epilogue<View>,
    pub params: ElementwiseParams,
}

pub(in crate::exec) struct StridedCopy<'a> {
    /// `None` writes zeros.
    pub from: Option<&'a View>,
    pub params: CopyParams,
}

pub(in crate::exec) enum Kernel<'a> {
    Gemm(Gemm<'a>),
    Attention(Attention<'a>),
    GroupNorm(GroupNorm<'a>),
    Norm(Norm<'a>),
    Rope(Rope<'a>),
    Elementwise(Elementwise<'a>),
    Copy(StridedCopy<'a>),
}

impl Gemm<'_> {
    pub(super) fn flops(&self) -> f64 {
        let GemmProblem {
            rows,
            columns,
            depth,
            ..
        } = self.problem;
        2.0 * (rows * columns) as f64 * depth as f64
    }

    /// Those that its tiles do for some columns, padding included.
    pub fn tiled_flops(&self, columns: usize) -> f64 {
        let tile = self.variant.tile;
        let area = tile.count(self.problem.rows, columns) * tile.area();
        2.0 * area as f64 * self.problem.depth as f64
    }

    /// Split-K's sums, or its quantized input in whole tiles with two f32s for each 32 values.
    fn workspace_bytes(&self) -> usize {
        let GemmProblem {
            rows,
            columns,
            depth,
            ..
        } = self.problem;
        let quantized = rows.next_multiple_of(self.variant.tile.rows) * depth;
        match (self.params.split_k.get(), self.variant.quantized_bytes) {
            (1, 0) => 0,
            (1, bytes) => quantized * bytes + quantized / 4,
            (split_k, _) => split_k * partial_sum_bytes(rows, columns),
        }
    }
}

impl Kernel<'_> {
    /// The kernels that have only one variant.
    pub const ELEMENTWISE: &'static str = "elementwise";
    pub const COPY: &'static str = "copy";

    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Gemm(gemm) => gemm.variant.kernel,
            Self::Attention(attention) => attention.variant.kernel,
            Self::GroupNorm(GroupNorm { variant, .. })
            | Self::Norm(Norm { variant, .. })
            | Self::Rope(Rope { variant, .. }) => variant.kernel,
            Self::Elementwise(_) => Self::ELEMENTWISE,
            Self::Copy(_) => Self::COPY,
        }
    }

    pub(super) fn workspace_bytes(&self) -> usize {
        match self {
            Self::Gemm(gemm) => gemm.workspace_bytes(),
            Self::GroupNorm(GroupNorm {
                variant, params, ..
            }) if variant.launches > 1 => {
                let tables = params.batch.get() * (1 + params.parts.get());
                tables * statistics_bytes(params.channels.get())
            }
            _ => 0,
        }
    }
}

/// One split's f32 sums.
pub(super) fn partial_sum_bytes(rows: usize, columns: usize) -> usize {
    4 * rows * columns.next_multiple_of(8)
}

/// Two f32s for each channel.
pub(super) fn statistics_bytes(channels: usize) -> usize {
    8 * channels.next_multiple_of(8)
}

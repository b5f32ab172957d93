//! A device's limits and optional features, and what a plan takes under them.

use wgpu::{Features, Limits};

use super::arena::Pool;
use crate::error::{Error, Result};
use crate::exec::gpu::{self, Precision, Sizes};
use crate::exec::{Manner, Needs, Sizing};
use crate::ops::Op;
use crate::plan::Plan;
use crate::weights::{Encoding, Weight};

/// Every binding starts at a multiple of this, which is the most that any device asks.
pub(super) const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Abilities {
    /// The largest binding and buffer, in bytes.
    pub binding: usize,
    pub buffer: usize,
    /// The most groups in a dispatch.
    pub groups: usize,
    /// Whether activations may be f16.
    pub f16: bool,
    pub subgroups: bool,
    pub cooperative: bool,
    pub exact: bool,
    /// Whether it is a program that imitates a card, which a few groups fill.
    pub software: bool,
}

impl Abilities {
    /// Those of a current desktop card.
    pub fn usual(manner: Manner) -> Self {
        let limits = Limits { max_storage_buffer_binding_size: 1 << 31, max_buffer_size: 1 << 31, ..Limits::default() };
        Self::new(&limits, Features::SHADER_F16, manner)
    }

    pub(super) fn new(limits: &Limits, features: Features, manner: Manner) -> Self {
        // Kernels count bytes in 32 bits.
        let whole = |bytes: u64| bytes.min(1 << 31) as usize / ALIGNMENT * ALIGNMENT;
        Self {
            binding: whole(limits.max_storage_buffer_binding_size.min(limits.max_buffer_size)),
            buffer: whole(limits.max_buffer_size),
            groups: limits.max_compute_workgroups_per_dimension as usize,
            f16: features.contains(Features::SHADER_F16) && !manner.exact,
            subgroups: features.contains(Features::SUBGROUP),
            cooperative: manner.cooperative && features.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX),
            exact: manner.exact,
            software: false,
        }
    }

    /// The baseline kernels need what WebGPU guarantees, and no more.
    pub(super) fn check(limits: &Limits) -> Result<()> {
        let least = [
            ("bytes of workgroup memory", limits.max_compute_workgroup_storage_size, 16384),
            (
                "threads in a workgroup",
                limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x),
                256,
            ),
            ("storage buffers", limits.max_storage_buffers_per_shader_stage, 8),
        ];
        match least.into_iter().find(|(_, has, needed)| has < needed) {
            Some((what, has, needed)) => {
                Err(Error::Device(format!("it allows {has} {what}, and the kernels need {needed}")))
            }
            None => Ok(()),
        }
    }

    /// The bytes that one operation may use for its partial sums.
    pub(super) fn scratch(&self) -> usize {
        self.binding.min(16 << 20)
    }
}

impl Sizes for Abilities {
    fn precisions(&self, plan: &Plan) -> &[Precision] {
        &[Precision::F16, Precision::F32][usize::from(!self.f16 || plan.overflows_f16)..]
    }

    fn arena_bytes(&self, plan: &Plan, precision: Precision) -> Option<usize> {
        // Everything else can be cut by rows, but a query sees all of its picture's keys.
        let bindable = plan.setup.iter().chain(&plan.step).all(|node| match node.op {
            Op::Attention { keys, .. } => {
                let bytes = plan.len(keys) * precision.bytes();
                bytes <= self.buffer
                    && bytes / plan.shapes[keys][0] + if plan.shapes[keys][0] > 1 { ALIGNMENT } else { 0 }
                        <= self.binding
            }
            _ => true,
        });
        bindable.then(|| Pool::of(self, plan, precision).bytes() + self.scratch())
    }

    fn largest_piece(&self) -> usize {
        self.binding
    }

    fn prepared(&self, weight: &Weight, precision: Precision) -> Result<Option<Encoding>> {
        let stored = weight.stored()?;
        let unchanged = stored.deltas.is_empty();
        Ok(match stored.encoding {
            _ if unchanged && weight.dims().len() == 2 && stored.columns % 8 == 0 => None,
            Encoding::F16 | Encoding::Bf16 if unchanged && stored.scales.is_empty() => Some(stored.encoding),
            _ if self.exact => Some(Encoding::F32),
            _ if precision == Precision::F16 || !self.f16 => Some(Encoding::F16),
            _ => Some(Encoding::Bf16),
        })
    }
}

impl Sizing for Abilities {
    fn needs(&self, plan: &Plan) -> Option<Needs> {
        gpu::needs(self, plan)
    }

    /// A software driver also holds its compiler and its compiled kernels.
    fn host_bytes(&self) -> u64 {
        if self.software { 256 << 20 } else { 192 << 20 }
    }
}

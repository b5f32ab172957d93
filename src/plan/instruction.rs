//! A lowered graph: instructions over views of buffers, whose sizes and lifetimes are known.

use std::ops::RangeInclusive;

use super::view::View;
use crate::ops::Op;
use crate::weights::Weight;

/// No instruction reads the buffer that it writes.
#[derive(Clone, Debug)]
pub(crate) enum Instruction {
    /// Every view is a matrix, and a GEMM's operands are in the compute dtype.
    Compute {
        op: Box<Op<View>>,
        out: View,
    },
    /// The views may have any strides, and differ in dtype.
    Copy {
        from: View,
        out: View,
    },
    Zero {
        out: View,
    },
}

impl Instruction {
    pub fn op(&self) -> Option<&Op<View>> {
        match self {
            Self::Compute { op, .. } => Some(op),
            _ => None,
        }
    }

    pub fn out(&self) -> &View {
        match self {
            Self::Compute { out, .. } | Self::Copy { out, .. } | Self::Zero { out } => out,
        }
    }

    pub fn operands(&self) -> Vec<&View> {
        match self {
            Self::Compute { op, .. } => op.operands(),
            Self::Copy { from, .. } => vec![from],
            Self::Zero { .. } => Vec::new(),
        }
    }

    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.op().into_iter().flat_map(Op::weights)
    }

    /// What it takes to read its operands and its weights once, and to write its result.
    pub fn bytes(&self) -> usize {
        let tensors = self.operands().into_iter().chain([self.out()]);
        let weights = self.weights().map(Weight::byte_len);
        tensors.map(View::bytes).chain(weights).sum()
    }
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
impl Op<View> {
    /// Whether its operands and `out` all [are aligned](View::is_aligned).
    pub fn is_aligned(&self, out: &View) -> bool {
        out.is_aligned() && self.operands().into_iter().all(View::is_aligned)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Buffer {
    pub bytes: usize,
    /// The instructions during which it is in use, counted through the whole plan.
    pub lifetime: RangeInclusive<usize>,
    /// Whether it lasts from one run to the next: state, and what the steps read of the setup.
    pub persistent: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct PlanEntry {
    pub inputs: Vec<View>,
    pub instructions: Vec<Instruction>,
    pub outputs: Vec<View>,
    /// Copies the new state over the old. Until this runs, the step can be run again.
    pub commit: Vec<Instruction>,
}

/// Constants, state, inputs and outputs are each the whole of a buffer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Plan {
    pub buffers: Vec<Buffer>,
    pub constants: Vec<View>,
    pub states: Vec<View>,
    pub setup: Vec<Instruction>,
    pub entry_points: Vec<PlanEntry>,
}

impl Plan {
    pub fn instructions(&self) -> impl Iterator<Item = &Instruction> {
        let entries = self.entry_points.iter();
        let steps = entries.flat_map(|entry| entry.instructions.iter().chain(&entry.commit));
        self.setup.iter().chain(steps)
    }
}

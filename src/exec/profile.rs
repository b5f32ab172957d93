//! Where a request's time went.

use std::collections::HashMap;
use std::time::Duration;

use crate::ops::{Dims, Op};
use crate::plan::Instruction;
use crate::weights::Weight;

/// The time that one request spent in one op at one size.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpTime {
    /// The op's kind, a space, and its shapes. For people to read: the wording may change.
    pub name: String,
    /// How many times it ran.
    pub calls: u32,
    /// The time of all those calls.
    pub time: Duration,
    /// Their FLOPs by the textbook method, which a kernel may partly avoid. Only GEMMs count.
    pub flops: f64,
    /// The bytes of their operands, weights and results, each counted once for a call.
    pub bytes: f64,
}

#[derive(Debug, Default)]
pub(crate) struct Profile(HashMap<String, OpTime>);

impl Profile {
    pub(super) fn record_instruction(&mut self, instruction: &Instruction, time: Duration) {
        let out = &instruction.out().dims;
        let bytes = instruction.bytes();
        match instruction.op().map(|op| op.map(|view| &*view.dims)) {
            Some(op) => self.record(op.to_string(), op.flops(out), bytes, time),
            None => self.record(format!("copy {out:?}"), 0.0, bytes, time),
        }
    }

    /// Its tensors count as f32.
    pub(super) fn record_op(&mut self, op: &Op<&[usize]>, out: &[usize], time: Duration) {
        let tensors = op.operands().into_iter().chain([&out]);
        let weights = op.weights().map(Weight::byte_len);
        let bytes = tensors.map(|dims| 4 * dims.count()).chain(weights).sum();
        self.record(op.to_string(), op.flops(out), bytes, time);
    }

    fn record(&mut self, name: String, flops: f64, bytes: usize, time: Duration) {
        let entry = self.0.entry(name).or_default();
        entry.calls += 1;
        entry.time += time;
        entry.flops += flops;
        entry.bytes += bytes as f64;
    }

    /// The slowest first.
    pub fn sorted(self) -> Vec<OpTime> {
        let named = self.0.into_iter().map(|(name, op)| OpTime { name, ..op });
        let mut ops: Vec<OpTime> = named.collect();
        ops.sort_by_key(|op| std::cmp::Reverse(op.time));
        ops
    }
}

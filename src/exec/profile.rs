//! Where a request's time went.

use std::collections::HashMap;
use std::time::Duration;

use crate::ops::Op;
use crate::plan::Instruction;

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
}

#[derive(Debug, Default)]
pub(crate) struct Profile(HashMap<String, OpTime>);

impl Profile {
    pub(super) fn record_instruction(&mut self, instruction: &Instruction, time: Duration) {
        let out = &instruction.out().dims;
        match instruction.op() {
            Some(op) => self.record_op(&op.map(|view| &*view.dims), out, time),
            None => self.record(format!("copy {out:?}"), 0.0, time),
        }
    }

    pub(super) fn record_op(&mut self, op: &Op<&[usize]>, out: &[usize], time: Duration) {
        self.record(op.to_string(), op.flops(out), time);
    }

    fn record(&mut self, name: String, flops: f64, time: Duration) {
        let entry = self.0.entry(name).or_default();
        entry.calls += 1;
        entry.time += time;
        entry.flops += flops;
    }

    /// The slowest first.
    pub fn sorted(self) -> Vec<OpTime> {
        let named = self.0.into_iter().map(|(name, op)| OpTime { name, ..op });
        let mut ops: Vec<OpTime> = named.collect();
        ops.sort_by_key(|op| std::cmp::Reverse(op.time));
        ops
    }
}

//! Where a request's time went.

use std::collections::HashMap;
use std::time::Duration;

use crate::plan::{Node, Plan};

/// The time that one request spent in one operation at one size.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpTime {
    /// The operation's kind, a space, and its sizes. For people to read: the wording may change.
    pub name: String,
    /// How many times it ran.
    pub calls: u32,
    /// The time of all those calls.
    pub time: Duration,
    /// Their arithmetic by the textbook method, which a kernel may partly avoid. Zero for anything but products.
    pub flops: f64,
}

#[derive(Debug, Default)]
pub(crate) struct Profile(HashMap<String, OpTime>);

impl Profile {
    pub fn record(&mut self, plan: &Plan, node: &Node, time: Duration) {
        let sizes = node.op.map(|&value| &*plan.shapes[value]);
        let entry = self.0.entry(sizes.to_string()).or_default();
        entry.calls += 1;
        entry.time += time;
        entry.flops += sizes.flops(&plan.shapes[node.result]);
    }

    /// The slowest first.
    pub fn sorted(self) -> Vec<OpTime> {
        let mut ops: Vec<_> = self.0.into_iter().map(|(name, op)| OpTime { name, ..op }).collect();
        ops.sort_by_key(|op| std::cmp::Reverse(op.time));
        ops
    }
}

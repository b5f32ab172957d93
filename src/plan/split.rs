//! Cutting a plan into consecutive parts, for different devices.

use std::collections::BTreeSet;
use std::ops::Range;

use super::{Node, Plan, Value};

/// A cut may move by this share of the weights, to where less has to cross it.
const LEEWAY: f64 = 0.02;

impl Plan {
    /// The same work as one step, if it has only a setup.
    pub fn stepping(mut self) -> Self {
        if self.step.is_empty() {
            self.step = std::mem::take(&mut self.setup);
        }
        self
    }

    /// For each node of the step, which of `count` equal shares of the weights it falls in.
    pub fn shares(&self, count: usize) -> Vec<usize> {
        let weigh = |node: &Node| node.op.weights().iter().map(|weight| weight.byte_len() as f64).sum::<f64>();
        let before: Vec<f64> =
            self.step.iter().scan(0.0, |sum, node| Some(std::mem::replace(sum, *sum + weigh(node)))).collect();
        let (total, lives) = (self.step.iter().map(weigh).sum::<f64>(), self.lifetimes());
        let crossing = |&cut: &usize| {
            let alive = |node: &&Node| *lives[node.result].end() >= self.setup.len() + cut;
            self.step[..cut].iter().filter(alive).map(|node| self.len(node.result)).sum::<usize>()
        };
        let cut = |share: usize| {
            let reach = |by: f64| before.partition_point(|&sum| sum < total * (share as f64 / count as f64 + by));
            (reach(-LEEWAY)..=reach(LEEWAY)).min_by_key(crossing).unwrap_or(0)
        };
        let cuts: Vec<usize> = (1..count).map(cut).collect();
        (0..self.step.len()).map(|node| cuts.iter().filter(|&&cut| cut <= node).count()).collect()
    }

    /// A run of the step as a plan, with the setup that it needs. Values keep their numbers: its inputs are what it
    /// reads from before it, and its outputs what is read after it.
    pub fn part(&self, nodes: Range<usize>) -> Self {
        let read =
            |nodes: &[Node]| nodes.iter().flat_map(|node| node.op.operands()).copied().collect::<BTreeSet<Value>>();
        let (step, later) = (self.step[nodes.clone()].to_vec(), read(&self.step[nodes.end..]));
        let (mut needed, mut setup) = (read(&step), Vec::new());
        let earlier = self.inputs.iter().copied().chain(self.step[..nodes.start].iter().map(|node| node.result));
        let inputs = earlier.filter(|value| needed.contains(value)).collect();
        for node in self.setup.iter().rev() {
            if needed.contains(&node.result) {
                needed.extend(node.op.operands());
                setup.insert(0, node.clone());
            }
        }
        let results = step.iter().map(|node| node.result);
        let outputs = results.clone().filter(|value| later.contains(value) || self.outputs.contains(value)).collect();
        needed.extend(results);
        let shape = |(value, dims): (Value, &Vec<usize>)| if needed.contains(&value) { dims.clone() } else { vec![0] };
        Self {
            shapes: self.shapes.iter().enumerate().map(shape).collect(),
            constants: self.constants.iter().filter(|constant| needed.contains(&constant.0)).cloned().collect(),
            inputs,
            setup,
            step,
            outputs,
            ..*self
        }
    }
}

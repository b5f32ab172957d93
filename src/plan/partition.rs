//! Splitting a graph among devices.

use std::collections::{BTreeSet, HashMap};

use super::graph::{EntryPoint, Graph, Node, ValueId};
use crate::ops::Dims;
use crate::weights::WeightId;

/// A cut may move by this share of the weights, to where less has to cross it.
const CUT_TOLERANCE: f64 = 0.02;

/// One run of an entry point of one part.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub part: usize,
    pub entry_point: usize,
}

/// A graph in parts, each with a label that says where it goes.
///
/// Values keep their ids. A part's inputs are what it reads from the calls before it, and its
/// outputs are what is read after it. They pass through the host, which also keeps any state.
pub(crate) struct Partition<Label> {
    pub parts: Vec<(Label, Graph)>,
    /// The calls that make up each entry point of the whole graph.
    pub calls: Vec<Vec<Call>>,
}

impl<Label: Copy + PartialEq> Partition<Label> {
    /// Divides the weights in the proportions of `shares`, in the order of their use. `label` gets
    /// each node and the share that it falls in.
    pub fn new(graph: &Graph, shares: &[u32], label: impl Fn(&Node, usize) -> Label) -> Self {
        let mut partition = Self {
            parts: Vec::new(),
            calls: Vec::new(),
        };
        let share_of = assign_shares(graph, shares);
        for entry in &graph.entry_points {
            let mut labels = Vec::new();
            let mut share = 0;
            for node in &entry.nodes {
                if let Some(weight) = node.weights().next() {
                    share = share_of.get(&weight.id()).copied().unwrap_or(share);
                }
                labels.push(label(node, share));
            }
            let mut calls = Vec::new();
            let mut start = 0;
            for run in labels.chunk_by(PartialEq::eq) {
                let end = start + run.len();
                calls.push(partition.add(graph, run[0], segment(graph, entry, start, end)));
                start = end;
            }
            partition.calls.push(calls);
        }
        for (_, part) in &mut partition.parts {
            part.remove_dead_code();
        }
        partition
    }

    fn add(&mut self, graph: &Graph, label: Label, entry: EntryPoint) -> Call {
        let known = self.parts.iter().position(|(other, _)| *other == label);
        let part = known.unwrap_or(self.parts.len());
        if known.is_none() {
            let empty = Graph {
                states: Vec::new(),
                entry_points: Vec::new(),
                ..graph.clone()
            };
            self.parts.push((label, empty));
        }
        let entry_points = &mut self.parts[part].1.entry_points;
        entry_points.push(entry);
        Call {
            part,
            entry_point: entry_points.len() - 1,
        }
    }
}

fn values_read(nodes: &[Node]) -> BTreeSet<ValueId> {
    nodes.iter().flat_map(Node::operands).collect()
}

/// The nodes from `start` to `end` as an entry point of their own.
fn segment(graph: &Graph, entry: &EntryPoint, start: usize, end: usize) -> EntryPoint {
    let nodes = entry.nodes[start..end].to_vec();
    let read = values_read(&nodes);
    let mut inputs = [&entry.inputs[..], &graph.states].concat();
    inputs.extend(entry.nodes[..start].iter().map(|node| node.result));
    inputs.retain(|value| read.contains(value));

    let mut read_later = values_read(&entry.nodes[end..]);
    read_later.extend(entry.results());
    let mut outputs: Vec<ValueId> = nodes.iter().map(|node| node.result).collect();
    if end == entry.nodes.len() {
        // The last segment also gives the results that no step computes.
        let hoisted = graph.setup.iter().map(|node| node.result);
        let fixed = hoisted.chain(graph.constants.iter().map(|constant| constant.value));
        outputs.extend(fixed);
    }
    outputs.retain(|value| read_later.contains(value));
    EntryPoint {
        inputs,
        nodes,
        outputs,
        updates: Vec::new(),
    }
}

/// The share of each weight of the first entry point. The others follow it, so that a weight is on
/// one device only.
fn assign_shares(graph: &Graph, shares: &[u32]) -> HashMap<WeightId, usize> {
    let nodes = &graph.entry_points[0].nodes;
    let mut bytes_before = Vec::new();
    let mut total = 0.0;
    let mut last_read = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        bytes_before.push(total);
        total += node.weights().map(|w| w.byte_len() as f64).sum::<f64>();
        last_read.extend(node.operands().into_iter().map(|value| (value, index)));
    }
    let elements_crossing = |cut: usize| -> usize {
        let results = nodes[..cut].iter().map(|node| node.result);
        let crossing = results.filter(|value| last_read.get(value).is_some_and(|&at| at >= cut));
        crossing.map(|value| graph.dims(value).count()).sum()
    };
    let node_at = |fraction: f64| bytes_before.partition_point(|&bytes| bytes < total * fraction);

    let mut cuts = Vec::new();
    let sum = |shares: &[u32]| f64::from(shares.iter().sum::<u32>());
    for share in 1..shares.len() {
        let fraction = sum(&shares[..share]) / sum(shares);
        let last = node_at(fraction + CUT_TOLERANCE).min(nodes.len().saturating_sub(1));
        let candidates = node_at(fraction - CUT_TOLERANCE).min(last)..=last;
        cuts.extend(candidates.min_by_key(|&cut| elements_crossing(cut)));
    }
    let mut share_of = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        let share = cuts.iter().filter(|&&cut| cut <= index).count();
        for weight in node.weights() {
            share_of.entry(weight.id()).or_insert(share);
        }
    }
    share_of
}

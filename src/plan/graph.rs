//! A traced network: ops over numbered values. It holds no prompt data, and serves any device.

use std::borrow::Cow;
use std::collections::HashSet;

use super::module::Module;
use super::view::DType;
use crate::error::{Error, Result};
use crate::ops::{Array, Movement, Op};
use crate::weights::Weight;

/// An index into [`Graph::values`].
pub(crate) type ValueId = usize;

/// How a value is stored. Lowering turns this into a dtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Precision {
    /// In the dtype of the executor's GEMMs.
    Compute,
    F32,
}

#[derive(Clone, Debug)]
pub(crate) struct Value {
    pub dims: Vec<usize>,
    pub precision: Precision,
}

#[derive(Clone, Debug)]
pub(crate) enum NodeKind {
    Compute(Box<Op<ValueId>>),
    Movement(Movement<ValueId>),
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub module: Module,
    pub kind: NodeKind,
    pub result: ValueId,
}

impl Node {
    pub fn op(&self) -> Option<&Op<ValueId>> {
        match &self.kind {
            NodeKind::Compute(op) => Some(op),
            NodeKind::Movement(_) => None,
        }
    }

    pub fn operands(&self) -> Vec<ValueId> {
        let operands = match &self.kind {
            NodeKind::Compute(op) => op.operands(),
            NodeKind::Movement(movement) => movement.operands(),
        };
        operands.into_iter().copied().collect()
    }

    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.op().into_iter().flat_map(Op::weights)
    }
}

/// What a request gives a graph, once, before its steps.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Bindings {
    /// In the order in which they were traced.
    pub constants: Vec<Array>,
    /// By [`LoraDelta::adapter`](crate::weights::LoraDelta::adapter).
    pub adapter_strengths: Vec<f32>,
}

#[derive(Clone, Debug)]
pub(crate) enum ConstantSource {
    /// An index into [`Bindings::constants`].
    Request(usize),
    /// One row, which has for each column the strength of this adapter.
    AdapterStrengths(Vec<usize>),
    Filled(f32),
    /// With its LoRAs merged.
    Weight(Weight),
}

/// An input that holds for every step of a request.
#[derive(Clone, Debug)]
pub(crate) struct Constant {
    pub value: ValueId,
    pub source: ConstantSource,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct StateUpdate {
    /// An index into [`Graph::states`].
    pub state: usize,
    pub value: ValueId,
}

/// One way to run a graph. Entry points share its weights, constants and state.
#[derive(Clone, Debug, Default)]
pub(crate) struct EntryPoint {
    pub inputs: Vec<ValueId>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<ValueId>,
    /// These take effect together, and only once the run has succeeded.
    pub updates: Vec<StateUpdate>,
}

impl EntryPoint {
    /// The values that have to outlast its nodes.
    pub fn results(&self) -> impl Iterator<Item = ValueId> {
        let updates = self.updates.iter().map(|update| update.value);
        self.outputs.iter().copied().chain(updates)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Graph {
    /// That of its nodes, but for those of a network that runs within it, such as a ControlNet.
    pub module: Module,
    pub values: Vec<Value>,
    pub constants: Vec<Constant>,
    /// Values that stay on the device from one run to the next. They start as zeros.
    pub states: Vec<ValueId>,
    /// What depends on constants alone, such as a prompt's keys and values. Binding runs it.
    pub setup: Vec<Node>,
    pub entry_points: Vec<EntryPoint>,
    /// The least compute dtype in which it is right on trained weights: bf16 if it overflows f16,
    /// and f32 if it also needs more precision than bf16 has.
    pub min_dtype: DType,
}

impl Graph {
    pub fn new(module: Module) -> Self {
        Self {
            module,
            values: Vec::new(),
            constants: Vec::new(),
            states: Vec::new(),
            setup: Vec::new(),
            entry_points: Vec::new(),
            min_dtype: DType::F16,
        }
    }

    pub fn dims(&self, value: ValueId) -> &[usize] {
        &self.values[value].dims
    }

    pub(super) fn add_value(&mut self, dims: Vec<usize>, precision: Precision) -> ValueId {
        self.values.push(Value { dims, precision });
        self.values.len() - 1
    }

    /// The setup's nodes, and then each entry point's.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        let steps = self.entry_points.iter().flat_map(|entry| &entry.nodes);
        self.setup.iter().chain(steps)
    }

    /// The weights in the order of their use. One that is used twice comes twice.
    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.nodes().flat_map(Node::weights)
    }

    /// Those of one run of each entry point.
    pub fn flops(&self) -> f64 {
        let nodes = self.entry_points.iter().flat_map(|entry| &entry.nodes);
        let flops = |node: &Node| {
            let op = node.op()?.map(|&value| self.dims(value));
            Some(op.flops(self.dims(node.result)))
        };
        nodes.filter_map(flops).sum()
    }

    /// About the FLOP that take as long as one run of an entry point.
    pub fn cost(&self, entry_point: usize) -> f64 {
        /// Writing a value to memory takes as long as so many.
        const FLOPS_PER_VALUE: f64 = 200.0;
        let cost = |node: &Node| {
            let op = node.op()?.map(|&value| self.dims(value));
            let out = self.dims(node.result);
            Some(op.flops(out) + FLOPS_PER_VALUE * out.iter().product::<usize>() as f64)
        };
        let nodes = self.entry_points[entry_point].nodes.iter();
        nodes.filter_map(cost).sum()
    }

    /// The values that come from the host or go to it.
    pub fn host_values(&self) -> Vec<ValueId> {
        let mut values: Vec<_> = self.constants.iter().map(|c| c.value).collect();
        for entry in &self.entry_points {
            values.extend(&entry.inputs);
            values.extend(&entry.outputs);
        }
        values
    }

    /// The data of each of [`Graph::constants`].
    pub fn constant_arrays<'a>(&self, bindings: &'a Bindings) -> Result<Vec<Cow<'a, Array>>> {
        let mut arrays = Vec::new();
        for constant in &self.constants {
            let array = match &constant.source {
                ConstantSource::Request(index) => {
                    let missing = || Error::Shape("a constant was not bound".into());
                    Cow::Borrowed(bindings.constants.get(*index).ok_or_else(missing)?)
                }
                ConstantSource::AdapterStrengths(adapters) => {
                    let row = adapters.iter().map(|&i| bindings.adapter_strengths[i]);
                    Cow::Owned(Array::new(&[1, adapters.len()], row.collect()))
                }
                ConstantSource::Filled(value) => {
                    Cow::Owned(Array::filled(self.dims(constant.value), *value))
                }
                ConstantSource::Weight(weight) => {
                    let values = weight.merged(&bindings.adapter_strengths)?;
                    weight.release();
                    Cow::Owned(Array::new(weight.dims(), values))
                }
            };
            self.check_shapes(&[constant.value], &[&array])?;
            arrays.push(array);
        }
        Ok(arrays)
    }

    /// Fails unless there is one array of the right shape for each value.
    pub fn check_shapes(&self, values: &[ValueId], arrays: &[&Array]) -> Result<()> {
        let expected: Vec<&[usize]> = values.iter().map(|&value| self.dims(value)).collect();
        let found: Vec<&[usize]> = arrays.iter().map(|array| &*array.dims).collect();
        if found == expected {
            return Ok(());
        }
        Err(Error::Shape(format!(
            "the inputs are {found:?}, not {expected:?}"
        )))
    }

    /// Removes the nodes and constants that no result depends on.
    pub(super) fn remove_dead_code(&mut self) {
        fn sweep(nodes: &mut Vec<Node>, live: &mut HashSet<ValueId>) {
            for node in nodes.iter().rev() {
                if live.contains(&node.result) {
                    live.extend(node.operands());
                }
            }
            nodes.retain(|node| live.contains(&node.result));
        }
        let mut live = HashSet::new();
        for entry in &mut self.entry_points {
            live.extend(entry.results());
            sweep(&mut entry.nodes, &mut live);
        }
        sweep(&mut self.setup, &mut live);
        self.constants.retain(|c| live.contains(&c.value));
    }
}

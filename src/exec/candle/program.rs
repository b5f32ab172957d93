//! Running a graph's nodes in order, on candle tensors.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::{Device, Tensor};

use super::sizing::CandleSizing;
use super::weights::{CandleWeight, WeightStore, candle_dtype, upload};
use crate::error::{Error, Result};
use crate::exec::executor::{
    Executor, JobContext, Program, Residency, WeightResidency, usable_dtypes,
};
use crate::exec::tracker::Tracker;
use crate::exec::weight_cache::WeightKey;
use crate::ops::Array;
use crate::ops::reference::{self, Reference};
use crate::plan::{Bindings, DType, Graph, Io, Node, NodeKind, Precision, ValueId};
use crate::progress::lock;
use crate::weights::{Weight, WeightId};

pub(super) struct CandleExecutor {
    pub device: Device,
    pub sizing: CandleSizing,
    pub profiled: bool,
    pub weights: WeightStore,
}

impl Executor for CandleExecutor {
    fn dtypes(&self, graph: &Graph) -> Result<Vec<DType>> {
        Ok(usable_dtypes(self.sizing.dtypes, graph).to_vec())
    }

    fn compile(
        self: Arc<Self>,
        graph: &Arc<Graph>,
        dtype: DType,
        residency: WeightResidency,
        job: &JobContext,
    ) -> Result<Box<dyn Program>> {
        let mut weights = HashMap::new();
        for weight in graph.weights() {
            if residency.device == Residency::Streamed || weights.contains_key(&weight.id()) {
                continue;
            }
            job.monitor.admit(Duration::ZERO)?;
            let on_device = self.weights.get(weight, dtype, residency.device)?;
            // One with a LoRA has to wait for its strength.
            if weight.deltas().is_empty() {
                on_device.tensor(&self.device, &[], residency)?;
            }
            weights.insert(weight.id(), on_device);
        }
        Ok(Box::new(CandleProgram {
            executor: self,
            graph: graph.clone(),
            dtype,
            residency,
            weights,
            adapter_strengths: Vec::new(),
            persistent: Tensors::new(),
            next_state: Tensors::new(),
        }))
    }

    fn tracker(&self) -> &Tracker {
        &self.weights.tracker
    }

    fn evict_weights(&self, wanted: &HashSet<WeightKey>, spare: u64) -> bool {
        self.weights.evict(wanted, spare)
    }
}

type Tensors = HashMap<ValueId, Tensor>;

struct CandleProgram {
    executor: Arc<CandleExecutor>,
    graph: Arc<Graph>,
    dtype: DType,
    residency: WeightResidency,
    /// Empty if they are streamed.
    weights: HashMap<WeightId, Arc<CandleWeight>>,
    adapter_strengths: Vec<f32>,
    /// The state, and what the steps read of the setup.
    persistent: Tensors,
    /// What the last run computed, until it is committed.
    next_state: Tensors,
}

impl CandleProgram {
    fn dtype_of(&self, value: ValueId) -> DType {
        match self.graph.values[value].precision {
            Precision::Compute => self.dtype,
            Precision::F32 => DType::F32,
        }
    }

    fn upload(&self, value: ValueId, array: &Array) -> Result<Tensor> {
        let device = &self.executor.device;
        upload(
            array.data.clone(),
            &array.dims,
            self.dtype_of(value),
            device,
        )
    }

    fn weight(&self, weight: &Weight) -> Result<Tensor> {
        let store = &self.executor.weights;
        let on_device = match self.weights.get(&weight.id()) {
            Some(on_device) => on_device.clone(),
            None => store.get(weight, self.dtype, Residency::Streamed)?,
        };
        let device = &self.executor.device;
        on_device.tensor(device, &self.adapter_strengths, self.residency)
    }

    /// Fails once the job is cancelled, and waits if its frame budget's slice is used up.
    fn pause(&self, job: &JobContext) -> Result<()> {
        if job.monitor.slice().is_some() {
            self.executor.device.synchronize()?;
        }
        job.monitor.admit(Duration::ZERO).map(drop)
    }

    /// Adds each node's result to `tensors`. A tensor is freed after its last use, unless it is one
    /// of `keep`.
    fn execute(
        &self,
        nodes: &[Node],
        tensors: &mut Tensors,
        keep: &HashSet<ValueId>,
        job: &JobContext,
    ) -> Result<()> {
        let mut last_use = HashMap::new();
        for (index, node) in nodes.iter().enumerate() {
            last_use.extend(node.operands().into_iter().map(|value| (value, index)));
        }
        for (index, node) in nodes.iter().enumerate() {
            self.pause(job)?;
            let result = self.execute_node(node, tensors, job)?;
            tensors.insert(node.result, result);
            for value in node.operands() {
                if last_use[&value] == index && !keep.contains(&value) {
                    tensors.remove(&value);
                }
            }
        }
        Ok(())
    }

    fn execute_node(&self, node: &Node, tensors: &Tensors, job: &JobContext) -> Result<Tensor> {
        let dtype = candle_dtype(self.dtype_of(node.result));
        let op = match &node.kind {
            NodeKind::Compute(op) => op.map(|value| &tensors[value]),
            NodeKind::Movement(movement) => {
                return reference::rearrange(movement.map(|value| &tensors[value]), dtype);
            }
        };
        let reference = Reference {
            weight: &|weight| self.weight(weight),
            before_chunk: &|| self.pause(job),
            chunk_elements: self.executor.sizing.chunk_elements,
            compute_dtype: candle_dtype(self.dtype),
        };
        let started = Instant::now();
        let shapes = op.map(|&tensor| tensor.dims());
        let result = reference.compute(op.clone(), dtype)?;
        if self.executor.profiled || self.executor.device.is_cpu() {
            self.executor.device.synchronize()?;
            lock(&job.profile).record_op(&shapes, result.dims(), started.elapsed());
        }
        Ok(result)
    }
}

fn download(tensor: &Tensor) -> Result<Array> {
    let flat = tensor.flatten_all()?.to_dtype(candle_core::DType::F32)?;
    Ok(Array::new(tensor.dims(), flat.to_vec1()?))
}

impl Program for CandleProgram {
    fn bind(&mut self, bindings: &Bindings, job: &JobContext) -> Result<()> {
        self.unbind(false);
        self.adapter_strengths
            .clone_from(&bindings.adapter_strengths);
        let graph = &self.graph;
        let mut tensors = Tensors::new();
        for (constant, array) in graph.constants.iter().zip(graph.constant_arrays(bindings)?) {
            tensors.insert(constant.value, self.upload(constant.value, &array)?);
        }
        for &state in &graph.states {
            let zeros = Array::zeros(graph.dims(state))?;
            tensors.insert(state, self.upload(state, &zeros)?);
        }
        let mut read_by_steps = HashSet::new();
        for entry in &graph.entry_points {
            read_by_steps.extend(entry.nodes.iter().flat_map(Node::operands));
            read_by_steps.extend(entry.results());
        }
        self.execute(&graph.setup, &mut tensors, &read_by_steps, job)?;
        self.persistent = tensors;
        Ok(())
    }

    fn run(&mut self, entry_point: usize, io: Io, job: &JobContext) -> Result<Vec<Array>> {
        if io.source.is_some() || io.target.is_some() {
            return Err(Error::no_surface());
        }
        let entry = &self.graph.entry_points[entry_point];
        let mut tensors = self.persistent.clone();
        for (&value, array) in entry.inputs.iter().zip(io.inputs) {
            tensors.insert(value, self.upload(value, array)?);
        }
        self.execute(&entry.nodes, &mut tensors, &entry.results().collect(), job)?;
        self.next_state.clear();
        for update in &entry.updates {
            let state = self.graph.states[update.state];
            let next = tensors[&update.value].to_dtype(candle_dtype(self.dtype_of(state)))?;
            // A view would keep all of the tensor that it is a view of.
            self.next_state.insert(state, next.force_contiguous()?);
        }
        let outputs = entry.outputs.iter();
        outputs.map(|output| download(&tensors[output])).collect()
    }

    fn commit(&mut self, _: usize, _: &JobContext) -> Result<()> {
        self.persistent.extend(self.next_state.drain());
        Ok(())
    }

    fn read_state(&mut self) -> Result<Vec<Array>> {
        let states = self.graph.states.iter();
        states
            .map(|state| download(&self.persistent[state]))
            .collect()
    }

    fn write_state(&mut self, state: &[Array]) -> Result<()> {
        for (&value, array) in self.graph.states.iter().zip(state) {
            self.persistent.insert(value, self.upload(value, array)?);
        }
        Ok(())
    }

    fn unbind(&mut self, keeps_setup: bool) {
        if !keeps_setup {
            self.persistent.clear();
        }
        self.next_state.clear();
    }
}

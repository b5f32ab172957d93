//! A graph with a request's constants, which can move between placements and keep its state.

use std::collections::HashMap;
use std::sync::Arc;

use super::candidate::{CPU, DeviceIndex};
use super::machine::Machine;
use super::parts::{ExecutableKey, Part, RoutedGraph};
use super::planner::Decision;
use crate::error::{Error, Result};
use crate::exec::{Executable, JobContext};
use crate::ops::Array;
use crate::plan::{Bindings, Call, Graph, Io, ValueId};

/// An error, and the device that gave it.
pub(super) struct DeviceError {
    pub device: DeviceIndex,
    pub error: Error,
}

fn on(device: DeviceIndex) -> impl Fn(Error) -> DeviceError {
    move |error| DeviceError { device, error }
}

/// A part's executable, while it is in use. It then goes back to the part, if it is to be kept.
pub(super) struct Lease {
    part: Arc<Part>,
    key: ExecutableKey,
    is_kept: bool,
    executable: Executable,
}

impl Lease {
    /// Takes the part's idle executable, or compiles one.
    pub fn new(
        machine: &Machine,
        decision: &Decision,
        part: &Arc<Part>,
        key: ExecutableKey,
        job: &JobContext,
    ) -> Result<Self> {
        let device = part.location.device;
        let executable = match part.take_executable(key) {
            Some(idle) => idle,
            None => {
                let executor = machine.executor(device)?;
                Executable::compile(executor, part.graph.clone(), key.residency, job)?
            }
        };
        Ok(Self {
            part: part.clone(),
            key,
            is_kept: decision.usage.devices[device].keeps_executables(),
            executable,
        })
    }

    fn run(
        &mut self,
        entry_point: usize,
        io: Io,
        job: &JobContext,
    ) -> Result<Vec<Array>, DeviceError> {
        let result = self.executable.run(entry_point, io, job);
        self.is_kept &= matches!(result, Ok(_) | Err(Error::Cancelled | Error::Restart));
        result.map_err(on(self.part.location.device))
    }

    pub fn end(self) {
        let keeps_setup = self.is_kept && self.part.keeps_setup(self.key);
        if let Some(executable) = self.executable.unbind(keeps_setup).filter(|_| self.is_kept) {
            self.part.keep_executable(self.key, executable);
        }
    }
}

pub(super) struct BoundGraph {
    pub graph: Arc<Graph>,
    bindings: Arc<Bindings>,
    /// Its state while no one device has it. `None` stands for zeros.
    host_state: Option<Vec<Array>>,
    /// `None` until it is first run, and after it has been suspended.
    routed: Option<Arc<RoutedGraph>>,
    /// One for each part.
    leases: Vec<Lease>,
}

impl BoundGraph {
    pub fn new(graph: Arc<Graph>, bindings: Bindings) -> Self {
        Self {
            graph,
            bindings: Arc::new(bindings),
            host_state: None,
            routed: None,
            leases: Vec::new(),
        }
    }

    pub fn run(
        &mut self,
        machine: &Machine,
        decision: &Decision,
        entry_point: usize,
        io: Io,
        job: &JobContext,
    ) -> Result<Vec<Array>, DeviceError> {
        let surface_tile = io.source.or(io.target);
        let routed = match self.routed.clone() {
            Some(routed) => routed,
            // The earlier tiles are in the memory of an executable that has been given up.
            None if surface_tile.is_some_and(|tile| !tile.is_first) => {
                return Err(on(CPU)(Error::Restart));
            }
            None => self.resume(machine, decision, job)?,
        };
        match &routed.calls {
            None => self.leases[0].run(entry_point, io, job),
            Some(_) if surface_tile.is_some() => Err(on(CPU)(Error::no_surface())),
            Some(calls) => self.run_parts(entry_point, &calls[entry_point], io.inputs, job),
        }
    }

    fn resume(
        &mut self,
        machine: &Machine,
        decision: &Decision,
        job: &JobContext,
    ) -> Result<Arc<RoutedGraph>, DeviceError> {
        let placement = &decision.placement;
        let Some(routed) = machine.routed(&self.graph, placement) else {
            return Err(on(CPU)(Error::Device(
                "a network is past its device's limits".into(),
            )));
        };
        let state = self
            .host_state
            .as_deref()
            .filter(|_| routed.calls.is_none());
        let mut leases = Vec::new();
        for part in &routed.parts {
            let key = ExecutableKey {
                residency: placement.residency(part.location),
                surface_bytes: decision.workload.surface_bytes(&self.graph),
            };
            let blame = on(part.location.device);
            let mut lease = Lease::new(machine, decision, part, key, job).map_err(&blame)?;
            lease
                .executable
                .bind(self.bindings.clone(), state, job)
                .map_err(blame)?;
            leases.push(lease);
        }
        if routed.calls.is_none() {
            self.host_state = None;
        }
        self.leases = leases;
        self.routed = Some(routed.clone());
        Ok(routed)
    }

    /// Values pass from one part to the next through the host, which also keeps the state.
    fn run_parts(
        &mut self,
        entry_point: usize,
        calls: &[Call],
        inputs: &[&Array],
        job: &JobContext,
    ) -> Result<Vec<Array>, DeviceError> {
        let graph = &self.graph;
        let entry = &graph.entry_points[entry_point];
        graph.check_shapes(&entry.inputs, inputs).map_err(on(CPU))?;
        let zeros = |&state: &ValueId| Array::filled(graph.dims(state), 0.0);
        let state = self
            .host_state
            .get_or_insert_with(|| graph.states.iter().map(zeros).collect());

        let mut values: HashMap<ValueId, Array> = HashMap::new();
        values.extend(
            entry
                .inputs
                .iter()
                .copied()
                .zip(inputs.iter().copied().cloned()),
        );
        values.extend(graph.states.iter().copied().zip(state.iter().cloned()));
        for call in calls {
            let lease = &mut self.leases[call.part];
            let part = lease.part.graph.clone();
            let segment = &part.entry_points[call.entry_point];
            let inputs: Vec<&Array> = segment.inputs.iter().map(|input| &values[input]).collect();
            let io = Io {
                inputs: &inputs,
                ..Io::default()
            };
            let outputs = lease.run(call.entry_point, io, job)?;
            values.extend(segment.outputs.iter().copied().zip(outputs));
        }
        for update in &entry.updates {
            state[update.state] = values[&update.value].clone();
        }
        Ok(entry
            .outputs
            .iter()
            .map(|output| values[output].clone())
            .collect())
    }

    /// Moves its state to the host, and gives up its executables.
    pub fn suspend(&mut self) -> Result<()> {
        let is_whole = self
            .routed
            .as_ref()
            .is_some_and(|routed| routed.calls.is_none());
        if is_whole && !self.graph.states.is_empty() {
            self.host_state = Some(self.leases[0].executable.read_state()?);
        }
        self.release();
        Ok(())
    }

    fn release(&mut self) {
        self.routed = None;
        for lease in self.leases.drain(..) {
            lease.end();
        }
    }
}

impl Drop for BoundGraph {
    fn drop(&mut self) {
        self.release();
    }
}

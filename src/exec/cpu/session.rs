//! Running a plan's nodes in order, on one arena.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use super::memory::{Buffer, View};
use super::workers::Workers;
use super::{Cpu, winograd};
use crate::error::{Error, Result};
use crate::exec::{Executor, Needs, Sizing, Stay, Storage, Watch};
use crate::ops::{Array, Op};
use crate::plan::{Io, Layout, Node, Plan, Session};
use crate::progress::{Monitor, lock};
use crate::weights::Weight;

/// The most scratch that a kernel takes on each thread.
const SCRATCH: usize = 4 << 20;

/// Bytes of RAM that this process can still have, within its container's limit if there is one, and the bytes in all.
pub(crate) fn memory() -> [u64; 2] {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    let machine = Some(system.available_memory()).filter(|&bytes| bytes > 0);
    let container = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    [machine.into_iter().chain(container).min().unwrap_or(u64::MAX), system.total_memory()]
}

impl Sizing for Cpu {
    /// Weights are read where they lie.
    fn needs(&self, plan: &Plan) -> Option<Needs> {
        let threads = self.pool.current_num_threads();
        let shared = |node: &Node| match node.op {
            Op::Conv { x, .. } => winograd::shared_len(&plan.shapes[x], &plan.shapes[node.result], threads),
            _ => 0,
        };
        let len = Layout::of(plan).len + plan.setup.iter().chain(&plan.step).map(shared).max().unwrap_or(0);
        Some(Needs { work: (4 * len + threads * SCRATCH) as u64, ..Needs::default() })
    }

    fn host_bytes(&self) -> u64 {
        0
    }
}

impl Executor for Cpu {
    fn start<'a>(&'a self, plan: Arc<Plan>, storage: Storage, watch: &'a Watch) -> Result<Box<dyn Session + 'a>> {
        let workers = Workers::new(self.pool.current_num_threads(), watch.monitor);
        let (layout, arena, shared) = (Layout::of(&plan), Buffer::default(), Buffer::default());
        let memory = Memory { cpu: self, watch, pages: storage.pages, layout, arena, shared, workers };
        let mut session = Box::new(CpuSession { plan: plan.clone(), memory });
        for (value, array) in &plan.constants {
            session.memory.value(*value)?.copy_from_slice(&array.data);
        }
        self.install(|| session.memory.execute(&plan, &plan.setup))?;
        Ok(session)
    }

    fn preload(&self, plan: &Plan, _: Storage, monitor: &Monitor) -> Result<()> {
        plan.weights().try_for_each(|weight| monitor.check().map(|()| weight.fetch(true)))
    }
}

struct CpuSession<'a> {
    plan: Arc<Plan>,
    memory: Memory<'a>,
}

impl Drop for CpuSession<'_> {
    fn drop(&mut self) {
        if self.memory.pages == Stay::Phase {
            self.plan.weights().for_each(Weight::release);
        }
    }
}

impl Session for CpuSession<'_> {
    fn step(&mut self, Io { inputs, from, to }: Io) -> Result<Vec<Array>> {
        if from.or(to).is_some() {
            return Err(Error::no_surface());
        }
        let Self { plan, memory } = self;
        for (&value, array) in plan.inputs.iter().zip(inputs) {
            plan.check_input(value, array)?;
            memory.value(value)?.copy_from_slice(&array.data);
        }
        memory.cpu.install(|| memory.execute(plan, &plan.step))?;
        let read = |&value: &usize| {
            let mut array = Array::zeros(&plan.shapes[value])?;
            array.data.copy_from_slice(memory.value(value)?);
            Ok(array)
        };
        plan.outputs.iter().map(read).collect()
    }
}

/// Everything that a session's kernels write to.
struct Memory<'a> {
    cpu: &'a Cpu,
    watch: &'a Watch<'a>,
    pages: Stay,
    layout: Layout,
    arena: Buffer,
    /// Scratch that the threads fill together.
    shared: Buffer,
    workers: Workers<'a>,
}

impl Memory<'_> {
    fn value(&mut self, value: usize) -> Result<&mut [f32]> {
        Ok(&mut self.arena.get(self.layout.len)?[self.layout.places[value].clone()])
    }

    fn execute(&mut self, plan: &Plan, nodes: &[Node]) -> Result<()> {
        for (index, node) in nodes.iter().enumerate() {
            if self.pages == Stay::Streamed && node.op.matrix().is_some() {
                nodes[index + 1..]
                    .iter()
                    .filter_map(|later| later.op.matrix())
                    .take(2)
                    .for_each(|weight| weight.fetch(false));
            }
            let started = Instant::now();
            let Range { start, end } = self.layout.places[node.result];
            let (below, rest) = self.arena.get(self.layout.len)?.split_at_mut(start);
            let (out, above) = rest.split_at_mut(end - start);
            let op = node.op.map(|&value| {
                let place = self.layout.places[value].clone();
                let data = if place.end <= start { &below[place] } else { &above[place.start - end..place.end - end] };
                View { data, dims: &plan.shapes[value] }
            });
            let dims = &plan.shapes[node.result];
            self.cpu.kernels.run(&mut self.workers, &mut self.shared, op, (out, dims[dims.len() - 1]))?;
            if self.pages == Stay::Streamed {
                node.op.weights().into_iter().for_each(Weight::release);
            }
            lock(&self.watch.profile).record(plan, node, started.elapsed());
        }
        Ok(())
    }
}

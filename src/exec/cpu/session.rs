//! Running a plan's nodes in order, on one arena.

use std::ops::Range;
use std::sync::Mutex;
use std::time::Instant;

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use super::Cpu;
use super::memory::{Buffer, View};
use super::workers::Workers;
use crate::error::{Error, Result};
use crate::exec::{OpTime, Profile, Run};
use crate::ops::Array;
use crate::plan::{Device, Layout, Node, Plan, Session};
use crate::progress::{Monitor, lock};

/// Bytes of RAM that this process can still have, within its container's limit if there is one.
pub(crate) fn free_memory() -> u64 {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    let machine = Some(system.available_memory()).filter(|&bytes| bytes > 0);
    let container = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    machine.into_iter().chain(container).min().unwrap_or(u64::MAX)
}

/// The CPU at work for one job.
pub(crate) struct CpuRun<'a> {
    cpu: &'a Cpu,
    monitor: &'a Monitor,
    profile: Mutex<Profile>,
    /// Bytes that were free when the job began. Systems that overcommit grant more, and then kill the process.
    free_memory: u64,
}

impl<'a> CpuRun<'a> {
    pub fn new(cpu: &'a Cpu, monitor: &'a Monitor) -> Self {
        Self { cpu, monitor, profile: Mutex::default(), free_memory: free_memory() }
    }

    fn layout(&self, plan: &Plan) -> Result<Layout> {
        let layout = Layout::of(plan);
        let bytes = layout.len as u64 * 4;
        if bytes <= self.free_memory { Ok(layout) } else { Err(Error::OutOfMemory { bytes }) }
    }
}

impl Run for CpuRun<'_> {
    fn take_profile(&self) -> Vec<OpTime> {
        std::mem::take(&mut *lock(&self.profile)).sorted()
    }
}

impl Device for CpuRun<'_> {
    fn fits(&self, plan: &Plan) -> bool {
        self.layout(plan).is_ok()
    }

    fn start(&self, plan: Plan) -> Result<Box<dyn Session + '_>> {
        let workers = Workers::new(self.cpu.pool.current_num_threads(), self.monitor);
        let (layout, arena, shared) = (self.layout(&plan)?, Buffer::default(), Buffer::default());
        let mut memory = Memory { run: self, layout, arena, shared, workers };
        for (value, array) in &plan.constants {
            memory.value(*value)?.copy_from_slice(&array.data);
        }
        self.cpu.install(|| memory.execute(&plan, &plan.setup))?;
        Ok(Box::new(CpuSession { plan, memory }))
    }
}

struct CpuSession<'a> {
    plan: Plan,
    memory: Memory<'a>,
}

impl Session for CpuSession<'_> {
    fn run(&mut self, inputs: &[&Array]) -> Result<Vec<Array>> {
        let Self { plan, memory } = self;
        for (&value, array) in plan.inputs.iter().zip(inputs) {
            plan.check_input(value, array)?;
            memory.value(value)?.copy_from_slice(&array.data);
        }
        memory.run.cpu.install(|| memory.execute(plan, &plan.step))?;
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
    run: &'a CpuRun<'a>,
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
        for node in nodes {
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
            self.run.cpu.kernels.run(&mut self.workers, &mut self.shared, op, (out, dims[dims.len() - 1]))?;
            lock(&self.run.profile).record(plan, node, started.elapsed());
        }
        Ok(())
    }
}

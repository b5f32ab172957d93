//! A graph that is compiled for a GPU. Within a step nothing is allocated, and no tensor returns to
//! the host.

use std::sync::Arc;
use std::time::Duration;

use super::compiler::{Batch, Compiler, ProgramWeights};
use super::context::GpuContext;
use super::device::Gpu;
use super::memory::Memory;
use super::runner::Runner;
use super::sizing::Lowered;
use super::target::Target;
use super::weights::LoraMerge;
use crate::error::{Error, Result};
use crate::exec::executor::{JobContext, Program, Residency, WeightResidency};
use crate::ops::Array;
use crate::plan::{Bindings, DType, Graph, Io, Plan};
use crate::progress::lock;

struct CompiledEntry<G: Gpu> {
    /// All of `step`, if its weights stay put.
    captured: Option<G::Graph>,
    step: Vec<Batch<G>>,
    commit: Vec<Batch<G>>,
    canvas: G::Canvas,
}

/// Fields drop in order, so launches go before what they point into.
pub(super) struct GpuProgram<G: Gpu> {
    entry_points: Vec<CompiledEntry<G>>,
    setup: Vec<Batch<G>>,
    merges: Vec<LoraMerge<G>>,
    weights: ProgramWeights<G::Buffer>,
    memory: Memory<G::Buffer>,
    graph: Arc<Graph>,
    plan: Plan,
    /// Whether the request's setup has flagged an overflow.
    setup_overflowed: bool,
    runner: Runner<G>,
}

impl<G: Gpu> GpuProgram<G> {
    /// `target` is the GPU's own, or for a self-check has fewer variants.
    pub fn compile(
        context: &Arc<GpuContext<G>>,
        target: &Target,
        graph: &Arc<Graph>,
        dtype: DType,
        residency: WeightResidency,
        job: &JobContext,
    ) -> Result<Self> {
        let lowered = Lowered::new(target, graph, dtype)?;
        let memory = Memory {
            dtype,
            arena: context.arena(&lowered.arena, residency.device)?,
            persistent: context.allocate_all(&lowered.layout.persistent)?,
            layout: lowered.layout.clone(),
        };
        let mut compiler = Compiler::new(context, target, &memory, &lowered, residency, job)?;
        let setup = compiler.compile(&lowered.plan.setup)?;
        let mut entry_points = Vec::new();
        for entry in &lowered.plan.entry_points {
            let step = compiler.compile(&entry.instructions)?;
            let mut captured = None;
            if residency.device != Residency::Streamed && !context.profiled {
                captured = context.gpu.capture(&step[0].launches.launches)?;
            }
            entry_points.push(CompiledEntry {
                captured,
                step,
                commit: compiler.compile(&entry.commit)?,
                canvas: G::Canvas::default(),
            });
        }
        let Compiler {
            merges, weights, ..
        } = compiler;
        Ok(Self {
            entry_points,
            setup,
            merges,
            weights,
            memory,
            graph: graph.clone(),
            plan: lowered.plan,
            setup_overflowed: false,
            runner: Runner {
                context: context.clone(),
                residency,
            },
        })
    }

    /// The time of the first entry point's launches, on whatever its buffers hold.
    pub fn time_step(&mut self, job: &JobContext) -> Result<Duration> {
        let launches = &mut self.entry_points[0].step[0].launches;
        self.runner.context.time_list(launches, job)
    }
}

impl<G: Gpu> Program for GpuProgram<G> {
    /// Other programs share its weights, and may have merged LoRAs into them at other strengths.
    fn rebind(&mut self, bindings: &Bindings, job: &JobContext) -> Result<()> {
        let context = &self.runner.context;
        let uploader = context.uploader(job.monitor, self.runner.residency);
        for merge in &mut self.merges {
            uploader.merge_loras(merge, &bindings.adapter_strengths)?;
        }
        for (repack, weight) in &self.weights.repacks {
            uploader.write_lora_up(repack, weight, &bindings.adapter_strengths)?;
        }
        Ok(())
    }

    fn bind(&mut self, bindings: &Bindings, job: &JobContext) -> Result<()> {
        self.rebind(bindings, job)?;
        let context = &self.runner.context;
        let arrays = self.graph.constant_arrays(bindings)?;
        for (view, array) in self.plan.constants.iter().zip(arrays) {
            context.write(&self.memory, view, &array)?;
        }
        context.clear_overflow_flag(&self.memory)?;
        self.runner.run(&mut self.setup, &self.plan.setup, job)?;
        self.setup_overflowed = context.read_overflow_flag(&self.memory)?;
        Ok(())
    }

    fn run(&mut self, entry_point: usize, io: Io, job: &JobContext) -> Result<Vec<Array>> {
        let context = &self.runner.context;
        let gpu = &context.gpu;
        let memory = &self.memory;
        let entry = &self.plan.entry_points[entry_point];
        let compiled = &mut self.entry_points[entry_point];

        let is_paced = job.monitor.admit(Duration::ZERO)?.is_some();
        for (view, array) in entry.inputs.iter().zip(io.inputs) {
            context.write(memory, view, array)?;
        }
        context.clear_overflow_flag(memory)?;
        if let Some(tile) = io.source {
            gpu.read_surface(&mut compiled.canvas, memory, &entry.inputs[0], tile)?;
        }
        let is_sliced = is_paced || lock(&context.slicer.max_submission).is_some();
        match &compiled.captured {
            Some(captured) if !is_sliced => gpu.replay(captured)?,
            _ => self
                .runner
                .run(&mut compiled.step, &entry.instructions, job)?,
        }
        if self.setup_overflowed || context.read_overflow_flag(memory)? {
            return Err(Error::NotFinite { stage: "network" });
        }
        if let Some(tile) = io.target {
            gpu.write_surface(&mut compiled.canvas, memory, &entry.outputs[0], tile)?;
            return Ok(Vec::new());
        }
        let outputs = entry.outputs.iter();
        outputs.map(|view| context.read(memory, view)).collect()
    }

    fn commit(&mut self, entry_point: usize, job: &JobContext) -> Result<()> {
        let instructions = &self.plan.entry_points[entry_point].commit;
        if instructions.is_empty() {
            return Ok(());
        }
        let batches = &mut self.entry_points[entry_point].commit;
        self.runner.run(batches, instructions, job)
    }

    fn read_state(&mut self) -> Result<Vec<Array>> {
        let states = self.plan.states.iter();
        let context = &self.runner.context;
        states
            .map(|view| context.read(&self.memory, view))
            .collect()
    }

    fn write_state(&mut self, state: &[Array]) -> Result<()> {
        for (view, array) in self.plan.states.iter().zip(state) {
            self.runner.context.write(&self.memory, view, array)?;
        }
        Ok(())
    }

    /// It keeps its memory, which the fit planner counts for as long as it is cached.
    fn unbind(&mut self, _: bool) {}
}

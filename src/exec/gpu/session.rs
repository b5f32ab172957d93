//! Running a plan on a card. Nothing is allocated, and no value returns to the host, within a step.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::sizes::{Piece, slot_bytes};
use super::slices::{Batch, Meanwhile};
use super::weights::Loader;
use super::{Gpu, Matrix, Precision, Preparation, Runner, Span, Weights};
use crate::error::{Error, Result};
use crate::exec::{Stay, Storage, Watch};
use crate::ops::Array;
use crate::plan::{Io, Node, Plan, Session};
use crate::progress::lock;
use crate::weights::Weight;

pub(super) fn start<'a, G: Gpu>(
    runner: &'a Runner<G>,
    plan: Arc<Plan>,
    storage: Storage,
    watch: &'a Watch,
) -> Result<Box<dyn Session + 'a>> {
    let mut session = GpuSession { runner, plan, storage, watch, attempt: 0, program: None };
    session.program()?;
    Ok(Box::new(session))
}

/// Launches whose streamed weights fill one slot. Weights that stay need only one bank.
struct Bank<G: Gpu> {
    fills: Vec<(Span<G::Buffer>, Weight)>,
    batch: Batch<G>,
}

impl<G: Gpu> Default for Bank<G> {
    fn default() -> Self {
        Self { fills: Vec::new(), batch: Batch::default() }
    }
}

/// A plan made ready at one precision. Fields drop in order, so launches go before what they point into.
struct Program<'a, G: Gpu> {
    graph: Option<G::Graph>,
    step: Vec<Bank<G>>,
    arena: G::Arena,
    /// Two that banks take in turn, and one for a prepared weight. Empty unless the weights are streamed.
    slots: Vec<Span<G::Buffer>>,
    /// The scales and LoRAs of streamed weights.
    matrices: Vec<Matrix<G::Buffer>>,
    preparations: Vec<Preparation<G::Buffer>>,
    loader: Loader<'a, G>,
}

impl<'a, G: Gpu> Program<'a, G> {
    fn new(loader: Loader<'a, G>, plan: &Plan, watch: &Watch) -> Result<Self> {
        let (gpu, mut slots) = (&loader.runner.gpu, Vec::new());
        if loader.storage.card == Stay::Streamed {
            let [stored, prepared] = slot_bytes(gpu.sizes(), plan, loader.precision)?;
            slots = [stored, stored, prepared]
                .into_iter()
                .filter(|&bytes| bytes > 0)
                .map(|bytes| loader.allocate(bytes))
                .collect::<Result<_>>()?;
        }
        let arena = gpu.arena(plan, loader.precision)?;
        let mut program = Self {
            graph: None,
            step: Vec::new(),
            arena,
            slots,
            matrices: Vec::new(),
            preparations: Vec::new(),
            loader,
        };
        let mut setup = program.compile(plan, &plan.setup)?;
        program.step = program.compile(plan, &plan.step)?;
        plan.constants.iter().try_for_each(|(value, array)| gpu.write(&program.arena, plan, *value, array))?;
        run_banks(&mut setup, &program.loader, (plan, &plan.setup), watch)?;
        if program.slots.is_empty() && !program.loader.runner.profiles {
            program.graph = gpu.record(&program.step[0].batch.launches)?;
        }
        Ok(program)
    }

    fn compile(&mut self, plan: &Plan, nodes: &[Node]) -> Result<Vec<Bank<G>>> {
        let (gpu, mut banks, mut bank) = (&self.loader.runner.gpu, Vec::new(), Bank::<G>::default());
        for (index, node) in nodes.iter().enumerate() {
            self.loader.monitor.check()?;
            let [first, second] =
                node.op.vectors().map(|vector| vector.map(|vector| self.loader.load(vector)).transpose());
            let vectors = [first?, second?].map(|vector| Some(vector?.pieces.first()?.data.clone()));
            let launches = |matrix: Option<&Matrix<_>>| {
                gpu.compile(&self.arena, plan, node, &Weights { matrix, vectors: vectors.clone() })
            };
            match node.op.matrix() {
                None => bank.batch.extend(index, launches(None)?),
                Some(weight) if self.slots.is_empty() => {
                    for piece in &self.loader.load(weight)?.pieces {
                        bank.batch.extend(index, launches(Some(piece))?);
                    }
                }
                Some(weight) => {
                    for piece in Piece::cut(gpu.sizes(), weight, self.loader.precision)? {
                        let mut start = bank.fills.last().map_or(0, |fill| fill.0.bytes.end);
                        if start + piece.stored_bytes() > self.slots[0].bytes.end {
                            banks.push(std::mem::take(&mut bank));
                            start = 0;
                        }
                        let within = |slot: &Span<_>, bytes: Range<usize>| Span { bytes, ..slot.clone() };
                        let stored = self.loader.stored(
                            &piece,
                            within(&self.slots[banks.len() % 2], start..start + piece.stored_bytes()),
                        )?;
                        bank.fills.push((stored.data.clone(), piece.weight.clone()));
                        if let Some(encoding) = piece.prepared {
                            let job = self.loader.preparation(
                                &piece,
                                stored,
                                within(&self.slots[2], 0..piece.prepared_bytes()),
                                encoding,
                            )?;
                            bank.batch.extend(index, gpu.prepare(&job, self.loader.precision)?);
                            bank.batch.extend(index, launches(Some(&job.to))?);
                            self.preparations.push(job);
                        } else {
                            bank.batch.extend(index, launches(Some(&stored))?);
                            self.matrices.push(stored);
                        }
                    }
                }
            }
        }
        banks.push(bank);
        Ok(banks)
    }

    /// The outputs, and whether they are finite.
    fn run(&mut self, plan: &Plan, io: Io, watch: &Watch) -> Result<(Vec<Array>, bool)> {
        let (runner, gpu) = (self.loader.runner, &self.loader.runner.gpu);
        let paced = watch.monitor.admit(Duration::ZERO)?.is_some();
        for (&value, array) in plan.inputs.iter().zip(io.inputs) {
            plan.check_input(value, array)?;
            gpu.write(&self.arena, plan, value, array)?;
        }
        io.from.map(|patch| gpu.fetch_patch(&mut self.arena, plan, patch)).transpose()?;
        match self.graph.as_ref().filter(|_| !paced && lock(&runner.longest).is_none()) {
            Some(graph) => gpu.replay(graph)?,
            None => run_banks(&mut self.step, &self.loader, (plan, &plan.step), watch)?,
        }
        if let Some(patch) = io.to {
            return Ok((Vec::new(), gpu.draw_patch(&mut self.arena, plan, patch)?));
        }
        let outputs =
            plan.outputs.iter().map(|&value| gpu.read(&self.arena, plan, value)).collect::<Result<Vec<_>>>()?;
        let finite = outputs.iter().all(Array::is_finite);
        Ok((outputs, finite))
    }
}

/// Each bank's weights are fetched while the bank before it computes.
fn run_banks<G: Gpu>(
    banks: &mut [Bank<G>],
    loader: &Loader<G>,
    (plan, nodes): (&Plan, &[Node]),
    watch: &Watch,
) -> Result<()> {
    let (runner, monitor) = (loader.runner, loader.monitor);
    let fill = |bank: &Bank<G>| bank.fills.iter().try_for_each(|(span, weight)| loader.fill(span, weight, true));
    fill(&banks[0])?;
    runner.gpu.wait()?;
    for index in 0..banks.len() {
        let (done, later) = banks.split_at_mut(index + 1);
        let (batch, fetch) = (&mut done[index].batch, || fill(&later[0]));
        let mut meanwhile: Meanwhile = (!later.is_empty()).then_some(&fetch);
        let mut start = 0;
        while start < batch.launches.len() {
            let (node, started) = (batch.nodes[start], Instant::now());
            let end = batch.nodes.partition_point(|&other| other <= node || !runner.profiles);
            batch.run(runner, monitor, start..end, &mut meanwhile)?;
            if runner.profiles {
                lock(&watch.profile).record(plan, &nodes[node], started.elapsed());
            }
            start = end;
        }
        meanwhile.map(|fetch| fetch().and_then(|()| runner.gpu.wait())).transpose()?;
    }
    Ok(())
}

struct GpuSession<'a, G: Gpu> {
    runner: &'a Runner<G>,
    plan: Arc<Plan>,
    storage: Storage,
    watch: &'a Watch<'a>,
    /// Which of the plan's precisions is in use.
    attempt: usize,
    program: Option<Program<'a, G>>,
}

impl<'a, G: Gpu> GpuSession<'a, G> {
    fn precision(&self, attempt: usize) -> Option<Precision> {
        self.runner.gpu.sizes().precisions(&self.plan).get(attempt).copied()
    }

    fn program(&mut self) -> Result<&mut Program<'a, G>> {
        let precision = self.precision(self.attempt).unwrap_or(Precision::F32);
        let new = || {
            Program::new(Loader::new(self.runner, self.storage, precision, self.watch.monitor), &self.plan, self.watch)
        };
        let program = self.program.take().map_or_else(new, Ok)?;
        Ok(self.program.insert(program))
    }
}

impl<G: Gpu> Session for GpuSession<'_, G> {
    /// A step that gives values that are not finite is run again in a wider type, which then stays.
    fn step(&mut self, io: Io) -> Result<Vec<Array>> {
        loop {
            let (plan, watch) = (self.plan.clone(), self.watch);
            match (self.program()?.run(&plan, io, watch)?, self.precision(self.attempt + 1)) {
                ((_, false), Some(wider)) => tracing::warn!("a network overflowed, and is run again in {wider}"),
                ((_, false), None) if io.to.is_some() => return Err(Error::NotFinite { stage: "VAE decoder" }),
                ((outputs, _), _) => return Ok(outputs),
            }
            (self.program, self.attempt) = (None, self.attempt + 1);
        }
    }
}

impl<G: Gpu> Drop for GpuSession<'_, G> {
    /// wgpu gives memory back only when it is next waited for.
    fn drop(&mut self) {
        self.program = None;
        let _ = self.runner.gpu.wait();
    }
}

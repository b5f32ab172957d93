//! Running a plan's instructions in order.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::arithmetic::{Arithmetic, Coarsest};
use super::copy;
use super::gemm::Gemm;
use super::kernels::{InstructionSet, KernelContext, workspace_len};
use super::matrix::MatrixMut;
use super::memory::{Buffer, Matrix};
use super::threads::ThreadPool;
use super::workers::Workers;
use crate::error::{Error, Result};
use crate::exec::executor::{Executor, JobContext, Program, Residency, WeightResidency};
use crate::exec::footprint::{ArenaSize, Footprint, Sizing};
use crate::exec::tracker::Tracker;
use crate::ops::{Array, Op};
use crate::plan::{
    Bindings, DType, Graph, Instruction, Io, LowerOptions, MemoryLayout, Packing, Plan, Region,
    View, lower,
};
use crate::progress::lock;

/// The most scratch memory that a kernel takes on each thread.
const SCRATCH_BYTES: usize = 4 << 20;
/// How many GEMMs ahead a streamed weight's pages are asked for.
const PREFETCH_DISTANCE: usize = 2;

const LOWER_OPTIONS: LowerOptions = LowerOptions {
    compute_dtype: DType::F32,
    max_strided_bytes: usize::MAX,
};

/// A thread pool, and the best kernels for its CPU.
pub(crate) struct Cpu {
    set: InstructionSet,
    coarsest: Coarsest,
    pool: ThreadPool,
    tracker: Tracker,
}

impl Cpu {
    /// With `is_exact`, all its arithmetic is f32.
    pub fn new(threads: usize, is_exact: bool) -> Result<Self> {
        Self::with_set(threads, InstructionSet::chosen()?, is_exact)
    }

    /// One for each instruction set of this CPU, and for those that any CPU can emulate. In f32
    /// only the widths of their vectors differ.
    #[cfg(test)]
    pub fn of_every_kind(threads: usize, is_exact: bool) -> Result<Vec<(&'static str, Self)>> {
        let start = |set: InstructionSet| Ok((set.name, Self::with_set(threads, set, is_exact)?));
        let has_own_f32 = |name| ["avx512", "avx2", "neon", "portable"].contains(&name);
        let sets = InstructionSet::available().into_iter();
        let differs = |set: &InstructionSet| {
            if is_exact {
                has_own_f32(set.name)
            } else {
                set.gemms.all().count() > 1
            }
        };
        sets.filter(differs).map(start).collect()
    }

    /// The relative error of one value in its coarsest arithmetic.
    #[cfg(test)]
    pub fn rounding(&self) -> f32 {
        let gemms = &self.set.gemms;
        match self.coarsest {
            Coarsest::F32 => 0.0,
            // Half a step of the block's largest value, which is twice a typical one.
            _ if gemms.int8.is_some() => 1.0 / 127.0,
            _ if gemms.bf16.is_some() => DType::Bf16.rounding(),
            // A transformed weight has about 12 bits, since its scale bounds all nine taps. By the
            // norms of their rows, the transforms multiply its error by 31 in a tile's last pixel.
            _ => 31.0 * 0.5f32.powi(12),
        }
    }

    fn with_set(threads: usize, set: InstructionSet, is_exact: bool) -> Result<Self> {
        Ok(Self {
            set,
            coarsest: if is_exact {
                Coarsest::F32
            } else {
                Coarsest::Int8
            },
            pool: ThreadPool::new(threads)?,
            tracker: Tracker::default(),
        })
    }

    fn arithmetic(&self, coarsest: Coarsest) -> Arithmetic<'_> {
        Arithmetic {
            gemms: &self.set.gemms,
            coarsest: coarsest.min(self.coarsest),
        }
    }

    /// Runs `work` with this pool as rayon's current one.
    pub fn install<R: Send>(&self, work: impl FnOnce() -> R + Send) -> R {
        self.pool.rayon.install(work)
    }

    /// For work of a job's that is not a graph's.
    pub fn thread_pool(&self) -> &rayon::ThreadPool {
        &self.pool.rayon
    }

    /// The FLOP/s of each arithmetic's instructions on all threads, at the best of a few tries.
    pub fn gemm_peaks(&self) -> Vec<(&'static str, f64)> {
        let peak = |gemm: &dyn Gemm| {
            let format = gemm.layout().format;
            let rate = |_| {
                let started = Instant::now();
                let products = self.pool.rayon.broadcast(|_| gemm.run_at_peak(1 << 22));
                let flops = 2 * format.values_per_word() * products.iter().sum::<usize>();
                flops as f64 / started.elapsed().as_secs_f64()
            };
            (format.name(), (0..8).map(rate).fold(0.0, f64::max))
        };
        self.set.gemms.all().map(peak).collect()
    }

    fn threads(&self) -> usize {
        self.pool.rayon.current_num_threads()
    }
}

impl Sizing for Cpu {
    fn footprint(&self, graph: &Graph) -> Result<Footprint> {
        let plan = lower(graph, LOWER_OPTIONS);
        let layout = MemoryLayout::new(&plan, Packing::Offsets);
        let arithmetic = self.arithmetic(Coarsest::for_graph(graph));
        let mut workspace = 0;
        for instruction in plan.instructions() {
            if let Instruction::Compute { op, out } = instruction {
                workspace = workspace.max(workspace_len(arithmetic, op, out, self.threads()));
            }
        }
        let activations = layout.arena.iter().sum();
        let scratch = self.threads() * SCRATCH_BYTES;
        Ok(Footprint {
            arena: ArenaSize(vec![activations, 4 * workspace, scratch]),
            persistent_bytes: layout.persistent.iter().sum::<usize>() as u64,
            ..Footprint::default()
        })
    }
}

impl Executor for Cpu {
    fn dtypes(&self, _: &Graph) -> Result<Vec<DType>> {
        Ok(vec![DType::F32])
    }

    fn compile(
        self: Arc<Self>,
        graph: &Arc<Graph>,
        _: DType,
        residency: WeightResidency,
        _: &JobContext,
    ) -> Result<Box<dyn Program>> {
        let plan = lower(graph, LOWER_OPTIONS);
        let memory = Memory {
            layout: MemoryLayout::new(&plan, Packing::Offsets),
            arena: Buffer::new(&self.tracker),
            persistent: Buffer::new(&self.tracker),
        };
        let interpreter = Interpreter {
            memory,
            workspace: Buffer::new(&self.tracker),
            scratch: Vec::from_iter((0..self.threads()).map(|_| Buffer::new(&self.tracker))),
            coarsest: Coarsest::for_graph(graph),
            adapter_strengths: Vec::new(),
            pages: residency.host,
            cpu: self,
        };
        Ok(Box::new(CpuProgram {
            graph: graph.clone(),
            plan,
            interpreter,
        }))
    }

    fn tracker(&self) -> &Tracker {
        &self.tracker
    }
}

struct CpuProgram {
    graph: Arc<Graph>,
    plan: Plan,
    interpreter: Interpreter,
}

impl Program for CpuProgram {
    fn bind(&mut self, bindings: &Bindings, job: &JobContext) -> Result<()> {
        let interpreter = &mut self.interpreter;
        interpreter.adapter_strengths = bindings.adapter_strengths.clone();
        let arrays = self.graph.constant_arrays(bindings)?;
        for (view, array) in self.plan.constants.iter().zip(arrays) {
            interpreter.memory.write(view, &array)?;
        }
        interpreter.execute(&self.plan.setup, job)
    }

    fn run(&mut self, entry_point: usize, io: Io, job: &JobContext) -> Result<Vec<Array>> {
        if io.source.is_some() || io.target.is_some() {
            return Err(Error::no_surface());
        }
        let entry = &self.plan.entry_points[entry_point];
        for (view, array) in entry.inputs.iter().zip(io.inputs) {
            self.interpreter.memory.write(view, array)?;
        }
        self.interpreter.execute(&entry.instructions, job)?;
        self.interpreter.memory.read(&entry.outputs)
    }

    fn commit(&mut self, entry_point: usize, job: &JobContext) -> Result<()> {
        let entry = &self.plan.entry_points[entry_point];
        self.interpreter.execute(&entry.commit, job)
    }

    fn read_state(&mut self) -> Result<Vec<Array>> {
        self.interpreter.memory.read(&self.plan.states)
    }

    fn write_state(&mut self, state: &[Array]) -> Result<()> {
        for (view, array) in self.plan.states.iter().zip(state) {
            self.interpreter.memory.write(view, array)?;
        }
        Ok(())
    }

    /// An idle program keeps its address space, and of the host's RAM at most its setup's.
    fn unbind(&mut self, keeps_setup: bool) {
        let interpreter = &mut self.interpreter;
        interpreter.memory.arena.release();
        if !keeps_setup {
            interpreter.memory.persistent.release();
        }
        interpreter.workspace.release();
        interpreter.scratch.iter_mut().for_each(Buffer::release);
        if interpreter.pages == Residency::PerPhase {
            for weight in self.graph.weights() {
                weight.release();
            }
        }
    }
}

/// A plan's buffers.
struct Memory {
    layout: MemoryLayout,
    arena: Buffer,
    persistent: Buffer,
}

/// All of the memory but the span of one instruction's result.
struct Readable<'a> {
    layout: &'a MemoryLayout,
    /// The result's region, and the elements of it that are missing.
    region: Region,
    gap: Range<usize>,
    below: &'a [f32],
    above: &'a [f32],
    other_region: &'a [f32],
}

/// A view's region, and its span within that.
fn locate(layout: &MemoryLayout, view: &View) -> (Region, Range<usize>) {
    let location = layout.locations[view.buffer];
    debug_assert_eq!(location.allocation, 0, "a CPU region is one allocation");
    let base = location.offset / 4;
    let span = view.span();
    (location.region, base + span.start..base + span.end)
}

impl<'a> Readable<'a> {
    fn span(&self, view: &View) -> &'a [f32] {
        let (region, span) = locate(self.layout, view);
        if region != self.region {
            &self.other_region[span]
        } else if span.end <= self.gap.start {
            &self.below[span]
        } else {
            &self.above[span.start - self.gap.end..span.end - self.gap.end]
        }
    }
}

impl Memory {
    /// The span of `out` to write, and the rest to read.
    fn split(&mut self, out: &View) -> Result<(&mut [f32], Readable<'_>)> {
        let len = |bytes: &[usize]| bytes.iter().sum::<usize>() / 4;
        let arena = self.arena.get(len(&self.layout.arena))?;
        let persistent = self.persistent.get(len(&self.layout.persistent))?;
        let (region, gap) = locate(&self.layout, out);
        let (own_region, other_region) = match region {
            Region::Arena => (arena, persistent),
            Region::Persistent => (persistent, arena),
        };
        let (below, rest) = own_region.split_at_mut(gap.start);
        let (span, above) = rest.split_at_mut(gap.len());
        let readable = Readable {
            layout: &self.layout,
            region,
            gap,
            below,
            above,
            other_region,
        };
        Ok((span, readable))
    }

    fn write(&mut self, view: &View, array: &Array) -> Result<()> {
        self.split(view)?.0.copy_from_slice(&array.data);
        Ok(())
    }

    fn read(&mut self, views: &[View]) -> Result<Vec<Array>> {
        let mut arrays = Vec::new();
        for view in views {
            let mut array = Array::zeros(&view.dims)?;
            array.data.copy_from_slice(self.split(view)?.0);
            arrays.push(array);
        }
        Ok(arrays)
    }
}

/// Everything that running an instruction changes.
struct Interpreter {
    cpu: Arc<Cpu>,
    memory: Memory,
    workspace: Buffer,
    /// One for each thread.
    scratch: Vec<Buffer>,
    coarsest: Coarsest,
    adapter_strengths: Vec<f32>,
    /// How long the weights' pages stay in RAM.
    pages: Residency,
}

impl Interpreter {
    fn execute(&mut self, instructions: &[Instruction], job: &JobContext) -> Result<()> {
        let streams = self.pages == Residency::Streamed;
        self.cpu.clone().install(|| {
            for (index, instruction) in instructions.iter().enumerate() {
                if streams && instruction.op().and_then(Op::matrix).is_some() {
                    prefetch(&instructions[index + 1..]);
                }
                let started = Instant::now();
                self.execute_one(instruction, job)?;
                if streams {
                    instruction.weights().for_each(|weight| weight.release());
                }
                lock(&job.profile).record_instruction(instruction, started.elapsed());
            }
            Ok(())
        })
    }

    fn execute_one(&mut self, instruction: &Instruction, job: &JobContext) -> Result<()> {
        let (span, readable) = self.memory.split(instruction.out())?;
        let mut workers = Workers::new(&mut self.scratch, job.monitor);
        match instruction {
            Instruction::Compute { op, out } => {
                let op = op.map(|view| Matrix {
                    data: readable.span(view),
                    dims: &view.dims,
                    stride: view.row_stride(),
                });
                let out = MatrixMut::strided(span, out.rows(), out.width(), out.row_stride());
                let mut context = KernelContext {
                    workers,
                    workspace: &mut self.workspace,
                    adapter_strengths: &self.adapter_strengths,
                    arithmetic: self.cpu.arithmetic(self.coarsest),
                };
                self.cpu.set.kernels.run(&mut context, op, out)
            }
            Instruction::Copy { from, out } => {
                copy::copy(&mut workers, from, readable.span(from), out, span)
            }
            Instruction::Zero { out } => {
                copy::zero(out, span);
                Ok(())
            }
        }
    }
}

fn prefetch(upcoming: &[Instruction]) {
    let matrices = upcoming.iter().filter_map(|later| later.op()?.matrix());
    for weight in matrices.take(PREFETCH_DISTANCE) {
        weight.prefetch();
    }
}

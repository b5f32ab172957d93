//! Running a plan on a card: one arena, and one graph for each step.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::driver::{Buffer, Graph, Launch};
use super::launches::{Launches, Place, SCRATCH, elementwise};
use super::weights::{Matrix, float_bytes};
use super::{Cuda, Precision};
use crate::error::{Error, Result};
use crate::exec::{OpTime, Profile, Run};
use crate::ops::{Array, Finish};
use crate::plan::{Device, Layout, Node, Plan, Session, Value};
use crate::progress::{Monitor, lock};

/// A card at work for one job.
pub(crate) struct CudaRun<'a> {
    cuda: &'a Cuda,
    monitor: &'a Monitor,
    profile: Mutex<Profile>,
}

impl<'a> CudaRun<'a> {
    pub fn new(cuda: &'a Cuda, monitor: &'a Monitor) -> Self {
        lock(&cuda.weights).sweep();
        Self { cuda, monitor, profile: Mutex::default() }
    }

    fn precision(&self, plan: &Plan) -> Precision {
        self.cuda.least.max(if plan.overflows_f16 { Precision::Bf16 } else { Precision::F16 })
    }
}

impl Run for CudaRun<'_> {
    fn take_profile(&self) -> Vec<OpTime> {
        std::mem::take(&mut *lock(&self.profile)).sorted()
    }
}

impl Device for CudaRun<'_> {
    fn fits(&self, plan: &Plan) -> bool {
        let bytes = Extents::of(plan, self.precision(plan)).end as u64;
        self.cuda.stream.context.memory().is_ok_and(|[free, _]| bytes <= free)
    }

    fn start(&self, plan: Plan) -> Result<Box<dyn Session + '_>> {
        let program = Some(Program::new(self, &plan, self.precision(&plan))?);
        Ok(Box::new(CudaSession { run: self, plan, program }))
    }
}

/// The byte offsets within an arena: the values, then the scratch, then room for f32 values on their way in or out.
struct Extents {
    layout: Layout,
    scratch: usize,
    transit: usize,
    end: usize,
}

impl Extents {
    fn of(plan: &Plan, precision: Precision) -> Self {
        let layout = Layout::of(plan);
        let crossing = plan.constants.iter().map(|constant| &constant.0).chain(&plan.inputs).chain(&plan.outputs);
        let scratch = (layout.len * precision.bytes()).next_multiple_of(256);
        let transit = scratch + 4 * SCRATCH;
        Self { layout, scratch, transit, end: transit + 4 * crossing.map(|&value| plan.len(value)).max().unwrap_or(0) }
    }
}

/// A plan made ready at one precision. Fields drop in order, so the graph goes before what it points into.
struct Program {
    graph: Option<Graph>,
    /// Each node's launches, if they are run one by one to be timed.
    step: Vec<Vec<Launch>>,
    precision: Precision,
    extents: Extents,
    arena: Buffer,
    weights: Vec<Arc<Matrix>>,
}

impl Program {
    fn new(run: &CudaRun, plan: &Plan, precision: Precision) -> Result<Self> {
        let (stream, extents) = (&run.cuda.stream, Extents::of(plan, precision));
        let mut program = Self {
            graph: None,
            step: Vec::new(),
            precision,
            arena: stream.allocate(extents.end)?,
            extents,
            weights: Vec::new(),
        };
        let scratch = program.arena.address + program.extents.scratch as u64;
        let mut launches =
            Launches { stream, weights: &mut lock(&run.cuda.weights), precision, scratch, kept: Vec::new() };
        let [setup, step] = [&plan.setup, &plan.step].map(|nodes| {
            let of = |node: &Node| {
                run.monitor.check()?;
                launches.of(node.op.map(|&value| program.place(plan, value)), program.place(plan, node.result))
            };
            nodes.iter().map(of).collect::<Result<Vec<_>>>()
        });
        program.weights = launches.kept;
        plan.constants.iter().try_for_each(|(value, array)| program.write(run, plan, *value, array))?;
        run_nodes(run, plan, &plan.setup, &setup?)?;
        if run.cuda.profiles {
            program.step = step?;
        } else {
            program.graph = stream.record(&step?.into_iter().flatten().collect::<Vec<_>>())?;
        }
        Ok(program)
    }

    fn place<'p>(&self, plan: &'p Plan, value: Value) -> Place<'p> {
        Place {
            address: self.arena.address + (self.extents.layout.places[value].start * self.precision.bytes()) as u64,
            dims: &plan.shapes[value],
        }
    }

    fn transit(&self) -> u64 {
        self.arena.address + self.extents.transit as u64
    }

    fn write(&self, run: &CudaRun, plan: &Plan, value: Value, array: &Array) -> Result<()> {
        plan.check_input(value, array)?;
        run.cuda.stream.upload(self.transit(), &float_bytes(&array.data))?;
        run.cuda.stream.launch(&[elementwise(
            "from_host",
            self.precision,
            self.transit(),
            &Finish::none(),
            self.place(plan, value),
        )])
    }

    fn run(&self, run: &CudaRun, plan: &Plan, inputs: &[&Array]) -> Result<Vec<Array>> {
        let stream = &run.cuda.stream;
        plan.inputs.iter().zip(inputs).try_for_each(|(&value, array)| self.write(run, plan, value, array))?;
        self.graph.iter().try_for_each(|graph| stream.replay(graph))?;
        run_nodes(run, plan, &plan.step, &self.step)?;
        let read = |&value: &Value| {
            let (place, mut array) = (self.place(plan, value), Array::zeros(&plan.shapes[value])?);
            stream.launch(&[elementwise(
                "to_host",
                self.precision,
                place.address,
                &Finish::none(),
                Place { address: self.transit(), ..place },
            )])?;
            stream.download(self.transit(), &mut array.data).map(|()| array)
        };
        plan.outputs.iter().map(read).collect()
    }
}

/// Queues each node's launches. If they are to be timed, it also waits for each.
fn run_nodes(run: &CudaRun, plan: &Plan, nodes: &[Node], launches: &[Vec<Launch>]) -> Result<()> {
    for (node, launches) in nodes.iter().zip(launches) {
        let started = run.cuda.profiles.then(|| run.cuda.stream.wait().map(|()| Instant::now())).transpose()?;
        run.cuda.stream.launch(launches)?;
        if let Some(started) = started {
            run.cuda.stream.wait()?;
            lock(&run.profile).record(plan, node, started.elapsed());
        }
    }
    Ok(())
}

struct CudaSession<'a> {
    run: &'a CudaRun<'a>,
    plan: Plan,
    /// `None` after a failure.
    program: Option<Program>,
}

impl Session for CudaSession<'_> {
    /// A step that gives values that are not finite is run again in a wider type, which then stays.
    fn run(&mut self, inputs: &[&Array]) -> Result<Vec<Array>> {
        loop {
            self.run.monitor.check()?;
            let program = self.program.as_ref().ok_or_else(|| Error::Device("an earlier step failed".into()))?;
            let outputs = program.run(self.run, &self.plan, inputs)?;
            let Some(wider) = program.precision.wider().filter(|_| !outputs.iter().all(Array::is_finite)) else {
                return Ok(outputs);
            };
            tracing::warn!("a network overflowed {}, and is run again in {wider}", program.precision);
            self.program = None;
            self.program = Some(Program::new(self.run, &self.plan, wider)?);
        }
    }
}

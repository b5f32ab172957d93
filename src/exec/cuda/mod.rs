//! The CUDA executor: the kernels of `kernels/cuda`, on NVIDIA's driver alone.

mod arena;
mod context;
mod driver;
mod host;
mod kernels;
mod launches;
#[cfg(all(test, target_os = "linux", target_arch = "x86_64"))]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use self::arena::Arena;
pub(crate) use self::arena::Rules;
use self::context::Context;
use self::driver::{Buffer, Graph, Launch, Stream};
pub use self::host::CudaHost;
use super::gpu::{Cut, Gpu, Ledger, Precision, Preparation, Runner, Sizes, Weights};
use super::{Card, Executor, Hardware, Manner, Sizing};
use crate::error::Result;
use crate::ops::Array;
use crate::pace::Scheduling;
use crate::plan::{Node, Plan, Value};

/// A card, with a context on it.
pub(crate) struct Found(Arc<Context>);

/// Each card, or why it cannot be used; or why there are none.
pub(crate) fn cards() -> Result<impl Iterator<Item = Result<Found>>> {
    Ok((0..context::start_driver()?.0).map(|ordinal| Found::of(&CudaHost::new(ordinal)).map(|found| found.1)))
}

impl Found {
    /// The card that a host shares, and its place among [`cards`].
    pub fn of(host: &CudaHost) -> Result<(usize, Self)> {
        Context::open(host).map(|context| (context.ordinal(), Self(Arc::new(context))))
    }

    pub(super) fn start_with(&self, rules: Rules, profiled: bool) -> Result<Box<dyn Executor>> {
        let (stream, copies) = (Stream::new(&self.0, self.0.host.stream)?, Stream::new(&self.0, None)?);
        Ok(Runner::boxed(Cuda { stream, copies, rules, ledger: Ledger::default() }, profiled))
    }
}

impl Hardware for Found {
    fn card(&self) -> Result<Card> {
        let ([free_memory, total_memory], name, driver) =
            (self.0.memory()?, self.0.name.clone(), self.0.driver.clone());
        Ok(Card {
            name,
            vendor: 0x10de,
            driver,
            processors: self.0.processors,
            total_memory,
            free_memory,
            ..Card::default()
        })
    }

    fn sizing(&self, manner: Manner) -> Box<dyn Sizing> {
        Box::new(Rules::new(manner))
    }

    fn start(&self, manner: Manner) -> Result<Box<dyn Executor>> {
        self.start_with(Rules::new(manner), manner.profiled)
    }
}

struct Cuda {
    stream: Stream,
    /// For streamed weights, which travel while kernels run.
    copies: Stream,
    rules: Rules,
    ledger: Ledger,
}

impl Gpu for Cuda {
    type Buffer = Buffer;
    type Arena = Arena;
    type Launch = Launch;
    type Graph = Graph;

    fn sizes(&self) -> &dyn Sizes {
        &self.rules
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Buffer::new(&self.stream.context, bytes, self.ledger.lease(bytes)?)
    }

    fn upload(&self, to: &Buffer, offset: usize, bytes: &[u8], ahead: bool) -> Result<()> {
        if ahead { &self.copies } else { &self.stream }.upload(to.address + offset as u64, bytes)
    }

    fn prepare(&self, job: &Preparation<Buffer>, precision: Precision) -> Result<Vec<Launch>> {
        Ok(vec![launches::prepare(job, precision)])
    }

    fn arena(&self, plan: &Plan, precision: Precision) -> Result<Arena> {
        Arena::new(self, plan, precision)
    }

    fn compile(&self, arena: &Arena, plan: &Plan, node: &Node, weights: &Weights<Buffer>) -> Result<Vec<Launch>> {
        launches::Launches { card: &self.stream.context, arena, weights }.of(plan, node)
    }

    fn write(&self, arena: &Arena, plan: &Plan, value: Value, array: &Array) -> Result<()> {
        arena.write(&self.stream, plan.place(value), array)
    }

    fn read(&self, arena: &Arena, plan: &Plan, value: Value) -> Result<Array> {
        arena.read(&self.stream, plan.place(value))
    }

    fn submit(&self, cuts: &[Cut<Self>]) -> Result<()> {
        self.stream.submit(cuts, false).map(drop)
    }

    fn wait(&self) -> Result<()> {
        self.copies.wait().and(self.stream.wait())
    }

    fn let_host_finish(&self) -> Result<()> {
        self.stream.wait()
    }

    fn record(&self, launches: &[Launch]) -> Result<Option<Graph>> {
        self.stream.submit(&launches.iter().map(Launch::whole).collect::<Vec<_>>(), !launches.is_empty())
    }

    fn replay(&self, graph: &Graph) -> Result<()> {
        self.stream.replay(graph)
    }

    /// The driver interrupts kernels by itself, so only graphics first gives up the graphs.
    fn schedule(&self, mode: Scheduling) -> Option<Duration> {
        self.stream.take_lane(mode as usize);
        (mode == Scheduling::GraphicsFirst).then_some(Duration::from_millis(4))
    }

    fn stream(&self) -> Option<usize> {
        Some(self.stream.lane().expose_provenance())
    }
}

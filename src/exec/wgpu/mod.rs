//! The executor for any vendor's card: the kernels of `kernels/wgsl`, through Vulkan, Direct3D 12 or Metal.

mod abilities;
mod adapter;
mod arena;
mod device;
mod dispatch;
mod host;
mod kernels;
mod launches;
mod pixels;

use std::time::Duration;

pub(crate) use self::abilities::Abilities;
pub(crate) use self::adapter::{Adapter, adapters};
use self::arena::Arena;
use self::device::{Buffer, Wgpu};
use self::dispatch::Launch;
pub use self::host::WgpuHost;
pub(crate) use self::pixels::surface;
use super::gpu::{Cut, Gpu, Ledger, Precision, Preparation, Sizes, Weights};
use crate::error::Result;
use crate::ops::Array;
use crate::pace::Scheduling;
use crate::plan::{Node, Patch, Plan, Value};

impl Gpu for Wgpu {
    type Buffer = Buffer;
    type Arena = Arena;
    type Launch = Launch;
    type Graph = ();

    fn sizes(&self) -> &dyn Sizes {
        &self.abilities
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.storage(bytes)
    }

    fn upload(&self, to: &Buffer, offset: usize, bytes: &[u8], _: bool) -> Result<()> {
        self.send(to, offset, bytes)
    }

    fn prepare(&self, job: &Preparation<Buffer>, _: Precision) -> Result<Vec<Launch>> {
        launches::prepare(self, job)
    }

    fn arena(&self, plan: &Plan, precision: Precision) -> Result<Arena> {
        Arena::new(self, plan, precision)
    }

    fn compile(&self, arena: &Arena, plan: &Plan, node: &Node, weights: &Weights<Buffer>) -> Result<Vec<Launch>> {
        launches::Launches { gpu: self, arena, weights }.of(plan, node)
    }

    fn write(&self, arena: &Arena, _: &Plan, value: Value, array: &Array) -> Result<()> {
        arena.write(self, value, array)
    }

    fn read(&self, arena: &Arena, plan: &Plan, value: Value) -> Result<Array> {
        arena.read(self, value, &plan.shapes[value])
    }

    fn fetch_patch(&self, arena: &mut Arena, plan: &Plan, patch: &Patch) -> Result<()> {
        pixels::fetch(self, arena, plan, patch)
    }

    fn draw_patch(&self, arena: &mut Arena, plan: &Plan, patch: &Patch) -> Result<bool> {
        pixels::draw(self, arena, plan, patch)
    }

    fn submit(&self, cuts: &[Cut<Self>]) -> Result<()> {
        dispatch::submit(self, cuts)
    }

    fn wait(&self) -> Result<()> {
        self.finish()
    }

    fn let_host_finish(&self) -> Result<()> {
        self.wait_for(None)
    }

    /// wgpu has no priorities. Even the longest is far from the two seconds after which Windows resets a driver.
    fn schedule(&self, mode: Scheduling) -> Option<Duration> {
        Some(Duration::from_millis(match mode {
            Scheduling::ComputeFirst => 100,
            Scheduling::Balance => 16,
            Scheduling::GraphicsFirst => 4,
        }))
    }
}

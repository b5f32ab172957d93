//! From a network to something that an executor can run.
//!
//! 1. Running a network on [`Traced`] tensors records a [`Graph`], without reading a weight.
//! 2. The graph is rewritten: LoRAs on quantized weights become branches, and GEMMs are fused.
//! 3. It is [partitioned](Partition), if it is to run on several devices.
//! 4. It is lowered to a [`Plan`], in which every tensor is a [`View`] of a buffer, in a dtype.
//! 5. The memory planner gives each buffer its place, in a [`MemoryLayout`].
//!
//! Networks reach the devices through a [`Runtime`], which for fit is a [`DryRun`].

mod cache;
mod dry_run;
mod graph;
mod instruction;
mod lower;
mod memory;
mod module;
mod partition;
mod rewrite;
mod runtime;
mod surface;
#[cfg(test)]
mod tests;
mod trace;
mod view;

pub(crate) use cache::GraphCache;
pub(crate) use dry_run::{DryRun, Workload};
pub(crate) use graph::{Bindings, Graph, Node, NodeKind, Precision, ValueId};
pub(crate) use instruction::{Instruction, Plan};
pub(crate) use lower::{LowerOptions, lower};
pub(crate) use memory::{MemoryLayout, Packing, Region};
pub(crate) use module::{Module, Role};
pub(crate) use partition::{Call, Partition};
pub(crate) use runtime::{Io, Runtime, Session, Strategy};
pub(crate) use surface::{Surface, SurfaceTile};
pub(crate) use trace::{Traced, Tracer};
pub(crate) use view::{CopyLoops, DType, View};

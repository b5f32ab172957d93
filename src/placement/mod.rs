//! The devices, and what runs and is kept on which.
//!
//! The fit planner takes a job's [dry runs](Workloads), measures each candidate placement of them
//! in turn, and takes the first that is within every budget. A [`Router`] then runs the job that
//! way.

mod bound_graph;
mod candidate;
mod device_id;
mod devices;
mod fit;
mod health;
mod machine;
mod measure;
mod options;
mod parts;
mod planner;
mod retention;
mod router;
mod session;
mod shares;
mod spec;
#[cfg(test)]
mod tests;
mod tiers;
mod workloads;

pub use device_id::DeviceKind;
pub use devices::{DeviceInfo, devices};
pub use fit::{DeviceFit, Fit, ModuleFit};

pub(crate) use machine::Machine;
pub(crate) use options::MachineOptions;
pub(crate) use planner::BaseMemory;
pub(crate) use router::Router;
pub(crate) use spec::{ParamsBackend, PlacementSpec};
pub(crate) use workloads::Workloads;

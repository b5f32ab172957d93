//! One placement, in the terms of the flags that would ask for it.

use std::collections::BTreeMap;

use super::spec::ParamsBackend;
use crate::exec::{Residency, WeightResidency};
use crate::plan::{Graph, Module, Strategy};

/// A place among a machine's devices.
pub(super) type DeviceIndex = usize;

pub(super) const CPU: DeviceIndex = 0;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct ModulePlacement {
    /// Several share its layers.
    pub devices: Vec<DeviceIndex>,
    /// The proportions in which they do.
    pub shares: Vec<u32>,
    pub params: ParamsBackend,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Placement {
    /// It has every module.
    pub modules: BTreeMap<Module, ModulePlacement>,
    pub stream_layers: bool,
    pub strategy: Strategy,
}

/// Where some of a graph's nodes go: the module whose placement they follow, and the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Location {
    pub module: Module,
    pub device: DeviceIndex,
}

/// All that decides how a graph is partitioned.
#[derive(Clone, PartialEq)]
pub(super) struct Route {
    pub devices: Vec<DeviceIndex>,
    pub shares: Vec<u32>,
    /// The modules within it, such as a ControlNet, that are placed apart from it.
    pub apart: Vec<Location>,
}

impl Placement {
    pub fn residency(&self, location: Location) -> WeightResidency {
        let transient = if self.stream_layers {
            Residency::Streamed
        } else {
            Residency::PerPhase
        };
        let params = self.modules[&location.module].params;
        if location.device == CPU {
            let is_transient = params == ParamsBackend::Disk
                || (params == ParamsBackend::Cpu && self.stream_layers);
            let host = if is_transient {
                transient
            } else {
                Residency::Resident
            };
            return WeightResidency {
                device: Residency::Resident,
                host,
            };
        }
        match params {
            ParamsBackend::Device => WeightResidency {
                device: Residency::Resident,
                host: Residency::Streamed,
            },
            ParamsBackend::Cpu => WeightResidency {
                device: transient,
                host: Residency::Resident,
            },
            ParamsBackend::Disk => WeightResidency {
                device: transient,
                host: Residency::Streamed,
            },
        }
    }

    /// Whether a location's weights pass through the memory that it computes from, layer by layer.
    pub fn is_streamed(&self, location: Location) -> bool {
        let residency = self.residency(location);
        let own = if location.device == CPU {
            residency.host
        } else {
            residency.device
        };
        own == Residency::Streamed
    }

    pub fn route(&self, graph: &Graph) -> Route {
        let own = &self.modules[&graph.module];
        let mut apart = Vec::new();
        for (&module, placement) in &self.modules {
            if placement != own && graph.nodes().any(|node| node.module == module) {
                apart.push(Location {
                    module,
                    device: placement.devices[0],
                });
            }
        }
        Route {
            devices: own.devices.clone(),
            shares: own.shares.clone(),
            apart,
        }
    }
}

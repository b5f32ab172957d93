//! A graph's parts on their devices, with their sizes and their idle executables. They are kept for
//! as long as their network keeps the graph.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Weak};

use super::candidate::{CPU, DeviceIndex, Location, Route};
use crate::exec::{Executable, Footprint, Residency, Sizing, WeightResidency};
use crate::ops::Dims;
use crate::plan::{Call, Graph, Module, Node, Partition, Role};
use crate::progress::lock;
use crate::weights::WeightId;

/// A weight as the host has it.
pub(super) struct HostWeight {
    pub module: Module,
    pub bytes: u64,
    /// Those of its bytes that are a file's pages.
    pub mapped_bytes: u64,
}

/// What an executable's memory depends on, beside its part.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct ExecutableKey {
    pub residency: WeightResidency,
    pub surface_bytes: u64,
}

pub(super) struct Part {
    pub location: Location,
    /// A copy, so that it does not keep the network's own graph alive.
    pub graph: Arc<Graph>,
    pub footprint: Footprint,
    pub weights: HashMap<WeightId, HostWeight>,
    /// The host's copies of its constants, inputs and outputs, and its LoRAs.
    pub host_bytes: u64,
    /// Whether its kernels have passed their self-check.
    pub is_checked: AtomicBool,
    idle: Mutex<Vec<(ExecutableKey, Executable)>>,
}

impl Part {
    fn new(location: Location, graph: Graph, sizing: &dyn Sizing) -> Option<Self> {
        let values = graph.host_values().into_iter();
        let mut host_bytes: usize = values.map(|value| 4 * graph.dims(value).count()).sum();
        let mut weights = HashMap::new();
        for node in graph.nodes() {
            for weight in node.weights() {
                let host_weight = HostWeight {
                    module: node.module,
                    bytes: weight.byte_len() as u64,
                    mapped_bytes: weight.mapped_len() as u64,
                };
                if weights.insert(weight.id(), host_weight).is_none() {
                    host_bytes += weight.lora_bytes();
                }
            }
        }
        Some(Self {
            location,
            footprint: sizing.footprint(&graph).ok()?,
            graph: Arc::new(graph),
            weights,
            host_bytes: host_bytes as u64,
            is_checked: AtomicBool::new(false),
            idle: Mutex::default(),
        })
    }

    /// Whether its setup's results, such as a prompt's keys and values, stay for the next request.
    /// They do wherever a denoiser's weights do.
    pub fn keeps_setup(&self, key: ExecutableKey) -> bool {
        let weights = match self.location.device {
            CPU => key.residency.host,
            _ => key.residency.device,
        };
        weights == Residency::Resident
            && self.graph.module.role() == Role::Denoiser
            && self.graph.states.is_empty()
            && !self.graph.setup.is_empty()
    }

    /// The host's copy of its constants.
    pub fn constant_bytes(&self) -> u64 {
        let bytes = |value| 4 * self.graph.dims(value).count() as u64;
        self.graph
            .constants
            .iter()
            .map(|constant| bytes(constant.value))
            .sum()
    }

    pub fn take_executable(&self, key: ExecutableKey) -> Option<Executable> {
        let mut idle = lock(&self.idle);
        let index = idle.iter().position(|(other, _)| *other == key)?;
        let (_, executable) = idle.swap_remove(index);
        Some(executable)
    }

    pub fn keep_executable(&self, key: ExecutableKey, executable: Executable) {
        let mut idle = lock(&self.idle);
        idle.retain(|(other, _)| *other != key);
        idle.push((key, executable));
    }
}

/// A graph under one route.
pub(super) struct RoutedGraph {
    pub parts: Vec<Arc<Part>>,
    /// The calls that make up each entry point, or `None` if its one part is the whole graph.
    pub calls: Option<Vec<Vec<Call>>>,
}

impl RoutedGraph {
    /// `None` if a part is past its device's limits.
    fn new<'a>(
        graph: &Graph,
        route: &Route,
        sizing: impl Fn(DeviceIndex) -> &'a dyn Sizing,
    ) -> Option<Self> {
        let part = |location: Location, graph| {
            Part::new(location, graph, sizing(location.device)).map(Arc::new)
        };
        let own = |share: usize| Location {
            module: graph.module,
            device: route.devices[share],
        };
        if route.devices.len() == 1 && route.apart.is_empty() {
            return Some(Self {
                parts: vec![part(own(0), graph.clone())?],
                calls: None,
            });
        }
        let locate = |node: &Node, share| {
            let apart = route
                .apart
                .iter()
                .find(|location| location.module == node.module);
            apart.copied().unwrap_or(own(share))
        };
        let partition = Partition::new(graph, &route.shares, locate);
        let parts = partition
            .parts
            .into_iter()
            .map(|(location, graph)| part(location, graph));
        Some(Self {
            parts: parts.collect::<Option<_>>()?,
            calls: Some(partition.calls),
        })
    }
}

struct Entry {
    graph: Weak<Graph>,
    route: Route,
    routed: Option<Arc<RoutedGraph>>,
}

#[derive(Default)]
pub(super) struct PartCache {
    entries: Vec<Entry>,
    /// The graphs that it has met for the first time, since this was last reset.
    pub new_graphs: u64,
}

impl PartCache {
    /// `None` if a part is past its device's limits.
    pub fn get<'a>(
        &mut self,
        graph: &Arc<Graph>,
        route: Route,
        sizing: impl Fn(DeviceIndex) -> &'a dyn Sizing,
    ) -> Option<Arc<RoutedGraph>> {
        let is_same_graph = |entry: &&Entry| entry.graph.as_ptr() == Arc::as_ptr(graph);
        let mut known = self.entries.iter().filter(is_same_graph).peekable();
        if known.peek().is_none() {
            self.new_graphs += 1;
        }
        if let Some(entry) = known.find(|entry| entry.route == route) {
            return entry.routed.clone();
        }
        let routed = RoutedGraph::new(graph, &route, sizing).map(Arc::new);
        self.entries.push(Entry {
            graph: Arc::downgrade(graph),
            route,
            routed: routed.clone(),
        });
        routed
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }

    /// Drops the parts of the graphs that no network has any more.
    pub fn purge(&mut self) {
        self.entries.retain(|entry| entry.graph.strong_count() > 0);
    }

    /// Drops those of a device's idle executables that `keep` does not ask for.
    pub fn retain_executables(
        &self,
        device: DeviceIndex,
        keep: impl Fn(&Arc<Part>, ExecutableKey) -> bool,
    ) {
        for part in self.parts_on(device) {
            lock(&part.idle).retain(|(key, _)| keep(part, *key));
        }
    }

    /// The same for what they have kept of their setups.
    pub fn retain_setups(
        &self,
        device: DeviceIndex,
        keep: impl Fn(&Arc<Part>, ExecutableKey) -> bool,
    ) {
        for part in self.parts_on(device) {
            for (key, executable) in &mut *lock(&part.idle) {
                if !keep(part, *key) {
                    executable.forget_setup();
                }
            }
        }
    }

    fn parts_on(&self, device: DeviceIndex) -> impl Iterator<Item = &Arc<Part>> {
        let graphs = self.entries.iter().flat_map(|entry| &entry.routed);
        let parts = graphs.flat_map(|routed| &routed.parts);
        parts.filter(move |part| part.location.device == device)
    }
}

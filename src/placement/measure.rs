//! The memory that a workload takes under one placement. No weight is read.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::candidate::{CPU, Location, Placement};
use super::machine::Machine;
use super::parts::{ExecutableKey, Part};
use crate::exec::{ArenaSize, Residency, WeightKey};
use crate::plan::Workload;
use crate::weights::WeightId;

/// A part as it will be compiled.
#[derive(Clone)]
pub(super) struct PlacedPart {
    pub part: Arc<Part>,
    pub key: ExecutableKey,
}

impl PlacedPart {
    pub fn is(&self, part: &Arc<Part>, key: ExecutableKey) -> bool {
        Arc::ptr_eq(&self.part, part) && self.key == key
    }

    /// What its executable keeps, beside its weights and its arena.
    fn own_bytes(&self) -> u64 {
        self.part.footprint.persistent_bytes + self.key.surface_bytes
    }

    fn work_bytes(&self) -> u64 {
        self.part.footprint.arena.bytes() + self.own_bytes()
    }

    fn largest_mapped_weight(&self) -> u64 {
        let weights = self.part.weights.values();
        weights.map(|weight| weight.mapped_bytes).fold(0, u64::max)
    }
}

#[derive(Default)]
pub(super) struct DeviceUsage {
    /// For the CPU, all of the engine's RAM.
    pub peak: u64,
    /// Each once.
    pub parts: Vec<PlacedPart>,
    pub resident_weights: HashSet<WeightKey>,
    pub resident_weight_bytes: u64,
    /// The arena that its executables share, if they are kept with one.
    pub shared_arena: Option<ArenaSize>,
}

impl DeviceUsage {
    /// Executables are kept between requests only if no weights have to make way for others.
    pub fn keeps_executables(&self) -> bool {
        let is_resident = |placed: &PlacedPart| placed.key.residency.device == Residency::Resident;
        self.parts.iter().all(is_resident)
    }

    /// What stays on it from one request to the next.
    fn resident_bytes(&self) -> u64 {
        let mut bytes = self.resident_weight_bytes;
        if let Some(arena) = &self.shared_arena {
            bytes += arena.bytes() + self.parts.iter().map(PlacedPart::own_bytes).sum::<u64>();
        }
        bytes
    }
}

/// The most weights, and the most working memory, that a module has on a device at once.
#[derive(Clone, Copy, Default)]
pub(super) struct ModuleUsage {
    pub weight_bytes: u64,
    pub work_bytes: u64,
}

pub(super) struct Usage {
    pub devices: Vec<DeviceUsage>,
    pub modules: BTreeMap<Location, ModuleUsage>,
}

struct PlacedPhase {
    parts: Vec<PlacedPart>,
    host_bytes: u64,
}

/// The bytes of files' pages that are in RAM, by weight.
type Pages = HashMap<WeightId, u64>;

fn add_pages(pages: &mut Pages, part: &Part) {
    pages.extend(
        part.weights
            .iter()
            .map(|(id, weight)| (*id, weight.mapped_bytes)),
    );
}

/// `base_ram` is what the engine takes before it runs anything. Gives `None` if a graph is past its
/// device's limits.
pub(super) fn measure(
    machine: &Machine,
    workload: &Workload,
    placement: &Placement,
    base_ram: u64,
) -> Option<Usage> {
    let phases = place(machine, workload, placement)?;
    let mut devices = resident_usage(machine, &phases);
    let mut resident_pages = Pages::new();
    let mut base_ram = base_ram;
    for (device, usage) in machine.devices.iter().zip(&devices) {
        if !usage.parts.is_empty() {
            base_ram += device.sizing.host_bytes();
        }
        for placed in &usage.parts {
            if placed.key.residency.host == Residency::Resident {
                add_pages(&mut resident_pages, &placed.part);
            }
        }
    }
    let mut resident: Vec<u64> = devices.iter().map(DeviceUsage::resident_bytes).collect();
    resident[CPU] += base_ram + resident_pages.values().sum::<u64>();
    devices[CPU].peak = base_ram;

    for phase in &phases {
        let mut bytes = phase_bytes(machine, phase, &devices, &resident_pages);
        for (bytes, resident) in bytes.iter_mut().zip(&resident) {
            *bytes += resident;
        }
        // Unified memory counts in RAM, and also has to fit the GPU's own budget.
        let in_ram = |index: &usize| machine.devices[*index].info.shares_memory;
        bytes[CPU] = (0..bytes.len())
            .filter(in_ram)
            .map(|index| bytes[index])
            .sum();
        for (usage, bytes) in devices.iter_mut().zip(bytes) {
            usage.peak = usage.peak.max(bytes);
        }
    }
    Some(Usage {
        devices,
        modules: module_usage(&phases, placement),
    })
}

fn place(
    machine: &Machine,
    workload: &Workload,
    placement: &Placement,
) -> Option<Vec<PlacedPhase>> {
    let mut phases = Vec::new();
    for phase in &workload.phases {
        let mut parts = Vec::new();
        for graph in &phase.graphs {
            for part in &machine.routed(graph, placement)?.parts {
                let key = ExecutableKey {
                    residency: placement.residency(part.location),
                    surface_bytes: workload.surface_bytes(graph),
                };
                parts.push(PlacedPart {
                    part: part.clone(),
                    key,
                });
            }
        }
        phases.push(PlacedPhase {
            parts,
            host_bytes: phase.host_bytes,
        });
    }
    Some(phases)
}

/// All of each device's usage but its peak.
fn resident_usage(machine: &Machine, phases: &[PlacedPhase]) -> Vec<DeviceUsage> {
    let mut devices: Vec<_> = machine
        .devices
        .iter()
        .map(|_| DeviceUsage::default())
        .collect();
    for placed in phases.iter().flat_map(|phase| &phase.parts) {
        let usage = &mut devices[placed.part.location.device];
        if usage
            .parts
            .iter()
            .any(|known| known.is(&placed.part, placed.key))
        {
            continue;
        }
        usage.parts.push(placed.clone());
        if placed.key.residency.device == Residency::Resident {
            let footprint = &placed.part.footprint;
            let is_new = |key: &WeightKey| !usage.resident_weights.contains(key);
            let sizing = &machine.devices[placed.part.location.device].sizing;
            usage.resident_weight_bytes += sizing.weight_bytes(footprint, &is_new);
            usage.resident_weights.extend(footprint.weights.keys());
        }
    }
    for (device, usage) in machine.devices.iter().zip(&mut devices) {
        if device.sizing.keeps_arena() && usage.keeps_executables() {
            let arena = usage.shared_arena.insert(ArenaSize::default());
            for placed in &usage.parts {
                arena.grow_to(&placed.part.footprint.arena);
            }
        }
    }
    devices
}

/// What the setups that are kept for the next request take, of the parts that a phase does not run.
fn kept_setup_bytes(phase: &PlacedPhase, devices: &[DeviceUsage]) -> Vec<u64> {
    let mut bytes = vec![0; devices.len()];
    for (device, usage) in devices.iter().enumerate() {
        for PlacedPart { part, key } in usage.parts.iter().filter(|_| usage.keeps_executables()) {
            let is_running = phase.parts.iter().any(|placed| placed.is(part, *key));
            if part.keeps_setup(*key) && !is_running {
                bytes[CPU] += part.constant_bytes();
                if usage.shared_arena.is_none() {
                    bytes[device] += part.footprint.persistent_bytes;
                }
            }
        }
    }
    bytes
}

/// What a phase takes on each device, beside what is resident there.
fn phase_bytes(
    machine: &Machine,
    phase: &PlacedPhase,
    devices: &[DeviceUsage],
    resident_pages: &Pages,
) -> Vec<u64> {
    let mut bytes = kept_setup_bytes(phase, devices);
    // What is taken only while one weight is on its way.
    let mut in_transit = vec![0; devices.len()];
    let mut pages = Pages::new();
    for placed in &phase.parts {
        let device = placed.part.location.device;
        let footprint = &placed.part.footprint;
        match placed.key.residency.host {
            Residency::Resident => {}
            Residency::PerPhase => add_pages(&mut pages, &placed.part),
            Residency::Streamed => {
                in_transit[CPU] = placed.largest_mapped_weight().max(in_transit[CPU])
            }
        }
        let residency = placed.key.residency.device;
        bytes[device] += match residency {
            Residency::Resident => 0,
            Residency::PerPhase => machine.devices[device]
                .sizing
                .weight_bytes(footprint, &|_| true),
            Residency::Streamed => footprint.streaming_bytes,
        };
        if residency != Residency::Streamed {
            in_transit[device] = footprint.upload_bytes.max(in_transit[device]);
        }
        if devices[device].shared_arena.is_none() {
            bytes[device] += placed.work_bytes();
        }
        bytes[CPU] += placed.part.host_bytes;
    }
    pages.retain(|id, _| !resident_pages.contains_key(id));
    bytes[CPU] += phase.host_bytes + pages.values().sum::<u64>();
    bytes
        .iter()
        .zip(in_transit)
        .map(|(bytes, in_transit)| bytes + in_transit)
        .collect()
}

fn module_usage(phases: &[PlacedPhase], placement: &Placement) -> BTreeMap<Location, ModuleUsage> {
    let mut modules: BTreeMap<Location, ModuleUsage> = BTreeMap::new();
    let mut weights: BTreeMap<Location, HashMap<WeightId, u64>> = BTreeMap::new();
    for phase in phases {
        let mut at_once: BTreeMap<Location, ModuleUsage> = BTreeMap::new();
        for placed in &phase.parts {
            let part = &placed.part;
            let device = part.location.device;
            let usage = at_once.entry(part.location).or_default();
            usage.work_bytes += placed.work_bytes();
            let mut add_weight = |id: WeightId, bytes: u64| {
                let module = part.weights[&id].module;
                weights
                    .entry(Location { module, device })
                    .or_default()
                    .insert(id, bytes);
            };
            match (placement.is_streamed(part.location), device) {
                (true, CPU) => usage.weight_bytes += placed.largest_mapped_weight(),
                (true, _) => usage.weight_bytes += part.footprint.streaming_bytes,
                (false, CPU) => {
                    for (id, weight) in &part.weights {
                        add_weight(*id, weight.bytes);
                    }
                }
                (false, _) => {
                    for (key, bytes) in &part.footprint.weights {
                        add_weight(key.id, *bytes);
                    }
                }
            }
        }
        for (location, usage) in at_once {
            let most = modules.entry(location).or_default();
            most.weight_bytes = most.weight_bytes.max(usage.weight_bytes);
            most.work_bytes = most.work_bytes.max(usage.work_bytes);
        }
    }
    for (location, weights) in weights {
        modules.entry(location).or_default().weight_bytes += weights.values().sum::<u64>();
    }
    modules
}

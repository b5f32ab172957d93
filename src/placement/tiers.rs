//! The placements that the planner tries, the fastest first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use super::candidate::{CPU, DeviceIndex, ModulePlacement, Placement};
use super::machine::Machine;
use super::spec::ParamsBackend::{self, Cpu, Device, Disk};
use super::spec::PlacementSpec;
use crate::plan::{Module, Role, Strategy, Workload};

/// The VAE tiles that the planner may choose, in latent pixels.
const TILE_SIZES: [u32; 3] = [32, 16, 8];
/// The upscaler's, in pixels.
const UPSCALER_TILE_SIZES: [u32; 2] = [256, 128];

#[derive(Clone, Copy)]
struct ByRole<T> {
    denoiser: T,
    text_encoder: T,
    vae: T,
}

impl<T> ByRole<T> {
    fn get(&self, role: Role) -> &T {
        match role {
            Role::Denoiser => &self.denoiser,
            Role::TextEncoder => &self.text_encoder,
            Role::Vae => &self.vae,
        }
    }
}

/// The devices that each role runs on.
type Assignment = ByRole<Vec<DeviceIndex>>;

fn assign(denoiser: DeviceIndex, text_encoder: DeviceIndex, vae: DeviceIndex) -> Assignment {
    ByRole {
        denoiser: vec![denoiser],
        text_encoder: vec![text_encoder],
        vae: vec![vae],
    }
}

/// Where each role's weights are kept.
#[derive(Clone, Copy)]
struct Offload {
    params: ByRole<ParamsBackend>,
    stream_layers: bool,
}

const fn offload(
    denoiser: ParamsBackend,
    text_encoder: ParamsBackend,
    vae: ParamsBackend,
) -> Offload {
    Offload {
        params: ByRole {
            denoiser,
            text_encoder,
            vae,
        },
        stream_layers: false,
    }
}

impl Offload {
    const fn streamed(mut self) -> Self {
        self.stream_layers = true;
        self
    }
}

const RESIDENT: Offload = offload(Device, Device, Device);
const TIME_SHARED: Offload = offload(Disk, Disk, Disk);
const STREAMED: [Offload; 4] = [
    offload(Cpu, Disk, Device).streamed(),
    offload(Disk, Disk, Device).streamed(),
    offload(Cpu, Disk, Disk).streamed(),
    TIME_SHARED.streamed(),
];
/// Text encoders are needed briefly, so their pages go back to the system even if RAM is plentiful.
const ON_CPU: [Offload; 3] = [offload(Cpu, Disk, Cpu), TIME_SHARED, TIME_SHARED.streamed()];

pub(super) struct Candidate {
    pub tier: u8,
    pub placement: Placement,
}

/// Every way to give each role one of these GPUs, those that use the fewest first.
fn spreads(gpus: &[DeviceIndex]) -> Vec<Assignment> {
    let mut spreads = Vec::new();
    for &denoiser in gpus {
        for &text_encoder in gpus {
            spreads.extend(gpus.iter().map(|&vae| assign(denoiser, text_encoder, vae)));
        }
    }
    spreads.sort_by_key(|spread| {
        BTreeSet::from([&spread.denoiser, &spread.text_encoder, &spread.vae]).len()
    });
    spreads
}

/// The denoiser's layers, and then also the text encoder's, across more and more GPUs.
fn layer_splits(gpus: &[DeviceIndex], roomiest: DeviceIndex) -> Vec<Assignment> {
    let mut splits = Vec::new();
    for count in 2..=gpus.len() {
        let mut split = assign(roomiest, roomiest, roomiest);
        split.denoiser = gpus[..count].to_vec();
        splits.push(split.clone());
        split.text_encoder = gpus[..count].to_vec();
        splits.push(split);
    }
    splits
}

/// The modules that lose least by it go to the CPU first.
fn partly_on_cpu(gpu: DeviceIndex) -> [Assignment; 6] {
    [
        assign(gpu, CPU, gpu),
        assign(gpu, gpu, CPU),
        assign(gpu, CPU, CPU),
        assign(CPU, gpu, gpu),
        assign(CPU, CPU, gpu),
        assign(CPU, gpu, CPU),
    ]
}

/// The ways to run the VAE, from whole to the smallest tiles. Time is cut before space.
fn vae_tilings(workload: &Workload) -> Vec<Strategy> {
    let in_time = Strategy {
        temporal_tiling: workload.has_temporal_choice,
        ..Strategy::default()
    };
    let mut tilings = vec![Strategy::default(), in_time];
    tilings.dedup();
    let sizes = TILE_SIZES
        .into_iter()
        .filter(|&size| (size as usize) < workload.tileable_side);
    tilings.extend(sizes.map(|size| Strategy {
        vae_tile_size: Some(size),
        ..in_time
    }));
    tilings
}

fn with_upscaler_tiles(tiling: Strategy, workload: &Workload) -> impl Iterator<Item = Strategy> {
    let sizes = UPSCALER_TILE_SIZES
        .into_iter()
        .filter(|&size| (size as usize) < workload.upscaled_side);
    [None]
        .into_iter()
        .chain(sizes.map(Some))
        .map(move |upscale_tile_size| Strategy {
            upscale_tile_size,
            ..tiling
        })
}

/// A placement may come up more than once.
///
/// `workload` is the job's under the default strategy. `budgets` rank the GPUs.
pub(super) fn candidates(
    machine: &Machine,
    spec: &PlacementSpec,
    workload: &Workload,
    budgets: &[u64],
) -> Vec<Candidate> {
    let vae_tilings = vae_tilings(workload);
    let tilings = |range: Range<usize>| {
        let chosen = vae_tilings.iter().take(range.end).skip(range.start);
        Vec::from_iter(chosen.flat_map(|&tiling| with_upscaler_tiles(tiling, workload)))
    };
    let whole = &tilings(0..1);
    let tiled = &tilings(1..2);
    let whole_or_tiled = &tilings(0..2);
    let any_tiling = tilings(0..vae_tilings.len());

    let mut list = CandidateList {
        machine,
        spec,
        workload,
        budgets,
        fills: machine.fills(),
        weight_bytes: weight_bytes(workload),
        candidates: Vec::new(),
    };
    let gpus = machine.gpus();
    if let Some(&first) = gpus.first() {
        // Three roles use at most three GPUs.
        let mut by_budget = gpus.clone();
        by_budget.sort_by_key(|&gpu| Reverse(budgets[gpu]));
        by_budget.truncate(3);
        let roomiest = by_budget[0];
        let spreads = spreads(&by_budget);
        list.add(1, &[assign(first, first, first)], &[RESIDENT], whole);
        list.add(2, &spreads, &[RESIDENT], whole);
        list.add(3, &spreads, &[RESIDENT], tiled);
        list.add(4, &spreads, &[TIME_SHARED], whole);
        list.add(5, &spreads, &[TIME_SHARED], tiled);
        list.add(
            6,
            &layer_splits(&gpus, roomiest),
            &[RESIDENT, TIME_SHARED],
            whole_or_tiled,
        );
        list.add(7, &spreads[..1], &STREAMED, &any_tiling);
        let any_offload = [&[RESIDENT, TIME_SHARED][..], &STREAMED].concat();
        for assignment in partly_on_cpu(roomiest) {
            list.add(8, &[assignment], &any_offload, &any_tiling);
        }
    }
    list.add(8, &[assign(CPU, CPU, CPU)], &ON_CPU, &any_tiling);
    list.candidates
}

/// That of each module's largest graph.
fn weight_bytes(workload: &Workload) -> BTreeMap<Module, u64> {
    let mut modules = BTreeMap::new();
    for graph in workload.phases.iter().flat_map(|phase| &phase.graphs) {
        let weights: HashMap<_, _> = graph
            .weights()
            .map(|w| (w.id(), w.byte_len() as u64))
            .collect();
        let bytes: &mut u64 = modules.entry(graph.module).or_default();
        *bytes = weights.values().sum::<u64>().max(*bytes);
    }
    modules
}

struct CandidateList<'a> {
    machine: &'a Machine,
    spec: &'a PlacementSpec,
    workload: &'a Workload,
    budgets: &'a [u64],
    fills: Vec<f64>,
    weight_bytes: BTreeMap<Module, u64>,
    candidates: Vec<Candidate>,
}

impl CandidateList<'_> {
    fn add(
        &mut self,
        tier: u8,
        assignments: &[Assignment],
        offloads: &[Offload],
        tilings: &[Strategy],
    ) {
        let sequential: &[bool] = match (self.workload.has_cfg_choice, self.spec.sequential_cfg) {
            (false, _) => &[false],
            (true, false) => &[false, true],
            (true, true) => &[true],
        };
        for &tiling in tilings {
            for &offload in offloads {
                for assignment in assignments {
                    for &sequential_cfg in sequential {
                        let strategy = Strategy {
                            sequential_cfg,
                            ..tiling
                        };
                        for &fill in &self.fills {
                            let placement = self.placement(assignment, offload, strategy, fill);
                            self.candidates.push(Candidate { tier, placement });
                        }
                    }
                }
            }
        }
    }

    /// A candidate, with what the user has fixed in place of its own choices.
    fn placement(
        &self,
        assignment: &Assignment,
        offload: Offload,
        strategy: Strategy,
        fill: f64,
    ) -> Placement {
        let spec = self.spec;
        let mut modules: BTreeMap<Module, ModulePlacement> = BTreeMap::new();
        for module in Module::all() {
            let role = module.role();
            let leader = module.follows().map(|leader| &modules[&leader]);
            let devices = self
                .fixed_devices(module)
                .or(leader.map(|leader| leader.devices.clone()));
            let devices = devices.unwrap_or_else(|| assignment.get(role).clone());
            let is_on_cpu = devices == [CPU];
            let planned = match (leader, *offload.params.get(role)) {
                (Some(leader), _) => leader.params,
                (None, Device) if spec.stream_layers && role != Role::Vae => Disk,
                (None, Device) if is_on_cpu && role == Role::TextEncoder => Disk,
                (None, params) => params,
            };
            // The flags cannot keep one module on the CPU unstreamed while others stream.
            let params = match spec.params.get(&module).copied().unwrap_or(planned) {
                Device if is_on_cpu => Cpu,
                params => params,
            };
            let shares = match leader.filter(|leader| leader.devices == devices) {
                Some(leader) => leader.shares.clone(),
                None if devices.len() == 1 => vec![1],
                None => {
                    let bytes = self.weight_bytes.get(&module).copied().unwrap_or(0);
                    self.machine.shares(&devices, self.budgets, bytes, fill)
                }
            };
            modules.insert(
                module,
                ModulePlacement {
                    devices,
                    shares,
                    params,
                },
            );
        }
        Placement {
            modules,
            stream_layers: spec.stream_layers || (offload.stream_layers && spec.params.is_empty()),
            strategy,
        }
    }

    fn fixed_devices(&self, module: Module) -> Option<Vec<DeviceIndex>> {
        if let Some(ids) = self.spec.backend.get(&module) {
            return ids.iter().map(|&id| self.machine.index_of(id)).collect();
        }
        let mut surfaces = self.workload.surfaces.iter();
        let uses_texture = surfaces.any(|(graph, _)| graph.module == module);
        Some(vec![self.machine.texture_device.filter(|_| uses_texture)?])
    }
}

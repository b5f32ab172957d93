//! The fit planner: it chooses the first placement that fits, and describes it.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::candidate::{CPU, Placement};
use super::fit::{DeviceFit, Fit, ModuleFit};
use super::machine::Machine;
use super::measure::{Usage, measure};
use super::spec::{ParamsBackend, PlacementSpec};
use super::tiers::{Candidate, candidates};
use super::workloads::Workloads;
use crate::error::Result;
use crate::plan::{Module, Strategy, Workload};

/// The RAM that an engine takes before it runs anything.
#[derive(Clone, Copy)]
pub(crate) struct BaseMemory {
    pub bytes: u64,
    /// What it has taken already, and so is missing from the system's available memory.
    pub held_bytes: u64,
}

impl BaseMemory {
    pub fn held(bytes: u64) -> Self {
        Self {
            bytes,
            held_bytes: bytes,
        }
    }
}

pub(super) struct Decision {
    pub placement: Placement,
    pub workload: Rc<Workload>,
    pub usage: Usage,
    pub fit: Fit,
}

struct Measured {
    candidate: Candidate,
    workload: Rc<Workload>,
    usage: Usage,
    /// The bytes by which the devices pass their budgets, in all.
    shortfall: u64,
}

pub(super) struct Planner<'a> {
    pub machine: &'a Machine,
    pub workloads: &'a Workloads<'a>,
    pub base_ram: u64,
    pub budgets: &'a [u64],
}

impl Machine {
    /// Settles which devices a job can have.
    pub(super) fn prepare(&self, workloads: &Workloads) -> Result<()> {
        self.stop_lost_devices();
        self.give_up_failed(&*workloads.get(self.spec.first_strategy())?)
    }

    /// The placement that a job would get now.
    pub fn fit(&self, workloads: &Workloads, base: BaseMemory) -> Result<Fit> {
        self.prepare(workloads)?;
        let budgets = &self.budgets(&self.free_bytes(base.held_bytes)?);
        let planner = Planner {
            machine: self,
            workloads,
            base_ram: base.bytes,
            budgets,
        };
        Ok(planner.decide()?.fit)
    }
}

impl PlacementSpec {
    fn first_strategy(&self) -> Strategy {
        Strategy {
            sequential_cfg: self.sequential_cfg,
            ..Strategy::default()
        }
    }
}

impl Planner<'_> {
    /// Fails only if every placement is past some device's limits.
    pub fn decide(&self) -> Result<Decision> {
        let spec = &self.machine.spec;
        let best = self.search(spec)?;
        let fits = best.as_ref().is_some_and(|best| best.shortfall == 0);
        let mut alternative = None;
        if !fits && spec.fixes_placement() {
            let free_choice = PlacementSpec {
                sequential_cfg: spec.sequential_cfg,
                ..PlacementSpec::default()
            };
            let other = self
                .search(&free_choice)?
                .filter(|other| other.shortfall == 0);
            alternative = other.map(|other| self.args(&other.candidate.placement, &other.usage));
        }
        let Some(best) = best else {
            let workload = self.workloads.get(spec.first_strategy())?;
            for gpu in self.machine.gpus() {
                self.machine.check_kernels(gpu, &workload)?;
            }
            return Err(Fit {
                alternative,
                ..Fit::default()
            }
            .error());
        };
        Ok(Decision {
            fit: Fit {
                alternative,
                ..self.describe(&best)
            },
            placement: best.candidate.placement,
            workload: best.workload,
            usage: best.usage,
        })
    }

    /// The first candidate that fits, or else the one that comes closest.
    fn search(&self, spec: &PlacementSpec) -> Result<Option<Measured>> {
        let first_workload = self.workloads.get(spec.first_strategy())?;
        let mut best: Option<Measured> = None;
        let mut tried = Vec::new();
        for candidate in candidates(self.machine, spec, &first_workload, self.budgets) {
            if tried.contains(&candidate.placement) {
                continue;
            }
            tried.push(candidate.placement.clone());
            let workload = self.workloads.get(candidate.placement.strategy)?;
            let Some(usage) = measure(self.machine, &workload, &candidate.placement, self.base_ram)
            else {
                continue;
            };
            let devices = usage.devices.iter().zip(self.budgets);
            let shortfall = devices
                .map(|(device, &budget)| device.peak.saturating_sub(budget))
                .sum();
            if best.as_ref().is_none_or(|best| shortfall < best.shortfall) {
                best = Some(Measured {
                    candidate,
                    workload,
                    usage,
                    shortfall,
                });
            }
            if shortfall == 0 {
                break;
            }
        }
        Ok(best)
    }

    fn name(&self, device: usize) -> String {
        self.machine.devices[device].info.name.clone()
    }

    fn describe(&self, measured: &Measured) -> Fit {
        let Measured {
            candidate, usage, ..
        } = measured;
        let placement = &candidate.placement;
        let mut modules = Vec::new();
        for (&location, module) in &usage.modules {
            modules.push(ModuleFit {
                module: location.module.to_string(),
                device: self.name(location.device),
                params: params_name(placement, location.module, self.name(location.device)),
                streamed: placement.is_streamed(location),
                weight_bytes: module.weight_bytes,
                work_bytes: module.work_bytes,
            });
        }
        let mut devices = Vec::new();
        for (index, device) in usage.devices.iter().enumerate() {
            if device.peak > 0 {
                devices.push(DeviceFit {
                    name: self.name(index),
                    peak_bytes: device.peak,
                    budget_bytes: self.budgets[index],
                });
            }
        }
        Fit {
            fits: measured.shortfall == 0,
            tier: effective_tier(candidate, usage),
            modules,
            devices,
            vae_tile_size: placement.strategy.vae_tile_size,
            temporal_tiling: placement.strategy.temporal_tiling,
            upscale_tile_size: placement.strategy.upscale_tile_size,
            sequential_cfg: placement.strategy.sequential_cfg,
            args: self.args(placement, usage),
            alternative: None,
        }
    }

    fn args(&self, placement: &Placement, usage: &Usage) -> Vec<String> {
        let modules: BTreeSet<Module> = usage
            .modules
            .keys()
            .map(|location| location.module)
            .collect();
        let mut backends = Vec::new();
        let mut params_backends = Vec::new();
        for module in modules {
            let devices = placement.modules[&module].devices.iter();
            let names = devices
                .map(|&device| self.name(device))
                .collect::<Vec<_>>()
                .join("&");
            backends.push(format!("{module}={names}"));
            params_backends.push(format!(
                "{module}={}",
                params_name(placement, module, names)
            ));
        }
        let mut args = vec![
            "--backend".into(),
            backends.join(","),
            "--params-backend".into(),
            params_backends.join(","),
        ];
        if placement.stream_layers {
            args.push("--stream-layers".into());
        }
        if placement.strategy.sequential_cfg {
            args.push("--sequential-cfg".into());
        }
        if let Some(side) = placement.strategy.vae_tile_size {
            args.extend([
                "--vae-tiling".into(),
                "--vae-tile-size".into(),
                format!("{side}x{side}"),
            ]);
        }
        if placement.strategy.temporal_tiling {
            args.push("--temporal-tiling".into());
        }
        if let Some(side) = placement.strategy.upscale_tile_size {
            args.extend(["--upscale-tile-size".into(), side.to_string()]);
        }
        args
    }
}

fn params_name(placement: &Placement, module: Module, own_device: String) -> String {
    match placement.modules[&module].params {
        ParamsBackend::Device => own_device,
        ParamsBackend::Cpu => "cpu".into(),
        ParamsBackend::Disk => "disk".into(),
    }
}

/// What a user has fixed can turn an early tier's candidate into a later one's.
fn effective_tier(candidate: &Candidate, usage: &Usage) -> u8 {
    let placement = &candidate.placement;
    let modules = || placement.modules.values();
    if usage.modules.keys().any(|location| location.device == CPU) {
        8
    } else if placement.stream_layers {
        7
    } else if modules().any(|module| module.devices.len() > 1) {
        6
    } else if modules().all(|module| module.params == ParamsBackend::Device) {
        candidate.tier.min(3)
    } else if placement.strategy.vae_tile_size.is_some() || placement.strategy.temporal_tiling {
        5
    } else {
        4
    }
}

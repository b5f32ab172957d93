//! One job's placement, which is planned again when the budget changes or an allocation fails.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use super::bound_graph::{BoundGraph, Lease};
use super::candidate::{CPU, DeviceIndex};
use super::fit::Fit;
use super::machine::Machine;
use super::measure::DeviceUsage;
use super::planner::{BaseMemory, Decision, Planner};
use super::workloads::Workloads;
use crate::error::{Error, Result};
use crate::exec::{Created, JobContext, OpTime, Residency};
use crate::progress::{Monitor, lock};
use crate::weights::LoraStrength;

/// After a failed allocation, a device is planned for with this share of its last peak.
const BACKOFF: f64 = 0.8;

/// What a job has of each device.
struct Limits {
    /// The RAM that was free when it was first planned.
    free_ram: Option<u64>,
    /// What failed allocations have left of each device.
    ceilings: Vec<u64>,
    /// That of the budgets that it was last planned for.
    budget_version: u64,
}

/// What a job took of the machine.
pub(crate) struct RouterReport {
    pub fit: Fit,
    pub gpu_peaks: Vec<(String, u64)>,
    pub created: Created,
    pub ops: Vec<OpTime>,
}

/// The [`Runtime`](crate::plan::Runtime) of the real devices.
pub(crate) struct Router<'a> {
    pub(super) machine: &'a Machine,
    pub job: JobContext<'a>,
    pub(super) decision: RefCell<Rc<Decision>>,
    pub(super) bound_graphs: RefCell<Vec<Weak<RefCell<BoundGraph>>>>,
    pub adapter_strengths: Vec<f32>,
    /// Gives all mapped weights' pages back.
    pub release_pages: &'a dyn Fn(),
    workloads: &'a Workloads<'a>,
    base: BaseMemory,
    limits: RefCell<Limits>,
}

/// Decides, makes room, and checks the kernels, until those that are chosen all work.
fn plan(
    machine: &Machine,
    workloads: &Workloads,
    base: BaseMemory,
    limits: &mut Limits,
    job: &JobContext,
) -> Result<Rc<Decision>> {
    let mut has_emptied = false;
    'planning: loop {
        let (decision, budgets) = job
            .monitor
            .uncounted(|| decide(machine, workloads, base, limits))?;
        machine.forget_dropped_graphs();
        let scheduling = lock(&machine.settings).scheduling;
        let usages = &decision.usage.devices;
        for (index, (device, usage)) in machine.devices.iter().zip(usages).enumerate() {
            if !usage.parts.is_empty() {
                match job.monitor.uncounted(|| machine.executor(index)) {
                    Ok(executor) => executor.set_scheduling(scheduling),
                    Err(error) => {
                        machine.give_up(index, error)?;
                        continue 'planning;
                    }
                }
            }
            let mut spare = budgets[index] - usage.peak;
            if device.info.shares_memory {
                spare = spare.min(budgets[CPU] - usages[CPU].peak);
            }
            job.monitor
                .uncounted(|| machine.make_room(index, usage, budgets[index], spare));
            match machine.self_check(index, usage, job) {
                Ok(true) => continue,
                Ok(false) => {}
                // What earlier requests have left may leave no room for a check.
                Err(Error::OutOfMemory { .. }) if !has_emptied => {
                    machine.make_room(index, &DeviceUsage::default(), budgets[index], 0);
                    has_emptied = true;
                }
                Err(error) => return Err(error),
            }
            continue 'planning;
        }
        log_placement(machine, &decision.fit);
        return Ok(Rc::new(decision));
    }
}

/// A placement that fits, and the budgets that it was made for.
fn decide(
    machine: &Machine,
    workloads: &Workloads,
    base: BaseMemory,
    limits: &mut Limits,
) -> Result<(Decision, Vec<u64>)> {
    machine.prepare(workloads)?;
    limits.budget_version = lock(&machine.settings).budget_version;
    let mut free = machine.free_bytes(base.held_bytes)?;
    free[CPU] = *limits.free_ram.get_or_insert(free[CPU]);
    let mut budgets = machine.budgets(&free);
    for (budget, &ceiling) in budgets.iter_mut().zip(&limits.ceilings) {
        *budget = ceiling.min(*budget);
    }
    let planner = Planner {
        machine,
        workloads,
        base_ram: base.bytes,
        budgets: &budgets,
    };
    let decision = planner.decide()?;
    decision.fit.check()?;
    Ok((decision, budgets))
}

fn log_placement(machine: &Machine, fit: &Fit) {
    tracing::info!("placement: {}", fit.args.join(" "));
    if fit.vae_tile_size.is_some() {
        tracing::warn!("the VAE runs in tiles, since the whole picture does not fit in memory");
    }
    if fit.temporal_tiling {
        tracing::warn!(
            "the VAE runs in tiles of time, since the whole video does not fit in memory"
        );
    }
    if fit.tier == 8 && !machine.gpus().is_empty() && machine.spec.backend.is_empty() {
        tracing::warn!("the GPU has too little memory, so some of the work runs on the CPU");
    }
}

impl<'a> Router<'a> {
    /// Plans the whole job, so that it never runs out of memory after its last step.
    pub fn new(
        machine: &'a Machine,
        workloads: &'a Workloads<'a>,
        base: BaseMemory,
        monitor: &'a Monitor,
    ) -> Result<Self> {
        lock(&machine.parts).new_graphs = 0;
        let mut limits = Limits {
            free_ram: None,
            ceilings: vec![u64::MAX; machine.devices.len()],
            budget_version: 0,
        };
        let job = JobContext::new(monitor);
        let decision = plan(machine, workloads, base, &mut limits, &job)?;
        for executor in machine.devices.iter().filter_map(|device| device.started()) {
            executor.tracker().take_peak();
            executor.tracker().take_created();
        }
        Ok(Self {
            machine,
            job,
            decision: RefCell::new(decision),
            bound_graphs: RefCell::default(),
            adapter_strengths: LoraStrength::by_adapter(&[]),
            release_pages: &|| (),
            workloads,
            base,
            limits: RefCell::new(limits),
        })
    }

    pub(super) fn decision(&self) -> Rc<Decision> {
        self.decision.borrow().clone()
    }

    /// The [cost](crate::plan::Graph::cost) of the job as it is planned.
    pub fn planned_cost(&self) -> f64 {
        self.decision().workload.cost
    }

    pub(super) fn follow_budget(&self) -> Result<()> {
        if self.limits.borrow().budget_version == lock(&self.machine.settings).budget_version {
            return Ok(());
        }
        self.replan()
    }

    pub(super) fn back_off(&self, device: DeviceIndex) -> Result<()> {
        let name = &self.machine.devices[device].info.name;
        tracing::warn!("{name} failed an allocation, so the work is planned again with less");
        let peak = self.decision().usage.devices[device].peak;
        self.limits.borrow_mut().ceilings[device] = (peak as f64 * BACKOFF) as u64;
        self.replan()
    }

    fn replan(&self) -> Result<()> {
        for bound in self.bound_graphs.borrow().iter().filter_map(Weak::upgrade) {
            bound.borrow_mut().suspend()?;
        }
        let limits = &mut self.limits.borrow_mut();
        let decision = plan(self.machine, self.workloads, self.base, limits, &self.job)?;
        self.decision.replace(decision);
        if self.machine.has_ram_budget() {
            (self.release_pages)();
        }
        Ok(())
    }

    /// Brings in the weights that are to stay, and compiles the graphs whose executables are.
    pub fn preload(&self) -> Result<()> {
        let decision = self.decision();
        for placed in decision
            .usage
            .devices
            .iter()
            .flat_map(|device| &device.parts)
        {
            let residency = placed.key.residency;
            if residency.device == Residency::Resident {
                Lease::new(self.machine, &decision, &placed.part, placed.key, &self.job)?.end();
            }
            if residency.host == Residency::Resident {
                for weight in placed.part.graph.weights() {
                    weight.prefault(self.job.monitor)?;
                }
            }
        }
        Ok(())
    }

    pub fn report(&self) -> RouterReport {
        let mut report = RouterReport {
            fit: self.decision().fit.clone(),
            gpu_peaks: Vec::new(),
            created: Created::default(),
            ops: std::mem::take(&mut *lock(&self.job.profile)).sorted(),
        };
        report.created.graphs = lock(&self.machine.parts).new_graphs;
        for (index, device) in self.machine.devices.iter().enumerate() {
            let Some(executor) = device.started() else {
                continue;
            };
            report.created += executor.tracker().take_created();
            if index != CPU {
                report
                    .gpu_peaks
                    .push((device.info.name.clone(), executor.tracker().take_peak()));
            }
        }
        report
    }
}

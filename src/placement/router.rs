//! Sending one job's plans to their devices, and planning again when the budget changes or an allocation fails.

use std::cell::{Ref, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use super::choice::{Route, parts};
use super::fit::{Decision, Fit, decide};
use super::machine::Machine;
use crate::error::{Error, Result};
use crate::exec::{Stay, Storage, Watch};
use crate::ops::Array;
use crate::plan::{Device, Io, Module, Plan, Session, Workload};
use crate::progress::{Monitor, lock};

/// After a failed allocation a device is planned for with this share of what it was promised.
const RETREAT: f64 = 0.8;

/// The RAM that an engine takes before it runs anything.
#[derive(Clone, Copy)]
pub(crate) struct Base {
    pub bytes: u64,
    /// Whether it has taken them already.
    pub taken: bool,
}

struct State {
    workload: Workload,
    decision: Decision,
    /// The RAM that was free when the job began, and what failed allocations have left of each device.
    ram: u64,
    ceilings: Vec<u64>,
    epoch: u64,
}

pub(crate) struct Router<'a> {
    machine: &'a Machine,
    pub watch: Watch<'a>,
    base: Base,
    /// Gives all mapped weights' pages back.
    release: &'a dyn Fn(),
    state: RefCell<Option<State>>,
}

impl Machine {
    /// The plan that a workload would get now.
    pub fn fit(&self, workload: &Workload, base: Base) -> Result<Fit> {
        let free = self.free(if base.taken { base.bytes } else { 0 })?;
        decide(self, workload, base.bytes, &self.budgets(&free)).map(|decision| decision.fit)
    }
}

impl<'a> Router<'a> {
    pub fn new(machine: &'a Machine, monitor: &'a Monitor, base: Base, release: &'a dyn Fn()) -> Self {
        machine.slots.iter().filter_map(|slot| slot.started()).for_each(|executor| _ = executor.take_peak());
        Self { machine, watch: Watch::new(monitor), base, release, state: RefCell::default() }
    }

    /// The last plan, and the most that each card has held.
    pub fn report(&self) -> (Fit, Vec<(String, u64)>) {
        let peaks = self.machine.slots[1..]
            .iter()
            .filter_map(|slot| Some((slot.info.name.clone(), slot.started()?.take_peak())));
        (self.state().map(|state| state.decision.fit.clone()).unwrap_or_default(), peaks.collect())
    }

    /// Brings in the weights that are to stay.
    pub fn preload(&self) -> Result<()> {
        let State { workload, decision: Decision { choice, .. }, .. } = &*self.state()?;
        for plan in workload.variants[choice.variant].phases.iter().flat_map(|phase| &phase.plans) {
            for (home, part) in parts(plan, &choice.route(plan)) {
                let storage = choice.storage(home);
                let on_card = home.1 > 0 && storage.card == Stay::Always;
                if on_card || storage.pages == Stay::Always {
                    self.machine.executor(if on_card { home.1 } else { 0 })?.preload(
                        &part,
                        storage,
                        self.watch.monitor,
                    )?;
                }
            }
        }
        Ok(())
    }

    fn state(&self) -> Result<Ref<'_, State>> {
        Ref::filter_map(self.state.borrow(), Option::as_ref)
            .map_err(|_| Error::Worker("a plan came unannounced".into()))
    }

    /// Decides, and makes room. `ram` is read anew if it is not given.
    fn plan(&self, workload: Workload, ram: Option<u64>, ceilings: Vec<u64>) -> Result<()> {
        let (machine, dials) = (self.machine, lock(&self.machine.dials).clone());
        let mut free = machine.free(if self.base.taken { self.base.bytes } else { 0 })?;
        free[0] = ram.unwrap_or(free[0]);
        let budgets: Vec<u64> =
            machine.budgets(&free).iter().zip(&ceilings).map(|(budget, ceiling)| *budget.min(ceiling)).collect();
        let decision = decide(machine, &workload, self.base.bytes, &budgets)?;
        decision.fit.check()?;
        let Decision { measure, fit, .. } = &decision;
        tracing::info!("placement: {}", fit.args.join(" "));
        if fit.vae_tile_size.is_some() {
            tracing::warn!("the VAE runs in tiles, since the whole picture does not fit in memory");
        }
        if machine.home().name != "cpu" && fit.tier == 8 && machine.wishes.backend.iter().all(Option::is_none) {
            tracing::warn!("the card has too little memory, so some of the work runs on the CPU");
        }
        for (slot, &peak) in measure.peaks.iter().enumerate() {
            if let Some(executor) = if peak > 0 { Some(machine.executor(slot)?) } else { machine.slots[slot].started() }
            {
                let ram_left =
                    if machine.slots[slot].info.shares_memory { budgets[0] - measure.peaks[0] } else { u64::MAX };
                executor.limit(budgets[slot], &measure.kept[slot], ram_left.min(budgets[slot] - peak));
                executor.schedule(dials.scheduling);
            }
        }
        if machine.caps_ram() {
            (self.release)();
        }
        *self.state.borrow_mut() = Some(State { workload, decision, ram: free[0], ceilings, epoch: dials.epoch });
        Ok(())
    }

    /// Plans again if the budget has changed, or if a device has `failed` an allocation.
    fn refresh(&self, failed: Option<usize>) -> Result<()> {
        if failed.is_none() && self.state()?.epoch == lock(&self.machine.dials).epoch {
            return Ok(());
        }
        let Some(State { workload, decision, ram, mut ceilings, .. }) = self.state.take() else {
            return self.state().map(drop);
        };
        failed
            .into_iter()
            .for_each(|device| ceilings[device] = (decision.measure.peaks[device] as f64 * RETREAT) as u64);
        self.watch.monitor.uncounted(|| self.plan(workload, Some(ram), ceilings))
    }
}

impl Device for Router<'_> {
    fn expect(&self, workload: Workload) -> Result<()> {
        let ceilings =
            self.state.take().map_or_else(|| vec![u64::MAX; self.machine.slots.len()], |state| state.ceilings);
        self.watch.monitor.uncounted(|| self.plan(workload, None, ceilings))
    }

    fn tile(&self) -> Option<u32> {
        self.state().ok()?.decision.fit.vae_tile_size
    }

    fn start(&self, plan: Plan) -> Result<Box<dyn Session + '_>> {
        Ok(Box::new(Routed { router: self, plan: Arc::new(plan), tile: self.tile(), placed: None, parts: Vec::new() }))
    }
}

/// A plan whose parts are started when it is first run, and again whenever its placement has changed.
struct Routed<'a> {
    router: &'a Router<'a>,
    plan: Arc<Plan>,
    tile: Option<u32>,
    placed: Option<(Route, [Storage; 2])>,
    parts: Vec<(usize, Arc<Plan>, Box<dyn Session + 'a>)>,
}

impl Routed<'_> {
    /// An error comes with the device that gave it.
    fn attempt(&mut self, io: Io) -> Result<Vec<Array>, (usize, Error)> {
        let (router, plan) = (self.router, &self.plan);
        let choice = router.state().map_err(|error| (0, error))?.decision.choice.clone();
        let stored = |module: Module| choice.storage((module, choice.devices[module as usize][0]));
        let placed = (choice.route(plan), [plan.module, Module::ControlNet].map(stored));
        if self.placed.as_ref() != Some(&placed) {
            (self.placed, self.parts) = (None, Vec::new());
            for (home, part) in parts(plan, &placed.0) {
                let started = router
                    .machine
                    .executor(home.1)
                    .and_then(|executor| executor.start(part.clone(), choice.storage(home), &router.watch));
                self.parts.push((home.1, part, started.map_err(|error| (home.1, error))?));
            }
            self.placed = Some(placed);
        }
        match &mut self.parts[..] {
            [(device, part, session)] if Arc::ptr_eq(part, plan) => {
                return session.step(io).map_err(|error| (*device, error));
            }
            _ if io.from.or(io.to).is_some() => return Err((0, Error::no_surface())),
            _ => {}
        }
        let mut values: HashMap<_, _> =
            plan.inputs.iter().copied().zip(io.inputs.iter().map(|&array| array.clone())).collect();
        for (device, part, session) in &mut self.parts {
            let outputs = session.run(&part.inputs.iter().map(|input| &values[input]).collect::<Vec<_>>());
            values.extend(part.outputs.iter().copied().zip(outputs.map_err(|error| (*device, error))?));
        }
        Ok(plan.outputs.iter().map(|output| values[output].clone()).collect())
    }
}

impl Session for Routed<'_> {
    fn step(&mut self, io: Io) -> Result<Vec<Array>> {
        self.router.refresh(None)?;
        loop {
            if self.plan.module == Module::Vae && self.tile != self.router.tile() {
                return Err(Error::Interrupted);
            }
            match self.attempt(io) {
                Err((device, lack @ Error::OutOfMemory { .. })) => {
                    (self.placed, self.parts) = (None, Vec::new());
                    tracing::warn!(
                        "{} failed an allocation, so the work is planned again with less",
                        self.router.machine.slots[device].info.name
                    );
                    self.router.refresh(Some(device)).map_err(|_| lack)?;
                }
                other => return other.map_err(|(_, error)| error),
            }
        }
    }
}

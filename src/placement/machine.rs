//! The devices that one engine may use, and how much of each.

use std::sync::{Arc, Mutex, OnceLock};

use super::devices::{DeviceInfo, DeviceKind, Named, absent, best_cards};
use super::spec::{CPU, Figures, Name, Wishes};
use crate::error::{Error, Result};
use crate::exec::cpu::{self, Cpu};
use crate::exec::{Card, Executor, Hardware, Manner, Sizing};
use crate::pace::Scheduling;
use crate::progress::lock;

/// What is left of every card's free memory, whatever its budget, for the driver and the desktop.
const RESERVE: u64 = 512 << 20;

/// A user's say in where things go.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub backend: String,
    pub params_backend: String,
    pub max_vram: String,
    pub stream_layers: bool,
    /// Another machine's devices, to plan for.
    pub devices: Option<String>,
    pub manner: Manner,
    #[cfg(feature = "cuda")]
    pub cuda_host: Option<crate::exec::cuda::CudaHost>,
    #[cfg(feature = "wgpu")]
    pub wgpu_host: Option<crate::exec::wgpu::WgpuHost>,
}

impl Options {
    /// The cards that the host lends.
    fn lent(&self) -> Result<Vec<Named>> {
        let lent: [Option<Result<Named>>; _] = [
            #[cfg(feature = "wgpu")]
            self.wgpu_host.as_ref().map(|host| {
                let (ordinal, adapter) = crate::exec::wgpu::Adapter::of(host)?;
                Ok(((DeviceKind::of_api(host.api()), ordinal), Box::new(adapter) as _))
            }),
            #[cfg(feature = "cuda")]
            self.cuda_host.as_ref().map(|host| {
                crate::exec::cuda::Found::of(host)
                    .map(|(ordinal, card)| ((DeviceKind::Cuda, ordinal), Box::new(card) as _))
            }),
        ];
        lent.into_iter().flatten().collect()
    }
}

pub(super) struct Slot {
    pub name: Name,
    pub info: DeviceInfo,
    pub sizing: Arc<dyn Sizing>,
    /// `None` for the CPU, and for another machine's card.
    hardware: Option<Box<dyn Hardware>>,
    executor: OnceLock<Arc<dyn Executor>>,
}

impl Slot {
    fn real(name: Name, hardware: Box<dyn Hardware>, manner: Manner) -> Result<Self> {
        let info = DeviceInfo::of(name, hardware.card().map_err(|why| absent(name, why))?);
        Ok(Self {
            name,
            info,
            sizing: hardware.sizing(manner).into(),
            hardware: Some(hardware),
            executor: OnceLock::new(),
        })
    }

    fn imagined(name: Name, free: u64, manner: Manner) -> Result<Self> {
        let info = DeviceInfo::of(name, Card { free_memory: free, total_memory: free, ..Card::default() });
        Ok(Self { name, info, sizing: name.0.usual_sizing(manner)?, hardware: None, executor: OnceLock::new() })
    }

    pub fn started(&self) -> Option<&dyn Executor> {
        self.executor.get().map(|executor| &**executor)
    }
}

/// What may change while a job runs.
#[derive(Clone, Default)]
pub(super) struct Dials {
    pub figures: Figures,
    /// Counts the changes to the figures.
    pub epoch: u64,
    pub scheduling: Scheduling,
}

pub(crate) struct Machine {
    /// The CPU, and then the cards, the best first.
    pub(super) slots: Vec<Slot>,
    /// Its threads also check and convert weights, whatever runs the plans.
    pub cpu: Arc<Cpu>,
    pub(super) wishes: Wishes,
    pub(super) dials: Mutex<Dials>,
    /// The slot of the host's wgpu device.
    pub(super) surface: Option<usize>,
    /// The RAM of another machine.
    ram: Option<u64>,
    imagined: bool,
    manner: Manner,
}

impl Machine {
    /// A device that is named is never swapped for another. Naming none of the cards leaves the choice to [`best_cards`].
    pub fn new(options: &Options, threads: usize) -> Result<Self> {
        let (wishes, manner) =
            (Wishes::parse(&options.backend, &options.params_backend, options.stream_layers)?, options.manner);
        let (cpu, mut ram) = (Arc::new(Cpu::new(threads)?), None);
        let executor = OnceLock::from(cpu.clone() as Arc<dyn Executor>);
        let mut slots =
            vec![Slot { name: CPU, info: DeviceInfo::cpu(), sizing: cpu.clone(), hardware: None, executor }];
        let has = |slots: &[Slot], name: &Name| slots.iter().any(|slot| slot.name == *name);
        if let Some(devices) = &options.devices {
            for (name, free) in Figures::parse("devices", devices)?.0 {
                match name.zip(u64::try_from(free).ok()) {
                    Some((CPU, free)) => ram = Some(free),
                    Some((name, free)) if !has(&slots, &name) => slots.push(Slot::imagined(name, free, manner)?),
                    _ => {
                        return Err(Error::setting(
                            "devices",
                            "give each device once, with its free GiB, as in cuda0=8,cpu=32",
                        ));
                    }
                }
            }
            if let Some((kind, ordinal)) = wishes.named().into_iter().find(|name| !has(&slots, name)) {
                return Err(Error::setting(
                    "backend",
                    format!("{} is not among the devices that were given", kind.name(ordinal)),
                ));
            }
        } else {
            for (name, hardware) in options.lent()? {
                slots.push(Slot::real(name, hardware, manner)?);
            }
            for name in wishes.named() {
                if !has(&slots, &name) {
                    slots.push(Slot::real(name, name.0.find("backend", name.1)?, manner)?);
                }
            }
            if slots.len() == 1 && wishes.backend[..3].contains(&None) {
                slots.extend(
                    best_cards().into_iter().filter_map(|(name, hardware)| Slot::real(name, hardware, manner).ok()),
                );
            }
        }
        #[cfg(feature = "wgpu")]
        let surface = options.wgpu_host.as_ref().filter(|_| options.devices.is_none()).map(|_| 1);
        #[cfg(not(feature = "wgpu"))]
        let surface = None;
        let machine = Self {
            slots,
            cpu,
            wishes,
            dials: Mutex::default(),
            surface,
            ram,
            imagined: options.devices.is_some(),
            manner,
        };
        machine.set_max_vram(&options.max_vram).map(|()| machine)
    }

    pub fn set_max_vram(&self, text: &str) -> Result<()> {
        let figures = Figures::parse("max_vram", text)?;
        for &(name, _) in &figures.0 {
            match name.filter(|name| self.slot_of(*name).is_none()) {
                Some((kind, ordinal)) if self.imagined => {
                    return Err(Error::setting(
                        "max_vram",
                        format!("{} is not among the devices that were given", kind.name(ordinal)),
                    ));
                }
                Some((kind, ordinal)) => kind.find("max_vram", ordinal).map(drop)?,
                None => {}
            }
            if name.map_or(self.slots.len() == 1, |name| self.slot_of(name).is_none()) {
                tracing::warn!("a budget is given for a card that is not in use, and has no effect; cpu=N caps RAM");
            }
        }
        let mut dials = lock(&self.dials);
        (dials.figures, dials.epoch) = (figures, dials.epoch + 1);
        Ok(())
    }

    pub fn set_scheduling(&self, mode: Scheduling) {
        lock(&self.dials).scheduling = mode;
    }

    pub(super) fn slot_of(&self, name: Name) -> Option<usize> {
        self.slots.iter().position(|slot| slot.name == name)
    }

    fn home_slot(&self) -> usize {
        self.wishes.backend[0]
            .as_ref()
            .and_then(|names| self.slot_of(names[0]))
            .unwrap_or(usize::from(self.slots.len() > 1))
    }

    /// Where the denoiser runs if it fits.
    pub fn home(&self) -> &DeviceInfo {
        &self.slots[self.home_slot()].info
    }

    /// Starts the home device, so that its faults show before a model is read.
    pub fn start(&self) -> Result<()> {
        self.executor(self.home_slot()).map(drop)
    }

    pub(super) fn executor(&self, slot: usize) -> Result<&dyn Executor> {
        let Slot { hardware, executor, name, .. } = &self.slots[slot];
        if let Some(started) = executor.get() {
            return Ok(&**started);
        }
        let hardware =
            hardware.as_ref().ok_or_else(|| Error::setting("devices", "another machine's can only be planned for"))?;
        let started = hardware.start(self.manner).map_err(|why| absent(*name, why))?;
        Ok(&**executor.get_or_init(|| started.into()))
    }

    /// The streams that the next job's kernels go to.
    #[cfg(feature = "cuda")]
    pub fn cuda_streams(&self) -> Vec<usize> {
        self.slots.iter().filter_map(|slot| slot.started()?.stream()).collect()
    }

    /// The bytes that each device has for this engine, counting those that it holds there already. `held` are those in RAM.
    pub(super) fn free(&self, held: u64) -> Result<Vec<u64>> {
        let own = |slot: &Slot| slot.started().map_or(0, Executor::held);
        let shared: u64 = self.slots.iter().filter(|slot| slot.info.shares_memory).map(own).sum();
        let free = |slot: &Slot| match &slot.hardware {
            Some(hardware) => Ok(hardware.card()?.free_memory + own(slot)),
            None if slot.name == CPU => Ok(self.ram.unwrap_or_else(|| cpu::memory()[0].saturating_add(held + shared))),
            None => Ok(slot.info.free_memory),
        };
        self.slots.iter().map(free).collect()
    }

    pub(super) fn budgets(&self, free: &[u64]) -> Vec<u64> {
        let figures = &lock(&self.dials).figures;
        let budget = |(slot, &free): (&Slot, &u64)| {
            let most = free.saturating_sub(if slot.name.0 == DeviceKind::Cpu { 0 } else { RESERVE });
            match figures.of(slot.name).unwrap_or(0) {
                figure @ 1.. => most.min(figure as u64),
                spared => most.min(free.saturating_sub(spared.unsigned_abs())),
            }
        };
        self.slots.iter().zip(free).map(budget).collect()
    }

    /// Frees the weights that a lowered budget has no room for, when no job is running.
    pub fn trim(&self) -> Result<()> {
        for (slot, budget) in self.slots.iter().zip(self.budgets(&self.free(0)?)) {
            slot.started().iter().for_each(|executor| executor.limit(budget, &Default::default(), budget));
        }
        Ok(())
    }

    pub fn caps_ram(&self) -> bool {
        lock(&self.dials).figures.of(CPU).is_some()
    }
}

//! Finding this machine's devices.

use strum::IntoEnumIterator;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::error::{Error, Result};
use crate::exec::{Card, cpu};

/// A way of reaching devices. One card may be of several kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceKind {
    /// The processor.
    Cpu,
    /// NVIDIA's cards, through their driver.
    Cuda,
    /// Any vendor's, through Vulkan.
    Vulkan,
    /// Any vendor's, through Direct3D 12.
    D3d12,
    /// Apple's.
    Metal,
}

/// A device that an engine can run on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What [`EngineBuilder::backend`](crate::EngineBuilder::backend) calls it.
    pub name: String,
    /// How it is reached.
    pub kind: DeviceKind,
    /// Its make, and for a CPU the instructions that the kernels use on it.
    pub description: String,
    /// A card's PCI vendor id, or 0.
    pub vendor: u32,
    /// The version of a card's driver, where it reports one.
    pub driver: String,
    /// Whether it is a program that imitates a card.
    pub software: bool,
    /// Whether its memory is the host's RAM.
    pub shares_memory: bool,
    /// A CUDA card's multiprocessors, or the CPU's cores that this process may use, not counting hyper-threads. Otherwise 0.
    pub cores: usize,
    /// Bytes of memory that it has.
    pub total_memory: u64,
    /// Bytes of those that are free now.
    pub free_memory: u64,
}

impl DeviceInfo {
    /// The CPU. Unlike [`devices`], this does not start any card's driver.
    pub fn cpu() -> Self {
        let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
        let system = System::new_with_specifics(wanted.with_memory(MemoryRefreshKind::nothing().with_ram()));
        let brand = system.cpus().first().map_or("CPU", |cpu| cpu.brand().trim());
        let card = Card {
            name: format!("{brand}, {}", cpu::instruction_set()),
            shares_memory: true,
            processors: num_cpus::get_physical().min(num_cpus::get()),
            total_memory: system.total_memory(),
            free_memory: cpu::free_memory(),
            ..Card::default()
        };
        Self::of(DeviceKind::Cpu, 0, card)
    }

    pub(super) fn of(kind: DeviceKind, ordinal: usize, card: Card) -> Self {
        let Card {
            name: description,
            vendor,
            driver,
            software,
            shares_memory,
            processors: cores,
            total_memory,
            free_memory,
        } = card;
        let name = kind.name(ordinal);
        Self { name, kind, description, vendor, driver, software, shares_memory, cores, total_memory, free_memory }
    }
}

impl DeviceKind {
    pub(super) fn name(self, ordinal: usize) -> String {
        match self {
            Self::Cpu => self.to_string(),
            Self::D3d12 => format!("{self}_{ordinal}"),
            _ => format!("{self}{ordinal}"),
        }
    }

    /// This machine's devices of this kind, as [`devices`] lists them. No other kind's driver is started.
    pub fn devices(self) -> Vec<Result<DeviceInfo>> {
        let cards: Result<Vec<Result<Card>>> = match self {
            Self::Cpu => return vec![Ok(DeviceInfo::cpu())],
            #[cfg(feature = "cuda")]
            Self::Cuda => crate::exec::cuda::cards(),
            _ => Err(Error::Device("this build leaves it out".into())),
        };
        let blame = |name: String, why: Error| match why {
            Error::OldDriver(_) => Error::OldDriver(format!("{name}: {why}")),
            _ => Error::Device(format!("{name}: {why}")),
        };
        let describe = |(ordinal, card): (usize, Result<Card>)| {
            card.map(|card| DeviceInfo::of(self, ordinal, card)).map_err(|why| blame(self.name(ordinal), why))
        };
        match cards {
            Ok(cards) => cards.into_iter().enumerate().map(describe).collect(),
            Err(why) => vec![Err(blame(self.to_string(), why))],
        }
    }
}

/// This machine's devices. For a card or a kind of card that cannot be used, the entry is an error that says why:
/// "cuda: no NVIDIA driver found".
pub fn devices() -> Vec<Result<DeviceInfo>> {
    DeviceKind::iter().flat_map(DeviceKind::devices).collect()
}

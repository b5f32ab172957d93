//! Finding this machine's devices.

use std::sync::Arc;

use strum::IntoEnumIterator;
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use super::spec::{CPU, Name};
use crate::error::{Error, Result};
use crate::exec::{Card, Hardware, Manner, Sizing, cpu};

/// A kind's cards in the order of their numbers, or why each or all cannot be used.
type Cards = Result<Box<dyn Iterator<Item = Result<Box<dyn Hardware>>>>>;

pub(super) type Named = (Name, Box<dyn Hardware>);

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
        let system = System::new_with_specifics(wanted);
        let [free_memory, total_memory] = cpu::memory();
        let brand = system.cpus().first().map_or("CPU", |cpu| cpu.brand().trim());
        let card = Card {
            name: format!("{brand}, {}", cpu::instruction_set()),
            shares_memory: true,
            processors: num_cpus::get_physical().min(num_cpus::get()),
            total_memory,
            free_memory,
            ..Card::default()
        };
        Self::of(CPU, card)
    }

    pub(super) fn of((kind, ordinal): Name, card: Card) -> Self {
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

    #[cfg(feature = "wgpu")]
    fn api(self) -> Option<wgpu::Backend> {
        use wgpu::Backend::{Dx12, Metal, Vulkan};
        [None, None, Some(Vulkan), Some(Dx12), Some(Metal)][self as usize]
    }

    #[cfg(feature = "wgpu")]
    pub(super) fn of_api(api: wgpu::Backend) -> Self {
        Self::iter().find(|kind| kind.api() == Some(api)).unwrap_or(Self::Vulkan)
    }

    fn cards(self) -> Cards {
        #[cfg(feature = "cuda")]
        if self == Self::Cuda {
            return Ok(Box::new(crate::exec::cuda::cards()?.map(|card| Ok(Box::new(card?) as _))));
        }
        #[cfg(feature = "wgpu")]
        if let Some(api) = self.api() {
            return Ok(Box::new(
                crate::exec::wgpu::adapters(api)?.into_iter().map(|adapter| Ok(Box::new(adapter) as _)),
            ));
        }
        Err(Error::Device("this build leaves it out".into()))
    }

    /// The sizes on a card of this kind, without one.
    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(unused_variables))]
    pub(super) fn usual_sizing(self, manner: Manner) -> Result<Arc<dyn Sizing>> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda => Ok(Arc::new(crate::exec::cuda::Rules::new(manner))),
            #[cfg(feature = "wgpu")]
            Self::Vulkan | Self::D3d12 | Self::Metal => Ok(Arc::new(crate::exec::wgpu::Abilities::usual(manner))),
            _ => Err(Error::setting("devices", format!("this build leaves {self} out"))),
        }
    }

    /// A card that `setting` names.
    pub(super) fn find(self, setting: &'static str, ordinal: usize) -> Result<Box<dyn Hardware>> {
        self.cards().ok().and_then(|mut cards| cards.nth(ordinal)?.ok()).ok_or_else(|| {
            let known = self
                .devices()
                .into_iter()
                .map(|device| device.map_or_else(|why| why.to_string(), |device| device.name));
            let known = known.collect::<Vec<_>>().join("; ");
            Error::setting(
                setting,
                format!("there is no device {:?}; this machine has cpu; {known}", self.name(ordinal)),
            )
        })
    }

    /// This machine's devices of this kind, as [`devices`] lists them. No other kind's driver is started.
    pub fn devices(self) -> Vec<Result<DeviceInfo>> {
        let describe = |(ordinal, found): (usize, Result<Box<dyn Hardware>>)| {
            let name = (self, ordinal);
            found.and_then(|found| found.card()).map(|card| DeviceInfo::of(name, card)).map_err(|why| absent(name, why))
        };
        match self.cards() {
            _ if self == Self::Cpu => vec![Ok(DeviceInfo::cpu())],
            Ok(cards) => cards.enumerate().map(describe).collect(),
            Err(why) => vec![Err(blame(self, why))],
        }
    }
}

fn blame(name: impl std::fmt::Display, why: Error) -> Error {
    match why {
        Error::OldDriver(_) => Error::OldDriver(format!("{name}: {why}")),
        _ => Error::Device(format!("{name}: {why}")),
    }
}

/// Why a card cannot be used.
pub(super) fn absent((kind, ordinal): Name, why: Error) -> Error {
    blame(kind.name(ordinal), why)
}

/// The cards that are used when none is named: one API's discrete ones, or else an integrated one. A software adapter
/// is used only by name, and so is CUDA, whose kernels have not been run on a card.
pub(super) fn best_cards() -> Vec<Named> {
    let mut integrated = None;
    for kind in [DeviceKind::Vulkan, DeviceKind::D3d12, DeviceKind::Metal] {
        let mut discrete = Vec::new();
        for (ordinal, found) in
            kind.cards().into_iter().flatten().enumerate().filter_map(|(ordinal, found)| Some((ordinal, found.ok()?)))
        {
            match found.card() {
                Ok(Card { shares_memory: false, .. }) => discrete.push(((kind, ordinal), found)),
                Ok(Card { software: false, .. }) => integrated = integrated.or(Some(((kind, ordinal), found))),
                _ => {}
            }
        }
        if !discrete.is_empty() {
            return discrete;
        }
    }
    integrated.into_iter().collect()
}

/// This machine's devices. For a card or a kind of card that cannot be used, the entry is an error that says why:
/// "cuda: no NVIDIA driver found".
pub fn devices() -> Vec<Result<DeviceInfo>> {
    DeviceKind::iter().flat_map(DeviceKind::devices).collect()
}

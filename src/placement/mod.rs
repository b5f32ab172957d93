//! The devices that a model can run on, and the choice among them.

use sysinfo::{CpuRefreshKind, RefreshKind, System};

use crate::error::{Error, Result};
use crate::exec::Executor;
use crate::exec::cpu::{self, Cpu};
#[cfg(feature = "cuda")]
use crate::exec::cuda;

/// A device that an engine can run on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What [`EngineBuilder::backend`](crate::EngineBuilder::backend) calls it.
    pub name: String,
    /// Its make, and for a CPU the instructions that the kernels use on it.
    pub description: String,
    /// A card's multiprocessors, or the CPU's cores that this process may use, not counting hyper-threads.
    pub cores: usize,
    /// Bytes of its memory that are free now.
    pub free_memory: u64,
}

impl DeviceInfo {
    /// The CPU. Unlike [`devices`], this does not start any card's driver.
    pub fn cpu() -> Self {
        let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        let brand = system.cpus().first().map_or("CPU", |cpu| cpu.brand().trim());
        Self {
            name: "cpu".into(),
            description: format!("{brand}, {}", cpu::instruction_set()),
            cores: num_cpus::get_physical().min(num_cpus::get()),
            free_memory: cpu::free_memory(),
        }
    }
}

/// This machine's devices, the default first. For a card or a kind of card that cannot be used, the entry is an
/// [`Error::Device`] that says why: "cuda: no NVIDIA driver found".
pub fn devices() -> Vec<Result<DeviceInfo>> {
    std::iter::once(Ok(DeviceInfo::cpu())).chain(cuda_devices()).collect()
}

#[cfg(feature = "cuda")]
fn cuda_devices() -> Vec<Result<DeviceInfo>> {
    let describe = |(ordinal, card): (usize, Result<cuda::Card>)| match (format!("cuda{ordinal}"), card) {
        (name, Ok(card)) => {
            Ok(DeviceInfo { name, description: card.name, cores: card.processors, free_memory: card.free_memory })
        }
        (name, Err(why)) => Err(Error::Device(format!("{name}: {why}"))),
    };
    match cuda::cards() {
        Ok(cards) => cards.into_iter().enumerate().map(describe).collect(),
        Err(why) => vec![Err(Error::Device(format!("cuda: {why}")))],
    }
}

#[cfg(not(feature = "cuda"))]
fn cuda_devices() -> Vec<Result<DeviceInfo>> {
    vec![Err(Error::Device("cuda: this build leaves it out".into()))]
}

/// How a device is to compute.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "the CPU always does both"))]
pub(crate) struct Manner {
    /// In f32 throughout.
    pub exact: bool,
    /// Timing each operation.
    pub profiled: bool,
}

/// Starts the device called `name`, which is never swapped for another. With no name it is the CPU: the CUDA
/// kernels have not been run on a card, so they are used only when asked for.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub(crate) fn start(name: Option<&str>, threads: usize, manner: Manner) -> Result<(DeviceInfo, Executor)> {
    let (name, executor) = (name.unwrap_or("auto").to_lowercase(), Executor::on_cpu(Cpu::new(threads)?));
    if ["auto", "cpu"].contains(&&*name) {
        return Ok((DeviceInfo::cpu(), executor));
    }
    let cards = cuda_devices();
    #[cfg(feature = "cuda")]
    for (ordinal, card) in cards.iter().enumerate() {
        if let Some(card) = card.as_ref().ok().filter(|card| card.name == name || name == "cuda") {
            let least = if manner.exact { cuda::Precision::F32 } else { cuda::Precision::F16 };
            return Ok((
                card.clone(),
                Executor { cuda: Some(cuda::Cuda::new(ordinal, least, manner.profiled)?), ..executor },
            ));
        }
    }
    let known = cards.iter().map(|card| card.as_ref().map_or_else(ToString::to_string, |card| card.name.clone()));
    Err(Error::setting(
        "backend",
        format!("there is no device {name:?}; this machine has cpu; {}", known.collect::<Vec<_>>().join("; ")),
    ))
}

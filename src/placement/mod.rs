//! The devices that a model can run on, and the choice among them.

mod devices;

pub use self::devices::{DeviceInfo, DeviceKind, devices};
use crate::error::{Error, Result};
use crate::exec::Executor;
use crate::exec::cpu::Cpu;
#[cfg(feature = "cuda")]
use crate::exec::cuda;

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
    let cards = DeviceKind::Cuda.devices();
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

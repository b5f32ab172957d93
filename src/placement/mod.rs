//! The devices that a model can run on, and the choice among them.

use sysinfo::{CpuRefreshKind, RefreshKind, System};

use crate::error::{Error, Result};
use crate::exec::cpu;

/// A device that an engine can run on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What [`EngineBuilder::backend`](crate::EngineBuilder::backend) calls it.
    pub name: String,
    /// Its make, and the instructions that the kernels use on it.
    pub description: String,
    /// Its cores that this process may use, not counting hyper-threads.
    pub cores: usize,
    /// Bytes of its memory that are free now.
    pub free_memory: u64,
}

/// The devices of this machine, the best first.
pub fn devices() -> Vec<DeviceInfo> {
    let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    let brand = system.cpus().first().map_or("CPU", |cpu| cpu.brand().trim());
    vec![DeviceInfo {
        name: "cpu".into(),
        description: format!("{brand}, {}", cpu::instruction_set()),
        cores: num_cpus::get_physical().min(num_cpus::get()),
        free_memory: cpu::free_memory(),
    }]
}

/// The device called `name`, or the best. One that is asked for by name is never swapped for another.
pub(crate) fn choose(name: Option<&str>) -> Result<DeviceInfo> {
    let (devices, name) = (devices(), name.filter(|name| !name.eq_ignore_ascii_case("auto")));
    let names = devices.iter().map(|device| &*device.name).collect::<Vec<_>>().join(", ");
    let device = devices.into_iter().find(|device| name.is_none_or(|name| name.eq_ignore_ascii_case(&device.name)));
    device.ok_or_else(|| {
        Error::setting("backend", format!("there is no device {:?}; this machine has: {names}", name.unwrap_or("")))
    })
}

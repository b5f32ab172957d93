//! Running plans.

#[allow(unsafe_code, reason = "SIMD instructions, and tasks that write disjoint parts of one buffer")]
pub(crate) mod cpu;
#[cfg(feature = "cuda")]
#[allow(unsafe_code, reason = "calls to the driver")]
pub(crate) mod cuda;
mod profile;
#[cfg(test)]
mod tests;

pub use profile::OpTime;
pub(crate) use profile::Profile;

use crate::plan::Device;
use crate::progress::Monitor;

/// What is known of a device without running anything on it. The fields are those of [`crate::DeviceInfo`].
#[derive(Default)]
pub(crate) struct Card {
    pub name: String,
    pub vendor: u32,
    pub driver: String,
    pub software: bool,
    pub shares_memory: bool,
    pub processors: usize,
    pub total_memory: u64,
    pub free_memory: u64,
}

/// A device at work for one job.
pub(crate) trait Run: Device {
    /// The time of each operation so far, the slowest first.
    fn take_profile(&self) -> Vec<OpTime>;
}

/// What an engine computes with. Its CPU threads also check and convert weights, whatever runs the plans.
pub(crate) struct Executor {
    pub cpu: cpu::Cpu,
    #[cfg(feature = "cuda")]
    pub cuda: Option<cuda::Cuda>,
}

impl Executor {
    pub fn on_cpu(cpu: cpu::Cpu) -> Self {
        Self {
            cpu,
            #[cfg(feature = "cuda")]
            cuda: None,
        }
    }

    pub fn run<'a>(&'a self, monitor: &'a Monitor) -> Box<dyn Run + 'a> {
        #[cfg(feature = "cuda")]
        if let Some(cuda) = &self.cuda {
            return Box::new(cuda::CudaRun::new(cuda, monitor));
        }
        Box::new(cpu::CpuRun::new(&self.cpu, monitor))
    }
}

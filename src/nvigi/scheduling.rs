//! The process's GPU scheduling mode.
//!
//! As the core, this library stores the mode itself. Under NVIDIA's core, NVIDIA's hardware (HWI)
//! plugins store it, and apply it to CUDA streams.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use super::abi::{self, IHWICommon, ResultCode};
use super::chain;
use super::error::invalid_parameter;
use super::framework::{self, Interface};
use super::guard::guard;
use crate::{DeviceKind, Engine, Scheduling};

/// Indexed by `SchedulingMode`.
const MODES: [Scheduling; 3] = [
    Scheduling::ComputeFirst,
    Scheduling::Balance,
    Scheduling::GraphicsFirst,
];
const DEFAULT_MODE: u32 = 1;

static MODE: AtomicU32 = AtomicU32::new(DEFAULT_MODE);

/// The `IHWICommon` that this library serves as the core.
pub static HWI_COMMON: LazyLock<IHWICommon> = LazyLock::new(|| IHWICommon {
    set_mode: Some(set_mode),
    get_mode: Some(get_mode),
    ..Default::default()
});

extern "C" fn set_mode(mode: u32) -> u32 {
    let code = guard("SetGpuInferenceSchedulingMode", || {
        if mode as usize >= MODES.len() {
            return Err(invalid_parameter(format!(
                "SchedulingMode has no value {mode}"
            )));
        }
        MODE.store(mode, Ordering::Relaxed);
        Ok(ResultCode::Ok)
    });
    code as u32
}

unsafe extern "C" fn get_mode(out: *mut u32) -> u32 {
    let code = guard("GetGpuInferenceSchedulingMode", || {
        // SAFETY: it is null or writable.
        let out = unsafe { chain::out_parameter(out) }?;
        *out = MODE.load(Ordering::Relaxed);
        Ok(ResultCode::Ok)
    });
    code as u32
}

pub fn reset_mode() {
    MODE.store(DEFAULT_MODE, Ordering::Relaxed);
}

/// Applies the mode to one engine. It holds NVIDIA's hardware interfaces, if there are any.
#[derive(Default)]
pub struct GpuScheduler {
    hwi_common: Option<Interface<IHWICommon>>,
    #[cfg(feature = "cuda")]
    hwi_cuda: Option<Interface<abi::IHWICuda>>,
}

impl GpuScheduler {
    pub fn new(engine: &Engine) -> Self {
        let kind = engine.device().kind;
        let mut scheduler = Self::default();
        if kind != DeviceKind::Cpu {
            scheduler.hwi_common = framework::load(abi::HWI_COMMON_ID);
        }
        #[cfg(feature = "cuda")]
        if kind == DeviceKind::Cuda {
            scheduler.hwi_cuda = framework::load(abi::HWI_CUDA_ID);
        }
        scheduler
    }

    /// Called for each evaluation.
    pub fn apply(&self, engine: &Engine) {
        #[cfg(feature = "cuda")]
        if let Some(hwi) = &self.hwi_cuda
            && let Some(apply_mode) = hwi.functions.apply_scheduling_mode
        {
            let mut streams = engine.cuda_streams();
            // SAFETY: the function is NVIDIA's, and the streams are the engine's.
            let status = unsafe { apply_mode(streams.as_mut_ptr(), streams.len()) };
            if status == 0 {
                return;
            }
            tracing::warn!(
                "IHWICuda cannot set the scheduling mode, which needs driver 575, so it is \
                 approximated"
            );
        }
        engine.set_scheduling(self.current_mode());
    }

    fn current_mode(&self) -> Scheduling {
        let mut mode = MODE.load(Ordering::Relaxed);
        if let Some(hwi) = &self.hwi_common
            && let Some(get_mode) = hwi.functions.get_mode
        {
            // SAFETY: the function is NVIDIA's.
            unsafe { get_mode(&mut mode) };
        }
        MODES.get(mode as usize).copied().unwrap_or_default()
    }
}

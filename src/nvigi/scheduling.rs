//! The process's scheduling mode: ours to keep as the core, and NVIDIA's hardware plugins' to apply under theirs.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex};

use super::abi::{Code, HWI_COMMON_ID, IFramework, IHWICommon, PluginId};
use super::chain::{self, Typed};
use super::lending::Kept;
use super::{guard, invalid, lock};
use crate::{Engine, Scheduling};

const MODES: [Scheduling; 3] = [Scheduling::ComputeFirst, Scheduling::Balance, Scheduling::GraphicsFirst];
const BALANCE: u32 = 1;

static MODE: AtomicU32 = AtomicU32::new(BALANCE);
/// NVIDIA's core, while this is a plugin under it.
pub static FRAMEWORK: Mutex<Option<IFramework>> = Mutex::new(None);

pub static COMMON: LazyLock<IHWICommon> =
    LazyLock::new(|| IHWICommon { set_mode: Some(set_mode), get_mode: Some(get_mode), ..Default::default() });

extern "C" fn set_mode(mode: u32) -> u32 {
    let known = || MODES.get(mode as usize).ok_or_else(|| invalid(format!("SchedulingMode has no value {mode}")));
    guard("SetGpuInferenceSchedulingMode", || known().map(|_| MODE.store(mode, Ordering::Relaxed)).map(|()| Code::Ok))
        as u32
}

unsafe extern "C" fn get_mode(out: *mut u32) -> u32 {
    guard("GetGpuInferenceSchedulingMode", || {
        // SAFETY: it is null or writable.
        *unsafe { out.as_mut() }.ok_or_else(|| invalid("the out pointer is null"))? = MODE.load(Ordering::Relaxed);
        Ok(Code::Ok)
    }) as u32
}

pub fn reset() {
    MODE.store(BALANCE, Ordering::Relaxed);
}

/// An interface of another plugin under NVIDIA's core, and what releases it.
fn interface<T: Typed>(plugin: PluginId) -> Option<(T, Kept)> {
    let framework = (*lock(&FRAMEWORK))?;
    // SAFETY: the functions are the core's.
    unsafe {
        let found = chain::cast::<T>(framework.get_interface?(plugin, &T::UID, 1, std::ptr::null()))?;
        let (release, uid) = (framework.release_interface, T::UID);
        Some((found, Kept::until(move || release.into_iter().for_each(|release| _ = release(plugin, &uid)))))
    }
}

/// The context that NVIDIA's core shares among all plugins for a graphics queue.
#[cfg(feature = "cuda")]
pub fn shared_context(
    d3d12: Option<super::abi::D3D12Parameters>,
    vulkan: Option<super::abi::VulkanParameters>,
) -> Option<(usize, Kept)> {
    let ((cuda, loaded), mut context) = (interface::<super::abi::IHWICuda>(super::abi::HWI_CUDA_ID)?, 0);
    // SAFETY: the functions are NVIDIA's, and the structs are whole copies of the host's.
    unsafe {
        let code = match d3d12 {
            Some(d3d12) => cuda.context_for_d3d12?(d3d12.as_base(), &mut context),
            None => cuda.context_for_vulkan?(vulkan?.as_base(), &mut context),
        };
        let release = cuda.release_context.filter(|_| code == 0)?;
        Some((context, Kept::until(move || drop((release(context), loaded)))))
    }
}

/// NVIDIA's hardware interfaces, for as long as an instance lives.
pub struct Scheduler {
    common: Option<(IHWICommon, Kept)>,
    #[cfg(feature = "cuda")]
    cuda: Option<(super::abi::IHWICuda, Kept)>,
}

impl Scheduler {
    pub fn of(engine: &Engine) -> Self {
        let kind = engine.device().kind;
        Self {
            common: (kind != crate::DeviceKind::Cpu).then(|| interface(HWI_COMMON_ID)).flatten(),
            #[cfg(feature = "cuda")]
            cuda: (kind == crate::DeviceKind::Cuda).then(|| interface(super::abi::HWI_CUDA_ID)).flatten(),
        }
    }

    /// Called for each evaluation.
    pub fn apply(&self, engine: &Engine) {
        #[cfg(feature = "cuda")]
        if let Some(apply) = self.cuda.as_ref().and_then(|cuda| cuda.0.apply_scheduling_mode) {
            let mut streams = engine.cuda_streams();
            // SAFETY: the function is NVIDIA's, and the streams are the engine's.
            if unsafe { apply(streams.as_mut_ptr(), streams.len()) } == 0 {
                return;
            }
            tracing::warn!("IHWICuda cannot set the scheduling mode, which needs driver 575, so it is approximated");
        }
        let mut mode = MODE.load(Ordering::Relaxed);
        // SAFETY: the function is NVIDIA's.
        self.common.iter().filter_map(|common| common.0.get_mode).for_each(|get| _ = unsafe { get(&mut mode) });
        engine.set_scheduling(MODES.get(mode as usize).copied().unwrap_or_default());
    }
}

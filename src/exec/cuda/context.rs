//! Opening NVIDIA's driver, and a context on one of its cards.
//!
//! The driver's library is opened at run time. The context is pushed around each call, so a host's own
//! current context is never disturbed.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::CudaHost;
use crate::error::{Error, Result};

/// The PTX is from CUDA 12.4, and uses the instructions of compute capability 8.0.
const OLDEST_DRIVER: i32 = 12_040;
const OLDEST_CARD: i32 = 8;
/// The release that brought CUDA-in-Graphics, and its `CU_LIMIT_SHMEM_SIZE`.
const GRAPHICS_DRIVER: i32 = 12_050;
const SHARED_LIMIT: u32 = 7;

pub(super) fn check(result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_NO_DEVICE => Err(Error::Device("no NVIDIA card found".into())),
        other => Err(Error::Device(format!("the NVIDIA driver reported {other:?}"))),
    }
}

/// The value that `call` writes.
pub(super) fn output<T>(call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    check(call(value.as_mut_ptr()))?;
    // SAFETY: a driver call that succeeds has written its output.
    Ok(unsafe { value.assume_init() })
}

fn release(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// The number of cards and the driver's version, or why there are none to be had.
pub(super) fn start_driver() -> Result<(usize, i32)> {
    // SAFETY: this loads the driver's library. No other call is made unless it is there, and new enough to have them all.
    unsafe {
        if !sys::is_culib_present() {
            return Err(Error::Device("no NVIDIA driver found".into()));
        }
        let version = output(|version| sys::cuDriverGetVersion(version))?;
        if version < OLDEST_DRIVER {
            let release = release(version);
            return Err(Error::OldDriver(format!(
                "the NVIDIA driver is for CUDA {release}: update it to one for 12.4 or later"
            )));
        }
        check(sys::cuInit(0))?;
        Ok((output(|count| sys::cuDeviceGetCount(count))? as usize, version))
    }
}

/// A function that is newer than our bindings.
///
/// # Safety
/// `F` must be its type in CUDA 12.5.
unsafe fn newer<F: Copy>(name: &CStr) -> Result<F> {
    // SAFETY: the outputs are valid, and a function's pointer is as large as any other.
    unsafe {
        let address: *mut c_void =
            output(|address| sys::cuGetProcAddress_v2(name.as_ptr(), address, GRAPHICS_DRIVER, 0, null_mut()))?;
        (!address.is_null())
            .then(|| std::mem::transmute_copy(&address))
            .ok_or_else(|| Error::Device(format!("the driver has no {name:?}")))
    }
}

/// A context that shares a graphics queue. Only the queue's own card accepts it.
fn in_graphics((kind, data): (u32, usize), (cards, version): (usize, i32)) -> Result<sys::CUcontext> {
    #[repr(C)]
    struct Shared(u32, *mut c_void);
    #[repr(C)]
    struct Wanted(*mut c_void, i32, *const Shared);
    if version < GRAPHICS_DRIVER {
        return Err(Error::OldDriver("it needs driver 555.85".into()));
    }
    let shared = Shared(kind, with_exposed_provenance_mut(data));
    // SAFETY: these are `cuCtxCreate_v4`, `CUctxCreateParams` and `CUctxCigParam`. A new context is current, so it is popped.
    unsafe {
        let create: unsafe extern "C" fn(*mut sys::CUcontext, *const Wanted, u32, sys::CUdevice) -> CUresult =
            newer(c"cuCtxCreate")?;
        let on = |ordinal| {
            let card = output(|card| sys::cuDeviceGet(card, ordinal as i32))?;
            output(|context| create(context, &Wanted(null_mut(), 0, &shared), 0, card))
        };
        let context = (1..cards).fold(on(0), |made, ordinal| made.or_else(|_| on(ordinal)))?;
        output(|popped: *mut sys::CUcontext| sys::cuCtxPopCurrent_v2(popped)).map(|_| context)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Driver,
    Host,
    Engine,
}

pub(crate) struct Context {
    card: sys::CUdevice,
    context: sys::CUcontext,
    owner: Owner,
    pub(super) host: CudaHost,
    pub(super) name: String,
    pub(super) driver: String,
    pub(super) processors: usize,
    /// The most shared memory that a block may have.
    pub(super) shared_bytes: usize,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above, and its calls are thread-safe.
unsafe impl Sync for Context {}

impl Context {
    pub(super) fn open(host: &CudaHost) -> Result<Self> {
        let driver = start_driver()?;
        let warn = |why: &Error| tracing::warn!("there is no CUDA-in-Graphics context ({why}), so a plain one is used");
        let shared = host.graphics.and_then(|queue| in_graphics(queue, driver).inspect_err(warn).ok());
        // SAFETY: the driver is initialised, a host's context is valid, and the name's buffer is as long as it is said to be.
        unsafe {
            let (context, owner, card) = match (shared, host.context) {
                (Some(context), _) => (context, Owner::Engine, 0),
                (_, Some(context)) => (with_exposed_provenance_mut(context), Owner::Host, 0),
                _ if host.ordinal >= driver.0 => {
                    return Err(Error::Device(format!("there is no card cuda{}", host.ordinal)));
                }
                _ => {
                    let card = output(|card| sys::cuDeviceGet(card, host.ordinal as i32))?;
                    (output(|context| sys::cuDevicePrimaryCtxRetain(context, card))?, Owner::Driver, card)
                }
            };
            let (host, driver) = (host.clone(), release(driver.1));
            let mut this =
                Self { card, context, owner, host, name: String::new(), driver, processors: 0, shared_bytes: 0 };
            let (card, mut name) = (this.with(|| output(|card| sys::cuCtxGetDevice(card)))?, [0u8; 256]);
            check(sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, card))?;
            (this.card, this.name) =
                (card, CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned());
            let attribute = |attribute| {
                output(|value| sys::cuDeviceGetAttribute(value, attribute, card)).map(|value| value as usize)
            };
            if attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? < OLDEST_CARD as usize {
                return Err(Error::Device(format!(
                    "{} is too old: the kernels need an RTX 30 series card or later",
                    this.name
                )));
            }
            this.processors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
            this.shared_bytes = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK)?;
            // Only a context that is shared with graphics, which a host's may be, has this limit.
            let limit = newer::<unsafe extern "C" fn(*mut usize, u32) -> CUresult>(c"cuCtxGetLimit");
            if let Ok(limit @ 1..) = limit.and_then(|limit| this.with(|| output(|bytes| limit(bytes, SHARED_LIMIT)))) {
                let reserved = attribute(Attribute::CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK)?;
                this.shared_bytes = this.shared_bytes.min(limit.saturating_sub(reserved));
            }
            Ok(this)
        }
    }

    pub(super) fn ordinal(&self) -> usize {
        self.card as usize
    }

    /// Runs `calls` with this context current.
    pub(super) fn with<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is alive, and is popped by the thread that pushed it.
        unsafe {
            check(sys::cuCtxPushCurrent_v2(self.context))?;
            let result = calls();
            output(|popped: *mut sys::CUcontext| sys::cuCtxPopCurrent_v2(popped)).and(result)
        }
    }

    /// For a `Drop`, which can do nothing about a lost device.
    pub(super) fn free(&self, call: impl FnOnce() -> CUresult) {
        let _ = self.with(|| check(call()));
    }

    /// The bytes that are free, and the bytes in all.
    pub(super) fn memory(&self) -> Result<[u64; 2]> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both outputs are valid.
        self.with(|| check(unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) }))?;
        Ok([free as u64, total as u64])
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained or made once, and whatever was made in it held it until now.
        match self.owner {
            // SAFETY: as above.
            Owner::Driver => drop(check(unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.card) })),
            // SAFETY: as above.
            Owner::Engine => drop(check(unsafe { sys::cuCtxDestroy_v2(self.context) })),
            Owner::Host => {}
        }
    }
}

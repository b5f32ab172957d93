//! Opening NVIDIA's driver, and a context on one of its GPUs.
//!
//! The driver's library is opened at run time. The context is pushed around each call, so a host's
//! own current context is never disturbed.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::host::{CudaHost, GraphicsQueue};
use super::ptx::Capability;
use super::target::GpuModel;
use crate::error::{Error, Result};
use crate::exec::hardware::MemoryInfo;

/// The PTX is from CUDA 12.4, and needs the tensor cores of compute capability 7.5.
const OLDEST_DRIVER: i32 = 12_040;
const OLDEST_COMPUTE_CAPABILITY: Capability = 75;
/// The release that brought CUDA-in-Graphics (CiG), and its `CU_LIMIT_SHMEM_SIZE`.
const CIG_DRIVER: i32 = 12_050;
const CU_LIMIT_SHMEM_SIZE: u32 = 7;

pub(super) fn check(result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        // Loading a kernel or making a graph also takes memory, of no stated size.
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory { bytes: 1 }),
        CUresult::CUDA_ERROR_NO_DEVICE => Err(Error::Device("no NVIDIA GPU found".into())),
        error => Err(Error::Device(format!(
            "the NVIDIA driver reported {error:?}"
        ))),
    }
}

/// The value that `call` writes.
pub(super) fn output<T>(call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    check(call(value.as_mut_ptr()))?;
    // SAFETY: a driver call that succeeds has written its output.
    Ok(unsafe { value.assume_init() })
}

/// cudarc panics without the library. Its own probe is compiled out when any crate in the build,
/// such as candle with its `cuda` feature, has it link the driver instead.
fn driver_is_installed() -> bool {
    let names: &[&str] = if cfg!(windows) {
        &["nvcuda.dll"]
    } else {
        &["libcuda.so", "libcuda.so.1"]
    };
    // SAFETY: this is the library that cudarc loads next.
    names
        .iter()
        .any(|name| unsafe { libloading::Library::new(*name) }.is_ok())
}

#[derive(Clone, Copy)]
pub(super) struct Driver {
    pub device_count: usize,
    version: i32,
}

impl Driver {
    /// Its error says why no GPU is available.
    pub fn start() -> Result<Self> {
        if !driver_is_installed() {
            return Err(Error::Device("no NVIDIA driver found".into()));
        }
        // SAFETY: no other call is made unless the driver is new enough to have them all.
        unsafe {
            let version = output(|version| sys::cuDriverGetVersion(version))?;
            if version < OLDEST_DRIVER {
                return Err(Error::OldDriver(format!(
                    "the NVIDIA driver is for CUDA {}: update it to one for 12.4 or later",
                    release_name(version)
                )));
            }
            check(sys::cuInit(0))?;
            Ok(Self {
                device_count: output(|count| sys::cuDeviceGetCount(count))? as usize,
                version,
            })
        }
    }

    fn device(self, ordinal: usize) -> Result<sys::CUdevice> {
        if ordinal >= self.device_count {
            return Err(Error::Device(format!("there is no GPU cuda{ordinal}")));
        }
        // SAFETY: the driver is initialised.
        output(|device| unsafe { sys::cuDeviceGet(device, ordinal as i32) })
    }

    /// A context that shares a graphics queue. Only the queue's own GPU accepts it.
    fn create_cig_context(self, queue: GraphicsQueue) -> Result<sys::CUcontext> {
        /// `CUctxCigParam`.
        #[repr(C)]
        struct CigParam {
            shared_data_type: u32,
            shared_data: *mut c_void,
        }
        /// `CUctxCreateParams`.
        #[repr(C)]
        struct CreateParams {
            exec_affinity_params: *mut c_void,
            exec_affinity_count: i32,
            cig_params: *const CigParam,
        }
        /// `cuCtxCreate_v4`.
        type Create = unsafe extern "C" fn(
            *mut sys::CUcontext,
            *const CreateParams,
            u32,
            sys::CUdevice,
        ) -> CUresult;

        if self.version < CIG_DRIVER {
            return Err(Error::OldDriver("it needs driver 555.85".into()));
        }
        let cig = CigParam {
            shared_data_type: queue.kind,
            shared_data: with_exposed_provenance_mut(queue.data),
        };
        let params = CreateParams {
            exec_affinity_params: null_mut(),
            exec_affinity_count: 0,
            cig_params: &cig,
        };
        // SAFETY: the types are the driver's. A new context is current, so it is popped.
        unsafe {
            let create: Create = newer_function(c"cuCtxCreate")?;
            let create_on = |ordinal| {
                let device = self.device(ordinal)?;
                output(|context| create(context, &params, 0, device))
            };
            let mut context = create_on(0);
            for ordinal in 1..self.device_count {
                context = context.or_else(|_| create_on(ordinal));
            }
            let context = context?;
            output(|popped: *mut sys::CUcontext| sys::cuCtxPopCurrent_v2(popped))?;
            Ok(context)
        }
    }
}

fn release_name(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// A function that is newer than our bindings.
///
/// # Safety
/// `F` must be its type in CUDA 12.5.
unsafe fn newer_function<F: Copy>(name: &CStr) -> Result<F> {
    // SAFETY: the outputs are valid, and a function's pointer is as large as any other.
    unsafe {
        let find = |out| sys::cuGetProcAddress_v2(name.as_ptr(), out, CIG_DRIVER, 0, null_mut());
        let address: *mut c_void = output(find)?;
        if address.is_null() {
            return Err(Error::Device(format!("the driver has no {name:?}")));
        }
        Ok(std::mem::transmute_copy(&address))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    /// It is a GPU's primary context.
    Driver,
    Host,
    Engine,
}

pub(super) struct Context {
    device: sys::CUdevice,
    raw: sys::CUcontext,
    owner: Owner,
    pub host: CudaHost,
    pub name: String,
    pub driver_version: String,
    pub model: GpuModel,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above, and its calls are thread-safe.
unsafe impl Sync for Context {}

impl Context {
    pub fn open(host: &CudaHost) -> Result<Self> {
        let driver = Driver::start()?;
        let mut cig_context = None;
        if let Some(queue) = host.graphics {
            match driver.create_cig_context(queue) {
                Ok(context) => cig_context = Some(context),
                Err(error) => tracing::warn!(
                    "there is no CUDA-in-Graphics context ({error}), so a plain one is used"
                ),
            }
        }
        let mut device = 0;
        let (raw, owner) = if let Some(raw) = cig_context {
            (raw, Owner::Engine)
        } else if let Some(address) = host.context {
            (with_exposed_provenance_mut(address), Owner::Host)
        } else {
            device = driver.device(host.ordinal)?;
            // SAFETY: the driver is initialised.
            let raw = output(|raw| unsafe { sys::cuDevicePrimaryCtxRetain(raw, device) })?;
            (raw, Owner::Driver)
        };
        let mut context = Self {
            device,
            raw,
            owner,
            host: host.clone(),
            name: String::new(),
            driver_version: release_name(driver.version),
            model: GpuModel::default(),
        };
        context.read_properties()?;
        Ok(context)
    }

    fn read_properties(&mut self) -> Result<()> {
        let mut name = [0u8; 256];
        // SAFETY: a host's context is valid, and the buffer is longer than the 255 bytes passed.
        unsafe {
            self.device = self.with_current(|| output(|device| sys::cuCtxGetDevice(device)))?;
            check(sys::cuDeviceGetName(
                name.as_mut_ptr().cast(),
                255,
                self.device,
            ))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        self.name = name.to_string_lossy().into_owned();
        let major = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let capability = 10 * major + minor;
        if capability < OLDEST_COMPUTE_CAPABILITY {
            return Err(Error::Device(format!(
                "{} is too old: the kernels need an RTX 20 series GPU or later",
                self.name
            )));
        }
        let mut shared_memory_bytes =
            self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        if let Ok(limit @ 1..) = self.cig_shared_memory_limit() {
            let reserved =
                self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK)?;
            shared_memory_bytes = shared_memory_bytes.min(limit.saturating_sub(reserved));
        }
        self.model = GpuModel {
            capability,
            multiprocessors: self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_memory_bytes,
        };
        Ok(())
    }

    fn attribute(&self, attribute: Attribute) -> Result<usize> {
        // SAFETY: the device is valid.
        let get = |value| unsafe { sys::cuDeviceGetAttribute(value, attribute, self.device) };
        Ok(output(get)? as usize)
    }

    /// Only a context that is shared with graphics, which a host's may be, has this limit.
    fn cig_shared_memory_limit(&self) -> Result<usize> {
        type GetLimit = unsafe extern "C" fn(*mut usize, u32) -> CUresult;
        // SAFETY: that is the function's type.
        unsafe {
            let get_limit: GetLimit = newer_function(c"cuCtxGetLimit")?;
            self.with_current(|| output(|bytes| get_limit(bytes, CU_LIMIT_SHMEM_SIZE)))
        }
    }

    pub fn ordinal(&self) -> usize {
        self.device as usize
    }

    /// Only a GPU under Windows' display driver model has one.
    pub fn luid(&self) -> Option<u64> {
        if !cfg!(windows) {
            return None;
        }
        let mut nodes = 0;
        // SAFETY: the device is valid, and a LUID has eight bytes.
        output(|luid: *mut u64| unsafe {
            sys::cuDeviceGetLuid(luid.cast(), &mut nodes, self.device)
        })
        .ok()
    }

    /// Runs `calls` with this context current.
    pub fn with_current<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is alive, and is popped by the thread that pushed it.
        unsafe {
            check(sys::cuCtxPushCurrent_v2(self.raw))?;
            let result = calls();
            output(|popped: *mut sys::CUcontext| sys::cuCtxPopCurrent_v2(popped))?;
            result
        }
    }

    /// For a `Drop`, which can do nothing about a lost device.
    pub fn free(&self, call: impl FnOnce() -> CUresult) {
        let _ = self.with_current(|| check(call()));
    }

    pub fn memory(&self) -> Result<MemoryInfo> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: both outputs are valid.
        self.with_current(|| check(unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) }))?;
        #[cfg(windows)]
        if let Some(budget) = self.luid().and_then(crate::exec::dxgi::memory) {
            free = free.min(budget.free as usize);
        }
        Ok(MemoryInfo {
            free: free as u64,
            total: total as u64,
            is_guess: false,
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained or created once, and each object in it kept it alive until now.
        let _ = unsafe {
            match self.owner {
                Owner::Driver => sys::cuDevicePrimaryCtxRelease_v2(self.device),
                Owner::Engine => sys::cuCtxDestroy_v2(self.raw),
                Owner::Host => CUresult::CUDA_SUCCESS,
            }
        };
    }
}

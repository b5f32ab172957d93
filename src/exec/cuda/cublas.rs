//! NVIDIA's cuBLASLt as one more GEMM. It is opened at run time, and only if the user asks for it.

use std::ffi::c_void;
use std::ptr::{null, null_mut, without_provenance_mut};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::CUstream;
use libloading::Library;

use super::arguments::Tensor;
use super::context::Context;
use crate::error::{Error, Result};
use crate::plan::DType;

type Handle = *mut c_void;
type Status = i32;
type Destroy = unsafe extern "C" fn(Handle) -> Status;
/// The handle, the operation, then α, A, B, β, C and D with each matrix's layout, the algorithm,
/// the workspace and its size, and the stream.
#[rustfmt::skip]
type Multiply = unsafe extern "C" fn(
    Handle, Handle,
    *const f32, Handle, Handle, Handle, Handle,
    *const f32, Handle, Handle, Handle, Handle,
    *const c_void, Handle, usize, CUstream,
) -> Status;

const CUBLAS_COMPUTE_32F: i32 = 68;
const CUBLASLT_MATMUL_DESC_TRANSA: i32 = 3;
const CUBLAS_OP_T: i32 = 1;

/// Its `cudaDataType_t`.
fn data_type(dtype: DType) -> i32 {
    match dtype {
        DType::F32 => 0,
        DType::F16 => 2,
        DType::Bf16 => 14,
    }
}

struct Functions {
    create: unsafe extern "C" fn(*mut Handle) -> Status,
    destroy: Destroy,
    create_operation: unsafe extern "C" fn(*mut Handle, i32, i32) -> Status,
    set_attribute: unsafe extern "C" fn(Handle, i32, *const i32, usize) -> Status,
    destroy_operation: Destroy,
    create_layout: unsafe extern "C" fn(*mut Handle, i32, u64, u64, i64) -> Status,
    destroy_layout: Destroy,
    multiply: Multiply,
    _library: Library,
}

impl Functions {
    fn open() -> Option<Self> {
        let names = if cfg!(windows) {
            ["cublasLt64_13.dll", "cublasLt64_12.dll"]
        } else {
            ["libcublasLt.so.13", "libcublasLt.so.12"]
        };
        // SAFETY: the library is NVIDIA's, and the types are those of its header.
        unsafe {
            let library = names.iter().find_map(|name| Library::new(*name).ok())?;
            Some(Self {
                create: *library.get("cublasLtCreate").ok()?,
                destroy: *library.get("cublasLtDestroy").ok()?,
                create_operation: *library.get("cublasLtMatmulDescCreate").ok()?,
                set_attribute: *library.get("cublasLtMatmulDescSetAttribute").ok()?,
                destroy_operation: *library.get("cublasLtMatmulDescDestroy").ok()?,
                create_layout: *library.get("cublasLtMatrixLayoutCreate").ok()?,
                destroy_layout: *library.get("cublasLtMatrixLayoutDestroy").ok()?,
                multiply: *library.get("cublasLtMatmul").ok()?,
                _library: library,
            })
        }
    }

    fn get() -> Result<&'static Self> {
        static FUNCTIONS: OnceLock<Option<Functions>> = OnceLock::new();
        let missing = || Error::Device("cuBLASLt is not installed".into());
        FUNCTIONS
            .get_or_init(Self::open)
            .as_ref()
            .ok_or_else(missing)
    }
}

pub(crate) fn is_installed() -> bool {
    Functions::get().is_ok()
}

fn check(status: Status) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::Device(format!("cuBLASLt reported status {status}"))),
    }
}

/// One of the library's objects.
struct Object {
    raw: Handle,
    destroy: Destroy,
    context: Arc<Context>,
}

// SAFETY: the library's objects may be used from any thread, and ours are never changed once made.
unsafe impl Send for Object {}
// SAFETY: as above.
unsafe impl Sync for Object {}

impl Object {
    fn new(
        context: &Arc<Context>,
        create: impl FnOnce(*mut Handle) -> Status,
        destroy: Destroy,
    ) -> Result<Self> {
        let mut raw = null_mut();
        context.with_current(|| check(create(&mut raw)))?;
        let context = context.clone();
        Ok(Self {
            raw,
            destroy,
            context,
        })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: it is ours, and this is the function for its type.
        let _ = self
            .context
            .with_current(|| check(unsafe { (self.destroy)(self.raw) }));
    }
}

pub(super) struct Cublas(Arc<Object>);

/// `out = x · weightᵀ`, in rows.
pub(super) struct MatmulProblem {
    pub dtype: DType,
    pub x: Tensor,
    pub weight: u64,
    pub out: Tensor,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

/// The library goes by columns, in which that is `outᵀ = weight · xᵀ`.
pub(super) struct Matmul {
    handle: Arc<Object>,
    operation: Object,
    /// The weight's, the input's and the result's.
    matrices: [(u64, Object); 3],
}

impl Cublas {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let functions = Functions::get()?;
        // SAFETY: the output is valid.
        let create = |raw| unsafe { (functions.create)(raw) };
        Ok(Self(Arc::new(Object::new(
            context,
            create,
            functions.destroy,
        )?)))
    }

    pub fn matmul(&self, problem: &MatmulProblem) -> Result<Matmul> {
        let functions = Functions::get()?;
        let context = &self.0.context;
        let layout = |dtype, width: usize, rows: usize, stride: usize| {
            // SAFETY: the output is valid.
            let create = |raw| unsafe {
                (functions.create_layout)(
                    raw,
                    data_type(dtype),
                    width as u64,
                    rows as u64,
                    stride as i64,
                )
            };
            Object::new(context, create, functions.destroy_layout)
        };
        // SAFETY: the output is valid, and the attribute is an `i32`.
        let operation = unsafe {
            let create =
                |raw| (functions.create_operation)(raw, CUBLAS_COMPUTE_32F, data_type(DType::F32));
            let operation = Object::new(context, create, functions.destroy_operation)?;
            check((functions.set_attribute)(
                operation.raw,
                CUBLASLT_MATMUL_DESC_TRANSA,
                &CUBLAS_OP_T,
                4,
            ))?;
            operation
        };
        let MatmulProblem {
            dtype,
            x,
            weight,
            out,
            rows,
            columns,
            depth,
        } = *problem;
        let out_dtype = if out.is_f32.get() == 1 {
            DType::F32
        } else {
            dtype
        };
        Ok(Matmul {
            handle: self.0.clone(),
            operation,
            matrices: [
                (weight, layout(dtype, depth, columns, depth)?),
                (x.data, layout(dtype, depth, rows, x.row_stride.get())?),
                (
                    out.data,
                    layout(out_dtype, columns, rows, out.row_stride.get())?,
                ),
            ],
        })
    }
}

impl Matmul {
    /// The context must be current. With no algorithm given, the library's heuristic chooses one.
    pub fn launch(&self, stream: CUstream) -> Result<()> {
        let [weight, x, out] = self
            .matrices
            .each_ref()
            .map(|(address, layout)| (without_provenance_mut(*address as usize), layout.raw));
        // SAFETY: the layouts describe buffers that the launch's program keeps.
        check(unsafe {
            (Functions::get()?.multiply)(
                self.handle.raw,
                self.operation.raw,
                &1.0,
                weight.0,
                weight.1,
                x.0,
                x.1,
                &0.0,
                out.0,
                out.1,
                out.0,
                out.1,
                null(),
                null_mut(),
                0,
                stream,
            )
        })
    }
}

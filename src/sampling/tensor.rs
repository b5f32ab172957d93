//! Converting between candle's tensors and the samplers' latents, and checking the user's tensors.

use candle_core::{DType, Device, Shape, Tensor};

use super::latent::Latent;
use crate::error::{Error, Result};

/// `name` is the argument or callback that the dtype came from.
pub(super) fn check_dtype(name: &'static str, dtype: DType) -> Result<()> {
    if matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64) {
        return Ok(());
    }
    let problem = format!("the dtype must be f16, bf16, f32 or f64, not {dtype:?}");
    Err(Error::setting(name, problem))
}

/// Checks what the callback `name` returned for `input`.
pub(super) fn check_output(name: &'static str, output: &Tensor, input: &Tensor) -> Result<()> {
    if output.dims() != input.dims() {
        return Err(Error::Shape(format!(
            "the {name} returned {:?} for an input of {:?}",
            output.dims(),
            input.dims()
        )));
    }
    check_dtype(name, output.dtype())
}

/// The dtype for arithmetic on tensors of `dtype`. At a high sigma, an estimate is the small
/// difference of two large tensors, which half precision would mostly round away.
pub(super) fn compute_dtype(dtype: DType) -> DType {
    if dtype == DType::F64 {
        DType::F64
    } else {
        DType::F32
    }
}

/// The elements in row-major order. The cast is done on the CPU, because Metal has no f64.
pub(super) fn to_latent(tensor: &Tensor) -> Result<Latent> {
    let on_cpu = tensor.to_device(&Device::Cpu)?;
    Ok(on_cpu.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?)
}

pub(super) fn to_tensor(
    latent: &[f64],
    shape: &Shape,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    let on_cpu = Tensor::from_slice(latent, shape, &Device::Cpu)?;
    Ok(on_cpu.to_dtype(dtype)?.to_device(device)?)
}

//! What the networks' public methods need in order to run on a user's own candle tensors.

use candle_core::Tensor;

use crate::error::Result;
use crate::ops::Array;
use crate::weights::Weight;

/// `array` on the device of `like`, in f32.
pub(super) fn f32_tensor(array: Array, like: &Tensor) -> Result<Tensor> {
    Ok(Tensor::from_vec(array.data, array.dims, like.device())?)
}

/// One row for each item of the batch `like`, on its device and in its dtype.
pub(super) fn batch_tensor(row: &Array, like: &Tensor) -> Result<Tensor> {
    let rows = row.repeated(like.dim(0)?.max(1));
    Ok(f32_tensor(rows, like)?.to_dtype(like.dtype())?)
}

/// The rows `ids`, `[batch, tokens]`, of an embedding table.
pub(super) fn embed_tokens(table: &Weight, ids: &Tensor) -> Result<Tensor> {
    let (batch, tokens) = ids.dims2()?;
    let rows = table
        .tensor(ids.device())?
        .index_select(&ids.flatten_all()?, 0)?;
    Ok(rows.reshape((batch, tokens, table.columns()))?)
}

//! One named tensor of a model, unread until a kernel needs it.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::{Bytes, Encoding};
use crate::error::{Error, Result};

/// Values that one thread checks or converts at a time.
const PIECE: usize = 1 << 18;

#[derive(Clone, Debug)]
enum Data {
    Stored(Encoding, Bytes),
    /// From a candle user's `VarBuilder`.
    Candle(Tensor),
    /// Of a type that is no weight's, such as an integer. A file may hold these if no network asks for them.
    Other(String),
}

/// Cloning copies no values.
#[derive(Clone, Debug)]
pub(crate) struct Weight {
    name: Arc<str>,
    dims: Arc<[usize]>,
    data: Data,
}

/// A weight's bytes as a matrix: its first axis by all the others.
#[derive(Clone, Copy)]
pub(crate) struct Stored<'a> {
    pub encoding: Encoding,
    data: &'a [u8],
    row_bytes: usize,
}

impl<'a> Stored<'a> {
    #[inline(always)]
    pub fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    #[inline(always)]
    pub fn bytes(&self, row: usize, columns: Range<usize>) -> &'a [u8] {
        &self.data[row * self.row_bytes..][self.encoding.bytes(columns.start)..self.encoding.bytes(columns.end)]
    }
}

impl Weight {
    /// `bytes` must be as long as `dims` and `encoding` say.
    pub(super) fn new(name: &str, dims: &[usize], encoding: Encoding, bytes: Bytes) -> Self {
        Self { name: name.into(), dims: dims.into(), data: Data::Stored(encoding, bytes) }
    }

    pub(super) fn of_other_type(name: &str, dims: &[usize], type_name: String) -> Self {
        Self { name: name.into(), dims: dims.into(), data: Data::Other(type_name) }
    }

    pub(super) fn from_tensor(name: &str, tensor: Tensor) -> Self {
        Self { name: name.into(), dims: tensor.dims().into(), data: Data::Candle(tensor) }
    }

    #[cfg(test)]
    pub fn from_values(dims: &[usize], encoding: Encoding, values: &[f32]) -> Self {
        Self::new("test", dims, encoding, Bytes::held(encoding.encode(values)))
    }

    /// The name that its file gives it.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    pub fn count(&self) -> usize {
        self.dims.iter().product()
    }

    /// The name of its type, if that is one that no kernel reads.
    pub(super) fn unusable_type(&self) -> Option<&str> {
        if let Data::Other(name) = &self.data { Some(name) } else { None }
    }

    fn parts(&self) -> Result<(Encoding, &Bytes)> {
        match &self.data {
            Data::Stored(encoding, bytes) => Ok((*encoding, bytes)),
            _ => Err(Error::Shape(format!("{} is not a stored weight", self.name))),
        }
    }

    pub fn stored(&self) -> Result<Stored<'_>> {
        let (encoding, data) = self.parts()?;
        Ok(Stored { encoding, data, row_bytes: encoding.bytes(self.dims.iter().skip(1).product()) })
    }

    /// The memory that it takes in its stored form.
    pub fn byte_len(&self) -> usize {
        self.parts().map_or(0, |(_, bytes)| bytes.len())
    }

    pub fn to_vec(&self) -> Result<Vec<f32>> {
        let (encoding, bytes) = self.parts()?;
        let mut values = vec![0.0; self.count()];
        encoding.decode(bytes, &mut values);
        Ok(values)
    }

    pub fn tensor(&self, device: &Device) -> Result<Tensor> {
        Ok(match &self.data {
            Data::Candle(tensor) => tensor.to_device(device)?.reshape(self.dims())?,
            _ => Tensor::from_vec(self.to_vec()?, self.dims(), device)?,
        })
    }

    /// The same values under other dimensions, of the same product.
    pub(super) fn reshaped(self, dims: &[usize]) -> Self {
        Self { dims: dims.into(), ..self }
    }

    /// A run of its first axis, without a copy.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let data = match &self.data {
            Data::Candle(tensor) => Data::Candle(tensor.narrow(0, rows.start, rows.len())?),
            _ => {
                let ((encoding, bytes), row_bytes) = (self.parts()?, self.stored()?.row_bytes);
                let part = bytes.slice(rows.start * row_bytes, rows.len() * row_bytes);
                Data::Stored(encoding, part.ok_or_else(|| Error::Shape(format!("{} has too few rows", self.name)))?)
            }
        };
        Ok(Self { name: self.name.clone(), dims: [&[rows.len()], &self.dims[1..]].concat().into(), data })
    }

    /// Whether it is free of NaN and infinity. Runs on the current rayon pool.
    pub(super) fn is_finite(&self) -> Result<bool> {
        let (encoding, bytes) = self.parts()?;
        Ok(bytes.par_chunks(encoding.bytes(PIECE)).all(|piece| encoding.is_finite(piece)))
    }

    /// A copy in another encoding. Runs on the current rayon pool.
    pub(super) fn converted(&self, to: Encoding) -> Result<Self> {
        let (from, bytes) = self.parts()?;
        let (mut converted, len) = (Vec::new(), to.bytes(self.count()));
        converted.try_reserve_exact(len).map_err(|_| Error::OutOfMemory { bytes: len as u64 })?;
        converted.resize(len, 0);
        let pieces = converted.par_chunks_mut(to.bytes(PIECE)).zip(bytes.par_chunks(from.bytes(PIECE)));
        pieces.enumerate().for_each(|(index, (out, piece))| {
            let mut values = vec![0.0; PIECE.min(self.count() - index * PIECE)];
            from.decode(piece, &mut values);
            out.copy_from_slice(&to.encode(&values));
        });
        Ok(Self::new(&self.name, &self.dims, to, Bytes::held(converted)))
    }

    /// See [`Bytes::release`].
    pub fn release(&self) {
        if let Data::Stored(_, bytes) = &self.data {
            bytes.release();
        }
    }
}

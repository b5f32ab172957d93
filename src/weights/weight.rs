//! One named tensor of a model, unread until a kernel needs it.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::{Bytes, Encoding};
use crate::error::{Error, Result};

/// Values that one thread checks or converts at a time. It is a whole number of any encoding's blocks.
const PIECE: usize = 1 << 18;

#[derive(Clone, Debug)]
enum Data {
    Stored(Encoding, Bytes),
    /// From a candle user's `VarBuilder`.
    Candle(Tensor),
    /// Of a type that is no weight's, such as an integer. A file may hold these if no network asks for them.
    Other(String),
}

/// A LoRA's change to a weight, which is seen as a matrix of its first axis by all the others: `up · down`.
#[derive(Clone, Debug)]
pub(crate) struct Delta {
    pub rank: usize,
    /// `[rows, rank]`, with the strength multiplied in.
    pub up: Arc<[f32]>,
    /// `[rank, columns]`.
    pub down: Arc<[f32]>,
}

/// Its values are the stored ones, times its scales, plus its deltas. Cloning copies none of them.
#[derive(Clone, Debug)]
pub(crate) struct Weight {
    name: Arc<str>,
    dims: Arc<[usize]>,
    data: Data,
    /// None, one for all, or one for each row.
    scales: Arc<[f32]>,
    deltas: Arc<[Delta]>,
}

/// A weight as a matrix, for a kernel to read.
#[derive(Clone, Copy)]
pub(crate) struct Stored<'a> {
    pub encoding: Encoding,
    pub columns: usize,
    pub deltas: &'a [Delta],
    pub data: &'a [u8],
    pub scales: &'a [f32],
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

    /// Applies a row's scale to values decoded from it.
    #[inline(always)]
    pub fn scale(&self, row: usize, values: &mut [f32]) {
        if let Some(scale) = self.scales.get(row).or(self.scales.first()) {
            values.iter_mut().for_each(|value| *value *= scale);
        }
    }

    /// The values from flat index `start` on, scaled but without the deltas.
    fn read(&self, start: usize, mut out: &mut [f32]) {
        self.encoding.decode(&self.data[self.encoding.bytes(start)..self.encoding.bytes(start + out.len())], out);
        let mut at = start;
        while !out.is_empty() && !self.scales.is_empty() {
            let (part, rest) = out.split_at_mut((self.columns - at % self.columns).min(out.len()));
            self.scale(at / self.columns, part);
            (at, out) = (at + part.len(), rest);
        }
    }
}

impl Weight {
    fn of(name: &str, dims: &[usize], data: Data) -> Self {
        Self { name: name.into(), dims: dims.into(), data, scales: Arc::default(), deltas: Arc::default() }
    }

    /// `bytes` must be as long as `dims` and `encoding` say.
    pub fn new(name: &str, dims: &[usize], encoding: Encoding, bytes: Bytes) -> Self {
        Self::of(name, dims, Data::Stored(encoding, bytes))
    }

    pub(super) fn of_other_type(name: &str, dims: &[usize], type_name: String) -> Self {
        Self::of(name, dims, Data::Other(type_name))
    }

    pub(super) fn from_tensor(name: &str, tensor: Tensor) -> Self {
        Self::of(name, tensor.shape().clone().dims(), Data::Candle(tensor))
    }

    pub fn scaled(self, scales: Vec<f32>) -> Self {
        Self { scales: scales.into(), ..self }
    }

    pub fn plus(self, delta: Delta) -> Self {
        Self { deltas: self.deltas.iter().cloned().chain([delta]).collect(), ..self }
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

    /// The number of values in each step of its first axis.
    pub fn columns(&self) -> usize {
        self.dims.iter().skip(1).product()
    }

    /// The name of its type, if that is one that no kernel reads.
    pub(super) fn unusable_type(&self) -> Option<&str> {
        if let Data::Other(name) = &self.data { Some(name) } else { None }
    }

    fn parts(&self) -> Result<(Encoding, &Bytes)> {
        match &self.data {
            Data::Stored(encoding, bytes) => Ok((*encoding, bytes)),
            _ => Err(Error::Shape(format!("{} is not a weight of a supported type", self.name))),
        }
    }

    pub fn stored(&self) -> Result<Stored<'_>> {
        let ((encoding, data), columns) = (self.parts()?, self.columns());
        Ok(Stored {
            encoding,
            columns,
            data,
            row_bytes: encoding.bytes(columns),
            scales: &self.scales,
            deltas: &self.deltas,
        })
    }

    /// The memory that it takes in its stored form.
    pub fn byte_len(&self) -> usize {
        self.parts().map_or(0, |(_, bytes)| bytes.len())
    }

    pub fn to_vec(&self) -> Result<Vec<f32>> {
        let stored = self.stored()?;
        let mut values = vec![0.0; self.count()];
        stored.read(0, &mut values);
        for Delta { rank, up, down } in stored.deltas {
            for (row, up) in values.chunks_mut(stored.columns).zip(up.chunks(*rank)) {
                for (factor, down) in up.iter().zip(down.chunks(stored.columns)) {
                    row.iter_mut().zip(down).for_each(|(value, down)| *value += factor * down);
                }
            }
        }
        Ok(values)
    }

    pub fn tensor(&self, device: &Device) -> Result<Tensor> {
        Ok(match &self.data {
            Data::Candle(tensor) => tensor.to_device(device)?.reshape(self.dims())?,
            _ => Tensor::from_vec(self.to_vec()?, self.dims(), device)?,
        })
    }

    /// The same values under other dimensions, of the same product.
    pub fn reshaped(self, dims: &[usize]) -> Self {
        Self { dims: dims.into(), ..self }
    }

    /// A run of its first axis, without a copy of the stored values.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        if rows.end > self.dims[0] {
            return Err(Error::Shape(format!("{} has no row {}, being {:?}", self.name, rows.end - 1, self.dims)));
        }
        let data = match &self.data {
            Data::Candle(tensor) => Data::Candle(tensor.narrow(0, rows.start, rows.len())?),
            _ => {
                let (encoding, bytes) = self.parts()?;
                let [start, len] = [rows.start, rows.len()].map(|count| encoding.bytes(count * self.columns()));
                Data::Stored(encoding, bytes.slice(start, len).ok_or_else(|| Error::Shape(self.name.to_string()))?)
            }
        };
        let cut = |delta: &Delta| Delta {
            up: delta.up[rows.start * delta.rank..rows.end * delta.rank].into(),
            ..delta.clone()
        };
        Ok(Self {
            name: self.name.clone(),
            dims: [&[rows.len()], &self.dims[1..]].concat().into(),
            data,
            scales: if self.scales.len() > 1 { self.scales[rows.clone()].into() } else { self.scales.clone() },
            deltas: self.deltas.iter().map(cut).collect(),
        })
    }

    /// A transposed f32 copy of a matrix.
    pub(super) fn transposed(&self) -> Result<Self> {
        let (values, columns) = (self.to_vec()?, self.columns());
        let values = (0..columns).flat_map(|column| values[column..].iter().step_by(columns));
        let bytes = Bytes::held(values.flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>());
        Ok(Self::new(&self.name, &[columns, self.dims[0]], Encoding::F32, bytes))
    }

    /// Whether it is free of NaN and infinity. Runs on the current rayon pool.
    pub(super) fn is_finite(&self) -> Result<bool> {
        let (encoding, bytes) = self.parts()?;
        let scales = self.scales.iter().all(|scale| scale.is_finite());
        Ok(scales && bytes.par_chunks(encoding.bytes(PIECE)).all(|piece| encoding.is_finite(piece)))
    }

    /// Its bytes in the encoding `to`, with its scales applied. Runs on the current rayon pool.
    pub(super) fn encoded(&self, to: Encoding) -> Result<Bytes> {
        let (stored, len) = (self.stored()?, to.bytes(self.count()));
        if stored.encoding == to && self.scales.is_empty() {
            return Ok(self.parts()?.1.clone());
        }
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).map_err(|_| Error::OutOfMemory { bytes: len as u64 })?;
        bytes.resize(len, 0);
        let done = bytes.par_chunks_mut(to.bytes(PIECE)).enumerate().try_for_each(|(index, out)| {
            let mut values = vec![0.0; PIECE.min(self.count() - index * PIECE)];
            stored.read(index * PIECE, &mut values);
            to.encode(&values).filter(|piece| to.is_finite(piece)).map(|piece| out.copy_from_slice(&piece))
        });
        done.ok_or_else(|| Error::setting("type", format!("the values of {} do not fit in {to}", self.name)))?;
        Ok(Bytes::held(bytes))
    }

    /// Its bytes, if they are a file's pages that can be given back, and otherwise 0.
    pub fn mapped_len(&self) -> usize {
        self.parts().map_or(0, |(_, bytes)| if bytes.is_mapped() { bytes.len() } else { 0 })
    }

    /// The same weight in memory of its own. Unless `filled`, that is only reserved, and reads as zeros.
    pub(super) fn owned(&self, to: Encoding, filled: bool) -> Result<Self> {
        let len = to.bytes(self.count());
        let mut bytes = memmap2::MmapMut::map_anon(len).map_err(|_| Error::OutOfMemory { bytes: len as u64 })?;
        if filled {
            bytes.copy_from_slice(self.parts()?.1);
        }
        Ok(Self { data: Data::Stored(to, Bytes::held(bytes)), ..self.clone() })
    }

    /// See [`Bytes::fetch`].
    pub fn fetch(&self, now: bool) {
        if let Data::Stored(_, bytes) = &self.data {
            bytes.fetch(now);
        }
    }

    /// See [`Bytes::release`].
    pub fn release(&self) {
        if let Data::Stored(_, bytes) = &self.data {
            bytes.release();
        }
    }
}

/// The same for two weights exactly when their values are, for as long as one of them is kept.
pub(crate) type WeightId = [usize; 3];

impl Weight {
    pub fn id(&self) -> WeightId {
        let deltas = if self.deltas.is_empty() { 0 } else { self.deltas.as_ptr().addr() };
        [self.parts().map_or(0, |(_, bytes)| bytes.as_ptr().addr()), self.byte_len(), deltas]
    }

    /// Whether this is the last copy of a weight with a LoRA, so that no network has it any more.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn is_orphan(&self) -> bool {
        !self.deltas.is_empty() && Arc::strong_count(&self.deltas) == 1
    }
}

//! One named tensor of a model, unread until a kernel needs it.

mod copies;
mod lora;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use candle_core::{Device, Tensor};

use super::bytes::Bytes;
use super::encoding::Encoding;
use crate::error::{Error, Result};
use crate::progress::Monitor;
pub(crate) use lora::LoraDelta;
use lora::LoraFactors;

#[derive(Clone, Debug)]
enum Data {
    Stored(Encoding, Bytes),
    /// The rows of several stored weights, one after another, as a fused GEMM reads them.
    Stacked(Arc<[Weight]>),
    /// From a candle user's `VarBuilder`.
    Candle(Tensor),
    /// Of a dtype that is no weight's, such as an integer. A file may hold these if no network asks
    /// for them.
    Unsupported(String),
}

/// Where a weight's values come from, apart from its deltas.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Origin {
    Model,
    /// It is one of [`LoraFactors`].
    LoraFactor,
    /// It is a copy with adapters merged in, or holds one.
    Merge,
}

/// Its values are the stored ones, times its scales, plus its deltas. Cloning copies none of them.
#[derive(Clone, Debug)]
pub(crate) struct Weight {
    name: Arc<str>,
    dims: Arc<[usize]>,
    data: Data,
    /// None, one for all, or one for each row.
    scales: Arc<[f32]>,
    deltas: Arc<[LoraDelta]>,
    /// Shared by its clones, so that all graphs that use it as a branch share one copy.
    factors: Arc<OnceLock<LoraFactors>>,
    origin: Origin,
}

/// The same for two weights exactly when their values are, for as long as one of them is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WeightId {
    data: u64,
    bytes: usize,
    deltas: usize,
}

/// A weight as a matrix, for a kernel to read.
#[derive(Clone, Copy)]
pub(crate) struct StoredMatrix<'a> {
    pub encoding: Encoding,
    pub columns: usize,
    pub deltas: &'a [LoraDelta],
    pub data: &'a [u8],
    pub scales: &'a [f32],
    row_bytes: usize,
}

impl<'a> StoredMatrix<'a> {
    #[inline(always)]
    pub fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    #[inline(always)]
    pub fn bytes(&self, row: usize, columns: Range<usize>) -> &'a [u8] {
        let start = self.encoding.byte_len(columns.start);
        let end = self.encoding.byte_len(columns.end);
        &self.data[row * self.row_bytes..][start..end]
    }

    /// Applies a row's scale to values decoded from it.
    #[inline(always)]
    pub fn scale(&self, row: usize, values: &mut [f32]) {
        if let Some(scale) = self.scales.get(row).or(self.scales.first()) {
            for value in values {
                *value *= scale;
            }
        }
    }

    /// The values from flat index `start` on, scaled but without the deltas.
    fn read(&self, start: usize, mut out: &mut [f32]) {
        let bytes = self.encoding.byte_len(start)..self.encoding.byte_len(start + out.len());
        self.encoding.decode(&self.data[bytes], out);
        let mut index = start;
        while !out.is_empty() && !self.scales.is_empty() {
            let len = (self.columns - index % self.columns).min(out.len());
            let (row, rest) = out.split_at_mut(len);
            self.scale(index / self.columns, row);
            index += len;
            out = rest;
        }
    }
}

impl Weight {
    fn from_data(name: &str, dims: &[usize], data: Data) -> Self {
        Self {
            name: name.into(),
            dims: dims.into(),
            data,
            scales: Arc::default(),
            deltas: Arc::default(),
            factors: Arc::default(),
            origin: Origin::Model,
        }
    }

    /// `bytes` must be as long as `dims` and `encoding` say.
    pub fn new(name: &str, dims: &[usize], encoding: Encoding, bytes: Bytes) -> Self {
        Self::from_data(name, dims, Data::Stored(encoding, bytes))
    }

    pub(super) fn from_f32(name: &str, dims: &[usize], values: &[f32]) -> Self {
        let bytes = Encoding::F32.encode(values).unwrap_or_default();
        Self::new(name, dims, Encoding::F32, Bytes::from_buffer(bytes))
    }

    pub(super) fn unsupported(name: &str, dims: &[usize], type_name: String) -> Self {
        Self::from_data(name, dims, Data::Unsupported(type_name))
    }

    pub(super) fn from_tensor(name: &str, tensor: Tensor) -> Self {
        let dims = tensor.dims().to_vec();
        Self::from_data(name, &dims, Data::Candle(tensor))
    }

    /// Joins weights along their first axis, without a copy. Matrices must be
    /// [stackable](Self::is_stackable), and alike in their columns and their encoding.
    pub fn stack(mut segments: Vec<Self>) -> Self {
        if segments.len() == 1 {
            return segments.swap_remove(0);
        }
        let mut dims = segments[0].dims.to_vec();
        dims[0] = segments.iter().map(|segment| segment.dims[0]).sum();
        let name = segments[0].name.clone();
        let mut origins = segments.iter().map(|segment| segment.origin);
        Self {
            origin: origins
                .find(|&origin| origin != Origin::Model)
                .unwrap_or(Origin::Model),
            ..Self::from_data(&name, &dims, Data::Stacked(segments.into()))
        }
    }

    /// Rows come in multiples of 8, so that what follows them in a stack stays aligned.
    pub fn is_stackable(&self) -> bool {
        matches!(self.data, Data::Stored(..))
            && self.scales.is_empty()
            && self.deltas.is_empty()
            && self.dims[0].is_multiple_of(8)
    }

    /// The weights that it was stacked from, or else itself.
    pub fn segments(&self) -> &[Self] {
        match &self.data {
            Data::Stacked(segments) => segments,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn with_scales(mut self, scales: Vec<f32>) -> Self {
        self.scales = scales.into();
        self
    }

    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn scales(&self) -> &[f32] {
        &self.scales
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

    /// The name of its dtype, if that is one that no kernel reads.
    pub(super) fn unsupported_dtype(&self) -> Option<&str> {
        match &self.data {
            Data::Unsupported(name) => Some(name),
            _ => None,
        }
    }

    fn storage(&self) -> Result<(Encoding, &Bytes)> {
        match &self.data {
            Data::Stored(encoding, bytes) => Ok((*encoding, bytes)),
            _ => Err(Error::Shape(format!(
                "{} is not a weight of a supported type",
                self.name
            ))),
        }
    }

    /// The bytes of each of its segments.
    fn all_bytes(&self) -> impl Iterator<Item = &Bytes> {
        let segments = self.segments().iter();
        segments.filter_map(|segment| Some(segment.storage().ok()?.1))
    }

    pub fn encoding(&self) -> Result<Encoding> {
        Ok(self.segments()[0].storage()?.0)
    }

    /// Fails for a stacked weight, whose [segments](Self::segments) lie apart.
    pub fn stored(&self) -> Result<StoredMatrix<'_>> {
        let (encoding, data) = self.storage()?;
        Ok(StoredMatrix {
            encoding,
            columns: self.columns(),
            data,
            row_bytes: encoding.byte_len(self.columns()),
            scales: &self.scales,
            deltas: &self.deltas,
        })
    }

    /// The memory that it takes in its stored form.
    pub fn byte_len(&self) -> usize {
        self.all_bytes().map(|bytes| bytes.len()).sum()
    }

    /// Those of its bytes that are a file's pages, and so can be given back.
    pub fn mapped_len(&self) -> usize {
        let mapped = self.all_bytes().filter(|bytes| bytes.is_mapped());
        mapped.map(|bytes| bytes.len()).sum()
    }

    /// The values of a weight that has no LoRA.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        self.merged(&[])
    }

    /// One step of its first axis, without its LoRAs.
    pub(super) fn row(&self, row: usize) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.columns()];
        self.stored()?.read(row * values.len(), &mut values);
        Ok(values)
    }

    /// Its values, with its LoRAs merged at these strengths.
    pub fn merged(&self, strengths: &[f32]) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.count()];
        let mut start = 0;
        for segment in self.segments() {
            let end = start + segment.count();
            segment.stored()?.read(0, &mut values[start..end]);
            start = end;
        }
        let columns = self.columns();
        for delta in self.deltas() {
            let unbound = || Error::Shape(format!("the LoRA on {} has no strength", self.name));
            let strength = strengths.get(delta.adapter).ok_or_else(unbound)?;
            for (row, up) in values.chunks_mut(columns).zip(delta.up.chunks(delta.rank)) {
                for (factor, down) in up.iter().zip(delta.down.chunks(columns)) {
                    for (value, down) in row.iter_mut().zip(down) {
                        *value += strength * factor * down;
                    }
                }
            }
        }
        Ok(values)
    }

    /// A weight that has no LoRA, as a candle tensor.
    pub fn tensor(&self, device: &Device) -> Result<Tensor> {
        Ok(match &self.data {
            Data::Candle(tensor) => tensor.to_device(device)?.reshape(self.dims())?,
            _ => Tensor::from_vec(self.to_vec()?, self.dims(), device)?,
        })
    }

    /// The same values in another shape.
    pub fn reshaped(mut self, dims: &[usize]) -> Self {
        self.dims = dims.into();
        self
    }

    /// A range of its first axis, without a copy of the stored values.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        if rows.end > self.dims[0] {
            return Err(Error::Shape(format!(
                "{} has no row {}, being {:?}",
                self.name,
                rows.end - 1,
                self.dims
            )));
        }
        let data = match &self.data {
            Data::Candle(tensor) => Data::Candle(tensor.narrow(0, rows.start, rows.len())?),
            Data::Stacked(segments) => return Self::rows_of_stack(segments, rows),
            _ => {
                let (encoding, bytes) = self.storage()?;
                let start = encoding.byte_len(rows.start * self.columns());
                let len = encoding.byte_len(rows.len() * self.columns());
                let out_of_range = || Error::Shape(self.name.to_string());
                Data::Stored(encoding, bytes.slice(start, len).ok_or_else(out_of_range)?)
            }
        };
        let mut dims = self.dims.to_vec();
        dims[0] = rows.len();
        let mut weight = Self::from_data(&self.name, &dims, data);
        weight.scales = if self.scales.len() > 1 {
            self.scales[rows.clone()].into()
        } else {
            self.scales.clone()
        };
        let deltas = self.deltas.iter().map(|delta| LoraDelta {
            up: delta.up[rows.start * delta.rank..rows.end * delta.rank].into(),
            ..delta.clone()
        });
        weight.deltas = deltas.collect();
        weight.origin = self.origin;
        Ok(weight)
    }

    fn rows_of_stack(segments: &[Self], rows: Range<usize>) -> Result<Self> {
        let mut parts = Vec::new();
        let mut first_row = 0;
        for segment in segments {
            let len = segment.dims[0];
            let start = rows.start.saturating_sub(first_row);
            let end = rows.end.saturating_sub(first_row).min(len);
            if start < end {
                parts.push(segment.rows(start..end)?);
            }
            first_row += len;
        }
        Ok(Self::stack(parts))
    }

    /// See [`Bytes::prefetch`].
    pub fn prefetch(&self) {
        for bytes in self.all_bytes() {
            bytes.prefetch();
        }
    }

    /// See [`Bytes::prefault`].
    pub fn prefault(&self, monitor: &Monitor) -> Result<()> {
        self.all_bytes()
            .try_for_each(|bytes| bytes.prefault(monitor))
    }

    /// See [`Bytes::release`].
    pub fn release(&self) {
        for bytes in self.all_bytes() {
            bytes.release();
        }
    }

    pub fn id(&self) -> WeightId {
        let mut addresses = DefaultHasher::new();
        for bytes in self.all_bytes() {
            bytes.as_ptr_range().hash(&mut addresses);
        }
        let has_deltas = !self.deltas.is_empty();
        WeightId {
            data: addresses.finish(),
            bytes: self.byte_len(),
            deltas: if has_deltas {
                self.deltas.as_ptr().addr()
            } else {
                0
            },
        }
    }

    /// Whether a LoRA has made or changed it.
    pub fn is_adapted(&self) -> bool {
        self.origin != Origin::Model || !self.deltas.is_empty()
    }

    /// Whether this is the last clone of a weight that a LoRA made, so that no network has it.
    pub fn is_orphan(&self) -> bool {
        self.is_adapted() && Arc::strong_count(&self.factors) == 1
    }
}

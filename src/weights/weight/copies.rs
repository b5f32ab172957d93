//! Passes over all of a weight's values: checking, converting and copying them.

use memmap2::MmapMut;
use rayon::prelude::*;

use super::{Data, Origin, Weight};
use crate::error::{Error, Result};
use crate::weights::bytes::Bytes;
use crate::weights::encoding::Encoding;

/// Elements that one thread checks or converts at a time: a whole number of any encoding's blocks.
const CHUNK: usize = 1 << 18;

impl Weight {
    /// A transposed copy of a matrix.
    pub(in crate::weights) fn transposed(&self) -> Result<Self> {
        if let Data::Candle(tensor) = &self.data {
            return Ok(Self::from_tensor(&self.name, tensor.t()?.contiguous()?));
        }
        let values = self.to_vec()?;
        let columns = self.columns();
        let mut transposed = Vec::with_capacity(values.len());
        for column in 0..columns {
            transposed.extend(values[column..].iter().step_by(columns));
        }
        let dims = [columns, self.dims[0]];
        Ok(Self::from_f32(&self.name, &dims, &transposed))
    }

    /// Whether it is free of NaN and infinity. Runs on the current rayon pool.
    pub(in crate::weights) fn is_finite(&self) -> Result<bool> {
        let (encoding, bytes) = self.storage()?;
        let chunks = bytes.par_chunks(encoding.byte_len(CHUNK));
        Ok(self.scales.iter().all(|scale| scale.is_finite())
            && chunks.all(|chunk| encoding.is_finite(chunk)))
    }

    /// Its bytes in the encoding `to`, with its scales applied. Runs on the current rayon pool.
    pub(in crate::weights) fn encoded(&self, to: Encoding) -> Result<Bytes> {
        let stored = self.stored()?;
        if stored.encoding == to && self.scales.is_empty() {
            return Ok(self.storage()?.1.clone());
        }
        let len = to.byte_len(self.count());
        let mut bytes = Vec::new();
        if bytes.try_reserve_exact(len).is_err() {
            return Err(Error::OutOfMemory { bytes: len as u64 });
        }
        bytes.resize(len, 0);
        let chunks = bytes.par_chunks_mut(to.byte_len(CHUNK)).enumerate();
        let converted = chunks.try_for_each(|(index, out)| {
            let mut values = vec![0.0; CHUNK.min(self.count() - index * CHUNK)];
            stored.read(index * CHUNK, &mut values);
            let encoded = to.encode(&values).filter(|encoded| to.is_finite(encoded))?;
            out.copy_from_slice(&encoded);
            Some(())
        });
        if converted.is_none() {
            let problem = format!("the values of {} do not fit in {to}", self.name);
            return Err(Error::setting("type", problem));
        }
        Ok(Bytes::from_buffer(bytes))
    }

    /// A copy in `encoding`, with each row replaced by `f(index, row)`. Runs on the current rayon
    /// pool.
    pub(in crate::weights) fn map_rows(
        &self,
        encoding: Encoding,
        f: impl Fn(usize, &[f32]) -> Result<Vec<f32>> + Sync,
    ) -> Result<Self> {
        let mut bytes = map_anonymous(encoding.byte_len(self.count()))?;
        let rows = bytes.par_chunks_mut(encoding.byte_len(self.columns()));
        rows.enumerate().try_for_each(|(index, out)| {
            let encoded = encoding.encode(&f(index, &self.row(index)?)?);
            let Some(encoded) = encoded.filter(|encoded| encoding.is_finite(encoded)) else {
                let problem = format!("it makes the values of {} too large", self.name);
                return Err(Error::setting("lora", problem));
            };
            out.copy_from_slice(&encoded);
            Ok(())
        })?;
        Ok(Self {
            origin: Origin::Merge,
            ..Self::new(&self.name, &self.dims, encoding, Bytes::from_buffer(bytes))
        })
    }

    /// A copy in anonymous memory, which keeps no file mapped.
    pub(in crate::weights) fn copy_to_memory(&self) -> Result<Self> {
        let (encoding, bytes) = self.storage()?;
        let mut copy = map_anonymous(encoding.byte_len(self.count()))?;
        copy.copy_from_slice(bytes);
        Ok(Self {
            data: Data::Stored(encoding, Bytes::from_buffer(copy)),
            ..self.clone()
        })
    }

    /// A stand-in for a dry run, of its size in `encoding`. The memory is only reserved, and reads
    /// as zeros.
    pub(in crate::weights) fn placeholder(&self, encoding: Encoding) -> Result<Self> {
        let zeros = map_anonymous(encoding.byte_len(self.count()))?;
        Ok(Self {
            data: Data::Stored(encoding, Bytes::from_buffer(zeros)),
            ..self.clone()
        })
    }
}

fn map_anonymous(len: usize) -> Result<MmapMut> {
    MmapMut::map_anon(len).map_err(|_| Error::OutOfMemory { bytes: len as u64 })
}

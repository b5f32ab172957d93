//! Passes over all of a weight's values: checking, converting and copying them.

use memmap2::MmapMut;

use super::{Data, Origin, Weight};
use crate::error::{Error, Result};
use crate::progress::{Monitor, PIECE_BYTES};
use crate::weights::bytes::Bytes;
use crate::weights::encoding::Encoding;

/// Elements that one thread checks at a time: a whole number of any encoding's blocks. The model hash
/// that results store depends on it.
const CHECKED_CHUNK: usize = 1 << 17;
/// The same for converting, which is far slower.
const CHUNK: usize = 1 << 13;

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

    /// Whether it is free of NaN and infinity.
    pub(in crate::weights) fn is_finite(&self) -> Result<bool> {
        let (encoding, bytes) = self.storage()?;
        Ok(self.has_finite_scales() && encoding.is_finite(bytes))
    }

    fn has_finite_scales(&self) -> bool {
        self.scales.iter().all(|scale| scale.is_finite())
    }

    /// A checksum of all its values, or `None` unless they are finite. Runs on the current rayon pool.
    pub(in crate::weights) fn checksum(&self, monitor: &Monitor) -> Result<Option<u32>> {
        let (encoding, bytes) = self.storage()?;
        let chunks = bytes.chunks(encoding.byte_len(CHECKED_CHUNK));
        let mut sums = vec![None; chunks.len()];
        monitor.par_for_each(chunks.zip(&mut sums), |(chunk, sum)| {
            let mut crc = flate2::Crc::new();
            crc.update(chunk);
            *sum = encoding.is_finite(chunk).then(|| crc.sum());
            Ok(())
        })?;
        let scales = self.scales.iter().map(|scale| Some(scale.to_bits()));
        let mut crc = flate2::Crc::new();
        for word in sums.into_iter().chain(scales) {
            let Some(word) = word else {
                return Ok(None);
            };
            crc.update(&word.to_le_bytes());
        }
        Ok(self.has_finite_scales().then(|| crc.sum()))
    }

    /// Its bytes in the encoding `to`, with its scales applied. Runs on the current rayon pool.
    pub(in crate::weights) fn encoded(&self, to: Encoding, monitor: &Monitor) -> Result<Bytes> {
        let stored = self.stored()?;
        if stored.encoding == to && self.scales.is_empty() {
            return Ok(self.storage()?.1.clone());
        }
        let mut bytes = map_anonymous(to.byte_len(self.count()))?;
        let chunks = bytes.chunks_mut(to.byte_len(CHUNK)).enumerate();
        monitor.par_for_each(chunks, |(index, out)| {
            let mut values = vec![0.0; CHUNK.min(self.count() - index * CHUNK)];
            stored.read(index * CHUNK, &mut values);
            let Some(encoded) = to.encode(&values).filter(|encoded| to.is_finite(encoded)) else {
                let problem = format!("the values of {} do not fit in {to}", self.name);
                return Err(Error::setting("type", problem));
            };
            out.copy_from_slice(&encoded);
            Ok(())
        })?;
        Ok(Bytes::from_buffer(bytes))
    }

    /// A copy in `encoding`, with each row replaced by `f(index, row)`. Runs on the current rayon
    /// pool.
    pub(in crate::weights) fn map_rows(
        &self,
        encoding: Encoding,
        monitor: &Monitor,
        f: impl Fn(usize, &[f32]) -> Result<Vec<f32>> + Sync,
    ) -> Result<Self> {
        let mut bytes = map_anonymous(encoding.byte_len(self.count()))?;
        let rows = bytes.chunks_mut(encoding.byte_len(self.columns()));
        monitor.par_for_each(rows.enumerate(), |(index, out)| {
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

    /// A copy in anonymous memory, which keeps no file mapped. Runs on the current rayon pool.
    pub(in crate::weights) fn copy_to_memory(&self, monitor: &Monitor) -> Result<Self> {
        let (encoding, bytes) = self.storage()?;
        let mut copy = map_anonymous(encoding.byte_len(self.count()))?;
        let pieces = copy.chunks_mut(PIECE_BYTES).zip(bytes.chunks(PIECE_BYTES));
        monitor.par_for_each(pieces, |(to, from)| {
            to.copy_from_slice(from);
            Ok(())
        })?;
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

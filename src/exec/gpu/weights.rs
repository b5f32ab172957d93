//! Putting weights on a card.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::sizes::{Piece, padded};
use super::slices::Batch;
use super::{Gpu, Precision, Runner};
use crate::error::Result;
use crate::exec::{Stay, Storage};
use crate::progress::{Monitor, lock};
use crate::weights::{Encoding, Weight, WeightId};

/// What is copied between two chances to pause or cancel, and about how long that takes.
const COPY: (usize, Duration) = (2 << 20, Duration::from_micros(500));

/// Part of a buffer.
pub(in crate::exec) struct Span<B> {
    pub buffer: Arc<B>,
    pub bytes: Range<usize>,
}

impl<B> Clone for Span<B> {
    fn clone(&self) -> Self {
        Self { buffer: self.buffer.clone(), bytes: self.bytes.clone() }
    }
}

/// Some rows of a weight, as the products read them. A vector is one row of f32.
pub(in crate::exec) struct Matrix<B> {
    pub data: Span<B>,
    pub encoding: Encoding,
    /// Which of the whole weight's rows these are.
    pub rows: Range<usize>,
    /// With their number, which is 1 or the number of rows.
    pub scales: Option<(Span<B>, usize)>,
}

/// What a node reads.
pub(in crate::exec) struct Weights<'a, B> {
    pub matrix: Option<&'a Matrix<B>>,
    /// A norm's weight, and any bias.
    pub vectors: [Option<Span<B>>; 2],
}

/// Turning a stored weight into `[rows][taps][channels, padded to eights]`, with its scales and LoRAs applied.
pub(in crate::exec) struct Preparation<B> {
    pub from: Matrix<B>,
    pub to: Matrix<B>,
    pub channels: usize,
    pub taps: usize,
    /// Several LoRAs are one of their ranks together: `[rows, rank]`, `[rank, columns]`, and the rank.
    pub lora: Option<(Span<B>, Span<B>, usize)>,
}

pub(super) struct Loaded<B> {
    /// Kept so that its id stays its own.
    pub weight: Weight,
    pub pieces: Vec<Matrix<B>>,
    pub bytes: u64,
}

/// By the encoding that a weight is prepared in, if any.
pub(super) type Cache<B> = HashMap<(WeightId, Option<Encoding>), Arc<Loaded<B>>>;

pub(in crate::exec) fn float_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub(super) struct Loader<'a, G: Gpu> {
    pub runner: &'a Runner<G>,
    pub storage: Storage,
    pub precision: Precision,
    pub monitor: &'a Monitor,
    /// All that it has loaded.
    held: Cache<G::Buffer>,
}

impl<'a, G: Gpu> Loader<'a, G> {
    pub fn new(runner: &'a Runner<G>, storage: Storage, precision: Precision, monitor: &'a Monitor) -> Self {
        Self { runner, storage, precision, monitor, held: Cache::default() }
    }

    pub fn allocate(&self, bytes: usize) -> Result<Span<G::Buffer>> {
        Ok(Span { buffer: Arc::new(self.runner.gpu.allocate(bytes)?), bytes: 0..bytes })
    }

    fn copy(&self, to: &Span<G::Buffer>, bytes: &[u8], ahead: bool) -> Result<()> {
        for (index, piece) in bytes.chunks(COPY.0).enumerate() {
            let paced = self.monitor.admit(COPY.1)?.is_some();
            self.runner.gpu.upload(&to.buffer, to.bytes.start + index * COPY.0, piece, ahead)?;
            if paced {
                self.runner.gpu.wait()?;
            }
        }
        Ok(())
    }

    /// Copies a weight as it is stored.
    pub fn fill(&self, to: &Span<G::Buffer>, weight: &Weight, ahead: bool) -> Result<()> {
        self.copy(to, weight.stored()?.data, ahead)?;
        self.release(weight);
        Ok(())
    }

    fn release(&self, weight: &Weight) {
        if self.storage.pages != Stay::Always {
            weight.release();
        }
    }

    fn floats(&self, values: &[f32]) -> Result<Option<Span<G::Buffer>>> {
        let send = |span| self.copy(&span, &float_bytes(values), false).map(|()| span);
        (!values.is_empty()).then(|| self.allocate(padded(4 * values.len())).and_then(send)).transpose()
    }

    /// A piece whose stored form is, or will be, in `data`.
    pub fn stored(&self, piece: &Piece, data: Span<G::Buffer>) -> Result<Matrix<G::Buffer>> {
        let (stored, rows) = (piece.weight.stored()?, piece.first_row..piece.first_row + piece.weight.dims()[0]);
        let scales = self.floats(stored.scales)?.map(|scales| (scales, stored.scales.len()));
        Ok(Matrix { data, encoding: stored.encoding, rows, scales })
    }

    pub fn preparation(
        &self,
        piece: &Piece,
        from: Matrix<G::Buffer>,
        data: Span<G::Buffer>,
        encoding: Encoding,
    ) -> Result<Preparation<G::Buffer>> {
        let (stored, channels) = (piece.weight.stored()?, piece.weight.dims()[1]);
        let of_row =
            |row: usize| stored.deltas.iter().flat_map(move |delta| &delta.up[row * delta.rank..][..delta.rank]);
        let up: Vec<f32> = (0..from.rows.len()).flat_map(of_row).copied().collect();
        let down: Vec<f32> = stored.deltas.iter().flat_map(|delta| &*delta.down).copied().collect();
        let rank = down.len() / stored.columns;
        let lora = self.floats(&up)?.zip(self.floats(&down)?).map(|(up, down)| (up, down, rank));
        let to = Matrix { data, encoding, rows: from.rows.clone(), scales: None };
        Ok(Preparation { from, to, channels, taps: stored.columns / channels, lora })
    }

    fn load_piece(&self, piece: &Piece) -> Result<Matrix<G::Buffer>> {
        let stored = self.stored(piece, self.allocate(piece.stored_bytes())?)?;
        self.fill(&stored.data, &piece.weight, false)?;
        let Some(encoding) = piece.prepared else { return Ok(stored) };
        let job = self.preparation(piece, stored, self.allocate(piece.prepared_bytes())?, encoding)?;
        let mut batch = Batch::default();
        batch.extend(0, self.runner.gpu.prepare(&job, self.precision)?);
        batch.run(self.runner, self.monitor, 0..batch.launches.len(), &mut None).map(|()| job.to)
    }

    /// A weight that stays for the session, or for good.
    pub fn load(&mut self, weight: &Weight) -> Result<Arc<Loaded<G::Buffer>>> {
        let (sizes, is_vector) = (self.runner.gpu.sizes(), weight.dims().len() == 1);
        let key = (weight.id(), if is_vector { None } else { sizes.prepared(weight, self.precision)? });
        let kept = || lock(&self.runner.kept).get(&key).filter(|_| self.storage.card == Stay::Always).cloned();
        if let Some(loaded) = self.held.get(&key).cloned().or_else(kept) {
            return Ok(self.held.entry(key).or_insert(loaded).clone());
        }
        let pieces: Vec<_> = if is_vector {
            let vector = |data| Matrix { data, encoding: Encoding::F32, rows: 0..1, scales: None };
            self.floats(&weight.to_vec()?)?.into_iter().map(vector).collect()
        } else {
            Piece::cut(sizes, weight, self.precision)?
                .iter()
                .map(|piece| self.load_piece(piece))
                .collect::<Result<_>>()?
        };
        self.release(weight);
        let bytes =
            |piece: &Matrix<_>| piece.data.bytes.len() + piece.scales.as_ref().map_or(0, |scales| scales.0.bytes.len());
        let loaded =
            Arc::new(Loaded { weight: weight.clone(), bytes: pieces.iter().map(bytes).sum::<usize>() as u64, pieces });
        if self.storage.card == Stay::Always {
            lock(&self.runner.kept).insert(key, loaded.clone());
        }
        Ok(self.held.entry(key).or_insert(loaded).clone())
    }
}

//! Putting weights on a GPU.

use std::cell::Cell;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::device::{DeviceMatrix, Gpu, Repack};
use super::memory::{BufferSlice, Memory, MergeInput};
use super::params::{Int, RepackParams};
use super::sizing::{Piece, VECTOR_LAYOUT, padded};
use super::slicer::{LaunchList, Slicer};
use crate::error::{Error, Result};
use crate::exec::executor::Residency;
use crate::exec::weight_cache::{DeviceWeight, WeightLayout};
use crate::progress::{Monitor, lock};
use crate::weights::{Encoding, Weight};

/// What is copied between two chances to pause or cancel, and about how long that takes.
const COPY_BYTES: usize = 2 << 20;
const COPY_TIME: Duration = Duration::from_micros(500);

/// A whole weight on a GPU. A vector is one piece.
pub(super) struct GpuWeight<B> {
    source: Weight,
    layout: WeightLayout,
    pub pieces: Vec<DeviceMatrix<B>>,
    /// The strengths at which its LoRAs are merged into the pieces, once they are.
    merged_strengths: Mutex<Option<Vec<f32>>>,
}

impl<B> DeviceWeight for GpuWeight<B> {
    fn source(&self) -> &Weight {
        &self.source
    }

    fn bytes(&self) -> u64 {
        let pieces = self.pieces.iter();
        let slices = pieces.flat_map(|piece| piece.scales.iter().chain([&piece.data]));
        slices.map(|slice| slice.bytes.len() as u64).sum()
    }
}

/// The launches that merge a weight's LoRAs into it. They are kept, so that a change of strength
/// creates nothing.
pub(super) struct LoraMerge<G: Gpu> {
    pieces: Vec<PieceMerge<G>>,
    weight: Arc<GpuWeight<G::Buffer>>,
}

struct PieceMerge<G: Gpu> {
    launches: LaunchList<G>,
    repack: Repack<G::Buffer>,
    source: Weight,
}

pub(super) struct Uploader<'a, G: Gpu> {
    pub gpu: &'a G,
    pub slicer: &'a Slicer,
    pub monitor: &'a Monitor,
    /// How long the files' pages stay in RAM.
    pub host_residency: Residency,
    /// Holds each piece as it is stored, until it is repacked.
    pub staging: Cell<Option<BufferSlice<G::Buffer>>>,
}

impl<G: Gpu> Uploader<'_, G> {
    pub fn allocate(&self, bytes: usize) -> Result<BufferSlice<G::Buffer>> {
        Ok(BufferSlice {
            buffer: Arc::new(self.gpu.allocate(bytes)?),
            bytes: 0..bytes,
        })
    }

    fn copy(&self, to: &G::Buffer, offset: usize, bytes: &[u8], prefetch: bool) -> Result<()> {
        for (index, chunk) in bytes.chunks(COPY_BYTES).enumerate() {
            let is_paced = self.monitor.admit(COPY_TIME)?.is_some();
            let start = offset + index * COPY_BYTES;
            self.gpu.upload(to, start, chunk, prefetch)?;
            if is_paced {
                self.gpu.wait()?;
            }
        }
        Ok(())
    }

    /// Copies a weight as it is stored.
    pub fn copy_stored(
        &self,
        to: &BufferSlice<G::Buffer>,
        weight: &Weight,
        prefetch: bool,
    ) -> Result<()> {
        let mut offset = to.bytes.start;
        for segment in weight.segments() {
            self.copy(&to.buffer, offset, segment.stored()?.data, prefetch)?;
            offset += segment.byte_len();
        }
        self.release_pages(weight);
        Ok(())
    }

    fn release_pages(&self, weight: &Weight) {
        if self.host_residency != Residency::Resident {
            weight.release();
        }
    }

    /// A new buffer with these values, or `None` if there are none.
    fn floats(&self, values: &[f32]) -> Result<Option<BufferSlice<G::Buffer>>> {
        if values.is_empty() {
            return Ok(None);
        }
        let slice = self.allocate(padded(4 * values.len()))?;
        self.write_floats(&slice, values)?;
        Ok(Some(slice))
    }

    /// A piece whose stored form is, or will be, in `data`.
    pub fn stored_matrix(
        &self,
        piece: &Piece,
        data: BufferSlice<G::Buffer>,
    ) -> Result<DeviceMatrix<G::Buffer>> {
        Ok(DeviceMatrix {
            scales: self.floats(piece.weight.scales())?,
            scale_count: piece.weight.scales().len(),
            ..plain_matrix(piece, data, piece.weight.encoding()?)
        })
    }

    /// The repacking of `from` into `to`. Its LoRAs still need [`Uploader::write_lora_up`].
    pub fn repack(
        &self,
        piece: &Piece,
        from: DeviceMatrix<G::Buffer>,
        to: &DeviceMatrix<G::Buffer>,
    ) -> Result<Repack<G::Buffer>> {
        let weight = &piece.weight;
        let lora_up = match piece.lora_rank() {
            0 => None,
            _ => Some(self.allocate(piece.input_bytes(MergeInput::LoraUp))?),
        };
        Ok(Repack {
            params: repack_params(piece, &from, to)?,
            from,
            to: to.data.clone(),
            lora_up,
            lora_down: self.floats(&weight.lora_down())?,
        })
    }

    pub fn write_lora_up(
        &self,
        repack: &Repack<G::Buffer>,
        weight: &Weight,
        adapter_strengths: &[f32],
    ) -> Result<()> {
        let Some(slice) = &repack.lora_up else {
            return Ok(());
        };
        let up = weight.lora_up(|adapter| adapter_strengths[adapter]);
        self.write_floats(slice, &up)
    }

    fn write_floats(&self, to: &BufferSlice<G::Buffer>, values: &[f32]) -> Result<()> {
        self.copy(&to.buffer, 0, bytemuck::cast_slice(values), false)
    }

    /// Allocates a weight and fills it. One with a LoRA is filled by [`Uploader::merge_loras`].
    pub fn load(&self, weight: &Weight, layout: WeightLayout) -> Result<GpuWeight<G::Buffer>> {
        let mut pieces = Vec::new();
        if layout == VECTOR_LAYOUT {
            pieces.extend(self.floats(&weight.to_vec()?)?.map(|data| DeviceMatrix {
                data,
                encoding: Encoding::F32,
                rows: 0..1,
                scales: None,
                scale_count: 0,
            }));
            self.release_pages(weight);
        } else {
            for piece in Piece::split(self.gpu.target(), weight, layout)? {
                pieces.push(self.load_piece(&piece)?);
            }
        }
        Ok(GpuWeight {
            source: weight.clone(),
            layout,
            pieces,
            merged_strengths: Mutex::default(),
        })
    }

    fn load_piece(&self, piece: &Piece) -> Result<DeviceMatrix<G::Buffer>> {
        let Some(encoding) = piece.repacked else {
            return self.upload_stored(piece, self.allocate(piece.stored_bytes())?);
        };
        let matrix = plain_matrix(piece, self.allocate(piece.repacked_bytes())?, encoding);
        if piece.lora_rank() == 0 {
            self.fill_repacked(piece, &matrix)?;
        }
        Ok(matrix)
    }

    /// The first `bytes` of the staging buffer. One that is too small is freed and replaced.
    fn staging(&self, bytes: usize) -> Result<BufferSlice<G::Buffer>> {
        let reusable = self
            .staging
            .take()
            .filter(|whole| whole.bytes.len() >= bytes);
        let whole = reusable.map_or_else(|| self.allocate(bytes), Ok)?;
        let slice = whole.with_range(0..bytes);
        self.staging.set(Some(whole));
        Ok(slice)
    }

    fn upload_stored(
        &self,
        piece: &Piece,
        to: BufferSlice<G::Buffer>,
    ) -> Result<DeviceMatrix<G::Buffer>> {
        let matrix = self.stored_matrix(piece, to)?;
        self.copy_stored(&matrix.data, &piece.weight, false)?;
        Ok(matrix)
    }

    fn fill_repacked(&self, piece: &Piece, to: &DeviceMatrix<G::Buffer>) -> Result<()> {
        let stored = self.upload_stored(piece, self.staging(piece.stored_bytes())?)?;
        let repack = self.repack(piece, stored, to)?;
        self.run(&mut self.launches(&repack)?)
    }

    fn launches(&self, repack: &Repack<G::Buffer>) -> Result<LaunchList<G>> {
        let mut list = LaunchList::default();
        list.extend(0, self.gpu.repack_launches(repack)?);
        Ok(list)
    }

    fn run(&self, list: &mut LaunchList<G>) -> Result<()> {
        let all = 0..list.launches.len();
        list.run(self.gpu, self.slicer, self.monitor, all, &mut None)
    }

    /// For a weight that has a LoRA.
    pub fn prepare_merge(
        &self,
        weight: Arc<GpuWeight<G::Buffer>>,
        memory: &Memory<G::Buffer>,
    ) -> Result<LoraMerge<G>> {
        let mut pieces = Vec::new();
        let sources = Piece::split(self.gpu.target(), &weight.source, weight.layout)?;
        for (piece, to) in sources.into_iter().zip(&weight.pieces) {
            let buffer = |input| memory.merge_buffer(input, piece.input_bytes(input));
            let Some(stored) = buffer(MergeInput::Stored) else {
                return Err(Error::Shape("the arena has no room for a LoRA".into()));
            };
            let from = DeviceMatrix {
                scales: buffer(MergeInput::Scales),
                scale_count: piece.weight.scales().len(),
                ..plain_matrix(&piece, stored, piece.weight.encoding()?)
            };
            let repack = Repack {
                params: repack_params(&piece, &from, to)?,
                from,
                to: to.data.clone(),
                lora_up: buffer(MergeInput::LoraUp),
                lora_down: buffer(MergeInput::LoraDown),
            };
            pieces.push(PieceMerge {
                launches: self.launches(&repack)?,
                repack,
                source: piece.weight,
            });
        }
        Ok(LoraMerge { pieces, weight })
    }

    /// Merges a weight's LoRAs afresh from its file, in place, if their strengths have changed.
    pub fn merge_loras(&self, merge: &mut LoraMerge<G>, adapter_strengths: &[f32]) -> Result<()> {
        let strengths = merge.weight.source.lora_strengths(adapter_strengths);
        let mut merged = lock(&merge.weight.merged_strengths);
        if merged.as_ref() == Some(&strengths) {
            return Ok(());
        }
        // A cancel leaves it half merged.
        *merged = None;
        for piece in &mut merge.pieces {
            let PieceMerge { repack, source, .. } = &*piece;
            self.copy_stored(&repack.from.data, source, false)?;
            if let Some(slice) = &repack.from.scales {
                self.write_floats(slice, source.scales())?;
            }
            if let Some(slice) = &repack.lora_down {
                self.write_floats(slice, &source.lora_down())?;
            }
            self.write_lora_up(repack, source, adapter_strengths)?;
            self.run(&mut piece.launches)?;
        }
        *merged = Some(strengths);
        Ok(())
    }
}

fn repack_params<B>(
    piece: &Piece,
    from: &DeviceMatrix<B>,
    to: &DeviceMatrix<B>,
) -> Result<RepackParams> {
    let weight = &piece.weight;
    let channels = weight.dims()[1];
    Ok(RepackParams {
        rows: Int::new(weight.dims()[0])?,
        channels: Int::new(channels)?,
        taps: Int::new(weight.columns() / channels)?,
        from_encoding: Int::new(from.encoding.kernel_id())?,
        to_encoding: Int::new(to.encoding.kernel_id())?,
        scale_count: Int::new(from.scale_count)?,
        rank: Int::new(piece.lora_rank())?,
        unused: Int::default(),
    })
}

/// A piece without scales.
pub(super) fn plain_matrix<B>(
    piece: &Piece,
    data: BufferSlice<B>,
    encoding: Encoding,
) -> DeviceMatrix<B> {
    DeviceMatrix {
        data,
        encoding,
        rows: piece.first_row..piece.first_row + piece.weight.dims()[0],
        scales: None,
        scale_count: 0,
    }
}

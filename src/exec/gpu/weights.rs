//! Putting weights on a GPU.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::device::{DeviceMatrix, Gpu, Repack};
use super::memory::{BufferSlice, Memory, MergeInput};
use super::params::{Int, RepackParams};
use super::piece::{Piece, VECTOR_LAYOUT, padded};
use super::slabs::{Slabs, allocate, slab_bytes};
use super::slicer::{LaunchList, Slicer};
use crate::error::{Error, Result};
use crate::exec::executor::Residency;
use crate::exec::footprint::WeightBuffers;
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
    /// What its slabs take. The weights that lie in them share this.
    slab_bytes: Arc<u64>,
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

    fn group(&self) -> (usize, u64) {
        (Arc::as_ptr(&self.slab_bytes).addr(), *self.slab_bytes)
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
}

impl<G: Gpu> Uploader<'_, G> {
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

    /// A piece whose stored form is, or will be, in `data`. This fills `scales`.
    pub fn stored_matrix(
        &self,
        piece: &Piece,
        data: BufferSlice<G::Buffer>,
        scales: Option<BufferSlice<G::Buffer>>,
    ) -> Result<DeviceMatrix<G::Buffer>> {
        if let Some(slice) = &scales {
            self.write_floats(slice, piece.weight.scales())?;
        }
        Ok(DeviceMatrix {
            scales,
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
        slabs: &mut Slabs<G>,
    ) -> Result<Repack<G::Buffer>> {
        let lora_up = slabs.take_any(piece.input_bytes(MergeInput::LoraUp))?;
        let lora_down = slabs.take_any(piece.input_bytes(MergeInput::LoraDown))?;
        if let Some(slice) = &lora_down {
            self.write_floats(slice, &piece.weight.lora_down())?;
        }
        Ok(Repack {
            params: repack_params(piece, &from, to)?,
            from,
            to: to.data.clone(),
            lora_up,
            lora_down,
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
        self.copy(
            &to.buffer,
            to.bytes.start,
            bytemuck::cast_slice(values),
            false,
        )
    }

    /// Allocates slabs for some weights and fills them, through a staging buffer of this size. One
    /// with a LoRA is filled by [`Uploader::merge_loras`].
    pub fn load(
        &self,
        weights: &[&(Weight, WeightBuffers)],
        staging_bytes: usize,
    ) -> Result<Vec<GpuWeight<G::Buffer>>> {
        let sizes = || {
            weights
                .iter()
                .flat_map(|(_, buffers)| &buffers.sizes)
                .copied()
        };
        let slab_bytes = Arc::new(slab_bytes(self.gpu.target(), sizes()) as u64);
        let mut slabs = Slabs::new(self.gpu, sizes());
        let mut staging = None;
        let mut loaded = Vec::new();
        for (weight, buffers) in weights {
            let layout = buffers.key.layout;
            let mut pieces = Vec::new();
            if layout == VECTOR_LAYOUT {
                pieces.push(self.load_vector(weight, &mut slabs)?);
            } else {
                for piece in Piece::split(self.gpu.target(), weight, layout)? {
                    if piece.staging_bytes() > 0 && staging.is_none() {
                        staging = Some(allocate(self.gpu, staging_bytes)?);
                    }
                    pieces.push(self.load_piece(&piece, &mut slabs, staging.as_ref())?);
                }
            }
            loaded.push(GpuWeight {
                source: weight.clone(),
                layout,
                pieces,
                slab_bytes: slab_bytes.clone(),
                merged_strengths: Mutex::default(),
            });
        }
        if staging.take().is_some() {
            // wgpu frees a buffer only when it is waited for.
            self.gpu.check_alive()?;
        }
        Ok(loaded)
    }

    fn load_vector(
        &self,
        weight: &Weight,
        slabs: &mut Slabs<G>,
    ) -> Result<DeviceMatrix<G::Buffer>> {
        let data = slabs.take(padded(4 * weight.count()))?;
        self.write_floats(&data, &weight.to_vec()?)?;
        self.release_pages(weight);
        Ok(DeviceMatrix {
            data,
            encoding: Encoding::F32,
            rows: 0..1,
            scales: None,
            scale_count: 0,
        })
    }

    fn load_piece(
        &self,
        piece: &Piece,
        slabs: &mut Slabs<G>,
        staging: Option<&BufferSlice<G::Buffer>>,
    ) -> Result<DeviceMatrix<G::Buffer>> {
        let [data_bytes, scale_bytes] = piece.loaded_buffers();
        let data = slabs.take(data_bytes)?;
        let Some(encoding) = piece.repacked else {
            self.copy_stored(&data, &piece.weight, false)?;
            return self.stored_matrix(piece, data, slabs.take_any(scale_bytes)?);
        };
        let matrix = plain_matrix(piece, data, encoding);
        if let Some(staging) = staging.filter(|_| piece.staging_bytes() > 0) {
            let data = staging.with_range(0..piece.stored_bytes());
            let scales = staging.with_range(data.bytes.end..piece.staging_bytes());
            self.copy_stored(&data, &piece.weight, false)?;
            let scales = Some(scales).filter(|scales| !scales.bytes.is_empty());
            let stored = self.stored_matrix(piece, data, scales)?;
            self.run(&mut self.launches(&self.repack(piece, stored, &matrix, slabs)?)?)?;
        }
        Ok(matrix)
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

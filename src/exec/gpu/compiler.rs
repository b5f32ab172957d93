//! From a plan's instructions to launches, with their weights loaded or their streaming laid out.

use std::collections::HashMap;
use std::sync::Arc;

use super::context::GpuContext;
use super::device::{DeviceMatrix, Gpu, KernelWeights, Repack};
use super::kernel::Kernel;
use super::memory::{BufferSlice, Memory};
use super::sizing::{Lowered, Piece, VECTOR_LAYOUT};
use super::slicer::LaunchList;
use super::weights::{GpuWeight, LoraMerge, Uploader, plain_matrix};
use crate::error::Result;
use crate::exec::executor::Residency;
use crate::exec::weight_cache::{WeightKey, WeightLayout};
use crate::ops::Op;
use crate::plan::Instruction;
use crate::weights::Weight;

/// Launches whose streamed weights fill one slot together. Without streaming there is one batch.
pub(super) struct Batch<G: Gpu> {
    /// The weights to copy before it runs, and where to.
    pub uploads: Vec<(BufferSlice<G::Buffer>, Weight)>,
    pub launches: LaunchList<G>,
}

impl<G: Gpu> Default for Batch<G> {
    fn default() -> Self {
        Self {
            uploads: Vec::new(),
            launches: LaunchList::default(),
        }
    }
}

struct Batches<G: Gpu> {
    full: Vec<Batch<G>>,
    current: Batch<G>,
}

/// The buffers through which weights are streamed.
struct Slots<B> {
    /// One is filled while the other is read.
    stored: [BufferSlice<B>; 2],
    repacked: BufferSlice<B>,
}

/// The weights' buffers that a program's launches point into.
pub(super) struct ProgramWeights<B> {
    loaded: HashMap<WeightKey, Arc<GpuWeight<B>>>,
    /// The streamed pieces that are repacked at each use, and their sources.
    pub repacks: Vec<(Repack<B>, Weight)>,
    /// The other streamed pieces, for the sake of their scales.
    streamed: Vec<DeviceMatrix<B>>,
    slots: Option<Arc<Slots<B>>>,
}

pub(super) struct Compiler<'a, G: Gpu> {
    context: &'a GpuContext<G>,
    uploader: Uploader<'a, G>,
    memory: &'a Memory<G::Buffer>,
    residency: Residency,
    /// One for each loaded weight that has a LoRA.
    pub merges: Vec<LoraMerge<G>>,
    pub weights: ProgramWeights<G::Buffer>,
}

impl<'a, G: Gpu> Compiler<'a, G> {
    pub fn new(
        context: &'a GpuContext<G>,
        uploader: Uploader<'a, G>,
        memory: &'a Memory<G::Buffer>,
        lowered: &Lowered,
        residency: Residency,
    ) -> Result<Self> {
        let mut slots = None;
        if residency == Residency::Streamed && lowered.stream_slot_bytes > 0 {
            let first = uploader.allocate(lowered.stream_slot_bytes)?;
            let second = uploader.allocate(lowered.stream_slot_bytes)?;
            let repacked = match lowered.repack_slot_bytes {
                0 => first.with_range(0..0),
                bytes => uploader.allocate(bytes)?,
            };
            let stored = [first, second];
            slots = Some(Arc::new(Slots { stored, repacked }));
        }
        let weights = ProgramWeights {
            loaded: HashMap::new(),
            repacks: Vec::new(),
            streamed: Vec::new(),
            slots,
        };
        Ok(Self {
            context,
            uploader,
            memory,
            residency,
            merges: Vec::new(),
            weights,
        })
    }

    pub fn compile(&mut self, instructions: &[Instruction]) -> Result<Vec<Batch<G>>> {
        let gpu = &self.context.gpu;
        let memory = self.memory;
        let mut batches = Batches {
            full: Vec::new(),
            current: Batch::default(),
        };
        for (index, instruction) in instructions.iter().enumerate() {
            self.uploader.monitor.check()?;
            let kernel = Kernel::select(gpu.target(), instruction, memory.dtype)?;
            let norm_weight = self.vector(instruction.op().and_then(Op::norm_weight))?;
            let bias = self.vector(instruction.op().and_then(Op::bias))?;
            let build = |matrix: Option<&DeviceMatrix<G::Buffer>>| {
                let weights = KernelWeights {
                    matrix,
                    norm_weight: norm_weight.as_ref(),
                    bias: bias.as_ref(),
                };
                gpu.launches(&kernel, instruction.out(), &weights, memory)
            };
            let Kernel::Gemm(gemm) = &kernel else {
                batches.current.launches.extend(index, build(None)?);
                continue;
            };
            if let Some(slots) = self.weights.slots.clone() {
                for piece in Piece::split(gpu.target(), gemm.weight, gemm.weight_layout)? {
                    let launches = self.stream(&piece, &slots, &mut batches, build)?;
                    batches.current.launches.extend(index, launches);
                }
            } else {
                for piece in &self.load(gemm.weight, gemm.weight_layout)?.pieces {
                    batches.current.launches.extend(index, build(Some(piece))?);
                }
            }
        }
        batches.full.push(batches.current);
        Ok(batches.full)
    }

    fn vector(&mut self, weight: Option<&Weight>) -> Result<Option<BufferSlice<G::Buffer>>> {
        let Some(weight) = weight else {
            return Ok(None);
        };
        let loaded = self.load(weight, VECTOR_LAYOUT)?;
        Ok(Some(loaded.pieces[0].data.clone()))
    }

    /// A weight that stays for as long as the program, or longer if it is resident.
    fn load(&mut self, weight: &Weight, layout: WeightLayout) -> Result<Arc<GpuWeight<G::Buffer>>> {
        let key = WeightKey::new(weight, layout);
        if let Some(loaded) = self.weights.loaded.get(&key) {
            return Ok(loaded.clone());
        }
        let upload = || self.uploader.load(weight, layout);
        let is_resident = self.residency == Residency::Resident;
        let loaded = self
            .context
            .resident
            .get_or_load(key, is_resident, upload)?;
        if !weight.deltas().is_empty() {
            let merge = self.uploader.prepare_merge(loaded.clone(), self.memory)?;
            self.merges.push(merge);
        }
        self.weights.loaded.insert(key, loaded.clone());
        Ok(loaded)
    }

    /// Gives a piece its place in a slot, in a new batch if need be, and gives the launches that
    /// use it there. `build` makes the GEMM's.
    fn stream(
        &mut self,
        piece: &Piece,
        slots: &Slots<G::Buffer>,
        batches: &mut Batches<G>,
        build: impl Fn(Option<&DeviceMatrix<G::Buffer>>) -> Result<Vec<G::Launch>>,
    ) -> Result<Vec<G::Launch>> {
        let last_upload = batches.current.uploads.last();
        let mut start = last_upload.map_or(0, |(slice, _)| slice.bytes.end);
        if start + piece.stored_bytes() > slots.stored[0].bytes.end {
            batches.full.push(std::mem::take(&mut batches.current));
            start = 0;
        }
        let slot = &slots.stored[batches.full.len() % 2];
        let slice = slot.with_range(start..start + piece.stored_bytes());
        let upload = (slice.clone(), piece.weight.clone());
        batches.current.uploads.push(upload);

        let stored = self.uploader.stored_matrix(piece, slice)?;
        let Some(encoding) = piece.repacked else {
            let launches = build(Some(&stored))?;
            self.weights.streamed.push(stored);
            return Ok(launches);
        };
        let slice = slots.repacked.with_range(0..piece.repacked_bytes());
        let repacked = plain_matrix(piece, slice, encoding);
        let repack = self.uploader.repack(piece, stored, &repacked)?;
        let mut launches = self.context.gpu.repack_launches(&repack)?;
        launches.extend(build(Some(&repacked))?);
        self.weights.repacks.push((repack, piece.weight.clone()));
        Ok(launches)
    }
}

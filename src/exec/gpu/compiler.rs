//! From a plan's instructions to launches, with their weights loaded or their streaming laid out.

use std::collections::HashMap;
use std::sync::Arc;

use super::context::GpuContext;
use super::device::{DeviceMatrix, Gpu, KernelWeights, Repack};
use super::kernel::{Gemm, Kernel};
use super::memory::{BufferSlice, Memory, MergeInput};
use super::piece::{Piece, VECTOR_LAYOUT};
use super::self_check::Check;
use super::sizing::Lowered;
use super::slabs::{Slabs, allocate};
use super::slicer::LaunchList;
use super::target::Target;
use super::weights::{GpuWeight, LoraMerge, Uploader, plain_matrix};
use crate::error::{Error, Result};
use crate::exec::executor::{JobContext, Residency, WeightResidency};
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
    target: &'a Target,
    job: &'a JobContext<'a>,
    uploader: Uploader<'a, G>,
    memory: &'a Memory<G::Buffer>,
    /// For the streamed weights' scales and LoRAs.
    slabs: Slabs<'a, G>,
    /// One for each loaded weight that has a LoRA.
    pub merges: Vec<LoraMerge<G>>,
    pub weights: ProgramWeights<G::Buffer>,
}

impl<'a, G: Gpu> Compiler<'a, G> {
    /// Loads the weights that are not streamed.
    pub fn new(
        context: &'a GpuContext<G>,
        target: &'a Target,
        memory: &'a Memory<G::Buffer>,
        lowered: &Lowered,
        residency: WeightResidency,
        job: &'a JobContext<'a>,
    ) -> Result<Self> {
        let gpu = &context.gpu;
        let mut slots = None;
        if residency.device == Residency::Streamed && lowered.stream_slot_bytes > 0 {
            let first = allocate(gpu, lowered.stream_slot_bytes)?;
            let second = allocate(gpu, lowered.stream_slot_bytes)?;
            let repacked = match lowered.repack_slot_bytes {
                0 => first.with_range(0..0),
                bytes => allocate(gpu, bytes)?,
            };
            let stored = [first, second];
            slots = Some(Arc::new(Slots { stored, repacked }));
        }
        let mut compiler = Self {
            context,
            target,
            job,
            uploader: context.uploader(job.monitor, residency),
            memory,
            slabs: Slabs::new(gpu, lowered.streamed_buffers()),
            merges: Vec::new(),
            weights: ProgramWeights {
                loaded: HashMap::new(),
                repacks: Vec::new(),
                streamed: Vec::new(),
                slots,
            },
        };
        compiler.load_weights(lowered, residency.device)?;
        Ok(compiler)
    }

    /// They stay for as long as the program, or longer if they are resident.
    fn load_weights(&mut self, lowered: &Lowered, residency: Residency) -> Result<()> {
        let resident = (residency == Residency::Resident).then_some(&self.context.resident);
        let loaded = &mut self.weights.loaded;
        let mut missing = Vec::new();
        for entry @ (_, buffers) in &lowered.weights {
            match resident.and_then(|cache| cache.get(buffers.key)) {
                Some(known) => drop(loaded.insert(buffers.key, known)),
                None if residency == Residency::Streamed && buffers.key.layout != VECTOR_LAYOUT => {
                }
                None => missing.push(entry),
            }
        }
        let (adapted, plain): (Vec<_>, _) = missing.iter().partition(|entry| entry.1.is_adapted);
        for group in [adapted, plain] {
            let weights = self.uploader.load(&group, lowered.staging_bytes())?;
            for ((_, buffers), weight) in group.into_iter().zip(weights) {
                let weight = Arc::new(weight);
                if let Some(cache) = resident {
                    cache.insert(buffers.key, weight.clone());
                }
                loaded.insert(buffers.key, weight);
            }
        }
        for (source, buffers) in &lowered.weights {
            if let Some(weight) = loaded.get(&buffers.key)
                && !source.deltas().is_empty()
            {
                let merge = self.uploader.prepare_merge(weight.clone(), self.memory)?;
                self.merges.push(merge);
            }
        }
        Ok(())
    }

    pub fn compile(&mut self, instructions: &[Instruction]) -> Result<Vec<Batch<G>>> {
        let mut batches = Batches {
            full: Vec::new(),
            current: Batch::default(),
        };
        for (index, instruction) in instructions.iter().enumerate() {
            self.job.monitor.check()?;
            self.compile_instruction(index, instruction, &mut batches)?;
        }
        batches.full.push(batches.current);
        Ok(batches.full)
    }

    fn compile_instruction(
        &mut self,
        index: usize,
        instruction: &Instruction,
        batches: &mut Batches<G>,
    ) -> Result<()> {
        let gpu = &self.context.gpu;
        let memory = self.memory;
        let kernel = Kernel::select(self.target, instruction, memory.dtype)?;
        let norm_weight = self.vector(instruction.op().and_then(Op::norm_weight))?;
        let bias = self.vector(instruction.op().and_then(Op::bias))?;
        let build = |kernel: &Kernel, matrix: Option<&DeviceMatrix<G::Buffer>>| {
            let weights = KernelWeights {
                matrix,
                norm_weight: norm_weight.as_ref(),
                bias: bias.as_ref(),
            };
            gpu.launches(kernel, instruction.out(), &weights, memory)
        };
        let Kernel::Gemm(gemm) = &kernel else {
            batches
                .current
                .launches
                .extend(index, build(&kernel, None)?);
            return Ok(());
        };
        let check = Check::of(&kernel, instruction, memory.dtype);
        let with = |variant| {
            Kernel::Gemm(Gemm {
                variant,
                ..gemm.clone()
            })
        };
        let fastest = || with(self.target.tuned(gemm, check).unwrap_or(gemm.variant));

        if let Some(slots) = self.weights.slots.clone() {
            let kernel = fastest();
            for piece in Piece::split(self.target, gemm.weight, gemm.weight_layout)? {
                let launches =
                    self.stream(&piece, &slots, batches, |matrix| build(&kernel, matrix))?;
                batches.current.launches.extend(index, launches);
            }
            return Ok(());
        }
        let pieces = &self.loaded(gemm.weight, gemm.weight_layout)?.pieces;
        let build_first = |variant| build(&with(variant), pieces.first());
        self.context.tune(gemm, check, self.job, build_first)?;
        let kernel = fastest();
        for piece in pieces {
            batches
                .current
                .launches
                .extend(index, build(&kernel, Some(piece))?);
        }
        Ok(())
    }

    fn vector(&self, weight: Option<&Weight>) -> Result<Option<BufferSlice<G::Buffer>>> {
        let slice = |weight| Ok(self.loaded(weight, VECTOR_LAYOUT)?.pieces[0].data.clone());
        weight.map(slice).transpose()
    }

    fn loaded(&self, weight: &Weight, layout: WeightLayout) -> Result<&GpuWeight<G::Buffer>> {
        match self.weights.loaded.get(&WeightKey::new(weight, layout)) {
            Some(loaded) => Ok(loaded),
            None => Err(Error::Shape(format!("{} was not loaded", weight.name()))),
        }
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

        let scales = self.slabs.take_any(piece.input_bytes(MergeInput::Scales))?;
        let stored = self.uploader.stored_matrix(piece, slice, scales)?;
        let Some(encoding) = piece.repacked else {
            let launches = build(Some(&stored))?;
            self.weights.streamed.push(stored);
            return Ok(launches);
        };
        let slice = slots.repacked.with_range(0..piece.repacked_bytes());
        let repacked = plain_matrix(piece, slice, encoding);
        let repack = self
            .uploader
            .repack(piece, stored, &repacked, &mut self.slabs)?;
        let mut launches = self.context.gpu.repack_launches(&repack)?;
        launches.extend(build(Some(&repacked))?);
        self.weights.repacks.push((repack, piece.weight.clone()));
        Ok(launches)
    }
}

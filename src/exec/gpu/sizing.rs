//! The memory that a graph takes on a GPU. The fit planner and the executor both go by this file.

use std::collections::HashSet;

use super::kernel::Kernel;
use super::memory::arena_size;
use super::piece::{Piece, VECTOR_LAYOUT, padded};
use super::slabs::slab_bytes;
use super::target::{FLAG_BYTES, Target};
use crate::error::{Error, Result};
use crate::exec::executor::usable_dtypes;
use crate::exec::footprint::{ArenaSize, Footprint, Sizing, StepCost, WeightBuffers};
use crate::exec::weight_cache::{WeightKey, WeightLayout};
use crate::plan::{DType, Graph, LowerOptions, MemoryLayout, Plan, lower};
use crate::weights::Weight;

/// Streamed weights go in batches of about this size, between which the host waits for the GPU.
const STREAM_BATCH_BYTES: usize = 64 << 20;

pub(super) fn lower_for(target: &Target, graph: &Graph, dtype: DType) -> Plan {
    let options = LowerOptions {
        compute_dtype: dtype,
        max_strided_bytes: target.max_binding_bytes,
    };
    lower(graph, options)
}

/// A graph, lowered for one target and one compute dtype.
pub(super) struct Lowered {
    pub plan: Plan,
    pub layout: MemoryLayout,
    pub arena: ArenaSize,
    /// Each weight once, in the order of their first use.
    pub weights: Vec<(Weight, WeightBuffers)>,
    /// The pieces of each GEMM's weight, for each use.
    pub pieces: Vec<Piece>,
    /// Each of the two slots that streamed weights take in turn.
    pub stream_slot_bytes: usize,
    /// The slot that a streamed weight is repacked into.
    pub repack_slot_bytes: usize,
}

impl Lowered {
    pub fn new(target: &Target, graph: &Graph, dtype: DType) -> Result<Self> {
        let plan = lower_for(target, graph, dtype);
        let mut layout = MemoryLayout::new(&plan, target.packing);
        let mut buffers = plan.buffers.iter();
        let mut gathers = buffers.any(|buffer| buffer.bytes > target.max_buffer_bytes);
        let mut workspace = 0;
        let mut pieces = Vec::new();
        let mut weights = Vec::new();
        let mut seen = HashSet::new();
        let mut add_weight = |weight: &Weight, layout: WeightLayout, sizes| {
            let key = WeightKey::new(weight, layout);
            if seen.insert(key) {
                let is_adapted = weight.is_adapted();
                weights.push((
                    weight.clone(),
                    WeightBuffers {
                        key,
                        sizes,
                        is_adapted,
                    },
                ));
            }
        };
        for instruction in plan.instructions() {
            let kernel = Kernel::select(target, instruction, dtype)?;
            workspace = workspace.max(kernel.workspace_bytes());
            for vector in instruction.weights().filter(|w| w.dims().len() == 1) {
                add_weight(vector, VECTOR_LAYOUT, vec![padded(4 * vector.count())]);
            }
            if let Kernel::Gemm(gemm) = kernel {
                gathers |= gemm.params.y.is_unrolled.get() == 1;
                let split = Piece::split(target, gemm.weight, gemm.weight_layout)?;
                let sizes = split.iter().flat_map(Piece::loaded_buffers).collect();
                add_weight(gemm.weight, gemm.weight_layout, sizes);
                pieces.extend(split);
            }
        }
        if target.flags_overflow && dtype == DType::F16 {
            workspace += FLAG_BYTES;
        }
        let gather_bytes = if gathers { target.scratch_bytes() } else { 0 };
        let stored = pieces.iter().map(Piece::stored_bytes);
        let batch_bytes = (stored.clone().sum::<usize>() / 16)
            .min(STREAM_BATCH_BYTES)
            .min(target.max_binding_bytes);
        let merge_bytes = |input| {
            let adapted = pieces.iter().filter(|piece| piece.lora_rank() > 0);
            adapted
                .map(|piece| piece.input_bytes(input))
                .fold(0, usize::max)
        };
        let mut arena = arena_size(&layout, workspace, gather_bytes, merge_bytes);
        for bytes in arena.0.iter_mut().chain(&mut layout.persistent) {
            *bytes = target.allocated_bytes(*bytes);
        }
        Ok(Self {
            arena,
            stream_slot_bytes: stored.fold(batch_bytes, usize::max),
            repack_slot_bytes: pieces.iter().map(Piece::repacked_bytes).fold(0, usize::max),
            weights,
            pieces,
            plan,
            layout,
        })
    }

    pub fn staging_bytes(&self) -> usize {
        self.pieces
            .iter()
            .map(Piece::staging_bytes)
            .fold(0, usize::max)
    }

    pub fn streamed_buffers(&self) -> impl Iterator<Item = usize> {
        self.pieces.iter().flat_map(Piece::streamed_buffers)
    }
}

/// The slabs for some weights. Those that a LoRA has made lie apart, since they leave with it.
fn weight_slab_bytes<'a>(
    target: &Target,
    weights: impl Iterator<Item = &'a WeightBuffers> + Clone,
) -> usize {
    let bytes = |is_adapted: bool| {
        let group = weights
            .clone()
            .filter(|weight| weight.is_adapted == is_adapted);
        slab_bytes(
            target,
            group.flat_map(|weight| weight.sizes.iter().copied()),
        )
    };
    bytes(false) + bytes(true)
}

impl Target {
    /// The dtypes, the narrowest first, in which no op of a graph has only failed variants. There
    /// is at least one.
    pub(super) fn working_dtypes(&self, graph: &Graph) -> Result<Vec<DType>> {
        let mut dtypes = usable_dtypes(self.dtypes, graph).to_vec();
        let failures = self.verdicts.failures();
        if failures.is_empty() {
            return Ok(dtypes);
        }
        let mut last_failure = String::new();
        dtypes.retain(|&dtype| {
            let plan = lower_for(self, graph, dtype);
            let select = |instruction| Kernel::select(self, instruction, dtype).map(drop);
            match plan.instructions().try_for_each(select) {
                Err(Error::Device(problem)) if failures.contains(&problem) => {
                    last_failure = problem;
                    false
                }
                _ => true,
            }
        });
        if dtypes.is_empty() {
            return Err(Error::Device(last_failure));
        }
        Ok(dtypes)
    }
}

impl Sizing for Target {
    fn footprint(&self, graph: &Graph) -> Result<Footprint> {
        let lowered = Lowered::new(self, graph, self.working_dtypes(graph)?[0])?;
        let weight_buffers = Vec::from_iter(lowered.weights.iter().map(|(_, sizes)| sizes.clone()));
        let vectors = weight_buffers
            .iter()
            .filter(|weight| weight.key.layout == VECTOR_LAYOUT);
        let streaming_bytes = 2 * self.allocated_bytes(lowered.stream_slot_bytes)
            + self.allocated_bytes(lowered.repack_slot_bytes)
            + slab_bytes(self, lowered.streamed_buffers())
            + weight_slab_bytes(self, vectors);
        let bytes_of =
            |weight: &WeightBuffers| (weight.key, weight.sizes.iter().sum::<usize>() as u64);
        Ok(Footprint {
            persistent_bytes: lowered.layout.persistent.iter().sum::<usize>() as u64,
            weights: weight_buffers.iter().map(bytes_of).collect(),
            upload_bytes: self.allocated_bytes(lowered.staging_bytes()) as u64,
            streaming_bytes: streaming_bytes as u64,
            arena: lowered.arena,
            weight_buffers,
        })
    }

    fn weight_bytes(&self, footprint: &Footprint, is_new: &dyn Fn(&WeightKey) -> bool) -> u64 {
        let weights = footprint.weight_buffers.iter();
        weight_slab_bytes(self, weights.filter(|weight| is_new(&weight.key))) as u64
    }

    fn check_kernels(&self, graph: &Graph) -> Result<()> {
        self.working_dtypes(graph).map(drop)
    }

    fn step_cost(&self, graph: &Graph) -> Option<StepCost> {
        super::cost::step_cost(self, graph).ok()
    }

    fn speed(&self) -> Option<f64> {
        self.measured_speed()
    }

    fn keeps_arena(&self) -> bool {
        true
    }

    fn host_bytes(&self) -> u64 {
        self.host_bytes
    }
}

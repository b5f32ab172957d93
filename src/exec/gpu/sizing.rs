//! The memory that a graph takes on a GPU. The fit planner and the executor both go by this file.

use super::kernel::Kernel;
use super::memory::{MergeInput, arena_size};
use super::target::Target;
use crate::error::Result;
use crate::exec::executor::usable_dtypes;
use crate::exec::footprint::{ArenaSize, Footprint, Sizing};
use crate::exec::weight_cache::{WeightKey, WeightLayout};
use crate::plan::{DType, Graph, LowerOptions, MemoryLayout, Plan, lower};
use crate::weights::{Encoding, Weight};

/// Streamed weights go in batches of about this size, between which the host waits for the GPU.
const STREAM_BATCH_BYTES: usize = 64 << 20;

/// The layout of a bias or of a norm's weight.
pub(super) const VECTOR_LAYOUT: WeightLayout = WeightLayout::Dense(Encoding::F32);

/// The room for `bytes` of a weight. Kernels may read a little past the end, and a streaming slot
/// holds several weights side by side.
pub(super) fn padded(bytes: usize) -> usize {
    match bytes {
        0 => 0,
        _ => (bytes + 16).next_multiple_of(256),
    }
}

/// As many rows of a matrix as one binding holds.
pub(super) struct Piece {
    pub weight: Weight,
    pub first_row: usize,
    /// The encoding that it is repacked in, unless the GEMM reads it as it is stored.
    pub repacked: Option<Encoding>,
}

impl Piece {
    pub fn split(target: &Target, weight: &Weight, layout: WeightLayout) -> Result<Vec<Self>> {
        let whole = Self {
            weight: weight.clone(),
            first_row: 0,
            repacked: match layout {
                WeightLayout::ChannelsLast(encoding) => Some(encoding),
                _ => None,
            },
        };
        let rows = weight.dims()[0];
        let bytes = whole.stored_bytes().max(whole.repacked_bytes());
        let fitting_rows = target.max_binding_bytes.saturating_sub(512) / bytes.div_ceil(rows);
        let step = (fitting_rows / 8 * 8).max(8);
        if step >= rows {
            return Ok(vec![whole]);
        }
        let mut pieces = Vec::new();
        for first_row in (0..rows).step_by(step) {
            pieces.push(Self {
                weight: weight.rows(first_row..rows.min(first_row + step))?,
                first_row,
                repacked: whole.repacked,
            });
        }
        Ok(pieces)
    }

    pub fn stored_bytes(&self) -> usize {
        padded(self.weight.byte_len())
    }

    pub fn repacked_bytes(&self) -> usize {
        let channels = self.weight.dims()[1];
        let count = self.weight.count() / channels * channels.next_multiple_of(8);
        self.repacked.map_or(0, |to| padded(to.byte_len(count)))
    }

    pub fn lora_rank(&self) -> usize {
        self.weight.deltas().iter().map(|delta| delta.rank).sum()
    }

    /// Its scales, and its LoRAs' two factors.
    fn extra_bytes(&self) -> usize {
        self.input_bytes(MergeInput::Scales)
            + self.input_bytes(MergeInput::LoraUp)
            + self.input_bytes(MergeInput::LoraDown)
    }

    pub fn input_bytes(&self, input: MergeInput) -> usize {
        match input {
            MergeInput::Stored => self.stored_bytes(),
            MergeInput::Scales => padded(4 * self.weight.scales().len()),
            MergeInput::LoraUp => padded(4 * self.lora_rank() * self.weight.dims()[0]),
            MergeInput::LoraDown => padded(4 * self.lora_rank() * self.weight.columns()),
        }
    }
}

/// A graph, lowered for one target and one compute dtype.
pub(super) struct Lowered {
    pub plan: Plan,
    pub layout: MemoryLayout,
    pub arena: ArenaSize,
    /// Each of the two slots that streamed weights take in turn.
    pub stream_slot_bytes: usize,
    /// The slot that a streamed weight is repacked into.
    pub repack_slot_bytes: usize,
}

impl Lowered {
    pub fn new(target: &Target, graph: &Graph, dtype: DType) -> Result<Self> {
        let options = LowerOptions {
            compute_dtype: dtype,
            max_strided_bytes: target.max_binding_bytes,
        };
        let plan = lower(graph, options);
        let layout = MemoryLayout::new(&plan, target.packing);
        let mut buffers = plan.buffers.iter();
        let mut gathers = buffers.any(|buffer| buffer.bytes > target.max_buffer_bytes);
        let mut workspace = 0;
        let mut pieces = Vec::new();
        for instruction in plan.instructions() {
            let kernel = Kernel::select(target, instruction, dtype)?;
            workspace = workspace.max(kernel.workspace_bytes());
            if let Kernel::Gemm(gemm) = kernel {
                gathers |= gemm.params.y.is_unrolled.get() == 1;
                pieces.extend(Piece::split(target, gemm.weight, gemm.weight_layout)?);
            }
        }
        let gather_bytes = if gathers {
            target.max_workspace_bytes()
        } else {
            0
        };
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
        Ok(Self {
            arena: arena_size(&layout, workspace, gather_bytes, merge_bytes),
            stream_slot_bytes: stored.fold(batch_bytes, usize::max),
            repack_slot_bytes: pieces.iter().map(Piece::repacked_bytes).fold(0, usize::max),
            plan,
            layout,
        })
    }
}

impl Sizing for Target {
    fn footprint(&self, graph: &Graph) -> Result<Footprint> {
        let dtype = usable_dtypes(self.dtypes, graph)[0];
        let lowered = Lowered::new(self, graph, dtype)?;
        let mut footprint = Footprint::default();
        let mut staging = 0;
        let mut staging_extra = 0;
        let mut streaming = 2 * lowered.stream_slot_bytes + lowered.repack_slot_bytes;
        for instruction in lowered.plan.instructions() {
            for vector in instruction.weights().filter(|w| w.dims().len() == 1) {
                let key = WeightKey::new(vector, VECTOR_LAYOUT);
                let bytes = padded(4 * vector.count());
                if footprint.weights.insert(key, bytes as u64).is_none() {
                    streaming += bytes;
                }
            }
            let Kernel::Gemm(gemm) = Kernel::select(self, instruction, dtype)? else {
                continue;
            };
            let mut bytes = 0;
            for piece in Piece::split(self, gemm.weight, gemm.weight_layout)? {
                if piece.repacked.is_some() {
                    bytes += piece.repacked_bytes();
                    // One with a LoRA is uploaded through the arena.
                    if piece.lora_rank() == 0 {
                        staging = staging.max(piece.stored_bytes());
                        staging_extra = staging_extra.max(piece.extra_bytes());
                    }
                } else {
                    bytes += piece.stored_bytes() + piece.extra_bytes();
                }
                streaming += piece.extra_bytes();
            }
            let key = WeightKey::new(gemm.weight, gemm.weight_layout);
            footprint.weights.insert(key, bytes as u64);
        }
        footprint.persistent_bytes = lowered.layout.persistent.iter().sum::<usize>() as u64;
        footprint.arena = lowered.arena;
        footprint.upload_bytes = (staging + staging_extra) as u64;
        footprint.streaming_bytes = streaming as u64;
        Ok(footprint)
    }

    fn keeps_arena(&self) -> bool {
        true
    }

    fn host_bytes(&self) -> u64 {
        self.host_bytes
    }
}

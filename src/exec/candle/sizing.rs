//! The dtypes that the candle executor uses, and the memory that it takes in them.

use std::collections::HashMap;

use crate::error::Result;
use crate::exec::executor::usable_dtypes;
use crate::exec::footprint::{ArenaSize, Footprint, Sizing};
use crate::exec::hardware::ExecutorOptions;
use crate::exec::weight_cache::{WeightKey, WeightLayout};
use crate::ops::Op;
use crate::ops::reference::CHUNK_ELEMENTS;
use crate::plan::{DType, Graph, Instruction, LowerOptions, MemoryLayout, Packing, lower};
use crate::weights::Weight;

/// About how many f32 copies of its largest tensor an op holds at once, as candle fuses nothing.
const TEMPORARIES: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct CandleSizing {
    /// The narrowest first.
    pub(in crate::exec) dtypes: &'static [DType],
    pub(in crate::exec) chunk_elements: usize,
    is_gpu: bool,
}

impl CandleSizing {
    /// candle's 16-bit GEMMs are slower than f32 on a CPU.
    pub fn new(is_gpu: bool, options: &ExecutorOptions) -> Self {
        let dtypes: &[DType] = if is_gpu && !options.exact {
            &[DType::F16, DType::Bf16, DType::F32]
        } else {
            &[DType::F32]
        };
        Self {
            dtypes,
            chunk_elements: CHUNK_ELEMENTS,
            is_gpu,
        }
    }

    /// What an instruction allocates beside its result.
    fn temporary_bytes(&self, instruction: &Instruction) -> usize {
        let operands = instruction.operands();
        let counts = operands.iter().map(|view| view.count());
        let largest = counts.fold(instruction.out().count(), usize::max);
        // The im2col matrix, or the scores.
        let chunk = match instruction.op() {
            Some(Op::Conv { x, layer, .. }) => instruction.out().rows() * layer.taps() * x.width(),
            Some(Op::Attention {
                query, key, config, ..
            }) => query.rows() * config.heads * key.rows() / key.dims[0],
            _ => 0,
        };
        4 * TEMPORARIES * largest.max(chunk.min(self.chunk_elements))
    }
}

/// Matrices are dequantized to the compute dtype, and vectors to f32.
pub(super) fn weight_dtype(weight: &Weight, compute_dtype: DType) -> DType {
    if weight.dims().len() == 1 {
        DType::F32
    } else {
        compute_dtype
    }
}

pub(super) fn weight_key(weight: &Weight, dtype: DType) -> WeightKey {
    WeightKey::new(weight, WeightLayout::Dense(dtype.encoding()))
}

impl Sizing for CandleSizing {
    /// The weights are exact. The rest is an estimate, since candle allocates for each op.
    fn footprint(&self, graph: &Graph) -> Result<Footprint> {
        let compute_dtype = usable_dtypes(self.dtypes, graph)[0];
        let mut weights = HashMap::new();
        let mut largest = 0;
        for weight in graph.weights() {
            let dtype = weight_dtype(weight, compute_dtype);
            let bytes = weight.count() * dtype.bytes();
            weights.insert(weight_key(weight, dtype), bytes as u64);
            largest = largest.max(4 * weight.count() as u64);
        }
        let options = LowerOptions {
            compute_dtype,
            max_strided_bytes: usize::MAX,
        };
        let plan = lower(graph, options);
        let layout = MemoryLayout::new(&plan, Packing::Offsets);
        let temporaries = plan.instructions().map(|i| self.temporary_bytes(i)).max();
        let activations = layout.arena.iter().sum::<usize>() + temporaries.unwrap_or(0);
        Ok(Footprint {
            weight_buffers: Vec::new(),
            arena: ArenaSize(vec![activations]),
            persistent_bytes: layout.persistent.iter().sum::<usize>() as u64,
            weights,
            upload_bytes: largest,
            streaming_bytes: 2 * largest,
        })
    }

    fn host_bytes(&self) -> u64 {
        if self.is_gpu { 192 << 20 } else { 0 }
    }
}

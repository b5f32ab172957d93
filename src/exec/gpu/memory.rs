//! A program's activations on a GPU.

use std::ops::Range;
use std::sync::Arc;

use crate::error::Result;
use crate::exec::footprint::ArenaSize;
use crate::plan::{DType, MemoryLayout, Region, View};

/// The most tensors that a kernel binds: its result, three inputs and attention's mask.
const MAX_OPERANDS: usize = 5;

/// The positions within an [`ArenaSize`]: the kernels' workspace; for each operand a buffer into
/// which its rows are gathered, if they cannot be bound where they lie; the inputs of a LoRA merge;
/// and the plan's buffers.
const WORKSPACE: usize = 0;
const FIRST_GATHER_BUFFER: usize = 1;
const FIRST_MERGE_BUFFER: usize = FIRST_GATHER_BUFFER + MAX_OPERANDS;
const FIRST_PLAN_BUFFER: usize = FIRST_MERGE_BUFFER + MergeInput::ALL.len();

/// What is uploaded in order to merge LoRAs into a piece of a weight. A merge happens between runs,
/// so these pass through the arena.
#[derive(Clone, Copy)]
pub(super) enum MergeInput {
    Stored,
    Scales,
    LoraUp,
    LoraDown,
}

impl MergeInput {
    pub const ALL: [Self; 4] = [Self::Stored, Self::Scales, Self::LoraUp, Self::LoraDown];
}

pub(super) fn arena_size(
    layout: &MemoryLayout,
    workspace: usize,
    gather: usize,
    merge_bytes: impl Fn(MergeInput) -> usize,
) -> ArenaSize {
    let mut sizes = vec![gather; FIRST_MERGE_BUFFER];
    sizes[WORKSPACE] = workspace.next_multiple_of(256);
    sizes.extend(MergeInput::ALL.map(merge_bytes));
    sizes.extend(&layout.arena);
    ArenaSize(sizes)
}

/// Part of a buffer.
pub(in crate::exec) struct BufferSlice<B> {
    pub buffer: Arc<B>,
    pub bytes: Range<usize>,
}

impl<B> BufferSlice<B> {
    /// Another part of the same buffer.
    pub(super) fn with_range(&self, bytes: Range<usize>) -> Self {
        Self {
            buffer: self.buffer.clone(),
            bytes,
        }
    }
}

impl<B> Clone for BufferSlice<B> {
    fn clone(&self) -> Self {
        self.with_range(self.bytes.clone())
    }
}

/// One allocation, in several pages if it is past the GPU's largest buffer.
pub(in crate::exec) struct Allocation<B> {
    pages: Vec<Arc<B>>,
    page_bytes: usize,
}

impl<B> Allocation<B> {
    pub(super) fn new(
        bytes: usize,
        page_bytes: usize,
        allocate: impl Fn(usize) -> Result<B>,
    ) -> Result<Self> {
        let starts = (0..bytes).step_by(page_bytes);
        let pages = starts.map(|start| allocate(page_bytes.min(bytes - start)).map(Arc::new));
        Ok(Self {
            pages: pages.collect::<Result<_>>()?,
            page_bytes,
        })
    }

    /// `None` if it is empty.
    pub fn first_page(&self) -> Option<&B> {
        self.pages.first().map(Arc::as_ref)
    }

    /// Where some of its bytes lie: each page, and the range within it.
    pub fn pages(&self, bytes: Range<usize>) -> impl Iterator<Item = (&B, Range<usize>)> {
        let indices = bytes.start / self.page_bytes..bytes.end.div_ceil(self.page_bytes);
        indices.map(move |index| {
            let base = index * self.page_bytes;
            let end = (bytes.end - base).min(self.page_bytes);
            (&*self.pages[index], bytes.start.saturating_sub(base)..end)
        })
    }
}

/// Memory that is free between runs.
pub(super) struct Arena<B> {
    pub size: ArenaSize,
    pub allocations: Vec<Allocation<B>>,
}

pub(in crate::exec) struct Memory<B> {
    /// The compute dtype.
    pub dtype: DType,
    pub(super) layout: MemoryLayout,
    pub(super) arena: Arc<Arena<B>>,
    pub(super) persistent: Vec<Allocation<B>>,
}

impl<B> Memory<B> {
    /// The allocation that a view is in, and the byte at which the view starts.
    pub fn locate(&self, view: &View) -> (&Allocation<B>, usize) {
        let location = self.layout.locations[view.buffer];
        let allocation = match location.region {
            Region::Arena => &self.arena.allocations[FIRST_PLAN_BUFFER + location.allocation],
            Region::Persistent => &self.persistent[location.allocation],
        };
        let start = location.offset + view.offset * view.dtype.bytes();
        (allocation, start)
    }

    /// `None` if no kernel needs one.
    pub fn workspace(&self) -> Option<&B> {
        self.arena.allocations[WORKSPACE].first_page()
    }

    pub(super) fn workspace_bytes(&self) -> usize {
        self.arena.size.0[WORKSPACE]
    }

    /// The first `bytes` of the buffer for `input`, or `None` if there are none.
    pub(super) fn merge_buffer(&self, input: MergeInput, bytes: usize) -> Option<BufferSlice<B>> {
        let allocation = &self.arena.allocations[FIRST_MERGE_BUFFER + input as usize];
        let buffer = allocation.pages.first().filter(|_| bytes > 0)?;
        Some(BufferSlice {
            buffer: buffer.clone(),
            bytes: 0..bytes,
        })
    }

    #[cfg(feature = "wgpu")]
    pub fn gather_buffer(&self, operand: usize) -> Option<&B> {
        let buffers = &self.arena.allocations[FIRST_GATHER_BUFFER..FIRST_MERGE_BUFFER];
        buffers.get(operand)?.first_page()
    }
}

//! What all the programs on one GPU share.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::device::Gpu;
use super::memory::{Allocation, Arena, Memory};
use super::slicer::Slicer;
use super::weights::{GpuWeight, Uploader};
use crate::error::Result;
use crate::exec::executor::{Residency, WeightResidency};
use crate::exec::footprint::ArenaSize;
use crate::exec::weight_cache::WeightCache;
use crate::ops::Array;
use crate::pace::Scheduling;
use crate::plan::{DType, View};
use crate::progress::{Monitor, lock};

pub(super) enum SharedArena<B> {
    /// Each program has an arena of its own.
    None,
    Planned(ArenaSize),
    Allocated(Arc<Arena<B>>),
}

/// Dropping it leaves nothing on the GPU.
pub(super) struct GpuContext<G: Gpu> {
    pub resident: WeightCache<GpuWeight<G::Buffer>>,
    pub shared_arena: Mutex<SharedArena<G::Buffer>>,
    pub gpu: G,
    pub slicer: Slicer,
    pub scheduling: Mutex<Scheduling>,
    /// How long one request may spend on autotuning.
    pub tuning_limit: Duration,
    /// Whether each instruction is waited for and timed.
    pub profiled: bool,
}

impl<G: Gpu> GpuContext<G> {
    pub fn uploader<'a>(
        &'a self,
        monitor: &'a Monitor,
        residency: WeightResidency,
    ) -> Uploader<'a, G> {
        Uploader {
            gpu: &self.gpu,
            slicer: &self.slicer,
            monitor,
            host_residency: residency.host,
        }
    }

    pub fn allocate_all(&self, sizes: &[usize]) -> Result<Vec<Allocation<G::Buffer>>> {
        let page_bytes = self.gpu.target().max_buffer_bytes;
        let allocate = |&bytes| Allocation::new(bytes, page_bytes, |page| self.gpu.allocate(page));
        sizes.iter().map(allocate).collect()
    }

    fn new_arena(&self, size: &ArenaSize) -> Result<Arc<Arena<G::Buffer>>> {
        Ok(Arc::new(Arena {
            allocations: self.allocate_all(&size.0)?,
            size: size.clone(),
        }))
    }

    /// The shared arena if that is large enough, and otherwise a new one. Only a program that is to
    /// stay allocates the shared one.
    pub fn arena(&self, size: &ArenaSize, residency: Residency) -> Result<Arc<Arena<G::Buffer>>> {
        let is_resident = residency == Residency::Resident;
        let mut shared = lock(&self.shared_arena);
        match &*shared {
            SharedArena::Allocated(arena) if arena.size.covers(size) => Ok(arena.clone()),
            SharedArena::Planned(planned) if is_resident && planned.covers(size) => {
                let arena = self.new_arena(planned)?;
                *shared = SharedArena::Allocated(arena.clone());
                Ok(arena)
            }
            _ => self.new_arena(size),
        }
    }

    /// The last word of the workspace, if kernels flag overflows there.
    fn overflow_flag<'a>(&self, memory: &'a Memory<G::Buffer>) -> Option<(&'a G::Buffer, usize)> {
        let is_used = self.gpu.target().flags_overflow && memory.dtype == DType::F16;
        let workspace = memory.workspace().filter(|_| is_used)?;
        Some((workspace, memory.workspace_bytes() - 4))
    }

    pub fn clear_overflow_flag(&self, memory: &Memory<G::Buffer>) -> Result<()> {
        match self.overflow_flag(memory) {
            Some((buffer, offset)) => self.gpu.upload(buffer, offset, &[0; 4], false),
            None => Ok(()),
        }
    }

    /// Waits for the queued work, if there is a flag.
    pub fn read_overflow_flag(&self, memory: &Memory<G::Buffer>) -> Result<bool> {
        let mut flag = [0; 4];
        if let Some((buffer, offset)) = self.overflow_flag(memory) {
            self.gpu.download(buffer, offset, &mut flag)?;
        }
        Ok(flag != [0; 4])
    }

    /// Queues a copy of `array` into a contiguous view.
    pub fn write(&self, memory: &Memory<G::Buffer>, view: &View, array: &Array) -> Result<()> {
        let cast;
        let mut bytes: &[u8] = bytemuck::cast_slice(&array.data);
        if view.dtype != DType::F32 {
            cast = view
                .dtype
                .encoding()
                .encode(&array.data)
                .unwrap_or_default();
            bytes = &cast;
        }
        let (allocation, start) = memory.locate(view);
        for (page, range) in allocation.pages(start..start + bytes.len()) {
            let (head, rest) = bytes.split_at(range.len());
            self.gpu.upload(page, range.start, head, false)?;
            bytes = rest;
        }
        Ok(())
    }

    /// Waits for the queued work, and reads a contiguous view.
    pub fn read(&self, memory: &Memory<G::Buffer>, view: &View) -> Result<Array> {
        let mut array = Array::zeros(&view.dims)?;
        if view.dtype == DType::F32 {
            self.download(memory, view, bytemuck::cast_slice_mut(&mut array.data))?;
        } else {
            let mut bytes = vec![0; view.count() * view.dtype.bytes()];
            self.download(memory, view, &mut bytes)?;
            view.dtype.encoding().decode(&bytes, &mut array.data);
        }
        Ok(array)
    }

    fn download(&self, memory: &Memory<G::Buffer>, view: &View, mut to: &mut [u8]) -> Result<()> {
        let (allocation, start) = memory.locate(view);
        for (page, range) in allocation.pages(start..start + to.len()) {
            let (head, rest) = to.split_at_mut(range.len());
            self.gpu.download(page, range.start, head)?;
            to = rest;
        }
        Ok(())
    }
}

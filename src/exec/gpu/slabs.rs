//! Weights lie side by side in a few large buffers. A driver rounds each allocation up, or packs it
//! into blocks of its own, and with a buffer for each weight that would waste gigabytes.

use std::collections::VecDeque;
use std::sync::Arc;

use super::device::Gpu;
use super::memory::BufferSlice;
use super::target::Target;
use crate::error::{Error, Result};

/// The bytes in use of each slab that `buffers` fill, in their order.
fn pack(target: &Target, buffers: impl IntoIterator<Item = usize>) -> VecDeque<usize> {
    let max_bytes = target.max_slab_bytes.min(target.max_buffer_bytes);
    let mut slabs = VecDeque::new();
    for bytes in buffers.into_iter().filter(|&bytes| bytes > 0) {
        match slabs.back_mut() {
            Some(last) if *last + bytes <= max_bytes => *last += bytes,
            _ => slabs.push_back(bytes),
        }
    }
    slabs
}

/// What the slabs for these buffers take.
pub(super) fn slab_bytes(target: &Target, buffers: impl IntoIterator<Item = usize>) -> usize {
    let slabs = pack(target, buffers).into_iter();
    slabs.map(|bytes| target.allocated_bytes(bytes)).sum()
}

/// A buffer of its own, which takes what the allocator would round it up to.
pub(super) fn allocate<G: Gpu>(gpu: &G, bytes: usize) -> Result<BufferSlice<G::Buffer>> {
    Ok(BufferSlice {
        buffer: Arc::new(gpu.allocate(gpu.target().allocated_bytes(bytes))?),
        bytes: 0..bytes,
    })
}

/// Hands out the buffers that it was made for, in their order.
pub(super) struct Slabs<'a, G: Gpu> {
    gpu: &'a G,
    unallocated: VecDeque<usize>,
    /// What is left of the current slab.
    free: Option<BufferSlice<G::Buffer>>,
}

impl<'a, G: Gpu> Slabs<'a, G> {
    pub fn new(gpu: &'a G, buffers: impl IntoIterator<Item = usize>) -> Self {
        Self {
            gpu,
            unallocated: pack(gpu.target(), buffers),
            free: None,
        }
    }

    /// `bytes` is not zero.
    pub fn take(&mut self, bytes: usize) -> Result<BufferSlice<G::Buffer>> {
        let free = match self.free.take().filter(|free| free.bytes.len() >= bytes) {
            Some(free) => free,
            None => match self.unallocated.pop_front() {
                Some(slab) if slab >= bytes => allocate(self.gpu, slab)?,
                _ => return Err(Error::Shape("a weight has no place in its slabs".into())),
            },
        };
        let end = free.bytes.start + bytes;
        self.free = Some(free.with_range(end..free.bytes.end));
        Ok(free.with_range(free.bytes.start..end))
    }

    /// `None` if `bytes` is zero.
    pub fn take_any(&mut self, bytes: usize) -> Result<Option<BufferSlice<G::Buffer>>> {
        (bytes > 0).then(|| self.take(bytes)).transpose()
    }
}

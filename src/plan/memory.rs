//! The memory planner: it gives a plan's buffers their places, so that those that are never alive
//! together share memory.

use std::cmp::Reverse;

use super::instruction::{Buffer, Plan};

/// Every buffer starts at a multiple of this many bytes, the most that any device asks.
const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packing {
    /// Buffers lie at offsets within one allocation.
    Offsets,
    /// An allocation holds one buffer at a time. wgpu refuses a dispatch that both reads and writes
    /// an allocation, even in different places.
    #[cfg(any(feature = "wgpu", test))]
    WholeAllocations,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Region {
    /// Memory that is free between runs, so that a device's executables can all share it.
    #[default]
    Arena,
    /// An executable's own memory.
    Persistent,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Location {
    pub region: Region,
    /// Which of the region's allocations.
    pub allocation: usize,
    /// In bytes.
    pub offset: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct MemoryLayout {
    /// For each of the plan's buffers.
    pub locations: Vec<Location>,
    /// The bytes of each region's allocations, the largest first.
    pub arena: Vec<usize>,
    pub persistent: Vec<usize>,
}

impl MemoryLayout {
    pub fn new(plan: &Plan, packing: Packing) -> Self {
        let mut planner = MemoryPlanner {
            buffers: &plan.buffers,
            locations: vec![Location::default(); plan.buffers.len()],
        };
        let arena = planner.pack(Region::Arena, packing);
        let persistent = planner.pack(Region::Persistent, packing);
        Self {
            locations: planner.locations,
            arena,
            persistent,
        }
    }
}

struct MemoryPlanner<'a> {
    buffers: &'a [Buffer],
    locations: Vec<Location>,
}

impl MemoryPlanner<'_> {
    /// Places a region's buffers, the largest first, as in Pisarchyk and Lee 2020. Gives the sizes
    /// of its allocations.
    fn pack(&mut self, region: Region, packing: Packing) -> Vec<usize> {
        let persistent = region == Region::Persistent;
        let mut ids: Vec<usize> = (0..self.buffers.len()).collect();
        ids.retain(|&id| self.buffers[id].persistent == persistent);
        ids.sort_by_key(|&id| Reverse(self.buffers[id].bytes));
        for &id in &ids {
            self.locations[id].region = region;
        }
        match packing {
            _ if ids.is_empty() => Vec::new(),
            Packing::Offsets => vec![self.pack_offsets(&ids)],
            #[cfg(any(feature = "wgpu", test))]
            Packing::WholeAllocations => self.pack_allocations(&ids),
        }
    }

    fn size(&self, id: usize) -> usize {
        self.buffers[id].bytes.next_multiple_of(ALIGNMENT)
    }

    fn alive_together(&self, first: usize, second: usize) -> bool {
        let a = &self.buffers[first].lifetime;
        let b = &self.buffers[second].lifetime;
        self.buffers[first].persistent || (a.start() <= b.end() && b.start() <= a.end())
    }

    /// Each buffer takes the lowest offset that is free for its whole life.
    fn pack_offsets(&mut self, ids: &[usize]) -> usize {
        let mut by_offset: Vec<usize> = Vec::new();
        let mut total = 0;
        for &id in ids {
            let mut offset = 0;
            for &other in &by_offset {
                if !self.alive_together(id, other) {
                    continue;
                }
                let taken = self.locations[other].offset;
                if offset + self.size(id) <= taken {
                    break;
                }
                offset = offset.max(taken + self.size(other));
            }
            self.locations[id].offset = offset;
            let index = by_offset.partition_point(|&other| self.locations[other].offset < offset);
            by_offset.insert(index, id);
            total = total.max(offset + self.size(id));
        }
        total
    }

    /// Each buffer takes the smallest allocation that is free for its whole life.
    #[cfg(any(feature = "wgpu", test))]
    fn pack_allocations(&mut self, ids: &[usize]) -> Vec<usize> {
        let mut allocations: Vec<Vec<usize>> = Vec::new();
        for &id in ids {
            let is_free =
                |tenants: &Vec<usize>| !tenants.iter().any(|&other| self.alive_together(id, other));
            let index = allocations.iter().rposition(is_free);
            let index = index.unwrap_or(allocations.len());
            if index == allocations.len() {
                allocations.push(Vec::new());
            }
            allocations[index].push(id);
            self.locations[id].allocation = index;
        }
        let sizes = allocations.iter().map(|tenants| self.size(tenants[0]));
        sizes.collect()
    }
}

//! A plan's values. wgpu refuses a buffer that is both read and written, so values share whole buffers and not one arena.

use std::cmp::Reverse;
use std::ops::Range;

use half::f16;

use super::abilities::ALIGNMENT;
use super::pixels::Canvas;
use super::{Abilities, Buffer, Wgpu};
use crate::error::Result;
use crate::exec::gpu::{Precision, float_bytes};
use crate::ops::{Array, Op};
use crate::plan::{Plan, Value};
use crate::weights::Encoding;

/// The operands that can be too large to bind where they lie: the result, three inputs and attention's bias.
pub(super) const OPERANDS: usize = 5;

/// Which values share a store.
pub(super) struct Pool {
    /// For each value.
    stores: Vec<usize>,
    sizes: Vec<usize>,
    /// The size of each of the buffers into which an operand's pieces are gathered, or 0.
    spill: usize,
}

impl Pool {
    /// Largest first, each in the smallest store that is free for its whole life.
    pub fn of(abilities: &Abilities, plan: &Plan, precision: Precision) -> Self {
        let (lives, bytes) =
            (plan.lifetimes(), |value| (plan.len(value) * precision.bytes()).next_multiple_of(ALIGNMENT));
        let mut order: Vec<Value> = (0..plan.shapes.len()).filter(|&value| bytes(value) > 0).collect();
        order.sort_by_key(|&value| Reverse(bytes(value)));
        let (mut stores, mut members) = (vec![0; lives.len()], Vec::<Vec<Value>>::new());
        for value in order {
            let apart =
                |&other: &Value| lives[other].end() < lives[value].start() || lives[value].end() < lives[other].start();
            stores[value] = members.iter().rposition(|members| members.iter().all(apart)).unwrap_or(members.len());
            members.resize(members.len().max(stores[value] + 1), Vec::new());
            members[stores[value]].push(value);
        }
        let sizes: Vec<usize> = members.iter().map(|members| bytes(members[0])).collect();
        let unrolls =
            |op: &Op<Value>| matches!(op, Op::Conv { x, layer, .. } if layer.wraps[0] && bytes(*x) > abilities.binding);
        let spills = sizes.iter().any(|&size| size > abilities.buffer)
            || plan.setup.iter().chain(&plan.step).any(|node| unrolls(&node.op));
        Self { stores, sizes, spill: if spills { abilities.scratch() } else { 0 } }
    }

    pub fn bytes(&self) -> usize {
        self.sizes.iter().sum::<usize>() + OPERANDS * self.spill
    }
}

/// Room for one value at a time, in several buffers if it is past the largest.
pub(super) struct Store {
    pages: Vec<Buffer>,
    page: usize,
}

impl Store {
    /// Where some of its bytes lie: each buffer, and the range within it.
    pub fn pieces(&self, bytes: Range<usize>) -> impl Iterator<Item = (&Buffer, Range<usize>)> {
        (bytes.start / self.page..bytes.end.div_ceil(self.page)).map(move |page| {
            let base = page * self.page;
            (&self.pages[page], bytes.start.max(base) - base..bytes.end.min(base + self.page) - base)
        })
    }
}

pub(in crate::exec) struct Arena {
    pub(super) precision: Precision,
    pool: Pool,
    stores: Vec<Store>,
    pub(super) scratch: Buffer,
    pub(super) spills: Vec<Buffer>,
    pub(super) canvas: Option<Canvas>,
}

impl Arena {
    pub(super) fn new(gpu: &Wgpu, plan: &Plan, precision: Precision) -> Result<Self> {
        let (pool, page) = (Pool::of(&gpu.abilities, plan, precision), gpu.abilities.buffer);
        let store = |&size: &usize| {
            let pages = (0..size).step_by(page).map(|start| gpu.storage(page.min(size - start)));
            Ok(Store { pages: pages.collect::<Result<_>>()?, page })
        };
        Ok(Self {
            precision,
            stores: pool.sizes.iter().map(store).collect::<Result<_>>()?,
            scratch: gpu.storage(gpu.abilities.scratch())?,
            spills: (0..OPERANDS).filter(|_| pool.spill > 0).map(|_| gpu.storage(pool.spill)).collect::<Result<_>>()?,
            pool,
            canvas: None,
        })
    }

    pub(super) fn store(&self, value: Value) -> &Store {
        &self.stores[self.pool.stores[value]]
    }

    pub(super) fn write(&self, gpu: &Wgpu, value: Value, array: &Array) -> Result<()> {
        let bytes = match self.precision {
            Precision::F32 => float_bytes(&array.data),
            _ => array.data.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
        };
        let store = self.store(value);
        store.pages.iter().zip(bytes.chunks(store.page)).try_for_each(|(page, bytes)| gpu.send(page, 0, bytes))
    }

    pub(super) fn read(&self, gpu: &Wgpu, value: Value, dims: &[usize]) -> Result<Array> {
        let (mut array, mut done, size) = (Array::zeros(dims)?, 0, self.precision.bytes());
        let encoding = if self.precision == Precision::F32 { Encoding::F32 } else { Encoding::F16 };
        for (page, bytes) in self.store(value).pieces(0..array.data.len() * size) {
            gpu.receive(page, 0, bytes.len(), |bytes| {
                encoding.decode(bytes, &mut array.data[done..][..bytes.len() / size]);
                done += bytes.len() / size;
            })?;
        }
        Ok(array)
    }
}

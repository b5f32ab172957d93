//! A plan's one allocation, and the rules that size it.

use super::Cuda;
use super::driver::{Buffer, Stream};
use super::launches::{SCRATCH, convert};
use crate::error::Result;
use crate::exec::gpu::{self, Gpu, Precision, Sizes, float_bytes};
use crate::exec::{Manner, Needs, Sizing};
use crate::ops::Array;
use crate::plan::{Layout, Place, Plan};
use crate::weights::{Encoding, Weight};

/// The types that plans may run in, the narrowest first.
#[derive(Clone, Copy)]
pub(crate) struct Rules(pub(in crate::exec) &'static [Precision]);

impl Rules {
    pub fn new(manner: Manner) -> Self {
        Self(if manner.exact { &[Precision::F32] } else { &[Precision::F16, Precision::Bf16, Precision::F32] })
    }
}

impl Sizes for Rules {
    fn precisions(&self, plan: &Plan) -> &[Precision] {
        &self.0[usize::from(plan.overflows_f16 && self.0[0] == Precision::F16)..]
    }

    fn arena_bytes(&self, plan: &Plan, precision: Precision) -> Option<usize> {
        Some(Extents::of(plan, precision).end)
    }

    fn largest_piece(&self) -> usize {
        usize::MAX
    }

    /// A LoRA is merged, so a quantized weight that has one is expanded.
    fn prepared(&self, weight: &Weight, precision: Precision) -> Result<Option<Encoding>> {
        let (stored, own) = (weight.stored()?, [Encoding::F16, Encoding::Bf16, Encoding::F32][precision as usize]);
        let readable = is_packed(stored.encoding) || (stored.encoding == own && stored.scales.is_empty());
        Ok((!(readable && weight.dims().len() == 2 && stored.columns % 8 == 0 && stored.deltas.is_empty()))
            .then_some(own))
    }
}

/// Whether the products expand it as they go.
pub(super) fn is_packed(encoding: Encoding) -> bool {
    encoding.bytes(256) < 512
}

impl Sizing for Rules {
    fn needs(&self, plan: &Plan) -> Option<Needs> {
        gpu::needs(self, plan)
    }

    fn host_bytes(&self) -> u64 {
        192 << 20
    }
}

/// The byte offsets within an arena: the values, then the scratch, then room for f32 values on their way in or out.
struct Extents {
    layout: Layout,
    scratch: usize,
    transit: usize,
    end: usize,
}

impl Extents {
    fn of(plan: &Plan, precision: Precision) -> Self {
        let layout = Layout::of(plan);
        let scratch = (layout.len * precision.bytes()).next_multiple_of(256);
        let transit = scratch + 4 * SCRATCH;
        Self { layout, scratch, transit, end: transit + 4 * plan.crossing().max().unwrap_or(0) }
    }
}

pub(super) struct Arena {
    pub precision: Precision,
    extents: Extents,
    buffer: Buffer,
}

impl Arena {
    pub fn new(cuda: &Cuda, plan: &Plan, precision: Precision) -> Result<Self> {
        let extents = Extents::of(plan, precision);
        Ok(Self { precision, buffer: cuda.allocate(extents.end)?, extents })
    }

    pub fn address(&self, place: Place) -> u64 {
        self.buffer.address + (self.extents.layout.places[place.value].start * self.precision.bytes()) as u64
    }

    /// The address of [`SCRATCH`].
    pub fn scratch(&self) -> u64 {
        self.buffer.address + self.extents.scratch as u64
    }

    fn transit(&self) -> u64 {
        self.buffer.address + self.extents.transit as u64
    }

    pub fn write(&self, stream: &Stream, place: Place, array: &Array) -> Result<()> {
        stream.upload(self.transit(), &float_bytes(&array.data))?;
        stream
            .submit(
                &[convert("from_host", self.precision, [self.transit(), self.address(place)], place).whole()],
                false,
            )
            .map(drop)
    }

    pub fn read(&self, stream: &Stream, place: Place) -> Result<Array> {
        let mut array = Array::zeros(place.dims)?;
        stream.submit(
            &[convert("to_host", self.precision, [self.address(place), self.transit()], place).whole()],
            false,
        )?;
        stream.download(self.transit(), &mut array.data).map(|()| array)
    }
}

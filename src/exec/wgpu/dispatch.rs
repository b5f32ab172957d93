//! Cutting an operation into dispatches that are within the device's limits, and submitting them.

use std::ops::Range;

use super::abilities::ALIGNMENT;
use super::arena::{Arena, OPERANDS, Store};
use super::kernels::Kernel;
use super::{Buffer, Wgpu};
use crate::error::{Error, Result};
use crate::exec::gpu::{Cut, Effort, Span};

/// The elements of an operand that some units touch.
pub(super) struct Part {
    pub range: Range<isize>,
    /// The picture that they are in, if the range may pass its ends and wrap around.
    pub ring: Option<Range<isize>>,
}

impl From<Range<usize>> for Part {
    fn from(range: Range<usize>) -> Self {
        Self { range: range.start as isize..range.end as isize, ring: None }
    }
}

type Touched<'a> = Box<dyn Fn(&Range<usize>) -> Option<Part> + 'a>;

#[derive(Default)]
pub(super) enum Operand<'a> {
    #[default]
    Absent,
    Whole(&'a Buffer, Range<usize>),
    /// `None` from the function asks for fewer units.
    Value(&'a Store, Touched<'a>),
}

impl<'a> From<Option<&'a Span<Buffer>>> for Operand<'a> {
    fn from(span: Option<&'a Span<Buffer>>) -> Self {
        span.map_or(Self::Absent, |span| Self::Whole(&span.buffer, span.bytes.clone()))
    }
}

impl<'a> From<&'a Buffer> for Operand<'a> {
    fn from(buffer: &'a Buffer) -> Self {
        Self::Whole(buffer, 0..buffer.raw.size() as usize)
    }
}

/// A copy between a value's buffer and a spill buffer: each with its offset, and the length.
struct Move([(wgpu::Buffer, u64); 2], u64);

struct Bound {
    buffer: wgpu::Buffer,
    bytes: Range<usize>,
    /// The element of the operand at which the binding begins.
    origin: isize,
    gathered: Vec<Move>,
}

pub(in crate::exec) struct Launch {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    effort: Effort,
    /// Made before the dispatch. The first `written` are the result's, and are made the other way after it.
    moves: Vec<Move>,
    written: usize,
}

impl AsRef<Effort> for Launch {
    fn as_ref(&self) -> &Effort {
        &self.effort
    }
}

pub(super) struct Dispatch<'a> {
    pub kernel: Kernel,
    /// The fields of the kernel's `Sizes`.
    pub sizes: Vec<usize>,
    /// What `common.wgsl` calls out, x, u, v, the fifth binding, f, g and the scratch.
    pub operands: [Operand<'a>; 8],
    pub units: usize,
    /// The groups that so many units take.
    pub groups: Box<dyn Fn(usize) -> usize + 'a>,
    /// Of all the units.
    pub cost: f64,
}

impl Dispatch<'_> {
    pub fn launches(&self, gpu: &Wgpu, arena: Option<&Arena>) -> Result<Vec<Launch>> {
        let (mut launches, mut waiting) = (Vec::new(), Vec::new());
        waiting.push(0..self.units);
        while let Some(units) = waiting.pop() {
            let bound: Option<Vec<Bound>> = (0..8).map(|slot| self.bind(gpu, arena, slot, &units)).collect();
            if let Some(bound) = bound.filter(|_| (self.groups)(units.len()) <= gpu.abilities.groups) {
                launches.push(self.launch(gpu, units, bound)?);
            } else if units.len() > 1 {
                // A power of two, so that no tile is cut.
                let middle = units.start + units.len().next_power_of_two() / 2;
                waiting.extend([middle..units.end, units.start..middle]);
            } else {
                let limit = gpu.abilities.binding >> 20;
                return Err(Error::Device(format!(
                    "one part of {} is past this card's limit of {limit} MiB",
                    self.kernel.entry
                )));
            }
        }
        Ok(launches)
    }

    fn bind(&self, gpu: &Wgpu, arena: Option<&Arena>, slot: usize, units: &Range<usize>) -> Option<Bound> {
        let direct = |buffer: &wgpu::Buffer, bytes: Range<usize>, origin| {
            (bytes.len() <= gpu.abilities.binding).then(|| Bound {
                buffer: buffer.clone(),
                bytes,
                origin,
                gathered: Vec::new(),
            })
        };
        let (store, Part { range, ring }) = match &self.operands[slot] {
            Operand::Absent => return direct(&gpu.blanks[[1, 0, 0, 0, 0, 0, 0, 2][slot]], 0..ALIGNMENT, 0),
            Operand::Whole(buffer, bytes) => return direct(&buffer.raw, bytes.clone(), 0),
            Operand::Value(store, touched) => (store, touched(units)?),
        };
        let size = self.kernel.precision.bytes() as isize;
        let (start, end) = (range.start * size, range.end * size);
        let ranges = match ring
            .map(|ring| ring.start * size..ring.end * size)
            .filter(|ring| start < ring.start || end > ring.end)
        {
            Some(ring) => {
                let (before, after) = ((ring.start - start).max(0), (end - ring.end).max(0));
                vec![ring.end - before..ring.end, start + before..end - after, ring.start..ring.start + after]
            }
            None => {
                let aligned = start as usize / ALIGNMENT * ALIGNMENT..(end as usize).next_multiple_of(16);
                if let [(page, bytes)] = &store.pieces(aligned.clone()).collect::<Vec<_>>()[..] {
                    return direct(&page.raw, bytes.clone(), aligned.start as isize / size);
                }
                Vec::from_iter(Some(aligned.start as isize..aligned.end as isize))
            }
        };
        let spill = &arena?.spills.get(slot).filter(|_| slot < OPERANDS)?.raw;
        let (origin, mut len, mut gathered) =
            (if ranges.len() > 1 { range.start } else { ranges[0].start / size }, 0, Vec::new());
        for (page, bytes) in ranges
            .iter()
            .filter(|range| !range.is_empty())
            .flat_map(|range| store.pieces(range.start as usize..range.end as usize))
        {
            gathered.push(Move([(page.raw.clone(), bytes.start as u64), (spill.clone(), len)], bytes.len() as u64));
            len += bytes.len() as u64;
        }
        let copyable = len <= spill.size() && gathered.iter().all(|piece| (piece.0[0].1 | piece.1) % 4 == 0);
        copyable.then(|| Bound { buffer: spill.clone(), bytes: 0..spill.size() as usize, origin, gathered })
    }

    fn launch(&self, gpu: &Wgpu, units: Range<usize>, bound: Vec<Bound>) -> Result<Launch> {
        let origins = bound[..OPERANDS].iter().map(|bound| bound.origin as u32);
        let words: Vec<u32> =
            origins.chain([units.start, units.end, 0].iter().chain(&self.sizes).map(|&word| word as u32)).collect();
        let bindings = gpu.checked(|device| {
            let (page, offset) = gpu.parameters(&words);
            let all = std::iter::once((&page, offset..offset + ALIGNMENT))
                .chain(bound.iter().map(|bound| (&bound.buffer, bound.bytes.clone())));
            let entry = |(binding, (buffer, bytes)): (u32, (_, Range<usize>))| {
                let part = wgpu::BufferBinding {
                    buffer,
                    offset: bytes.start as u64,
                    size: (bytes.len() as u64).try_into().ok(),
                };
                wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(part) }
            };
            device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &gpu.layout,
                entries: &(0..).zip(all).map(entry).collect::<Vec<_>>(),
            })
        })?;
        let effort = Effort {
            groups: (self.groups)(units.len()),
            wave: if gpu.abilities.software { 2 } else { 64 },
            cost: self.cost * units.len() as f64 / self.units as f64,
        };
        let written = bound[0].gathered.len();
        Ok(Launch {
            pipeline: gpu.pipeline(self.kernel)?,
            bindings,
            effort,
            moves: bound.into_iter().flat_map(|bound| bound.gathered).collect(),
            written,
        })
    }
}

pub(super) fn submit(gpu: &Wgpu, cuts: &[Cut<Wgpu>]) -> Result<()> {
    gpu.encode(|encoder| {
        let copy = |encoder: &mut wgpu::CommandEncoder, moves: &[Move], from: usize| {
            for Move(ends, len) in moves {
                encoder.copy_buffer_to_buffer(&ends[from].0, ends[from].1, &ends[1 - from].0, ends[1 - from].1, *len);
            }
        };
        // A pass ends wherever something has to be copied.
        for run in cuts.chunk_by(|a, b| a.0.moves.is_empty() && b.0.moves.is_empty()) {
            let Launch { moves, written, .. } = run[0].0;
            copy(encoder, moves, 0);
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for (launch, groups) in run {
                let (cursor, skipping) = &gpu.cursors[usize::from(groups.start > 0)];
                if groups.start > 0 {
                    gpu.host.queue.write_buffer(cursor, 0, &(groups.start as u32).to_le_bytes());
                }
                pass.set_pipeline(&launch.pipeline);
                pass.set_bind_group(0, &launch.bindings, &[]);
                pass.set_bind_group(1, skipping, &[]);
                pass.dispatch_workgroups(groups.len() as u32, 1, 1);
            }
            drop(pass);
            copy(encoder, &moves[..*written], 1);
        }
    })
}

//! Cutting an op into dispatches that are within the device's limits, and submitting them.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::capabilities::ALIGNMENT;
use super::device::{Binding, Buffer, Device, STORAGE_SLOTS};
use super::region::Region;
use super::shader::{EntryPoint, Shader, TENSOR_SLOTS, TensorFormat};
use crate::error::{Error, Result};
use crate::exec::gpu::{BufferSlice, Cost, Int, LaunchRange, Memory};
use crate::plan::{DType, View};

/// What each storage binding holds. In WGSL its number is one more, as the parameters come first.
pub(super) mod slot {
    pub const OUT: usize = 0;
    pub const X: usize = 1;
    pub const GATE: usize = 2;
    pub const RESIDUAL: usize = 3;
    pub const WEIGHT: usize = 4;
    pub const BIAS: usize = 5;
    pub const SCALES: usize = 6;
    pub const WORKSPACE: usize = 7;

    pub const QUERY: usize = 1;
    pub const KEY: usize = 2;
    pub const VALUE: usize = 3;
    pub const MASK: usize = 4;

    pub const SCALE: usize = 2;
    pub const SHIFT: usize = 3;
    pub const TABLE: usize = 2;
    pub const LORA_UP: usize = 1;
    pub const LORA_DOWN: usize = 2;
    pub const PIXELS: usize = 4;
    pub const TILE: usize = 5;
}

/// `TensorLayout` and the start of `Params` in `common.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct TensorLayout {
    base: u32,
    row_stride: Int,
    unused: [u32; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    tensors: [TensorLayout; TENSOR_SLOTS],
    first: Int,
    end: Int,
    unused: [u32; 2],
}

/// What some units touch of a tensor. `None` asks for fewer units.
type RegionFn<'a> = Box<dyn Fn(&Range<usize>) -> Option<Region> + 'a>;

pub(super) struct TensorOperand<'a> {
    pub memory: &'a Memory<Buffer>,
    pub view: &'a View,
    pub is_vectorized: bool,
    pub region: RegionFn<'a>,
}

#[derive(Default)]
pub(super) enum Operand<'a> {
    #[default]
    Absent,
    Buffer(Binding),
    Tensor(TensorOperand<'a>),
}

impl From<Option<&BufferSlice<Buffer>>> for Operand<'_> {
    fn from(slice: Option<&BufferSlice<Buffer>>) -> Self {
        match slice {
            Some(slice) => Self::Buffer(Binding {
                buffer: slice.buffer.raw.clone(),
                bytes: slice.bytes.clone(),
            }),
            None => Self::Absent,
        }
    }
}

impl From<Option<&Buffer>> for Operand<'_> {
    fn from(buffer: Option<&Buffer>) -> Self {
        buffer.map_or(Self::Absent, |buffer| {
            Self::Buffer(Binding::whole(&buffer.raw))
        })
    }
}

/// A copy of part of a tensor into a gather buffer, or back.
struct Gather {
    tensor: Binding,
    gathered: Binding,
}

fn copy(encoder: &mut wgpu::CommandEncoder, from: &Binding, to: &Binding) {
    encoder.copy_buffer_to_buffer(
        &from.buffer,
        from.bytes.start as u64,
        &to.buffer,
        to.bytes.start as u64,
        from.bytes.len() as u64,
    );
}

struct BoundOperand {
    binding: Binding,
    /// Where the view's first element would be in the binding.
    base: isize,
    gathers: Vec<Gather>,
}

impl BoundOperand {
    fn direct(binding: Binding, base: isize) -> Self {
        Self {
            binding,
            base,
            gathers: Vec::new(),
        }
    }
}

impl TensorOperand<'_> {
    /// `None` if these units touch too much of it.
    fn bind(&self, slot: usize, units: &Range<usize>) -> Option<BoundOperand> {
        let Region { elements, ring } = (self.region)(units)?;
        let (allocation, view_start) = self.memory.locate(self.view);
        let element_bytes = self.view.dtype.bytes() as isize;
        let byte = |element: isize| (view_start as isize + element * element_bytes) as usize;

        if let Some(ring) = ring
            && (elements.start < ring.start || elements.end > ring.end)
        {
            let before = (ring.start - elements.start).max(0);
            let after = (elements.end - ring.end).max(0);
            let ranges = [
                byte(ring.end - before)..byte(ring.end),
                byte(elements.start + before)..byte(elements.end - after),
                byte(ring.start)..byte(ring.start + after),
            ];
            return self.gather(slot, &ranges, -elements.start);
        }
        let start = byte(elements.start) / ALIGNMENT * ALIGNMENT;
        let bytes = start..byte(elements.end).next_multiple_of(16);
        let base = (view_start as isize - start as isize) / element_bytes;
        let pages: Vec<_> = allocation.pages(bytes.clone()).collect();
        if let [(page, bytes)] = &pages[..] {
            let binding = Binding {
                buffer: page.raw.clone(),
                bytes: bytes.clone(),
            };
            return Some(BoundOperand::direct(binding, base));
        }
        self.gather(slot, &[bytes], base)
    }

    /// Lays ranges of its allocation side by side, in the slot's gather buffer.
    fn gather(&self, slot: usize, ranges: &[Range<usize>], base: isize) -> Option<BoundOperand> {
        let (allocation, _) = self.memory.locate(self.view);
        let whole = Binding::whole(&self.memory.gather_buffer(slot)?.raw);
        let mut gathers = Vec::new();
        let mut end = 0;
        for range in ranges.iter().filter(|range| !range.is_empty()) {
            for (page, bytes) in allocation.pages(range.clone()) {
                let start = end;
                end += bytes.len();
                let is_aligned = bytes.start.is_multiple_of(4) && bytes.len().is_multiple_of(4);
                if !is_aligned || end > whole.bytes.end {
                    return None;
                }
                gathers.push(Gather {
                    tensor: Binding {
                        buffer: page.raw.clone(),
                        bytes,
                    },
                    gathered: Binding {
                        buffer: whole.buffer.clone(),
                        bytes: start..end,
                    },
                });
            }
        }
        Some(BoundOperand {
            binding: whole,
            base,
            gathers,
        })
    }
}

pub(in crate::exec) struct Launch {
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    cost: Cost,
    /// Made before the dispatch. The first `scatter_count` are the result's, and are copied back.
    gathers: Vec<Gather>,
    scatter_count: usize,
}

impl AsRef<Cost> for Launch {
    fn as_ref(&self) -> &Cost {
        &self.cost
    }
}

/// How units map to workgroups: each `units` of them take `workgroups`.
#[derive(Clone, Copy)]
pub(super) enum Grid {
    Tiles {
        units: usize,
        workgroups: usize,
    },
    /// Each unit takes this many threads, in workgroups of 256.
    Threads(usize),
}

impl Grid {
    pub const WORKGROUP_PER_UNIT: Self = Self::Tiles {
        units: 1,
        workgroups: 1,
    };

    fn workgroups(self, count: usize) -> usize {
        match self {
            Self::Tiles { units, workgroups } => count.div_ceil(units) * workgroups,
            Self::Threads(threads) => (count * threads).div_ceil(256),
        }
    }
}

/// One kernel over all the units of an op.
pub(super) struct Dispatch<'a> {
    pub entry_point: EntryPoint,
    pub dtype: DType,
    /// The kernel's `OpParams`.
    pub params: &'a [u8],
    pub operands: [Operand<'a>; STORAGE_SLOTS],
    pub units: usize,
    pub grid: Grid,
    pub flops: f64,
}

impl Dispatch<'_> {
    /// Halves the units until each part is within the device's limits.
    pub fn launches(&self, device: &Device) -> Result<Vec<Launch>> {
        let mut launches = Vec::new();
        let all = 0..self.units;
        let mut waiting = vec![all];
        while let Some(units) = waiting.pop() {
            if let Some(operands) = self.bind(device, &units) {
                launches.push(self.launch(device, units, operands)?);
            } else if units.len() > 1 {
                // A power of two, so that no tile is cut.
                let middle = units.start + units.len().next_power_of_two() / 2;
                waiting.push(middle..units.end);
                waiting.push(units.start..middle);
            } else {
                return Err(Error::Device(format!(
                    "one part of {} is past this GPU's limit of {} MiB",
                    self.entry_point.name(),
                    device.capabilities.max_binding_bytes >> 20,
                )));
            }
        }
        Ok(launches)
    }

    fn bind(&self, device: &Device, units: &Range<usize>) -> Option<Vec<BoundOperand>> {
        if self.grid.workgroups(units.len()) > device.capabilities.max_workgroups {
            return None;
        }
        let mut operands = Vec::new();
        for (slot, operand) in self.operands.iter().enumerate() {
            let bound = match operand {
                Operand::Absent => BoundOperand::direct(device.placeholder(slot), 0),
                Operand::Buffer(binding) => BoundOperand::direct(binding.clone(), 0),
                Operand::Tensor(tensor) => tensor.bind(slot, units)?,
            };
            if bound.binding.bytes.len() > device.capabilities.max_binding_bytes {
                return None;
            }
            operands.push(bound);
        }
        Some(operands)
    }

    fn shader(&self) -> Shader {
        let format_of = |slot: usize| match &self.operands[slot] {
            Operand::Tensor(tensor) => Some(TensorFormat {
                dtype: tensor.view.dtype,
                is_vectorized: tensor.is_vectorized,
            }),
            _ => None,
        };
        // An absent operand takes the format that it is likely to have, to share that pipeline.
        let likely = format_of(slot::OUT).unwrap_or(TensorFormat {
            dtype: self.dtype,
            is_vectorized: true,
        });
        Shader {
            entry_point: self.entry_point,
            dtype: self.dtype,
            tensors: std::array::from_fn(|slot| format_of(slot).unwrap_or(likely)),
        }
    }

    fn launch(
        &self,
        device: &Device,
        units: Range<usize>,
        operands: Vec<BoundOperand>,
    ) -> Result<Launch> {
        let mut header = Header {
            first: Int::new(units.start)?,
            end: Int::new(units.end)?,
            ..Header::zeroed()
        };
        for (slot, layout) in header.tensors.iter_mut().enumerate() {
            if let Operand::Tensor(tensor) = &self.operands[slot] {
                // Indices wrap around in the kernel too.
                layout.base = operands[slot].base as u32;
                layout.row_stride = Int::new(tensor.view.row_stride())?;
            }
        }
        let params = [bytemuck::bytes_of(&header), self.params].concat();
        let bindings = operands.iter().map(|operand| &operand.binding);
        Ok(Launch {
            pipeline: device.pipeline(self.shader())?,
            bind_group: device.bind_group(&params, bindings)?,
            cost: Cost {
                groups: self.grid.workgroups(units.len()),
                wave: if device.capabilities.software { 2 } else { 64 },
                flops: self.flops * units.len() as f64 / self.units as f64,
            },
            scatter_count: operands[slot::OUT].gathers.len(),
            gathers: operands
                .into_iter()
                .flat_map(|operand| operand.gathers)
                .collect(),
        })
    }
}

pub(super) fn submit(device: &Device, ranges: &[LaunchRange<Launch>]) -> Result<()> {
    let share_a_pass = |a: &LaunchRange<Launch>, b: &LaunchRange<Launch>| {
        a.launch.gathers.is_empty() && b.launch.gathers.is_empty()
    };
    device.submit(|encoder| {
        for ranges in ranges.chunk_by(share_a_pass) {
            let first = ranges[0].launch;
            for gather in &first.gathers {
                copy(encoder, &gather.tensor, &gather.gathered);
            }
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for LaunchRange { launch, groups } in ranges {
                pass.set_pipeline(&launch.pipeline);
                pass.set_bind_group(0, &launch.bind_group, &[]);
                pass.set_bind_group(1, device.first_workgroup(groups.start as u32), &[]);
                pass.dispatch_workgroups(groups.len() as u32, 1, 1);
            }
            drop(pass);
            for gather in &first.gathers[..first.scatter_count] {
                copy(encoder, &gather.gathered, &gather.tensor);
            }
        }
    })
}

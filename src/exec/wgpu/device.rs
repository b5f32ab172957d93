//! The one wrapper around wgpu's device and queue, which turns each of their errors into ours.

use std::collections::HashMap;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use wgpu::BufferUsages as Usage;

use super::abilities::ALIGNMENT;
use super::kernels::Kernel;
use super::{Abilities, WgpuHost};
use crate::error::{Error, Result};
use crate::exec::gpu::{Lease, Ledger};
use crate::progress::lock;

/// Copies are sent off once this much is staged.
const STAGING: usize = 32 << 20;
/// The size of the buffer through which results return.
const READBACK: usize = 4 << 20;
/// The size of a buffer of parameters.
const PAGE: usize = 256 * ALIGNMENT;

pub(in crate::exec) struct Buffer {
    pub raw: wgpu::Buffer,
    _lease: Lease,
}

impl Drop for Buffer {
    /// Bind groups would otherwise keep its memory.
    fn drop(&mut self) {
        self.raw.destroy();
    }
}

#[derive(Default)]
struct Pending {
    /// Bytes that are staged and not submitted.
    staged: usize,
    last: Option<wgpu::SubmissionIndex>,
    /// The newest buffer of parameters, what it holds, and how much of that has been sent.
    page: Option<(wgpu::Buffer, Vec<u8>, usize)>,
}

pub(in crate::exec) struct Wgpu {
    pub(super) host: WgpuHost,
    pub(super) abilities: Abilities,
    pub(super) ledger: Ledger,
    pub(super) layout: wgpu::BindGroupLayout,
    pipeline_layout: wgpu::PipelineLayout,
    pipelines: Mutex<HashMap<Kernel, wgpu::ComputePipeline>>,
    /// What is bound where a kernel has no operand: one to read, and two to write.
    pub(super) blanks: [wgpu::Buffer; 3],
    /// For the groups that a dispatch skips: one that stays zero, and one for the first dispatch of a slice.
    pub(super) cursors: [(wgpu::Buffer, wgpu::BindGroup); 2],
    readback: wgpu::Buffer,
    pending: Mutex<Pending>,
}

fn small(device: &wgpu::Device, size: usize, usage: Usage) -> wgpu::Buffer {
    device.create_buffer(&wgpu::BufferDescriptor {
        label: Some("rushlight"),
        size: size as u64,
        usage,
        mapped_at_creation: false,
    })
}

/// Runs `calls`, and gives their first error. `bytes` is what they allocate.
fn checked<T>(device: &wgpu::Device, bytes: usize, calls: impl FnOnce() -> T) -> Result<T> {
    use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
    let [internal, validation, memory] =
        [Internal, Validation, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let result = calls();
    match [memory, validation, internal].map(|scope| pollster::block_on(scope.pop())) {
        [Some(_), ..] => Err(Error::OutOfMemory { bytes: bytes as u64 }),
        [_, Some(error), _] | [.., Some(error)] => Err(Error::Device(format!("the card failed: {error}"))),
        _ => Ok(result),
    }
}

impl Wgpu {
    pub(super) fn new(host: WgpuHost, abilities: Abilities) -> Result<Self> {
        let device = host.device.clone();
        let layout = |kinds: &[wgpu::BufferBindingType]| {
            let entry = |(binding, &ty)| wgpu::BindGroupLayoutEntry {
                binding,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
                count: None,
            };
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label: None,
                entries: &(0..).zip(kinds).map(entry).collect::<Vec<_>>(),
            })
        };
        checked(&device, READBACK, || {
            let (uniform, [read, write]) = (
                wgpu::BufferBindingType::Uniform,
                [true, false].map(|read_only| wgpu::BufferBindingType::Storage { read_only }),
            );
            let (main, second) =
                (layout(&[uniform, write, read, read, read, read, read, read, write]), layout(&[uniform]));
            let cursor = |_| {
                let buffer = small(&device, 16, Usage::UNIFORM | Usage::COPY_DST);
                let entries = &[wgpu::BindGroupEntry { binding: 0, resource: buffer.as_entire_binding() }];
                (
                    buffer.clone(),
                    device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout: &second, entries }),
                )
            };
            let both = wgpu::PipelineLayoutDescriptor {
                label: None,
                bind_group_layouts: &[Some(&main), Some(&second)],
                immediate_size: 0,
            };
            Self {
                host,
                abilities,
                ledger: Ledger::default(),
                pipeline_layout: device.create_pipeline_layout(&both),
                pipelines: Mutex::default(),
                blanks: std::array::from_fn(|_| small(&device, ALIGNMENT, Usage::STORAGE)),
                cursors: std::array::from_fn(cursor),
                readback: small(&device, READBACK.min(abilities.buffer), Usage::MAP_READ | Usage::COPY_DST),
                layout: main.clone(),
                pending: Mutex::default(),
            }
        })
    }

    pub(super) fn checked<T>(&self, calls: impl FnOnce(&wgpu::Device) -> T) -> Result<T> {
        checked(&self.host.device, STAGING, || calls(&self.host.device))
    }

    pub(super) fn storage(&self, bytes: usize) -> Result<Buffer> {
        let (lease, usage) = (self.ledger.lease(bytes)?, Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST);
        let descriptor =
            wgpu::BufferDescriptor { label: Some("rushlight"), size: bytes as u64, usage, mapped_at_creation: false };
        let make = || match &self.host.make_buffer {
            Some(make) => make(&descriptor),
            None => Some(self.host.device.create_buffer(&descriptor)),
        };
        let raw = checked(&self.host.device, bytes, make)?.ok_or(Error::OutOfMemory { bytes: bytes as u64 })?;
        Ok(Buffer { raw, _lease: lease })
    }

    /// Compiles a kernel the first time that it is needed, which is on the engine's thread.
    pub(super) fn pipeline(&self, kernel: Kernel) -> Result<wgpu::ComputePipeline> {
        if let Some(pipeline) = lock(&self.pipelines).get(&kernel) {
            return Ok(pipeline.clone());
        }
        let pipeline = self.checked(|device| {
            let source = wgpu::ShaderSource::Wgsl(kernel.source(&self.abilities).into());
            let descriptor = wgpu::ShaderModuleDescriptor { label: Some(kernel.entry), source };
            // SAFETY: the kernels stay within their bindings, end, and divide by no zero, which the tests check.
            let module =
                unsafe { device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked()) };
            device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(kernel.entry),
                layout: Some(&self.pipeline_layout),
                module: &module,
                entry_point: Some(kernel.entry),
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            })
        })?;
        Ok(lock(&self.pipelines).entry(kernel).or_insert(pipeline).clone())
    }

    /// Finds a place for one dispatch's parameters.
    pub(super) fn parameters(&self, words: &[u32]) -> (wgpu::Buffer, usize) {
        let mut pending = lock(&self.pending);
        if pending.page.as_ref().is_some_and(|page| page.1.len() == PAGE) {
            self.send_page(&mut pending);
            pending.page = None;
        }
        let new = || (small(&self.host.device, PAGE, Usage::UNIFORM | Usage::COPY_DST), Vec::new(), 0);
        let (buffer, bytes, _) = pending.page.get_or_insert_with(new);
        let offset = bytes.len();
        bytes.extend(words.iter().flat_map(|word| word.to_le_bytes()));
        bytes.resize(offset + ALIGNMENT, 0);
        (buffer.clone(), offset)
    }

    fn send_page(&self, pending: &mut Pending) {
        if let Some((buffer, bytes, sent)) = pending.page.as_mut().filter(|page| page.2 < page.1.len()) {
            self.host.queue.write_buffer(buffer, *sent as u64, &bytes[*sent..]);
            *sent = bytes.len();
        }
    }

    /// Queues a copy, which happens before the next submission.
    pub(super) fn send(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let (words, rest) = bytes.split_at(bytes.len() / 4 * 4);
        let last: Vec<u8> = (0..rest.len().next_multiple_of(4)).map(|i| rest.get(i).copied().unwrap_or(0)).collect();
        self.checked(|_| {
            for (offset, part) in
                [(offset, words), (offset + words.len(), &last)].into_iter().filter(|part| !part.1.is_empty())
            {
                self.host.queue.write_buffer(&to.raw, offset as u64, part);
            }
        })?;
        lock(&self.pending).staged += bytes.len();
        let full = lock(&self.pending).staged >= STAGING;
        if full { self.finish() } else { Ok(()) }
    }

    /// Records commands, and submits them.
    pub(super) fn encode(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<()> {
        self.checked(|device| {
            let mut encoder =
                device.create_command_encoder(&wgpu::CommandEncoderDescriptor { label: Some("rushlight") });
            record(&mut encoder);
            let mut pending = lock(&self.pending);
            self.send_page(&mut pending);
            (pending.last, pending.staged) = (self.host.queue.submit([encoder.finish()]), 0);
            pending.last.as_ref().map(drop)
        })?
        .ok_or_else(lost)
    }

    /// Waits for a submission, or for all so far.
    pub(super) fn wait_for(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Result<()> {
        let wait = wgpu::PollType::Wait { submission_index, timeout: Some(Duration::from_secs(120)) };
        // wgpu panics if the driver reports a lost device here.
        let polled = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.host.device.poll(wait)));
        polled.map_err(|_| lost())?.map(drop).map_err(|why| Error::Device(format!("the card failed: {why}")))
    }

    /// Waits for our work and copies.
    pub(super) fn finish(&self) -> Result<()> {
        if lock(&self.pending).staged > 0 {
            self.encode(|_| ())?;
        }
        let last = lock(&self.pending).last.clone();
        last.map_or(Ok(()), |last| self.wait_for(Some(last)))
    }

    /// Waits for the queued work, and gives `take` the first `len` bytes from `offset` on, piece by piece.
    pub(super) fn receive(&self, from: &Buffer, offset: usize, len: usize, mut take: impl FnMut(&[u8])) -> Result<()> {
        for start in (0..len).step_by(self.readback.size() as usize) {
            let count = (len - start).min(self.readback.size() as usize);
            let (size, (sender, mapped)) =
                (count.next_multiple_of(8).min(from.raw.size() as usize - offset - start) as u64, mpsc::channel());
            self.encode(|encoder| {
                encoder.copy_buffer_to_buffer(&from.raw, (offset + start) as u64, &self.readback, 0, size);
                encoder.map_buffer_on_submit(&self.readback, wgpu::MapMode::Read, ..size, move |result| {
                    drop(sender.send(result))
                });
            })?;
            self.finish()?;
            // The host's own poll may be the one that calls back.
            mapped.recv_timeout(Duration::from_secs(5)).ok().and_then(Result::ok).ok_or_else(lost)?;
            take(&self.readback.get_mapped_range(..size).map_err(|_| lost())?[..count]);
            self.checked(|_| self.readback.unmap())?;
        }
        Ok(())
    }
}

fn lost() -> Error {
    Error::Device("the card's device was lost: make a new engine".into())
}

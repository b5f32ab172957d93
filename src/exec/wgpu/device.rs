//! The one wrapper around wgpu's device and queue, which turns each of their errors into ours.

use std::collections::HashMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use pollster::block_on;
use wgpu::{BufferBindingType, BufferUsages, ErrorFilter};

use super::capabilities::{ALIGNMENT, Capabilities};
use super::host::WgpuHost;
use super::shader::Shader;
use crate::error::{Error, Result};
use crate::exec::tracker::{Reservation, Tracker};
use crate::progress::lock;

/// Every kernel has one bind group layout, with this many storage buffers. It writes the first and
/// the last.
pub(super) const STORAGE_SLOTS: usize = 8;

/// Debug builds, and so the tests, check each access of a shader.
const BOUNDS_CHECKS: bool = cfg!(debug_assertions);

/// Uploads are submitted once this much is staged.
const STAGING_BYTES: usize = 32 << 20;
const READBACK_BYTES: usize = 4 << 20;
/// A uniform buffer holds the parameters of 256 dispatches.
const PARAMS_PAGE_BYTES: usize = 256 * ALIGNMENT;

pub(in crate::exec) struct Buffer {
    pub raw: wgpu::Buffer,
    _reservation: Reservation,
}

impl Drop for Buffer {
    /// Bind groups would otherwise keep its memory.
    fn drop(&mut self) {
        self.raw.destroy();
    }
}

#[derive(Clone)]
pub(super) struct Binding {
    pub buffer: wgpu::Buffer,
    pub bytes: Range<usize>,
}

impl Binding {
    pub fn whole(buffer: &wgpu::Buffer) -> Self {
        Self {
            buffer: buffer.clone(),
            bytes: 0..buffer.size() as usize,
        }
    }

    fn entry(&self, binding: u32) -> wgpu::BindGroupEntry<'_> {
        let resource = wgpu::BindingResource::Buffer(wgpu::BufferBinding {
            buffer: &self.buffer,
            offset: self.bytes.start as u64,
            size: wgpu::BufferSize::new(self.bytes.len() as u64),
        });
        wgpu::BindGroupEntry { binding, resource }
    }
}

/// A uniform buffer that is being filled. The bind groups that use it keep it.
struct ParamsPage {
    buffer: wgpu::Buffer,
    bytes: Vec<u8>,
    uploaded: usize,
}

impl ParamsPage {
    fn flush(&mut self, queue: &wgpu::Queue) {
        if self.uploaded < self.bytes.len() {
            queue.write_buffer(
                &self.buffer,
                self.uploaded as u64,
                &self.bytes[self.uploaded..],
            );
            self.uploaded = self.bytes.len();
        }
    }
}

#[derive(Default)]
struct QueueState {
    /// Uploads that are not submitted yet.
    staged_bytes: usize,
    last_submission: Option<wgpu::SubmissionIndex>,
    previous_submission: Option<wgpu::SubmissionIndex>,
    params: Option<ParamsPage>,
}

/// The kernels' `first_workgroup`.
struct WorkgroupOffset {
    buffer: wgpu::Buffer,
    bind_group: wgpu::BindGroup,
}

impl WorkgroupOffset {
    fn new(device: &wgpu::Device, layout: &wgpu::BindGroupLayout) -> Self {
        let buffer = create_buffer(device, 16, BufferUsages::UNIFORM | BufferUsages::COPY_DST);
        let bind_group = create_bind_group(device, layout, &[Binding::whole(&buffer).entry(0)]);
        Self { buffer, bind_group }
    }
}

pub(super) struct Device {
    host: WgpuHost,
    pub capabilities: Capabilities,
    pub tracker: Tracker,
    bind_group_layout: wgpu::BindGroupLayout,
    pipeline_layout: wgpu::PipelineLayout,
    pipelines: Mutex<HashMap<Shader, wgpu::ComputePipeline>>,
    /// What each slot is bound to when a kernel has no operand for it.
    placeholders: [wgpu::Buffer; STORAGE_SLOTS],
    zero_offset: WorkgroupOffset,
    /// For the first dispatch of a slice.
    slice_offset: WorkgroupOffset,
    readback: wgpu::Buffer,
    queue_state: Mutex<QueueState>,
}

fn buffer_descriptor(bytes: usize, usage: BufferUsages) -> wgpu::BufferDescriptor<'static> {
    wgpu::BufferDescriptor {
        label: Some("rushlight"),
        size: bytes as u64,
        usage,
        mapped_at_creation: false,
    }
}

fn create_buffer(device: &wgpu::Device, bytes: usize, usage: BufferUsages) -> wgpu::Buffer {
    device.create_buffer(&buffer_descriptor(bytes, usage))
}

/// One uniform buffer, and then `storage_slots` storage buffers.
fn create_layout(device: &wgpu::Device, storage_slots: usize) -> wgpu::BindGroupLayout {
    let mut entries = Vec::new();
    for binding in 0..=storage_slots {
        let ty = match binding {
            0 => BufferBindingType::Uniform,
            1 | STORAGE_SLOTS => BufferBindingType::Storage { read_only: false },
            _ => BufferBindingType::Storage { read_only: true },
        };
        entries.push(wgpu::BindGroupLayoutEntry {
            binding: binding as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty,
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        });
    }
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    })
}

fn create_bind_group(
    device: &wgpu::Device,
    layout: &wgpu::BindGroupLayout,
    entries: &[wgpu::BindGroupEntry],
) -> wgpu::BindGroup {
    device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout,
        entries,
    })
}

/// Runs `calls`, and gives their first error. `bytes` is what they allocate.
fn catch_errors<T>(device: &wgpu::Device, bytes: usize, calls: impl FnOnce() -> T) -> Result<T> {
    let internal = device.push_error_scope(ErrorFilter::Internal);
    let validation = device.push_error_scope(ErrorFilter::Validation);
    let memory = device.push_error_scope(ErrorFilter::OutOfMemory);
    let result = calls();
    let memory_error = block_on(memory.pop());
    let validation_error = block_on(validation.pop());
    let internal_error = block_on(internal.pop());
    if memory_error.is_some() {
        return Err(Error::OutOfMemory {
            bytes: bytes as u64,
        });
    }
    match validation_error.or(internal_error) {
        Some(error) => Err(failed(error)),
        None => Ok(result),
    }
}

impl Device {
    pub fn new(host: WgpuHost, capabilities: Capabilities) -> Result<Self> {
        let device = &host.device.clone();
        catch_errors(device, READBACK_BYTES, || {
            let bind_group_layout = create_layout(device, STORAGE_SLOTS);
            let offset_layout = create_layout(device, 0);
            let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label: None,
                bind_group_layouts: &[Some(&bind_group_layout), Some(&offset_layout)],
                immediate_size: 0,
            });
            let readback_bytes = READBACK_BYTES.min(capabilities.max_buffer_bytes);
            let readback_usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
            Self {
                host,
                capabilities,
                tracker: Tracker::default(),
                bind_group_layout,
                pipeline_layout,
                pipelines: Mutex::default(),
                placeholders: std::array::from_fn(|_| {
                    create_buffer(device, ALIGNMENT, BufferUsages::STORAGE)
                }),
                zero_offset: WorkgroupOffset::new(device, &offset_layout),
                slice_offset: WorkgroupOffset::new(device, &offset_layout),
                readback: create_buffer(device, readback_bytes, readback_usage),
                queue_state: Mutex::default(),
            }
        })
    }

    fn catch_errors<T>(&self, calls: impl FnOnce(&wgpu::Device) -> T) -> Result<T> {
        catch_errors(&self.host.device, STAGING_BYTES, || {
            calls(&self.host.device)
        })
    }

    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let reservation = self.tracker.reserve(bytes)?;
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let descriptor = buffer_descriptor(bytes, usage);
        let created = catch_errors(&self.host.device, bytes, || {
            match &self.host.create_buffer {
                Some(create) => create(&descriptor),
                None => Some(self.host.device.create_buffer(&descriptor)),
            }
        })?;
        let bytes = bytes as u64;
        Ok(Buffer {
            raw: created.ok_or(Error::OutOfMemory { bytes })?,
            _reservation: reservation,
        })
    }

    pub fn placeholder(&self, slot: usize) -> Binding {
        Binding::whole(&self.placeholders[slot])
    }

    /// Compiles a shader the first time that it is needed, which is on the engine's thread.
    pub fn pipeline(&self, shader: Shader) -> Result<wgpu::ComputePipeline> {
        if let Some(pipeline) = lock(&self.pipelines).get(&shader) {
            return Ok(pipeline.clone());
        }
        let name = Some(shader.entry_point.name());
        let source = wgpu::ShaderSource::Wgsl(shader.source(BOUNDS_CHECKS).into());
        let checks = if BOUNDS_CHECKS {
            wgpu::ShaderRuntimeChecks::checked()
        } else {
            wgpu::ShaderRuntimeChecks::unchecked()
        };
        let pipeline = self.catch_errors(|device| {
            let descriptor = wgpu::ShaderModuleDescriptor {
                label: name,
                source,
            };
            // SAFETY: the kernels stay within their bindings, end, and divide by no zero. The tests
            // run them with the checks on.
            let module = unsafe { device.create_shader_module_trusted(descriptor, checks) };
            device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: name,
                layout: Some(&self.pipeline_layout),
                module: &module,
                entry_point: name,
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            })
        })?;
        self.tracker.count(|created| created.pipelines += 1);
        lock(&self.pipelines).insert(shader, pipeline.clone());
        Ok(pipeline)
    }

    /// One dispatch's parameters and storage buffers.
    pub fn bind_group<'a>(
        &self,
        params: &[u8],
        storage: impl Iterator<Item = &'a Binding>,
    ) -> Result<wgpu::BindGroup> {
        self.tracker.count(|created| created.bind_groups += 1);
        self.catch_errors(|device| {
            let params = self.place_params(params);
            let mut entries = vec![params.entry(0)];
            entries.extend(
                (1..)
                    .zip(storage)
                    .map(|(index, binding)| binding.entry(index)),
            );
            create_bind_group(device, &self.bind_group_layout, &entries)
        })
    }

    fn place_params(&self, params: &[u8]) -> Binding {
        debug_assert!(params.len() <= ALIGNMENT);
        let current = &mut lock(&self.queue_state).params;
        if let Some(mut full) = current.take_if(|page| page.bytes.len() == PARAMS_PAGE_BYTES) {
            full.flush(&self.host.queue);
        }
        let page = current.get_or_insert_with(|| {
            self.tracker.count(|created| created.buffers += 1);
            let usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
            ParamsPage {
                buffer: create_buffer(&self.host.device, PARAMS_PAGE_BYTES, usage),
                bytes: Vec::new(),
                uploaded: 0,
            }
        });
        let start = page.bytes.len();
        page.bytes.extend(params);
        page.bytes.resize(start + ALIGNMENT, 0);
        Binding {
            buffer: page.buffer.clone(),
            bytes: start..start + ALIGNMENT,
        }
    }

    /// The bind group that makes a dispatch start at this workgroup. Within one submission, only
    /// one dispatch may start past zero.
    pub fn first_workgroup(&self, first: u32) -> &wgpu::BindGroup {
        if first == 0 {
            return &self.zero_offset.bind_group;
        }
        self.host
            .queue
            .write_buffer(&self.slice_offset.buffer, 0, &first.to_le_bytes());
        &self.slice_offset.bind_group
    }

    /// Queues a copy, which happens before the next submission. It fills its last word with zeros.
    pub fn upload(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let (words, rest) = bytes.split_at(bytes.len() / 4 * 4);
        self.catch_errors(|_| {
            let queue = &self.host.queue;
            if !words.is_empty() {
                queue.write_buffer(&to.raw, offset as u64, words);
            }
            if !rest.is_empty() {
                let mut last = [0; 4];
                last[..rest.len()].copy_from_slice(rest);
                queue.write_buffer(&to.raw, (offset + words.len()) as u64, &last);
            }
        })?;
        let mut state = lock(&self.queue_state);
        state.staged_bytes += bytes.len();
        if state.staged_bytes < STAGING_BYTES {
            return Ok(());
        }
        drop(state);
        self.wait()
    }

    /// Records commands, and submits them.
    pub fn submit(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<()> {
        let is_submitted = self.catch_errors(|device| {
            let label = Some("rushlight");
            let mut encoder =
                device.create_command_encoder(&wgpu::CommandEncoderDescriptor { label });
            record(&mut encoder);
            let mut state = lock(&self.queue_state);
            if let Some(page) = &mut state.params {
                page.flush(&self.host.queue);
            }
            state.previous_submission = state.last_submission.take();
            state.last_submission = self.host.queue.submit([encoder.finish()]);
            state.staged_bytes = 0;
            state.last_submission.is_some()
        })?;
        if is_submitted { Ok(()) } else { Err(lost()) }
    }

    /// Waits for a submission, or for all so far.
    pub fn wait_for(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Result<()> {
        let wait = wgpu::PollType::Wait {
            submission_index,
            timeout: Some(Duration::from_secs(120)),
        };
        // wgpu panics if the driver reports a lost device here.
        let polled = catch_unwind(AssertUnwindSafe(|| self.host.device.poll(wait)));
        polled.map_err(|_| lost())?.map_err(failed)?;
        Ok(())
    }

    /// Waits for all but our last submission.
    pub fn wait_for_previous(&self) -> Result<()> {
        let previous = lock(&self.queue_state).previous_submission.clone();
        previous.map_or(Ok(()), |previous| self.wait_for(Some(previous)))
    }

    /// Waits for our own work and copies.
    pub fn wait(&self) -> Result<()> {
        if lock(&self.queue_state).staged_bytes > 0 {
            self.submit(|_| ())?;
        }
        let last = lock(&self.queue_state).last_submission.clone();
        match last {
            Some(last) => self.wait_for(Some(last)),
            None => Ok(()),
        }
    }

    /// Waits for the queued work, and fills `to`.
    pub fn download(&self, from: &Buffer, mut offset: usize, to: &mut [u8]) -> Result<()> {
        for chunk in to.chunks_mut(self.readback.size() as usize) {
            let start = offset as u64;
            let size = (chunk.len().next_multiple_of(8) as u64).min(from.raw.size() - start);
            let (sender, mapped) = mpsc::channel();
            self.submit(|encoder| {
                encoder.copy_buffer_to_buffer(&from.raw, start, &self.readback, 0, size);
                let on_mapped = move |result| drop(sender.send(result));
                encoder.map_buffer_on_submit(
                    &self.readback,
                    wgpu::MapMode::Read,
                    ..size,
                    on_mapped,
                );
            })?;
            self.wait()?;
            // The host's own poll may be the one that calls back.
            if !matches!(mapped.recv_timeout(Duration::from_secs(5)), Ok(Ok(()))) {
                return Err(lost());
            }
            let view = self.readback.get_mapped_range(..size).map_err(|_| lost())?;
            chunk.copy_from_slice(&view[..chunk.len()]);
            drop(view);
            self.catch_errors(|_| self.readback.unmap())?;
            offset += chunk.len();
        }
        Ok(())
    }
}

/// wgpu's messages have several lines.
fn failed(error: impl std::fmt::Display) -> Error {
    let message = error.to_string();
    let words = Vec::from_iter(message.split_whitespace());
    Error::Device(format!("the GPU failed: {}", words.join(" ")))
}

fn lost() -> Error {
    Error::Device("the GPU's device was lost".into())
}

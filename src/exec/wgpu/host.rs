//! A wgpu device that the host shares with the engine.

use std::fmt;
use std::sync::Arc;

type CreateBuffer = dyn Fn(&wgpu::BufferDescriptor) -> Option<wgpu::Buffer> + Send + Sync;

/// A renderer's own device and queue, for
/// [`EngineBuilder::wgpu_host`](crate::EngineBuilder::wgpu_host).
///
/// The device needs wgpu's default limits and no feature. `SHADER_F16` and `SUBGROUP` are used if
/// it has them, and the adapter's own limits mean fewer dispatches. The engine never destroys the
/// device, and leaves its error handlers alone.
#[derive(Clone)]
#[must_use]
pub struct WgpuHost {
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) create_buffer: Option<Arc<CreateBuffer>>,
}

impl WgpuHost {
    /// `queue` must be `device`'s.
    pub fn new(device: wgpu::Device, queue: wgpu::Queue) -> Self {
        Self {
            device,
            queue,
            create_buffer: None,
        }
    }

    /// Has the host create each buffer of weights or activations. `None` stands for a failed
    /// allocation. The engine destroys a buffer when it is done with it. wgpu still makes its own
    /// staging buffers, and a few small ones of parameters.
    pub fn buffers(
        mut self,
        create: impl Fn(&wgpu::BufferDescriptor) -> Option<wgpu::Buffer> + Send + Sync + 'static,
    ) -> Self {
        self.create_buffer = Some(Arc::new(create));
        self
    }

    pub(crate) fn api(&self) -> wgpu::Backend {
        self.device.adapter_info().backend
    }
}

impl fmt::Debug for WgpuHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WgpuHost")
            .field(&self.device.adapter_info().name)
            .finish()
    }
}

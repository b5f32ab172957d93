//! A wgpu device that the host lends.

use std::sync::Arc;

type MakeBuffer = dyn Fn(&wgpu::BufferDescriptor) -> Option<wgpu::Buffer> + Send + Sync;

/// A renderer's own device and queue, for [`EngineBuilder::wgpu_host`](crate::EngineBuilder::wgpu_host).
///
/// The device needs wgpu's default limits and no feature. `SHADER_F16` and `SUBGROUP` are used if it has them, and
/// the adapter's own limits mean fewer dispatches. The engine never destroys the device, and leaves its error
/// handlers alone.
#[derive(Clone)]
#[must_use]
pub struct WgpuHost {
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) make_buffer: Option<Arc<MakeBuffer>>,
}

impl WgpuHost {
    /// `queue` must be `device`'s.
    pub fn new(device: wgpu::Device, queue: wgpu::Queue) -> Self {
        Self { device, queue, make_buffer: None }
    }

    /// Has the host make each buffer of weights or values. `None` stands for a failed allocation. The engine destroys
    /// a buffer when it is done with it. wgpu still makes its own staging, and a few small buffers of parameters.
    pub fn buffers(
        self,
        make: impl Fn(&wgpu::BufferDescriptor) -> Option<wgpu::Buffer> + Send + Sync + 'static,
    ) -> Self {
        Self { make_buffer: Some(Arc::new(make)), ..self }
    }

    pub(crate) fn api(&self) -> wgpu::Backend {
        self.device.adapter_info().backend
    }
}

impl std::fmt::Debug for WgpuHost {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("WgpuHost").field(&self.device.adapter_info().name).finish()
    }
}

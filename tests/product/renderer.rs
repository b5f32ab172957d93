//! A host application's own wgpu device.
#![cfg(feature = "wgpu")]

use rushlight::image::{DynamicImage, Rgba, RgbaImage};
use rushlight::wgpu::{self, TextureFormat};
use rushlight::{Engine, EngineBuilder, ModelSource, WeightType, WgpuHost};

/// A Vulkan device with no optional features. Its errors panic, as they do by default.
pub struct Renderer {
    pub device: wgpu::Device,
    queue: wgpu::Queue,
}

impl Renderer {
    pub fn new() -> Self {
        Self::with(&wgpu::DeviceDescriptor::default())
    }

    /// Its allocator places small buffers in blocks of this size.
    pub fn with_blocks_of(bytes: u64) -> Self {
        Self::with(&wgpu::DeviceDescriptor {
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: bytes..bytes,
            },
            ..Default::default()
        })
    }

    fn with(descriptor: &wgpu::DeviceDescriptor) -> Self {
        let instance = wgpu::Instance::default();
        let adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::VULKAN));
        let request = adapters[0].request_device(descriptor);
        let (device, queue) = pollster::block_on(request).unwrap();
        Self { device, queue }
    }

    pub fn host(&self) -> WgpuHost {
        WgpuHost::new(self.device.clone(), self.queue.clone())
    }

    /// The demo model in f32, on this device.
    pub fn builder(&self) -> EngineBuilder {
        Engine::builder(ModelSource::demo())
            .weight_type(WeightType::F32)
            .wgpu_host(self.host())
    }

    pub fn texture(&self, width: u32, height: u32, format: TextureFormat) -> wgpu::Texture {
        self.device.create_texture(&wgpu::TextureDescriptor {
            label: None,
            size: wgpu::Extent3d {
                width,
                height,
                depth_or_array_layers: 1,
            },
            mip_level_count: 1,
            sample_count: 1,
            dimension: wgpu::TextureDimension::D2,
            format,
            usage: wgpu::TextureUsages::COPY_SRC | wgpu::TextureUsages::COPY_DST,
            view_formats: &[],
            texture_binding_view_dimension: None,
        })
    }

    pub fn wait_idle(&self) {
        let poll = wgpu::PollType::wait_indefinitely();
        self.device.poll(poll).unwrap();
    }

    /// Reads a texture back as RGB.
    pub fn read(&self, texture: &wgpu::Texture) -> DynamicImage {
        let row_bytes = 4 * texture.width();
        let buffer = self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: u64::from(row_bytes * texture.height()),
            usage: wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST,
            mapped_at_creation: false,
        });
        let destination = wgpu::TexelCopyBufferInfo {
            buffer: &buffer,
            layout: wgpu::TexelCopyBufferLayout {
                offset: 0,
                bytes_per_row: Some(row_bytes),
                rows_per_image: None,
            },
        };
        let mut encoder = self.device.create_command_encoder(&Default::default());
        encoder.copy_texture_to_buffer(texture.as_image_copy(), destination, texture.size());
        self.queue.submit([encoder.finish()]);
        buffer.map_async(wgpu::MapMode::Read, .., Result::unwrap);
        self.wait_idle();

        let bytes = buffer.get_mapped_range(..).unwrap().to_vec();
        let mut image = RgbaImage::from_raw(texture.width(), texture.height(), bytes).unwrap();
        if texture.format() == TextureFormat::Bgra8Unorm {
            for Rgba(channels) in image.pixels_mut() {
                channels.swap(0, 2);
            }
        }
        DynamicImage::from(image).into_rgb8().into()
    }
}

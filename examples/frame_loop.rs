//! A wgpu renderer that keeps rendering while its texture is generated on the same device. It
//! reports its frame times with nothing running, with no frame budget, and with one.
//!
//! `cargo run --release --example frame_loop -- [--headless] [--small] [MODEL]`

use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rushlight::{Engine, FrameBudget, ModelSource, Request, WgpuHost, wgpu};

const FRAME_TIME: Duration = Duration::from_micros(16_667);
const FRAME_BUDGET: Duration = Duration::from_millis(4);
const WINDOW_SIZE: u32 = 512;
const HEADLESS_SIZE: u32 = 64;
const FORMAT: wgpu::TextureFormat = wgpu::TextureFormat::Bgra8Unorm;

/// A rotating, tiled floor. The instance index carries the frame number.
const SHADER: &str = "
@group(0) @binding(0) var image: texture_2d<f32>;

struct Vertex {
    @builtin(position) position: vec4f,
    @location(0) uv: vec2f,
}

@vertex
fn vertex_main(@builtin(vertex_index) index: u32, @builtin(instance_index) frame: u32) -> Vertex {
    let position = vec2f(f32(index / 2u), f32(index % 2u)) * 4.0 - 1.0;
    let angle = f32(frame) / 200.0;
    let rotation = mat2x2f(cos(angle), sin(angle), -sin(angle), cos(angle));
    return Vertex(vec4f(position, 0.0, 1.0), rotation * position);
}

@fragment
fn fragment_main(input: Vertex) -> @location(0) vec4f {
    let texel = fract(input.uv) * vec2f(textureDimensions(image) - 1u);
    return textureLoad(image, vec2u(texel), 0);
}";

fn main() -> Result<()> {
    let options = Options::parse();
    let mut renderer = Renderer::new(options.image_size(), options.headless)
        .context("cannot start the renderer")?;

    let model = match &options.model {
        Some(path) => ModelSource::from(path),
        None => ModelSource::demo(),
    };
    let host = WgpuHost::new(renderer.device.clone(), renderer.queue.clone());
    let engine = Engine::builder(model).wgpu_host(host).build()?;

    // A first request compiles the kernels. A game would make it behind its loading screen.
    let warm_up = options.request("sand").steps(1);
    engine.spawn_into(warm_up, &renderer.image).wait()?;

    let mut idle_frames = 0;
    renderer.run("idle", || {
        idle_frames += 1;
        Ok(idle_frames > 60)
    })?;

    let mut job = engine.spawn_into(options.request("red brick wall"), &renderer.image);
    renderer.run("no budget", || Ok(job.poll().transpose()?.is_some()))?;

    let engine = engine.paced(FrameBudget::ticked());
    let mut job = engine.spawn_into(options.request("mossy cobblestone"), &renderer.image);
    renderer.run("4 ms a frame", || {
        job.tick(FRAME_BUDGET);
        Ok(job.poll().transpose()?.is_some())
    })
}

#[derive(Default)]
struct Options {
    headless: bool,
    small: bool,
    model: Option<String>,
}

impl Options {
    fn parse() -> Self {
        let mut options = Self::default();
        for arg in std::env::args().skip(1) {
            if arg == "--headless" {
                options.headless = true;
            } else if arg == "--small" {
                options.small = true;
            } else if !arg.starts_with("--") && options.model.is_none() {
                options.model = Some(arg);
            }
        }
        options
    }

    fn image_size(&self) -> u32 {
        if self.small {
            64
        } else if self.model.is_some() {
            512
        } else {
            256
        }
    }

    fn request(&self, prompt: &str) -> Request {
        let steps = if self.small { 2 } else { 20 };
        Request::new(prompt).circular(true, true).steps(steps)
    }
}

struct Renderer {
    device: wgpu::Device,
    queue: wgpu::Queue,
    pipeline: wgpu::RenderPipeline,
    bind_group: wgpu::BindGroup,
    /// The texture that the engine generates into.
    image: wgpu::Texture,
    /// The texture that frames are rendered to.
    target: wgpu::Texture,
    window: Option<Window>,
    frame: u32,
}

impl Renderer {
    fn new(image_size: u32, headless: bool) -> Result<Self> {
        let (device, queue) = open_device()?;
        let image_usage = wgpu::TextureUsages::COPY_DST | wgpu::TextureUsages::TEXTURE_BINDING;
        let image = create_texture(&device, image_size, image_usage);
        let target_size = if headless { HEADLESS_SIZE } else { WINDOW_SIZE };
        let target_usage = wgpu::TextureUsages::RENDER_ATTACHMENT | wgpu::TextureUsages::COPY_SRC;
        let target = create_texture(&device, target_size, target_usage);

        let pipeline = create_pipeline(&device);
        let image_view = image.create_view(&Default::default());
        let bind_group = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[wgpu::BindGroupEntry {
                binding: 0,
                resource: wgpu::BindingResource::TextureView(&image_view),
            }],
        });
        let window = if headless {
            None
        } else {
            Some(Window::open(&device)?)
        };
        Ok(Self {
            device,
            queue,
            pipeline,
            bind_group,
            image,
            target,
            window,
            frame: 0,
        })
    }

    /// Renders at 60 frames a second until `after_frame` returns true, and prints the frame times.
    fn run(&mut self, name: &str, mut after_frame: impl FnMut() -> Result<bool>) -> Result<()> {
        let run_started = Instant::now();
        let mut times = Vec::new();
        loop {
            let frame_started = Instant::now();
            self.render()?;
            let done = after_frame()?;
            times.push(frame_started.elapsed());
            if done {
                break;
            }
            std::thread::sleep(FRAME_TIME.saturating_sub(frame_started.elapsed()));
        }
        times.sort();
        let median = percentile(&times, 50);
        let p99 = percentile(&times, 99);
        println!(
            "{name}: {} frames in {:.1?}; a frame takes {median:.1?} at the median and {p99:.1?} \
             at the 99th percentile",
            times.len(),
            run_started.elapsed()
        );
        Ok(())
    }

    /// Renders a frame, and waits until the GPU has finished it.
    fn render(&mut self) -> Result<()> {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        self.encode_render_pass(&mut encoder);
        self.frame += 1;
        let mapped = self
            .window
            .as_ref()
            .map(|window| window.encode_readback(&mut encoder, &self.target));
        self.device.poll(wgpu::PollType::Wait {
            submission_index: self.queue.submit([encoder.finish()]),
            timeout: None,
        })?;
        if let Some(window) = &mut self.window
            && let Some(mapped) = mapped
        {
            mapped.recv()??;
            window.present()?;
        }
        Ok(())
    }

    fn encode_render_pass(&self, encoder: &mut wgpu::CommandEncoder) {
        let view = self.target.create_view(&Default::default());
        let attachment = wgpu::RenderPassColorAttachment {
            view: &view,
            depth_slice: None,
            resolve_target: None,
            ops: Default::default(),
        };
        let mut pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
            color_attachments: &[Some(attachment)],
            ..Default::default()
        });
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.draw(0..3, self.frame..self.frame + 1);
    }
}

/// Frames reach the window through the CPU, which keeps a windowing library's event loop out of
/// this example.
struct Window {
    window: minifb::Window,
    readback: wgpu::Buffer,
}

impl Window {
    fn open(device: &wgpu::Device) -> Result<Self> {
        let size = WINDOW_SIZE as usize;
        let window = minifb::Window::new("rushlight", size, size, Default::default())?;
        let readback = device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: u64::from(4 * WINDOW_SIZE * WINDOW_SIZE),
            usage: wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST,
            mapped_at_creation: false,
        });
        Ok(Self { window, readback })
    }

    /// Copies `frame` to the readback buffer. The receiver is told when that buffer is mapped.
    fn encode_readback(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        frame: &wgpu::Texture,
    ) -> Receiver<Result<(), wgpu::BufferAsyncError>> {
        let destination = wgpu::TexelCopyBufferInfo {
            buffer: &self.readback,
            layout: wgpu::TexelCopyBufferLayout {
                offset: 0,
                bytes_per_row: Some(4 * WINDOW_SIZE),
                rows_per_image: None,
            },
        };
        encoder.copy_texture_to_buffer(frame.as_image_copy(), destination, frame.size());
        let (sender, receiver) = channel();
        encoder.map_buffer_on_submit(&self.readback, wgpu::MapMode::Read, .., move |result| {
            let _ = sender.send(result);
        });
        receiver
    }

    /// Shows the mapped readback buffer.
    fn present(&mut self) -> Result<()> {
        let bytes = self.readback.get_mapped_range(..)?;
        let (pixels, _) = bytes.as_chunks();
        let pixels: Vec<u32> = pixels.iter().copied().map(u32::from_le_bytes).collect();
        drop(bytes);
        self.readback.unmap();
        let size = WINDOW_SIZE as usize;
        self.window.update_with_buffer(&pixels, size, size)?;
        ensure!(self.window.is_open(), "the window was closed");
        Ok(())
    }
}

fn open_device() -> Result<(wgpu::Device, wgpu::Queue)> {
    let options = wgpu::RequestAdapterOptions {
        power_preference: wgpu::PowerPreference::HighPerformance,
        ..Default::default()
    };
    let adapter = pollster::block_on(wgpu::Instance::default().request_adapter(&options))?;
    // Neither these features nor these limits are needed, but they make the engine faster.
    let useful_features = wgpu::Features::SHADER_F16 | wgpu::Features::SUBGROUP;
    let descriptor = wgpu::DeviceDescriptor {
        required_features: adapter.features() & useful_features,
        required_limits: adapter.limits(),
        ..Default::default()
    };
    Ok(pollster::block_on(adapter.request_device(&descriptor))?)
}

fn create_texture(device: &wgpu::Device, size: u32, usage: wgpu::TextureUsages) -> wgpu::Texture {
    device.create_texture(&wgpu::TextureDescriptor {
        label: None,
        size: wgpu::Extent3d {
            width: size,
            height: size,
            depth_or_array_layers: 1,
        },
        mip_level_count: 1,
        sample_count: 1,
        dimension: wgpu::TextureDimension::D2,
        format: FORMAT,
        usage,
        view_formats: &[],
        texture_binding_view_dimension: None,
    })
}

fn create_pipeline(device: &wgpu::Device) -> wgpu::RenderPipeline {
    let module = device.create_shader_module(wgpu::ShaderModuleDescriptor {
        label: None,
        source: wgpu::ShaderSource::Wgsl(SHADER.into()),
    });
    device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
        label: None,
        layout: None,
        vertex: wgpu::VertexState {
            module: &module,
            entry_point: None,
            compilation_options: Default::default(),
            buffers: &[],
        },
        fragment: Some(wgpu::FragmentState {
            module: &module,
            entry_point: None,
            compilation_options: Default::default(),
            targets: &[Some(FORMAT.into())],
        }),
        primitive: Default::default(),
        depth_stencil: None,
        multisample: Default::default(),
        multiview_mask: None,
        cache: None,
    })
}

fn percentile(sorted: &[Duration], percent: usize) -> Duration {
    sorted[(sorted.len() - 1) * percent / 100]
}

//! A wgpu renderer that keeps drawing while its texture is generated on the same device. It reports its frame times
//! with nothing running, with no frame budget, and with one.
//!
//! `cargo run --release --example frame_loop -- [--headless] [--small] [MODEL]`

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rushlight::{Engine, FrameBudget, ModelSource, Request, WgpuHost, wgpu};

const FRAME: Duration = Duration::from_micros(16_667);
const BUDGET: Duration = Duration::from_millis(4);
const VIEW: u32 = 512;

/// A turning, tiled floor. The frame's number comes as the instance's.
const SHADER: &str = "
@group(0) @binding(0) var picture: texture_2d<f32>;
struct Corner { @builtin(position) at: vec4f, @location(0) place: vec2f }

@vertex fn corner(@builtin(vertex_index) i: u32, @builtin(instance_index) frame: u32) -> Corner {
    let at = vec2f(f32(i / 2u), f32(i % 2u)) * 4.0 - 1.0;
    let turn = vec2f(cos(f32(frame) / 200.0), sin(f32(frame) / 200.0));
    return Corner(vec4f(at, 0.0, 1.0), mat2x2f(turn, vec2f(-turn.y, turn.x)) * at);
}

@fragment fn shade(in: Corner) -> @location(0) vec4f {
    return textureLoad(picture, vec2u(fract(in.place) * vec2f(textureDimensions(picture) - 1u)), 0);
}";

struct Renderer {
    device: wgpu::Device,
    queue: wgpu::Queue,
    pipeline: wgpu::RenderPipeline,
    bindings: wgpu::BindGroup,
    /// What the engine draws on, and what frames are drawn on.
    picture: wgpu::Texture,
    view: wgpu::Texture,
    window: Option<(minifb::Window, wgpu::Buffer)>,
    frames: u32,
}

impl Renderer {
    fn new(side: u32, headless: bool) -> Result<Self> {
        let wanted = wgpu::RequestAdapterOptions {
            power_preference: wgpu::PowerPreference::HighPerformance,
            ..Default::default()
        };
        let adapter = pollster::block_on(wgpu::Instance::default().request_adapter(&wanted))?;
        // Neither these features nor these limits are needed, but they make the engine faster.
        let required_features = adapter.features() & (wgpu::Features::SHADER_F16 | wgpu::Features::SUBGROUP);
        let wanted =
            wgpu::DeviceDescriptor { required_features, required_limits: adapter.limits(), ..Default::default() };
        let (device, queue) = pollster::block_on(adapter.request_device(&wanted))?;

        let format = wgpu::TextureFormat::Bgra8Unorm;
        let texture = |side, usage| {
            let (size, dimension) =
                (wgpu::Extent3d { width: side, height: side, depth_or_array_layers: 1 }, wgpu::TextureDimension::D2);
            device.create_texture(&wgpu::TextureDescriptor {
                label: None,
                size,
                mip_level_count: 1,
                sample_count: 1,
                dimension,
                format,
                usage,
                view_formats: &[],
                texture_binding_view_dimension: None,
            })
        };
        let picture = texture(side, wgpu::TextureUsages::COPY_DST | wgpu::TextureUsages::TEXTURE_BINDING);
        let view = texture(
            if headless { 64 } else { VIEW },
            wgpu::TextureUsages::RENDER_ATTACHMENT | wgpu::TextureUsages::COPY_SRC,
        );
        let module = &device.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: None,
            source: wgpu::ShaderSource::Wgsl(SHADER.into()),
        });
        let pipeline = device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
            label: None,
            layout: None,
            vertex: wgpu::VertexState {
                module,
                entry_point: None,
                compilation_options: Default::default(),
                buffers: &[],
            },
            fragment: Some(wgpu::FragmentState {
                module,
                entry_point: None,
                compilation_options: Default::default(),
                targets: &[Some(format.into())],
            }),
            primitive: Default::default(),
            depth_stencil: None,
            multisample: Default::default(),
            multiview_mask: None,
            cache: None,
        });
        let resource = wgpu::BindingResource::TextureView(&picture.create_view(&Default::default()));
        let entries = &[wgpu::BindGroupEntry { binding: 0, resource }];
        let bindings = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries,
        });

        let (size, usage) = (u64::from(4 * VIEW * VIEW), wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST);
        let window = (!headless)
            .then(|| minifb::Window::new("rushlight", VIEW as usize, VIEW as usize, Default::default()))
            .transpose()?;
        let window = window.map(|window| {
            (
                window,
                device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false }),
            )
        });
        Ok(Self { device, queue, pipeline, bindings, picture, view, window, frames: 0 })
    }

    /// Draws a frame, and waits until the card has finished it.
    fn draw(&mut self) -> Result<()> {
        let (mut encoder, view) =
            (self.device.create_command_encoder(&Default::default()), &self.view.create_view(&Default::default()));
        let target =
            wgpu::RenderPassColorAttachment { view, depth_slice: None, resolve_target: None, ops: Default::default() };
        let mut pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
            color_attachments: &[Some(target)],
            ..Default::default()
        });
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bindings, &[]);
        pass.draw(0..3, self.frames..self.frames + 1);
        drop(pass);
        self.frames += 1;
        // The frame reaches the window through the CPU, which keeps a windowing library's event loop out of this example.
        let (sender, mapped) = std::sync::mpsc::channel();
        if let Some((_, buffer)) = &self.window {
            let layout = wgpu::TexelCopyBufferLayout { offset: 0, bytes_per_row: Some(4 * VIEW), rows_per_image: None };
            encoder.copy_texture_to_buffer(
                self.view.as_image_copy(),
                wgpu::TexelCopyBufferInfo { buffer, layout },
                self.view.size(),
            );
            encoder.map_buffer_on_submit(buffer, wgpu::MapMode::Read, .., move |result| drop(sender.send(result)));
        }
        self.device
            .poll(wgpu::PollType::Wait { submission_index: self.queue.submit([encoder.finish()]), timeout: None })?;
        if let Some((window, buffer)) = &mut self.window {
            mapped.recv()??;
            let pixels: Vec<u32> =
                buffer.get_mapped_range(..)?.as_chunks().0.iter().map(|&pixel| u32::from_le_bytes(pixel)).collect();
            buffer.unmap();
            window.update_with_buffer(&pixels, VIEW as usize, VIEW as usize)?;
            anyhow::ensure!(window.is_open(), "the window was closed");
        }
        Ok(())
    }

    /// Draws at 60 frames a second until `after_frame` says that it is done, and reports how long the frames took.
    fn run(&mut self, name: &str, mut after_frame: impl FnMut() -> Result<bool>) -> Result<()> {
        let (begun, mut times) = (Instant::now(), Vec::new());
        loop {
            let started = Instant::now();
            self.draw()?;
            let done = after_frame()?;
            times.push(started.elapsed());
            if done {
                break;
            }
            std::thread::sleep(FRAME.saturating_sub(started.elapsed()));
        }
        times.sort();
        let [median, slow] = [50, 99].map(|percent| times[(times.len() - 1) * percent / 100]);
        println!(
            "{name}: {} frames in {:.1?}; a frame takes {median:.1?} at the median and {slow:.1?} at the 99th percentile",
            times.len(),
            begun.elapsed()
        );
        Ok(())
    }
}

fn main() -> Result<()> {
    let (flags, model): (Vec<String>, Vec<String>) = std::env::args().skip(1).partition(|word| word.starts_with("--"));
    let [headless, small] = ["--headless", "--small"].map(|flag| flags.iter().any(|given| given == flag));
    let side = if small { 64 } else { 256 << model.len().min(1) };
    let mut renderer = Renderer::new(side, headless).context("cannot start the renderer")?;

    let host = WgpuHost::new(renderer.device.clone(), renderer.queue.clone());
    let engine = Engine::builder(model.first().map_or_else(ModelSource::demo, Into::into)).wgpu_host(host).build()?;
    let request = |prompt| Request::new(prompt).circular(true, true).steps(if small { 2 } else { 20 });
    // A first request compiles the kernels. A game would make it behind its loading screen.
    engine.spawn_into(request("sand").steps(1), &renderer.picture).wait()?;

    let mut frames = 0..60;
    renderer.run("idle", || Ok(frames.next().is_none()))?;

    let mut job = engine.spawn_into(request("red brick wall"), &renderer.picture);
    renderer.run("no budget", || Ok(job.poll().transpose()?.is_some()))?;

    let mut job = engine.paced(FrameBudget::ticked()).spawn_into(request("mossy cobblestone"), &renderer.picture);
    renderer.run("4 ms a frame", || {
        job.tick(BUDGET);
        Ok(job.poll().transpose()?.is_some())
    })
}

//! The wgpu executor on the first Vulkan adapter, with a device of its own and with a host's.
#![cfg(feature = "wgpu")]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use rushlight::image::{DynamicImage, RgbaImage};
use rushlight::{Engine, EngineBuilder, Error, ModelSource, Tiling, WeightType, WgpuHost, wgpu};

use crate::support::{Sandbox, assert_mentions, draw, has_vulkan, psnr, quick};

#[test]
fn the_demo_models_give_the_cpus_pictures() {
    if !has_vulkan() {
        return;
    }
    let sandbox = Sandbox::with(&[]);
    assert_mentions(sandbox.run("devices").0, &["vulkan0: "]);
    let picture = "-p red+brick+wall -W 64 -H 128 --steps 2 -o";
    for (line, name, least) in [
        (format!("--type f32 --circular {picture} output.png"), "output", 60.0),
        (format!("--type q8_0 -i input.png {picture} output.png"), "output", 45.0),
        ("materials --type f32 -i input.png -W 64 -H 64 --steps 1 -o .".into(), "roughness", 60.0),
    ] {
        let [cpu, vulkan] = ["cpu", "vulkan0"].map(|device| {
            (sandbox.run(&format!("{line} --backend {device}")), sandbox.picture(&format!("{name}.png"))).1
        });
        assert!(psnr(&cpu, &vulkan) > least, "{line}: {} dB", psnr(&cpu, &vulkan));
    }
}

#[test]
fn no_placement_changes_the_picture_and_each_holds_its_promise() {
    if !has_vulkan() {
        return;
    }
    let sandbox = Sandbox::new();
    let placements =
        ["", "--params-backend disk --frame-budget-ms 2", "--offload-to-cpu --stream-layers", "--eager-load --profile"];
    for (index, placement) in placements.into_iter().enumerate() {
        let report =
            sandbox.json(&format!("bench -W 64 -H 64 --steps 1 --runs 1 --backend vulkan0 -o {index}.png {placement}"));
        let [peak, promise] = ["card_peak_bytes", "promised_bytes"].map(|key| report[key]["vulkan0"].as_u64().unwrap());
        assert!(peak <= promise && peak >= promise / 20 * 19, "{placement}: {peak} of {promise}");
        assert!(sandbox.picture(&format!("{index}.png")) == sandbox.picture("0.png"), "{placement}");
    }
}

#[test]
fn a_software_adapter_is_used_only_by_name_and_its_memory_is_ram() -> Result<()> {
    if has_vulkan() && rushlight::devices().iter().flatten().all(|device| device.software || device.name == "cpu") {
        assert_eq!(Engine::builder(ModelSource::demo()).build()?.device().name, "cpu");
        let peaks = |side| {
            Engine::builder(ModelSource::demo())
                .backend("vulkan0")
                .fit(quick("").size(side, side))
                .wait()
                .map(|fit| [0, 1].map(|i| fit.devices[i].peak_bytes))
        };
        let ([ram, card], [more_ram, more_card]) = (peaks(64)?, peaks(2048)?);
        assert!((more_card - card..2 * (more_card - card)).contains(&(more_ram - ram)), "it is counted in RAM, once");
    }
    Ok(())
}

/// A renderer with nothing optional, whose errors panic, as they do by default.
struct Renderer(wgpu::Device, wgpu::Queue);

impl Renderer {
    fn new() -> Option<Self> {
        let adapters = wgpu::Instance::default().enumerate_adapters(wgpu::Backends::VULKAN);
        let adapter = pollster::block_on(adapters).into_iter().next().filter(|_| has_vulkan())?;
        pollster::block_on(adapter.request_device(&Default::default())).ok().map(|(device, queue)| Self(device, queue))
    }

    fn builder(&self) -> EngineBuilder {
        Engine::builder(ModelSource::demo())
            .weight_type(WeightType::F32)
            .wgpu_host(WgpuHost::new(self.0.clone(), self.1.clone()))
    }

    fn texture(&self, (width, height): (u32, u32), format: wgpu::TextureFormat) -> wgpu::Texture {
        let (size, usage) = (
            wgpu::Extent3d { width, height, depth_or_array_layers: 1 },
            wgpu::TextureUsages::COPY_SRC | wgpu::TextureUsages::COPY_DST,
        );
        let dimension = wgpu::TextureDimension::D2;
        self.0.create_texture(&wgpu::TextureDescriptor {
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
    }

    fn pixels(&self, texture: &wgpu::Texture) -> DynamicImage {
        let (usage, size) = (
            wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST,
            u64::from(4 * texture.width() * texture.height()),
        );
        let buffer =
            self.0.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false });
        let layout =
            wgpu::TexelCopyBufferLayout { offset: 0, bytes_per_row: Some(4 * texture.width()), rows_per_image: None };
        let mut encoder = self.0.create_command_encoder(&Default::default());
        encoder.copy_texture_to_buffer(
            texture.as_image_copy(),
            wgpu::TexelCopyBufferInfo { buffer: &buffer, layout },
            texture.size(),
        );
        self.1.submit([encoder.finish()]);
        buffer.map_async(wgpu::MapMode::Read, .., Result::unwrap);
        self.0.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        let mut picture =
            RgbaImage::from_raw(texture.width(), texture.height(), buffer.get_mapped_range(..).unwrap().to_vec())
                .unwrap();
        picture
            .pixels_mut()
            .filter(|_| texture.format() == wgpu::TextureFormat::Bgra8Unorm)
            .for_each(|pixel| pixel.0.swap(0, 2));
        DynamicImage::from(picture).into_rgb8().into()
    }
}

#[test]
fn pictures_go_to_and_come_from_the_hosts_textures() -> Result<()> {
    let Some(renderer) = Renderer::new() else { return Ok(()) };
    let (first, second) = (
        renderer.texture((64, 64), wgpu::TextureFormat::Bgra8Unorm),
        renderer.texture((128, 64), wgpu::TextureFormat::Rgba8UnormSrgb),
    );
    let request = quick("red brick wall").guidance(1.0).circular(true, false);
    for builder in [renderer.builder(), renderer.builder().vae_tiling(Tiling::default().size(6, 8))] {
        let (engine, reference) = (builder.clone().build()?, builder.backend("cpu").build()?);
        engine.spawn_into(request.clone(), &first).wait()?;
        assert!(psnr(&renderer.pixels(&first), &draw(&reference, request.clone())) > 60.0);
        let wider = request.clone().size(128, 64);
        engine.spawn_between(wider.clone(), &first, &second).wait()?;
        assert!(psnr(&renderer.pixels(&second), &draw(&reference, wider.image(renderer.pixels(&first)))) > 60.0);
        assert_mentions(engine.spawn_into(request.clone(), &second).wait().unwrap_err(), &["texture", "64x64"]);
        assert_mentions(
            reference.spawn_into(request.clone(), &first).wait().unwrap_err(),
            &["texture", "host's wgpu device"],
        );
    }
    Ok(())
}

#[test]
fn previews_are_drawn_on_the_texture() -> Result<()> {
    let (Some(renderer), sandbox) = (Renderer::new(), Sandbox::with(&["taesd"])) else { return Ok(()) };
    let (engine, texture) = (
        renderer.builder().taesd(sandbox.path("taesd")).taesd_preview_only(true).build()?,
        renderer.texture((64, 64), wgpu::TextureFormat::Rgba8Unorm),
    );
    let (blank, mut job) =
        (renderer.pixels(&texture), engine.spawn_into(quick("sand").steps(1000).previews(true), &texture));
    while renderer.pixels(&texture) == blank {
        assert!(job.wait_timeout(std::time::Duration::from_millis(50)).is_none());
    }
    assert_eq!(job.progress().stage, rushlight::Stage::Sampling);
    Ok(())
}

#[test]
fn a_failed_allocation_and_a_lost_device_are_errors_and_a_new_engine_works() -> Result<()> {
    let Some(renderer) = Renderer::new() else { return Ok(()) };
    let (device, left) = (renderer.0.clone(), Arc::new(AtomicU64::new(u64::MAX)));
    let allowance = left.clone();
    let host = WgpuHost::new(device.clone(), renderer.1.clone()).buffers(move |wanted| {
        (wanted.size <= allowance.load(Ordering::Relaxed)).then(|| device.create_buffer(wanted))
    });
    let (engine, request) =
        (renderer.builder().wgpu_host(host).backend("vulkan0").build()?, quick("lava").steps(1).guidance(1.0));
    left.store(1000, Ordering::Relaxed);
    assert!(matches!(engine.generate(&request), Err(Error::OutOfMemory { .. })));
    left.store(u64::MAX, Ordering::Relaxed);
    let picture = draw(&engine, request.clone());
    renderer.0.destroy();
    assert!(matches!(engine.generate(&request), Err(Error::Device(_))));
    assert!(draw(&Renderer::new().unwrap().builder().build()?, request) == picture);
    Ok(())
}

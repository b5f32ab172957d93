//! The wgpu executor on the first Vulkan adapter, with a device of its own and with a host's.
#![cfg(feature = "wgpu")]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
use rushlight::wgpu::TextureFormat;
use rushlight::{Engine, Error, ModelSource, Stage, Tiling};

use crate::renderer::Renderer;
use crate::support::{
    F32_PSNR, Sandbox, assert_mentions, assert_peak_matches_promise, assert_psnr_above, generate,
    quick,
};

/// `output` is an image that the command writes.
#[track_caller]
fn assert_matches_cpu(sandbox: &Sandbox, args: &str, output: &str, min_psnr: f64) {
    sandbox.run(&format!("{args} --backend cpu"));
    let expected = sandbox.image(output);
    std::fs::remove_file(sandbox.path(output)).unwrap();
    sandbox.run(&format!("{args} --backend vulkan0"));
    assert_psnr_above(&sandbox.image(output), &expected, min_psnr, args);
    std::fs::remove_file(sandbox.path(output)).unwrap();
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn the_demo_models_match_the_cpu() {
    let sandbox = Sandbox::with(&[]);
    assert_mentions(sandbox.run("devices").stdout, &["vulkan0: "]);

    let request = "-p red+brick+wall -W 64 -H 128 --steps 2";
    let circular = format!("{request} --type f32 --circular");
    assert_matches_cpu(&sandbox, &circular, "output.png", F32_PSNR);
    let img2img = format!("{request} --type q8_0 -i input.png");
    assert_matches_cpu(&sandbox, &img2img, "output.png", 45.0);
    let materials = "materials --type f32 -i input.png -W 64 -H 64 --steps 1 -o .";
    assert_matches_cpu(&sandbox, materials, "roughness.png", F32_PSNR);
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn every_placement_gives_the_same_image_within_its_promised_memory() {
    let sandbox = Sandbox::new();
    let bench = "bench -W 64 -H 64 --steps 1 --runs 1 --backend vulkan0";
    let placements = [
        "",
        "--params-backend disk --frame-budget-ms 2",
        "--offload-to-cpu --stream-layers",
        "--eager-load --profile",
    ];
    for (index, placement) in placements.into_iter().enumerate() {
        let report = sandbox.json(&format!("{bench} -o {index}.png {placement}"));
        let peak = report.u64("gpu_peak_bytes.vulkan0");
        let promise = report.u64("promised_bytes.vulkan0");
        assert_peak_matches_promise(peak, promise, placement);
        let image = sandbox.image(&format!("{index}.png"));
        assert!(image == sandbox.image("0.png"), "{placement}");
    }
}

#[test]
#[ignore = "needs a software Vulkan adapter, and no GPU"]
fn a_software_adapter_is_used_only_by_name_and_its_memory_counts_once_as_ram() -> Result<()> {
    let builder = Engine::builder(ModelSource::demo());
    assert_eq!(builder.clone().build()?.device().name, "cpu");

    let builder = builder.backend("vulkan0");
    let small = builder.clone().fit(quick("")).wait()?;
    let large = builder.fit(quick("").size(2048, 2048)).wait()?;
    let ram_growth = large.devices[0].peak_bytes - small.devices[0].peak_bytes;
    let gpu_growth = large.devices[1].peak_bytes - small.devices[1].peak_bytes;
    assert!((gpu_growth..2 * gpu_growth).contains(&ram_growth));
    Ok(())
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn images_are_written_to_and_read_from_the_hosts_textures() -> Result<()> {
    let renderer = Renderer::new();
    let square = renderer.texture(64, 64, TextureFormat::Bgra8Unorm);
    let wide = renderer.texture(128, 64, TextureFormat::Rgba8UnormSrgb);
    let request = quick("red brick wall").guidance(1.0).circular(true, false);
    let tiled = renderer.builder().vae_tiling(Tiling::default().size(6, 8));
    for builder in [renderer.builder(), tiled] {
        let engine = builder.clone().build()?;
        let cpu_engine = builder.backend("cpu").build()?;

        engine.spawn_into(request.clone(), &square).wait()?;
        let expected = generate(&cpu_engine, request.clone());
        assert_psnr_above(&renderer.read(&square), &expected, F32_PSNR, "txt2img");

        let wide_request = request.clone().size(128, 64);
        engine
            .spawn_between(wide_request.clone(), &square, &wide)
            .wait()?;
        let expected = generate(&cpu_engine, wide_request.image(renderer.read(&square)));
        assert_psnr_above(&renderer.read(&wide), &expected, F32_PSNR, "img2img");

        let wrong_size = engine.spawn_into(request.clone(), &wide).wait();
        assert_mentions(wrong_size.unwrap_err(), &["texture", "64x64"]);
        let wrong_device = cpu_engine.spawn_into(request.clone(), &square).wait();
        assert_mentions(
            wrong_device.unwrap_err(),
            &["texture", "host's wgpu device"],
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn previews_are_written_to_the_texture() -> Result<()> {
    let renderer = Renderer::new();
    let sandbox = Sandbox::with(&["taesd"]);
    let engine = renderer
        .builder()
        .taesd(sandbox.path("taesd"))
        .taesd_preview_only(true)
        .build()?;
    let texture = renderer.texture(64, 64, TextureFormat::Rgba8Unorm);
    let blank = renderer.read(&texture);
    let mut job = engine.spawn_into(quick("sand").steps(1000).previews(true), &texture);
    while renderer.read(&texture) == blank {
        assert!(job.wait_timeout(Duration::from_millis(50)).is_none());
    }
    assert_eq!(job.progress().stage, Stage::Sampling);
    Ok(())
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn a_failed_allocation_and_a_lost_device_are_errors_and_a_new_engine_works() -> Result<()> {
    let renderer = Renderer::new();
    let max_buffer_size = Arc::new(AtomicU64::new(u64::MAX));
    let host = renderer.host().buffers({
        let device = renderer.device.clone();
        let max_buffer_size = max_buffer_size.clone();
        move |descriptor| {
            let fits = descriptor.size <= max_buffer_size.load(Ordering::Relaxed);
            fits.then(|| device.create_buffer(descriptor))
        }
    });
    let engine = renderer
        .builder()
        .wgpu_host(host)
        .backend("vulkan0")
        .build()?;
    let request = quick("lava").steps(1).guidance(1.0);

    max_buffer_size.store(1000, Ordering::Relaxed);
    let result = engine.generate(&request);
    assert!(matches!(result, Err(Error::OutOfMemory { .. })));
    max_buffer_size.store(u64::MAX, Ordering::Relaxed);
    let expected = generate(&engine, request.clone());

    renderer.device.destroy();
    assert!(matches!(engine.generate(&request), Err(Error::Device(_))));
    let new_engine = Renderer::new().builder().build()?;
    assert!(generate(&new_engine, request) == expected);
    Ok(())
}

/// wgpu's allocator takes memory in blocks, and says how much.
#[test]
#[ignore = "needs a Vulkan adapter"]
fn the_allocator_takes_little_more_than_is_promised() -> Result<()> {
    // What wgpu keeps for itself, in blocks of 4 MiB: staging, readback and parameters.
    const OWN_BYTES: u64 = 24 << 20;
    let sandbox = Sandbox::new();
    let mut entries = crate::synth::manifest("sd15");
    entries.retain(|entry| entry.name.contains('.'));
    let model = sandbox.write_sparse("sd15.safetensors", &entries);
    let renderer = Renderer::with_blocks_of(4 << 20);
    let request = quick("").guidance(1.0);
    let builder = Engine::builder(model).wgpu_host(renderer.host());
    let engine = builder
        .planned_for(request.clone())
        .eager_load(true)
        .build()?;

    let promise = engine.fit(request).wait()?.devices[1].peak_bytes;
    let report = renderer.device.generate_allocator_report().unwrap();
    let reserved = report.total_reserved_bytes;
    assert!(reserved > promise * 9 / 10, "{reserved} of {promise}");
    assert!(reserved < promise + OWN_BYTES, "{reserved} of {promise}");
    Ok(())
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn every_kernel_passes_the_doctors_check() {
    let report = Sandbox::new().json("doctor --quick --backend vulkan0 --recheck");
    assert_eq!(report.get("devices.0.self_check"), "passed");
    assert_eq!(report.get("devices.0.variants.gemm_64x64_f32"), "passed");
}

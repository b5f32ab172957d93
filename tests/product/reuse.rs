//! A request of a known shape reuses the graphs, executables and buffers of earlier ones.

use anyhow::Result;
use rushlight::image::DynamicImage;
use rushlight::{Created, Engine, Request};

use crate::support::{Sandbox, generate, quick};

/// One step keeps the software GPUs fast.
fn one_step(prompt: &str) -> Request {
    quick(prompt).steps(1).guidance(1.0)
}

#[track_caller]
fn created_by(engine: &Engine, request: &Request) -> Created {
    engine.generate(request).unwrap().report().created
}

#[track_caller]
fn generate_creating_nothing(engine: &Engine, request: &Request, label: &str) -> DynamicImage {
    let output = engine.generate(request).unwrap();
    assert_eq!(output.report().created, Created::default(), "{label}");
    output.image().clone()
}

/// Guards against counters that are always zero.
#[track_caller]
fn assert_first_request_is_counted(created: Created, backend: &str) {
    assert!(created.graphs > 0, "{created:?}");
    assert!(created.executables > 0, "{created:?}");
    assert!(created.buffers > 0, "{created:?}");
    if backend == "vulkan0" || backend == "cuda0" {
        assert!(created.pipelines > 0, "{created:?}");
    }
    if backend == "vulkan0" {
        assert!(created.bind_groups > 0, "{created:?}");
    }
}

/// Changes each input that is not a shape. A stale one would show against a new engine's image.
fn check_same_shape(backend: &str) -> Result<()> {
    let sandbox = Sandbox::with(&["sd1", "control-sd1", "lora-sd1"]);
    let builder = Engine::builder(sandbox.path("sd1"))
        .control_net(sandbox.path("control-sd1"))
        .lora_model_dir(sandbox.path("lora-sd1"))
        .backend(backend);
    let request = |prompt: &str| {
        one_step(prompt)
            .guidance(3.0)
            .control_image(sandbox.image("input.png"))
    };
    let first_request = request("moss<lora:style:0.8>");
    let engine = builder.clone().build()?;
    let first = engine.generate(&first_request)?;
    assert_first_request_is_counted(first.report().created, backend);

    let variations = [
        (
            "prompt and seed",
            request("a red wall<lora:style:0.8>").seed(2),
        ),
        ("LoRA strength", request("moss<lora:style:0.3>")),
        (
            "ControlNet strength",
            first_request.clone().control_strength(0.4),
        ),
    ];
    for (label, request) in variations {
        let image = generate_creating_nothing(&engine, &request, label);
        assert!(image != *first.image(), "{label}");
        assert!(
            image == generate(&builder.clone().build()?, request),
            "{label}"
        );
    }
    let repeated = generate_creating_nothing(&engine, &first_request, "the first request");
    assert!(repeated == *first.image());
    Ok(())
}

fn check_alternating_sizes(backend: &str) -> Result<()> {
    let sandbox = Sandbox::with(&["sd1"]);
    let engine = Engine::builder(sandbox.path("sd1"))
        .backend(backend)
        .build()?;
    let small = one_step("moss").size(64, 128);
    let large = one_step("moss").size(64, 192);
    let small_image = generate(&engine, small.clone());
    let first_large = engine.generate(&large)?;
    assert!(first_large.report().created.graphs > 0);

    // The arena has grown, so the small size may have to be compiled once more.
    assert_eq!(created_by(&engine, &small).graphs, 0);
    assert!(generate_creating_nothing(&engine, &large, "large") == *first_large.image());
    assert!(generate_creating_nothing(&engine, &small, "small") == small_image);
    Ok(())
}

/// Sets a budget, and waits until the engine's thread has applied it.
fn apply_budget(engine: &Engine, max_vram: &str) -> Result<()> {
    engine.set_max_vram(max_vram)?;
    // Jobs run in order, and this one allocates nothing.
    engine.fit(one_step("")).wait()?;
    Ok(())
}

fn check_lowered_budget(backend: &str) -> Result<()> {
    let sandbox = Sandbox::with(&["sd1"]);
    let engine = Engine::builder(sandbox.path("sd1"))
        .backend(backend)
        .build()?;
    let request = one_step("moss");
    let expected = generate(&engine, request.clone());

    apply_budget(&engine, &format!("{backend}=0.25"))?;
    generate_creating_nothing(&engine, &request, "a budget that is still large enough");

    apply_budget(&engine, &format!("{backend}=0.00001"))?;
    apply_budget(&engine, "")?;
    let output = engine.generate(&request)?;
    let created = output.report().created;
    assert!(created.buffers > 0, "{created:?}");
    assert_eq!(created.graphs, 0);
    assert!(*output.image() == expected);
    Ok(())
}

#[test]
fn the_cpu_reuses_its_executables() -> Result<()> {
    check_same_shape("cpu")?;
    check_alternating_sizes("cpu")
}

#[test]
fn candle_reuses_its_executables_and_weights() -> Result<()> {
    check_same_shape("candle")?;
    check_alternating_sizes("candle")?;
    check_lowered_budget("candle")
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn vulkan_reuses_its_buffers_bind_groups_and_pipelines() -> Result<()> {
    check_same_shape("vulkan0")?;
    check_alternating_sizes("vulkan0")?;
    check_lowered_budget("vulkan0")
}

#[cfg(all(feature = "cuda", target_os = "linux", target_arch = "x86_64"))]
#[test]
fn cuda_reuses_its_buffers_kernels_and_graphs() -> Result<()> {
    if !crate::cuda::is_on_emulator() {
        crate::cuda::rerun_on_emulator("reuse::cuda_reuses_its_buffers_kernels_and_graphs", "");
        return Ok(());
    }
    check_same_shape("cuda0")?;
    check_alternating_sizes("cuda0")?;
    check_lowered_budget("cuda0")
}

#[test]
fn every_kind_of_transformer_reuses_its_graphs_for_another_prompt() -> Result<()> {
    let models = ["sd3", "flux1-dev", "klein"];
    let sandbox = Sandbox::with(&models);
    for model in models {
        let builder = Engine::builder(sandbox.path(model)).backend("cpu");
        let engine = builder.clone().build()?;
        // Loading has already traced the graphs for 64x64.
        let first = one_step("moss").size(32, 48);
        assert_first_request_is_counted(created_by(&engine, &first), "cpu");
        let request = one_step("a red wall").size(32, 48).seed(2);
        let image = generate_creating_nothing(&engine, &request, model);
        assert!(image == generate(&builder.build()?, request), "{model}");
    }
    Ok(())
}

/// These tests watch the device from the host's side, and do not rely on [`Created`].
#[cfg(feature = "wgpu")]
mod on_a_hosts_device {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use anyhow::Result;
    use rushlight::Engine;
    use rushlight::wgpu::TextureFormat;

    use super::{apply_budget, one_step};
    use crate::renderer::Renderer;
    use crate::support::{Sandbox, generate, max_vram};

    #[test]
    #[ignore = "needs a Vulkan adapter"]
    fn a_repeated_request_asks_the_host_for_no_buffer() -> Result<()> {
        let renderer = Renderer::new();
        let calls = Arc::new(AtomicUsize::new(0));
        let host = renderer.host().buffers({
            let device = renderer.device.clone();
            let calls = calls.clone();
            move |descriptor| {
                calls.fetch_add(1, Ordering::Relaxed);
                Some(device.create_buffer(descriptor))
            }
        });
        let take_calls = || calls.swap(0, Ordering::Relaxed);
        let sandbox = Sandbox::with(&["sd1"]);
        let builder = Engine::builder(sandbox.path("sd1"));
        let engine = builder.clone().wgpu_host(host).build()?;
        let first = one_step("sand");
        let second = one_step("red brick wall").seed(2);

        generate(&engine, first.clone());
        assert!(take_calls() > 0);
        let image = generate(&engine, second.clone());
        assert_eq!(take_calls(), 0, "generate");

        // The repeated requests use other textures, as a renderer with a swap chain would.
        let front = renderer.texture(64, 64, TextureFormat::Rgba8Unorm);
        let back = renderer.texture(64, 64, TextureFormat::Rgba8Unorm);
        engine.spawn_into(first.clone(), &front).wait()?;
        assert!(take_calls() > 0);
        engine.spawn_into(second.clone(), &back).wait()?;
        assert_eq!(take_calls(), 0, "spawn_into");
        assert!(renderer.read(&back) == image);

        engine.spawn_between(first, &back, &front).wait()?;
        assert!(take_calls() > 0);
        engine.spawn_between(second.clone(), &front, &back).wait()?;
        assert_eq!(take_calls(), 0, "spawn_between");

        let new_engine = builder.wgpu_host(renderer.host()).build()?;
        let expected = renderer.texture(64, 64, TextureFormat::Rgba8Unorm);
        new_engine.spawn_between(second, &front, &expected).wait()?;
        assert!(renderer.read(&back) == renderer.read(&expected));
        Ok(())
    }

    /// The bytes in use, by the count of wgpu's own allocator.
    fn allocated_bytes(renderer: &Renderer) -> u64 {
        renderer.wait_idle();
        let report = renderer.device.generate_allocator_report().unwrap();
        report.total_allocated_bytes
    }

    #[test]
    #[ignore = "needs a Vulkan adapter"]
    fn lowering_the_budget_frees_the_memory_that_an_idle_engine_keeps() -> Result<()> {
        const BUDGET: u64 = 128 << 10;
        // The device keeps the uniform buffer that it is filling with kernels' parameters.
        const PARAMS_PAGE: u64 = 64 << 10;
        let renderer = Renderer::new();
        let sandbox = Sandbox::with(&["sd1"]);
        let engine = Engine::builder(sandbox.path("sd1"))
            .wgpu_host(renderer.host())
            .build()?;
        let baseline = allocated_bytes(&renderer);
        generate(&engine, one_step("sand"));
        let kept = allocated_bytes(&renderer) - baseline;
        assert!(kept > 4 * BUDGET, "{kept} bytes");

        apply_budget(&engine, &max_vram("vulkan0", BUDGET))?;
        let kept = allocated_bytes(&renderer).saturating_sub(baseline);
        assert!(kept <= BUDGET + PARAMS_PAGE, "{kept} bytes");
        Ok(())
    }
}

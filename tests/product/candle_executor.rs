//! The candle executor on candle's CPU device, against the CPU executor, whose kernels share no
//! code with it. `families.rs` compares it with diffusers.

use std::time::Duration;

use anyhow::Result;
use rushlight::candle_core::Device;
use rushlight::{DeviceKind, Engine, Error, FrameBudget, ModelSource, Stage};

use crate::support::{
    F32_PSNR, Sandbox, assert_mentions, assert_psnr_above, demo_in_f32, generate, psnr, quick,
};

const DEMO: &str = "-p red+brick+wall -W 64 -H 64 --steps 2";

fn demo_on_candle() -> Engine {
    let builder = Engine::builder(ModelSource::demo());
    builder.candle_device(Device::Cpu).build().unwrap()
}

#[track_caller]
fn assert_matches_cpu(sandbox: &Sandbox, args: &str) {
    let expected = sandbox.generate(&format!("{args} --backend cpu --type f32"));
    let actual = sandbox.generate(&format!("{args} --backend candle"));
    assert_psnr_above(&actual, &expected, F32_PSNR, args);
}

#[test]
fn a_hosts_candle_device_runs_every_module() -> Result<()> {
    let engine = demo_on_candle();
    assert_eq!(engine.device().name, "candle");
    assert_eq!(engine.device().kind, DeviceKind::Candle);

    let output = engine.generate(&quick("lava"))?;
    let modules = &output.report().fit.modules;
    assert_eq!(modules.len(), 3);
    for module in modules {
        assert_eq!(module.device, "candle", "{module:?}");
    }
    let expected = generate(&demo_in_f32(), quick("lava"));
    assert_psnr_above(output.image(), &expected, F32_PSNR, "txt2img");
    Ok(())
}

#[test]
fn img2img_vae_tiling_and_circular_padding_match_the_cpu() {
    let sandbox = Sandbox::with(&[]);
    for flags in [
        "-i input.png",
        "-i input.png --vae-tile-size 6x8 --circularx",
        "--circular",
    ] {
        assert_matches_cpu(&sandbox, &format!("{DEMO} {flags}"));
    }
}

#[test]
fn material_maps_match_the_cpu() {
    let sandbox = Sandbox::with(&[]);
    for backend in ["cpu", "candle"] {
        sandbox.run(&format!(
            "materials -i input.png -W 64 -H 64 --steps 2 --type f32 \
             --backend {backend} -o {backend}"
        ));
    }
    for map in ["albedo", "roughness", "metallic"] {
        let actual = sandbox.image(&format!("candle/{map}.png"));
        let expected = sandbox.image(&format!("cpu/{map}.png"));
        assert_psnr_above(&actual, &expected, F32_PSNR, map);
    }
}

#[test]
fn a_lora_on_quantized_weights_matches_the_cpu() {
    let sandbox = Sandbox::with(&["flux1-dev", "lora-flux1"]);
    let args = "-m flux1-dev --lora-model-dir lora-flux1 -W 32 -H 32 --steps 2";
    let quantized = format!("{args} -p moss<lora:style> --type q4_0");
    let expected = sandbox.generate_in_f32(&format!("{quantized} --backend cpu"));
    let actual = sandbox.generate(&format!("{quantized} --backend candle"));
    assert_psnr_above(&actual, &expected, F32_PSNR, &quantized);

    // The comparison would notice a LoRA or a quantization that was left out.
    for flags in ["-p moss --type q4_0", "-p moss<lora:style>"] {
        let other = sandbox.generate(&format!("{args} {flags} --backend cpu"));
        let db = psnr(&other, &expected);
        assert!(db < 50.0, "{flags}: {db} dB");
    }
}

#[test]
fn every_placement_gives_the_same_image_within_its_promised_memory() {
    let sandbox = Sandbox::new();
    let bench = "bench -W 64 -H 64 --steps 1 --runs 1 --backend candle";
    let placements = ["", "--params-backend disk", "--stream-layers"];
    let mut peaks = Vec::new();
    for (index, placement) in placements.into_iter().enumerate() {
        let report = sandbox.json(&format!("{bench} -o {index}.png {placement}"));
        let peak = report.u64("gpu_peak_bytes.candle");
        assert!(peak <= report.u64("promised_bytes.candle"), "{report}");
        peaks.push(peak);
        let image = sandbox.image(&format!("{index}.png"));
        assert!(image == sandbox.image("0.png"), "{placement}");
    }
    assert!(
        peaks.is_sorted_by(|earlier, later| earlier > later),
        "{peaks:?}"
    );
}

#[test]
fn a_frame_budget_slices_the_work_and_does_not_change_the_image() -> Result<()> {
    let engine = demo_on_candle();
    let budget = FrameBudget::share(Duration::from_micros(200), Duration::ZERO);
    let sliced = engine.paced(budget).generate(&quick("lava"))?;
    assert!(sliced.report().slices.len() > 10);
    engine.forget_prompts();
    assert!(*sliced.image() == generate(&engine, quick("lava")));
    Ok(())
}

#[test]
fn cancelling_a_job_does_not_affect_later_ones() {
    let engine = demo_on_candle();
    let expected = generate(&engine, quick("sand"));
    let mut job = engine.spawn(quick("lava").steps(1000).batch(100));
    while job.progress().stage != Stage::Sampling || job.progress().done == 0 {
        assert!(job.wait_timeout(Duration::from_millis(1)).is_none());
    }
    job.cancel();
    let result = job.wait_timeout(Duration::from_secs(60));
    assert!(matches!(result, Some(Err(Error::Cancelled))));
    assert!(generate(&engine, quick("sand")) == expected);
}

#[test]
fn candle_is_listed_and_is_used_only_by_name() -> Result<()> {
    let sandbox = Sandbox::new();
    assert_mentions(sandbox.run("devices").stdout, &["\ncandle: "]);

    let engine = Engine::builder(ModelSource::demo()).build()?;
    assert!(!engine.device().name.starts_with("candle"));
    let fit = engine.fit(quick("")).wait()?;
    assert!(!fit.devices.is_empty());
    for device in fit.devices {
        assert!(!device.name.starts_with("candle"), "{device:?}");
    }
    Ok(())
}

#[test]
fn a_gpu_that_the_build_leaves_out_is_an_error_that_names_the_cargo_feature() {
    let mut missing = Vec::new();
    if !cfg!(feature = "candle-cuda") {
        missing.push(("candle:cuda", "Cargo feature candle-cuda"));
    }
    if !cfg!(feature = "metal") {
        missing.push(("candle:metal", "Cargo feature metal"));
    }
    let sandbox = Sandbox::new();
    for (backend, cause) in missing {
        let args = format!("{DEMO} --backend {backend}");
        sandbox.assert_fails(&args, &["--backend", backend, cause]);
        assert_mentions(sandbox.run("devices").stdout, &[backend, cause]);
    }
    assert!(!sandbox.path("output.png").exists());
}

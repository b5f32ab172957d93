//! The CUDA executor, on the emulator that stands in for NVIDIA's driver.
#![cfg(all(feature = "cuda", target_os = "linux", target_arch = "x86_64"))]

#[path = "../cuda_emulator/launcher.rs"]
pub mod launcher;

use std::process::{Command, Output};

use anyhow::Result;
use rushlight::{CudaHost, Engine, ModelSource};

use crate::json_report::JsonReport;
use crate::support::{
    F32_PSNR, Printed, Sandbox, assert_failure, assert_mentions, assert_peak_matches_promise,
    assert_psnr_above, assert_success, demo, generate, quick,
};

pub const DEMO: &str = "-p red+brick+wall -W 64 -H 64 --steps 2";
/// f16 keeps 11 bits through some hundred ops. 45 dB is an RMS error of 1.4 in 255.
pub const F16_PSNR: f64 = 45.0;

/// `quirks` are the words that `driver.cpp` lists.
pub fn try_run(sandbox: &Sandbox, args: &str, quirks: &str) -> Output {
    let mut command = sandbox.command(args);
    launcher::use_emulator(&mut command, quirks);
    command.output().unwrap()
}

#[track_caller]
pub fn run(sandbox: &Sandbox, args: &str, quirks: &str) -> Printed {
    assert_success(try_run(sandbox, args, quirks))
}

#[track_caller]
fn assert_matches_cpu(sandbox: &Sandbox, args: &str, quirks: &str, min_psnr: f64) {
    sandbox.run(&format!("{args} --backend cpu -o cpu.png"));
    run(
        sandbox,
        &format!("{args} --backend cuda0 -o cuda.png"),
        quirks,
    );
    let actual = sandbox.image("cuda.png");
    assert_psnr_above(&actual, &sandbox.image("cpu.png"), min_psnr, args);
}

/// The driver's library is chosen when a process starts, so a test of the API runs itself again in
/// a child process. `test` is its full name.
#[track_caller]
pub fn rerun_on_emulator(test: &str, quirks: &str) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    launcher::use_emulator(command.args(["--exact", test]), quirks);
    let output = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert_mentions(stdout, &["ok. 1 passed"]);
    assert_success(output);
}

pub fn is_on_emulator() -> bool {
    std::env::var_os("CUDA_EMULATOR").is_some()
}

#[test]
fn the_demo_model_matches_the_cpu() -> Result<()> {
    let sandbox = Sandbox::new();
    assert_matches_cpu(&sandbox, &format!("{DEMO} --type f32"), "", F32_PSNR);
    assert_matches_cpu(&sandbox, DEMO, "", F16_PSNR);
    std::fs::rename(sandbox.path("cpu.png"), sandbox.path("init.png"))?;
    let img2img = format!("{DEMO} --type q8_0 -i init.png");
    assert_matches_cpu(&sandbox, &img2img, "small-shared", F16_PSNR);
    Ok(())
}

#[test]
fn a_transformer_with_a_lora_matches_the_cpu_in_bf16() {
    let sandbox = Sandbox::with(&["flux1-dev", "lora-flux1"]);
    let args = "-m flux1-dev --lora-model-dir lora-flux1 -p moss<lora:style> -W 24 -H 40 --steps 2";
    assert_matches_cpu(&sandbox, args, "", 35.0);
}

#[test]
fn a_cuda_gpu_is_listed_and_is_chosen_by_default() {
    let sandbox = Sandbox::new();
    let devices = run(&sandbox, "devices", "").stdout;
    assert_mentions(devices, &["cuda0: Emulator", "8.00 GiB free"]);

    let log = run(&sandbox, &format!("{DEMO} -v"), "").stderr;
    assert_mentions(log, &["running on cuda0"]);

    let bench = "bench -W 64 -H 64 --steps 1 --cfg-scale 1 --runs 1 --profile --backend CUDA0";
    let profile = run(&sandbox, bench, "").stdout;
    assert_mentions(profile, &["device: cuda0", "conv-up"]);
}

#[test]
fn a_gpu_failure_is_an_error_and_never_falls_back_to_another_device() {
    let sandbox = Sandbox::new();
    for (quirk, cause) in [
        ("old-driver", "CUDA 11.8"),
        ("sm=70", "too old"),
        ("small-memory", "does not fit"),
        ("lost", "LAUNCH_FAILED"),
    ] {
        let output = try_run(&sandbox, &format!("{DEMO} --backend cuda0"), quirk);
        assert_mentions(assert_failure(output), &[cause]);
    }
    let output = try_run(&sandbox, &format!("{DEMO} --backend cuda1"), "");
    assert_mentions(assert_failure(output), &["cuda1", "cuda0"]);

    let devices = run(&sandbox, "devices", "old-driver").stdout;
    assert_mentions(devices, &["cuda: the NVIDIA driver is for CUDA 11.8"]);
    assert!(!sandbox.path("output.png").exists());
}

/// The peak of each of the two GPUs, as the emulator prints it.
pub fn emulator_peaks(stderr: &str) -> Vec<u64> {
    let line = stderr.lines().rfind(|line| line.starts_with("peaks"));
    let numbers = line.unwrap().split(' ').skip(1);
    let peaks: Vec<u64> = numbers.map(|bytes| bytes.parse().unwrap()).collect();
    assert_eq!(peaks.len(), 2);
    peaks
}

#[test]
fn every_placement_gives_the_same_image_within_its_promised_memory() {
    let sandbox = Sandbox::new();
    let bench = "bench -W 64 -H 64 --steps 1 --cfg-scale 1 --runs 1 --json --type f32";
    let placements = [
        "cuda0",
        "cuda0 --params-backend disk --frame-budget-ms 1",
        "cuda0 --offload-to-cpu --stream-layers",
        "cuda1,diffusion=cuda0&cuda1",
    ];
    for (index, placement) in placements.into_iter().enumerate() {
        let args = format!("{bench} -o {index}.png --backend {placement}");
        let printed = run(&sandbox, &args, "two-gpus peak");
        let report = JsonReport::parse(&printed.stdout);
        for (ordinal, peak) in emulator_peaks(&printed.stderr).into_iter().enumerate() {
            let gpu = format!("cuda{ordinal}");
            let promise = format!("promised_bytes.{gpu}");
            if placement.contains(&gpu) {
                assert_peak_matches_promise(peak, report.u64(&promise), placement);
            } else {
                report.assert_absent(&promise);
                assert_eq!(peak, 0, "{placement}");
            }
        }
        let image = sandbox.image(&format!("{index}.png"));
        assert!(image == sandbox.image("0.png"), "{placement}");
    }
}

#[test]
fn merging_a_lora_stays_within_the_promised_memory() {
    let sandbox = Sandbox::with(&["sd1", "lora-sd1"]);
    let bench = "bench -m sd1 --lora-model-dir lora-sd1 -p moss<lora:style> -W 64 -H 64 --steps 1 \
                 --cfg-scale 1 --runs 1 --json --backend cuda0";
    let placements = ["", "--params-backend disk", "--stream-layers"];
    for (index, placement) in placements.into_iter().enumerate() {
        let args = format!("{bench} -o {index}.png {placement}");
        let printed = run(&sandbox, &args, "peak");
        let promise = JsonReport::parse(&printed.stdout).u64("promised_bytes.cuda0");
        assert_peak_matches_promise(emulator_peaks(&printed.stderr)[0], promise, placement);
        let image = sandbox.image(&format!("{index}.png"));
        assert!(image == sandbox.image("0.png"), "{placement}");
    }
}

#[test]
fn a_failed_allocation_causes_a_new_plan() {
    let sandbox = Sandbox::new();
    let args = format!("{DEMO} --cfg-scale 1 --backend cuda0");
    run(&sandbox, &format!("{args} -o expected.png"), "");
    assert_mentions(
        run(&sandbox, &args, "crowded=14").stderr,
        &["planned again"],
    );
    assert!(sandbox.image("output.png") == sandbox.image("expected.png"));
}

#[test]
#[allow(unsafe_code, reason = "sharing a graphics queue")]
fn a_graphics_queue_gives_a_shared_context_or_a_plain_one() -> Result<()> {
    if !is_on_emulator() {
        let test = "cuda::a_graphics_queue_gives_a_shared_context_or_a_plain_one";
        rerun_on_emulator(test, "graphics");
        rerun_on_emulator(test, "");
        return Ok(());
    }
    // SAFETY: the emulator never dereferences the pointer. In a shared context it allows only
    // 47 KiB of shared memory.
    let host = unsafe { CudaHost::new(0).in_d3d12(std::ptr::dangling_mut()) };
    let engine = Engine::builder(ModelSource::demo())
        .cuda_host(host)
        .build()?;
    let request = quick("lava").steps(1).guidance(1.0);
    let actual = generate(&engine, request.clone());
    assert_psnr_above(&actual, &generate(&demo(), request), F16_PSNR, "cuda0");
    Ok(())
}

#[test]
fn bench_reports_what_its_last_run_created() {
    let sandbox = Sandbox::with(&["sd1"]);
    let bench = "bench -m sd1 -W 64 -H 64 --steps 1 --cfg-scale 1 --runs 1 --json --backend cuda0";
    let resident = JsonReport::parse(&run(&sandbox, bench, "").stdout);
    for key in [
        "graphs",
        "executables",
        "buffers",
        "bind_groups",
        "pipelines",
    ] {
        assert_eq!(resident.u64(&format!("created.{key}")), 0, "{key}");
    }
    // Weights that are kept on disk have to be uploaded for each request.
    let args = format!("{bench} --params-backend disk");
    let from_disk = JsonReport::parse(&run(&sandbox, &args, "").stdout);
    assert_eq!(from_disk.u64("created.graphs"), 0);
    assert!(from_disk.u64("created.buffers") > 0);
}

//! The command line on the CUDA executor, with the host's model of a card standing in for the driver.
#![cfg(all(feature = "cuda", target_os = "linux", target_arch = "x86_64"))]

#[path = "../cuda_host/model.rs"]
pub mod model;

use std::process::Output;

use crate::support::{Sandbox, assert_mentions, failed, psnr, succeeded};

const DEMO: &str = "-p red+brick+wall -W 64 -H 64 --steps 2";

fn run(sandbox: &Sandbox, line: &str, quirks: &str) -> Output {
    model::use_model(&mut sandbox.command(line), quirks).output().unwrap()
}

/// The agreement with the CPU's picture.
fn agreement(sandbox: &Sandbox, line: &str, quirks: &str) -> f64 {
    sandbox.run(&format!("{line} --backend cpu -o cpu.png"));
    succeeded(run(sandbox, &format!("{line} --backend cuda0 -o cuda.png"), quirks));
    psnr(&sandbox.picture("cpu.png"), &sandbox.picture("cuda.png"))
}

#[test]
fn the_demo_model_gives_the_cpus_picture() {
    let sandbox = Sandbox::new();
    // f32 differs by the order of its sums. f16 keeps 11 bits through some hundred operations, and 45 dB is 1.4 levels.
    for (flags, quirks, least) in
        [("--type f32", "", 60.0), ("", "", 45.0), ("--type q8_0 -i start.png", "small-shared", 45.0)]
    {
        let found = agreement(&sandbox, &format!("{DEMO} {flags}"), quirks);
        assert!(found > least, "{flags}: {found} dB");
        std::fs::copy(sandbox.path("cpu.png"), sandbox.path("start.png")).unwrap();
    }
}

#[test]
fn a_transformer_with_a_lora_gives_the_cpus_picture_in_bf16() {
    let sandbox = Sandbox::with(&["flux1-dev", "lora-flux1"]);
    let found =
        agreement(&sandbox, "-m flux1-dev --lora-model-dir lora-flux1 -p moss<lora:style> -W 24 -H 40 --steps 2", "");
    assert!(found > 35.0, "{found} dB");
}

#[test]
fn a_card_is_listed_and_used_only_by_name() {
    let sandbox = Sandbox::new();
    assert_mentions(succeeded(run(&sandbox, "devices", "")).0, &["cuda0: Host model", "8.00 GiB free"]);
    assert_mentions(succeeded(run(&sandbox, &format!("{DEMO} -v"), "")).1, &["running on cpu"]);
    let profiled = "bench -W 64 -H 64 --steps 1 --cfg-scale 1 --runs 1 --profile --backend CUDA0";
    assert_mentions(succeeded(run(&sandbox, profiled, "")).0, &["device: cuda0", "conv-up"]);
}

#[test]
fn what_goes_wrong_with_a_card_is_an_error_and_never_another_device() {
    let (sandbox, line) = (Sandbox::new(), format!("{DEMO} --backend cuda0"));
    for (quirk, cause) in [
        ("old-driver", "CUDA 11.8"),
        ("old-card", "too old"),
        ("small-memory", "does not fit"),
        ("lost", "LAUNCH_FAILED"),
    ] {
        assert_mentions(failed(run(&sandbox, &line, quirk)), &[cause]);
    }
    assert_mentions(failed(run(&sandbox, &format!("{DEMO} --backend cuda1"), "")), &["cuda1", "cuda0"]);
    assert_mentions(succeeded(run(&sandbox, "devices", "old-driver")).0, &["cuda: the NVIDIA driver is for CUDA 11.8"]);
    assert!(!sandbox.path("output.png").exists());
}

fn peaks(log: &str) -> Vec<u64> {
    log.lines()
        .rfind(|line| line.starts_with("peaks"))
        .unwrap()
        .split(' ')
        .skip(1)
        .map(|bytes| bytes.parse().unwrap())
        .collect()
}

#[test]
fn no_placement_changes_the_picture_and_each_holds_its_promise() {
    let sandbox = Sandbox::new();
    let line = "bench -W 64 -H 64 --steps 1 --cfg-scale 1 --runs 1 --json --type f32";
    let placements = [
        "cuda0",
        "cuda0 --params-backend disk --frame-budget-ms 1",
        "cuda0 --offload-to-cpu --stream-layers",
        "cuda1,diffusion=cuda0&cuda1",
    ];
    for (index, placement) in placements.into_iter().enumerate() {
        let (out, log) =
            succeeded(run(&sandbox, &format!("{line} -o {index}.png --backend {placement}"), "two-cards peak"));
        let promised = &serde_json::from_str::<serde_json::Value>(&out).unwrap()["promised_bytes"];
        for (card, peak) in peaks(&log).into_iter().enumerate() {
            let promise = promised[format!("cuda{card}")].as_u64().unwrap_or(0);
            assert!(peak <= promise && peak >= promise / 20 * 19, "{placement}: {peak} of {promise}");
        }
        assert!(sandbox.picture(&format!("{index}.png")) == sandbox.picture("0.png"), "{placement}");
    }
}

#[test]
fn a_failed_allocation_is_planned_around() {
    let (sandbox, line) = (Sandbox::new(), format!("{DEMO} --cfg-scale 1 --backend cuda0"));
    succeeded(run(&sandbox, &format!("{line} -o roomy.png"), ""));
    assert_mentions(succeeded(run(&sandbox, &line, "crowded")).1, &["planned again"]);
    assert!(sandbox.picture("output.png") == sandbox.picture("roomy.png"));
}

/// The driver's library is chosen when a process starts, so the test runs itself again.
#[test]
#[allow(unsafe_code, reason = "lending a queue")]
fn a_graphics_queue_gives_a_shared_context_or_a_plain_one() {
    use rushlight::{CudaHost, Engine, ModelSource};
    if std::env::var_os("CUDA_MODEL").is_none() {
        for quirks in ["graphics", ""] {
            let mut again = std::process::Command::new(std::env::current_exe().unwrap());
            assert_mentions(
                succeeded(model::use_model(again.arg("a_graphics_queue_gives"), quirks).output().unwrap()).0,
                &["1 passed"],
            );
        }
        return;
    }
    // SAFETY: the model never follows the pointer. In a shared context it refuses the kernels that need 48 KiB.
    let host = unsafe { CudaHost::new(0).in_d3d12(std::ptr::dangling_mut()) };
    let request = crate::support::quick("lava").steps(1).guidance(1.0);
    let picture =
        crate::support::draw(&Engine::builder(ModelSource::demo()).cuda_host(host).build().unwrap(), request.clone());
    assert!(psnr(&picture, &crate::support::draw(&crate::support::demo(), request)) > 45.0);
}

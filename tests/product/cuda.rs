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
        ("small-memory", "out of memory"),
        ("lost", "LAUNCH_FAILED"),
    ] {
        assert_mentions(failed(run(&sandbox, &line, quirk)), &[cause]);
    }
    assert_mentions(failed(run(&sandbox, &format!("{DEMO} --backend cuda1"), "")), &["cuda1", "cuda0"]);
    assert_mentions(succeeded(run(&sandbox, "devices", "old-driver")).0, &["cuda: the NVIDIA driver is for CUDA 11.8"]);
    assert!(!sandbox.path("output.png").exists());
}

//! The planner, on full-size files whose data is a hole: each tier, and each fault in the review of its model.
#![cfg(all(feature = "cuda", feature = "wgpu"))]

use serde_json::Value;

use crate::support::{Sandbox, assert_mentions};
use crate::synth::manifest;

const GIB: f64 = (1u64 << 30) as f64;
const KLEIN: &str = "fit -m flux2-klein-4b --llm qwen3-4b --vae flux2-vae -W 1024 -H 1024";

fn hollow(names: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new();
    names.iter().for_each(|name| drop(sandbox.hollow(name, &manifest(name))));
    sandbox
}

fn klein() -> Sandbox {
    hollow(&["flux2-klein-4b", "qwen3-4b", "flux2-vae"])
}

fn args(fit: &Value) -> String {
    fit["args"].as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

fn peak(fit: &Value, device: &str) -> f64 {
    fit["peak_bytes"][device].as_f64().unwrap_or(0.0) / GIB
}

fn module(fit: &Value, name: &str, key: &str) -> f64 {
    fit["modules"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["module"] == name)
        .map(|row| row[key].as_f64().unwrap() / GIB)
        .sum()
}

/// Klein's denoiser is 3.88 billion weights, and 27 of Qwen3's layers 2.73: 7.2 and 5.1 GiB in 16 bits.
#[test]
fn each_tier_is_taken_in_its_turn_and_its_arguments_reproduce_it() {
    let sandbox = klein();
    let cases = [
        (1, "", "cuda0=80", "diffusion=cuda0,te=cuda0,vae=cuda0 --params-backend diffusion=cuda0,te=cuda0,vae=cuda0"),
        (2, "", "cuda0=12,cuda1=12", "cuda1"),
        (3, "", "cuda0=13.8", "--vae-tiling"),
        (4, "", "cuda0=12", "diffusion=disk,te=disk,vae=disk"),
        (5, "-W 3584 -H 3584", "cuda0=12", "vae=disk --vae-tiling"),
        (6, "", "cuda0=6,cuda1=6", "diffusion=cuda0&cuda1"),
        (7, "", "cuda0=3", "diffusion=cpu,te=disk,vae=cuda0 --stream-layers"),
        (7, "", "vulkan0=3", "--stream-layers"),
        (8, "", "cuda0=0.9", "diffusion=cpu"),
    ];
    for (tier, size, devices, words) in cases {
        let fit = sandbox.json(&format!("{KLEIN} {size} --devices {devices},cpu=32"));
        assert!(fit["fits"] == true && fit["tier"] == tier && args(&fit).contains(words), "{devices}: {fit}");
        assert!(tier > 2 || !(args(&fit).contains("tiling") || args(&fit).contains("stream")));
        for (name, free) in devices.split(',').filter_map(|device| device.split_once('=')) {
            assert!(peak(&fit, name) <= free.parse::<f64>().unwrap() - 0.5);
        }
        let again =
            sandbox.json(&format!("{KLEIN} {size} --devices cuda0=80,cuda1=80,vulkan0=80,cpu=512 {}", args(&fit)));
        assert_eq!(again["peak_bytes"], fit["peak_bytes"], "{devices}");
        if tier == 1 {
            assert!(
                (module(&fit, "diffusion", "weight_bytes") - 7.22).abs() < 0.02
                    && (module(&fit, "te", "weight_bytes") - 5.08).abs() < 0.02
            );
        }
    }
}

#[test]
fn a_users_placement_is_kept_or_refused_with_one_that_fits() {
    let sandbox = klein();
    assert_mentions(
        args(&sandbox.json(&format!("{KLEIN} --devices cuda0=80 --vae-on-cpu --offload-to-cpu"))),
        &["vae=cpu --params-backend diffusion=cpu,te=cpu"],
    );
    sandbox.refuses(
        &format!("{KLEIN} --devices cuda0=4,cpu=32 --params-backend cuda0"),
        &["does not fit", "MiB more", "--stream-layers"],
    );
    // Before a weight is read: reading these would take far longer than a test.
    sandbox
        .refuses(&format!("{} -p fox --max-vram cpu=0.1", KLEIN.replace("fit", "txt2img")), &["does not fit", "cpu"]);
    let quantized = sandbox.json(&format!("{KLEIN} --devices cuda0=80,cpu=32 --type q8_0"));
    assert!(
        module(&quantized, "diffusion", "weight_bytes") < 4.2 && peak(&quantized, "cpu") > 6.0,
        "converted weights stay in RAM"
    );
}

/// The first three faults are a dry run's: values that are freed, mistaken for others, or of the wrong rank. Here a plan
/// is the very one that runs, so a real request with a ControlNet and a LoRA must be planned just as `fit` says.
#[test]
fn faults_1_to_3_a_dry_run_has_the_real_runs_plans() {
    let sandbox = Sandbox::with(&["sd1", "control-sd1", "lora-sd1", "sdxl", "klein"]);
    let adapted =
        "-m sd1 --control-net control-sd1 --control-image input.png --lora-model-dir lora-sd1 -p <lora:style>";
    for flags in [adapted, "-m sdxl -i input.png --vae-tile-size 4", "-m klein -r input.png -r turned.png -p fox"] {
        let flags = format!("{flags} -W 64 -H 64 --steps 1 --backend cpu");
        let (fit, ran) = (sandbox.json(&format!("fit {flags}")), sandbox.json(&format!("bench --runs 1 {flags}")));
        assert!(
            (peak(&fit, "cpu") - ran["promised_bytes"]["cpu"].as_f64().unwrap() / GIB).abs() < 1e-3
                && fit["args"] == ran["placement"],
            "{flags}"
        );
    }
}

#[test]
fn faults_4_and_9_a_control_net_and_its_hint_are_live_with_the_unet() {
    let sandbox = hollow(&["sd15", "controlnet-sd15"]);
    let line = "fit -m sd15 -W 1024 -H 1024 --devices cuda0=80,cpu=32 --params-backend disk --vae-on-cpu";
    let (alone, steered) = (sandbox.json(line), sandbox.json(&format!("{line} --control-net controlnet-sd15")));
    // 361 million weights, and the hint's first features: 16 channels at every pixel of both halves of guidance.
    assert!((module(&steered, "controlnet", "weight_bytes") - 0.673).abs() < 0.01);
    assert!(peak(&steered, "cuda0") - peak(&alone, "cuda0") > 0.673);
    assert!(module(&steered, "diffusion", "work_bytes") > module(&alone, "diffusion", "work_bytes"));
    let apart = sandbox.json(&format!("{line} --control-net controlnet-sd15 --backend controlnet=cpu"));
    assert!(
        module(&apart, "controlnet", "work_bytes") > 2.0 * 16.0 * 4.0 / 1024.0
            && peak(&apart, "cuda0") < peak(&steered, "cuda0")
    );
}

#[test]
fn fault_5_ram_is_checked() {
    let (sandbox, line) = (klein(), format!("{KLEIN} --devices cpu=0.5"));
    let fit = sandbox.json(&line);
    assert!(fit["fits"] == false && peak(&fit, "cpu") > 0.5);
    sandbox.refuses(&line, &["does not fit", "MiB more than its budget of 512 MiB"]);
    assert_mentions(args(&sandbox.json(&format!("{KLEIN} --devices cpu=4"))), &["--stream-layers"]);
}

#[test]
fn fault_6_a_lora_is_booked_to_the_module_that_it_changes() {
    let sandbox = klein();
    sandbox.hollow("loras/style.safetensors", &manifest("lora-flux2-klein-4b"));
    let line = format!("{KLEIN} --devices cuda0=80,cpu=32 --type q4_0 --lora-model-dir loras");
    let (plain, adapted) = (sandbox.json(&line), sandbox.json(&format!("{line} -p <lora:style>")));
    assert!(module(&adapted, "diffusion", "weight_bytes") > module(&plain, "diffusion", "weight_bytes"));
    assert_eq!(module(&adapted, "te", "weight_bytes"), module(&plain, "te", "weight_bytes"));
}

#[test]
fn fault_7_the_model_decides_the_pipeline() {
    hollow(&["wan21-t2v-1.3b"]).refuses("fit -m wan21-t2v-1.3b -W 832 -H 480", &["Wan", "video"]);
    let sandbox = Sandbox::new();
    sandbox.run("card -o . --materials --guid 00000000-0000-0000-0000-000000000001");
    let fit =
        sandbox.json("fit -m nvigi.plugin.sd.ggml/{00000000-0000-0000-0000-000000000001}/model.gguf --devices cuda0=8");
    // The demo VAE has 2.0 MB in 16 bits, of which its decoder alone has 1.2.
    assert!(module(&fit, "vae", "weight_bytes") * GIB > 1.9e6, "a materials model encodes a picture");
}

#[test]
fn fault_8_half_a_gibibyte_is_kept_whatever_the_budget() {
    let sandbox = Sandbox::new();
    for (budget, expected) in
        [("0", 15.0), ("16", 15.0), ("cuda0=15.4", 15.0), ("-0.1", 15.0), ("-2", 13.5), ("8", 8.0)]
    {
        let fit = sandbox.json(&format!("fit --devices cuda0=15.5 --max-vram {budget}"));
        assert_eq!(fit["budget_bytes"]["cuda0"].as_f64().unwrap() / GIB, expected, "{budget}");
    }
}

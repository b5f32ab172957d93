//! The fit planner, on sparse files of the real models' sizes.
#![cfg(all(feature = "cuda", feature = "wgpu"))]

use rushlight::image::RgbImage;

use crate::json_report::{GIB, JsonReport};
use crate::support::{Sandbox, assert_failure, assert_mentions};
use crate::synth::manifest;

const KLEIN: &str = "-m flux2-klein-4b --llm qwen3-4b --vae flux2-vae -W 1024 -H 1024";

fn sparse_models(names: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new();
    for name in names {
        sandbox.write_sparse(name, &manifest(name));
    }
    sandbox
}

fn sparse_klein() -> Sandbox {
    sparse_models(&["flux2-klein-4b", "qwen3-4b", "flux2-vae"])
}

#[track_caller]
fn assert_near(actual: f64, expected: f64, tolerance: f64) {
    let difference = (actual - expected).abs();
    assert!(difference < tolerance, "{actual} is not {expected}");
}

struct TierCase {
    tier: u8,
    /// Flags that override the request's size.
    size: &'static str,
    /// Each GPU's free GiB.
    gpus: &'static str,
    /// A part of the arguments that `fit` must print.
    args: &'static str,
}

const TIER_CASES: &[TierCase] = &[
    TierCase {
        tier: 1,
        size: "",
        gpus: "cuda0=80",
        args: "diffusion=cuda0,te=cuda0,vae=cuda0 \
               --params-backend diffusion=cuda0,te=cuda0,vae=cuda0",
    },
    TierCase {
        tier: 2,
        size: "",
        gpus: "cuda0=12,cuda1=12",
        args: "cuda1",
    },
    TierCase {
        tier: 3,
        size: "",
        gpus: "cuda0=13.8",
        args: "--vae-tiling",
    },
    TierCase {
        tier: 4,
        size: "",
        gpus: "cuda0=12",
        args: "diffusion=disk,te=disk,vae=disk",
    },
    TierCase {
        tier: 5,
        size: "-W 3584 -H 3584",
        gpus: "cuda0=12",
        args: "vae=disk --vae-tiling",
    },
    TierCase {
        tier: 6,
        size: "",
        gpus: "cuda0=6,cuda1=6",
        args: "diffusion=cuda0&cuda1",
    },
    TierCase {
        tier: 7,
        size: "",
        gpus: "cuda0=3",
        args: "diffusion=cpu,te=disk,vae=cuda0 --stream-layers",
    },
    TierCase {
        tier: 7,
        size: "",
        gpus: "vulkan0=3",
        args: "--stream-layers",
    },
    TierCase {
        tier: 8,
        size: "",
        gpus: "cuda0=0.9",
        args: "diffusion=cpu",
    },
];

#[test]
fn each_tier_is_chosen_in_order_and_its_arguments_reproduce_it() {
    let sandbox = sparse_klein();
    for case in TIER_CASES {
        let command = format!("fit {KLEIN} {}", case.size);
        let fit = sandbox.json(&format!("{command} --devices {},cpu=32", case.gpus));
        let args = fit.args("args");
        assert_eq!(fit.get("fits"), true, "{fit}");
        assert_eq!(fit.get("tier"), case.tier, "{fit}");
        assert_mentions(&args, &[case.args]);
        if case.tier <= 2 {
            assert!(!args.contains("tiling"), "{args}");
            assert!(!args.contains("stream"), "{args}");
        }
        for gpu in case.gpus.split(',') {
            let (name, free_gib) = gpu.split_once('=').unwrap();
            let budget = free_gib.parse::<f64>().unwrap() - 0.5;
            assert!(fit.gib(&format!("peak_bytes.{name}")) <= budget, "{fit}");
        }

        let large_machine = "--devices cuda0=80,cuda1=80,vulkan0=80,cpu=512";
        let again = sandbox.json(&format!("{command} {large_machine} {args}"));
        assert_eq!(again.get("peak_bytes"), fit.get("peak_bytes"), "{args}");

        if case.tier == 1 {
            // Klein's denoiser has 3.88 billion weights, and 27 of Qwen3's layers have 2.73.
            assert_near(fit.module_gib("diffusion", "weight_bytes"), 7.22, 0.02);
            assert_near(fit.module_gib("te", "weight_bytes"), 5.08, 0.02);
        }
    }
}

#[test]
fn a_users_placement_is_kept_or_the_error_suggests_one_that_fits() {
    let sandbox = sparse_klein();
    let offloaded = sandbox.json(&format!(
        "fit {KLEIN} --devices cuda0=80 --vae-on-cpu --offload-to-cpu"
    ));
    assert_mentions(
        offloaded.args("args"),
        &["vae=cpu --params-backend diffusion=cpu,te=cpu"],
    );
    sandbox.assert_fails(
        &format!("fit {KLEIN} --devices cuda0=4,cpu=32 --params-backend cuda0"),
        &["does not fit", "MiB more", "--stream-layers"],
    );
    // This fails before any weight is read. Reading them would take far longer than a test.
    sandbox.assert_fails(
        &format!("txt2img {KLEIN} -p fox --max-vram cpu=0.1"),
        &["does not fit", "cpu"],
    );

    let quantized = sandbox.json(&format!(
        "fit {KLEIN} --devices cuda0=80,cpu=32 --type q8_0"
    ));
    assert!(quantized.module_gib("diffusion", "weight_bytes") < 4.2);
    // Weights that are quantized on load stay in RAM.
    assert!(quantized.gib("peak_bytes.cpu") > 6.0);
}

/// A dry run that freed a tensor early, mistook one for another or got a rank wrong would differ.
#[test]
fn fit_predicts_the_plan_of_a_real_request() {
    let sandbox = Sandbox::with(&["sd1", "control-sd1", "lora-sd1", "sdxl", "klein"]);
    for flags in [
        "-m sd1 --control-net control-sd1 --control-image input.png \
         --lora-model-dir lora-sd1 -p <lora:style>",
        "-m sdxl -i input.png --vae-tile-size 4",
        "-m klein -r input.png -r rotated.png -p fox",
    ] {
        let flags = format!("{flags} -W 64 -H 64 --steps 1 --backend cpu");
        let fit = sandbox.json(&format!("fit {flags}"));
        let bench = sandbox.json(&format!("bench --runs 1 {flags}"));
        assert_near(
            fit.gib("peak_bytes.cpu"),
            bench.gib("promised_bytes.cpu"),
            1e-3,
        );
        assert_eq!(fit.args("args"), bench.args("placement"), "{flags}");
    }
}

#[test]
fn a_control_net_and_its_hint_are_in_memory_together_with_the_unet() {
    let sandbox = sparse_models(&["sd15", "controlnet-sd15"]);
    let command =
        "fit -m sd15 -W 1024 -H 1024 --devices cuda0=80,cpu=32 --params-backend disk --vae-on-cpu";
    let alone = sandbox.json(command);
    let command = format!("{command} --control-net controlnet-sd15");
    let controlled = sandbox.json(&command);
    let controlled_peak = controlled.gib("peak_bytes.cuda0");
    // The ControlNet has 361 million weights.
    assert_near(
        controlled.module_gib("controlnet", "weight_bytes"),
        0.673,
        0.01,
    );
    assert!(controlled_peak - alone.gib("peak_bytes.cuda0") > 0.673);
    let unet_work = alone.module_gib("diffusion", "work_bytes");
    assert!(controlled.module_gib("diffusion", "work_bytes") > unet_work);

    let split = sandbox.json(&format!("{command} --backend controlnet=cpu"));
    // The hint's first features: 16 f32 channels at every pixel, for both halves of CFG.
    let hint_gib = 2.0 * 16.0 * 4.0 / 1024.0;
    assert!(split.module_gib("controlnet", "work_bytes") > hint_gib);
    assert!(split.gib("peak_bytes.cuda0") < controlled_peak);
}

#[test]
fn ram_has_a_budget_too() {
    let sandbox = sparse_klein();
    let command = format!("fit {KLEIN} --devices cpu=0.5");
    let words = ["does not fit", "MiB more than its budget of 512 MiB"];
    sandbox.assert_fails(&command, &words);

    let output = sandbox.command(&command).arg("--json").output().unwrap();
    let fit = JsonReport::parse(&String::from_utf8_lossy(&output.stdout));
    assert_failure(output);
    assert_eq!(fit.get("fits"), false);
    assert!(fit.gib("peak_bytes.cpu") > 0.5);

    let streamed = sandbox.json(&format!("fit {KLEIN} --devices cpu=4"));
    assert_mentions(streamed.args("args"), &["--stream-layers"]);
}

#[test]
fn a_lora_is_counted_in_the_module_that_it_changes() {
    let sandbox = sparse_klein();
    sandbox.write_sparse("loras/style.safetensors", &manifest("lora-flux2-klein-4b"));
    let command =
        format!("fit {KLEIN} --devices cuda0=80,cpu=32 --type q4_0 --lora-model-dir loras");
    let plain = sandbox.json(&command);
    let adapted = sandbox.json(&format!("{command} -p <lora:style>"));
    let plain_denoiser = plain.module_gib("diffusion", "weight_bytes");
    assert!(adapted.module_gib("diffusion", "weight_bytes") > plain_denoiser);
    assert_eq!(
        adapted.module_gib("te", "weight_bytes"),
        plain.module_gib("te", "weight_bytes")
    );
}

#[test]
fn the_model_decides_which_pipeline_is_planned() {
    let sandbox = Sandbox::new();
    let guid = "00000000-0000-0000-0000-000000000001";
    sandbox.run(&format!("card -o . --materials --guid {guid}"));
    let fit = sandbox.json(&format!(
        "fit -m nvigi.plugin.sd.ggml/{{{guid}}}/model.gguf --devices cuda0=8"
    ));
    // A materials model encodes an image. The demo VAE has 2.0 MB in 16 bits, and its decoder 1.2.
    assert!(fit.module_gib("vae", "weight_bytes") * GIB > 1.9e6);
}

#[test]
fn half_a_gibibyte_of_a_gpu_is_reserved_whatever_the_budget() {
    let sandbox = Sandbox::new();
    for (max_vram, expected) in [
        ("0", 15.0),
        ("16", 15.0),
        ("cuda0=15.4", 15.0),
        ("-0.1", 15.0),
        ("-2", 13.5),
        ("8", 8.0),
    ] {
        let fit = sandbox.json(&format!("fit --devices cuda0=15.5 --max-vram {max_vram}"));
        assert_eq!(fit.gib("budget_bytes.cuda0"), expected, "{max_vram}");
    }
}

#[test]
fn sequential_cfg_is_chosen_before_tiling_or_streaming_and_its_flag_reproduces_the_plan() {
    let sandbox = sparse_klein();
    let command = format!("fit {KLEIN} --cfg-scale 4 --devices cuda0=12,cpu=32");
    let batched = sandbox.json(&command);
    let sequential = sandbox.json(&format!("{command} --sequential-cfg"));
    assert!(!batched.args("args").contains("--sequential-cfg"));
    let high = batched.gib("peak_bytes.cuda0");
    let low = sequential.gib("peak_bytes.cuda0");
    assert!(low < high, "{low} and {high}");

    let chosen = sandbox.json(&format!("{command} --max-vram {}", low.midpoint(high)));
    let args = chosen.args("args");
    assert_eq!(args, format!("{} --sequential-cfg", batched.args("args")));
    assert!(!args.contains("tiling"), "{args}");
    assert!(!args.contains("stream"), "{args}");
    assert_eq!(chosen.get("tier"), batched.get("tier"));
    assert_eq!(chosen.get("peak_bytes"), sequential.get("peak_bytes"));

    let large_machine = "--devices cuda0=80,cpu=512";
    let again = sandbox.json(&format!("{command} {large_machine} {args}"));
    assert_eq!(again.args("args"), args);
    assert_eq!(again.get("peak_bytes"), chosen.get("peak_bytes"));
}

#[test]
fn sdxls_vae_has_f32_activations_on_vulkan_unless_its_config_allows_f16() {
    let sandbox = sparse_models(&["sd15", "sdxl"]);
    let weights = "vae/diffusion_pytorch_model";
    let entries = manifest(&format!("sdxl/{weights}"));
    sandbox.write_sparse(&format!("{weights}.safetensors"), &entries);
    let vae_work = |flags: &str| {
        let command = format!("fit -W 512 -H 512 --devices vulkan0=80,cpu=64 {flags}");
        sandbox.json(&command).module_gib("vae", "work_bytes")
    };
    let f16_work = vae_work("-m sd15");
    let f32_work = vae_work("-m sd15 --type f32");
    assert_near(f32_work / f16_work, 2.0, 0.1);

    // A single file has no config, and diffusers' default is to upcast.
    assert_eq!(vae_work("-m sdxl"), f32_work);
    for (config, expected) in [
        (r#"{"scaling_factor": 0.13025}"#, f32_work),
        (
            r#"{"scaling_factor": 0.13025, "force_upcast": true}"#,
            f32_work,
        ),
        (
            r#"{"scaling_factor": 0.13025, "force_upcast": false}"#,
            f16_work,
        ),
    ] {
        sandbox.write("vae/config.json", config);
        assert_eq!(vae_work("-m sdxl --vae vae"), expected, "{config}");
        assert_eq!(vae_work("-m sd15 --vae vae"), expected, "{config}");
    }

    // Stable Diffusion 1.5's VAE does not overflow, although its config says to upcast.
    let config = r#"{"scaling_factor": 0.18215, "force_upcast": true}"#;
    sandbox.write("vae/config.json", config);
    assert_eq!(vae_work("-m sd15 --vae vae"), f16_work);
}

/// In bf16 the trained encoder changes a photograph visibly, which synthetic weights cannot show.
#[test]
fn sdxls_vae_encodes_in_f32_on_cuda() {
    const ENCODER_PARAMETERS: f64 = 34_163_664.0;
    let sandbox = sparse_models(&["sdxl"]);
    RgbImage::new(512, 512)
        .save(sandbox.path("black.png"))
        .unwrap();
    let vae_weights = |flags: &str| {
        let command = format!("fit -m sdxl -W 512 -H 512 --devices cuda0=80,cpu=64 {flags}");
        sandbox.json(&command).module_gib("vae", "weight_bytes")
    };
    let encoder_bytes = (vae_weights("-i black.png") - vae_weights("")) * GIB;
    assert_near(encoder_bytes / ENCODER_PARAMETERS, 4.0, 0.05);
}

//! The fit planner on video and upscalers. Most of it is on sparse files of Wan's real sizes.

use crate::json_report::JsonReport;
use crate::support::Sandbox;
use crate::synth::manifest;

const WAN: &str =
    "fit --diffusion-model wan21-t2v-1.3b --vae wan21-vae --t5xxl umt5-xxl -W 832 -H 480";
const ROOMY: &str = "--devices cpu=256";

fn sparse_wan() -> Sandbox {
    let sandbox = Sandbox::with(&["esrgan", "ltx-0.9.5"]);
    for name in ["wan21-t2v-1.3b", "wan21-vae", "umt5-xxl"] {
        sandbox.write_sparse(name, &manifest(name));
    }
    sandbox
}

fn work_gib(fit: &JsonReport, module: &str) -> f64 {
    fit.module_gib(module, "work_bytes")
}

#[test]
fn the_model_decides_that_it_is_a_video_and_one_frame_of_wan_is_still_wan() {
    let sandbox = sparse_wan();
    let fit = |flags: &str| sandbox.json(&format!("{WAN} {ROOMY} {flags}"));
    assert_eq!(
        fit("").get("modules"),
        fit("--video-frames 81").get("modules")
    );
    let one = fit("--video-frames 1");
    assert_eq!(one.get("fits"), true);
    assert_eq!(
        one.module_gib("diffusion", "weight_bytes"),
        fit("").module_gib("diffusion", "weight_bytes")
    );
    assert!(work_gib(&one, "diffusion") < work_gib(&fit(""), "diffusion") / 5.0);
}

#[test]
fn attention_takes_memory_in_proportion_to_the_frames() {
    let sandbox = sparse_wan();
    let work = |frames| {
        work_gib(
            &sandbox.json(&format!("{WAN} {ROOMY} --video-frames {frames}")),
            "diffusion",
        )
    };
    // 20 and 80 latent frames.
    assert!(work(317) < 4.1 * work(77));
}

#[test]
fn the_feature_cache_is_counted_and_decoding_does_not_grow_with_the_frames() {
    let sandbox = sparse_wan();
    let work = |flags: &str| work_gib(&sandbox.json(&format!("{WAN} {ROOMY} {flags}")), "vae");
    // The last level's seven causal convolutions each keep two frames of 96 channels.
    let cache_gib = (7 * 2 * 96 * 832 * 480 * 4u64) as f64 / f64::from(1 << 30);
    assert!(work("--video-frames 5") > work("--video-frames 1") + cache_gib);
    assert_eq!(work("--video-frames 5"), work("--video-frames 321"));
    assert!(work("--vae-tiling") < work("") / 4.0);

    let ltx = |flags: &str| {
        work_gib(
            &sandbox.json(&format!("fit -m ltx-0.9.5 {ROOMY} {flags}")),
            "vae",
        )
    };
    assert!(ltx("--video-frames 257") > 3.0 * ltx("--video-frames 65"));
    assert_eq!(
        ltx("--video-frames 257 --temporal-tiling"),
        ltx("--video-frames 65 --temporal-tiling")
    );
}

#[test]
fn both_denoisers_and_the_upscaler_are_counted_as_what_they_are() {
    let sandbox = sparse_wan();
    let fit = |flags: &str| sandbox.json(&format!("{WAN} {ROOMY} {flags}"));
    let plain = fit("");
    sandbox.write_sparse("high", &manifest("wan21-t2v-1.3b"));
    let full = fit("--high-noise-diffusion-model high --upscale-model esrgan/model.safetensors");
    let weights = |fit: &JsonReport, module| fit.module_gib(module, "weight_bytes");
    assert_eq!(
        weights(&full, "diffusion"),
        2.0 * weights(&plain, "diffusion")
    );
    assert_eq!(weights(&full, "te"), weights(&plain, "te"));
    assert_eq!(work_gib(&full, "te"), work_gib(&plain, "te"));
    assert!(weights(&full, "upscaler") > 0.0 && work_gib(&full, "upscaler") > 0.0);
}

/// A dry run that took a cache entry for the output, or lost an axis, would plan other graphs than run.
#[cfg(all(feature = "cuda", target_os = "linux", target_arch = "x86_64"))]
#[test]
fn a_gpus_peak_is_what_was_promised() {
    let sandbox = Sandbox::with(&["wan-a14b", "ltx-0.9.1", "compact"]);
    let request =
        "-p fox -i input.png -W 16 -H 16 --steps 2 --cfg-scale 1 --runs 1 --backend cuda0 --json";
    for flags in [
        "-m wan-a14b --video-frames 5 --moe-boundary 0.9 --upscale-model compact/model.safetensors",
        "-m ltx-0.9.1 --video-frames 25 --extra-tiling-args temporal_tile_frames=2",
    ] {
        let printed = crate::cuda::run(&sandbox, &format!("bench {flags} {request}"), "peak");
        let peak = crate::cuda::emulator_peaks(&printed.stderr)[0];
        let promise = JsonReport::parse(&printed.stdout).u64("promised_bytes.cuda0");
        crate::support::assert_peak_matches_promise(peak, promise, flags);
    }
}

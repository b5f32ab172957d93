//! CFG with the prompt and the negative prompt run in turn, and not as one batch.

use anyhow::Result;
use rushlight::{
    Engine, EngineBuilder, Fit, FrameBudget, ModelSource, Output, Request, Sampler, Tiling,
    WeightType,
};

use crate::support::{
    F32_PSNR, Sandbox, assert_psnr_above, generate, max_vram, psnr, quick, tick_until_sampled,
};

fn guided() -> Request {
    quick("red brick wall")
        .negative_prompt("lava")
        .guidance(3.0)
}

fn promise(fit: &Fit, device: &str) -> u64 {
    let found = fit.devices.iter().find(|found| found.name == device);
    found.unwrap().peak_bytes
}

/// The batch sizes of a request's attention ops, on the CPU.
fn attention_batch_sizes(output: &Output) -> Vec<&str> {
    let mut sizes = Vec::new();
    for op in &output.report().ops {
        if let Some(shape) = op.name.strip_prefix("attention [") {
            sizes.push(shape.split_once(',').unwrap().0);
        }
    }
    sizes.sort();
    sizes.dedup();
    sizes
}

/// The demo model, set up so that the denoiser and not the VAE sets the peak on `device`.
fn denoiser_bound(device: &str) -> EngineBuilder {
    let builder = Engine::builder(ModelSource::demo()).threads(2);
    if device == "cpu" {
        builder
            .backend("cpu")
            .vae_tiling(Tiling::default().size(8, 8))
    } else {
        builder
            .backend(format!("cpu,diffusion={device}"))
            .weight_type(WeightType::F32)
    }
}

/// A budget halfway between the sequential promise and the batched one.
fn budget_between_promises(device: &str, request: &Request) -> Result<u64> {
    let builder = denoiser_bound(device);
    let batched = builder.clone().build()?.fit(request.clone()).wait()?;
    let sequential = builder
        .sequential_cfg(true)
        .build()?
        .fit(request.clone())
        .wait()?;
    assert!(!batched.sequential_cfg);
    assert!(sequential.sequential_cfg);
    let high = promise(&batched, device);
    let low = promise(&sequential, device);
    assert!(low < high, "{device}: {low} and {high}");
    Ok(low.midpoint(high))
}

/// The order of a kernel's sums may depend on the batch size, so the images need not be equal.
#[test]
fn it_gives_the_batched_image_to_rounding() {
    let sandbox = Sandbox::with(&["sd1", "control-sd1", "sdxl", "sd3", "flux1-dev", "klein"]);
    for model in [
        "sd1 --control-net control-sd1 --control-image input.png",
        "sdxl",
        "sd3",
        "flux1-dev",
        "klein -r input.png",
    ] {
        let args =
            format!("-m {model} -p moss -n lava --cfg-scale 3 -W 64 -H 64 --steps 2 --backend cpu");
        let sequential = sandbox.generate(&format!("{args} --sequential-cfg"));
        assert_psnr_above(&sequential, &sandbox.generate(&args), F32_PSNR, model);
    }
}

#[test]
fn a_tight_budget_selects_it_and_the_denoiser_then_has_a_batch_of_one() -> Result<()> {
    let request = guided().size(256, 256).steps(1);
    let budget = budget_between_promises("cpu", &request)?;
    let batched = denoiser_bound("cpu").build()?.generate(&request)?;
    assert_eq!(attention_batch_sizes(&batched), ["1", "2"]);

    let builder = denoiser_bound("cpu").max_vram(max_vram("cpu", budget));
    let output = builder.build()?.generate(&request)?;
    let fit = &output.report().fit;
    assert!(fit.sequential_cfg);
    assert!(promise(fit, "cpu") <= budget);
    assert!(fit.modules.iter().all(|module| !module.streamed));
    assert_eq!(attention_batch_sizes(&output), ["1"]);
    assert_psnr_above(output.image(), batched.image(), F32_PSNR, "cpu");
    Ok(())
}

fn check_switch_during_a_job(device: &str, request: Request) -> Result<()> {
    // This sampler keeps the previous step's estimate, which has to survive the switch.
    let request = request.steps(4).sampler(Sampler::Dpmpp2m);
    let budget = budget_between_promises(device, &request)?;
    let engine = denoiser_bound(device).build()?;
    let batched = engine.generate(&request)?;

    let mut job = engine.paced(FrameBudget::ticked()).spawn(request);
    tick_until_sampled(&mut job, 1);
    engine.set_max_vram(&max_vram(device, budget))?;
    let output = job.wait()?;

    let fit = &output.report().fit;
    assert!(fit.sequential_cfg, "{fit:?}");
    assert!(promise(fit, device) <= budget);
    assert!(fit.modules.iter().all(|module| !module.streamed));
    if device == "cpu" {
        assert_eq!(attention_batch_sizes(&output), ["1", "2"]);
    } else {
        // Only the sequential denoiser was new to this engine.
        assert_eq!(output.report().created.executables, 1);
    }
    assert_psnr_above(output.image(), batched.image(), F32_PSNR, device);
    Ok(())
}

#[test]
fn a_budget_lowered_between_steps_switches_to_it() -> Result<()> {
    check_switch_during_a_job("cpu", guided().size(256, 256))?;
    check_switch_during_a_job("candle", guided())
}

#[test]
fn a_prompt_and_a_negative_prompt_may_differ_in_length() -> Result<()> {
    check_prompts_of_two_lengths("candle")
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn both_hold_on_vulkan() -> Result<()> {
    check_switch_during_a_job("vulkan0", guided())?;
    check_prompts_of_two_lengths("vulkan0")
}

/// They cannot be one batch.
fn check_prompts_of_two_lengths(backend: &str) -> Result<()> {
    let long = "green grass ".repeat(60);
    let builder = Engine::builder(ModelSource::demo()).backend("cpu");
    let engine = builder.clone().build()?;
    let request = quick("lava").negative_prompt(&long).guidance(0.25);
    let expected = generate(&engine, request.clone());
    let unguided = generate(&engine, quick("lava").guidance(1.0));
    assert!(psnr(&unguided, &expected) < 40.0);

    // CFG is linear, so swapping the prompts turns a scale of s into 1 - s.
    let swapped = quick(&long).negative_prompt("lava").guidance(0.75);
    assert_psnr_above(&generate(&engine, swapped), &expected, F32_PSNR, "swapped");

    let sequential = builder.clone().sequential_cfg(true).build()?;
    assert!(generate(&sequential, request.clone()) == expected);

    let builder = builder.weight_type(WeightType::F32).backend(backend);
    assert_psnr_above(
        &generate(&builder.build()?, request),
        &expected,
        F32_PSNR,
        backend,
    );
    Ok(())
}

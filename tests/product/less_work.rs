//! Step caching, the guidance interval, and the keys and values that requests share.

use anyhow::Result;
use rushlight::{Engine, Output, Request, StepCache};

use crate::support::{
    F32_PSNR, Sandbox, assert_mentions, assert_psnr_above, demo, generate, psnr, quick,
};

const FAMILIES: [&str; 5] = [
    "sd1 --control-net control-sd1 --control-image input.png",
    "sdxl --sequential-cfg",
    "sd3",
    "flux1-dev",
    "klein -r input.png",
];

fn sandbox() -> Sandbox {
    Sandbox::with(&["sd1", "control-sd1", "sdxl", "sd3", "flux1-dev", "klein"])
}

fn flops(output: &Output) -> f64 {
    output.report().ops.iter().map(|op| op.flops).sum()
}

fn guided(steps: u32) -> Request {
    quick("red brick wall").guidance(3.0).steps(steps)
}

#[test]
fn a_cache_that_is_never_used_changes_no_picture_and_one_that_is_used_does() {
    let sandbox = sandbox();
    for model in FAMILIES {
        let args = format!("-m {model} -p moss --cfg-scale 3 -W 64 -H 64 --steps 3 --backend cpu");
        let picture = |flags: &str| sandbox.generate(&format!("{args} {flags}"));
        let plain = picture("");
        let unused = picture("--cache-option threshold=0");
        assert_psnr_above(&unused, &plain, F32_PSNR, model);
        assert!(
            picture("--scm-mask 1,0,1 --scm-policy static") != unused,
            "{model}"
        );
    }
}

fn check_cached_steps(models: &[&str], backends: &[&str]) {
    let sandbox = sandbox();
    for model in models {
        let args = format!(
            "-m {model} -p moss --cfg-scale 3 -W 64 -H 64 --steps 3 --type f32 \
             --scm-mask 1,0,0 --scm-policy static"
        );
        let expected = sandbox.generate(&format!("{args} --backend cpu"));
        for backend in backends {
            let found = sandbox.generate(&format!("{args} --backend {backend}"));
            assert_psnr_above(
                &found,
                &expected,
                F32_PSNR,
                &format!("{model} on {backend}"),
            );
        }
    }
}

#[test]
fn cached_steps_give_the_same_picture_on_candle_and_across_two_devices() {
    check_cached_steps(&FAMILIES, &["candle"]);
    check_cached_steps(&FAMILIES[..1], &["cpu,controlnet=candle"]);
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn cached_steps_give_the_same_picture_on_vulkan() {
    check_cached_steps(&["sd1", "klein"], &["vulkan0"]);
}

#[test]
fn a_unet_runs_its_deep_layers_only_in_the_full_steps() -> Result<()> {
    let engine = demo();
    // The demo model's lowest level is 2x2 here.
    let deep_calls = |request: Request| -> Result<u32> {
        let output = engine.generate(&request)?;
        let ops = output.report().ops.iter();
        Ok(ops
            .filter(|op| op.name.starts_with("attention [2, 2, 2,"))
            .map(|op| op.calls)
            .sum())
    };
    let in_one_step = deep_calls(guided(1))?;
    assert!(in_one_step > 0);
    // Steps 0, 1 and 2 are before the start, 19 is past the end, and between them every third runs.
    let cached = guided(20).step_cache(StepCache::default());
    assert_eq!(deep_calls(cached)?, (3 + 5 + 1) * in_one_step);
    Ok(())
}

#[test]
fn a_transformer_skips_its_later_blocks_only_under_the_threshold() -> Result<()> {
    let sandbox = Sandbox::with(&["klein"]);
    let engine = Engine::builder(sandbox.path("klein"))
        .backend("cpu")
        .build()?;
    let request = quick("moss").sigmas([1.0, 0.9999, 0.9998, 0.3, 0.0]);
    let work = |cache: StepCache| -> Result<f64> {
        engine.forget_prompts();
        let cached = request.clone().step_cache(cache.start(0.0).end(1.0));
        Ok(flops(&engine.generate(&cached)?))
    };
    let always = work(StepCache::default().threshold(100.0))?;
    let never = work(StepCache::default().warmup(4))?;
    // Only the last step's input is far from the first's.
    let by_default = work(StepCache::default())?;
    assert!(always < by_default && by_default < never);
    Ok(())
}

#[test]
fn fast_does_less_for_nearly_the_same_picture_and_records_how() -> Result<()> {
    let engine = demo();
    let request = guided(20).size(128, 128);
    let plain = engine.generate(&request)?;
    let fast = engine.generate(&request.clone().fast(true))?;
    assert!(flops(&fast) < 0.75 * flops(&plain));
    assert_psnr_above(fast.image(), plain.image(), 30.0, "fast");
    assert_mentions(
        fast.parameters(0),
        &["Step cache: \"interval=3,", "Guidance interval: \"0,0.7\""],
    );
    assert!(!plain.parameters(0).contains("Step cache"));
    Ok(())
}

#[test]
fn each_picture_of_a_batch_starts_with_an_empty_cache() -> Result<()> {
    let engine = demo();
    let request = guided(5).step_cache(StepCache::default().start(0.0).end(1.0).warmup(0));
    let batch = engine.generate(&request.clone().batch(2))?;
    assert!(batch.images()[1] == generate(&engine, request.seed(2)));
    Ok(())
}

#[test]
fn a_model_that_cannot_cache_while_it_tiles_says_so() {
    let args = "-m sd3 -p moss -W 64 -H 64 --steps 2 --backend cpu --circular --cache-mode auto";
    let printed = Sandbox::with(&["sd3"]).run(args);
    assert_mentions(printed.stderr, &["the step cache has no effect"]);
}

#[test]
fn cfg_applies_only_within_its_interval() {
    let engine = demo();
    let picture = |request| generate(&engine, request);
    let everywhere = picture(guided(4));
    let nowhere = picture(guided(4).guidance(1.0));
    assert!(picture(guided(4).guidance_interval(0.0..1.0)) == everywhere);
    assert!(picture(guided(4).guidance_interval(0.3..0.45)) == nowhere);

    // Where both prompts are the same, CFG changes nothing either.
    let early = picture(
        guided(4)
            .negative_prompt("lava")
            .guidance_interval(0.0..0.5),
    );
    let by_prompt = picture(guided(4).negative_prompt("[lava:red brick wall:2]"));
    assert_psnr_above(&early, &by_prompt, F32_PSNR, "the first half");
    assert!(psnr(&early, &nowhere) < 40.0);
}

#[test]
fn a_repeated_prompt_s_keys_and_values_are_computed_once() -> Result<()> {
    let sandbox = Sandbox::with(&["sd1"]);
    for backend in ["cpu", "candle"] {
        let engine = Engine::builder(sandbox.path("sd1"))
            .backend(backend)
            .build()?;
        let reads_the_prompt = |output: &Output| {
            let mut ops = output.report().ops.iter();
            ops.any(|op| op.name.starts_with("linear [2, 77,"))
        };
        let first = engine.generate(&guided(2))?;
        assert!(reads_the_prompt(&first), "{backend}");
        assert!(!reads_the_prompt(&engine.generate(&guided(2).seed(5))?));
        assert!(generate(&engine, guided(2)) == *first.image());
        assert!(reads_the_prompt(
            &engine.generate(&guided(2).prompt("lava"))?
        ));
        engine.forget_prompts();
        assert!(reads_the_prompt(
            &engine.generate(&guided(2).prompt("lava"))?
        ));
    }
    Ok(())
}

#[test]
fn stable_diffusion_cpp_s_cache_flags_are_translated_or_warned_of() {
    let sandbox = Sandbox::new();
    let base = "-p moss -W 64 -H 64 --steps 2 --backend cpu";
    let flags = "--cache-mode ucache --cache-option threshold=2,reset=0,end=0.8";
    let printed = sandbox.run(&format!("{base} {flags} -o a.png"));
    assert_mentions(printed.stderr, &["reset has no effect"]);
    assert_mentions(
        sandbox.run("info a.png").stdout,
        &["interval=5,threshold=0.16,start=0.15,end=0.8"],
    );
    let printed = sandbox.run(&format!("{base} --fast -o b.png"));
    assert_mentions(printed.stderr, &["fewer than 8 steps"]);

    for (flags, word) in [
        ("--cache-option speed=2", "speed"),
        ("--cache-option warmup=soon", "soon"),
        ("--cache-option threshold=-1", "--cache-option"),
        ("--cache-option start=0.9,end=0.2", "start and end"),
        ("--guidance-interval 0,2", "--guidance-interval"),
        ("--scm-mask 1,2", "--scm-mask"),
    ] {
        sandbox.assert_fails(&format!("{base} {flags}"), &[word]);
    }
}

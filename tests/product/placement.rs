//! Placements and memory budgets on the CPU.

use anyhow::Result;
use rushlight::{Engine, Error, FrameBudget, ModelSource};

use crate::support::{Sandbox, demo, demo_folder, generate, max_vram, quick, tick_until_sampled};

#[test]
fn an_invalid_placement_is_reported_with_its_flag_before_the_model_is_opened() {
    let cases = [
        ("--backend vea=cpu", ["--backend", "vea"]),
        ("--backend te=", ["--backend", "te="]),
        ("--backend diffusion=vulkan9", ["--backend", "vulkan9"]),
        ("--backend cpu&cpu", ["--backend", "twice"]),
        ("--params-backend tape", ["--params-backend", "tape"]),
        (
            "--backend cpu --params-backend te=cuda0",
            ["--params-backend", "te"],
        ),
        ("--max-vram nan", ["--max-vram", "nan"]),
        ("--max-vram 7,5", ["--max-vram", "7,5"]),
        ("--max-vram metal7=4", ["--max-vram", "metal7"]),
    ];
    let sandbox = Sandbox::new();
    for (flags, words) in cases {
        let args = format!("txt2img -p lava -m absent.safetensors {flags}");
        sandbox.assert_fails(&args, &words);
    }
}

#[test]
fn weight_residency_does_not_change_the_image() {
    let sandbox = Sandbox::with(&["sd1", "control-sd1"]);
    let args = "-m sd1 -p moss -W 64 -H 64 --steps 2 --backend cpu \
                --control-net control-sd1 --control-image input.png";
    let expected = sandbox.generate(args);
    for flags in [
        "--stream-layers",
        "--params-backend disk --eager-load",
        "--no-mmap --offload-to-cpu --eager-load",
        "--params-backend controlnet=disk,unet=cpu",
    ] {
        let actual = sandbox.generate(&format!("{args} {flags}"));
        assert!(actual == expected, "{flags}");
    }
}

#[test]
fn without_mmap_the_file_may_be_overwritten() -> Result<()> {
    let sandbox = Sandbox::new();
    sandbox.run(&format!(
        "convert -m {} --type f16 -o model.safetensors",
        demo_folder().display()
    ));
    let engine = Engine::builder(sandbox.path("model.safetensors"))
        .backend("cpu")
        .mmap(false)
        .build()?;
    sandbox.write("model.safetensors", "");
    assert!(generate(&engine, quick("lava")) == generate(&demo(), quick("lava")));
    Ok(())
}

#[test]
fn a_budget_lowered_during_sampling_applies_to_the_decode() -> Result<()> {
    let engine = Engine::builder(ModelSource::demo())
        .backend("cpu")
        .threads(2)
        .build()?;
    let request = quick("sand").size(768, 768).guidance(1.0);
    let unlimited = engine.fit(request.clone()).wait()?;
    assert!(unlimited.vae_tile_size.is_none());

    let mut job = engine.paced(FrameBudget::ticked()).spawn(request.clone());
    tick_until_sampled(&mut job, 0);
    let budget = unlimited.devices[0].peak_bytes - (20 << 20);
    engine.set_max_vram(&max_vram("cpu", budget))?;
    let output = job.wait()?;
    assert!(output.settings().vae_tiled);
    assert!(output.report().fit.vae_tile_size.is_some());

    engine.set_max_vram("cpu=0.01")?;
    let result = engine.generate(&request);
    assert!(matches!(result, Err(Error::DoesNotFit(_))));
    engine.set_max_vram("")?;
    assert!(engine.fit(request).wait()?.vae_tile_size.is_none());
    Ok(())
}

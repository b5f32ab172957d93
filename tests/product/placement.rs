//! Placements and budgets on the CPU, as they run.

use anyhow::Result;
use rushlight::{Engine, Error, ModelSource, Stage};

use crate::support::{Sandbox, demo, demo_folder, draw, quick};

#[test]
fn mistakes_are_refused_by_name_before_a_model_is_opened() {
    let sandbox = Sandbox::new();
    for (flags, words) in [
        ("--backend vea=cpu", ["--backend", "vea"]),
        ("--backend te=", ["--backend", "te="]),
        ("--backend diffusion=vulkan9", ["--backend", "vulkan9"]),
        ("--backend cpu&cpu", ["--backend", "twice"]),
        ("--params-backend tape", ["--params-backend", "tape"]),
        ("--backend cpu --params-backend te=cuda0", ["--params-backend", "te"]),
        ("--max-vram nan", ["--max-vram", "nan"]),
        ("--max-vram 7,5", ["--max-vram", "7,5"]),
        ("--max-vram metal7=4", ["--max-vram", "metal7"]),
    ] {
        sandbox.refuses(&format!("txt2img -p lava -m absent.safetensors {flags}"), &words);
    }
}

#[test]
fn where_weights_are_kept_changes_no_byte() {
    let sandbox = Sandbox::with(&["sd1", "control-sd1"]);
    let line = "-m sd1 -p moss -W 64 -H 64 --steps 2 --control-net control-sd1 --control-image input.png --backend cpu";
    sandbox.run(&format!("{line} -o plain.png"));
    for flags in [
        "--stream-layers",
        "--params-backend disk --eager-load",
        "--no-mmap --offload-to-cpu --eager-load",
        "--params-backend controlnet=disk,unet=cpu",
    ] {
        sandbox.run(&format!("{line} {flags}"));
        assert!(sandbox.picture("output.png") == sandbox.picture("plain.png"), "{flags}");
    }
}

#[test]
fn without_mapping_the_file_may_be_overwritten() -> Result<()> {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("convert -m {} --type f16 -o model.safetensors", demo_folder().display()));
    let engine = Engine::builder(sandbox.path("model.safetensors")).backend("cpu").mmap(false).build()?;
    sandbox.write("model.safetensors", "");
    assert!(draw(&engine, quick("lava")) == draw(&demo(), quick("lava")));
    Ok(())
}

#[test]
fn a_budget_that_falls_during_a_job_holds_for_its_decode() -> Result<()> {
    let (engine, request) = (
        Engine::builder(ModelSource::demo()).backend("cpu").threads(2).build()?,
        quick("sand").size(768, 768).guidance(1.0),
    );
    let roomy = engine.fit(request.clone()).wait()?;
    let mut job = engine.paced(rushlight::FrameBudget::ticked()).spawn(request.clone());
    while job.progress().stage != Stage::Sampling {
        job.tick(std::time::Duration::from_millis(1));
        assert!(job.wait_timeout(std::time::Duration::from_millis(2)).is_none());
    }
    engine.set_max_vram(&format!("cpu={}", (roomy.devices[0].peak_bytes - (20 << 20)) as f64 / f64::from(1 << 30)))?;
    let output = job.wait()?;
    assert!(
        roomy.vae_tile_size.is_none() && output.settings().vae_tiled && output.report().fit.vae_tile_size.is_some()
    );

    engine.set_max_vram("cpu=0.01")?;
    assert!(matches!(engine.generate(&request), Err(Error::DoesNotFit(_))));
    engine.set_max_vram("")?;
    assert!(engine.fit(request).wait()?.vae_tile_size.is_none());
    Ok(())
}

//! Frame budgets. The duration of slices is measured by the benchmark, not here.

use std::time::Duration;

use anyhow::Result;
use rushlight::{Engine, Error, FrameBudget, Progress, Stage};

use crate::support::{Sandbox, demo, generate, quick};

const SLICE: Duration = Duration::from_micros(200);

#[test]
fn slicing_never_changes_the_image() -> Result<()> {
    let sandbox = Sandbox::with(&["klein", "sd3"]);
    let engines = [
        demo(),
        Engine::builder(sandbox.path("klein")).build()?,
        Engine::builder(sandbox.path("sd3")).build()?,
    ];
    for engine in engines {
        let request = quick("red brick wall").image(sandbox.image("input.png"));
        let sliced = engine
            .paced(FrameBudget::share(SLICE, Duration::ZERO))
            .generate(&request)?;
        engine.forget_prompts();
        assert!(sliced.report().slices.len() > 10);
        assert!(*sliced.image() == generate(&engine, request));
    }
    Ok(())
}

#[test]
fn a_ticked_job_runs_one_slice_per_tick_and_can_be_cancelled_between_them() -> Result<()> {
    let engine = demo().paced(FrameBudget::ticked());
    let mut job = engine.spawn(quick("lava"));
    assert!(job.wait_timeout(Duration::from_millis(400)).is_none());
    assert!(matches!(
        job.progress(),
        Progress {
            stage: Stage::Waiting | Stage::EncodingText,
            done: 0,
            ..
        }
    ));
    let mut ticks = 0;
    let output = loop {
        job.tick(SLICE);
        ticks += 1;
        if let Some(result) = job.wait_timeout(Duration::from_millis(1)) {
            break result?;
        }
    };
    assert!((10..=ticks).contains(&output.report().slices.len()));

    let mut job = engine.spawn(quick("sand"));
    assert!(job.wait_timeout(Duration::from_millis(50)).is_none());
    job.cancel();
    assert!(matches!(
        job.wait_timeout(Duration::from_secs(60)),
        Some(Err(Error::Cancelled))
    ));
    // A blocking call does not wait for ticks.
    assert!(generate(&engine, quick("lava")) == *output.image());
    Ok(())
}

#[test]
fn the_benchmark_reports_its_slices() {
    let sandbox = Sandbox::new();
    let command = "bench -W 64 -H 64 --steps 2 --runs 1";
    let paced = sandbox.json(&format!("{command} --frame-budget-ms 1"));
    assert!(paced.get("slice_ms_p99").as_f64().unwrap() > 0.0);
    sandbox.json(command).assert_absent("slice_ms_p99");
    sandbox.assert_fails(
        &format!("{command} --frame-budget-ms 0"),
        &["--frame-budget-ms"],
    );
}

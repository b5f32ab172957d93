//! The frame budget, cancelling and the progress fraction, from loading to saving.

use std::time::Duration;

use anyhow::Result;
use rushlight::{
    Compression, Engine, Error, FrameBudget, Job, MapFormat, ModelSource, Preset, Progress, Stage,
    TextureRequest,
};

use crate::support::{Sandbox, assert_mentions, demo, quick};

const SLICE: Duration = Duration::from_micros(500);
/// Far longer than any phase here takes when it is not held back.
const PAUSE: Duration = Duration::from_millis(600);

/// Ticks a job until `is_reached` or to its end. Gives its result if it has ended.
fn tick_until<T>(
    job: &mut Job<T>,
    mut is_reached: impl FnMut(Progress) -> bool,
) -> Option<rushlight::Result<T>> {
    while !is_reached(job.progress()) {
        job.tick(SLICE);
        if let Some(result) = job.wait_timeout(SLICE) {
            return Some(result);
        }
    }
    job.tick(Duration::ZERO);
    None
}

fn material() -> TextureRequest {
    let request = TextureRequest::new(quick("red brick wall")).size(256);
    request.pack(Preset::Gltf, Compression::Block)
}

#[test]
fn the_last_phases_wait_for_ticks_and_a_cancelled_job_writes_nothing() {
    let engine = demo().paced(FrameBudget::ticked());
    let sandbox = Sandbox::new();
    for (stage, done) in [
        (Stage::MakingMaps, 0),
        (Stage::MakingMaps, 1),
        (Stage::Saving, 0),
    ] {
        let request = material().save_to(sandbox.path("new/wall"), Preset::Gltf, MapFormat::Dds);
        let mut job = engine.spawn_texture(request);
        let is_reached = |now: Progress| (now.stage, now.done) == (stage, done);
        assert!(tick_until(&mut job, is_reached).is_none(), "{stage}");
        assert!(job.wait_timeout(PAUSE).is_none());
        assert!(is_reached(job.progress()));
        job.cancel();
        assert!(matches!(job.wait(), Err(Error::Cancelled)));
        assert!(sandbox.list("").is_empty(), "{stage}");
    }
}

#[test]
fn a_cancel_while_files_are_written_leaves_the_earlier_material() -> Result<()> {
    let engine = demo();
    let sandbox = Sandbox::new();
    let saved = |request: TextureRequest| {
        request.save_to(sandbox.path("wall"), Preset::Gltf, MapFormat::Png)
    };
    engine.texture(&saved(material().size(64)))?;
    let names = sandbox.list("wall");
    let albedo = sandbox.read("wall/albedo.png");

    let mut job = engine
        .paced(FrameBudget::ticked())
        .spawn_texture(saved(material().size(512)));
    assert!(tick_until(&mut job, |_| sandbox.list("wall") != names).is_none());
    job.cancel();
    assert!(matches!(job.wait(), Err(Error::Cancelled)));
    assert_eq!(sandbox.list("wall"), names);
    assert!(sandbox.read("wall/albedo.png") == albedo);
    Ok(())
}

#[test]
fn a_job_saves_what_its_material_does_and_its_fraction_never_falls() -> Result<()> {
    let engine = demo().paced(FrameBudget::ticked());
    let sandbox = Sandbox::new();
    let request = material().save_to(sandbox.path("job"), Preset::Unity, MapFormat::Ktx2);
    let mut job = engine.spawn_texture(request);
    let mut fractions = Vec::new();
    let record = |now: Progress| {
        fractions.push(now.fraction);
        false
    };
    let material = tick_until(&mut job, record).unwrap()?;
    assert!(fractions.is_sorted() && fractions[0] == 0.0);
    fractions.dedup();
    assert!(fractions.len() > 20);
    assert_eq!(job.progress().fraction, 1.0);

    material.save(sandbox.path("host"), Preset::Unity, MapFormat::Ktx2)?;
    assert_eq!(material.files.len(), sandbox.list("host").len());
    for name in sandbox.list("host") {
        assert!(sandbox.read(&format!("job/{name}")) == sandbox.read(&format!("host/{name}")));
    }
    Ok(())
}

#[test]
fn a_folder_that_cannot_be_written_fails_before_any_sampling() {
    let sandbox = Sandbox::new();
    sandbox.write("wall/albedo.png", "the user's own");
    let request = material().save_to(sandbox.path("wall"), Preset::Gltf, MapFormat::Png);
    let mut job = demo().spawn_texture(request);
    let error = job
        .wait_timeout(Duration::from_secs(60))
        .unwrap()
        .unwrap_err();
    assert_mentions(error, &["albedo.png"]);
    assert_eq!(job.progress().stage, Stage::Waiting);
}

#[test]
fn loading_waits_for_ticks() -> Result<()> {
    let builder = Engine::builder(ModelSource::demo()).backend("cpu");
    let mut job = builder.paced(FrameBudget::ticked()).spawn();
    let has_begun = |now: Progress| now.stage == Stage::Loading && now.done > 0;
    assert!(tick_until(&mut job, has_begun).is_none());
    assert!(job.wait_timeout(PAUSE).is_none());
    assert!(job.progress().fraction < 0.9);
    let engine = tick_until(&mut job, |_| false).unwrap()?;
    assert_eq!(engine.model().hash, demo().model().hash);
    // Its own jobs are not held back.
    let mut job = engine.spawn(quick("lava"));
    assert!(job.wait_timeout(Duration::from_secs(60)).is_some());
    Ok(())
}

//! Video through the API: frame counts, loops, tiles, streaming, and limits.

use std::sync::mpsc;
use std::time::Duration;

use rushlight::image::{DynamicImage, RgbImage};
use rushlight::{
    Engine, EngineBuilder, Error, FrameBudget, Request, Stage, TemporalTiling, Tiling, WeightType,
};

use crate::support::{Sandbox, assert_mentions, assert_psnr_above, demo, psnr, quick};

fn builder(sandbox: &Sandbox, model: &str) -> EngineBuilder {
    Engine::builder(sandbox.path(model))
        .backend("cpu")
        .weight_type(WeightType::F32)
}

fn engine(model: &str) -> (Sandbox, Engine) {
    let sandbox = Sandbox::with(&[model]);
    let engine = builder(&sandbox, model).build().unwrap();
    (sandbox, engine)
}

fn request(frames: u32) -> Request {
    quick("a fox").guidance(1.0).frames(frames)
}

#[track_caller]
fn frames(engine: &Engine, request: &Request) -> Vec<DynamicImage> {
    let video = engine.video(request).unwrap();
    let count = video.frames.len() as u32;
    for (index, frame) in (0..).zip(&video.frames) {
        assert_eq!((frame.index, frame.count), (index, count));
    }
    video
        .frames
        .into_iter()
        .map(|frame| frame.image.into())
        .collect()
}

#[test]
fn any_count_of_frames_is_the_start_of_the_next_that_the_model_makes() {
    for (model, asked, made) in [("wan", 6, 9), ("ltx-0.9.5", 12, 17)] {
        let (_sandbox, engine) = engine(model);
        assert!(
            frames(&engine, &request(asked)) == frames(&engine, &request(made))[..asked as usize]
        );
    }
}

#[test]
fn a_picture_is_a_video_of_one_frame() {
    let (_sandbox, engine) = engine("wan");
    let picture = engine.generate(&quick("a fox").guidance(1.0)).unwrap();
    assert!(frames(&engine, &request(1)) == [picture.image().clone()]);
}

#[test]
fn a_loop_ends_on_the_frame_that_came_before_its_first() {
    let (_sandbox, engine) = engine("wan");
    // A quarter of the 16 is faded, so 20 are needed.
    let plain = frames(&engine, &request(21));
    let looping = frames(&engine, &request(16).looping(true));
    assert!(looping[..12] == plain[4..16]);
    assert!(looping[15] == plain[3]);
    let (head, tail) = (plain[1].to_rgb8(), plain[17].to_rgb8());
    let mean = head.iter().zip(tail.iter()).map(|(&a, &b)| a.midpoint(b));
    let mean = RgbImage::from_vec(64, 64, mean.collect()).unwrap();
    assert_psnr_above(
        &looping[13],
        &mean.into(),
        48.0,
        "half way through the fade",
    );
}

#[test]
fn temporal_tiles_change_a_video_only_from_their_first_border() {
    let (sandbox, whole) = engine("ltx-0.9.5");
    let expected = frames(&whole, &request(73));
    let tiled = |tiling| {
        let engine = builder(&sandbox, "ltx-0.9.5")
            .temporal_tiling(tiling)
            .build()
            .unwrap();
        frames(&engine, &request(73))
    };
    assert!(tiled(TemporalTiling::default().frames(9)) == expected);

    let short = tiled(TemporalTiling::default().frames(6).overlap(2));
    assert_eq!(short.len(), expected.len());
    assert!(short != expected);
    for (index, frame) in short.iter().enumerate() {
        // Frames of random weights have little in common, so each must be nearest to its own.
        let nearest = (0..73)
            .max_by(|&a, &b| psnr(frame, &expected[a]).total_cmp(&psnr(frame, &expected[b])));
        assert_eq!(nearest, Some(index));
    }
}

#[test]
fn spatial_tiles_serve_video_with_temporal_ones_and_without() {
    let (sandbox, whole) = engine("wan");
    let request = request(33).size(256, 64);
    let expected = frames(&whole, &request);
    let spatial = builder(&sandbox, "wan").vae_tiling(Tiling::default().size(20, 20));
    for builder in [
        spatial.clone(),
        spatial.temporal_tiling(TemporalTiling::default().frames(5).overlap(2)),
    ] {
        let tiled = frames(&builder.build().unwrap(), &request);
        assert_eq!(tiled.len(), expected.len());
        assert!(tiled != expected);
        for (index, frame) in tiled.iter().enumerate() {
            let nearest = (0..33)
                .max_by(|&a, &b| psnr(frame, &expected[a]).total_cmp(&psnr(frame, &expected[b])));
            assert_eq!(nearest, Some(index));
        }
        // Its first frames are in the first tile of time, where only attention sees the difference.
        assert_psnr_above(&tiled[1], &expected[1], 20.0, "a tiled frame");
    }
}

#[test]
fn frames_arrive_while_decoding_goes_on_and_an_error_stops_it() {
    let (_sandbox, engine) = engine("wan");
    let (sender, frames) = mpsc::sync_channel(0);
    let job = engine.stream_video(request(33), move |frame| {
        sender.send(frame).map_err(|_| Error::Cancelled)
    });
    assert_eq!(frames.recv().unwrap().index, 0);
    let progress = job.progress();
    assert_eq!((progress.stage, progress.total), (Stage::Decoding, 9));
    assert!(progress.done <= 2, "{progress:?}");
    drop(frames);
    assert!(matches!(job.wait(), Err(Error::Cancelled)));
}

#[test]
fn a_video_takes_ticks_previews_and_a_cancel() {
    let (_sandbox, engine) = engine("wan");
    let expected = frames(&engine, &request(9));
    let paced = engine.paced(FrameBudget::ticked());
    let mut job = paced.spawn_video(request(9).previews(true));
    assert!(job.wait_timeout(Duration::from_millis(100)).is_none());
    let mut preview = None;
    let video = loop {
        job.tick(Duration::from_millis(2));
        let result = job.wait_timeout(Duration::from_millis(2));
        preview = job.preview().or(preview);
        if let Some(video) = result {
            break video.unwrap();
        }
    };
    assert_eq!(preview.unwrap().dimensions(), (64, 64));
    assert!(
        video
            .frames
            .into_iter()
            .map(|frame| DynamicImage::from(frame.image))
            .eq(expected)
    );

    let job = paced.spawn_video(request(9));
    job.cancel();
    assert!(matches!(job.wait(), Err(Error::Cancelled)));
}

#[test]
fn what_is_past_a_limit_or_for_another_model_is_refused_by_name() {
    let (_sandbox, engine) = engine("wan");
    let picture = RgbImage::new(8, 8);
    for (request, words) in [
        (request(1025), ["video_frames", "1024"]),
        (request(0), ["video_frames", "1024"]),
        (request(9).fps(121), ["fps", "120"]),
        (request(9).size(4112, 64), ["width", "4096"]),
        (
            request(1000).size(4096, 4096),
            ["video_frames", "64 frames"],
        ),
        (request(9).batch(2), ["batch", "one video"]),
        (
            request(9).image(picture.clone()),
            ["init_img", "no picture to start from"],
        ),
        (
            request(9).end_image(picture),
            ["end_img", "no picture to end on"],
        ),
    ] {
        assert_mentions(engine.video(&request).unwrap_err(), &words);
    }
    assert_mentions(demo().video(&request(9)).unwrap_err(), &["makes no video"]);
    for (pairs, word) in [
        ("temporal_tile_size=4", "temporal_tile_size"),
        ("temporal_tile_frames=x", "temporal_tile_frames"),
        (
            "temporal_tile_frames=2,temporal_tile_overlap=2",
            "temporal_tile_overlap",
        ),
    ] {
        assert_mentions(pairs.parse::<TemporalTiling>().unwrap_err(), &[word]);
    }
}

//! What `rushlight video` writes, read back by decoders that are not the encoders' own code.

use std::io::Cursor;
use std::time::Duration;

use rushlight::image::codecs::gif::GifDecoder;
use rushlight::image::codecs::png::PngDecoder;
use rushlight::image::codecs::webp::WebPDecoder;
use rushlight::image::{AnimationDecoder, DynamicImage};
use serde_json::Value;

use crate::support::{Sandbox, assert_mentions, assert_psnr_above};

const VIDEO: &str =
    "video -m wan -p fox -W 48 -H 32 --steps 1 --cfg-scale 1 --video-frames 7 --fps 12";

/// A sandbox, and the frames that every format must hold.
fn numbered_frames() -> (Sandbox, Vec<DynamicImage>) {
    let sandbox = Sandbox::with(&["wan"]);
    sandbox.run(&format!("{VIDEO} -o frame_%03d.png"));
    let frames = Vec::from_iter((0..7).map(|index| sandbox.image(&format!("frame_00{index}.png"))));
    (sandbox, frames)
}

#[track_caller]
fn assert_animation<'a>(
    decoder: impl AnimationDecoder<'a>,
    expected: &[DynamicImage],
    min_psnr: f64,
) {
    let frames = decoder.into_frames().collect_frames().unwrap();
    assert_eq!(frames.len(), expected.len());
    let length: Duration = frames
        .iter()
        .map(|frame| Duration::from(frame.delay()))
        .sum();
    assert!(
        (length.as_secs_f64() - 7.0 / 12.0).abs() < 0.006,
        "{length:?}"
    );
    for (frame, expected) in frames.into_iter().zip(expected) {
        assert_psnr_above(&frame.into_buffer().into(), expected, min_psnr, "a frame");
    }
}

#[test]
fn animations_hold_each_frame_for_its_time() {
    const LOSSLESS: f64 = f64::MAX;
    // 256 colours for noise leave about three bits of each channel.
    const PALETTED: f64 = 20.0;
    let (sandbox, expected) = numbered_frames();
    let written = |flags: &str, name: &str| {
        sandbox.run(&format!("{VIDEO} {flags}"));
        Cursor::new(sandbox.read(name))
    };
    assert_animation(
        WebPDecoder::new(written("", "output.webp")).unwrap(),
        &expected,
        LOSSLESS,
    );
    assert!(written("", "output-2.webp").into_inner() == sandbox.read("output.webp"));
    assert_animation(
        GifDecoder::new(written("-o a.gif", "a.gif")).unwrap(),
        &expected,
        PALETTED,
    );
    assert_animation(
        PngDecoder::new(written("-o a.png", "a.png"))
            .unwrap()
            .apng()
            .unwrap(),
        &expected,
        LOSSLESS,
    );
    assert_mentions(sandbox.run("info a.png").stdout, &["fox", "Seed: 42"]);
}

#[test]
fn y4m_on_standard_output_is_limited_range_bt601() {
    let (sandbox, expected) = numbered_frames();
    let stream = sandbox
        .command(&format!("{VIDEO} -o -"))
        .output()
        .unwrap()
        .stdout;
    let header_len = stream.iter().position(|&byte| byte == b'\n').unwrap() + 1;
    let (header, frames) = stream.split_at(header_len);
    assert_mentions(
        String::from_utf8_lossy(header),
        &["YUV4MPEG2 W48 H32 F12:1", "C444"],
    );
    let area = 48 * 32;
    assert_eq!(frames.len(), 7 * (6 + 3 * area));
    for (frame, expected) in frames.chunks(6 + 3 * area).zip(expected) {
        let planes = frame.strip_prefix(b"FRAME\n").unwrap();
        for (index, pixel) in expected.into_rgb8().pixels().enumerate() {
            let y = 1.164 * (f32::from(planes[index]) - 16.0);
            let [u, v] = [1, 2].map(|plane| f32::from(planes[plane * area + index]) - 128.0);
            let decoded = [y + 1.596 * v, y - 0.392 * u - 0.813 * v, y + 2.017 * u];
            for (decoded, level) in decoded.into_iter().zip(pixel.0) {
                assert!(
                    (decoded - f32::from(level)).abs() < 2.0,
                    "{decoded} for {level}"
                );
            }
        }
    }
}

#[test]
fn a_flipbooks_table_finds_each_frame() {
    let (sandbox, expected) = numbered_frames();
    sandbox.run(&format!("{VIDEO} --flipbook -o fire.png"));
    let table: Value = serde_json::from_slice(&sandbox.read("fire.json")).unwrap();
    assert_eq!(table["meta"]["fps"], 12);
    let atlas = sandbox.image(table["meta"]["image"].as_str().unwrap());
    assert_eq!((atlas.width(), atlas.height()), (96, 128));
    let found = table["frames"].as_array().unwrap().iter().map(|entry| {
        let [x, y, w, h] =
            ["x", "y", "w", "h"].map(|key| entry["frame"][key].as_u64().unwrap() as u32);
        atlas.crop_imm(x, y, w, h)
    });
    assert!(found.eq(expected));
}

#[test]
fn stable_diffusion_cpps_mode_makes_the_same_video() {
    let (sandbox, expected) = numbered_frames();
    sandbox.run(&format!(
        "{} -o %d.png",
        VIDEO.replace("video -m", "-M vid_gen -m")
    ));
    assert!(sandbox.image("6.png") == expected[6]);
}

#[test]
fn a_refusal_leaves_an_earlier_file_as_it_was() {
    let sandbox = Sandbox::with(&["wan"]);
    sandbox.write("out/a.gif", "earlier");
    for (flags, words) in [
        ("-o out/a.gif --fps 60", ["GIF", "50"]),
        ("-o out/a.gif --video-frames 2000", ["video", "1024"]),
        (
            "-o out/a.gif --extra-tiling-args frames=2",
            ["frames", "temporal_tile_frames"],
        ),
        ("-o out/a.mp4", ["extension", "ffmpeg"]),
        (
            "-o out/a.png --flipbook -W 2048 -H 2048 --video-frames 100",
            ["flipbook", "16384"],
        ),
    ] {
        sandbox.assert_fails(&format!("{VIDEO} {flags}"), &words);
    }
    assert_eq!(sandbox.list("out"), ["a.gif"]);
    assert_eq!(sandbox.read("out/a.gif"), b"earlier");
    sandbox.assert_fails("video -p fox", &["Wan or LTX-Video"]);
    sandbox.assert_fails(
        "txt2img -m wan -p fox --video-frames 9",
        &["rushlight video"],
    );
}

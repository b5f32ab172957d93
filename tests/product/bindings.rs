//! `sd.hpp` and the C# binding. Their pixels must be the ones that the Rust API gives.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use rushlight::image::{EncodableLayout, Rgb, RgbImage};
use rushlight::{Compression, Engine, Preset, Request, Sampler, Scheduler, TextureRequest};

use crate::c_hosts::{compile, guid, host_command, repository};
use crate::support::{Sandbox, assert_mentions, assert_success, demo, generate, quick};

type RunCase = fn(&Sandbox, &str);

/// Runs one case of `tests/nvigi/wrapper.cpp`.
fn run_cpp(sandbox: &Sandbox, case: &str) {
    const FLAGS: [&str; 3] = ["-Wextra", "-pedantic", "-lrushlight"];
    static HOST: LazyLock<PathBuf> = LazyLock::new(|| compile("tests/nvigi/wrapper.cpp", &FLAGS));
    assert_success(host_command(sandbox, &HOST).arg(case).output().unwrap());
}

/// Runs one case of `tests/nvigi/Binding.cs`.
fn run_csharp(sandbox: &Sandbox, case: &str) {
    let program = sandbox.path("Binding.exe");
    let compiled = Command::new("mcs")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["-langversion:7", "-warnaserror", "tests/nvigi/Binding.cs"])
        .arg("-recurse:integrations/unity/Runtime/Binding/*.cs")
        .arg(format!("-out:{}", program.display()))
        .output();
    assert_success(compiled.unwrap());
    // Cargo has put the shared library's folder in LD_LIBRARY_PATH.
    let mut mono = host_command(sandbox, Path::new("mono"));
    assert_success(mono.arg(program).arg(case).output().unwrap());
}

macro_rules! in_both_languages {
    ($($check:ident,)*) => {
        mod cpp {$(
            #[test]
            fn $check() {
                super::$check(super::run_cpp);
            }
        )*}
        mod csharp {$(
            #[test]
            #[ignore = "needs Mono"]
            fn $check() {
                super::$check(super::run_csharp);
            }
        )*}
    };
}

in_both_languages! {
    masks_variations_and_seeds_match_the_rust_api,
    a_job_takes_adapters_and_gives_previews,
    a_material_has_every_map_and_texture_in_memory,
    a_video_has_every_frame,
    errors_carry_their_message_even_from_the_background,
    a_job_waits_for_ticks_and_a_cancel_says_whether_it_stopped_it,
    an_instance_is_planned_without_loading_it,
}

fn add_card(sandbox: &Sandbox, flags: &str) {
    sandbox.run(&format!("card -o models --guid {} {flags}", guid('C')));
}

/// The hosts' quick request.
fn bricks() -> Request {
    quick("red brick wall").guidance(1.0)
}

fn corner_mask() -> RgbImage {
    RgbImage::from_fn(64, 64, |x, y| Rgb([255 * u8::from(x < 32 && y < 32); 3]))
}

#[track_caller]
fn assert_saved(sandbox: &Sandbox, name: &str, expected: &[u8]) {
    let saved = sandbox.read(&format!("{name}.raw"));
    assert!(saved == expected, "{name} differs");
}

fn masks_variations_and_seeds_match_the_rust_api(run_case: RunCase) {
    let sandbox = repository(&[]);
    run_case(&sandbox, "options");

    let engine = demo();
    let lava = Request::new("lava").steps(2).seed(1).guidance(1.0);
    let lava = lava.image(generate(&engine, bricks())).strength(0.6);
    let masked = lava.clone().mask(corner_mask());
    let varied = bricks().variation_seed(8).variation_strength(0.3);
    let sampled = bricks()
        .sampler(Sampler::Dpmpp2m)
        .scheduler(Scheduler::Karras);
    let cases = [
        ("masked", masked.clone().mask_blur(2.0).invert_mask(true)),
        ("only_masked", masked.only_masked(4).size(64, 64)),
        ("outpainted", lava.outpaint([8, 0, 16, 24])),
        (
            "circular",
            sampled.steps(8).fast(true).circular(true, false),
        ),
        ("second_variation", varied),
    ];
    for (name, request) in cases {
        assert_saved(&sandbox, name, generate(&engine, request).as_bytes());
    }
}

fn a_job_takes_adapters_and_gives_previews(run_case: RunCase) {
    let sandbox = repository(&["sd1", "control-sd1", "taesd", "lora-sd1"]);
    add_card(&sandbox, "-m sd1 --control-net control-sd1 --taesd taesd");
    run_case(&sandbox, "adapters");

    let builder = Engine::builder(sandbox.path("sd1"))
        .control_net(sandbox.path("control-sd1"))
        .taesd(sandbox.path("taesd"));
    let request = bricks()
        .lora(sandbox.path("lora-sd1/style.safetensors"), 0.5)
        .control_image(corner_mask())
        .control_strength(0.7);
    let expected = generate(&builder.build().unwrap(), request);
    assert_saved(&sandbox, "adapted", expected.as_bytes());
}

fn a_material_has_every_map_and_texture_in_memory(run_case: RunCase) {
    let sandbox = repository(&[]);
    run_case(&sandbox, "material");

    let request = TextureRequest::new(bricks()).pack(Preset::Unreal, Compression::Block);
    let material = demo().texture(&request).unwrap();
    let textures = material.textures.as_ref().unwrap();
    let maps: [(&str, &[u8]); 11] = [
        ("picture", &material.picture),
        ("albedo", &material.albedo),
        ("normal", &material.normal),
        ("roughness", &material.roughness),
        ("metallic", &material.metallic),
        ("occlusion", &material.occlusion),
        ("height", material.height.as_bytes()),
        ("albedo_texture", &textures.albedo.data),
        ("normal_texture", &textures.normal.data),
        ("packed_texture", &textures.packed.data),
        ("height_texture", &textures.height.data),
    ];
    for (name, expected) in maps {
        assert_saved(&sandbox, name, expected);
    }

    let files = String::from_utf8(sandbox.read("files.txt")).unwrap();
    assert_mentions(&files, &["T_Wall_", ".dds"]);
    assert!(files.lines().all(|file| sandbox.path(file).exists()));
}

fn a_video_has_every_frame(run_case: RunCase) {
    let sandbox = repository(&["ltx-0.9.5"]);
    add_card(&sandbox, "-m ltx-0.9.5");
    run_case(&sandbox, "video");

    let engine = Engine::builder(sandbox.path("ltx-0.9.5")).build().unwrap();
    let request = bricks().frames(9).fps(12).image(corner_mask());
    let frames = engine.video(&request).unwrap().frames.into_iter();
    let pixels: Vec<u8> = frames.flat_map(|frame| frame.image.into_raw()).collect();
    assert_saved(&sandbox, "video", &pixels);
}

fn errors_carry_their_message_even_from_the_background(run_case: RunCase) {
    let sandbox = repository(&["vit"]);
    let filter = r#"{"classifier": "vit", "words": ["lava"], "threshold": 1e-9}"#;
    sandbox.write("filter.json", filter);
    add_card(&sandbox, "--filter filter.json");
    run_case(&sandbox, "errors");
}

fn a_job_waits_for_ticks_and_a_cancel_says_whether_it_stopped_it(run_case: RunCase) {
    run_case(&repository(&[]), "ticks_and_cancels");
}

fn an_instance_is_planned_without_loading_it(run_case: RunCase) {
    run_case(&repository(&[]), "planning");
}

#[test]
fn sd_hpp_copies_a_large_result_over_several_polls() {
    run_cpp(&repository(&[]), "large_results");
}

#[test]
fn sd_hpp_generates_with_a_plugin_that_lacks_the_extensions_and_refuses_their_options() {
    run_cpp(&repository(&[]), "without_extensions");
}

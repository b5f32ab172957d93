//! The C ABI, as C and C++ hosts use it. Their images must be the ones that the Rust API gives.

use std::process::Command;

use rushlight::image::{DynamicImage, GrayImage, Rgb, RgbImage, RgbaImage};
use rushlight::{
    Compression, Engine, MaterialRequest, ModelSource, Preset, Request, TemporalTiling,
    TextureRequest, Tiling,
};

use crate::c_hosts::{case_command, compile, guid, host_command, repository};
use crate::support::{Printed, Sandbox, assert_mentions, assert_success, demo, generate, quick};

/// The prompt of `Job` in `host.hpp`.
const PROMPT: &str = "red brick wall";

/// In the order of `SDSampleMethod`.
const SAMPLERS: [&str; 18] = [
    "euler",
    "euler_a",
    "heun",
    "dpm2",
    "dpm++2s_a",
    "dpm++2m",
    "dpm++2mv2",
    "ipndm",
    "ipndm_v",
    "lcm",
    "ddim_trailing",
    "tcd",
    "res_multistep",
    "res_2s",
    "er_sde",
    "euler_cfg_pp",
    "euler_a_cfg_pp",
    "euler_ge",
];

/// In the order of `SDScheduler`.
const SCHEDULERS: [&str; 16] = [
    "discrete",
    "karras",
    "exponential",
    "ays",
    "gits",
    "sgm_uniform",
    "simple",
    "smoothstep",
    "kl_optimal",
    "lcm",
    "bong_tangent",
    "ltx2",
    "logit_normal",
    "flux2",
    "flux",
    "beta",
];

/// The schedulers that the demo model may reject.
const FLOW_SCHEDULERS: [&str; 4] = ["ltx2", "logit_normal", "flux2", "flux"];

/// Runs a command that must succeed.
#[track_caller]
fn run(command: &mut Command) -> Printed {
    assert_success(command.output().unwrap())
}

#[track_caller]
fn run_case(sandbox: &Sandbox, case: &str) -> Printed {
    run(&mut case_command(sandbox, case))
}

/// The request of `Job` in `host.hpp`.
fn job_request(prompt: &str) -> Request {
    quick(prompt).guidance(1.0)
}

/// The bytes of `TestImage` in `host.hpp`.
fn test_pixels(length: u32) -> Vec<u8> {
    (0..length).map(|index| (7 * index) as u8).collect()
}

fn test_rgb(width: u32, height: u32) -> RgbImage {
    RgbImage::from_raw(width, height, test_pixels(width * height * 3)).unwrap()
}

fn test_rgba(width: u32, height: u32) -> RgbaImage {
    RgbaImage::from_raw(width, height, test_pixels(width * height * 4)).unwrap()
}

fn gray_to_rgb(map: GrayImage) -> DynamicImage {
    DynamicImage::from(map).into_rgb8().into()
}

/// The pixels that a host wrote to `<name>.raw`.
#[track_caller]
fn host_pixels(sandbox: &Sandbox, name: &str) -> Vec<u8> {
    std::fs::read(sandbox.path(&format!("{name}.raw"))).expect(name)
}

#[track_caller]
fn assert_host_wrote(sandbox: &Sandbox, name: &str, expected: &DynamicImage) {
    let pixels = host_pixels(sandbox, name);
    assert!(pixels == expected.as_bytes(), "{name} differs");
}

#[track_caller]
fn assert_host_generated(sandbox: &Sandbox, name: &str, engine: &Engine, request: Request) {
    assert_host_wrote(sandbox, name, &generate(engine, request));
}

/// A GPU rounds differently, so its image is compared with the CPU's by PSNR.
#[cfg(any(feature = "wgpu", all(feature = "cuda", target_arch = "x86_64")))]
#[track_caller]
fn assert_close_to_cpu(sandbox: &Sandbox, name: &str) {
    let image = RgbImage::from_raw(64, 64, host_pixels(sandbox, name)).unwrap();
    let expected = generate(&demo(), job_request(PROMPT));
    let psnr = crate::support::psnr(&image.into(), &expected);
    assert!(psnr > 45.0, "{name}: {psnr} dB");
}

/// Tests that are wholly in `tests/nvigi`, under the same names.
macro_rules! host_cases {
    ($($case:ident,)*) => {$(
        #[test]
        fn $case() {
            run_case(&repository(&[]), stringify!($case));
        }
    )*};
}

host_cases! {
    core_calls,
    model_cards,
    instances,
    invalid_evaluations,
    batches,
    output_buffers,
    polling,
    cancelling,
    placement,
    frame_budgets,
    scheduling_modes,
    job_status,
    last_error,
    clock_seeds,
    batch_progress,
    paced_loading,
    cancelling_a_material,
    a_saved_material_outruns_a_cancel,
}

#[test]
fn the_log_goes_to_the_callback_a_file_and_the_console() {
    let stderr = run_case(&repository(&[]), "logging").stderr;
    assert_eq!(stderr.matches("is the NVIGI core").count(), 1);
}

#[test]
fn each_parameter_matches_its_counterpart_in_the_rust_api() {
    let sandbox = repository(&[]);
    run_case(&sandbox, "parameters");
    let engine = demo();
    check_text_to_image(&sandbox, &engine);
    check_image_to_image(&sandbox, &engine);
    check_variations_and_mask_options(&sandbox, &engine);
    check_samplers_and_schedulers(&sandbox, &engine);
    check_vae_tiling(&sandbox);
    check_material_maps(&sandbox);
}

fn check_text_to_image(sandbox: &Sandbox, engine: &Engine) {
    let guided = job_request(PROMPT)
        .negative_prompt("lava")
        .guidance(4.0)
        .clip_skip(2)
        .seed(-5i64 as u64);
    let cases = [
        ("defaults", job_request(PROMPT).steps(4)),
        ("guided", guided),
        ("empty", job_request("")),
        ("unterminated", job_request("red brick")),
        ("literal", job_request("(lava:2) <lora:x>").literal(true)),
    ];
    for (name, request) in cases {
        assert_host_generated(sandbox, name, engine, request);
    }
}

fn check_image_to_image(sandbox: &Sandbox, engine: &Engine) {
    let request = Request::new(PROMPT)
        .steps(2)
        .seed(1)
        .guidance(1.0)
        .strength(0.6);
    let from_rgb = request.clone().image(test_rgb(61, 40));
    let from_rgba = request.image(test_rgba(61, 40));
    let cases = [
        ("img2img", from_rgb),
        ("unchanged", from_rgba.clone().strength(0.0)),
        ("masked", from_rgba.mask(test_rgb(61, 40))),
        ("empty_input", job_request(PROMPT)),
    ];
    for (name, request) in cases {
        assert_host_generated(sandbox, name, engine, request);
    }
}

fn check_variations_and_mask_options(sandbox: &Sandbox, engine: &Engine) {
    let varied = job_request(PROMPT)
        .variation_seed(6)
        .variation_strength(0.3);
    let from_picture = Request::new(PROMPT)
        .steps(2)
        .seed(1)
        .guidance(1.0)
        .strength(0.6)
        .image(test_rgb(61, 40));
    let top_rows = RgbImage::from_fn(61, 40, |_, y| Rgb([if y < 10 { 255 } else { 0 }; 3]));
    let masked = from_picture.clone().mask(top_rows);
    let cases = [
        ("varied", varied),
        ("version_1", job_request(PROMPT).seed(2)),
        ("fast", job_request(PROMPT).steps(8).fast(true)),
        ("inverted", masked.clone().mask_blur(2.0).invert_mask(true)),
        ("only_masked", masked.only_masked(4).size(64, 64)),
        ("outpainted", from_picture.outpaint([1, 2, 10, 20])),
    ];
    for (name, request) in cases {
        assert_host_generated(sandbox, name, engine, request);
    }
}

fn check_samplers_and_schedulers(sandbox: &Sandbox, engine: &Engine) {
    let base = job_request(PROMPT).steps(4);
    for (number, sampler) in SAMPLERS.iter().enumerate() {
        let request = base.clone().sampler(sampler.parse().unwrap());
        assert_host_generated(sandbox, &format!("sampler{number}"), engine, request);
    }
    for (number, scheduler) in SCHEDULERS.iter().enumerate() {
        let name = format!("scheduler{number}");
        let request = base.clone().scheduler(scheduler.parse().unwrap());
        if engine.check(&request).is_ok() {
            assert_host_generated(sandbox, &name, engine, request);
        } else {
            assert!(FLOW_SCHEDULERS.contains(scheduler), "{scheduler}");
            let host_accepted = sandbox.path(&format!("{name}.raw")).exists();
            assert!(!host_accepted, "{scheduler}");
        }
    }
}

fn check_vae_tiling(sandbox: &Sandbox) {
    let tiling = Tiling::default().size(16, 16).relative_size(0.0, 0.5);
    let builder = Engine::builder(ModelSource::demo()).vae_tiling(tiling);
    let request = job_request(PROMPT).size(250, 128);
    assert_host_generated(sandbox, "tiled", &builder.build().unwrap(), request);
}

fn check_material_maps(sandbox: &Sandbox) {
    let engine = Engine::builder(ModelSource::demo_materials())
        .build()
        .unwrap();
    let request = MaterialRequest::new(test_rgba(61, 40))
        .processing_size(64, 64)
        .steps(2)
        .seed(1);
    let maps = engine.materials(&request).unwrap();
    assert_host_wrote(sandbox, "albedo", &maps.albedo);
    assert_host_wrote(sandbox, "roughness", &gray_to_rgb(maps.roughness));
    assert_host_wrote(sandbox, "metallic", &gray_to_rgb(maps.metallic));
}

#[test]
fn a_model_card_names_every_part_and_a_request_every_adapter() {
    let sandbox = repository(&["sd1", "control-sd1", "taesd", "lora-sd1", "klein"]);
    let add_sd1 = format!("card -o models --guid {}", guid('C'));
    let add_klein = format!("card -o models --guid {}", guid('D'));
    sandbox.run(&format!(
        "{add_sd1} -m sd1 --control-net control-sd1 --taesd taesd"
    ));
    sandbox.run(&format!("{add_klein} -m klein"));
    run_case(&sandbox, "adapters");

    let sd1 = Engine::builder(sandbox.path("sd1"))
        .control_net(sandbox.path("control-sd1"))
        .taesd(sandbox.path("taesd"))
        .build()
        .unwrap();
    let adapted = job_request(PROMPT)
        .lora(sandbox.path("lora-sd1/style.safetensors"), 0.5)
        .control_image(test_rgb(64, 64))
        .control_strength(0.7);
    assert_host_generated(&sandbox, "adapted", &sd1, adapted);

    let klein = Engine::builder(sandbox.path("klein")).build().unwrap();
    let edited = job_request(PROMPT).reference(test_rgb(64, 64));
    assert_host_generated(&sandbox, "edited", &klein, edited);

    let plugin_folder = sandbox.path("models/nvigi.plugin.sd.ggml");
    let klein_card = plugin_folder
        .join(guid('D'))
        .join("nvigi.model.config.json");
    let klein_card = std::fs::read_to_string(klein_card).unwrap();
    assert_mentions(klein_card, &[r#""reference_image_editing": true"#]);

    // A command that fails leaves no folder behind.
    sandbox.assert_fails(&add_sd1, &["already there"]);
    sandbox.assert_fails("card -o models -m input.png", &["not a model"]);
    assert_eq!(plugin_folder.read_dir().unwrap().count(), 4);
}

#[test]
fn the_library_serves_as_a_plugin_under_another_core() {
    let sandbox = repository(&[]);
    run_case(&sandbox, "plugin_role");
    assert_host_generated(&sandbox, "plugin", &demo(), job_request(PROMPT));
}

#[cfg(all(feature = "cuda", target_arch = "x86_64"))]
#[test]
fn the_cuda_plugin_runs_or_says_why_not() {
    let sandbox = repository(&[]);
    let cases = [
        ("cuda_old_driver", "old-driver"),
        ("cuda_plugin", ""),
        ("cuda_shared_context", "two-gpus"),
        ("cuda_plugin_role", ""),
    ];
    for (case, emulator_options) in cases {
        let mut command = case_command(&sandbox, case);
        crate::cuda::launcher::use_emulator(&mut command, emulator_options);
        run(&mut command);
    }
    assert_close_to_cpu(&sandbox, "cuda");
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs a Vulkan adapter, with Vulkan's headers and validation layer"]
fn a_vulkan_host_shares_its_device_without_validation_errors() {
    let program = compile("tests/nvigi/vulkan_host.cpp", &["-ldl", "-lvulkan"]);
    let sandbox = repository(&[]);
    run(&mut host_command(&sandbox, &program));
    assert_close_to_cpu(&sandbox, "vulkan");
}

#[test]
fn one_call_generates_a_material_and_a_model_card_may_have_baked_prompts() {
    let sandbox = repository(&[]);
    sandbox.run("bake -p red+brick+wall -o models/baked.safetensors");
    run_case(&sandbox, "texture_and_baked");

    let engine = Engine::builder(ModelSource::demo())
        .materials_model(ModelSource::demo_materials())
        .build()
        .unwrap();
    let request = TextureRequest::new(job_request(PROMPT));
    let albedo = engine.texture(&request).unwrap().albedo;
    assert!(sandbox.image("bricks/RedBrickWall_BaseMap.png").into_rgb8() == albedo);
    assert_host_wrote(&sandbox, "albedo", &albedo.into());

    let circular_x = job_request(PROMPT).circular(true, false);
    assert_host_generated(&sandbox, "baked", &engine, circular_x);
}

#[test]
fn a_host_gets_every_map_of_a_material_in_memory() {
    let sandbox = repository(&[]);
    run_case(&sandbox, "material_in_memory");

    let picture = job_request(PROMPT)
        .variation_seed(5)
        .variation_strength(0.2);
    let material = demo().texture(&TextureRequest::new(picture)).unwrap();
    let maps = [
        ("picture", DynamicImage::from(material.picture)),
        ("albedo", material.albedo.into()),
        ("normal", material.normal.into()),
        ("roughness", material.roughness.into()),
        ("metallic", material.metallic.into()),
        ("occlusion", material.occlusion.into()),
        ("height", material.height.into()),
    ];
    for (name, map) in maps {
        assert_host_wrote(&sandbox, name, &map);
    }
}

#[test]
fn a_card_takes_baked_prompts_map_models_and_a_filter_and_a_host_gets_textures() {
    let guid = "00000000-0000-0000-0000-0000000000F1";
    let sandbox = repository(&[]);
    let classifier = Sandbox::with(&["vit"]);
    let filter = |threshold: f32| {
        let json = serde_json::json!({"classifier": classifier.path("vit"), "words": ["lava"], "threshold": threshold});
        sandbox.write("filter.json", json.to_string());
    };
    sandbox.run("bake -p red+brick+wall -o baked.safetensors");
    filter(1.0);
    let flags = "--baked baked.safetensors --demo-materials --filter filter.json";
    sandbox.run(&format!("card -o models --guid {guid} {flags}"));
    filter(1e-9);
    sandbox.run(&format!(
        "card -o models --guid {} --filter filter.json",
        guid.replace("F1", "F2")
    ));
    sandbox.assert_fails("card -o models --normals-model absent", &["absent"]);
    drop(classifier);
    run_case(&sandbox, "filter_and_packed_material");

    let builder =
        Engine::builder(ModelSource::demo()).materials_model(ModelSource::demo_materials());
    let request = TextureRequest::new(job_request(PROMPT)).pack(Preset::Unreal, Compression::Block);
    let material = builder.build().unwrap().texture(&request).unwrap();
    assert_eq!(
        sandbox.read("normal.bc5"),
        material.textures.unwrap().normal.data
    );
    assert_eq!(sandbox.read("occlusion.raw"), *material.occlusion);
}

#[test]
fn a_host_gets_each_frame_of_a_video_that_is_tiled_and_upscaled() {
    let sandbox = repository(&["ltx-0.9.5", "esrgan-x2"]);
    let upscaler = "esrgan-x2/model.safetensors";
    sandbox.run(&format!(
        "card -o models --guid {} -m ltx-0.9.5 --upscale-model {upscaler}",
        guid('C')
    ));
    run_case(&sandbox, "video");

    let engine = Engine::builder(sandbox.path("ltx-0.9.5"))
        .upscale_model(sandbox.path(upscaler))
        .temporal_tiling(TemporalTiling::default().frames(3))
        .build()
        .unwrap();
    let request = job_request(PROMPT).upscale(1);
    assert_host_generated(&sandbox, "frame", &engine, request.clone());
    let video = engine
        .video(&request.frames(65).fps(12).image(test_rgb(61, 40)))
        .unwrap();
    assert_eq!(video.frames[0].image.dimensions(), (128, 128));
    let frames = video
        .frames
        .into_iter()
        .flat_map(|frame| frame.image.into_raw());
    assert!(host_pixels(&sandbox, "video").into_iter().eq(frames));
}

#[test]
fn a_soak_leaks_no_threads_or_memory() {
    let requests = std::env::var("SOAK_REQUESTS").unwrap_or("50".into());
    let sandbox = repository(&[]);
    let stdout = run(case_command(&sandbox, "soak").env("SOAK_REQUESTS", requests)).stdout;
    print!("{stdout}");
}

#[test]
fn the_names_in_nvidias_guides_work() {
    let program = compile("tests/nvigi/guide.cpp", &["-Wextra", "-lrushlight"]);
    let sandbox = repository(&[]);
    run(&mut host_command(&sandbox, &program));
}

#[test]
fn the_c_and_cpp_examples_generate_the_expected_image() {
    let sandbox = repository(&[]);
    let request = Request::new("lava").steps(8).guidance(1.0).seed(42);
    let image = generate(&demo(), request);
    let expected = [b"P6\n256 256\n255\n", image.as_bytes()].concat();
    for example in ["examples/c/txt2img.c", "examples/cpp/frame_loop.cpp"] {
        let program = compile(example, &["-Wextra", "-pedantic", "-lrushlight"]);
        // Emptied, so that the previous example's output cannot pass.
        let output = sandbox.write("lava.ppm", "");
        run(host_command(&sandbox, &program).args(["models", &guid('A'), "lava", "lava.ppm"]));
        assert!(std::fs::read(output).unwrap() == expected, "{example}");
    }
}

#[test]
fn the_material_example_gets_compressed_textures_or_says_why_not() {
    let program = compile(
        "examples/c/material.c",
        &["-Wextra", "-pedantic", "-lrushlight"],
    );
    let sandbox = repository(&[]);
    let command = |size| {
        let mut command = host_command(&sandbox, &program);
        command.args(["models", &guid('A'), "lava", size]);
        command
    };
    // The levels of 64x64 have 256 + 64 + 16 + 4 + 1 + 1 + 1 blocks, of 16 bytes or BC4's 8.
    let textures = [
        "64x64, seed ",
        "albedo: BC7, 7 mip levels, 5488 bytes",
        "normal: BC5, 7 mip levels, 5488 bytes",
        "packed: BC7, 7 mip levels, 5488 bytes",
        "height: BC4, 7 mip levels, 2744 bytes",
    ];
    assert_mentions(run(&mut command("64")).stdout, &textures);

    let refused = command("99999").output().unwrap();
    assert_eq!(refused.status.code(), Some(1));
    assert_mentions(String::from_utf8(refused.stderr).unwrap(), &["16384"]);
}

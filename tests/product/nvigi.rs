//! The C ABI, as C and C++ hosts meet it. Their pictures must be the ones that the Rust API gives.

use std::process::Command;

use rushlight::image::{DynamicImage, RgbImage, RgbaImage};
use rushlight::{Engine, MaterialRequest, ModelSource, Request, Tiling};

use crate::c_hosts::{compile, guid, host, repository};
use crate::support::{Sandbox, assert_mentions, demo, draw, quick, succeeded};

fn run(sandbox: &Sandbox, case: &str) -> (String, String) {
    succeeded(host(sandbox, case).output().unwrap())
}

macro_rules! cases {
    ($($case:ident)*) => {$(
        #[test]
        fn $case() {
            run(&repository(&[]), stringify!($case));
        }
    )*};
}
cases!(core_calls cards instances refusals batches output_buffers polling cancelling placing ticking scheduling);

fn request(prompt: &str) -> Request {
    quick(prompt).guidance(1.0)
}

/// As `Picture` in `host.hpp`.
fn sevens(width: u32, height: u32, alpha: bool) -> DynamicImage {
    let bytes = (0..width * height * 4).map(|place| (7 * place) as u8);
    match alpha {
        true => RgbaImage::from_raw(width, height, bytes.collect()).unwrap().into(),
        false => RgbImage::from_raw(width, height, bytes.take((width * height * 3) as usize).collect()).unwrap().into(),
    }
}

#[track_caller]
fn assert_wrote(sandbox: &Sandbox, name: &str, picture: DynamicImage) {
    assert!(std::fs::read(sandbox.path(&format!("{name}.raw"))).unwrap() == picture.as_bytes(), "{name} differs");
}

#[test]
fn the_log_goes_to_the_callback_a_file_and_the_console() {
    assert_eq!(run(&repository(&[]), "logging").1.matches("is the NVIGI core").count(), 1);
}

#[test]
fn each_parameter_does_what_its_namesake_in_the_api_does() {
    let (sandbox, engine, wall) = (repository(&[]), demo(), request("red brick wall"));
    run(&sandbox, "parameters");
    let from = |alpha| {
        Request::new("red brick wall").steps(2).seed(1).guidance(1.0).image(sevens(61, 40, alpha)).strength(0.6)
    };
    let mut cases = vec![
        ("defaults".to_owned(), wall.clone().steps(4)),
        ("guided".into(), wall.clone().negative_prompt("lava").guidance(4.0).clip_skip(2).seed(-5i64 as u64)),
        ("empty".into(), request("")),
        ("unterminated".into(), request("red brick")),
        ("literal".into(), request("(lava:2) <lora:x>").literal(true)),
        ("redrawn".into(), from(false)),
        ("unchanged".into(), from(true).strength(0.0)),
        ("masked".into(), from(true).mask(sevens(61, 40, false))),
        ("absent".into(), wall.clone()),
    ];
    let samplers = "euler euler_a heun dpm2 dpm++2s_a dpm++2m dpm++2mv2 ipndm ipndm_v lcm ddim_trailing tcd res_multistep \
                    res_2s er_sde euler_cfg_pp euler_a_cfg_pp euler_ge";
    let schedulers = "discrete karras exponential ays gits sgm_uniform simple smoothstep kl_optimal lcm bong_tangent ltx2 \
                      logit_normal flux2 flux beta";
    for (number, name) in samplers.split(' ').enumerate() {
        cases.push((format!("sampler{number}"), wall.clone().steps(4).sampler(name.parse().unwrap())));
    }
    for (number, name) in schedulers.split(' ').enumerate() {
        let request = wall.clone().steps(4).scheduler(name.parse().unwrap());
        cases.extend(engine.check(&request).map(|()| (format!("scheduler{number}"), request)));
    }
    cases.into_iter().for_each(|(name, request)| assert_wrote(&sandbox, &name, draw(&engine, request)));

    let tiled = Engine::builder(ModelSource::demo()).vae_tiling(Tiling::default().size(16, 16).relative_size(0.0, 0.5));
    assert_wrote(&sandbox, "tiled", draw(&tiled.build().unwrap(), wall.size(250, 128)));
    let marigold = Engine::builder(ModelSource::demo_materials()).build().unwrap();
    let maps = marigold
        .materials(&MaterialRequest::new(sevens(61, 40, true)).processing_size(64, 64).steps(2).seed(1))
        .unwrap();
    assert_wrote(&sandbox, "albedo", maps.albedo);
    for (name, map) in [("roughness", maps.roughness), ("metallic", maps.metallic)] {
        assert_wrote(&sandbox, name, DynamicImage::from(map).into_rgb8().into());
    }
}

#[test]
fn a_card_names_every_part_and_a_request_every_adapter() {
    let sandbox = repository(&["sd1", "control-sd1", "taesd", "lora-sd1", "klein"]);
    sandbox.run(&format!("card -o models --guid {} -m sd1 --control-net control-sd1 --taesd taesd", guid('C')));
    sandbox.run(&format!("card -o models --guid {} -m klein", guid('D')));
    assert!(!run(&sandbox, "adapters").1.contains("wrong"));
    let builder =
        Engine::builder(sandbox.path("sd1")).control_net(sandbox.path("control-sd1")).taesd(sandbox.path("taesd"));
    let (wall, picture) = (request("red brick wall"), sevens(64, 64, false));
    let adapted = wall.clone().lora(sandbox.path("lora-sd1/style.safetensors"), 0.5).control_image(picture.clone());
    assert_wrote(&sandbox, "adapted", draw(&builder.build().unwrap(), adapted.control_strength(0.7)));
    assert_wrote(
        &sandbox,
        "edited",
        draw(&Engine::builder(sandbox.path("klein")).build().unwrap(), wall.reference(picture)),
    );

    let card = sandbox.path(&format!("models/nvigi.plugin.sd.ggml/{}/nvigi.model.config.json", guid('D')));
    assert_mentions(std::fs::read_to_string(card).unwrap(), &[r#""reference_image_editing": true"#]);
    sandbox.refuses(&format!("card -o models --guid {}", guid('C')), &["already there"]);
    sandbox.refuses("card -o models -m input.png", &["not a model"]);
    assert_eq!(sandbox.path("models/nvigi.plugin.sd.ggml").read_dir().unwrap().count(), 4);
}

#[test]
fn it_serves_as_a_plugin_under_another_core() {
    let sandbox = repository(&[]);
    run(&sandbox, "plugin_role");
    assert_wrote(&sandbox, "plugin", draw(&demo(), request("red brick wall")));
}

#[cfg(all(feature = "cuda", target_arch = "x86_64"))]
#[test]
fn the_cuda_plugin_runs_or_says_why_not() {
    let sandbox = repository(&[]);
    for quirks in ["old-driver", ""] {
        succeeded(crate::cuda::model::use_model(&mut host(&sandbox, "cuda_plugin"), quirks).output().unwrap());
    }
    for (case, quirks) in [("cuda_host", "two-cards"), ("cuda_plugin_role", "")] {
        succeeded(crate::cuda::model::use_model(&mut host(&sandbox, case), quirks).output().unwrap());
    }
    let picture = RgbImage::from_raw(64, 64, std::fs::read(sandbox.path("cuda.raw")).unwrap()).unwrap();
    assert!(crate::support::psnr(&picture.into(), &draw(&demo(), request("red brick wall"))) > 45.0);
}

#[cfg(feature = "wgpu")]
#[test]
fn a_vulkan_host_shares_its_device_with_the_validation_layer_silent() {
    if std::env::var_os("RUSHLIGHT_TEST_NEEDS_VULKAN").is_some() {
        let (program, sandbox) = (compile("tests/nvigi/vulkan_host.cpp", &["-ldl", "-lvulkan"]), repository(&[]));
        let library = host(&sandbox, "")
            .get_envs()
            .map(|(name, value)| (name.to_owned(), value.unwrap().to_owned()))
            .collect::<Vec<_>>();
        succeeded(Command::new(program).envs(library).current_dir(sandbox.path("")).output().unwrap());
        let picture = RgbImage::from_raw(64, 64, std::fs::read(sandbox.path("vulkan.raw")).unwrap()).unwrap();
        assert!(crate::support::psnr(&picture.into(), &draw(&demo(), request("red brick wall"))) > 45.0);
    }
}

#[test]
fn one_call_makes_a_material_and_a_card_may_have_baked_prompts() {
    let sandbox = repository(&[]);
    sandbox.run("bake -p red+brick+wall -o models/baked.safetensors");
    run(&sandbox, "texture_and_baked");
    let engine = Engine::builder(ModelSource::demo()).materials_model(ModelSource::demo_materials()).build().unwrap();
    let material = engine.texture(&rushlight::TextureRequest::new(request("red brick wall"))).unwrap();
    assert_wrote(&sandbox, "albedo", material.albedo.clone().into());
    assert!(sandbox.picture("bricks/BaseMap.png").into_rgb8() == material.albedo);
    assert_wrote(&sandbox, "baked", draw(&engine, request("red brick wall").circular(true, false)));
}

#[test]
fn a_soak_ends_with_the_threads_and_memory_that_it_began_with() {
    let requests = std::env::var("SOAK_REQUESTS").unwrap_or("50".into());
    print!("{}", succeeded(host(&repository(&[]), "soak").env("SOAK_REQUESTS", requests).output().unwrap()).0);
}

#[test]
fn the_names_in_nvidias_guides_work() {
    let (program, sandbox) = (compile("tests/nvigi/guide.cpp", &["-Wextra", "-lrushlight"]), repository(&[]));
    succeeded(Command::new(program).current_dir(sandbox.path("")).output().unwrap());
}

#[test]
fn the_examples_make_the_picture() {
    let sandbox = repository(&[]);
    let expected = draw(&demo(), Request::new("lava").steps(8).guidance(1.0).seed(42));
    for example in ["examples/c/txt2img.c", "examples/cpp/frame_loop.cpp"] {
        let mut command = Command::new(compile(example, &["-Wextra", "-pedantic", "-lrushlight"]));
        let file = sandbox.write("lava.ppm", "");
        succeeded(
            command.current_dir(sandbox.path("")).args(["models", &guid('A'), "lava", "lava.ppm"]).output().unwrap(),
        );
        assert!(std::fs::read(file).unwrap() == [b"P6\n256 256\n255\n", expected.as_bytes()].concat(), "{example}");
    }
}

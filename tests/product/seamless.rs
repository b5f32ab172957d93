//! Images that tile, and the hires pass.

use anyhow::Result;
use rushlight::image::imageops::Triangle;
use rushlight::image::{DynamicImage, RgbImage};
use rushlight::{Engine, Hires, HiresUpscaler, ModelSource, Request, Tiling};

use crate::support::{Sandbox, SeamScores, demo, generate, psnr};

fn marble() -> Request {
    Request::new("green marble").size(256, 256).steps(4).seed(3)
}

/// Shifts an image circularly along both axes.
fn roll(image: &DynamicImage, shift: u32) -> DynamicImage {
    let image = image.to_rgb8();
    let (width, height) = image.dimensions();
    let rolled = RgbImage::from_fn(width, height, |x, y| {
        image[((x + shift) % width, (y + shift) % height)]
    });
    rolled.into()
}

#[test]
fn each_axis_is_circular_independently_with_or_without_vae_tiling() -> Result<()> {
    let tiled = Engine::builder(ModelSource::demo())
        .vae_tiling(Tiling::default().size(12, 32))
        .build()?;
    let engine = demo();
    for (x, y) in [(false, false), (true, false), (false, true)] {
        let scores = SeamScores::of(&generate(&engine, marble().circular(x, y)));
        assert_eq!(scores.x < SeamScores::LIMIT, x, "{scores:?}");
        assert_eq!(scores.y < SeamScores::LIMIT, y, "{scores:?}");
    }
    SeamScores::of(&generate(&tiled, marble().circular(true, true))).assert_seamless("tiled");
    Ok(())
}

/// The PSNR between rolling the result of img2img and rolling its input.
fn roll_psnr(engine: &Engine, input: &DynamicImage, circular: bool) -> f64 {
    // Almost no noise, because noise does not move with the image. TAESD's encoder adds none.
    let request = Request::new("moss")
        .sigmas([1e-4, 0.0])
        .strength(1.0)
        .circular(circular, circular);
    let rolled_after = roll(&generate(engine, request.clone().image(input.clone())), 64);
    let rolled_before = generate(engine, request.image(roll(input, 64)));
    psnr(&rolled_after, &rolled_before)
}

/// A network with circular padding has no edge, so shifting its input only shifts its output.
#[test]
fn a_circular_network_commutes_with_rolling() -> Result<()> {
    let sandbox = Sandbox::with(&["sd1", "taesd"]);
    let input = sandbox.image("input.png").resize_exact(128, 128, Triangle);
    let engine = Engine::builder(sandbox.path("sd1"))
        .taesd(sandbox.path("taesd"))
        .build()?;
    let circular = roll_psnr(&engine, &input, true);
    let zero_padded = roll_psnr(&engine, &input, false);
    assert!(circular > 55.0, "{circular} dB");
    assert!(zero_padded < 45.0, "{zero_padded} dB");
    Ok(())
}

#[test]
fn the_circular_flags_reach_every_kind_of_denoiser() {
    let models = ["flux1-schnell", "klein", "sd3"];
    let sandbox = Sandbox::with(&models);
    for model in models {
        let mut images = Vec::new();
        for flag in ["", "--circularx", "--circulary", "--circular"] {
            let args = format!("-m {model} -p moss -W 64 -H 64 --steps 2 {flag}");
            let image = sandbox.generate(&args);
            assert!(!images.contains(&image), "{model} {flag}");
            images.push(image);
        }
    }
}

#[test]
fn the_hires_pass_keeps_the_image_and_its_tiling() -> Result<()> {
    let engine = demo();
    let request = marble().circular(true, true);
    let first_pass = generate(&engine, request.clone());
    let other_seed = generate(&engine, request.clone().seed(4));
    for upscaler in [HiresUpscaler::Latent, HiresUpscaler::Lanczos] {
        let hires = Hires::default().width(384).strength(0.4).upscaler(upscaler);
        let output = engine.generate(&request.clone().hires(hires))?;
        SeamScores::of(output.image()).assert_seamless("hires");
        assert!(output.parameters(0).contains("Hires resize: 384x384"));
        let downscaled = output.image().resize_exact(256, 256, Triangle);
        assert!(psnr(&downscaled, &first_pass) > psnr(&downscaled, &other_seed) + 2.0);
    }
    Sandbox::new().assert_fails("-p lava --hires-scale 0", &["--hires-scale"]);
    Ok(())
}

#[test]
fn a_larger_texture_has_the_same_pattern() {
    let sandbox = Sandbox::new();
    let albedo = |flags: &str, folder: &str| {
        sandbox.run(&format!(
            "texture -p red+brick+wall --steps 8 {flags} -o {folder}"
        ));
        let image = sandbox.image(&format!("{folder}/albedo.png"));
        image.resize_exact(256, 256, Triangle)
    };
    let small = albedo("--seed 1", "small");
    let large = albedo("--seed 1 --size 512 --hires", "large");
    let redrawn = albedo("--seed 1 --size 512 --hires-upscaler latent", "redrawn");
    assert!(psnr(&large, &small) > psnr(&redrawn, &small) + 3.0);
}

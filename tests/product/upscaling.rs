//! Upscalers, against spandrel's pictures (`tools/fixtures/upscalers.py`).

use rushlight::image::{DynamicImage, Rgba, RgbaImage, imageops};
use rushlight::{Engine, UpscaleRequest, WeightType};

use crate::families::{backends, expected};
use crate::support::{F32_PSNR, Sandbox, assert_mentions, assert_psnr_above, psnr};
use crate::tensor_file::TensorFile;

const BRICKS: &str = "-p red+brick+wall -W 64 -H 64 --steps 4";

/// A sandbox with the upscaler `name` as `up.safetensors`. Its last bias is mid grey, as the fixtures'.
fn sandbox_with(name: &str) -> Sandbox {
    let sandbox = Sandbox::with(&[name]);
    let file = TensorFile::read(sandbox.path(&format!("{name}/model.safetensors")));
    let last_bias = file.tensors.iter().find(|(_, tensor)| tensor.dims() == [3]);
    let file = match last_bias.map(|(name, _)| name.clone()) {
        Some(name) => file.with(&name, &[3], &[0.5; 3]),
        None => file,
    };
    file.write(&sandbox, "up.safetensors");
    sandbox
}

fn upscale(sandbox: &Sandbox, tile_size: u32, request: &UpscaleRequest) -> DynamicImage {
    let builder = Engine::builder(sandbox.path("up.safetensors")).upscale_tile_size(tile_size);
    let engine = builder
        .backend("cpu")
        .weight_type(WeightType::F32)
        .build()
        .unwrap();
    engine.upscale(request).unwrap().image
}

/// Bricks with sides that no tile divides.
fn wall(sandbox: &Sandbox) -> DynamicImage {
    let mut wall = DynamicImage::new_rgb8(150, 107);
    imageops::tile(&mut wall, &sandbox.image("input.png"));
    wall
}

/// Moves a picture that tiles to the left and up.
fn rolled(image: &DynamicImage, left: u32, up: u32) -> DynamicImage {
    let image = image.to_rgba8();
    let (width, height) = image.dimensions();
    RgbaImage::from_fn(width, height, |x, y| {
        image[((x + left) % width, (y + up) % height)]
    })
    .into()
}

#[test]
fn each_kind_and_naming_gives_spandrels_picture() {
    for name in ["esrgan", "esrgan-x2", "esrgan-first", "bsrgan", "compact"] {
        let sandbox = sandbox_with(name);
        sandbox
            .image("input.png")
            .crop_imm(0, 0, 23, 17)
            .save(sandbox.path("small.png"))
            .unwrap();
        for (backend, min_psnr) in backends(F32_PSNR) {
            let args =
                format!("upscale --upscale-model up.safetensors -i small.png --backend {backend}");
            assert_psnr_above(
                &sandbox.generate(&args),
                &expected(name),
                min_psnr,
                &format!("{name}: {args}"),
            );
        }
    }
}

#[test]
fn tiles_leave_no_seams() {
    for name in ["esrgan-x2", "compact"] {
        let sandbox = sandbox_with(name);
        let request = UpscaleRequest::new(wall(&sandbox));
        assert_psnr_above(
            &upscale(&sandbox, 96, &request),
            &upscale(&sandbox, 512, &request),
            F32_PSNR,
            name,
        );
    }
}

#[test]
fn a_tiling_picture_has_no_edges_whole_or_in_tiles() {
    let sandbox = sandbox_with("compact");
    let wall = wall(&sandbox);
    let wrapping = |image: &DynamicImage| UpscaleRequest::new(image.clone()).circular(true, true);
    let expected = rolled(&upscale(&sandbox, 512, &wrapping(&wall)), 3 * 40, 3 * 31);
    let moved = rolled(&wall, 40, 31);
    for tile_size in [96, 512] {
        assert_psnr_above(
            &upscale(&sandbox, tile_size, &wrapping(&moved)),
            &expected,
            F32_PSNR,
            "wrapped",
        );
    }
    assert!(
        psnr(
            &upscale(&sandbox, 512, &UpscaleRequest::new(moved)),
            &expected
        ) < 40.0
    );
}

#[test]
fn alpha_is_kept_and_changes_no_colour() {
    let sandbox = sandbox_with("compact");
    let opaque = sandbox.image("input.png");
    let mut cut_out = opaque.to_rgba8();
    for (x, _, Rgba([.., alpha])) in cut_out.enumerate_pixels_mut() {
        *alpha = if x < 32 { 0 } else { 200 };
    }
    let result = upscale(&sandbox, 512, &UpscaleRequest::new(cut_out));
    assert!(result.to_rgb8() == upscale(&sandbox, 512, &UpscaleRequest::new(opaque)).into_rgb8());
    let result = result.into_rgba8();
    assert_eq!([result[(88, 5)][3], result[(104, 5)][3]], [0, 200]);
}

#[test]
fn a_request_upscales_its_results_as_the_command_does() {
    let sandbox = sandbox_with("esrgan-x2");
    sandbox.run(&format!("{BRICKS} -o plain.png"));
    sandbox.run("-M upscale --upscale-model up.safetensors -i plain.png -o once.png");
    assert_mentions(sandbox.run("info once.png").stdout, &["red brick wall"]);
    assert!(
        sandbox.generate(&format!("{BRICKS} --upscale-model up.safetensors"))
            == sandbox.image("once.png")
    );
    let twice = sandbox.generate(&format!(
        "{BRICKS} --upscale-model up.safetensors --upscale-repeats 2"
    ));
    assert_eq!(twice.width(), 256);
    assert!(twice == sandbox.generate("upscale -m up.safetensors -i once.png"));

    sandbox.run(&format!(
        "texture {BRICKS} --upscale-model up.safetensors -o bricks"
    ));
    assert_eq!(sandbox.image("bricks/albedo.png").width(), 128);
}

#[test]
fn a_second_pass_starts_from_the_upscalers_picture() {
    let sandbox = sandbox_with("esrgan-x2");
    sandbox.run(&format!(
        "{BRICKS} --upscale-model up.safetensors -o large.png"
    ));
    let expected = sandbox.generate("-p red+brick+wall --steps 4 -i large.png --strength 0.4");
    assert!(
        sandbox.generate(&format!("{BRICKS} --hires --upscale-model up.safetensors")) == expected
    );
    sandbox.assert_fails(
        &format!("{BRICKS} --hires-upscaler model"),
        &["no upscaler"],
    );
}

#[test]
fn what_cannot_be_upscaled_is_refused() {
    let sandbox = sandbox_with("esrgan");
    let upscale = "upscale -m up.safetensors -i input.png";
    sandbox.assert_fails(
        &format!("{upscale} --upscale-repeats 4"),
        &["16384x32768", "limited to 16384"],
    );
    sandbox.assert_fails(&format!("{upscale} --upscale-tile-size 8"), &["96"]);
    sandbox.assert_fails(&format!("{upscale} -o input.png"), &["input.png"]);
    sandbox.assert_fails("upscale -i input.png", &["--upscale-model"]);
    sandbox.assert_fails("-m up.safetensors -p fox", &["only upscales"]);
    sandbox.assert_fails(&format!("{BRICKS} --upscale-repeats 1"), &["no upscaler"]);
    assert_mentions(
        sandbox.run("info up.safetensors").stdout,
        &["ESRGAN", "4 times"],
    );
}

//! Pictures that tile, and second passes.

use anyhow::Result;
use rushlight::image::{DynamicImage, RgbImage};
use rushlight::{Engine, Hires, ModelSource, Request, Tiling};

use crate::support::{Sandbox, demo, draw, psnr, seams};

fn marble() -> Request {
    Request::new("green marble").size(256, 256).steps(4).seed(3)
}

fn rolled(picture: &DynamicImage, by: u32) -> DynamicImage {
    let (picture, width, height) = (picture.to_rgb8(), picture.width(), picture.height());
    RgbImage::from_fn(width, height, |x, y| picture[((x + by) % width, (y + by) % height)]).into()
}

#[test]
fn each_axis_wraps_by_itself_whole_or_in_tiles() -> Result<()> {
    let tiled = Engine::builder(ModelSource::demo()).vae_tiling(Tiling::default().size(12, 32)).build()?;
    for (engine, ways) in
        [(demo(), [false, false]), (demo(), [true, false]), (demo(), [false, true]), (tiled, [true, true])]
    {
        let found = seams(&draw(&engine, marble().circular(ways[0], ways[1])));
        assert!(found.map(|seam| seam < 1.1) == ways, "{ways:?}: {found:?}");
    }
    Ok(())
}

/// A network that wraps has no edge, so moving its input moves its output and changes nothing else.
#[test]
fn a_circular_network_commutes_with_rolling() -> Result<()> {
    let sandbox = Sandbox::with(&["sd1", "taesd"]);
    let picture = sandbox.picture("input.png").resize_exact(128, 128, rushlight::image::imageops::Triangle);
    // Almost no noise, since that does not move with the picture. A TAESD draws none.
    let request =
        |picture, wraps| Request::new("moss").image(picture).sigmas([1e-4, 0.0]).strength(1.0).circular(wraps, wraps);
    let engine = Engine::builder(sandbox.path("sd1")).taesd(sandbox.path("taesd")).build()?;
    let [wrapped, plain] = [true, false].map(|wraps| {
        psnr(
            &rolled(&draw(&engine, request(picture.clone(), wraps)), 64),
            &draw(&engine, request(rolled(&picture, 64), wraps)),
        )
    });
    assert!(wrapped > 55.0 && plain < 45.0, "{wrapped} dB against {plain}");
    Ok(())
}

#[test]
fn the_flags_reach_every_kind_of_denoiser() {
    let sandbox = Sandbox::with(&["flux1-schnell", "klein", "sd3"]);
    for model in ["flux1-schnell", "klein", "sd3"] {
        let pictures = ["", "--circularx", "--circulary", "--circular"].map(|flag| {
            sandbox.run(&format!("-m {model} -p moss -W 64 -H 64 --steps 2 {flag}"));
            sandbox.picture("output.png")
        });
        assert!((1..4).all(|i| !pictures[..i].contains(&pictures[i])), "{model}");
    }
}

#[test]
fn a_second_pass_keeps_the_picture_and_its_wrap() -> Result<()> {
    let (engine, request) = (demo(), marble().circular(true, true));
    let output = engine.generate(&request.clone().hires(Hires::default().width(384)))?;
    assert!(
        seams(output.image()).iter().all(|&seam| seam < 1.1) && output.parameters(0).contains("Hires resize: 384x384")
    );
    let small = output.image().resize_exact(256, 256, rushlight::image::imageops::Triangle);
    assert!(psnr(&small, &draw(&engine, request.clone())) > psnr(&small, &draw(&engine, request.seed(4))) + 2.0);
    Sandbox::new().refuses("-p lava --hires-scale 0", &["--hires-scale"]);
    Ok(())
}

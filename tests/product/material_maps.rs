//! What a material's maps mean: the surface network, tiling, and photographs.

use anyhow::Result;
use rushlight::image::{DynamicImage, GenericImageView, Rgb, RgbImage};
use rushlight::{Engine, Material, Request, TextureRequest};

use crate::support::{SeamScores, assert_psnr_above, data, demo, demo_in_f32, generate};

fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let values = Vec::from_iter(values);
    values.iter().sum::<f64>() / values.len() as f64
}

/// How much higher the pixels of a kind are than the others, in pixels.
fn rise(material: &Material, is_of_kind: impl Fn(u32, u32) -> bool) -> f64 {
    let level = |wanted: bool| {
        let pixels = material.height.enumerate_pixels();
        let pixels = pixels.filter(|&(x, y, _)| is_of_kind(x, y) == wanted);
        mean(pixels.map(|(.., level)| f64::from(level[0]) / 65535.0))
    };
    (level(true) - level(false))
        * f64::from(material.height_scale)
        * f64::from(material.height.width())
}

fn from_photograph(photograph: impl Into<DynamicImage>) -> TextureRequest {
    TextureRequest::new(Request::new("").image(photograph))
}

fn assert_surface_matches_pytorch(engine: &Engine, min_db: f64) -> Result<()> {
    let open = |name: &str| rushlight::picture::open_data(data(&format!("demo/{name}.png")));
    let request = from_photograph(open("bricks")?.crop_imm(0, 0, 128, 128));
    let material = engine.texture(&request.circular(false, false).keep_lighting(true))?;
    let maps = RgbImage::from_fn(128, 128, |x, y| {
        let height = (f32::from(material.height[(x, y)][0]) / 257.0).round() as u8;
        Rgb([
            height,
            material.roughness[(x, y)][0],
            material.metallic[(x, y)][0],
        ])
    });
    assert_psnr_above(&maps.into(), &open("surface-maps")?, min_db, "maps");
    assert_psnr_above(
        &material.albedo.into(),
        &open("surface-albedo")?,
        min_db,
        "albedo",
    );
    Ok(())
}

#[test]
fn the_surface_network_gives_what_pytorch_does() -> Result<()> {
    assert_surface_matches_pytorch(&demo_in_f32(), 60.0)?;
    assert_surface_matches_pytorch(&demo(), 45.0)
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs a Vulkan adapter"]
fn the_surface_network_runs_on_vulkan() -> Result<()> {
    let builder = Engine::builder(rushlight::ModelSource::demo()).backend("vulkan0");
    assert_surface_matches_pytorch(&builder.build()?, 45.0)
}

#[test]
fn the_demos_mortar_lies_below_its_bricks() -> Result<()> {
    let engine = demo();
    for seed in 1..=10 {
        let request = TextureRequest::new(Request::new("red brick wall").seed(seed));
        let material = engine.texture(&request)?;
        let rise = rise(&material, |x, y| {
            let Rgb([red, green, _]) = material.picture[(x, y)];
            f32::from(green) < 0.6 * f32::from(red)
        });
        // The model learnt bricks that stand 2.4 pixels out, with a bevel.
        assert!((1.0..3.0).contains(&rise), "seed {seed}: {rise}");
    }
    Ok(())
}

#[test]
fn the_demos_polished_plates_are_metal() -> Result<()> {
    let engine = demo();
    let mut metal = 0;
    for seed in 11..=30 {
        let request = TextureRequest::new(Request::new("polished metal plates").seed(seed));
        let metallic = engine.texture(&request)?.metallic;
        metal += usize::from(mean(metallic.iter().map(|&level| level.into())) > 191.0);
    }
    assert!(metal >= 19, "{metal}");
    Ok(())
}

#[test]
fn circular_pictures_are_as_sharp_as_plain_ones() {
    let engine = demo();
    let sharpness = |request: Request| {
        let gray = generate(&engine, request).into_luma8();
        let pairs = gray.iter().zip(&gray.as_raw()[gray.width() as usize..]);
        mean(pairs.map(|(a, b)| a.abs_diff(*b).into()))
    };
    for (prompt, steps) in [("polished metal plates", 20), ("red brick wall", 4)] {
        let request = Request::new(prompt).steps(steps).seed(14);
        let ratio = sharpness(request.clone().circular(true, true)) / sharpness(request);
        assert!((0.85..1.15).contains(&ratio), "{prompt}: {ratio}");
    }
}

/// In a wall whose bricks are 70 by 33 pixels, which is no size that the network has learnt.
fn is_brick(x: u32, y: u32) -> bool {
    (x + y / 33 % 2 * 35) % 70 >= 5 && y % 33 >= 5
}

/// With `falloff`, its left side is lit that much less.
fn wall(mortar: u8, falloff: f32) -> RgbImage {
    let mut rng = fastrand::Rng::with_seed(1);
    RgbImage::from_fn(320, 320, |x, y| {
        let color = if is_brick(x, y) {
            [150, 95, 80]
        } else {
            [mortar; 3]
        };
        let light = (1.0 - falloff * (1.0 - x as f32 / 320.0)) * (0.97 + 0.06 * rng.f32());
        Rgb(color.map(|level| (light * f32::from(level)) as u8))
    })
}

#[test]
fn light_and_dark_mortar_both_sink_at_any_size() -> Result<()> {
    let engine = demo();
    for mortar in [30, 220] {
        for scale in [1, 2] {
            let request = from_photograph(wall(mortar, 0.0)).circular(false, false);
            let material = engine.texture(&request.size(320 * scale))?;
            let rise = rise(&material, |x, y| is_brick(x / scale, y / scale));
            assert!(rise > f64::from(scale), "mortar {mortar}: {rise}");
        }
    }
    Ok(())
}

#[test]
fn a_photograph_tiles_by_whole_bricks_and_loses_its_lighting() -> Result<()> {
    let engine = demo();
    let request = from_photograph(wall(200, 0.45));
    let side_ratio = |material: &Material| {
        let side = |left| {
            let strip = material.albedo.view(left, 0, 80, 320);
            mean(strip.pixels().map(|(.., color)| color[0].into()))
        };
        side(30) / side(200)
    };
    let kept = engine.texture(&request.clone().circular(false, false).keep_lighting(true))?;
    assert!(side_ratio(&kept) < 0.85);
    let material = engine.texture(&request)?;
    assert!((side_ratio(&material) - 1.0).abs() < 0.05);
    SeamScores::of(&material.albedo.clone().into()).assert_seamless("albedo");

    // Along a row of bricks, around the edge too, the joints are evenly spaced.
    let is_mortar = |x: u32, y: u32| {
        let Rgb([red, green, _]) = material.picture[(x % 320, y)];
        f32::from(green) > 0.82 * f32::from(red)
    };
    let row = (8..320)
        .find(|&y| (0..8).all(|up| (0..320).filter(|&x| is_mortar(x, y - up)).count() < 60));
    let row = row.unwrap() - 4;
    let joints = Vec::from_iter((0..640).filter(|&x| !is_mortar(x, row) && is_mortar(x + 1, row)));
    assert_eq!(joints.len(), 8);
    assert!(
        joints
            .windows(2)
            .all(|pair| (pair[1] - pair[0]).abs_diff(80) <= 2),
        "{joints:?}"
    );
    Ok(())
}

#[test]
fn a_photograph_of_any_size_or_of_one_color_gives_maps() -> Result<()> {
    let engine = demo();
    for (width, height) in [(1, 1), (3, 200), (33, 31), (700, 9)] {
        let photograph = RgbImage::from_fn(width, height, |x, y| Rgb([(x + y) as u8; 3]));
        let material = engine.texture(&from_photograph(photograph).size(5))?;
        assert_eq!(material.normal.dimensions(), (5, 5));
    }
    let flat = engine.texture(&from_photograph(RgbImage::from_pixel(64, 64, Rgb([90; 3]))))?;
    assert!(flat.normal.pixels().all(|normal| normal[2] >= 254));
    Ok(())
}

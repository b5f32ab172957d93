//! Whole requests on a toy network, sizes, and tiles, against stable-diffusion.cpp's numbers.

use image::{DynamicImage, RgbImage};
use serde_json::Value;

use super::tiling::Axis;
use super::*;
use crate::golden::{self, COARSE, FINE, assert_close, list, named, number, size};
use crate::ops::Array;
use crate::sampling::{NoiseModel, Prediction, widened};

fn defaults(family: &Value, noise: NoiseModel) -> Defaults {
    Defaults {
        sampler: named(&family["sampler"]),
        scheduler: named(&family["scheduler"]),
        noise,
        multiple: size(&family["multiple"]) as u32,
        ..Defaults::new("toy", size(&family["vae_scale"]), size(&family["channels"]))
    }
}

fn request(case: &Value) -> Request {
    let count = |key: &str| case[key].as_u64().map(|count| count as u32);
    Request {
        width: count("width"),
        height: count("height"),
        steps: count("steps"),
        batch: count("batch"),
        guidance: Some(number(&case["cfg"]) as f32),
        seed: case["seed"].as_u64(),
        strength: case["strength"].as_f64().map(|strength| strength as f32),
        image: case.get("strength").map(|_| DynamicImage::from(RgbImage::new(1, 1)).into()),
        rng: case.get("rng").map(named).unwrap_or_default(),
        sampler_rng: case.get("sampler_rng").map(named),
        sampler: case.get("sampler").map(named),
        scheduler: case.get("scheduler").map(named),
        ..Request::default()
    }
}

#[test]
fn whole_requests_reach_the_reference_latents() -> Result<()> {
    let models = golden::load("models");
    // Z-Image, which counts its timesteps backwards, is not a model that we run.
    for case in list(&golden::load("pipeline")["cases"]).iter().filter(|case| case["model"] != "z_image") {
        let model = &models["models"][case["model"].as_str().unwrap()];
        let defaults = defaults(&models["families"][model["family"].as_str().unwrap()], golden::noise_model(model));
        let settings = Settings::resolve(&request(case), &defaults)?;
        let [height, width] = settings.latent_size(&defaults);
        assert_close(&[defaults.channels, height, width].map(|n| n as f64), &case["shape_chw"], 0.0, case);

        let len = defaults.channels * height * width;
        // FLUX.2 starts from the mean itself.
        let log_variance = if case["model"] == "flux2_klein" { f32::NEG_INFINITY } else { -2.0 };
        let moments: Vec<_> =
            (0..len).map(|j| (0.8 * (0.7 * j as f64).cos()) as f32).chain(vec![log_variance; len]).collect();
        let start =
            if settings.strength.is_some() { denoise::sample_posterior(&moments, &settings) } else { vec![0.0; len] };
        let start = denoise::Start { latent: widened(&start), redrawn: None };
        let mut timesteps = Vec::new();
        let network = &mut |y: &[f32], timestep: f64| {
            let time = if defaults.noise.prediction == Prediction::FluxFlow { timestep } else { timestep / 1000.0 };
            let predict = |c: &f64| {
                timesteps.push(timestep);
                let element = |(j, y): (usize, f64)| 0.7 * y + 0.3 * (2.0 * y + 1.3 * j as f64 + 3.0 * time + c).sin();
                y.iter().copied().map(f64::from).enumerate().map(|pair| element(pair) as f32).collect()
            };
            Ok([0.5, 2.0][..settings.prompts(None)?.len()].iter().map(predict).collect())
        };
        let latents = denoise::batch(&settings, &start, network, &mut |_| Ok(()), &|| ())?;
        assert_close(&timesteps, &case["timesteps"], COARSE, case);
        assert_eq!(latents.len(), list(&case["latents"]).len());
        for (latent, expected) in latents.iter().zip(list(&case["latents"])) {
            assert_close(&latent[..12], &expected["head"], COARSE, case);
            assert_close(&latent[len - 12..], &expected["tail"], COARSE, case);
        }
    }
    Ok(())
}

#[test]
fn sizes_round_up_and_pictures_stretch_to_them() -> Result<()> {
    let (golden, models) = (golden::load("img2img"), golden::load("models"));
    for row in list(&golden["align"]) {
        let defaults = defaults(&models["families"][row[0].as_str().unwrap()], NoiseModel::new(Prediction::Eps));
        let settings =
            Settings::resolve(&Request::new("").size(size(&row[1]) as u32, size(&row[2]) as u32), &defaults)?;
        assert_eq!((settings.width as usize, settings.height as usize), (size(&row[3]), size(&row[4])), "{row}");
    }
    for case in list(&golden["nearest"]) {
        let (from, to) = (size(&case["src"]) as u32, size(&case["dst"]) as u32);
        assert_close(&(0..to).map(|i| pixels::nearest(i, from, to)).collect::<Vec<_>>(), &case["index"], 0.0, case);
    }
    Ok(())
}

#[test]
fn tiles_lie_where_the_reference_puts_them() {
    for case in list(&golden::load("tiles")["axes"]) {
        let [relative, overlap, factor] = ["relative", "overlap", "factor"].map(|key| number(&case[key]) as f32);
        let axis = Axis::new(size(&case["latent"]), size(&case["tile_size"]) as u32, relative, overlap, factor);
        assert_eq!(axis.size, size(&case["size"]), "{case}");
        assert_close(&axis.starts.iter().map(|&start| start as f64).collect::<Vec<_>>(), &case["starts"], 0.0, case);
        let weights: Vec<_> =
            (0..axis.starts.len()).map(|i| axis.weights(i, if factor == 1.0 { 8 } else { 1 })).collect();
        assert_close(
            &weights.iter().map(|tile| tile.iter().sum()).collect::<Vec<f32>>(),
            &case["weight_sums"],
            FINE,
            case,
        );
        for (found, expected) in weights.iter().zip(case["weights"].as_array().into_iter().flatten()) {
            assert_close(found, expected, FINE, case);
        }
    }
}

#[test]
fn tiles_blend_as_in_the_reference() -> Result<()> {
    let case = &golden::load("tiles")["blend_2d"];
    let [width, height] = [0, 1].map(|axis| size(&case["latent_wh"][axis]));
    let tiling = Tiling::default().size(size(&case["tile_wh"][0]) as u32, size(&case["tile_wh"][1]) as u32);
    let cells = (0..height * width).map(|i| (0.3 * (i % width) as f32 + 0.5 * (i / width) as f32).sin());
    let grid = tiling.overlap(number(&case["overlap"]) as f32).grid([height, width], 1.0);
    let latent = Array::new(&[1, height, width, 1], cells.collect());
    let picture = grid.blend(|tile| {
        let tile = grid.cut(&latent, tile);
        let (mean, across) = (tile.data.iter().sum::<f32>() / tile.data.len() as f32, 8 * tile.dims[2]);
        let pixels =
            (0..64 * tile.data.len()).map(|i| tile.data[i / across / 8 * tile.dims[2] + i % across / 8] - mean);
        Ok(Array::new(&[1, 8 * tile.dims[1], across, 1], pixels.collect()))
    })?;
    let sampled: Vec<f32> =
        picture.data.chunks(8 * width).step_by(3).flat_map(|row| row.iter().step_by(3)).copied().collect();
    assert_close(&sampled, &case["every_third_pixel"], FINE, "blend_2d");
    Ok(())
}

#[test]
fn any_tiling_covers_the_picture() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let (len, relative) = (rng.usize(1..300), if rng.bool() { 0.0 } else { 6.0 * rng.f32() });
        let axis = Axis::new(len, rng.u32(..80), relative, 0.5 * rng.f32(), [1.0, 1.30539][rng.usize(..2)]);
        let mut sums = vec![0.0; len];
        for (tile, &start) in axis.starts.iter().enumerate() {
            sums[start..].iter_mut().zip(axis.weights(tile, 1)).for_each(|(sum, weight)| *sum += weight);
        }
        assert!(sums.iter().all(|&sum| sum > 0.45), "{axis:?} leaves a gap: {sums:?}");
    }
}

#[test]
fn wrapping_tiles_give_back_what_they_were_cut_from() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..300 {
        let size = [rng.usize(1..70), rng.usize(1..70)];
        let whole = Array::new(&[1, size[0], size[1], 2], (0..2 * size[0] * size[1]).map(|_| rng.f32()).collect());
        let grid = Tiling::default()
            .size(rng.u32(4..40), rng.u32(4..40))
            .overlap(rng.f32())
            .grid(size, 1.0)
            .wrapping([true; 2])
            .overhanging([true; 2], rng.usize(1..9));
        let blended = grid.blend(|tile| Ok(grid.cut(&whole, tile)))?;
        assert!(blended.data.iter().zip(&whole.data).all(|(a, b)| (a - b).abs() < 1e-5), "{grid:?}");
    }
    Ok(())
}

//! Whole requests on a toy network, sizes, and tiles, against stable-diffusion.cpp's numbers.

use image::{DynamicImage, RgbImage};
use serde_json::Value;

use super::denoise::{BatchSampler, Trajectory, sample_posterior};
use super::pixels::nearest;
use super::request::Request;
use super::settings::Settings;
use super::temporal_tiling::{TemporalTiling, Windows};
use super::tiling::{TileAxis, TileLength, Tiling};
use super::upscale_tiles::{MARGIN, UpscaleAxis};
use crate::error::Result;
use crate::golden::{
    self, LOOSE_TOLERANCE, TIGHT_TOLERANCE, assert_close, integer, list, number, parse,
};
use crate::models::Defaults;
use crate::ops::{Array, Circular, Size};
use crate::sampling::{NoiseModel, Prediction, to_f64};

fn defaults(family: &Value, noise_model: NoiseModel) -> Defaults {
    Defaults {
        sampler: parse(&family["sampler"]),
        scheduler: parse(&family["scheduler"]),
        noise_model,
        size_multiple: integer(&family["multiple"]) as u32,
        ..Defaults::new(
            "toy",
            integer(&family["vae_scale"]),
            integer(&family["channels"]),
        )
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
        image: case
            .get("strength")
            .map(|_| DynamicImage::from(RgbImage::new(1, 1)).into()),
        rng: case.get("rng").map(parse).unwrap_or_default(),
        sampler_rng: case.get("sampler_rng").map(parse),
        sampler: case.get("sampler").map(parse),
        scheduler: case.get("scheduler").map(parse),
        ..Request::default()
    }
}

/// The reference's stand-in for a VAE encoder, and then a sample of its posterior.
fn toy_init_latent(case: &Value, settings: &Settings, len: usize) -> Vec<f32> {
    if settings.strength.is_none() {
        return vec![0.0; len];
    }
    // FLUX.2 starts from the mean itself.
    let log_variance = if case["model"] == "flux2_klein" {
        f32::NEG_INFINITY
    } else {
        -2.0
    };
    let mut moments: Vec<f32> = (0..len)
        .map(|i| (0.8 * (0.7 * i as f64).cos()) as f32)
        .collect();
    moments.resize(2 * len, log_variance);
    sample_posterior(&moments, settings)
}

/// The reference's stand-in for a denoiser.
fn toy_network(latent: &[f32], time: f64, prompt: f64) -> Vec<f32> {
    let element = |(index, &x): (usize, &f32)| {
        let x = f64::from(x);
        (0.7 * x + 0.3 * (2.0 * x + 1.3 * index as f64 + 3.0 * time + prompt).sin()) as f32
    };
    latent.iter().enumerate().map(element).collect()
}

fn check_request(case: &Value, defaults: &Defaults) -> Result<()> {
    let settings = Settings::checked(&request(case), defaults)?;
    let Size { height, width, .. } = settings.latent_size(defaults);
    let shape = [defaults.latent_channels, height, width];
    assert_close(&shape.map(|len| len as f64), &case["shape_chw"], 0.0, case);
    let len = shape.iter().product();

    let prompts = &[0.5, 2.0][..1 + usize::from(settings.uses_cfg())];
    let time_unit = if settings.prediction == Prediction::FluxFlow {
        1.0
    } else {
        1000.0
    };
    let mut timesteps = Vec::new();
    let init_latent = to_f64(&toy_init_latent(case, &settings, len));
    let mut sampler = BatchSampler {
        settings: &settings,
        part: settings.last_steps(),
        init_latent: &init_latent,
        mask: None,
        network: &mut |latent, timestep| {
            // Z-Image's network counts them backwards.
            let timestep = if case["model"] == "z_image" {
                1000.0 - timestep
            } else {
                timestep
            };
            timesteps.extend(prompts.iter().map(|_| timestep));
            let predict = |&prompt| toy_network(latent, timestep / time_unit, prompt);
            Ok(prompts.iter().map(predict).collect())
        },
        on_denoised: &mut |_| Ok(()),
        on_step: &|| (),
    };
    assert_eq!(settings.batch as usize, list(&case["latents"]).len());
    for (index, expected) in (0..).zip(list(&case["latents"])) {
        let mut trajectory = Trajectory::start(&settings, &init_latent, Size::image(1, 1), index);
        sampler.advance(&mut trajectory, settings.sigmas_run())?;
        let latent = trajectory.finish(&settings);
        assert_close(&latent[..12], &expected["head"], LOOSE_TOLERANCE, case);
        assert_close(
            &latent[len - 12..],
            &expected["tail"],
            LOOSE_TOLERANCE,
            case,
        );
    }
    assert_close(&timesteps, &case["timesteps"], LOOSE_TOLERANCE, case);
    Ok(())
}

#[test]
fn whole_requests_reach_the_reference_latents() -> Result<()> {
    let models = golden::load("models");
    for case in list(&golden::load("pipeline")["cases"]) {
        let model = &models["models"][case["model"].as_str().unwrap()];
        let family = &models["families"][model["family"].as_str().unwrap()];
        check_request(case, &defaults(family, golden::noise_model(model)))?;
    }
    Ok(())
}

#[test]
fn sizes_round_up_and_images_stretch_to_them() -> Result<()> {
    let golden = golden::load("img2img");
    let models = golden::load("models");
    for row in list(&golden["align"]) {
        let family = &models["families"][row[0].as_str().unwrap()];
        let defaults = defaults(family, NoiseModel::new(Prediction::Eps));
        let request = Request::new("").size(integer(&row[1]) as u32, integer(&row[2]) as u32);
        let expected = Size::image(integer(&row[4]), integer(&row[3]));
        assert_eq!(
            Settings::checked(&request, &defaults)?.size(),
            expected,
            "{row}"
        );
    }
    for case in list(&golden["nearest"]) {
        let from = integer(&case["src"]) as u32;
        let to = integer(&case["dst"]) as u32;
        let ramp = image::ImageBuffer::from_fn(from, 1, |x, _| image::Luma([x]));
        let indices = Vec::from_iter((0..to).map(|x| nearest(&ramp, (to, 1), x, 0)[0]));
        assert_close(&indices, &case["index"], 0.0, case);
    }
    Ok(())
}

#[test]
fn tiles_lie_where_the_reference_puts_them() {
    for case in list(&golden::load("tiles")["axes"]) {
        let length = TileLength {
            absolute: integer(&case["tile_size"]) as u32,
            relative: number(&case["relative"]) as f32,
        };
        let overlap = number(&case["overlap"]) as f32;
        let factor = number(&case["factor"]) as f32;
        let axis = TileAxis::new(integer(&case["latent"]), length, overlap, factor);
        assert_eq!(axis.tile_len, integer(&case["size"]), "{case}");
        let starts: Vec<f64> = axis.starts.iter().map(|&start| start as f64).collect();
        assert_close(&starts, &case["starts"], 0.0, case);

        let scale = if factor == 1.0 { 8 } else { 1 };
        let weights: Vec<_> = (0..starts.len())
            .map(|tile| axis.weights(tile, scale))
            .collect();
        let sums: Vec<f32> = weights.iter().map(|tile| tile.iter().sum()).collect();
        assert_close(&sums, &case["weight_sums"], TIGHT_TOLERANCE, case);
        for (found, expected) in weights
            .iter()
            .zip(case["weights"].as_array().into_iter().flatten())
        {
            assert_close(found, expected, TIGHT_TOLERANCE, case);
        }
    }
}

/// The reference's stand-in for a decoder: 8× nearest-neighbour upsampling, less the tile's mean.
fn toy_decoder(tile: &Array) -> Array {
    let size = tile.size().map_sides(|side| 8 * side);
    let mean = tile.data.iter().sum::<f32>() / tile.data.len() as f32;
    let pixel = |i: usize| tile.data[i / size.width / 8 * tile.size().width + i % size.width / 8];
    Array::new(
        &size.dims(1, 1),
        (0..size.positions()).map(|i| pixel(i) - mean).collect(),
    )
}

#[test]
fn tiles_blend_as_in_the_reference() -> Result<()> {
    let case = &golden::load("tiles")["blend_2d"];
    let width = integer(&case["latent_wh"][0]);
    let latent_size = Size::image(integer(&case["latent_wh"][1]), width);
    let value = |i: usize| (0.3 * (i % width) as f32 + 0.5 * (i / width) as f32).sin();
    let latent = Array::new(
        &latent_size.dims(1, 1),
        (0..latent_size.positions()).map(value).collect(),
    );
    let grid = Tiling::default()
        .size(
            integer(&case["tile_wh"][0]) as u32,
            integer(&case["tile_wh"][1]) as u32,
        )
        .overlap(number(&case["overlap"]) as f32)
        .grid(latent_size, 1.0);
    let image = grid.blend(|tile| Ok(toy_decoder(&grid.crop(&latent, tile))))?;
    let rows = image.data.chunks(8 * width).step_by(3);
    let sampled: Vec<f32> = rows
        .flat_map(|row| row.iter().step_by(3))
        .copied()
        .collect();
    assert_close(
        &sampled,
        &case["every_third_pixel"],
        TIGHT_TOLERANCE,
        "blend_2d",
    );
    Ok(())
}

#[test]
fn any_tiling_covers_the_image() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let len = rng.usize(1..300);
        let length = TileLength {
            relative: if rng.bool() { 0.0 } else { 6.0 * rng.f32() },
            absolute: rng.u32(..80),
        };
        let axis = TileAxis::new(len, length, 0.5 * rng.f32(), [1.0, 1.30539][rng.usize(..2)]);
        let mut sums = vec![0.0; len];
        for (tile, &start) in axis.starts.iter().enumerate() {
            for (sum, weight) in sums[start..].iter_mut().zip(axis.weights(tile, 1)) {
                *sum += weight;
            }
        }
        assert!(
            sums.iter().all(|&sum| sum > 0.45),
            "{axis:?} leaves a gap: {sums:?}"
        );
    }
}

#[test]
fn circular_tiles_give_back_what_they_were_cut_from() -> Result<()> {
    let circular = Circular { x: true, y: true };
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..300 {
        let size = Size::image(rng.usize(1..70), rng.usize(1..70));
        let values = (0..2 * size.positions()).map(|_| rng.f32());
        let whole = Array::new(&size.dims(1, 2), values.collect());
        let grid = Tiling::default()
            .size(rng.u32(4..40), rng.u32(4..40))
            .overlap(rng.f32())
            .grid(size, 1.0)
            .wrapping(circular)
            .overhanging(circular, rng.usize(1..9));
        let blended = grid.blend(|tile| Ok(grid.crop(&whole, tile)))?;
        for (blended, original) in blended.data.iter().zip(&whole.data) {
            assert!((blended - original).abs() < 1e-5, "{grid:?}");
        }
    }
    Ok(())
}

#[test]
fn any_upscaler_tiles_give_each_pixel_once_and_away_from_their_borders() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let case = (
            rng.usize(1..3000),
            rng.usize(96..600),
            1 << rng.usize(..3),
            rng.bool(),
        );
        let (len, max_tile_len, multiple, is_circular) = case;
        let axis = UpscaleAxis::new(len, max_tile_len, multiple, is_circular);
        assert!(
            axis.tile_len <= max_tile_len && axis.tile_len.is_multiple_of(multiple),
            "{case:?}"
        );
        let mut covered = 0;
        for (origin, part) in &axis.tiles {
            assert!(part.start == covered && part.end > covered, "{case:?}");
            assert_eq!(origin % multiple as isize, 0, "{case:?}");
            covered = part.end;
            let needs_margins = is_circular && !axis.wraps_by_padding();
            let margin = |is_edge: bool| {
                if is_edge && !needs_margins {
                    0
                } else {
                    MARGIN as isize
                }
            };
            assert!(
                part.start as isize - origin >= margin(part.start == 0),
                "{case:?}"
            );
            assert!(
                origin + axis.tile_len as isize - part.end as isize >= margin(part.end == len),
                "{case:?}"
            );
        }
        assert_eq!(covered, len, "{case:?}");
    }
}

#[test]
fn any_temporal_tiles_parse_and_cover_the_video() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let latent_frames = rng.usize(1..260);
        let frames = rng.u32(1..20);
        let overlap = rng.u32(..frames);
        let pairs = format!("temporal_tile_overlap={overlap}, temporal_tile_frames = {frames}");
        let tiling = pairs.parse()?;
        assert_eq!(
            tiling,
            TemporalTiling::default().frames(frames).overlap(overlap)
        );
        let Windows { len, starts } = Windows::new(latent_frames, Some(tiling));
        assert_eq!(
            (starts[0], starts[starts.len() - 1] + len),
            (0, latent_frames),
            "{pairs}"
        );
        for [start, next] in starts.array_windows() {
            // A later tile's first frame is only context.
            assert!(
                start < next && next + (overlap as usize) < start + len,
                "{pairs}"
            );
        }

        let mut damaged = pairs.into_bytes();
        let index = rng.usize(..damaged.len());
        damaged[index] = b"=,-.x 9"[rng.usize(..7)];
        let parsed = String::from_utf8_lossy(&damaged).parse::<TemporalTiling>();
        assert!(parsed.ok().is_none_or(|tiling| tiling.validate().is_ok()));
    }
    Ok(())
}

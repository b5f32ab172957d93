//! The golden numbers of every generator, noise model, scheduler and sampler.

use serde_json::Value;
use strum::VariantNames;

use super::brownian::BrownianTree;
use super::*;
use crate::error::Result;
use crate::golden::{self, COARSE, FINE, assert_close, list, named, number, numbers, size};

fn noise(case: &Value) -> Noise {
    Noise::new(named(&case["rng"]), case["seed"].as_u64().unwrap())
}

fn extra(case: &Value) -> Extra {
    Extra::parse(case["extra"].as_str().unwrap_or("")).unwrap()
}

#[test]
fn generators_draw_the_reference_noise() {
    let golden = golden::load("rng");
    for case in list(&golden["streams"]) {
        let mut noise = noise(case);
        list(&case["draws"]).iter().for_each(|draw| assert_close(&noise.draw(list(draw).len()), draw, FINE, case));
    }
    for case in list(&golden["long"]) {
        let mut noise = noise(case);
        for draw in list(&case["draws"]) {
            let values = noise.draw(size(&draw["n"]));
            assert_close(&values[..list(&draw["head"]).len()], &draw["head"], FINE, case);
            assert_close(&values[values.len() - list(&draw["tail"]).len()..], &draw["tail"], FINE, case);
            let mean = values.iter().map(|value| value.abs()).sum::<f64>() / values.len() as f64;
            assert!((mean - number(&draw["mean_abs"])).abs() < FINE);
        }
    }
}

#[test]
fn noise_models_map_levels_and_timesteps() {
    let golden = golden::load("models");
    for case in list(&golden["maps"]) {
        let name = case["model"].as_str().unwrap();
        let (model, sigmas) = (golden::noise_model(&golden["models"][name]), numbers(&case["sigma"]));
        let range = Value::from(vec![case["sigma_min"].clone(), case["sigma_max"].clone()]);
        assert_close(&<[f64; 2]>::from(model.range()), &range, FINE, case);
        let levels: Vec<_> = numbers(&case["t"]).into_iter().map(|t| model.sigma(t)).collect();
        assert_close(&levels, &case["sigma_of_t"], FINE, case);
        // Z-Image, which counts its timesteps backwards, is not a model that we run.
        if name != "z_image" {
            let timesteps: Vec<_> = sigmas.iter().map(|&sigma| model.timestep(sigma)).collect();
            assert_close(&timesteps, &case["timestep"], COARSE, case);
        }
        for (&sigma, expected) in sigmas.iter().zip(list(&case["c_skip_out_in"])) {
            assert_close(&model.scalings(sigma), expected, FINE, case);
        }
    }
    let model = NoiseModel::new(Prediction::Eps);
    let levels: Vec<_> = (0..1000).map(|t| model.sigma(f64::from(t))).collect();
    assert_close(&levels, &golden::load("tables")["sd_sigmas"], FINE, "the table");
}

#[test]
fn a_files_alphas_are_used_even_when_rounded() -> Result<()> {
    let rounded: Vec<_> = alphas_cumprod(0.00085, 0.012).into_iter().map(|a| half::f16::from_f64(a).to_f64()).collect();
    let model = &NoiseModel::new(Prediction::Eps).with_alphas(&rounded);
    let sigmas =
        Schedule { model, ays: AYS_SD1, steps: 8, cells: 64, extra: &Extra::default() }.sigmas(Scheduler::Discrete)?;
    assert_close(&sigmas, &golden::load("models")["f16_alphas_discrete_8"], FINE, "f16");
    Ok(())
}

#[test]
fn schedulers_give_the_reference_levels() -> Result<()> {
    let (golden, models) = (golden::load("sigmas"), golden::load("models"));
    let absent =
        Scheduler::VARIANTS.iter().filter(|&&name| list(&golden["cases"]).iter().all(|case| case["scheduler"] != name));
    // These two are the authors', and are checked through the pictures that diffusers makes.
    assert_eq!(absent.collect::<Vec<_>>(), [&"flux1", &"linear"]);
    for case in list(&golden["cases"]) {
        let model = &models["models"][case["model"].as_str().unwrap()];
        let schedule = Schedule {
            model: &golden::noise_model(model),
            ays: if model["family"] == "sdxl" { AYS_SDXL } else { AYS_SD1 },
            steps: size(&case["steps"]),
            cells: case["seq"].as_u64().unwrap_or(4096) as usize,
            extra: &extra(case),
        };
        match schedule.sigmas(named(&case["scheduler"])) {
            result if case.get("refuse").is_some() => assert!(result.is_err(), "{case}"),
            result => assert_close(&result?, &case["sigmas"], FINE, case),
        }
    }
    Ok(())
}

/// The reference's toy denoiser, with guidance 2.
fn toy(x: &[f64], sigma: f64, flow: bool) -> Estimate {
    let alpha = if flow { 1.0 - sigma } else { 1.0 };
    let variance = alpha * alpha + sigma * sigma;
    let estimate = |c: f64| -> Latent {
        let element = |(j, x): (usize, &f64)| {
            let mean = 0.6 * (1.3 * j as f64 + c).sin();
            let ripple = 0.3 * sigma / (alpha + sigma) * (2.0 * x / variance.sqrt() + c).sin();
            mean + alpha * (x - alpha * mean) / variance + ripple
        };
        x.iter().enumerate().map(element).collect()
    };
    Estimate { guided: mix(&[(2.0, &estimate(0.5)), (-1.0, &estimate(2.0))]), unguided: Some(estimate(2.0)) }
}

#[test]
fn samplers_reach_the_reference_latents() -> Result<()> {
    let golden = golden::load("samplers");
    assert!(Sampler::VARIANTS.iter().all(|name| list(&golden["cases"]).iter().any(|case| case["sampler"] == *name)));
    for case in list(&golden["cases"]) {
        let (sampler, schedule): (Sampler, _) = (named(&case["sampler"]), case["schedule"].as_str().unwrap());
        let (sigmas, flow) = (numbers(&golden["schedules"][schedule]), schedule.starts_with("flow"));
        let (mut noise, mut calls, eta) = (noise(case), Vec::new(), number(&case["eta"]));
        let start = mix(&[(sigmas[0], &noise.draw(20))]);
        let denoise = &mut |x: &[f64], sigma| {
            calls.push(sigma);
            Ok(toy(x, sigma, flow))
        };
        let mut walk =
            Walk { denoise, stepped: &|| (), sigmas: &sigmas, noise: &mut noise, eta, flow, extra: &extra(case) };
        let x = match case["tree_seed"].as_str() {
            // The seed is the bits of two floats, so a last-place difference in either would change everything.
            Some(seed) => {
                let (drawn, seed) = (BrownianTree::draw_seed(walk.noise), u64::from_str_radix(seed, 16).unwrap());
                assert!([0, 32].iter().all(|shift| ((drawn >> shift) as u32).abs_diff((seed >> shift) as u32) < 16));
                let span = multistep::brownian_span(&sigmas).unwrap();
                multistep::dpmpp_2m_sde(&mut walk, start, Some(&BrownianTree { seed, span, len: 20 }))?
            }
            None => sampler.run(&mut walk, start)?,
        };
        match case.get("x") {
            Some(expected) => {
                assert_close(&x, expected, if sampler == Sampler::Tcd && eta > 0.0 { 1e-3 } else { COARSE }, case)
            }
            None => assert!(x.iter().all(|value| value.is_finite()), "{case}"),
        }
        assert_eq!((calls.len(), noise.draws as usize), (size(&case["calls"]), size(&case["draws"])), "{case}");
        case.get("call_sigmas").inspect(|expected| assert_close(&calls, expected, FINE, case));
    }
    Ok(())
}

#[test]
fn every_sampler_survives_repeated_levels() -> Result<()> {
    let (model, extra) = (&NoiseModel::new(Prediction::Eps), &Extra::default());
    for sampler in Sampler::VARIANTS.iter().map(|name| name.parse::<Sampler>().unwrap()) {
        let mut sigmas = Schedule { model, ays: AYS_SD1, steps: 160, cells: 64, extra }.sigmas(Scheduler::Lcm)?;
        if sampler.needs_distinct_levels() {
            sigmas.dedup();
        }
        let (noise, denoise) = (&mut Noise::new(Rng::Cuda, 1), &mut |x: &[f64], sigma| Ok(toy(x, sigma, false)));
        let mut walk = Walk { denoise, stepped: &|| (), sigmas: &sigmas, noise, eta: 1.0, flow: false, extra };
        assert!(sampler.run(&mut walk, vec![3.0; 4])?.iter().all(|value| value.is_finite()), "{sampler}");
    }
    Ok(())
}

#[test]
fn samplers_have_the_reference_defaults() {
    let golden = golden::load("models");
    for &name in Sampler::VARIANTS {
        let sampler: Sampler = name.parse().unwrap();
        assert_eq!(sampler.default_eta().unwrap_or(0.0), golden["default_eta"][name].as_f64().unwrap_or(0.0));
        assert_eq!(sampler.scheduler(), golden["scheduler_of_sampler"].get(name).map(named));
    }
}

#[test]
fn strength_chooses_the_first_step() {
    for row in list(&golden::load("img2img")["strength"]) {
        assert_eq!(first_step(size(&row[0]), number(&row[1]) as f32), size(&row[2]), "{row}");
    }
}

#[test]
fn extra_arguments_are_checked() {
    for bad in ["gama=1", "gamma", "gamma=nan", "gamma=1,5", "lms_max_order=0"] {
        assert!(Extra::parse(bad).is_err(), "{bad}");
    }
    assert_eq!(Extra::parse("gamma=1, alpha=0.5").unwrap().unread(&["euler_ge", "karras"]), ["alpha"]);
}

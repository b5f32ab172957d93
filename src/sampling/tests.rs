//! The golden numbers of every generator, noise model, scheduler and sampler.

use serde_json::{Value, json};
use strum::VariantNames;

use super::brownian::BrownianTree;
use super::extra_args::ExtraSampleArgs;
use super::latent::{Latent, linear_combination};
use super::multistep::dpmpp_2m_sde;
use super::noise_model::{NoiseModel, Prediction, alphas_cumprod};
use super::random::{NoiseGenerator, Rng};
use super::sampler::Sampler;
use super::sampling_loop::{Denoised, SamplingLoop};
use super::schedule::{Schedule, Scheduler, first_step};
use super::tables::{AYS_SD1, AYS_SDXL};
use crate::error::Result;
use crate::golden::{
    self, LOOSE_TOLERANCE, TIGHT_TOLERANCE, assert_close, integer, list, number, numbers, parse,
};

fn generator(case: &Value) -> NoiseGenerator {
    NoiseGenerator::new(parse(&case["rng"]), case["seed"].as_u64().unwrap())
}

fn extra_args(case: &Value) -> ExtraSampleArgs {
    ExtraSampleArgs::parse(case["extra"].as_str().unwrap_or("")).unwrap()
}

/// The `names` that no case has as its `key`.
fn untested<'a>(names: &[&'a str], cases: &[Value], key: &str) -> Vec<&'a str> {
    let mut names = names.to_vec();
    names.retain(|&name| cases.iter().all(|case| case[key] != name));
    names
}

fn sigmas_of(model: &NoiseModel, scheduler: Scheduler, steps: usize) -> Result<Vec<f64>> {
    let schedule = Schedule {
        model,
        ays: AYS_SD1,
        steps,
        latent_pixels: 64,
        extra: &ExtraSampleArgs::default(),
    };
    schedule.sigmas(scheduler)
}

#[test]
fn generators_give_the_reference_noise() {
    let golden = golden::load("rng");
    for case in list(&golden["streams"]) {
        let mut noise = generator(case);
        for expected in list(&case["draws"]) {
            assert_close(
                &noise.draw(list(expected).len()),
                expected,
                TIGHT_TOLERANCE,
                case,
            );
        }
    }
    for case in list(&golden["long"]) {
        let mut noise = generator(case);
        for expected in list(&case["draws"]) {
            let values = noise.draw(integer(&expected["n"]));
            let head = &values[..list(&expected["head"]).len()];
            let tail = &values[values.len() - list(&expected["tail"]).len()..];
            assert_close(head, &expected["head"], TIGHT_TOLERANCE, case);
            assert_close(tail, &expected["tail"], TIGHT_TOLERANCE, case);
            let mean = values.iter().map(|value| value.abs()).sum::<f64>() / values.len() as f64;
            assert!((mean - number(&expected["mean_abs"])).abs() < TIGHT_TOLERANCE);
        }
    }
}

#[test]
fn noise_models_map_between_sigmas_and_timesteps() {
    let golden = golden::load("models");
    for case in list(&golden["maps"]) {
        let name = case["model"].as_str().unwrap();
        let model = golden::noise_model(&golden["models"][name]);
        let range = json!([case["sigma_min"], case["sigma_max"]]);
        assert_close(
            &[model.sigma_min(), model.sigma_max()],
            &range,
            TIGHT_TOLERANCE,
            case,
        );
        let times = numbers(&case["t"]);
        let sigma_of_t: Vec<_> = times.iter().map(|&t| model.sigma(t)).collect();
        assert_close(&sigma_of_t, &case["sigma_of_t"], TIGHT_TOLERANCE, case);
        let sigmas = numbers(&case["sigma"]);
        // Z-Image counts its timesteps backwards, and is not supported.
        if name != "z_image" {
            let timesteps: Vec<_> = sigmas.iter().map(|&sigma| model.timestep(sigma)).collect();
            assert_close(&timesteps, &case["timestep"], LOOSE_TOLERANCE, case);
        }
        for (&sigma, expected) in sigmas.iter().zip(list(&case["c_skip_out_in"])) {
            let scalings = model.scalings(sigma);
            let found = [scalings.c_skip, scalings.c_out, scalings.c_in];
            assert_close(&found, expected, TIGHT_TOLERANCE, case);
        }
    }
    let model = NoiseModel::new(Prediction::Eps);
    let sigmas: Vec<_> = (0..1000).map(|t| model.sigma(f64::from(t))).collect();
    let expected = &golden::load("tables")["sd_sigmas"];
    assert_close(&sigmas, expected, TIGHT_TOLERANCE, "the table");
}

#[test]
fn a_checkpoints_alphas_are_used_even_when_rounded() -> Result<()> {
    let rounded: Vec<_> = alphas_cumprod(0.00085, 0.012)
        .into_iter()
        .map(|alpha| half::f16::from_f64(alpha).to_f64())
        .collect();
    let model = NoiseModel::new(Prediction::Eps).with_alphas_cumprod_unchecked(&rounded);
    let sigmas = sigmas_of(&model, Scheduler::Discrete, 8)?;
    let expected = &golden::load("models")["f16_alphas_discrete_8"];
    assert_close(&sigmas, expected, TIGHT_TOLERANCE, "f16");
    Ok(())
}

#[test]
fn schedulers_give_the_reference_sigmas() -> Result<()> {
    let golden = golden::load("sigmas");
    let models = golden::load("models");
    let cases = list(&golden["cases"]);
    // stable-diffusion.cpp lacks these two. They are checked through diffusers' images.
    assert_eq!(
        untested(Scheduler::VARIANTS, cases, "scheduler"),
        ["flux1", "linear"]
    );
    for case in cases {
        let model = &models["models"][case["model"].as_str().unwrap()];
        let ays = if model["family"] == "sdxl" {
            AYS_SDXL
        } else {
            AYS_SD1
        };
        let schedule = Schedule {
            model: &golden::noise_model(model),
            ays,
            steps: integer(&case["steps"]),
            latent_pixels: case["seq"].as_u64().unwrap_or(4096) as usize,
            extra: &extra_args(case),
        };
        let result = schedule.sigmas(parse(&case["scheduler"]));
        if case.get("refuse").is_some() {
            assert!(result.is_err(), "{case}");
        } else {
            assert_close(&result?, &case["sigmas"], TIGHT_TOLERANCE, case);
        }
    }
    Ok(())
}

/// The denoiser behind the golden numbers, for a scalar `condition`.
fn toy_estimate(x: &[f64], sigma: f64, alpha: f64, condition: f64) -> Latent {
    let variance = alpha * alpha + sigma * sigma;
    let mut denoised = Vec::new();
    for (index, x) in x.iter().enumerate() {
        let mean = 0.6 * (1.3 * index as f64 + condition).sin();
        let ripple = 0.3 * sigma / (alpha + sigma) * (2.0 * x / variance.sqrt() + condition).sin();
        denoised.push(mean + alpha * (x - alpha * mean) / variance + ripple);
    }
    denoised
}

/// [`toy_estimate`] with a CFG scale of 2.
fn toy_denoiser(x: &[f64], sigma: f64, flow: bool) -> Denoised {
    let alpha = if flow { 1.0 - sigma } else { 1.0 };
    let cond = toy_estimate(x, sigma, alpha, 0.5);
    let uncond = toy_estimate(x, sigma, alpha, 2.0);
    Denoised {
        denoised: linear_combination(&[(2.0, &cond), (-1.0, &uncond)]),
        uncond_denoised: Some(uncond),
    }
}

/// A tree's seed is the bits of two floats, so a difference in the last place of either changes all
/// its noise. This checks that the seed is close to the reference's, then samples with the latter.
fn sample_with_tree_seed(sampling: &mut SamplingLoop, x: Latent, hex: &str) -> Result<Latent> {
    let seed = u64::from_str_radix(hex, 16).unwrap();
    let mut tree = BrownianTree::new(sampling.sigmas, x.len(), sampling.noise).unwrap();
    assert!((tree.seed as u32).abs_diff(seed as u32) < 16);
    assert!((tree.seed >> 32).abs_diff(seed >> 32) < 16);
    tree.seed = seed;
    dpmpp_2m_sde(sampling, x, Some(&tree))
}

#[test]
fn samplers_reach_the_reference_latents() -> Result<()> {
    let golden = golden::load("samplers");
    let cases = list(&golden["cases"]);
    assert!(untested(Sampler::VARIANTS, cases, "sampler").is_empty());
    for case in cases {
        let sampler: Sampler = parse(&case["sampler"]);
        let schedule = case["schedule"].as_str().unwrap();
        let sigmas = numbers(&golden["schedules"][schedule]);
        let flow = schedule.starts_with("flow");
        let eta = number(&case["eta"]);
        let mut noise = generator(case);
        let mut call_sigmas = Vec::new();
        let x = linear_combination(&[(sigmas[0], &noise.draw(20))]);
        let mut sampling = SamplingLoop {
            denoise: &mut |x, sigma| {
                call_sigmas.push(sigma);
                Ok(toy_denoiser(x, sigma, flow))
            },
            on_step: &|| (),
            sigmas: &sigmas,
            noise: &mut noise,
            eta,
            flow,
            extra: &extra_args(case),
        };
        let x = match case["tree_seed"].as_str() {
            Some(seed) => sample_with_tree_seed(&mut sampling, x, seed)?,
            None => sampler.run(&mut sampling, x)?,
        };
        let tolerance = if sampler == Sampler::Tcd && eta > 0.0 {
            1e-3
        } else {
            LOOSE_TOLERANCE
        };
        match case.get("x") {
            Some(expected) => assert_close(&x, expected, tolerance, case),
            None => assert!(x.iter().all(|value| value.is_finite()), "{case}"),
        }
        assert_eq!(call_sigmas.len(), integer(&case["calls"]), "{case}");
        assert_eq!(noise.draws as usize, integer(&case["draws"]), "{case}");
        if let Some(expected) = case.get("call_sigmas") {
            assert_close(&call_sigmas, expected, TIGHT_TOLERANCE, case);
        }
    }
    Ok(())
}

#[test]
fn every_sampler_stays_finite_on_repeated_sigmas() -> Result<()> {
    let model = NoiseModel::new(Prediction::Eps);
    for name in Sampler::VARIANTS {
        let sampler: Sampler = name.parse().unwrap();
        let mut sigmas = sigmas_of(&model, Scheduler::Lcm, 160)?;
        if sampler.needs_distinct_sigmas() {
            sigmas.dedup();
        }
        let mut sampling = SamplingLoop {
            denoise: &mut |x, sigma| Ok(toy_denoiser(x, sigma, false)),
            on_step: &|| (),
            sigmas: &sigmas,
            noise: &mut NoiseGenerator::new(Rng::Cuda, 1),
            eta: 1.0,
            flow: false,
            extra: &ExtraSampleArgs::default(),
        };
        let x = sampler.run(&mut sampling, vec![3.0; 4])?;
        assert!(x.iter().all(|value| value.is_finite()), "{sampler}");
    }
    Ok(())
}

#[test]
fn samplers_have_the_reference_defaults() {
    let golden = golden::load("models");
    for &name in Sampler::VARIANTS {
        let sampler: Sampler = name.parse().unwrap();
        let eta = golden["default_eta"][name].as_f64().unwrap_or(0.0);
        let scheduler = golden["scheduler_of_sampler"].get(name).map(parse);
        assert_eq!(sampler.default_eta().unwrap_or(0.0), eta);
        assert_eq!(sampler.scheduler(), scheduler);
    }
}

#[test]
fn strength_selects_the_first_step() {
    for row in list(&golden::load("img2img")["strength"]) {
        let steps = integer(&row[0]);
        let strength = number(&row[1]) as f32;
        assert_eq!(first_step(steps, strength), integer(&row[2]), "{row}");
    }
}

#[test]
fn extra_sample_args_are_validated() -> Result<()> {
    for invalid in [
        "gama=1",
        "gamma",
        "gamma=nan",
        "gamma=1,5",
        "lms_max_order=0",
    ] {
        assert!(ExtraSampleArgs::parse(invalid).is_err(), "{invalid}");
    }
    let args = ExtraSampleArgs::parse("gamma=1, alpha=0.5")?;
    assert_eq!(args.unused_keys(&["euler_ge", "karras"]), ["alpha"]);
    Ok(())
}

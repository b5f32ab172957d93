//! The public sampling library, against stable-diffusion.cpp's numbers in `tests/data/sampling` and
//! against exact solutions for Gaussian data.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use anyhow::Result;
use rushlight::Error;
use rushlight::candle_core::{DType, Device, Tensor};
use rushlight::sampling::{
    AYS_SDXL, Cfg, Denoiser, DenoiserOutput, NetworkDenoiser, NoiseGenerator, NoiseModel,
    Prediction, Rng, Sampler, SamplerOptions, Scheduler, SchedulerOptions,
};
use serde_json::Value;
use strum::VariantNames;

use crate::support::{assert_mentions, data};

const CPU: &Device = &Device::Cpu;
/// For sigmas and noise, which the reference computed in f32.
const FINE: f64 = 2e-5;
/// For timesteps and latents, where its rounding errors have added up.
const COARSE: f64 = 2e-4;

fn golden(name: &str) -> Value {
    let bytes = std::fs::read(data(&format!("sampling/{name}.json"))).unwrap();
    serde_json::from_slice(&bytes).unwrap()
}

fn list(value: &Value) -> &[Value] {
    let list = value.as_array().unwrap();
    assert!(!list.is_empty());
    list
}

fn numbers(value: &Value) -> Vec<f64> {
    serde_json::from_value(value.clone()).unwrap()
}

fn integer(value: &Value) -> usize {
    value.as_u64().unwrap() as usize
}

fn parse<T: FromStr<Err: Debug>>(value: &Value) -> T {
    value.as_str().unwrap().parse().unwrap()
}

fn generator(case: &Value) -> NoiseGenerator {
    NoiseGenerator::new(parse(&case["rng"]), case["seed"].as_u64().unwrap())
}

fn noise_model(description: &Value) -> rushlight::Result<NoiseModel> {
    let model = NoiseModel::new(parse(&description["prediction"]));
    match description["shift"].as_f64() {
        Some(shift) => model.with_flow_shift(shift),
        None => Ok(model),
    }
}

fn all_samplers() -> impl Iterator<Item = Sampler> {
    Sampler::VARIANTS.iter().map(|name| name.parse().unwrap())
}

fn values(tensor: &Tensor) -> Vec<f64> {
    let tensor = tensor.to_dtype(DType::F64).unwrap();
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

#[track_caller]
fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64, case: impl Display) {
    assert_eq!(actual.len(), expected.len(), "{case}");
    for (actual, expected) in actual.iter().zip(expected) {
        assert!(
            (actual - expected).abs() <= tolerance * expected.abs().max(1.0),
            "{actual} is not {expected} in {case}"
        );
    }
}

#[track_caller]
fn assert_invalid<T>(result: rushlight::Result<T>, setting: &str, words: &[&str]) {
    let error = result.err().expect("it was accepted");
    assert!(
        matches!(error, Error::Setting { name, .. } if name == setting),
        "{error}"
    );
    assert_mentions(error, words);
}

#[test]
fn a_seed_gives_the_reference_noise() -> Result<()> {
    for case in list(&golden("rng")["streams"]) {
        let mut noise = generator(case);
        for expected in list(&case["draws"]) {
            let expected = numbers(expected);
            let actual = noise.randn((1, expected.len()), DType::F32, CPU)?;
            assert_close(&values(&actual), &expected, FINE, case);
        }
    }
    Ok(())
}

#[test]
fn schedulers_give_the_reference_sigmas() -> Result<()> {
    let models = golden("models");
    for case in list(&golden("sigmas")["cases"]) {
        let description = &models["models"][case["model"].as_str().unwrap()];
        let mut options =
            SchedulerOptions::default().extra_sample_args(case["extra"].as_str().unwrap_or(""));
        if let Some(pixels) = case.get("seq") {
            options = options.latent_size(integer(pixels), 1);
        }
        if description["family"] == "sdxl" {
            options = options.ays_table(AYS_SDXL);
        }
        let scheduler: Scheduler = parse(&case["scheduler"]);
        let model = noise_model(description)?;
        let sigmas = scheduler.sigmas_with(&model, integer(&case["steps"]), &options);
        if case.get("refuse").is_some() {
            assert_invalid(sigmas, "scheduler", &["flow"]);
        } else {
            assert_close(&sigmas?, &numbers(&case["sigmas"]), FINE, case);
        }
    }
    Ok(())
}

#[test]
fn a_beta_schedule_sets_the_sigmas() -> Result<()> {
    // σ = √((1 − ᾱ)/ᾱ), so this ᾱ has σ = t + 1.
    let alphas: Vec<f64> = (1..=1000).map(|t| 1.0 / f64::from(1 + t * t)).collect();
    let model = NoiseModel::new(Prediction::V).with_alphas_cumprod(&alphas)?;
    let sigmas = Scheduler::Simple.sigmas(&model, 4)?;
    assert_close(&sigmas, &[1000.0, 750.0, 500.0, 250.0, 0.0], 1e-9, "sigmas");
    assert_close(&[model.timestep(500.0)], &[499.0], 1e-9, "timestep");
    Ok(())
}

/// The denoiser behind `samplers.json`.
struct ToyDenoiser {
    condition: f64,
    flow: bool,
}

impl Denoiser for ToyDenoiser {
    fn denoise(&mut self, x: &Tensor, sigma: f64) -> rushlight::Result<DenoiserOutput> {
        let alpha = if self.flow { 1.0 - sigma } else { 1.0 };
        let variance = alpha * alpha + sigma * sigma;
        let mut denoised = Vec::new();
        for (index, x) in values(x).into_iter().enumerate() {
            let mean = 0.6 * (1.3 * index as f64 + self.condition).sin();
            let ripple = (2.0 * x / variance.sqrt() + self.condition).sin();
            let linear = mean + alpha * (x - alpha * mean) / variance;
            denoised.push(linear + 0.3 * sigma / (alpha + sigma) * ripple);
        }
        Ok(Tensor::from_vec(denoised, x.shape(), CPU)?.into())
    }

    fn is_flow(&self) -> bool {
        self.flow
    }
}

#[test]
fn samplers_with_cfg_reach_the_reference_latents() -> Result<()> {
    let golden = golden("samplers");
    for case in list(&golden["cases"]) {
        let sampler: Sampler = parse(&case["sampler"]);
        let eta = case["eta"].as_f64().unwrap();
        let schedule = case["schedule"].as_str().unwrap();
        let sigmas = numbers(&golden["schedules"][schedule]);
        let flow = schedule.starts_with("flow");
        let toy = |condition| ToyDenoiser { condition, flow };
        let mut denoiser = Cfg::new(toy(0.5), toy(2.0), 2.0)?;
        let options = SamplerOptions::default()
            .eta(eta)
            .extra_sample_args(case["extra"].as_str().unwrap_or(""));
        let mut noise = generator(case);
        let x = (noise.randn((1, 4, 5), DType::F64, CPU)? * sigmas[0])?;
        let latent = sampler.sample_with(&mut denoiser, &x, &sigmas, &mut noise, &options)?;
        // The reference gave NaN where there is no `x`. A Brownian tree's noise depends on the last
        // bits of two floats, so the unit tests check it from the reference's own tree seed.
        if case.get("x").is_none() || (case.get("tree_seed").is_some() && eta > 0.0) {
            continue;
        }
        let tolerance = if sampler == Sampler::Tcd && eta > 0.0 {
            1e-3
        } else {
            COARSE
        };
        assert_close(&values(&latent), &numbers(&case["x"]), tolerance, case);
    }
    Ok(())
}

#[test]
fn a_network_gets_the_reference_timesteps_and_scalings() -> Result<()> {
    let golden = golden("models");
    let x = Tensor::new(&[1f32, 0.0], CPU)?;
    for case in list(&golden["maps"]) {
        let name = case["model"].as_str().unwrap();
        // Z-Image counts its timesteps backwards, which is left to the network.
        if name == "z_image" {
            continue;
        }
        let model = noise_model(&golden["models"][name])?;
        let timesteps = numbers(&case["timestep"]);
        for (index, sigma) in numbers(&case["sigma"]).into_iter().enumerate() {
            let scalings = numbers(&case["c_skip_out_in"][index]);
            let mut denoiser = NetworkDenoiser::new(&model, |input, timestep| {
                assert_close(&[timestep], &[timesteps[index]], COARSE, case);
                assert_close(&values(input), &[scalings[2], 0.0], FINE, case);
                Ok(Tensor::new(&[0f32, 1.0], CPU)?)
            });
            // With this input and output, the estimate is [c_skip, c_out].
            let output = denoiser.denoise(&x, sigma)?;
            assert_close(&values(&output.denoised), &scalings[..2], FINE, case);
        }
    }
    Ok(())
}

/// The mean and standard deviation of the Gaussian data.
const MEAN: f64 = 0.7;
const STD: f64 = 0.5;

/// E[data | x], where x = alpha·data + sigma·noise.
fn posterior_mean(x: &Tensor, alpha: f64, sigma: f64) -> rushlight::Result<Tensor> {
    let gain = alpha * STD * STD / ((alpha * STD).powi(2) + sigma * sigma);
    Ok(x.affine(gain, MEAN * (1.0 - gain * alpha))?)
}

fn ideal_denoiser(x: &Tensor, sigma: f64) -> rushlight::Result<Tensor> {
    posterior_mean(x, 1.0, sigma)
}

/// The ODE keeps each element's z-score, so it takes this latent at `sigma` to `MEAN + STD * z`.
fn exact_path(z: &Tensor, alpha: f64, sigma: f64) -> Result<Tensor> {
    Ok(z.affine((alpha * STD).hypot(sigma), alpha * MEAN)?)
}

/// The largest distance from the ODE's solution after `sigmas`.
fn ode_error(
    sampler: Sampler,
    denoiser: &mut dyn Denoiser,
    sigmas: &[f64],
    dtype: DType,
) -> Result<f64> {
    let z = Tensor::new(&[[-2.0, -0.5], [1.0, 2.0]], CPU)?;
    let alpha = if denoiser.is_flow() {
        1.0 - sigmas[0]
    } else {
        1.0
    };
    // Transposed, so that the input is not contiguous.
    let x = exact_path(&z, alpha, sigmas[0])?.to_dtype(dtype)?.t()?;
    let options = SamplerOptions::default()
        .eta(0.0)
        .extra_sample_args("lms_shift=0");
    let mut noise = NoiseGenerator::new(Rng::Cuda, 0);
    let latent = sampler.sample_with(denoiser, &x, sigmas, &mut noise, &options)?;
    assert_eq!(latent.dtype(), dtype);
    let error = (latent.to_dtype(DType::F64)? - exact_path(&z, 1.0, 0.0)?.t()?)?;
    Ok(error.abs()?.max_all()?.to_scalar()?)
}

#[test]
fn samplers_converge_to_the_ode_solution_at_their_order() -> Result<()> {
    let model = NoiseModel::new(Prediction::EdmV);
    let coarse = Scheduler::Karras.sigmas(&model, 50)?;
    let fine = Scheduler::Karras.sigmas(&model, 200)?;
    // Four times the steps divide the error by 4 at first order, and by 16 at second order.
    let first_order = [Sampler::Euler, Sampler::EulerA, Sampler::EulerCfgPp];
    let higher_order = [
        Sampler::Heun,
        Sampler::Dpm2,
        Sampler::Dpmpp2sA,
        Sampler::Dpmpp2m,
        Sampler::Dpmpp2mSde,
        Sampler::Res2s,
        Sampler::ResMultistep,
        Sampler::Lms,
    ];
    for (samplers, min_gain) in [(&first_order[..], 3.5), (&higher_order[..], 12.0)] {
        for &sampler in samplers {
            let coarse_error = ode_error(sampler, &mut ideal_denoiser, &coarse, DType::F64)?;
            let fine_error = ode_error(sampler, &mut ideal_denoiser, &fine, DType::F64)?;
            assert!(
                coarse_error > min_gain * fine_error,
                "{sampler}: {coarse_error}, then {fine_error}"
            );
        }
    }
    Ok(())
}

/// The ideal network for the Gaussian data, from each prediction's definition.
fn ideal_network(
    model: &NoiseModel,
    prediction: Prediction,
    input: &Tensor,
    timestep: f64,
) -> rushlight::Result<Tensor> {
    const EDM_SIGMA_DATA: f64 = 0.5;
    let sigma = match prediction {
        Prediction::Edm | Prediction::EdmV => (4.0 * timestep).exp(),
        Prediction::Flow => timestep / 1000.0,
        Prediction::FluxFlow => timestep,
        _ => model.sigma(timestep),
    };
    // input = signal_scale * data + noise_scale * eps
    let is_flow = matches!(prediction, Prediction::Flow | Prediction::FluxFlow);
    let signal_scale = match prediction {
        _ if is_flow => 1.0 - sigma,
        Prediction::Edm => 1.0 / sigma.hypot(EDM_SIGMA_DATA),
        _ => 1.0 / sigma.hypot(1.0),
    };
    let noise_scale = if is_flow { sigma } else { sigma * signal_scale };
    let x = input.to_dtype(DType::F64)?;
    let data = posterior_mean(&x, signal_scale, noise_scale)?;
    let eps = ((x - (&data * signal_scale)?)? / noise_scale)?;
    let output = match prediction {
        Prediction::Eps => eps,
        Prediction::V | Prediction::EdmV => ((eps * signal_scale)? - (data * noise_scale)?)?,
        // The training target of Karras et al. 2022, equation 8, with table 1's c_skip and c_out.
        Prediction::Edm => {
            let data_term = (data * (noise_scale / EDM_SIGMA_DATA))?;
            (data_term - (eps * (signal_scale * EDM_SIGMA_DATA))?)?
        }
        _ => (eps - data)?,
    };
    Ok(output.to_dtype(input.dtype())?)
}

#[test]
fn every_prediction_follows_the_ode_in_every_dtype() -> Result<()> {
    for name in Prediction::VARIANTS {
        let prediction: Prediction = name.parse()?;
        let model = NoiseModel::new(prediction);
        let sigmas = Scheduler::Karras.sigmas(&model, 100)?;
        for dtype in [DType::F64, DType::F32, DType::F16, DType::BF16] {
            let mut denoiser = NetworkDenoiser::new(&model, |input, timestep| {
                assert_eq!(input.dtype(), dtype);
                ideal_network(&model, prediction, input, timestep)
            });
            let error = ode_error(Sampler::Heun, &mut denoiser, &sigmas, dtype)?;
            // The last step, from σ = 0.03, loses σ²/(2·STD²) = 0.002. Near the results, bf16's
            // values are 0.008 apart.
            let tolerance = if dtype == DType::BF16 { 0.02 } else { 0.005 };
            assert!(error < tolerance, "{prediction} in {dtype:?}: {error}");
        }
    }
    Ok(())
}

#[test]
fn stochastic_samplers_keep_the_distribution_of_the_data() -> Result<()> {
    let sigmas = Scheduler::Karras.sigmas(&NoiseModel::new(Prediction::Eps), 200)?;
    let stochastic = all_samplers().filter(|sampler| sampler.default_eta() == Some(1.0));
    let stochastic: Vec<_> = stochastic.collect();
    assert_eq!(stochastic.len(), 6);
    for sampler in stochastic {
        let mut noise = NoiseGenerator::new(Rng::Cpu, 1);
        // Each step removes some of this variance, and the sampler's noise must restore it.
        let x = exact_path(&noise.randn(2000, DType::F64, CPU)?, 1.0, sigmas[0])?;
        let latent = sampler.sample(&mut ideal_denoiser, &x, &sigmas, &mut noise)?;
        let mean: f64 = latent.mean_all()?.to_scalar()?;
        let std = latent.var(0)?.to_scalar::<f64>()?.sqrt();
        // The standard errors are 0.011 and 0.008.
        assert!((mean - MEAN).abs() < 0.04, "{sampler}: mean {mean}");
        assert!((std - STD).abs() < 0.04, "{sampler}: std {std}");
    }
    Ok(())
}

#[test]
fn img2img_starts_from_the_models_mix_of_latent_and_noise() -> Result<()> {
    let latent = Tensor::new(&[2f32, 0.0], CPU)?;
    let noise = Tensor::new(&[0f32, 4.0], CPU)?;
    for (prediction, expected) in [(Prediction::V, [2.0, 1.0]), (Prediction::Flow, [1.5, 1.0])] {
        let model = NoiseModel::new(prediction);
        assert_eq!(
            values(&model.noisy_latent(&latent, &noise, 0.25)?),
            expected
        );
        let mismatch = model.noisy_latent(&latent, &noise.unsqueeze(0)?, 0.25);
        assert!(matches!(mismatch, Err(Error::Shape(_))));
        assert_invalid(model.noisy_latent(&latent, &noise, -1.0), "sigma", &["-1"]);
    }
    Ok(())
}

fn sample_ones(
    sampler: Sampler,
    denoiser: &mut dyn Denoiser,
    sigmas: &[f64],
) -> rushlight::Result<Tensor> {
    let x = Tensor::ones((2, 3), DType::F32, CPU)?;
    sampler.sample(denoiser, &x, sigmas, &mut NoiseGenerator::new(Rng::Cuda, 0))
}

fn cancel(_: &Tensor, _: f64) -> rushlight::Result<Tensor> {
    Err(Error::Cancelled)
}

#[test]
fn a_denoiser_can_cancel_and_cfg_at_scale_1_skips_the_unconditional_one() -> Result<()> {
    let mut guided = Cfg::new(ideal_denoiser, cancel, 2.0)?;
    let result = sample_ones(Sampler::Euler, &mut guided, &[0.5, 0.0]);
    assert!(matches!(result, Err(Error::Cancelled)));

    let mut unguided = Cfg::new(ideal_denoiser, cancel, 1.0)?;
    let latent = sample_ones(Sampler::Euler, &mut unguided, &[STD, 0.0])?;
    // At σ = STD the estimate is halfway between x and the mean.
    assert_close(&values(&latent), &[0.85; 6], FINE, "scale 1");
    Ok(())
}

#[test]
fn every_sampler_takes_repeated_sigmas_and_a_nonzero_end() {
    for sampler in all_samplers() {
        for sigmas in [&[2.0, 2.0, 1.0, 1.0, 0.5, 0.0][..], &[2.0, 1.0, 1.0]] {
            let result = sample_ones(sampler, &mut ideal_denoiser, sigmas);
            assert!(result.is_ok(), "{sampler} on {sigmas:?}: {result:?}");
        }
    }
}

#[test]
fn invalid_sigmas_are_errors() {
    let cases: [(&[f64], &str); 8] = [
        (&[], "needs two"),
        (&[1.0], "needs two"),
        (&[1.0, 2.0, 0.0], "2 follows 1"),
        (&[1.0, f64::NAN, 0.0], "NaN"),
        (&[f64::INFINITY, 0.0], "inf"),
        (&[1.0, -1.0], "negative"),
        (&[1.0, 0.0, 0.0], "only the last"),
        (&[1.0, 1.0], "all equal"),
    ];
    for sampler in all_samplers() {
        for (sigmas, message) in cases {
            assert_invalid(
                sample_ones(sampler, &mut cancel, sigmas),
                "sigmas",
                &[message],
            );
        }
    }
    let mut flow = NetworkDenoiser::new(&NoiseModel::new(Prediction::Flow), cancel);
    let result = sample_ones(Sampler::Euler, &mut flow, &[14.6, 0.0]);
    assert_invalid(result, "sigmas", &["flow", "14.6"]);
}

#[test]
fn invalid_denoiser_outputs_are_errors() -> Result<()> {
    let error = |denoiser: &mut dyn Denoiser| {
        sample_ones(Sampler::Heun, denoiser, &[2.0, 1.0, 0.0]).unwrap_err()
    };
    let mut transpose = |x: &Tensor, _: f64| Ok(x.t()?);
    let model = NoiseModel::new(Prediction::Eps);
    assert_mentions(error(&mut transpose), &["denoiser", "[3, 2]", "[2, 3]"]);
    assert_mentions(
        error(&mut NetworkDenoiser::new(&model, transpose)),
        &["network", "[3, 2]"],
    );
    assert_mentions(
        error(&mut Cfg::new(ideal_denoiser, transpose, 2.0)?),
        &["unconditional", "[3, 2]"],
    );
    let mut integers = |x: &Tensor, _: f64| Ok(x.to_dtype(DType::U8)?);
    assert_mentions(error(&mut integers), &["denoiser", "U8"]);
    let mut nan = |x: &Tensor, _: f64| Ok((x * f64::NAN)?);
    assert!(matches!(
        error(&mut nan),
        Error::NotFinite {
            stage: "denoiser",
            ..
        }
    ));
    let mut beyond_f32 = |x: &Tensor, _: f64| Ok(Tensor::full(1e100, x.shape(), CPU)?);
    assert!(matches!(
        error(&mut beyond_f32),
        Error::NotFinite {
            stage: "sampler",
            ..
        }
    ));
    Ok(())
}

#[test]
fn invalid_sampler_arguments_are_errors() -> Result<()> {
    let mut noise = NoiseGenerator::new(Rng::Cuda, 0);
    assert_invalid(noise.randn(2, DType::U32, CPU), "dtype", &["U32"]);
    assert_invalid(noise.randn((usize::MAX, 2), DType::F32, CPU), "shape", &[]);

    let mut sample = |x: &Tensor, options: SamplerOptions| {
        Sampler::Tcd.sample_with(&mut cancel, x, &[1.0, 0.0], &mut noise, &options)
    };
    let options = SamplerOptions::default;
    let x = Tensor::new(1f32, CPU)?;
    assert_invalid(sample(&(&x * f64::NAN)?, options()), "x", &["NaN"]);
    assert_invalid(sample(&x.to_dtype(DType::I64)?, options()), "x", &["I64"]);
    for eta in [-0.1, 1.5, f64::NAN] {
        assert_invalid(sample(&x, options().eta(eta)), "eta", &["0 to 1"]);
    }
    let typo = options().extra_sample_args("gama=1");
    assert_invalid(sample(&x, typo), "extra_sample_args", &["gama", "gamma"]);

    assert_invalid(Cfg::new(cancel, cancel, f64::NAN), "scale", &["NaN"]);
    let flow = NetworkDenoiser::new(&NoiseModel::new(Prediction::Flow), cancel);
    assert_invalid(Cfg::new(flow, cancel, 2.0), "uncond", &["flow"]);
    Ok(())
}

#[test]
fn invalid_models_and_schedules_are_errors() {
    let eps = || NoiseModel::new(Prediction::Eps);
    let flow = || NoiseModel::new(Prediction::Flow);
    assert_invalid(eps().with_flow_shift(3.0), "flow_shift", &["not a flow"]);
    assert_invalid(flow().with_flow_shift(f64::NAN), "flow_shift", &["NaN"]);
    assert_invalid(
        flow().with_alphas_cumprod(&[0.5; 1000]),
        "alphas_cumprod",
        &[],
    );
    let rising = (1..=1000).map(|t| f64::from(t) / 1000.0).collect();
    for alphas in [vec![0.5; 10], vec![0.0; 1000], rising] {
        assert_invalid(eps().with_alphas_cumprod(&alphas), "alphas_cumprod", &[]);
    }

    for steps in [0, usize::MAX] {
        assert_invalid(Scheduler::Karras.sigmas(&eps(), steps), "steps", &[]);
    }
    assert_invalid(
        Scheduler::Flux2.sigmas(&flow(), 4),
        "latent_size",
        &["flux2"],
    );
    let huge = SchedulerOptions::default().latent_size(usize::MAX, 2);
    assert_invalid(
        Scheduler::Flux.sigmas_with(&flow(), 4, &huge),
        "scheduler",
        &["finite"],
    );
    for table in [vec![], vec![1.0, 2.0], vec![1.0, 0.0]] {
        let options = SchedulerOptions::default().ays_table(table);
        assert_invalid(
            Scheduler::Ays.sigmas_with(&eps(), 4, &options),
            "ays_table",
            &[],
        );
    }
}

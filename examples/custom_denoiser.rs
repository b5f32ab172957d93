//! Trains a small flow-matching network in plain candle, and samples it with rushlight's samplers
//! and CFG: `cargo run --release --example custom_denoiser`.
//!
//! The data are points on two concentric rings, and the condition says which ring. The example
//! checks that the samples land on the ring that was asked for, and saves a plot of them.

use anyhow::ensure;
use rushlight::candle_core::{self, DType, Device, Module, Tensor};
use rushlight::candle_nn::{self, AdamW, Linear, Optimizer, VarBuilder, VarMap};
use rushlight::image::{Rgb, RgbImage};
use rushlight::sampling::{
    Cfg, NetworkDenoiser, NoiseGenerator, NoiseModel, Prediction, Rng, Sampler, Scheduler,
};

const HIDDEN_SIZE: usize = 64;
const BATCH_SIZE: usize = 256;
const TRAINING_STEPS: usize = 3000;
const SAMPLES: usize = 1000;
const PLOT_SIZE: u32 = 512;
/// The condition of the unconditional model. Otherwise the condition is the ring's radius.
const UNCONDITIONAL: f32 = 0.0;

/// An MLP that predicts the flow, `noise - data`.
struct Network {
    hidden: Vec<Linear>,
    output: Linear,
}

impl Network {
    fn new(weights: VarBuilder) -> candle_core::Result<Self> {
        Ok(Self {
            hidden: vec![
                candle_nn::linear(4, HIDDEN_SIZE, weights.pp("hidden.0"))?,
                candle_nn::linear(HIDDEN_SIZE, HIDDEN_SIZE, weights.pp("hidden.1"))?,
                candle_nn::linear(HIDDEN_SIZE, HIDDEN_SIZE, weights.pp("hidden.2"))?,
            ],
            output: candle_nn::linear(HIDDEN_SIZE, 2, weights.pp("output"))?,
        })
    }

    /// `x` is `[batch, 2]`. `time`, from 0 to 1, and `condition` are `[batch, 1]`.
    fn forward(
        &self,
        x: &Tensor,
        time: &Tensor,
        condition: &Tensor,
    ) -> candle_core::Result<Tensor> {
        let mut hidden = Tensor::cat(&[x, time, condition], 1)?;
        for layer in &self.hidden {
            hidden = layer.forward(&hidden)?.relu()?;
        }
        self.output.forward(&hidden)
    }

    /// [`Self::forward`] with one timestep, from 0 to 1000, and one condition for the whole batch.
    fn predict(&self, x: &Tensor, timestep: f64, condition: f32) -> rushlight::Result<Tensor> {
        let column = (x.dim(0)?, 1);
        let time = Tensor::full(timestep as f32 / 1000.0, column, x.device())?;
        let condition = Tensor::full(condition, column, x.device())?;
        Ok(self.forward(x, &time, &condition)?)
    }
}

/// Flow matching on rings of radius 1 and 2. A fifth of the examples are unconditional, for CFG.
fn train(device: &Device) -> candle_core::Result<Network> {
    let variables = VarMap::new();
    let network = Network::new(VarBuilder::from_varmap(&variables, DType::F32, device))?;
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 0.0)?;
    let uniform = || Tensor::rand(0f32, 1.0, (BATCH_SIZE, 1), device);
    for step in 0..TRAINING_STEPS {
        let radius = (uniform()?.round()? + 1.0)?;
        let angle = (uniform()? * std::f64::consts::TAU)?;
        let data = Tensor::cat(&[angle.cos()?, angle.sin()?], 1)?.broadcast_mul(&radius)?;
        let condition = (radius * uniform()?.gt(0.2)?.to_dtype(DType::F32)?)?;
        let time = uniform()?;
        let flow = (data.randn_like(0.0, 1.0)? - &data)?;
        let x = (data + flow.broadcast_mul(&time)?)?;
        let loss = candle_nn::loss::mse(&network.forward(&x, &time, &condition)?, &flow)?;
        optimizer.set_learning_rate(0.01 * (1.0 - step as f64 / TRAINING_STEPS as f64));
        optimizer.backward_step(&loss)?;
    }
    Ok(network)
}

/// `[SAMPLES, 2]` points on the ring of `radius`.
fn sample(network: &Network, radius: f32, device: &Device) -> rushlight::Result<Tensor> {
    let model = NoiseModel::new(Prediction::Flow).with_flow_shift(1.0)?;
    let sigmas = Scheduler::Simple.sigmas(&model, 30)?;

    let cond = NetworkDenoiser::new(&model, |x, t| network.predict(x, t, radius));
    let uncond = NetworkDenoiser::new(&model, |x, t| network.predict(x, t, UNCONDITIONAL));
    let mut denoiser = Cfg::new(cond, uncond, 1.2)?;

    let mut noise = NoiseGenerator::new(Rng::Cuda, 42);
    let x = (noise.randn((SAMPLES, 2), DType::F32, device)? * sigmas[0])?;
    Sampler::Dpmpp2sA.sample(&mut denoiser, &x, &sigmas, &mut noise)
}

/// The plot spans -2.5 to 2.5.
fn to_pixel(coordinate: f32) -> u32 {
    let pixel = (coordinate / 5.0 + 0.5) * PLOT_SIZE as f32;
    (pixel as u32).min(PLOT_SIZE - 1)
}

fn main() -> anyhow::Result<()> {
    let device = Device::cuda_if_available(0)?;
    let network = train(&device)?;
    let mut plot = RgbImage::new(PLOT_SIZE, PLOT_SIZE);
    for (radius, color) in [(1.0, Rgb([255, 170, 60])), (2.0, Rgb([90, 200, 255]))] {
        let mut on_ring = 0;
        for point in sample(&network, radius, &device)?.to_vec2::<f32>()? {
            if (point[0].hypot(point[1]) - radius).abs() < 0.2 {
                on_ring += 1;
            }
            plot.put_pixel(to_pixel(point[0]), to_pixel(point[1]), color);
        }
        println!("radius {radius}: {on_ring} of {SAMPLES} samples are within 0.2 of the ring");
        // Of the initial noise, 24% is that close to the inner ring and 11% to the outer.
        ensure!(on_ring > SAMPLES * 9 / 10, "the samples missed the ring");
    }
    plot.save("output-rings.png")?;
    println!("wrote output-rings.png");
    Ok(())
}

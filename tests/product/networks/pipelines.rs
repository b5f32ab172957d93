//! diffusers' pipelines, rebuilt from the public networks and samplers without an engine. The
//! expected images are diffusers' own (`tools/fixtures/tiny.py`).

use anyhow::Result;
use rushlight::candle_core::{D, DType, Device, IndexOp, Tensor};
use rushlight::candle_nn::ops::{pixel_shuffle, pixel_unshuffle};
use rushlight::image::RgbImage;
use rushlight::models::Vae;
use rushlight::picture;
use rushlight::sampling::{
    Cfg, Denoiser, NetworkDenoiser, NoiseGenerator, NoiseModel, Prediction, Rng, Sampler,
    Scheduler, SchedulerOptions,
};

use super::fixtures::Network;
use super::tokens::{CLIP_END, FOX, NEGATIVE, Prompt, QWEN_PAD, padded};
use crate::support::{F32_PSNR, Sandbox, assert_psnr_above, data};

const CLIP_TOKENS: usize = 77;
const CFG_SCALE: f64 = 3.0;
const CONTROL_STRENGTH: f32 = 0.7;

/// What `torch.randn` gives first, with the fixtures' seed.
fn noise(dims: &[usize]) -> Result<Tensor> {
    Ok(NoiseGenerator::new(Rng::Cpu, 42).randn(dims, DType::F32, &Device::Cpu)?)
}

fn euler(denoiser: &mut impl Denoiser, x: &Tensor, sigmas: &[f64]) -> Result<Tensor> {
    let mut unused_noise = NoiseGenerator::new(Rng::Cpu, 0);
    Ok(Sampler::Euler.sample(denoiser, x, sigmas, &mut unused_noise)?)
}

/// `network` takes the latent, the timestep and one prompt's conditioning.
fn euler_with_cfg<C>(
    model: &NoiseModel,
    network: impl Fn(&Tensor, f64, &C) -> rushlight::Result<Tensor>,
    encode: impl Fn(&Prompt) -> Result<C>,
    x: &Tensor,
    sigmas: &[f64],
) -> Result<Tensor> {
    let positive = encode(&FOX)?;
    let negative = encode(&NEGATIVE)?;
    let cond = NetworkDenoiser::new(model, |x, timestep| network(x, timestep, &positive));
    let uncond = NetworkDenoiser::new(model, |x, timestep| network(x, timestep, &negative));
    euler(&mut Cfg::new(cond, uncond, CFG_SCALE)?, x, sigmas)
}

/// Four steps of diffusers' "trailing" spacing.
fn trailing_sigmas(model: &NoiseModel) -> Vec<f64> {
    let timesteps = [999.0, 749.0, 499.0, 249.0];
    let mut sigmas = timesteps.map(|timestep| model.sigma(timestep)).to_vec();
    sigmas.push(0.0);
    sigmas
}

/// `[1, 3, height, width]` in [0, 1].
fn load_pixels(sandbox: &Sandbox, name: &str) -> Result<Tensor> {
    let image = sandbox.image(name).into_rgb32f();
    let dims = (1, image.height() as usize, image.width() as usize, 3);
    Ok(Tensor::from_vec(image.into_raw(), dims, &Device::Cpu)?.permute((0, 3, 1, 2))?)
}

/// `pixels` are `[1, 3, height, width]` in [−1, 1].
#[track_caller]
fn assert_matches_diffusers(pixels: &Tensor, name: &str) -> Result<()> {
    let (_, _, height, width) = pixels.dims4()?;
    let bytes = pixels.affine(127.5, 127.5)?.round()?.clamp(0.0, 255.0)?;
    let bytes = bytes.to_dtype(DType::U8)?.permute((0, 2, 3, 1))?;
    let actual = RgbImage::from_raw(width as u32, height as u32, bytes.flatten_all()?.to_vec1()?);
    let expected = picture::open(data(&format!("tiny/{name}.png")))?;
    assert_psnr_above(&actual.unwrap().into(), &expected, F32_PSNR, name);
    Ok(())
}

/// Undoes the denoiser's scaling, and decodes with the VAE of the folder `model`.
fn decode(sandbox: &Sandbox, model: &str, latent: &Tensor) -> Result<Tensor> {
    let network = Network::tiny(sandbox, &format!("{model}/vae"))?;
    let scale: f64 = network.setting("scaling_factor")?;
    let shift: Option<f64> = network.setting("shift_factor")?;
    let latent = latent.affine(scale.recip(), shift.unwrap_or(0.0))?;
    Ok(network.vae()?.decode(&latent)?)
}

fn sd1_context(sandbox: &Sandbox, prompt: &Prompt) -> Result<Tensor> {
    let clip = Network::tiny(sandbox, "sd1/text_encoder")?.clip()?;
    Ok(clip.forward(&padded(prompt.clip_ids()?, CLIP_TOKENS, CLIP_END)?)?)
}

struct Conditioning {
    context: Tensor,
    pooled: Tensor,
}

/// The last hidden state but one, and the end token's output, projected if there is a projection.
fn encode_clip(network: &Network, prompt: &Prompt, pad: u32) -> Result<Conditioning> {
    let clip = network.clip()?;
    let ids = prompt.clip_ids()?;
    let end = ids.len() - 1;
    let ids = padded(ids, CLIP_TOKENS, pad)?;
    let hidden_states = clip.hidden_states(&ids)?;
    let mut pooled = clip.forward(&ids)?.i((.., end))?;
    if let Some(projection) = network.tensors.get("text_projection.weight") {
        pooled = pooled.matmul(&projection.to_dtype(DType::F32)?.t()?)?;
    }
    Ok(Conditioning {
        context: hidden_states[hidden_states.len() - 2].clone(),
        pooled,
    })
}

fn encode_t5(network: &Network, prompt: &Prompt, tokens: usize) -> Result<Tensor> {
    let t5 = network.t5()?;
    Ok(t5.forward(&padded(prompt.t5_ids()?, tokens, 0)?)?)
}

#[test]
fn stable_diffusion_1_with_a_control_net() -> Result<()> {
    let sandbox = Sandbox::with(&["sd1", "control-sd1"]);
    let unet = Network::tiny(&sandbox, "sd1/unet")?.unet()?;
    let control_net = Network::tiny(&sandbox, "control-sd1")?.control_net()?;
    let image = load_pixels(&sandbox, "input.png")?;
    let network = |x: &Tensor, timestep, context: &Tensor| {
        let residuals =
            control_net.forward(x, timestep, context, None, &image, CONTROL_STRENGTH)?;
        unet.forward_with_residuals(x, timestep, context, None, &residuals)
    };

    let model = NoiseModel::new(Prediction::Eps);
    let sigmas = trailing_sigmas(&model);
    let x = (noise(&[1, 4, 16, 8])? * sigmas[0])?;
    let encode = |prompt: &Prompt| sd1_context(&sandbox, prompt);
    let latent = euler_with_cfg(&model, network, encode, &x, &sigmas)?;
    assert_matches_diffusers(&decode(&sandbox, "sd1", &latent)?, "sd1-control")
}

/// SDXL's original size, crop and target size, each as 8 sinusoidal features. `[1, 48]`.
fn sdxl_size_embedding() -> Result<Tensor> {
    let sizes = Tensor::new(
        &[[128f32], [64.0], [0.0], [0.0], [128.0], [64.0]],
        &Device::Cpu,
    )?;
    let frequencies = Tensor::new(&[[1f32, 0.1, 0.01, 0.001]], &Device::Cpu)?;
    let angles = sizes.matmul(&frequencies)?;
    Ok(Tensor::cat(&[angles.cos()?, angles.sin()?], 1)?.reshape((1, 48))?)
}

#[test]
fn sdxl_with_a_control_net() -> Result<()> {
    let sandbox = Sandbox::with(&["sdxl", "control-sdxl"]);
    let clip_l = Network::tiny(&sandbox, "sdxl/text_encoder")?;
    let clip_g = Network::tiny(&sandbox, "sdxl/text_encoder_2")?;
    let encode = |prompt: &Prompt| {
        let small = encode_clip(&clip_l, prompt, CLIP_END)?;
        let large = encode_clip(&clip_g, prompt, 0)?;
        Ok(Conditioning {
            context: Tensor::cat(&[small.context, large.context], D::Minus1)?,
            pooled: Tensor::cat(&[large.pooled, sdxl_size_embedding()?], D::Minus1)?,
        })
    };
    let unet = Network::tiny(&sandbox, "sdxl/unet")?.unet()?;
    let control_net = Network::tiny(&sandbox, "control-sdxl")?.control_net()?;
    let image = load_pixels(&sandbox, "input.png")?;
    let network = |x: &Tensor, timestep, text: &Conditioning| {
        let vector = Some(&text.pooled);
        let residuals =
            control_net.forward(x, timestep, &text.context, vector, &image, CONTROL_STRENGTH)?;
        unet.forward_with_residuals(x, timestep, &text.context, vector, &residuals)
    };

    let model = NoiseModel::new(Prediction::Eps);
    let sigmas = trailing_sigmas(&model);
    let x = (noise(&[1, 4, 16, 8])? * sigmas[0])?;
    let latent = euler_with_cfg(&model, network, encode, &x, &sigmas)?;
    assert_matches_diffusers(&decode(&sandbox, "sdxl", &latent)?, "sdxl-control")
}

#[test]
fn img2img_with_taesd() -> Result<()> {
    let sandbox = Sandbox::with(&["sd1", "taesd"]);
    let unet = Network::tiny(&sandbox, "sd1/unet")?.unet()?;
    let taesd = Network::tiny(&sandbox, "taesd")?.taesd()?;
    let init_latent = taesd.encode(&load_pixels(&sandbox, "input.png")?.affine(2.0, -1.0)?)?;

    let model = NoiseModel::new(Prediction::Eps);
    // A strength of 0.5 runs the last two steps.
    let sigmas = &trailing_sigmas(&model)[2..];
    let x = model.noisy_latent(&init_latent, &noise(init_latent.dims())?, sigmas[0])?;
    let network = |x: &Tensor, timestep, context: &Tensor| unet.forward(x, timestep, context);
    let encode = |prompt: &Prompt| sd1_context(&sandbox, prompt);
    let latent = euler_with_cfg(&model, network, encode, &x, sigmas)?;
    assert_matches_diffusers(&taesd.decode(&latent)?, "sd1-taesd")
}

#[test]
fn stable_diffusion_3() -> Result<()> {
    let sandbox = Sandbox::with(&["sd3"]);
    let clip_l = Network::tiny(&sandbox, "sd3/text_encoder")?;
    let clip_g = Network::tiny(&sandbox, "sd3/text_encoder_2")?;
    let t5 = Network::tiny(&sandbox, "sd3/text_encoder_3")?;
    let encode = |prompt: &Prompt| {
        let small = encode_clip(&clip_l, prompt, CLIP_END)?;
        let large = encode_clip(&clip_g, prompt, 0)?;
        let t5_context = encode_t5(&t5, prompt, 77)?;
        let clip_context = Tensor::cat(&[small.context, large.context], 2)?;
        let padding = t5_context.dim(2)? - clip_context.dim(2)?;
        Ok(Conditioning {
            context: Tensor::cat(
                &[clip_context.pad_with_zeros(2, 0, padding)?, t5_context],
                1,
            )?,
            pooled: Tensor::cat(&[small.pooled, large.pooled], 1)?,
        })
    };
    let mmdit = Network::tiny(&sandbox, "sd3/transformer")?.mmdit()?;
    let network = |x: &Tensor, timestep, text: &Conditioning| {
        mmdit.forward(x, timestep, &text.context, &text.pooled)
    };

    let model = NoiseModel::new(Prediction::Flow);
    let x = noise(&[1, 16, 16, 8])?;
    let latent = euler_with_cfg(&model, network, encode, &x, &[1.0, 0.6, 0.0])?;
    assert_matches_diffusers(&decode(&sandbox, "sd3", &latent)?, "sd3")
}

#[test]
fn flux1_dev() -> Result<()> {
    let sandbox = Sandbox::with(&["flux1-dev"]);
    let clip = Network::tiny(&sandbox, "flux1-dev/text_encoder")?;
    let pooled = encode_clip(&clip, &FOX, CLIP_END)?.pooled;
    let t5 = Network::tiny(&sandbox, "flux1-dev/text_encoder_2")?;
    let context = encode_t5(&t5, &FOX, 256)?;
    let flux = Network::tiny(&sandbox, "flux1-dev/transformer")?.flux()?;

    let model = NoiseModel::new(Prediction::FluxFlow);
    let options = SchedulerOptions::default().latent_size(8, 16);
    let sigmas = Scheduler::Flux1.sigmas_with(&model, 4, &options)?;
    let mut denoiser = NetworkDenoiser::new(&model, |x, timestep| {
        flux.forward(x, timestep, &context, &pooled, Some(2.5))
    });
    let latent = euler(&mut denoiser, &noise(&[1, 16, 16, 8])?, &sigmas)?;
    assert_matches_diffusers(&decode(&sandbox, "flux1-dev", &latent)?, "flux1-dev")
}

/// FLUX.2's latents are the VAE's in 2×2 patches, standardized by a batch norm's statistics.
struct Flux2Latents {
    vae: Vae,
    mean: Tensor,
    std: Tensor,
}

impl Flux2Latents {
    fn new(network: &Network) -> Result<Self> {
        let weights = network.weights();
        let mean = weights.get(128, "bn.running_mean")?;
        let variance = weights.get(128, "bn.running_var")?;
        let eps: f64 = network.setting("batch_norm_eps")?;
        Ok(Self {
            vae: network.vae()?,
            mean: mean.reshape((1, 128, 1, 1))?,
            std: (variance + eps)?.sqrt()?.reshape((1, 128, 1, 1))?,
        })
    }

    /// Takes pixels in [0, 1], and gives the posterior's mean.
    fn encode(&self, pixels: &Tensor) -> Result<Tensor> {
        let moments = self.vae.encode(&pixels.affine(2.0, -1.0)?)?;
        let patches = pixel_unshuffle(&moments.narrow(1, 0, 32)?, 2)?;
        Ok(patches
            .broadcast_sub(&self.mean)?
            .broadcast_div(&self.std)?)
    }

    fn decode(&self, latent: &Tensor) -> Result<Tensor> {
        let patches = latent.broadcast_mul(&self.std)?.broadcast_add(&self.mean)?;
        Ok(self.vae.decode(&pixel_shuffle(&patches, 2)?)?)
    }
}

#[test]
fn klein_without_and_with_references() -> Result<()> {
    let sandbox = Sandbox::with(&["klein"]);
    let qwen = Network::tiny(&sandbox, "klein/text_encoder")?.qwen3()?;
    let ids = padded(FOX.qwen_chat_ids()?, 512, QWEN_PAD)?;
    let context = qwen.forward(&ids, &ids.ne(QWEN_PAD)?)?;
    let flux = Network::tiny(&sandbox, "klein/transformer")?.flux2()?;
    let latents = Flux2Latents::new(&Network::tiny(&sandbox, "klein/vae")?)?;

    let model = NoiseModel::new(Prediction::FluxFlow);
    let options = SchedulerOptions::default().latent_size(4, 8);
    let sigmas = Scheduler::Flux2.sigmas_with(&model, 4, &options)?;
    let two_references = vec![
        latents.encode(&load_pixels(&sandbox, "input.png")?)?,
        latents.encode(&load_pixels(&sandbox, "rotated.png")?)?,
    ];
    for (name, references) in [("klein", Vec::new()), ("klein-edit", two_references)] {
        let mut denoiser = NetworkDenoiser::new(&model, |x, timestep| {
            flux.forward(x, timestep, &context, &references, None)
        });
        let latent = euler(&mut denoiser, &noise(&[1, 128, 8, 4])?, &sigmas)?;
        assert_matches_diffusers(&latents.decode(&latent)?, name)?;
    }
    Ok(())
}

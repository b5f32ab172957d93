//! One call of each network that candle-transformers lacks, against diffusers and spandrel
//! (`tools/fixtures/single_calls.py`).

use anyhow::Result;
use rushlight::candle_core::{DType, Device, Tensor, safetensors};
use rushlight::candle_nn::VarBuilder;
use rushlight::models::{Chroma, Ltx, LtxVae, QwenImage, Upscaler, Wan, WanVae, ZImage};

use super::F32_TOLERANCE;
use super::fixtures::{self, Network, assert_close};
use crate::support::{Sandbox, data};

fn weights(model: &str, folder: &str) -> Result<VarBuilder<'static>> {
    Ok(Network::tiny(&Sandbox::with(&[model]), &format!("{model}/{folder}"))?.weights())
}

/// The fixture's inputs are rounded to f16, as its weights are.
fn input(name: &str, dims: &[usize]) -> Result<Tensor> {
    let rounded = fixtures::input(name, dims)?.to_dtype(DType::F16)?;
    Ok(rounded.to_dtype(DType::F32)?)
}

/// The fixture has every seventh value.
#[track_caller]
fn assert_matches(name: &str, actual: Tensor, dims: &[usize]) -> Result<()> {
    assert_eq!(actual.dims(), dims, "{name}");
    let indices = Tensor::arange_step(0, actual.elem_count() as u32, 7, &Device::Cpu)?;
    let expected = safetensors::load(data("tiny/single-calls.safetensors"), &Device::Cpu)?;
    assert_close(
        &actual.flatten_all()?.index_select(&indices, 0)?,
        &expected[name],
        F32_TOLERANCE,
    )
}

#[test]
fn the_video_denoisers() -> Result<()> {
    let wan = Wan::new(&weights("wan-i2v", "transformer")?)?;
    let latent = input("latent", &[1, 36, 2, 4, 6])?;
    let features = input("features", &[1, 10, 32])?;
    let flow = wan.forward(
        &latent,
        700.0,
        &input("context", &[1, 512, 96])?,
        Some(&features),
    )?;
    assert_matches("wan", flow, &[1, 16, 2, 4, 6])?;

    let ltx = Ltx::new(&weights("ltx-0.9", "transformer")?)?;
    let latent = input("latent", &[1, 128, 2, 2, 3])?;
    let flow = ltx.forward(&latent, 700.0, &input("context", &[1, 5, 96])?, 25)?;
    assert_matches("ltx", flow, latent.dims())
}

#[test]
fn the_video_vaes() -> Result<()> {
    let pixels = input("pixels", &[1, 3, 9, 32, 32])?;
    let wan = WanVae::new(&weights("wan", "vae")?)?;
    let latent = wan.encode(&pixels)?;
    assert_matches(
        "wan-decoded",
        wan.decode(&latent)?.clamp(-1.0, 1.0)?,
        pixels.dims(),
    )?;
    assert_matches("wan-encoded", latent, &[1, 16, 3, 4, 4])?;

    let ltx = LtxVae::new(&weights("ltx-0.9.5", "vae")?)?;
    let latent = ltx.encode(&pixels)?;
    assert_matches("ltx-decoded", ltx.decode(&latent)?, pixels.dims())?;
    assert_matches("ltx-encoded", latent, &[1, 128, 2, 1, 1])
}

#[test]
fn the_picture_denoisers() -> Result<()> {
    let latent = input("latent", &[1, 16, 4, 6])?;
    let context = |width| input("context", &[1, 5, width]);
    let chroma = Chroma::new(&weights("chroma", "transformer")?)?;
    assert_matches(
        "chroma",
        chroma.forward(&latent, 0.7, &context(96)?)?,
        latent.dims(),
    )?;
    let z_image = ZImage::new(&weights("z-image", "transformer")?)?;
    assert_matches(
        "z-image",
        z_image.forward(&latent, 0.7, &context(32)?)?,
        latent.dims(),
    )?;
    let qwen = QwenImage::new(&weights("qwen-image", "transformer")?)?;
    let references = [input("reference", &[1, 16, 6, 2])?];
    assert_matches(
        "qwen-image",
        qwen.forward(&latent, 0.7, &context(256)?, &references)?,
        latent.dims(),
    )
}

#[test]
fn an_upscaler() -> Result<()> {
    let file = Sandbox::with(&["esrgan"]).read("esrgan/model.safetensors");
    let upscaler = Upscaler::new(&VarBuilder::from_buffered_safetensors(
        file,
        DType::F32,
        &Device::Cpu,
    )?)?;
    assert_matches(
        "esrgan",
        upscaler.forward(&input("pixels", &[1, 3, 5, 6])?)?,
        &[1, 3, 20, 24],
    )
}

//! Weights and inputs for the public networks.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use rushlight::candle_core::{DType, Device, Tensor, safetensors};
use rushlight::candle_nn::VarBuilder;
use rushlight::models::{
    Clip, ClipConfig, ControlNet, Flux, Flux2, Mmdit, Qwen3Encoder, T5Encoder, Taesd, UNet,
    UNetConfig, Vae, VaeConfig,
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::support::{Sandbox, demo_folder};
use crate::synth::Entry;

/// The contents of one network's folder, as diffusers or transformers saves it.
pub struct Network {
    /// The text of `config.json`.
    pub config: String,
    pub tensors: HashMap<String, Tensor>,
    /// What the weights are cast to as they load.
    pub dtype: DType,
}

impl Network {
    fn open(folder: &Path) -> Result<Self> {
        let mut weights = folder.join("diffusion_pytorch_model.safetensors");
        if !weights.exists() {
            weights = folder.join("model.safetensors");
        }
        Ok(Self {
            config: std::fs::read_to_string(folder.join("config.json"))?,
            tensors: safetensors::load(weights, &Device::Cpu)?,
            dtype: DType::F32,
        })
    }

    pub fn demo(folder: &str) -> Result<Self> {
        Self::open(&demo_folder().join(folder))
    }

    pub fn tiny(sandbox: &Sandbox, folder: &str) -> Result<Self> {
        Self::open(&sandbox.path(folder))
    }

    /// One value of `config.json`.
    pub fn setting<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        let mut config: Value = self.config.parse()?;
        Ok(serde_json::from_value(config[key].take())?)
    }

    pub fn weights(&self) -> VarBuilder<'static> {
        VarBuilder::from_tensors(self.tensors.clone(), self.dtype, &Device::Cpu)
    }

    pub fn clip(&self) -> Result<Clip> {
        Ok(Clip::new(
            &ClipConfig::from_json(&self.config)?,
            &self.weights(),
        )?)
    }

    pub fn unet(&self) -> Result<UNet> {
        Ok(UNet::new(
            &UNetConfig::from_json(&self.config)?,
            &self.weights(),
        )?)
    }

    pub fn control_net(&self) -> Result<ControlNet> {
        Ok(ControlNet::new(
            &UNetConfig::from_json(&self.config)?,
            &self.weights(),
        )?)
    }

    pub fn vae(&self) -> Result<Vae> {
        Ok(Vae::new(
            &VaeConfig::from_json(&self.config)?,
            &self.weights(),
        )?)
    }

    pub fn taesd(&self) -> Result<Taesd> {
        Ok(Taesd::new(&self.weights())?)
    }

    pub fn t5(&self) -> Result<T5Encoder> {
        Ok(T5Encoder::new(&self.weights())?)
    }

    pub fn qwen3(&self) -> Result<Qwen3Encoder> {
        Ok(Qwen3Encoder::new(&self.weights())?)
    }

    pub fn mmdit(&self) -> Result<Mmdit> {
        Ok(Mmdit::new(&self.weights())?)
    }

    pub fn flux(&self) -> Result<Flux> {
        let axes_dim: Vec<usize> = self.setting("axes_dims_rope")?;
        Ok(Flux::new(&self.weights())?.with_axes_dim(&axes_dim)?)
    }

    pub fn flux2(&self) -> Result<Flux2> {
        let axes_dim: Vec<usize> = self.setting("axes_dims_rope")?;
        Ok(Flux2::new(&self.weights())?.with_axes_dim(&axes_dim)?)
    }
}

/// Uniform noise with unit variance, seeded by `name`.
pub fn input(name: &str, dims: &[usize]) -> Result<Tensor> {
    let entry = Entry {
        name: name.into(),
        dims: vec![dims.iter().product(), 1],
        twin: name.into(),
    };
    Ok(Tensor::from_vec(entry.values(), dims, &Device::Cpu)?)
}

/// The largest difference, relative to the largest expected value.
pub fn relative_error(actual: &Tensor, expected: &Tensor) -> Result<f32> {
    let difference = (actual.to_dtype(DType::F32)? - expected)?;
    // A maximum can skip a NaN, and a sum cannot.
    assert!(difference.sum_all()?.to_scalar::<f32>()?.is_finite());
    let largest_difference: f32 = difference.abs()?.max_all()?.to_scalar()?;
    let largest_value: f32 = expected.abs()?.max_all()?.to_scalar()?;
    Ok(largest_difference / largest_value)
}

#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f32) -> Result<()> {
    let error = relative_error(actual, expected)?;
    assert!(error < tolerance, "the relative error is {error}");
    Ok(())
}

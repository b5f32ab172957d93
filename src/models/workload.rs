//! One step of each family's network at its real size, on synthetic weights.

use std::sync::Arc;

use super::conditioning::{Branch, Conditioning, DenoiserInputs};
use super::controlled_unet::ControlledUNet;
use super::denoiser::Denoiser;
use super::flux::Flux;
use super::flux2::Flux2;
use super::mmdit::Mmdit;
use super::unet::UNet;
use super::unet_config::UNetConfig;
use super::vae::{Vae, VaeConfig};
use crate::error::Result;
use crate::ops::{Array, Circular, Dims, Size};
use crate::plan::{Graph, Module, Runtime, Tracer};
use crate::weights::{Encoding, Params, Shapes, SyntheticWeights};

/// A network and a size that the [`Doctor`](crate::Doctor) can time.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Workload {
    /// Stable Diffusion 1.5's UNet at 512×512, with both halves of CFG.
    Sd15,
    /// Its VAE's decoder at 512×512.
    Vae,
    /// Marigold's appearance UNet at 768×768.
    Marigold,
    /// FLUX.2 Klein 4B at 1024×1024.
    Klein,
    /// SDXL's UNet at 1024×1024, with both halves of CFG.
    Sdxl,
    /// Stable Diffusion 3 Medium at 1024×1024, with both halves of CFG.
    Sd3,
    /// FLUX.1 at 1024×1024.
    Flux1,
}

const MARIGOLD_CONFIG: &str = r#"{
    "in_channels": 12, "out_channels": 8, "attention_head_dim": [5, 10, 20, 20],
    "cross_attention_dim": 1024
}"#;

const SDXL_CONFIG: &str = r#"{
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "transformer_layers_per_block": [1, 2, 10], "attention_head_dim": [5, 10, 20],
    "cross_attention_dim": 2048, "addition_embed_type": "text_time"
}"#;

/// The number after `list.` at the start of a name.
fn index_in(list: &str, name: &str) -> Option<usize> {
    name.strip_prefix(list)?.split('.').nth(1)?.parse().ok()
}

fn unet_shapes(name: &str, widths: &[usize]) -> Option<Vec<usize>> {
    let last = widths.len() - 1;
    let level = index_in("up_blocks", name).map(|index| last - index);
    let width = widths[level.or(index_in("down_blocks", name)).unwrap_or(last)];
    match name {
        "time_embedding.linear_1.weight" => Some(vec![1280, 320]),
        "add_embedding.linear_1.weight" => Some(vec![1280, 2816]),
        _ => name
            .ends_with("ff.net.2.weight")
            .then(|| vec![width, 4 * width]),
    }
}

/// The sizes that a transformer reads from its tensors.
struct DitSizes {
    hidden: usize,
    mlp: usize,
    channels: usize,
    context: usize,
    pooled: usize,
    blocks: usize,
    single_blocks: usize,
    has_qk_norm: bool,
}

const KLEIN: DitSizes = DitSizes {
    hidden: 3072,
    mlp: 9216,
    channels: 128,
    context: 7680,
    pooled: 0,
    blocks: 5,
    single_blocks: 20,
    has_qk_norm: true,
};

const FLUX1: DitSizes = DitSizes {
    mlp: 12288,
    channels: 64,
    context: 4096,
    pooled: 768,
    blocks: 19,
    single_blocks: 38,
    ..KLEIN
};

const SD3: DitSizes = DitSizes {
    hidden: 1536,
    mlp: 6144,
    channels: 16,
    context: 4096,
    pooled: 2048,
    blocks: 24,
    single_blocks: 0,
    has_qk_norm: false,
};

impl DitSizes {
    fn shape(&self, name: &str) -> Option<Vec<usize>> {
        let is_in = |list, count| index_in(list, name).is_some_and(|index| index < count);
        let is_block = is_in("transformer_blocks", self.blocks)
            || is_in("single_transformer_blocks", self.single_blocks);
        Some(match name {
            "x_embedder.weight" | "pos_embed.proj.weight" => vec![self.hidden, self.channels],
            "proj_out.weight" => vec![self.channels, self.hidden],
            "context_embedder.weight" => vec![self.hidden, self.context],
            "pos_embed.pos_embed" => vec![192 * 192, self.hidden],
            "time_text_embed.timestep_embedder.linear_1.weight" => vec![self.hidden, 256],
            "time_text_embed.text_embedder.linear_1.weight" => vec![self.hidden, self.pooled],
            _ if is_block && name.ends_with("ff.net.2.weight") => vec![self.hidden, self.mlp],
            _ if is_block && self.has_qk_norm && name.ends_with("norm_q.weight") => vec![128],
            _ => return None,
        })
    }
}

/// Values of about the size that real ones have.
fn noise(dims: &[usize]) -> Array {
    let mut rng = fastrand::Rng::with_seed(0);
    Array::new(
        dims,
        (0..dims.count()).map(|_| 2.0 * rng.f32() - 1.0).collect(),
    )
}

enum Network {
    Denoiser {
        denoiser: Denoiser,
        prompt: Conditioning,
        branches: usize,
        inputs: Box<DenoiserInputs>,
    },
    Decoder(Arc<Graph>),
}

pub(crate) struct SyntheticStep {
    network: Network,
    latent: Array,
}

impl SyntheticStep {
    /// Without `has_values` it is only for a dry run.
    pub fn new(workload: Workload, has_values: bool) -> Result<Self> {
        let (encoding, shapes): (Encoding, Shapes) = match workload {
            Workload::Sd15 | Workload::Marigold => (Encoding::F16, |name| {
                unet_shapes(name, &[320, 640, 1280, 1280])
            }),
            Workload::Sdxl => (Encoding::F16, |name| unet_shapes(name, &[320, 640, 1280])),
            Workload::Vae => (Encoding::F16, |_| None),
            Workload::Sd3 => (Encoding::F16, |name| SD3.shape(name)),
            Workload::Klein => (Encoding::Bf16, |name| KLEIN.shape(name)),
            Workload::Flux1 => (Encoding::Bf16, |name| FLUX1.shape(name)),
        };
        let weights = SyntheticWeights::new(encoding, shapes, has_values);
        let params = &Params::new(&weights);
        let unet = |json: &str| -> Result<Denoiser> {
            Ok(Denoiser::new(ControlledUNet {
                unet: UNet::load(&UNetConfig::from_json(json)?, params)?,
                control_net: None,
                vae_scale_factor: 8,
                is_refiner: false,
                concat_scale: 1.0,
            }))
        };
        // The latent's side and channels, the prompt's tokens and widths, and the branches of CFG.
        Ok(match workload {
            Workload::Sd15 => Self::denoising(unet("{}")?, [64, 4], [77, 768, 0], 2),
            Workload::Sdxl => Self::denoising(unet(SDXL_CONFIG)?, [128, 4], [77, 2048, 1280], 2),
            Workload::Marigold => {
                let mut step = Self::denoising(unet(MARIGOLD_CONFIG)?, [96, 8], [2, 1024, 0], 1);
                if let Network::Denoiser { inputs, .. } = &mut step.network {
                    inputs.references.push(noise(&[1, 96, 96, 4]));
                }
                step
            }
            Workload::Klein => {
                let denoiser = Denoiser::new(Flux2::load(params)?);
                Self::denoising(denoiser, [64, 128], [512, KLEIN.context, 0], 1)
            }
            Workload::Flux1 => {
                let denoiser = Denoiser::new(Flux::load(params)?);
                Self::denoising(denoiser, [128, 16], [512, FLUX1.context, FLUX1.pooled], 1)
            }
            Workload::Sd3 => {
                let denoiser = Denoiser::new(Mmdit::load(params)?);
                Self::denoising(denoiser, [128, 16], [154, SD3.context, SD3.pooled], 2)
            }
            Workload::Vae => Self::decoding(&Vae::load(&VaeConfig::default(), params)?)?,
        })
    }

    fn denoising(
        denoiser: Denoiser,
        [side, channels]: [usize; 2],
        [tokens, width, pooled_width]: [usize; 3],
        branches: usize,
    ) -> Self {
        let latent = noise(&[1, side, side, channels]);
        let network = Network::Denoiser {
            denoiser,
            prompt: Conditioning {
                context: noise(&[1, tokens, width]),
                pooled: (pooled_width > 0).then(|| noise(&[1, pooled_width])),
            },
            branches,
            inputs: Box::new(DenoiserInputs::new(Size::of(&latent.dims))),
        };
        Self { network, latent }
    }

    fn decoding(vae: &Vae) -> Result<Self> {
        let latent = noise(&[1, 64, 64, 4]);
        let tracer = Tracer::new(Module::VAE);
        tracer.end_entry_point(&[&vae.run_decoder(&tracer.input(&latent.dims))?]);
        let network = Network::Decoder(Arc::new(tracer.finish()?));
        Ok(Self { network, latent })
    }

    /// Binds it, and gives `body` a function that runs one step.
    pub fn bound<T>(
        &self,
        runtime: &dyn Runtime,
        body: impl FnOnce(&mut dyn FnMut() -> Result<()>) -> Result<T>,
    ) -> Result<T> {
        let latent = &self.latent;
        match &self.network {
            Network::Denoiser {
                denoiser,
                prompt,
                branches,
                inputs,
            } => {
                let branches = vec![Branch::positive(prompt); *branches];
                let mut bound = denoiser.bind(runtime, branches, inputs, Circular::default())?;
                body(&mut || bound.predict(latent, 0.5).map(drop))
            }
            Network::Decoder(graph) => {
                let mut session = runtime.bind(graph, Vec::new())?;
                body(&mut || session.call(0, &[latent]).map(drop))
            }
        }
    }
}

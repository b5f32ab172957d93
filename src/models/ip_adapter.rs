//! IP-Adapter (Ye et al. 2023): a picture as a prompt, with cross-attention of its own.

use super::blocks::{Attention, Mlp, MlpIn};
use super::conditioning::ImagePrompt;
use super::vit::Vit;
use crate::error::Result;
use crate::ops::{Activation, Array, AttentionConfig, Linear, Norm, Ops};
use crate::plan::{Graph, GraphCache, Io, Module, Runtime, Traced, Tracer};
use crate::weights::{Component, Params, Weight};

const EPS: f32 = 1e-5;

/// The projections that one of a UNet's cross-attention layers gains.
#[derive(Debug)]
pub(super) struct ImageAttention {
    pub to_k: Linear,
    pub to_v: Linear,
}

pub(super) struct IpAdapter {
    projection: Projection,
    /// For the UNet's down blocks, then its up blocks, and last its mid block.
    pub attentions: Vec<ImageAttention>,
}

impl IpAdapter {
    pub fn load(weights: &Component) -> Result<Self> {
        let projection = Projection::load(&weights.params().at("image_proj"))?;
        let context_dim = projection.norm().size;
        // The even numbers are those of the self-attention layers.
        let name = |index: usize| format!("ip_adapter.{}", 2 * index + 1);
        let mut attentions = Vec::new();
        for index in 0..weights.count(name) {
            let params = weights.params().at(name(index));
            let dim = params.dim("to_k_ip.weight", 0)?;
            attentions.push(ImageAttention {
                to_k: Linear::load_no_bias(&params.at("to_k_ip"), context_dim, dim)?,
                to_v: Linear::load_no_bias(&params.at("to_v_ip"), context_dim, dim)?,
            });
        }
        Ok(Self {
            projection,
            attentions,
        })
    }

    /// `weights` are those of CLIP's image encoder.
    pub fn into_encoder(self, weights: &Component) -> Result<ImagePromptEncoder> {
        let vision = Vit::load_clip(weights)?;
        let (found, needed) = match &self.projection {
            Projection::Linear(proj, _) => (vision.embedding_size(), proj.inputs()),
            Projection::Mlp(layers, _) => (vision.hidden_size(), layers[0].inputs()),
            Projection::Resampler(resampler) => (vision.hidden_size(), resampler.proj_in.inputs()),
        };
        weights.check_size("width", found, needed)?;
        Ok(ImagePromptEncoder {
            vision,
            projection: self.projection,
            graphs: GraphCache::default(),
        })
    }
}

/// From CLIP's features to the tokens that the UNet attends to.
enum Projection {
    /// The original adapters: a few tokens from the picture's embedding.
    Linear(Box<Linear>, Norm),
    /// The "full face" one: a token for each patch.
    Mlp(Box<[Linear; 2]>, Norm),
    /// The "plus" ones.
    Resampler(Box<Resampler>),
}

/// A layer whose sizes are taken from its weight.
fn load_linear(params: &Params) -> Result<Linear> {
    Linear::load(params, params.dim("weight", 1)?, params.dim("weight", 0)?)
}

fn load_norm(params: &Params) -> Result<Norm> {
    Norm::layer(params, params.dim("weight", 0)?, EPS)
}

impl Projection {
    fn load(params: &Params) -> Result<Self> {
        if params.contains("latents") {
            return Ok(Self::Resampler(Box::new(Resampler::load(params)?)));
        }
        if params.contains("proj.3.weight") {
            let layers = [
                load_linear(&params.at("proj.0"))?,
                load_linear(&params.at("proj.2"))?,
            ];
            return Ok(Self::Mlp(
                Box::new(layers),
                load_norm(&params.at("proj.3"))?,
            ));
        }
        let proj = load_linear(&params.at("proj"))?;
        Ok(Self::Linear(Box::new(proj), load_norm(&params.at("norm"))?))
    }

    fn norm(&self) -> &Norm {
        match self {
            Self::Linear(_, norm) | Self::Mlp(_, norm) => norm,
            Self::Resampler(resampler) => &resampler.norm_out,
        }
    }
}

/// A Perceiver resampler (Alayrac et al. 2022): learned queries that attend to the patches.
struct Resampler {
    /// `[queries, width]`.
    latents: Weight,
    proj_in: Linear,
    layers: Vec<ResamplerLayer>,
    proj_out: Linear,
    norm_out: Norm,
}

impl Resampler {
    fn load(params: &Params) -> Result<Self> {
        let proj_in = load_linear(&params.at("proj_in"))?;
        let dim = proj_in.outputs();
        // GGUF files may lack its first axis, of length one.
        let queries = params.dim("latents", usize::from(params.dim("latents", 2).is_ok()))?;
        let depth = params.count("layers", &["0.to_q.weight"]);
        Ok(Self {
            latents: params.get("latents", &[queries, dim])?,
            proj_in,
            layers: params.list("layers", depth, |params, _| {
                ResamplerLayer::load(params, dim)
            })?,
            proj_out: load_linear(&params.at("proj_out"))?,
            norm_out: load_norm(&params.at("norm_out"))?,
        })
    }

    fn forward<T: Ops>(&self, features: &T, mut latents: T) -> Result<T> {
        let features = features.linear(&self.proj_in)?;
        for layer in &self.layers {
            let queries = latents.norm(&layer.latents_norm)?;
            let context = T::concat(&[&features.norm(&layer.features_norm)?, &queries], 1)?;
            latents = layer
                .attention
                .forward(&queries, &context, None, &latents)?;
            latents = layer
                .mlp
                .forward(&latents.norm(&layer.mlp_norm)?, &latents)?;
        }
        latents.linear(&self.proj_out)
    }
}

struct ResamplerLayer {
    features_norm: Norm,
    latents_norm: Norm,
    attention: Attention,
    mlp_norm: Norm,
    mlp: Mlp,
}

impl ResamplerLayer {
    fn load(params: &Params, dim: usize) -> Result<Self> {
        let linear =
            |name, inputs, outputs| Linear::load_no_bias(&params.at(name), inputs, outputs);
        let norm = |name| Norm::layer(&params.at(name), dim, EPS);
        let inner_dim = params.dim("0.to_q.weight", 0)?;
        let mlp_dim = params.dim("1.1.weight", 0)?;
        let to_kv = linear("0.to_kv", dim, 2 * inner_dim)?;
        Ok(Self {
            features_norm: norm("0.norm1")?,
            latents_norm: norm("0.norm2")?,
            attention: Attention {
                to_q: linear("0.to_q", dim, inner_dim)?,
                to_k: to_kv.chunk(0, 2)?,
                to_v: to_kv.chunk(1, 2)?,
                to_out: linear("0.to_out", inner_dim, dim)?,
                config: AttentionConfig::new(inner_dim.div_ceil(64)),
            },
            mlp_norm: norm("1.0")?,
            mlp: Mlp {
                mlp_in: MlpIn {
                    gate_proj: linear("1.1", dim, mlp_dim)?,
                    up_proj: None,
                    activation: Activation::Gelu,
                },
                down_proj: linear("1.3", mlp_dim, dim)?,
            },
        })
    }
}

/// A picture through CLIP and an adapter's projection.
pub(crate) struct ImagePromptEncoder {
    vision: Vit,
    projection: Projection,
    graphs: GraphCache<()>,
}

impl ImagePromptEncoder {
    /// The side of the picture that it takes.
    pub fn image_size(&self) -> usize {
        self.vision.image_size()
    }

    /// `pixels` are `[1, side, side, 3]` in [0, 1].
    pub fn encode(
        &self,
        runtime: &dyn Runtime,
        pixels: &Array,
        strength: f32,
    ) -> Result<ImagePrompt> {
        let mut constants = vec![self.vision.positions(runtime)?];
        if let Projection::Resampler(resampler) = &self.projection {
            let rows = Vec::from_iter(0..resampler.latents.dims()[0]);
            constants.push(runtime.gather_rows(&resampler.latents, &rows)?);
        }
        let graph = self.graphs.get_or_trace((), |()| self.trace(&constants))?;
        let mut session = runtime.bind(&graph, constants)?;
        let io = Io {
            inputs: &[&self.vision.patches(pixels)],
            ..Io::default()
        };
        let mut outputs = session.run(0, io)?;
        let negative_tokens = match outputs.len() {
            1 => session.call(0, &[&self.vision.blank_patches()])?,
            _ => outputs.swap_remove(1),
        };
        Ok(ImagePrompt {
            tokens: outputs.swap_remove(0).check_finite("image encoder")?,
            negative_tokens,
            strength,
        })
    }

    /// Its output is the tokens. An adapter that takes the picture's embedding was trained on zeros
    /// where it had no picture, and has their tokens as a second output. The others were trained on
    /// a blank picture.
    fn trace(&self, constants: &[Array]) -> Result<Graph> {
        let tracer = Tracer::new(Module::TEXT_ENCODER);
        let constant = |array: &Array| tracer.constant(&array.dims).keep_f32();
        let constants: Vec<Traced> = constants.iter().map(constant).collect();
        let patches = tracer.input(&self.vision.blank_patches().dims);
        let features = self.vision.penultimate(&patches, &constants[0])?;
        let norm = self.projection.norm();
        let mut outputs = Vec::new();
        match &self.projection {
            Projection::Linear(proj, _) => {
                let embedding = self.vision.embedding(&features)?;
                let dims = [1, proj.outputs() / norm.size, norm.size];
                for input in [&embedding, &embedding.zeros_like()?] {
                    outputs.push(input.linear(proj)?.reshape(&dims)?);
                }
            }
            Projection::Mlp(layers, _) => {
                let hidden = features.linear(&layers[0])?.activate(Activation::Gelu)?;
                outputs.push(hidden.linear(&layers[1])?);
            }
            Projection::Resampler(resampler) => {
                outputs.push(resampler.forward(&features, constants[1].clone())?);
            }
        }
        for output in &mut outputs {
            *output = output.norm(norm)?.keep_f32();
        }
        tracer.end_entry_point(&Vec::from_iter(&outputs));
        tracer.finish()
    }
}

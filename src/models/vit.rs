//! The vision transformer (Dosovitskiy et al. 2021), as CLIP's image encoder and as a classifier.

use super::clip::{ClipConfig, EncoderLayer, LayerNames};
use super::config::Config;
use crate::error::{Error, Result};
use crate::ops::{Array, Linear, Norm, Ops};
use crate::plan::{GraphCache, Module, Runtime, Traced, Tracer};
use crate::weights::{Component, Params, Weight};

/// Of each colour in CLIP's training pictures, from 0 to 1.
pub(super) const MEAN: [f32; 3] = [0.481_454_66, 0.457_827_5, 0.408_210_73];
pub(super) const STD: [f32; 3] = [0.268_629_54, 0.261_302_6, 0.275_777_1];

pub(super) struct Vit {
    /// What its pixels are normalized by.
    mean: [f32; 3],
    std: [f32; 3],
    patch_size: usize,
    /// The patches along each side.
    grid: usize,
    patch_embedding: Linear,
    class_embedding: Weight,
    position_embedding: Weight,
    /// Only CLIP has it.
    pre_layernorm: Option<Norm>,
    layers: Vec<EncoderLayer>,
    post_layernorm: Norm,
    /// CLIP's projection, or a classifier's last layer. A file whose user needs only features may
    /// lack it.
    head: Option<Linear>,
}

impl Vit {
    pub fn load_clip(weights: &Component) -> Result<Self> {
        let config = ClipConfig::SCHEMA.read_config(weights)?;
        Self::load_clip_at(config, &weights.params(), "vision_model")
    }

    /// `root` has the projection, and the rest under `prefix`.
    pub fn load_clip_at(config: Option<ClipConfig>, root: &Params, prefix: &str) -> Result<Self> {
        let params = root.at(prefix);
        let config = match config {
            Some(config) => config,
            None => config_from_shapes(&params)?,
        };
        let dim = config.hidden_size;
        let embeddings = params.at("embeddings");
        let patch_size = embeddings.dim("patch_embedding.weight", 2)?;
        let grid = (embeddings.dim("position_embedding.weight", 0)? - 1).isqrt();
        let kernel = embeddings.get("patch_embedding.weight", &[dim, 3, patch_size, patch_size])?;
        let norm = |name| Norm::layer(&params.at(name), dim, config.layer_norm_eps);
        let layer =
            |params: &Params, _| EncoderLayer::load(&config, params, &LayerNames::CLIP, false);
        let projection = root.at("visual_projection");
        let load_projection =
            || Linear::load_no_bias(&projection, dim, projection.dim("weight", 0)?);
        Ok(Self {
            mean: MEAN,
            std: STD,
            patch_size,
            grid,
            patch_embedding: Linear {
                weight: kernel.reshaped(&[dim, 3 * patch_size * patch_size]),
                bias: None,
            },
            class_embedding: embeddings.get("class_embedding", &[dim])?,
            position_embedding: embeddings
                .get("position_embedding.weight", &[1 + grid.max(1).pow(2), dim])?,
            // The misspelling is transformers'.
            pre_layernorm: Some(norm("pre_layrnorm")?),
            layers: params.list("encoder.layers", config.num_hidden_layers.max(1), layer)?,
            post_layernorm: norm("post_layernorm")?,
            head: projection
                .contains("weight")
                .then(load_projection)
                .transpose()?,
        })
    }

    /// transformers' `ViTForImageClassification`, whose embedding is its logits.
    pub fn load_classifier(
        config: &ClipConfig,
        weights: &Component,
        mean: [f32; 3],
        std: [f32; 3],
    ) -> Result<Self> {
        weights.skip("vit.pooler");
        let params = weights.params().at("vit");
        let dim = config.hidden_size;
        let embeddings = params.at("embeddings");
        let projection = embeddings.at("patch_embeddings.projection");
        let patch_size = projection.dim("weight", 2)?;
        let grid = (embeddings.dim("position_embeddings", 1)? - 1).isqrt();
        let kernel = projection.get("weight", &[dim, 3, patch_size, patch_size])?;
        let layer =
            |params: &Params, _| EncoderLayer::load(config, params, &LayerNames::VIT, false);
        let head = weights.params().at("classifier");
        Ok(Self {
            mean,
            std,
            patch_size,
            grid,
            patch_embedding: Linear {
                weight: kernel.reshaped(&[dim, 3 * patch_size * patch_size]),
                bias: Some(projection.get("bias", &[dim])?),
            },
            class_embedding: embeddings.get("cls_token", &[dim])?,
            position_embedding: embeddings
                .get("position_embeddings", &[1 + grid.max(1).pow(2), dim])?,
            pre_layernorm: None,
            layers: params.list("encoder.layer", config.num_hidden_layers.max(1), layer)?,
            post_layernorm: Norm::layer(&params.at("layernorm"), dim, config.layer_norm_eps)?,
            head: Some(Linear::load(&head, dim, head.dim("weight", 0)?)?),
        })
    }

    /// The side of the picture that it takes.
    pub fn image_size(&self) -> usize {
        self.grid * self.patch_size
    }

    pub fn hidden_size(&self) -> usize {
        self.patch_embedding.outputs()
    }

    pub fn embedding_size(&self) -> usize {
        self.head.as_ref().map_or(0, Linear::outputs)
    }

    /// The patches of a picture whose every colour is the mean, `[1, tokens, values]`. The first is
    /// the class token's, and is always zero.
    pub fn blank_patches(&self) -> Array {
        let dims = [1, 1 + self.grid * self.grid, self.patch_embedding.inputs()];
        Array::filled(&dims, 0.0)
    }

    /// Those of `pixels`, `[1, side, side, 3]` in [0, 1].
    pub fn patches(&self, pixels: &Array) -> Array {
        let size = self.patch_size;
        let mut patches = self.blank_patches();
        let width = patches.width();
        for (index, color) in pixels.data.chunks(3).enumerate() {
            let (y, x) = (index / self.image_size(), index % self.image_size());
            let token = 1 + y / size * self.grid + x / size;
            for (channel, value) in color.iter().enumerate() {
                let column = (channel * size + y % size) * size + x % size;
                patches.data[token * width + column] =
                    (value - self.mean[channel]) / self.std[channel];
            }
        }
        patches
    }

    /// What is added to the embedded patches: their positions, and the class token.
    pub fn positions(&self, runtime: &dyn Runtime) -> Result<Array> {
        let rows = Vec::from_iter(0..self.position_embedding.dims()[0]);
        let mut positions = runtime.gather_rows(&self.position_embedding, &rows)?;
        for (value, class) in positions
            .data
            .iter_mut()
            .zip(self.class_embedding.to_vec()?)
        {
            *value += class;
        }
        // The class token is no patch, so it does not keep their bias.
        if let Some(bias) = &self.patch_embedding.bias {
            for (value, bias) in positions.data.iter_mut().zip(bias.to_vec()?) {
                *value -= bias;
            }
        }
        Ok(positions)
    }

    /// The output of the last layer but one, `[1, tokens, hidden size]`.
    pub fn penultimate<T: Ops>(&self, patches: &T, positions: &T) -> Result<T> {
        let mut x = patches.linear_add(&self.patch_embedding, positions)?;
        if let Some(norm) = &self.pre_layernorm {
            x = x.norm(norm)?;
        }
        x = x.keep_f32();
        for layer in &self.layers[..self.layers.len() - 1] {
            x = layer.forward(&x)?;
        }
        Ok(x)
    }

    /// The embedding of the whole picture, `[1, 1, embedding size]`.
    pub fn embedding<T: Ops>(&self, penultimate: &T) -> Result<T> {
        let last = self.layers[self.layers.len() - 1].forward(penultimate)?;
        let class_token = last.narrow(1, 0..1)?.norm(&self.post_layernorm)?;
        let missing = || Error::Shape("the image encoder has no visual_projection".into());
        class_token.linear(self.head.as_ref().ok_or_else(missing)?)
    }

    /// What `finish` makes of the [features](Vit::penultimate) of `pixels`. `graphs` keeps its graph.
    pub fn run(
        &self,
        runtime: &dyn Runtime,
        graphs: &GraphCache<()>,
        pixels: &Array,
        finish: impl Fn(Traced) -> Result<Traced>,
    ) -> Result<Array> {
        let positions = self.positions(runtime)?;
        let patches = self.patches(pixels);
        let graph = graphs.get_or_trace((), |()| {
            let tracer = Tracer::new(Module::TEXT_ENCODER);
            let positions = tracer.constant(&positions.dims).keep_f32();
            let features = self.penultimate(&tracer.input(&patches.dims), &positions)?;
            tracer.end_entry_point(&[&finish(features)?]);
            tracer.finish()
        })?;
        runtime.bind(&graph, vec![positions])?.call(0, &[&patches])
    }
}

/// A picture's features from CLIP's last layer but one, which Wan 2.1 takes.
pub(crate) struct ImageFeatureEncoder {
    vision: Vit,
    graphs: GraphCache<()>,
    /// Whether a video's last frame is encoded as well as its first.
    pub takes_last_frame: bool,
}

impl ImageFeatureEncoder {
    pub(super) fn new(vision: Vit, takes_last_frame: bool) -> Self {
        Self {
            vision,
            graphs: GraphCache::default(),
            takes_last_frame,
        }
    }

    /// The side of the picture that it takes.
    pub fn image_size(&self) -> usize {
        self.vision.image_size()
    }

    /// `pixels` are `[1, side, side, 3]` in [0, 1].
    pub fn encode(&self, runtime: &dyn Runtime, pixels: &Array) -> Result<Array> {
        let features = self.vision.run(runtime, &self.graphs, pixels, Ok)?;
        features.check_finite("image encoder")
    }
}

fn config_from_shapes(params: &Params) -> Result<ClipConfig> {
    let hidden_size = params.dim("pre_layrnorm.weight", 0)?;
    // OpenCLIP's ViT-H and ViT-bigG are the wider ones, and keep ViT-L's 16 heads.
    let hidden_act = if hidden_size > 1024 {
        "gelu"
    } else {
        "quick_gelu"
    };
    Ok(ClipConfig {
        hidden_size,
        intermediate_size: params.dim("encoder.layers.0.mlp.fc1.weight", 0)?,
        num_hidden_layers: params.count("encoder.layers", &["mlp.fc1.weight"]),
        num_attention_heads: hidden_size.div_ceil(64).min(16),
        hidden_act: hidden_act.into(),
        ..ClipConfig::default()
    })
}

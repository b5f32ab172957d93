//! The transformer of FLUX.2, with the names and the order of Black Forest Labs' `flux2/model.py`.
//! Its smaller layers, which other transformers have too, are in `dit.rs` and `embeddings.rs`.

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::blocks::{Mlp, MlpIn};
use super::conditioning::{Branch, Conditions, DenoiserInputs};
use super::denoiser::DenoiserNetwork;
use super::dit::{
    BlockConfig, LastLayer, Modulation, ModulationOut, Qkv, QkvProjection, SelfAttention, Streams,
    to_tokens,
};
use super::eager::{batch_tensor, f32_tensor};
use super::embeddings::{MlpEmbedder, RopeAxis, grid_positions, rope_table, timestep_embedding};
use super::step_cache::{BlockOutputs, CacheTracer};
use crate::error::{Error, Result};
use crate::ops::reference::{channels_first, channels_last};
use crate::ops::{Activation, Array, AttentionConfig, Circular, Linear, Ops, Size};
use crate::plan::{DType, Runtime, Traced};
use crate::weights::Params;

/// The sizes of FLUX.2, or of FLUX.1.
#[derive(Debug)]
pub(super) struct FluxConfig {
    pub in_channels: usize,
    pub out_channels: usize,
    pub context_in_dim: usize,
    pub block: BlockConfig,
    pub depth: usize,
    pub depth_single_blocks: usize,
    pub use_guidance_embed: bool,
}

impl FluxConfig {
    /// FLUX.2's, which has no biases and gates its MLPs.
    pub fn from_shapes(params: &Params) -> Result<Self> {
        let block_probes = ["attn.norm_q.weight", "attn.norm_k.weight"];
        let guidance = params.at("time_text_embed.guidance_embedder");
        Ok(Self {
            in_channels: params.dim("x_embedder.weight", 1)?,
            out_channels: params.dim("proj_out.weight", 0)?,
            context_in_dim: params.dim("context_embedder.weight", 1)?,
            block: BlockConfig {
                hidden_size: params.dim("x_embedder.weight", 0)?,
                head_dim: params.dim("transformer_blocks.0.attn.norm_q.weight", 0)?,
                mlp_hidden_dim: params.dim("transformer_blocks.0.ff.net.2.weight", 1)?,
                bias: false,
                swiglu: true,
                qk_norm: true,
            },
            depth: params.count("transformer_blocks", &block_probes),
            depth_single_blocks: params.count("single_transformer_blocks", &block_probes),
            use_guidance_embed: guidance.contains("linear_1.weight")
                || guidance.contains("linear_2.weight"),
        })
    }

    /// FLUX.1's blocks have biases, and GELU.
    pub fn for_flux1(mut self) -> Self {
        self.block.bias = true;
        self.block.swiglu = false;
        self
    }

    pub fn embedder(&self, params: &Params, name: &str) -> Result<MlpEmbedder> {
        let params = params.at("time_text_embed").at(name);
        MlpEmbedder::load(&params, self.block.hidden_size, self.block.bias)
    }

    pub fn guidance_in(&self, params: &Params) -> Result<Option<MlpEmbedder>> {
        let load = || self.embedder(params, "guidance_embedder");
        self.use_guidance_embed.then(load).transpose()
    }
}

/// The denoiser of FLUX.2. Its activations overflow f16.
#[derive(Debug)]
pub struct Flux2 {
    pub(super) config: FluxConfig,
    pe_embedder: EmbedNd,
    img_in: Linear,
    time_in: MlpEmbedder,
    txt_in: Linear,
    guidance_in: Option<MlpEmbedder>,
    double_blocks: Vec<DoubleStreamBlock>,
    single_blocks: Vec<SingleStreamBlock>,
    double_stream_modulation_img: Modulation,
    double_stream_modulation_txt: Modulation,
    single_stream_modulation: Modulation,
    final_layer: LastLayer,
}

impl Flux2 {
    /// Loads the weights of diffusers' `Flux2Transformer2DModel`, or of Black Forest Labs' own
    /// files. Its sizes are taken from their shapes.
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        Self::load(&Params::new(weights))
    }

    /// Sets diffusers' `axes_dims_rope`. By default each of four axes has a quarter of a head.
    pub fn with_axes_dim(mut self, axes_dim: &[usize]) -> Result<Self> {
        self.pe_embedder.set_axes_dim(axes_dim)?;
        Ok(self)
    }

    pub(super) fn load(params: &Params) -> Result<Self> {
        let config = FluxConfig::from_shapes(params)?;
        let block = &config.block;
        let modulation = |name, sublayers| Modulation::load(block, &params.at(name), sublayers);
        Ok(Self {
            pe_embedder: EmbedNd {
                dim: block.head_dim,
                theta: 2000.0,
                axes_dim: vec![block.head_dim / 4; 4],
            },
            img_in: block.linear_in(&params.at("x_embedder"), config.in_channels)?,
            time_in: config.embedder(params, "timestep_embedder")?,
            txt_in: block.linear_in(&params.at("context_embedder"), config.context_in_dim)?,
            guidance_in: config.guidance_in(params)?,
            double_blocks: DoubleStreamBlock::load_all(&config, params)?,
            single_blocks: SingleStreamBlock::load_all(&config, params)?,
            double_stream_modulation_img: modulation("double_stream_modulation_img", 2)?,
            double_stream_modulation_txt: modulation("double_stream_modulation_txt", 2)?,
            single_stream_modulation: modulation("single_stream_modulation", 1)?,
            final_layer: LastLayer::load(block, params, config.out_channels)?,
            config,
        })
    }

    /// The flow at `latent`, `[batch, channels, height, width]`, and a `timestep` from 1 down to 0.
    ///
    /// Latents are the VAE's in 2×2 patches, so they have 128 channels. `context` is
    /// `[batch, tokens, width]`. `references` are the latents of the images to edit, each of any
    /// size and with a batch of one. FLUX.2 dev takes `guidance`, and Klein does not.
    pub fn forward(
        &self,
        latent: &Tensor,
        timestep: f64,
        context: &Tensor,
        references: &[Tensor],
        guidance: Option<f64>,
    ) -> Result<Tensor> {
        let x = channels_last(latent)?;
        let mut conditions = Conditions::new(context.clone());
        let mut grids = vec![Size::of(x.dims())];
        for reference in references {
            let reference = channels_last(reference)?;
            grids.push(Size::of(reference.dims()));
            conditions.references.push(reference);
        }
        let pe = self
            .pe_embedder
            .forward(context.dim(1)?, &grids, Circular::default())?;
        conditions.positions = Some(f32_tensor(pe, latent)?);
        if let Some(guidance) = guidance {
            conditions.guidance = Some(batch_tensor(&self.embed_timestep(guidance), latent)?);
        }
        let timestep = batch_tensor(&self.embed_timestep(timestep), latent)?;
        channels_first(&self.run(&x, &timestep, &conditions, |blocks| Ok(blocks.last))?)
    }

    /// `cache` gives what the final layer takes.
    fn run<T: Ops>(
        &self,
        x: &T,
        timestep_emb: &T,
        conditions: &Conditions<T>,
        cache: impl FnOnce(BlockOutputs<T>) -> Result<T>,
    ) -> Result<T> {
        let ctx = &conditions.context;
        let num_txt_tokens = ctx.dims()[1];

        let guidance = embed_guidance(self.guidance_in.as_ref(), conditions)?;
        let vec = self.time_in.forward(timestep_emb, guidance.as_ref())?;
        let vec = vec.activate(Activation::Silu)?;

        let double_block_mod_img = self.double_stream_modulation_img.forward(&vec)?;
        let double_block_mod_txt = self.double_stream_modulation_txt.forward(&vec)?;
        let single_block_mod = self.single_stream_modulation.forward(&vec)?;

        let mut tokens = vec![to_tokens(x)?];
        let num_img_tokens = tokens[0].dims()[1];
        for reference in &conditions.references {
            tokens.push(to_tokens(reference)?.repeat_batch(x.dims()[0])?);
        }
        let mut streams = Streams {
            img: T::concat(&Vec::from_iter(&tokens), 1)?
                .linear(&self.img_in)?
                .keep_f32(),
            txt: ctx.linear(&self.txt_in)?.keep_f32(),
        };
        let pe = conditions.positions.clone().map(T::keep_f32);

        let input = streams.img.narrow(1, 0..num_img_tokens)?;
        let mut first = None;
        for block in &self.double_blocks {
            streams = block.forward(
                streams,
                pe.as_ref(),
                &double_block_mod_img,
                &double_block_mod_txt,
            )?;
            first.get_or_insert(streams.img.narrow(1, 0..num_img_tokens)?);
        }

        let mut img = T::concat(&[&streams.txt, &streams.img], 1)?;
        for block in &self.single_blocks {
            img = block.forward(&img, pe.as_ref(), &single_block_mod[0])?;
        }

        let last = img.narrow(1, num_txt_tokens..num_txt_tokens + num_img_tokens)?;
        let img = cache(BlockOutputs {
            first: first.unwrap_or(input.clone()),
            input,
            last,
        })?;
        let img = self.final_layer.forward(&img, &vec)?;
        img.reshape(&Size::of(x.dims()).dims(x.dims()[0], self.config.out_channels))
    }
}

pub(super) fn embed_guidance<T: Ops>(
    guidance_in: Option<&MlpEmbedder>,
    conditions: &Conditions<T>,
) -> Result<Option<T>> {
    match (guidance_in, &conditions.guidance) {
        (Some(guidance_in), Some(guidance_emb)) => {
            guidance_in.forward(guidance_emb, None).map(Some)
        }
        (None, None) => Ok(None),
        (Some(_), None) => Err(Error::setting("guidance", "this model needs a value")),
        (None, Some(_)) => Err(Error::setting("guidance", "this model takes none")),
    }
}

/// Attention and the MLP side by side (Dehghani et al. 2023).
#[derive(Debug)]
pub(super) struct SingleStreamBlock {
    /// These two are `linear1`, with `norm` and `mlp_act`.
    qkv: QkvProjection,
    mlp: MlpIn,
    linear2: Linear,
    attention: AttentionConfig,
}

impl SingleStreamBlock {
    pub fn load_all(config: &FluxConfig, params: &Params) -> Result<Vec<Self>> {
        let block = &config.block;
        params.list(
            "single_transformer_blocks",
            config.depth_single_blocks,
            |params, _| {
                Ok(Self {
                    qkv: QkvProjection::load_img(block, &params.at("attn"))?,
                    mlp: block.mlp_in(&params.at("proj_mlp"))?,
                    linear2: block.linear_in(
                        &params.at("proj_out"),
                        block.hidden_size + block.mlp_hidden_dim,
                    )?,
                    attention: block.attention(),
                })
            },
        )
    }

    pub fn forward<T: Ops>(
        &self,
        x: &T,
        pe: Option<&T>,
        modulation: &ModulationOut<T>,
    ) -> Result<T> {
        let x_mod = modulation.norm(x)?;
        let attn = self.qkv.forward(&x_mod)?.attention(pe, self.attention)?;
        let mlp = self.mlp.forward(&x_mod)?;
        modulation.add_gated(x, &self.linear2, &T::concat(&[&attn, &mlp], 2)?)
    }
}

/// Tokens, with the modulation of their attention and then that of their MLP.
pub(super) struct Stream<'a, T> {
    pub x: &'a T,
    pub modulation: &'a [ModulationOut<T>],
}

#[derive(Debug)]
pub(super) struct DoubleStreamBlock {
    img: (SelfAttention, Mlp),
    txt: (SelfAttention, Mlp),
    attention: AttentionConfig,
}

impl DoubleStreamBlock {
    pub fn load_all(config: &FluxConfig, params: &Params) -> Result<Vec<Self>> {
        params.list("transformer_blocks", config.depth, |params, _| {
            Self::load(&config.block, params, ["ff", "ff_context"])
        })
    }

    pub fn load(
        block: &BlockConfig,
        params: &Params,
        [img_mlp, txt_mlp]: [&str; 2],
    ) -> Result<Self> {
        let attn = params.at("attn");
        Ok(Self {
            img: (
                SelfAttention::load_img(block, &attn)?,
                block.mlp(&params.at(img_mlp))?,
            ),
            txt: (
                SelfAttention::load_txt(block, &attn)?,
                block.mlp(&params.at(txt_mlp))?,
            ),
            attention: block.attention(),
        })
    }

    pub fn forward<T: Ops>(
        &self,
        Streams { img, txt }: Streams<T>,
        pe: Option<&T>,
        mod_img: &[ModulationOut<T>],
        mod_txt: &[ModulationOut<T>],
    ) -> Result<Streams<T>> {
        let stream = |x, modulation| Stream { x, modulation };
        let streams = [stream(&txt, mod_txt), stream(&img, mod_img)];
        Ok(Streams::of(self.forward_all(&streams, pe)?))
    }

    /// The first stream is the text, and all the others have the image's weights.
    pub fn forward_all<T: Ops>(&self, streams: &[Stream<T>], pe: Option<&T>) -> Result<Vec<T>> {
        let layers = || std::iter::once(&self.txt).chain(std::iter::repeat(&self.img));
        let mut projected = Vec::new();
        for (Stream { x, modulation }, (attn, _)) in streams.iter().zip(layers()) {
            projected.push(attn.qkv.forward(&modulation[0].norm(x)?)?);
        }
        let attended = Qkv::joint_attention(&projected, pe, self.attention)?;
        let mut outputs = Vec::new();
        for ((stream, h), (attn, mlp)) in streams.iter().zip(&attended).zip(layers()) {
            let x = stream.modulation[0].add_gated(stream.x, &attn.proj, h)?;
            outputs.push(stream.modulation[1].add_mlp(&x, mlp)?);
        }
        Ok(outputs)
    }
}

/// RoPE over several axes.
#[derive(Debug)]
pub(super) struct EmbedNd {
    /// The head dimension.
    pub dim: usize,
    pub theta: f64,
    pub axes_dim: Vec<usize>,
}

impl EmbedNd {
    /// FLUX.1's, which is 16, 56 and 56 for a head of 128.
    pub fn flux1(head_dim: usize) -> Self {
        Self {
            dim: head_dim,
            theta: 10_000.0,
            axes_dim: [2, 7, 7]
                .map(|sixteenths| sixteenths * head_dim / 16)
                .to_vec(),
        }
    }

    pub fn set_axes_dim(&mut self, axes_dim: &[usize]) -> Result<()> {
        self.axes_dim = axes_dim.to_vec();
        self.check()
    }

    fn check(&self) -> Result<()> {
        let head_dim = self.dim;
        let axes = &self.axes_dim;
        let is_valid = axes.len() >= 3
            && axes
                .iter()
                .all(|&dim| dim.is_multiple_of(2) && dim <= head_dim)
            && axes.iter().sum::<usize>() == head_dim;
        if is_valid {
            return Ok(());
        }
        Err(Error::Shape(format!(
            "the RoPE axes {axes:?} do not divide heads of {head_dim}"
        )))
    }

    /// The table for the text, and then for each grid of image tokens, the output's first.
    ///
    /// Text token `l` is at (0, 0, 0, l), and grid `k` has (10k, y, x, 0). FLUX.1 has no fourth
    /// axis.
    pub fn forward(
        &self,
        num_txt_tokens: usize,
        grids: &[Size],
        circular: Circular,
    ) -> Result<Array> {
        let mut ids = Vec::from_iter((0..num_txt_tokens as isize).map(|l| [0, 0, 0, l]));
        for (k, &grid) in (0..).zip(grids) {
            ids.extend(
                grid_positions(grid)
                    .iter()
                    .map(|&[_, y, x]| [10 * k, y, x, 0]),
            );
        }
        self.table(&ids, grids[0], circular)
    }

    /// The table for any positions whose second and third axes are y and x. `grid` is what tiles.
    pub fn table<const N: usize>(
        &self,
        ids: &[[isize; N]],
        grid: Size,
        circular: Circular,
    ) -> Result<Array> {
        self.check()?;
        let axis = |&dim: &usize| RopeAxis { dim, period: None };
        let mut axes: Vec<RopeAxis> = self.axes_dim.iter().map(axis).collect();
        axes[1].period = circular.y.then_some(grid.height);
        axes[2].period = circular.x.then_some(grid.width);
        Ok(rope_table(ids, &axes, self.theta))
    }
}

impl DenoiserNetwork for Flux2 {
    fn min_dtype(&self) -> DType {
        DType::Bf16
    }

    fn latent_channels(&self) -> usize {
        self.config.in_channels
    }

    fn embed_timestep(&self, timestep: f64) -> Array {
        timestep_embedding(1000.0 * timestep, self.time_in.in_dim())
    }

    fn add_conditions(
        &self,
        _: &dyn Runtime,
        inputs: &DenoiserInputs,
        _: &[Branch],
        conditions: &mut Conditions<Array>,
    ) -> Result<()> {
        let mut grids = vec![inputs.latent_size];
        grids.extend(inputs.references.iter().map(Array::size));
        let num_txt_tokens = conditions.context.dims[1];
        let pe = self
            .pe_embedder
            .forward(num_txt_tokens, &grids, conditions.circular)?;
        conditions.positions = Some(pe);
        conditions.references.clone_from(&inputs.references);
        Ok(())
    }

    fn trace(
        &self,
        cache: &mut CacheTracer,
        latent: &Traced,
        timestep: &Traced,
        conditions: &Conditions<Traced>,
    ) -> Result<Traced> {
        self.run(latent, timestep, conditions, |blocks| {
            cache.later_blocks(blocks)
        })
    }
}

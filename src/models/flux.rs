//! The transformer of FLUX.1 and FLUX.2: blocks with a stream each for text and picture, then blocks with one for both.
//!
//! FLUX.2 has no biases, gates its MLPs, and shares three modulators among all its blocks.

use super::blocks::{Embedder, sinusoids, turns};
use super::joint::{Expansion, Modulator, Qkv, Style, Tail, attend, attend_jointly, gated, modulate};
use super::{Condition, Denoiser, Guides, Predictor};
use crate::error::Result;
use crate::ops::{Activation, Array, Linear, Ops};
use crate::plan::{Device, Module, Tracer};
use crate::weights::{Component, Params};

pub(super) struct Flux {
    style: Style,
    picture_in: Linear,
    text_in: Linear,
    time_in: Embedder,
    guidance_in: Option<Embedder>,
    pooled_in: Option<Embedder>,
    /// For the text stream, the picture stream and the single stream. Empty where each block has its own.
    shared: Vec<Modulator>,
    double: Vec<DoubleBlock>,
    single: Vec<SingleBlock>,
    last: Modulator,
    out: Linear,
    /// The features that each coordinate of a position turns, and the base of their frequencies.
    axes: Vec<usize>,
    theta: f64,
}

impl Flux {
    pub fn is_second_generation(weights: &Component) -> bool {
        weights.has("double_stream_modulation_img.linear")
    }

    pub fn load(weights: &Component) -> Result<Self> {
        let (params, second) = (weights.params(), Self::is_second_generation(weights));
        let (width, channels) = (weights.length("x_embedder.weight", 0)?, weights.length("x_embedder.weight", 1)?);
        let head_size = weights.length("transformer_blocks.0.attn.norm_q.weight", 0)?;
        let wide = weights.length("transformer_blocks.0.ff.net.2.weight", 1)?;
        let style = Style { width, head_size, wide, biased: !second, gated: second, normed: true };
        let embedder = |name: &str| Embedder::load(&params.at("time_text_embed").at(name), width, style.biased);
        let optional =
            |name: &str| weights.has(&format!("time_text_embed.{name}.linear_1")).then(|| embedder(name)).transpose();
        let shared =
            [("double_stream_modulation_txt", 6), ("double_stream_modulation_img", 6), ("single_stream_modulation", 3)];
        let shared = shared
            .iter()
            .filter(|_| second)
            .map(|&(name, count)| style.modulator(&params.at(name).at("linear"), count));
        let count = |list: &str| weights.count(|index| format!("{list}.{index}"));
        let sixteenths: &[usize] = if second { &[4, 4, 4, 4] } else { &[2, 7, 7] };
        let stated =
            weights.config.as_ref().and_then(|config| serde_json::from_value(config["axes_dims_rope"].clone()).ok());
        let axes: Vec<usize> =
            stated.unwrap_or_else(|| sixteenths.iter().map(|share| share * head_size / 16).collect());
        if axes.len() < 3
            || axes.iter().any(|&axis| axis % 2 == 1 || axis > head_size)
            || axes.iter().sum::<usize>() != head_size
        {
            return Err(weights.error(format!("the rotary axes {axes:?} do not divide heads of {head_size}")));
        }
        Ok(Self {
            style,
            picture_in: style.linear(&params.at("x_embedder"), channels, width)?,
            text_in: style.linear(
                &params.at("context_embedder"),
                weights.length("context_embedder.weight", 1)?,
                width,
            )?,
            time_in: embedder("timestep_embedder")?,
            guidance_in: optional("guidance_embedder")?,
            pooled_in: optional("text_embedder")?,
            shared: shared.collect::<Result<_>>()?,
            double: params.list("transformer_blocks", count("transformer_blocks"), |block, _| {
                DoubleBlock::load(&style, block, !second)
            })?,
            single: params.list("single_transformer_blocks", count("single_transformer_blocks"), |block, _| {
                SingleBlock::load(&style, block, !second)
            })?,
            last: style.last_modulator(&params.at("norm_out"))?,
            out: style.linear(&params.at("proj_out"), width, weights.length("proj_out.weight", 0)?)?,
            axes,
            theta: if second { 2000.0 } else { 10_000.0 },
        })
    }

    /// The widths of a picture token going in and coming out, of the context, and of the pooled text.
    pub fn widths(&self) -> [usize; 4] {
        let pooled = self.pooled_in.as_ref().map_or(0, Embedder::inputs);
        [self.picture_in.weight.columns(), self.out.weight.dims()[0], self.text_in.weight.columns(), pooled]
    }

    pub fn takes_guidance(&self) -> bool {
        self.guidance_in.is_some()
    }

    /// `picture` has the tokens to predict, of which there are `wanted`, and then any references'.
    fn forward<T: Ops>(&self, picture: &T, text: &T, vector: &T, turns: &T, wanted: usize) -> Result<T> {
        let vector = &vector.activate(Activation::Silu)?;
        let shared = self.shared.iter().map(|modulator| modulator.forward(vector)).collect::<Result<Vec<_>>>()?;
        let by = |own: Option<&Modulator>, stream: usize| {
            own.map_or_else(|| Ok(shared[stream].clone()), |own| own.forward(vector))
        };
        let (mut streams, heads) =
            ([text.linear(&self.text_in)?, picture.linear(&self.picture_in)?], self.style.heads());
        for block in &self.double {
            let by = [by(block.modulators.first(), 0)?, by(block.modulators.get(1), 1)?];
            let [text, picture] = [0, 1].map(|i| block.qkv[i].forward(&modulate(&streams[i], &by[i])?));
            let attended = attend_jointly(text?, picture?, Some(turns), heads)?;
            let [text, picture] = [0, 1].map(|i| block.tails[i].forward(&streams[i], &attended[i], &by[i]));
            streams = [text?, picture?];
        }
        let (mut x, first) = (streams[0].concat(&streams[1], 1)?, text.dims()[1]);
        for block in &self.single {
            let by = by(block.modulator.as_ref(), 2)?;
            let h = modulate(&x, &by)?;
            let both = attend(block.qkv.forward(&h)?, Some(turns), heads)?.concat(&block.expand.forward(&h)?, 2)?;
            x = gated(&both, &block.out, &by, &x)?;
        }
        modulate(&x.positions(first..first + wanted)?, &self.last.forward(vector)?)?.linear(&self.out)
    }

    /// Text has the position (0, 0, 0, i), and picture k, the output being 0, has (10k, row, column, 0).
    /// FLUX.1 has no fourth axis.
    fn turns(&self, text_len: usize, grids: &[[usize; 2]], wraps: [bool; 2]) -> Array {
        let cells = |(k, &[height, width]): (usize, &[usize; 2])| {
            (0..height * width).map(move |i| vec![10 * k, i / width, i % width, 0])
        };
        let positions = (0..text_len).map(|i| vec![0, 0, 0, i]).chain(grids.iter().enumerate().flat_map(cells));
        let periods = [0, 1].map(|axis| wraps[axis].then_some(grids[0][axis]));
        let axes: Vec<_> = self
            .axes
            .iter()
            .copied()
            .zip([None, periods[0], periods[1]].into_iter().chain(std::iter::repeat(None)))
            .collect();
        turns(positions, &axes, self.theta)
    }
}

impl Predictor for Flux {
    fn start<'a>(&'a self, device: &'a dyn Device, conditions: &[&Condition], guides: &Guides) -> Result<Denoiser<'a>> {
        let (tracer, batch, Condition { context, pooled }) =
            (Tracer::new(Module::Denoiser).overflowing(true), conditions.len(), Condition::batch(conditions));
        // FLUX.2's latents come already in patches.
        let (patches, size, width) = (self.shared.is_empty(), guides.size, self.picture_in.weight.columns());
        let grid = if patches { size.map(|side| side.div_ceil(2)) } else { size };
        let (mut grids, tokens) = (vec![grid], grid[0] * grid[1]);
        let (mut picture, time) =
            (tracer.input(&[batch, tokens, width]), tracer.input(&[batch, self.time_in.inputs()]));
        for reference in &guides.references {
            grids.push([reference.dims[1], reference.dims[2]]);
            picture = picture.concat(
                &tracer.constant(reference.clone().reshaped(&[1, reference.data.len() / width, width]).repeated(batch)),
                1,
            )?;
        }
        let guidance = self
            .guidance_in
            .as_ref()
            .map(|embedder| (embedder, sinusoids(1000.0 * f64::from(guides.distilled_guidance), embedder.inputs())));
        let mut vector = None;
        for (embedder, input) in guidance.into_iter().chain(self.pooled_in.as_ref().zip(pooled)) {
            vector = Some(embedder.forward(&tracer.constant(input), vector.as_ref())?);
        }
        let (vector, turns) = (
            self.time_in.forward(&time, vector.as_ref())?,
            tracer.constant(self.turns(context.dims[1], &grids, guides.wraps)),
        );
        let prediction = self.forward(&picture, &tracer.constant(context), &vector, &turns, tokens)?;
        let mut session = device.start(tracer.finish(&[&prediction]))?;
        Ok(Box::new(move |latent, sigma| {
            let picture = (if patches { latent.to_patches() } else { latent.clone() }).reshaped(&[1, tokens, width]);
            let time = sinusoids(1000.0 * sigma, self.time_in.inputs());
            let prediction = session.run_one(&[&picture.repeated(batch), &time.repeated(batch)])?;
            Ok(if patches {
                prediction.unpatched(size, false)
            } else {
                prediction.reshaped(&[batch, size[0], size[1], width])
            })
        }))
    }
}

/// In each pair the text's is first.
struct DoubleBlock {
    modulators: Vec<Modulator>,
    qkv: [Qkv; 2],
    tails: [Tail; 2],
}

impl DoubleBlock {
    fn load(style: &Style, params: &Params, modulates: bool) -> Result<Self> {
        let names = ["norm1_context.linear", "norm1.linear"].into_iter().filter(|_| modulates);
        Ok(Self {
            modulators: names.map(|name| style.modulator(&params.at(name), 6)).collect::<Result<_>>()?,
            qkv: [Qkv::text(style, &params.at("attn"))?, Qkv::picture(style, &params.at("attn"))?],
            tails: [Tail::text(style, params)?, Tail::picture(style, params)?],
        })
    }
}

/// Attention and the MLP side by side (Dehghani et al. 2023).
struct SingleBlock {
    modulator: Option<Modulator>,
    qkv: Qkv,
    expand: Expansion,
    out: Linear,
}

impl SingleBlock {
    fn load(style: &Style, params: &Params, modulates: bool) -> Result<Self> {
        Ok(Self {
            modulator: modulates.then(|| style.modulator(&params.at("norm.linear"), 3)).transpose()?,
            qkv: Qkv::picture(style, &params.at("attn"))?,
            expand: Expansion::load(style, &params.at("proj_mlp"))?,
            out: style.linear(&params.at("proj_out"), style.width + style.wide, style.width)?,
        })
    }
}

//! The transformer of Stable Diffusion 3 and 3.5 (Esser et al. 2024).

use super::blocks::{Embedder, sinusoids};
use super::joint::{Modulator, Qkv, Style, Tail, attend, attend_jointly, gated, modulate};
use super::{Condition, Denoiser, Guides, Predictor};
use crate::error::{Error, Result};
use crate::ops::{Activation, Array, Heads, Linear, Ops};
use crate::plan::{Device, Module, Tracer};
use crate::weights::{Component, Params, Weight};

pub(super) struct Mmdit {
    heads: Heads,
    patch_in: Linear,
    /// A row for each patch of a square, whose middle is used.
    positions: Weight,
    text_in: Linear,
    time_in: Embedder,
    pooled_in: Embedder,
    blocks: Vec<Block>,
    last: Modulator,
    out: Linear,
}

impl Mmdit {
    pub fn load(weights: &Component) -> Result<Self> {
        let (params, patch, norm) = (weights.params(), "pos_embed.proj.weight", "transformer_blocks.0.attn.norm_q");
        let (width, channels, normed) = (weights.length(patch, 0)?, weights.length(patch, 1)?, weights.has(norm));
        let head_size = if normed { weights.length(&format!("{norm}.weight"), 0)? } else { 64 };
        let wide = weights.length("transformer_blocks.0.ff.net.2.weight", 1)?;
        let style = Style { width, head_size, wide, biased: true, gated: false, normed };
        let count = weights.count(|index| format!("transformer_blocks.{index}"));
        let block = |params: &Params, index| {
            Block::load(&style, params, weights.has(&format!("transformer_blocks.{index}.attn2")), index + 1 == count)
        };
        // GGUF files may lack its first axis, of length one.
        let table = "pos_embed.pos_embed";
        let patches = weights.length(table, usize::from(weights.length(table, 0)? == 1))?;
        Ok(Self {
            heads: style.heads(),
            patch_in: Linear {
                weight: params.get(patch, &[width, channels, 2, 2])?.reshaped(&[width, 4 * channels]),
                bias: Some(params.get("pos_embed.proj.bias", &[width])?),
            },
            positions: params.get(table, &[patches, width])?,
            text_in: Linear::load(
                &params.at("context_embedder"),
                weights.length("context_embedder.weight", 1)?,
                width,
            )?,
            time_in: Embedder::load(&params.at("time_text_embed.timestep_embedder"), width, true)?,
            pooled_in: Embedder::load(&params.at("time_text_embed.text_embedder"), width, true)?,
            blocks: params.list("transformer_blocks", count, block)?,
            last: style.last_modulator(&params.at("norm_out"))?,
            out: Linear::load(&params.at("proj_out"), width, 4 * channels)?,
        })
    }

    /// The latent's channels, and the widths of the context and of the pooled text.
    pub fn widths(&self) -> [usize; 3] {
        [self.patch_in.weight.columns() / 4, self.text_in.weight.columns(), self.pooled_in.inputs()]
    }

    fn forward<T: Ops>(&self, patches: &T, positions: &T, text: &T, vector: &T) -> Result<T> {
        let vector = &vector.activate(Activation::Silu)?;
        let streams = [text.linear(&self.text_in)?, patches.linear_add(&self.patch_in, positions)?];
        let [_, picture] =
            self.blocks.iter().try_fold(streams, |streams, block| block.forward(streams, vector, self.heads))?;
        modulate(&picture, &self.last.forward(vector)?)?.linear(&self.out)
    }

    fn positions(&self, [height, width]: [usize; 2]) -> Result<Array> {
        let side = self.positions.dims()[0].isqrt();
        if height.max(width) > side {
            let name = if width > side { "width" } else { "height" };
            return Err(Error::setting(name, format!("this model draws at most {} pixels a side", 16 * side)));
        }
        let (top, left) = ((side - height) / 2, (side - width) / 2);
        Array::lookup(&self.positions, (0..height * width).map(|i| (top + i / width) * side + left + i % width))
    }
}

impl Predictor for Mmdit {
    fn start<'a>(&'a self, device: &'a dyn Device, conditions: &[&Condition], guides: &Guides) -> Result<Denoiser<'a>> {
        let (tracer, batch, Condition { context, pooled }) =
            (Tracer::new(Module::Denoiser), conditions.len(), Condition::batch(conditions));
        let (size, grid) = (guides.size, guides.size.map(|side| side.div_ceil(2)));
        let dims = [batch, grid[0] * grid[1], self.patch_in.weight.columns()];
        let (patches, time) = (tracer.input(&dims), tracer.input(&[batch, self.time_in.inputs()]));
        let pooled = pooled.map(|pooled| self.pooled_in.forward(&tracer.constant(pooled), None)).transpose()?;
        let (vector, positions) =
            (self.time_in.forward(&time, pooled.as_ref())?, tracer.constant(self.positions(grid)?.repeated(batch)));
        let prediction = self.forward(&patches, &positions, &tracer.constant(context), &vector)?;
        let mut session = device.start(tracer.finish(&[&prediction]))?;
        let wraps = guides.wraps;
        Ok(Box::new(move |latent, timestep: f64| {
            // Its positions are learnt and cannot wrap, so each step sees the edges somewhere else.
            let roll = [0, 1].map(|axis| {
                usize::from(wraps[axis]) * 2 * (timestep.to_bits() % [10_007, 10_009][axis]) as usize % size[axis]
            });
            let (patches, time) = (
                latent.crop(roll, size).to_patches().repeated(batch).reshaped(&dims),
                sinusoids(timestep, self.time_in.inputs()),
            );
            Ok(session
                .run_one(&[&patches, &time.repeated(batch)])?
                .unpatched(size, true)
                .crop([0, 1].map(|axis| size[axis] - roll[axis]), size))
        }))
    }
}

/// In each pair the text's is first.
struct Block {
    modulators: [Modulator; 2],
    qkv: [Qkv; 2],
    /// The last block has none, since nothing reads the text after it.
    text_tail: Option<Tail>,
    picture_tail: Tail,
    /// SD3.5 Medium's early blocks also let the picture attend to itself alone.
    second: Option<(Qkv, Linear)>,
}

impl Block {
    fn load(style: &Style, params: &Params, has_second: bool, is_last: bool) -> Result<Self> {
        let (text, second) = (params.at("norm1_context"), params.at("attn2"));
        let text = if is_last { style.last_modulator(&text)? } else { style.modulator(&text.at("linear"), 6)? };
        let second = || -> Result<_> {
            Ok((Qkv::picture(style, &second)?, style.linear(&second.at("to_out.0"), style.width, style.width)?))
        };
        Ok(Self {
            modulators: [text, style.modulator(&params.at("norm1.linear"), if has_second { 9 } else { 6 })?],
            qkv: [Qkv::text(style, &params.at("attn"))?, Qkv::picture(style, &params.at("attn"))?],
            text_tail: (!is_last).then(|| Tail::text(style, params)).transpose()?,
            picture_tail: Tail::picture(style, params)?,
            second: has_second.then(second).transpose()?,
        })
    }

    fn forward<T: Ops>(&self, streams: [T; 2], vector: &T, heads: Heads) -> Result<[T; 2]> {
        let by = [self.modulators[0].forward(vector)?, self.modulators[1].forward(vector)?];
        let [text, picture] = [0, 1].map(|i| self.qkv[i].forward(&modulate(&streams[i], &by[i])?));
        let (attended, [text, mut picture]) = (attend_jointly(text?, picture?, None, heads)?, streams);
        if let Some((qkv, out)) = &self.second {
            let by = &by[1][6..];
            picture = gated(&attend(qkv.forward(&modulate(&picture, by)?)?, None, heads)?, out, by, &picture)?;
        }
        let text = self.text_tail.iter().try_fold(text, |text, tail| tail.forward(&text, &attended[0], &by[0]))?;
        Ok([text, self.picture_tail.forward(&picture, &attended[1], &by[1])?])
    }
}

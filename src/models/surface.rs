//! The surface network: a small built-in U-Net from a texture, lit or not, to its height, roughness,
//! metallic and shading. `tools/demo_model` trains it.

use std::sync::Arc;

use super::blocks::GroupNormConfig;
use crate::error::Result;
use crate::ops::{Activation, Circular, Conv, GroupNorm, Ops, Size};
use crate::plan::{Graph, GraphCache, Module, Tracer};
use crate::weights::{Params, SurfaceWeights};

const WIDTHS: [usize; 5] = [16, 24, 32, 40, 40];
/// The first levels have one more block on the way up.
const REFINED_LEVELS: usize = 2;
const NORM: GroupNormConfig = GroupNormConfig {
    groups: 4,
    eps: 1e-5,
};

/// The channels of its result. The albedo is `(picture - highlight) * gain`, in sRGB from 0 to 1.
#[derive(Clone, Copy)]
pub(crate) enum SurfaceOutput {
    /// In pixels.
    Height,
    Roughness,
    Metallic,
    Gain,
    Highlight,
}

impl SurfaceOutput {
    pub const COUNT: usize = 5;
}

struct Block {
    norm: GroupNorm,
    conv: Conv,
}

impl Block {
    fn load(params: &Params, level: usize) -> Result<Self> {
        let width = WIDTHS[level];
        Ok(Self {
            norm: NORM.load(&params.at("norm"), width)?,
            conv: Conv::load(&params.at("conv"), width, width)?,
        })
    }

    fn forward<T: Ops>(&self, x: &T) -> Result<T> {
        x.group_norm_silu(&self.norm)?.conv_add(&self.conv, x)
    }
}

pub(crate) struct SurfaceNetwork {
    conv_in: Conv,
    encoder: Vec<Block>,
    down: Vec<Conv>,
    up: Vec<Conv>,
    decoder: Vec<Block>,
    refine: Vec<Block>,
    conv_out: Conv,
    graphs: GraphCache<(Size, Circular)>,
}

impl SurfaceNetwork {
    /// The side of the textures that it was trained on.
    pub const SIZE: u32 = 256;
    /// What the sides of its input must be multiples of.
    pub const SIZE_MULTIPLE: u32 = 1 << WIDTHS.len();

    pub fn load() -> Result<Self> {
        let weights = SurfaceWeights::open()?;
        let params = Params::new(&weights);
        let down = |params: &Params, level: usize| {
            Ok(Conv::load(params, WIDTHS[level], WIDTHS[level + 1])?.with_stride(2))
        };
        let up = |params: &Params, level: usize| {
            let weight = params.get("weight", &[WIDTHS[level], WIDTHS[level + 1], 1, 1])?;
            let bias = params.get("bias", &[WIDTHS[level]])?;
            Ok(Conv::new(weight, Some(bias)).with_upsampling())
        };
        Ok(Self {
            conv_in: Conv::load(&params.at("conv_in"), 12, WIDTHS[0])?,
            encoder: params.list("encoder", WIDTHS.len(), Block::load)?,
            down: params.list("down", WIDTHS.len() - 1, down)?,
            up: params.list("up", WIDTHS.len() - 1, up)?,
            decoder: params.list("decoder", WIDTHS.len(), Block::load)?,
            refine: params.list("refine", REFINED_LEVELS, Block::load)?,
            conv_out: Conv::load(&params.at("conv_out"), WIDTHS[0], 4 * SurfaceOutput::COUNT)?,
            graphs: GraphCache::default(),
        })
    }

    fn forward<T: Ops>(&self, input: &T) -> Result<T> {
        let mut x = self.encoder[0].forward(&input.pixel_unshuffle(2)?.conv(&self.conv_in)?)?;
        let mut skips = Vec::new();
        for (down, block) in self.down.iter().zip(&self.encoder[1..]) {
            skips.push(x.clone());
            x = block.forward(&x.activate(Activation::Silu)?.conv(down)?)?;
        }
        x = self.decoder[skips.len()].forward(&x)?;
        for (level, skip) in skips.iter().enumerate().rev() {
            x = self.decoder[level].forward(&x.conv_add(&self.up[level], skip)?)?;
            if let Some(block) = self.refine.get(level) {
                x = block.forward(&x)?;
            }
        }
        x.conv(&self.conv_out)?.pixel_shuffle(2)
    }

    /// It takes [`SurfaceNetwork::input`], and gives what [`SurfaceNetwork::outputs`] takes.
    pub fn graph(&self, size: Size, circular: Circular) -> Result<Arc<Graph>> {
        self.graphs.get_or_trace((size, circular), |_| {
            let tracer = Tracer::new(Module::VAE);
            tracer.set_circular(circular);
            let output = self.forward(&tracer.input(&size.dims(1, 3)))?;
            tracer.end_entry_point(&[&output.keep_f32()]);
            tracer.finish()
        })
    }

    /// From sRGB colours between 0 and 1. Their contrast is stretched, so that faint relief shows.
    pub fn input(colors: &[[f32; 3]]) -> Vec<f32> {
        let count = colors.len() as f64;
        let sum = |channel: usize| colors.iter().map(|color| f64::from(color[channel])).sum();
        let means = [0, 1, 2].map(sum).map(|sum: f64| (sum / count) as f32);
        let values = || colors.as_flattened().iter().zip(means.iter().cycle());
        let square = |(value, mean): (&f32, &f32)| f64::from(value - mean).powi(2);
        let contrast = (values().map(square).sum::<f64>() / (3.0 * count)).sqrt() as f32;
        let stretch =
            |(value, mean): (&f32, &f32)| (value - mean) / (contrast + 0.02) + 2.0 * value - 1.0;
        values().map(stretch).collect()
    }

    /// One pixel's, in the order of [`SurfaceOutput`].
    pub fn outputs(raw: [f32; SurfaceOutput::COUNT]) -> [f32; SurfaceOutput::COUNT] {
        let [height, roughness, metallic, gain, highlight] = raw;
        [
            height,
            0.7 + 0.25 * roughness,
            1.0 / (1.0 + (2.0 - 2.0 * metallic).exp()),
            (0.2 * gain).exp(),
            0.05 * highlight,
        ]
    }
}

//! Upscalers: ESRGAN's RRDBNet (Wang et al. 2018), and Real-ESRGAN's small SRVGGNetCompact.

use std::sync::Arc;

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::video_resampling::repeat_channels;
use crate::error::Result;
use crate::ops::reference::{channels_first, channels_last};
use crate::ops::{Activation, Circular, Conv, Dims, Epilogue, Op, Ops, Size};
use crate::plan::{Graph, GraphCache, Module, Tracer};
use crate::weights::{Params, Weight};

/// What a residual branch of RRDBNet is multiplied by.
const RESIDUAL_SCALE: f32 = 0.2;

/// An ESRGAN or Real-ESRGAN upscaler.
#[derive(Debug)]
pub struct Upscaler(Network);

#[derive(Debug)]
enum Network {
    Rrdb(Box<RrdbNet>),
    Compact(Box<Compact>),
}

impl Upscaler {
    /// Loads an RRDBNet or an SRVGGNetCompact with Real-ESRGAN's names. Its sizes and its scale are
    /// taken from the weights' shapes.
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        Self::load(&Params::new(weights))
    }

    pub(super) fn load(params: &Params) -> Result<Self> {
        let is_rrdb = params.has_module("conv_first", &["weight"]);
        let first = if is_rrdb {
            "conv_first.weight"
        } else {
            "body.0.weight"
        };
        let inputs = params.dim(first, 1)?;
        if ![3, 12, 48].contains(&inputs) {
            let problem = format!("this upscaler takes {inputs} channels, and only RGB ones run");
            return Err(params.error(problem));
        }
        Ok(Self(if is_rrdb {
            Network::Rrdb(RrdbNet::load(params, inputs)?.into())
        } else {
            Network::Compact(Compact::load(params)?.into())
        }))
    }

    /// What it multiplies each side by.
    pub fn scale(&self) -> usize {
        match &self.0 {
            Network::Rrdb(net) => (1 << net.conv_up.len()) / net.unshuffle,
            Network::Compact(net) => net.scale,
        }
    }

    /// What the sides of its input must be multiples of.
    pub fn size_multiple(&self) -> usize {
        match &self.0 {
            Network::Rrdb(net) => net.unshuffle,
            Network::Compact(_) => 1,
        }
    }

    /// Enlarges `pixels`, `[batch, 3, height, width]` in [0, 1].
    pub fn forward(&self, pixels: &Tensor) -> Result<Tensor> {
        channels_first(&self.run(&channels_last(pixels)?)?)
    }

    pub(super) fn name(&self) -> &'static str {
        match &self.0 {
            Network::Rrdb(_) => "ESRGAN",
            Network::Compact(_) => "Real-ESRGAN Compact",
        }
    }

    fn run<T: Ops>(&self, pixels: &T) -> Result<T> {
        match &self.0 {
            Network::Rrdb(net) => net.forward(pixels),
            Network::Compact(net) => net.forward(pixels),
        }
    }
}

/// An upscaler with its recent graphs.
pub(crate) struct UpscalerGraphs {
    pub network: Upscaler,
    graphs: GraphCache<(Size, Circular)>,
}

impl UpscalerGraphs {
    pub(super) fn new(network: Upscaler) -> Self {
        Self {
            network,
            graphs: GraphCache::default(),
        }
    }

    pub fn graph(&self, size: Size, circular: Circular) -> Result<Arc<Graph>> {
        self.graphs.get_or_trace((size, circular), |_| {
            let tracer = Tracer::new(Module::UPSCALER);
            tracer.set_circular(circular);
            let output = self.network.run(&tracer.input(&size.dims(1, 3)))?;
            tracer.end_entry_point(&[&output.keep_f32()]);
            tracer.finish()
        })
    }
}

fn conv_leaky_relu<T: Ops>(x: &T, conv: &Conv) -> Result<T> {
    x.conv_with(conv, Epilogue::activation(Activation::LeakyRelu))
}

#[derive(Debug)]
struct RrdbNet {
    /// Real-ESRGAN's models of the scales 2 and 1 first fold this many pixels of each side.
    unshuffle: usize,
    conv_first: Conv,
    /// Each residual-in-residual block has three.
    body: Vec<Vec<DenseBlock>>,
    conv_body: Conv,
    conv_up: Vec<Conv>,
    conv_hr: Conv,
    conv_last: Conv,
}

impl RrdbNet {
    fn load(params: &Params, inputs: usize) -> Result<Self> {
        let dim = params.dim("conv_first.weight", 0)?;
        let depth = params.count("body", &["rdb1.conv1.weight", "rdb3.conv5.weight"]);
        let blocks = |params: &Params, _| {
            let block = |number| DenseBlock::load(&params.at(format!("rdb{number}")), dim);
            (1..=3).map(block).collect()
        };
        let conv = |name: &str| Conv::load(&params.at(name), dim, dim);
        let names = (1..=3).map(|number| format!("conv_up{number}"));
        let conv_up = names
            .take_while(|name| params.has_module(name, &["weight"]))
            .map(|name| Ok(conv(&name)?.with_upsampling()));
        let conv_up: Vec<Conv> = conv_up.collect::<Result<_>>()?;
        let unshuffle = (inputs / 3).isqrt();
        if 1 << conv_up.len() < unshuffle {
            return Err(params.error("this upscaler would make pictures smaller"));
        }
        Ok(Self {
            unshuffle,
            conv_first: Conv::load(&params.at("conv_first"), inputs, dim)?,
            body: params.list("body", depth, blocks)?,
            conv_body: conv("conv_body")?,
            conv_up,
            conv_hr: conv("conv_hr")?,
            conv_last: Conv::load(&params.at("conv_last"), dim, 3)?,
        })
    }

    fn forward<T: Ops>(&self, pixels: &T) -> Result<T> {
        let features = pixels
            .pixel_unshuffle(self.unshuffle)?
            .conv(&self.conv_first)?;
        let mut x = features.clone();
        for blocks in &self.body {
            let h = blocks
                .iter()
                .try_fold(x.clone(), |h, block| block.forward(&h))?;
            x = h.scale_add(RESIDUAL_SCALE, Some(&x))?;
        }
        let mut x = x.conv_add(&self.conv_body, &features)?;
        for conv in self.conv_up.iter().chain([&self.conv_hr]) {
            x = conv_leaky_relu(&x, conv)?;
        }
        x.conv(&self.conv_last)
    }
}

/// Each convolution sees the input and all earlier results.
#[derive(Debug)]
struct DenseBlock {
    growing: Vec<Conv>,
    conv5: Conv,
}

impl DenseBlock {
    fn load(params: &Params, dim: usize) -> Result<Self> {
        let growth = params.dim("conv1.weight", 0)?;
        let conv = |index: usize| {
            let params = params.at(format!("conv{}", index + 1));
            Conv::load(&params, dim + index * growth, growth)
        };
        Ok(Self {
            growing: (0..4).map(conv).collect::<Result<_>>()?,
            conv5: Conv::load(&params.at("conv5"), dim + 4 * growth, dim)?,
        })
    }

    fn forward<T: Ops>(&self, x: &T) -> Result<T> {
        let mut all = x.clone();
        for conv in &self.growing {
            all = T::concat(&[&all, &conv_leaky_relu(&all, conv)?], 3)?;
        }
        let gate = x.filled(&[1, x.dims().width()], RESIDUAL_SCALE)?;
        all.conv_with(
            &self.conv5,
            Epilogue::none().with_gate(&gate).with_residual(x),
        )
    }
}

#[derive(Debug)]
struct Compact {
    scale: usize,
    /// Each convolution, and the slopes of the PReLU after it.
    body: Vec<(Conv, Weight)>,
    last: Conv,
}

impl Compact {
    fn load(params: &Params) -> Result<Self> {
        let depth = params.count("body", &["weight"]) / 2;
        let layers = params.at("body");
        let dim = layers.dim("0.weight", 0)?;
        let layer = |index: usize| {
            let inputs = if index == 0 { 3 } else { dim };
            let slopes = layers.at(2 * index + 1).get("weight", &[1, dim])?;
            Ok((Conv::load(&layers.at(2 * index), inputs, dim)?, slopes))
        };
        let last = layers.at(2 * depth);
        let scale = (last.dim("weight", 0)? / 3).isqrt();
        Ok(Self {
            scale,
            body: (0..depth).map(layer).collect::<Result<_>>()?,
            last: Conv::load(&last, dim, 3 * scale * scale)?,
        })
    }

    fn forward<T: Ops>(&self, pixels: &T) -> Result<T> {
        let mut x = pixels.clone();
        for (conv, slopes) in &self.body {
            let y = x.conv(conv)?;
            // PReLU is `y + (slope − 1) · min(y, 0)`.
            let gate = y
                .parameter(slopes)?
                .add_broadcast(&y.filled(slopes.dims(), -1.0)?)?;
            let epilogue = Epilogue::activation(Activation::NegativePart);
            let epilogue = epilogue.with_gate(&gate).with_residual(&y);
            x = T::compute(Op::Elementwise { x: &y, epilogue })?;
        }
        // It predicts what to add to the nearest pixel.
        let nearest = repeat_channels(pixels, self.scale * self.scale)?;
        x.conv_add(&self.last, &nearest)?.pixel_shuffle(self.scale)
    }
}

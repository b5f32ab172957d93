//! Wan's causal 3-D VAE, which Qwen-Image also has. Wan 2.2's works on 2×2 patches, and has a
//! shortcut around each level.

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::feature_cache::FeatureCache;
use super::video_resampling::{
    Stride, add_channel_means, patchify, repeat_channels, skip_frames, unpatchify,
};
use crate::error::Result;
use crate::ops::reference::{channels_first, video_channels_last};
use crate::ops::{AttentionConfig, Conv, Dims, Epilogue, Linear, Norm, Ops};
use crate::weights::Params;

/// The VAE of Wan 2.1, Wan 2.2 and Qwen-Image.
#[derive(Debug)]
pub struct WanVae {
    patch_size: usize,
    encoder: Half,
    quant_conv: Linear,
    post_quant_conv: Linear,
    decoder: Half,
}

impl WanVae {
    /// Loads the weights of diffusers' `AutoencoderKLWan` or `AutoencoderKLQwenImage`. Its sizes are
    /// taken from their shapes.
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        Self::load(&Params::new(weights))
    }

    /// The mean of the latent of `pixels`, `[batch, 3, 4n + 1, height, width]` in [−1, 1]. It is not
    /// standardised.
    pub fn encode(&self, pixels: &Tensor) -> Result<Tensor> {
        in_chunks(pixels, self.frame_factor(), |x, cache| {
            self.run_encoder(x, cache)
        })
    }

    /// The pixels of `latent`, `[batch, channels, frames, height, width]`, in about [−1, 1].
    pub fn decode(&self, latent: &Tensor) -> Result<Tensor> {
        in_chunks(latent, 1, |x, cache| self.run_decoder(x, cache))
    }

    pub(super) fn load(params: &Params) -> Result<Self> {
        let z_dim = params.dim("post_quant_conv.bias", 0)?;
        let patch_size = (params.dim("decoder.conv_out.bias", 0)? / 3).isqrt().max(1);
        let patch_channels = 3 * patch_size * patch_size;
        let vae = Self {
            patch_size,
            encoder: Half::load_encoder(&params.at("encoder"), patch_channels, 2 * z_dim)?,
            quant_conv: Linear::load(&params.at("quant_conv"), 2 * z_dim, 2 * z_dim)?,
            post_quant_conv: Linear::load(&params.at("post_quant_conv"), z_dim, z_dim)?,
            decoder: Half::load_decoder(&params.at("decoder"), z_dim, patch_channels)?,
        };
        if vae.encoder.stride() != vae.decoder.stride() {
            return Err(params.error("its encoder and its decoder resample differently"));
        }
        Ok(vae)
    }

    pub(super) fn latent_channels(&self) -> usize {
        self.post_quant_conv.outputs()
    }

    pub(super) fn scale_factor(&self) -> usize {
        self.patch_size * self.decoder.stride().side
    }

    pub(super) fn frame_factor(&self) -> usize {
        self.decoder.stride().frames
    }

    /// One latent frame's means.
    pub(super) fn run_encoder<T: Ops>(&self, pixels: &T, cache: &mut FeatureCache<T>) -> Result<T> {
        let encoder = &self.encoder;
        let patches = patchify(pixels, self.patch_size)?;
        let mut x = cache.conv(&patches, &encoder.conv_in, Epilogue::none())?;
        for level in &encoder.levels {
            x = level.down(&x, cache)?;
        }
        let moments = encoder.head(&encoder.mid_block.forward(&x, cache)?, cache)?;
        moments
            .linear(&self.quant_conv)?
            .narrow(4, 0..self.latent_channels())
    }

    /// The pixels of one latent frame.
    pub(super) fn run_decoder<T: Ops>(&self, latent: &T, cache: &mut FeatureCache<T>) -> Result<T> {
        let decoder = &self.decoder;
        let x = latent.linear(&self.post_quant_conv)?;
        let x = cache.conv(&x, &decoder.conv_in, Epilogue::none())?;
        let mut x = decoder.mid_block.forward(&x, cache)?;
        for level in &decoder.levels {
            x = level.up(&x, cache)?;
        }
        unpatchify(&decoder.head(&x, cache)?, self.patch_size)
    }
}

/// Runs the first frame, and then each `len` frames.
fn in_chunks(
    video: &Tensor,
    len: usize,
    run: impl Fn(&Tensor, &mut FeatureCache<Tensor>) -> Result<Tensor>,
) -> Result<Tensor> {
    let x = video_channels_last(video)?;
    let [_, frames, ..] = x.video_dims()?;
    let mut cache = FeatureCache::first();
    let mut outputs = vec![run(&Ops::narrow(&x, 1, 0..1)?, &mut cache)?];
    for start in (1..frames).step_by(len) {
        cache = FeatureCache::after(cache.into_entries());
        outputs.push(run(&Ops::narrow(&x, 1, start..start + len)?, &mut cache)?);
    }
    channels_first(&Tensor::cat(&outputs, 1)?)
}

fn load_norm(params: &Params, channels: usize) -> Result<Norm> {
    Ok(Norm {
        weight: Some(params.get("gamma", &[channels])?),
        ..Norm::rms_no_affine(channels, 1e-12)
    })
}

/// It has as many outputs as its bias.
fn load_causal_conv(params: &Params, inputs: usize, side: usize) -> Result<Conv> {
    let mut conv = Conv::load_3d(params, inputs, params.dim("bias", 0)?, side)?;
    conv.time.padding_before = 2;
    Ok(conv)
}

/// The encoder or the decoder.
#[derive(Debug)]
struct Half {
    conv_in: Conv,
    levels: Vec<Level>,
    mid_block: MidBlock,
    norm_out: Norm,
    conv_out: Conv,
}

impl Half {
    fn load_encoder(params: &Params, inputs: usize, outputs: usize) -> Result<Self> {
        let conv_in = load_causal_conv(&params.at("conv_in"), inputs, 3)?;
        let mut channels = conv_in.outputs();
        let mut levels = Vec::new();
        let blocks = params.at("down_blocks");
        if blocks.contains("0.resnets.0.conv1.weight") {
            while blocks.contains(&format!("{}.resnets.0.conv1.weight", levels.len())) {
                let block = blocks.at(levels.len());
                let mut level = Level::load_resnets(&block.at("resnets"), 0, &mut channels)?;
                level.resample = Resample::load_down(&block.at("downsampler"), channels)?;
                level.has_shortcut = true;
                levels.push(level);
            }
        } else {
            // Wan 2.1 has the layers of all levels in one list.
            let mut first = 0;
            while blocks.contains(&format!("{first}.conv1.weight")) {
                let mut level = Level::load_resnets(&blocks, first, &mut channels)?;
                first += level.resnets.len() + 1;
                level.resample = Resample::load_down(&blocks.at(first - 1), channels)?;
                levels.push(level);
            }
        }
        let mid_block = MidBlock::load(&params.at("mid_block"), channels)?;
        Self::load_head(params, conv_in, levels, mid_block, [channels, outputs])
    }

    fn load_decoder(params: &Params, inputs: usize, outputs: usize) -> Result<Self> {
        let conv_in = load_causal_conv(&params.at("conv_in"), inputs, 3)?;
        let mut channels = conv_in.outputs();
        let mid_block = MidBlock::load(&params.at("mid_block"), channels)?;
        let mut levels = Vec::new();
        let blocks = params.at("up_blocks");
        while blocks.contains(&format!("{}.resnets.0.conv1.weight", levels.len())) {
            let block = blocks.at(levels.len());
            let mut level = Level::load_resnets(&block.at("resnets"), 0, &mut channels)?;
            level.has_shortcut = block.contains("upsampler.resample.1.weight");
            let name = if level.has_shortcut {
                "upsampler"
            } else {
                "upsamplers.0"
            };
            level.resample = Resample::load_up(&block.at(name), &mut channels)?;
            levels.push(level);
        }
        Self::load_head(params, conv_in, levels, mid_block, [channels, outputs])
    }

    fn load_head(
        params: &Params,
        conv_in: Conv,
        levels: Vec<Level>,
        mid_block: MidBlock,
        [inputs, outputs]: [usize; 2],
    ) -> Result<Self> {
        params.get("conv_out.bias", &[outputs])?;
        Ok(Self {
            conv_in,
            levels,
            mid_block,
            norm_out: load_norm(&params.at("norm_out"), inputs)?,
            conv_out: load_causal_conv(&params.at("conv_out"), inputs, 3)?,
        })
    }

    fn stride(&self) -> Stride {
        Stride::product(self.levels.iter().map(Level::stride))
    }

    fn head<T: Ops>(&self, x: &T, cache: &mut FeatureCache<T>) -> Result<T> {
        let x = x.norm_silu(&self.norm_out, None)?;
        cache.conv(&x, &self.conv_out, Epilogue::none())
    }
}

#[derive(Debug)]
struct Level {
    resnets: Vec<ResidualBlock>,
    resample: Option<Resample>,
    has_shortcut: bool,
}

impl Level {
    /// The run of residual blocks that starts at `list.first`. `channels` follows them.
    fn load_resnets(list: &Params, first: usize, channels: &mut usize) -> Result<Self> {
        let mut resnets = Vec::new();
        for index in (first..).take_while(|index| list.contains(&format!("{index}.conv1.weight"))) {
            let block = ResidualBlock::load(&list.at(index), *channels)?;
            *channels = block.conv2.outputs();
            resnets.push(block);
        }
        Ok(Self {
            resnets,
            resample: None,
            has_shortcut: false,
        })
    }

    fn stride(&self) -> Stride {
        let resample = self.resample.as_ref();
        let has_time_conv = resample.is_some_and(|resample| resample.time_conv.is_some());
        Stride {
            frames: 1 + usize::from(has_time_conv),
            side: 1 + usize::from(resample.is_some()),
        }
    }

    fn run_resnets<T: Ops>(&self, x: &T, cache: &mut FeatureCache<T>) -> Result<T> {
        let mut resnets = self.resnets.iter();
        resnets.try_fold(x.clone(), |x, block| block.forward(&x, cache))
    }

    fn down<T: Ops>(&self, input: &T, cache: &mut FeatureCache<T>) -> Result<T> {
        let mut x = self.run_resnets(input, cache)?;
        if let Some(resample) = &self.resample {
            x = resample.down(&x, cache)?;
        }
        if !self.has_shortcut {
            return Ok(x);
        }
        let stride = self.stride();
        let padded = input.pad(1, input.dims()[1] % stride.frames, 0)?;
        add_channel_means(x, &stride.space_to_depth(&padded)?)
    }

    fn up<T: Ops>(&self, input: &T, cache: &mut FeatureCache<T>) -> Result<T> {
        let x = self.run_resnets(input, cache)?;
        let Some(resample) = &self.resample else {
            return Ok(x);
        };
        let mut shortcut = None;
        if self.has_shortcut {
            let stride = self.stride();
            let repeats = resample.conv.outputs() * stride.volume() / input.dims().width();
            let repeated = stride.depth_to_space(&repeat_channels(input, repeats)?)?;
            let skipped = usize::from(cache.is_first()) * (stride.frames - 1);
            shortcut = Some(skip_frames(&repeated, skipped)?);
        }
        resample.up(&x, shortcut.as_ref(), cache)
    }
}

/// Halves or doubles each side, and with a `time_conv` also the frames after the first.
#[derive(Debug)]
struct Resample {
    conv: Conv,
    time_conv: Option<Conv>,
}

impl Resample {
    fn load(params: &Params, inputs: usize) -> Result<Option<Self>> {
        if !params.contains("resample.1.weight") {
            return Ok(None);
        }
        let outputs = params.dim("resample.1.bias", 0)?;
        let time_conv = || load_causal_conv(&params.at("time_conv"), inputs, 1);
        Ok(Some(Self {
            conv: Conv::load(&params.at("resample.1"), inputs, outputs)?,
            time_conv: params
                .contains("time_conv.weight")
                .then(time_conv)
                .transpose()?,
        }))
    }

    fn load_down(params: &Params, channels: usize) -> Result<Option<Self>> {
        Ok(Self::load(params, channels)?.map(|mut resample| {
            resample.conv = resample.conv.with_stride(2).without_padding_before();
            if let Some(time_conv) = &mut resample.time_conv {
                time_conv.time.stride = 2;
                time_conv.time.padding_before = 1;
            }
            resample
        }))
    }

    /// `channels` follows it.
    fn load_up(params: &Params, channels: &mut usize) -> Result<Option<Self>> {
        Ok(Self::load(params, *channels)?.map(|mut resample| {
            *channels = resample.conv.outputs();
            resample.conv = resample.conv.with_upsampling();
            resample
        }))
    }

    fn down<T: Ops>(&self, x: &T, cache: &mut FeatureCache<T>) -> Result<T> {
        let x = x.conv(&self.conv)?;
        let Some(time_conv) = &self.time_conv else {
            return Ok(x);
        };
        if cache.is_first() {
            cache.keep(x.clone());
            return Ok(x);
        }
        cache.conv(&x, time_conv, Epilogue::none())
    }

    fn up<T: Ops>(&self, x: &T, shortcut: Option<&T>, cache: &mut FeatureCache<T>) -> Result<T> {
        let [batch, frames, height, width, channels] = x.video_dims()?;
        let mut x = x.clone();
        match &self.time_conv {
            // The later frames do not see the first one here.
            Some(_) if cache.is_first() => cache.keep(x.pad(1, 2, 0)?.narrow(1, 0..2)?),
            Some(time_conv) => {
                x = cache
                    .conv(&x, time_conv, Epilogue::none())?
                    .reshape(&[batch * frames, height * width, 2, channels])?
                    .permute(&[0, 2, 1, 3])?
                    .reshape(&[batch, 2 * frames, height, width, channels])?;
            }
            None => {}
        }
        x.conv_with(&self.conv, Epilogue::none().with_residual(shortcut))
    }
}

#[derive(Debug)]
struct ResidualBlock {
    norm1: Norm,
    conv1: Conv,
    norm2: Norm,
    conv2: Conv,
    conv_shortcut: Option<Linear>,
}

impl ResidualBlock {
    fn load(params: &Params, inputs: usize) -> Result<Self> {
        let conv1 = load_causal_conv(&params.at("conv1"), inputs, 3)?;
        let outputs = conv1.outputs();
        let shortcut = || Linear::load(&params.at("conv_shortcut"), inputs, outputs);
        Ok(Self {
            norm1: load_norm(&params.at("norm1"), inputs)?,
            conv1,
            norm2: load_norm(&params.at("norm2"), outputs)?,
            conv2: load_causal_conv(&params.at("conv2"), outputs, 3)?,
            conv_shortcut: (inputs != outputs).then(shortcut).transpose()?,
        })
    }

    fn forward<T: Ops>(&self, x: &T, cache: &mut FeatureCache<T>) -> Result<T> {
        let h = x.norm_silu(&self.norm1, None)?;
        let h = cache.conv(&h, &self.conv1, Epilogue::none())?;
        let skip = match &self.conv_shortcut {
            Some(conv_shortcut) => x.linear(conv_shortcut)?,
            None => x.clone(),
        };
        let h = h.norm_silu(&self.norm2, None)?;
        cache.conv(&h, &self.conv2, Epilogue::none().with_residual(&skip))
    }
}

/// Two residual blocks, around attention within each frame.
#[derive(Debug)]
struct MidBlock {
    resnets: Vec<ResidualBlock>,
    norm: Norm,
    to_qkv: Linear,
    proj: Linear,
}

impl MidBlock {
    fn load(params: &Params, dim: usize) -> Result<Self> {
        let attention = params.at("attentions.0");
        Ok(Self {
            resnets: params.list("resnets", 2, |params, _| ResidualBlock::load(params, dim))?,
            norm: load_norm(&attention.at("norm"), dim)?,
            to_qkv: Linear::load(&attention.at("to_qkv"), dim, 3 * dim)?,
            proj: Linear::load(&attention.at("proj"), dim, dim)?,
        })
    }

    fn forward<T: Ops>(&self, x: &T, cache: &mut FeatureCache<T>) -> Result<T> {
        let x = self.resnets[0].forward(x, cache)?;
        let [batch, frames, height, width, dim] = x.video_dims()?;
        let tokens = x.reshape(&[batch * frames, height * width, dim])?;
        let qkv = tokens.norm(&self.norm)?.linear(&self.to_qkv)?;
        let third = |index: usize| qkv.narrow(2, index * dim..(index + 1) * dim);
        let attention =
            third(0)?.attention(&third(1)?, &third(2)?, None, AttentionConfig::new(1))?;
        let tokens = attention.linear_add(&self.proj, &tokens)?;
        self.resnets[1].forward(&tokens.reshape(x.dims())?, cache)
    }
}

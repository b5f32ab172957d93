//! Each op by itself, with its operands and its result in any layout that a plan can give them.

use fastrand::Rng;

use super::compare::{Case, SUMS, compare};
use super::random::{
    block_encodings, choose, random_activation, random_array, random_epilogue, random_size,
    random_weight, random_weight_as,
};
use crate::error::Result;
use crate::ops::{
    Activation, Array, AttentionConfig, Conv, ConvAxis, Dims, Epilogue, GroupNorm, Linear,
    Modulation, Norm, NormKind, Op, Ops, RopeLayout, Size,
};
use crate::weights::Encoding;

/// Winograd's transforms scale values by up to 100, and their rounding errors with them.
const WINOGRAD: f32 = 3e-4;

/// How a tensor is stored.
#[derive(Clone, Copy, Default)]
struct Layout {
    is_f32: bool,
    /// The other columns before and after it, in a wider tensor that it is a view of.
    margin: usize,
}

impl Layout {
    fn random(rng: &mut Rng) -> Self {
        Self {
            is_f32: rng.usize(..4) == 0,
            margin: choose(rng, &[0, 0, 3, 8]),
        }
    }

    fn with_precision<T: Ops>(self, x: T) -> T {
        if self.is_f32 { x.keep_f32() } else { x }
    }
}

struct OpCase {
    op: Op<Array>,
    operands: Vec<Layout>,
    result: Layout,
}

impl OpCase {
    /// A third of the seeds have other layouts than the plain one.
    fn new(rng: &mut Rng, op: Op<Array>) -> Self {
        let is_plain = rng.usize(..3) > 0;
        let mut layout = || {
            if is_plain {
                Layout::default()
            } else {
                Layout::random(rng)
            }
        };
        Self {
            operands: op.operands().iter().map(|_| layout()).collect(),
            result: layout(),
            op,
        }
    }
}

impl Case for OpCase {
    fn inputs(&self) -> Vec<Array> {
        let mut inputs = Vec::new();
        for (operand, layout) in self.op.operands().into_iter().zip(&self.operands) {
            let margin = Array::filled(&operand.dims.with_width(layout.margin), 1000.0);
            inputs.push(Array::concat(
                [&margin, operand, &margin],
                operand.dims.len() - 1,
            ));
        }
        inputs
    }

    fn forward<T: Ops>(&self, inputs: &[T]) -> Result<T> {
        let last_axis = |x: &T| x.dims().len() - 1;
        let mut views = Vec::new();
        for (input, layout) in inputs.iter().zip(&self.operands) {
            let columns = layout.margin..input.dims().width() - layout.margin;
            views.push(
                layout
                    .with_precision(input.clone())
                    .narrow(last_axis(input), columns)?,
            );
        }
        let mut views = views.iter();
        let result = T::compute(self.op.map(|_| views.next().unwrap()))?;
        let result = self.result.with_precision(result);
        if self.result.margin == 0 {
            return Ok(result);
        }
        let axis = last_axis(&result);
        let margin = inputs[0]
            .reshape(&[inputs[0].dims().count()])?
            .narrow(0, 0..1)?;
        let mut dims = vec![1; axis + 1];
        let mut margin = margin.reshape(&dims)?;
        dims = result.dims().with_width(self.result.margin);
        for (axis, len) in dims.into_iter().enumerate() {
            margin = margin.pad(axis, 0, len - 1)?;
        }
        T::concat(&[&margin, &result, &margin], axis)
    }
}

fn compare_op(cases: u64, tolerance: f32, make: impl Fn(&mut Rng) -> Op<Array>) -> Result<()> {
    compare(cases, tolerance, |rng| {
        let op = make(rng);
        OpCase::new(rng, op)
    })
}

/// In layouts that keep rows of whole vectors aligned, which the fastest GPU kernels need.
fn compare_aligned(cases: u64, tolerance: f32, make: impl Fn(&mut Rng) -> Op<Array>) -> Result<()> {
    compare(cases, tolerance, |rng| {
        let op = make(rng);
        let mut case = OpCase::new(rng, op);
        for layout in case.operands.iter_mut().chain([&mut case.result]) {
            layout.margin = layout.margin.next_multiple_of(8);
        }
        case
    })
}

fn aligned_size(rng: &mut Rng, max: usize) -> usize {
    8 * rng.usize(1..=max / 8)
}

#[test]
fn aligned_linear_layers_match_the_reference() -> Result<()> {
    compare_aligned(24, SUMS, |rng| {
        // Every sixth is deep enough for split-K in large tiles.
        let is_deep = rng.get_seed().is_multiple_of(6);
        let rows = rng.usize(1..if is_deep { 60 } else { 200 });
        let inputs = aligned_size(rng, 200) + if is_deep { 2048 } else { 0 };
        let outputs = aligned_size(rng, if is_deep { 128 } else { 400 });
        Op::Linear {
            x: random_array(rng, &[2, rows, inputs]),
            layer: Linear {
                weight: random_weight(rng, &[outputs, inputs]),
                bias: rng.bool().then(|| random_weight(rng, &[outputs])),
            },
            epilogue: random_epilogue(rng, &[2, rows, outputs]),
        }
    })
}

#[test]
fn fp8_weights_with_a_scale_for_each_row_match_the_reference() -> Result<()> {
    compare_aligned(4, SUMS, |rng| {
        let rows = rng.usize(65..300);
        let inputs = 64 * rng.usize(1..6);
        let outputs = 64 + aligned_size(rng, 200);
        let weight = random_weight_as(rng, &[outputs, inputs], Encoding::F8E4M3);
        Op::Linear {
            x: random_array(rng, &[1, rows, inputs]),
            layer: Linear {
                weight: weight.with_scales(random_array(rng, &[outputs]).data),
                bias: Some(random_weight(rng, &[outputs])),
            },
            epilogue: random_epilogue(rng, &[1, rows, outputs]),
        }
    })
}

#[test]
fn aligned_convolutions_match_the_reference() -> Result<()> {
    compare_aligned(16, WINOGRAD, |rng| {
        let dims = [
            rng.usize(1..3),
            rng.usize(2..12),
            rng.usize(2..12),
            aligned_size(rng, 80),
        ];
        let outputs = aligned_size(rng, 200);
        let stride = rng.usize(1..3);
        conv_3x3(rng, dims, outputs, stride)
    })
}

#[test]
fn aligned_attention_matches_the_reference() -> Result<()> {
    compare_aligned(24, SUMS, |rng| {
        let head_dim = 8 * (1 + rng.get_seed() as usize);
        let queries = rng.usize(1..150);
        let keys = rng.usize(1..200);
        // Later keys score higher, so that the earlier sums have to be rescaled.
        let mut key = random_array(rng, &[2, keys, head_dim]);
        for (index, value) in key.data.iter_mut().enumerate() {
            *value *= 1.0 + (index / head_dim % keys) as f32 / 40.0;
        }
        Op::Attention {
            query: random_array(rng, &[2, queries, 2 * head_dim]),
            key,
            value: random_array(rng, &[2, keys, head_dim]),
            mask: None,
            config: AttentionConfig::new(2),
        }
    })
}

/// Only a norm of one head is modulated.
fn random_norm(rng: &mut Rng, x: Array, size: usize) -> Op<Array> {
    let has_one_head = x.width() == size;
    Op::Norm {
        x: x.map(|value| value + 3.0),
        layer: Norm {
            kind: choose(rng, &[NormKind::Layer, NormKind::Rms]),
            size,
            weight: rng.bool().then(|| random_weight(rng, &[size])),
            bias: rng.bool().then(|| random_weight(rng, &[size])),
            eps: 1e-5,
        },
        modulation: has_one_head.then(|| Modulation {
            scale: random_array(rng, &[2, size]),
            shift: random_array(rng, &[1, size]),
        }),
        activation: random_activation(rng),
    }
}

#[test]
fn aligned_norms_and_rope_match_the_reference() -> Result<()> {
    let sizes = [8, 64, 128, 320, 776, 1280, 3072, 6144, 6152];
    compare_aligned(3 * sizes.len() as u64, SUMS, |rng| {
        let seed = rng.get_seed() as usize;
        let size = sizes[seed / 3];
        let heads = if seed.is_multiple_of(3) { 1 } else { 3 };
        let rows = rng.usize(1..12);
        let x = random_array(rng, &[2, rows, heads * size]);
        if seed % 3 == 2 {
            let table = random_array(rng, &[rows, size]);
            let layout = RopeLayout::Interleaved;
            return Op::Rope { x, table, layout };
        }
        random_norm(rng, x, size)
    })
}

#[test]
fn linear_matches_the_reference() -> Result<()> {
    compare_op(80, SUMS, |rng| {
        let batch = rng.usize(1..3);
        let rows = random_size(rng, 1700);
        let inputs = random_size(rng, 900).next_multiple_of(choose(rng, &[1, 1, 32, 256]));
        let outputs = random_size(rng, 400);
        Op::Linear {
            x: random_array(rng, &[batch, rows, inputs]),
            layer: Linear {
                weight: random_weight(rng, &[outputs, inputs]),
                bias: rng.bool().then(|| random_weight(rng, &[outputs])),
            },
            epilogue: random_epilogue(rng, &[batch, rows, outputs]),
        }
    })
}

#[test]
fn every_encoding_is_dequantized_in_large_gemms_and_in_deep_ones() -> Result<()> {
    let mut encodings = vec![
        Encoding::F8E4M3,
        Encoding::F8E5M2,
        Encoding::F64,
        Encoding::F16,
    ];
    encodings.extend(block_encodings());
    compare_aligned(3 * encodings.len() as u64, SUMS, |rng| {
        let seed = rng.get_seed() as usize;
        let [rows, inputs, outputs] = [[150, 512, 232], [3, 2048, 21], [5, 1024, 24]][seed % 3];
        let weight = random_weight_as(rng, &[outputs, inputs], encodings[seed / 3]);
        Op::Linear {
            x: random_array(rng, &[1, rows, inputs]),
            layer: Linear {
                weight: weight.with_scales(vec![0.75]),
                bias: None,
            },
            epilogue: Epilogue::none(),
        }
    })
}

#[test]
fn sums_beyond_f16_are_right() -> Result<()> {
    compare_op(1, 0.0, |_| Op::Elementwise {
        x: Array::filled(&[1, 8], 32768.0),
        epilogue: Epilogue::none().with_residual(Array::filled(&[1, 8], 32768.0)),
    })
}

fn conv_op(rng: &mut Rng, dims: &[usize], layer: Conv) -> Op<Array> {
    let out = layer
        .output_size(Size::of(dims))
        .dims(dims[0], layer.outputs());
    Op::Conv {
        x: random_array(rng, dims),
        layer,
        epilogue: random_epilogue(rng, &out),
    }
}

/// One that the image networks have.
fn conv_3x3(rng: &mut Rng, dims: [usize; 4], outputs: usize, stride: usize) -> Op<Array> {
    let weight = random_weight(rng, &[outputs, dims[3], 3, 3]);
    let mut layer = Conv::new(weight, Some(random_weight(rng, &[outputs]))).with_stride(stride);
    if stride > 1 && rng.bool() {
        layer = layer.without_padding_before();
    }
    if rng.bool() {
        layer = layer.with_upsampling();
    }
    layer.y.circular = rng.bool();
    layer.x.circular = rng.bool();
    conv_op(rng, &dims, layer)
}

#[test]
fn direct_convolution_matches_the_reference() -> Result<()> {
    compare_op(50, SUMS, |rng| {
        let odd_channels = random_size(rng, 70) | 1;
        let dims = [
            rng.usize(1..3),
            rng.usize(2..25),
            rng.usize(2..25),
            odd_channels,
        ];
        let outputs = random_size(rng, 220);
        let stride = rng.usize(1..3);
        conv_3x3(rng, dims, outputs, stride)
    })
}

#[test]
fn winograd_convolution_matches_the_reference() -> Result<()> {
    compare_op(50, WINOGRAD, |rng| {
        let channels = if rng.usize(..4) == 0 {
            16 * rng.usize(1..13)
        } else {
            16
        };
        let dims = [
            rng.usize(1..3),
            random_size(rng, 60),
            random_size(rng, 60),
            channels,
        ];
        let outputs = random_size(rng, 150);
        conv_3x3(rng, dims, outputs, 1)
    })
}

/// The CPU shares the transformed weights of these among its tasks.
/// As in the video VAEs: causal or unpadded in time, over one frame or several.
#[test]
fn winograd_convolution_of_video_matches_the_reference() -> Result<()> {
    compare_op(24, WINOGRAD, |rng| {
        let channels = choose(rng, &[16, 32, 96]);
        let outputs = random_size(rng, 80);
        let frames = choose(rng, &[1, 3, 3, 3]);
        let weight = random_weight(rng, &[outputs, channels, frames, 3, 3]);
        let mut layer = Conv::new(weight, Some(random_weight(rng, &[outputs])));
        layer.time.padding_before = choose(rng, &[0, frames - 1]);
        layer.time.padding_after = 0;
        layer.x.circular = rng.bool();
        if rng.bool() {
            layer = layer.with_upsampling();
        }
        // The first has enough tiles for its weights to be shared.
        let sides = if rng.get_seed() == 0 { 66..70 } else { 1..14 };
        let dims = [
            rng.usize(1..3),
            frames - layer.time.padding_before + rng.usize(..3),
            rng.usize(sides.clone()),
            rng.usize(sides),
            channels,
        ];
        conv_op(rng, &dims, layer)
    })
}

#[test]
fn convolutions_of_hundreds_of_tiles_match_the_reference() -> Result<()> {
    compare_op(6, WINOGRAD, |rng| {
        // One has two blocks of input channels, and one has two of output channels.
        let (channels, outputs) = match rng.get_seed() {
            0 => (272, 3),
            1 => (32, 70),
            _ => (32, rng.usize(1..12)),
        };
        let dims = [1, rng.usize(65..70), rng.usize(65..70), channels];
        conv_3x3(rng, dims, outputs, 1)
    })
}

#[test]
fn convolutions_of_images_past_a_binding_match_the_reference() -> Result<()> {
    compare_op(8, WINOGRAD, |rng| {
        let channels = choose(rng, &[12, 16]);
        let dims = [
            rng.usize(1..3),
            rng.usize(150..200),
            rng.usize(150..200),
            channels,
        ];
        let stride = rng.usize(1..3);
        conv_3x3(rng, dims, 4, stride)
    })
}

#[test]
fn convolutions_of_any_kernel_size_in_2d_and_3d_match_the_reference() -> Result<()> {
    // Each kernel size is a shader of its own.
    let kernels = [
        [1, 1, 1],
        [1, 2, 2],
        [1, 5, 3],
        [3, 1, 1],
        [3, 3, 3],
        [2, 1, 4],
    ];
    compare_op(36, SUMS, |rng| {
        let kernel = kernels[rng.get_seed() as usize % kernels.len()];
        let [time, y, x] = kernel.map(|kernel| ConvAxis {
            kernel,
            stride: rng.usize(1..=3),
            padding_before: rng.usize(..kernel),
            padding_after: rng.usize(..kernel),
            upsample: rng.usize(..4) == 0,
            circular: rng.usize(..4) == 0,
        });
        let mut len = |axis: ConvAxis| axis.kernel + rng.usize(..7);
        let mut dims = vec![2, len(time), len(y), len(x)];
        let channels = random_size(rng, 24);
        dims.push(channels);
        let outputs = random_size(rng, 70);
        let weight = random_weight(rng, &[outputs, channels, time.kernel, y.kernel, x.kernel]);
        let mut layer = Conv {
            weight,
            bias: None,
            time,
            y,
            x,
        };
        if time.kernel == 1 && rng.bool() {
            layer.time = ConvAxis::same(1);
            dims.remove(1);
        }
        conv_op(rng, &dims, layer)
    })
}

#[test]
fn the_models_head_dims_match_the_reference() -> Result<()> {
    let head_dims = [40, 64, 80, 128, 160, 512];
    compare_op(head_dims.len() as u64, SUMS, |rng| {
        let width = 2 * head_dims[rng.get_seed() as usize];
        Op::Attention {
            query: random_array(rng, &[1, 70, width]),
            key: random_array(rng, &[1, 150, width]),
            value: random_array(rng, &[1, 150, width]),
            mask: None,
            config: AttentionConfig::new(2),
        }
    })
}

/// Broadcast along any axes. Each row hides a run of keys, and leaves its queries one at least.
fn random_mask(rng: &mut Rng, full: [usize; 4], causal: bool) -> Array {
    let mut dims = full;
    for len in &mut dims[..3] {
        *len = choose(rng, &[1, *len]);
    }
    let mut mask = random_array(rng, &dims);
    for row in mask.data.chunks_mut(dims[3]) {
        let hidden = rng.usize(..row.len());
        let start = if causal { row.len() - hidden } else { 0 };
        row[start..start + hidden].fill(f32::NEG_INFINITY);
    }
    mask
}

#[test]
fn attention_matches_the_reference() -> Result<()> {
    compare_op(80, SUMS, |rng| {
        let batch = rng.usize(1..3);
        let queries = random_size(rng, 600);
        let keys = random_size(rng, 300);
        let head_dim = random_size(rng, 170);
        let kv_heads = rng.usize(1..4);
        let config = AttentionConfig {
            heads: kv_heads * rng.usize(1..3),
            causal: rng.bool(),
            scaled: rng.bool(),
        };
        let sharpness = if config.scaled {
            3.0
        } else {
            3.0 / (head_dim as f32).sqrt()
        };
        let query = random_array(rng, &[batch, queries, config.heads * head_dim]);
        let mask_dims = [batch, config.heads, queries, keys];
        Op::Attention {
            query: query.map(|value| sharpness * value),
            key: random_array(rng, &[batch, keys, kv_heads * head_dim]),
            value: random_array(rng, &[batch, keys, kv_heads * head_dim]),
            mask: rng
                .bool()
                .then(|| random_mask(rng, mask_dims, config.causal)),
            config,
        }
    })
}

#[test]
fn group_norm_matches_the_reference() -> Result<()> {
    compare_op(60, SUMS, |rng| {
        let groups = rng.usize(1..9);
        let channels = groups * random_size(rng, 20);
        let dims = [rng.usize(1..3), 4 + random_size(rng, 1200), channels];
        let mean = 4.0 * rng.f32();
        Op::GroupNorm {
            x: random_array(rng, &dims).map(|value| value + mean),
            layer: GroupNorm {
                weight: random_weight(rng, &[channels]),
                bias: random_weight(rng, &[channels]),
                groups,
                eps: 1e-5,
            },
            activation: rng.bool().then_some(Activation::Silu),
        }
    })
}

/// Its groups are too narrow, or too large, for a GPU to do in one pass.
#[test]
fn aligned_group_norm_matches_the_reference() -> Result<()> {
    compare_aligned(12, SUMS, |rng| {
        let (groups, size, pixels) = match rng.get_seed() {
            0 => (4, 30, 2100),
            _ => (8 * rng.usize(1..5), rng.usize(1..8), rng.usize(4..700)),
        };
        let channels = groups * size;
        let mean = 4.0 * rng.f32();
        let dims = [rng.usize(1..3), pixels, channels];
        Op::GroupNorm {
            x: random_array(rng, &dims).map(|value| value + mean),
            layer: GroupNorm {
                weight: random_weight(rng, &[channels]),
                bias: random_weight(rng, &[channels]),
                groups,
                eps: 1e-5,
            },
            activation: rng.bool().then_some(Activation::Silu),
        }
    })
}

#[test]
fn norm_matches_the_reference() -> Result<()> {
    compare_op(60, SUMS, |rng| {
        let rows = random_size(rng, 200);
        let size = 2 + random_size(rng, 700);
        let heads = rng.usize(1..3);
        let x = random_array(rng, &[2, rows, heads * size]);
        random_norm(rng, x, size)
    })
}

#[test]
fn activations_hold_far_from_zero() -> Result<()> {
    compare_op(40, 2e-6, |rng| {
        let dims = [2, random_size(rng, 50), random_size(rng, 100)];
        let scale = choose(rng, &[1.0, 5.0, 1e4]);
        Op::Elementwise {
            x: random_array(rng, &dims).map(|value| value * scale),
            epilogue: Epilogue {
                activation: random_activation(rng),
                ..Epilogue::none()
            },
        }
    })
}

#[test]
fn rope_matches_the_reference() -> Result<()> {
    compare_op(30, 1e-6, |rng| {
        let positions = random_size(rng, 300);
        let head_dim = 2 * random_size(rng, 70);
        let heads = rng.usize(1..4);
        Op::Rope {
            x: random_array(rng, &[2, positions, heads * head_dim]),
            table: random_array(rng, &[positions, head_dim]),
            layout: choose(rng, &[RopeLayout::HalfSplit, RopeLayout::Interleaved]),
        }
    })
}

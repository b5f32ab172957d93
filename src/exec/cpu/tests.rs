//! Every kernel against the candle reference, on seeded odd shapes, for every instruction set.

use candle_core::quantized::GgmlDType;
use candle_core::{Device as CandleDevice, Tensor};
use fastrand::Rng;

use super::simd::Portable;
use super::*;
use crate::ops::{Activation, Array, Conv, Finish, GroupNorm, Heads, Linear, Modulation, Norm, Ops, Pairing};
use crate::plan::{Device, Traced, Tracer};
use crate::progress::Monitor;
use crate::weights::{Bytes, Delta, Encoding, Weight};

fn array(rng: &mut Rng, dims: &[usize]) -> Array {
    Array::new(dims, (0..dims.iter().product()).map(|_| 4.0 * rng.f32() - 2.0).collect())
}

/// Scaled so that a product's results are about as large as its inputs.
fn weight(rng: &mut Rng, dims: &[usize]) -> Weight {
    let scale = (dims[1..].iter().product::<usize>() as f32).sqrt();
    let mut encodings = vec![Encoding::F32, Encoding::F16, Encoding::Bf16];
    let kinds = [GgmlDType::Q4_0, GgmlDType::Q5_1, GgmlDType::Q8_0, GgmlDType::Q3K, GgmlDType::Q4K, GgmlDType::Q6K];
    encodings.extend(
        kinds.map(Encoding::Blocks).into_iter().filter(|kind| dims.len() == 2 && dims[1].is_multiple_of(kind.block())),
    );
    let encoding = encodings[rng.usize(..encodings.len())];
    let bytes = encoding.encode(&array(rng, dims).map(|value| value / scale).data).unwrap();
    let mut weight = Weight::new("test", dims, encoding, Bytes::held(bytes));
    if dims.len() > 1 && rng.usize(..3) == 0 {
        let (scales, rank) = ([1, dims[0]][rng.usize(..2)], size(rng, 70));
        let up = array(rng, &[dims[0], rank]).map(|value| value / rank as f32).data.into();
        let down = array(rng, &[rank, weight.columns()]).map(|value| value / scale).data.into();
        weight = weight.scaled(array(rng, &[scales]).map(|value| value / 2.0).data).plus(Delta { rank, up, down });
    }
    weight
}

fn finish(rng: &mut Rng, out: &[usize]) -> Finish<Array> {
    let mut operand = || match rng.usize(..3) {
        0 => None,
        1 => Some(array(rng, &[out[0], out[out.len() - 1]])),
        _ => Some(array(rng, out)),
    };
    let (gate, addend) = (operand(), operand());
    let activations =
        [Activation::Silu, Activation::Gelu, Activation::QuickGelu, Activation::GeluTanh, Activation::Relu];
    Finish { activation: activations.get(rng.usize(..=activations.len())).copied(), gate, addend }
}

/// Usually small, and sometimes past a kernel's block size.
fn size(rng: &mut Rng, large: usize) -> usize {
    if rng.usize(..3) == 0 { rng.usize(1..=large) } else { rng.usize(1..=large.min(20)) }
}

fn run(cpu: &Cpu, op: &Op<Array>) -> Result<Array> {
    let tracer = Tracer::default();
    let traced = op.map(|array| tracer.input(&array.dims));
    let out = <Traced as Ops>::apply(traced.map(|value| value))?;
    let monitor = Monitor::default();
    CpuRun::new(cpu, &monitor).start(tracer.finish(&[&out]))?.run_one(&op.operands())
}

/// `tolerance` is relative to the larger of 1 and the expected value.
fn compare(cases: u64, tolerance: f32, make: impl Fn(&mut Rng) -> Op<Array>) -> Result<()> {
    let mut sets = instruction_sets();
    sets.push(("AVX-512's tile shapes", Box::new(Portable::<16, 12>)));
    let cpus = sets.into_iter().map(|(name, kernels)| Ok((name, Cpu::with_kernels(3, kernels)?)));
    let (cpus, one_thread) = (cpus.collect::<Result<Vec<_>>>()?, Cpu::new(1)?);
    for seed in 0..cases {
        let op = make(&mut Rng::with_seed(seed));
        let tensors = op.map(|array| Tensor::from_slice(&array.data, &*array.dims, &CandleDevice::Cpu).unwrap());
        let expected = <Tensor as Ops>::apply(tensors.map(|tensor| tensor))?.flatten_all()?.to_vec1::<f32>()?;
        let case = op.map(|array| &*array.dims);
        for (name, cpu) in &cpus {
            let found = run(cpu, &op)?;
            assert_eq!(found.data.len(), expected.len());
            for (i, (found, expected)) in found.data.iter().zip(&expected).enumerate() {
                let close = (found - expected).abs() <= tolerance * expected.abs().max(1.0);
                assert!(close, "{case}, seed {seed}, {name}: element {i} is {found}, not {expected}");
            }
            if *name == instruction_set() {
                assert!(run(&one_thread, &op)? == found, "{case}, seed {seed}: the number of threads matters");
            }
        }
    }
    Ok(())
}

/// f32 sums of up to a few thousand terms, in another order.
const SUMS: f32 = 3e-5;
/// Winograd's transforms scale values by up to 100, and their rounding errors with them.
const WINOGRAD: f32 = 3e-4;

#[test]
fn linear_matches_the_reference() -> Result<()> {
    compare(80, SUMS, |rng| {
        let (batch, rows, inputs, outputs) = (rng.usize(1..3), size(rng, 1700), size(rng, 900), size(rng, 400));
        let inputs = inputs.next_multiple_of([1, 1, 32, 256][rng.usize(..4)]);
        let bias = rng.bool().then(|| weight(rng, &[outputs]));
        let layer = Linear { weight: weight(rng, &[outputs, inputs]), bias };
        Op::Linear { x: array(rng, &[batch, rows, inputs]), layer, finish: finish(rng, &[batch, rows, outputs]) }
    })
}

fn conv_case(rng: &mut Rng, dims: [usize; 4], outputs: usize, stride: usize) -> Op<Array> {
    let (bias, lead) = (Some(weight(rng, &[outputs])), if stride == 1 { 1 } else { rng.usize(..2) });
    let layer = Conv { weight: weight(rng, &[outputs, dims[3], 3, 3]), bias, stride, lead, upsample: rng.bool() };
    let out = [dims[0], layer.output_length(dims[1]), layer.output_length(dims[2]), outputs];
    Op::Conv { x: array(rng, &dims), layer, finish: finish(rng, &out) }
}

#[test]
fn direct_convolution_matches_the_reference() -> Result<()> {
    compare(50, SUMS, |rng| {
        let dims = [rng.usize(1..3), rng.usize(2..25), rng.usize(2..25), size(rng, 70) | 1];
        let (outputs, stride) = (size(rng, 220), rng.usize(1..3));
        conv_case(rng, dims, outputs, stride)
    })
}

#[test]
fn winograd_convolution_matches_the_reference() -> Result<()> {
    compare(50, WINOGRAD, |rng| {
        let channels = if rng.usize(..4) == 0 { 16 * rng.usize(1..13) } else { 16 };
        let (dims, outputs) = ([rng.usize(1..3), size(rng, 60), size(rng, 60), channels], size(rng, 150));
        conv_case(rng, dims, outputs, 1)
    })
}

#[test]
fn attention_matches_the_reference() -> Result<()> {
    compare(80, SUMS, |rng| {
        let (batch, queries, keys, count) = (rng.usize(1..3), size(rng, 600), size(rng, 300), rng.usize(1..4));
        let (size, sharing, scaled) = (size(rng, 170), rng.usize(1..3), rng.bool());
        let sharpness = if scaled { 3.0 } else { 3.0 / (size as f32).sqrt() };
        Op::Attention {
            queries: array(rng, &[batch, queries, sharing * count * size]).map(|value| sharpness * value),
            keys: array(rng, &[batch, keys, count * size]),
            values: array(rng, &[batch, keys, count * size]),
            bias: rng.bool().then(|| array(rng, &[sharing * count, queries, keys])),
            heads: Heads { count: sharing * count, causal: rng.bool(), scaled },
        }
    })
}

#[test]
fn group_norm_matches_the_reference() -> Result<()> {
    compare(60, SUMS, |rng| {
        let groups = rng.usize(1..9);
        let (channels, offset) = (groups * size(rng, 20), 4.0 * rng.f32());
        let layer = GroupNorm { weight: weight(rng, &[channels]), bias: weight(rng, &[channels]), groups, eps: 1e-5 };
        let dims = [rng.usize(1..3), 4 + size(rng, 1200), channels];
        let x = array(rng, &dims).map(|value| value + offset);
        Op::GroupNorm { x, layer, activation: rng.bool().then_some(Activation::Silu) }
    })
}

#[test]
fn norm_matches_the_reference() -> Result<()> {
    compare(60, SUMS, |rng| {
        let (rows, width) = (size(rng, 200), 2 + size(rng, 700));
        let (scale, bias) = (rng.bool().then(|| weight(rng, &[width])), rng.bool().then(|| weight(rng, &[width])));
        let (layer, heads) = (Norm { width, centred: rng.bool(), weight: scale, bias, eps: 1e-5 }, rng.usize(1..3));
        let modulation =
            (heads == 1).then(|| Modulation { scale: array(rng, &[2, width]), shift: array(rng, &[1, width]) });
        Op::Norm { x: array(rng, &[2, rows, heads * width]).map(|value| value + 3.0), layer, modulation }
    })
}

#[test]
fn activations_hold_far_from_zero() -> Result<()> {
    compare(40, 2e-6, |rng| {
        let (dims, scale) = ([2, size(rng, 50), size(rng, 100)], [1.0, 5.0, 1e4][rng.usize(..3)]);
        let finish = Finish { gate: None, addend: None, ..finish(rng, &dims) };
        Op::Elementwise { x: array(rng, &dims).map(|value| value * scale), finish }
    })
}

#[test]
fn rope_matches_the_reference() -> Result<()> {
    compare(30, 1e-6, |rng| {
        let (positions, size, heads) = (size(rng, 300), 2 * size(rng, 70), rng.usize(1..4));
        let pairing = if rng.bool() { Pairing::Halves } else { Pairing::Neighbours };
        Op::Rope { x: array(rng, &[2, positions, heads * size]), turns: array(rng, &[positions, size]), pairing }
    })
}

#[test]
fn narrow_is_exact() -> Result<()> {
    compare(20, 0.0, |rng| {
        let dims = [size(rng, 3), size(rng, 100), size(rng, 100)];
        let start = rng.usize(..dims[1]);
        Op::Narrow { x: array(rng, &dims), range: start..rng.usize(start + 1..=dims[1]) }
    })
}

#[test]
fn concat_is_exact() -> Result<()> {
    compare(30, 0.0, |rng| {
        let (mut dims, axis) = ([size(rng, 4), size(rng, 300), size(rng, 300)], rng.usize(..3));
        let first = array(rng, &dims);
        dims[axis] = size(rng, 30);
        Op::Concat { first, second: array(rng, &dims), axis }
    })
}

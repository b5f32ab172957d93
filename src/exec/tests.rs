//! Every kernel against the candle reference, on seeded odd shapes, for every instruction set and card.

use std::time::Duration;

use candle_core::quantized::GgmlDType;
use candle_core::{Device as CandleDevice, Tensor};
use fastrand::Rng;
use half::{bf16, f16};

use super::cpu::Cpu;
use super::{Executor, Stay, Storage, Watch};
use crate::error::Result;
use crate::ops::{Activation, Array, Conv, Finish, GroupNorm, Heads, Linear, Modulation, Norm, Op, Ops, Pairing};
use crate::pace::FrameBudget;
use crate::plan::{Device, Plan, Session, Traced, Tracer};
use crate::progress::Monitor;
use crate::weights::{Bytes, Delta, Encoding, Weight};

/// Set in a process that is to run this table on CUDA, and not on the CPU.
pub(super) const ON_CUDA: &str = "RUSHLIGHT_TEST_ON_CUDA";

fn array(rng: &mut Rng, dims: &[usize]) -> Array {
    Array::new(dims, (0..dims.iter().product()).map(|_| 4.0 * rng.f32() - 2.0).collect())
}

/// Scaled so that a product's results are about as large as its inputs.
fn weight(rng: &mut Rng, dims: &[usize]) -> Weight {
    let scale = (dims[1..].iter().product::<usize>() as f32).sqrt();
    let mut encodings = vec![Encoding::F32, Encoding::F16, Encoding::Bf16];
    use GgmlDType::*;
    let kinds = [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K].map(Encoding::Blocks);
    encodings.extend(kinds.into_iter().filter(|kind| dims.len() == 2 && dims[1].is_multiple_of(kind.block())));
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

/// An executor by itself, with no placement.
pub(crate) struct Direct<'a>(&'a dyn Executor, Watch<'a>, Stay);

impl<'a> Direct<'a> {
    pub fn new(executor: &'a dyn Executor, monitor: &'a Monitor) -> Self {
        Self(executor, Watch::new(monitor), Stay::Phase)
    }
}

impl Device for Direct<'_> {
    fn start(&self, plan: Plan) -> Result<Box<dyn Session + '_>> {
        self.0.start(plan.into(), Storage { card: self.2, pages: self.2 }, &self.1)
    }
}

/// If `pressed`, its weights are streamed, and its work is cut into the smallest slices that there are.
fn run(executor: &dyn Executor, op: &Op<Array>, pressed: bool) -> Result<Array> {
    let tracer = Tracer::default().wrapping(if let Op::Conv { layer, .. } = op { layer.wraps } else { [false; 2] });
    let traced = op.map(|array| tracer.input(&array.dims));
    let out = <Traced as Ops>::apply(traced.map(|value| value))?;
    let slices = pressed.then(|| FrameBudget::share(Duration::from_micros(1), Duration::ZERO));
    let monitor = Monitor::paced(slices.unwrap_or_default());
    let device = Direct(executor, Watch::new(&monitor), if pressed { Stay::Streamed } else { Stay::Phase });
    device.start(tracer.finish(&[&out]))?.run_one(&op.operands())
}

/// A name, the executor, and the most by which its type rounds a value.
type Subject = (String, Box<dyn Executor>, f32);

/// The first Vulkan adapter, if there is one: with nothing optional, with every variant that it has, and with low limits.
#[cfg(feature = "wgpu")]
fn adapter_subjects() -> Result<Vec<Subject>> {
    use super::wgpu::{Abilities, adapters};
    let found = adapters(::wgpu::Backend::Vulkan);
    assert!(found.is_ok() || std::env::var_os("RUSHLIGHT_TEST_NEEDS_VULKAN").is_none(), "there is no Vulkan adapter");
    let Some(adapter) = found.into_iter().flatten().next() else { return Ok(Vec::new()) };
    let best = adapter.abilities(super::Manner { cooperative: true, ..Default::default() });
    let baseline = Abilities { f16: false, subgroups: false, cooperative: false, exact: true, ..best };
    let cramped = Abilities { binding: 1 << 20, buffer: 3 << 20, groups: 300, software: false, ..baseline };
    let subject = |(name, abilities): (&str, Abilities)| {
        Ok((
            format!("wgpu {name}"),
            adapter.start_with(abilities, false)?,
            if abilities.exact { 0.0 } else { 0.5f32.powi(11) },
        ))
    };
    [("baseline", baseline), ("at its best", best), ("with low limits", cramped)].into_iter().map(subject).collect()
}

/// What the table runs on.
fn subjects() -> Result<Vec<Subject>> {
    #[cfg(feature = "cuda")]
    if std::env::var_os(ON_CUDA).is_some() {
        use super::cuda::{CudaHost, Found, Rules};
        let (card, all) = (Found::of(&CudaHost::new(0))?.1, Rules::new(Default::default()).0);
        let subject = |(from, rounding): (usize, f32)| {
            Ok((format!("CUDA in {}", all[from]), card.start_with(Rules(&all[from..]), false)?, rounding))
        };
        return [0.5f32.powi(11), 0.5f32.powi(8), 0.0].into_iter().enumerate().map(subject).collect();
    }
    let subjects = Cpu::of_every_kind(3)?.into_iter().map(|(name, cpu)| (name.into(), Box::new(cpu) as _, 0.0));
    #[cfg(feature = "wgpu")]
    let subjects = subjects.chain(adapter_subjects()?);
    Ok(subjects.collect())
}

/// A 16-bit kernel rounds its weights and its result. Summed over a row, doubled by a gate, and at the far end of
/// millions of results, that comes to this many roundings of one value.
const ROUNDINGS: f32 = 12.0;

/// `tolerance` is for f32, and relative to the larger of 1 and the expected value. 0 asks for equality in any type.
fn compare(cases: u64, tolerance: f32, make: impl Fn(&mut Rng) -> Op<Array>) -> Result<()> {
    let (subjects, one_thread) = (subjects()?, Cpu::new(1)?);
    for seed in 0..cases {
        let mut op = make(&mut Rng::with_seed(seed));
        if subjects.iter().any(|subject| subject.2 > 0.0) {
            // Operands that both 16-bit types hold exactly, so that only the kernel's own errors are measured.
            op = op.map(|array| array.clone().map(|value| f16::from_f32(bf16::from_f32(value).to_f32()).to_f32()));
        }
        let tensors = op.map(|array| Tensor::from_slice(&array.data, &*array.dims, &CandleDevice::Cpu).unwrap());
        let expected = <Tensor as Ops>::apply(tensors.map(|tensor| tensor))?.flatten_all()?.to_vec1::<f32>()?;
        let case = op.map(|array| &*array.dims);
        // The host's model of a card takes seconds for each billion.
        if std::env::var_os("CUDA_MODEL").is_some() && case.flops(&[expected.len()]) > 1.5e8 {
            continue;
        }
        for (name, executor, rounding) in &subjects {
            let (found, tolerance) =
                (run(&**executor, &op, false)?, if tolerance == 0.0 { 0.0 } else { tolerance + ROUNDINGS * rounding });
            assert_eq!(found.data.len(), expected.len());
            for (i, (found, expected)) in found.data.iter().zip(&expected).enumerate() {
                let close = (found - expected).abs() <= tolerance * expected.abs().max(1.0);
                assert!(close, "{case}, seed {seed}, {name}: element {i} is {found}, not {expected}");
            }
            if name == super::cpu::instruction_set() {
                assert!(run(&one_thread, &op, false)? == found, "{case}, seed {seed}: the number of threads matters");
            }
            if seed % 4 == 1 {
                assert!(
                    run(&**executor, &op, true)? == found,
                    "{case}, seed {seed}, {name}: slices or streaming matter"
                );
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

#[test]
fn every_encoding_is_expanded_in_large_products_and_in_deep_ones() -> Result<()> {
    use GgmlDType::*;
    let kinds = [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K].map(Encoding::Blocks);
    for encoding in kinds.into_iter().chain([Encoding::F8E4M3, Encoding::F8E5M2, Encoding::F64, Encoding::F16]) {
        compare(2, SUMS, |rng| {
            let [rows, inputs, outputs] = if rng.get_seed() == 0 { [250, 256, 230] } else { [3, 2048, 21] };
            let values = array(rng, &[outputs, inputs]).map(|value| value / (inputs as f32).sqrt());
            // These fp8 codes are all finite, and under 1/8 in both types.
            let bytes = encoding
                .encode(&values.data)
                .unwrap_or_else(|| values.data.iter().map(|_| rng.u8(..) & 0x9F).collect());
            let weight = Weight::new("test", &values.dims, encoding, Bytes::held(bytes)).scaled(vec![0.75]);
            Op::Linear {
                x: array(rng, &[1, rows, inputs]),
                layer: Linear { weight, bias: None },
                finish: Finish::none(),
            }
        })?;
    }
    Ok(())
}

#[test]
fn the_models_head_sizes_match_the_reference() -> Result<()> {
    compare(6, SUMS, |rng| {
        let size = [40, 64, 80, 128, 160, 512][rng.get_seed() as usize];
        let [queries, keys, values] = [70, 150, 150].map(|count| array(rng, &[1, count, 2 * size]));
        Op::Attention { queries, keys, values, bias: None, heads: Heads::new(2) }
    })
}

#[test]
fn sums_beyond_f16_are_right() -> Result<()> {
    compare(1, 0.0, |_| Op::Elementwise {
        x: Array::filled(&[1, 8], 32768.0),
        finish: Finish::none().plus(Array::filled(&[1, 8], 32768.0)),
    })
}

fn conv_case(rng: &mut Rng, dims: [usize; 4], outputs: usize, stride: usize) -> Op<Array> {
    let (bias, lead) = (Some(weight(rng, &[outputs])), if stride == 1 { 1 } else { rng.usize(..2) });
    let layer = Conv {
        weight: weight(rng, &[outputs, dims[3], 3, 3]),
        bias,
        stride,
        lead,
        upsample: rng.bool(),
        wraps: [rng.bool(), rng.bool()],
    };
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
fn convolutions_of_pictures_past_a_binding_match_the_reference() -> Result<()> {
    compare(8, WINOGRAD, |rng| {
        let (dims, stride) =
            ([rng.usize(1..3), rng.usize(150..200), rng.usize(150..200), [12, 16][rng.usize(..2)]], rng.usize(1..3));
        conv_case(rng, dims, 4, stride)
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

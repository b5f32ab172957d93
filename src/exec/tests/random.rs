//! Seeded tensors, weights and sizes.

use candle_core::quantized::GgmlDType;
use fastrand::Rng;

use crate::ops::{Activation, Array, Dims, Epilogue};
use crate::weights::{Bytes, Encoding, LoraDelta, Weight};

/// Those of the LoRAs that random weights may have.
pub(super) const ADAPTER_STRENGTHS: [f32; 2] = [0.75, -0.5];

pub(super) fn block_encodings() -> [Encoding; 10] {
    use GgmlDType::*;
    [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K].map(Encoding::Blocks)
}

pub(super) fn choose<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

/// Usually small, and sometimes past a kernel's block size.
pub(super) fn random_size(rng: &mut Rng, max: usize) -> usize {
    let max = if rng.usize(..3) == 0 {
        max
    } else {
        max.min(20)
    };
    rng.usize(1..=max)
}

/// Uniform in [−2, 2].
pub(crate) fn random_array(rng: &mut Rng, dims: &[usize]) -> Array {
    Array::new(
        dims,
        (0..dims.count()).map(|_| 4.0 * rng.f32() - 2.0).collect(),
    )
}

/// Scaled so that a GEMM's results are about as large as its inputs.
fn scaled_array(rng: &mut Rng, dims: &[usize]) -> Array {
    let scale = (dims[1..].count() as f32).sqrt();
    random_array(rng, dims).map(|value| value / scale)
}

pub(crate) fn random_weight_as(rng: &mut Rng, dims: &[usize], encoding: Encoding) -> Weight {
    let values = scaled_array(rng, dims).data;
    // These fp8 codes are all finite, and under 1/8 in both types.
    let fp8 = || values.iter().map(|_| rng.u8(..) & 0x9F).collect();
    let bytes = encoding.encode(&values).unwrap_or_else(fp8);
    Weight::new("test", dims, encoding, Bytes::from_buffer(bytes))
}

pub(super) fn with_random_lora(rng: &mut Rng, weight: Weight, adapter: usize) -> Weight {
    let rank = random_size(rng, 70);
    let up = random_array(rng, &[weight.dims()[0], rank]).map(|value| value / rank as f32);
    let down = scaled_array(rng, &[rank, weight.columns()]);
    weight.with_delta(LoraDelta {
        adapter,
        rank,
        up: up.data.into(),
        down: down.data.into(),
    })
}

/// In any encoding that suits its shape. A matrix sometimes has scales and LoRAs.
pub(super) fn random_weight(rng: &mut Rng, dims: &[usize]) -> Weight {
    let mut encodings = vec![Encoding::F32, Encoding::F16, Encoding::Bf16];
    if let [_, columns] = dims {
        let fits = |encoding: &Encoding| columns.is_multiple_of(encoding.block_size());
        encodings.extend(block_encodings().into_iter().filter(fits));
    }
    let encoding = choose(rng, &encodings);
    let mut weight = random_weight_as(rng, dims, encoding);
    if dims.len() > 1 && rng.usize(..3) == 0 {
        let scale_count = choose(rng, &[1, dims[0]]);
        weight = weight.with_scales(
            random_array(rng, &[scale_count])
                .map(|value| value / 2.0)
                .data,
        );
        for adapter in rng.usize(..2)..ADAPTER_STRENGTHS.len() {
            weight = with_random_lora(rng, weight, adapter);
        }
    }
    weight
}

pub(super) fn random_activation(rng: &mut Rng) -> Option<Activation> {
    use Activation::*;
    [
        Silu,
        Gelu,
        QuickGelu,
        GeluTanh,
        Tanh,
        Relu,
        LeakyRelu,
        NegativePart,
    ]
    .get(rng.usize(..9))
    .copied()
}

/// For a result of shape `out`.
pub(super) fn random_epilogue(rng: &mut Rng, out: &[usize]) -> Epilogue<Array> {
    let mut operand = || match rng.usize(..3) {
        0 => None,
        1 => Some(random_array(rng, &[out[0], out.width()])),
        _ => Some(random_array(rng, out)),
    };
    Epilogue {
        gate: operand(),
        residual: operand(),
        activation: random_activation(rng),
    }
}

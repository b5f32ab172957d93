//! Quantizing and dequantizing ggml's block formats, with candle's codecs.
#![allow(
    unsafe_code,
    reason = "candle's blocks are C structs, stored as raw bytes"
)]

use candle_core::quantized::{GgmlDType, GgmlType, k_quants};
use half::f16;

/// Each supported quantized dtype, and its type id in a GGUF file.
/// The GPU kernels number the dtypes in this order.
pub(super) const QUANTIZED_DTYPES: [(GgmlDType, u32); 10] = {
    use GgmlDType::*;
    [
        (Q4_0, 2),
        (Q4_1, 3),
        (Q5_0, 6),
        (Q5_1, 7),
        (Q8_0, 8),
        (Q2K, 10),
        (Q3K, 11),
        (Q4K, 12),
        (Q5K, 13),
        (Q6K, 14),
    ]
};

/// Calls a generic function with the block type of a dtype.
macro_rules! dispatch {
    ($dtype:expr, $function:ident $arguments:tt) => {
        match $dtype {
            GgmlDType::Q4_0 => $function::<k_quants::BlockQ4_0> $arguments,
            GgmlDType::Q4_1 => $function::<k_quants::BlockQ4_1> $arguments,
            GgmlDType::Q5_0 => $function::<k_quants::BlockQ5_0> $arguments,
            GgmlDType::Q5_1 => $function::<k_quants::BlockQ5_1> $arguments,
            GgmlDType::Q8_0 => $function::<k_quants::BlockQ8_0> $arguments,
            GgmlDType::Q2K => $function::<k_quants::BlockQ2K> $arguments,
            GgmlDType::Q3K => $function::<k_quants::BlockQ3K> $arguments,
            GgmlDType::Q4K => $function::<k_quants::BlockQ4K> $arguments,
            GgmlDType::Q5K => $function::<k_quants::BlockQ5K> $arguments,
            GgmlDType::Q6K => $function::<k_quants::BlockQ6K> $arguments,
            other => unreachable!("{other:?} is not a supported quantized dtype"),
        }
    };
}

pub(super) fn decode(dtype: GgmlDType, bytes: &[u8], out: &mut [f32]) {
    dispatch!(dtype, dequantize(bytes, out));
}

pub(super) fn encode(dtype: GgmlDType, values: &[f32]) -> Vec<u8> {
    dispatch!(dtype, quantize(values))
}

fn dequantize<B: GgmlType>(bytes: &[u8], out: &mut [f32]) {
    let inputs = bytes.chunks_exact(size_of::<B>());
    for (input, output) in inputs.zip(out.chunks_exact_mut(B::BLCK_SIZE)) {
        // SAFETY: the chunk is one block long, and a block consists of integers and f16s, so any
        // bit pattern is valid.
        let block = unsafe { input.as_ptr().cast::<B>().read_unaligned() };
        B::to_float(&[block], output);
    }
}

fn quantize<B: GgmlType>(values: &[f32]) -> Vec<u8> {
    let mut blocks = vec![B::zeros(); values.len() / B::BLCK_SIZE];
    B::from_float(values, &mut blocks);
    let len = size_of_val(&*blocks);
    // SAFETY: the blocks have no padding, so all their bytes are initialized.
    let bytes = unsafe { std::slice::from_raw_parts(blocks.as_ptr().cast::<u8>(), len) };
    bytes.to_vec()
}

/// A block's elements are finite if its one or two f16 scales are.
pub(super) fn is_finite(dtype: GgmlDType, bytes: &[u8]) -> bool {
    let block_bytes = dtype.type_size();
    let scale_bytes = match dtype {
        GgmlDType::Q4_1 | GgmlDType::Q5_1 | GgmlDType::Q4K | GgmlDType::Q5K => 0..4,
        GgmlDType::Q2K => block_bytes - 4..block_bytes,
        GgmlDType::Q3K | GgmlDType::Q6K => block_bytes - 2..block_bytes,
        _ => 0..2,
    };
    bytes.chunks_exact(block_bytes).all(|block| {
        let (scales, _) = block[scale_bytes.clone()].as_chunks();
        scales
            .iter()
            .all(|&scale| f16::from_le_bytes(scale).is_finite())
    })
}

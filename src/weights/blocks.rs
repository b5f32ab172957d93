//! ggml's quantized blocks, through candle's codecs.
#![allow(unsafe_code, reason = "candle's blocks are C structs, and a file holds their bytes")]

use candle_core::quantized::{GgmlDType, GgmlType, k_quants};

/// Each supported type, and its number in a GGUF file.
pub(super) const KINDS: [(GgmlDType, u32); 10] = {
    use GgmlDType::*;
    [(Q4_0, 2), (Q4_1, 3), (Q5_0, 6), (Q5_1, 7), (Q8_0, 8), (Q2K, 10), (Q3K, 11), (Q4K, 12), (Q5K, 13), (Q6K, 14)]
};

macro_rules! for_kind {
    ($kind:expr, $function:ident $arguments:tt) => {
        match $kind {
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
            other => unreachable!("{other:?} is not among the kinds"),
        }
    };
}

pub(super) fn decode(kind: GgmlDType, bytes: &[u8], out: &mut [f32]) {
    fn typed<B: GgmlType>(bytes: &[u8], out: &mut [f32]) {
        for (from, to) in bytes.chunks_exact(size_of::<B>()).zip(out.chunks_exact_mut(B::BLCK_SIZE)) {
            // SAFETY: the chunk is one block long, and a block is integers and f16s, so any bytes are valid.
            B::to_float(&[unsafe { from.as_ptr().cast::<B>().read_unaligned() }], to);
        }
    }
    for_kind!(kind, typed(bytes, out));
}

pub(super) fn encode(kind: GgmlDType, values: &[f32]) -> Vec<u8> {
    fn typed<B: GgmlType>(values: &[f32]) -> Vec<u8> {
        let mut blocks = vec![B::zeros(); values.len() / B::BLCK_SIZE];
        B::from_float(values, &mut blocks);
        // SAFETY: the blocks have no padding, so all their bytes are initialised.
        unsafe { std::slice::from_raw_parts(blocks.as_ptr().cast::<u8>(), size_of_val(&*blocks)) }.to_vec()
    }
    for_kind!(kind, typed(values))
}

/// A block's values are finite if its one or two f16 scales are.
pub(super) fn is_finite(kind: GgmlDType, bytes: &[u8]) -> bool {
    let size = kind.type_size();
    let scales = match kind {
        GgmlDType::Q4_1 | GgmlDType::Q5_1 | GgmlDType::Q4K | GgmlDType::Q5K => 0..4,
        GgmlDType::Q2K => size - 4..size,
        GgmlDType::Q3K | GgmlDType::Q6K => size - 2..size,
        _ => 0..2,
    };
    bytes.chunks_exact(size).all(|block| super::Encoding::F16.is_finite(&block[scales.clone()]))
}

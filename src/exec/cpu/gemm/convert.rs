//! From f32 to a [`Layout`]. NaN and infinity reach the scales, and so the results.
//!
//! All of it is inlined, so that it is compiled with the caller's target features.

use super::layout::{BLOCK, BLOCK_WORDS, Format, Layout};
use crate::exec::cpu::simd::{MAX_LANES, ROUNDER, Simd, Vector};

/// The Euclidean norm of a row or column in int16, with room for the rounding. No value can then
/// be out of range, and the other operand may have up to twice this norm.
pub(in crate::exec::cpu) const INT16_NORM: f32 = 32_700.0;
/// Added to a sum of squares. It covers those that underflow, and keeps a scale from being zero.
pub(in crate::exec::cpu) const MIN_SQUARES: f32 = 1e-30;

/// Writes a row of `A`.
#[inline(always)]
pub(in crate::exec::cpu) fn convert_row<S: Simd>(
    simd: S,
    layout: Layout,
    values: &[f32],
    row: &mut [f32],
) {
    let words = layout.words(values.len());
    match layout.format {
        Format::F32 => row[..words].copy_from_slice(values),
        Format::Bf16 => store_halves(simd, values, None, &mut row[..words]),
        Format::Int16 => {
            let norm = (sum_of_squares(simd, values) + MIN_SQUARES).sqrt();
            let inverse = simd.splat(INT16_NORM / norm);
            store_halves(simd, values, Some(inverse), &mut row[..words]);
            row[words] = norm * INT16_NORM.recip();
        }
        Format::Int8 { offset } => {
            for (values, block) in values.chunks(BLOCK).zip(row.chunks_mut(BLOCK_WORDS + 2)) {
                let (words, rest) = block.split_at_mut(layout.words(values.len()));
                let (scale, sum) = quantize_block(simd, values, 0, words);
                // The scale may have dropped a NaN, but the sum has not.
                rest[0] = scale + 0.0 * sum;
                rest[1] = f32::from_bits((-i32::from(offset) * sum as i32) as u32);
            }
        }
    }
}

#[inline(always)]
fn sum_of_squares<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut sums = [simd.splat(0.0); 2];
    let mut pairs = values.chunks_exact(2 * S::LANES);
    for pair in &mut pairs {
        for (sum, lanes) in sums.iter_mut().zip(pair.chunks_exact(S::LANES)) {
            let x = simd.load(lanes);
            *sum = x.mul_add(x, *sum);
        }
    }
    for lanes in pairs.remainder().chunks(S::LANES) {
        let x = simd.load(lanes);
        sums[0] = x.mul_add(x, sums[0]);
    }
    simd.sum(sums[0] + sums[1])
}

/// Puts each lane's code in its low half: int16 with the inverse of a scale, and bf16 without.
#[inline(always)]
fn code<S: Simd>(simd: S, x: S::Vector, inverse: Option<S::Vector>) -> S::Vector {
    match inverse {
        Some(inverse) => x.mul_add(inverse, simd.splat(ROUNDER)),
        None => x.round_to_bf16(),
    }
}

/// Fills `words` with the values' codes, and then zeros.
#[inline(always)]
fn store_halves<S: Simd>(simd: S, values: &[f32], inverse: Option<S::Vector>, words: &mut [f32]) {
    let (whole, rest) = words.split_at_mut(values.len() / S::LANES * S::LANES / 2);
    let mut vectors = values.chunks_exact(S::LANES);
    for (to, lanes) in whole.chunks_exact_mut(S::LANES / 2).zip(&mut vectors) {
        // SAFETY: the chunk is half a vector.
        unsafe { code(simd, simd.load(lanes), inverse).store_halves(to.as_mut_ptr().cast()) };
    }
    if !rest.is_empty() {
        let mut last = [0.0f32; MAX_LANES / 2];
        let codes = code(simd, simd.load(vectors.remainder()), inverse);
        // SAFETY: the array is half of the widest vector.
        unsafe { codes.store_halves(last.as_mut_ptr().cast()) };
        for (index, to) in rest.iter_mut().enumerate() {
            *to = last.get(index).copied().unwrap_or_default();
        }
    }
}

/// Writes a block's int8 values plus `offset`, and then zeros. Gives its scale, and their sum
/// without the offset.
#[inline(always)]
pub(in crate::exec::cpu) fn quantize_block<S: Simd>(
    simd: S,
    values: &[f32],
    offset: u8,
    words: &mut [f32],
) -> (f32, f32) {
    let zero = simd.splat(0.0);
    let mut largest = zero;
    for lanes in values.chunks_exact(S::LANES) {
        let x = simd.load(lanes);
        largest = largest.max(x).max(zero - x);
    }
    let largest = simd.largest(largest);
    let inverse = simd.splat(127.0 / (largest + 1e-30));
    let rounder = simd.splat(ROUNDER + f32::from(offset));
    let mut sum = zero;
    let (words, padding) = words.split_at_mut(values.len() / 4);
    if !padding.is_empty() {
        padding.fill(0.0);
    }
    let quarters = words.chunks_exact_mut(S::LANES / 4);
    for (to, lanes) in quarters.zip(values.chunks_exact(S::LANES)) {
        let codes = simd.load(lanes).mul_add(inverse, rounder);
        sum = sum + (codes - rounder);
        // SAFETY: the chunk is a quarter of a vector.
        unsafe { codes.store_bytes(to.as_mut_ptr().cast()) };
    }
    (largest * (1.0 / 127.0), simd.sum(sum))
}

/// Writes a panel of `B` from one in f32. Weights get their int8 panels from their own blocks.
#[inline(always)]
pub(in crate::exec::cpu) fn convert_panel<S: Simd>(
    simd: S,
    layout: Layout,
    values: &[f32],
    panel: &mut [f32],
) {
    let (words, scales) = panel.split_at_mut(layout.words(values.len() / S::NR) * S::NR);
    let mut inverses = [None; 2];
    match layout.format {
        Format::F32 => return words.copy_from_slice(values),
        Format::Bf16 => {}
        Format::Int16 => {
            let mut squares = [simd.splat(MIN_SQUARES); 2];
            for row in values.chunks_exact(S::NR) {
                for (sum, lanes) in squares.iter_mut().zip(row.chunks_exact(S::LANES)) {
                    let x = simd.load(lanes);
                    *sum = x.mul_add(x, *sum);
                }
            }
            for (half, squares) in squares.into_iter().enumerate() {
                let scale = squares.sqrt() * simd.splat(INT16_NORM.recip());
                simd.store(&mut scales[half * S::LANES..], scale);
                inverses[half] = Some(simd.splat(1.0) / scale);
            }
        }
        Format::Int8 { .. } => unreachable!("no int8 panel is made from one in f32"),
    }
    let mut pairs = values.chunks_exact(2 * S::NR);
    let mut rows = words.chunks_exact_mut(S::NR);
    for (pair, row) in (&mut pairs).zip(&mut rows) {
        for (half, inverse) in inverses.into_iter().enumerate() {
            let lane = half * S::LANES;
            let first = code(simd, simd.load(&pair[lane..]), inverse);
            let second = code(simd, simd.load(&pair[S::NR + lane..]), inverse);
            simd.store(&mut row[lane..], first.pair_halves(second));
        }
    }
    let mut last = pairs.remainder().chunks_exact(S::LANES).zip(inverses);
    for lanes in rows.flat_map(|row| row.chunks_exact_mut(S::LANES)) {
        let mut word = simd.splat(0.0);
        if let Some((values, inverse)) = last.next() {
            word = code(simd, simd.load(values), inverse).pair_halves(word);
        }
        simd.store(lanes, word);
    }
}

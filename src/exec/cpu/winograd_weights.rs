//! [`super::winograd`]'s transform of the weights, `G g Gᵀ`, into a panel for each position.
//!
//! Output channels lie along the vector lanes.

use std::ops::Range;

use super::gemm::{Format, INT16_NORM, MIN_SQUARES};
use super::matrix::MatrixMut;
use super::pack::pack;
use super::simd::{MAX_LANES, ROUNDER, Simd, Vector, vectorized};
use super::winograd_transforms::{Depth, POSITIONS, Tiling, row_of};

const TAPS: usize = 3 * 3;
/// In f32, the input channels whose weights are packed at a time, in L1.
const STAGING_CHANNELS: usize = 32;
/// The Euclidean norms of `G`'s rows, rounded up.
const G_NORMS: [f32; 6] = [0.25, 0.288_676, 0.288_676, 0.190_941, 0.190_941, 1.0];

/// Room for the taps of a block, and for those of a few channels of a 3-D kernel as it is stored.
pub(super) fn staging_len<S: Simd>(depth: &Depth) -> usize {
    TAPS * S::NR * (depth.kc() + depth.kernel_frames * MAX_LANES)
}

/// Packs one block of a 3-D kernel into the start of `staging`. The file orders it by channel and
/// then by frame, and a block the other way.
fn pack_by_frame<S: Simd>(
    simd: S,
    tiling: &Tiling,
    outputs: Range<usize>,
    block: usize,
    staging: &mut [f32],
) {
    let depth = &tiling.depth;
    let filter_len = TAPS * S::NR;
    let (by_frame, by_channel) = staging.split_at_mut(depth.kc() * filter_len);
    let by_channel = &mut by_channel[..MAX_LANES * depth.kernel_frames * filter_len];
    for start in (0..depth.block_channels).step_by(MAX_LANES) {
        let first = block * depth.block_channels + start;
        let taps = TAPS * depth.kernel_frames;
        let columns = taps * first..taps * (first + MAX_LANES);
        pack(
            simd,
            tiling.input.weight,
            outputs.clone(),
            columns,
            by_channel,
        );
        for (index, frame) in depth.frames.clone().enumerate() {
            for channel in 0..MAX_LANES {
                let from = (channel * depth.kernel_frames + frame) * filter_len;
                let to = (index * depth.block_channels + start + channel) * filter_len;
                by_frame[to..][..filter_len].copy_from_slice(&by_channel[from..][..filter_len]);
            }
        }
    }
}

/// `out` has a row for each position, which gets one panel of one block of the depth.
pub(super) fn transform_weights<S: Simd>(
    simd: S,
    tiling: &Tiling,
    outputs: Range<usize>,
    block: usize,
    staging: &mut [f32],
    mut out: MatrixMut,
) {
    let &Tiling { kc, layout, .. } = tiling;
    assert!(out.rows() == POSITIONS && out.columns() == S::NR * layout.column_len(kc));
    let stride = out.stride();
    let is_3d = tiling.depth.kernel_frames > 1;
    let part_len = if layout.format == Format::F32 && !is_3d {
        STAGING_CHANNELS
    } else {
        kc
    };
    for start in (0..kc).step_by(part_len) {
        let first = block * kc + start;
        let columns = TAPS * first..TAPS * (first + part_len.min(kc - start));
        let len = columns.len() * S::NR;
        if is_3d {
            pack_by_frame(simd, tiling, outputs.clone(), block, staging);
        } else {
            let weight = tiling.input.weight;
            pack(simd, weight, outputs.clone(), columns, &mut staging[..len]);
        }
        let packed = &staging[..len];
        let to = out.as_mut_ptr().wrapping_add(start * S::NR);
        // SAFETY: the assertion covers every position and channel.
        vectorized!(simd, unsafe {
            match layout.format {
                Format::F32 => write_f32(simd, packed, to, stride),
                _ => write_int16(simd, packed, to, stride),
            }
        });
    }
}

/// # Safety
/// A panel's row for each of the channels in `packed` must be writable at `to` for each position,
/// `stride` apart.
#[inline(always)]
unsafe fn write_f32<S: Simd>(simd: S, packed: &[f32], to: *mut f32, stride: usize) {
    for (k, taps) in packed.chunks_exact(TAPS * S::NR).enumerate() {
        for lane in [0, S::LANES] {
            let columns = transform_columns(simd, &taps[lane..], simd.splat(1.0));
            for y in 0..6 {
                let row = weight_transform_1d(simd, row_of(&columns, y));
                for (x, vector) in row.into_iter().enumerate() {
                    // SAFETY: the caller promises every position.
                    unsafe { vector.store_ptr(to.add((6 * y + x) * stride + k * S::NR + lane)) };
                }
            }
        }
    }
}

/// A position's values are sums of taps. Their scale therefore follows from the taps' own norms and
/// `G`'s, and needs no second pass over the results.
///
/// # Safety
/// As for [`write_f32`], with a row for each two channels, and then one for the scales.
#[inline(always)]
unsafe fn write_int16<S: Simd>(simd: S, packed: &[f32], to: *mut f32, stride: usize) {
    let rounder = simd.splat(ROUNDER);
    let scales = [
        int16_scale(simd, packed, 0),
        int16_scale(simd, packed, S::LANES),
    ];
    let inverses = [simd.splat(1.0) / scales[0], simd.splat(1.0) / scales[1]];
    let mut to = to;
    for pair in packed.chunks_exact(2 * TAPS * S::NR) {
        for (half, inverse) in inverses.into_iter().enumerate() {
            let lane = half * S::LANES;
            let first = transform_columns(simd, &pair[lane..], inverse);
            let second = transform_columns(simd, &pair[TAPS * S::NR + lane..], inverse);
            for (y, norm) in G_NORMS.into_iter().enumerate() {
                let first = weight_transform_1d(simd, row_of(&first, y));
                let second = weight_transform_1d(simd, row_of(&second, y));
                for x in 0..6 {
                    let factor = simd.splat((norm * G_NORMS[x]).recip());
                    let second = second[x].mul_add(factor, rounder);
                    let word = first[x].mul_add(factor, rounder).pair_halves(second);
                    // SAFETY: the caller promises every position.
                    unsafe { word.store_ptr(to.add((6 * y + x) * stride + lane)) };
                }
            }
        }
        to = to.wrapping_add(S::NR);
    }
    for position in 0..POSITIONS {
        let factor = simd.splat(G_NORMS[position / 6] * G_NORMS[position % 6]);
        for (half, scale) in scales.into_iter().enumerate() {
            // SAFETY: the caller promises the scales' row.
            unsafe { (scale * factor).store_ptr(to.add(position * stride + half * S::LANES)) };
        }
    }
}

/// It keeps each filter's norm within int16's range, and that of them all within twice as much.
#[inline(always)]
fn int16_scale<S: Simd>(simd: S, packed: &[f32], lane: usize) -> S::Vector {
    let mut largest = simd.splat(0.0);
    let mut total = simd.splat(MIN_SQUARES);
    for taps in packed.chunks_exact(TAPS * S::NR) {
        let mut squares = simd.splat(0.0);
        for tap in taps.chunks_exact(S::NR) {
            let x = simd.load(&tap[lane..]);
            squares = x.mul_add(x, squares);
        }
        largest = largest.max(squares);
        total = total + squares;
    }
    largest.max(total * simd.splat(0.25)).sqrt() * simd.splat(INT16_NORM.recip())
}

/// `G g`, times `factor`, for one input channel. The nine `taps` are `NR` apart.
#[inline(always)]
fn transform_columns<S: Simd>(simd: S, taps: &[f32], factor: S::Vector) -> [[S::Vector; 6]; 3] {
    let mut columns = [[simd.splat(0.0); 6]; 3];
    for (x, column) in columns.iter_mut().enumerate() {
        let top = simd.load(&taps[x * S::NR..]) * factor;
        let middle = simd.load(&taps[(3 + x) * S::NR..]) * factor;
        let bottom = simd.load(&taps[(6 + x) * S::NR..]) * factor;
        *column = weight_transform_1d(simd, [top, middle, bottom]);
    }
    columns
}

/// `G g`.
#[inline(always)]
fn weight_transform_1d<S: Simd>(simd: S, g: [S::Vector; 3]) -> [S::Vector; 6] {
    let even = (g[0] + g[2]) * simd.splat(-1.0 / 6.0);
    let odd = g[1] * simd.splat(-1.0 / 6.0);
    let quarter = g[0] * simd.splat(0.25);
    let even_at_2 = (quarter + g[2]) * simd.splat(1.0 / 6.0);
    [
        quarter,
        even + odd,
        even - odd,
        odd.mul_add(simd.splat(-0.5), even_at_2),
        odd.mul_add(simd.splat(0.5), even_at_2),
        g[2],
    ]
}

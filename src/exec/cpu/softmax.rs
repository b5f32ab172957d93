//! Attention's online softmax (Milakov and Gimelshein 2018), for one panel of queries. Each array
//! of two holds the two vectors of a panel's row.

use super::gemm::{Format, Layout};
use super::simd::{ROUNDER, Simd, Vector, vectorized};

/// The most keys in a block: a panel's scores and the block's keys and values then stay in L1 or
/// L2.
pub(super) const KEY_BLOCK: usize = 96;
/// In int16 a block's highest weight is 2 to this power. [`KEY_BLOCK`] of those have a norm just
/// under 2¹⁶.
const INT16_EXPONENT: f32 = 12.6875;

/// What the earlier blocks of keys have left.
pub(super) struct RunningSoftmax<'a> {
    pub row_max: &'a mut [f32],
    pub row_sum: &'a mut [f32],
    pub accumulators: &'a mut [f32],
}

impl RunningSoftmax<'_> {
    /// Writes the panel of `exp2(score − row_max)`, for each query's highest score so far, and
    /// rescales what earlier blocks have accumulated to match.
    pub fn add<S: Simd>(self, simd: S, layout: Layout, scores: &[f32], weights: &mut [f32]) {
        vectorized!(simd, {
            let words = layout.words(scores.len() / S::NR);
            let (weights, scales) = weights.split_at_mut(words * S::NR);
            let block_max = highest(simd, scores);
            let one = simd.splat(1.0);
            let mut rescale = [one; 2];
            for half in 0..2 {
                let lane = half * S::LANES;
                let old_max = simd.load(&self.row_max[lane..]);
                let max = old_max.max(block_max[half]);
                let panel = HalfPanel { simd, scores, lane };
                let sum = match layout.format {
                    Format::F32 => panel.write_f32(max, weights),
                    Format::Bf16 => panel.write_pairs::<false>(max, weights),
                    // Against the running maximum, a block of many small weights would round to
                    // zeros.
                    _ => {
                        let below = block_max[half] - max - simd.splat(INT16_EXPONENT);
                        let scale = simd.exp2(below);
                        simd.store(&mut scales[lane..], scale);
                        scale * panel.write_pairs::<true>(block_max[half], weights)
                    }
                };
                rescale[half] = simd.exp2(old_max - max);
                let sum = simd.load(&self.row_sum[lane..]).mul_add(rescale[half], sum);
                simd.store(&mut self.row_sum[lane..], sum);
                simd.store(&mut self.row_max[lane..], max);
            }
            for row in self.accumulators.chunks_exact_mut(S::NR) {
                for (lanes, factor) in row.chunks_exact_mut(S::LANES).zip(rescale) {
                    simd.store(lanes, simd.load(lanes) * factor);
                }
            }
        });
    }
}

#[inline(always)]
fn highest<S: Simd>(simd: S, scores: &[f32]) -> [S::Vector; 2] {
    let mut max = [simd.splat(f32::MIN); 2];
    for row in scores.chunks_exact(S::NR) {
        max[0] = max[0].max(simd.load(row));
        max[1] = max[1].max(simd.load(&row[S::LANES..]));
    }
    max
}

/// The scores of one vector of queries.
struct HalfPanel<'a, S> {
    simd: S,
    scores: &'a [f32],
    lane: usize,
}

impl<S: Simd> HalfPanel<'_, S> {
    /// Gives the weights' sum.
    #[inline(always)]
    fn write_f32(&self, max: S::Vector, weights: &mut [f32]) -> S::Vector {
        let Self { simd, scores, lane } = *self;
        let mut sum = simd.splat(0.0);
        for (row, to) in scores
            .chunks_exact(S::NR)
            .zip(weights.chunks_exact_mut(S::NR))
        {
            let weight = simd.exp2(simd.load(&row[lane..]) - max);
            simd.store(&mut to[lane..], weight);
            sum = sum + weight;
        }
        sum
    }

    /// The same in int16 or bf16.
    #[inline(always)]
    fn write_pairs<const IS_INT16: bool>(&self, max: S::Vector, weights: &mut [f32]) -> S::Vector {
        let Self { simd, scores, lane } = *self;
        let zero = simd.splat(0.0);
        let mut sums = [zero; 2];
        let mut rows = weights.chunks_exact_mut(S::NR);
        let mut pairs = scores.chunks_exact(2 * S::NR);
        for (pair, to) in (&mut pairs).zip(&mut rows) {
            let first = self.code::<IS_INT16>(pair, max, &mut sums[0]);
            let second = self.code::<IS_INT16>(&pair[S::NR..], max, &mut sums[1]);
            simd.store(&mut to[lane..], first.pair_halves(second));
        }
        let mut last = pairs.remainder().chunks_exact(S::NR);
        for to in rows {
            let first = match last.next() {
                Some(row) => self.code::<IS_INT16>(row, max, &mut sums[0]),
                None => zero,
            };
            simd.store(&mut to[lane..], first.pair_halves(zero));
        }
        sums[0] + sums[1]
    }

    /// One key's weights, in the lanes' low halves.
    #[inline(always)]
    fn code<const IS_INT16: bool>(
        &self,
        row: &[f32],
        max: S::Vector,
        sum: &mut S::Vector,
    ) -> S::Vector {
        let simd = self.simd;
        let exponent = simd.load(&row[self.lane..]) - max;
        if IS_INT16 {
            let weight = simd.rough_exp2(exponent, INT16_EXPONENT.exp2());
            *sum = *sum + weight;
            weight + simd.splat(ROUNDER)
        } else {
            let weight = simd.rough_exp2(exponent, 1.0);
            *sum = *sum + weight;
            weight.round_to_bf16()
        }
    }
}

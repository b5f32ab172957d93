//! `out = softmax(scale · Q · Kᵀ + mask) · V`, by flash attention (Dao et al. 2022), so that memory
//! does not grow with the square of the sequence length.
//!
//! The operands are `[batch, tokens, heads · head_dim]`. `K` and `V` may have fewer heads than `Q`
//! (grouped-query attention). A task owns a block of queries of one head, and walks the keys in
//! blocks with an online softmax (Milakov and Gimelshein 2018).
//!
//! Both GEMMs are computed transposed, with queries along the vector lanes: `Sᵀ = K · Qᵀ` and
//! `Oᵀ += Vᵀ · Pᵀ`. The softmax then needs no reduction across lanes, its result is already a panel
//! for the second GEMM, and a head dim such as 40 wastes no lanes.
//!
//! Any sizes. Reference: `attention` in `ops::reference`.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::gemm::{Lhs, Update, macrokernel};
use super::memory::{CACHE_LINE_FLOATS, Matrix, MatrixMut, take_front};
use super::simd::{Simd, Vector, vectorized};
use super::split::Split;
use super::workers::Workers;
use crate::error::Result;
use crate::ops::AttentionConfig;

/// The keys in a block: a panel's scores and the block's keys and values then stay in L1 or L2.
const KEY_BLOCK: usize = 96;
/// The most queries in a block.
const QUERY_BLOCK: usize = 512;
const CAUSAL_QUERY_BLOCK: usize = 128;
/// The most elements in a block of queries, which with their accumulators take 256 KiB.
const QUERY_BLOCK_ELEMENTS: usize = 1 << 15;

#[derive(Clone, Copy)]
pub(super) struct AttentionInputs<'a> {
    pub query: Matrix<'a>,
    pub key: Matrix<'a>,
    pub value: Matrix<'a>,
    /// Added to the scores: `[batch, heads, queries, keys]`. An axis of length 1 is broadcast.
    pub mask: Option<Matrix<'a>>,
}

pub(super) fn attention<S: Simd>(
    simd: S,
    workers: &mut Workers,
    inputs: AttentionInputs,
    config: AttentionConfig,
    out: MatrixMut,
) -> Result<()> {
    let attention = Attention::new(inputs, config);
    let max_queries = attention.max_queries(workers.max_task_flops());
    let blocks = Split::new(attention.query_len, S::NR, max_queries);
    let task_count = inputs.query.dims[0] * config.heads * blocks.count;
    let scratch_len = Scratch::len::<S>(&attention, blocks.max_len());
    workers.run(task_count, scratch_len, |index, scratch| {
        let task = Task {
            item: index / (config.heads * blocks.count),
            head: index / blocks.count % config.heads,
            queries: blocks.get(index % blocks.count),
        };
        let rows = attention.query_rows(&task);
        let columns = attention.query_columns(&task);
        // SAFETY: no other task has both these queries and this head.
        let out = unsafe { out.view_unchecked(rows, columns) };
        attention.run(simd, &task, scratch, out);
    })
}

/// A block of queries of one head.
struct Task {
    /// The index in the batch.
    item: usize,
    head: usize,
    queries: Range<usize>,
}

/// A task's working memory. Its queries are padded to whole panels.
struct Scratch<'a> {
    /// `Qᵀ`, scaled, as panels of depth `head_dim`.
    q: &'a mut [f32],
    /// `Oᵀ` before normalization, in the same layout.
    accumulators: &'a mut [f32],
    /// Each query's highest score so far.
    row_max: &'a mut [f32],
    /// Each query's softmax denominator so far.
    row_sum: &'a mut [f32],
    /// One block of keys and one of values, in rows of `kv_stride`.
    k: &'a mut [f32],
    v: &'a mut [f32],
    /// One panel of `Sᵀ`, and then of `Pᵀ`.
    scores: &'a mut [f32],
}

impl<'a> Scratch<'a> {
    fn len<S: Simd>(attention: &Attention, queries: usize) -> usize {
        queries * (2 * attention.head_dim + 2) + KEY_BLOCK * (2 * attention.kv_stride + S::NR)
    }

    fn new<S: Simd>(attention: &Attention, queries: usize, mut memory: &'a mut [f32]) -> Self {
        Self {
            q: take_front(&mut memory, queries * attention.head_dim),
            accumulators: take_front(&mut memory, queries * attention.head_dim),
            row_max: take_front(&mut memory, queries),
            row_sum: take_front(&mut memory, queries),
            k: take_front(&mut memory, KEY_BLOCK * attention.kv_stride),
            v: take_front(&mut memory, KEY_BLOCK * attention.kv_stride),
            scores: take_front(&mut memory, KEY_BLOCK * S::NR),
        }
    }
}

struct Attention<'a> {
    inputs: AttentionInputs<'a>,
    causal: bool,
    head_dim: usize,
    query_len: usize,
    key_len: usize,
    /// The query heads that share one head of keys and values.
    group_size: usize,
    /// It includes log₂ e, so that the scores are ready for `exp2`.
    scale: f32,
    /// An odd number of cache lines, so that a column of a block spreads over the cache's sets.
    kv_stride: usize,
}

impl<'a> Attention<'a> {
    fn new(inputs: AttentionInputs<'a>, config: AttentionConfig) -> Self {
        let batch = inputs.query.dims[0];
        let head_dim = inputs.query.width() / config.heads;
        Self {
            inputs,
            causal: config.causal,
            head_dim,
            query_len: inputs.query.rows() / batch,
            key_len: inputs.key.rows() / batch,
            group_size: inputs.query.width() / inputs.key.width(),
            scale: LOG2_E * config.scale(head_dim),
            kv_stride: (head_dim.div_ceil(CACHE_LINE_FLOATS) | 1) * CACHE_LINE_FLOATS,
        }
    }

    /// The most queries in a task.
    fn max_queries(&self, max_task_flops: f64) -> usize {
        let fit_in_cache = QUERY_BLOCK_ELEMENTS / self.head_dim;
        if self.causal {
            // A causal block's end decides how its keys are split, and so how their sums are
            // rounded. It therefore must not depend on the frame budget.
            return fit_in_cache.min(CAUSAL_QUERY_BLOCK);
        }
        let flops_per_query = (4 * self.key_len * self.head_dim) as f64;
        let fit_in_budget = (max_task_flops / flops_per_query) as usize;
        fit_in_cache.min(QUERY_BLOCK).min(fit_in_budget)
    }

    fn query_rows(&self, task: &Task) -> Range<usize> {
        let first_row = task.item * self.query_len;
        first_row + task.queries.start..first_row + task.queries.end
    }

    fn query_columns(&self, task: &Task) -> Range<usize> {
        task.head * self.head_dim..(task.head + 1) * self.head_dim
    }

    /// Where the column of a task's query `index` starts within the panels.
    fn panel_offset<S: Simd>(&self, index: usize) -> usize {
        index / S::NR * self.head_dim * S::NR + index % S::NR
    }

    /// `out` is the task's block of the result.
    fn run<S: Simd>(&self, simd: S, task: &Task, memory: &mut [f32], mut out: MatrixMut) {
        let padded_queries = task.queries.len().next_multiple_of(S::NR);
        let mut scratch = Scratch::new::<S>(self, padded_queries, memory);
        self.pack_queries::<S>(task, scratch.q);
        scratch.accumulators.fill(0.0);
        scratch.row_sum.fill(0.0);
        scratch.row_max.fill(f32::MIN);

        let visible_keys = if self.causal {
            task.queries.end.min(self.key_len)
        } else {
            self.key_len
        };
        for keys in Split::new(visible_keys, S::MR, KEY_BLOCK).iter() {
            self.copy_keys_and_values(task, &keys, &mut scratch);
            for first in (0..padded_queries).step_by(S::NR) {
                self.attend(simd, task, first, &keys, &mut scratch);
            }
        }

        for (index, sum) in scratch.row_sum[..task.queries.len()].iter().enumerate() {
            let normalizer = sum.recip();
            let offset = self.panel_offset::<S>(index);
            for (d, to) in out.row(index).iter_mut().enumerate() {
                *to = scratch.accumulators[offset + d * S::NR] * normalizer;
            }
        }
    }

    fn pack_queries<S: Simd>(&self, task: &Task, panels: &mut [f32]) {
        let last_panel = panels.len() - self.head_dim * S::NR;
        panels[last_panel..].fill(0.0);
        for (index, row) in self.query_rows(task).enumerate() {
            let query = &self.inputs.query.row(row)[self.query_columns(task)];
            let offset = self.panel_offset::<S>(index);
            for (d, element) in query.iter().enumerate() {
                panels[offset + d * S::NR] = element * self.scale;
            }
        }
    }

    fn copy_keys_and_values(&self, task: &Task, keys: &Range<usize>, scratch: &mut Scratch) {
        let head_dim = self.head_dim;
        let column = task.head / self.group_size * head_dim;
        for (index, key) in keys.clone().enumerate() {
            let row = task.item * self.key_len + key;
            let k = &self.inputs.key.row(row)[column..][..head_dim];
            let v = &self.inputs.value.row(row)[column..][..head_dim];
            scratch.k[index * self.kv_stride..][..head_dim].copy_from_slice(k);
            scratch.v[index * self.kv_stride..][..head_dim].copy_from_slice(v);
        }
    }

    /// Accumulates one block of keys for the panel that starts at the task's query `first`.
    fn attend<S: Simd>(
        &self,
        simd: S,
        task: &Task,
        first: usize,
        keys: &Range<usize>,
        scratch: &mut Scratch,
    ) {
        let head_dim = self.head_dim;
        let scores = &mut scratch.scores[..keys.len() * S::NR];
        let k = Lhs::row_major(scratch.k, self.kv_stride);
        let q = &scratch.q[first * head_dim..];
        let c = MatrixMut::new(scores, S::NR);
        macrokernel(simd, k, q, head_dim, c, Update::Overwrite);
        self.apply_masks::<S>(task, task.queries.start + first, keys, scores);

        let row_max = &mut scratch.row_max[first..];
        let row_sum = &mut scratch.row_sum[first..];
        let accumulators = &mut scratch.accumulators[first * head_dim..][..head_dim * S::NR];
        online_softmax(simd, scores, row_max, row_sum, accumulators);

        let v = Lhs::column_major(scratch.v, self.kv_stride);
        let c = MatrixMut::new(accumulators, S::NR);
        macrokernel(simd, v, scores, keys.len(), c, Update::Accumulate);
    }

    /// Applies the additive and causal masks to a panel of scores, `[keys][NR]`.
    fn apply_masks<S: Simd>(
        &self,
        task: &Task,
        first_query: usize,
        keys: &Range<usize>,
        scores: &mut [f32],
    ) {
        if let Some(mask) = self.inputs.mask {
            for (lane, query) in (first_query..task.queries.end).take(S::NR).enumerate() {
                let biases = &mask_row(mask, task, query)[keys.clone()];
                for (score, bias) in scores[lane..].iter_mut().step_by(S::NR).zip(biases) {
                    *score += bias * LOG2_E;
                }
            }
        }
        if self.causal {
            for (key, row) in keys.clone().zip(scores.chunks_mut(S::NR)) {
                let earlier_queries = key.saturating_sub(first_query).min(S::NR);
                row[..earlier_queries].fill(f32::NEG_INFINITY);
            }
        }
    }
}

/// The mask's biases for one query.
fn mask_row<'a>(mask: Matrix<'a>, task: &Task, query: usize) -> &'a [f32] {
    let item = task.item % mask.dims[0];
    let head = task.head % mask.dims[1];
    let query = query % mask.dims[2];
    mask.row((item * mask.dims[1] + head) * mask.dims[2] + query)
}

/// Replaces a panel of scores with `exp2(score − row_max)`, for each query's highest score so far,
/// and rescales what earlier blocks have accumulated to match.
fn online_softmax<S: Simd>(
    simd: S,
    scores: &mut [f32],
    row_max: &mut [f32],
    row_sum: &mut [f32],
    accumulators: &mut [f32],
) {
    // Each array holds the two vectors of a panel's row.
    vectorized!(simd, {
        let old_max = [simd.load(row_max), simd.load(&row_max[S::LANES..])];
        let mut max = old_max;
        for row in scores.chunks_exact(S::NR) {
            max[0] = max[0].max(simd.load(row));
            max[1] = max[1].max(simd.load(&row[S::LANES..]));
        }
        let rescale = [
            simd.exp2(old_max[0] - max[0]),
            simd.exp2(old_max[1] - max[1]),
        ];
        let mut sum = [
            simd.load(row_sum) * rescale[0],
            simd.load(&row_sum[S::LANES..]) * rescale[1],
        ];
        for row in scores.chunks_exact_mut(S::NR) {
            for half in 0..2 {
                let weight = simd.exp2(simd.load(&row[half * S::LANES..]) - max[half]);
                simd.store(&mut row[half * S::LANES..], weight);
                sum[half] = sum[half] + weight;
            }
        }
        for row in accumulators.chunks_exact_mut(S::NR) {
            for (lanes, factor) in row.chunks_exact_mut(S::LANES).zip(rescale) {
                simd.store(lanes, simd.load(lanes) * factor);
            }
        }
        for half in 0..2 {
            simd.store(&mut row_max[half * S::LANES..], max[half]);
            simd.store(&mut row_sum[half * S::LANES..], sum[half]);
        }
    });
}

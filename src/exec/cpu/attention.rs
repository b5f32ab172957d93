//! `out = softmax(scale · Q · Kᵀ + mask) · V`, by flash attention (Dao et al. 2022), so that memory
//! does not grow with the square of the sequence length.
//!
//! The operands are `[batch, tokens, heads · head_dim]`. `K` and `V` may have fewer heads than `Q`
//! (grouped-query attention). The threads first convert `K` and `Vᵀ` into the workspace, in blocks
//! of keys. A task then owns a block of queries of one head, and walks those with an online
//! softmax.
//!
//! Both GEMMs are computed transposed, with queries along the vector lanes: `Sᵀ = K · Qᵀ` and
//! `Oᵀ += Vᵀ · Pᵀ`. The softmax then needs no reduction across lanes, its result is already a panel
//! for the second GEMM, and a head dim such as 40 wastes no lanes.
//!
//! Any sizes. Reference: `attention` in `ops::reference`.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::arithmetic::AttentionGemms;
use super::gemm::{Layout, Lhs, Update, convert_panel, convert_row};
use super::kernels::KernelContext;
use super::matrix::{MatrixMut, take_front};
use super::memory::Matrix;
use super::simd::{Simd, vectorized};
use super::softmax::{KEY_BLOCK, RunningSoftmax};
use super::split::{Grid, Split};
use super::workers::Workers;
use crate::error::Result;
use crate::ops::{AttentionConfig, Dims};
use crate::progress::Pace;

/// The most queries in a block.
const QUERY_BLOCK: usize = 512;
const CAUSAL_QUERY_BLOCK: usize = 128;
/// The most elements in a block of queries, which with their accumulators take 512 KiB.
const QUERY_BLOCK_ELEMENTS: usize = 1 << 16;

#[derive(Clone, Copy)]
pub(super) struct AttentionInputs<'a> {
    pub query: Matrix<'a>,
    pub key: Matrix<'a>,
    pub value: Matrix<'a>,
    /// Added to the scores: `[batch, heads, queries, keys]`. An axis of length 1 is broadcast.
    pub mask: Option<Matrix<'a>>,
}

/// The workspace: for each item, head and block of keys, `K`'s rows and then `Vᵀ`'s.
#[derive(Clone, Copy)]
pub(super) struct KeyBlocks {
    key_layout: Layout,
    value_layout: Layout,
    head_dim: usize,
    heads: usize,
    batch: usize,
    key_len: usize,
    keys: Split,
}

impl KeyBlocks {
    pub fn new(
        gemms: AttentionGemms,
        query: &[usize],
        key: &[usize],
        config: AttentionConfig,
    ) -> Self {
        let head_dim = query.width() / config.heads;
        let key_len = key.rows() / key[0];
        Self {
            key_layout: gemms.scores.layout(),
            value_layout: gemms.values.layout(),
            head_dim,
            heads: key.width() / head_dim,
            batch: key[0],
            key_len,
            keys: Split::new(key_len, 12, KEY_BLOCK),
        }
    }

    fn key_stride(&self) -> usize {
        self.key_layout.row_len(self.head_dim)
    }

    fn value_stride(&self) -> usize {
        self.value_layout.row_len(self.keys.max_len())
    }

    fn values_start(&self) -> usize {
        self.keys.max_len() * self.key_stride()
    }

    fn block_len(&self) -> usize {
        self.values_start() + self.head_dim * self.value_stride()
    }

    pub fn workspace_len(&self) -> usize {
        self.batch * self.heads * self.keys.count * self.block_len()
    }

    fn convert<S: Simd>(
        &self,
        simd: S,
        workers: &mut Workers,
        inputs: AttentionInputs,
        workspace: &mut [f32],
    ) -> Result<()> {
        let out = MatrixMut::new(workspace, self.block_len());
        let grid = Grid {
            rows: Split::new(out.rows(), 1, 1),
            columns: Split::whole(out.columns()),
        };
        let head_dim = self.head_dim;
        workers.run_grid(
            out,
            grid,
            head_dim * KEY_BLOCK,
            |mut block, transposed, _| {
                let head = block.rows.start / self.keys.count;
                let keys = self.keys.get(block.rows.start % self.keys.count);
                let first_row = head / self.heads * self.key_len + keys.start;
                let column = head % self.heads * head_dim;
                let (key_rows, value_rows) = block.out.row(0).split_at_mut(self.values_start());
                vectorized!(simd, {
                    for (key, to) in key_rows
                        .chunks_mut(self.key_stride())
                        .take(keys.len())
                        .enumerate()
                    {
                        let row = first_row + key;
                        convert_row(
                            simd,
                            self.key_layout,
                            &inputs.key.row(row)[column..][..head_dim],
                            to,
                        );
                        let values = &inputs.value.row(row)[column..];
                        for (feature, &value) in transposed.chunks_exact_mut(KEY_BLOCK).zip(values)
                        {
                            feature[key] = value;
                        }
                    }
                    let features = transposed.chunks_exact(KEY_BLOCK);
                    for (feature, to) in features.zip(value_rows.chunks_mut(self.value_stride())) {
                        convert_row(simd, self.value_layout, &feature[..keys.len()], to);
                    }
                });
                Ok(())
            },
        )
    }
}

pub(super) fn attention<S: Simd>(
    simd: S,
    context: &mut KernelContext,
    inputs: AttentionInputs,
    config: AttentionConfig,
    out: MatrixMut,
) -> Result<()> {
    let gemms = context.arithmetic.attention();
    let workers = &mut context.workers;
    let blocks = KeyBlocks::new(gemms, inputs.query.dims, inputs.key.dims, config);
    let workspace = context.workspace.get(blocks.workspace_len())?;
    blocks.convert(simd, workers, inputs, workspace)?;
    let attention = Attention {
        gemms,
        inputs,
        blocks,
        workspace,
        config,
        query_len: inputs.query.rows() / blocks.batch,
    };
    let most_queries = if config.causal {
        CAUSAL_QUERY_BLOCK
    } else {
        QUERY_BLOCK
    };
    let most_queries = most_queries.min(QUERY_BLOCK_ELEMENTS / blocks.head_dim);
    let queries = Split::new(attention.query_len, S::NR, most_queries);
    let task_count = blocks.batch * config.heads * queries.count;
    let scratch_len = Scratch::lens::<S>(&blocks, queries.max_len()).iter().sum();
    workers.run(task_count, scratch_len, |index, scratch, pace| {
        let task = Task {
            item: index / (config.heads * queries.count),
            head: index / queries.count % config.heads,
            queries: queries.get(index % queries.count),
        };
        let rows = attention.query_rows(&task);
        let columns = attention.query_columns(&task);
        // SAFETY: no other task has both these queries and this head.
        let out = unsafe { out.view_unchecked(rows, columns) };
        attention.run(simd, &task, scratch, out, pace)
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
    /// `Qᵀ`, scaled, as panels.
    q: &'a mut [f32],
    /// `Oᵀ` before normalization, as panels in f32.
    accumulators: &'a mut [f32],
    /// Each query's highest score so far.
    row_max: &'a mut [f32],
    /// Each query's softmax denominator so far.
    row_sum: &'a mut [f32],
    /// One panel of `Sᵀ` in f32, and one of `Pᵀ`.
    scores: &'a mut [f32],
    weights: &'a mut [f32],
}

impl<'a> Scratch<'a> {
    fn lens<S: Simd>(blocks: &KeyBlocks, queries: usize) -> [usize; 6] {
        [
            queries * blocks.key_layout.column_len(blocks.head_dim),
            queries * blocks.head_dim,
            queries,
            queries,
            KEY_BLOCK * S::NR,
            blocks.value_layout.column_len(KEY_BLOCK) * S::NR,
        ]
    }

    fn new<S: Simd>(blocks: &KeyBlocks, queries: usize, mut memory: &'a mut [f32]) -> Self {
        let lens = Self::lens::<S>(blocks, queries);
        let [q, accumulators, row_max, row_sum, scores, weights] =
            lens.map(|len| take_front(&mut memory, len));
        Self {
            q,
            accumulators,
            row_max,
            row_sum,
            scores,
            weights,
        }
    }
}

struct Attention<'a> {
    gemms: AttentionGemms<'a>,
    inputs: AttentionInputs<'a>,
    blocks: KeyBlocks,
    workspace: &'a [f32],
    config: AttentionConfig,
    query_len: usize,
}

impl Attention<'_> {
    fn query_rows(&self, task: &Task) -> Range<usize> {
        let first_row = task.item * self.query_len;
        first_row + task.queries.start..first_row + task.queries.end
    }

    fn query_columns(&self, task: &Task) -> Range<usize> {
        let head_dim = self.blocks.head_dim;
        task.head * head_dim..(task.head + 1) * head_dim
    }

    /// `out` is the task's block of the result.
    fn run<S: Simd>(
        &self,
        simd: S,
        task: &Task,
        memory: &mut [f32],
        mut out: MatrixMut,
        pace: &mut Pace,
    ) -> Result<()> {
        let blocks = &self.blocks;
        let padded_queries = task.queries.len().next_multiple_of(S::NR);
        let mut scratch = Scratch::new::<S>(blocks, padded_queries, memory);
        self.pack_queries(simd, task, &mut scratch);
        scratch.accumulators.fill(0.0);
        scratch.row_sum.fill(0.0);
        scratch.row_max.fill(f32::MIN);

        let head = task.item * blocks.heads + task.head / (self.config.heads / blocks.heads);
        let converted = self.workspace.chunks(blocks.block_len());
        for (keys, block) in blocks
            .keys
            .iter()
            .zip(converted.skip(head * blocks.keys.count))
        {
            if self.config.causal && keys.start >= task.queries.end {
                break;
            }
            for first in (0..padded_queries).step_by(S::NR) {
                self.attend(simd, task, first, &keys, block, &mut scratch);
                pace.step()?;
            }
        }

        for (index, sum) in scratch.row_sum[..task.queries.len()].iter().enumerate() {
            let normalizer = sum.recip();
            let offset = index / S::NR * blocks.head_dim * S::NR + index % S::NR;
            for (d, to) in out.row(index).iter_mut().enumerate() {
                *to = scratch.accumulators[offset + d * S::NR] * normalizer;
            }
        }
        Ok(())
    }

    /// Their scale includes log₂ e, so that the scores are ready for `exp2`.
    fn pack_queries<S: Simd>(&self, simd: S, task: &Task, scratch: &mut Scratch) {
        let KeyBlocks {
            key_layout: layout,
            head_dim,
            ..
        } = self.blocks;
        let scale = LOG2_E * self.config.scale(head_dim);
        let staging = &mut scratch.accumulators[..head_dim * S::NR];
        let panels = scratch.q.chunks_mut(layout.column_len(head_dim) * S::NR);
        let mut rows = self.query_rows(task);
        vectorized!(simd, {
            for panel in panels {
                staging.fill(0.0);
                for (lane, row) in (0..S::NR).zip(&mut rows) {
                    let query = &self.inputs.query.row(row)[self.query_columns(task)];
                    for (to, element) in staging.chunks_exact_mut(S::NR).zip(query) {
                        to[lane] = element * scale;
                    }
                }
                convert_panel(simd, layout, staging, panel);
            }
        });
    }

    /// Accumulates one block of keys for the panel that starts at the task's query `first`.
    fn attend<S: Simd>(
        &self,
        simd: S,
        task: &Task,
        first: usize,
        keys: &Range<usize>,
        block: &[f32],
        scratch: &mut Scratch,
    ) {
        let blocks = &self.blocks;
        let head_dim = blocks.head_dim;
        let scores = &mut scratch.scores[..keys.len() * S::NR];
        let k = Lhs::row_major(block, blocks.key_stride());
        let q = &scratch.q[first * blocks.key_layout.column_len(head_dim)..];
        let c = MatrixMut::new(scores, S::NR);
        self.gemms
            .scores
            .multiply(k, q, head_dim, c, Update::Overwrite);
        self.apply_masks::<S>(task, task.queries.start + first, keys, scores);

        let accumulators = &mut scratch.accumulators[first * head_dim..][..head_dim * S::NR];
        let softmax = RunningSoftmax {
            row_max: &mut scratch.row_max[first..],
            row_sum: &mut scratch.row_sum[first..],
            accumulators,
        };
        softmax.add(simd, blocks.value_layout, scores, scratch.weights);

        let v = Lhs::row_major(&block[blocks.values_start()..], blocks.value_stride());
        let c = MatrixMut::new(accumulators, S::NR);
        self.gemms
            .values
            .multiply(v, scratch.weights, keys.len(), c, Update::Accumulate);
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
        if self.config.causal {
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

// Attention on SIDE x SIDE cooperative matrices, for heads of up to HEAD_DIM. Each of the first
// four subgroups keeps 16 queries and their sums, and all threads share the loads and the softmax.
//
// A matrix's elements can only be reached through workgroup memory. As in FlashAttention-4, the
// sums are therefore rescaled only when a score passes its row's reference by MAX_EXCESS, which is
// rare.

const THREADS = max(128u, 4u * MAX_SUBGROUP_SIZE);
const THREADS_PER_QUERY = THREADS / 64u;
const VECTORS_PER_THREAD = 8u / THREADS_PER_QUERY;
const ROWS = 16u / SIDE;
const FEATURES = HEAD_DIM / SIDE;
// In powers of two. Weights then stay below 256.
const MAX_EXCESS = 8.0;

// The padding keeps a matrix's rows in different banks.
const STRIDE = HEAD_DIM + 8u;
const SCORE_STRIDE = 36u;
const WEIGHT_STRIDE = 40u;

// 64 queries at first, and then 32 keys and their values.
var<workgroup> tile: array<f16, 64u * STRIDE>;
// The scores, or 16 features of the sums.
var<workgroup> scores: array<f32, 64u * SCORE_STRIDE>;
var<workgroup> weights: array<f16, 64u * WEIGHT_STRIDE>;
var<workgroup> partial: array<f32, THREADS>;
// One more than the first key of the last tile that calls for rescaling.
var<workgroup> rescale_at: u32;

fn store_tile(row: u32, feature: u32, x: vec4f) {
    for (var i = 0u; i < 4u; i++) {
        tile[row * STRIDE + feature + i] = f16(x[i]);
    }
}

fn load_queries(block: Block, thread: u32) {
    for (var i = thread; i < 16u * HEAD_DIM; i += THREADS) {
        let row = i / (HEAD_DIM / 4u);
        let feature = i % (HEAD_DIM / 4u) * 4u;
        let query = block.first_query + row;
        var q = vec4f();
        if feature < p.op.head_dim && query < p.op.queries {
            let count = p.op.head_dim - feature;
            q = load_query(block.query_row + query, block.query_column + feature, count);
        }
        store_tile(row, feature, q);
    }
}

fn load_keys_and_values(block: Block, first_key: u32, thread: u32) {
    for (var i = thread; i < 8u * HEAD_DIM; i += THREADS) {
        let row = i / (HEAD_DIM / 4u);
        let feature = i % (HEAD_DIM / 4u) * 4u;
        let key = first_key + row;
        var k = vec4f();
        var v = vec4f();
        if feature < p.op.head_dim && key < p.op.keys {
            let count = p.op.head_dim - feature;
            k = load_key(block.key_row + key, block.key_column + feature, count);
            v = load_value(block.key_row + key, block.key_column + feature, count);
        }
        store_tile(row, feature, k);
        store_tile(32u + row, feature, v);
    }
}

fn score_vector(row: u32, column: u32) -> vec4f {
    let i = row * SCORE_STRIDE + column;
    return vec4f(scores[i], scores[i + 1u], scores[i + 2u], scores[i + 3u]);
}

// Where a fragment of a subgroup's rows lies in `scores`.
fn score_index(warp: u32, row: u32, column: u32) -> u32 {
    return (16u * warp + SIDE * row) * SCORE_STRIDE + SIDE * column;
}

var<private> queries: array<FragmentA, ROWS * FEATURES>;
var<private> sums: array<Accumulator, ROWS * FEATURES>;

// The matrix operations are in functions, because naga refuses them directly under any branch that
// it cannot prove to be uniform.

fn multiply_keys(warp: u32) {
    for (var i = 0u; i < 32u / SIDE * ROWS; i++) {
        var dots = Accumulator();
        for (var d = 0u; d < FEATURES; d++) {
            let keys = coopLoad<FragmentB>(&tile[(i / ROWS * STRIDE + d) * SIDE], STRIDE);
            dots = coopMultiplyAdd(queries[i % ROWS * FEATURES + d], keys, dots);
        }
        coopStoreT(dots, &scores[score_index(warp, i % ROWS, i / ROWS)], SCORE_STRIDE);
    }
}

fn multiply_values(warp: u32) {
    for (var key = 0u; key < 32u; key += SIDE) {
        for (var i = 0u; i < ROWS; i++) {
            let index = (16u * warp + SIDE * i) * WEIGHT_STRIDE + key;
            let left = coopLoadT<FragmentA>(&weights[index], WEIGHT_STRIDE);
            for (var d = 0u; d < FEATURES; d++) {
                let values = coopLoadT<FragmentB>(&tile[(32u + key) * STRIDE + SIDE * d], STRIDE);
                sums[i * FEATURES + d] = coopMultiplyAdd(left, values, sums[i * FEATURES + d]);
            }
        }
    }
}

fn load_scores(index: u32) -> Accumulator {
    return coopLoadT<Accumulator>(&scores[index], SCORE_STRIDE);
}

// Puts features 16 * chunk and on in `scores`. The loop keeps every index of `sums` constant, and
// so the sums in registers.
fn stage_sums(warp: u32, chunk: u32) {
    for (var i = 0u; i < ROWS * FEATURES; i++) {
        if i % FEATURES / ROWS == chunk && warp < 4u {
            let index = score_index(warp, i / FEATURES, i % ROWS);
            coopStoreT(sums[i], &scores[index], SCORE_STRIDE);
        }
    }
}

fn restore_sums(warp: u32, chunk: u32) {
    for (var i = 0u; i < ROWS * FEATURES; i++) {
        if i % FEATURES / ROWS == chunk && warp < 4u {
            sums[i] = load_scores(score_index(warp, i / FEATURES, i % ROWS));
        }
    }
}

@compute @workgroup_size(THREADS)
fn attention(
    @builtin(workgroup_id) id: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) warp: u32,
) {
    let block = block_of(p.first + id.x + first_workgroup);
    let row = thread / THREADS_PER_QUERY;
    let share = thread % THREADS_PER_QUERY;
    let query = block.first_query + row;
    let end_key = visible_keys(block.first_query + 64u);

    load_queries(block, thread);
    rescale_at = 0u;
    workgroupBarrier();
    for (var i = 0u; i < ROWS * FEATURES; i++) {
        let index = (16u * (warp % 4u) + i / FEATURES * SIDE) * STRIDE + i % FEATURES * SIDE;
        queries[i] = coopLoadT<FragmentA>(&tile[index], STRIDE);
    }

    var reference = MASKED;
    var row_sum = 0.0;
    for (var first_key = 0u; first_key < end_key; first_key += 32u) {
        workgroupBarrier();
        load_keys_and_values(block, first_key, thread);
        workgroupBarrier();
        if warp < 4u {
            multiply_keys(warp);
        }
        workgroupBarrier();

        var own: array<vec4f, VECTORS_PER_THREAD>;
        var highest = vec4f(MASKED);
        for (var i = 0u; i < VECTORS_PER_THREAD; i++) {
            let column = 4u * (share * VECTORS_PER_THREAD + i);
            own[i] = logits(block, score_vector(row, column), query, first_key + column);
            highest = max(highest, own[i]);
        }
        partial[thread] = max(max(highest.x, highest.y), max(highest.z, highest.w));
        if partial[thread] > reference + MAX_EXCESS {
            rescale_at = first_key + 1u;
        }
        if workgroupUniformLoad(&rescale_at) == first_key + 1u {
            let earlier = reference;
            for (var i = 0u; i < THREADS_PER_QUERY; i++) {
                reference = max(reference, partial[thread - share + i]);
            }
            let correction = exp2(earlier - reference);
            row_sum *= correction;
            for (var chunk = 0u; chunk < HEAD_DIM / 16u && first_key > 0u; chunk++) {
                stage_sums(warp, chunk);
                workgroupBarrier();
                for (var column = share; column < 16u; column += THREADS_PER_QUERY) {
                    scores[row * SCORE_STRIDE + column] *= correction;
                }
                workgroupBarrier();
                restore_sums(warp, chunk);
                workgroupBarrier();
            }
        }
        for (var i = 0u; i < 4u * VECTORS_PER_THREAD; i++) {
            let weight = exp2(own[i / 4u][i % 4u] - reference);
            row_sum += weight;
            weights[row * WEIGHT_STRIDE + 4u * share * VECTORS_PER_THREAD + i] = f16(weight);
        }
        workgroupBarrier();

        if warp < 4u {
            multiply_values(warp);
        }
    }

    partial[thread] = row_sum;
    workgroupBarrier();
    row_sum = 0.0;
    for (var i = 0u; i < THREADS_PER_QUERY; i++) {
        row_sum += partial[thread - share + i];
    }
    for (var chunk = 0u; chunk < HEAD_DIM / 16u; chunk++) {
        stage_sums(warp, chunk);
        workgroupBarrier();
        for (var column = 4u * share; column < 16u; column += 4u * THREADS_PER_QUERY) {
            let feature = 16u * chunk + column;
            if feature < p.op.head_dim && query < p.op.queries {
                let y = score_vector(row, column) / row_sum;
                let count = p.op.head_dim - feature;
                store_out(block.query_row + query, block.query_column + feature, count, y);
            }
        }
        workgroupBarrier();
    }
}

// Flash attention (Dao 2023): out = softmax(scale * q * k^T + mask) * v for each head, 64 keys at a
// time, without ever holding the scores. Operands are [batch][positions][heads * head_dim], and
// keys may have fewer heads than queries.
//
// A block of four warps owns 64 queries, whose fragments stay in registers. V is fetched while the
// scores are computed, and the next K while V is used. A kernel holds heads of up to HEAD_DIM, in
// at most 42 KiB of shared memory. A larger head, such as the VAE's 512, is split: the scores are
// summed over the splits, and each split of the output has a block that computes them again.
//
// Any sizes. Needs sm_80. Reference: `ops::reference`.
#include "common.cuh"

constexpr float MASKED = -1e30f;

struct AttentionParams {
    int batch, queries, keys, heads, kv_heads, head_dim, causal;
    float scale;
    int has_mask, mask_batch_stride, mask_head_stride, mask_query_stride;
};

// One head of one batch item.
template <class T> struct Head {
    const T* data;
    int row_stride;
    int rows;
};

template <class T> struct AttentionArguments {
    Tensor<T> out, query, key, value, mask;
    AttentionParams p;

    // blockIdx.y counts the heads through the batch.
    DEVICE i64 item() const { return blockIdx.y / p.heads; }
    DEVICE int head() const { return blockIdx.y % p.heads; }

    DEVICE Head<T> query_head() const {
        return {query.at(item() * p.queries, head() * p.head_dim), query.row_stride, p.queries};
    }

    DEVICE Head<T> kv_head(const Tensor<T>& tensor) const {
        const int column = head() / (p.heads / p.kv_heads) * p.head_dim;
        return {tensor.at(item() * p.keys, column), tensor.row_stride, p.keys};
    }

    // A dot product of a query and a key as a score, in units of log2.
    DEVICE float score(float dot, int query_index, int key_index) const {
        if (key_index >= p.keys || (p.causal && key_index > query_index)) return MASKED;
        float term = 0.f;
        if (p.has_mask && query_index < p.queries) {
            const i64 row = item() * p.mask_batch_stride + head() * p.mask_head_stride +
                            query_index * p.mask_query_stride;
            term = fmaxf(mask.load(row, key_index), MASKED);
        }
        return (dot * p.scale + term) * LOG2_E;
    }
};

// 64 rows of a head from `first_row`, and from `first_column` on. The rest of the tile is zeros.
// The 16 bytes of padding put ldmatrix's eight rows in different banks.
template <int HEAD_DIM, class T>
DEVICE void fetch_tile(T* tile, const Head<T>& head, int first_row, int first_column, int columns) {
    NO_UNROLL for (int i = threadIdx.x; i < 8 * HEAD_DIM; i += 128) {
        const int row = i / (HEAD_DIM / 8);
        const int column = i % (HEAD_DIM / 8) * 8;
        const i64 row_start = (i64)(first_row + row) * head.row_stride;
        const T* from = head.data + row_start + first_column + column;
        const int count = first_row + row < head.rows ? columns - first_column - column : 0;
        fetch8(tile + row * (HEAD_DIM + 8) + column, from, count, head.data);
    }
    cp_async_commit();
}

DEVICE void wait_for_tiles() {
    cp_async_wait<0>();
    __syncthreads();
}

template <class T> DEVICE u32 pack_pair(float low, float high) {
    T a, b;
    from_float(low, a);
    from_float(high, b);
    return a.bits | (u32)b.bits << 16;
}

// scores += q * k^T.
template <int HEAD_DIM, class T>
DEVICE void mma_scores(float (&scores)[8][4], const u32 (&q)[HEAD_DIM / 16][4], const T* key_tile) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int d = 0; d < HEAD_DIM / 16; d++) {
        UNROLL for (int j = 0; j < 4; j++) {
            const int row = 16 * j + lane / 16 * 8 + lane % 8;
            u32 b[4];
            ldmatrix(b, key_tile + row * (HEAD_DIM + 8) + 16 * d + lane / 8 % 2 * 8);
            mma(T(), scores[2 * j], q[d], b[0], b[1]);
            mma(T(), scores[2 * j + 1], q[d], b[2], b[3]);
        }
    }
}

// sums += weights * v. Two fragments of weights, as mma leaves them, are its next left operand.
template <int HEAD_DIM, class T>
DEVICE void mma_values(
    float (&sums)[HEAD_DIM / 8][4], const float (&weights)[8][4], const T* tile) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int j = 0; j < 4; j++) {
        u32 a[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const float* pair = &weights[2 * j + i / 2][i % 2 * 2];
            a[i] = pack_pair<T>(pair[0], pair[1]);
        }
        UNROLL for (int d = 0; d < HEAD_DIM / 16; d++) {
            u32 b[4];
            const int key = 16 * j + lane % 16;
            ldmatrix_trans(b, tile + key * (HEAD_DIM + 8) + 16 * d + lane / 16 * 8);
            mma(T(), sums[2 * d], a, b[0], b[1]);
            mma(T(), sums[2 * d + 1], a, b[2], b[3]);
        }
    }
}

// The online softmax (Milakov and Gimelshein 2018) for one of a lane's two queries: turns its
// scores into weights relative to the highest so far, and rescales the earlier sums to match.
template <int FRAGMENTS>
DEVICE void online_softmax(float (&scores)[8][4], float (&sums)[FRAGMENTS][4], int row,
                           float& row_max, float& row_sum) {
    float new_max = row_max;
    UNROLL for (int j = 0; j < 16; j++) new_max = fmaxf(new_max, scores[j / 2][2 * row + j % 2]);
    UNROLL for (int mask = 1; mask < 4; mask *= 2) {
        new_max = fmaxf(new_max, shuffle_xor(new_max, mask));
    }
    const float correction = fast_exp2(row_max - new_max);
    row_max = new_max;
    row_sum *= correction;
    UNROLL for (int j = 0; j < 16; j++) {
        float& score = scores[j / 2][2 * row + j % 2];
        score = fast_exp2(score - new_max);
        row_sum += score;
    }
    UNROLL for (int j = 0; j < 2 * FRAGMENTS; j++) sums[j / 2][2 * row + j % 2] *= correction;
}

template <int HEAD_DIM, class T>
DEVICE void flash_attention(const AttentionArguments<T>& a, int first_block) {
    constexpr int STRIDE = HEAD_DIM + 8;
    SHARED T key_tile[64 * STRIDE];
    SHARED T value_tile[64 * STRIDE];
    const AttentionParams& p = a.p;
    const int lane = threadIdx.x % 32;
    const int warp_row = threadIdx.x / 32 * 16;
    const int splits = gridDim.z;
    const int first_query = (first_block + blockIdx.x) * 64;
    const int visible_keys = p.causal ? min(p.keys, first_query + 64) : p.keys;
    const Head<T> keys = a.kv_head(a.key);
    const Head<T> values = a.kv_head(a.value);

    // A lane has two queries, 8 apart, and two neighbouring columns of each fragment.
    const int query = first_query + warp_row + lane / 4;
    u32 q[HEAD_DIM / 16][4];
    float sums[HEAD_DIM / 8][4] = {};
    float row_max[2] = {MASKED, MASKED};
    float row_sum[2] = {};
    for (int first_key = 0; first_key < visible_keys; first_key += 64) {
        float scores[8][4] = {};
        for (int split = 0; split < splits; split++) {
            if (first_key == 0 || splits > 1) {
                // The queries pass through the values' tile.
                const int column = split * HEAD_DIM;
                __syncthreads();
                fetch_tile<HEAD_DIM>(value_tile, a.query_head(), first_query, column, p.head_dim);
                fetch_tile<HEAD_DIM>(key_tile, keys, first_key, column, p.head_dim);
                wait_for_tiles();
                const T* row = value_tile + (warp_row + lane % 16) * STRIDE + lane / 16 * 8;
                UNROLL for (int d = 0; d < HEAD_DIM / 16; d++) ldmatrix(q[d], row + 16 * d);
            }
            wait_for_tiles();
            if (split == splits - 1) {
                const int column = blockIdx.z * HEAD_DIM;
                fetch_tile<HEAD_DIM>(value_tile, values, first_key, column, p.head_dim);
            }
            mma_scores<HEAD_DIM>(scores, q, key_tile);
        }
        wait_for_tiles();
        if (splits == 1 && first_key + 64 < visible_keys) {
            fetch_tile<HEAD_DIM>(key_tile, keys, first_key + 64, 0, p.head_dim);
        }

        if (p.has_mask || p.causal || first_key + 64 > p.keys) {
            UNROLL for (int j = 0; j < 32; j++) {
                const int key = first_key + j / 4 * 8 + lane % 4 * 2 + j % 2;
                scores[j / 4][j % 4] = a.score(scores[j / 4][j % 4], query + j % 4 / 2 * 8, key);
            }
        } else {
            UNROLL for (int j = 0; j < 32; j++) scores[j / 4][j % 4] *= p.scale * LOG2_E;
        }
        UNROLL for (int row = 0; row < 2; row++) {
            online_softmax(scores, sums, row, row_max[row], row_sum[row]);
        }
        mma_values<HEAD_DIM>(sums, scores, value_tile);
    }

    UNROLL for (int row = 0; row < 2; row++) {
        UNROLL for (int mask = 1; mask < 4; mask *= 2) {
            row_sum[row] += shuffle_xor(row_sum[row], mask);
        }
        const float factor = 1.f / row_sum[row];
        const i64 out_row = a.item() * p.queries + query + 8 * row;
        UNROLL for (int j = 0; j < HEAD_DIM / 4; j++) {
            const int column = blockIdx.z * HEAD_DIM + j / 2 * 8 + lane % 4 * 2 + j % 2;
            if (query + 8 * row < p.queries && column < p.head_dim) {
                const float value = sums[j / 2][2 * row + j % 2] * factor;
                a.out.store(out_row, a.head() * p.head_dim + column, value);
            }
        }
    }
}

// The same in plain f32. A warp owns a query; each lane scores one key of 32, and then sums every
// 32nd column, in `out` itself.
DEVICE void attention_in_f32(const AttentionArguments<float>& a, int first_block) {
    SHARED float block_weights[4][32];
    const AttentionParams& p = a.p;
    const int lane = threadIdx.x % 32;
    const int query = (first_block + blockIdx.x) * 4 + threadIdx.x / 32;
    if (query >= p.queries) return;
    const i64 row = a.item() * p.queries + query;
    const float* q = a.query.at(row, a.head() * p.head_dim);
    float* out = a.out.at(row, a.head() * p.head_dim);
    const Head<float> keys = a.kv_head(a.key);
    const Head<float> values = a.kv_head(a.value);

    float* weights = block_weights[threadIdx.x / 32];
    float row_max = MASKED;
    float row_sum = 0.f;
    for (int first_key = 0; first_key < p.keys; first_key += 32) {
        const int count = min(32, p.keys - first_key);
        float dot = 0.f;
        if (lane < count) {
            const float* k = keys.data + (i64)(first_key + lane) * keys.row_stride;
            for (int d = 0; d < p.head_dim; d++) dot += q[d] * k[d];
        }
        const float score = a.score(dot, query, first_key + lane);
        float new_max = fmaxf(row_max, score);
        UNROLL for (int mask = 16; mask > 0; mask /= 2) {
            new_max = fmaxf(new_max, shuffle_xor(new_max, mask));
        }
        const float correction = exp2f(row_max - new_max);
        weights[lane] = exp2f(score - new_max);
        row_max = new_max;
        row_sum = row_sum * correction + warp_sum(weights[lane]);
        __syncwarp();
        const bool is_last = first_key + 32 >= p.keys;
        for (int d = lane; d < p.head_dim; d += 32) {
            float sum = first_key == 0 ? 0.f : out[d] * correction;
            for (int j = 0; j < count; j++) {
                sum += weights[j] * values.data[(i64)(first_key + j) * values.row_stride + d];
            }
            out[d] = is_last ? sum / row_sum : sum;
        }
        __syncwarp();
    }
}

#define ATTENTION_KERNELS(DIM)                                                          \
    KERNEL(attention_##DIM##_f16, 128, AttentionArguments<f16>, flash_attention<DIM>)   \
    KERNEL(attention_##DIM##_bf16, 128, AttentionArguments<bf16>, flash_attention<DIM>)
ATTENTION_KERNELS(48)
ATTENTION_KERNELS(64)
ATTENTION_KERNELS(80)
ATTENTION_KERNELS(128)
ATTENTION_KERNELS(160)
KERNEL(attention_f32, 128, AttentionArguments<float>, attention_in_f32)

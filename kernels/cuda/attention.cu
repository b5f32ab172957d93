// out = softmax(scale * q * k^T + bias) * v for each head, 64 keys at a time, without ever holding the scores
// (Dao 2023). Operands are [batch][positions][heads * size], and keys may have fewer heads than queries.
//
// A block of four warps owns 64 queries, whose fragments stay in registers. V is fetched while the scores are
// computed, and the next K while V is used. A kernel has room for heads of ROOM, in at most 42 KiB of shared memory.
// A larger head, such as the VAE's 512, is cut into slices: the scores are summed over them, and each slice of the
// output has a block of its own, which computes the scores again.
//
// Any sizes. Needs sm_80. Reference: `ops::reference::attention`.
#include "common.cuh"

constexpr float MASKED = -1e30f;

template <class T> struct Attention {
    T* out;
    const T *q, *k, *v, *bias;
    int queries, keys, heads, key_heads, size, causal;
    float scale;
    i64 first_block;  // along x, where a launch is cut into slices

    // A block's head is blockIdx.y, counted through the batch.
    DEVICE i64 query_start() const { return ((i64)(blockIdx.y / heads) * queries * heads + blockIdx.y % heads) * size; }
    DEVICE i64 key_start() const { return ((i64)(blockIdx.y / heads) * keys * key_heads + blockIdx.y % heads / (heads / key_heads)) * size; }

    // A product of query and key as a power of two.
    DEVICE float score(float product, int query, int key) const {
        if (key >= keys || (causal && key > query)) return MASKED;
        const float term = bias && query < queries ? widen(bias[((i64)(blockIdx.y % heads) * queries + query) * keys + key]) : 0.f;
        return (product * scale + term) * LOG2_E;
    }
};

// Rows `first` to `first + 63` of `count`, from `column` on. The rest of the tile is zeros.
template <int ROOM, class T> DEVICE void fetch_rows(T* tile, const T* head, int stride, int first, int count, int column, int size, const T* anywhere) {
    _Pragma("unroll 1") for (int i = threadIdx.x; i < 8 * ROOM; i += 128) {
        const int row = i / (ROOM / 8), at = i % (ROOM / 8) * 8;
        fetch8(tile + row * (ROOM + 8) + at, head + (i64)(first + row) * stride + column + at, first + row < count ? size - column - at : 0, anywhere);
    }
    commit_copies();
}

template <class T> DEVICE u32 pack_pair(float low, float high) {
    T a, b;
    narrow(low, a), narrow(high, b);
    return a.bits | (u32)b.bits << 16;
}

template <int ROOM, class T> DEVICE void attention(const Attention<T>& p) {
    // The 16 bytes of padding put ldmatrix's eight rows in different banks.
    constexpr int STRIDE = ROOM + 8;
    SHARED T key_tile[64 * STRIDE], value_tile[64 * STRIDE];
    const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * 16, slices = gridDim.z;
    const int first_query = (p.first_block + blockIdx.x) * 64, query = first_query + warp_row + lane / 4;
    const int query_stride = p.heads * p.size, key_stride = p.key_heads * p.size;
    const int visible = p.causal ? min(p.keys, first_query + 64) : p.keys;
    const T *q = p.q + p.query_start(), *k = p.k + p.key_start(), *v = p.v + p.key_start();

    // A lane has two queries, 8 apart, and two neighbouring columns in each eight.
    u32 queries[ROOM / 16][4];
    float sums[ROOM / 8][4] = {}, peak[2] = {MASKED, MASKED}, total[2] = {};
    for (int first = 0; first < visible; first += 64) {
        float scores[8][4] = {};
        for (int slice = 0; slice < slices; slice++) {
            if (first == 0 || slices > 1) {
                __syncthreads();
                fetch_rows<ROOM>(value_tile, q, query_stride, first_query, p.queries, slice * ROOM, p.size, p.q);
                fetch_rows<ROOM>(key_tile, k, key_stride, first, p.keys, slice * ROOM, p.size, p.q);
                await_copies<0>();
                __syncthreads();
                UNROLL for (int d = 0; d < ROOM / 16; d++) load_matrices(queries[d], value_tile + (warp_row + lane % 16) * STRIDE + 16 * d + lane / 16 * 8);
            }
            await_copies<0>();
            __syncthreads();
            if (slice == slices - 1) fetch_rows<ROOM>(value_tile, v, key_stride, first, p.keys, blockIdx.z * ROOM, p.size, p.q);
            UNROLL for (int d = 0; d < ROOM / 16; d++) {
                UNROLL for (int j = 0; j < 4; j++) {
                    u32 b[4];
                    load_matrices(b, key_tile + (16 * j + lane / 16 * 8 + lane % 8) * STRIDE + 16 * d + lane / 8 % 2 * 8);
                    mma(T(), scores[2 * j], queries[d], b[0], b[1]);
                    mma(T(), scores[2 * j + 1], queries[d], b[2], b[3]);
                }
            }
        }
        await_copies<0>();
        __syncthreads();
        if (slices == 1 && first + 64 < visible) fetch_rows<ROOM>(key_tile, k, key_stride, first + 64, p.keys, 0, p.size, p.q);

        if (p.bias || p.causal || first + 64 > p.keys) {
            UNROLL for (int j = 0; j < 32; j++) scores[j / 4][j % 4] = p.score(scores[j / 4][j % 4], query + j % 4 / 2 * 8, first + j / 4 * 8 + lane % 4 * 2 + j % 2);
        } else {
            UNROLL for (int j = 0; j < 32; j++) scores[j / 4][j % 4] *= p.scale * LOG2_E;
        }
        UNROLL for (int row = 0; row < 2; row++) {
            float highest = peak[row];
            UNROLL for (int j = 0; j < 16; j++) highest = fmaxf(highest, scores[j / 2][2 * row + j % 2]);
            UNROLL for (int mask = 1; mask < 4; mask *= 2) highest = fmaxf(highest, swap_lanes(highest, mask));
            const float fade = fast_exp2(peak[row] - highest);
            peak[row] = highest, total[row] *= fade;
            UNROLL for (int j = 0; j < 16; j++) total[row] += scores[j / 2][2 * row + j % 2] = fast_exp2(scores[j / 2][2 * row + j % 2] - highest);
            UNROLL for (int j = 0; j < ROOM / 4; j++) sums[j / 2][2 * row + j % 2] *= fade;
        }

        // Two eights of scores, as mma leaves them, are its next left operand.
        UNROLL for (int j = 0; j < 4; j++) {
            u32 weights[4], b[4];
            UNROLL for (int i = 0; i < 4; i++) weights[i] = pack_pair<T>(scores[2 * j + i / 2][i % 2 * 2], scores[2 * j + i / 2][i % 2 * 2 + 1]);
            UNROLL for (int d = 0; d < ROOM / 16; d++) {
                load_matrices_transposed(b, value_tile + (16 * j + lane % 16) * STRIDE + 16 * d + lane / 16 * 8);
                mma(T(), sums[2 * d], weights, b[0], b[1]);
                mma(T(), sums[2 * d + 1], weights, b[2], b[3]);
            }
        }
    }

    UNROLL for (int row = 0; row < 2; row++) {
        UNROLL for (int mask = 1; mask < 4; mask *= 2) total[row] += swap_lanes(total[row], mask);
        T* out = p.out + p.query_start() + (i64)(query + 8 * row) * query_stride;
        const float factor = 1.f / total[row];
        UNROLL for (int j = 0; j < ROOM / 4; j++) {
            const int column = blockIdx.z * ROOM + j / 2 * 8 + lane % 4 * 2 + j % 2;
            if (query + 8 * row < p.queries && column < p.size) narrow(sums[j / 2][2 * row + j % 2] * factor, out[column]);
        }
    }
}

// The same in plain f32. A warp owns a query; each lane scores one key of 32, and then sums every 32nd column.
DEVICE void exact_attention(const Attention<float>& p) {
    SHARED float all_scores[4][32];
    const int lane = threadIdx.x % 32, query = (p.first_block + blockIdx.x) * 4 + threadIdx.x / 32, key_stride = p.key_heads * p.size;
    if (query >= p.queries) return;
    const i64 start = p.query_start() + (i64)query * p.heads * p.size;
    const float *k = p.k + p.key_start(), *v = p.v + p.key_start();
    float *scores = all_scores[threadIdx.x / 32], peak = MASKED, total = 0.f;
    for (int first = 0; first < p.keys; first += 32) {
        const int count = min(32, p.keys - first);
        float score = 0.f;
        for (int d = 0; d < p.size && lane < count; d++) score += p.q[start + d] * k[(i64)(first + lane) * key_stride + d];
        score = p.score(score, query, first + lane);
        float highest = fmaxf(peak, score);
        UNROLL for (int mask = 16; mask > 0; mask /= 2) highest = fmaxf(highest, swap_lanes(highest, mask));
        const float fade = exp2f(peak - highest);
        scores[lane] = exp2f(score - highest);
        peak = highest, total = total * fade + warp_sum(scores[lane]);
        __syncwarp();
        for (int d = lane; d < p.size; d += 32) {
            float sum = first ? p.out[start + d] * fade : 0.f;
            for (int j = 0; j < count; j++) sum += scores[j] * v[(i64)(first + j) * key_stride + d];
            p.out[start + d] = first + 32 < p.keys ? sum : sum / total;
        }
        __syncwarp();
    }
}

#define ATTENTIONS(ROOM) \
    KERNEL(attention_##ROOM##_f16, 128, Attention<f16>, attention<ROOM>) \
    KERNEL(attention_##ROOM##_bf16, 128, Attention<bf16>, attention<ROOM>)
ATTENTIONS(48)
ATTENTIONS(64)
ATTENTIONS(80)
ATTENTIONS(128)
ATTENTIONS(160)
KERNEL(attention_f32, 128, Attention<float>, exact_attention)

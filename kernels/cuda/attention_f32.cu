// Attention in plain f32, for any sizes. A warp owns a query. Each lane scores one key of 32, and
// then sums every 32nd column, in `out` itself.
#include "attention_problem.cuh"

DEVICE void attention_in_f32(const AttentionArguments<float>& a, int first_block) {
    const AttentionParams& p = a.p;
    const int lane = lane_id();
    const int query = (first_block + blockIdx.x) * 4 + warp_id();
    if (query >= p.queries) return;
    const i64 row = a.item() * p.queries + query;
    const float* q = a.query.at(row, a.head() * p.head_dim);
    float* out = a.out.at(row, a.head() * p.head_dim);
    const Head<float> keys = a.kv_head(a.key);
    const Head<float> values = a.kv_head(a.value);

    const u32 weights = 128 * warp_id();
    const i64 mask_row = a.mask_row();
    float row_max = MASKED;
    float row_sum = 0.f;
    for (int first_key = 0; first_key < p.keys; first_key += 32) {
        const int count = min(32, p.keys - first_key);
        float dot = 0.f;
        if (lane < count) {
            const float* k = keys.data + (i64)(first_key + lane) * keys.row_stride;
            for (int d = 0; d < p.head_dim; d++) dot += q[d] * k[d];
        }
        const float score = a.score(dot, mask_row, query, first_key + lane);
        float new_max = fmaxf(row_max, score);
        UNROLL for (int mask = 16; mask > 0; mask /= 2) {
            new_max = fmaxf(new_max, shuffle_xor(new_max, mask));
        }
        const float correction = exp2f(row_max - new_max);
        const float weight = exp2f(score - new_max);
        store_shared(weights + 4 * lane, weight);
        row_max = new_max;
        row_sum = row_sum * correction + warp_sum(weight);
        __syncwarp();
        const bool is_last = first_key + 32 >= p.keys;
        for (int d = lane; d < p.head_dim; d += 32) {
            float sum = first_key == 0 ? 0.f : out[d] * correction;
            for (int j = 0; j < count; j++) {
                const float value = values.data[(i64)(first_key + j) * values.row_stride + d];
                sum += load_shared<float>(weights + 4 * j) * value;
            }
            out[d] = is_last ? sum / row_sum : sum;
        }
        __syncwarp();
    }
}

TURING_KERNEL(attention_f32, 128, 1, AttentionArguments<float>, attention_in_f32)

// The online softmax (Milakov and Gimelshein 2018) on the accumulators of 16 queries. A lane has
// two of those, 8 apart, and two neighbouring columns of every 8.
#pragma once
#include "attention_problem.cuh"

template <int N> DEVICE void mask_keys_from(float (&scores)[N][4], int end) {
    const int own_end = end - lane_id() % 4 * 2;
    UNROLL for (int j = 0; j < 4 * N; j++) {
        if (j / 4 * 8 + j % 2 >= own_end) scores[j / 4][j % 4] = MASKED;
    }
}

// Two fragments of weights, as an MMA leaves them, are the next one's left operand.
template <class T, int N>
DEVICE void pack_weights(u32 (&to)[4], const float (&weights)[N][4], int first) {
    UNROLL for (int i = 0; i < 4; i++) {
        const float* pair = &weights[first + i / 2][i % 2 * 2];
        to[i] = pack_pair(T(), pair[0], pair[1]);
    }
}

struct OnlineSoftmax {
    float highest[2] = {MASKED, MASKED};
    float total[2] = {};
    float correction[2];

    // Turns scores into weights relative to the highest so far. `scale` gives powers of two.
    template <int N> DEVICE void weigh(float (&scores)[N][4], float scale) {
        UNROLL for (int row = 0; row < 2; row++) {
            // The even and the odd columns are taken apart, which halves each chain of latencies.
            float tops[2] = {highest[row], scores[0][2 * row + 1]};
            UNROLL for (int j = 0; j < 2 * N; j++) {
                if (j != 1) tops[j % 2] = fmaxf(tops[j % 2], scores[j / 2][2 * row + j % 2]);
            }
            float top = fmaxf(tops[0], tops[1]);
            UNROLL for (int mask = 1; mask < 4; mask *= 2) top = fmaxf(top, shuffle_xor(top, mask));
            correction[row] = fast_exp2((highest[row] - top) * scale);
            highest[row] = top;
        }
        UNROLL for (int row = 0; row < 2; row++) total[row] *= correction[row];
        UNROLL for (int j = 0; j < 4 * N; j++) {
            const int row = j % 4 / 2;
            float& score = scores[j / 4][j % 4];
            score = fast_exp2(fmaf(score, scale, -highest[row] * scale));
            total[row] += score;
        }
    }

    // Makes the earlier sums match the last weights.
    template <int N> DEVICE void rescale(float (&sums)[N][4]) const {
        UNROLL for (int j = 0; j < 4 * N; j++) sums[j / 4][j % 4] *= correction[j % 4 / 2];
    }

    // Calls `store(query, column, first, second)` for each two neighbours of the result.
    template <int N, class F> DEVICE void each_result(const float (&sums)[N][4], F store) const {
        UNROLL for (int row = 0; row < 2; row++) {
            float sum = total[row];
            UNROLL for (int mask = 1; mask < 4; mask *= 2) sum += shuffle_xor(sum, mask);
            const float factor = 1.f / sum;
            UNROLL for (int j = 0; j < N; j++) {
                const float* pair = &sums[j][2 * row];
                store(8 * row + lane_id() / 4, 8 * j + lane_id() % 4 * 2, pair[0] * factor,
                      pair[1] * factor);
            }
        }
    }
};

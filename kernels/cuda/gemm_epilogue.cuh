// From a warp's accumulators to `out`. A lane holds pairs from all over a fragment, so they go
// through shared memory, 16 rows at a time, and the epilogue works on vectors.
#pragma once
#include "gemm_problem.cuh"

// The rows of a broadcast operand for some rows of the result.
template <int COUNT>
DEVICE void broadcast_rows(int (&to)[COUNT], const int (&rows)[COUNT], int repeat) {
    UNROLL for (int i = 0; i < COUNT; i++) to[i] = rows[i];
    if (repeat == 1) return;
    UNROLL for (int i = 0; i < COUNT; i++) to[i] = (u32)rows[i] / (u32)repeat;
}

// The epilogue for aligned tensors, on all of a lane's vectors at once, so that their loads are in
// flight together. Vectors outside `out` read its last row or columns, and store nothing.
template <int COUNT, class T>
DEVICE void store_vectors(const GemmArguments<T>& a, Float8 (&y)[COUNT], int (&rows)[COUNT],
                          int (&columns)[COUNT]) {
    const GemmParams& p = a.p;
    bool is_inside[COUNT];
    UNROLL for (int i = 0; i < COUNT; i++) {
        is_inside[i] = rows[i] < p.rows && columns[i] < p.columns;
    }
    if (p.split_k > 1) {
        UNROLL for (int i = 0; i < COUNT; i++) {
            if (is_inside[i]) {
                store_aligned(a.partial_sums_at(blockIdx.y, rows[i], columns[i]), y[i]);
            }
        }
        return;
    }
    UNROLL for (int i = 0; i < COUNT; i++) {
        rows[i] = min(rows[i], p.rows - 1);
        columns[i] = p.first_column + min(columns[i], p.columns - 8);
    }
    if (p.epilogue.has_bias) {
        UNROLL for (int i = 0; i < COUNT; i++) {
            add(y[i], load_aligned(a.epilogue.bias + columns[i]));
        }
    }
    if (p.epilogue.activation != NONE) {
        // The vectors take turns in the first place, which keeps one copy of the activations.
        NO_UNROLL for (int turn = 0; turn < COUNT; turn++) {
            Float8 first = y[0];
            activate(first, p.epilogue.activation);
            UNROLL for (int i = 1; i < COUNT; i++) y[i - 1] = y[i];
            y[COUNT - 1] = first;
        }
    }
    int operand_rows[COUNT];
    Float8 operand[COUNT];
    if (p.epilogue.gate_repeat) {
        broadcast_rows(operand_rows, rows, p.epilogue.gate_repeat);
        a.epilogue.gate.gather(operand, operand_rows, columns);
        UNROLL for (int i = 0; i < COUNT; i++) multiply(y[i], operand[i]);
    }
    if (p.epilogue.residual_repeat) {
        broadcast_rows(operand_rows, rows, p.epilogue.residual_repeat);
        a.epilogue.residual.gather(operand, operand_rows, columns);
        UNROLL for (int i = 0; i < COUNT; i++) add(y[i], operand[i]);
    }
    UNROLL for (int i = 0; i < COUNT; i++) {
        if (is_inside[i]) a.epilogue.out.store_aligned(rows[i], columns[i], y[i]);
    }
}

// Multiplies fragments by the weight's own scales, which an fp8 checkpoint may have.
template <int M, int N, class T>
DEVICE void apply_scales(const GemmArguments<T>& a, float (&sums)[M][N][4], int first_column) {
    if (a.p.scale_count == 0) return;
    UNROLL for (int j = 0; j < 2 * N; j++) {
        const int column = first_column + j / 2 * 8 + lane_id() % 4 * 2 + j % 2;
        const float scale = a.scales[min(column, a.p.scale_count - 1)];
        UNROLL for (int i = 0; i < 2 * M; i++) sums[i / 2][j / 2][i % 2 * 2 + j % 2] *= scale;
    }
}

// Stores a warp's M x N fragments of 16x8, WIDTH columns at a time. Shared memory must be free.
template <int WIDTH, bool ALIGNED, int M, int N, class T>
DEVICE void store_fragments(const GemmArguments<T>& a, const float (&sums)[M][N][4], int first_row,
                            int first_column) {
    constexpr int FRAGMENTS = WIDTH / 8;
    constexpr int PASSES_PER_ROW = N / FRAGMENTS;
    constexpr int VECTORS = WIDTH / 16;
    constexpr int STRIDE = 4 * (WIDTH + 8);
    const u32 lane = lane_id();
    const u32 staging = warp_id() * 16 * STRIDE;
    // One copy of the epilogue serves every pass, and only the choice of registers is unrolled.
    NO_UNROLL for (u32 pass = 0; pass < M * PASSES_PER_ROW; pass++) {
        UNROLL for (int own = 0; own < M * PASSES_PER_ROW; own++) {
            if (own != pass) continue;
            UNROLL for (int j = 0; j < 2 * FRAGMENTS; j++) {
                const int fragment = own % PASSES_PER_ROW * FRAGMENTS + j / 2;
                const float* pair = &sums[own / PASSES_PER_ROW][fragment][j % 2 * 2];
                const u32 offset = (lane / 4 + j % 2 * 8) * STRIDE + j / 2 * 32 + lane % 4 * 8;
                store_shared(staging + offset, Float2{pair[0], pair[1]});
            }
        }
        __syncwarp();
        const int row = first_row + pass / PASSES_PER_ROW * 16;
        const int column = first_column + pass % PASSES_PER_ROW * WIDTH;
        const auto vector_at = [&](u32 index) {
            const u32 offset = index / FRAGMENTS * STRIDE + index % FRAGMENTS * 32;
            return load_shared<Float8>(staging + offset);
        };
        if constexpr (ALIGNED) {
            Float8 y[VECTORS];
            int rows[VECTORS], columns[VECTORS];
            UNROLL for (int i = 0; i < VECTORS; i++) {
                const u32 index = lane + 32 * i;
                y[i] = vector_at(index);
                rows[i] = row + index / FRAGMENTS;
                columns[i] = column + index % FRAGMENTS * 8;
            }
            store_vectors(a, y, rows, columns);
        } else {
            NO_UNROLL for (u32 index = lane; index < 32 * VECTORS; index += 32) {
                a.store(vector_at(index), row + index / FRAGMENTS, column + index % FRAGMENTS * 8);
            }
        }
        __syncwarp();
    }
}

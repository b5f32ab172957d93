// From a warp's accumulators to `out`. A lane holds pairs from all over a fragment, so they go
// through shared memory, 16 rows at a time, and the epilogue works on vectors.
#pragma once
#include "gemm_problem.cuh"

// The row of a broadcast operand for a row of the result.
DEVICE int broadcast_row(u32 row, u32 repeat) { return repeat == 1 ? row : row / repeat; }

// Brings the gate and the residual for 16 rows of a tile into L2, well before the epilogue.
template <class T>
DEVICE void prefetch_operands(const GemmArguments<T>& a, int first_row, int first_column,
                              int columns) {
    const GemmParams& p = a.p;
    const int row = first_row + lane_id() / 2;
    if (p.split_k > 1 || row >= p.rows) return;
    const int end = p.first_column + min(first_column + columns, p.columns);
    const int start = p.first_column + first_column + lane_id() % 2 * 32;
    NO_UNROLL for (int column = start; column < end; column += 64) {
        if (p.epilogue.gate_repeat == 1) prefetch_to_l2(a.epilogue.gate.address(row, column));
        if (p.epilogue.residual_repeat == 1) {
            prefetch_to_l2(a.epilogue.residual.address(row, column));
        }
    }
}

// The epilogue for aligned tensors, on a lane's vectors at one column of rows that are ROW_STEP
// apart. All its loads are in flight together. Vectors outside `out` read its last row or columns,
// and store nothing.
template <int ROW_STEP, int COUNT, class T>
DEVICE void store_vectors(const GemmArguments<T>& a, Float8 (&y)[COUNT], int first_row,
                          int own_column) {
    const GemmParams& p = a.p;
    const Epilogue<T>& epilogue = a.epilogue;
    const auto row = [&](int i) { return first_row + i * ROW_STEP; };
    const auto is_inside = [&](int i) { return row(i) < p.rows && own_column < p.columns; };
    if (p.split_k > 1) {
        UNROLL for (int i = 0; i < COUNT; i++) {
            if (is_inside(i)) {
                store_aligned(a.partial_sums_at(blockIdx.y, row(i), own_column), y[i]);
            }
        }
        return;
    }
    const int column = p.first_column + min(own_column, p.columns - 8);
    const auto fetch = [&](Bytes16 (&raw)[COUNT][2], const Tensor<T>& operand, int repeat) {
        UNROLL for (int i = 0; i < COUNT; i++) {
            operand.fetch(raw[i], broadcast_row(min(row(i), p.rows - 1), repeat), column);
        }
    };
    Bytes16 gate[COUNT][2] = {}, residual[COUNT][2] = {};
    if (p.epilogue.gate_repeat) fetch(gate, epilogue.gate, p.epilogue.gate_repeat);
    if (p.epilogue.residual_repeat) fetch(residual, epilogue.residual, p.epilogue.residual_repeat);
    if (p.epilogue.has_bias) {
        const Float8 bias = load_aligned(epilogue.bias + column);
        UNROLL for (int i = 0; i < COUNT; i++) add(y[i], bias);
    }
    activate((float(&)[8 * COUNT])y, p.epilogue.activation);
    if (p.epilogue.gate_repeat) {
        UNROLL for (int i = 0; i < COUNT; i++) multiply(y[i], epilogue.gate.unpack(gate[i]));
    }
    if (p.epilogue.residual_repeat) {
        UNROLL for (int i = 0; i < COUNT; i++) add(y[i], epilogue.residual.unpack(residual[i]));
    }
    UNROLL for (int i = 0; i < COUNT; i++) {
        if (is_inside(i)) epilogue.out.store_aligned(row(i), column, y[i]);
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

// A warp's shared memory, for 16 padded rows.
template <int WIDTH> constexpr u32 staging_bytes = 16 * 4 * (WIDTH + 8);

// Stores a warp's M x N fragments of 16x8, WIDTH columns at a time, through its shared memory at
// `staging`. The M start ROW_STEP rows apart.
template <int WIDTH, bool ALIGNED, int ROW_STEP, int M, int N, class T>
DEVICE void store_fragments(const GemmArguments<T>& a, const float (&sums)[M][N][4], int first_row,
                            int first_column, u32 staging) {
    constexpr int FRAGMENTS = WIDTH / 8;
    constexpr int PASSES_PER_ROW = N / FRAGMENTS;
    constexpr int VECTORS = WIDTH / 16;
    constexpr int STRIDE = staging_bytes<WIDTH> / 16;
    const u32 lane = lane_id();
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
        const int row = first_row + pass / PASSES_PER_ROW * ROW_STEP;
        const int column = first_column + pass % PASSES_PER_ROW * WIDTH;
        const auto vector_at = [&](u32 index) {
            const u32 offset = index / FRAGMENTS * STRIDE + index % FRAGMENTS * 32;
            return load_shared<Float8>(staging + offset);
        };
        if constexpr (ALIGNED) {
            Float8 y[VECTORS];
            UNROLL for (int i = 0; i < VECTORS; i++) y[i] = vector_at(lane + 32 * i);
            store_vectors<32 / FRAGMENTS>(a, y, row + lane / FRAGMENTS,
                                          column + lane % FRAGMENTS * 8);
        } else {
            NO_UNROLL for (u32 index = lane; index < 32 * VECTORS; index += 32) {
                a.store(vector_at(index), row + index / FRAGMENTS, column + index % FRAGMENTS * 8);
            }
        }
        __syncwarp();
    }
}

// The same for adjacent rows, once the whole block has done with shared memory.
template <int WIDTH, bool ALIGNED, int M, int N, class T>
DEVICE void store_fragments(const GemmArguments<T>& a, const float (&sums)[M][N][4], int first_row,
                            int first_column) {
    store_fragments<WIDTH, ALIGNED, 16>(a, sums, first_row, first_column,
                                        warp_id() * staging_bytes<WIDTH>);
}

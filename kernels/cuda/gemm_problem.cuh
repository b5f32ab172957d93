// What every GEMM kernel computes: out = epilogue(x * w^T). That is a linear layer, or a 2-D or 3-D
// convolution as an implicit GEMM on channels-last data, with its padding, stride and upsampling
// folded into where x is read. w is as repack.cu leaves it, or fp8 or quantized blocks as they are
// stored. Reference: `ops::reference`.
//
// A block owns a tile of `out`, and walks k one tap at a time, in steps. With split-K, blocks leave
// f32 partial sums for `split_k_reduce`, which adds them in a fixed order.
#pragma once
#include "encodings.cuh"

struct ConvAxis {
    int input, output, kernel, stride, padding, upsample, circular, is_unrolled;

    // Where the window of output `index` starts, after any upsampling.
    DEVICE int window(int index) const { return index * stride - padding; }

    // The input index under `position`. It is `input` or more in zero padding.
    DEVICE u32 source(int position) const {
        int index = position >> upsample;
        if (circular) {
            NO_UNROLL while ((u32)index >= (u32)input) index += index < 0 ? input : -input;
        }
        return index;
    }
};

struct GemmParams {
    EpilogueParams epilogue;
    int rows, channels, taps, split_k, first_column, columns, encoding, scale_count;
    ConvAxis time, y, x;
};

template <class T> struct GemmArguments {
    Epilogue<T> epilogue;
    Tensor<T> x;
    const void* weight;
    const float* scales;
    // Split-K's [split_k][rows][padded columns], or the quantized x.
    float* workspace;
    GemmParams p;
    int stages, unused;

    DEVICE int depth() const { return p.taps * padded8(p.channels); }

    DEVICE float* partial_sums_at(i64 split, int row, int column) const {
        return workspace + (split * p.rows + row) * padded8(p.columns) + column;
    }

    DEVICE void store_result(const Float8& sums, int row, int column) const {
        epilogue.store(p.epilogue, sums, row, p.first_column + column, p.columns - column);
    }

    // Up to eight sums of a row, at any alignment.
    DEVICE void store(const Float8& sums, int row, int column) const {
        if (row >= p.rows || column >= p.columns) return;
        if (p.split_k == 1) {
            store_result(sums, row, column);
        } else {
            store_aligned(partial_sums_at(blockIdx.y, row, column), sums);
        }
    }
};

// Where a block's tile of `out` starts. Blocks go down bands of eight tiles, so that those that run
// together find each other's operands in L2.
struct TileOrigin {
    int row, column;

    DEVICE TileOrigin(const GemmParams& p, u32 block, int tile_rows, int tile_columns) {
        const u32 band_blocks = 8 * div_ceil(p.columns, tile_columns);
        const u32 first = block / band_blocks * 8;
        const u32 height = min(8u, div_ceil(p.rows, tile_rows) - first);
        row = (first + block % band_blocks % height) * tile_rows;
        column = block % band_blocks / height * tile_columns;
    }
};

// A block's position along k, in steps of DEPTH channels. No step spans two taps, and blockIdx.y is
// the split. It advances without a division.
template <int DEPTH> struct Cursor {
    int steps_left;
    int channel;
    // Where the tap starts in a row of the weight.
    int tap_start;
    int t, y, x;

    DEVICE explicit Cursor(const GemmParams& p) {
        const u32 steps_per_tap = div_ceil(p.channels, DEPTH);
        const u32 steps = steps_per_tap * p.taps;
        const u32 first = steps * blockIdx.y / p.split_k;
        const u32 tap = first / steps_per_tap;
        steps_left = steps * (blockIdx.y + 1) / p.split_k - first;
        channel = first % steps_per_tap * DEPTH;
        tap_start = tap * padded8(p.channels);
        x = tap % p.x.kernel;
        y = tap / p.x.kernel % p.y.kernel;
        t = tap / p.x.kernel / p.y.kernel;
    }

    // The channels that are left of the tap, from `offset` within this step on.
    DEVICE int channels_left(const GemmParams& p, int offset) const {
        return steps_left > 0 ? p.channels - channel - offset : 0;
    }

    // Returns whether the next step is in another tap.
    DEVICE bool advance(const GemmParams& p) {
        steps_left--;
        channel += DEPTH;
        if (channel < p.channels) return false;
        channel = 0;
        tap_start += padded8(p.channels);
        if (++x < p.x.kernel) return true;
        x = 0;
        if (++y < p.y.kernel) return true;
        y = 0;
        t++;
        return true;
    }
};

// One row of the implicit matrix: the window of x that an output position sees.
struct Window {
    // The first frame of its batch item, or -1 past the last row.
    int first_frame;
    int t, y, x;

    DEVICE static Window of(const GemmParams& p, u32 row) {
        const u32 line = row / p.x.output;
        const u32 frame = line / p.y.output;
        return {
            row < p.rows ? (int)(frame / p.time.output * p.time.input) : -1,
            p.time.window(frame % p.time.output),
            p.y.window(line % p.y.output),
            p.x.window(row % p.x.output),
        };
    }

    // The row of x under the cursor's tap, or -1 where that is zeros.
    template <int DEPTH> DEVICE int pixel(const GemmParams& p, const Cursor<DEPTH>& tap) const {
        const u32 source_t = p.time.source(t + tap.t);
        const u32 source_y = p.y.source(y + tap.y);
        const u32 source_x = p.x.source(x + tap.x);
        const bool is_inside = first_frame >= 0 && source_t < (u32)p.time.input &&
                               source_y < (u32)p.y.input && source_x < (u32)p.x.input;
        const u32 index = ((first_frame + source_t) * p.y.input + source_y) * p.x.input + source_x;
        return is_inside ? (int)index : -1;
    }
};

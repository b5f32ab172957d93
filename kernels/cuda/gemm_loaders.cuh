// How a GEMM's operands get from global memory into one stage of shared memory.
#pragma once
#include "gemm_problem.cuh"

// The offset of 16-byte vector `index` in a tile whose rows have 64 or 128 bytes. The swizzle puts
// ldmatrix's eight rows in different banks, and for 128 bytes it is the one that wgmma expects.
template <int ROW_BYTES> DEVICE u32 swizzled(u32 row, u32 index) {
    return row * ROW_BYTES + (index ^ (ROW_BYTES == 128 ? row % 8 : row / 2 % 4)) * 16;
}

// A block's tile of `out`, and its step along k. A stage holds x's tile and then the weight's.
template <int ROWS_, int COLUMNS_, int DEPTH_, int THREADS_> struct TileShape {
    static constexpr int ROWS = ROWS_;
    static constexpr int COLUMNS = COLUMNS_;
    static constexpr int DEPTH = DEPTH_;
    static constexpr int THREADS = THREADS_;
    static constexpr int ROW_BYTES = 2 * DEPTH;
    static constexpr int WEIGHT_OFFSET = ROWS * ROW_BYTES;
    static constexpr int STAGE_BYTES = (ROWS + COLUMNS) * ROW_BYTES;
    // Each thread fetches one vector from every PASS_ROWS-th row of each operand.
    static constexpr int PASS_ROWS = THREADS / (DEPTH / 8);
    static constexpr int X_PASSES = ROWS / PASS_ROWS;
    static constexpr int WEIGHT_PASSES = (COLUMNS + PASS_ROWS - 1) / PASS_ROWS;

    DEVICE static int own_row() { return threadIdx.x / (DEPTH / 8); }
    DEVICE static int own_channel() { return threadIdx.x % (DEPTH / 8) * 8; }

    DEVICE static u32 own_offset(int pass) {
        return swizzled<ROW_BYTES>(own_row(), own_channel() / 8) + pass * PASS_ROWS * ROW_BYTES;
    }

    DEVICE static bool has_weight_row(int pass) {
        return (pass + 1) * PASS_ROWS <= COLUMNS || own_row() + pass * PASS_ROWS < COLUMNS;
    }
};

// The addresses that a thread fetches. They are worked out once for each tap, and a step only adds
// to them.
template <class Shape, class T> struct Operands {
    const GemmArguments<T>& a;
    Cursor<Shape::DEPTH> cursor;
    // The lanes that fetch the same rows keep one pass's window each.
    Window window;
    int first_weight_row;
    const T* x[Shape::X_PASSES];
    // A bit for each pass whose row is not zeros.
    u32 x_mask;
    i64 first_weight_index;

    DEVICE Operands(const GemmArguments<T>& a, const TileOrigin& origin)
        : a(a), cursor(a.p), first_weight_row(origin.column + Shape::own_row()) {
        static_assert(Shape::DEPTH / 8 % Shape::X_PASSES == 0);
        const int pass = threadIdx.x % Shape::X_PASSES;
        window = Window::of(a.p, origin.row + Shape::own_row() + pass * Shape::PASS_ROWS);
        start_tap();
    }

    DEVICE void start_tap() {
        const int channel = cursor.channel + Shape::own_channel();
        const int own_pixel = window.pixel(a.p, cursor);
        const int first_lane = lane_id() / Shape::X_PASSES * Shape::X_PASSES;
        x_mask = 0;
        UNROLL for (int pass = 0; pass < Shape::X_PASSES; pass++) {
            const int pixel = shuffle(own_pixel, first_lane + pass);
            x[pass] = a.x.at(max(pixel, 0), channel);
            x_mask |= (pixel >= 0) << pass;
        }
        first_weight_index = (i64)first_weight_row * a.depth() + cursor.tap_start + channel;
    }

    DEVICE void advance() {
        UNROLL for (int pass = 0; pass < Shape::X_PASSES; pass++) x[pass] += Shape::DEPTH;
        first_weight_index += Shape::DEPTH;
        if (cursor.advance(a.p)) start_tap();
    }

    DEVICE int channels_left() const { return cursor.channels_left(a.p, Shape::own_channel()); }
    DEVICE bool has_x(int pass) const { return (x_mask >> pass & 1) && channels_left() > 0; }

    DEVICE bool has_weight(int pass) const {
        return first_weight_row < a.p.columns - pass * Shape::PASS_ROWS && channels_left() > 0;
    }

    DEVICE i64 weight_index(int pass) const {
        return first_weight_index + (i64)a.depth() * (pass * Shape::PASS_ROWS);
    }
};

// cp.async straight into shared memory, for aligned x and a weight in T.
template <class Shape, class T> struct AsyncLoader : Operands<Shape, T> {
    using Operands<Shape, T>::Operands;

    // Starts the next step's copies. Past the last step they are zeros.
    DEVICE void fetch(u32 stage) {
        UNROLL for (int pass = 0; pass < Shape::X_PASSES; pass++) {
            cp_async(stage + Shape::own_offset(pass), this->x[pass], this->has_x(pass));
        }
        UNROLL for (int pass = 0; pass < Shape::WEIGHT_PASSES; pass++) {
            if (!Shape::has_weight_row(pass)) continue;
            const T* from = (const T*)this->a.weight + this->weight_index(pass);
            const u32 to = stage + Shape::WEIGHT_OFFSET + Shape::own_offset(pass);
            cp_async(to, from, this->has_weight(pass));
        }
        cp_async_commit();
    }
};

// Through registers, for Turing, for any encoding, and unless ALIGNED for any x. A step's loads are
// in flight while the step before it is multiplied.
template <class Shape, class T, bool ALIGNED> struct StagedLoader : Operands<Shape, T> {
    using Operands<Shape, T>::Operands;

    Bytes16 held_x[Shape::X_PASSES];
    // Eight values in T, or eight fp8 codes.
    Bytes16 held_weights[Shape::WEIGHT_PASSES];

    DEVICE bool is_fp8() const {
        return this->a.p.encoding == F8_E4M3 || this->a.p.encoding == F8_E5M2;
    }

    DEVICE void load() {
        UNROLL for (int pass = 0; pass < Shape::X_PASSES; pass++) {
            held_x[pass] = {};
            if (!this->has_x(pass)) continue;
            held_x[pass] = ALIGNED ? *(const Bytes16*)this->x[pass]
                                   : pack8<T>(load8(this->x[pass], this->channels_left()));
        }
        const GemmArguments<T>& a = this->a;
        UNROLL for (int pass = 0; pass < Shape::WEIGHT_PASSES; pass++) {
            held_weights[pass] = {};
            if (!this->has_weight(pass)) continue;
            const i64 index = this->weight_index(pass);
            if (a.p.encoding >= Q4_0) {
                held_weights[pass] = pack8<T>(dequantize_block8(a.p.encoding, a.weight, index));
            } else if (is_fp8()) {
                const u64 codes = *(const u64*)((const u8*)a.weight + index);
                held_weights[pass] = {{(u32)codes, (u32)(codes >> 32)}};
            } else {
                held_weights[pass] = *(const Bytes16*)((const T*)a.weight + index);
            }
        }
    }

    DEVICE void store(u32 stage) const {
        UNROLL for (int pass = 0; pass < Shape::X_PASSES; pass++) {
            store_shared(stage + Shape::own_offset(pass), held_x[pass]);
        }
        UNROLL for (int pass = 0; pass < Shape::WEIGHT_PASSES; pass++) {
            Bytes16 weights = held_weights[pass];
            if (is_fp8()) {
                weights = pack8<T>(fp8_to_float8(this->a.p.encoding, weights.words));
            }
            store_shared(stage + Shape::WEIGHT_OFFSET + Shape::own_offset(pass), weights);
        }
    }
};

// The ops that touch each value once: an epilogue by itself, strided copies, and RoPE. Any sizes.
// Reference: `ops::reference`.
#include "common.cuh"

struct ElementwiseParams {
    EpilogueParams epilogue;
    int rows, width;
};

template <class T> struct ElementwiseArguments {
    Epilogue<T> epilogue;
    Tensor<T> x;
    ElementwiseParams p;
};

template <class T> DEVICE void elementwise(const ElementwiseArguments<T>& a, int) {
    const int vectors = div_ceil(a.p.width, 8);
    const i64 row = global_thread() / vectors;
    if (row >= a.p.rows) return;
    const int column = global_thread() % vectors * 8;
    const int count = a.p.width - column;
    a.epilogue.store(a.p.epilogue, a.x.load8(row, column, count), row, column, count);
}

struct CopyAxis {
    int len, from_stride, to_stride, unused;
};

struct CopyParams {
    int width, runs, rank, zero;
    CopyAxis axes[8];
};

template <class T> struct CopyArguments {
    Tensor<T> out, from;
    CopyParams p;
};

// A thread copies eight values of one contiguous run, and casts them if the dtypes differ.
template <class T> DEVICE void copy(const CopyArguments<T>& a, int) {
    const int vectors = div_ceil(a.p.width, 8);
    if (global_thread() / vectors >= a.p.runs) return;
    int run = global_thread() / vectors;
    const int column = global_thread() % vectors * 8;
    i64 from = column;
    i64 to = column;
    UNROLL for (int axis = 0; axis < 8; axis++) {
        if (axis >= a.p.rank) break;
        const CopyAxis& loop = a.p.axes[axis];
        from += (i64)(run % loop.len) * loop.from_stride;
        to += (i64)(run % loop.len) * loop.to_stride;
        run /= loop.len;
    }
    const int count = a.p.width - column;
    a.out.store8(0, to, count, a.from.load8(0, from, a.p.zero ? 0 : count));
}

struct RopeParams {
    int rows, positions, heads, head_dim, half_split, unused;
};

template <class T> struct RopeArguments {
    Tensor<T> out, x, table;
    RopeParams p;
};

// A thread rotates one pair. A row of the table has the cosines, and then the sines.
template <class T> DEVICE void rope(const RopeArguments<T>& a, int) {
    const RopeParams& p = a.p;
    const int pairs = p.head_dim / 2;
    const i64 row = global_thread() / pairs / p.heads;
    if (row >= p.rows) return;
    const int head = global_thread() / pairs % p.heads;
    const int pair = global_thread() % pairs;
    const int first = head * p.head_dim + (p.half_split ? pair : 2 * pair);
    const int second = first + (p.half_split ? pairs : 1);
    const float cos = a.table.load(row % p.positions, pair);
    const float sin = a.table.load(row % p.positions, pairs + pair);
    const float x0 = a.x.load(row, first);
    const float x1 = a.x.load(row, second);
    a.out.store(row, first, x0 * cos - x1 * sin);
    a.out.store(row, second, x0 * sin + x1 * cos);
}

// The same for eight interleaved pairs, in heads of a multiple of 16.
template <class T> DEVICE void rope_vectors(const RopeArguments<T>& a, int) {
    const RopeParams& p = a.p;
    const int threads_per_row = p.heads * p.head_dim / 16;
    if (global_thread() / threads_per_row >= p.rows) return;
    const int row = global_thread() / threads_per_row;
    const int column = global_thread() % threads_per_row * 16;
    const int pair = column % p.head_dim / 2;
    const Float8 cos = a.table.load8(row % p.positions, pair, 8);
    const Float8 sin = a.table.load8(row % p.positions, p.head_dim / 2 + pair, 8);
    UNROLL for (int half = 0; half < 2; half++) {
        const Float8 x = a.x.load8(row, column + 8 * half, 8);
        Float8 y;
        UNROLL for (int i = 0; i < 8; i += 2) {
            const int angle = 4 * half + i / 2;
            y.v[i] = x.v[i] * cos.v[angle] - x.v[i + 1] * sin.v[angle];
            y.v[i + 1] = x.v[i] * sin.v[angle] + x.v[i + 1] * cos.v[angle];
        }
        a.out.store8(row, column + 8 * half, 8, y);
    }
}

KERNELS(elementwise, 256, ElementwiseArguments, elementwise)
KERNELS(copy, 256, CopyArguments, copy)
KERNELS(rope, 256, RopeArguments, rope)
KERNELS(rope_vectors, 256, RopeArguments, rope_vectors)

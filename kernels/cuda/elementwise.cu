// The operations that touch each value once. Any sizes. Reference: `ops::reference`.
#include "common.cuh"

// out = finish(x). With a `float` x it also brings the host's values in.
template <class T, class From> struct Elementwise {
    Finish<T> finish;
    const From* x;
    int rows;
};

template <class T, class From> DEVICE void elementwise(const Elementwise<T, From>& p) {
    const int width = p.finish.width, groups = groups_of_eight(width), column = thread_number() % groups * 8;
    const i64 row = thread_number() / groups;
    if (row < p.rows) p.finish.store(load8(p.x + row * width + column, width - column), row, column);
}

template <class T> using Same = Elementwise<T, T>;
template <class T> using FromHost = Elementwise<T, float>;
template <class T> using ToHost = Elementwise<float, T>;

// Rows of `width` between matrices of other widths, for joining and cutting tensors.
template <class T> struct Copy {
    T* to;
    const T* from;
    i64 rows, width, to_stride, from_stride;
};

template <class T> DEVICE void copy(const Copy<T>& p) {
    const i64 groups = (p.width + 7) / 8, row = thread_number() / groups, column = thread_number() % groups * 8;
    const int count = p.width - column < 8 ? p.width - column : 8;
    if (row < p.rows) store8(p.to + row * p.to_stride + column, count, load8(p.from + row * p.from_stride + column, count));
}

// A rotary embedding, with a thread for each pair. `turns` is [positions][cosines, then sines].
template <class T> struct Rope {
    T* out;
    const T *x, *turns;
    int rows, positions, heads, size, halves;
};

template <class T> DEVICE void rope(const Rope<T>& p) {
    const int half = p.size / 2, pair = thread_number() % half;
    const i64 head = thread_number() / half, row = head / p.heads;
    if (row >= p.rows) return;
    const i64 first = head * p.size + (p.halves ? pair : 2 * pair), second = first + (p.halves ? half : 1);
    const T* turn = p.turns + row % p.positions * p.size + pair;
    const float a = widen(p.x[first]), b = widen(p.x[second]), cos = widen(turn[0]), sin = widen(turn[half]);
    narrow(a * cos - b * sin, p.out[first]);
    narrow(a * sin + b * cos, p.out[second]);
}

KERNELS(elementwise, 256, Same, elementwise)
KERNELS(from_host, 256, FromHost, elementwise)
KERNELS(to_host, 256, ToHost, elementwise)
KERNELS(copy, 256, Copy, copy)
KERNELS(rope, 256, Rope, rope)

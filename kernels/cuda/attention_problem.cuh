// What every attention kernel computes: out = softmax(scale * q * k^T + mask) * v for each head,
// without ever holding all the scores. Operands are [batch][positions][heads * head_dim], and keys
// may have fewer heads than queries. Reference: `ops::reference`.
#pragma once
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

    // The mask's row for this head's first query.
    DEVICE i64 mask_row() const {
        return item() * p.mask_batch_stride + head() * p.mask_head_stride;
    }

    // A dot product of a query and a key as a score, in units of log2.
    DEVICE float score(float dot, i64 mask_row, int query_index, int key_index) const {
        if (key_index >= p.keys || (p.causal && key_index > query_index)) return MASKED;
        float term = 0.f;
        if (p.has_mask && query_index < p.queries) {
            const i64 row = mask_row + query_index * p.mask_query_stride;
            term = fmaxf(mask.load(row, key_index), MASKED);
        }
        return (dot * p.scale + term) * LOG2_E;
    }
};

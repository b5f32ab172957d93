// Flash attention on the tensor cores, after FlashAttention-2 (Dao 2023). A warp keeps its queries,
// scores and sums in registers. V is fetched while the scores are computed, and the next K while V
// is used.
#include "softmax.cuh"

// KEYS rows of COLUMNS in shared memory. The 16 bytes of padding put ldmatrix's eight rows in
// different banks.
template <int KEYS_, int COLUMNS, int THREADS, class T> struct KeyTile {
    static constexpr int KEYS = KEYS_;
    static constexpr int STRIDE = 2 * COLUMNS + 16;
    static constexpr int BYTES = KEYS * STRIDE;

    // Starts fetching the first `columns` of some rows of a head. The rest of the tile is zeros.
    DEVICE static void fetch_aligned(u32 tile, const Head<T>& head, int first_row, int columns) {
        const int own_row = threadIdx.x / 8;
        const int own_column = threadIdx.x % 8 * 8;
        UNROLL for (int row = 0; row < KEYS; row += THREADS / 8) {
            const int key = first_row + own_row + row;
            const T* from = head.data + (i64)min(key, head.rows - 1) * head.row_stride + own_column;
            UNROLL for (int column = 0; column < COLUMNS; column += 64) {
                if (column + 64 > COLUMNS && own_column + column >= COLUMNS) continue;
                const u32 to = tile + (own_row + row) * STRIDE + 2 * (own_column + column);
                cp_async(to, from + column, key < head.rows && own_column + column < columns);
            }
        }
        cp_async_commit();
    }

    // The same at any alignment, from `first_column` on.
    DEVICE static void fetch(u32 tile, const Head<T>& head, int first_row, int first_column,
                             int columns) {
        NO_UNROLL for (u32 i = threadIdx.x; i < KEYS * COLUMNS / 8; i += THREADS) {
            const int row = i / (COLUMNS / 8);
            const int column = i % (COLUMNS / 8) * 8;
            const i64 start = (i64)(first_row + row) * head.row_stride;
            const T* from = head.data + start + first_column + column;
            const int count = first_row + row < head.rows ? columns - first_column - column : 0;
            const u32 to = tile + row * STRIDE + 2 * column;
            if (count >= 8 && (size_t)from % 16 == 0) {
                cp_async(to, from, true);
            } else {
                store_shared(to, pack8<T>(load8(from, count)));
            }
        }
        cp_async_commit();
    }
};

DEVICE void wait_for_tiles() {
    cp_async_wait<0>();
    __syncthreads();
}

// A warp's M fragments of 16 queries, and FEATURES of their head. A lane has two queries of each
// fragment, 8 apart, and two neighbouring columns of every 8.
template <class Tile, int M, int FEATURES, class T> struct WarpQueries {
    static constexpr int DEPTH = (FEATURES + 15) / 16;
    static constexpr int N = Tile::KEYS / 8;

    u32 q[M][DEPTH][4];
    float scores[M][N][4];
    float sums[M][FEATURES / 8][4] = {};
    OnlineSoftmax softmaxes[M];

    // Calls `change(score, query, key)` for each score, with indices from the tile's start.
    template <class F> DEVICE void each_score(F change) {
        UNROLL for (int i = 0; i < M; i++) {
            UNROLL for (int j = 0; j < 4 * N; j++) {
                const int query = 16 * i + j % 4 / 2 * 8 + lane_id() / 4;
                change(scores[i][j / 4][j % 4], query, j / 4 * 8 + lane_id() % 4 * 2 + j % 2);
            }
        }
    }

    DEVICE void clear_scores() {
        each_score([](float& score, int, int) { score = 0.f; });
    }

    // scores += q * k^T.
    DEVICE void add_scores(u32 keys) {
        const int lane = lane_id();
        const u32 first = keys + (lane / 16 * 8 + lane % 8) * Tile::STRIDE + lane / 8 % 2 * 16;
        UNROLL for (int d = 0; d < DEPTH; d++) {
            UNROLL for (int j = 0; j < N; j += 2) {
                u32 b[4];
                ldmatrix(b, first + 8 * j * Tile::STRIDE + 32 * d);
                UNROLL for (int i = 0; i < M; i++) {
                    mma(T(), scores[i][j], q[i][d], b[0], b[1]);
                    mma(T(), scores[i][j + 1], q[i][d], b[2], b[3]);
                }
            }
        }
    }

    DEVICE void softmax(float scale) {
        UNROLL for (int i = 0; i < M; i++) {
            softmaxes[i].weigh(scores[i], scale);
            softmaxes[i].rescale(sums[i]);
        }
    }

    // sums += weights * v.
    DEVICE void add_values(u32 values) {
        const u32 first = values + lane_id() % 16 * Tile::STRIDE + lane_id() / 16 * 16;
        UNROLL for (int j = 0; j < N; j += 2) {
            u32 weights[M][4];
            UNROLL for (int i = 0; i < M; i++) pack_weights<T>(weights[i], scores[i], j);
            UNROLL for (int d = 0; d < FEATURES / 8; d += 2) {
                u32 b[4];
                ldmatrix_trans(b, first + 8 * j * Tile::STRIDE + 16 * d);
                UNROLL for (int i = 0; i < M; i++) {
                    mma(T(), sums[i][d], weights[i], b[0], b[1]);
                    if (d + 1 < FEATURES / 8) mma(T(), sums[i][d + 1], weights[i], b[2], b[3]);
                }
            }
        }
    }

    // Calls `store(query, column, first, second)` for each two neighbours of the result.
    template <class F> DEVICE void each_result(F store) {
        UNROLL for (int i = 0; i < M; i++) {
            const auto store_own = [&](int query, int column, float first, float second) {
                store(16 * i + query, column, first, second);
            };
            softmaxes[i].each_result(sums[i], store_own);
        }
    }
};

// Sums the scores of the SLICES warps that share some queries, in a fixed order. It has a barrier.
template <int SLICES, int N> DEVICE void sum_slices(float (&scores)[N][4], u32 scratch) {
    const auto slot = [&](int warp, int j) {
        return scratch + 16 * (32 * (N * warp + j) + lane_id());
    };
    UNROLL for (int j = 0; j < N; j++) {
        const float* own = scores[j];
        store_shared(slot(warp_id(), j), Float4{{own[0], own[1], own[2], own[3]}});
    }
    wait_for_tiles();
    UNROLL for (int j = 0; j < N; j++) {
        UNROLL for (int slice = 0; slice < SLICES; slice++) {
            const Float4 part = load_shared<Float4>(slot(warp_id() / SLICES * SLICES + slice, j));
            UNROLL for (int e = 0; e < 4; e++) {
                scores[j][e] = (slice ? scores[j][e] : 0.f) + part.v[e];
            }
        }
    }
}

// Aligned tensors in T, with no mask. SLICES warps share a head of up to SLICES * FEATURES, such as
// the VAE's 512, and each computes a part of the scores and of the result.
template <int FEATURES, int SLICES, int M, int KEYS, int WARPS, class T>
DEVICE void flash_attention(const AttentionArguments<T>& a, int first_block) {
    using Tile = KeyTile<KEYS, (FEATURES + 15) / 16 * 16 * SLICES, 32 * WARPS, T>;
    using Warp = WarpQueries<Tile, M, FEATURES, T>;
    const AttentionParams& p = a.p;
    const int first_query = ((first_block + blockIdx.x) * WARPS + warp_id()) / SLICES * 16 * M;
    const int first_feature = warp_id() % SLICES * FEATURES;
    const Head<T> queries = a.query_head();
    const Head<T> keys = a.kv_head(a.key);
    const Head<T> values = a.kv_head(a.value);
    Tile::fetch_aligned(0, keys, 0, p.head_dim);

    Warp warp;
    UNROLL for (int i = 0; i < 2 * M; i++) {
        const int query = min(first_query + 8 * i + lane_id() / 4, p.queries - 1);
        const T* row = queries.data + (i64)query * queries.row_stride;
        UNROLL for (int j = 0; j < 2 * Warp::DEPTH; j++) {
            const int feature = first_feature + 8 * j + lane_id() % 4 * 2;
            const u32 pair = feature < p.head_dim ? *(const u32*)(row + feature) : 0;
            warp.q[i / 2][j / 2][j % 2 * 2 + i % 2] = pair;
        }
    }
    NO_UNROLL for (int first_key = 0; first_key < p.keys; first_key += KEYS) {
        wait_for_tiles();
        Tile::fetch_aligned(Tile::BYTES, values, first_key, p.head_dim);
        warp.clear_scores();
        warp.add_scores(2 * first_feature);
        if constexpr (SLICES > 1) {
            sum_slices<SLICES>(warp.scores[0], 2 * Tile::BYTES);
        } else {
            wait_for_tiles();
        }
        const int keys_left = p.keys - first_key;
        if (keys_left > KEYS) {
            Tile::fetch_aligned(0, keys, first_key + KEYS, p.head_dim);
        } else {
            UNROLL for (int i = 0; i < M; i++) mask_keys_from(warp.scores[i], keys_left);
        }
        warp.softmax(p.scale * LOG2_E);
        warp.add_values(Tile::BYTES + 2 * first_feature);
    }
    T* out = a.out.at(a.item() * p.queries + first_query, a.head() * p.head_dim + first_feature);
    warp.each_result([&](int query, int column, float first, float second) {
        if (first_query + query >= p.queries || first_feature + column >= p.head_dim) return;
        *(u32*)(out + (i64)query * a.out.row_stride + column) = pack_pair(T(), first, second);
    });
}

// Any sizes, alignment and mask. Four warps own 64 queries. A head past 128 is split: the scores
// are summed over the splits, and each split of the result has a block that computes them again.
template <class T> DEVICE void general_attention(const AttentionArguments<T>& a, int first_block) {
    constexpr int FEATURES = 128;
    using Tile = KeyTile<64, FEATURES, 128, T>;
    const AttentionParams& p = a.p;
    const int splits = gridDim.z;
    const int block_query = (first_block + blockIdx.x) * 64;
    const int first_query = block_query + 16 * warp_id();
    const int visible_keys = p.causal ? min(p.keys, block_query + 64) : p.keys;
    const Head<T> queries = a.query_head();
    const Head<T> keys = a.kv_head(a.key);
    const Head<T> values = a.kv_head(a.value);
    const i64 mask_row = a.mask_row();

    WarpQueries<Tile, 1, FEATURES, T> warp;
    NO_UNROLL for (int first_key = 0; first_key < visible_keys; first_key += 64) {
        warp.clear_scores();
        NO_UNROLL for (int column = 0; column < splits * FEATURES; column += FEATURES) {
            __syncthreads();
            const bool needs_queries = first_key == 0 || splits > 1;
            // The queries pass through the values' tile.
            if (needs_queries) Tile::fetch(Tile::BYTES, queries, block_query, column, p.head_dim);
            Tile::fetch(0, keys, first_key, column, p.head_dim);
            wait_for_tiles();
            if (needs_queries) {
                const int row = 16 * warp_id() + lane_id() % 16;
                const u32 first = Tile::BYTES + row * Tile::STRIDE + lane_id() / 16 * 16;
                UNROLL for (int d = 0; d < FEATURES / 16; d++) {
                    ldmatrix(warp.q[0][d], first + 32 * d);
                }
            }
            warp.add_scores(0);
        }
        __syncthreads();
        Tile::fetch(Tile::BYTES, values, first_key, blockIdx.z * FEATURES, p.head_dim);
        warp.each_score([&](float& score, int query, int key) {
            score = a.score(score, mask_row, first_query + query, first_key + key);
        });
        warp.softmax(1.f);
        wait_for_tiles();
        warp.add_values(Tile::BYTES);
    }
    warp.each_result([&](int query, int column, float first, float second) {
        const int feature = blockIdx.z * FEATURES + column;
        if (first_query + query >= p.queries || feature >= p.head_dim) return;
        const i64 row = a.item() * p.queries + first_query + query;
        a.out.store(row, a.head() * p.head_dim + feature, first);
        if (feature + 1 < p.head_dim) a.out.store(row, a.head() * p.head_dim + feature + 1, second);
    });
}

#define ATTENTION_KERNELS(T)                                                                      \
    KERNEL(attention_40_##T, 128, 2, AttentionArguments<T>, flash_attention<40, 1, 2, 64, 4>)     \
    KERNEL(attention_64_##T, 128, 2, AttentionArguments<T>, flash_attention<64, 1, 2, 64, 4>)     \
    KERNEL(attention_80_##T, 128, 2, AttentionArguments<T>, flash_attention<80, 1, 1, 64, 4>)     \
    KERNEL(attention_128_##T, 256, 1, AttentionArguments<T>, flash_attention<128, 1, 1, 64, 8>)   \
    KERNEL(attention_160_##T, 128, 2, AttentionArguments<T>, flash_attention<160, 1, 1, 32, 4>)   \
    KERNEL(attention_general_##T, 128, 2, AttentionArguments<T>, general_attention)
#if FOR_SM(75) || FOR_SM(80)
ATTENTION_KERNELS(f16)
#endif
#if FOR_SM(80)
ATTENTION_KERNELS(bf16)
KERNEL(attention_512_f16, 256, 1, AttentionArguments<f16>, flash_attention<128, 4, 1, 32, 8>)
KERNEL(attention_512_bf16, 256, 1, AttentionArguments<bf16>, flash_attention<128, 4, 1, 32, 8>)
#endif

// Flash attention on Hopper, after FlashAttention-3 (Shah et al. 2024), for aligned tensors in T
// with no mask. One thread fetches by TMA, which also pads a head with zeros. Each other warpgroup
// owns 64 queries, and does one tile's softmax while the tile before it is multiplied by V.
#include "softmax.cuh"
#include "warpgroups.cuh"

template <class T> struct WgmmaAttentionArguments {
    TensorMap query_map, key_map, value_map;
    AttentionArguments<T> attention;
};

template <int FEATURES, int GROUPS, class T> struct WgmmaAttention {
    static constexpr int QUERIES = 64 * GROUPS;
    static constexpr int KEYS = 128;
    static constexpr int STAGES = 2;
    // A head is cut into tiles of 64 features.
    static constexpr int TILES = (FEATURES + 63) / 64;
    // Shared memory has the queries, the stages of keys, those of values, and the barriers.
    static constexpr u32 STAGE_BYTES = TILES * KEYS * ROW_BYTES;
    static constexpr u32 KEY_STAGES = TILES * QUERIES * ROW_BYTES;
    static constexpr u32 VALUE_STAGES = KEY_STAGES + STAGES * STAGE_BYTES;
    using QueryRing = Ring<1, VALUE_STAGES + STAGES * STAGE_BYTES>;
    using KeyRing = Ring<STAGES, QueryRing::END>;
    using ValueRing = Ring<STAGES, KeyRing::END>;
    using GroupTurns = Turns<GROUPS, ValueRing::END>;

    const WgmmaAttentionArguments<T>& arguments;
    const AttentionArguments<T>& a;
    int item, first_query;

    template <int ROWS, class R>
    DEVICE void fetch(R& ring, u32 stages, const TensorMap& map, int head, int first_row) const {
        ring.wait_until_empty();
        mbarrier_arrive_expecting(ring.full(), TILES * ROWS * ROW_BYTES);
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            const u32 to = stages + (ring.stage * TILES + tile) * ROWS * ROW_BYTES;
            tma_load(to, map, ring.full(), {64 * tile, head, first_row, item});
        }
        ring.advance();
    }

    // The keys are one tile ahead of the values, as they are needed.
    DEVICE void fetch_all() const {
        const int kv_head = a.head() / (a.p.heads / a.p.kv_heads);
        QueryRing queries;
        KeyRing keys;
        ValueRing values;
        fetch<QUERIES>(queries, 0, arguments.query_map, a.head(), first_query);
        fetch<KEYS>(keys, KEY_STAGES, arguments.key_map, kv_head, 0);
        NO_UNROLL for (int key = 0; key < a.p.keys; key += KEYS) {
            if (key + KEYS < a.p.keys) {
                fetch<KEYS>(keys, KEY_STAGES, arguments.key_map, kv_head, key + KEYS);
            }
            fetch<KEYS>(values, VALUE_STAGES, arguments.value_map, kv_head, key);
        }
    }

    // Starts scores = q * k^T.
    DEVICE static void start_scores(float (&scores)[KEYS / 8][4], int group, const KeyRing& keys) {
        const u64 query = matrix_descriptor(64 * group * ROW_BYTES);
        const u64 key = matrix_descriptor(KEY_STAGES + keys.stage * STAGE_BYTES);
        wgmma_fence();
        UNROLL for (int feature = 0; feature < FEATURES; feature += 16) {
            const u32 tile = feature / 64 * ROW_BYTES;
            const u32 within = 2 * (feature % 64);
            wgmma(T(), scores, advanced(query, tile * QUERIES + within),
                  advanced(key, tile * KEYS + within), feature > 0);
        }
        wgmma_commit();
    }

    // Starts sums += weights * v.
    DEVICE static void start_sums(float (&sums)[FEATURES / 8][4],
                                  const u32 (&weights)[KEYS / 16][4], const ValueRing& values) {
        const u64 value =
            matrix_descriptor(VALUE_STAGES + values.stage * STAGE_BYTES, KEYS * ROW_BYTES);
        pin_registers(sums);
        wgmma_fence();
        UNROLL for (int j = 0; j < KEYS / 16; j++) {
            wgmma(T(), sums, weights[j], advanced(value, 16 * j * ROW_BYTES));
        }
        wgmma_commit();
    }

    DEVICE void attend(int group) const {
        const AttentionParams& p = a.p;
        float scores[KEYS / 8][4];
        u32 weights[KEYS / 16][4];
        float sums[FEATURES / 8][4] = {};
        OnlineSoftmax softmax;
        KeyRing keys;
        ValueRing values;
        GroupTurns turns(group);
        const auto weigh = [&](int first_key) {
            pin_registers(scores);
            keys.release();
            keys.advance();
            if (p.keys - first_key < KEYS) mask_keys_from(scores, p.keys - first_key);
            softmax.weigh(scores, p.scale * LOG2_E);
            // This loop also keeps the assembler from waiting for the sums before the softmax.
            pin_registers(scores);
            if (first_key + KEYS < p.keys) keys.wait_until_full();
        };
        const auto pack = [&] {
            UNROLL for (int j = 0; j < KEYS / 16; j++) pack_weights<T>(weights[j], scores, 2 * j);
        };

        QueryRing().wait_until_full();
        keys.wait_until_full();
        start_scores(scores, group, keys);
        wgmma_wait<0>();
        weigh(0);
        pack();
        NO_UNROLL for (int first_key = KEYS; first_key < p.keys; first_key += KEYS) {
            turns.take();
            start_scores(scores, group, keys);
            values.wait_until_full();
            start_sums(sums, weights, values);
            turns.pass();
            wgmma_wait<1>();
            weigh(first_key);
            wgmma_wait<0>();
            pin_registers(sums);
            values.release();
            values.advance();
            softmax.rescale(sums);
            pack();
        }
        values.wait_until_full();
        start_sums(sums, weights, values);
        wgmma_wait<0>();
        pin_registers(sums);

        const int warp_query = first_query + 64 * group + 16 * (warp_id() % 4);
        T* out = a.out.at((i64)item * p.queries + warp_query, a.head() * p.head_dim);
        softmax.each_result(sums, [&](int query, int column, float first, float second) {
            if (warp_query + query >= p.queries || column >= p.head_dim) return;
            *(u32*)(out + (i64)query * a.out.row_stride + column) = pack_pair(T(), first, second);
        });
    }

    DEVICE void run() const {
        if (threadIdx.x == 0) {
            prefetch_tensor_map(arguments.query_map);
            prefetch_tensor_map(arguments.key_map);
            prefetch_tensor_map(arguments.value_map);
            QueryRing::init(1, 4 * GROUPS);
            KeyRing::init(1, 4 * GROUPS);
            ValueRing::init(1, 4 * GROUPS);
            GroupTurns::init();
            fence_async_proxy();
        }
        __syncthreads();
        wait_for_earlier_kernels();
        const int group = warpgroup_id();
        if (group == 0) {
            lower_registers<GROUPS == 2 ? 40 : 32>();
            if (threadIdx.x == 0) fetch_all();
        } else {
            raise_registers<GROUPS == 2 ? 232 : 160>();
            attend(group - 1);
        }
    }
};

template <int FEATURES, int GROUPS, class T>
DEVICE void attention_wgmma(const WgmmaAttentionArguments<T>& arguments, int first_block, int) {
    const int first_query = (first_block + blockIdx.x) * 64 * GROUPS;
    const AttentionArguments<T>& a = arguments.attention;
    WgmmaAttention<FEATURES, GROUPS, T>{arguments, a, (int)a.item(), first_query}.run();
}

#if FOR_SM(90)
#define WGMMA_ATTENTION(T, FEATURES, GROUPS)                                    \
    HOPPER_KERNEL(attention_wgmma_##FEATURES##_##T, (GROUPS + 1) * WARPGROUP,   \
                  WgmmaAttentionArguments<T>, attention_wgmma<FEATURES, GROUPS>)
#define WGMMA_ATTENTIONS(T)   \
    WGMMA_ATTENTION(T, 40, 2) \
    WGMMA_ATTENTION(T, 64, 3) \
    WGMMA_ATTENTION(T, 80, 2) \
    WGMMA_ATTENTION(T, 128, 2)
WGMMA_ATTENTIONS(f16)
WGMMA_ATTENTIONS(bf16)
#endif

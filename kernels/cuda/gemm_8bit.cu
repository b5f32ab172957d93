// A linear layer on the int8 or fp8 tensor cores, which multiply a quantized weight as it is
// stored. A first launch quantizes x in blocks of 32, each with a scale of its own, so that an
// outlier costs only its own block's precision. Each block's products are then scaled and summed in
// f32. In fp8, x is the sum of two codes, which hold about as many bits as bf16.
//
// A 128x128 tile in steps of 64, with eight warps of 64x32. Tensors are aligned, and k is a
// multiple of 64.
#include "gemm_epilogue.cuh"
#include "gemm_loaders.cuh"
#include "int8_blocks.cuh"

// The quantized x in the workspace: PLANES of [rows][k] bytes, and then [k / 32][rows] pairs of a
// block's scale and its sum. Rows are padded with zeros to whole tiles.
template <int PLANES> struct QuantizedInput {
    u8* data;
    int rows, depth;

    template <class T> DEVICE explicit QuantizedInput(const GemmArguments<T>& a)
        : data((u8*)a.workspace), rows((a.p.rows + 127) & ~127), depth(a.p.channels) {}

    DEVICE u8* codes(int plane, int row, int k) const {
        return data + ((i64)plane * rows + row) * depth + k;
    }

    DEVICE Float2* scales(int block, int row) const {
        return (Float2*)codes(PLANES, 0, 0) + (i64)block * rows + row;
    }
};

// A thread has eight values, and four threads a block.
template <bool IS_FP8, class T> DEVICE void quantize_input(const GemmArguments<T>& a, int) {
    const QuantizedInput<IS_FP8 ? 2 : 1> to(a);
    const int row = global_thread() / (to.depth / 8);
    const int k = global_thread() % (to.depth / 8) * 8;
    Float8 x = {};
    if (row < a.p.rows) x = load_aligned(a.x.at(row, k));

    // Compared as integers, NaN is the largest, and so reaches the result.
    u32 largest = 0;
    UNROLL for (int i = 0; i < 8; i++) {
        largest = max(largest, __float_as_uint(x.v[i]) & ~(1u << 31));
    }
    UNROLL for (int mask = 1; mask < 4; mask *= 2) {
        largest = max(largest, __float_as_uint(shuffle_xor(__uint_as_float(largest), mask)));
    }
    const float scale = __uint_as_float(largest) * (IS_FP8 ? 1.f / 448 : 1.f / 127);
    const float inverse = scale > 1e-36f ? 1.f / scale : 0.f;

    u64 codes = 0;
    u64 remainders = 0;
    float sum = 0.f;
    UNROLL for (int i = 0; i < 8; i += 2) {
        const float low = x.v[i] * inverse;
        const float high = x.v[i + 1] * inverse;
        if constexpr (IS_FP8) {
            const u32 pair = pack_fp8_pair(low, high);
            const u32 rest = pack_fp8_pair(low - fp8_to_float(F8_E4M3, pair & 255),
                                           high - fp8_to_float(F8_E4M3, pair >> 8));
            codes |= (u64)pair << 8 * i;
            remainders |= (u64)rest << 8 * i;
        } else {
            const int first = __float2int_rn(low);
            const int second = __float2int_rn(high);
            codes |= (u64)((first & 255) | (second & 255) << 8) << 8 * i;
            sum += first + second;
        }
    }
    UNROLL for (int mask = 1; mask < 4; mask *= 2) sum += shuffle_xor(sum, mask);
    *(u64*)to.codes(0, row, k) = codes;
    if (IS_FP8) *(u64*)to.codes(1, row, k) = remainders;
    if (k % 32 == 0) *to.scales(k / 32, row) = {scale, scale * sum};
}

// A stage: x's planes, the weight, and for each of two blocks the rows' and the columns' scales.
template <int PLANES> struct Stage {
    static constexpr int TILE_BYTES = 128 * 64;
    static constexpr int WEIGHT = PLANES * TILE_BYTES;
    static constexpr int ROW_SCALES = WEIGHT + TILE_BYTES;
    static constexpr int COLUMN_SCALES = ROW_SCALES + 2 * 128 * 8;
    static constexpr int BYTES = COLUMN_SCALES + 2 * 128 * 8;

    DEVICE static int warp_row() { return warp_id() % 2 * 64; }
    DEVICE static int warp_column() { return warp_id() / 2 * 32; }

    DEVICE static void fetch_input(const QuantizedInput<PLANES>& x, u32 stage, int first_row,
                                   int k) {
        const int vector = threadIdx.x % 4;
        UNROLL for (int i = 0; i < 2 * PLANES; i++) {
            const int row = threadIdx.x / 4 + i % 2 * 64;
            const u32 to = stage + i / 2 * TILE_BYTES + swizzled<64>(row, vector);
            cp_async(to, x.codes(i / 2, first_row + row, k + 16 * vector), true);
        }
        if (threadIdx.x < 128) {
            const int row = first_row + threadIdx.x % 64 * 2;
            const Float2* from = x.scales(k / 32 + threadIdx.x / 64, row);
            cp_async(stage + ROW_SCALES + 16 * threadIdx.x, from, true);
        }
    }

    DEVICE static void load_weight(u32 (&to)[2][4], u32 stage, int block) {
        const int row = warp_column() + lane_id() / 16 * 8 + lane_id() % 8;
        const u32 first = stage + WEIGHT + swizzled<64>(row, 2 * block + lane_id() / 8 % 2);
        UNROLL for (int j = 0; j < 2; j++) ldmatrix(to[j], first + j * 16 * 64);
    }

    DEVICE static void load_input(u32 (&to)[4], u32 stage, int plane, int block, int fragment) {
        const u32 first = swizzled<64>(warp_row() + lane_id() % 16, 2 * block + lane_id() / 16);
        ldmatrix(to, stage + plane * TILE_BYTES + first + fragment * 16 * 64);
    }

    // Those of a lane's upper or lower row of a fragment.
    DEVICE static Float2 row_scales(u32 stage, int block, int fragment, int half) {
        const int row = warp_row() + 16 * fragment + 8 * half + lane_id() / 4;
        return load_shared<Float2>(stage + ROW_SCALES + 8 * (128 * block + row));
    }
};

// Integers are summed onto the bits of this float, which makes them floats with no conversion.
constexpr int MAGIC_BITS = 0x4B400000;
constexpr float MAGIC = 12582912.f;

template <class Block> DEVICE void multiply_int8(float (&sums)[4][4][4], u32 stage, int block) {
    using S = Stage<1>;
    u32 weight[2][4];
    S::load_weight(weight, stage, block);
    // Both scales of each of a lane's two columns.
    Float4 columns[4];
    UNROLL for (int j = 0; j < 4; j++) {
        const int column = S::warp_column() + 8 * j + lane_id() % 4 * 2;
        columns[j] = load_shared<Float4>(stage + S::COLUMN_SCALES + 8 * (128 * block + column));
    }
    UNROLL for (int i = 0; i < 4; i++) {
        u32 x[4];
        S::load_input(x, stage, 0, block, i);
        Float2 rows[2];
        UNROLL for (int half = 0; half < 2; half++) {
            rows[half] = S::row_scales(stage, block, i, half);
        }
        UNROLL for (int j = 0; j < 4; j++) {
            const u32* b = &weight[j / 2][j % 2 * 2];
            int first[4] = {MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS};
            int second[4] = {MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS};
            mma_int8(first, x, b[0], Block::HAS_TWO_SCALES ? 0 : b[1]);
            if (Block::HAS_TWO_SCALES) mma_int8(second, x, 0, b[1]);
            UNROLL for (int e = 0; e < 4; e++) {
                const float scale = columns[j].v[e % 2 * 2];
                const float other = columns[j].v[e % 2 * 2 + 1];
                // A scale has at most 19 bits, so its product with MAGIC is exact.
                float product = fmaf(__uint_as_float(first[e]), scale, -MAGIC * scale);
                if (Block::HAS_TWO_SCALES) product += (__uint_as_float(second[e]) - MAGIC) * other;
                sums[i][j][e] += product * rows[e / 2].x;
                if (Block::HAS_OFFSET) sums[i][j][e] += other * rows[e / 2].y;
            }
        }
    }
}

// Two stages. A thread unpacks one block of one row of the weight.
template <class Block, class T> DEVICE void gemm_int8(const GemmArguments<T>& a, int first_block) {
    using S = Stage<1>;
    const TileOrigin origin(a.p, first_block + blockIdx.x, 128, 128);
    const QuantizedInput<1> x(a);
    const int own_row = threadIdx.x / 2;
    const int own_block = threadIdx.x % 2;
    const i64 weight_row = min(origin.column + own_row, a.p.columns - 1);
    const i64 first_index = weight_row * (x.depth / 32) + own_block;

    float sums[4][4][4] = {};
    Block held = {};
    u32 stage = 0;
    // The first round only fetches, and the last fetches the last step again.
    NO_UNROLL for (int k = -64; k < x.depth; k += 64) {
        const u32 next_stage = S::BYTES - stage;
        const u32 next_k = min(k + 64, x.depth - 64);
        S::fetch_input(x, next_stage, origin.row, next_k);
        cp_async_commit();
        held.load(a.p.encoding, (const u8*)a.weight, first_index + next_k / 32);
        if (k >= 0) {
            // With a second number for each column, the registers do not hold both blocks at once.
            constexpr int TOGETHER = Block::HAS_TWO_SCALES || Block::HAS_OFFSET ? 1 : 2;
            NO_UNROLL for (int first = 0; first < 2; first += TOGETHER) {
                UNROLL for (int i = 0; i < TOGETHER; i++) {
                    multiply_int8<Block>(sums, stage, first + i);
                }
            }
        }
        const Int8Block block = held.unpack(a.p.encoding);
        UNROLL for (int i = 0; i < 2; i++) {
            const u32* q = &block.quants[4 * i];
            const u32 to = next_stage + S::WEIGHT + swizzled<64>(own_row, 2 * own_block + i);
            store_shared(to, Bytes16{{q[0], q[1], q[2], q[3]}});
        }
        store_shared(next_stage + S::COLUMN_SCALES + 8 * (128 * own_block + own_row), block.scales);
        stage = next_stage;
        cp_async_wait<0>();
        __syncthreads();
    }
    const int first_column = origin.column + S::warp_column();
    apply_scales(a, sums, first_column);
    store_fragments<32, true>(a, sums, origin.row + S::warp_row(), first_column);
}

DEVICE void multiply_fp8(float (&sums)[4][4][4], u32 stage, int block) {
    using S = Stage<2>;
    u32 weight[2][4];
    S::load_weight(weight, stage, block);
    UNROLL for (int i = 0; i < 4; i++) {
        u32 x[2][4];
        UNROLL for (int plane = 0; plane < 2; plane++) {
            S::load_input(x[plane], stage, plane, block, i);
        }
        Float2 rows[2];
        UNROLL for (int half = 0; half < 2; half++) {
            rows[half] = S::row_scales(stage, block, i, half);
        }
        UNROLL for (int j = 0; j < 4; j++) {
            const u32* b = &weight[j / 2][j % 2 * 2];
            float products[4] = {};
            UNROLL for (int plane = 1; plane >= 0; plane--) mma_fp8(products, x[plane], b[0], b[1]);
            UNROLL for (int e = 0; e < 4; e++) sums[i][j][e] += products[e] * rows[e / 2].x;
        }
    }
}

// An E4M3 weight needs no unpacking, so all comes by cp.async, through `a.stages`. Needs sm_89.
template <class T> DEVICE void gemm_fp8(const GemmArguments<T>& a, int first_block) {
    using S = Stage<2>;
    const TileOrigin origin(a.p, first_block + blockIdx.x, 128, 128);
    const QuantizedInput<2> x(a);
    const u32 last_stage = (a.stages - 1) * S::BYTES;
    const auto next = [&](u32 stage) { return stage == last_stage ? 0 : stage + S::BYTES; };

    float sums[4][4][4] = {};
    u32 writing = 0;
    // The first rounds only fill the pipeline.
    NO_UNROLL for (int k = 64 - 64 * a.stages; k < x.depth; k += 64) {
        wait_for_copies(a.stages - 2);
        __syncthreads();
        const int fetched_k = k + 64 * (a.stages - 1);
        if (fetched_k < x.depth) {
            S::fetch_input(x, writing, origin.row, fetched_k);
            UNROLL for (int i = 0; i < 2; i++) {
                const int row = threadIdx.x / 4 + 64 * i;
                const i64 start = (i64)min(origin.column + row, a.p.columns - 1) * x.depth;
                const u8* from = (const u8*)a.weight + start + fetched_k + threadIdx.x % 4 * 16;
                cp_async(writing + S::WEIGHT + swizzled<64>(row, threadIdx.x % 4), from, true);
            }
        }
        cp_async_commit();
        writing = next(writing);
        if (k < 0) continue;
        UNROLL for (int block = 0; block < 2; block++) multiply_fp8(sums, writing, block);
    }
    __syncthreads();
    const int first_column = origin.column + S::warp_column();
    apply_scales(a, sums, first_column);
    store_fragments<32, true>(a, sums, origin.row + S::warp_row(), first_column);
}

// Only for bf16, whose own rounding is of the same size. f16 keeps three bits more.
#if FOR_SM(80)
KERNEL(quantize_int8_bf16, 256, 1, GemmArguments<bf16>, quantize_input<false>)
KERNEL(gemm_int8_symmetric_bf16, 256, 1, GemmArguments<bf16>, gemm_int8<SymmetricBlock>)
KERNEL(gemm_int8_affine_bf16, 256, 1, GemmArguments<bf16>, gemm_int8<AffineBlock>)
KERNEL(gemm_int8_halved_bf16, 256, 1, GemmArguments<bf16>, gemm_int8<HalvedBlock>)
#endif
#if FOR_SM(89)
KERNEL(quantize_fp8_bf16, 256, 1, GemmArguments<bf16>, quantize_input<true>)
KERNEL(gemm_fp8_bf16, 256, 1, GemmArguments<bf16>, gemm_fp8)
#endif

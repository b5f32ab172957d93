// A linear layer on packed int8 dot products, which multiply a quantized weight's integers as they
// are. x is quantized on its way to workgroup memory, in blocks of 32 with a scale each. Each
// block's products are then scaled and summed in f32.
//
// TILE is 128, and each of 256 threads keeps four 4x4 blocks of sums. Half of them load a block of
// x for each step, and the others one of the weight. 12 KiB of workgroup memory.

const HAS_OFFSETS = ENCODING == Q4_1 || ENCODING == Q5_1 || ENCODING == Q2_K || ENCODING == Q4_K ||
    ENCODING == Q5_K;
const HAS_TWO_SCALES = ENCODING == Q2_K || ENCODING == Q3_K || ENCODING == Q6_K;

// Each holds 128 rows of x and then 128 of the weight, as `[row % 4][row / 4]`, which avoids bank
// conflicts. These two have the first and the last 16 values of a block.
var<workgroup> first_quants: array<vec4u, 256>;
var<workgroup> last_quants: array<vec4u, 256>;
// For x, its scale and each half's sum. For the weight, each half's scale and then each half's
// offset.
var<workgroup> block_scales: array<vec4f, 256>;

fn stage_x(row: u32, first_channel: u32, slot: u32) {
    var x: array<vec4f, 8>;
    var largest = vec4f();
    for (var i = 0u; i < 8u && row < p.end; i++) {
        x[i] = load_x(row, first_channel + 4u * i, 4u);
        largest = max(largest, abs(x[i]));
    }
    let scale = max(max(largest.x, largest.y), max(largest.z, largest.w)) / 127.0;
    let inverse = select(0.0, 1.0 / scale, scale > 1e-36);
    var packed: array<vec4u, 2>;
    var sums = vec2f();
    for (var i = 0u; i < 8u; i++) {
        let rounded = round(x[i] * inverse);
        packed[i / 4u][i % 4u] = pack4xI8(vec4i(rounded));
        sums[i / 4u] += dot(rounded, vec4f(1.0));
    }
    first_quants[slot] = packed[0];
    last_quants[slot] = packed[1];
    // `max` need not pass NaN on, but the sums do.
    let total = sums.x + sums.y;
    block_scales[slot] = vec4f(select(total, scale, abs(total) < 8192.0), 0.0, scale * sums);
}

fn stage_weight(column: u32, first_channel: u32, slot: u32) {
    let row = min(column, p.op.columns - 1u);
    var packed: array<vec4u, 2>;
    var scales_and_offsets = vec4f();
    for (var i = 0u; i < 8u; i++) {
        let block = quants_at(row * p.op.channels + first_channel + 4u * i);
        packed[i / 4u][i % 4u] = pack4xI8(block.values);
        scales_and_offsets[i / 4u] = block.scale;
        scales_and_offsets[2u + i / 4u] = block.offset;
    }
    first_quants[slot] = packed[0];
    last_quants[slot] = packed[1];
    block_scales[slot] = scales_and_offsets * row_scale(row);
}

fn dot16(a: vec4u, b: vec4u) -> i32 {
    return dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) +
        dot4I8Packed(a.w, b.w);
}

fn block_product(x: u32, w: u32) -> f32 {
    let first = dot16(first_quants[x], first_quants[w]);
    let last = dot16(last_quants[x], last_quants[w]);
    let left = block_scales[x];
    let right = block_scales[w];
    var product = f32(first + last) * right.x;
    if HAS_TWO_SCALES {
        product = f32(first) * right.x + f32(last) * right.y;
    }
    product *= left.x;
    if HAS_OFFSETS {
        product += dot(left.zw, right.zw);
    }
    return product;
}

fn row_products(x: u32, w: u32) -> vec4f {
    return vec4f(
        block_product(x, w),
        block_product(x, w + 32u),
        block_product(x, w + 64u),
        block_product(x, w + 96u),
    );
}

// Rows 4 * `row` and on, by columns 4 * `column` and on.
fn products(row: u32, column: u32) -> mat4x4f {
    let w = 128u + column;
    return mat4x4f(
        row_products(row, w),
        row_products(row + 32u, w),
        row_products(row + 64u, w),
        row_products(row + 96u, w),
    );
}

@compute @workgroup_size(256)
fn gemm(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let tile = tile_of(id.x + first_workgroup);
    let loaded = thread % 32u * 4u + thread / 32u % 4u;
    let block_row = thread / 16u;
    let block_column = thread % 16u;

    var sums: array<mat4x4f, 4>;
    for (var channel = 0u; channel < p.op.channels; channel += 32u) {
        if thread < 128u {
            stage_x(tile.row + loaded, channel, thread);
        } else {
            stage_weight(tile.column + loaded, channel, thread);
        }
        workgroupBarrier();
        sums[0] += products(block_row, block_column);
        sums[1] += products(block_row, block_column + 16u);
        sums[2] += products(block_row + 16u, block_column);
        sums[3] += products(block_row + 16u, block_column + 16u);
        workgroupBarrier();
    }
    store_blocks(sums, tile, thread);
}

// out = epilogue(x * weight^T): a linear layer or, if IS_CONV, a convolution as an implicit GEMM on
// channels-last data, with its padding, stride and upsampling folded into where x is read. Weights
// are dequantized on their way to workgroup memory. This file loads the operands, and
// gemm_tiled.wgsl, gemm_cooperative.wgsl or gemm_int8.wgsl multiplies them.
//
// A unit is a row. A workgroup owns a TILE x TILE tile of `out`. Where tiles are few, split-K
// workgroups leave partial sums for `split_k_reduce`, which adds them in a fixed order.
//
// K is counted in chunks of eight channels of one tap. Any sizes. Reference: `ops::reference`.

struct ConvAxis {
    input: u32,
    output: u32,
    kernel: u32,
    stride: u32,
    padding: u32,
    upsample: u32,
    circular: u32,
    // Whether the binding has the far edge's rows beside the near edge.
    is_unrolled: u32,
}

struct OpParams {
    epilogue: EpilogueParams,
    rows: u32,
    channels: u32,
    taps: u32,
    split_k: u32,
    // The columns of `out` that this piece of the weight gives.
    first_column: u32,
    columns: u32,
    encoding: u32,
    scale_count: u32,
    time: ConvAxis,
    y: ConvAxis,
    x: ConvAxis,
}

struct Tile {
    row: u32,
    column: u32,
    split: u32,
    first_chunk: u32,
    end_chunk: u32,
}

// Where the kernel's first tap lies in the padded input.
struct Window {
    batch: u32,
    corner: vec3u,
}

fn chunks_per_tap() -> u32 {
    return div_ceil(p.op.channels, 8u);
}

fn chunks() -> u32 {
    return chunks_per_tap() * KERNEL.x * KERNEL.y * KERNEL.z;
}

fn tile_of(workgroup_index: u32) -> Tile {
    let tiles_per_row = div_ceil(p.op.columns, TILE);
    let index = workgroup_index / p.op.split_k;
    let steps = div_ceil(chunks(), 4u);
    var tile: Tile;
    tile.row = p.first + index / tiles_per_row * TILE;
    tile.column = index % tiles_per_row * TILE;
    tile.split = workgroup_index % p.op.split_k;
    tile.first_chunk = steps * tile.split / p.op.split_k * 4u;
    tile.end_chunk = min(steps * (tile.split + 1u) / p.op.split_k * 4u, chunks());
    return tile;
}

fn window_of(row: u32) -> Window {
    var window = Window();
    if IS_CONV {
        let line = row / p.op.x.output;
        let frame = line / p.op.y.output;
        window.batch = frame / p.op.time.output;
        window.corner.x = frame % p.op.time.output * p.op.time.stride;
        window.corner.y = line % p.op.y.output * p.op.y.stride;
        window.corner.z = row % p.op.x.output * p.op.x.stride;
    }
    return window;
}

// The input index under a position of the padded axis. It is out of range where zero is read.
fn source_index(axis: ConvAxis, position: u32) -> u32 {
    let index = u32((i32(position) - i32(axis.padding)) >> axis.upsample);
    if axis.circular > axis.is_unrolled {
        return (index + axis.kernel * axis.input) % axis.input;
    }
    return index;
}

fn load_x_chunk(row: u32, window: Window, chunk: u32, end_chunk: u32) -> mat2x4f {
    var pixel = row;
    var channel = 8u * chunk;
    var inside = row < p.end && chunk < end_chunk;
    if IS_CONV {
        let tap = chunk / chunks_per_tap();
        channel -= 8u * tap * chunks_per_tap();
        let t = source_index(p.op.time, window.corner.x + tap / (KERNEL.y * KERNEL.z));
        let y = source_index(p.op.y, window.corner.y + tap / KERNEL.z % KERNEL.y);
        let x = source_index(p.op.x, window.corner.z + tap % KERNEL.z);
        let y_inside = y < p.op.y.input || p.op.y.is_unrolled == 1u;
        inside = inside && t < p.op.time.input && y_inside && x < p.op.x.input;
        pixel = ((window.batch * p.op.time.input + t) * p.op.y.input + y) * p.op.x.input + x;
    }
    var values = mat2x4f();
    let count = p.op.channels - channel;
    if inside {
        values[0] = load_x(pixel, channel, count);
        if count > 4u {
            values[1] = load_x(pixel, channel + 4u, count - 4u);
        }
    }
    return values;
}

fn load_weight_chunk(column: u32, chunk: u32, end_chunk: u32) -> mat2x4f {
    if column >= p.op.columns || chunk >= end_chunk {
        return mat2x4f();
    }
    let index = 8u * (column * chunks() + chunk);
    return mat2x4f(dequantize(index), dequantize(index + 4u)) * row_scale(column);
}

fn partial_sum_index(split: u32, row: u32, column: u32) -> u32 {
    return (row * p.op.split_k + split) * 4u * div_ceil(p.op.columns, 4u) + column;
}

fn store_sums(sums: vec4f, row: u32, column: u32, split: u32) {
    if row >= p.end || column >= p.op.columns {
        return;
    }
    if p.op.split_k == 1u {
        epilogue(sums, row, p.op.first_column + column, p.op.columns - column);
    } else {
        store_workspace(partial_sum_index(split, row, column), sums);
    }
}

// Stores a thread's 4x4 block in each 64x64 quarter that the tile has. They take turns in the first
// place, which keeps one copy of the epilogue and every index constant.
fn store_blocks(blocks: array<mat4x4f, 4>, tile: Tile, thread: u32) {
    var waiting = blocks;
    for (var quarter = 0u; quarter < TILE * TILE / 4096u; quarter++) {
        var block = waiting[0];
        waiting = array(waiting[1], waiting[2], waiting[3], block);
        let column = tile.column + quarter % 2u * 64u + thread % 16u * 4u;
        for (var i = 0u; i < 4u; i++) {
            let row = tile.row + quarter / 2u * 64u + thread / 16u * 4u + i;
            store_sums(block[0], row, column, tile.split);
            block = mat4x4f(block[1], block[2], block[3], block[0]);
        }
    }
}

@compute @workgroup_size(256)
fn split_k_reduce(@builtin(global_invocation_id) id: vec3u) {
    let vectors = div_ceil(p.op.columns, 4u);
    let row = p.first + global_thread(id) / vectors;
    let column = global_thread(id) % vectors * 4u;
    if row >= p.end {
        return;
    }
    var sums = vec4f();
    for (var split = 0u; split < p.op.split_k; split++) {
        sums += load_workspace(partial_sum_index(split, row, column));
    }
    epilogue(sums, row, p.op.first_column + column, p.op.columns - column);
}

// out = finish(x * w^T): a linear layer or, if CONV, a 3x3 convolution as an implicit product on channels-last data,
// with its padding, stride and upsampling folded into where x is read. Weights are expanded on their way to workgroup
// memory. This file finds the operands, and product_tiles.wgsl or product_cooperative.wgsl multiplies them.
//
// A unit is a row. A group owns a square tile of `out`. Where tiles are few, groups split the depth and leave their
// sums for `reduce`, which adds them in a fixed order. Any sizes. Reference: `ops::reference`.

struct Sizes {
    width: u32, activation: u32, gate_run: u32, addend_run: u32, biased: u32,
    // The columns of `out` that this piece of the weight gives.
    first_column: u32, columns: u32,
    channels: u32, splits: u32, scales: u32,
    height: u32, breadth: u32, out_height: u32, out_breadth: u32, stride: u32, lead: u32, upsample: u32,
    // `wraps_down` is 2 if the bound part of x already has the far edge's line beside the near one.
    wraps_down: u32, wraps_across: u32,
}

struct Tile {
    row: u32, column: u32, split: u32,
    // Its share of the depth, in eights.
    first: u32, end: u32,
}

fn eights() -> u32 { return pieces(p.s.channels, 8u) * select(1u, 9u, CONV); }

fn tile_of(group: u32) -> Tile {
    let across = pieces(p.s.columns, SIDE);
    let split = group % p.s.splits;
    let tile = group / p.s.splits;
    let steps = pieces(eights(), 4u);
    let end = min(steps * (split + 1u) / p.s.splits * 4u, eights());
    return Tile(p.first + tile / across * SIDE, tile % across * SIDE, split, steps * split / p.s.splits * 4u, end);
}

// The picture, line and column of the first pixel that an output pixel sees.
fn corner_of(row: u32) -> vec3i {
    if !CONV { return vec3i(); }
    let line = row / p.s.out_breadth;
    let at = vec2i(vec2u(line % p.s.out_height, row % p.s.out_breadth) * p.s.stride) - i32(p.s.lead);
    return vec3i(i32(line / p.s.out_height), at);
}

fn x8(row: u32, corner: vec3i, eight: u32, end: u32) -> mat2x4f {
    var pixel = row;
    var channel = 8u * eight;
    var inside = row < p.end && eight < end;
    if CONV {
        let tap = eight / pieces(p.s.channels, 8u);
        channel -= tap * 8u * pieces(p.s.channels, 8u);
        let size = vec2i(vec2u(p.s.height, p.s.breadth));
        var at = (corner.yz + vec2i(vec2u(tap / 3u, tap % 3u))) >> vec2u(p.s.upsample);
        let wraps = vec2u(p.s.wraps_down, p.s.wraps_across);
        at += select(vec2i(), size * (vec2i(at < vec2i()) - vec2i(at >= size)), wraps == vec2u(1u));
        inside = inside && all((vec2u(at) < vec2u(size)) | (wraps == vec2u(2u)));
        pixel = u32((corner.x * size.x + at.x) * size.y + at.y);
    }
    var y = mat2x4f();
    let count = p.s.channels - channel;
    if inside {
        y[0] = x4(pixel * p.s.channels + channel, count);
        if count > 4u { y[1] = x4(pixel * p.s.channels + channel + 4u, count - 4u); }
    }
    return y;
}

fn w8(column: u32, eight: u32, end: u32) -> mat2x4f {
    if column >= p.s.columns || eight >= end { return mat2x4f(); }
    let index = 8u * (column * eights() + eight);
    return mat2x4f(w4(index), w4(index + 4u)) * scale_of(column);
}

fn partial_at(split: u32, row: u32, column: u32) -> u32 {
    return (row * p.s.splits + split) * 4u * pieces(p.s.columns, 4u) + column;
}

fn store(sums: vec4f, row: u32, column: u32, split: u32) {
    if row >= p.end || column >= p.s.columns { return; }
    if p.s.splits == 1u {
        finish(sums, row, p.s.first_column + column);
    } else {
        set_scratch4(partial_at(split, row, column), sums);
    }
}

@compute @workgroup_size(256)
fn reduce(@builtin(global_invocation_id) id: vec3u) {
    let thread = id.x + 256u * skipped;
    let row = p.first + thread / pieces(p.s.columns, 4u);
    let column = thread % pieces(p.s.columns, 4u) * 4u;
    if row >= p.end { return; }
    var sums = vec4f();
    for (var split = 0u; split < p.s.splits; split++) { sums += scratch4(partial_at(split, row, column)); }
    finish(sums, row, p.s.first_column + column);
}

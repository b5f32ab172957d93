// A template: stores of up to four elements of the result, at any alignment.
@group(0) @binding(1) var<storage, read_write> out: array<DTYPE>;

fn store_out(row: u32, column: u32, count: u32, result: vec4f) {
    let y = narrowed(result, count, IS_NARROW);
    let i = element_index(0u, row, column);
    if BOUNDS_CHECKS && max(i, i + min(count - 1u, 3u)) >= arrayLength(&out) {
        out[0] = DTYPE(poison());
        return;
    }
    out[i] = DTYPE(y.x);
    if count > 1u {
        out[i + 1u] = DTYPE(y.y);
    }
    if count > 2u {
        out[i + 2u] = DTYPE(y.z);
    }
    if count > 3u {
        out[i + 3u] = DTYPE(y.w);
    }
}

// A template: stores of the result, which is only accessed in aligned vectors of four.
@group(0) @binding(1) var<storage, read_write> out: array<vec4<DTYPE>>;

fn store_out(row: u32, column: u32, count: u32, y: vec4f) {
    let i = element_index(0u, row, column) / 4u;
    if BOUNDS_CHECKS && i >= arrayLength(&out) {
        out[0] = vec4<DTYPE>(DTYPE(poison()));
        return;
    }
    out[i] = vec4<DTYPE>(narrowed(y, 4u, IS_NARROW));
}

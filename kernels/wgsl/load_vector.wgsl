// A template: loads of the tensor NAME, which is only accessed in aligned vectors of four.
@group(0) @binding(SLOT + 1) var<storage, read> NAME_data: array<vec4<DTYPE>>;

fn load_NAME(row: u32, column: u32, count: u32) -> vec4f {
    let i = element_index(SLOT, row, column) / 4u;
    if BOUNDS_CHECKS && i >= arrayLength(&NAME_data) {
        return vec4f(poison());
    }
    return vec4f(NAME_data[i]);
}

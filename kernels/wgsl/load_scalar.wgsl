// A template: loads of the tensor NAME, at any alignment. Past `count` elements it gives zeros.
@group(0) @binding(SLOT + 1) var<storage, read> NAME_data: array<DTYPE>;

fn load_NAME(row: u32, column: u32, count: u32) -> vec4f {
    let i = element_index(SLOT, row, column) + min(LANES, vec4u(count - 1u));
    if BOUNDS_CHECKS && max(i.x, i.w) >= arrayLength(&NAME_data) {
        return vec4f(poison());
    }
    let y = vec4<DTYPE>(NAME_data[i.x], NAME_data[i.y], NAME_data[i.z], NAME_data[i.w]);
    return select(vec4f(), vec4f(y), LANES < vec4u(count));
}

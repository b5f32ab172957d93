// Writing a result whose rows are whole fours.
@group(0) @binding(1) var<storage, read_write> out: array<vec4<T>>;

fn store4(index: u32, count: u32, y: vec4f) { out[(index - p.origins.x) / 4u] = vec4<T>(y); }

// Writing up to four values of a result whose rows may have any length.
@group(0) @binding(1) var<storage, read_write> out: array<T>;

fn store4(index: u32, count: u32, y: vec4f) {
    let i = index - p.origins.x;
    out[i] = T(y.x);
    if count > 1u { out[i + 1u] = T(y.y); }
    if count > 2u { out[i + 2u] = T(y.z); }
    if count > 3u { out[i + 3u] = T(y.w); }
}

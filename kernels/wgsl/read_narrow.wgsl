// Reading the operand NAME, whose rows may have any length: up to four values, then zeros.
@group(0) @binding(SLOT + 1) var<storage, read> NAME: array<T>;

fn NAME4(index: u32, count: u32) -> vec4f {
    let i = index - p.origins[SLOT];
    let last = count - 1u;
    let y = vec4<T>(NAME[i], NAME[i + min(last, 1u)], NAME[i + min(last, 2u)], NAME[i + min(last, 3u)]);
    return select(vec4f(), vec4f(y), vec4u(0u, 1u, 2u, 3u) < vec4u(count));
}

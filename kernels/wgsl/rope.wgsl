// A rotary embedding of each head of x, by the cosines and sines in u. A unit is a row, and a thread turns one pair.
// Reference: `ops::reference::rope`.

struct Sizes { positions: u32, width: u32, size: u32, halves: u32 }

@compute @workgroup_size(256)
fn rope(@builtin(global_invocation_id) id: vec3u) {
    let thread = id.x + 256u * skipped;
    let pairs = p.s.size / 2u;
    let row = p.first + thread / (p.s.width / 2u);
    if row >= p.end { return; }
    let pair = thread % pairs;
    let head = row * p.s.width + thread % (p.s.width / 2u) / pairs * p.s.size;
    let at = head + select(2u * pair + vec2u(0u, 1u), pair + vec2u(0u, pairs), p.s.halves == 1u);
    let turn = row % p.s.positions * p.s.size + pair;
    let y = x4(at.x, 1u).x * vec2f(u4(turn, 1u).x, u4(turn + pairs, 1u).x) + x4(at.y, 1u).x * vec2f(-u4(turn + pairs, 1u).x, u4(turn, 1u).x);
    store4(at.x, 1u, y.xxxx);
    store4(at.y, 1u, y.yyyy);
}

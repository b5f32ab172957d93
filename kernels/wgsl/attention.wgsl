// out = softmax(scale * q * k^T + bias) * v for each head, 32 keys at a time, without ever holding the scores
// (Dao 2023). Queries are in x, keys in u and values in v, each `[batch][positions][heads * size]`.
//
// A unit is 64 queries of one head. A group of 128 threads makes up to CHUNKS * 32 of their features, so a larger
// head, such as the VAE's 512, has several groups, each of which computes the scores. A thread has four queries, and
// four keys or four features of a chunk. Any sizes. 14 KiB of workgroup memory. Reference: `ops::reference::attention`.

struct Sizes { queries: u32, keys: u32, heads: u32, key_heads: u32, size: u32, causal: u32, biased: u32, scale: f32 }

@group(0) @binding(5) var<storage, read> bias: array<T>;

const MASKED = -1e30;

// `[four][row % 4][row / 4]`. The first holds queries and then their weights, and the second keys and then values.
var<workgroup> wide: array<vec4f, 512>;
var<workgroup> narrow: array<vec4f, 256>;
var<workgroup> partial: array<vec4f, 128>;

fn wide_at(i: u32) -> mat4x4f { return mat4x4f(wide[i], wide[i + 16u], wide[i + 32u], wide[i + 48u]); }
fn narrow_at(i: u32) -> mat4x4f { return mat4x4f(narrow[i], narrow[i + 8u], narrow[i + 16u], narrow[i + 24u]); }
fn scaled(m: mat4x4f, by: vec4f) -> mat4x4f { return mat4x4f(m[0] * by.x, m[1] * by.y, m[2] * by.z, m[3] * by.w); }

// Four products of one query as powers of two.
fn scores(products: vec4f, head: u32, query: u32, key: u32) -> vec4f {
    let keys = key + vec4u(0u, 1u, 2u, 3u);
    var y = products * p.s.scale;
    if p.s.biased == 1u && query < p.s.queries {
        let at = (head * p.s.queries + query) * p.s.keys + min(keys, vec4u(p.s.keys - 1u)) - p.extra_origin;
        y += vec4f(vec4<T>(bias[at.x], bias[at.y], bias[at.z], bias[at.w]));
    }
    let end = select(p.s.keys, min(p.s.keys, query + 1u), p.s.causal == 1u);
    return select(vec4f(MASKED), y * LOG2_E, keys < vec4u(end));
}

@compute @workgroup_size(128)
fn attention(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let slices = pieces(p.s.size, 32u * CHUNKS);
    let unit = p.first + (id.x + skipped) / slices;
    let first_feature = (id.x + skipped) % slices * 32u * CHUNKS;
    let blocks = pieces(p.s.queries, 64u);
    let first_query = unit % blocks * 64u;
    let head = unit / blocks % p.s.heads;
    let picture = unit / blocks / p.s.heads;
    let query_stride = p.s.heads * p.s.size;
    let key_stride = p.s.key_heads * p.s.size;
    let query_start = picture * p.s.queries * query_stride + head * p.s.size;
    let key_start = picture * p.s.keys * key_stride + head / (p.s.heads / p.s.key_heads) * p.s.size;
    let own = thread / 8u;
    let lane = thread % 8u;
    let query = first_query + 4u * own;
    let visible = select(p.s.keys, min(p.s.keys, first_query + 64u), p.s.causal == 1u);

    var sums: array<mat4x4f, CHUNKS>;
    var peak = vec4f(MASKED);
    var total = vec4f();
    for (var first = 0u; first < visible; first += 32u) {
        var s = mat4x4f();
        for (var start = 0u; start < p.s.size; start += 32u) {
            let feature = start + 4u * lane;
            for (var row = own; row < 64u; row += 16u) {
                var q = vec4f();
                var k = vec4f();
                if feature < p.s.size && first_query + row < p.s.queries {
                    q = x4(query_start + (first_query + row) * query_stride + feature, p.s.size - feature);
                }
                if feature < p.s.size && row < 32u && first + row < p.s.keys {
                    k = u4(key_start + (first + row) * key_stride + feature, p.s.size - feature);
                }
                wide[64u * lane + row % 4u * 16u + row / 4u] = q;
                if row < 32u { narrow[32u * lane + row % 4u * 8u + row / 4u] = k; }
            }
            workgroupBarrier();
            for (var four = 0u; four < min(8u, pieces(p.s.size - start, 4u)); four++) {
                s += transpose(narrow_at(32u * four + lane)) * wide_at(64u * four + own);
            }
            workgroupBarrier();
        }

        let key = first + 4u * lane;
        s = mat4x4f(scores(s[0], head, query, key), scores(s[1], head, query + 1u, key), scores(s[2], head, query + 2u, key), scores(s[3], head, query + 3u, key));
        let by_key = transpose(s);
        partial[thread] = max(max(by_key[0], by_key[1]), max(by_key[2], by_key[3]));
        workgroupBarrier();
        let old = peak;
        for (var i = 0u; i < 8u; i++) { peak = max(peak, partial[8u * own + i]); }
        let fade = exp2(old - peak);
        s = mat4x4f(exp2(s[0] - peak.x), exp2(s[1] - peak.y), exp2(s[2] - peak.z), exp2(s[3] - peak.w));
        total = total * fade + vec4f(1.0) * s;
        for (var i = 0u; i < 4u; i++) { wide[64u * lane + 16u * i + own] = s[i]; }

        for (var chunk = 0u; chunk < CHUNKS; chunk++) {
            let feature = first_feature + 32u * chunk + 4u * lane;
            for (var row = own; row < 32u; row += 16u) {
                var value = vec4f();
                if feature < p.s.size && first + row < p.s.keys {
                    value = v4(key_start + (first + row) * key_stride + feature, p.s.size - feature);
                }
                narrow[8u * row + lane] = value;
            }
            workgroupBarrier();
            var sum = scaled(sums[chunk], fade);
            for (var four = 0u; four < 8u; four++) { sum += narrow_at(32u * four + lane) * wide_at(64u * four + own); }
            sums[chunk] = sum;
            workgroupBarrier();
        }
    }

    partial[thread] = total;
    workgroupBarrier();
    total = vec4f();
    for (var i = 0u; i < 8u; i++) { total += partial[8u * own + i]; }
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        let feature = first_feature + 32u * chunk + 4u * lane;
        let y = scaled(sums[chunk], 1.0 / total);
        for (var i = 0u; i < 4u; i++) {
            if feature < p.s.size && query + i < p.s.queries {
                store4(query_start + (query + i) * query_stride + feature, p.s.size - feature, y[i]);
            }
        }
    }
}

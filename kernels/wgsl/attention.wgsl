// Attention in plain arithmetic, which needs no optional feature. A workgroup of 128 threads makes
// up to HEAD_DIM features, so a larger head, such as the VAE's 512, has several workgroups, each of
// which computes the scores. A thread has four queries, and four keys or four features of a chunk.
//
// 14 KiB of workgroup memory.

const HEAD_CHUNKS = HEAD_DIM / 32u;

// Each is `[vector][row % 4][row / 4]`. The first holds queries and then probabilities, and the
// second keys and then values.
var<workgroup> q_tile: array<vec4f, 512>;
var<workgroup> kv_tile: array<vec4f, 256>;
var<workgroup> partial: array<vec4f, 128>;

fn q_block(i: u32) -> mat4x4f {
    return mat4x4f(q_tile[i], q_tile[i + 16u], q_tile[i + 32u], q_tile[i + 48u]);
}

fn kv_block(i: u32) -> mat4x4f {
    return mat4x4f(kv_tile[i], kv_tile[i + 8u], kv_tile[i + 16u], kv_tile[i + 24u]);
}

fn scale_columns(m: mat4x4f, by: vec4f) -> mat4x4f {
    return mat4x4f(m[0] * by.x, m[1] * by.y, m[2] * by.z, m[3] * by.w);
}

// Loads 32 features of the block's queries, and of 32 keys.
fn load_queries_and_keys(block: Block, first_key: u32, first_feature: u32, thread: u32) {
    let lane = thread % 8u;
    let feature = first_feature + 4u * lane;
    let count = p.op.head_dim - feature;
    for (var row = thread / 8u; row < 64u; row += 16u) {
        let query = block.first_query + row;
        let key = first_key + row;
        var q = vec4f();
        var k = vec4f();
        if feature < p.op.head_dim && query < p.op.queries {
            q = load_query(block.query_row + query, block.query_column + feature, count);
        }
        if feature < p.op.head_dim && row < 32u && key < p.op.keys {
            k = load_key(block.key_row + key, block.key_column + feature, count);
        }
        q_tile[64u * lane + row % 4u * 16u + row / 4u] = q;
        if row < 32u {
            kv_tile[32u * lane + row % 4u * 8u + row / 4u] = k;
        }
    }
}

// Loads 32 features of 32 values.
fn load_values(block: Block, first_key: u32, first_feature: u32, thread: u32) {
    let lane = thread % 8u;
    let feature = first_feature + 4u * lane;
    for (var row = thread / 8u; row < 32u; row += 16u) {
        let key = first_key + row;
        var v = vec4f();
        if feature < p.op.head_dim && key < p.op.keys {
            let count = p.op.head_dim - feature;
            v = load_value(block.key_row + key, block.key_column + feature, count);
        }
        kv_tile[8u * row + lane] = v;
    }
}

@compute @workgroup_size(128)
fn attention(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head_splits = div_ceil(p.op.head_dim, 32u * HEAD_CHUNKS);
    let workgroup_index = id.x + first_workgroup;
    let block = block_of(p.first + workgroup_index / head_splits);
    let first_feature = workgroup_index % head_splits * 32u * HEAD_CHUNKS;
    let query_group = thread / 8u;
    let lane = thread % 8u;
    let query = block.first_query + 4u * query_group;
    let end_key = visible_keys(block.first_query + 64u);

    var sums: array<mat4x4f, HEAD_CHUNKS>;
    var row_max = vec4f(MASKED);
    var row_sum = vec4f();
    for (var first_key = 0u; first_key < end_key; first_key += 32u) {
        var s = mat4x4f();
        for (var start = 0u; start < p.op.head_dim; start += 32u) {
            load_queries_and_keys(block, first_key, start, thread);
            workgroupBarrier();
            for (var i = 0u; i < min(8u, div_ceil(p.op.head_dim - start, 4u)); i++) {
                s += transpose(kv_block(32u * i + lane)) * q_block(64u * i + query_group);
            }
            workgroupBarrier();
        }

        // The online softmax.
        let key = first_key + 4u * lane;
        s[0] = logits(block, s[0], query, key);
        s[1] = logits(block, s[1], query + 1u, key);
        s[2] = logits(block, s[2], query + 2u, key);
        s[3] = logits(block, s[3], query + 3u, key);
        let by_key = transpose(s);
        partial[thread] = max(max(by_key[0], by_key[1]), max(by_key[2], by_key[3]));
        workgroupBarrier();
        let old_max = row_max;
        for (var i = 0u; i < 8u; i++) {
            row_max = max(row_max, partial[8u * query_group + i]);
        }
        let correction = exp2(old_max - row_max);
        s[0] = exp2(s[0] - row_max.x);
        s[1] = exp2(s[1] - row_max.y);
        s[2] = exp2(s[2] - row_max.z);
        s[3] = exp2(s[3] - row_max.w);
        row_sum = row_sum * correction + vec4f(1.0) * s;
        for (var i = 0u; i < 4u; i++) {
            q_tile[64u * lane + 16u * i + query_group] = s[i];
        }

        for (var chunk = 0u; chunk < HEAD_CHUNKS; chunk++) {
            load_values(block, first_key, first_feature + 32u * chunk, thread);
            workgroupBarrier();
            var sum = scale_columns(sums[chunk], correction);
            for (var i = 0u; i < 8u; i++) {
                sum += kv_block(32u * i + lane) * q_block(64u * i + query_group);
            }
            sums[chunk] = sum;
            workgroupBarrier();
        }
    }

    partial[thread] = row_sum;
    workgroupBarrier();
    row_sum = vec4f();
    for (var i = 0u; i < 8u; i++) {
        row_sum += partial[8u * query_group + i];
    }
    for (var chunk = 0u; chunk < HEAD_CHUNKS; chunk++) {
        let feature = first_feature + 32u * chunk + 4u * lane;
        let y = scale_columns(sums[chunk], 1.0 / row_sum);
        for (var i = 0u; i < 4u; i++) {
            if feature < p.op.head_dim && query + i < p.op.queries {
                let row = block.query_row + query + i;
                store_out(row, block.query_column + feature, p.op.head_dim - feature, y[i]);
            }
        }
    }
}

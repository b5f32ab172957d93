// Flash attention (Dao 2023): out = softmax(scale * query * key^T + mask) * value for each head, 32
// keys at a time, without ever holding all the scores. attention.wgsl or attention_cooperative.wgsl
// computes it.
//
// A unit is 64 queries of one head. Any sizes. Reference: `ops::reference`.

struct OpParams {
    batch: u32,
    queries: u32,
    keys: u32,
    heads: u32,
    kv_heads: u32,
    head_dim: u32,
    causal: u32,
    scale: f32,
    has_mask: u32,
    mask_batch_stride: u32,
    mask_head_stride: u32,
    mask_query_stride: u32,
}

// What a workgroup computes.
struct Block {
    first_query: u32,
    // The first rows of its batch item, and the first columns of its head.
    query_row: u32,
    query_column: u32,
    key_row: u32,
    key_column: u32,
    mask_row: u32,
}

// In place of -inf, whose difference from itself is NaN.
const MASKED = -1e30;

fn block_of(unit: u32) -> Block {
    let blocks = div_ceil(p.op.queries, 64u);
    let head = unit / blocks % p.op.heads;
    let item = unit / blocks / p.op.heads;
    var block: Block;
    block.first_query = unit % blocks * 64u;
    block.query_row = item * p.op.queries;
    block.query_column = head * p.op.head_dim;
    block.key_row = item * p.op.keys;
    block.key_column = head / (p.op.heads / p.op.kv_heads) * p.op.head_dim;
    block.mask_row = item * p.op.mask_batch_stride + head * p.op.mask_head_stride;
    return block;
}

// The number of keys that the queries before `end` see.
fn visible_keys(end: u32) -> u32 {
    return select(p.op.keys, min(p.op.keys, end), p.op.causal == 1u);
}

// One query's scores for four keys, as powers of two.
fn logits(block: Block, dots: vec4f, query: u32, key: u32) -> vec4f {
    var y = dots * p.op.scale;
    if p.op.has_mask == 1u && query < p.op.queries && key < p.op.keys {
        y += load_mask(block.mask_row + query * p.op.mask_query_stride, key, p.op.keys - key);
    }
    let hidden = (key + LANES >= vec4u(visible_keys(query + 1u))) | (y < vec4f(0.5 * MASKED));
    return select(y * LOG2_E, vec4f(MASKED), hidden);
}

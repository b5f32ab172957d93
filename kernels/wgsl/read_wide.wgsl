// Reading the operand NAME, whose rows are whole fours.
@group(0) @binding(SLOT + 1) var<storage, read> NAME: array<vec4<T>>;

fn NAME4(index: u32, count: u32) -> vec4f { return vec4f(NAME[(index - p.origins[SLOT]) / 4u]); }

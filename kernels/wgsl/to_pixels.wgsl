// Adds a decoded tile, with its blend weights, to the sums in the workspace, and writes those as
// 8-bit pixels. NaN or infinity sets the word after the last line.
// Reference: `pipeline::tiling` and `pipeline::pixels`.
@group(0) @binding(1) var<storage, read_write> pixels: array<u32>;

const EXPONENT = vec3u(0x7F800000u);

@compute @workgroup_size(256)
fn to_pixels(@builtin(global_invocation_id) id: vec3u) {
    let pixel = p.first + global_thread(id);
    if pixel >= p.end {
        return;
    }
    let decoded = load_x(pixel, 0u, 3u).xyz;
    if any((bitcast<vec3u>(decoded) & EXPONENT) == EXPONENT) {
        pixels[p.op.height * p.op.pitch] = 1u;
    }
    let row_weight = tile.weights[pixel / p.op.tile_width];
    let column_weight = tile.weights[p.op.tile_height + pixel % p.op.tile_width];
    let color = (decoded - p.op.black) / (1.0 - p.op.black) * row_weight * column_weight;

    let position = image_position(pixel);
    let at = 3u * (position.y * p.op.width + position.x);
    let sum = vec3f(workspace[at], workspace[at + 1u], workspace[at + 2u]) + color;
    workspace[at] = sum.x;
    workspace[at + 1u] = sum.y;
    workspace[at + 2u] = sum.z;
    pixels[position.y * p.op.pitch + position.x] = pack4x8unorm(swizzle(vec4f(sum, 1.0)));
}

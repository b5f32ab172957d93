// Reads a tile of a texture, stretched by nearest-neighbour sampling. Reference:
// `pipeline::pixels`.
@group(0) @binding(5) var<storage, read> pixels: array<u32>;

@compute @workgroup_size(256)
fn from_pixels(@builtin(global_invocation_id) id: vec3u) {
    let pixel = p.first + global_thread(id);
    if pixel >= p.end {
        return;
    }
    let position = image_position(pixel);
    let x = position.x * p.op.texture_width / p.op.width;
    let y = position.y * p.op.texture_height / p.op.height;
    let color = swizzle(unpack4x8unorm(pixels[y * p.op.pitch + x]));
    store_out(pixel, 0u, 3u, p.op.black + (1.0 - p.op.black) * color);
}

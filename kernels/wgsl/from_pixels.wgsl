// A tile of a host's picture, which is first stretched to `height` by `width` by repeating or dropping pixels.
// A unit is a pixel of the tile. Reference: `pipeline::pixels`.

struct Sizes {
    height: u32, width: u32, top: u32, left: u32, tile_width: u32, pitch: u32, blue_first: u32, black: f32,
    source_height: u32, source_width: u32,
}

@group(0) @binding(5) var<storage, read> pixels: array<u32>;

@compute @workgroup_size(256)
fn from_pixels(@builtin(global_invocation_id) id: vec3u) {
    let i = p.first + id.x + 256u * skipped;
    if i >= p.end { return; }
    let y = (p.s.top + i / p.s.tile_width) % p.s.height * p.s.source_height / p.s.height;
    let x = (p.s.left + i % p.s.tile_width) % p.s.width * p.s.source_width / p.s.width;
    let levels = unpack4x8unorm(pixels[y * p.s.pitch + x]);
    store4(3u * i, 3u, p.s.black + (1.0 - p.s.black) * select(levels, levels.zyxw, p.s.blue_first == 1u));
}

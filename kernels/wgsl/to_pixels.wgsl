// Adds a decoded tile, weighted by f down and g across, to the sums in the scratch, and writes those as 8-bit pixels.
// A unit is a pixel of the tile. Reference: `pipeline::tiling::Grid::apply` and `pipeline::pixels::to_image`.

struct Sizes { height: u32, width: u32, top: u32, left: u32, tile_width: u32, pitch: u32, blue_first: u32, black: f32 }

@group(0) @binding(1) var<storage, read_write> pixels: array<u32>;

// Sets the word after the last line if any value is NaN or infinite.
@compute @workgroup_size(256)
fn check_pixels(@builtin(global_invocation_id) id: vec3u) {
    let i = p.first + id.x + 256u * skipped;
    if i < p.end && any((bitcast<vec4u>(x4(3u * i, 3u)) & vec4u(0x7F800000u)) == vec4u(0x7F800000u)) {
        pixels[p.s.height * p.s.pitch] = 1u;
    }
}

@compute @workgroup_size(256)
fn to_pixels(@builtin(global_invocation_id) id: vec3u) {
    let i = p.first + id.x + 256u * skipped;
    if i >= p.end { return; }
    let y = (p.s.top + i / p.s.tile_width) % p.s.height;
    let x = (p.s.left + i % p.s.tile_width) % p.s.width;
    let at = 3u * (y * p.s.width + x);
    let share = (x4(3u * i, 3u).xyz - p.s.black) / (1.0 - p.s.black) * f[i / p.s.tile_width] * g[i % p.s.tile_width];
    let sum = vec3f(scratch[at], scratch[at + 1u], scratch[at + 2u]) + share;
    scratch[at] = sum.x;
    scratch[at + 1u] = sum.y;
    scratch[at + 2u] = sum.z;
    pixels[y * p.s.pitch + x] = pack4x8unorm(vec4f(select(sum, sum.zyx, p.s.blue_first == 1u), 1.0));
}

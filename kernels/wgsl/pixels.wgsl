// What the two kernels between a host's texture and a VAE tile share. A unit is a pixel of the
// tile.

struct OpParams {
    // What the texture is stretched to.
    height: u32,
    width: u32,
    texture_height: u32,
    texture_width: u32,
    // The pixels from one line of the texture's copy to the next.
    pitch: u32,
    tile_height: u32,
    tile_width: u32,
    is_bgra: u32,
    // The network's value for black. White is 1.
    black: f32,
}

// What changes from one tile to the next.
struct TileData {
    top: u32,
    left: u32,
    // The blend weight of each row, and then of each column.
    weights: array<f32>,
}

@group(0) @binding(6) var<storage, read> tile: TileData;

// The x and y of a tile's pixel in the image, which continues at the far side of an edge.
fn image_position(pixel: u32) -> vec2u {
    let x = (tile.left + pixel % p.op.tile_width) % p.op.width;
    let y = (tile.top + pixel / p.op.tile_width) % p.op.height;
    return vec2u(x, y);
}

fn swizzle(color: vec4f) -> vec4f {
    return select(color, color.zyxw, p.op.is_bgra == 1u);
}

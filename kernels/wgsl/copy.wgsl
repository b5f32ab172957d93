// Copies rows of `width` values between two strided places, for joining and narrowing. A unit is four values.

struct Sizes { width: u32, to_offset: u32, to_stride: u32, from_offset: u32, from_stride: u32 }

@compute @workgroup_size(256)
fn copy(@builtin(global_invocation_id) id: vec3u) {
    let unit = p.first + id.x + 256u * skipped;
    let row = unit / pieces(p.s.width, 4u);
    let column = unit % pieces(p.s.width, 4u) * 4u;
    if unit < p.end {
        let y = x4(p.s.from_offset + row * p.s.from_stride + column, p.s.width - column);
        store4(p.s.to_offset + row * p.s.to_stride + column, p.s.width - column, y);
    }
}

// A layer's f32 vectors. They end with padding, so four elements can always be read.
@group(0) @binding(6) var<storage, read> bias: array<f32>;
// A norm's weight, or a quantized weight's scales.
@group(0) @binding(7) var<storage, read> scales: array<f32>;

fn load_bias(i: u32) -> vec4f {
    return vec4f(bias[i], bias[i + 1u], bias[i + 2u], bias[i + 3u]);
}

fn load_scales(i: u32) -> vec4f {
    return vec4f(scales[i], scales[i + 1u], scales[i + 2u], scales[i + 3u]);
}

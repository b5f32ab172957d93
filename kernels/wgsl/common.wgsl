// What every kernel shares. `kernels.rs` puts before it `T`, the type of a plan's activations, and the constants of
// a variant. Arithmetic is always f32.
//
// A dispatch computes the units from `first` to `end` of an operation, and is bound to just the part of each operand
// that they touch. Kernels index whole operands, and the accessors take off where that part begins.

struct Params {
    origins: vec4u, // of out, x, u and v
    extra_origin: u32,
    first: u32,
    end: u32,
    @align(16) s: Sizes,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(6) var<storage, read> f: array<f32>;
@group(0) @binding(7) var<storage, read> g: array<f32>;
@group(0) @binding(8) var<storage, read_write> scratch: array<f32>;
// The groups that an earlier slice has run.
@group(1) @binding(0) var<uniform> skipped: u32;

const LOG2_E = 1.4426950408889634;

fn pieces(count: u32, size: u32) -> u32 { return (count + size - 1u) / size; }

// Vectors of weights end with padding, so four can always be read.
fn f4(i: u32) -> vec4f { return vec4f(f[i], f[i + 1u], f[i + 2u], f[i + 3u]); }
fn g4(i: u32) -> vec4f { return vec4f(g[i], g[i + 1u], g[i + 2u], g[i + 3u]); }

fn scratch4(i: u32) -> vec4f { return vec4f(scratch[i], scratch[i + 1u], scratch[i + 2u], scratch[i + 3u]); }

fn set_scratch4(i: u32, y: vec4f) {
    scratch[i] = y.x;
    scratch[i + 1u] = y.y;
    scratch[i + 2u] = y.z;
    scratch[i + 3u] = y.w;
}

// Numbered as `Activation::number`.
fn activated(y: vec4f, activation: u32) -> vec4f {
    var of_y = y;
    switch activation {
        case 0u: { return y; }
        case 5u: { return select(y, vec4f(), y < vec4f()); }
        case 2u: {
            // The tail of the normal distribution, from Abramowitz and Stegun 7.1.26.
            let t = 1.0 / (1.0 + 0.23164189 * abs(y));
            let series = ((((0.5307027 * t - 0.72657603) * t + 0.71070687) * t - 0.14224837) * t + 0.1274148) * t;
            return select(y, vec4f(), y < vec4f()) - abs(y) * series * exp2(max(-0.5 * LOG2_E * y * y, vec4f(-126.0)));
        }
        case 3u: { of_y = 1.702 * y; }
        case 4u: { of_y = y * (1.5957691 + 0.071354816 * y * y); }
        default: {}
    }
    return y / (1.0 + exp2(min(-LOG2_E * of_y, vec4f(100.0))));
}

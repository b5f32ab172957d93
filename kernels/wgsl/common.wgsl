// What every kernel shares. `shader.rs` puts before it `T`, the compute dtype, and the constants of
// a variant. Arithmetic is always f32.
//
// A dispatch computes the units from `first` to `end` of an op, and is bound to just the part of
// each tensor that they touch. Kernels index whole tensors, and `TensorLayout.base` corrects that.

struct TensorLayout {
    // Where its first element would be in the binding, modulo 2^32.
    base: u32,
    @size(12) row_stride: u32,
}

struct Params {
    tensors: array<TensorLayout, 5>,
    first: u32,
    end: u32,
    @align(16) op: OpParams,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(8) var<storage, read_write> workspace: array<f32>;
// The workgroups that an earlier slice has run.
@group(1) @binding(0) var<uniform> first_workgroup: u32;

const LOG2_E = 1.4426950408889634;
const LANES = vec4u(0u, 1u, 2u, 3u);

fn div_ceil(count: u32, size: u32) -> u32 {
    return (count + size - 1u) / size;
}

// The thread's index in a dispatch whose workgroups have 256.
fn global_thread(id: vec3u) -> u32 {
    return id.x + 256u * first_workgroup;
}

fn element_index(slot: u32, row: u32, column: u32) -> u32 {
    return p.tensors[slot].base + row * p.tensors[slot].row_stride + column;
}

// With BOUNDS_CHECKS, an access outside a binding puts this NaN in the result, so that a test fails
// where clamping would hide it. WGSL allows no constant NaN.
fn poison() -> f32 {
    return bitcast<f32>(0x7FC00000u | p.end);
}

fn load_workspace(i: u32) -> vec4f {
    return vec4f(workspace[i], workspace[i + 1u], workspace[i + 2u], workspace[i + 3u]);
}

fn store_workspace(i: u32, y: vec4f) {
    workspace[i] = y.x;
    workspace[i + 1u] = y.y;
    workspace[i + 2u] = y.z;
    workspace[i + 3u] = y.w;
}

// What to store of a result. Past f16's range Direct3D saturates a conversion, and Vulkan may, so
// no infinity would show the overflow. It is flagged in the workspace's last word instead.
fn narrowed(y: vec4f, count: u32, is_f16: bool) -> vec4f {
    if !is_f16 {
        return y;
    }
    let is_finite = abs(y) <= vec4f(3e38);
    let overflows = (abs(y) >= vec4f(65520.0)) & is_finite & (LANES < vec4u(count));
    if any(overflows) {
        workspace[arrayLength(&workspace) - 1u] = 1.0;
    }
    return select(y, sign(y) * 65504.0, overflows);
}

// It passes NaN on, which `max` need not.
fn relu(y: vec4f) -> vec4f {
    return select(y, vec4f(), y < vec4f());
}

// The tail of the normal distribution is from Abramowitz and Stegun 7.1.26.
fn gelu(y: vec4f) -> vec4f {
    let t = 1.0 / (1.0 + 0.23164189 * abs(y));
    var series = 0.5307027 * t - 0.72657603;
    series = series * t + 0.71070687;
    series = series * t - 0.14224837;
    series = series * t + 0.1274148;
    let density = exp2(max(-0.5 * LOG2_E * y * y, vec4f(-126.0)));
    return relu(y) - abs(y) * (series * t) * density;
}

// Numbered as `ops::Activation`. SiLU, quick GELU and tanh GELU are each `y * sigmoid(logit)`.
fn activate(y: vec4f, activation: u32) -> vec4f {
    var logit = y;
    switch activation {
        case 0u: {
            return y;
        }
        case 2u: {
            return gelu(y);
        }
        case 3u: {
            logit = 1.702 * y;
        }
        case 4u: {
            logit = y * (1.5957691 + 0.071354816 * y * y);
        }
        case 5u: {
            return tanh(clamp(y, vec4f(-20.0), vec4f(20.0)));
        }
        case 6u: {
            return relu(y);
        }
        case 7u: {
            return select(y, 0.2 * y, y < vec4f());
        }
        case 8u: {
            return -relu(-y);
        }
        default: {}
    }
    return y / (1.0 + exp2(min(-LOG2_E * logit, vec4f(100.0))));
}

//! The embedded WGSL, and how a kernel's source is put together from it.

use crate::plan::DType;
use crate::weights::Encoding;

macro_rules! wgsl {
    ($($file:literal),*) => {
        concat!($(include_str!(concat!("../../../kernels/wgsl/", $file, ".wgsl"))),*)
    };
}

/// Debug builds, and so the tests, check each access of a shader.
pub(super) const BOUNDS_CHECKS: bool = cfg!(debug_assertions);

/// The first bindings may be tensors: the result, three inputs and attention's mask.
pub(super) const TENSOR_SLOTS: usize = 5;

/// The kernel size of a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Taps {
    pub time: usize,
    pub y: usize,
    pub x: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct GemmConfig {
    pub tile: usize,
    pub is_cooperative: bool,
    pub encoding: Encoding,
    pub conv: Option<Taps>,
}

/// An entry point and its constants. Sizes are parameters, so a model needs only a few dozen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(super) enum EntryPoint {
    Gemm(GemmConfig),
    SplitKReduce,
    Repack(Encoding),
    Attention { max_head_dim: usize },
    Norm,
    GroupNormStatistics,
    GroupNormAffine,
    GroupNormApply,
    Rope,
    Elementwise,
    Copy,
    FromPixels,
    ToPixels,
}

impl EntryPoint {
    /// Its function in WGSL.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The names under which it loads the tensors of slot 1 and on.
    fn inputs(self) -> &'static [&'static str] {
        match self {
            Self::Gemm(_) | Self::SplitKReduce | Self::Elementwise => &["x", "gate", "residual"],
            Self::Attention { .. } => &["query", "key", "value", "mask"],
            Self::Norm => &["x", "scale", "shift"],
            Self::Rope => &["x", "table"],
            Self::Repack(_) | Self::FromPixels => &[],
            _ => &["x"],
        }
    }

    /// Whether its result is a tensor, and not raw words.
    fn stores_tensor(self) -> bool {
        !matches!(self, Self::Repack(_) | Self::ToPixels)
    }

    fn body(self, subgroups: bool) -> String {
        let sum = if subgroups {
            wgsl!("sum_subgroups")
        } else {
            wgsl!("sum_shared")
        };
        match self {
            Self::Gemm(config) => gemm_body(config),
            Self::SplitKReduce => gemm_body(GemmConfig {
                tile: 64,
                is_cooperative: false,
                encoding: Encoding::F32,
                conv: None,
            }),
            Self::Repack(encoding) => {
                constant("ENCODING", encoding.kernel_id()) + wgsl!("vectors", "encodings", "repack")
            }
            Self::Attention { max_head_dim } => {
                constant("HEAD_CHUNKS", max_head_dim / 32) + wgsl!("attention")
            }
            Self::Norm => [sum, wgsl!("vectors", "norm")].concat(),
            Self::GroupNormStatistics | Self::GroupNormAffine | Self::GroupNormApply => {
                [sum, wgsl!("vectors", "group_norm")].concat()
            }
            Self::Rope => wgsl!("rope").into(),
            Self::Elementwise => wgsl!("vectors", "epilogue", "elementwise").into(),
            Self::Copy => wgsl!("copy").into(),
            Self::FromPixels => wgsl!("pixels", "from_pixels").into(),
            Self::ToPixels => wgsl!("pixels", "to_pixels").into(),
        }
    }
}

fn constant(name: &str, value: usize) -> String {
    format!("const {name} = {value}u;\n")
}

fn gemm_body(config: GemmConfig) -> String {
    let Taps { time, y, x } = config.conv.unwrap_or(Taps {
        time: 1,
        y: 1,
        x: 1,
    });
    let mut source = constant("TILE", config.tile);
    source += &constant("ENCODING", config.encoding.kernel_id());
    source += &format!("const IS_CONV = {};\n", config.conv.is_some());
    source += &format!("const KERNEL = vec3u({time}u, {y}u, {x}u);\n");
    source += wgsl!("vectors", "epilogue", "encodings", "gemm");
    source += if config.is_cooperative {
        wgsl!("gemm_cooperative")
    } else {
        wgsl!("gemm_tiled")
    };
    source
}

/// How a shader accesses one tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TensorFormat {
    pub dtype: DType,
    /// Whether every access is an aligned vector of four.
    pub is_vectorized: bool,
}

impl TensorFormat {
    fn instantiate(self, vector_template: &str, scalar_template: &str) -> String {
        let template = if self.is_vectorized {
            vector_template
        } else {
            scalar_template
        };
        template.replace("DTYPE", &self.dtype.to_string())
    }
}

/// All that a pipeline depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Shader {
    pub entry_point: EntryPoint,
    /// The compute dtype. A tensor is in that, or in f32.
    pub dtype: DType,
    pub tensors: [TensorFormat; TENSOR_SLOTS],
}

impl Shader {
    pub fn source(&self, subgroups: bool) -> String {
        let mut source = String::new();
        if self.dtype == DType::F16 {
            source += "enable f16;\n";
        }
        if matches!(self.entry_point, EntryPoint::Gemm(config) if config.is_cooperative) {
            source += "enable wgpu_cooperative_matrix;\n";
        }
        source += &format!("alias T = {};\n", self.dtype);
        source += &format!("const BOUNDS_CHECKS = {BOUNDS_CHECKS};\n");
        source += wgsl!("common");
        if self.entry_point.stores_tensor() {
            source += &self.tensors[0].instantiate(wgsl!("store_vector"), wgsl!("store_scalar"));
        }
        for (slot, name) in (1..).zip(self.entry_point.inputs()) {
            let load = self.tensors[slot].instantiate(wgsl!("load_vector"), wgsl!("load_scalar"));
            source += &load
                .replace("NAME", name)
                .replace("SLOT", &format!("{slot}u"));
        }
        source + &self.entry_point.body(subgroups)
    }
}

#[cfg(test)]
mod tests {
    use wgpu::naga::front::wgsl;
    use wgpu::naga::valid::{Capabilities, ValidationFlags, Validator};

    use super::*;

    /// No software adapter can run this variant, so it is only compiled.
    #[test]
    fn the_cooperative_gemm_is_valid() {
        let format = TensorFormat {
            dtype: DType::F16,
            is_vectorized: true,
        };
        let shader = Shader {
            entry_point: EntryPoint::Gemm(GemmConfig {
                tile: 128,
                is_cooperative: true,
                encoding: Encoding::F16,
                conv: Some(Taps {
                    time: 1,
                    y: 3,
                    x: 3,
                }),
            }),
            dtype: DType::F16,
            tensors: [format; TENSOR_SLOTS],
        };
        let source = shader.source(true);
        assert!(source.contains("coopMultiplyAdd"));
        let module = wgsl::parse_str(&source)
            .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
        let mut validator = Validator::new(ValidationFlags::all(), Capabilities::all());
        validator.validate(&module).unwrap();
    }
}

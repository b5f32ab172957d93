//! The embedded WGSL, and how a kernel's source is put together from it.

use super::capabilities::CooperativeMatrices;
use crate::plan::DType;
use crate::weights::Encoding;

macro_rules! wgsl {
    ($($file:literal),*) => {
        concat!($(include_str!(concat!("../../../kernels/wgsl/", $file, ".wgsl"))),*)
    };
}

/// All that the self-check covers. A change to any calls for a new one.
pub(super) static SOURCES: &[&str] = &[
    wgsl!("attention", "attention_cooperative", "attention_problem"),
    wgsl!("common", "copy", "elementwise", "encodings", "epilogue"),
    wgsl!("gemm", "gemm_cooperative", "gemm_int8", "gemm_tiled"),
    wgsl!(
        "group_norm",
        "norm",
        "repack",
        "rope",
        "sum_shared",
        "sum_subgroups"
    ),
    wgsl!(
        "load_scalar",
        "load_vector",
        "store_scalar",
        "store_vector",
        "vectors"
    ),
];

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
pub(super) enum Arithmetic {
    Plain,
    Int8,
    Cooperative(CooperativeMatrices),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct GemmConfig {
    pub tile: usize,
    pub arithmetic: Arithmetic,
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
    Attention {
        max_head_dim: usize,
        cooperative: Option<CooperativeMatrices>,
    },
    Norm {
        subgroups: bool,
    },
    GroupNormStatistics,
    GroupNormAffine {
        subgroups: bool,
    },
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
            Self::Norm { .. } => &["x", "scale", "shift"],
            Self::Rope => &["x", "table"],
            Self::Repack(_) | Self::FromPixels => &[],
            _ => &["x"],
        }
    }

    /// Whether its result is a tensor, and not raw words.
    fn stores_tensor(self) -> bool {
        !matches!(self, Self::Repack(_) | Self::ToPixels)
    }

    fn cooperative_matrices(self) -> Option<CooperativeMatrices> {
        match self {
            Self::Gemm(GemmConfig {
                arithmetic: Arithmetic::Cooperative(matrices),
                ..
            }) => Some(matrices),
            Self::Attention { cooperative, .. } => cooperative,
            _ => None,
        }
    }

    fn body(self) -> String {
        let sum = match self {
            Self::Norm { subgroups: true } | Self::GroupNormAffine { subgroups: true } => {
                wgsl!("sum_subgroups")
            }
            _ => wgsl!("sum_shared"),
        };
        match self {
            Self::Gemm(config) => gemm_body(config),
            Self::SplitKReduce => gemm_body(GemmConfig {
                tile: 64,
                arithmetic: Arithmetic::Plain,
                encoding: Encoding::F32,
                conv: None,
            }),
            Self::Repack(encoding) => {
                constant("ENCODING", encoding.kernel_id()) + wgsl!("vectors", "encodings", "repack")
            }
            Self::Attention {
                max_head_dim,
                cooperative,
            } => {
                let kernel = match cooperative {
                    Some(_) => wgsl!("attention_problem", "attention_cooperative"),
                    None => wgsl!("attention_problem", "attention"),
                };
                constant("HEAD_DIM", max_head_dim) + kernel
            }
            Self::Norm { .. } => [sum, wgsl!("vectors", "norm")].concat(),
            Self::GroupNormStatistics | Self::GroupNormAffine { .. } | Self::GroupNormApply => {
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
    source += match config.arithmetic {
        Arithmetic::Plain => wgsl!("gemm_tiled"),
        Arithmetic::Int8 => wgsl!("gemm_int8"),
        Arithmetic::Cooperative(_) => wgsl!("gemm_cooperative"),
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
        let is_narrow = self.dtype == DType::F16;
        template
            .replace("DTYPE", &self.dtype.to_string())
            .replace("IS_NARROW", &is_narrow.to_string())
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
    pub fn source(&self, bounds_checks: bool) -> String {
        let mut source = String::new();
        if self.dtype == DType::F16 {
            source += "enable f16;\n";
        }
        if let Some(CooperativeMatrices {
            side,
            subgroup_size,
        }) = self.entry_point.cooperative_matrices()
        {
            source += "enable wgpu_cooperative_matrix;\n";
            source += &constant("SIDE", side);
            source += &constant("MAX_SUBGROUP_SIZE", subgroup_size);
            source += &format!("alias FragmentA = coop_mat{side}x{side}<f16, A>;\n");
            source += &format!("alias FragmentB = coop_mat{side}x{side}<f16, B>;\n");
            source += &format!("alias Accumulator = coop_mat{side}x{side}<f32, C>;\n");
        }
        source += &format!("alias T = {};\n", self.dtype);
        source += &format!("const BOUNDS_CHECKS = {bounds_checks};\n");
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
        source + &self.entry_point.body()
    }
}

//! The shaders that the adapter at hand may never be asked to run.

use std::fs;
use std::path::Path;

use candle_core::quantized::GgmlDType;
use wgpu::naga::ShaderStage;
use wgpu::naga::back::spv;
use wgpu::naga::front::wgsl;
use wgpu::naga::valid::{Capabilities, ValidationFlags, Validator};

use super::capabilities::{COOPERATIVE_ATTENTION, CooperativeMatrices, PLAIN_ATTENTION};
use super::shader::{Arithmetic, EntryPoint, GemmConfig, Shader, TENSOR_SLOTS, Taps, TensorFormat};
use crate::plan::DType;
use crate::weights::Encoding;

type Named = (String, EntryPoint);

fn shader(entry_point: EntryPoint, dtype: DType) -> Shader {
    let format = TensorFormat {
        dtype,
        is_vectorized: true,
    };
    Shader {
        entry_point,
        dtype,
        tensors: [format; TENSOR_SLOTS],
    }
}

/// A variant as a linear layer, as a convolution, and on quantized weights.
fn gemms(name: &str, tile: usize, arithmetic: Arithmetic) -> Vec<Named> {
    let taps = Taps {
        time: 1,
        y: 3,
        x: 3,
    };
    let mut problems = vec![
        ("q8_0", Encoding::Blocks(GgmlDType::Q8_0), None),
        ("q4_k", Encoding::Blocks(GgmlDType::Q4K), None),
    ];
    if arithmetic != Arithmetic::Int8 {
        problems.push(("linear", Encoding::F16, None));
        problems.push(("3x3", Encoding::F16, Some(taps)));
    }
    let named = |(problem, encoding, conv)| {
        let config = GemmConfig {
            tile,
            arithmetic,
            encoding,
            conv,
        };
        let name = format!("{name}_{tile}x{tile} {problem}");
        (name, EntryPoint::Gemm(config))
    };
    problems.into_iter().map(named).collect()
}

fn attentions(variants: &[(&str, usize)], cooperative: Option<CooperativeMatrices>) -> Vec<Named> {
    let named = |&(name, max_head_dim): &(&str, usize)| {
        let entry_point = EntryPoint::Attention {
            max_head_dim,
            cooperative,
        };
        (name.into(), entry_point)
    };
    variants.iter().map(named).collect()
}

fn cooperative_variants(matrices: CooperativeMatrices) -> Vec<Named> {
    let gemms = |tile| gemms("gemm_cooperative", tile, Arithmetic::Cooperative(matrices));
    let attentions = attentions(&COOPERATIVE_ATTENTION, Some(matrices));
    [gemms(128), gemms(64), attentions].concat()
}

fn plain_variants() -> Vec<Named> {
    let subgroups = true;
    let memory_bound = [
        EntryPoint::SplitKReduce,
        EntryPoint::Norm { subgroups },
        EntryPoint::GroupNormStatistics,
        EntryPoint::GroupNormAffine { subgroups },
        EntryPoint::GroupNormApply,
        EntryPoint::Rope,
        EntryPoint::Elementwise,
        EntryPoint::Copy,
    ];
    let named = |entry_point: EntryPoint| (entry_point.name().into(), entry_point);
    [
        gemms("gemm", 128, Arithmetic::Plain),
        gemms("gemm", 64, Arithmetic::Plain),
        attentions(&PLAIN_ATTENTION, None),
        memory_bound.map(named).into(),
    ]
    .concat()
}

/// As wgpu gives it to a Vulkan driver in a release build.
fn spir_v(name: &str, shader: Shader) -> Vec<u32> {
    let source = shader.source(false);
    let module = wgsl::parse_str(&source)
        .unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(&source)));
    let info = Validator::new(ValidationFlags::all(), Capabilities::all())
        .validate(&module)
        .unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(&source)));
    let options = spv::Options {
        lang_version: (1, 6),
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        ..spv::Options::default()
    };
    let pipeline = spv::PipelineOptions {
        shader_stage: ShaderStage::Compute,
        entry_point: shader.entry_point.name().into(),
    };
    spv::write_vec(&module, &info, &options, Some(&pipeline)).unwrap()
}

/// `tools/kernel_report` names a folder for them in `RUSHLIGHT_TEST_SPIR_V`.
#[test]
fn every_variant_is_valid_and_translates_to_spir_v() {
    let cooperative = |side, subgroup_size| {
        cooperative_variants(CooperativeMatrices {
            side,
            subgroup_size,
        })
    };
    let int8 = gemms("gemm_int8", 128, Arithmetic::Int8);
    let groups = [
        ("f32", DType::F32, [plain_variants(), int8].concat()),
        ("f16", DType::F16, plain_variants()),
        ("16x16 by 64", DType::F16, cooperative(16, 64)),
        ("16x16 by 32", DType::F16, cooperative(16, 32)),
        ("8x8 by 32", DType::F16, cooperative(8, 32)),
    ];
    for (group, dtype, variants) in groups {
        for (name, entry_point) in variants {
            let words = spir_v(&name, shader(entry_point, dtype));
            if let Some(root) = std::env::var_os("RUSHLIGHT_TEST_SPIR_V") {
                let folder = Path::new(&root).join(group);
                fs::create_dir_all(&folder).unwrap();
                let file = format!("{name}.{}.spv", entry_point.name());
                fs::write(folder.join(file), bytemuck::cast_slice(&words)).unwrap();
            }
        }
    }
}

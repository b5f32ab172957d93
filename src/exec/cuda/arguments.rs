//! Each kernel's argument struct, as its `.cu` file declares it. Addresses are 0 for null.

use bytemuck::{Pod, Zeroable};

use crate::exec::gpu::{
    AttentionParams, CopyParams, ElementwiseParams, GemmParams, GroupNormParams, Int, NormParams,
    RepackParams, RopeParams,
};

macro_rules! ptx {
    ($name:literal) => {
        concat!(
            include_str!(concat!("../../../kernels/cuda/ptx/", $name, ".ptx")),
            "\0"
        )
    };
}

static ATTENTION_PTX: &str = ptx!("attention");
static ELEMENTWISE_PTX: &str = ptx!("elementwise");
static GEMM_PTX: &str = ptx!("gemm");
static NORM_PTX: &str = ptx!("norm");
static REPACK_PTX: &str = ptx!("repack");

pub(super) trait Arguments: Pod {
    /// The PTX of the kernels that take it, with a zero byte at the end.
    fn module() -> &'static str;
}

macro_rules! arguments {
    ($name:ident in $module:ident { $($field:ident: $type:ty,)* }) => {
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        pub(super) struct $name {
            $(pub $field: $type,)*
        }

        impl Arguments for $name {
            fn module() -> &'static str {
                $module
            }
        }
    };
}

/// A matrix in the compute dtype, or in f32.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Tensor {
    pub data: u64,
    pub row_stride: Int,
    pub is_f32: Int,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct EpilogueOperands {
    pub out: Tensor,
    pub gate: Tensor,
    pub residual: Tensor,
    pub bias: u64,
}

arguments!(GemmArguments in GEMM_PTX {
    epilogue: EpilogueOperands,
    x: Tensor,
    weight: u64,
    scales: u64,
    workspace: u64,
    params: GemmParams,
});

arguments!(AttentionArguments in ATTENTION_PTX {
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    params: AttentionParams,
});

arguments!(GroupNormArguments in NORM_PTX {
    out: Tensor,
    x: Tensor,
    weight: u64,
    bias: u64,
    workspace: u64,
    params: GroupNormParams,
});

arguments!(NormArguments in NORM_PTX {
    out: Tensor,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    weight: u64,
    bias: u64,
    params: NormParams,
});

arguments!(RopeArguments in ELEMENTWISE_PTX {
    out: Tensor,
    x: Tensor,
    table: Tensor,
    params: RopeParams,
});

arguments!(ElementwiseArguments in ELEMENTWISE_PTX {
    epilogue: EpilogueOperands,
    x: Tensor,
    params: ElementwiseParams,
});

arguments!(CopyArguments in ELEMENTWISE_PTX {
    out: Tensor,
    from: Tensor,
    params: CopyParams,
});

arguments!(RepackArguments in REPACK_PTX {
    out: u64,
    data: u64,
    scales: u64,
    lora_up: u64,
    lora_down: u64,
    params: RepackParams,
});

#[cfg(test)]
mod tests {
    use super::*;

    /// NVIDIA's compiler states each kernel's parameter size in the PTX.
    #[track_caller]
    fn assert_size_matches<A: Arguments>(kernel: &str) {
        let declaration = format!(".align 8 .b8 {kernel}_param_0[{}]", size_of::<A>());
        assert!(A::module().contains(&declaration), "no {declaration}");
    }

    #[test]
    fn each_struct_is_as_large_as_its_kernel_expects() {
        assert_size_matches::<GemmArguments>("gemm_128_f16");
        assert_size_matches::<AttentionArguments>("attention_64_bf16");
        assert_size_matches::<GroupNormArguments>("group_norm_apply_f32");
        assert_size_matches::<NormArguments>("norm_f16");
        assert_size_matches::<RopeArguments>("rope_f16");
        assert_size_matches::<ElementwiseArguments>("elementwise_f16");
        assert_size_matches::<CopyArguments>("copy_f16");
        assert_size_matches::<RepackArguments>("repack");
    }
}

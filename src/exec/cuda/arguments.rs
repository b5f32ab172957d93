//! Each kernel's argument struct, as its `.cu` file declares it. Addresses are 0 for null.

use bytemuck::{Pod, Zeroable};

use super::tensor_map::TensorMap;
use crate::exec::gpu::{
    AttentionParams, CopyParams, ElementwiseParams, GemmParams, GroupNormParams, Int, NormParams,
    RepackParams, RopeParams,
};

macro_rules! arguments {
    ($name:ident { $($field:ident: $type:ty,)* }) => {
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        pub(super) struct $name {
            $(pub $field: $type,)*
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

arguments!(GemmArguments {
    epilogue: EpilogueOperands,
    x: Tensor,
    weight: u64,
    scales: u64,
    workspace: u64,
    params: GemmParams,
    stages: Int,
    unused: Int,
});

arguments!(AttentionArguments {
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    params: AttentionParams,
});

arguments!(WgmmaArguments {
    x_map: TensorMap,
    weight_map: TensorMap,
    gemm: GemmArguments,
    fetch: u32,
    padding: u32,
});

arguments!(WgmmaAttentionArguments {
    query_map: TensorMap,
    key_map: TensorMap,
    value_map: TensorMap,
    attention: AttentionArguments,
});

arguments!(GroupNormArguments {
    out: Tensor,
    x: Tensor,
    weight: u64,
    bias: u64,
    workspace: u64,
    params: GroupNormParams,
});

arguments!(NormArguments {
    out: Tensor,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    weight: u64,
    bias: u64,
    params: NormParams,
});

arguments!(RopeArguments {
    out: Tensor,
    x: Tensor,
    table: Tensor,
    params: RopeParams,
});

arguments!(ElementwiseArguments {
    epilogue: EpilogueOperands,
    x: Tensor,
    params: ElementwiseParams,
});

arguments!(CopyArguments {
    out: Tensor,
    from: Tensor,
    params: CopyParams,
});

arguments!(RepackArguments {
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
    use crate::exec::cuda::ptx;

    /// NVIDIA's compiler states each kernel's parameter size in the PTX.
    #[track_caller]
    fn assert_size_matches<A>(kernel: &str) {
        // Hopper's structs start with tensor maps.
        let is_hopper = kernel.contains("wgmma");
        let (capability, alignment) = if is_hopper { (90, 64) } else { (86, 8) };
        let size = size_of::<A>();
        let declaration = format!(".align {alignment} .b8 {kernel}_param_0[{size}]");
        let module = ptx::Ptx::default().module(kernel, capability).unwrap();
        let module = module.into_string().unwrap();
        assert!(module.contains(&declaration), "no {declaration}");
    }

    #[test]
    fn each_struct_is_as_large_as_its_kernel_expects() {
        assert_size_matches::<GemmArguments>("gemm_128x128_f16");
        assert_size_matches::<AttentionArguments>("attention_64_bf16");
        assert_size_matches::<WgmmaArguments>("gemm_wgmma_128x256_f16");
        assert_size_matches::<WgmmaAttentionArguments>("attention_wgmma_64_f16");
        assert_size_matches::<GroupNormArguments>("group_norm_apply_f32");
        assert_size_matches::<NormArguments>("norm_f16");
        assert_size_matches::<RopeArguments>("rope_f16");
        assert_size_matches::<ElementwiseArguments>("elementwise_f16");
        assert_size_matches::<CopyArguments>("copy_f16");
        assert_size_matches::<RepackArguments>("repack");
    }
}

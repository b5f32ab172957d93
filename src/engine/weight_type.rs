//! The types that weights can be held or written in.

use candle_core::quantized::GgmlDType;

use crate::weights::Encoding;

/// The precision of a model's weights. On the CPU the arithmetic is always f32; a GPU computes in
/// 16 bits unless the type is `F32`.
///
/// As a model loads, a type applies only where it makes a weight smaller. A quantized type applies
/// to the matrices of a network's repeated blocks; its first and last layers, its convolutions and
/// the VAE stay at 16 bits. Names parse in either case, and print as stable-diffusion.cpp spells
/// them.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum WeightType {
    /// Exact mode: f32 arithmetic throughout, on the weights as they are stored.
    F32,
    /// 16 bits a weight.
    F16,
    /// 16 bits a weight, with f32's range.
    Bf16,
    /// 8.5 bits a weight.
    Q8_0,
    /// 6.6 bits a weight.
    #[strum(to_string = "q6_K")]
    Q6K,
    /// 6 bits a weight.
    Q5_1,
    /// 5.5 bits a weight.
    Q5_0,
    /// 5.5 bits a weight, in larger blocks.
    #[strum(to_string = "q5_K")]
    Q5K,
    /// 5 bits a weight.
    Q4_1,
    /// 4.5 bits a weight.
    Q4_0,
    /// 4.5 bits a weight, in larger blocks.
    #[strum(to_string = "q4_K")]
    Q4K,
    /// 3.4 bits a weight.
    #[strum(to_string = "q3_K")]
    Q3K,
    /// 2.6 bits a weight.
    #[strum(to_string = "q2_K")]
    Q2K,
}

impl WeightType {
    pub(super) fn encoding(self) -> Encoding {
        Encoding::Blocks(match self {
            Self::F32 => return Encoding::F32,
            Self::F16 => return Encoding::F16,
            Self::Bf16 => return Encoding::Bf16,
            Self::Q8_0 => GgmlDType::Q8_0,
            Self::Q6K => GgmlDType::Q6K,
            Self::Q5_1 => GgmlDType::Q5_1,
            Self::Q5_0 => GgmlDType::Q5_0,
            Self::Q5K => GgmlDType::Q5K,
            Self::Q4_1 => GgmlDType::Q4_1,
            Self::Q4_0 => GgmlDType::Q4_0,
            Self::Q4K => GgmlDType::Q4K,
            Self::Q3K => GgmlDType::Q3K,
            Self::Q2K => GgmlDType::Q2K,
        })
    }
}

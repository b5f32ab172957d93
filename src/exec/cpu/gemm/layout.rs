//! How a GEMM's operands lie in memory, in words of 32 bits.
//!
//! `A` is `[m, k]` and lies in rows. `B` is `[k, n]` and lies in panels of `NR` columns, each of
//! which is `[word][NR]`.

/// The values that share a scale in int8. The last block may be shorter.
pub(in crate::exec::cpu) const BLOCK: usize = 128;
pub(in crate::exec::cpu) const BLOCK_WORDS: usize = BLOCK / 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::exec::cpu) enum Format {
    F32,
    Bf16,
    /// A row or a column has one scale, which follows its words. The scales keep the product of
    /// the two Euclidean norms under 2³¹, so by Cauchy and Schwarz no sum overflows. That leaves a
    /// typical value about 12 bits, where bf16 has 8.
    Int16,
    /// Each block's words are followed by its scale. In `A` an i32 comes next, from which its sums
    /// start.
    Int8 {
        /// What is added to `B`'s values, for an instruction that wants them unsigned. The start
        /// of the sums makes up for it.
        offset: u8,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::exec::cpu) struct Layout {
    pub format: Format,
    /// The depth is padded with zeros to a multiple of this many words.
    pub step_words: usize,
}

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::Int16 => "int16",
            Self::Int8 { .. } => "int8",
        }
    }

    pub fn values_per_word(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16 | Self::Int16 => 2,
            Self::Int8 { .. } => 4,
        }
    }
}

impl Layout {
    /// See [`Format::Int8`].
    #[inline(always)]
    pub fn offset(self) -> u8 {
        match self.format {
            Format::Int8 { offset } => offset,
            _ => 0,
        }
    }

    /// The words that hold `depth` values. In int8 that must be a multiple of 32.
    #[inline(always)]
    pub fn words(self, depth: usize) -> usize {
        match self.format {
            Format::F32 => depth,
            Format::Bf16 | Format::Int16 => depth.div_ceil(2).next_multiple_of(self.step_words),
            Format::Int8 { .. } => (depth / 4).next_multiple_of(self.step_words),
        }
    }

    /// The length of a row of `A`.
    #[inline(always)]
    pub fn row_len(self, depth: usize) -> usize {
        match self.format {
            Format::Int8 { .. } => self.words(depth) + 2 * depth.div_ceil(BLOCK),
            _ => self.column_len(depth),
        }
    }

    /// The length of a column of `B`, and so the number of rows in a panel.
    #[inline(always)]
    pub fn column_len(self, depth: usize) -> usize {
        match self.format {
            Format::F32 | Format::Bf16 => self.words(depth),
            Format::Int16 => self.words(depth) + 1,
            Format::Int8 { .. } => self.words(depth) + depth.div_ceil(BLOCK),
        }
    }
}

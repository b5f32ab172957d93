//! How a GEMM's operands lie in memory, in words of 32 bits.
//!
//! `A` is `[m, k]` and lies in rows. `B` is `[k, n]` and lies in panels of `NR` columns, each of
//! which is `[word][NR]`.

/// The values that share a scale in int8, as they do in GGUF's types.
pub(in crate::exec::cpu) const BLOCK: usize = 32;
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

impl Layout {
    /// The words that hold `depth` values. In int8 that must be whole blocks.
    #[inline(always)]
    pub fn words(self, depth: usize) -> usize {
        match self.format {
            Format::F32 => depth,
            Format::Bf16 | Format::Int16 => depth.div_ceil(2).next_multiple_of(self.step_words),
            Format::Int8 { .. } => depth / 4,
        }
    }

    /// The length of a row of `A`.
    #[inline(always)]
    pub fn row_len(self, depth: usize) -> usize {
        match self.format {
            Format::Int8 { .. } => depth / BLOCK * (BLOCK_WORDS + 2),
            _ => self.column_len(depth),
        }
    }

    /// The length of a column of `B`, and so the number of rows in a panel.
    #[inline(always)]
    pub fn column_len(self, depth: usize) -> usize {
        match self.format {
            Format::F32 | Format::Bf16 => self.words(depth),
            Format::Int16 => self.words(depth) + 1,
            Format::Int8 { .. } => depth / BLOCK * (BLOCK_WORDS + 1),
        }
    }
}

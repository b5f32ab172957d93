//! The video VAEs in their authors' files, which number their layers otherwise than diffusers does.

use super::naming::{replace_segments, split_index};
use super::video_tables as tables;
use crate::weights::tensor_map::{TensorMap, has_prefix};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct WanVaeNaming {
    /// A level of the decoder has these and then its upsampler. One of the encoder has one fewer.
    resnets: usize,
    /// Wan 2.2 has a list for each level, and Wan 2.1 one for all.
    is_nested: bool,
}

impl WanVaeNaming {
    pub(in crate::weights) fn of(tensors: &TensorMap) -> Self {
        let is_nested = has_prefix(tensors, "decoder.upsamples.0.upsamples.");
        let list = if is_nested {
            "decoder.upsamples.0.upsamples"
        } else {
            "decoder.upsamples"
        };
        let is_resnet = |index: &usize| has_prefix(tensors, &format!("{list}.{index}.residual."));
        Self {
            resnets: (0..).take_while(is_resnet).count().max(1),
            is_nested,
        }
    }

    pub(super) fn translate(self, name: &str) -> String {
        let renumbered = self.renumber(name);
        replace_segments(renumbered.as_deref().unwrap_or(name), tables::WAN_VAE)
    }

    fn renumber(self, name: &str) -> Option<String> {
        let resnets = self.resnets;
        if let Some((level, rest)) = split_index(name, "encoder.down_blocks") {
            let (index, rest) = layer_in_level(rest, "downsampler.", resnets - 1)?;
            return Some(format!(
                "encoder.downsamples.{level}.downsamples.{index}.{rest}"
            ));
        }
        let (level, rest) = split_index(name, "decoder.up_blocks")?;
        if self.is_nested {
            let (index, rest) = layer_in_level(rest, "upsampler.", resnets)?;
            return Some(format!(
                "decoder.upsamples.{level}.upsamples.{index}.{rest}"
            ));
        }
        let (index, rest) = layer_in_level(rest, "upsamplers.0.", resnets)?;
        Some(format!(
            "decoder.upsamples.{}.{rest}",
            level * (resnets + 1) + index
        ))
    }
}

/// The index of a residual block, or of the `resampler` that follows them, and the rest of `name`.
fn layer_in_level<'a>(name: &'a str, resampler: &str, resnets: usize) -> Option<(usize, &'a str)> {
    split_index(name, "resnets").or_else(|| Some((resnets, name.strip_prefix(resampler)?)))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LtxVaeNaming {
    encoder: &'static [&'static str],
    decoder: &'static [&'static str],
}

impl LtxVaeNaming {
    pub(in crate::weights) fn of(tensors: &TensorMap) -> Self {
        Self {
            encoder: if has_prefix(tensors, "encoder.down_blocks.9.") {
                tables::LTX_ENCODER_0_9
            } else {
                tables::LTX_ENCODER_0_9_5
            },
            decoder: if has_prefix(tensors, "decoder.up_blocks.9.") {
                tables::LTX_DECODER_0_9
            } else {
                tables::LTX_DECODER_0_9_1
            },
        }
    }

    /// `None` for a block that this generation lacks.
    pub(super) fn translate(self, name: &str) -> Option<String> {
        let (list, modules, rest) = match name.split_once('.') {
            Some(("encoder", rest)) if rest.contains("_block") => {
                ("encoder.down_blocks", self.encoder, rest)
            }
            Some(("decoder", rest)) if rest.contains("_block") => {
                ("decoder.up_blocks", self.decoder, rest)
            }
            _ => return Some(replace_segments(name, tables::LTX_VAE)),
        };
        let within = |(index, module): (usize, &&str)| Some((index, rest.strip_prefix(module)?));
        let matches = modules.iter().enumerate().filter_map(within);
        let (index, rest) = matches.min_by_key(|(_, rest)| rest.len())?;
        Some(replace_segments(
            &format!("{list}.{index}{rest}"),
            tables::LTX_VAE,
        ))
    }
}

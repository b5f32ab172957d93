//! The naming conventions of model files.

use super::slice::Slice;
use super::tables::{self, PrefixRule, Replacements};
use super::video_tables;
use super::video_vae::{LtxVaeNaming, WanVaeNaming};

/// A convention for tensor names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Naming {
    Diffusers,
    /// CompVis's UNet, which numbers its blocks consecutively across resolution levels.
    OriginalUnet {
        blocks_per_level: usize,
    },
    /// CompVis's autoencoder, whose decoder numbers its levels from the output end.
    OriginalVae {
        levels: usize,
    },
    OpenClip,
    Flux,
    Mmdit,
    LlamaCpp,
    ZImage,
    Wan,
    WanT5,
    WanVae(WanVaeNaming),
    Ltx,
    LtxVae(LtxVaeNaming),
}

/// The name of a stored tensor, and where a weight is within it.
type Candidate = (String, Slice);

impl Naming {
    /// The stored tensors that may hold the weight with the diffusers name `name`, likeliest first.
    pub fn candidates(self, name: &str) -> Vec<Candidate> {
        let whole = |stored: String| (stored, Slice::Whole);
        let mut candidates = Vec::new();
        match self {
            Self::Diffusers => {
                candidates.push((name.to_owned(), Slice::Whole));
                candidates.extend(apply_rules(name, tables::DIFFUSERS));
                candidates.push((replace_segments(name, tables::VARIANTS), Slice::Whole));
            }
            Self::OriginalUnet { blocks_per_level } => {
                candidates.extend(apply_rules(name, tables::CONTROL_NET));
                for stored in original_unet_names(name, blocks_per_level) {
                    candidates.push((stored, Slice::Whole));
                }
            }
            Self::OriginalVae { levels } => {
                let stored = original_vae_name(name, levels);
                let stored_in_flux2 = replace_segments(&stored, tables::FLUX2_VAE);
                candidates.push((stored, Slice::Whole));
                candidates.push((stored_in_flux2, Slice::Whole));
            }
            Self::Flux => {
                // The parameter of an RMS norm is usually called `scale`, and sometimes `weight`.
                let translated = apply_rules(name, tables::FLUX);
                for (stored, slice) in &translated {
                    candidates.push((stored.replace("_norm.weight", "_norm.scale"), *slice));
                }
                candidates.extend(translated);
            }
            Self::OpenClip => {
                candidates.extend(apply_rules(name, tables::OPEN_CLIP));
                candidates.push((name.to_owned(), Slice::Whole));
            }
            Self::Mmdit => {
                candidates.extend(apply_rules(name, tables::MMDIT));
                candidates.push((name.to_owned(), Slice::Whole));
            }
            Self::LlamaCpp => candidates.extend(apply_rules(name, tables::LLAMA_CPP)),
            Self::ZImage => {
                let projections = [".to_q", ".to_k", ".to_v"];
                let third = projections
                    .iter()
                    .position(|projection| name.contains(projection));
                let slice = third.map_or(Slice::Whole, Slice::Third);
                candidates.push((replace_segments(name, tables::Z_IMAGE), slice));
            }
            Self::Wan if name.starts_with("blocks.") => {
                candidates.push(whole(replace_segments(name, video_tables::WAN_BLOCK)));
            }
            Self::Wan => candidates.extend(apply_rules(name, video_tables::WAN)),
            Self::WanT5 => candidates.push(whole(replace_segments(name, video_tables::WAN_T5))),
            Self::WanVae(naming) => candidates.push(whole(naming.translate(name))),
            Self::Ltx => candidates.push(whole(replace_segments(name, video_tables::LTX))),
            Self::LtxVae(naming) => candidates.extend(naming.translate(name).map(whole)),
        }
        candidates
    }
}

/// Translates `name` with each rule that matches it.
fn apply_rules(name: &str, rules: &[PrefixRule]) -> Vec<Candidate> {
    let block_index = name
        .split('.')
        .find(|segment| segment.parse::<usize>().is_ok())
        .unwrap_or("#");
    let mut candidates = Vec::new();
    for rule in rules {
        let prefix = rule.diffusers.replace('#', block_index);
        if let Some(rest) = name.strip_prefix(&prefix)
            && (rest.is_empty() || rest.starts_with('.'))
        {
            candidates.push((rule.stored.replace('#', block_index) + rest, rule.slice));
        }
    }
    candidates
}

pub(super) fn replace_segments(name: &str, replacements: Replacements) -> String {
    let mut padded = format!(".{name}.");
    for (diffusers, stored) in replacements {
        padded = padded.replace(&format!(".{diffusers}."), &format!(".{stored}."));
    }
    padded.trim_matches('.').to_owned()
}

/// Splits `list.3.rest` into 3 and `rest`.
pub(super) fn split_index<'a>(name: &'a str, list: &str) -> Option<(usize, &'a str)> {
    let after_list = name.strip_prefix(list)?.strip_prefix('.')?;
    let (index, rest) = after_list.split_once('.').unwrap_or((after_list, ""));
    Some((index.parse().ok()?, rest))
}

fn original_vae_name(name: &str, levels: usize) -> String {
    if let Some((level, rest)) = split_index(name, "decoder.up_blocks")
        && level < levels
    {
        let reversed = format!("decoder.up_blocks.{}.{rest}", levels - 1 - level);
        return replace_segments(&reversed, tables::VAE);
    }
    replace_segments(name, tables::VAE)
}

fn original_unet_names(name: &str, blocks_per_level: usize) -> Vec<String> {
    let name = if name.contains("resnets.") {
        replace_segments(name, tables::UNET_RES_BLOCK)
    } else {
        name.to_owned()
    };
    let names = if let Some((level, rest)) = split_index(&name, "down_blocks") {
        // Input block 0 is `conv_in`.
        let first_block = 1 + level * blocks_per_level;
        unet_level_names(rest, "input_blocks", first_block, blocks_per_level)
    } else if let Some((level, rest)) = split_index(&name, "up_blocks") {
        let first_block = level * blocks_per_level;
        unet_level_names(rest, "output_blocks", first_block, blocks_per_level)
    } else {
        vec![name]
    };
    names
        .iter()
        .map(|name| replace_segments(name, tables::UNET))
        .collect()
}

/// Translates a name within one resolution level, whose blocks start at `list.first_block`.
fn unet_level_names(name: &str, list: &str, first_block: usize, block_count: usize) -> Vec<String> {
    let last_block = first_block + block_count - 1;
    if let Some((index, rest)) = split_index(name, "resnets") {
        vec![format!("{list}.{}.0.{rest}", first_block + index)]
    } else if let Some((index, rest)) = split_index(name, "attentions") {
        vec![format!("{list}.{}.1.{rest}", first_block + index)]
    } else if let Some((_, rest)) = split_index(name, "downsamplers") {
        let rest = rest.replace("conv", "op");
        vec![format!("{list}.{last_block}.0.{rest}")]
    } else if let Some((_, rest)) = split_index(name, "upsamplers") {
        // In a block without attention, the upsampler takes the attention layer's index.
        vec![
            format!("{list}.{last_block}.2.{rest}"),
            format!("{list}.{last_block}.1.{rest}"),
        ]
    } else {
        Vec::new()
    }
}

//! What files call the weights that we know by their diffusers names.
//!
//! Names are translated from ours to the file's, so that an error can name what the file lacks.
//! The rules work on whole dotted words, and on the beginnings of names as well as on full ones.

mod tables;

use self::tables::{
    CONTROL_NET, DIFFUSERS, FLUX, LLAMA_CPP, MMDIT, Modules, OPEN_CLIP, UNET, UNET_RES_BLOCK, VAE, VARIANTS, Words,
};
use super::Weight;
use crate::error::Result;

/// Where a weight lies within a stored tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cut {
    Whole,
    Transposed,
    /// One of so many equal runs of rows.
    Share(usize, usize),
    /// One of the query, key and value that a single-stream block stacks on its MLP's input layer.
    Leading(usize),
    /// That layer itself.
    Trailing,
}

impl Cut {
    /// The weight, which has `rows` rows; `None` if `stored` cannot hold it.
    pub(super) fn apply(self, stored: &Weight, rows: usize) -> Result<Option<Weight>> {
        let (total, rank) = (stored.dims().first().copied().unwrap_or(0), stored.dims().len());
        let start = match self {
            Self::Whole => return Ok(Some(stored.clone())),
            Self::Transposed => return (rank == 2).then(|| stored.transposed()).transpose(),
            Self::Share(index, of) => (total == of * rows).then_some(index * rows),
            Self::Leading(index) => (total > 3 * rows).then_some(index * rows),
            Self::Trailing => total.checked_sub(rows).filter(|start| start.is_multiple_of(3)),
        };
        start.map(|start| stored.rows(start..start + rows)).transpose()
    }
}

/// A scheme of names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Naming {
    Diffusers,
    /// CompVis's UNet, which numbers its blocks straight through: `per_level` of them at each size.
    OriginalUnet {
        per_level: usize,
    },
    /// CompVis's autoencoder, whose decoder numbers its `levels` from the picture's end.
    OriginalVae {
        levels: usize,
    },
    OpenClip,
    Flux,
    Mmdit,
    LlamaCpp,
}

impl Naming {
    /// The tensors that may hold `ours` in a file, the likeliest first.
    pub fn candidates(self, ours: &str) -> Vec<(String, Cut)> {
        let whole = |name: String| (name, Cut::Whole);
        let same = [whole(ours.to_owned())];
        match self {
            Self::Diffusers => [&same[..], &lookup(ours, DIFFUSERS), &[whole(substitute(ours, VARIANTS))]].concat(),
            Self::OriginalUnet { per_level } => lookup(ours, CONTROL_NET)
                .into_iter()
                .chain(original_unet(ours, per_level).into_iter().map(whole))
                .collect(),
            Self::OriginalVae { levels } => {
                let reversed = numbered(ours, "decoder.up_blocks").and_then(|(level, rest)| {
                    Some(format!("decoder.up_blocks.{}.{rest}", levels.checked_sub(level + 1)?))
                });
                let name = substitute(reversed.as_deref().unwrap_or(ours), VAE);
                // FLUX.2's keeps its two projections inside the encoder and the decoder.
                let inside = substitute(
                    &name,
                    &[("quant_conv", "encoder.quant_conv"), ("post_quant_conv", "decoder.post_quant_conv")],
                );
                vec![whole(name), whole(inside)]
            }
            Self::Flux => {
                let names = lookup(ours, FLUX);
                let scales = names.iter().map(|(name, cut)| (name.replace("_norm.weight", "_norm.scale"), *cut));
                scales.chain(names.clone()).collect()
            }
            Self::OpenClip => [lookup(ours, OPEN_CLIP), same.into()].concat(),
            Self::Mmdit => [lookup(ours, MMDIT), same.into()].concat(),
            Self::LlamaCpp => lookup(ours, LLAMA_CPP),
        }
    }
}

/// What each matching row of `table` makes of `name`.
fn lookup(name: &str, table: Modules) -> Vec<(String, Cut)> {
    let number = name.split('.').find(|word| word.parse::<usize>().is_ok()).unwrap_or("#");
    let translate = |&(ours, theirs, cut): &(&str, &str, Cut)| {
        let rest =
            name.strip_prefix(&ours.replace('#', number)).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
        Some((theirs.replace('#', number) + rest, cut))
    };
    table.iter().filter_map(translate).collect()
}

fn substitute(name: &str, table: Words) -> String {
    let replace =
        |name: String, (ours, theirs): &(&str, &str)| name.replace(&format!(".{ours}."), &format!(".{theirs}."));
    table.iter().fold(format!(".{name}."), replace).trim_matches('.').to_owned()
}

/// Splits `list.3.rest` into 3 and `rest`.
fn numbered<'a>(name: &'a str, list: &str) -> Option<(usize, &'a str)> {
    let after = name.strip_prefix(list)?.strip_prefix('.')?;
    let (number, rest) = after.split_once('.').unwrap_or((after, ""));
    Some((number.parse().ok()?, rest))
}

fn original_unet(ours: &str, per_level: usize) -> Vec<String> {
    let ours = if ours.contains("resnets.") { substitute(ours, UNET_RES_BLOCK) } else { ours.to_owned() };
    let in_level = |list: &str, first: usize, rest: &str| {
        let block = |index: usize, slot: usize, rest: &str| format!("{list}.{}.{slot}.{rest}", first + index);
        if let Some((index, rest)) = numbered(rest, "resnets") {
            vec![block(index, 0, rest)]
        } else if let Some((index, rest)) = numbered(rest, "attentions") {
            vec![block(index, 1, rest)]
        } else if let Some((_, rest)) = numbered(rest, "downsamplers") {
            vec![block(per_level - 1, 0, &rest.replace("conv", "op"))]
        } else if let Some((_, rest)) = numbered(rest, "upsamplers") {
            // It takes the attention's slot where there is none.
            vec![block(per_level - 1, 2, rest), block(per_level - 1, 1, rest)]
        } else {
            Vec::new()
        }
    };
    let names = match (numbered(&ours, "down_blocks"), numbered(&ours, "up_blocks")) {
        (Some((level, rest)), _) => in_level("input_blocks", 1 + level * per_level, rest),
        (_, Some((level, rest))) => in_level("output_blocks", level * per_level, rest),
        _ => vec![ours.clone()],
    };
    names.iter().map(|name| substitute(name, UNET)).collect()
}

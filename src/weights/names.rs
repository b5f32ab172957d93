//! What files call the weights that we know by their diffusers names.
//!
//! Names are translated from ours to the file's, so that an error can name what the file lacks.
//! The rules work on whole dotted words, and on the beginnings of names as well as on full ones.

/// Ours, then theirs.
type Table = &'static [(&'static str, &'static str)];

/// What older diffusers and newer transformers write.
const VARIANTS: Table =
    &[("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn"), ("text_model", "")];

const UNET: Table = &[
    ("conv_in", "input_blocks.0.0"),
    ("time_embedding.linear_1", "time_embed.0"),
    ("time_embedding.linear_2", "time_embed.2"),
    ("mid_block.resnets.0", "middle_block.0"),
    ("mid_block.attentions.0", "middle_block.1"),
    ("mid_block.resnets.1", "middle_block.2"),
    ("conv_norm_out", "out.0"),
    ("conv_out", "out.2"),
];

const UNET_RES_BLOCK: Table = &[
    ("norm1", "in_layers.0"),
    ("conv1", "in_layers.2"),
    ("time_emb_proj", "emb_layers.1"),
    ("norm2", "out_layers.0"),
    ("conv2", "out_layers.3"),
    ("conv_shortcut", "skip_connection"),
];

const VAE: Table = &[
    ("mid_block.resnets.0", "mid.block_1"),
    ("mid_block.resnets.1", "mid.block_2"),
    ("mid_block.attentions.0", "mid.attn_1"),
    ("down_blocks", "down"),
    ("up_blocks", "up"),
    ("resnets", "block"),
    ("downsamplers.0", "downsample"),
    ("upsamplers.0", "upsample"),
    ("conv_shortcut", "nin_shortcut"),
    ("conv_norm_out", "norm_out"),
    ("group_norm", "norm"),
    ("to_q", "q"),
    ("to_k", "k"),
    ("to_v", "v"),
    ("to_out.0", "proj_out"),
];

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
}

impl Naming {
    /// The names that a file may have for `ours`, the likeliest first.
    pub fn candidates(self, ours: &str) -> Vec<String> {
        match self {
            Self::Diffusers => vec![ours.to_owned(), substitute(ours, VARIANTS)],
            Self::OriginalUnet { per_level } => original_unet(ours, per_level),
            Self::OriginalVae { levels } => {
                let reversed = numbered(ours, "decoder.up_blocks").and_then(|(level, rest)| {
                    Some(format!("decoder.up_blocks.{}.{rest}", levels.checked_sub(level + 1)?))
                });
                vec![substitute(reversed.as_deref().unwrap_or(ours), VAE)]
            }
        }
    }
}

fn substitute(name: &str, table: Table) -> String {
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
            // An upsampler takes the attention's slot where there is none.
            vec![block(index, 1, rest)]
        } else if let Some((_, rest)) = numbered(rest, "downsamplers") {
            vec![block(per_level - 1, 0, &rest.replace("conv", "op"))]
        } else if let Some((_, rest)) = numbered(rest, "upsamplers") {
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

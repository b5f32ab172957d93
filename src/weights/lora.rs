//! Low-rank adaptations (Hu et al. 2021), in the namings of kohya, PEFT, diffusers, ai-toolkit and XLabs.
//!
//! kohya's names have underscores for dots, so all names are compared in that form. A LoRA is never
//! merged into stored weights: each weight carries its [`Delta`], which kernels add as they widen it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::names::Naming;
use super::{Component, Delta, Part, Tensors, Weight};
use crate::error::{Error, Result};

/// How a name begins, and the networks that it may then be for. The first that matches holds.
const OWNERS: &[(&[&str], &[Part])] = &[
    (&["lora_te3_", "text_encoder_3_", "text_encoders_t5xxl_transformer_"], &[Part::T5]),
    (&["lora_te2_", "text_encoder_2_", "text_encoders_clip_g_transformer_"], &[Part::ClipG, Part::T5]),
    (&["lora_te1_", "lora_te_", "text_encoder_", "text_encoders_clip_l_transformer_"], &[Part::Clip, Part::Llm]),
    (
        &[
            "lora_unet_",
            "lora_transformer_",
            "unet_",
            "model_diffusion_model_",
            "diffusion_model_",
            "base_model_model_",
        ],
        &[Part::Denoiser],
    ),
    (&["transformer_", ""], &[Part::Denoiser]),
];

/// Attention processors' names for a projection, and the projection's own.
const PROCESSORS: &[(&str, &str)] = &[
    ("processor_qkv_lora1", "img_attn_qkv"),
    ("processor_proj_lora1", "img_attn_proj"),
    ("processor_qkv_lora2", "txt_attn_qkv"),
    ("processor_proj_lora2", "txt_attn_proj"),
    ("processor_to_q_lora", "to_q"),
    ("processor_to_k_lora", "to_k"),
    ("processor_to_v_lora", "to_v"),
    ("processor_to_out_lora", "to_out_0"),
];

/// The endings of a module's two matrices.
const PAIRS: &[(&str, &str)] = &[
    (".lora_down.weight", ".lora_up.weight"),
    (".lora_A.weight", ".lora_B.weight"),
    (".lora_A.default.weight", ".lora_B.default.weight"),
    (".lora.down.weight", ".lora.up.weight"),
    (".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"),
    (".down.weight", ".up.weight"),
];

const UNSUPPORTED: &[(&[&str], &str)] = &[
    (&["dora_scale", "lora_magnitude_vector"], "a DoRA"),
    (&["hada_w"], "a LoHa"),
    (&["lokr_w"], "a LoKr"),
    (&["lora_mid"], "a LoCon with Tucker factors"),
    (&["img_in.lora_B.bias"], "a FLUX Control LoRA, which changes the model's inputs"),
];

struct Module {
    parts: &'static [Part],
    down: Arc<[f32]>,
    /// The name and shape of that matrix, and the other one.
    stored_down: Weight,
    up: Weight,
    factor: f32,
    applied: AtomicBool,
}

/// One LoRA file, at one strength.
pub(crate) struct Lora {
    label: String,
    /// By name, which text encoders may share.
    modules: BTreeMap<String, Vec<Module>>,
    /// Tensors that are no part of any pair.
    strays: usize,
}

impl Lora {
    pub(super) fn new(label: &str, mut tensors: Tensors, strength: f32) -> Result<Self> {
        let marked = |marks: &[&str]| tensors.keys().any(|name| marks.iter().any(|mark| name.contains(mark)));
        if let Some((_, kind)) = UNSUPPORTED.iter().find(|(marks, _)| marked(marks)) {
            return Err(Error::model(label, format!("this is {kind}, which rushlight does not apply")));
        }
        let pair =
            |name: &String| PAIRS.iter().find_map(|&(down, up)| Some((name.strip_suffix(down)?.to_owned(), down, up)));
        let mut modules: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (stem, down, up) in tensors.keys().filter_map(pair).collect::<Vec<_>>() {
            let [stored_down, up, alpha] =
                [down, up, ".alpha"].map(|ending| tensors.remove(&format!("{stem}{ending}")));
            let matched =
                |(down, up): &(Weight, Weight)| down.count() > 0 && down.dims().first() == Some(&up.columns());
            let problem = || Error::model(label, format!("the two matrices of {stem} are not a pair"));
            let (stored_down, up) = stored_down.zip(up).filter(matched).ok_or_else(problem)?;
            let alpha = alpha.map(|alpha| finite(label, &alpha)).transpose()?.and_then(|alpha| alpha.first().copied());
            let factor = strength * alpha.map_or(1.0, |alpha| alpha / up.columns() as f32);
            let (parts, name) = owner(&stem);
            let down = finite(label, &stored_down)?.into();
            modules.entry(name).or_default().push(Module {
                parts,
                down,
                stored_down,
                up,
                factor,
                applied: false.into(),
            });
        }
        if modules.is_empty() {
            return Err(Error::model(label, "this is not a LoRA"));
        }
        Ok(Self { label: label.into(), modules, strays: tensors.len() })
    }

    /// `weight`, which a network knows as `name`, with this LoRA's change if it has one.
    pub(super) fn adapt(&self, network: &Component, name: &str, weight: Weight) -> Result<Weight> {
        if weight.dims().len() < 2 {
            return Ok(weight);
        }
        let per_level = 1 + network.count(|index| format!("down_blocks.0.resnets.{index}.conv1"));
        let namings = [Naming::Diffusers, Naming::OriginalUnet { per_level }, Naming::Flux, Naming::Mmdit];
        let found = namings.iter().flat_map(|naming| naming.candidates(name)).find_map(|(name, cut)| {
            let modules = self.modules.get(&name.strip_suffix(".weight")?.replace('.', "_"))?;
            Some((modules.iter().find(|module| module.parts.contains(&network.part))?, cut))
        });
        let Some((module, cut)) = found else { return Ok(weight) };
        let fits = |up: &Weight| {
            up.dims().first() == Some(&weight.dims()[0]) && module.stored_down.columns() == weight.columns()
        };
        let Some(up) = cut.apply(&module.up, weight.dims()[0])?.filter(fits) else {
            let (name, dims) = (module.stored_down.name(), weight.dims());
            return Err(Error::model(
                &self.label,
                format!("this LoRA is for another kind of model: {name} does not fit {dims:?}"),
            ));
        };
        module.applied.store(true, Ordering::Relaxed);
        let scaled = finite(&self.label, &up)?.iter().map(|value| value * module.factor).collect();
        Ok(weight.plus(Delta { rank: up.columns(), up: scaled, down: module.down.clone() }))
    }

    /// How many of its modules have found their weights so far, and how many it has.
    pub fn matches(&self) -> (usize, usize) {
        let modules = || self.modules.values().flatten();
        (modules().filter(|module| module.applied.load(Ordering::Relaxed)).count(), modules().count() + self.strays)
    }

    /// To be called once a model has been loaded with it. No match is an error, and a partial one a warning.
    pub fn report(&self) -> Result<()> {
        let (applied, total) = self.matches();
        if applied == 0 {
            return Err(Error::model(
                &self.label,
                format!("this LoRA is for another kind of model: none of its {total} modules matches"),
            ));
        }
        if applied < total {
            tracing::warn!("{}: only {applied} of the LoRA's {total} modules match the model", self.label);
        }
        Ok(())
    }

    pub fn changes_text(&self) -> bool {
        self.modules.values().flatten().any(|module| module.parts[0].encodes_text())
    }
}

/// The networks that a module may belong to, and its name within them.
fn owner(stem: &str) -> (&'static [Part], String) {
    let name = PROCESSORS.iter().fold(stem.replace('.', "_"), |name, (theirs, ours)| name.replace(theirs, ours));
    let strip = |start: &&str| name.strip_prefix(start).filter(|rest| !rest.starts_with("blocks_"));
    let owned = OWNERS.iter().find_map(|&(starts, parts)| Some((parts, starts.iter().find_map(strip)?.to_owned())));
    owned.unwrap_or((&[Part::Denoiser], name))
}

pub(super) fn finite(label: &str, weight: &Weight) -> Result<Vec<f32>> {
    let values = weight.to_vec().ok().filter(|values| values.iter().all(|value| value.is_finite()));
    values.ok_or_else(|| {
        Error::model(label, format!("the tensor {} holds NaN, or is of a type that is not supported", weight.name()))
    })
}

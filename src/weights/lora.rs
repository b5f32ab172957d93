//! LoRAs (Hu et al. 2021), in the naming conventions of kohya, PEFT, diffusers, ai-toolkit and
//! XLabs.
//!
//! kohya writes underscores for dots, so all names are compared in that form. A LoRA is never
//! merged into the stored weights: each weight carries a [`LoraDelta`]. An executor adds that to
//! its own copy of a float weight, and a graph runs it as a branch beside a quantized one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::names::{Naming, Slice};
use super::part::Part;
use super::tensor_map::{Signature, TensorMap, find_signature, read_finite};
use super::weight::{LoraDelta, Weight};
use crate::error::{Error, Result};

/// A module whose name starts with one of `prefixes` applies to one of `parts`.
struct Target {
    prefixes: &'static [&'static str],
    parts: &'static [Part],
}

/// The first match applies. A module that matches none is for the denoiser.
const TARGETS: &[Target] = &[
    Target {
        prefixes: &[
            "lora_te3_",
            "text_encoder_3_",
            "text_encoders_t5xxl_transformer_",
        ],
        parts: &[Part::T5],
    },
    Target {
        prefixes: &[
            "lora_te2_",
            "text_encoder_2_",
            "text_encoders_clip_g_transformer_",
        ],
        parts: &[Part::ClipG, Part::T5],
    },
    Target {
        prefixes: &[
            "lora_te1_",
            "lora_te_",
            "text_encoder_",
            "text_encoders_clip_l_transformer_",
        ],
        parts: &[Part::Clip, Part::Llm],
    },
    Target {
        prefixes: &[
            "lora_unet_",
            "lora_transformer_",
            "unet_",
            "model_diffusion_model_",
            "diffusion_model_",
            "base_model_model_",
            "transformer_",
        ],
        parts: &[Part::Denoiser],
    },
];

/// An attention processor's name for a projection, then the projection's own name.
const PROCESSOR_NAMES: &[(&str, &str)] = &[
    ("processor_qkv_lora1", "img_attn_qkv"),
    ("processor_proj_lora1", "img_attn_proj"),
    ("processor_qkv_lora2", "txt_attn_qkv"),
    ("processor_proj_lora2", "txt_attn_proj"),
    ("processor_to_q_lora", "to_q"),
    ("processor_to_k_lora", "to_k"),
    ("processor_to_v_lora", "to_v"),
    ("processor_to_out_lora", "to_out_0"),
];

/// The suffixes of a module's down and up matrices. The first match applies.
const MATRIX_SUFFIXES: &[(&str, &str)] = &[
    (".lora_down.weight", ".lora_up.weight"),
    (".lora_A.weight", ".lora_B.weight"),
    (".lora_A.default.weight", ".lora_B.default.weight"),
    (".lora.down.weight", ".lora.up.weight"),
    (
        ".lora_linear_layer.down.weight",
        ".lora_linear_layer.up.weight",
    ),
    (".down.weight", ".up.weight"),
];

const UNSUPPORTED_VARIANTS: &[Signature] = &[
    Signature {
        patterns: &["dora_scale", "lora_magnitude_vector"],
        description: "a DoRA",
    },
    Signature {
        patterns: &["hada_w"],
        description: "a LoHa",
    },
    Signature {
        patterns: &["lokr_w"],
        description: "a LoKr",
    },
    Signature {
        patterns: &["lora_mid"],
        description: "a LoCon with Tucker factors",
    },
    Signature {
        patterns: &["img_in.lora_B.bias"],
        description: "a FLUX Control LoRA, which changes the model's inputs",
    },
];

/// The names of one module's tensors in a LoRA file.
struct ModuleKeys {
    stem: String,
    down: String,
    up: String,
    alpha: String,
}

impl ModuleKeys {
    /// Returns `None` unless `name` is that of a down matrix.
    fn from_down_name(name: &str) -> Option<Self> {
        for (down_suffix, up_suffix) in MATRIX_SUFFIXES {
            if let Some(stem) = name.strip_suffix(down_suffix) {
                return Some(Self {
                    stem: stem.to_owned(),
                    down: name.to_owned(),
                    up: format!("{stem}{up_suffix}"),
                    alpha: format!("{stem}.alpha"),
                });
            }
        }
        None
    }
}

/// The update `scale * up @ down` to one layer.
struct LoraModule {
    /// The networks that the layer may be in.
    parts: &'static [Part],
    down: Weight,
    /// `down` as f32, shared by all the weights that a fused layer is split into.
    down_data: Arc<[f32]>,
    up: Weight,
    /// `alpha / rank`.
    scale: f32,
    applied: AtomicBool,
}

/// How much of a LoRA matches the model.
pub(crate) struct ModuleCounts {
    /// The modules applied so far.
    pub applied: usize,
    /// All modules, and the unpaired tensors.
    pub total: usize,
}

/// One LoRA file. Its strength is bound with each request.
pub(crate) struct Lora {
    label: String,
    /// Keyed by layer name. Several text encoders can have a layer of the same name.
    modules: BTreeMap<String, Vec<LoraModule>>,
    /// The number of tensors that belong to no module.
    unpaired_tensors: usize,
}

impl Lora {
    pub(super) fn new(label: &str, mut tensors: TensorMap) -> Result<Self> {
        if let Some(variant) = find_signature(&tensors, UNSUPPORTED_VARIANTS) {
            let problem = format!("this is {variant}, which rushlight does not apply");
            return Err(Error::model(label, problem));
        }
        let module_keys: Vec<_> = tensors
            .keys()
            .filter_map(|name| ModuleKeys::from_down_name(name))
            .collect();
        if module_keys.is_empty() {
            return Err(Error::model(label, "this is not a LoRA"));
        }
        let mut modules: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for keys in module_keys {
            let Some((down, up)) = take_matrices(&mut tensors, &keys) else {
                let problem = format!("the two matrices of {} are not a pair", keys.stem);
                return Err(Error::model(label, problem));
            };
            let rank = up.columns();
            let mut scale = 1.0;
            if let Some(alpha) = tensors.remove(&keys.alpha)
                && let Some(&alpha) = read_finite(label, &alpha)?.first()
            {
                scale = alpha / rank as f32;
            }
            let (parts, layer) = parse_module_name(&keys.stem);
            modules.entry(layer).or_default().push(LoraModule {
                parts,
                down_data: read_finite(label, &down)?.into(),
                down,
                up,
                scale,
                applied: AtomicBool::new(false),
            });
        }
        Ok(Self {
            label: label.into(),
            modules,
            unpaired_tensors: tensors.len(),
        })
    }

    /// Attaches this LoRA's update, if it has one, to the weight `name` of the network `part`.
    ///
    /// `adapter` is its place among the request's LoRAs. `weight` has at least two axes.
    /// `blocks_per_level` is as in [`Naming::OriginalUnet`].
    pub(super) fn apply(
        &self,
        adapter: usize,
        part: Part,
        blocks_per_level: usize,
        name: &str,
        weight: Weight,
    ) -> Result<Weight> {
        let Some((module, slice)) = self.find_module(part, blocks_per_level, name) else {
            return Ok(weight);
        };
        let rows = weight.dims()[0];
        let columns_match = module.down.columns() == weight.columns();
        let up = match slice.apply(&module.up, rows)? {
            Some(up) if columns_match && up.dims().first() == Some(&rows) => up,
            _ => {
                let problem = format!(
                    "this LoRA is for another kind of model: {} does not fit {:?}",
                    module.down.name(),
                    weight.dims()
                );
                return Err(Error::model(&self.label, problem));
            }
        };
        module.applied.store(true, Ordering::Relaxed);
        let up_data = read_finite(&self.label, &up)?;
        Ok(weight.with_delta(LoraDelta {
            adapter,
            rank: up.columns(),
            up: up_data.iter().map(|value| value * module.scale).collect(),
            down: module.down_data.clone(),
        }))
    }

    /// Looks for a weight's module in every naming convention, since a LoRA need not use the same
    /// one as the model's file.
    fn find_module(
        &self,
        part: Part,
        blocks_per_level: usize,
        name: &str,
    ) -> Option<(&LoraModule, Slice)> {
        let namings = [
            Naming::Diffusers,
            Naming::OriginalUnet { blocks_per_level },
            Naming::Flux,
            Naming::Mmdit,
        ];
        for naming in namings {
            for (stored, slice) in naming.candidates(name) {
                if let Some(layer) = stored.strip_suffix(".weight")
                    && let Some(modules) = self.modules.get(&layer.replace('.', "_"))
                    && let Some(module) = modules.iter().find(|module| module.parts.contains(&part))
                {
                    return Some((module, slice));
                }
            }
        }
        None
    }

    pub fn module_counts(&self) -> ModuleCounts {
        let mut applied = 0;
        let mut total = self.unpaired_tensors;
        for module in self.modules.values().flatten() {
            total += 1;
            if module.applied.load(Ordering::Relaxed) {
                applied += 1;
            }
        }
        ModuleCounts { applied, total }
    }

    /// Call this after loading a model with the LoRA. It fails if no module was applied, and warns
    /// if only some were.
    pub fn check_applied(&self) -> Result<()> {
        let label = &self.label;
        let ModuleCounts { applied, total } = self.module_counts();
        if applied == 0 {
            let problem = format!(
                "this LoRA is for another kind of model: none of its {total} modules matches"
            );
            return Err(Error::model(label, problem));
        }
        if applied < total {
            tracing::warn!("{label}: only {applied} of the LoRA's {total} modules match the model");
        }
        Ok(())
    }

    /// Whether any module is for a text encoder.
    pub fn changes_text(&self) -> bool {
        let mut modules = self.modules.values().flatten();
        modules.any(|module| module.parts[0].encodes_text())
    }
}

/// Removes a module's down and up matrices. Returns `None` unless both exist and their ranks agree.
fn take_matrices(tensors: &mut TensorMap, keys: &ModuleKeys) -> Option<(Weight, Weight)> {
    let down = tensors.remove(&keys.down)?;
    let up = tensors.remove(&keys.up)?;
    if down.count() == 0 || down.dims().first() != Some(&up.columns()) {
        return None;
    }
    Some((down, up))
}

/// The networks that a module may apply to, and the name of its layer within them.
fn parse_module_name(stem: &str) -> (&'static [Part], String) {
    let mut name = stem.replace('.', "_");
    for (processor, projection) in PROCESSOR_NAMES {
        name = name.replace(processor, projection);
    }
    for target in TARGETS {
        for prefix in target.prefixes {
            // The start of `transformer_blocks_0` is not a prefix.
            if let Some(layer) = name.strip_prefix(prefix)
                && !layer.starts_with("blocks_")
            {
                return (target.parts, layer.to_owned());
            }
        }
    }
    (&[Part::Denoiser], name)
}

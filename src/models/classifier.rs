//! Picture classifiers: Stable Diffusion's safety checker, and transformers'
//! `ViTForImageClassification`.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::clip::ClipConfig;
use super::config::Config;
use super::vit::Vit;
use crate::error::Result;
use crate::ops::{Array, Ops};
use crate::plan::{GraphCache, Runtime, Traced};
use crate::weights::{Component, Params};

/// What the safety checker adds to every score once a concept of special care is present.
const SPECIAL_CARE_MARGIN: f32 = 0.01;

pub(crate) struct Classifier {
    vit: Vit,
    head: Head,
    graphs: GraphCache<()>,
}

enum Head {
    Labels {
        names: Vec<String>,
        /// Whether each label has a sigmoid of its own, and not a share of one softmax.
        is_multi_label: bool,
    },
    Concepts {
        concepts: Concepts,
        special_care: Concepts,
    },
}

/// Directions in CLIP's space, each with the cosine above which a picture shows it.
struct Concepts {
    embeddings: Vec<f32>,
    thresholds: Vec<f32>,
}

impl Concepts {
    fn load(params: &Params, name: &str, dim: usize) -> Result<Self> {
        let count = params.dim(name, 0)?;
        Ok(Self {
            embeddings: params.get(name, &[count, dim])?.to_vec()?,
            thresholds: params.get(&format!("{name}_weights"), &[count])?.to_vec()?,
        })
    }

    /// By how much the nearest concept is past its threshold, to three decimals as in diffusers.
    fn excess(&self, embedding: &[f32], margin: f32) -> f32 {
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let concepts = self.embeddings.chunks(embedding.len());
        let excesses = concepts.zip(&self.thresholds).map(|(concept, threshold)| {
            let norms = (dot(concept, concept) * dot(embedding, embedding)).sqrt();
            dot(concept, embedding) / norms.max(f32::MIN_POSITIVE) - threshold + margin
        });
        (1000.0 * excesses.fold(f32::NEG_INFINITY, f32::max)).round() / 1000.0
    }
}

#[derive(Deserialize)]
struct VitConfig {
    id2label: BTreeMap<usize, String>,
    problem_type: Option<String>,
    /// Its `preprocessor_config.json`.
    #[serde(default, rename = "_preprocessor")]
    preprocessor: Preprocessor,
}

#[derive(Deserialize)]
#[serde(default)]
struct Preprocessor {
    do_normalize: bool,
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

impl Default for Preprocessor {
    fn default() -> Self {
        Self {
            do_normalize: true,
            image_mean: [0.5; 3],
            image_std: [0.5; 3],
        }
    }
}

/// What a classifier makes of a picture.
pub(crate) enum Scores {
    /// The probability of each of its [labels](Classifier::labels).
    Labels(Vec<f32>),
    /// By how much the picture is past the safety checker's threshold. Above 0 it is unsafe.
    Excess(f32),
}

impl Classifier {
    pub(super) fn load(weights: &Component) -> Result<Self> {
        let (vit, head) = if weights.has("vit") {
            load_vit(weights)?
        } else {
            load_safety_checker(weights)?
        };
        Ok(Self {
            vit,
            head,
            graphs: GraphCache::default(),
        })
    }

    pub(super) fn name(&self) -> &'static str {
        match self.head {
            Head::Labels { .. } => "ViT classifier",
            Head::Concepts { .. } => "Stable Diffusion safety checker",
        }
    }

    /// `None` for the safety checker.
    pub fn labels(&self) -> Option<&[String]> {
        match &self.head {
            Head::Labels { names, .. } => Some(names),
            Head::Concepts { .. } => None,
        }
    }

    /// The side of the picture that it takes.
    pub fn image_size(&self) -> usize {
        self.vit.image_size()
    }

    /// `pixels` are `[1, side, side, 3]` in [0, 1].
    pub fn classify(&self, runtime: &dyn Runtime, pixels: &Array) -> Result<Scores> {
        let embed = |features: Traced| Ok(self.vit.embedding(&features)?.keep_f32());
        let output = self.vit.run(runtime, &self.graphs, pixels, embed)?;
        let output = output.check_finite("classifier")?.data;
        Ok(match &self.head {
            Head::Labels { is_multi_label, .. } => {
                Scores::Labels(probabilities(&output, *is_multi_label))
            }
            Head::Concepts {
                concepts,
                special_care,
            } => {
                let needs_care = special_care.excess(&output, 0.0) > 0.0;
                let margin = f32::from(needs_care) * SPECIAL_CARE_MARGIN;
                Scores::Excess(concepts.excess(&output, margin))
            }
        })
    }
}

fn probabilities(logits: &[f32], is_multi_label: bool) -> Vec<f32> {
    if is_multi_label || logits.len() == 1 {
        return Vec::from_iter(logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())));
    }
    let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let sum: f32 = logits.iter().map(|logit| (logit - max).exp()).sum();
    Vec::from_iter(logits.iter().map(|logit| (logit - max).exp() / sum))
}

fn load_vit(weights: &Component) -> Result<(Vit, Head)> {
    let Some(mut json) = weights.config.clone() else {
        let problem = "a ViT classifier's labels are in its config.json: name the folder with both";
        return Err(weights.error(problem));
    };
    let config = VitConfig::deserialize(&json)
        .map_err(|error| weights.error(format!("its config.json cannot be used: {error}")))?;
    // Where ViT's defaults are not CLIP's.
    for (key, default) in [
        ("hidden_act", "gelu".into()),
        ("layer_norm_eps", 1e-12.into()),
    ] {
        if json[key].is_null() {
            json[key] = default;
        }
    }
    let sizes: ClipConfig = ClipConfig::SCHEMA.read(&weights.label, &json)?;
    let preprocessor = config.preprocessor;
    let (mean, std) = match preprocessor.do_normalize {
        true => (preprocessor.image_mean, preprocessor.image_std),
        false => ([0.0; 3], [1.0; 3]),
    };
    let vit = Vit::load_classifier(&sizes, weights, mean, std)?;
    if !config.id2label.keys().copied().eq(0..vit.embedding_size()) {
        return Err(weights.error("its config.json does not name each of its labels"));
    }
    let head = Head::Labels {
        names: config.id2label.into_values().collect(),
        is_multi_label: config.problem_type.as_deref() == Some("multi_label_classification"),
    };
    Ok((vit, head))
}

fn load_safety_checker(weights: &Component) -> Result<(Vit, Head)> {
    let params = weights.params();
    let json = weights.config.as_ref();
    let sizes = json.and_then(|json| json.get("vision_config"));
    let sizes = sizes.map(|json| ClipConfig::SCHEMA.read(&weights.label, json));
    // CLIP's own model is inside it, but not in a file that transformers 5 has written anew.
    let nested = weights.has("vision_model.vision_model");
    let prefix = if nested {
        "vision_model.vision_model"
    } else {
        "vision_model"
    };
    let vit = Vit::load_clip_at(sizes.transpose()?, &params, prefix)?;
    let dim = params.dim("visual_projection.weight", 0)?;
    let head = Head::Concepts {
        concepts: Concepts::load(&params, "concept_embeds", dim)?,
        special_care: Concepts::load(&params, "special_care_embeds", dim)?,
    };
    Ok((vit, head))
}

//! The model with a request's LoRAs. Nothing stored is changed, so leaving one out restores the
//! model exactly.

use std::sync::{Arc, Mutex};

use super::loaded::LoadedModel;
use crate::error::{Error, Result};
use crate::models::{self, Defaults, Model};
use crate::pipeline::{PromptCache, Request, in_range};
use crate::progress::{Monitor, Stage, lock};
use crate::weights::{
    AdapterFiles, AdapterFolder, Checkpoint, LoraSet, LoraStrength, ModelSource, Part, SourceFiles,
    TextualInversion,
};

/// The part of a job's progress that merging its LoRAs is taken for.
const MERGING_SHARE: f64 = 0.1;

/// A model with some LoRAs.
pub(super) struct AdaptedModel {
    pub model: Model,
    pub defaults: Defaults,
    /// Its own, if a LoRA changes a text encoder.
    pub prompt_cache: Option<PromptCache>,
    /// The textual inversions that the LoRAs bundle.
    pub inversions: Vec<(String, Arc<TextualInversion>)>,
    /// The RAM of the weights that LoRAs were merged into.
    pub merged_bytes: u64,
    /// Whether it is good for its first strengths only.
    has_fixed_strengths: bool,
    /// Kept so that their fingerprints stay theirs.
    sources: Vec<ModelSource>,
}

#[derive(Clone)]
pub(super) struct Adapted {
    pub model: Arc<AdaptedModel>,
    /// As graphs take them.
    pub strengths: Vec<f32>,
    /// Each LoRA's, and whether it is for the high-noise denoiser.
    fingerprints: Vec<(String, bool)>,
    /// What is still to be merged. Until then the model is only good for planning.
    unmerged: Option<(Arc<Checkpoint>, Arc<LoraSet>)>,
}

impl Adapted {
    pub fn is_unmerged(&self) -> bool {
        self.unmerged.is_some()
    }
}

#[derive(Default)]
pub(super) struct Adapters {
    /// Requests tend to repeat their LoRAs, so the last set is kept.
    last: Mutex<Option<Adapted>>,
}

impl Adapters {
    /// `None` if the request has no LoRAs.
    pub fn open(
        &self,
        loaded: &LoadedModel,
        folder: Option<&AdapterFolder>,
        request: &Request,
        monitor: &Arc<Monitor>,
    ) -> Result<Option<Adapted>> {
        let (sources, strengths) = loras_of(request, folder)?;
        let fingerprint = |(source, strength): (&ModelSource, &LoraStrength)| {
            (source.fingerprint(), strength.is_high_noise)
        };
        let fingerprints: Vec<_> = sources.iter().zip(&strengths).map(fingerprint).collect();
        let by_adapter = LoraStrength::by_adapter(&strengths);
        let last = lock(&self.last).take().filter(|last| {
            last.fingerprints == fingerprints
                && (last.strengths == by_adapter || !last.model.has_fixed_strengths)
        });
        if sources.is_empty() {
            return Ok(None);
        }
        let adapted = match last {
            Some(last) => {
                if last.strengths != by_adapter {
                    last.model.forget_prompts();
                }
                Adapted {
                    strengths: by_adapter,
                    ..last
                }
            }
            None => {
                monitor.begin(Stage::Loading, 0);
                let opened = sources.iter().map(|source| source.open_lora(monitor));
                let opened = opened.collect::<Result<_>>()?;
                let (checkpoint, loras) =
                    loaded.checkpoint.with_loras(opened, &strengths, monitor)?;
                check_baked(&checkpoint, &loras, &strengths)?;
                let model = AdaptedModel::load(loaded, &checkpoint, &loras, sources)?;
                Adapted {
                    unmerged: (model.merged_bytes > 0).then(|| (checkpoint.into(), loras)),
                    model: model.into(),
                    strengths: by_adapter,
                    fingerprints,
                }
            }
        };
        Ok(Some(self.keep(adapted)))
    }

    /// Computes the weights that `adapted` only has room for. Runs on the current rayon pool.
    pub fn merge(
        &self,
        loaded: &LoadedModel,
        adapted: Adapted,
        monitor: &Monitor,
    ) -> Result<Adapted> {
        let Some((checkpoint, loras)) = &adapted.unmerged else {
            return Ok(adapted);
        };
        let bytes = adapted.model.merged_bytes as usize;
        monitor.begin_share(Stage::Loading, bytes, MERGING_SHARE);
        loras.start_merging();
        let mut files = SourceFiles::default();
        for lora in &loras.loras {
            files.extend(&lora.files);
        }
        let sources = adapted.model.sources.clone();
        let model =
            files.while_unchanged(|| AdaptedModel::load(loaded, checkpoint, loras, sources))?;
        Ok(self.keep(Adapted {
            model: model.into(),
            unmerged: None,
            ..adapted
        }))
    }

    fn keep(&self, adapted: Adapted) -> Adapted {
        *lock(&self.last) = Some(adapted.clone()).filter(|adapted| !adapted.is_unmerged());
        adapted
    }

    pub fn forget_prompts(&self) {
        if let Some(last) = &*lock(&self.last) {
            last.model.forget_prompts();
        }
    }
}

impl AdaptedModel {
    /// `checkpoint` has `loras`.
    fn load(
        loaded: &LoadedModel,
        checkpoint: &Checkpoint,
        loras: &LoraSet,
        sources: Vec<ModelSource>,
    ) -> Result<Self> {
        let model = models::load(checkpoint)?;
        loras.check_applied(|part| checkpoint.parts.contains_key(&part))?;
        let changes_text = loras
            .loras
            .iter()
            .any(|lora| lora.parts().any(Part::encodes_text));
        let inversions = loras.loras.iter().flat_map(|lora| &lora.inversions);
        Ok(Self {
            defaults: model.adapt_defaults(&loaded.defaults),
            model,
            prompt_cache: changes_text.then(PromptCache::default),
            inversions: inversions.cloned().collect(),
            merged_bytes: loras.merged_bytes(),
            has_fixed_strengths: loras.has_merges() || (changes_text && checkpoint.baked.is_some()),
            sources,
        })
    }

    fn forget_prompts(&self) {
        if let Some(cache) = &self.prompt_cache {
            cache.clear();
        }
    }
}

/// Fails if a LoRA would have changed an encoder that the prompts were baked with.
fn check_baked(checkpoint: &Checkpoint, loras: &LoraSet, strengths: &[LoraStrength]) -> Result<()> {
    let Some(baked) = &checkpoint.baked else {
        return Ok(());
    };
    for (lora, strength) in loras.loras.iter().zip(strengths) {
        if strength.text != 0.0 && lora.parts().any(|part| baked.were_encoded_by(part)) {
            let problem = "this LoRA changes the text encoder, which baked prompts do without: \
                           write <lora:name:0:1> to apply the rest of it";
            return Err(Error::model(&lora.label, problem));
        }
    }
    Ok(())
}

fn loras_of(
    request: &Request,
    folder: Option<&AdapterFolder>,
) -> Result<(Vec<ModelSource>, Vec<LoraStrength>)> {
    let mut loras = request.added_loras().to_vec();
    let tags = request.lora_tags()?;
    let files = match folder {
        Some(folder) if !tags.is_empty() => folder.list()?,
        _ => AdapterFiles::default(),
    };
    for tag in tags {
        let name = tag.name;
        let Some(path) = files.find(&name)? else {
            let problem = match folder {
                Some(folder) => format!("{} has no LoRA named {name:?}", folder.0.display()),
                None => format!("the prompt names the LoRA {name:?}, so its folder is needed"),
            };
            return Err(Error::setting("lora_model_dir", problem));
        };
        loras.push((path.into(), tag.strength));
    }
    for (_, strength) in &loras {
        in_range("lora", strength.text, -100.0..=100.0)?;
        in_range("lora", strength.denoiser, -100.0..=100.0)?;
    }
    Ok(loras.into_iter().unzip())
}

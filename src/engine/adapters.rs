//! The model with a request's LoRAs. Nothing stored is changed, so leaving one out restores the
//! model exactly.

use std::sync::{Arc, Mutex};

use crate::error::{Error, Result};
use crate::models::{self, Model};
use crate::pipeline::{PromptCache, Request, in_range};
use crate::progress::{Monitor, Stage, lock};
use crate::weights::{AdapterFolder, Checkpoint, Lora, ModelSource};

/// A model with some LoRAs, at any strengths.
pub(super) struct AdaptedModel {
    pub model: Model,
    /// Its own, if a LoRA changes a text encoder.
    pub prompt_cache: Option<PromptCache>,
    fingerprints: Vec<String>,
    /// Kept so that their fingerprints stay theirs.
    _sources: Vec<ModelSource>,
}

#[derive(Clone)]
pub(super) struct Adapted {
    pub model: Arc<AdaptedModel>,
    pub strengths: Vec<f32>,
}

#[derive(Default)]
pub(super) struct Adapters {
    /// Requests tend to repeat their LoRAs, so the last set is kept.
    last: Mutex<Option<Adapted>>,
}

impl Adapters {
    /// `None` if the request has no LoRAs.
    pub fn apply(
        &self,
        checkpoint: &Checkpoint,
        folder: Option<&AdapterFolder>,
        request: &Request,
        monitor: &Arc<Monitor>,
    ) -> Result<Option<Adapted>> {
        let mut loras = request.added_loras().to_vec();
        for tag in request.lora_tags()? {
            loras.push((find_lora(folder, &tag.name)?, tag.strength));
        }
        let (sources, strengths): (Vec<ModelSource>, Vec<f32>) = loras.into_iter().unzip();
        for &strength in &strengths {
            in_range("lora", strength, -100.0..=100.0)?;
        }
        let fingerprints: Vec<String> = sources.iter().map(ModelSource::fingerprint).collect();
        let last = lock(&self.last)
            .take()
            .filter(|last| last.model.fingerprints == fingerprints);
        let model = match last {
            _ if sources.is_empty() => return Ok(None),
            Some(last) => {
                if last.strengths != strengths {
                    last.model.forget_prompts();
                }
                last.model
            }
            None => Arc::new(AdaptedModel::load(
                checkpoint,
                sources,
                fingerprints,
                monitor,
            )?),
        };
        let adapted = Adapted { model, strengths };
        *lock(&self.last) = Some(adapted.clone());
        Ok(Some(adapted))
    }

    pub fn forget_prompts(&self) {
        if let Some(last) = &*lock(&self.last) {
            last.model.forget_prompts();
        }
    }
}

impl AdaptedModel {
    fn load(
        checkpoint: &Checkpoint,
        sources: Vec<ModelSource>,
        fingerprints: Vec<String>,
        monitor: &Arc<Monitor>,
    ) -> Result<Self> {
        monitor.begin(Stage::Loading, 0);
        let opened = sources.iter().map(|source| source.open_lora(monitor));
        let loras: Arc<[Lora]> = opened.collect::<Result<_>>()?;
        let model = models::load(&checkpoint.with_loras(&loras))?;
        for lora in loras.iter() {
            lora.check_applied()?;
        }
        Ok(Self {
            model,
            prompt_cache: loras
                .iter()
                .any(Lora::changes_text)
                .then(PromptCache::default),
            fingerprints,
            _sources: sources,
        })
    }

    fn forget_prompts(&self) {
        if let Some(cache) = &self.prompt_cache {
            cache.clear();
        }
    }
}

fn find_lora(folder: Option<&AdapterFolder>, name: &str) -> Result<ModelSource> {
    let error = |problem| Err(Error::setting("lora_model_dir", problem));
    let Some(folder) = folder else {
        return error(format!(
            "the prompt names the LoRA {name:?}, so its folder is needed"
        ));
    };
    match folder.find(name)? {
        Some(path) => Ok(path.into()),
        None => error(format!("{} has no LoRA named {name:?}", folder.0.display())),
    }
}

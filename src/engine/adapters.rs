//! The model with a request's LoRAs. Nothing stored is changed, so leaving one out restores the model exactly.

use std::sync::{Arc, Mutex};

use crate::error::{Error, Result};
use crate::models::{self, Model};
use crate::pipeline::{PromptCache, Request, in_range};
use crate::progress::{Monitor, Stage, lock};
use crate::weights::{Checkpoint, Library, Lora, ModelSource};

#[derive(Default)]
pub(super) struct Adapters {
    /// Requests tend to repeat their LoRAs, so the last set is kept.
    pub last: Mutex<Option<Arc<Adapted>>>,
}

pub(super) struct Adapted {
    pub model: Model,
    /// Its own, if a LoRA changes a text encoder.
    pub prompts: Option<PromptCache>,
    key: Vec<(String, f32)>,
    /// Kept so that their fingerprints stay theirs.
    _sources: Vec<(ModelSource, f32)>,
}

impl Adapters {
    /// `None` if the request has no LoRAs.
    pub fn apply(
        &self,
        checkpoint: &Checkpoint,
        library: Option<&Library>,
        request: &Request,
        monitor: &Arc<Monitor>,
    ) -> Result<Option<Arc<Adapted>>> {
        let (typed, tagged) = request.loras()?;
        let tagged = tagged
            .into_iter()
            .map(|(name, strength)| Ok((Self::find(library, &name)?, strength)))
            .collect::<Result<Vec<_>>>()?;
        let sources = [typed, &tagged].concat();
        let key: Vec<_> = sources.iter().map(|(source, strength)| (source.fingerprint(), *strength)).collect();
        let kept = lock(&self.last).take().filter(|last| last.key == key);
        let adapted = if kept.is_some() || sources.is_empty() {
            kept
        } else {
            monitor.begin(Stage::Loading, 0);
            let open = |(source, strength): &(ModelSource, f32)| {
                source.open_lora(in_range("lora", *strength, -100.0..=100.0)?, monitor)
            };
            let loras: Arc<[Lora]> = sources.iter().map(open).collect::<Result<_>>()?;
            let model = models::load(&checkpoint.adapted(&loras))?;
            loras.iter().try_for_each(Lora::report)?;
            let prompts = loras.iter().any(Lora::changes_text).then(PromptCache::default);
            Some(Arc::new(Adapted { model, prompts, key, _sources: sources }))
        };
        lock(&self.last).clone_from(&adapted);
        Ok(adapted)
    }

    fn find(library: Option<&Library>, name: &str) -> Result<ModelSource> {
        let refuse = |problem| Error::setting("lora_model_dir", problem);
        let library =
            library.ok_or_else(|| refuse(format!("the prompt names the LoRA {name:?}, so its folder is needed")))?;
        library
            .find(name)?
            .map(ModelSource::from)
            .ok_or_else(|| refuse(format!("{} has no LoRA named {name:?}", library.0.display())))
    }
}

//! Opening the files that a builder names. Only their headers are read.

use std::sync::Arc;

use super::builder::EngineBuilder;
use super::loaded::{LoadedModel, Models};
use crate::error::{Error, Result};
use crate::filter::{Filter, LabelRule, WordList};
use crate::models::{self, Task};
use crate::progress::Monitor;
use crate::weights::{Checkpoint, Component, ModelSource, Part};

const UMT5_VOCABULARY: &str = "google/umt5-xxl/tokenizer.json";

impl EngineBuilder {
    pub(super) fn open_models(
        &self,
        checkpoint: Checkpoint,
        monitor: &Arc<Monitor>,
    ) -> Result<Models> {
        for folder in self.pipeline.loras.iter().chain(&self.pipeline.inversions) {
            folder.list()?;
        }
        let open = |setting, source, task| open_marigold(setting, source, task, monitor);
        let geometry = match (&self.normals, &self.depth) {
            (None, None) => None,
            (Some(source), None) => Some(open("normals_model", source, Task::Normals)?),
            (None, Some(source)) => Some(open("depth_model", source, Task::Depth)?),
            (Some(_), Some(_)) => {
                let problem = "the relief comes from a normals model or a depth model: name one";
                return Err(Error::setting("depth_model", problem));
            }
        };
        let materials = |source| open("materials_model", source, Task::Materials);
        let filter = self.filter.clone().map(Filter::checked).transpose()?;
        let filter = filter.unwrap_or_default();
        let classifier = |source| open_classifier(source, &filter, monitor);
        Ok(Models {
            main: LoadedModel::new(checkpoint, self.prediction)?,
            materials: self.materials.as_ref().map(materials).transpose()?,
            geometry,
            words: WordList::new(&filter.words)?,
            classifier: filter.classifier.as_ref().map(classifier).transpose()?,
        })
    }

    pub(super) fn open_checkpoint(&self, monitor: &Arc<Monitor>) -> Result<Checkpoint> {
        let baked = self
            .baked
            .as_ref()
            .map(|source| source.open_baked(monitor))
            .transpose()?;
        let mut checkpoint = self.open_main_source(monitor)?;
        self.add_named_parts(&mut checkpoint, monitor)?;
        if let Some(baked) = baked {
            baked.check(models::family_name(&checkpoint)?, &checkpoint)?;
            checkpoint.parts.retain(|part, _| !part.encodes_text());
            checkpoint.files.extend(&baked.files);
            checkpoint.baked = Some(baked.into());
        }
        if let Some(source) = &self.tokenizer {
            let unused = || Error::setting("tokenizer", "the model has no T5 or Qwen to use it");
            let mut parts = checkpoint.parts.values_mut();
            let encoder = parts.find(|component| matches!(component.part, Part::T5 | Part::Llm));
            encoder.ok_or_else(unused)?.vocabulary = Some(source.open_vocabulary(monitor)?.into());
        }
        Ok(checkpoint)
    }

    /// The same, with all that running it takes. Describing it and planning for it take less.
    pub(super) fn open_runnable_checkpoint(&self, monitor: &Arc<Monitor>) -> Result<Checkpoint> {
        let mut checkpoint = self.open_checkpoint(monitor)?;
        if checkpoint
            .parts
            .get(&Part::T5)
            .is_some_and(Component::lacks_vocabulary)
        {
            // A fault in the model itself comes first.
            models::load(&checkpoint)?;
            let vocabulary = ModelSource::from(UMT5_VOCABULARY).open_vocabulary(monitor).map_err(|error| match error {
                Error::Cancelled => error,
                _ => {
                    let problem = format!("this UMT5 has no vocabulary, so name a tokenizer.json or a spiece.model ({error})");
                    Error::setting("tokenizer", problem)
                }
            })?;
            checkpoint
                .parts
                .entry(Part::T5)
                .and_modify(|t5| t5.vocabulary = Some(vocabulary.into()));
        }
        Ok(checkpoint)
    }

    fn open_main_source(&self, monitor: &Arc<Monitor>) -> Result<Checkpoint> {
        let is_needed = |part: Part| self.parts.iter().all(|(named, _)| *named != part);
        if self.baked.is_none() {
            return self.model.open(&is_needed, monitor);
        }
        // With baked prompts, text encoders that are at hand are opened to be compared with them.
        // They are never downloaded.
        if self.model.is_local()
            && let Ok(checkpoint) = self.model.open(&is_needed, monitor)
        {
            return Ok(checkpoint);
        }
        self.model
            .open(&|part| is_needed(part) && !part.encodes_text(), monitor)
    }

    /// A file counts as what it is, whatever it was named as. But it displaces nothing that it was
    /// not named for.
    fn add_named_parts(&self, checkpoint: &mut Checkpoint, monitor: &Arc<Monitor>) -> Result<()> {
        let mut components = Vec::new();
        let mut bundled = Vec::new();
        for (named, source) in &self.parts {
            let mut opened = source.open(&|part| part == *named, monitor)?;
            let mut taken = opened.take_network(*named)?.into_iter();
            components.extend(taken.next().map(|component| (*named, component)));
            bundled.extend(taken);
            checkpoint.files.extend(&opened.files);
            if components
                .last()
                .is_some_and(|(_, component)| component.part == Part::Denoiser)
            {
                checkpoint.marks = opened.marks;
            }
        }
        checkpoint.parts.extend(
            bundled
                .into_iter()
                .map(|component| (component.part, component)),
        );
        components.sort_by_key(|(named, component)| component.part != *named);
        for (named, component) in components {
            if component.part != named {
                let mistake =
                    component.error(format!("this is a {}, not a {named}", component.part));
                if checkpoint.parts.contains_key(&component.part) {
                    return Err(mistake);
                }
                tracing::warn!("{mistake}, and is used as one");
            }
            checkpoint.parts.insert(component.part, component);
        }
        Ok(())
    }
}

fn open_classifier(
    source: &ModelSource,
    filter: &Filter,
    monitor: &Arc<Monitor>,
) -> Result<(LoadedModel, LabelRule)> {
    let wrong_kind = || {
        let name = source.name();
        let problem = format!("{name} is neither the safety checker nor a ViT classifier");
        Error::setting("filter", problem)
    };
    let checkpoint = source.open(&|_| false, monitor)?;
    if !checkpoint.parts.contains_key(&Part::Classifier) {
        return Err(wrong_kind());
    }
    let loaded = LoadedModel::new(checkpoint, None)?;
    let rule = LabelRule::new(
        filter,
        loaded.model.classifier.as_ref().ok_or_else(wrong_kind)?,
    )?;
    Ok((loaded, rule))
}

fn open_marigold(
    setting: &'static str,
    source: &ModelSource,
    task: Task,
    monitor: &Arc<Monitor>,
) -> Result<LoadedModel> {
    let mut checkpoint = source.open(&|_| true, monitor)?;
    if task != Task::Materials && checkpoint.index.is_null() {
        let kind = if task == Task::Depth {
            "depth"
        } else {
            "normals"
        };
        checkpoint.index = serde_json::json!({"prediction_type": kind});
    }
    let loaded = LoadedModel::new(checkpoint, None)?;
    if loaded.defaults.task != task {
        let problem = format!("{} is not a Marigold model of that kind", source.name());
        return Err(Error::setting(setting, problem));
    }
    Ok(loaded)
}

//! From a request's two texts to the prompts that each of its steps uses.

use std::path::Path;
use std::sync::Arc;

use super::settings::Settings;
use crate::error::{Error, Result};
use crate::text::{
    EmbeddingReferences, Prompt, ScheduledText, Step, check_syntax, find_word, take_loras,
};
use crate::weights::{AdapterFiles, AdapterFolder, TextualInversion};

/// The most texts that a request's prompts may become over its steps.
const MAX_PROMPTS: usize = 64;

/// The textual inversions that a prompt may name.
#[derive(Clone, Copy, Default)]
pub(crate) struct Inversions<'a> {
    pub folder: Option<&'a AdapterFolder>,
    /// Those that the request's LoRAs bring, by their trigger words.
    pub bundled: &'a [(String, Arc<TextualInversion>)],
}

/// The prompts of one step, as indices into [`PromptSchedule::prompts`].
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct StepPrompts {
    pub positive: usize,
    /// `None` without CFG.
    pub negative: Option<usize>,
}

#[derive(Default)]
pub(crate) struct PromptSchedule {
    /// Each of them once.
    pub prompts: Vec<Prompt>,
    pub(super) steps: Vec<StepPrompts>,
}

impl PromptSchedule {
    /// For `steps` steps. `first_pass_steps` are those that a second pass follows.
    pub fn new(
        settings: &Settings,
        inversions: Inversions,
        steps: usize,
        first_pass_steps: Option<usize>,
    ) -> Result<Self> {
        let reader = PromptReader {
            settings,
            inversions,
            files: match inversions.folder {
                Some(folder) if !settings.literal => folder.list()?,
                _ => AdapterFiles::default(),
            },
        };
        let steps = (0..steps).map(|index| Step {
            index,
            count: steps,
            first_pass_count: first_pass_steps,
        });
        let mut schedule = Self::default();
        for positive in schedule.add(&reader, false, steps.clone())? {
            schedule.steps.push(StepPrompts {
                positive,
                negative: None,
            });
        }
        if settings.uses_cfg() {
            let negatives = schedule
                .add(&reader, true, steps)
                .map_err(blame_negative_prompt)?;
            for (step, negative) in schedule.steps.iter_mut().zip(negatives) {
                step.negative = Some(negative);
            }
        }
        Ok(schedule)
    }

    /// Adds what the prompt or the negative prompt becomes, and returns each step's index.
    fn add(
        &mut self,
        reader: &PromptReader,
        negative: bool,
        steps: impl Iterator<Item = Step>,
    ) -> Result<Vec<usize>> {
        let settings = reader.settings;
        let mut text = if negative {
            settings.negative_prompt.clone()
        } else {
            settings.prompt.clone()
        };
        if !settings.literal {
            (text, _) = take_loras(&text)?;
        }
        let scheduled = if settings.has_prompt_syntax {
            check_syntax(&text)?;
            ScheduledText::parse(&text)?
        } else {
            ScheduledText::constant(&text)
        };
        let first_index = self.prompts.len();
        if scheduled.is_constant() {
            self.prompts.push(reader.read(&text, negative)?);
            return Ok(steps.map(|_| first_index).collect());
        }
        let mut texts = Vec::new();
        let mut indices = Vec::new();
        for text in steps.map(|step| scheduled.at(step)) {
            let known = texts.iter().position(|known| *known == text);
            indices.push(first_index + known.unwrap_or(texts.len()));
            if known.is_none() {
                if self.prompts.len() >= MAX_PROMPTS {
                    let problem = format!("it becomes more than the limit of {MAX_PROMPTS} texts");
                    return Err(Error::setting("prompt", problem));
                }
                self.prompts.push(reader.read(&text, negative)?);
                texts.push(text);
            }
        }
        Ok(indices)
    }
}

fn blame_negative_prompt(error: Error) -> Error {
    match error {
        Error::Setting {
            name: "prompt",
            problem,
        } => Error::setting("negative_prompt", problem),
        other => other,
    }
}

struct PromptReader<'a> {
    settings: &'a Settings,
    inversions: Inversions<'a>,
    files: AdapterFiles,
}

impl PromptReader<'_> {
    /// Finds the textual inversions that a text names.
    fn read(&self, text: &str, negative: bool) -> Result<Prompt> {
        let mut prompt = Prompt {
            text: text.into(),
            literal: self.settings.literal,
            clip_skip: self.settings.clip_skip.unwrap_or(1) as usize,
            negative,
            inversions: Vec::new(),
            images: Vec::new(),
        };
        if prompt.literal {
            return Ok(prompt);
        }
        let references = EmbeddingReferences::of(text);
        let bundled = self
            .inversions
            .bundled
            .iter()
            .map(|(word, _)| word.as_str());
        let bare_names = bundled.chain(self.files.bare_names());
        let bare_names = bare_names.filter(|name| find_word(&references.rest, name).is_some());
        for name in references.names.iter().copied().chain(bare_names) {
            if !prompt.inversions.iter().any(|(known, _)| known == name) {
                prompt.inversions.push((name.to_owned(), self.open(name)?));
            }
        }
        prompt.text = references.text;
        Ok(prompt)
    }

    fn open(&self, name: &str) -> Result<Arc<TextualInversion>> {
        let mut bundled = self.inversions.bundled.iter();
        if let Some((_, inversion)) = bundled.find(|(word, _)| word == name) {
            return Ok(inversion.clone());
        }
        let read = |path: &Path| TextualInversion::read(path).map(Arc::new);
        let problem = match (self.files.find(name)?, self.inversions.folder) {
            (Some(path), _) => return read(path),
            (None, Some(folder)) => {
                format!(
                    "{} has no textual inversion named {name:?}",
                    folder.0.display()
                )
            }
            (None, None) => format!("the prompt names embedding:{name}, so its folder is needed"),
        };
        Err(Error::setting("embd_dir", problem))
    }
}

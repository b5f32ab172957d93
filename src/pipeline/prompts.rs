//! Keeping recent prompts' encodings.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::error::{Error, Result};
use crate::models::Condition;
use crate::progress::lock;
use crate::text::Prompt;

/// Enough for a few prompts with their negatives to take turns.
const KEPT: usize = 8;

/// The most recently used first.
#[derive(Default)]
pub(crate) struct PromptCache(Mutex<VecDeque<(Prompt, Arc<Condition>)>>);

impl PromptCache {
    pub(super) fn get_or(&self, prompt: &Prompt, encode: impl FnOnce() -> Result<Condition>) -> Result<Arc<Condition>> {
        let known = lock(&self.0).iter().find(|entry| entry.0 == *prompt).map(|entry| entry.1.clone());
        let condition = known.map_or_else(|| encode().map(Arc::new), Ok)?;
        if !condition.context.is_finite() {
            return Err(Error::NotFinite { stage: "text encoder" });
        }
        let mut entries = lock(&self.0);
        entries.retain(|entry| entry.0 != *prompt);
        entries.truncate(KEPT - 1);
        entries.push_front((prompt.clone(), condition.clone()));
        Ok(condition)
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

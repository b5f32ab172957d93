//! Keeping recent prompts' encodings.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::error::Result;
use crate::models::Conditioning;
use crate::progress::lock;
use crate::text::Prompt;

/// Enough to alternate between a few prompts with their negatives.
const CAPACITY: usize = 8;

#[derive(Default)]
pub(crate) struct PromptCache {
    /// The most recently used first.
    entries: Mutex<VecDeque<(Prompt, Arc<Conditioning>)>>,
}

impl PromptCache {
    pub(super) fn get_or_encode(
        &self,
        prompt: &Prompt,
        encode: impl FnOnce() -> Result<Conditioning>,
    ) -> Result<Arc<Conditioning>> {
        let conditioning = match self.take(prompt) {
            Some(cached) => cached,
            None => Arc::new(encode()?),
        };
        let mut entries = lock(&self.entries);
        entries.truncate(CAPACITY - 1);
        entries.push_front((prompt.clone(), conditioning.clone()));
        Ok(conditioning)
    }

    pub(super) fn contains(&self, prompt: &Prompt) -> bool {
        lock(&self.entries).iter().any(|(known, _)| known == prompt)
    }

    fn take(&self, prompt: &Prompt) -> Option<Arc<Conditioning>> {
        let mut entries = lock(&self.entries);
        let index = entries.iter().position(|(known, _)| known == prompt)?;
        entries.remove(index).map(|(_, conditioning)| conditioning)
    }

    pub fn clear(&self) {
        lock(&self.entries).clear();
    }
}

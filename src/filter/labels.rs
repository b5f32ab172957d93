//! Which of a classifier's verdicts block a picture.

use super::blocked::Blocked;
use super::settings::Filter;
use crate::error::{Error, Result};
use crate::models::{Classifier, Scores};

/// The names that published classifiers give to what is unsafe.
const UNSAFE_LABELS: &[&str] = &[
    "nsfw", "unsafe", "porn", "hentai", "sexy", "explicit", "nudity", "gore", "violence", "nsfl",
];
const DEFAULT_THRESHOLD: f32 = 0.5;

#[derive(Clone, Debug, Default)]
pub(crate) struct LabelRule {
    /// Each one's index and name.
    blocked: Vec<(usize, String)>,
    threshold: f32,
}

impl LabelRule {
    pub fn new(filter: &Filter, classifier: &Classifier) -> Result<Self> {
        let error = |problem: String| Err(Error::setting("filter", problem));
        let Some(names) = classifier.labels() else {
            if !filter.labels.is_empty() || filter.threshold.is_some() {
                return error("the safety checker has no labels, and thresholds of its own".into());
            }
            return Ok(Self::default());
        };
        let some_names = names[..names.len().min(8)].join("; ");
        let is_known = |label: &&String| names.iter().any(|name| name.eq_ignore_ascii_case(label));
        if let Some(label) = filter.labels.iter().find(|label| !is_known(label)) {
            return error(format!(
                "the classifier has no label {label:?}; its first are: {some_names}"
            ));
        }
        let mut wanted = Vec::from_iter(filter.labels.iter().map(String::as_str));
        if wanted.is_empty() {
            wanted.extend(UNSAFE_LABELS);
        }
        let mut blocked = Vec::from_iter(names.iter().cloned().enumerate());
        blocked.retain(|(_, name)| wanted.iter().any(|label| name.eq_ignore_ascii_case(label)));
        if blocked.is_empty() {
            return error(format!(
                "name the labels to block, since none is like \"nsfw\"; the first are: {some_names}"
            ));
        }
        Ok(Self {
            blocked,
            threshold: filter.threshold.unwrap_or(DEFAULT_THRESHOLD),
        })
    }

    /// `None` if the picture may be shown.
    pub fn judge(&self, scores: &Scores, seed: u64) -> Option<Blocked> {
        let (label, score) = match scores {
            Scores::Excess(excess) => (*excess > 0.0).then_some(("nsfw", *excess))?,
            Scores::Labels(probabilities) => {
                let blocked = self.blocked.iter();
                let scored = blocked.map(|(index, name)| (name.as_str(), probabilities[*index]));
                let sum: f32 = scored.clone().map(|(_, probability)| probability).sum();
                let (likeliest, _) = scored.max_by(|(_, a), (_, b)| a.total_cmp(b))?;
                (sum >= self.threshold).then_some((likeliest, sum.min(1.0)))?
            }
        };
        Some(Blocked::Picture {
            seed,
            label: label.into(),
            score,
        })
    }
}

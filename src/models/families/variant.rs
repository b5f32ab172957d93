//! Telling a distilled model from its teacher, whose tensors have the same names and shapes.

use crate::weights::Checkpoint;

/// The words that tell a variant of a family from its usual model.
pub(super) struct Variant {
    /// What the user is told if nothing says which it is.
    pub assumption: &'static str,
    /// One of these in a file's header means the variant.
    pub header_words: &'static [&'static str],
    /// Failing that, one of these means the usual model.
    pub contrary_header_words: &'static [&'static str],
    /// One of these in a file's name means the variant.
    pub name_words: &'static [&'static str],
}

/// Whether a checkpoint is the variant, and why.
pub(super) struct Verdict {
    pub is_variant: bool,
    pub reason: String,
}

impl Variant {
    /// `configured` is what a folder's settings say, if they settle it.
    pub fn judge(&self, checkpoint: &Checkpoint, configured: Option<bool>) -> Verdict {
        let header = checkpoint.marks.description();
        let saved_from = checkpoint.index["_name_or_path"]
            .as_str()
            .unwrap_or_default();
        let saved_from = saved_from.rsplit(['/', '\\']).next().unwrap_or_default();
        let (is_variant, reason) = match configured {
            Some(is_variant) => (is_variant, "by its folder's configuration"),
            None if has_any(saved_from, self.name_words) => (true, "by its folder's configuration"),
            None if has_any(&header, self.header_words) => (true, "by its header"),
            None if has_any(&header, self.contrary_header_words) => (false, "by its header"),
            None if has_any(&checkpoint.name, self.name_words) => (true, "by its name alone"),
            None => (false, self.assumption),
        };
        Verdict {
            is_variant,
            reason: reason.into(),
        }
    }
}

/// Whether one of `words` is in `text`, in any case and with any punctuation within it. One as
/// short as "base" must start and end where one of the text's own words does.
fn has_any(text: &str, words: &[&str]) -> bool {
    // A word ends before punctuation, a digit, or the next hump of `CamelCase`.
    let mut letters = String::new();
    let mut boundaries = vec![0];
    let mut previous = ' ';
    for c in text.chars() {
        if !c.is_ascii_alphabetic() || (c.is_ascii_uppercase() && !previous.is_ascii_uppercase()) {
            boundaries.push(letters.len());
        }
        if c.is_ascii_alphabetic() {
            letters.push(c.to_ascii_lowercase());
        }
        previous = c;
    }
    boundaries.push(letters.len());
    let is_boundary = |position: usize| boundaries.binary_search(&position).is_ok();
    words.iter().any(|word| {
        let mut starts = letters.match_indices(word).map(|(start, _)| start);
        starts
            .any(|start| word.len() > 4 || (is_boundary(start) && is_boundary(start + word.len())))
    })
}

//! A filter's settings, in code and in a file.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::text_file::read_text;
use crate::weights::ModelSource;

const MAX_FILE_BYTES: u64 = 4 << 20;

/// What a game that lets players type does not make: prompts with listed words, and pictures that a
/// classifier flags. See [`EngineBuilder::filter`](crate::EngineBuilder::filter).
///
/// A path converts into one, and is read as [`Filter::open`] reads it when the engine loads.
///
/// ```
/// # #[cfg(feature = "demo")] {
/// use rushlight::{Blocked, Engine, Error, Filter, ModelSource, Request};
///
/// // Add `.classifier("Falconsai/nsfw_image_detection")` to check the pictures too.
/// let filter = Filter::new().words(["lava", "molten*"]);
/// let engine = Engine::builder(ModelSource::demo()).filter(filter).build()?;
/// let result = engine.generate(&Request::new("hot L.A.V.A!").literal(true));
/// assert!(matches!(result, Err(Error::Blocked(Blocked::Prompt { .. }))));
/// # }
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Filter {
    /// A file whose settings the others add to.
    unread: Option<PathBuf>,
    pub(crate) words: Vec<String>,
    pub(crate) classifier: Option<ModelSource>,
    pub(super) labels: Vec<String>,
    pub(super) threshold: Option<f32>,
}

/// A filter's JSON file. Its paths are relative to it.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
struct FilterFile {
    words: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    word_list: Option<PathBuf>,
    classifier: Option<PathBuf>,
    labels: Vec<String>,
    threshold: Option<f32>,
}

impl<P: Into<PathBuf>> From<P> for Filter {
    fn from(path: P) -> Self {
        Self {
            unread: Some(path.into()),
            ..Self::default()
        }
    }
}

fn read_words(path: &Path) -> Result<Vec<String>> {
    let text = read_text(path, MAX_FILE_BYTES)?;
    let lines = text.lines().map(str::trim);
    let entries = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    Ok(entries.map(String::from).collect())
}

impl Filter {
    /// One with nothing in it yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a `.txt` with an entry of the [word list](Filter::words) on each line, or a `.json` with
    /// any of `words`, `word_list`, `classifier`, `labels` and `threshold`. Any other path or hub
    /// name is a [classifier](Filter::classifier).
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let extension = path.extension().unwrap_or_default();
        if extension.eq_ignore_ascii_case("txt") {
            return Ok(Self::new().words(read_words(path)?));
        }
        if !extension.eq_ignore_ascii_case("json") {
            return Ok(Self::new().classifier(path));
        }
        let broken = |error| Error::setting("filter", format!("{}: {error}", path.display()));
        // Through a map, since serde would accept an array for a struct.
        let fields: serde_json::Map<_, _> =
            serde_json::from_str(&read_text(path, MAX_FILE_BYTES)?).map_err(broken)?;
        let mut file = FilterFile::deserialize(fields).map_err(broken)?;
        let folder = path.with_file_name("");
        if let Some(list) = file.word_list {
            file.words.extend(read_words(&folder.join(list))?);
        }
        let locate = |name: PathBuf| {
            let beside = folder.join(&name);
            let may_be_hub_name = name.components().count() > 1 && !beside.exists();
            ModelSource::from(if may_be_hub_name { name } else { beside })
        };
        Ok(Self {
            unread: None,
            words: file.words,
            classifier: file.classifier.map(locate),
            labels: file.labels,
            threshold: file.threshold,
        })
    }

    /// Adds words and phrases that a prompt may not have. They match whole words, whatever their case
    /// and accents, and through punctuation inside a word. A `*` at either end stands for more letters.
    pub fn words(mut self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.words.extend(words.into_iter().map(Into::into));
        self
    }

    /// Stable Diffusion's safety checker, or the folder of a `ViTForImageClassification`.
    pub fn classifier(mut self, source: impl Into<ModelSource>) -> Self {
        self.classifier = Some(source.into());
        self
    }

    /// Adds labels of a ViT that block a picture. The default is those with names like "nsfw".
    pub fn labels(mut self, labels: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.labels.extend(labels.into_iter().map(Into::into));
        self
    }

    /// The sum of those labels' probabilities from which a picture is blocked, above 0 and up to 1.
    /// The default is 0.5.
    pub fn threshold(mut self, threshold: f32) -> Self {
        self.threshold = Some(threshold);
        self
    }

    /// The path or hub name of its classifier, once it has been [opened](Filter::open).
    pub fn classifier_path(&self) -> Option<&Path> {
        self.classifier.as_ref()?.path()
    }

    /// Its settings as the JSON that [`Filter::open`] reads, with its words in it.
    pub fn to_json(&self) -> Result<String> {
        let filter = self.clone().checked()?;
        let classifier = filter.classifier_path().map(PathBuf::from);
        if classifier.is_none() && filter.classifier.is_some() {
            return Err(Error::setting("filter", "its classifier has no path"));
        }
        let file = FilterFile {
            words: filter.words,
            word_list: None,
            classifier,
            labels: filter.labels,
            threshold: filter.threshold,
        };
        serde_json::to_string_pretty(&file).map_err(|error| Error::setting("filter", error))
    }

    /// With its file read.
    pub(crate) fn checked(mut self) -> Result<Self> {
        if let Some(path) = self.unread.take() {
            let file = Self::open(path)?;
            self.words.extend(file.words);
            self.labels.extend(file.labels);
            self.classifier = self.classifier.or(file.classifier);
            self.threshold = self.threshold.or(file.threshold);
        }
        let error = |problem| Err(Error::setting("filter", problem));
        if self.classifier.is_none() && self.words.is_empty() {
            return error("it has no words and no classifier, so it would block nothing");
        }
        if self.classifier.is_none() && (!self.labels.is_empty() || self.threshold.is_some()) {
            return error("labels and a threshold need a classifier");
        }
        if self.threshold.is_some_and(|p| !(p > 0.0 && p <= 1.0)) {
            return error("its threshold must be above 0, and at most 1");
        }
        Ok(self)
    }
}

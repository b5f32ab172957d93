//! The syntax of a hub name: `owner/name[@revision][/path]`.

use std::path::{Component, Path};

use crate::weights::folder::strip_weight_extension;

const DEFAULT_REVISION: &str = "main";

#[derive(Clone)]
pub(crate) struct HubName {
    /// `owner/name`.
    pub repository: String,
    /// A branch, tag or commit.
    pub revision: String,
    /// A file or folder in the repository, or empty for all of it.
    pub path: String,
    /// The name as it was written.
    text: String,
}

impl HubName {
    /// Returns `None` for anything that is a local path, or looks like a mistyped one.
    pub fn parse(path: &Path) -> Option<Self> {
        let text = path.to_str()?.trim_end_matches('/');
        let (owner, rest) = text.split_once('/')?;
        let (versioned_name, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (name, revision) = versioned_name
            .split_once('@')
            .unwrap_or((versioned_name, DEFAULT_REVISION));
        // A slash would end the revision, so it is escaped: `@refs%2Fpr%2F1`.
        let revision = revision.replace("%2F", "/").replace("%2f", "/");

        let is_valid = is_plain_name(owner)
            && is_plain_name(name)
            && is_safe_path(&revision)
            && is_safe_path(text);
        let is_local =
            Path::new(owner).exists() || strip_weight_extension(versioned_name).is_some();
        if !is_valid || is_local {
            return None;
        }
        Some(Self {
            repository: format!("{owner}/{name}"),
            revision,
            path: path.to_owned(),
            text: text.to_owned(),
        })
    }

    /// How error messages refer to `file` within this name, or to the name if `file` is empty.
    pub fn label(&self, file: &str) -> String {
        if file.is_empty() {
            self.text.clone()
        } else {
            format!("{}/{file}", self.text)
        }
    }
}

/// Whether `name` can be an owner, a repository's name, or the name of a blob or snapshot.
pub(super) fn is_plain_name(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('.')
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Whether a `/`-separated path stays inside any folder that it is joined to.
pub(super) fn is_safe_path(path: &str) -> bool {
    path.split('/').all(|segment| {
        let components: Vec<_> = Path::new(segment).components().collect();
        matches!(components[..], [Component::Normal(name)] if name == segment)
    })
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.chars().all(|c| c.is_ascii_hexdigit())
}

pub(super) fn is_commit_hash(revision: &str) -> bool {
    is_hex(revision, 40)
}

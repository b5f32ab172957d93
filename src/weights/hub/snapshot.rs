//! Finding the file or folder that a hub name refers to.

use std::path::PathBuf;
use std::sync::Arc;

use super::cache::RepoCache;
use super::config::HubConfig;
use super::download::Download;
use super::error::{HubError, HubResult};
use super::name::{HubName, is_commit_hash};
use super::revision::{self, ResolvedRevision, not_cached};
use crate::error::Result;
use crate::progress::Monitor;
use crate::weights::bytes::Bytes;
use crate::weights::folder::{Folder, strip_weight_extension};

pub(crate) enum HubEntry {
    /// A file that is now in the cache.
    File(PathBuf),
    /// A folder whose files are downloaded when they are opened.
    Folder(Box<dyn Folder>),
}

pub(crate) fn find(name: &HubName, monitor: &Arc<Monitor>) -> Result<HubEntry> {
    find_entry(name, monitor).map_err(|error| error.into_error(name, ""))
}

fn find_entry(name: &HubName, monitor: &Arc<Monitor>) -> HubResult<HubEntry> {
    let config = HubConfig::from_env()?;
    let cache = RepoCache::new(&config.cache_dir, &name.repository);
    // A commit never changes, so a cached file of one needs no request.
    if is_commit_hash(&name.revision) {
        let path = cache.snapshot_path(&name.revision, &name.path);
        if path.is_file() {
            return Ok(HubEntry::File(path));
        }
    }
    let snapshot = Snapshot {
        revision: revision::resolve(&config, &cache, name, monitor)?,
        config,
        cache,
        name: name.clone(),
        monitor: monitor.clone(),
    };

    let files = &snapshot.revision.listing.files;
    let prefix = if name.path.is_empty() {
        String::new()
    } else {
        format!("{}/", name.path)
    };
    let file_names: Vec<String> = files
        .iter()
        .filter_map(|path| path.strip_prefix(&prefix))
        .map(str::to_owned)
        .collect();
    if !file_names.is_empty() {
        let folder = HubFolder {
            snapshot,
            prefix,
            file_names,
        };
        return Ok(HubEntry::Folder(Box::new(folder)));
    }
    if files.contains(&name.path) || strip_weight_extension(&name.path).is_some() {
        let path = snapshot.fetch(&name.path)?;
        snapshot.update_ref();
        return Ok(HubEntry::File(path));
    }
    Err(match &snapshot.revision.offline_reason {
        Some(reason) => not_cached(reason),
        None if name.path.is_empty() => HubError::Permanent("the repository is empty".into()),
        None => HubError::Permanent(format!(
            "the repository has no file or folder {}",
            name.path
        )),
    })
}

/// A repository at one commit.
struct Snapshot {
    config: HubConfig,
    cache: RepoCache,
    name: HubName,
    revision: Arc<ResolvedRevision>,
    monitor: Arc<Monitor>,
}

impl Snapshot {
    /// The local path of the repository's file `path`, which is downloaded unless it is cached.
    fn fetch(&self, path: &str) -> HubResult<PathBuf> {
        let commit = &self.revision.listing.commit;
        let cached = self.cache.snapshot_path(commit, path);
        if cached.is_file() {
            return Ok(cached);
        }
        if let Some(reason) = &self.revision.offline_reason {
            return Err(not_cached(reason));
        }
        let download = Download {
            config: &self.config,
            cache: &self.cache,
            name: &self.name,
            commit,
            path,
            monitor: &self.monitor,
        };
        download.run()
    }

    /// Makes this commit the one that the revision means offline. That happens only after the
    /// needed files have arrived, so an interrupted update leaves the previous commit usable.
    fn update_ref(&self) {
        let commit = &self.revision.listing.commit;
        if let Err(error) = self.cache.write_ref(&self.name.revision, commit) {
            let name = self.name.label("");
            tracing::warn!("cannot record the commit of {name} for offline use: {error}");
        }
    }
}

struct HubFolder {
    snapshot: Snapshot,
    /// The folder's path with a trailing slash, or empty for the whole repository.
    prefix: String,
    file_names: Vec<String>,
}

impl Folder for HubFolder {
    fn label(&self, name: &str) -> String {
        self.snapshot.name.label(name)
    }

    fn file_names(&self) -> &[String] {
        &self.file_names
    }

    fn open(&self, name: &str) -> Result<Bytes> {
        match self.snapshot.fetch(&format!("{}{name}", self.prefix)) {
            Ok(path) => Bytes::map(&path),
            Err(error) => Err(error.into_error(&self.snapshot.name, name)),
        }
    }

    fn mark_complete(&self) {
        self.snapshot.update_ref();
    }
}

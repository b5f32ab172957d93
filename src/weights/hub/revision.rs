//! Resolving a branch or tag to a commit, through the hub or else the cache.

use std::sync::{Arc, Mutex, Weak};

use super::cache::RepoCache;
use super::client::{HubClient, Listing};
use super::config::HubConfig;
use super::error::{HubError, HubResult};
use super::name::HubName;
use super::retry::with_retries;
use crate::progress::{Monitor, lock};

pub(super) struct ResolvedRevision {
    pub listing: Listing,
    /// Why the hub cannot be used. If this is set, `listing` has only the cached files.
    pub offline_reason: Option<String>,
}

/// A revision as one job resolved it. A job is identified by its monitor.
struct PinnedRevision {
    job: Weak<Monitor>,
    repository: String,
    revision: String,
    resolved: Arc<ResolvedRevision>,
}

/// One load can name a repository several times, as in `-m a/b --vae a/b/vae`. It must get the same
/// commit each time, even if the branch moves during a long download.
static PINNED: Mutex<Vec<PinnedRevision>> = Mutex::new(Vec::new());

/// Resolves the revision of `name`, once for each job.
pub(super) fn resolve(
    config: &HubConfig,
    cache: &RepoCache,
    name: &HubName,
    monitor: &Arc<Monitor>,
) -> HubResult<Arc<ResolvedRevision>> {
    let job = Arc::downgrade(monitor);
    for pin in lock(&PINNED).iter() {
        if pin.job.ptr_eq(&job)
            && pin.repository == name.repository
            && pin.revision == name.revision
        {
            return Ok(pin.resolved.clone());
        }
    }
    let resolved = Arc::new(look_up(config, cache, name, monitor)?);
    let mut pinned = lock(&PINNED);
    pinned.retain(|pin| pin.job.strong_count() > 0);
    pinned.push(PinnedRevision {
        job,
        repository: name.repository.clone(),
        revision: name.revision.clone(),
        resolved: resolved.clone(),
    });
    Ok(resolved)
}

fn look_up(
    config: &HubConfig,
    cache: &RepoCache,
    name: &HubName,
    monitor: &Monitor,
) -> HubResult<ResolvedRevision> {
    let cached_commit = cache.cached_commit(&name.revision);
    if config.offline {
        let reason = "HF_HUB_OFFLINE is set";
        return match cached_commit {
            Some(commit) => from_cache(cache, commit, reason.into()),
            None => Err(not_cached(reason)),
        };
    }

    let client = HubClient::new(config, name, monitor)?;
    let Some(commit) = cached_commit else {
        return Ok(from_hub(with_retries(monitor, || client.list())?));
    };
    // With a cached copy to fall back on, there is no reason to wait for retries.
    match client.list() {
        Ok(listing) => Ok(from_hub(listing)),
        Err(HubError::Transient(reason) | HubError::Permanent(reason)) => {
            tracing::warn!("using the cached copy of {}: {reason}", name.repository);
            from_cache(cache, commit, reason)
        }
        Err(error) => Err(error),
    }
}

fn from_hub(listing: Listing) -> ResolvedRevision {
    ResolvedRevision {
        listing,
        offline_reason: None,
    }
}

fn from_cache(cache: &RepoCache, commit: String, reason: String) -> HubResult<ResolvedRevision> {
    let files = cache.snapshot_files(&commit)?;
    Ok(ResolvedRevision {
        listing: Listing { commit, files },
        offline_reason: Some(reason),
    })
}

pub(super) fn not_cached(offline_reason: &str) -> HubError {
    HubError::Permanent(format!("it is not in the cache, and {offline_reason}"))
}

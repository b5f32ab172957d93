//! The environment variables that configure the hub's clients.

use std::path::PathBuf;
use std::time::Duration;

use super::error::{HubError, HubResult};
use crate::error::Error;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_METADATA_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct HubConfig {
    pub endpoint: String,
    /// An absolute path.
    pub cache_dir: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    /// How long the hub may take to list a repository or describe a file.
    pub metadata_timeout: Duration,
    /// How long a download may go without receiving data.
    pub download_timeout: Duration,
}

impl HubConfig {
    pub fn from_env() -> HubResult<Self> {
        let Some(cache_dir) = path_var("HF_HUB_CACHE").or_else(|| in_hf_home("hub")) else {
            let problem = "there is no home folder for the cache: set HF_HOME";
            return Err(HubError::Permanent(problem.into()));
        };
        let offline = var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        Ok(Self {
            endpoint: var("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into()),
            cache_dir: std::path::absolute(&cache_dir).map_err(Error::read(cache_dir))?,
            token: var("HF_TOKEN").or_else(saved_token),
            offline: ["1", "on", "yes", "true"].contains(&offline.as_str()),
            metadata_timeout: seconds_var("HF_HUB_ETAG_TIMEOUT")
                .unwrap_or(DEFAULT_METADATA_TIMEOUT),
            download_timeout: seconds_var("HF_HUB_DOWNLOAD_TIMEOUT")
                .unwrap_or(DEFAULT_DOWNLOAD_TIMEOUT),
        })
    }
}

fn in_hf_home(name: &str) -> Option<PathBuf> {
    if let Some(hf_home) = path_var("HF_HOME") {
        return Some(hf_home.join(name));
    }
    let user_cache = match path_var("XDG_CACHE_HOME") {
        Some(path) => path,
        None => std::env::home_dir()?.join(".cache"),
    };
    Some(user_cache.join("huggingface").join(name))
}

/// The token that `hf auth login` saved.
fn saved_token() -> Option<String> {
    let path = path_var("HF_TOKEN_PATH").or_else(|| in_hf_home("token"))?;
    non_blank(&std::fs::read_to_string(path).ok()?)
}

fn var(name: &str) -> Option<String> {
    non_blank(&std::env::var(name).ok()?)
}

/// Expands a leading `~`, as the Python client does.
fn path_var(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    let path = PathBuf::from(value);
    match path.strip_prefix("~") {
        Ok(rest) => Some(std::env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}

fn seconds_var(name: &str) -> Option<Duration> {
    let duration = Duration::try_from_secs_f64(var(name)?.parse().ok()?).ok()?;
    (!duration.is_zero()).then_some(duration)
}

fn non_blank(text: &str) -> Option<String> {
    let text = text.trim();
    (!text.is_empty()).then(|| text.to_owned())
}

//! Models on the Hugging Face hub, kept in the cache that its other clients use.

use std::env::var;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hf_hub::api::tokio::{ApiBuilder, ApiError, ApiRepo};
use hf_hub::{Cache, CacheRepo};
use tokio::runtime::Runtime;

use super::Bytes;
use super::folder::{EXTENSIONS, Files};
use crate::error::{Error, Result};
use crate::progress::{Monitor, Stage};

/// How long the hub may take to list a repository, and how long a download may stand still.
const LISTING_PATIENCE: Duration = Duration::from_secs(8);
const DOWNLOAD_PATIENCE: Duration = Duration::from_secs(60);

/// `owner/name`, and a file or folder within it, which may be empty.
pub(super) struct HubName {
    repository: String,
    inner: String,
}

impl HubName {
    /// Reads a path that does not exist as a hub name, unless it looks like a mistyped local one.
    pub fn parse(path: &Path) -> Option<Self> {
        let words: Vec<&str> = path.to_str()?.trim_end_matches('/').split('/').collect();
        let plain =
            |word: &str| !word.starts_with('.') && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let [owner, name, inner @ ..] = &words[..] else { return None };
        let local = Path::new(owner).exists() || EXTENSIONS.iter().any(|extension| name.ends_with(extension));
        let valid = plain(owner) && plain(name) && words.iter().all(|word| !["", ".", ".."].contains(word));
        (valid && !local).then(|| Self { repository: format!("{owner}/{name}"), inner: inner.join("/") })
    }

    fn error(&self, problem: impl ToString) -> Error {
        Error::Download { name: self.label(""), problem: problem.to_string() }
    }

    fn label(&self, name: &str) -> String {
        [&self.repository, &self.inner, name].into_iter().filter(|word| !word.is_empty()).collect::<Vec<_>>().join("/")
    }
}

/// What a hub name stands for.
pub(super) enum Found {
    /// A file or folder in the cache.
    Local(PathBuf),
    Folder(Box<Remote>),
}

/// A folder whose files are downloaded as they are opened.
pub(super) struct Remote {
    name: HubName,
    names: Vec<String>,
    repository: ApiRepo,
    cache: CacheRepo,
    monitor: Arc<Monitor>,
    runtime: Runtime,
}

pub(super) fn find(name: HubName, monitor: &Arc<Monitor>) -> Result<Found> {
    let home =
        var("HF_HOME").map(PathBuf::from).ok().or_else(|| Some(std::env::home_dir()?.join(".cache/huggingface")));
    let home = home.ok_or_else(|| name.error("there is no home folder for the cache: set HF_HOME"))?;
    let folder = var("HF_HUB_CACHE").map_or_else(|_| home.join("hub"), PathBuf::from);
    let cache = Cache::new(std::path::absolute(&folder).map_err(Error::read(folder))?);
    let cached = cache.model(name.repository.clone()).get(&name.inner);
    let offline = var("HF_HUB_OFFLINE").is_ok_and(|value| !["", "0", "false"].contains(&&*value.to_lowercase()));
    match cached {
        Some(path) if offline || path.is_file() => return Ok(Found::Local(path)),
        None if offline => return Err(name.error("it is not in the cache, and HF_HUB_OFFLINE is set")),
        _ => {}
    }

    let token = var("HF_TOKEN").ok().filter(|token| !token.is_empty()).or_else(|| Cache::new(home.join("hub")).token());
    let mut builder = ApiBuilder::from_cache(cache.clone()).with_token(token).with_max_files(4);
    if let Ok(endpoint) = var("HF_ENDPOINT") {
        builder = builder.with_endpoint(endpoint.trim_end_matches('/').to_owned());
    }
    let repository = builder.build().map_err(|error| name.error(error))?.model(name.repository.clone());
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(|error| name.error(error))?;
    let cache = cache.model(name.repository.clone());
    let mut remote = Remote { name, names: Vec::new(), repository, cache, monitor: monitor.clone(), runtime };
    if EXTENSIONS.iter().any(|extension| remote.name.inner.ends_with(extension)) {
        return remote.download(&remote.name.inner).map(Found::Local);
    }
    let listing = async { Ok(remote.repository.info_request().send().await?.error_for_status()?.json().await?) };
    let listing: hf_hub::api::RepoInfo = match (remote.wait(listing, LISTING_PATIENCE), cached) {
        (Err(Error::Download { .. }), Some(path)) => return Ok(Found::Local(path)),
        (listing, _) => listing?,
    };
    let files = listing.siblings.iter().map(|file| Path::new(&file.rfilename));
    let inside = files.filter_map(|file| file.strip_prefix(&remote.name.inner).ok()?.to_str());
    remote.names = inside.filter(|name| !name.contains("..") && !name.starts_with('/')).map(str::to_owned).collect();
    Ok(Found::Folder(Box::new(remote)))
}

impl Remote {
    fn download(&self, file: &str) -> Result<PathBuf> {
        tracing::info!("downloading {}/{file}", self.name.repository);
        self.wait(self.repository.download_with_progress(file, Reporter(self.monitor.clone())), DOWNLOAD_PATIENCE)
    }

    /// Runs `request` until it ends, the job is cancelled, or nothing has arrived for `patience`.
    fn wait<T>(&self, request: impl Future<Output = Result<T, ApiError>>, patience: Duration) -> Result<T> {
        self.runtime.block_on(async {
            let mut request = std::pin::pin!(request);
            let (mut progress, mut since) = (self.monitor.progress(), Instant::now());
            while since.elapsed() < patience {
                if let Ok(result) = tokio::time::timeout(Duration::from_millis(20), &mut request).await {
                    return result.map_err(|error| self.name.error(explain(&error)));
                }
                self.monitor.check()?;
                if self.monitor.progress() != progress {
                    (progress, since) = (self.monitor.progress(), Instant::now());
                }
            }
            Err(self.name.error(format!("the hub sent nothing for {} seconds", patience.as_secs())))
        })
    }
}

fn explain(error: &ApiError) -> String {
    let status = if let ApiError::RequestError(request) = error { request.status() } else { None };
    match status.map(|status| status.as_u16()) {
        Some(404) => "it was not found there (404)".into(),
        Some(code @ (401 | 403)) => {
            format!("it does not exist, or is private or gated ({code}): accept its licence and set HF_TOKEN")
        }
        _ => {
            let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
            causes.last().map(ToString::to_string).unwrap_or_default()
        }
    }
}

impl Files for Remote {
    fn label(&self, name: &str) -> String {
        self.name.label(name)
    }

    fn names(&self) -> &[String] {
        &self.names
    }

    fn open(&self, name: &str) -> Result<Bytes> {
        let file = format!("{}/{name}", self.name.inner);
        let file = file.trim_start_matches('/');
        Bytes::map(&self.cache.get(file).map_or_else(|| self.download(file), Ok)?)
    }
}

#[derive(Clone)]
struct Reporter(Arc<Monitor>);

impl hf_hub::api::tokio::Progress for Reporter {
    async fn init(&mut self, size: usize, _file: &str) {
        self.0.begin(Stage::Downloading, size);
    }

    async fn update(&mut self, size: usize) {
        self.0.advance(size);
    }

    async fn finish(&mut self) {}
}

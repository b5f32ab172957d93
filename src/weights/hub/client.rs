//! The hub's HTTP API, behind blocking calls that time out and can be cancelled.

use std::ops::Deref;
use std::time::{Duration, Instant};

use reqwest::header::{ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, ETAG, LOCATION, RANGE};
use reqwest::{Client, Method, Response, StatusCode, Url, redirect};
use serde::Deserialize;
use tokio::runtime::Runtime;

use super::config::HubConfig;
use super::error::{HubError, HubResult};
use super::name::{HubName, is_plain_name, is_safe_path};
use super::retry::POLL_INTERVAL;
use crate::progress::Monitor;

const USER_AGENT: &str = concat!("rushlight/", env!("CARGO_PKG_VERSION"));
const MAX_REDIRECTS: usize = 10;

/// These two describe the file when the response is a redirect to it.
const LINKED_ETAG: &str = "x-linked-etag";
const LINKED_SIZE: &str = "x-linked-size";
const REPO_COMMIT: &str = "x-repo-commit";
const ERROR_CODE: &str = "x-error-code";
const ERROR_MESSAGE: &str = "x-error-message";

/// The files of a repository at one commit.
pub(super) struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

pub(super) struct FileMetadata {
    /// The name of the file's blob. On the hub it is a hash of the contents.
    pub etag: String,
    /// The hub may omit the size of a small file.
    pub size: Option<u64>,
}

/// A file's contents from `offset` on, still to be received.
pub(super) struct FileStream {
    pub offset: u64,
    pub len: Option<u64>,
    response: Response,
}

#[derive(Deserialize)]
struct ModelInfo {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

enum Request<'a> {
    Listing,
    Metadata { path: &'a str },
    Contents { path: &'a str, offset: u64 },
}

/// A client for one repository.
pub(super) struct HubClient<'a> {
    config: &'a HubConfig,
    name: &'a HubName,
    monitor: &'a Monitor,
    endpoint: Url,
    http: Client,
    runtime: DetachingRuntime,
}

impl<'a> HubClient<'a> {
    pub fn new(config: &'a HubConfig, name: &'a HubName, monitor: &'a Monitor) -> HubResult<Self> {
        let endpoint = match Url::parse(&config.endpoint) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => url,
            _ => return Err(permanent("HF_ENDPOINT is not an http or https URL")),
        };
        let http = Client::builder()
            .user_agent(USER_AGENT)
            .redirect(redirect::Policy::none())
            .build()
            .map_err(|error| permanent(root_cause(&error)))?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(permanent)?;
        Ok(Self {
            config,
            name,
            monitor,
            endpoint,
            http,
            runtime: DetachingRuntime(Some(runtime)),
        })
    }

    /// Resolves the name's revision to a commit, and lists that commit's files.
    pub fn list(&self) -> HubResult<Listing> {
        let mut segments = vec!["api", "models"];
        segments.extend(self.name.repository.split('/'));
        segments.extend(["revision", &self.name.revision]);
        let response = self.send(self.url(&segments), &Request::Listing)?;
        let body = self.block_on(response.bytes(), self.config.metadata_timeout)?;
        let info = match serde_json::from_slice::<ModelInfo>(&body) {
            Ok(info) if is_plain_name(&info.sha) => info,
            _ => return Err(not_a_hub("its list of files is not valid")),
        };
        let paths = info.siblings.into_iter().map(|file| file.rfilename);
        Ok(Listing {
            commit: info.sha,
            files: paths.filter(|path| is_safe_path(path)).collect(),
        })
    }

    pub fn file_metadata(&self, commit: &str, path: &str) -> HubResult<FileMetadata> {
        let response = self.send(self.file_url(commit, path), &Request::Metadata { path })?;
        if header(&response, REPO_COMMIT).is_some_and(|served| served != commit) {
            return Err(not_a_hub("it serves another commit than the one requested"));
        }
        let etag = header(&response, LINKED_ETAG).or(header(&response, ETAG.as_str()));
        let etag = etag
            .unwrap_or_default()
            .trim_start_matches("W/")
            .trim_matches('"');
        if !is_plain_name(etag) {
            return Err(not_a_hub("it sent no valid ETag"));
        }
        let mut size = header(&response, LINKED_SIZE);
        // The Content-Length of a redirect is that of its own body.
        if size.is_none() && response.status().is_success() {
            size = header(&response, CONTENT_LENGTH.as_str());
        }
        Ok(FileMetadata {
            etag: etag.to_owned(),
            size: size.and_then(|size| size.parse().ok()),
        })
    }

    /// Requests a file from `offset` on. A server that ignores ranges sends it from 0.
    pub fn open_file(&self, commit: &str, path: &str, offset: u64) -> HubResult<FileStream> {
        let response = self.send(
            self.file_url(commit, path),
            &Request::Contents { path, offset },
        )?;
        let mut start = 0;
        if response.status() == StatusCode::PARTIAL_CONTENT {
            let range = header(&response, CONTENT_RANGE.as_str()).unwrap_or_default();
            if !range.starts_with(&format!("bytes {offset}-")) {
                return Err(not_a_hub("it sent another range than the one requested"));
            }
            start = offset;
        }
        Ok(FileStream {
            offset: start,
            len: response.content_length(),
            response,
        })
    }

    /// Returns `None` at the end of the stream.
    pub fn next_chunk(
        &self,
        stream: &mut FileStream,
    ) -> HubResult<Option<impl Deref<Target = [u8]> + use<>>> {
        self.block_on(stream.response.chunk(), self.config.download_timeout)
    }

    fn file_url(&self, commit: &str, path: &str) -> Url {
        let mut segments: Vec<_> = self.name.repository.split('/').collect();
        segments.extend(["resolve", commit]);
        segments.extend(path.split('/'));
        self.url(&segments)
    }

    /// Appends percent-encoded path segments to the endpoint.
    fn url(&self, segments: &[&str]) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    /// Sends a request and follows its redirects, except one that carries the requested metadata.
    fn send(&self, mut url: Url, request: &Request) -> HubResult<Response> {
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send_once(&url, request)?;
            let status = response.status();
            if status.is_success() {
                return Ok(response);
            }
            if !status.is_redirection() {
                return Err(self.status_error(&response, request));
            }
            if matches!(request, Request::Metadata { .. })
                && response.headers().contains_key(LINKED_ETAG)
            {
                return Ok(response);
            }
            url = header(&response, LOCATION.as_str())
                .and_then(|location| url.join(location).ok())
                .ok_or_else(|| not_a_hub("it sent a redirect without a valid location"))?;
        }
        Err(not_a_hub("it redirects too many times"))
    }

    fn send_once(&self, url: &Url, request: &Request) -> HubResult<Response> {
        let method = match request {
            Request::Metadata { .. } => Method::HEAD,
            _ => Method::GET,
        };
        // Sizes and ranges must refer to the file itself, not to a compressed form of it.
        let mut builder = self
            .http
            .request(method, url.clone())
            .header(ACCEPT_ENCODING, "identity");
        // The token goes only to the endpoint's own scheme, host and port.
        if let Some(token) = &self.config.token
            && url.origin() == self.endpoint.origin()
        {
            builder = builder.bearer_auth(token);
        }
        let mut timeout = self.config.metadata_timeout;
        if let Request::Contents { offset, .. } = *request {
            timeout = self.config.download_timeout;
            if offset > 0 {
                builder = builder.header(RANGE, format!("bytes={offset}-"));
            }
        }
        match self.block_on(async { builder.send().await }, timeout) {
            Err(HubError::Transient(problem)) => {
                let host = url.host_str().unwrap_or_default();
                Err(HubError::Transient(format!(
                    "cannot reach {host}: {problem}"
                )))
            }
            result => result,
        }
    }

    fn status_error(&self, response: &Response, request: &Request) -> HubError {
        let status = response.status();
        let revision = &self.name.revision;
        let is_from_hub = response.url().origin() == self.endpoint.origin();
        let is_not_found = status == StatusCode::NOT_FOUND;
        // Mirrors may send no error code.
        let problem = match (header(response, ERROR_CODE), request) {
            (Some("GatedRepo"), _) => "the repository is gated: accept its licence on the hub, \
                                       and set HF_TOKEN to a token of that account"
                .into(),
            (Some("RepoNotFound"), _) => "the repository does not exist, or is private: \
                                          check its name, or set HF_TOKEN"
                .into(),
            (Some("RevisionNotFound"), _) => {
                format!("the repository has no branch, tag or commit named {revision}")
            }
            (
                Some("EntryNotFound") | None,
                Request::Metadata { path } | Request::Contents { path, .. },
            ) if is_not_found && is_from_hub => {
                format!("the repository has no file {path}")
            }
            (None, Request::Listing) if is_not_found => {
                format!("the repository, or its revision {revision}, does not exist")
            }
            _ if status == StatusCode::UNAUTHORIZED && is_from_hub => {
                "the repository does not exist or is private, or the token is not valid: \
                 check its name and HF_TOKEN"
                    .into()
            }
            _ => match header(response, ERROR_MESSAGE) {
                Some(message) => format!("the server answered {status}: {message}"),
                None => format!("the server answered {status}"),
            },
        };
        let is_transient = status.is_server_error()
            || matches!(
                status,
                StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS
            );
        if is_transient {
            HubError::Transient(problem)
        } else {
            HubError::Permanent(problem)
        }
    }

    /// Runs `future` until it ends, the job is cancelled, or `timeout` passes.
    fn block_on<T>(
        &self,
        future: impl Future<Output = reqwest::Result<T>>,
        timeout: Duration,
    ) -> HubResult<T> {
        let Some(runtime) = &self.runtime.0 else {
            unreachable!("the runtime is only taken when it is dropped");
        };
        runtime.block_on(async {
            let mut future = std::pin::pin!(future);
            let started = Instant::now();
            while started.elapsed() < timeout {
                self.monitor.check()?;
                if let Ok(result) = tokio::time::timeout(POLL_INTERVAL, &mut future).await {
                    return result.map_err(network_error);
                }
            }
            Err(HubError::Transient(format!("timed out after {timeout:?}")))
        })
    }
}

/// Dropping a plain runtime waits for any DNS lookup in progress, which would delay cancellation.
struct DetachingRuntime(Option<Runtime>);

impl Drop for DetachingRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

fn header<'r>(response: &'r Response, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

fn permanent(problem: impl ToString) -> HubError {
    HubError::Permanent(problem.to_string())
}

fn not_a_hub(reason: &str) -> HubError {
    permanent(format!(
        "the server does not answer like the hub ({reason}): check HF_ENDPOINT and any proxy"
    ))
}

fn network_error(error: reqwest::Error) -> HubError {
    // The URL may hold a CDN's signature.
    let error = error.without_url();
    let cause = root_cause(&error);
    if error.is_builder() {
        permanent(format!("the token or a URL is malformed: {cause}"))
    } else {
        HubError::Transient(cause)
    }
}

fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

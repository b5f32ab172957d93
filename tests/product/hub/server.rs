//! A local server that answers like the Hugging Face hub, with its CDN on a second port.
//!
//! It hosts one repository, `studio/textures`. As on the hub, a weight file is an LFS file: its
//! ETag is its SHA-256, and it redirects to the CDN. Any other file has its git object id as its
//! ETag, and redirects within the hub.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

const REPOSITORY: &str = "studio/textures";
/// The repository's former name, which redirects to the current one.
const FORMER_REPOSITORY: &str = "studio/old-name";
pub const TOKEN: &str = "hf_secret";

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Access {
    #[default]
    Public,
    /// Anyone can list the files, and reading them needs [`TOKEN`].
    Gated,
    /// Everything needs [`TOKEN`].
    Private,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mode {
    #[default]
    Hub,
    /// Serves files without redirects, sends the ETag only for HEAD, and sends no error codes.
    Mirror,
    /// Closes every connection without an answer.
    Down,
    /// Keeps every connection open without an answer.
    Silent,
    /// Answers every request with a login page.
    CaptivePortal,
}

/// What goes wrong with one download of a weight file.
#[derive(Clone, Copy)]
pub enum Fault {
    CloseAfter(usize),
    /// Like `CloseAfter`, but no Content-Length gives the loss away.
    CloseCleanlyAfter(usize),
    /// Stops after so many bytes, until [`State::resume_stalled`] is set.
    StallAfter(usize),
    IgnoreRange,
    FlipLastByte,
    Status(u16),
    LoginPage,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub is_cdn: bool,
    pub method: String,
    pub path: String,
    pub token: Option<String>,
    pub range_start: Option<usize>,
}

/// A request for a file's contents.
#[derive(Debug, PartialEq)]
pub struct Transfer {
    pub file: String,
    pub offset: usize,
}

#[derive(Default)]
pub struct State {
    pub commits: BTreeMap<String, Files>,
    /// The commit of each branch and tag.
    pub refs: BTreeMap<String, String>,
    pub access: Access,
    pub mode: Mode,
    /// Each download of a weight file takes the next one.
    pub faults: VecDeque<Fault>,
    pub resume_stalled: bool,
    /// Makes every ETag something other than a hash, as a mirror's may be.
    pub etag_prefix: &'static str,
    pub requests: Vec<Request>,
    pub transfers: Vec<Transfer>,
}

#[derive(Clone)]
pub struct HubServer {
    hub_address: SocketAddr,
    cdn_address: SocketAddr,
    state: Arc<Mutex<State>>,
}

struct Response {
    status: u16,
    headers: Vec<String>,
    body: Vec<u8>,
    fault: Option<Fault>,
}

impl Response {
    fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self {
            status,
            headers: Vec::new(),
            body: body.into(),
            fault: None,
        }
    }

    fn redirect(status: u16, location: String) -> Self {
        Self::new(status, format!("Redirecting to {location}")).header("Location", location)
    }

    fn login_page() -> Self {
        Self::new(200, "<html>Log in</html>")
    }

    fn header(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.headers.push(format!("{name}: {value}\r\n"));
        self
    }
}

fn is_lfs(file: &str) -> bool {
    file.ends_with(".safetensors") || file.ends_with(".bin")
}

pub fn etag(file: &str, contents: &[u8]) -> String {
    let hash = if is_lfs(file) {
        digest(&SHA256, contents)
    } else {
        let header = format!("blob {}\0", contents.len());
        digest(
            &SHA1_FOR_LEGACY_USE_ONLY,
            &[header.as_bytes(), contents].concat(),
        )
    };
    hash.as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

impl HubServer {
    pub fn start() -> Self {
        let hub = TcpListener::bind("127.0.0.1:0").unwrap();
        let cdn = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self {
            hub_address: hub.local_addr().unwrap(),
            cdn_address: cdn.local_addr().unwrap(),
            state: Arc::default(),
        };
        for listener in [hub, cdn] {
            let server = server.clone();
            std::thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let server = server.clone();
                    std::thread::spawn(move || server.serve(stream));
                }
            });
        }
        server
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.hub_address)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Adds a commit, and points the branch or tag `revision` at it.
    pub fn push(&self, revision: &str, commit: &str, files: Files) {
        let mut state = self.state();
        state.commits.insert(commit.into(), files);
        state.refs.insert(revision.into(), commit.into());
    }

    fn serve(&self, mut stream: TcpStream) -> io::Result<()> {
        let request = self.read_request(&stream)?;
        self.state().requests.push(request.clone());
        let mode = self.state().mode;
        let response = match mode {
            Mode::Down => return Ok(()),
            Mode::Silent => {
                // Returns when the client hangs up.
                io::copy(&mut stream, &mut io::sink())?;
                return Ok(());
            }
            Mode::CaptivePortal => Response::login_page(),
            Mode::Hub | Mode::Mirror => self.state().respond(&request, self.cdn_address),
        };
        self.write_response(&mut stream, &request, &response)
    }

    fn read_request(&self, stream: &TcpStream) -> io::Result<Request> {
        let mut lines = BufReader::new(stream).lines();
        let request_line = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
        let words: Vec<&str> = request_line.split(' ').collect();
        let mut request = Request {
            is_cdn: stream.local_addr()? == self.cdn_address,
            method: words[0].into(),
            path: words[1].into(),
            token: None,
            range_start: None,
        };
        for line in lines {
            let line = line?;
            let Some((name, value)) = line.split_once(": ") else {
                break;
            };
            if name.eq_ignore_ascii_case("authorization") {
                request.token = Some(value.trim_start_matches("Bearer ").into());
            } else if name.eq_ignore_ascii_case("range") {
                let start = value.trim_start_matches("bytes=").trim_end_matches('-');
                request.range_start = Some(start.parse().unwrap());
            }
        }
        Ok(request)
    }

    fn write_response(
        &self,
        stream: &mut TcpStream,
        request: &Request,
        response: &Response,
    ) -> io::Result<()> {
        let body = &response.body;
        let mut head = format!("HTTP/1.1 {} \r\nConnection: close\r\n", response.status);
        if !matches!(response.fault, Some(Fault::CloseCleanlyAfter(_))) {
            head += &format!("Content-Length: {}\r\n", body.len());
        }
        write!(stream, "{head}{}\r\n", response.headers.concat())?;
        if request.method == "HEAD" {
            return Ok(());
        }
        match response.fault {
            Some(Fault::CloseAfter(len) | Fault::CloseCleanlyAfter(len)) => {
                stream.write_all(&body[..len])
            }
            Some(Fault::StallAfter(len)) => {
                stream.write_all(&body[..len])?;
                while !self.state().resume_stalled {
                    std::thread::sleep(Duration::from_millis(20));
                }
                stream.write_all(&body[len..])
            }
            _ => stream.write_all(body),
        }
    }
}

impl State {
    fn respond(&mut self, request: &Request, cdn: SocketAddr) -> Response {
        let path = &request.path;
        if request.is_cdn {
            return self.serve_redirected(request, &path[1..]);
        }
        if path.contains(FORMER_REPOSITORY) {
            return Response::redirect(307, path.replace(FORMER_REPOSITORY, REPOSITORY));
        }
        let has_token = request.token.as_deref() == Some(TOKEN);
        if request.token.is_some() && !has_token {
            let message = "Invalid credentials in Authorization header";
            return Response::new(401, "").header("X-Error-Message", message);
        }
        let is_hidden = self.access == Access::Private && !has_token;
        if is_hidden || !path.contains(REPOSITORY) {
            return self.error(if has_token { 404 } else { 401 }, "RepoNotFound");
        }
        if let Some(revision) = path.strip_prefix(&format!("/api/models/{REPOSITORY}/revision/")) {
            return self.list(revision);
        }
        if self.access == Access::Gated && !has_token {
            return self.error(401, "GatedRepo");
        }
        if let Some(target) = path.strip_prefix(&format!("/api/resolve-cache/models/{REPOSITORY}/"))
        {
            return self.serve_redirected(request, target);
        }
        match path.strip_prefix(&format!("/{REPOSITORY}/resolve/")) {
            Some(target) => self.resolve_file(request, target, cdn),
            None => Response::new(404, ""),
        }
    }

    fn error(&self, status: u16, code: &str) -> Response {
        if self.mode == Mode::Mirror {
            Response::new(404, "")
        } else {
            Response::new(status, "").header("X-Error-Code", code)
        }
    }

    /// `revision` is one path segment, with its slashes escaped.
    fn commit_of(&self, revision: &str) -> Option<String> {
        if self.commits.contains_key(revision) {
            return Some(revision.into());
        }
        let mut refs = self.refs.iter();
        let (_, commit) = refs.find(|(name, _)| name.replace('/', "%2F") == revision)?;
        Some(commit.clone())
    }

    fn list(&self, revision: &str) -> Response {
        let Some(commit) = self.commit_of(revision) else {
            return self.error(404, "RevisionNotFound");
        };
        let files = self.commits[&commit].keys();
        let siblings: Vec<_> = files.map(|file| json!({"rfilename": file})).collect();
        Response::new(
            200,
            json!({"sha": commit, "siblings": siblings}).to_string(),
        )
    }

    /// `target` is `revision/file`.
    fn resolve_file(&mut self, request: &Request, target: &str, cdn: SocketAddr) -> Response {
        let (revision, escaped_file) = target.split_once('/').unwrap();
        let file = unescape(escaped_file);
        let Some(commit) = self.commit_of(revision) else {
            return self.error(404, "RevisionNotFound");
        };
        let Some(contents) = self.commits[&commit].get(&file) else {
            return self.error(404, "EntryNotFound");
        };
        let etag = format!("\"{}{}\"", self.etag_prefix, etag(&file, contents));
        let response = if self.mode == Mode::Mirror {
            if request.method != "HEAD" {
                return self.serve_contents(request, &commit, &file);
            }
            Response::new(200, contents.clone()).header("ETag", etag)
        } else if is_lfs(&file) {
            Response::redirect(302, format!("http://{cdn}/{commit}/{escaped_file}"))
                .header("X-Linked-Etag", etag)
                .header("X-Linked-Size", contents.len())
        } else {
            let location =
                format!("/api/resolve-cache/models/{REPOSITORY}/{commit}/{escaped_file}");
            Response::redirect(307, location).header("X-Linked-Etag", etag)
        };
        response.header("X-Repo-Commit", commit)
    }

    /// `target` is `commit/file`. Like the real CDN's, this ETag is not the file's hash.
    fn serve_redirected(&mut self, request: &Request, target: &str) -> Response {
        let (commit, file) = target.split_once('/').unwrap();
        let response = self.serve_contents(request, commit, &unescape(file));
        response.header("ETag", "\"cdn-etag\"")
    }

    fn serve_contents(&mut self, request: &Request, commit: &str, file: &str) -> Response {
        self.transfers.push(Transfer {
            file: file.into(),
            offset: request.range_start.unwrap_or(0),
        });
        let fault = if is_lfs(file) {
            self.faults.pop_front()
        } else {
            None
        };
        let mut contents = self.commits[commit][file].clone();
        let mut range_start = request.range_start;
        match fault {
            Some(Fault::Status(status)) => return Response::new(status, ""),
            Some(Fault::LoginPage) => return Response::login_page(),
            Some(Fault::IgnoreRange) => range_start = None,
            Some(Fault::FlipLastByte) => *contents.last_mut().unwrap() ^= 1,
            _ => {}
        }
        let len = contents.len();
        let mut response = match range_start {
            None => Response::new(200, contents),
            Some(start) if start >= len => Response::new(416, ""),
            Some(start) => Response::new(206, &contents[start..])
                .header("Content-Range", format!("bytes {start}-{}/{len}", len - 1)),
        };
        response.fault = fault;
        response
    }
}

/// Decodes the escapes that the tests' file names need.
fn unescape(path: &str) -> String {
    path.replace("%20", " ").replace("%23", "#")
}

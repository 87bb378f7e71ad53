//! The hub's HTTP interface.
//!
//! The `hf-hub` crate is not used. Its version 1.0 would add 152 crates to the build, tokio and aws-lc among them,
//! where the whole `hub` feature adds 19, and its plain HTTP downloads are neither resumed nor checked.

use std::cell::Cell;
use std::fmt::Display;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{HubError, Repo};
use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may stay silent.
const READ_TIMEOUT: Duration = Duration::from_secs(120);
/// The most pages of a listing that are read. The hub lists 1,000 files a page.
const MAX_PAGES: usize = 100;
/// The most times that a request is repeated while the hub answers "too many requests".
const MAX_WAITS: u32 = 4;
/// The longest wait for a rate limit. The hub's own windows last five minutes.
const MAX_WAIT_SECONDS: u64 = 360;
/// The most bytes that are read of a JSON answer.
const MAX_JSON_BYTES: u64 = 64 << 20;

/// A repository's files at one commit.
pub(super) struct Listing {
    pub commit: String,
    pub files: Vec<RemoteFile>,
}

/// An entry in the hub's listing of a repository.
#[derive(Default, Deserialize)]
pub(super) struct RemoteFile {
    /// `file` or `directory`.
    #[serde(rename = "type")]
    pub kind: String,
    pub path: String,
    #[serde(default)]
    pub size: u64,
    /// Git's SHA-1 of the file, or of its pointer if it is a large file.
    pub oid: String,
    /// This is present if the file is stored with Git LFS.
    pub lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
pub(super) struct LargeFile {
    /// The file's SHA-256.
    oid: String,
}

impl RemoteFile {
    /// The checksum of the contents, which names the file in the cache.
    pub fn id(&self) -> &str {
        self.lfs.as_ref().map_or(&self.oid, |lfs| &lfs.oid)
    }

    /// Whether the checksum is hidden. A gated repository lists its files to anyone, but shows their checksums as
    /// asterisks to those without access.
    fn is_hidden(&self) -> bool {
        self.id().starts_with('*')
    }

    /// Whether the path and the checksum are safe to use as names in the cache. A hidden checksum passes, since
    /// [`Client::check_access`] refuses its file before the checksum is used.
    fn is_well_formed(&self) -> bool {
        let is_name = |part: &str| {
            !matches!(part, "" | "." | "..")
                && !part.contains(|c: char| c.is_control() || c == '\\' || c == ':')
        };
        self.path.split('/').all(is_name) && (is_checksum(self.id()) || self.is_hidden())
    }
}

/// Whether `text` is a SHA-1 or a SHA-256 in hexadecimal.
pub(super) fn is_checksum(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Makes the HTTP requests about one repository.
pub(super) struct Client<'a> {
    agent: Agent,
    endpoint: &'a str,
    token: Option<&'a str>,
    repo: String,
    /// Set once a rate limit has outlasted our waits, after which a request must not be tried again.
    pub is_rate_limited: Cell<bool>,
}

impl<'a> Client<'a> {
    pub fn new(endpoint: &'a str, token: Option<&'a str>, repo: &Repo) -> Self {
        let system = rustls_native_certs::load_native_certs();
        system.errors.iter().for_each(|error| tracing::warn!("{error}"));
        let roots: Vec<_> = system.certs.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but builds much faster than aws-lc"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&roots))
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("ggml-sampler/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(READ_TIMEOUT));
        Self {
            agent: config.build().into(),
            endpoint,
            token,
            repo: format!("{}/{}", repo.owner(), repo.name()),
            is_rate_limited: Cell::new(false),
        }
    }

    /// Lists the files at the latest commit of the main branch.
    pub fn listing(&self) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let api = format!("{}/api/models/{}", self.endpoint, self.repo);
        let url = format!("{api}/revision/main");
        let Revision { sha: commit } = json(&url, self.get(&url, 0)?)?;
        // The commit becomes a folder's name in the cache.
        if !is_checksum(&commit) {
            return Err(bad_data(&url, format!("{commit:?} is not a commit")));
        }

        let mut url = format!("{api}/tree/{commit}?recursive=true");
        let mut files = Vec::new();
        for _ in 0..MAX_PAGES {
            let response = self.get(&url, 0)?;
            let next = next_page(&response);
            let entries: Vec<RemoteFile> = json(&url, response)?;
            for file in entries.into_iter().filter(|entry| entry.kind == "file") {
                if file.is_well_formed() {
                    files.push(file);
                } else {
                    tracing::warn!(
                        "skipping {:?} of {}: its name or checksum is malformed",
                        file.path,
                        self.repo
                    );
                }
            }
            // A mirror's links point to the hub itself, so only the link's query is used.
            match next {
                Some(query) => url = format!("{api}/tree/{commit}?{query}"),
                None => return Ok(Listing { commit, files }),
            }
        }
        Err(bad_data(&url, format!("the list of files has over {MAX_PAGES} pages")))
    }

    /// The URL from which to download the file `path`.
    pub fn file_url(&self, commit: &str, path: &str) -> String {
        let escape = |byte: u8| match byte {
            _ if byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) => char::from(byte).to_string(),
            _ => format!("%{byte:02X}"),
        };
        let path: String = path.bytes().map(escape).collect();
        format!("{}/{}/resolve/{commit}/{path}", self.endpoint, self.repo)
    }

    /// Fails if the file's checksum is hidden. It requests the file first, so that the error is the hub's own refusal
    /// if there is one.
    pub fn check_access(&self, commit: &str, file: &RemoteFile) -> Result<()> {
        if !file.is_hidden() {
            return Ok(());
        }
        let url = self.file_url(commit, &file.path);
        self.get(&url, 0)?;
        Err(bad_data(&url, "its checksum is hidden, as in a gated repository; set HF_TOKEN"))
    }

    /// Asks for `url` from the byte `offset` on, and waits out a rate limit. A server may ignore the offset, and
    /// answer with the whole file and status 200.
    pub fn get(&self, url: &str, offset: u64) -> Result<Response<Body>> {
        let mut n_waits = 0;
        loop {
            let mut request = self.agent.get(url);
            if let Some(token) = self.token {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if offset > 0 {
                request = request.header("Range", format!("bytes={offset}-"));
            }
            let response = request.call().map_err(|error| network(url, error))?;
            match response.status().as_u16() {
                200..300 => return Ok(response),
                status @ (401 | 403 | 404) => {
                    return Err(HubError::Refused { url: url.to_owned(), status }.into());
                }
                429 => {
                    let seconds = seconds_to_wait(&response).unwrap_or(1 << n_waits);
                    if n_waits == MAX_WAITS || seconds > MAX_WAIT_SECONDS {
                        self.is_rate_limited.set(true);
                        let advice = if self.token.is_none() { ", or set HF_TOKEN" } else { "" };
                        return Err(network(
                            url,
                            format!("too many requests; try again in {seconds} s{advice}"),
                        ));
                    }
                    tracing::warn!("the hub has had too many requests; waiting {seconds} s");
                    std::thread::sleep(Duration::from_secs(seconds));
                    n_waits += 1;
                }
                _ => return Err(network(url, format!("it answered {}", response.status()))),
            }
        }
    }
}

/// How long a rate limit lasts, from `Retry-After: 55` or from the hub's own `RateLimit: "api";r=0;t=55`.
fn seconds_to_wait(response: &Response<Body>) -> Option<u64> {
    let header = |name| response.headers().get(name)?.to_str().ok();
    let reset =
        || header("ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t=")?.parse().ok());
    header("retry-after").and_then(|seconds| seconds.parse().ok()).or_else(reset)
}

/// The query of the next page's URL.
fn next_page(response: &Response<Body>) -> Option<String> {
    let links = response.headers().get("link")?.to_str().ok()?;
    let link = links.split(',').find(|link| link.contains("rel=\"next\""))?;
    Some(link.split_once('?')?.1.split_once('>')?.0.to_owned())
}

fn json<T: DeserializeOwned>(url: &str, response: Response<Body>) -> Result<T> {
    let mut bytes = Vec::new();
    let mut body = response.into_body().into_reader().take(MAX_JSON_BYTES);
    body.read_to_end(&mut bytes).map_err(|error| network(url, error))?;
    serde_json::from_slice(&bytes).map_err(|error| bad_data(url, error))
}

pub(super) fn network(url: &str, reason: impl Display) -> Error {
    HubError::Network { url: url.to_owned(), reason: reason.to_string() }.into()
}

pub(super) fn bad_data(url: &str, reason: impl Display) -> Error {
    HubError::BadData { url: url.to_owned(), reason: reason.to_string() }.into()
}

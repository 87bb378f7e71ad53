//! The hub's HTTP interface.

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
/// The hub lists 1,000 files a page.
const MAX_PAGES: usize = 100;

/// A repository's files at one commit.
pub(super) struct Listing {
    pub commit: String,
    pub files: Vec<RemoteFile>,
}

#[derive(Default, Deserialize)]
pub(super) struct RemoteFile {
    #[serde(rename = "type")]
    pub kind: String,
    pub path: String,
    #[serde(default)]
    pub size: u64,
    /// Git's SHA-1 of the file, or of its pointer if it is a large file.
    pub oid: String,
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
}

pub(super) fn is_checksum(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Requests about one repository.
pub(super) struct Client<'a> {
    agent: Agent,
    endpoint: &'a str,
    token: Option<&'a str>,
    repo: String,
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
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(READ_TIMEOUT));
        Self {
            agent: config.build().into(),
            endpoint,
            token,
            repo: format!("{}/{}", repo.owner(), repo.name()),
        }
    }

    /// The files of the main branch.
    pub fn listing(&self) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let api = format!("{}/api/models/{}", self.endpoint, self.repo);
        let url = format!("{api}/revision/main");
        let Revision { sha: commit } = json(&url, self.get(&url, 0)?)?;
        // Commits, paths and checksums all become names in the cache.
        if !is_checksum(&commit) {
            return Err(bad_data(&url, format!("{commit:?} is not a commit")));
        }

        let mut url = format!("{api}/tree/{commit}?recursive=true");
        let mut files = Vec::new();
        for _ in 0..MAX_PAGES {
            let response = self.get(&url, 0)?;
            let next = next_page(&response);
            for file in
                json::<Vec<RemoteFile>>(&url, response)?.into_iter().filter(|file| file.kind == "file")
            {
                let is_name = |part: &str| {
                    !matches!(part, "" | "." | "..")
                        && !part.contains(|c: char| c.is_control() || c == '\\' || c == ':')
                };
                if file.path.split('/').all(is_name) && is_checksum(file.id()) {
                    files.push(file);
                } else {
                    tracing::warn!(
                        "skipping {:?} of {}: its name or checksum is malformed",
                        file.path,
                        self.repo
                    );
                }
            }
            // A mirror passes on links to the hub itself, so only the link's query is used.
            match next {
                Some(query) => url = format!("{api}/tree/{commit}?{query}"),
                None => return Ok(Listing { commit, files }),
            }
        }
        Err(bad_data(&url, format!("the list of files has over {MAX_PAGES} pages")))
    }

    pub fn file_url(&self, commit: &str, path: &str) -> String {
        let escape = |byte: u8| match byte {
            _ if byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) => char::from(byte).to_string(),
            _ => format!("%{byte:02X}"),
        };
        let path: String = path.bytes().map(escape).collect();
        format!("{}/{}/resolve/{commit}/{path}", self.endpoint, self.repo)
    }

    /// Asks for `url` from the byte `offset` on. A server may answer with all of it, and status 200.
    pub fn get(&self, url: &str, offset: u64) -> Result<Response<Body>> {
        let mut request = self.agent.get(url);
        if let Some(token) = self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if offset > 0 {
            request = request.header("Range", format!("bytes={offset}-"));
        }
        request.call().map_err(|error| match error {
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => {
                HubError::Refused { url: url.to_owned(), status }.into()
            }
            error => network(url, error),
        })
    }
}

/// The query of the next page's URL.
fn next_page(response: &Response<Body>) -> Option<String> {
    let links = response.headers().get("link")?.to_str().ok()?;
    let link = links.split(',').find(|link| link.contains("rel=\"next\""))?;
    Some(link.split_once('?')?.1.split_once('>')?.0.to_owned())
}

fn json<T: DeserializeOwned>(url: &str, response: Response<Body>) -> Result<T> {
    let mut bytes = Vec::new();
    let mut body = response.into_body().into_reader().take(64 << 20);
    body.read_to_end(&mut bytes).map_err(|error| network(url, error))?;
    serde_json::from_slice(&bytes).map_err(|error| bad_data(url, error))
}

pub(super) fn network(url: &str, reason: impl Display) -> Error {
    HubError::Network { url: url.to_owned(), reason: reason.to_string() }.into()
}

pub(super) fn bad_data(url: &str, reason: impl Display) -> Error {
    HubError::BadData { url: url.to_owned(), reason: reason.to_string() }.into()
}

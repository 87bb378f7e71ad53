//! Fetching a model from Hugging Face by its name, and converting it to GGUF if the repository has none.
//!
//! ```no_run
//! use ggml_sampler::hub::ModelSource;
//!
//! let source: ModelSource = "HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0".parse()?;
//! let gguf = source.resolve(|progress| eprintln!("{}: {}/{}", progress.file, progress.done, progress.total))?;
//! # Ok::<(), ggml_sampler::Error>(())
//! ```

mod cache;
mod choice;
mod client;
mod download;
mod source;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use self::cache::Cache;
use self::choice::Choice;
use self::client::{Client, Listing};
pub use self::source::{ModelSource, Repo};
use crate::files::at;
use crate::models::convert::{self, Quant};
use crate::{Error, Result};

/// Why a model could not be fetched.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HubError {
    /// Offline mode is on, and the model is not in the cache.
    #[error("{model} is not in the cache, and offline mode (HF_HUB_OFFLINE or --offline) is on")]
    #[non_exhaustive]
    Offline {
        /// The model's name.
        model: String,
    },

    /// The hub could not be reached, or failed. A later call resumes the download.
    #[error("could not fetch {url}: {reason}")]
    #[non_exhaustive]
    Network {
        /// What was asked for.
        url: String,
        /// What went wrong.
        reason: String,
    },

    /// The repository does not exist, or is private or gated.
    #[error(
        "{url} answered {status}: check the model's name. If it is private or gated, set HF_TOKEN to the token of an \
         account that has been given access on the model's page"
    )]
    #[non_exhaustive]
    Refused {
        /// What was asked for.
        url: String,
        /// The HTTP status.
        status: u16,
    },

    /// The hub sent a malformed list, or a file that does not match its checksum.
    #[error("{url} gave bad data: {reason}")]
    #[non_exhaustive]
    BadData {
        /// What was asked for.
        url: String,
        /// What is wrong with it.
        reason: String,
    },

    /// The repository has no such GGUF, and no safetensors that convert to it.
    #[error("found no {model}: the repository offers {}", list(available))]
    #[non_exhaustive]
    NoSuchModel {
        /// The model's name.
        model: String,
        /// The GGUF files that it has, and the quantisations that its safetensors convert to.
        available: Vec<String>,
    },

    /// A projector was asked for, and the repository has none.
    #[error("{model} reads no images: its repository has no projector")]
    #[non_exhaustive]
    NoProjector {
        /// The model's name.
        model: String,
    },
}

fn list(available: &[String]) -> String {
    if available.is_empty() { "no whole GGUF and no safetensors".to_owned() } else { available.join(", ") }
}

/// What a [`Progress`] report is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Another thread or process is fetching the same file. The counts are 0.
    Wait,
    /// A download, counted in bytes.
    Download,
    /// A conversion, counted in weights.
    Convert,
}

/// How far the work on one file has come.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// What is being done to the file.
    pub stage: Stage,
    /// The file's name.
    pub file: &'a str,
    /// How much is done, in the stage's unit.
    pub done: u64,
    /// How much there is to do in all.
    pub total: u64,
}

/// The caller's callback for progress.
type OnProgress<'a> = &'a mut dyn FnMut(Progress<'_>);
/// A callback that receives the number of weights converted so far, and their total.
type OnConverted<'a> = &'a mut dyn FnMut(u64, u64);

/// A Hugging Face hub, and the cache of its files that other Hugging Face clients share.
#[derive(Clone)]
pub struct Hub {
    cache_dir: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
    refresh: bool,
}

impl Hub {
    /// The hub at huggingface.co, without a token, with its cache in `cache_dir`.
    pub fn new(cache_dir: impl Into<PathBuf>) -> Self {
        let endpoint = "https://huggingface.co".to_owned();
        Self { cache_dir: cache_dir.into(), endpoint, token: None, offline: false, refresh: false }
    }

    /// The hub that `HF_HUB_CACHE`, `HF_HOME`, `XDG_CACHE_HOME`, `HF_ENDPOINT`, `HF_HUB_OFFLINE` and
    /// `HF_TOKEN` (or else the token that `hf auth login` saved) describe.
    ///
    /// # Errors
    /// If no variable names a cache, and there is no home directory.
    pub fn from_env() -> Result<Self> {
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(expand);
        let text = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let user_cache = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let cache_dir =
            path("HF_HUB_CACHE").or_else(|| Some(home.as_ref()?.join("hub"))).ok_or_else(|| {
                Error::invalid("HF_HOME", "unset", "it must be set where there is no home directory")
            })?;

        let mut hub = Self::new(cache_dir);
        if let Some(endpoint) = text("HF_ENDPOINT") {
            hub = hub.endpoint(endpoint);
        }
        let saved =
            || fs::read_to_string(path("HF_TOKEN_PATH").or(home.map(|home| home.join("token")))?).ok();
        if let Some(token) = text("HF_TOKEN").or_else(saved) {
            hub = hub.token(token.trim_start_matches('\u{feff}'));
        }
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str());
        Ok(hub.offline(text("HF_HUB_OFFLINE").is_some_and(is_on)))
    }

    /// Sets the hub's URL, for example to that of a mirror.
    pub fn endpoint(self, url: impl AsRef<str>) -> Self {
        Self { endpoint: url.as_ref().trim_end_matches('/').to_owned(), ..self }
    }

    /// Sets an access token, for private and gated repositories. It is sent only to the endpoint's host.
    pub fn token(self, token: impl AsRef<str>) -> Self {
        Self { token: Some(token.as_ref().trim().to_owned()).filter(|token| !token.is_empty()), ..self }
    }

    /// Sets whether to use only the cache, and make no request.
    pub fn offline(self, offline: bool) -> Self {
        Self { offline, ..self }
    }

    /// Sets whether to look for a newer revision of a model that was resolved before. By default such a model is used
    /// as it is, with no request.
    pub fn refresh(self, refresh: bool) -> Self {
        Self { refresh, ..self }
    }

    /// The model's GGUF file (its first shard, if it has several), fetched or converted if need be.
    ///
    /// Threads and processes may resolve the same model at once. A failure leaves nothing that a
    /// later call would take for a whole file.
    ///
    /// # Errors
    /// [`Error::Hub`], [`Error::Convert`], and [`Error::Io`] for a missing path or a full disk.
    pub fn resolve(&self, source: &ModelSource, mut progress: impl FnMut(Progress<'_>)) -> Result<PathBuf> {
        match source {
            ModelSource::Path(path) => source::existing(path),
            ModelSource::Repo(repo) => Ok(self.files(repo, false, &mut progress)?.remove(0)),
        }
    }

    /// As [`resolve`](Self::resolve), for a model that reads images. Returns the model's file and then its projector's.
    /// Both are from the same revision.
    ///
    /// # Errors
    /// As [`resolve`](Self::resolve), and [`HubError::NoProjector`] before any weights are fetched.
    pub fn resolve_with_projector(
        &self,
        repo: &Repo,
        mut progress: impl FnMut(Progress<'_>),
    ) -> Result<(PathBuf, PathBuf)> {
        let files = self.files(repo, true, &mut progress)?;
        Ok((files[0].clone(), files[files.len() - 1].clone()))
    }

    /// Returns the paths of the model's shards, followed by that of its projector if one is wanted.
    fn files(&self, repo: &Repo, with_projector: bool, progress: OnProgress<'_>) -> Result<Vec<PathBuf>> {
        let cache = Cache::new(&self.cache_dir, repo, with_projector);
        // Release 0.1 could record a drafter in place of the model, so such a record is checked against the hub.
        if let Some(files) = cache.resolved().filter(|files| !self.refresh && !choice::is_drafter(&files[0]))
        {
            return Ok(files);
        }
        // Resolves the model from whatever files are cached, and fails with `otherwise` if they are not enough.
        let from_cache = |progress: OnProgress<'_>, otherwise: Error| {
            let Some(listing) = cache.listing() else { return Err(otherwise) };
            let has_gguf = listing.files.iter().any(|file| file.path.ends_with(".gguf"));
            match (Resolution { repo, cache: &cache, listing, client: None, with_projector }).run(progress) {
                // For safetensors, the cached `config.json` proves that the model has no projector. A repository of
                // GGUFs may have a projector that is just not cached.
                Err(error @ Error::Hub(HubError::NoProjector { .. })) if !has_gguf => Err(error),
                Err(Error::Hub(_)) => Err(otherwise),
                result => result,
            }
        };
        if self.offline {
            let model = if with_projector { format!("{repo} with a projector") } else { repo.to_string() };
            return from_cache(progress, HubError::Offline { model }.into());
        }
        let client = Client::new(&self.endpoint, self.token.as_deref(), repo);
        match client.listing() {
            Ok(listing) => {
                let client = Some(&client);
                Resolution { repo, cache: &cache, listing, client, with_projector }.run(progress)
            }
            Err(error @ Error::Hub(HubError::Network { .. })) if !self.refresh => {
                tracing::warn!("{error}; looking for {repo} in the cache");
                from_cache(progress, error)
            }
            Err(error) => Err(error),
        }
    }
}

/// Expands `~` and `$NAME` in a path, as `huggingface_hub` does. A value from a `.env` file has not been through a
/// shell, so it may still hold them.
fn expand(path: OsString) -> PathBuf {
    let Some(text) = path.to_str() else { return path.into() };
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    shellexpand::full_with_context_no_errors(text, home, |name| env::var(name).ok()).into_owned().into()
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The token is a secret.
        f.debug_struct("Hub")
            .field("cache_dir", &self.cache_dir)
            .field("endpoint", &self.endpoint)
            .field("offline", &self.offline)
            .finish_non_exhaustive()
    }
}

/// The work of getting one model's files at one revision: choosing, downloading and converting them.
struct Resolution<'a> {
    repo: &'a Repo,
    cache: &'a Cache,
    listing: Listing,
    /// This is `None` when only the cache is used. The listing then has just the cached files.
    client: Option<&'a Client<'a>>,
    with_projector: bool,
}

impl Resolution<'_> {
    fn run(&self, progress: OnProgress<'_>) -> Result<Vec<PathBuf>> {
        let names: Vec<_> = self.listing.files.iter().map(|file| file.path.as_str()).collect();
        let files = match choice::choose(self.repo, &names)? {
            Choice::Gguf(shards) => {
                let projector = || choice::projector(&shards[0], &names).ok_or_else(|| self.no_projector());
                let projector = self.with_projector.then(projector).transpose()?;
                let names = shards.iter().map(String::as_str).chain(projector);
                names.map(|name| self.fetch(name, progress)).collect::<Result<_>>()?
            }
            Choice::Convert(quant) => self.convert(quant, progress)?,
        };
        if self.client.is_some() {
            self.cache.set_main(&self.listing.commit)?;
            self.cache.set_resolved(&files)?;
        }
        Ok(files)
    }

    fn no_projector(&self) -> Error {
        HubError::NoProjector { model: self.repo.to_string() }.into()
    }

    fn has(&self, name: &str) -> bool {
        self.listing.files.iter().any(|file| file.path == name)
    }

    /// Downloads the file `name` unless it is cached, and returns its path in the snapshot.
    fn fetch(&self, name: &str, progress: OnProgress<'_>) -> Result<PathBuf> {
        let path = self.cache.snapshot(&self.listing.commit).join(name);
        let Some(file) = self.listing.files.iter().find(|file| file.path == name) else {
            let model = format!("{name} in {}", self.repo);
            let available = self.listing.files.iter().map(|file| file.path.clone()).collect();
            return Err(HubError::NoSuchModel { model, available }.into());
        };
        if let Some(client) = self.client.filter(|_| !cache::has_size(&path, file.size)) {
            client.check_access(&self.listing.commit, file)?;
            let _lock = self.cache.lock(file.id(), name, progress)?;
            let blob = self.cache.blob(file.id());
            // Another process may have fetched the file while we waited for the lock.
            if !cache::has_size(&path, file.size) {
                if !cache::has_size(&blob, file.size) {
                    download::download(client, &self.listing.commit, file, &blob, progress)?;
                }
                self.cache.link(file.id(), name, &path)?;
            }
        }
        Ok(path)
    }

    /// Converts the safetensors, and returns the path of the model, followed by that of its projector if one is wanted.
    fn convert(&self, quant: Quant, progress: OnProgress<'_>) -> Result<Vec<PathBuf>> {
        let name = self.repo.name();
        let model = |snapshot: &Path, output: &Path, report: OnConverted<'_>| {
            convert::convert(snapshot, output, quant, report)
        };
        let projector = |snapshot: &Path, output: &Path, report: OnConverted<'_>| {
            convert::convert_projector(snapshot, output, report)
        };
        // The projector comes first, since a model that has none is refused before its weights are downloaded.
        let projector = self
            .with_projector
            .then(|| self.converted("mmproj", &format!("mmproj-{name}-F16.gguf"), projector, progress));
        let projector = projector.transpose()?;
        let model = self.converted(&quant.to_string(), &format!("{name}-{quant}.gguf"), model, progress)?;
        Ok([model].into_iter().chain(projector).collect())
    }

    /// Returns the path of the converted file `name`, after making it with `convert` unless it is cached. `kind` names
    /// its directory, and is a quantisation or `mmproj`.
    fn converted(
        &self,
        kind: &str,
        name: &str,
        convert: impl Fn(&Path, &Path, OnConverted<'_>) -> Result<()>,
        progress: OnProgress<'_>,
    ) -> Result<PathBuf> {
        let dir = self.cache.conversion_dir(&self.listing.commit, kind);
        let output = dir.join(name);
        if output.exists() {
            return Ok(output);
        }
        let snapshot = self.fetch_checkpoint(progress)?;
        let _lock = self.cache.lock(name, name, progress)?;
        if !output.exists() {
            // We hold the lock, so anything in the directory was left by a process that was killed.
            if dir.exists() {
                fs::remove_dir_all(&dir).map_err(at(&dir))?;
            }
            fs::create_dir_all(&dir).map_err(at(&dir))?;
            convert(&snapshot, &output, &mut |done, total| {
                progress(Progress { stage: Stage::Convert, file: name, done, total })
            })?;
        }
        Ok(output)
    }

    /// Downloads every file that a conversion reads, and returns the snapshot's directory.
    fn fetch_checkpoint(&self, progress: OnProgress<'_>) -> Result<PathBuf> {
        // `has_projector` checks the configuration, so an unknown architecture is refused before its weights are
        // downloaded.
        let snapshot = self.cache.snapshot(&self.listing.commit);
        self.fetch("config.json", progress)?;
        if !convert::has_projector(&snapshot)? && self.with_projector {
            return Err(self.no_projector());
        }
        for name in convert::SIDE_FILES.into_iter().filter(|name| self.has(name)) {
            self.fetch(name, progress)?;
        }
        if self.has(convert::SINGLE) {
            self.fetch(convert::SINGLE, progress)?;
        } else {
            self.fetch(convert::INDEX, progress)?;
            for shard in convert::shards(&snapshot)? {
                self.fetch(&shard, progress)?;
            }
        }
        Ok(snapshot)
    }
}

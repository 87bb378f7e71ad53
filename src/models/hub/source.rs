//! The two ways to name a model: by the path of its file, or by its repository on Hugging Face.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::{Hub, Progress};
use crate::files::at;
use crate::{Error, Result};

/// A model's file, or its name on Hugging Face.
///
/// Text parses as a [`Repo`] if it has that form, does not end in `.gguf`, and names no file.
/// Otherwise it is a path.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelSource {
    /// A GGUF file.
    Path(PathBuf),
    /// A repository.
    Repo(Repo),
}

impl ModelSource {
    /// Returns the model's GGUF file. A repository is fetched by [`Hub::resolve`], with the hub of [`Hub::from_env`].
    ///
    /// # Errors
    /// As [`Hub::from_env`] and [`Hub::resolve`].
    pub fn resolve(&self, progress: impl FnMut(Progress<'_>)) -> Result<PathBuf> {
        match self {
            Self::Path(path) => existing(path),
            Self::Repo(_) => Hub::from_env()?.resolve(self, progress),
        }
    }
}

/// Returns `path`, after checking that it exists and is not a directory.
pub(super) fn existing(path: &Path) -> Result<PathBuf> {
    if path.metadata().map_err(at(path))?.is_dir() {
        let rule = "a model is a GGUF file or OWNER/REPO; a directory of safetensors must be converted first";
        return Err(Error::invalid("model", path.display(), rule));
    }
    Ok(path.to_owned())
}

impl FromStr for ModelSource {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.is_empty() {
            return Err(Error::invalid("model", "\"\"", "a model is a GGUF file or OWNER/REPO"));
        }
        let is_path = text.ends_with(".gguf") || Path::new(text).is_file();
        Ok(text.parse().ok().filter(|_| !is_path).map_or_else(|| Self::Path(text.into()), Self::Repo))
    }
}

impl fmt::Display for ModelSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Repo(repo) => repo.fmt(f),
        }
    }
}

/// A model on Hugging Face, written `OWNER/REPO` or `OWNER/REPO:QUANT`. `QUANT` is the quantisation as it appears in
/// the name of a GGUF file, such as `Q4_K_M`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Repo {
    owner: String,
    name: String,
    quant: Option<String>,
}

impl Repo {
    /// The user or organisation.
    pub fn owner(&self) -> &str {
        &self.owner
    }

    /// The repository's name, without its owner.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The quantisation asked for, in upper case.
    pub fn quant(&self) -> Option<&str> {
        self.quant.as_deref()
    }
}

impl FromStr for Repo {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
                && !word.contains("--")
                && !word.contains("..")
        };
        let (id, quant) = text.split_once(':').map_or((text, None), |(id, quant)| (id, Some(quant)));
        match id.split_once('/') {
            Some((owner, name)) if is_word(owner) && is_word(name) && quant.is_none_or(is_word) => {
                Ok(Self { owner: owner.into(), name: name.into(), quant: quant.map(str::to_ascii_uppercase) })
            }
            _ => Err(Error::invalid("repository", text, "it must be OWNER/REPO or OWNER/REPO:QUANT")),
        }
    }
}

impl fmt::Display for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)?;
        self.quant.iter().try_for_each(|quant| write!(f, ":{quant}"))
    }
}

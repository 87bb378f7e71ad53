//! One model's place in the Hugging Face cache.
//!
//! ```text
//! .locks/models--OWNER--REPO/ID.lock
//! models--OWNER--REPO/
//!     blobs/ID                              a file, named by its checksum
//!     snapshots/COMMIT/PATH                 a link to a blob
//!     refs/main                             a commit
//!     ggml-sampler/v1/COMMIT/QUANT/*.gguf   a conversion
//!     ggml-sampler/v1/resolved/QUANT        the files that a name resolved to, and their sizes
//!     ggml-sampler/v1/COMMIT/mmproj/*.gguf  a converted projector
//!     ggml-sampler/v1/resolved/QUANT+mmproj the resolved files and their sizes, with the projector last
//! ```
//!
//! Everything outside `ggml-sampler/` follows `huggingface_hub`, locks included, so the two clients share downloads.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::client::{Listing, RemoteFile, is_checksum};
use super::{OnProgress, Progress, Repo, Stage};
use crate::Result;
use crate::files::{at, partial_file};

/// Our directory within a repository's. Raise its version when the converter's output changes, so that old conversions
/// are not reused.
const OWN_DIR: &str = "ggml-sampler/v1";

/// The paths in the cache for one model.
pub(super) struct Cache {
    /// The repository's directory.
    dir: PathBuf,
    locks: PathBuf,
    /// The file that records what the model's name resolved to.
    resolved: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repo: &Repo, with_projector: bool) -> Self {
        let name = format!("models--{}--{}", repo.owner(), repo.name());
        let dir = root.join(&name);
        let record =
            [repo.quant().unwrap_or("default"), if with_projector { "+mmproj" } else { "" }].concat();
        let resolved = dir.join(OWN_DIR).join("resolved").join(record);
        Self { dir, locks: root.join(".locks").join(name), resolved }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.dir.join("snapshots").join(commit)
    }

    pub fn blob(&self, id: &str) -> PathBuf {
        self.dir.join("blobs").join(id)
    }

    /// The directory of one conversion.
    pub fn conversion_dir(&self, commit: &str, kind: &str) -> PathBuf {
        self.dir.join(OWN_DIR).join(commit).join(kind)
    }

    /// The files that the model's name resolved to before, if they all still have their recorded sizes.
    pub fn resolved(&self) -> Option<Vec<PathBuf>> {
        let files: Vec<(PathBuf, u64)> = serde_json::from_slice(&fs::read(&self.resolved).ok()?).ok()?;
        let whole = files.iter().all(|(path, size)| has_size(&self.dir.join(path), *size));
        (whole && !files.is_empty()).then(|| files.iter().map(|(path, _)| self.dir.join(path)).collect())
    }

    /// Records the files that the model's name resolved to, so that the next call needs no request.
    pub fn set_resolved(&self, paths: &[PathBuf]) -> Result<()> {
        let mut files = Vec::new();
        for path in paths {
            let size = path.metadata().map_err(at(path))?.len();
            files.push((path.strip_prefix(&self.dir).unwrap_or(path), size));
        }
        let json = serde_json::to_vec(&files).map_err(io::Error::from);
        json.and_then(|json| replace(&self.resolved, &json)).map_err(at(&self.resolved))
    }

    /// Records the commit that the main branch is at.
    pub fn set_main(&self, commit: &str) -> Result<()> {
        let path = self.dir.join("refs/main");
        replace(&path, commit.as_bytes()).map_err(at(&path))
    }

    /// Lists the cached files of the main branch, for use without the hub. The entries have no checksums.
    pub fn listing(&self) -> Option<Listing> {
        let commit = fs::read_to_string(self.dir.join("refs/main")).ok()?.trim().to_owned();
        let snapshot = is_checksum(&commit).then(|| self.snapshot(&commit))?;
        let (mut files, mut prefixes) = (Vec::new(), vec![String::new()]);
        while let Some(prefix) = prefixes.pop() {
            for entry in fs::read_dir(snapshot.join(&prefix)).ok()?.flatten() {
                let path = format!("{prefix}{}", entry.file_name().to_string_lossy());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    prefixes.push(path + "/");
                } else if let Ok(metadata) = fs::metadata(entry.path()) {
                    files.push(RemoteFile { path, size: metadata.len(), ..RemoteFile::default() });
                }
            }
        }
        Some(Listing { commit, files })
    }

    /// Waits for the lock named `key`, and reports any wait as one for `file`. The lock is held until the returned
    /// handle is dropped or the process ends.
    pub fn lock(&self, key: &str, file: &str, progress: OnProgress<'_>) -> Result<File> {
        let path = self.locks.join(format!("{key}.lock"));
        let mut acquire = || {
            create_parent(&path)?;
            // Windows cannot lock a file that is open only for appending.
            let lock = File::options().create(true).write(true).truncate(false).open(&path)?;
            match lock.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    progress(Progress { stage: Stage::Wait, file, done: 0, total: 0 });
                    lock.lock()?;
                }
                Err(TryLockError::Error(error)) => return Err(error),
            }
            Ok(lock)
        };
        acquire().map_err(at(&path))
    }

    /// Links `path` to the blob `id`. `path` is the place in a snapshot of the repository's file `name`.
    pub fn link(&self, id: &str, name: &str, path: &Path) -> Result<()> {
        create_parent(path).map_err(at(path))?;
        if path.symlink_metadata().is_ok() {
            fs::remove_file(path).map_err(at(path))?;
        }
        // The link climbs out of the directories in `name`, and then out of `snapshots/COMMIT`.
        let relative = format!("{}blobs/{id}", "../".repeat(2 + name.matches('/').count()));
        // On a system without symbolic links, the blob is moved into the snapshot.
        symlink(&relative, path).or_else(|_| fs::rename(self.blob(id), path)).map_err(at(path))
    }
}

#[cfg(unix)]
use std::os::unix::fs::symlink;

#[cfg(not(unix))]
fn symlink(_target: &str, _link: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(super) fn has_size(path: &Path, size: u64) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.len() == size)
}

pub(super) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Gives a small file new contents, atomically.
fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    create_parent(path)?;
    let mut partial = partial_file(path)?;
    partial.write_all(contents)?;
    match partial.persist(path) {
        // Windows refuses to replace a file that is open, as it is while another thread records the same thing.
        Err(_) if fs::read(path).is_ok_and(|current| current == contents) => Ok(()),
        result => Ok(result.map(drop)?),
    }
}

//! Downloading one file. A download resumes after a failure, and the file gets its final name only once its checksum is
//! right.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use ureq::http::StatusCode;

use super::cache::create_parent;
use super::client::{Client, RemoteFile, bad_data, network};
use super::{HubError, OnProgress, Progress, Stage};
use crate::files::{INCOMPLETE, at};
use crate::{Error, Result};

/// How many attempts in a row may fail without getting further.
const MAX_STALLS: u32 = 3;
const RETRY_DELAY: Duration = Duration::from_millis(250);
const BUFFER_LEN: usize = 1 << 18;

/// Fetches `file` to `blob`. The caller holds the blob's lock.
pub(super) fn download(
    client: &Client<'_>,
    commit: &str,
    file: &RemoteFile,
    blob: &Path,
    progress: OnProgress<'_>,
) -> Result<()> {
    let url = client.file_url(commit, &file.path);
    let path = blob.with_file_name(format!("{}{INCOMPLETE}", file.id()));
    let result = PartialDownload::open(file, &path).map_err(at(&path)).and_then(|mut partial| {
        partial.complete(client, &url, progress)?;
        partial.verify(&url)
    });
    match &result {
        Ok(()) => fs::rename(&path, blob).map_err(at(blob))?,
        // What arrived is kept, to be resumed.
        Err(Error::Hub(HubError::Network { .. })) => {}
        // The bytes are bad, or are filling the disk. The first error is the one to report.
        Err(_) => _ = fs::remove_file(&path),
    }
    result
}

/// The part of a file that has arrived, and its checksum so far.
struct PartialDownload<'a> {
    remote: &'a RemoteFile,
    path: PathBuf,
    file: File,
    len: u64,
    digest: Context,
}

impl<'a> PartialDownload<'a> {
    /// Opens the partial file, or creates it, and hashes whatever an earlier attempt left in it.
    fn open(remote: &'a RemoteFile, path: &Path) -> io::Result<Self> {
        create_parent(path)?;
        // The file is not opened for appending, since Windows could not truncate it then. Reading it to the end puts
        // the cursor where the next bytes go.
        let file = File::options().create(true).read(true).write(true).truncate(false).open(path)?;
        let mut partial = Self { remote, path: path.to_owned(), file, len: 0, digest: new_digest(remote) };
        let mut kept = (&partial.file).take(partial.file.metadata()?.len());
        let mut buffer = vec![0; BUFFER_LEN];
        while let n @ 1.. = kept.read(&mut buffer)? {
            partial.digest.update(&buffer[..n]);
            partial.len += n as u64;
        }
        Ok(partial)
    }

    /// Asks for the rest of the file until it is whole, or attempts stop getting further.
    fn complete(&mut self, client: &Client<'_>, url: &str, progress: OnProgress<'_>) -> Result<()> {
        let (mut furthest, mut stalls) = (self.len, 0);
        while self.len < self.remote.size {
            match self.receive(client, url, progress) {
                Err(error @ Error::Hub(HubError::Network { .. })) => {
                    stalls = if self.len > furthest { 0 } else { stalls + 1 };
                    furthest = furthest.max(self.len);
                    if stalls == MAX_STALLS || client.is_rate_limited.get() {
                        return Err(error);
                    }
                    tracing::info!("{error}; trying again");
                    std::thread::sleep(RETRY_DELAY * stalls);
                }
                result => result?,
            }
        }
        Ok(())
    }

    /// Makes one request for the rest of the file.
    fn receive(&mut self, client: &Client<'_>, url: &str, progress: OnProgress<'_>) -> Result<()> {
        let response = client.get(url, self.len)?;
        // A server that ignores the range sends the whole file, so the download starts over.
        if self.len > 0 && response.status() != StatusCode::PARTIAL_CONTENT {
            self.file.set_len(0).and_then(|()| self.file.rewind()).map_err(at(&self.path))?;
            (self.len, self.digest) = (0, new_digest(self.remote));
        }
        let total = self.remote.size;
        let mut body = response.into_body().into_reader().take(total - self.len);
        let mut buffer = vec![0; BUFFER_LEN];
        while self.len < total {
            let n = body.read(&mut buffer).map_err(|error| network(url, error))?;
            if n == 0 {
                return Err(network(url, format!("it ended after {} of {total} bytes", self.len)));
            }
            self.file.write_all(&buffer[..n]).map_err(at(&self.path))?;
            self.digest.update(&buffer[..n]);
            self.len += n as u64;
            progress(Progress { stage: Stage::Download, file: &self.remote.path, done: self.len, total });
        }
        Ok(())
    }

    /// Checks the checksum of the complete file, and syncs the file to disk.
    fn verify(self, url: &str) -> Result<()> {
        let checksum: String =
            self.digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        if !checksum.eq_ignore_ascii_case(self.remote.id()) {
            return Err(bad_data(
                url,
                format!("its checksum is {checksum}, not {}; try again", self.remote.id()),
            ));
        }
        self.file.sync_all().map_err(at(&self.path))
    }
}

/// Starts the hash that the hub lists for `file`: SHA-256 for a large file, and otherwise the SHA-1 of its Git object.
fn new_digest(file: &RemoteFile) -> Context {
    if file.lfs.is_some() {
        return Context::new(&SHA256);
    }
    let mut git = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    git.update(format!("blob {}\0", file.size).as_bytes());
    git
}

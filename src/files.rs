//! Helpers for files: writing one atomically, naming one in an error, and fingerprinting a model's weights.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use crate::Error;

/// The ending of a file that is still being written.
pub(crate) const INCOMPLETE: &str = ".incomplete";

/// A fingerprint reads a file in blocks of this many bytes.
const BLOCK: u64 = 16 << 10;
/// The most blocks that a fingerprint reads of one file.
const MAX_BLOCKS: u64 = 16 << 10;

/// Creates a temporary file beside `path`. It is deleted when dropped, unless it has been persisted under its final
/// name.
pub(crate) fn partial_file(path: &Path) -> io::Result<tempfile::NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    // By default only its owner could read a temporary file. This leaves the permissions to the umask.
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    let name = path.file_name().unwrap_or_default().to_string_lossy() + ".";
    builder.prefix(&*name).suffix(INCOMPLETE).tempfile_in(path.parent().unwrap_or(Path::new(".")))
}

/// Returns a function that adds the file's path to an I/O error, for `map_err`.
pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |source| Error::Io { path: path.to_owned(), source }
}

/// Hashes the lengths and contents of files of weights. A file over 256 MiB is only sampled, in evenly spaced blocks
/// that add up to that size, so that a large model takes a fraction of a second.
///
/// Saved sequences store the hash, so the way that it is computed must never change.
#[cfg_attr(not(feature = "llama"), allow(dead_code))]
pub(crate) fn fingerprint(files: &mut [File]) -> io::Result<blake3::Hash> {
    let (mut hasher, mut block) = (blake3::Hasher::new(), [0; BLOCK as usize]);
    for file in files {
        let len = file.metadata()?.len();
        hasher.update(&len.to_le_bytes());
        for start in (0..len).step_by(len.div_ceil(MAX_BLOCKS).max(BLOCK) as usize) {
            let block = &mut block[..BLOCK.min(len - start) as usize];
            file.seek(SeekFrom::Start(start))?;
            file.read_exact(block)?;
            hasher.update(block);
        }
    }
    Ok(hasher.finalize())
}

/// The path of a file that has been opened, for ggml or llama.cpp to open again.
pub(crate) fn c_path(path: &Path) -> std::ffi::CString {
    std::ffi::CString::new(path.as_os_str().as_encoded_bytes()).expect("a path that opens has no NUL")
}

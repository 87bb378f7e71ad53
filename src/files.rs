//! Writing a file whole or not at all, and telling files apart.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use crate::Error;

/// The ending of a file that is still being written.
pub(crate) const INCOMPLETE: &str = ".incomplete";

/// A fingerprint reads a file in blocks of this size, and at most so many of them.
const BLOCK: u64 = 16 << 10;
const MAX_BLOCKS: u64 = 16 << 10;

/// A file beside `path` that is deleted unless it is persisted.
pub(crate) fn partial_file(path: &Path) -> io::Result<tempfile::NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    let name = path.file_name().unwrap_or_default().to_string_lossy() + ".";
    builder.prefix(&*name).suffix(INCOMPLETE).tempfile_in(path.parent().unwrap_or(Path::new(".")))
}

/// Names the file in an I/O error.
pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |source| Error::Io { path: path.to_owned(), source }
}

/// Identifies files of weights by their lengths and contents. Of a file over 256 MiB it reads that much, in evenly
/// spaced blocks, so that a large model takes a fraction of a second.
///
/// Saved sequences hold the result, so it must never change.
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

//! The file format of a saved sequence, which docs/sequences.md describes.
//!
//! Every later release must be able to open what this one writes. A new field needs a default, and any other change
//! needs a new version.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::engine::AdapterName;
use crate::files::{at, partial_file};
use crate::prompt::SpanShape;
use crate::{Error, LoadError, Result, Token};

const MAGIC: &[u8; 8] = b"GGMLSEQ\n";
const VERSION: u32 = 1;
/// The length of the magic and the version, which start the file.
const START_LEN: usize = MAGIC.len() + size_of::<u32>();
/// The first bytes of llama.cpp's own session and sequence files, which get a message of their own.
const LLAMA_MAGICS: [&[u8]; 2] = [b"nsgg", b"qsgg"];

/// Everything about a sequence but the model's memory. It is stored as JSON.
#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    pub model: SavedModel,
    pub adapters: Vec<AdapterName>,
    /// The settings that shape the memory, where they differ from their defaults.
    pub settings: BTreeMap<String, String>,
    /// The length of the history.
    pub n_tokens: usize,
    pub text: Vec<Token>,
    /// How much of the text is prompt.
    pub n_prompt: usize,
    pub pending: Vec<Token>,
    pub spans: Vec<SavedSpan>,
    pub gaps: Vec<SavedGap>,
    pub draws: Vec<SavedDraw>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedModel {
    pub name: String,
    pub fingerprint: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedSpan {
    pub start: usize,
    pub digest: String,
    #[serde(flatten)]
    pub shape: SpanShape,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedGap {
    pub index: usize,
    pub n_tokens: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedDraw {
    pub position: usize,
    pub token: Token,
    pub sampler: String,
    /// The bits of each number, since JSON has no infinity.
    pub state: [u64; 2],
}

/// Writes the file under a temporary name and then renames it, so that it appears whole or not at all.
pub(super) fn write(path: &Path, header: &Header, memory: &[u8]) -> Result<()> {
    let write = || -> io::Result<()> {
        let header = serde_json::to_vec(header)?;
        // If `path` is a symbolic link, write to its target, even if that does not exist yet.
        let target = path.canonicalize().or_else(|_| path.read_link().map(|to| path.with_file_name(to)));
        let path = target.as_deref().unwrap_or(path);
        let (mut file, mut checksum) = (partial_file(path)?, blake3::Hasher::new());
        // Keep the permissions of the old file: it holds a conversation, which its owner may have made private.
        path.metadata().iter().try_for_each(|old| file.as_file().set_permissions(old.permissions()))?;
        for part in
            [&MAGIC[..], &VERSION.to_le_bytes(), &(header.len() as u64).to_le_bytes(), &header, memory]
        {
            checksum.update(part);
            file.write_all(part)?;
        }
        file.write_all(checksum.finalize().as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    write().map_err(at(path))
}

/// Reads a file, verifies its checksum, and returns its header and the model's memory.
pub(super) fn read(path: &Path) -> Result<(Header, Vec<u8>)> {
    let refused = |source| Error::Load { path: path.into(), source };
    let (mut file, mut bytes) = (File::open(path).map_err(at(path))?, Vec::new());
    // A file of another kind may be huge, so the start is checked before the rest is read.
    Read::take(&mut file, START_LEN as u64).read_to_end(&mut bytes).map_err(at(path))?;
    check_start(&bytes).map_err(refused)?;
    file.read_to_end(&mut bytes).map_err(at(path))?;

    let parse = || {
        let (contents, checksum) = bytes.split_last_chunk()?;
        let (len, rest) =
            contents.get(START_LEN..).filter(|_| blake3::hash(contents) == *checksum)?.split_first_chunk()?;
        let (header, memory) = rest.split_at_checked(u64::from_le_bytes(*len).try_into().ok()?)?;
        Some((serde_json::from_slice(header).ok()?, contents.len() - memory.len()..contents.len()))
    };
    let (header, memory) = parse().ok_or_else(|| refused(LoadError::Damaged))?;
    bytes.truncate(memory.end);
    bytes.drain(..memory.start);
    Ok((header, bytes))
}

fn check_start(start: &[u8]) -> Result<(), LoadError> {
    match start.strip_prefix(MAGIC).map(|rest| rest.try_into().map(u32::from_le_bytes)) {
        Some(Ok(VERSION)) => Ok(()),
        Some(Ok(version @ VERSION..)) => Err(LoadError::Newer { version }),
        Some(_) => Err(LoadError::Damaged),
        None if LLAMA_MAGICS.iter().any(|magic| start.starts_with(magic)) => Err(LoadError::LlamaCpp),
        None => Err(LoadError::Format),
    }
}

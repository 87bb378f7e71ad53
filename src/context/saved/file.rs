//! The file of a saved sequence. docs/sequences.md describes it.
//!
//! Every later release must open what this one writes. A new field needs a default, and any other change a new version.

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
/// How llama.cpp's files of a session and of a sequence start.
const LLAMA_MAGICS: [&[u8]; 2] = [b"nsgg", b"qsgg"];

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    pub model: SavedModel,
    pub adapters: Vec<AdapterName>,
    /// Those that shape the memory and differ from their defaults.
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

pub(super) fn write(path: &Path, header: &Header, memory: &[u8]) -> Result<()> {
    let write = || -> io::Result<()> {
        let header = serde_json::to_vec(header)?;
        // A link stays one, also if its file is yet to be made.
        let target = path.canonicalize().or_else(|_| path.read_link().map(|to| path.with_file_name(to)));
        let path = target.as_deref().unwrap_or(path);
        let (mut file, mut checksum) = (partial_file(path)?, blake3::Hasher::new());
        // It holds a conversation, which its owner may have made private.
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

/// The header and the memory, once the checksum has shown them to be whole.
pub(super) fn read(path: &Path) -> Result<(Header, Vec<u8>)> {
    let refused = |source| Error::Load { path: path.into(), source };
    let (mut file, mut bytes) = (File::open(path).map_err(at(path))?, Vec::new());
    // Another kind of file may be huge, so the start is checked alone.
    Read::take(&mut file, 12).read_to_end(&mut bytes).map_err(at(path))?;
    check_start(&bytes).map_err(refused)?;
    file.read_to_end(&mut bytes).map_err(at(path))?;

    let parse = || {
        let (contents, checksum) = bytes.split_last_chunk()?;
        let (len, rest) =
            contents.get(12..).filter(|_| blake3::hash(contents) == *checksum)?.split_first_chunk()?;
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

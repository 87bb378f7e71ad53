//! Reading a checkpoint's tensors on demand, from one safetensors file or from several shards.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::{at, corrupt, read_json, unsupported};
use crate::Result;

/// The file of a checkpoint that has no shards.
pub(crate) const SINGLE: &str = "model.safetensors";
/// The file that says which shard holds each tensor.
pub(crate) const INDEX: &str = "model.safetensors.index.json";

/// The longest header that the safetensors format allows.
const MAX_HEADER_LEN: u64 = 100_000_000;

/// The names of the shards that the index in `dir` lists.
pub(crate) fn shards(dir: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let path = dir.join(INDEX);
    let names: BTreeSet<_> = read_json::<Index>(&path)?.weight_map.into_values().collect();
    match names.iter().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
        Some(name) => Err(corrupt(&path, format!("the shard {name:?} is not a file beside it"))),
        None => Ok(names),
    }
}

/// A model's tensors by name. Only their places are held, and not their data.
pub(super) struct Checkpoint {
    pub dir: PathBuf,
    pub tensors: BTreeMap<String, StoredTensor>,
}

/// A tensor's shape and type, and where its data is in a safetensors file.
pub(super) struct StoredTensor {
    pub file: PathBuf,
    /// The dimensions, outermost first, as in PyTorch.
    pub shape: Vec<usize>,
    dtype: Dtype,
    offset: u64,
}

impl Checkpoint {
    pub fn open(dir: &Path) -> Result<Self> {
        let sharded = !dir.join(SINGLE).exists() && dir.join(INDEX).exists();
        let names = if sharded { shards(dir)? } else { BTreeSet::from([SINGLE.to_owned()]) };
        let mut tensors = BTreeMap::new();
        for file in names.iter().map(|name| dir.join(name)) {
            let (metadata, data_start) = read_header(&file)?;
            for (name, info) in metadata.tensors() {
                let offset = data_start + info.data_offsets.0 as u64;
                let stored =
                    StoredTensor { file: file.clone(), shape: info.shape.clone(), dtype: info.dtype, offset };
                if tensors.insert(name.clone(), stored).is_some() {
                    return Err(corrupt(&file, format!("{name} is in another shard too")));
                }
            }
        }
        Ok(Self { dir: dir.to_owned(), tensors })
    }
}

/// Reads a file's list of tensors, and returns it with the offset at which their data starts.
fn read_header(path: &Path) -> Result<(Metadata, u64)> {
    let mut file = File::open(path).map_err(at(path))?;
    let file_len = file.metadata().map_err(at(path))?.len();
    // The file starts with the header's length, in 8 bytes.
    let mut prefix = [0; 8];
    if file_len >= 8 {
        file.read_exact(&mut prefix).map_err(at(path))?;
    }
    let header_len = u64::from_le_bytes(prefix);
    if header_len == 0 || header_len > MAX_HEADER_LEN.min(file_len - 8) {
        return Err(corrupt(path, format!("its {file_len} bytes don't start with a safetensors header")));
    }
    let mut header = vec![0; header_len as usize];
    file.read_exact(&mut header).map_err(at(path))?;
    // Parsing checks that the tensors' shapes and offsets tile the data.
    let metadata: Metadata = serde_json::from_slice(&header).map_err(|error| corrupt(path, error))?;
    let expected = (8 + header_len).saturating_add(metadata.data_len() as u64);
    if file_len != expected {
        return Err(corrupt(path, format!("it has {file_len} bytes, and its header says {expected}")));
    }
    Ok((metadata, 8 + header_len))
}

impl StoredTensor {
    /// Gives the tensor's values to `visit`, `chunk_len` at a time.
    pub fn read(&self, chunk_len: usize, mut visit: impl FnMut(&[f32]) -> Result<()>) -> Result<()> {
        let mut file = File::open(&self.file).map_err(at(&self.file))?;
        file.seek(SeekFrom::Start(self.offset)).map_err(at(&self.file))?;
        let len: usize = self.shape.iter().product();
        let (mut bytes, mut values) = (Vec::new(), Vec::new());
        for start in (0..len).step_by(chunk_len) {
            bytes.resize(chunk_len.min(len - start) * self.dtype.bitsize() / 8, 0);
            file.read_exact(&mut bytes).map_err(at(&self.file))?;
            values.clear();
            let pairs = bytes.as_chunks::<2>().0.iter();
            match self.dtype {
                Dtype::BF16 => values.extend(pairs.map(|&pair| bf16::from_le_bytes(pair).to_f32())),
                Dtype::F16 => values.extend(pairs.map(|&pair| f16::from_le_bytes(pair).to_f32())),
                Dtype::F32 => values.extend(bytes.as_chunks().0.iter().map(|&four| f32::from_le_bytes(four))),
                other => return Err(unsupported(format!("{other} weights"))),
            }
            visit(&values)?;
        }
        Ok(())
    }
}

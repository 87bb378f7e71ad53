//! The low-bit copy of a model's output layer, made once for all of its contexts.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fs, io};

use parking_lot::Mutex;

use crate::graph::{Gguf, OutputLayer, Threads};
use crate::lower::cpu::screen::Sketch;
use crate::{Error, Result, Unscreened};

/// A model's low-bit copies of its output layers, and the files that repacked weights must be read from again.
pub(in crate::models::llama) struct SharedSketch {
    /// The copies, by the name of their weights. There can be several, since a multi-token-prediction layer may have an
    /// output layer of its own.
    sketches: Mutex<HashMap<String, Arc<Sketch>>>,
    /// Each shard's path, with its stamp from when the model was loaded.
    files: Vec<(PathBuf, FileStamp)>,
}

/// A file's length and, if the system reports it, its time of modification. Another stamp means that the file has
/// changed.
#[derive(PartialEq)]
struct FileStamp {
    len: u64,
    modified: Option<SystemTime>,
}

fn stamp(path: &Path) -> io::Result<FileStamp> {
    fs::metadata(path).map(|file| FileStamp { len: file.len(), modified: file.modified().ok() })
}

impl SharedSketch {
    /// Stamps the `shards` that a model was just loaded from. No copy is made yet.
    pub(in crate::models::llama) fn new(shards: &[PathBuf]) -> Result<Self> {
        let file = |path: &PathBuf| {
            let file = std::path::absolute(path).and_then(|path| stamp(&path).map(|stamp| (path, stamp)));
            file.map_err(|source| Error::Io { path: path.clone(), source })
        };
        Ok(Self { sketches: Mutex::default(), files: shards.iter().map(file).collect::<Result<_>>()? })
    }

    /// Whether the copy of `layer` is ready. This does not wait for a context that is making it.
    pub(super) fn is_made(&self, layer: &OutputLayer) -> bool {
        self.sketches.try_lock().is_some_and(|sketches| sketches.contains_key(&layer.name()))
    }

    /// The copy of the model's `layer`, which is made on first use. Contexts that want it at the same time wait for the
    /// first of them.
    pub(super) fn get(&self, layer: &OutputLayer, threads: &mut Threads) -> Result<Arc<Sketch>, Unscreened> {
        let mut sketches = self.sketches.lock();
        if let Some(sketch) = sketches.get(&layer.name()) {
            return Ok(sketch.clone());
        }
        let _span = tracing::info_span!("copy_output_layer").entered();
        let shape = [layer.width(), layer.n_rows()];
        let bytes = |rows: Range<usize>, start| {
            start + rows.start * layer.row_bytes()..start + rows.end * layer.row_bytes()
        };
        let sketch = if let Some(weights) = layer.plain_bytes() {
            Sketch::new(threads, shape, &|rows, out| {
                layer.decode(&weights[bytes(rows, 0)], out);
                Ok(())
            })
        } else {
            // ggml cannot undo its repacking, so the rows are read from the file again.
            let (file, start) = self.find_weights(&layer.name())?;
            Sketch::new(threads, shape, &|rows, out| {
                layer.decode(&file.read(bytes(rows, start))?, out);
                Ok(())
            })
        }?;
        sketch.check(layer)?;
        Ok(sketches.entry(layer.name()).or_insert(Arc::new(sketch)).clone())
    }

    /// The shard that holds the tensor `name`, and the offset of its data there. Fails if a shard has changed since
    /// loading.
    fn find_weights(&self, name: &str) -> Result<(Gguf, usize), Unscreened> {
        for (path, loaded) in &self.files {
            if stamp(path).ok().as_ref() != Some(loaded) {
                break;
            }
            let file = Gguf::open(path)?;
            if file.has_tensor(name) {
                let (.., place) = file.tensor(name)?;
                return Ok((file, place.start));
            }
        }
        Err(Unscreened::Replaced)
    }
}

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

/// A model's copy, and the files that it may have to be made from.
pub(in crate::models::llama) struct SharedSketch {
    /// By the name of their weights. A multi-token-prediction layer may have a head of its own.
    sketches: Mutex<HashMap<String, Arc<Sketch>>>,
    /// Each shard, as it was when the model was loaded.
    files: Vec<(PathBuf, Stamp)>,
}

/// A file's length, and when it was written if the system tells.
type Stamp = (u64, Option<SystemTime>);

fn stamp(path: &Path) -> io::Result<Stamp> {
    fs::metadata(path).map(|file| (file.len(), file.modified().ok()))
}

impl SharedSketch {
    /// For the model that was just loaded from `shards`.
    pub(in crate::models::llama) fn new(shards: &[PathBuf]) -> Result<Self> {
        let file = |path: &PathBuf| {
            let file = std::path::absolute(path).and_then(|path| stamp(&path).map(|stamp| (path, stamp)));
            file.map_err(|source| Error::Io { path: path.clone(), source })
        };
        Ok(Self { sketches: Mutex::default(), files: shards.iter().map(file).collect::<Result<_>>()? })
    }

    pub(super) fn is_made(&self, layer: &OutputLayer) -> bool {
        self.sketches.try_lock().is_some_and(|sketches| sketches.contains_key(&layer.name()))
    }

    /// The copy of the model's `layer`. Contexts that want it at the same time wait for the first of them.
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
            // ggml cannot undo its repacking, so the rows are read again.
            let (file, start) = self.find_weights(&layer.name())?;
            Sketch::new(threads, shape, &|rows, out| {
                layer.decode(&file.read(bytes(rows, start))?, out);
                Ok(())
            })
        }?;
        sketch.check(layer)?;
        Ok(sketches.entry(layer.name()).or_insert(Arc::new(sketch)).clone())
    }

    /// The shard that has a tensor, and where in it that starts.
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

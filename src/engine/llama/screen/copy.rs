//! The low-bit copy of a model's output layer, made once for all of its contexts.

use std::ops::Range;
use std::sync::Arc;

use crate::engine::llama::Model;
use crate::graph::{Gguf, OutputLayer, Threads};
use crate::lower::cpu::screen::Sketch;
use crate::{Result, Unscreened};

impl Model {
    /// The copy, if it has been made.
    pub(super) fn made_sketch(&self) -> Option<Arc<Sketch>> {
        self.sketch_slot().try_lock()?.clone()
    }

    /// The copy of the model's `layer`. Contexts that want it at the same time wait for the first of them.
    pub(super) fn sketch(
        &self,
        layer: &OutputLayer,
        threads: &mut Threads,
    ) -> Result<Arc<Sketch>, Unscreened> {
        let mut slot = self.sketch_slot().lock();
        if let Some(sketch) = &*slot {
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
            let (file, start) = self.find_weights(layer)?;
            Sketch::new(threads, shape, &|rows, out| {
                layer.decode(&file.read(bytes(rows, start))?, out);
                Ok(())
            })
        }?;
        sketch.check(layer)?;
        Ok(slot.insert(Arc::new(sketch)).clone())
    }

    /// The file or shard that has the layer's weights, and where in it they start.
    fn find_weights(&self, layer: &OutputLayer) -> Result<(Gguf, usize), Unscreened> {
        let (name, mut file) = (layer.name(), Gguf::open(self.absolute_path())?);
        // llama.cpp loads shards only if the first one's name ends so.
        let n_shards = file.get::<u32>("split.count")?.unwrap_or(1);
        let ending = |index| format!("-{index:05}-of-{n_shards:05}.gguf");
        if let Some(stem) = self.absolute_path().to_string_lossy().strip_suffix(&ending(1)) {
            for index in 2..=n_shards {
                if !file.has_tensor(&name) {
                    file = Gguf::open(stem.to_owned() + &ending(index))?;
                }
            }
        }
        match file.tensor(&name)? {
            (.., place) if place.len() == layer.n_rows() * layer.row_bytes() => Ok((file, place.start)),
            _ => Err(Unscreened::Replaced),
        }
    }
}

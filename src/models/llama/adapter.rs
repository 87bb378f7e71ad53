//! A LoRA adapter's weights, loaded beside a model's.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::fmt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::Arc;

use ggml_sys as sys;

use super::header;
use super::{Layers, Model};
use crate::engine::AdapterName;
use crate::files::c_path;
use crate::graph::rpc;
use crate::graph::{Gguf, Shape, TensorEntry};
use crate::{Adapters, Error, Result};

/// The types that llama.cpp's `convert_lora_to_gguf.py` writes.
const FACTOR_TYPES: [sys::ggml_type; 4] =
    [sys::GGML_TYPE_F32, sys::GGML_TYPE_F16, sys::GGML_TYPE_BF16, sys::GGML_TYPE_Q8_0];
const ADVICE: &str = "llama.cpp's convert_lora_to_gguf.py makes an adapter from PEFT's files";
const EMBEDDINGS: &str = "token_embd.weight";
const OUTPUT_LAYER: &str = "output.weight";

/// A LoRA adapter for one [`Model`]. Cheap to clone, and shared freely among threads and contexts.
///
/// It has no effect until it is among the [`Adapters`] of a context or a request.
#[derive(Clone)]
pub struct Adapter(Arc<LoadedAdapter>);

struct LoadedAdapter {
    raw: NonNull<sys::llama_adapter_lora>,
    model: Model,
    path: PathBuf,
    fingerprint: blake3::Hash,
}

// SAFETY: llama.cpp only reads a loaded adapter.
unsafe impl Send for LoadedAdapter {}
// SAFETY: as above.
unsafe impl Sync for LoadedAdapter {}

impl Adapter {
    /// Loads a GGUF adapter onto the devices that hold the weights it changes. Loading waits for any passes that are
    /// running on the model.
    ///
    /// # Errors
    /// [`Error::Io`] if the file cannot be read. [`Error::Adapter`], with the reason, if it is damaged, is for another
    /// model, or holds something that llama.cpp would leave out. [`Error::Model`] if the model holds only
    /// multi-token-prediction layers.
    pub fn load(model: &Model, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let fail = |reason| Error::Adapter { path: path.into(), reason };
        let header = header::open_companion(path, |reason| fail(format!("{reason}; {ADVICE}")))?;
        check_header(&header, model).map_err(fail)?;
        Layers::Main.check(model)?;
        let (name, fingerprint) = (c_path(path), header.fingerprint()?);

        let _lock = model.lock();
        // SAFETY: `name` is a C string. The model's list of adapters is locked, and changes only on success.
        let raw = unsafe {
            let _adapter_list = model.adapter_list().write();
            super::create(|| sys::llama_adapter_lora_init(model.raw(), name.as_ptr()))
        };
        rpc::forget_graphs(model.devices());
        let adapter = Self(Arc::new(LoadedAdapter {
            raw: raw.map_err(fail)?,
            model: model.clone(),
            path: path.into(),
            fingerprint,
        }));
        let left_out = adapter
            .factor_left_out(&header)
            .map_err(|reason| fail(format!("llama.cpp cannot apply it to this model: {reason}")))?;
        match left_out {
            Some(name) => Err(fail(format!(
                "llama.cpp would leave out {name} in this architecture; merge it into the model"
            ))),
            None => Ok(adapter),
        }
    }

    /// The name of a factor that llama.cpp would silently leave out of this model's graph.
    ///
    /// Some architectures multiply by weights without consulting the adapters. Others assert that there is no adapter,
    /// which becomes the error. Both show in the graph of a small context, which is built here but never run.
    fn factor_left_out(&self, header: &Gguf) -> Result<Option<String>, String> {
        let model = &self.0.model;
        let _adapter_list = model.adapter_list().read();
        // SAFETY: the context is made for this check alone, and the adapter outlives it. The graph is read before the
        // context is freed.
        unsafe {
            let params = sys::llama_context_params {
                n_ctx: 256,
                n_batch: 1,
                n_ubatch: 1,
                n_seq_max: 1,
                ..sys::llama_context_default_params()
            };
            let context = super::create(|| sys::llama_init_from_model(model.raw(), params));
            let left_out = context.and_then(|context| {
                Adapters::from(self).apply(context.as_ptr());
                let graph = super::create(|| sys::ggml_sys_graph_reserve(context.as_ptr(), 1, 1, 1));
                let left_out = graph.map(|graph| missing_factor(graph.as_ptr(), header));
                sys::llama_free(context.as_ptr());
                left_out
            });
            rpc::forget_graphs(model.devices());
            left_out
        }
    }

    /// The file that it was loaded from.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// What identifies this adapter at `scale`, in messages and in saved sequences.
    pub(crate) fn name(&self, scale: f32) -> AdapterName {
        AdapterName {
            file: header::file_name(self.path()),
            fingerprint: self.0.fingerprint.to_string(),
            scale,
        }
    }
}

impl Drop for LoadedAdapter {
    fn drop(&mut self) {
        let _locks = (self.model.lock(), self.model.adapter_list().write());
        // SAFETY: the adapter is ours, and every context that uses it holds a reference. The model's list is locked.
        unsafe { sys::llama_adapter_lora_free(self.raw.as_ptr()) };
        rpc::forget_graphs(self.model.devices());
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Adapter").field(&self.path()).finish()
    }
}

impl Adapters {
    /// Refuses a set that a context on `model` cannot use.
    pub(super) fn check(&self, model: &Model) -> Result<()> {
        if self.loaded.len() > Self::MAX {
            let rule = format_args!("at most {} can be in use at once", Self::MAX);
            return Err(Error::invalid("number of adapters", self.loaded.len(), rule));
        }
        for (adapter, name) in self.loaded.iter().zip(&*self.names.0) {
            if adapter.0.model.id() != model.id() {
                return Err(Error::invalid("adapter", &name.file, "it was loaded for another `Model`"));
            }
            if !name.scale.is_finite() {
                return Err(Error::invalid(
                    format_args!("scale of {}", name.file),
                    name.scale,
                    "must be finite",
                ));
            }
        }
        Ok(())
    }

    /// Whether `other` has the very same loaded adapters at the same scales. `==` would also accept a second load of
    /// the same file.
    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        self == other && self.loaded.iter().zip(&*other.loaded).all(|(a, b)| Arc::ptr_eq(&a.0, &b.0))
    }

    /// Makes these the adapters of a llama.cpp context.
    ///
    /// # Safety
    /// The context is valid, and is on the model that the adapters were checked for. The adapters outlive its use of
    /// them.
    pub(super) unsafe fn apply(&self, context: *mut sys::llama_context) {
        let mut raw: Vec<_> = self.loaded.iter().map(|adapter| adapter.0.raw.as_ptr()).collect();
        let mut scales: Vec<_> = self.names.0.iter().map(|name| name.scale).collect();
        // SAFETY: as the caller promises, and both lists have this length.
        unsafe { sys::llama_set_adapters_lora(context, raw.as_mut_ptr(), raw.len(), scales.as_mut_ptr()) };
    }
}

/// The name of a factor in `header` that `graph` lacks, although it has the weights that the factor changes.
///
/// # Safety
/// The graph is valid.
unsafe fn missing_factor(graph: *mut sys::ggml_cgraph, header: &Gguf) -> Option<String> {
    // The lookup by name covers the graph's leafs. A search of the nodes' sources would miss a tensor of another
    // backend, which the scheduler replaces by a renamed copy.
    let has = |name: &str| {
        // SAFETY: as the caller promises, and the name is a C string.
        CString::new(name)
            .is_ok_and(|name| !unsafe { sys::ggml_graph_get_tensor(graph, name.as_ptr()) }.is_null())
    };
    header
        .tensors()
        .map(|tensor| tensor.name)
        .find(|name| !has(name) && name.rsplit_once(".lora_").is_some_and(|(weights, _)| has(weights)))
}

/// Refuses what llama.cpp would load, and then either leave out or abort on.
fn check_header(header: &Gguf, model: &Model) -> Result<(), String> {
    let text = |key| header.lookup::<String>(key).unwrap_or_default();
    let (theirs, ours) =
        (text("general.architecture"), model.metadata("general.architecture").unwrap_or_default());
    if text("general.type") != "adapter" || text("adapter.type") != "lora" {
        return Err(format!("it is not a LoRA adapter; {ADVICE}"));
    } else if theirs != ours {
        return Err(format!("it is for the architecture {theirs}, and the model's is {ours}"));
    } else if header.has_key("adapter.alora.invocation_tokens") {
        return Err("it is an activated LoRA, which must be switched on in the middle of a prompt".into());
    } else if header.lookup::<f32>("adapter.lora.alpha").is_some_and(|alpha| !alpha.is_finite()) {
        return Err("its alpha is not finite".into());
    }

    let mut pairs = BTreeMap::<String, [Option<Shape>; 2]>::new();
    for TensorEntry { name, kind, shape, .. } in header.tensors() {
        let mut halves = [".lora_a", ".lora_b"].into_iter().enumerate();
        let Some((half, weights)) =
            halves.find_map(|(half, ending)| Some((half, name.strip_suffix(ending)?)))
        else {
            return Err(format!(
                "it replaces {name} outright, which llama.cpp does not apply; merge it into the model"
            ));
        };
        if !FACTOR_TYPES.contains(&kind) {
            return Err(format!("{name} is not F32, F16, BF16 or Q8_0"));
        }
        pairs.entry(weights.to_owned()).or_default()[half] = Some(shape);
    }
    if pairs.is_empty() {
        return Err("it holds no weights".into());
    }
    pairs.into_iter().try_for_each(|(name, pair)| check_pair(&name, pair, &model.contents().shapes))
}

/// Checks that the shapes of the factors `[A, B]` fit the model's weights `name`.
fn check_pair(name: &str, pair: [Option<Shape>; 2], shapes: &HashMap<String, Shape>) -> Result<(), String> {
    let [Some(a), Some(b)] = pair else {
        return Err(format!("it has only one of the two factors for {name}"));
    };
    let Some(&[n_in, n_out, n_experts, _]) = shapes.get(name) else {
        return Err(match name {
            OUTPUT_LAYER => "it changes the output layer, which in this model is the embeddings; \
                 llama.cpp cannot apply that"
                .into(),
            _ => format!("it is for another model: this one has no {name}"),
        });
    };
    let rank = b[0];
    let (a_shape, b_shape) =
        if name == EMBEDDINGS { ([rank, n_out], [rank, n_in]) } else { ([n_in, rank], [rank, n_out]) };
    if rank == 0 || [a, b] != [a_shape, b_shape].map(|[width, height]| [width, height, n_experts, 1]) {
        Err(format!(
            "it is for another model: its factors {a:?} and {b:?} do not fit {name}, which is {:?}",
            shapes[name]
        ))
    } else if name == EMBEDDINGS && !shapes.contains_key(OUTPUT_LAYER) {
        Err("it changes embeddings that are this model's output layer too, which llama.cpp cannot apply"
            .into())
    } else {
        Ok(())
    }
}

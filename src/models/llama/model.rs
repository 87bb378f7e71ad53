//! A GGUF model's weights, vocabulary and metadata.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use ggml_sys as sys;
use parking_lot::{Mutex, RwLock};

use super::screen::SharedSketch;
use super::tokenizer::Vocab;
use super::{ModelParams, TokenizeFlags, header};
use crate::files::{at, c_path, fingerprint};
use crate::graph::rpc;
use crate::{Device, Error, Result, Token, Vocabulary};

/// A model loaded by llama.cpp. Cheap to clone, and shared freely among threads and contexts.
///
/// The weights stay loaded as long as a clone, a context or the model's [`Vocabulary`] is alive.
#[derive(Clone)]
pub struct Model(Arc<LoadedModel>);

struct LoadedModel {
    id: u64,
    weights: Arc<OwnedModel>,
    path: PathBuf,
    sketch: SharedSketch,
    vocab: Vocab,
    vocabulary: Vocabulary,
    suppressed: Vec<Token>,
    metadata: BTreeMap<String, String>,
    contents: header::Contents,
    loads_mtp: bool,
    /// The shards stay open, so that the fingerprint is of what was loaded even if they are replaced.
    files: Mutex<Vec<File>>,
    fingerprint: OnceLock<blake3::Hash>,
    adapter_list: RwLock<()>,
}

impl Model {
    /// Loads a GGUF file, onto the local GPUs if there are any. For a model in shards, name the first.
    ///
    /// # Errors
    /// As for [`load_with`](Self::load_with).
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(path, ModelParams::default())
    }

    /// Loads a GGUF file.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a bad option, and [`Error::Io`] if the file cannot be opened.
    /// [`Error::Model`], with the reason, if the file is damaged, does not fit, or holds an encoder,
    /// embedding or diffusion model, or if the progress callback cancels.
    pub fn load_with(path: impl AsRef<Path>, params: ModelParams) -> Result<Self> {
        let path = path.as_ref();
        let _span = tracing::info_span!("load_model", path = %path.display()).entered();
        let fail = |reason| Error::Model { path: path.into(), reason };

        Device::try_cpu()?;
        let devices = params.offload_devices()?;
        devices.iter().try_for_each(Device::start)?;
        let contents = header::Contents::read(path)?;
        let name = c_path(path);

        let remote = devices.iter().any(Device::is_remote);
        let _lock = remote.then(rpc::lock);
        let (weights, cancelled) = params.with_raw(&devices, |params| {
            // SAFETY: `name` is a C string, `params` is valid during the call, and only the model is made.
            let raw = unsafe { super::create(|| sys::llama_model_load_from_file(name.as_ptr(), params)) };
            // Loading frees buffers, whether or not it succeeds, so an RPC server must not replay a graph it has kept.
            rpc::forget_graphs(&devices);
            raw.map(|raw| Arc::new(OwnedModel { raw, devices: devices.clone() }))
        })?;
        if cancelled {
            return Err(fail("loading was cancelled".into()));
        }
        let weights = weights.map_err(fail)?;
        weights.check_generates().map_err(fail)?;

        let read = || {
            let metadata = weights.metadata();
            let vocab = Vocab::new(weights.clone(), metadata.get("tokenizer.ggml.pre").map(String::as_str));
            (vocab.vocabulary(), vocab.suppressed(), vocab, metadata)
        };
        // SAFETY: the model is only read, and is dropped if that fails.
        let (vocabulary, suppressed, vocab, metadata) = unsafe { sys::catch_assertions(read) }
            .map_err(|exception| fail(format!("its vocabulary is damaged: {exception}")))?;
        let (sketch, path) = (SharedSketch::new(&contents.shards)?, path.into());
        let loads_mtp = params.load_mtp;
        let files = contents
            .shards
            .iter()
            .map(|shard| File::open(shard).map_err(at(shard)))
            .collect::<Result<_>>()?;
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Ok(Self(Arc::new(LoadedModel {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            weights,
            path,
            sketch,
            vocab,
            vocabulary,
            suppressed,
            metadata,
            contents,
            loads_mtp,
            files: Mutex::new(files),
            fingerprint: OnceLock::new(),
            adapter_list: RwLock::default(),
        })))
    }

    /// The tokens of a plain prompt, after the start token if the model wants one.
    ///
    /// The name of a control token is ordinary text here, so `text` may come from anyone.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the vocabulary cannot spell the text, or it has over 1 MiB without a break.
    pub fn tokenize(&self, text: &str) -> Result<Vec<Token>> {
        self.tokenize_with(text, TokenizeFlags::ADD_SPECIAL)
    }

    /// The tokens of `text`, as `llama_tokenize` gives them.
    ///
    /// The one difference is in markers such as gpt-oss's `<|start|>`, which llama.cpp makes ordinary tokens
    /// so that they show in the output. Here, only [`TokenizeFlags::PARSE_SPECIAL`] turns text into them.
    ///
    /// A SentencePiece model puts a space before the text. To continue a text, use
    /// [`Vocabulary::tokenize`].
    ///
    /// # Errors
    /// [`Error::Invalid`] if the vocabulary cannot spell the text, or it has over 1 MiB without a break.
    pub fn tokenize_with(&self, text: &str, flags: TokenizeFlags) -> Result<Vec<Token>> {
        let LoadedModel { vocab, vocabulary, .. } = &*self.0;
        let tokens = vocab.tokenize(text, flags)?;
        if flags.contains(TokenizeFlags::PARSE_SPECIAL) || !text.contains("<|") {
            return Ok(tokens);
        }
        // Each marker that llama.cpp read out of the text is spelt in ordinary tokens instead.
        let mut spelt = Vec::with_capacity(tokens.len());
        // The first token may be a start token that was added, and not read.
        for (i, token) in tokens.into_iter().enumerate() {
            let is_added = i == 0 && flags.contains(TokenizeFlags::ADD_SPECIAL) && vocab.adds(token);
            match vocabulary.bytes(token).filter(|_| vocab.is_marker(token) && !is_added) {
                Some(name) => spelt.extend(vocabulary.tokenize(name)?),
                None => spelt.push(token),
            }
        }
        Ok(spelt)
    }

    /// The prompt that asks for the text between `prefix` and `suffix`, with the model's own markers for filling in
    /// the middle. Both are ordinary text, so they may come from anyone.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if the model has no such markers, and as for [`tokenize`](Self::tokenize).
    pub fn infill_prompt(&self, prefix: &str, suffix: &str) -> Result<Vec<Token>> {
        let vocabulary = self.vocabulary();
        let markers = vocabulary.infill_markers().ok_or(Error::Unsupported(
            "the model has no markers for filling in the middle; it takes a code model that was trained for that",
        ))?;
        let mut prompt = Vec::from_iter(self.bos_token().filter(|&token| self.0.vocab.adds(token)));
        let prefix = self.tokenize_with(prefix, TokenizeFlags::empty())?;
        for (marker, tokens) in [(markers.prefix, prefix), (markers.suffix, vocabulary.tokenize(suffix)?)] {
            prompt.push(marker);
            for token in tokens {
                // If the file declares its markers to be ordinary text, one in the input is spelt byte by byte.
                let name = vocabulary.bytes(token).filter(|_| vocabulary.marks_infill(token));
                let Some(name) = name else {
                    prompt.push(token);
                    continue;
                };
                for byte in name {
                    prompt.extend(vocabulary.tokenize([*byte])?);
                }
            }
        }
        prompt.push(markers.middle);
        Ok(prompt)
    }

    /// Each token's bytes and kind.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.0.vocabulary
    }

    /// The model's start-of-text token, if it has one.
    pub fn bos_token(&self) -> Option<Token> {
        self.0.vocab.bos()
    }

    /// The model's end-of-text token, if it has one. [`Vocabulary::end_tokens`] lists every end token.
    pub fn eos_token(&self) -> Option<Token> {
        self.0.vocab.eos()
    }

    /// The tokens that the file says must not be generated. A context never draws them.
    pub fn suppressed_tokens(&self) -> &[Token] {
        &self.0.suppressed
    }

    /// A value of the GGUF header, such as `general.name`, as text. Arrays are not kept.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.0.metadata.get(key).map(String::as_str)
    }

    /// Every key that [`metadata`](Self::metadata) knows, in order.
    pub fn metadata_keys(&self) -> impl Iterator<Item = &str> {
        self.0.metadata.keys().map(String::as_str)
    }

    /// The Jinja source of the model's chat template, if it has one.
    pub fn chat_template(&self) -> Option<&str> {
        self.metadata("tokenizer.chat_template")
    }

    /// The context length that the model was trained for.
    pub fn n_ctx_train(&self) -> usize {
        // SAFETY: the model is valid.
        unsafe { sys::llama_model_n_ctx_train(self.raw()) }.try_into().unwrap_or(0)
    }

    /// The devices that layers are offloaded to. Empty if the model runs on the CPU alone.
    pub fn devices(&self) -> &[Device] {
        &self.0.weights.devices
    }

    /// The file that the model was loaded from.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// llama.cpp's model, for calls that this crate does not wrap.
    ///
    /// # Safety
    /// The pointer is valid while `self` is. Do not free or change the model. If it is on a remote
    /// device, compute with it only while no other thread uses a remote device.
    pub unsafe fn as_raw(&self) -> *mut sys::llama_model {
        self.raw()
    }

    /// Whether only a template may write `token`: a control token, or a marker that shows as text.
    #[cfg(feature = "chat")]
    pub(crate) fn is_reserved(&self, token: Token) -> bool {
        self.vocabulary().kind(token) != Some(crate::TokenKind::Text) || self.0.vocab.is_marker(token)
    }

    pub(super) fn raw(&self) -> *mut sys::llama_model {
        self.0.weights.raw()
    }

    /// A number that no other model in this process has.
    pub(super) fn id(&self) -> u64 {
        self.0.id
    }

    /// Identifies the weights, across processes.
    pub(super) fn fingerprint(&self) -> Result<blake3::Hash> {
        if let Some(known) = self.0.fingerprint.get() {
            return Ok(*known);
        }
        let read = fingerprint(&mut self.0.files.lock()).map_err(at(self.path()))?;
        Ok(*self.0.fingerprint.get_or_init(|| read))
    }

    /// Guards llama.cpp's list of the model's adapters, which a context reads whenever it reserves. It is taken after
    /// the RPC lock.
    pub(super) fn adapter_list(&self) -> &RwLock<()> {
        &self.0.adapter_list
    }

    pub(super) fn contents(&self) -> &header::Contents {
        &self.0.contents
    }

    /// Whether loading was asked to include multi-token-prediction layers. The model may have none.
    pub(super) fn loads_mtp(&self) -> bool {
        self.0.loads_mtp
    }

    /// The low-bit copy of the output layer, which the screens of all contexts share.
    pub(super) fn sketch(&self) -> &SharedSketch {
        &self.0.sketch
    }

    /// The size of all weights.
    pub(super) fn n_bytes(&self) -> usize {
        // SAFETY: the model is valid.
        unsafe { sys::llama_model_size(self.raw()) as usize }
    }

    /// A value of the header's section for the architecture.
    pub(super) fn hyperparameter(&self, name: &str) -> Option<&str> {
        self.metadata(&format!("{}.{name}", self.metadata("general.architecture")?))
    }

    /// Takes the RPC lock if the model is on a remote device.
    pub(super) fn lock(&self) -> Option<rpc::Guard> {
        self.0.weights.lock()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("path", &self.path()).field("devices", &self.devices()).finish()
    }
}

/// Owns a `llama_model`.
pub(super) struct OwnedModel {
    raw: NonNull<sys::llama_model>,
    devices: Vec<Device>,
}

// SAFETY: llama.cpp only reads a loaded model, and shares it among contexts on any threads.
unsafe impl Send for OwnedModel {}
// SAFETY: as above.
unsafe impl Sync for OwnedModel {}

impl OwnedModel {
    pub(super) fn raw(&self) -> *mut sys::llama_model {
        self.raw.as_ptr()
    }

    fn lock(&self) -> Option<rpc::Guard> {
        self.devices.iter().any(Device::is_remote).then(rpc::lock)
    }

    fn check_generates(&self) -> Result<(), String> {
        let model = self.raw();
        // SAFETY: the model is valid, and owns its vocabulary.
        let reason = unsafe {
            if sys::llama_model_has_encoder(model) || !sys::llama_model_has_decoder(model) {
                header::HAS_ENCODER
            } else if sys::llama_model_is_diffusion(model) {
                "it is a diffusion model, which does not generate token by token"
            } else if sys::llama_vocab_type(sys::llama_model_get_vocab(model)) == sys::LLAMA_VOCAB_TYPE_NONE {
                "it has no tokenizer"
            } else {
                return Ok(());
            }
        };
        Err(reason.into())
    }

    fn metadata(&self) -> BTreeMap<String, String> {
        let model = self.raw();
        // SAFETY: the model is valid, and both functions write within `size`.
        unsafe {
            let entry = |index| {
                let key = text(|buffer, size| sys::llama_model_meta_key_by_index(model, index, buffer, size));
                (key, text(|buffer, size| sys::llama_model_meta_val_str_by_index(model, index, buffer, size)))
            };
            (0..sys::llama_model_meta_count(model)).map(entry).collect()
        }
    }
}

impl Drop for OwnedModel {
    fn drop(&mut self) {
        let _lock = self.lock();
        // SAFETY: the model is ours, and every context holds a reference to it.
        unsafe { sys::llama_model_free(self.raw()) };
        rpc::forget_graphs(&self.devices);
    }
}

/// The text that `write`, which behaves like `snprintf`, produces.
fn text(write: impl Fn(*mut c_char, usize) -> i32) -> String {
    let len = usize::try_from(write(std::ptr::null_mut(), 0)).unwrap_or(0);
    let mut bytes = vec![0u8; len + 1];
    write(bytes.as_mut_ptr().cast(), bytes.len());
    String::from_utf8_lossy(&bytes[..len]).into_owned()
}

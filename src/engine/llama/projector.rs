//! The encoder that turns images into embeddings, through llama.cpp's mtmd.

use std::collections::VecDeque;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fmt, slice};

use blake3::Hash;
use ggml_sys as sys;
use parking_lot::Mutex;

use super::header::{self, Header};
use super::{Model, reason, thrown};
use crate::error::within;
use crate::files::{at, fingerprint};
use crate::graph::log::capture_errors;
use crate::prompt::{Placeholder, Span, SpanShape};
use crate::{ContextParams, Device, Error, Image, ImageError, Prompt, Result, Token};

/// Projectors whose spans depend on what comes before them in the prompt.
const UNSUPPORTED: [&str; 2] = ["deepseek4v", "hunyuanvl"];
const LACKS_MARKERS: &str = "it is for another model: this one lacks the tokens that mark an image";
/// The side of a square image that reaches any projector's limit.
const LARGE: u32 = 4096;

/// Options for [`Projector::load_with`].
#[derive(Debug, Clone)]
#[must_use]
pub struct ProjectorParams {
    device: Option<Device>,
    threads: Option<usize>,
    image_max_tokens: Option<usize>,
    n_remembered: usize,
}

impl Default for ProjectorParams {
    fn default() -> Self {
        Self { device: None, threads: None, image_max_tokens: None, n_remembered: 16 }
    }
}

impl ProjectorParams {
    /// Where images are encoded, which must be on this machine. Default: the model's first local device, or the CPU.
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// The most CPU threads. Default: as for a context.
    pub fn threads(self, n: usize) -> Self {
        Self { threads: Some(n), ..self }
    }

    /// Shrinks images to about this many embeddings, which trades detail for time: llama.cpp's `--image-max-tokens`.
    /// A model that cuts an image into tiles adds an overview to those. Default: the model's own limit.
    pub fn image_max_tokens(self, n: usize) -> Self {
        Self { image_max_tokens: Some(n), ..self }
    }

    /// How many of the latest images keep their embeddings, so that they are not encoded again. Default: 16.
    pub fn remember(self, n_images: usize) -> Self {
        Self { n_remembered: n_images, ..self }
    }
}

/// A model's encoder for images, which llama.cpp calls its `mmproj`. Cheap to clone, and shared freely among threads.
///
/// ```no_run
/// use ggml_sampler::generate::Request;
/// use ggml_sampler::{Chain, Image, Model, Projector};
///
/// let model = Model::load("model.gguf")?;
/// let projector = Projector::load(&model, "mmproj-model.gguf")?;
/// let prompt = projector.prompt(&Image::open("cat.jpg")?)?.then(model.tokenize("This is a picture of")?);
/// let request = Request::new(prompt, Chain::new().greedy());
/// # Ok::<(), ggml_sampler::Error>(())
/// ```
#[derive(Clone)]
pub struct Projector {
    encoder: Arc<Encoder>,
    /// Of the file and the options, which together with an image decide its embeddings.
    digest: Hash,
    /// By the image's digest, the latest last.
    remembered: Arc<Mutex<VecDeque<(Hash, Prompt)>>>,
    n_remembered: usize,
}

impl Projector {
    /// Loads a projector's GGUF file.
    ///
    /// # Errors
    /// As [`load_with`](Self::load_with).
    pub fn load(model: &Model, path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(model, path, ProjectorParams::default())
    }

    /// Loads a projector's GGUF file, and reserves its memory.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a bad option, and [`Error::Io`] if the file cannot be read. [`Error::Projector`], with
    /// the reason, if it is damaged, is for another model, or encodes no images.
    pub fn load_with(model: &Model, path: impl AsRef<Path>, params: ProjectorParams) -> Result<Self> {
        let path = path.as_ref();
        let _span = tracing::info_span!("load_projector", path = %path.display()).entered();
        let fail = |reason| Error::Projector { path: path.into(), reason };
        let file = header::open(path, fail)?;
        let kind = Header::read_whole(path).and_then(|header| kind_of(&header)).map_err(fail)?;
        let max_tokens =
            params.image_max_tokens.map(|n| within("image_max_tokens", n, 1 << 16)).transpose()?;
        let digest = digest_of(fingerprint(&mut [file]).map_err(at(path))?, max_tokens.unwrap_or(0));

        let local = || model.devices().iter().find(|device| !device.is_remote()).cloned();
        let device = params.device.or_else(local).filter(|device| !device.is_cpu());
        if let Some(device) = device.as_ref().filter(|device| device.is_remote()) {
            return Err(Error::invalid("device of the projector", device, "must be on this machine"));
        }
        device.iter().try_for_each(Device::start)?;
        let threads = params.threads.into_iter().fold(ContextParams::default(), ContextParams::threads);
        let raw_params = sys::mtmd_context_params {
            use_gpu: device.is_some(),
            device: device.as_ref().map_or(ptr::null_mut(), Device::raw),
            n_threads: threads.n_threads()? as i32,
            image_max_tokens: max_tokens.map_or(-1, |n| n as i32),
            print_timings: false,
            warmup: true,
            // SAFETY: no preconditions.
            ..unsafe { sys::mtmd_context_params_default() }
        };
        let name = header::c_path(path);
        // SAFETY: `name` is a C string, and only the context is made. The encoder keeps the model alive.
        let raw =
            unsafe { super::create(|| sys::mtmd_init_from_file(name.as_ptr(), model.raw(), raw_params)) };
        let (running, n_encoded) = Default::default();
        let encoder = Arc::new(Encoder { raw: raw.map_err(fail)?, model: model.clone(), running, n_encoded });
        let projector =
            Self { encoder, digest, remembered: Arc::default(), n_remembered: params.n_remembered };

        let largest = projector.split(digest, [LARGE; 2], None).map_err(fail)?;
        let n_tokens: usize = largest.spans.iter().map(|span| span.shape().n_tokens).sum();
        projector
            .check_pairing(&kind, largest.tokens.len() - n_tokens)
            .map_err(|reason| fail(reason.into()))?;
        match max_tokens.filter(|&n| n_tokens > 2 * n) {
            Some(n) => {
                let rule = format_args!("this projector still makes {n_tokens} embeddings of a large image");
                Err(Error::invalid("image_max_tokens", n, rule))
            }
            None => Ok(projector),
        }
    }

    /// The tokens of an image: its spans, with the markers that the model expects around and between them.
    ///
    /// This decodes and resizes the image, unless it is one of the latest. See [`Prompt::encode`] for the rest.
    ///
    /// # Errors
    /// [`Error::Image`] if the image is damaged, or this projector cannot take its size.
    pub fn prompt(&self, image: &Image) -> Result<Prompt> {
        let known = self.remembered.lock().iter().find(|(digest, _)| *digest == image.digest()).cloned();
        let prompt = match known {
            Some((_, prompt)) => prompt,
            None => {
                let digest = blake3::keyed_hash(self.digest.as_bytes(), image.digest().as_bytes());
                let pixels = image.decode()?;
                let prompt = self.split(digest, pixels.dimensions().into(), Some(&pixels));
                prompt.map_err(|reason| image.error(ImageError::Refused(reason)))?
            }
        };
        // A span that was never encoded still holds its pixels, which take far more room than embeddings.
        let is_worth_keeping = |span: &Arc<Span>| span.is_encoded() || Arc::strong_count(span) > 1;
        let mut remembered = self.remembered.lock();
        remembered
            .retain(|(digest, other)| *digest != image.digest() && other.spans.iter().all(is_worth_keeping));
        remembered.push_back((image.digest(), prompt.clone()));
        if remembered.len() > self.n_remembered {
            remembered.pop_front();
        }
        Ok(prompt)
    }

    /// How many spans it has encoded so far. An image has one, or one for each tile.
    pub fn n_encoded(&self) -> usize {
        self.encoder.n_encoded.load(Ordering::Relaxed)
    }

    #[cfg(feature = "chat")]
    pub(crate) fn is_for(&self, model: &Model) -> bool {
        self.encoder.model.id() == model.id()
    }

    /// mtmd compares nothing but the two widths, which Gemma's and Qwen's models share with many others. Their projectors
    /// put one marker on either side of an image, which another model would spell out.
    fn check_pairing(&self, kind: &str, n_markers: usize) -> Result<(), &'static str> {
        // SAFETY: the context is valid.
        let has_m_rope = unsafe { sys::mtmd_decode_use_mrope(self.encoder.raw.as_ptr()) };
        if (kind.starts_with("gemma") || kind.starts_with("qwen")) && n_markers != 2 {
            Err(LACKS_MARKERS)
        } else if kind.starts_with("qwen") && !has_m_rope {
            Err("it is for another model: this one has no M-RoPE")
        } else {
            Ok(())
        }
    }

    /// Has mtmd cut an image into markers and spans. Without pixels they can be counted, but not encoded.
    fn split(
        &self,
        digest: Hash,
        [width, height]: [u32; 2],
        pixels: Option<&[u8]>,
    ) -> Result<Prompt, String> {
        assert!(pixels.is_none_or(|pixels| pixels.len() == 3 * width as usize * height as usize));
        let (context, model) = (self.encoder.raw.as_ptr(), &self.encoder.model);
        // SAFETY: the bitmap copies as many pixels as there are. Tokenizing only reads the context, on any thread.
        let (chunks, errors) = capture_errors(|| unsafe {
            sys::catch_assertions(|| {
                let bitmap = sys::mtmd_bitmap_init(width, height, pixels.map_or(ptr::null(), <[u8]>::as_ptr));
                let bitmap = Owned(bitmap, sys::mtmd_bitmap_free);
                let chunks = Owned(sys::mtmd_input_chunks_init(), sys::mtmd_input_chunks_free);
                let part = sys::mtmd_input_part { text: ptr::null(), bitmap: bitmap.0 };
                if sys::mtmd_tokenize_from_parts(context, chunks.0, &ptr::from_ref(&part), 1, false) != 0 {
                    return None;
                }
                let copy = |i| sys::mtmd_input_chunk_copy(sys::mtmd_input_chunks_get(chunks.0, i));
                let n_chunks = sys::mtmd_input_chunks_size(chunks.0);
                Some(
                    (0..n_chunks)
                        .map(|i| Chunk(Owned(copy(i), sys::mtmd_input_chunk_free)))
                        .collect::<Vec<_>>(),
                )
            })
        });

        let mut prompt = Prompt::default();
        for chunk in chunks.map_err(|exception| exception.0)?.ok_or_else(|| reason(&errors))? {
            let Some(shape) = chunk.shape(&self.encoder) else {
                prompt.tokens.extend(chunk.markers().iter().map(|&marker| marker as Token));
                if chunk.markers().iter().any(|&marker| model.vocabulary().kind(marker as Token).is_none()) {
                    return Err(LACKS_MARKERS.into());
                }
                continue;
            };
            let placeholder = Placeholder::of(digest_of(digest, prompt.spans.len()), shape);
            prompt.tokens.extend(std::iter::repeat_n(placeholder.token, shape.n_tokens));
            let encoder = self.encoder.clone();
            let encode = Box::new(move || encoder.encode(&chunk, shape.n_tokens));
            prompt.spans.push(Arc::new(Span::new(placeholder, model.id(), encode)));
        }
        if prompt.spans.is_empty() || prompt.spans.iter().any(|span| span.shape().n_tokens == 0) {
            return Err("it makes no embeddings of an image of this size".into());
        }
        Ok(prompt)
    }
}

impl fmt::Debug for Projector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Projector").field("n_encoded", &self.n_encoded()).finish_non_exhaustive()
    }
}

/// Saved sequences hold the result, so it must never change.
fn digest_of(digest: Hash, number: usize) -> Hash {
    blake3::keyed_hash(digest.as_bytes(), &(number as u64).to_le_bytes())
}

/// The projector's type, if it is one for images that can be used.
fn kind_of(header: &Header) -> Result<String, String> {
    if header.flag("clip.has_vision_encoder") != Some(true) {
        return Err(
            "it holds no encoder for images; a projector's file is usually named mmproj-….gguf".into()
        );
    }
    let kind = header.string("clip.projector_type").or(header.string("clip.vision.projector_type"));
    let kind = kind.unwrap_or_default().to_string_lossy().into_owned();
    if UNSUPPORTED.contains(&&*kind) {
        Err(format!("projectors of the type {kind} are not supported"))
    } else {
        Ok(kind)
    }
}

/// Owns an `mtmd_context`.
struct Encoder {
    raw: NonNull<sys::mtmd_context>,
    model: Model,
    /// Held while the context encodes, and until its result is copied.
    running: Mutex<()>,
    n_encoded: AtomicUsize,
}

// SAFETY: the context belongs to no thread. Tokenizing only reads it, and what encoding changes is behind `running`.
unsafe impl Send for Encoder {}
// SAFETY: as above.
unsafe impl Sync for Encoder {}

impl Encoder {
    fn encode(&self, chunk: &Chunk, n_tokens: usize) -> Result<Vec<f32>> {
        let (_running, context) = (self.running.lock(), self.raw.as_ptr());
        // SAFETY: the chunk is one of this context's images, and nothing else is encoding.
        let (status, errors) =
            capture_errors(|| sys::catch(|| unsafe { sys::mtmd_encode_chunk(context, chunk.0.0) }));
        if status.map_err(thrown)? != 0 {
            return Err(Error::Backend(format!("an image could not be encoded: {}", reason(&errors))));
        }
        // SAFETY: the context now has a row for each token, and made sure that its width is the model's.
        let embeddings = unsafe {
            let width = sys::llama_model_n_embd_inp(self.model.raw()) as usize;
            slice::from_raw_parts(sys::mtmd_get_output_embd(context), n_tokens * width)
        };
        if !embeddings.iter().all(|value| value.is_finite()) {
            return Err(Error::Backend("the projector has made embeddings that are not finite".into()));
        }
        self.n_encoded.fetch_add(1, Ordering::Relaxed);
        tracing::debug!(n_tokens, "encoded a span");
        Ok(embeddings.to_vec())
    }
}

impl Drop for Encoder {
    fn drop(&mut self) {
        // SAFETY: the context is ours.
        unsafe { sys::mtmd_free(self.raw.as_ptr()) }
    }
}

/// A run of markers, or the pixels of one span.
struct Chunk(Owned<sys::mtmd_input_chunk>);

// SAFETY: a chunk is plain memory.
unsafe impl Send for Chunk {}

impl Chunk {
    /// `None` for markers.
    fn shape(&self, encoder: &Encoder) -> Option<SpanShape> {
        let (chunk, context) = (self.0.0, encoder.raw.as_ptr());
        // SAFETY: the chunk and the context are valid, and a position is asked only for a token that the image has.
        unsafe {
            let image = NonNull::new(sys::mtmd_input_chunk_get_tokens_image(chunk).cast_mut())?;
            let n_tokens = sys::mtmd_input_chunk_get_n_tokens(chunk);
            let last = n_tokens.checked_sub(1).filter(|_| sys::mtmd_decode_use_mrope(context));
            let column = |index| sys::mtmd_image_tokens_get_decoder_pos(image.as_ptr(), 0, index).x as usize;
            let is_causal = !sys::mtmd_decode_use_non_causal(context, chunk);
            Some(SpanShape { n_tokens, n_columns: last.map(|last| column(last) + 1), is_causal })
        }
    }

    fn markers(&self) -> &[sys::llama_token] {
        let mut len = 0;
        // SAFETY: the chunk is valid, and owns that many tokens.
        unsafe {
            let tokens = sys::mtmd_input_chunk_get_tokens_text(self.0.0, &mut len);
            if len == 0 { &[] } else { slice::from_raw_parts(tokens, len) }
        }
    }
}

/// One of mtmd's objects, with the function that frees it.
struct Owned<T>(*mut T, unsafe extern "C-unwind" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and this is its own function.
        unsafe { (self.1)(self.0) }
    }
}

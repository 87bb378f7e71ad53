//! Safe wrappers around mtmd, llama.cpp's library for multimodal input.

use std::path::Path;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering};

use ggml_sys as sys;
use parking_lot::Mutex;

use super::LACKS_MARKERS;
use crate::files::c_path;
use crate::graph::log::capture_errors;
use crate::models::llama::{Model, create, reason, thrown};
use crate::prompt::SpanShape;
use crate::{Device, Error, Result, Token};

/// Owns an `mtmd_context`.
pub(super) struct Encoder {
    raw: NonNull<sys::mtmd_context>,
    pub model: Model,
    /// Held while the context encodes, and until its result is copied.
    running: Mutex<()>,
    pub n_encoded: AtomicUsize,
}

// SAFETY: the context belongs to no thread. Tokenizing only reads it, and what encoding changes is behind `running`.
unsafe impl Send for Encoder {}
// SAFETY: as above.
unsafe impl Sync for Encoder {}

impl Encoder {
    /// Loads a projector onto `device`, or onto the CPU if there is none. The error is mtmd's reason.
    pub(super) fn load(
        model: &Model,
        path: &Path,
        device: Option<&Device>,
        n_threads: usize,
        max_tokens: Option<usize>,
    ) -> Result<Self, String> {
        let params = sys::mtmd_context_params {
            use_gpu: device.is_some(),
            device: device.map_or(ptr::null_mut(), Device::raw),
            n_threads: n_threads as i32,
            image_max_tokens: max_tokens.map_or(-1, |n| n as i32),
            print_timings: false,
            warmup: true,
            // SAFETY: no preconditions.
            ..unsafe { sys::mtmd_context_params_default() }
        };
        let name = c_path(path);
        // SAFETY: `name` is a C string, and only the context is made. The encoder keeps the model alive.
        let raw = unsafe { create(|| sys::mtmd_init_from_file(name.as_ptr(), model.raw(), params)) }?;
        Ok(Self { raw, model: model.clone(), running: Mutex::default(), n_encoded: AtomicUsize::new(0) })
    }

    pub(super) fn has_m_rope(&self) -> bool {
        // SAFETY: the context is valid.
        unsafe { sys::mtmd_decode_use_mrope(self.raw.as_ptr()) }
    }

    /// Has mtmd cut an image into markers and spans. `pixels` are RGB bytes. Without them the chunks can be measured,
    /// but not encoded.
    pub(super) fn split(
        &self,
        [width, height]: [u32; 2],
        pixels: Option<&[u8]>,
    ) -> Result<Vec<Chunk>, String> {
        assert!(pixels.is_none_or(|pixels| pixels.len() == 3 * width as usize * height as usize));
        // SAFETY: the bitmap copies as many pixels as there are. Tokenizing only reads the context, on any thread.
        let (chunks, errors) = capture_errors(|| unsafe {
            sys::catch_assertions(|| {
                let bitmap = sys::mtmd_bitmap_init(width, height, pixels.map_or(ptr::null(), <[u8]>::as_ptr));
                let bitmap = Owned { raw: bitmap, free: sys::mtmd_bitmap_free };
                let chunks = Owned { raw: sys::mtmd_input_chunks_init(), free: sys::mtmd_input_chunks_free };
                let part = sys::mtmd_input_part { text: ptr::null(), bitmap: bitmap.raw };
                let parts = &ptr::from_ref(&part);
                if sys::mtmd_tokenize_from_parts(self.raw.as_ptr(), chunks.raw, parts, 1, false) != 0 {
                    return None;
                }
                let copy = |i| {
                    let raw = sys::mtmd_input_chunk_copy(sys::mtmd_input_chunks_get(chunks.raw, i));
                    Chunk(Owned { raw, free: sys::mtmd_input_chunk_free })
                };
                let n_chunks = sys::mtmd_input_chunks_size(chunks.raw);
                Some((0..n_chunks).map(copy).collect::<Vec<_>>())
            })
        });
        let chunks = chunks.map_err(|exception| exception.0)?.ok_or_else(|| reason(&errors))?;
        let is_unknown = |&marker: &sys::llama_token| self.model.vocabulary().kind(marker as Token).is_none();
        if chunks.iter().flat_map(Chunk::markers).any(is_unknown) {
            return Err(LACKS_MARKERS.into());
        }
        match chunks.iter().filter_map(|chunk| chunk.shape(self)).map(|shape| shape.n_tokens).min() {
            Some(1..) => Ok(chunks),
            _ => Err("it makes no embeddings of an image of this size".into()),
        }
    }

    /// The embeddings of a span's chunk, which has `n_tokens` tokens.
    pub(super) fn encode(&self, chunk: &Chunk, n_tokens: usize) -> Result<Vec<f32>> {
        let (_running, context) = (self.running.lock(), self.raw.as_ptr());
        // SAFETY: the chunk is one of this context's images, and nothing else is encoding.
        let (status, errors) =
            capture_errors(|| sys::catch(|| unsafe { sys::mtmd_encode_chunk(context, chunk.0.raw) }));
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
pub(super) struct Chunk(Owned<sys::mtmd_input_chunk>);

// SAFETY: a chunk is plain memory.
unsafe impl Send for Chunk {}

impl Chunk {
    /// The shape of the chunk's span. `None` if the chunk holds markers.
    pub(super) fn shape(&self, encoder: &Encoder) -> Option<SpanShape> {
        let (chunk, context) = (self.0.raw, encoder.raw.as_ptr());
        // SAFETY: the chunk and the context are valid, and a position is asked only for a token that the image has.
        unsafe {
            let image = NonNull::new(sys::mtmd_input_chunk_get_tokens_image(chunk).cast_mut())?;
            let n_tokens = sys::mtmd_input_chunk_get_n_tokens(chunk);
            let last = n_tokens.checked_sub(1).filter(|_| encoder.has_m_rope());
            let column = |index| sys::mtmd_image_tokens_get_decoder_pos(image.as_ptr(), 0, index).x as usize;
            let is_causal = !sys::mtmd_decode_use_non_causal(context, chunk);
            Some(SpanShape { n_tokens, n_columns: last.map(|last| column(last) + 1), is_causal })
        }
    }

    /// The chunk's marker tokens. There are none if it holds a span.
    pub(super) fn markers(&self) -> &[sys::llama_token] {
        let mut len = 0;
        // SAFETY: the chunk is valid, and owns that many tokens.
        unsafe {
            let tokens = sys::mtmd_input_chunk_get_tokens_text(self.0.raw, &mut len);
            if len == 0 { &[] } else { slice::from_raw_parts(tokens, len) }
        }
    }
}

/// One of mtmd's objects, with the function that frees it.
struct Owned<T> {
    raw: *mut T,
    free: unsafe extern "C-unwind" fn(*mut T),
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and this is its own function.
        unsafe { (self.free)(self.raw) }
    }
}

//! Tokens and embeddings, in the form that llama.cpp decodes.

use std::ptr::NonNull;

use ggml_sys as sys;

use crate::{Error, Result, StepToken};

/// Owns a `llama_batch_ext`, which is kept from one pass to the next.
pub(super) struct RawBatch(NonNull<sys::llama_batch_ext>);

impl RawBatch {
    /// # Safety
    /// The context is valid, and outlives the batch.
    pub(super) unsafe fn new(context: *mut sys::llama_context) -> Self {
        // SAFETY: as the caller promises.
        let raw = unsafe { sys::llama_batch_ext_init(context) };
        Self(NonNull::new(raw).expect("llama.cpp allocates with `new`"))
    }

    /// Refills the batch with `tokens`, and encodes any of their images that are not encoded yet. The pointer is valid
    /// until `self` is used again.
    pub(super) fn fill<'a>(
        &mut self,
        tokens: impl Iterator<Item = StepToken<'a>>,
    ) -> Result<*mut sys::llama_batch_ext> {
        // SAFETY: the batch is valid.
        unsafe { sys::llama_batch_ext_clear(self.0.as_ptr()) };
        for token in tokens {
            let mut positions = [token.place.position; 4];
            let embedding = match token.span {
                None => token.state,
                Some(span) => {
                    let (shape, row, all) = (span.shape(), token.place.row, span.embeddings()?);
                    if let Some(n_columns) = shape.n_columns {
                        // M-RoPE gives each embedding of an image a position in time, in height and in width.
                        let time = token.place.position;
                        positions = [time, time + row / n_columns, time + row % n_columns, 0];
                    }
                    all.chunks(all.len() / shape.n_tokens).nth(row).expect("the row is within the span")
                }
            };
            let added = sys::catch(|| self.add(&token, embedding, positions.map(|n| n as i32)));
            if !added.map_err(super::thrown)? {
                return Err(Error::Backend("llama.cpp has refused a token of the batch".into()));
            }
        }
        Ok(self.0.as_ptr())
    }

    /// Appends one token, with its embedding unless that is empty. Returns whether llama.cpp accepted it.
    fn add(&mut self, token: &StepToken<'_>, embedding: &[f32], positions: [sys::llama_pos; 4]) -> bool {
        let (batch, seq) = (self.0.as_ptr(), token.seqs[0] as i32);
        let row = sys::llama_embd { data: embedding.as_ptr(), n_rows: 1, n_embd: embedding.len() };
        // SAFETY: the batch is valid. llama.cpp checks each index and id, and copies the embedding and at most four
        // positions.
        unsafe {
            let index = match token.span {
                Some(_) => sys::llama_batch_ext_add(batch, seq),
                None => sys::llama_batch_ext_add_token(batch, seq, token.token as i32),
            };
            token.seqs[1..].iter().all(|&seq| sys::llama_batch_ext_add_seq(batch, index, seq as i32))
                && (embedding.is_empty() || sys::llama_batch_ext_set_embd_token(batch, index, row))
                && sys::llama_batch_ext_set_pos(batch, index, positions.as_ptr())
                && sys::llama_batch_ext_set_output_logits(batch, index, token.output.is_some())
        }
    }
}

impl Drop for RawBatch {
    fn drop(&mut self) {
        // SAFETY: the batch is ours.
        unsafe { sys::llama_batch_ext_free(self.0.as_ptr()) }
    }
}

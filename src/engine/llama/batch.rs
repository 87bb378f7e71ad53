//! Tokens in the form that `llama_decode` takes.

use std::ptr;

use ggml_sys as sys;

use crate::StepToken;

/// The arrays behind a `llama_batch`, kept from one step to the next.
#[derive(Default)]
pub(super) struct RawBatch {
    tokens: Vec<sys::llama_token>,
    positions: Vec<sys::llama_pos>,
    outputs: Vec<i8>,
    states: Vec<f32>,
    n_seqs: Vec<i32>,
    seqs: Vec<sys::llama_seq_id>,
    seq_lists: Vec<*mut sys::llama_seq_id>,
}

impl RawBatch {
    /// A batch of `tokens`, which is valid until `self` is used again.
    pub(super) fn fill<'a>(&mut self, tokens: impl Iterator<Item = StepToken<'a>>) -> sys::llama_batch {
        for array in [&mut self.tokens, &mut self.positions, &mut self.n_seqs, &mut self.seqs] {
            array.clear();
        }
        self.outputs.clear();
        self.states.clear();
        for token in tokens {
            self.tokens.push(token.token as i32);
            self.positions.push(token.position as i32);
            self.outputs.push(token.output.is_some().into());
            self.states.extend_from_slice(token.state);
            self.n_seqs.push(token.seqs.len() as i32);
            self.seqs.extend(token.seqs.iter().map(|&seq| seq as i32));
        }
        self.seq_lists.clear();
        let mut next = self.seqs.as_mut_ptr();
        for &n_seqs in &self.n_seqs {
            self.seq_lists.push(next);
            next = next.wrapping_add(n_seqs as usize);
        }
        sys::llama_batch {
            n_tokens: self.tokens.len() as i32,
            token: self.tokens.as_mut_ptr(),
            embd: if self.states.is_empty() { ptr::null_mut() } else { self.states.as_mut_ptr() },
            pos: self.positions.as_mut_ptr(),
            n_seq_id: self.n_seqs.as_mut_ptr(),
            seq_id: self.seq_lists.as_mut_ptr(),
            logits: self.outputs.as_mut_ptr(),
        }
    }
}

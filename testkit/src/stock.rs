//! llama.cpp as it comes, on a model that this crate loaded: the oracle in tests, the peer in benchmarks.

#![allow(unsafe_code)]

use std::ptr;

use ggml_sampler::{Model, Token, sys};

use crate::pool::Pool;

/// A plain `llama_context`. Each sequence's tokens are appended in order.
pub struct Stock {
    raw: *mut sys::llama_context,
    lengths: Vec<i32>,
    /// Of the last batch.
    n_outputs: usize,
    samplers: Vec<Option<Sampler>>,
    _threads: Pool,
    model: Model,
}

/// Options with a unified cache, and one output for each sequence.
pub fn params(n_ctx: u32, n_seq_max: u32, threads: i32) -> sys::llama_context_params {
    sys::llama_context_params {
        n_ctx,
        n_seq_max,
        n_outputs_max: n_seq_max,
        n_threads: threads,
        n_threads_batch: threads,
        kv_unified: true,
        // SAFETY: no preconditions.
        ..unsafe { sys::llama_context_default_params() }
    }
}

impl Stock {
    pub fn new(model: &Model, params: sys::llama_context_params) -> Self {
        let threads = Pool::new(params.n_threads as usize, false);
        // SAFETY: the model outlives the context, and so does the pool.
        let raw = unsafe {
            let raw = sys::llama_init_from_model(model.as_raw(), params);
            assert!(!raw.is_null(), "llama.cpp refused the options");
            sys::llama_attach_threadpool(raw, threads.raw, threads.raw);
            raw
        };
        let samplers = (0..params.n_seq_max).map(|_| None).collect();
        Self {
            raw,
            lengths: vec![0; params.n_seq_max as usize],
            n_outputs: 0,
            samplers,
            _threads: threads,
            model: model.clone(),
        }
    }

    /// Decodes `tokens` in `seq`, with an output after each of the last `n_outputs`.
    pub fn decode(&mut self, seq: usize, tokens: &[Token], n_outputs: usize) {
        self.run(tokens, |_| seq, n_outputs);
    }

    /// Decodes one token in each sequence from 0 on, with an output after each.
    pub fn step(&mut self, tokens: &[Token]) {
        self.run(tokens, |index| index, tokens.len());
    }

    fn run(&mut self, tokens: &[Token], seq_of: impl Fn(usize) -> usize, n_outputs: usize) {
        let n = tokens.len();
        self.n_outputs = n_outputs.min(n);
        let mut ids: Vec<_> = tokens.iter().map(|&token| token as i32).collect();
        let mut positions = Vec::with_capacity(n);
        for seq in (0..n).map(&seq_of) {
            positions.push(self.lengths[seq]);
            self.lengths[seq] += 1;
        }
        let mut outputs: Vec<_> = (0..n).map(|index| i8::from(index + n_outputs >= n)).collect();
        let mut seq_ids: Vec<_> = (0..n).map(|index| seq_of(index) as i32).collect();
        let (mut n_seqs, mut seqs) = (vec![1; n], Vec::from_iter(seq_ids.iter_mut().map(ptr::from_mut)));
        let batch = sys::llama_batch {
            n_tokens: n as i32,
            token: ids.as_mut_ptr(),
            embd: ptr::null_mut(),
            pos: positions.as_mut_ptr(),
            n_seq_id: n_seqs.as_mut_ptr(),
            seq_id: seqs.as_mut_ptr(),
            logits: outputs.as_mut_ptr(),
        };
        // SAFETY: the arrays hold `n` entries each.
        assert_eq!(unsafe { sys::llama_decode(self.raw, batch) }, 0);
    }

    /// Has mtmd's own helper encode an image with the projector in `path`, and decode it in `seq`.
    pub fn decode_image(
        &mut self,
        seq: usize,
        path: &std::path::Path,
        [width, height]: [u32; 2],
        pixels: &[u8],
    ) {
        unsafe extern "C" {
            fn mtmd_helper_eval_chunks(
                projector: *mut sys::mtmd_context,
                context: *mut sys::llama_context,
                chunks: *const sys::mtmd_input_chunks,
                position: i32,
                seq: i32,
                n_batch: i32,
                has_output: bool,
                next_position: *mut i32,
            ) -> i32;
        }
        assert_eq!(pixels.len() as u32, 3 * width * height);
        let (path, position) =
            (std::ffi::CString::new(path.to_str().unwrap()).unwrap(), &mut self.lengths[seq]);
        // SAFETY: each object is valid until it is freed here, and the bitmap has all its pixels.
        unsafe {
            let params = sys::mtmd_context_params {
                use_gpu: false,
                n_threads: 1,
                ..sys::mtmd_context_params_default()
            };
            let projector = sys::mtmd_init_from_file(path.as_ptr(), self.model.as_raw(), params);
            assert!(!projector.is_null());
            let (bitmap, chunks) =
                (sys::mtmd_bitmap_init(width, height, pixels.as_ptr()), sys::mtmd_input_chunks_init());
            let part = sys::mtmd_input_part { text: ptr::null(), bitmap };
            assert_eq!(sys::mtmd_tokenize_from_parts(projector, chunks, &ptr::from_ref(&part), 1, false), 0);
            assert_eq!(
                mtmd_helper_eval_chunks(
                    projector, self.raw, chunks, *position, seq as i32, 256, false, position
                ),
                0
            );
            sys::mtmd_input_chunks_free(chunks);
            sys::mtmd_bitmap_free(bitmap);
            sys::mtmd_free(projector);
        }
    }

    pub fn clear(&mut self, seq: usize) {
        // SAFETY: the context is valid.
        assert!(unsafe { sys::llama_memory_seq_rm(sys::llama_get_memory(self.raw), seq as i32, -1, -1) });
        self.lengths[seq] = 0;
    }

    /// The logits after the last batch's last token.
    pub fn logits(&mut self) -> &[f32] {
        // SAFETY: the context owns a row of this width, until it decodes again.
        unsafe {
            let row = sys::llama_get_logits_ith(self.raw, -1);
            assert!(!row.is_null(), "the batch had no output");
            std::slice::from_raw_parts(row, self.model.vocabulary().n_tokens())
        }
    }

    /// The logits after each token of a [`step`](Self::step), back to back.
    pub fn all_logits(&mut self) -> &[f32] {
        self.rows(self.lengths.len())
    }

    /// The logits of the last batch's first `n` outputs, back to back.
    pub fn rows(&mut self, n: usize) -> &[f32] {
        assert!(n <= self.n_outputs);
        // SAFETY: the context owns a row for each output, until it decodes again.
        unsafe {
            std::slice::from_raw_parts(
                sys::llama_get_logits(self.raw),
                n * self.model.vocabulary().n_tokens(),
            )
        }
    }

    pub fn wait(&mut self) {
        // SAFETY: the context is valid.
        unsafe { sys::llama_synchronize(self.raw) }
    }

    /// Samples after the last batch's last token, on the host.
    pub fn sample(&mut self, sampler: &mut Sampler) -> Token {
        self.sample_at(-1, sampler)
    }

    /// Samples after the last batch's token `index`, on the host.
    pub fn sample_at(&mut self, index: i32, sampler: &mut Sampler) -> Token {
        // SAFETY: both are valid.
        unsafe { sys::llama_sampler_sample(sampler.0, self.raw, index) as Token }
    }

    /// Puts `sampler` into the graph for `seq`: `llama_set_sampler`.
    pub fn set_sampler(&mut self, seq: usize, sampler: Sampler) {
        // SAFETY: the chain is fresh, and is kept until it is replaced.
        assert!(unsafe { sys::llama_set_sampler(self.raw, seq as i32, sampler.0) });
        self.samplers[seq] = Some(sampler);
    }

    /// What the graph's sampler drew after the last batch's last token.
    pub fn sampled(&mut self) -> Token {
        self.sampled_at(-1)
    }

    /// What the graph's sampler drew after the last batch's token `index`.
    pub fn sampled_at(&mut self, index: i32) -> Token {
        // SAFETY: the context is valid.
        unsafe { sys::llama_get_sampled_token_ith(self.raw, index) }
            .try_into()
            .expect("the graph drew no token")
    }
}

impl Drop for Stock {
    fn drop(&mut self) {
        // SAFETY: both are ours, and the context goes first.
        unsafe { sys::llama_free(self.raw) }
    }
}

/// A chain of llama.cpp's own samplers.
pub struct Sampler(*mut sys::llama_sampler);

impl Sampler {
    pub fn greedy() -> Self {
        // SAFETY: no preconditions.
        Self::chain(unsafe { [sys::llama_sampler_init_greedy()] })
    }

    /// In a graph, it samples nothing and keeps the logits from being copied: what is left is the model.
    pub fn nothing() -> Self {
        unsafe extern "C-unwind" fn init(
            _: *mut sys::llama_sampler,
            _: sys::ggml_backend_buffer_type_t,
            _: u32,
        ) -> bool {
            true
        }
        unsafe extern "C-unwind" fn apply(
            _: *mut sys::llama_sampler,
            _: *mut sys::ggml_context,
            _: *mut sys::ggml_cgraph,
            data: *mut sys::llama_sampler_data,
        ) {
            // SAFETY: llama.cpp passes the row's data.
            unsafe { (*data).logits = ptr::null_mut() }
        }
        static INTERFACE: sys::llama_sampler_i = sys::llama_sampler_i {
            backend_init: Some(init),
            backend_apply: Some(apply),
            // SAFETY: every other method is optional.
            ..unsafe { std::mem::zeroed() }
        };
        // SAFETY: llama.cpp only reads the interface.
        Self::chain([unsafe {
            sys::llama_sampler_init(ptr::from_ref(&INTERFACE).cast_mut(), ptr::null_mut())
        }])
    }

    /// Top-k 40, top-p 0.95, min-p 0.05, temperature and a draw.
    pub fn usual(temperature: f32, seed: u32) -> Self {
        // SAFETY: no preconditions.
        Self::chain(unsafe {
            [
                sys::llama_sampler_init_top_k(40),
                sys::llama_sampler_init_top_p(0.95, 0),
                sys::llama_sampler_init_min_p(0.05, 0),
                sys::llama_sampler_init_temp(temperature),
                sys::llama_sampler_init_dist(seed),
            ]
        })
    }

    fn chain<const N: usize>(samplers: [*mut sys::llama_sampler; N]) -> Self {
        // SAFETY: the samplers are fresh, and the chain takes them over.
        unsafe {
            let chain = sys::llama_sampler_chain_init(sys::llama_sampler_chain_default_params());
            samplers.into_iter().for_each(|sampler| sys::llama_sampler_chain_add(chain, sampler));
            Self(chain)
        }
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        // SAFETY: the chain is ours.
        unsafe { sys::llama_sampler_free(self.0) }
    }
}

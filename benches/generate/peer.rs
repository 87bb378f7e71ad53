//! llama.cpp's own loop: `llama_decode`, then its samplers on the host, with a threadpool.

#![allow(unsafe_code)]

use std::ffi::CString;

use ggml_sampler::{Model, Token};
use ggml_sys as sys;
use testkit::pool::Pool;

use crate::Result;
use crate::race::Runner;
use crate::workload::{N_CTX, Sampling, threads};

struct Sequence {
    chain: *mut sys::llama_sampler,
    pending: Vec<Token>,
    position: i32,
    n_left: usize,
}

/// One generation of several sequences.
pub struct Peer {
    model: Model,
    ctx: *mut sys::llama_context,
    _pool: Pool,
    batch: sys::llama_batch,
    sequences: Vec<Sequence>,
    /// Null, or the grammar of the only sequence, which then stops at an end token.
    grammar: *mut sys::llama_sampler,
    candidates: Vec<sys::llama_token_data>,
}

impl Peer {
    pub fn new(
        model: &Model,
        prompts: &[Vec<Token>],
        sampling: Sampling,
        max_tokens: usize,
        seed: u32,
        gbnf: Option<&str>,
    ) -> Result<Self> {
        assert!(
            prompts.iter().map(Vec::len).sum::<usize>() <= N_CTX && (gbnf.is_none() || prompts.len() == 1)
        );
        let gbnf = gbnf.map(CString::new).transpose()?;
        // SAFETY: the model outlives all that is made from it, and the strings outlive the call.
        unsafe {
            let mut params = sys::llama_context_default_params();
            (params.n_ctx, params.n_seq_max, params.kv_unified) = (N_CTX as u32, prompts.len() as u32, true);
            (params.n_threads, params.n_threads_batch) = (threads() as i32, threads() as i32);
            let ctx = sys::llama_init_from_model(model.as_raw(), params);
            let pool = Pool::new(threads(), false);
            let vocab = sys::llama_model_get_vocab(model.as_raw());
            let grammar =
                gbnf.map(|text| sys::llama_sampler_init_grammar(vocab, text.as_ptr(), c"root".as_ptr()));
            if ctx.is_null() || grammar.is_some_and(|grammar| grammar.is_null()) {
                return Err("llama.cpp could not start".into());
            }
            sys::llama_attach_threadpool(ctx, pool.raw, pool.raw);
            let sequence = |(seed, prompt): (u32, &Vec<Token>)| {
                let chain = sys::llama_sampler_chain_init(sys::llama_sampler_chain_default_params());
                let add = |sampler| sys::llama_sampler_chain_add(chain, sampler);
                if sampling == Sampling::Default {
                    add(sys::llama_sampler_init_top_k(40));
                    add(sys::llama_sampler_init_top_p(0.95, 0));
                    add(sys::llama_sampler_init_min_p(0.05, 0));
                }
                if sampling == Sampling::Greedy {
                    add(sys::llama_sampler_init_greedy());
                } else {
                    add(sys::llama_sampler_init_temp(0.8));
                    add(sys::llama_sampler_init_dist(seed));
                }
                Sequence { chain, pending: prompt.clone(), position: 0, n_left: max_tokens }
            };
            Ok(Self {
                model: model.clone(),
                ctx,
                _pool: pool,
                batch: sys::llama_batch_init(N_CTX as i32, 0, 1),
                sequences: (seed..).zip(prompts).map(sequence).collect(),
                grammar: grammar.unwrap_or(std::ptr::null_mut()),
                candidates: Vec::new(),
            })
        }
    }

    /// Samples as llama.cpp's server does, which is its faster way: it draws without the grammar, and
    /// applies that to the whole vocabulary only if it refuses the token.
    fn sample(&mut self, chain: *mut sys::llama_sampler, row: i32) -> Token {
        let apply = |samplers: &[*mut sys::llama_sampler], tokens: &mut [sys::llama_token_data]| {
            let (data, size) = (tokens.as_mut_ptr(), tokens.len());
            let mut array = sys::llama_token_data_array { data, size, selected: -1, sorted: false };
            // SAFETY: the samplers are live, and the array describes `tokens`.
            samplers.iter().for_each(|&sampler| unsafe { sys::llama_sampler_apply(sampler, &mut array) });
            tokens[array.selected.max(0) as usize]
        };
        // SAFETY: `row` is an output of the last batch, and holds one logit for each token.
        let logits = unsafe {
            std::slice::from_raw_parts(
                sys::llama_get_logits_ith(self.ctx, row),
                self.model.vocabulary().n_tokens(),
            )
        };
        let mut draw = |samplers: &[*mut sys::llama_sampler]| {
            self.candidates.clear();
            self.candidates.extend((0..).zip(logits).map(|(id, &logit)| sys::llama_token_data {
                id,
                logit,
                p: 0.0,
            }));
            apply(samplers, &mut self.candidates)
        };
        let mut drawn = draw(&[chain]);
        if !self.grammar.is_null() {
            if apply(&[self.grammar], &mut [drawn]).logit == f32::NEG_INFINITY {
                drawn = draw(&[self.grammar, chain]);
            }
            // SAFETY: the grammar is live, and allows the token.
            unsafe { sys::llama_sampler_accept(self.grammar, drawn.id) };
        }
        // SAFETY: the chain is live.
        unsafe { sys::llama_sampler_accept(chain, drawn.id) };
        drawn.id as Token
    }
}

impl Runner for Peer {
    fn step(&mut self) -> Result<Option<usize>> {
        let mut rows = Vec::new();
        let mut n = 0;
        for (seq, sequence) in self.sequences.iter_mut().enumerate().filter(|(_, s)| s.n_left > 0) {
            for (i, &token) in sequence.pending.iter().enumerate() {
                // SAFETY: the batch has room for all the prompts, with one sequence for each token.
                unsafe {
                    *self.batch.token.add(n) = token as i32;
                    *self.batch.pos.add(n) = sequence.position;
                    *self.batch.n_seq_id.add(n) = 1;
                    **self.batch.seq_id.add(n) = seq as i32;
                    *self.batch.logits.add(n) = i8::from(i + 1 == sequence.pending.len());
                }
                (n, sequence.position) = (n + 1, sequence.position + 1);
            }
            rows.push((seq, n as i32 - 1));
        }
        if rows.is_empty() {
            return Ok(None);
        }
        self.batch.n_tokens = n as i32;
        // SAFETY: the context is live, and the batch was just filled.
        if unsafe { sys::llama_decode(self.ctx, self.batch) } != 0 {
            return Err("llama_decode failed".into());
        }
        for &(seq, row) in &rows {
            let token = self.sample(self.sequences[seq].chain, row);
            let ended = !self.grammar.is_null() && self.model.vocabulary().is_end(token);
            let sequence = &mut self.sequences[seq];
            sequence.pending = vec![token];
            sequence.n_left = if ended { 0 } else { sequence.n_left - 1 };
        }
        Ok(Some(rows.len()))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // SAFETY: each was made in `new`, and is freed once. A null sampler is ignored.
        unsafe {
            self.sequences.iter().for_each(|sequence| sys::llama_sampler_free(sequence.chain));
            sys::llama_sampler_free(self.grammar);
            sys::llama_batch_free(self.batch);
            sys::llama_free(self.ctx);
        }
    }
}

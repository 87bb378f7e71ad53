//! llama.cpp, through its C interface: its host samplers, its in-graph samplers, and a recorder.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use ggml_sampler::Model;
use ggml_sampler::sys::*;
use testkit::pool::Pool;

use crate::Contender;
use crate::cases::{Case, PENALTY_WINDOW, SEED, Step};
use crate::floor::Resident;
use crate::rows::{N_ROWS, Recording};

/// One sequence's sampler chain.
struct Chain(*mut llama_sampler);

impl Chain {
    fn new(model: &Model, steps: &[Step], n_vocab: usize, seq: usize, history: &[u32]) -> Self {
        let (n_vocab, seed, window) = (n_vocab as i32, SEED + seq as u32, PENALTY_WINDOW as i32);
        // SAFETY: the chain takes over each sampler, and DRY reads the vocabulary only during its call.
        unsafe {
            let chain = Self(llama_sampler_chain_init(llama_sampler_chain_params { no_perf: true }));
            let vocabulary = llama_model_get_vocab(model.as_raw());
            for &step in steps {
                let sampler = match step {
                    Step::Penalties { repetition, frequency, presence } => {
                        llama_sampler_init_penalties(n_vocab, window, repetition, frequency, presence)
                    }
                    Step::Dry { multiplier } => llama_sampler_init_dry(
                        vocabulary,
                        multiplier,
                        1.75,
                        2,
                        history.len() as i32,
                        null_mut(),
                        0,
                    ),
                    Step::TopNSigma(n) => llama_sampler_init_top_n_sigma(n),
                    Step::TopK(k) => llama_sampler_init_top_k(k as i32),
                    Step::Typical(p) => llama_sampler_init_typical(p, 0),
                    Step::TopP(p) => llama_sampler_init_top_p(p, 0),
                    Step::MinP(p) => llama_sampler_init_min_p(p, 0),
                    Step::Xtc { probability, threshold } => {
                        llama_sampler_init_xtc(probability, threshold, 0, seed)
                    }
                    Step::Temperature(t) => llama_sampler_init_temp(t),
                    Step::DynamicTemperature { temperature, range } => {
                        llama_sampler_init_temp_ext(temperature, range, 1.0)
                    }
                    Step::Greedy => llama_sampler_init_greedy(),
                    Step::Dist => llama_sampler_init_dist(seed),
                    Step::Mirostat { tau, eta } => llama_sampler_init_mirostat(n_vocab, seed, tau, eta, 100),
                    Step::MirostatV2 { tau, eta } => llama_sampler_init_mirostat_v2(seed, tau, eta),
                    Step::AdaptiveP { target, decay } => llama_sampler_init_adaptive_p(target, decay, seed),
                };
                llama_sampler_chain_add(chain.0, sampler);
            }
            history.iter().for_each(|&token| chain.accept(token));
            chain
        }
    }

    fn per_row(model: &Model, case: &Case, history: &[u32]) -> Vec<Self> {
        (0..case.rows).map(|seq| Self::new(model, &case.steps, case.vocab, seq, history)).collect()
    }

    fn accept(&self, token: u32) {
        // SAFETY: the chain is alive.
        unsafe { llama_sampler_accept(self.0, token as i32) }
    }

    /// What `llama_sampler_sample` does with a row of logits.
    fn sample(&self, logits: &[f32], candidates: &mut [llama_token_data]) -> u32 {
        for (id, (candidate, &logit)) in candidates.iter_mut().zip(logits).enumerate() {
            *candidate = llama_token_data { id: id as i32, logit, p: 0.0 };
        }
        let (data, size) = (candidates.as_mut_ptr(), candidates.len());
        let mut array = llama_token_data_array { data, size, selected: -1, sorted: false };
        // SAFETY: the array stays within `candidates`, and the chain ends in a sampler that selects.
        let token = unsafe {
            llama_sampler_apply(self.0, &mut array);
            assert!((0..array.size as i64).contains(&array.selected));
            (*array.data.offset(array.selected as isize)).id as u32
        };
        self.accept(token);
        token
    }

    fn interface(&self) -> &llama_sampler_i {
        // SAFETY: a chain's interface is a static.
        unsafe { &*(*self.0).iface }
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        // SAFETY: the chain is ours.
        unsafe { llama_sampler_free(self.0) }
    }
}

fn candidates(n_vocab: usize) -> Vec<llama_token_data> {
    vec![llama_token_data { id: 0, logit: 0.0, p: 0.0 }; n_vocab]
}

/// The host samplers, row after row on the calling thread, as llama.cpp's own programs run them.
pub struct Host {
    chains: Vec<Chain>,
    logits: Resident,
    candidates: Vec<llama_token_data>,
    tokens: Vec<u32>,
}

impl Host {
    pub fn new(model: &Model, case: &Case, history: &[u32]) -> Self {
        Self {
            chains: Chain::per_row(model, case, history),
            logits: Resident::new(case.rows * case.vocab),
            candidates: candidates(case.vocab),
            tokens: vec![0; case.rows],
        }
    }
}

impl Contender for Host {
    fn load(&mut self, logits: &[f32]) {
        self.logits.load(logits);
    }

    fn step(&mut self) -> &[u32] {
        let rows = self.logits.logits().chunks(self.candidates.len());
        for ((chain, row), token) in self.chains.iter().zip(rows).zip(&mut self.tokens) {
            *token = chain.sample(row, &mut self.candidates);
        }
        &self.tokens
    }
}

/// The backend samplers, in one graph on a CPU backend with a threadpool.
pub struct InGraph {
    chains: Vec<Chain>,
    context: *mut ggml_context,
    graph: *mut ggml_cgraph,
    allocator: ggml_gallocr_t,
    buffer: ggml_backend_buffer_t,
    backend: ggml_backend_t,
    _threads: Pool,
    logits: *mut ggml_tensor,
    sampled: Vec<*mut ggml_tensor>,
    tokens: Vec<u32>,
}

impl InGraph {
    /// `None` if llama.cpp cannot run the whole chain in a graph.
    pub fn new(model: &Model, case: &Case, history: &[u32], threads: usize) -> Option<Self> {
        const MAX_NODES: usize = 8192;
        let chains = Chain::per_row(model, case, history);
        // SAFETY: the calls follow llama.cpp's own order: init, reset, apply, allocate. Every pointer
        // comes from ggml, and lives until `drop`.
        unsafe {
            let memory = ggml_backend_cpu_buffer_type();
            if !chains.iter().all(|chain| chain.interface().backend_init.unwrap()(chain.0, memory, 1)) {
                return None;
            }
            let mem_size = MAX_NODES * ggml_tensor_overhead() + ggml_graph_overhead_custom(MAX_NODES, false);
            let context = ggml_init(ggml_init_params { mem_size, mem_buffer: null_mut(), no_alloc: true });
            let logits = ggml_new_tensor_2d(context, GGML_TYPE_F32, case.vocab as i64, case.rows as i64);
            let buffer = ggml_backend_alloc_ctx_tensors_from_buft(context, memory);
            let graph = ggml_new_graph_custom(context, MAX_NODES, false);
            let mut sampled = Vec::new();
            for (row, chain) in chains.iter().enumerate() {
                let mut data = llama_sampler_data {
                    logits: ggml_view_1d(context, logits, case.vocab as i64, row * (*logits).nb[1]),
                    probs: null_mut(),
                    sampled: null_mut(),
                    candidates: null_mut(),
                };
                chain.interface().backend_reset.unwrap()(chain.0);
                chain.interface().backend_apply.unwrap()(chain.0, context, graph, &mut data);
                ggml_set_output(data.sampled);
                ggml_build_forward_expand(graph, data.sampled);
                sampled.push(data.sampled);
            }
            let allocator = ggml_gallocr_new(memory);
            assert!(!buffer.is_null() && ggml_gallocr_alloc_graph(allocator, graph), "out of memory");
            let threads = Pool::new(threads, true);
            let backend = threads.backend();
            let tokens = vec![0; case.rows];
            Some(Self {
                chains,
                context,
                graph,
                allocator,
                buffer,
                backend,
                _threads: threads,
                logits,
                sampled,
                tokens,
            })
        }
    }
}

impl Contender for InGraph {
    fn load(&mut self, logits: &[f32]) {
        // SAFETY: ggml checks the size against the tensor's.
        unsafe { ggml_backend_tensor_set(self.logits, logits.as_ptr().cast(), 0, size_of_val(logits)) }
    }

    fn step(&mut self) -> &[u32] {
        // SAFETY: the graph is allocated, and each sampled tensor holds one 32-bit id.
        unsafe {
            self.chains.iter().for_each(|chain| chain.interface().backend_set_input.unwrap()(chain.0));
            assert_eq!(ggml_backend_graph_compute(self.backend, self.graph), GGML_STATUS_SUCCESS);
            for ((chain, &sampled), token) in self.chains.iter().zip(&self.sampled).zip(&mut self.tokens) {
                ggml_backend_tensor_get(sampled, std::ptr::from_mut(token).cast(), 0, 4);
                chain.accept(*token);
            }
        }
        &self.tokens
    }
}

impl Drop for InGraph {
    fn drop(&mut self) {
        // SAFETY: all of these are ours, and idle.
        unsafe {
            ggml_backend_free(self.backend);
            ggml_gallocr_free(self.allocator);
            ggml_backend_buffer_free(self.buffer);
            ggml_free(self.context);
        }
    }
}

/// Lets llama.cpp continue `prompt`, and keeps the logits of every eighth token.
pub fn record(model: &Model, prompt: &[u32]) -> Recording {
    const STRIDE: usize = 8;
    let steps = [Step::TopK(40), Step::TopP(0.95), Step::MinP(0.05), Step::Temperature(0.8), Step::Dist];
    let mut recording = Recording { tokens: Vec::new(), rows: Vec::new() };
    let mut input: Vec<i32> = prompt.iter().map(|&token| token as i32).collect();
    // SAFETY: the batch borrows `input` for one call, and a row of logits is valid until the next.
    unsafe {
        let defaults = llama_context_default_params();
        let params = llama_context_params { n_ctx: 512, n_threads: 1, n_threads_batch: 1, ..defaults };
        let context = llama_init_from_model(model.as_raw(), params);
        assert!(!context.is_null(), "llama.cpp could not create a context");
        let n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model.as_raw())) as usize;
        let (chain, mut candidates) = (Chain::new(model, &steps, n_vocab, 0, &[]), candidates(n_vocab));
        for i in 0..N_ROWS * STRIDE {
            assert_eq!(llama_decode(context, llama_batch_get_one(input.as_mut_ptr(), input.len() as i32)), 0);
            let logits = std::slice::from_raw_parts(llama_get_logits_ith(context, -1), n_vocab);
            recording.rows.extend((i % STRIDE == 0).then(|| logits.to_vec()));
            let token = chain.sample(logits, &mut candidates);
            recording.tokens.push(token);
            input = vec![token as i32];
        }
        llama_free(context);
    }
    recording
}

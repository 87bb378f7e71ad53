//! The parameters that a context is created with, and the limits that result from them.

use crate::error::within;
use crate::graph::Threads;
use crate::program::{Form, MAX_ROWS, Screen};
use crate::{Error, Result, RopeParams, Unscreened};

const DEFAULT_N_CTX: usize = 4096;
const DEFAULT_N_BATCH: usize = 2048;
/// The most tokens in a context or a batch. Positions pass through F32, which holds integers exactly up to here.
pub(crate) const MAX_TOKENS: usize = 1 << 24;
/// The most threads that are started unless the caller asks for more.
const MAX_DEFAULT_THREADS: usize = 8;
const MAX_THREADS: usize = 512;

/// The element type of llama.cpp's K or V cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, non_camel_case_types)]
#[non_exhaustive]
pub enum CacheType {
    F32,
    F16,
    BF16,
    Q8_0,
    Q5_1,
    Q5_0,
    Q4_1,
    Q4_0,
    IQ4_NL,
}

/// The sizes and options of a [`Context`](crate::Context), under llama.cpp's names.
#[derive(Debug, Clone)]
#[must_use]
pub struct ContextParams {
    pub(crate) n_ctx: Option<usize>,
    pub(crate) n_batch: Option<usize>,
    pub(crate) n_seq_max: usize,
    pub(crate) n_sampling_outputs_max: Option<usize>,
    pub(crate) threads: Option<usize>,
    poll: bool,
    pub(crate) form: Form,
    pub(crate) allow_cpu_fallback: bool,
    pub(crate) screen: Screen,
    pub(crate) reproducible: bool,
    pub(crate) n_ubatch: Option<usize>,
    pub(crate) cache_type_k: Option<CacheType>,
    pub(crate) cache_type_v: Option<CacheType>,
    pub(crate) flash_attention: Option<bool>,
    pub(crate) swa_full: Option<bool>,
    pub(crate) kv_unified: Option<bool>,
    pub(crate) n_rs_seq: Option<usize>,
    pub(crate) rope: RopeParams,
}

impl Default for ContextParams {
    fn default() -> Self {
        Self {
            n_ctx: None,
            n_batch: None,
            n_seq_max: 1,
            n_sampling_outputs_max: None,
            threads: None,
            poll: true,
            form: Form::Auto,
            allow_cpu_fallback: false,
            screen: Screen::Off,
            reproducible: false,
            n_ubatch: None,
            cache_type_k: None,
            cache_type_v: None,
            flash_attention: None,
            swa_full: None,
            kv_unified: None,
            n_rs_seq: None,
            rope: RopeParams::default(),
        }
    }
}

impl ContextParams {
    /// Tokens that the cache holds. Default: 4,096.
    pub fn n_ctx(self, n: usize) -> Self {
        Self { n_ctx: Some(n), ..self }
    }

    /// The most tokens in one batch. Default: 2,048, or `n_ctx` if that is less.
    pub fn n_batch(self, n: usize) -> Self {
        Self { n_batch: Some(n), ..self }
    }

    /// The number of sequences. Default: 1.
    pub fn n_seq_max(self, n: usize) -> Self {
        Self { n_seq_max: n, ..self }
    }

    /// The most outputs in one batch, up to 512. Memory is reserved for this many.
    /// Default: one for each sequence.
    pub fn n_sampling_outputs_max(self, n: usize) -> Self {
        Self { n_sampling_outputs_max: Some(n), ..self }
    }

    /// The most CPU threads. Default: one for each processor, up to 8.
    pub fn threads(self, n: usize) -> Self {
        Self { threads: Some(n), ..self }
    }

    /// Whether idle CPU threads spin for the next batch, for some 100 ms, before they sleep. That saves
    /// waking them, but takes the processors from any other context that runs meanwhile. Default: on.
    pub fn poll(self, poll: bool) -> Self {
        Self { poll, ..self }
    }

    /// Which form of the chain is built. Default: [`Form::Auto`].
    pub fn form(self, form: Form) -> Self {
        Self { form, ..self }
    }

    /// Lets a node that the device cannot run go to the CPU, which may copy logits there.
    /// By default such a node is an error.
    pub fn allow_cpu_fallback(self, allow: bool) -> Self {
        Self { allow_cpu_fallback: allow, ..self }
    }

    /// llama.cpp on the CPU only: compute just the logits that can win. Default: [`Screen::Off`].
    pub fn screen(self, screen: Screen) -> Self {
        Self { screen, ..self }
    }

    /// llama.cpp on the CPU only: makes a token's logits depend on its own sequence alone, and not on the batch, the
    /// slot, the cache or the threads. A seed then gives the same text on this machine, whatever else is running. For a
    /// model that does not allow this, creating the context fails with [`Error::Irreproducible`]. Default: off.
    pub fn reproducible(self, on: bool) -> Self {
        Self { reproducible: on, ..self }
    }

    /// llama.cpp only: the most tokens in one forward pass.
    pub fn n_ubatch(self, n: usize) -> Self {
        Self { n_ubatch: Some(n), ..self }
    }

    /// llama.cpp only: the K cache's type. Default: F16.
    pub fn cache_type_k(self, cache_type: CacheType) -> Self {
        Self { cache_type_k: Some(cache_type), ..self }
    }

    /// llama.cpp only: the V cache's type. Default: F16.
    pub fn cache_type_v(self, cache_type: CacheType) -> Self {
        Self { cache_type_v: Some(cache_type), ..self }
    }

    /// llama.cpp only: flash attention. Default: on where the device has it.
    pub fn flash_attention(self, on: bool) -> Self {
        Self { flash_attention: Some(on), ..self }
    }

    /// llama.cpp only: keep every position in sliding-window layers, so that they can rewind.
    /// Default: on.
    pub fn swa_full(self, on: bool) -> Self {
        Self { swa_full: Some(on), ..self }
    }

    /// llama.cpp only: one cache for all sequences, which trees need. Default: on.
    pub fn kv_unified(self, on: bool) -> Self {
        Self { kv_unified: Some(on), ..self }
    }

    /// llama.cpp only: tokens that a recurrent state can rewind. An attention cache can rewind any
    /// number without it. Default: 0.
    pub fn n_rs_seq(self, n: usize) -> Self {
        Self { n_rs_seq: Some(n), ..self }
    }

    /// llama.cpp only: how rotary positions are stretched, for a longer context than the model was trained for.
    pub fn rope(self, rope: RopeParams) -> Self {
        Self { rope, ..self }
    }

    /// The sizes with their defaults filled in, for a memory that can rewind and branch.
    pub(crate) fn limits(&self, n_vocab: usize) -> Result<Limits> {
        let n_ctx = within("n_ctx", self.n_ctx.unwrap_or(DEFAULT_N_CTX), MAX_TOKENS)?;
        let n_seq_max = within("n_seq_max", self.n_seq_max, MAX_ROWS)?;
        let n_outputs = self.n_sampling_outputs_max.unwrap_or(n_seq_max);
        let n_sampling_outputs_max = within("n_sampling_outputs_max", n_outputs, MAX_ROWS)?;
        let n_batch = within("n_batch", self.n_batch.unwrap_or(n_ctx.min(DEFAULT_N_BATCH)), MAX_TOKENS)?;
        Ok(Limits {
            n_vocab,
            n_ctx,
            n_batch,
            n_seq_max,
            n_sampling_outputs_max,
            max_rewind: usize::MAX,
            can_branch: true,
        })
    }

    pub(crate) fn n_threads(&self) -> Result<usize> {
        let default = || std::thread::available_parallelism().map_or(1, |n| n.get().min(MAX_DEFAULT_THREADS));
        within("threads", self.threads.unwrap_or_else(default), MAX_THREADS)
    }

    /// Starts the threads that were asked for, but no more than `n_useful`.
    pub(crate) fn start_threads(&self, n_useful: usize) -> Result<Threads> {
        Threads::new(self.n_threads()?.min(n_useful), self.poll)
    }

    /// Refuses the options that only llama.cpp has.
    pub(crate) fn check_without_llama(&self) -> Result<()> {
        if self.screen == Screen::On {
            return Err(Error::Unscreened(Unscreened::Engine));
        }
        let options = [
            ("reproducible", self.reproducible),
            ("n_ubatch", self.n_ubatch.is_some()),
            ("cache_type_k", self.cache_type_k.is_some()),
            ("cache_type_v", self.cache_type_v.is_some()),
            ("flash_attention", self.flash_attention.is_some()),
            ("swa_full", self.swa_full.is_some()),
            ("kv_unified", self.kv_unified.is_some()),
            ("n_rs_seq", self.n_rs_seq.is_some()),
            ("rope", self.rope != RopeParams::default()),
        ];
        match options.iter().find(|(_, set)| *set) {
            Some((name, _)) => Err(Error::invalid(name, "set", "only a llama.cpp context has this option")),
            None => Ok(()),
        }
    }
}

/// What a context holds and can do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The number of tokens, without padding.
    pub n_vocab: usize,
    /// The longest that one sequence can be.
    pub n_ctx: usize,
    /// The most tokens in one batch.
    pub n_batch: usize,
    /// The number of sequences.
    pub n_seq_max: usize,
    /// The most outputs in one batch.
    pub n_sampling_outputs_max: usize,
    /// How many of the last batch's tokens a sequence can be sure to drop. `usize::MAX` means that it can be truncated
    /// to any length.
    pub max_rewind: usize,
    /// Whether a token can belong to several sequences.
    pub can_branch: bool,
}

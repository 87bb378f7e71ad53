//! Translates [`ContextParams`] to llama.cpp's parameters, and refuses each value that llama.cpp would abort on.

use std::collections::BTreeMap;
use std::fmt::Display;

use ggml_sys as sys;

use super::memory::MemoryKind;
use super::{Layers, Model, rope};
use crate::{CacheType, ContextParams, Error, Irreproducible, Limits, Result};

/// llama.cpp's `LLAMA_MAX_SEQ`.
const MAX_SEQS: usize = 256;
/// llama.cpp rounds a cache up to a multiple of this many tokens.
const CACHE_GRANULE: usize = 256;
const DEFAULT_UBATCH: usize = 512;

/// A context's checked options.
pub(super) struct ContextOptions {
    pub raw: sys::llama_context_params,
    pub limits: Limits,
    pub kind: MemoryKind,
}

impl ContextOptions {
    pub(super) fn new(model: &Model, layers: Layers, params: &ContextParams) -> Result<Self> {
        layers.check(model)?;
        let mut limits = params.limits(model.vocabulary().n_tokens())?;
        let n_seq_max = limits.n_seq_max;
        if n_seq_max > MAX_SEQS {
            return Err(Error::invalid(
                "n_seq_max",
                n_seq_max,
                format!("llama.cpp allows at most {MAX_SEQS}"),
            ));
        }
        let n_cells = limits.n_ctx.next_multiple_of(CACHE_GRANULE);
        let kind = MemoryKind::new(model, layers, params);
        if params.reproducible {
            check_reproducible(model, params, kind)?;
            check_rope_factors(model, if kind.unified { n_cells } else { n_cells / n_seq_max })?;
        }
        if !kind.unified {
            if limits.n_ctx < n_seq_max {
                let rule = format!("must be at least n_seq_max ({n_seq_max}), since kv_unified is off");
                return Err(Error::invalid("n_ctx", limits.n_ctx, rule));
            }
            limits.n_ctx /= n_seq_max;
        }
        if kind.endangers_snapshots() && n_seq_max > 1 {
            let rule = "needs kv_unified off, or a single sequence, on a model with a sliding window";
            return Err(Error::invalid("n_rs_seq", kind.n_snapshots, rule));
        }
        limits.n_batch = limits.n_batch.min(n_cells);

        // A micro-batch must hold a token of every sequence, which llama.cpp reserves for. With snapshots it must also
        // hold all the tokens that can be rewound, which llama.cpp keeps in one pass.
        let least = n_seq_max.max(if kind.n_snapshots > 0 { kind.n_snapshots.saturating_add(2) } else { 1 });
        if least > n_cells {
            return Err(Error::invalid("n_rs_seq", kind.n_snapshots, "must be at least 2 less than n_ctx"));
        }
        let most = limits.n_batch.max(least);
        let n_ubatch = params.n_ubatch.unwrap_or(DEFAULT_UBATCH.clamp(least, most));
        if !(least..=most).contains(&n_ubatch) {
            let rule =
                format!("must be from {least} (by n_seq_max and n_rs_seq) to {most} (by n_batch and n_ctx)");
            return Err(Error::invalid("n_ubatch", n_ubatch, rule));
        }
        limits.can_branch = kind.can_branch();
        limits.max_rewind = kind.max_rewind(n_ubatch);

        let type_k = ggml_type(params.cache_type_k);
        if params.flash_attention == Some(false) {
            check_key_blocks(model, type_k, params.cache_type_k)?;
        }
        let threads = params.n_threads()? as i32;
        // llama.cpp aborts unless it has an output for every sequence.
        let n_outputs = limits.n_sampling_outputs_max.max(n_seq_max) as u32;
        let mut raw = sys::llama_context_params {
            n_ctx: n_cells as u32,
            n_batch: most as u32,
            n_ubatch: n_ubatch as u32,
            n_seq_max: n_seq_max as u32,
            n_rs_seq: kind.n_snapshots as u32,
            n_outputs_max: n_outputs,
            n_outputs_max_per_seq: n_outputs,
            n_threads: threads,
            n_threads_batch: threads,
            ctx_type: match layers {
                Layers::Main => sys::LLAMA_CONTEXT_TYPE_DEFAULT,
                Layers::Mtp => sys::LLAMA_CONTEXT_TYPE_MTP,
            },
            flash_attn_type: match params.flash_attention.or(params.reproducible.then_some(true)) {
                None => sys::LLAMA_FLASH_ATTN_TYPE_AUTO,
                Some(true) => sys::LLAMA_FLASH_ATTN_TYPE_ENABLED,
                Some(false) => sys::LLAMA_FLASH_ATTN_TYPE_DISABLED,
            },
            type_k,
            type_v: ggml_type(params.cache_type_v),
            swa_full: kind.swa_full,
            kv_unified: kind.unified,
            // SAFETY: no preconditions.
            ..unsafe { sys::llama_context_default_params() }
        };
        rope::apply(&params.rope, model, &mut raw)?;
        Ok(Self { raw, limits, kind })
    }

    /// The settings that shape a sequence's memory, as far as they differ from their defaults. Saved sequences hold
    /// these names and values.
    pub(super) fn describe(&self, model: &Model, params: &ContextParams) -> BTreeMap<String, String> {
        // llama.cpp reads only its own version of a sequence's memory. A new one needs a migration of saved sequences.
        const _: () = assert!(sys::LLAMA_STATE_SEQ_VERSION == 4);
        let cache_type = |kind: Option<CacheType>| {
            kind.filter(|&kind| kind != CacheType::F16).map(|kind| format!("{kind:?}"))
        };
        let n_caches = if self.kind.unified { 1 } else { self.limits.n_seq_max };
        let is_long =
            |&limit: &usize| (self.raw.n_ctx as usize / n_caches).next_multiple_of(CACHE_GRANULE) > limit;
        let settings = [
            ("cache_type_k", cache_type(params.cache_type_k)),
            ("cache_type_v", cache_type(params.cache_type_v)),
            ("flash_attention", (params.flash_attention == Some(false)).then(|| "off".into())),
            ("number of separate caches", (n_caches > 1).then(|| n_caches.to_string())),
            ("reproducible mode", params.reproducible.then(|| "on".into())),
            (
                "LongRoPE context",
                model.contents().short_rope_limit.filter(is_long).map(|limit| format!("over {limit}")),
            ),
        ];
        let settings = settings.into_iter().chain(rope::describe(&params.rope, model));
        settings.filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
    }

    /// The most rows that llama.cpp builds a graph for.
    pub(super) fn n_rows_max(&self) -> usize {
        self.raw.n_outputs_max as usize
    }

    /// llama.cpp sizes its graphs for this many times the nodes of one sampler: once for each sequence, and once more
    /// for each output after the first.
    pub(super) fn n_shares(&self) -> usize {
        (self.raw.n_seq_max + self.raw.n_outputs_max.min(self.raw.n_ubatch) - 1) as usize
    }
}

/// Refuses what rules out reproducible logits, as far as that is known before there is a graph.
fn check_reproducible(model: &Model, params: &ContextParams, kind: MemoryKind) -> Result<()> {
    /// An environment variable that makes ggml use its tiled kernel, which is meant for wide batches, for every batch.
    const FORCE_TILES: &str = "GGML_CPU_TILED_MM_FORCE";
    let setting = |name, value: &dyn Display| {
        Err(Error::invalid(name, value, "cannot be combined with `reproducible`"))
    };
    if !model.devices().is_empty() {
        Err(Irreproducible::Device.into())
    } else if kind.recurrent {
        Err(Irreproducible::Recurrent.into())
    } else if params.flash_attention == Some(false) {
        setting("flash_attention", &"off")
    } else if std::env::var_os(FORCE_TILES).is_some() {
        setting(FORCE_TILES, &"set")
    } else {
        Ok(())
    }
}

/// llama.cpp picks a LongRoPE model's short or long factors by the number of cells for one sequence. So that the logits
/// do not depend on `n_ctx`, this refuses a number that picks other factors than the model's full context does.
fn check_rope_factors(model: &Model, n_cells: usize) -> Result<()> {
    let Some(limit) = model.contents().short_rope_limit else { return Ok(()) };
    let is_long = model.n_ctx_train() > limit;
    if (n_cells.next_multiple_of(CACHE_GRANULE) > limit) == is_long {
        return Ok(());
    }
    let side = if is_long { "more than" } else { "at most" };
    let rule =
        format!("must be {side} {limit} in reproducible mode, as this model's RoPE factors depend on it");
    Err(Error::invalid("n_ctx", format_args!("{n_cells} for a sequence, after rounding"), rule))
}

fn ggml_type(cache_type: Option<CacheType>) -> sys::ggml_type {
    match cache_type.unwrap_or(CacheType::F16) {
        CacheType::F32 => sys::GGML_TYPE_F32,
        CacheType::F16 => sys::GGML_TYPE_F16,
        CacheType::BF16 => sys::GGML_TYPE_BF16,
        CacheType::Q8_0 => sys::GGML_TYPE_Q8_0,
        CacheType::Q5_1 => sys::GGML_TYPE_Q5_1,
        CacheType::Q5_0 => sys::GGML_TYPE_Q5_0,
        CacheType::Q4_1 => sys::GGML_TYPE_Q4_1,
        CacheType::Q4_0 => sys::GGML_TYPE_Q4_0,
        CacheType::IQ4_NL => sys::GGML_TYPE_IQ4_NL,
    }
}

/// Checks that a key is a whole number of the cache type's blocks. llama.cpp checks that only with flash attention.
fn check_key_blocks(model: &Model, type_k: sys::ggml_type, name: Option<CacheType>) -> Result<()> {
    // SAFETY: the type and the model are valid.
    let (block, n_embd, n_head) = unsafe {
        (
            sys::ggml_blck_size(type_k),
            sys::llama_model_n_embd(model.raw()),
            sys::llama_model_n_head(model.raw()),
        )
    };
    let stated = |key| model.hyperparameter(key).and_then(|text| text.parse::<i32>().ok());
    let lengths =
        [stated("attention.key_length").or(n_embd.checked_div(n_head)), stated("attention.key_length_swa")];
    match (name, lengths.into_iter().flatten().find(|&len| i64::from(len) % block != 0)) {
        (Some(name), Some(len)) => {
            let rule = format!("its blocks of {block} must divide the model's key length, {len}");
            Err(Error::invalid("cache_type_k", format!("{name:?}"), rule))
        }
        _ => Ok(()),
    }
}

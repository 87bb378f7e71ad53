//! The flags for keeping a prompt's cache in a file, and for going on past the end of the context.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use ggml_sampler::generate::{Event, Request};
use ggml_sampler::{Context, Model, Prompt};

use crate::{Error, Result};

#[derive(clap::Args)]
#[command(next_help_heading = "Cache")]
#[group(id = "caching")]
pub struct Flags {
    /// Save the prompt's KV cache in this file. A later run reuses it for as long a prefix as the two prompts share
    #[arg(long, value_name = "FILE")]
    prompt_cache: Option<PathBuf>,
    /// Also save the output in the prompt cache, once it is complete
    #[arg(long, requires = "prompt_cache", conflicts_with_all = ["prompt_cache_ro", "context_shift"])]
    prompt_cache_all: bool,
    /// Read the prompt cache, but do not update it
    #[arg(long, requires = "prompt_cache")]
    prompt_cache_ro: bool,
    /// When the context is full, discard the older half of it and go on
    #[arg(long, overrides_with = "no_context_shift")]
    context_shift: bool,
    /// Stop when the context is full [default]
    #[arg(long)]
    no_context_shift: bool,
    /// How many tokens at the start --context-shift never discards, not counting a start token; -1 is the whole prompt
    /// [default: 0]
    #[arg(long, value_name = "N", requires = "context_shift", value_parser = clap::value_parser!(i64).range(-1..))]
    keep: Option<i64>,
}

/// The cost of decoding the prompt for `--prompt-cache`. That happens before the generator starts, so the generator's
/// statistics lack it.
pub struct Prefill {
    /// How many of the prompt's tokens came from the file.
    n_cached: usize,
    n_passes: usize,
    time: Duration,
}

impl Flags {
    /// Refuses `--prompt-cache-all` with several samples. The file holds one sequence, and when the context is short,
    /// one sample may take over another's sequence.
    pub fn check(&self, n_samples: usize) -> Result<()> {
        if self.prompt_cache_all && n_samples > 1 {
            return Err(Error::Input(format!(
                "--prompt-cache-all keeps one output, and {n_samples} samples were asked for"
            )));
        }
        Ok(())
    }

    /// Applies `--context-shift` and `--keep` to the request.
    pub fn with_shift(&self, request: Request, model: &Model) -> Request {
        let prompt = request.prompt().tokens();
        let n_start = usize::from(prompt.first().copied() == model.bos_token());
        let n_keep =
            usize::try_from(self.keep.unwrap_or(0)).map_or(prompt.len(), |n| n.saturating_add(n_start));
        if self.context_shift { request.context_shift(n_keep) } else { request }
    }

    /// With `--prompt-cache`, loads the file, decodes the part of the prompt that the file lacks, and updates the file.
    ///
    /// This is done before anything is generated, since not every model's memory can be cut back to its prompt.
    pub fn prefill(&self, ctx: &mut Context, prompt: &Prompt) -> Result<Option<Prefill>> {
        // A prompt that does not fit is left to the generator, which gives the error.
        let fits = prompt.tokens().len() < ctx.limits().n_ctx;
        let Some(path) = self.prompt_cache.as_ref().filter(|_| fits) else { return Ok(None) };
        let start = Instant::now();
        // As in llama.cpp, an empty file is a new cache.
        let is_new = path.metadata().map_or(true, |file| file.is_file() && file.len() == 0);
        if !is_new || self.prompt_cache_ro {
            ctx.load(0, path).map_err(|error| match error {
                ggml_sampler::Error::Load { .. } => {
                    Error::Input(format!("{error}; give --prompt-cache another file"))
                }
                error => error.into(),
            })?;
        }
        let n_cached = ctx.prefill(0, prompt)?;
        if !self.prompt_cache_ro && (is_new || n_cached < ctx.history(0)?.len()) {
            ctx.save(0, &[], path)?;
        }
        Ok(Some(Prefill { n_cached, n_passes: ctx.stats().forward_passes, time: start.elapsed() }))
    }

    /// With `--prompt-cache-all`, saves the prompt and the output. The only sample ran in sequence 0, which held the
    /// prompt.
    pub fn finish(&self, mut ctx: Context) -> Result<()> {
        if let Some(path) = self.prompt_cache.as_ref().filter(|_| self.prompt_cache_all) {
            ctx.save(0, &[], path)?;
        }
        Ok(())
    }
}

impl Prefill {
    /// Adds this cost to the statistics of a sample that has finished. Without it, they would count the whole prompt as
    /// cached.
    pub fn count_in(&self, event: &mut Event) {
        let Some(finish) = &mut event.finish else { return };
        finish.stats.first_token += self.time;
        finish.stats.elapsed += self.time;
        if event.index == 0 {
            finish.stats.cached_tokens = finish.stats.cached_tokens.min(self.n_cached);
            finish.stats.forward_passes += self.n_passes;
        }
    }
}

//! Generations that take turns, so that whatever slows the machine slows them all.

use std::time::Instant;

use ggml_sampler::generate::{Generator, Request, RequestStats};

use crate::Result;

pub trait Runner {
    /// Runs one pass, and returns how many tokens it gave. `None` at the end.
    fn step(&mut self) -> Result<Option<usize>>;

    fn stats(&self) -> RequestStats {
        RequestStats::default()
    }
}

/// Requests on one of our generators.
pub struct Ours<'a> {
    generator: &'a mut Generator,
    stats: RequestStats,
}

impl<'a> Ours<'a> {
    pub fn new(generator: &'a mut Generator, requests: impl IntoIterator<Item = Request>) -> Result<Self> {
        for request in requests {
            generator.submit(request)?;
        }
        Ok(Self { generator, stats: RequestStats::default() })
    }
}

impl Runner for Ours<'_> {
    fn step(&mut self) -> Result<Option<usize>> {
        if self.generator.is_idle() {
            return Ok(None);
        }
        let mut n_tokens = 0;
        for event in self.generator.step() {
            let event = event?;
            n_tokens += event.tokens.len();
            if let Some(finish) = event.finish {
                self.stats = finish.stats;
            }
        }
        Ok(Some(n_tokens))
    }

    fn stats(&self) -> RequestStats {
        self.stats.clone()
    }
}

/// One runner's tokens and time, over all its races.
#[derive(Debug, Clone, Copy, Default)]
pub struct Score {
    /// Up to and including the first pass, which reads the prompt.
    pub first: Lap,
    pub rest: Lap,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Lap {
    pub tokens: usize,
    pub seconds: f64,
}

impl Score {
    /// Tokens per second after the first pass.
    pub fn rate(&self) -> f64 {
        self.rest.tokens as f64 / self.rest.seconds
    }

    /// Tokens per second, with the time for the prompt.
    pub fn whole_rate(&self) -> f64 {
        (self.first.tokens + self.rest.tokens) as f64 / (self.first.seconds + self.rest.seconds)
    }
}

/// Runs all to their ends, and adds to their scores. Whoever has the fewest tokens takes the next step.
pub fn race(runners: &mut [&mut dyn Runner], scores: &mut [Score]) -> Result {
    let mut progress = vec![Some(0); runners.len()];
    let mut started = vec![false; runners.len()];
    while let Some((n, i)) = progress.iter().enumerate().filter_map(|(i, n)| Some(((*n)?, i))).min() {
        let start = Instant::now();
        let tokens = runners[i].step()?;
        let Score { first, rest } = &mut scores[i];
        let lap = if std::mem::replace(&mut started[i], true) { rest } else { first };
        lap.seconds += start.elapsed().as_secs_f64();
        lap.tokens += tokens.unwrap_or(0);
        progress[i] = tokens.map(|tokens| n + tokens);
    }
    Ok(())
}

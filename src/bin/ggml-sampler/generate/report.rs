//! Printing the samples. They are generated together but printed in order, so each is held back until all earlier ones
//! have finished.

use std::io;
use std::time::Duration;

use ggml_sampler::generate::{Event, Finish, FinishReason, Stop, ToolCall, ToolCallDelta};
use ggml_sampler::{Context, Sample, SamplingParams, Screen, Token};
use serde::Serialize;

use crate::output::{self, Logprobs};

/// The output of one sample that has not been printed yet.
#[derive(Default, Clone)]
struct PendingSample {
    text: String,
    reasoning: String,
    calls: Vec<ToolCallDelta>,
    tokens: Vec<Token>,
    draws: Vec<Option<Sample>>,
    healed_prompt: Option<Vec<Token>>,
    finish: Option<Finish>,
}

/// The two kinds of streamed output. Reasoning goes to standard error, and text to standard output.
#[derive(Clone, Copy, PartialEq)]
enum Channel {
    Reasoning,
    Text,
}

/// Takes a generation's events, and prints them as text or as JSON.
pub struct Report {
    json: bool,
    logprobs: bool,
    pdfs: bool,
    samples: Vec<PendingSample>,
    /// The index of the sample that is being printed.
    current: usize,
    /// Whether printing of the current sample has begun.
    started: bool,
    /// The channel whose last line still needs a line break, if any.
    open_line: Option<Channel>,
    /// How the last sample finished. Its summary is held back, so that it is the last thing printed.
    last_finish: Option<Finish>,
}

/// What `--json` prints for each sample.
#[derive(Serialize)]
struct SampleLine<'a> {
    text: &'a str,
    tokens: &'a [Token],
    reasoning: Option<&'a str>,
    tool_calls: Vec<ToolCall>,
    finish_reason: FinishReason,
    stop: Option<Stop>,
    seed: u64,
    stats: JsonStats,
    #[serde(skip_serializing_if = "Option::is_none")]
    healed_prompt: Option<&'a [Token]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<Vec<Option<Logprobs>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pdfs: Option<Vec<Option<&'a [f32]>>>,
}

/// The library's statistics, under the names that the JSON output has for them.
#[derive(Serialize)]
struct JsonStats {
    seconds: f64,
    forward_passes: usize,
    sampling_nodes: usize,
    bytes_read: usize,
    whole_rows: usize,
    head_rows: usize,
    drafted: usize,
    accepted: usize,
    forced: usize,
    prompt_tokens: usize,
    cached_tokens: usize,
    first_token_seconds: f64,
}

impl Report {
    pub fn new(params: &SamplingParams, json: bool) -> Self {
        Self {
            json,
            logprobs: params.logprobs.is_some(),
            pdfs: params.return_pdfs == Some(true),
            samples: vec![PendingSample::default(); params.n.unwrap_or(1)],
            current: 0,
            started: false,
            open_line: None,
            last_finish: None,
        }
    }

    /// Takes in an event, and prints whatever can be printed in order.
    pub fn add(&mut self, event: Event) -> io::Result<()> {
        let sample = &mut self.samples[event.index];
        sample.text += &event.text;
        sample.reasoning += &event.reasoning;
        sample.calls.extend(event.tool_calls);
        sample.tokens.extend(event.tokens);
        sample.draws.extend(event.samples);
        sample.healed_prompt = sample.healed_prompt.take().or(event.healed_prompt);
        sample.finish = event.finish;
        while self.current < self.samples.len() {
            if !self.json {
                self.stream()?;
            }
            let Some(finish) = self.samples[self.current].finish.take() else { break };
            let sample = std::mem::take(&mut self.samples[self.current]);
            if self.json {
                output::json(&self.line(&sample, &finish))?;
            } else {
                if sample.calls.last().is_some_and(|call| !call.is_complete) {
                    output::warn("a call was cut off, and is left out");
                }
                self.end_sample(ToolCall::join(sample.calls))?;
                if self.current + 1 < self.samples.len() {
                    summarize(&finish);
                } else {
                    self.last_finish = Some(finish);
                }
            }
            (self.current, self.started) = (self.current + 1, false);
        }
        Ok(())
    }

    /// Reports on the screening in `ctx`, and then prints the last sample's summary.
    pub fn close(self, ctx: &Context, screen: Screen) {
        report_screening(ctx, screen);
        self.last_finish.iter().for_each(summarize);
    }

    /// Prints the reasoning and the text that have arrived for the current sample. With several samples, each gets a
    /// heading.
    fn stream(&mut self) -> io::Result<()> {
        if !std::mem::replace(&mut self.started, true) && self.samples.len() > 1 {
            output::text(&format!("--- {} ---\n", self.current + 1))?;
        }
        let sample = &mut self.samples[self.current];
        if !sample.reasoning.is_empty() {
            output::aside(&std::mem::take(&mut sample.reasoning));
            self.open_line = Some(Channel::Reasoning);
        }
        if !sample.text.is_empty() && self.open_line.replace(Channel::Text) == Some(Channel::Reasoning) {
            output::aside("\n");
        }
        output::text(&std::mem::take(&mut sample.text))
    }

    /// Ends the text, and prints each call as a line of JSON.
    fn end_sample(&mut self, calls: Vec<ToolCall>) -> io::Result<()> {
        let open_line = self.open_line.take();
        if open_line == Some(Channel::Reasoning) {
            output::aside("\n");
        }
        if open_line == Some(Channel::Text) || calls.is_empty() {
            output::text("\n")?;
        }
        calls.iter().try_for_each(output::json)
    }

    fn line<'a>(&self, sample: &'a PendingSample, finish: &Finish) -> SampleLine<'a> {
        let (stats, draws) = (&finish.stats, || sample.draws.iter().map(Option::as_ref));
        SampleLine {
            text: &sample.text,
            tokens: &sample.tokens,
            reasoning: Some(sample.reasoning.as_str()).filter(|reasoning| !reasoning.is_empty()),
            tool_calls: ToolCall::join(sample.calls.iter().cloned()),
            finish_reason: finish.reason,
            stop: finish.stop.clone(),
            seed: finish.seed,
            stats: JsonStats {
                seconds: stats.elapsed.as_secs_f64(),
                forward_passes: stats.forward_passes,
                sampling_nodes: stats.sampling_nodes,
                bytes_read: stats.bytes_read,
                whole_rows: stats.whole_rows,
                head_rows: stats.head_rows,
                drafted: stats.drafted,
                accepted: stats.accepted,
                forced: stats.forced,
                prompt_tokens: stats.prompt_tokens,
                cached_tokens: stats.cached_tokens,
                first_token_seconds: stats.first_token.as_secs_f64(),
            },
            healed_prompt: sample.healed_prompt.as_deref(),
            logprobs: self.logprobs.then(|| draws().map(|draw| draw.map(Logprobs::of)).collect()),
            pdfs: self.pdfs.then(|| draws().map(|draw| draw?.distribution()).collect()),
        }
    }
}

/// Logs how screening went, and warns if `--screen on` was given but every output took the whole output layer.
fn report_screening(ctx: &Context, screen: Screen) {
    let stats = ctx.stats();
    match ctx.screening() {
        Ok(screening) => tracing::info!(?screening, stats.head_rows, stats.whole_rows, "screened"),
        Err(reason) => tracing::info!("not screened: {reason}"),
    }
    if screen == Screen::On
        && stats.whole_rows > 0
        && stats.head_rows == stats.whole_rows * ctx.limits().n_vocab
    {
        let why = "the samplers or log-probabilities need every logit, or a pass has over 16 outputs";
        output::warn(&format!("--screen on served no output: {why}"));
    }
}

/// Prints a sample's length, speed and seed to standard error.
fn summarize(Finish { reason, seed, stats, .. }: &Finish) {
    let mut summary = format!("{} tokens", stats.output_tokens);
    let decoding = stats.elapsed.saturating_sub(stats.first_token);
    if stats.output_tokens > 1 && decoding > Duration::ZERO {
        summary += &format!(", {:.1} per second", (stats.output_tokens - 1) as f64 / decoding.as_secs_f64());
    }
    if stats.forced > 0 {
        summary += &format!(", {} forced", stats.forced);
    }
    if stats.drafted > 0 {
        summary += &format!(", {} of {} drafted accepted", stats.accepted, stats.drafted);
    }
    if stats.discarded > 0 {
        summary += &format!(", {} discarded from the context", stats.discarded);
    }
    if *reason == FinishReason::Length {
        summary += ", cut off by -n or -c";
    }
    output::aside(&format!("[{summary}; seed {seed}]\n"));
}

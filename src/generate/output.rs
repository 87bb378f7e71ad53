//! Turns a sample's tokens into text, reasoning and tool calls, and finds where it stops.

use std::sync::Arc;

use super::text::{Piece, TextStream};
use super::{Event, FinishReason, Request, Splitter, Stop, TurnDelta};
use crate::{Chain, Token, TokenKind, Vocabulary};

/// The settings that decide a sample's text and its stops. All samples of a request share them.
pub(super) struct OutputRules {
    vocabulary: Option<Vocabulary>,
    /// Sorted, for a binary search.
    stop_tokens: Vec<Token>,
    /// Stop strings count only after this many tokens.
    min_output: usize,
    control_text: bool,
}

impl OutputRules {
    pub(super) fn new(request: &Request, vocabulary: Option<&Vocabulary>) -> Self {
        Self {
            vocabulary: vocabulary.cloned(),
            stop_tokens: request.stop_tokens.clone(),
            min_output: request.chain.samplers().map(|sampler| sampler.min_output()).max().unwrap_or(0),
            control_text: request.control_text,
        }
    }
}

/// How a sample ended.
#[derive(Clone)]
pub(super) struct Ending {
    pub(super) reason: FinishReason,
    pub(super) stop: Option<Stop>,
}

/// Reads one sample's tokens, and writes what they say into its events.
pub(super) struct SampleOutput {
    rules: Arc<OutputRules>,
    text: TextStream,
    splitter: Option<Box<dyn Splitter>>,
    n_tokens: usize,
    /// Whether there has been a tool call, and the latest one is complete.
    has_whole_calls: bool,
}

impl SampleOutput {
    /// The output of the sample of `request` that draws with `chain`.
    pub(super) fn new(rules: Arc<OutputRules>, request: &Request, chain: &Chain) -> Self {
        let salt = (chain.get_seed(), chain.get_stream());
        Self {
            rules,
            text: TextStream::new(request.stop_automaton.clone()),
            splitter: request.splitter.as_ref().map(|splitter| splitter.fork(salt)),
            n_tokens: 0,
            has_whole_calls: false,
        }
    }

    /// Adds what `token` says to `event`. Returns a stop if the token ends the sample or completes a stop string.
    ///
    /// The token's first `n_known` bytes are the end of a healed prompt, and are left out.
    pub(super) fn push(&mut self, token: Token, n_known: usize, event: &mut Event) -> Option<Stop> {
        self.n_tokens += 1;
        let rules = self.rules.clone();
        let piece =
            rules.vocabulary.as_ref().and_then(|v| Some((v, v.kind(token)?, &v.bytes(token)?[n_known..])));
        if rules.stop_tokens.binary_search(&token).is_ok() || matches!(piece, Some((_, TokenKind::End, _))) {
            return Some(Stop::Token(token));
        }
        let (vocabulary, kind, bytes) = piece?;
        let shown = kind == TokenKind::Text || rules.control_text;
        if self.splitter.is_none() {
            return self.add_text(if shown { Piece::Text(bytes) } else { Piece::Hidden(bytes) }, event);
        }
        // A splitter reads whole tokens, so the new bytes of a healed token are spelt as tokens of their own.
        let stop = match n_known {
            0 => self.split(token, event),
            _ => vocabulary.spell(bytes).into_iter().flatten().find_map(|token| self.split(token, event)),
        };
        if shown { stop } else { stop.or_else(|| self.add_text(Piece::Hidden(bytes), event)) }
    }

    /// Adds what was held back to `event`, and returns the final ending. That can differ from `ending`: the held text
    /// may complete a stop string, and a stop after complete calls is [`FinishReason::ToolCalls`].
    pub(super) fn finish(&mut self, mut ending: Ending, event: &mut Event) -> Ending {
        if let Some(splitter) = &mut self.splitter
            && !matches!(ending.stop, Some(Stop::Text(_)))
        {
            let held = splitter.finish(ending.reason);
            if let Some(late) = self.add_parts(held, event) {
                ending = Ending { reason: FinishReason::Stop, stop: Some(late) };
            }
        }
        self.text.flush(&mut event.text);
        if ending.reason == FinishReason::Stop && self.has_whole_calls {
            ending.reason = FinishReason::ToolCalls;
        }
        ending
    }

    fn split(&mut self, token: Token, event: &mut Event) -> Option<Stop> {
        let parts = self.splitter.as_mut()?.push(token);
        self.add_parts(parts, event)
    }

    fn add_parts(
        &mut self,
        TurnDelta { reasoning, text, tool_calls }: TurnDelta,
        event: &mut Event,
    ) -> Option<Stop> {
        event.reasoning += &reasoning;
        let stop = self.add_text(Piece::Text(text.as_bytes()), event);
        if let (Some(last), None) = (tool_calls.last(), &stop) {
            self.has_whole_calls = last.is_complete;
            // Text that was held back as a possible stop string must come out before the calls.
            self.text.flush(&mut event.text);
            event.tool_calls.extend(tool_calls);
        }
        stop
    }

    fn add_text(&mut self, piece: Piece<'_>, event: &mut Event) -> Option<Stop> {
        self.text.push(piece, self.n_tokens > self.rules.min_output, &mut event.text).map(Stop::Text)
    }
}

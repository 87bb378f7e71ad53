//! One request as an iterator.

use std::collections::VecDeque;
use std::iter::FusedIterator;

use super::{Completion, Event, Generator, RequestId, ToolCall};
use crate::Result;

/// The events of one request, from [`Generator::generate`] or [`Generator::stream_scores`]. Dropping it cancels the
/// request.
///
/// Other requests go on meanwhile, and the next [`Generator::step`] returns their events.
#[derive(Debug)]
#[must_use = "nothing is generated until the iterator is advanced"]
pub struct Generation<'a> {
    generator: &'a mut Generator,
    request: RequestId,
    n_samples: usize,
    n_unfinished: usize,
    ready: VecDeque<Result<Event>>,
}

impl<'a> Generation<'a> {
    pub(super) fn new(generator: &'a mut Generator, request: RequestId, n_samples: usize) -> Self {
        Self { generator, request, n_samples, n_unfinished: n_samples, ready: VecDeque::new() }
    }

    /// Runs the request to its end, and joins each sample's events.
    pub(super) fn complete(self) -> Result<Vec<Completion>> {
        let mut joined: Vec<_> = (0..self.n_samples).map(|index| Event::new(self.request, index)).collect();
        for event in self {
            let event = event?;
            let whole = &mut joined[event.index];
            whole.text += &event.text;
            whole.reasoning += &event.reasoning;
            whole.tool_calls.extend(event.tool_calls);
            whole.tokens.extend(event.tokens);
            whole.samples.extend(event.samples);
            whole.healed_prompt = whole.healed_prompt.take().or(event.healed_prompt);
            whole.finish = event.finish;
        }
        let complete =
            |Event { text, reasoning, tool_calls, tokens, samples, healed_prompt, finish, .. }| Completion {
                text,
                reasoning,
                tool_calls: ToolCall::join(tool_calls),
                tokens,
                samples,
                healed_prompt,
                finish: finish.expect("a sample that did not fail has finished"),
            };
        Ok(joined.into_iter().map(complete).collect())
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() && self.n_unfinished > 0 {
            for report in self.generator.step_for(self.request) {
                self.n_unfinished -= usize::from(!matches!(report, Ok(Event { finish: None, .. })));
                self.ready.push_back(report.map_err(|failure| failure.error));
            }
        }
        self.ready.pop_front()
    }
}

impl FusedIterator for Generation<'_> {}

impl Drop for Generation<'_> {
    fn drop(&mut self) {
        self.generator.cancel(self.request);
    }
}
